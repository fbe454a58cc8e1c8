"""Singular values and vectors, and the best approximation of low rank."""

from functools import partial

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxdiff._inputs import inexact_dtype
from jaxdiff.linalg._algebra import adjoint, product, real_diagonal
from jaxdiff.linalg._arguments import as_matrix, as_rank, each_matrix
from jaxdiff.linalg._basis import with_fixed_phases
from jaxdiff.linalg._svd_rule import singular_triple

Factors = tuple[jax.Array, jax.Array, jax.Array]


def svd(a: ArrayLike) -> Factors:
    """Returns the thin singular value decomposition `u, s, vh`, with `s` descending.

    The largest entry of each column of `u` is real and positive.

    Singular values that differ only by rounding are tied, and their vectors do not rotate into each
    other. The zeros form one cluster with the null spaces. So the gradient is finite, and exact for
    any loss that does not split a tied cluster: one that sees only the spans of its vectors, their
    product `u @ vh`, and a symmetric function of its values. Otherwise use `low_rank` or `polar`,
    or `matrix_function` of `a.T @ a`, which also serves for second derivatives of tied values.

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

    The gradient is finite, and exact for any loss that does not split a tied cluster, in the sense
    of `svd`. Otherwise, as for `u * s @ vh`, use `low_rank`. Where `k` itself cuts through a
    cluster no derivative exists, and its kept vectors do not turn to its dropped ones.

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
    ties or zeros lie on either side. If those two are tied no derivative exists, and the kept
    vectors of the cluster do not turn to its dropped ones. For a cluster of zeros that is still
    exact for every change of `a` that keeps its rank.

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
    return each_matrix(partial(_factors, k=min(a.shape[-2:]), given=a.dtype), a)


@partial(jax.jit, static_argnums=1)
def _linalg_truncated_svd(a: jax.Array, k: int) -> Factors:
    return each_matrix(partial(_factors, k=k, given=a.dtype), a)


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

    return each_matrix(approximate, a)
