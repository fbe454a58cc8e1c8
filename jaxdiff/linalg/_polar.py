"""The polar decomposition, and the alignment of one basis with another."""

from functools import partial

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxdiff._inputs import common_dtype
from jaxdiff.linalg._algebra import adjoint, hermitian_part, product
from jaxdiff.linalg._arguments import as_matrix, each_matrix
from jaxdiff.linalg._scale import in_range
from jaxdiff.linalg._svd_rule import singular_triple


def polar(a: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Returns `u, p` with `a = u @ p`, where `p` is Hermitian and positive semidefinite.

    `u` is the closest matrix with orthonormal columns, or orthonormal rows if `a` is wide.

    Derivatives of every order are exact at full rank, whatever ties the singular values have. Below
    full rank `u` is arbitrary on the null space, and neither factor has a derivative. That of `p`
    is still exact for every change of `a` that keeps its rank. A loss such as `u @ p`, which needs
    the arbitrary part to move, gets NaN.

    Args:
        a: An array `(..., m, n)`.

    Returns:
        `u` of shape `(..., m, n)` and `p` of shape `(..., n, n)`.

    Examples:
        >>> print(jax.grad(lambda a: jd.linalg.polar(a)[0][0, 1])(jnp.eye(2)))
        [[ 0.   0.5]
         [-0.5  0. ]]
    """
    return _linalg_polar(as_matrix("polar", a))


def align(basis: ArrayLike, reference: ArrayLike) -> jax.Array:
    """Returns `basis @ r`, for the unitary `r` that brings it closest to `reference`.

    This fixes the gauge between the steps of an iteration: signs, phases, order, and rotations
    within a tied cluster. Derivatives of every order are exact if the overlap `basisᴴ @ reference`
    has full rank. On its null space `r` is arbitrary, as in `polar`.

    In a `fixed_point`, carry the basis in the state and align each new one with `stop_gradient` of
    the last. The loss must then not depend on the gauge.

    Args:
        basis: An array `(..., n, k)`, usually with orthonormal columns.
        reference: An array of the same shape, such as the previous step's basis.

    Examples:
        >>> swapped = jnp.array([[0.0, -1.0], [1.0, 0.0], [0.0, 0.0]])
        >>> print(jnp.allclose(jd.linalg.align(swapped, jnp.eye(3, 2)), jnp.eye(3, 2)))
        True
    """
    basis = as_matrix("align", basis, "basis")
    reference = as_matrix("align", reference, "reference")
    if basis.shape != reference.shape:
        raise ValueError(
            f"linalg.align: `basis` has shape {basis.shape} and `reference` has {reference.shape}, "
            "but they must be equal. Pad with zeros, or broadcast the batch axes."
        )
    dtype = common_dtype(basis, reference)
    return _linalg_align(basis.astype(dtype), reference.astype(dtype))


@jax.jit
def _linalg_polar(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    return each_matrix(partial(_factors, given=a.dtype), a)


@jax.jit
def _linalg_align(basis: jax.Array, reference: jax.Array) -> jax.Array:
    given = basis.dtype

    def turned(basis: jax.Array, reference: jax.Array) -> jax.Array:
        return product(basis, _factors(product(adjoint(basis), reference), given)[0])

    return each_matrix(turned, basis, reference)


def _factors(a: jax.Array, given: DTypeLike) -> tuple[jax.Array, jax.Array]:
    def factors(a: jax.Array) -> tuple[jax.Array, jax.Array]:
        u, m, v = singular_triple(a, min(a.shape), given, span_only=True)
        return product(u, adjoint(v)), hermitian_part(product(v, m, adjoint(v)))

    return in_range(factors, (0, 1))(a)
