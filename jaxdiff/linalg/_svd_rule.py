"""The derivative of singular subspaces: A V = U M and Aᴴ U = V M, with M Hermitian.

This is the eigenproblem of [[0, A], [Aᴴ, 0]], whose eigenvalues are ±s and, for a rectangular A,
zeros, and it is treated as in `_eigh_rule`. U and V rotate together across the gaps sⱼ − sᵢ, and
against each other across sⱼ + sᵢ. The second term survives a tie, and holds the complex phase.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxdiff._entrywise import squared
from jaxdiff._rule import custom_vjp
from jaxdiff.linalg._algebra import (
    adjoint,
    column_maxima,
    conjugated,
    diagonal_matrix,
    on_finite,
    product,
    solve_hermitian,
    weighted,
)
from jaxdiff.linalg._basis import Motion, at_rest, join, moving, split, turning
from jaxdiff.linalg._coarse import Coarse
from jaxdiff.linalg._scale import large_first
from jaxdiff.linalg._tie_guard import guarded_at_ties
from jaxdiff.linalg._ties import Spectrum, examined, resolution

Motions = tuple[Motion, Motion]


def singular_triple(
    a: jax.Array, k: int, given: DTypeLike, *, span_only: bool = False
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns U, M and V for the `k` largest singular values. `a` came as dtype `given`."""
    u, s, vh = on_finite(sorted_svd, a)
    spectrum, (u, v) = examined(a, s, (u, adjoint(vh)), k, given, span_only)
    terms = a, *moving_triple(k, span_only, a, u, v, spectrum)
    coarse = Coarse.of(spectrum, k, given)
    m, (left, right) = guarded_at_ties(terms, spectrum, (u, v), given, span_only, coarse)
    return moving(u[:, :k], left), m, moving(v[:, :k], right)


def sorted_svd(a: jax.Array) -> tuple[jax.Array, ...]:
    if not a.size:
        return _thin_svd(a)
    tall = a.shape[0] >= a.shape[1]
    order, places = large_first(column_maxima(a if tall else a.T))
    a = a[:, order] if tall else a[order]
    u, s, vh = lax.platform_dependent(a, cuda=_cuda_svd, default=_thin_svd)
    return (u, s, vh[:, places]) if tall else (u[places], s, vh)


def _thin_svd(a: jax.Array, **options: Any) -> tuple[jax.Array, ...]:
    return tuple(lax.linalg.svd(a, full_matrices=False, **options))


def _cuda_svd(a: jax.Array) -> tuple[jax.Array, ...]:
    """JAX's default is Jacobi's method, which makes a narrow matrix's long factor square.

    Its rounding also builds up from sweep to sweep, until it splits ties. But it alone takes a
    whole batch at once, up to 32 × 32, so there it stays and Rayleigh quotients mend its values.
    """
    if max(a.shape) > 32:
        return _thin_svd(a, algorithm=lax.linalg.SvdAlgorithm.QR)
    u, s, vh = _thin_svd(a)
    u, v = (weighted(q, 1 / jnp.sqrt(jnp.sum(squared(q), axis=0))) for q in (u, adjoint(vh)))
    quotients = jnp.sum(u.conj() * product(a, v), axis=0).real
    # For a small value, a larger correction is only the quotient's own rounding.
    mended = jnp.abs(quotients - s) <= 8 * resolution(a.dtype, max(a.shape)) * s
    return u, lax.cummin(jnp.where(mended, quotients, s)), adjoint(v)


@functools.partial(custom_vjp, nondiff_argnums=(0, 1))
def moving_triple(
    k: int, span_only: bool, a: jax.Array, u: jax.Array, v: jax.Array, spectrum: Spectrum
) -> tuple[jax.Array, Motions]:
    return diagonal_matrix(spectrum.values[:k], a), (at_rest(u[:, :k]), at_rest(v[:, :k]))


def _triple_fwd(
    k: int, span_only: bool, a: jax.Array, u: jax.Array, v: jax.Array, spectrum: Spectrum
) -> Any:
    m, (left, right) = results = moving_triple(k, span_only, a, u, v, spectrum)
    kept = moving(u[:, :k], left), m, moving(v[:, :k], right)
    return results, (a, *kept, u[:, k:], v[:, k:], spectrum)


def _triple_bwd(k: int, span_only: bool, residuals: Any, cotangents: Any) -> Any:
    # ∂A = X Vᴴ + U Yᴴ + U ∂M Vᴴ, where X M − A Y = ∂U and Y M − Aᴴ X = ∂V.
    (a, u, m, v, dropped_u, dropped_v), spectrum = conjugated(residuals[:-1]), residuals[-1]
    by_m, by_motions = cotangents
    rotating, leaving = jnp.split(spectrum.inverse_gaps(k), [k])
    against = spectrum.inverse_gaps(k, sign=1)
    if span_only:
        rotating = jnp.zeros_like(rotating)

    def operator(motions: Motions) -> Motions:
        x, y = join(u, motions[0]), join(v, motions[1])
        left, right = product(x, m) - product(a, y), product(y, m) - product(adjoint(a), x)
        return split(u, left), split(v, right)

    def solve(b: Motions) -> Motions:
        inside = _coupled(b[0].inside, b[1].inside, rotating, against[:k])
        outside = _outside(
            (b[0].outside, b[1].outside),
            (dropped_u, dropped_v),
            (leaving, against[k:], spectrum.inverses(k)),
        )
        return Motion(inside[0], outside[0]), Motion(inside[1], outside[1])

    left, right = (turning(side, spectrum.close(k, 2)) for side in by_motions)
    x, y = solve_hermitian(operator, solve, (left, right))
    half = jnp.where(rotating == 0, by_m / 2, 0)
    inside = (x.inside + half) + adjoint(y.inside + half)
    by_a = product(join(u, Motion(inside, x.outside)), adjoint(v))
    if y.outside is not None:
        by_a += product(u, adjoint(y.outside - product(v, product(adjoint(v), y.outside))))
    return by_a, None, None, None


moving_triple.defvjp(_triple_fwd, _triple_bwd)


def _coupled(
    left: jax.Array, right: jax.Array, together: jax.Array, against: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Solves xᵢⱼ sⱼ − sᵢ yᵢⱼ = leftᵢⱼ and yᵢⱼ sⱼ − sᵢ xᵢⱼ = rightᵢⱼ."""
    common, opposed = weighted(left + right, together / 2), weighted(left - right, against / 2)
    return common + opposed, common - opposed


def _outside(sides: Any, dropped: Any, weights: Any) -> list[jax.Array | None]:
    """Solves for the motion of U and V towards dropped vectors, and out of the thin factors."""
    together, against, inverse = weights
    rank = len(inverse) + len(together)
    if not len(together):
        return [None if b is None else weighted(b, inverse) for b in sides]
    left, right = parts = [product(adjoint(q), b) for q, b in zip(dropped, sides, strict=True)]
    solved = _coupled(left, right, together, against)
    return [
        product(q, x - weighted(part, inverse)) + weighted(b, inverse)
        if len(q) > rank
        else product(q, x)
        for q, b, part, x in zip(dropped, sides, parts, solved, strict=True)
    ]
