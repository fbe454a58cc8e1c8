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

from jaxdiff._rule import custom_vjp
from jaxdiff.linalg._algebra import (
    adjoint,
    conjugated,
    diagonal_matrix,
    on_finite,
    product,
    solve_hermitian,
    weighted,
)
from jaxdiff.linalg._basis import Motion, at_rest, join, moving, split
from jaxdiff.linalg._ties import Noise, input_rounding, tested_noise, tie_tolerance

Motions = tuple[Motion, Motion]


def singular_triple(
    a: jax.Array, k: int, given: DTypeLike, *, span_only: bool = False
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns U, M and V for the `k` largest singular values. `a` came as dtype `given`."""
    u, s, vh = on_finite(functools.partial(lax.linalg.svd, full_matrices=False), a)
    v = adjoint(vh)
    among = across = Noise.ample(s, max(a.shape))
    if k and (span_only or k < len(s)):
        gap = s[k - 1] - s[k] if k < len(s) else s[k - 1]
        across = tested_noise(a, u, s, v, gap <= 2 * tie_tolerance(s, max(a.shape)))
    rounding = input_rounding(a, u, s, v, given)
    noise = among.widened(rounding), across.widened(rounding)
    m, (left, right) = _perturbed(k, span_only, a, u, s, v, noise)
    return moving(u[:, :k], left), m, moving(v[:, :k], right)


@functools.partial(custom_vjp, nondiff_argnums=(0, 1))
def _perturbed(
    k: int,
    span_only: bool,
    a: jax.Array,
    u: jax.Array,
    s: jax.Array,
    v: jax.Array,
    noise: tuple[Noise, Noise],
) -> tuple[jax.Array, Motions]:
    return diagonal_matrix(s[:k], a), (at_rest(u[:, :k]), at_rest(v[:, :k]))


def _perturbed_fwd(
    k: int,
    span_only: bool,
    a: jax.Array,
    u: jax.Array,
    s: jax.Array,
    v: jax.Array,
    noise: tuple[Noise, Noise],
) -> Any:
    m, (left, right) = results = _perturbed(k, span_only, a, u, s, v, noise)
    kept = moving(u[:, :k], left), m, moving(v[:, :k], right)
    return results, (a, *kept, s, u[:, k:], v[:, k:], noise)


def _perturbed_bwd(k: int, span_only: bool, residuals: Any, cotangents: Any) -> Any:
    # ∂A = X Vᴴ + U Yᴴ + U ∂M Vᴴ, where X M − A Y = ∂U and Y M − Aᴴ X = ∂V.
    a, u, m, v, s, dropped_u, dropped_v, (among, across) = conjugated(residuals)
    by_m, by_motions = cotangents
    rotating, leaving = (
        among.inverse_gaps(s, slice(k), k),
        across.inverse_gaps(s, slice(k, None), k),
    )
    against = across.inverse_sums(s, k)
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
            (leaving, against[k:], across.inverses(s, k)),
        )
        return Motion(inside[0], outside[0]), Motion(inside[1], outside[1])

    x, y = solve_hermitian(operator, solve, by_motions)
    half = jnp.where(rotating == 0, by_m / 2, 0)
    inside = (x.inside + half) + adjoint(y.inside + half)
    by_a = product(join(u, Motion(inside, x.outside)), adjoint(v))
    if y.outside is not None:
        by_a += product(u, adjoint(y.outside - product(v, product(adjoint(v), y.outside))))
    return by_a, None, None, None, None


_perturbed.defvjp(_perturbed_fwd, _perturbed_bwd)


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
