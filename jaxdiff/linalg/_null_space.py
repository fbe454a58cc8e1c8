"""The zero eigenvalues of `matrix_function`, where a function is often finite but not smooth.

A slope or a curvature that is missing there counts as 0. It multiplies only the block of a tangent
that lies within the null space, so that is exact for every change of the matrix that keeps its
rank. Other tangents are refused.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxdiff._branch import quick_if
from jaxdiff._entrywise import largest_part
from jaxdiff._rule.refusal import Order, guarded, spoiled, with_unknown_curvature
from jaxdiff.linalg._algebra import adjoint, product
from jaxdiff.linalg._basis import generic
from jaxdiff.linalg._ties import extra_eps, input_rounding, resolution, tie_tolerance

Function = Callable[[jax.Array], jax.Array]


def derivative(f: Function) -> Function:
    return lambda x: jax.jvp(f, (x,), (jnp.ones_like(x),))[1]


def with_exact_zeros(
    f: Function, a: jax.Array, w: jax.Array, v: jax.Array, given: DTypeLike
) -> jax.Array:
    """Sets eigenvalues that are only rounding to 0, if `f` is finite there but not smooth.

    A tiny one is real, as in diag(1, 1e-20), if vᴴ A v confirms it and stands clear of the terms
    that cancel in that sum. `reach` bounds those terms.
    """
    info, size, rounding = jnp.finfo(w.dtype), jnp.abs(w), input_rounding(a, v, w, v, given)
    reach = product(jnp.sqrt(jnp.max(jnp.abs(a), axis=1)), jnp.abs(v)) ** 2
    confirmed = jnp.abs(jnp.sum(v.conj() * product(a, v), axis=0).real - w) < size / 8
    clear = size > 3 * info.eps * jnp.minimum(reach, jnp.max(size))
    real = confirmed & clear & jnp.isfinite(f(w))
    noise = (size <= rounding) | ((size <= tie_tolerance(w, len(w)) + rounding) & ~real)

    x = jnp.arange(-1, 2, dtype=w.dtype) * math.sqrt(info.tiny) + 0 * w[0]
    values, slopes = jax.jvp(f, (x,), (jnp.ones_like(x),))
    steady = [jnp.abs(y - y[1]) <= info.eps * (jnp.abs(y[1]) + info.eps) for y in (values, slopes)]
    smooth = jnp.all(steady[0] & steady[1])
    return jnp.where(noise & jnp.isfinite(values[1]) & ~smooth, 0, w)


class Limit(NamedTuple):
    """What the slope of a function does towards 0, from the side of the largest eigenvalue."""

    point: jax.Array  # A point as good as 0 if the slope has a finite limit, and otherwise 0.
    infinite: jax.Array


def slope_limit(f: Function, w: jax.Array) -> Limit:
    """It is looked for only if an eigenvalue is 0 and JAX finds no slope there."""
    zero = jnp.zeros_like(w[0])
    needless = jnp.all(w != 0) | jnp.isfinite(derivative(f)(zero))
    return quick_if(needless, lambda: Limit(zero, zero > 0), lambda: _descent(f, w))


def _descent(f: Function, w: jax.Array) -> Limit:
    """Follows the slope down a ladder of points.

    One that has a limit leaves it gradually on the way back up. One that has cancelled to nothing,
    as that of sin(√w) / √w does, jumps.
    """
    info, largest = jnp.finfo(w.dtype), w[jnp.argmax(jnp.abs(w))]
    top = jnp.where(largest == 0, 1, largest)
    least = jnp.minimum(math.sqrt(info.tiny), jnp.abs(top) * info.eps**2)
    rungs = jnp.linspace(0, 1, 128, dtype=w.dtype)
    x = jnp.sign(top) * least ** (1 - rungs) * jnp.abs(top) ** rungs
    slopes = lax.stop_gradient(derivative(f)(x))
    sizes, changes = jnp.abs(slopes), jnp.abs(slopes - slopes[0])
    scale = jnp.maximum(sizes[0], sizes[-1])
    first = changes[jnp.argmax(~(changes <= 16 * info.eps * scale))]
    # A true infinity is integrable, unlike rounding errors over w.
    infinite = (sizes[0] > 1.01 * sizes[8]) & (sizes[0] * (x[0] / x[8]) < 0.9 * sizes[8])
    settles = (first <= math.sqrt(info.eps) * scale) & jnp.isfinite(scale)
    return Limit(jnp.where(settles, x[0], 0), infinite)


def guarded_at_zeros(
    f: Function, a: jax.Array, result: jax.Array, w: jax.Array, v: jax.Array, given: DTypeLike
) -> jax.Array:
    """Returns `result`, which is f(A)."""
    zero, null, limit = 0 * w[:1], w == 0, slope_limit(f, w)
    no_slope, no_curvature = (
        null.any() & ~jnp.isfinite(lax.stop_gradient(g(zero))[0])
        for g in (derivative(f), derivative(derivative(f)))
    )
    no_slope &= limit.point == 0
    basis = jnp.where(null[None], v, 0)
    rows = jnp.any(largest_part(basis) > resolution(w.dtype, len(w)), axis=1)
    guard = _NullGuard((extra_eps(given) or float(jnp.finfo(w.dtype).eps)) ** (2 / 3))
    facts = basis, rows, no_slope, no_slope & ~limit.infinite
    result = guarded(guard, (a, result), facts, a)[1]
    block = rows[None] & rows[:, None]
    return with_unknown_curvature(
        result, a, guard.raises_rank, block, basis, no_curvature, whole=True
    )


@dataclasses.dataclass(frozen=True)
class _NullGuard:
    share: float  # The part of a tangent that may be rounding.
    sinks: ClassVar[int] = 1

    def raises_rank(self, x: jax.Array, _: Any, basis: jax.Array, asked: jax.Array) -> jax.Array:
        """If `asked`, whether `x` has a block within the span of `basis`."""
        probe = product(basis, generic((len(basis), 1), basis.dtype, seed=5))
        block = product(adjoint(basis), product(x, probe) + product(adjoint(x), probe))
        reach = product(jnp.abs(basis).T, product(jnp.abs(x), jnp.abs(probe)))
        floor = self.share**2 * jnp.max(jnp.abs(x))
        return asked & (jnp.max(jnp.abs(block)) > self.share * jnp.max(reach) + floor)

    def tangents(self, order: Order, facts: Any, tangents: Any) -> Any:
        (basis, _, no_slope, _), (da, result) = facts, tangents
        return da, spoiled(result, self.raises_rank(da, None, basis, no_slope))

    def cotangents(self, order: Order, facts: Any, used: Any, cotangents: Any) -> Any:
        """Where the slope is infinite no derivative exists, and 0 serves a loss of x in x xᴴ."""
        (basis, rows, _, unknown), (by_a, g) = facts, cotangents
        refused = self.raises_rank(g.conj(), None, basis, unknown)
        return spoiled(by_a, refused & rows[None] & rows[:, None]), g
