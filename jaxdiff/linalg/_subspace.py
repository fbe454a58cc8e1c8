"""The dominant invariant subspace of a Hermitian matrix."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxdiff._entrywise import squared
from jaxdiff.linalg._algebra import adjoint, product, weighted
from jaxdiff.linalg._arguments import as_rank, as_square, each_matrix
from jaxdiff.linalg._basis import first_largest
from jaxdiff.linalg._eigh_rule import invariant_pair
from jaxdiff.linalg._qr import orthonormalised
from jaxdiff.linalg._scale import in_range


def dominant_subspace(a: ArrayLike, k: int) -> jax.Array:
    """Returns an orthonormal basis for the span of the `k` eigenvectors of largest |eigenvalue|.

    The columns are not eigenvectors. They depend on the subspace alone, being the pivoted Cholesky
    factor of its projector, so ties within it do not matter.

    Derivatives of every order are exact, for any loss, if the `k`-th magnitude exceeds the next.
    Where `k` cuts through an exact tie no derivative exists, and the gradient holds the vectors of
    that cluster still. If rounding hides the gap, a loss that depends on the choice gets NaN. The
    backward pass costs O(n² k).

    Args:
        a: An array `(..., n, n)`. Only its Hermitian part counts.
        k: A static integer from 1 to `n`.

    Returns:
        An array `(..., n, k)`.

    Examples:
        >>> a = jnp.diag(jnp.array([2.0, 2.0, 0.0]))
        >>> print(jax.jvp(lambda a: jd.linalg.dominant_subspace(a, 2), (a,), (a + 1,))[1][2])
        [0.5 0.5]
    """
    a = as_square("dominant_subspace", a, "truncated_svd")
    return _linalg_dominant_subspace(a, as_rank("dominant_subspace", k, a.shape))


@partial(jax.jit, static_argnums=1)
def _linalg_dominant_subspace(a: jax.Array, k: int) -> jax.Array:
    def basis(matrix: jax.Array) -> jax.Array:
        _, q = invariant_pair(matrix, k, a.dtype, span_only=True)
        return product(q, orthonormalised(adjoint(q[_pivots(lax.stop_gradient(q))])))

    return each_matrix(in_range(basis, 0), a)


def _pivots(q: jax.Array) -> jax.Array:
    """Picks rows one by one, each the furthest from the span of those before it."""

    def pick(rest: jax.Array, _: None) -> Any:
        squares = jnp.sum(squared(rest), axis=1)
        pivot = first_largest(squares)
        row = weighted(rest[pivot][None], lax.rsqrt(squares[pivot]))
        return rest - product(rest, adjoint(row)) * row, pivot

    return lax.scan(pick, q, length=q.shape[1])[1]
