"""Gives `det` its first two derivatives at a singular matrix, where JAX's rule divides by zero.

With A = U S Vᴴ and K = Uᴴ dA V, det(A + dA) is det(S + K) times a phase, a polynomial in K.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxdiff._core.custom import Custom, runs_users_code
from jaxdiff._core.ir import Step
from jaxdiff._safe.clusters import band, each
from jaxdiff._safe.cuts import reroute
from jaxdiff._safe.deferred import Taken, deferred, handover
from jaxdiff._safe.remainder import vanishing
from jaxdiff._safe.rewrite import Rewriter
from jaxdiff._safe.sequels import is_repaired
from jaxdiff.linalg._algebra import adjoint, on_finite, product
from jaxdiff.linalg._svd_rule import sorted_svd
from jaxdiff.linalg._ties import resolution

_NAMES = ("_det", "_det_2x2", "_det_3x3")


def determinants(builder: Rewriter) -> None:
    for step in () if builder.is_rule else builder.steps:
        a = step.operands[0] if _is_determinant(step) else None
        if a is not None and builder.varies(a) and not is_repaired(builder, a):
            singular = builder.call(_is_singular, a)
            stopped = builder.call(lambda a, s: handover(a, lax.stop_gradient(a), s), a, singular)
            (old,), (plain,) = step.results, builder.add(step, [stopped])
            builder.replace(old, builder.call(_repaired, plain, singular, a), builder.users(old))


def _is_determinant(step: Step) -> bool:
    if not isinstance(step.control, Custom) or step.control.function(step)[0] not in _NAMES:
        return False
    shape = step.operands[0].shape
    is_static = not any(map(jax.export.is_symbolic_dim, shape))
    return not runs_users_code(step) and is_static and math.prod(shape) > 0 and shape[-1] > 1


def _exponents(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each entry, the power of 2 that its row and its column share; and their total."""

    def exponent(sizes: jax.Array, axis: int) -> jax.Array:
        top = sizes.max(axis, keepdims=True)
        return jnp.where(jnp.isfinite(top), jnp.round(top), 0)

    sizes = jnp.log2(jnp.abs(lax.stop_gradient(a)))
    rows = exponent(sizes, -1)
    columns = exponent(sizes - rows, -2)
    return rows + columns, rows.sum((-2, -1)) + columns.sum((-2, -1))


def _is_singular(a: jax.Array) -> jax.Array:
    """Whether a pivot has lost half its digits by cancellation, or is nothing beside the others."""
    a = lax.stop_gradient(a)
    a *= jnp.exp2(-_exponents(a)[0]).astype(a.dtype)
    lu = jnp.abs(lax.linalg.lu(a)[0])
    is_pivot = lax.broadcast_to_rank(jnp.eye(a.shape[-1], dtype=bool), a.ndim)
    pivots = jnp.where(is_pivot, lu, 0).sum(axis=-1)
    cancelled = jnp.tril(lu * lu.mT, -1).sum(axis=-1)
    floor = resolution(a.dtype, a.shape[-1]) * lu.max(axis=(-2, -1))[..., None]
    return jnp.any(pivots <= band(a.dtype) * cancelled + floor, -1) & jnp.isfinite(floor[..., 0])


def _repaired(plain: jax.Array, singular: jax.Array, a: jax.Array) -> jax.Array:
    (expanded,) = deferred(_expansions, [jax.typeof(plain)], singular, a)
    return handover(plain, expanded, singular)


def _expansions(taken: Taken, singular: jax.Array, a: jax.Array) -> Sequence[jax.Array]:
    return [each(lambda *xs: _expansion(len(taken.moved), *xs), a)(singular, a)]


def _expansion(order: int, singular: jax.Array, a: jax.Array) -> jax.Array:
    exponents, shared = _exponents(a)
    a *= jnp.exp2(-exponents).astype(a.dtype)
    u, s, vh = on_finite(sorted_svd, a)
    change = jnp.where(singular, reroute(jnp.zeros_like(a), a), 0)
    k, s = product(adjoint(u), change, adjoint(vh)), s.astype(a.dtype)
    eye, moved = jnp.eye(len(s), dtype=bool), jnp.diagonal(k)
    but_one = jnp.where(eye, 1, s[None])
    total = jnp.sum(moved * but_one.prod(axis=1))
    if order > 1:
        but_two = jnp.where(eye[None], 1, but_one[:, None]).prod(axis=2)
        total += jnp.sum(jnp.where(eye, 0, moved[None] * moved[:, None] - k * k.T) * but_two) / 2
    if order > 2:
        total += vanishing(change, 1, singular).sum() * jnp.exp(change.sum())
    return total * jnp.linalg.slogdet(product(u, vh))[0] * jnp.exp2(shared).astype(a.dtype)
