"""Eigenvalues and eigenvectors of Hermitian matrices."""

from functools import partial

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxdiff.linalg._algebra import real_diagonal
from jaxdiff.linalg._arguments import as_rank, as_square, each_matrix
from jaxdiff.linalg._basis import with_fixed_phases
from jaxdiff.linalg._eigh_rule import invariant_pair
from jaxdiff.linalg._scale import in_range


def eigh(a: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Returns the ascending eigenvalues `w` and the eigenvectors `v` of a Hermitian matrix.

    The largest entry of each eigenvector is real and positive. Among entries within 0.1% of the
    largest, the first counts. Derivatives include this convention.

    Eigenvalues that differ only by rounding are tied. The gradient is then exact for a loss that
    sees only the span of their vectors and a symmetric function of their values. What would be
    wrong is NaN, as are the gradient of `v @ diag(f(w)) @ v.T` and the Hessian of `f(w).sum()`:
    use `matrix_function` for those. Forward mode gives NaN for vectors whose tie it splits.

    Args:
        a: An array `(..., n, n)`. Only its Hermitian part counts.

    Returns:
        `w` of shape `(..., n)`, and `v` of shape `(..., n, n)` with the vectors as columns.

    Examples:
        >>> def top(a):
        ...     return jd.linalg.eigh(a)[1][0, -1]
        >>> print(jax.grad(top)(jnp.diag(jnp.array([1.0, 1.0, 3.0])))[0])
        [0.   0.   0.25]
    """
    return _linalg_eigh(as_square("eigh", a, "svd"))


def truncated_eigh(a: ArrayLike, k: int) -> tuple[jax.Array, jax.Array]:
    """Returns the `k` eigenvalues of largest magnitude, largest first, and their eigenvectors.

    Of ±λ the positive one comes first. Phases are those of `eigh`. The backward pass costs
    O(n² k), and gaps among the dropped values play no part in it.

    At ties the derivatives are exact or NaN, as in `eigh`. For NaN, use `dominant_subspace` and
    project `a` onto it. Where `k` itself cuts through an exact tie no derivative exists, and the
    gradient holds the vectors of that cluster still.

    In a loop that truncates, the cotangent dies away to rounding. So for the small values, one
    below 3e-6 in float32 or 3e-13 in float64 counts as that: keep the loss near unit scale.

    Args:
        a: An array `(..., n, n)`. Only its Hermitian part counts.
        k: A static integer from 1 to `n`.

    Returns:
        `w` of shape `(..., k)` and `v` of shape `(..., n, k)`.

    Examples:
        >>> w, v = jd.linalg.truncated_eigh(jnp.diag(jnp.array([2.0, 0.0, -3.0, 0.0])), 2)
        >>> print(w, v.shape)
        [-3.  2.] (4, 2)
    """
    a = as_square("truncated_eigh", a, "truncated_svd")
    return _linalg_truncated_eigh(a, as_rank("truncated_eigh", k, a.shape))


@jax.jit
def _linalg_eigh(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    return each_matrix(in_range(partial(_eigenpairs, k=None, given=a.dtype), (1, 0)), a)


@partial(jax.jit, static_argnums=1)
def _linalg_truncated_eigh(a: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    return each_matrix(in_range(partial(_eigenpairs, k=k, given=a.dtype), (1, 0)), a)


def _eigenpairs(a: jax.Array, k: int | None, given: DTypeLike) -> tuple[jax.Array, jax.Array]:
    m, v = invariant_pair(a, k, given)
    return real_diagonal(m), with_fixed_phases(v)[0]
