"""The derivative of an invariant subspace: orthonormal Q and Hermitian M with A Q = Q M.

Differentiating gives dQ M − A dQ + Q dM = dA Q. Where two columns are tied, or the caller needs
only their span, they do not rotate into each other and dM takes up the coupling between them.
That leaves a Sylvester equation with resolved gaps only. M is diagonal in value but not in its
derivatives, which is what makes every higher order right. A caller who takes only its diagonal
loses that coupling, and `_tie_guard` refuses the derivatives that would need it.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxdiff._rule import custom_vjp
from jaxdiff.linalg._algebra import (
    adjoint,
    column_maxima,
    conjugated,
    diagonal_matrix,
    hermitian_part,
    on_finite,
    product,
    solve_hermitian,
    weighted,
)
from jaxdiff.linalg._basis import Motion, at_rest, join, moving, split, turning
from jaxdiff.linalg._coarse import Coarse
from jaxdiff.linalg._scale import large_first
from jaxdiff.linalg._tie_guard import guarded_at_ties
from jaxdiff.linalg._ties import Spectrum, examined, input_rounding, resolution, tie_tolerance


def constant_eigh(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The ascending eigenvalues and the eigenvectors of an exactly Hermitian matrix."""

    def decompose(a: jax.Array) -> tuple[jax.Array, jax.Array]:
        order, places = large_first(column_maxima(a))
        # The adjoint is the same matrix, already in LAPACK's column order.
        v, w = lax.linalg.eigh(adjoint(a[order][:, order]), symmetrize_input=False)
        return w, v[places]

    return on_finite(decompose, a) if a.size else (jnp.diagonal(a).real, a)


def invariant_pair(
    a: jax.Array, k: int | None, given: DTypeLike, *, span_only: bool = False
) -> tuple[jax.Array, jax.Array]:
    """Returns M and Q for the `k` eigenvalues of largest magnitude, or for all, ascending.

    `given` is the dtype that `a` came in.
    """
    hermitian = hermitian_part(a)
    w, v = constant_eigh(hermitian)
    if k is not None:
        order = _by_magnitude(w, input_rounding(hermitian, v, w, v, given))
        w, v = w[order], v[:, order]
    k = len(w) if k is None else k
    spectrum, (v,) = examined(hermitian, w, (v,), k, given, span_only)
    m, motion = moving_eigenpairs(k, span_only, a, v, spectrum)
    coarse = Coarse.of(spectrum, k, given)
    m, (motion,) = guarded_at_ties((a, m, (motion,)), spectrum, (v,), given, span_only, coarse)
    return m, moving(v[:, :k], motion)


def _by_magnitude(w: jax.Array, rounding: jax.Array) -> jax.Array:
    """Largest first. Of ±λ the positive one comes first, however they were rounded."""
    tolerance, eps = tie_tolerance(w, len(w)), float(jnp.finfo(w.dtype).eps)
    lead = jnp.minimum(tolerance, resolution(w.dtype, len(w)) * w + 4 * eps * jnp.max(jnp.abs(w)))
    # The lead must grow with `w`, or it would reorder the positive values.
    lead += lax.cummax(jnp.where(w > 0, 2 * rounding, 0))
    return jnp.argsort(-jnp.abs(w) - jnp.where(w > tolerance, lead, 0))


@functools.partial(custom_vjp, nondiff_argnums=(0, 1))
def moving_eigenpairs(
    k: int, span_only: bool, a: jax.Array, v: jax.Array, spectrum: Spectrum
) -> tuple[jax.Array, Motion]:
    return diagonal_matrix(spectrum.values[:k], a), at_rest(v[:, :k])


def _eigenpairs_fwd(k: int, span_only: bool, a: jax.Array, v: jax.Array, spectrum: Spectrum) -> Any:
    m, motion = moving_eigenpairs(k, span_only, a, v, spectrum)
    return (m, motion), (a, m, moving(v[:, :k], motion), v[:, k:], spectrum)


def _eigenpairs_bwd(k: int, span_only: bool, residuals: Any, cotangents: Any) -> Any:
    # ∂A is the Hermitian part of (X + Q ∂M) Qᴴ, where X M − A X = ∂Q.
    (a, m, q, dropped), spectrum = conjugated(residuals[:-1]), residuals[-1]
    by_m, by_motion = cotangents
    rotating, leaving = jnp.split(spectrum.inverse_gaps(k), [k])
    if span_only:
        rotating = jnp.zeros_like(rotating)

    def operator(motion: Motion) -> Motion:
        x = join(q, motion)
        return split(q, product(x, m) - product(hermitian_part(a), x))

    def solve(b: Motion) -> Motion:
        outside = b.outside
        if outside is not None:
            outside = product(dropped, weighted(product(adjoint(dropped), outside), leaving))
        return Motion(weighted(b.inside, rotating), outside)

    inside, outside = solve_hermitian(operator, solve, turning(by_motion, spectrum.close(k, 1)))
    # Taken any later, the Hermitian part would let a small gap blow rounding up into a stretch of
    # the vectors. Unlike a rotation that is no change of gauge, and in a loop it grows.
    inside = hermitian_part(jnp.where(rotating == 0, by_m, inside))
    by_a = product(join(q, Motion(inside, outside)), adjoint(q))
    return by_a if outside is None else hermitian_part(by_a), None, None


moving_eigenpairs.defvjp(_eigenpairs_fwd, _eigenpairs_bwd)
