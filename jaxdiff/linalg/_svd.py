"""Singular values and vectors, and the best approximation of low rank."""

from functools import partial

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxdiff._inputs import inexact_dtype
from jaxdiff.linalg._algebra import adjoint, product, real_diagonal
from jaxdiff.linalg._arguments import as_matrix, as_rank, each_matrix
from jaxdiff.linalg._basis import with_fixed_phases
from jaxdiff.linalg._scale import in_range
from jaxdiff.linalg._svd_rule import singular_triple

Factors = tuple[jax.Array, jax.Array, jax.Array]


def svd(a: ArrayLike) -> Factors:
    """Returns the thin singular value decomposition `u, s, vh`, with `s` descending.

    The largest entry of each column of `u` is real and positive, as in `eigh`.

    Singular values that differ only by rounding are tied, and the zeros form one cluster with the
    null spaces. The gradient is then exact for a loss that sees only the spans of their vectors,
    the product `u @ vh`, and a symmetric function of their values. What would be wrong is NaN, as
    are the gradient of `u * f(s) @ vh` and the Hessian of `f(s).sum()`: use `low_rank`, `polar`, or
    `matrix_function` of `a.T @ a`. Forward mode gives NaN for vectors whose tie it splits.

    Args:
        a: An array `(..., m, n)`.

    Returns:
        Arrays of shapes `(..., m, r)`, `(..., r)` and `(..., r, n)`, where `r = min(m, n)`.

    Examples:
        >>> def top(a):
        ...     return jd.linalg.svd(a)[0][1, 0]
        >>> print(jax.grad(top)(jnp.diag(jnp.array([2.0, 0.0, 0.0])))[1])
        [0.5 0.  0. ]
    """
    return _linalg_svd(as_matrix("svd", a))


def truncated_svd(a: ArrayLike, k: int) -> Factors:
    """Returns `u, s, vh` for the `k` largest singular values.

    Phases are those of `svd`. The backward pass costs O(m n k), and gaps among the dropped values
    play no part in it.

    At ties the derivatives are exact or NaN, as in `svd`. For `u * s @ vh`, use `low_rank`. Where
    `k` itself cuts through an exact tie or through zeros no derivative exists, and the gradient
    holds the vectors of that cluster still. As for `truncated_eigh`, keep the loss near unit scale.

    Args:
        a: An array `(..., m, n)`.
        k: A static integer from 1 to `min(m, n)`.

    Returns:
        Arrays of shapes `(..., m, k)`, `(..., k)` and `(..., k, n)`.

    Examples:
        >>> u, s, vh = jd.linalg.truncated_svd(jnp.array([[0.0, -3.0, 0.0], [2.0, 0.0, 0.0]]), 1)
        >>> print(s, u.shape, vh.shape)
        [3.] (2, 1) (1, 3)
    """
    a = as_matrix("truncated_svd", a)
    return _linalg_truncated_svd(a, as_rank("truncated_svd", k, a.shape))


def low_rank(a: ArrayLike, k: int) -> jax.Array:
    """Returns the closest matrix of rank at most `k`, in the Frobenius and the spectral norm.

    Derivatives of every order are exact if the `k`-th singular value exceeds the next, whatever
    ties or zeros lie on either side. If those two are equal no derivative exists, and the gradient
    holds their vectors still. For zeros that is exact for every change of `a` that keeps its rank.
    If rounding hides the gap between them, the derivatives are NaN.

    Args:
        a: An array `(..., m, n)`.
        k: A static integer from 1 to `min(m, n)`.

    Examples:
        >>> a = jnp.diag(jnp.array([2.0, 2.0, 0.0]))
        >>> print(jax.jvp(lambda a: jd.linalg.low_rank(a, 2), (a,), (jnp.ones((3, 3)),))[1])
        [[1. 1. 1.]
         [1. 1. 1.]
         [1. 1. 0.]]
    """
    a = as_matrix("low_rank", a)
    return _linalg_low_rank(a, as_rank("low_rank", k, a.shape))


@jax.jit
def _linalg_svd(a: jax.Array) -> Factors:
    return each_matrix(
        in_range(partial(_factors, k=min(a.shape[-2:]), given=a.dtype), (0, 1, 0)), a
    )


@partial(jax.jit, static_argnums=1)
def _linalg_truncated_svd(a: jax.Array, k: int) -> Factors:
    return each_matrix(in_range(partial(_factors, k=k, given=a.dtype), (0, 1, 0)), a)


def _factors(a: jax.Array, k: int, given: DTypeLike) -> Factors:
    u, m, v = singular_triple(a, k, given)
    u, v = with_fixed_phases(u, v)
    return u, real_diagonal(m), adjoint(v)


@partial(jax.jit, static_argnums=1)
def _linalg_low_rank(a: jax.Array, k: int) -> jax.Array:
    if k == min(a.shape[-2:]):  # The identity is smooth even where the factors are not.
        return a.astype(inexact_dtype(a.dtype))

    def approximate(matrix: jax.Array) -> jax.Array:
        u, m, v = singular_triple(matrix, k, a.dtype, span_only=True)
        return product(u, m, adjoint(v))

    return each_matrix(in_range(approximate, 1), a)
