"""The derivatives of norms.

Each op takes the vector and its `Measure`, which is computed once and is not differentiated: the
rule gives the whole derivative as a cotangent of the vector. Every rule is written in terms of
these same ops, so all orders follow.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxdiff import _entrywise as ew
from jaxdiff._norms.measure import Measure, Vector, gradient, shares
from jaxdiff._norms.reduce import Axes, total
from jaxdiff._rule import custom_vjp
from jaxdiff._rule.api import set_formula

_op = functools.partial(custom_vjp, nondiff_argnums=(0, 1))


def _define(op: custom_vjp, backward: Any) -> None:
    """Sets a rule whose residuals are the op's array arguments."""
    op.defvjp(
        lambda p, axes, *args: (op(p, axes, *args), args),
        lambda p, axes, args, g: backward(p, axes, g, *args),
    )


@_op
def scaled_norm(p: float, axes: Axes, xs: Vector, m: Measure, shift: jax.Array) -> jax.Array:
    """‖x‖ / 2^shift."""
    return m.size * ew.power_of_two(m.exponent - shift)


def _scaled_norm_backward(
    p: float, axes: Axes, g: jax.Array, xs: Vector, m: Measure, shift: jax.Array
) -> tuple[Any, ...]:
    g = g * ew.power_of_two(-shift)
    return [ew.times(d, g) for d in _direction(p, axes, xs, m)], None, None


@_op
def sum_of_squares(p: float, axes: Axes, xs: Vector, m: Measure) -> jax.Array:
    """‖x‖², for p = 2."""
    return ew.times(m.top, *[ew.power_of_two(m.exponent)] * 2)


def _sum_of_squares_backward(
    p: float, axes: Axes, g: jax.Array, xs: Vector, m: Measure
) -> tuple[Any, ...]:
    return [ew.times(x.conj(), g, jnp.full((), 2, g.dtype)) for x in xs], None


@_op
def rescaled(p: float, axes: Axes, xs: Vector, m: Measure, radius: jax.Array) -> list[jax.Array]:
    """radius · x / ‖x‖, and 0 at the zero vector."""
    first, second = _ratio(radius, m.size, m)
    if p < math.inf:
        return [ew.times(x, first, second) for x in xs]
    # The largest entry must come out as `radius` exactly: round the factor up, and cut the excess.
    largest = ew.times(m.size, ew.power_of_two(m.exponent) * first)
    for _ in range(2):
        second = jnp.where(
            (largest * second < radius) & (m.size > 0), jnp.nextafter(second, jnp.inf), second
        )
    bound = radius + 0 * m.size  # NaN with the size, which XLA's minimum might otherwise drop.
    return [ew.clipped(ew.times(x, first, second), bound) for x in xs]


def _rescaled_backward(
    p: float, axes: Axes, gs: Vector, xs: Vector, m: Measure, radius: jax.Array
) -> tuple[Any, ...]:
    # ∂x = (g - c ∂‖x‖) radius / ‖x‖ and ∂radius = c, where c = Re Σ g x / ‖x‖.
    # The minus signs cancel in pairs. Without them XLA would share the scaled x and the broadcast
    # factors between kernels, and on the CPU write each to memory at full size.
    size = scaled_norm(p, axes, xs, m, m.exponent)
    if p == math.inf:
        # From the result itself, whose maximum is exact however a device divides.
        units = rescaled(p, axes, xs, m, jnp.ones_like(radius))
        c = sum(total([y * g], axes).real for y, g in zip(units, gs, strict=True))
    else:
        c = total(map(ew.real_product, [ew.times(x, -m.scale) for x in xs], gs), axes)
        c = -c / jnp.where(size == 0, 1, size)
    c = jnp.where(size == 0, 0, c)  # Keeps the last pass out of the sum's kernel, which is slower.
    first, second = _ratio(radius, size, m)
    pairs = zip(gs, _direction(p, axes, xs, m), strict=True)
    return [ew.times(g - ew.times(d, c), -second, -first) for g, d in pairs], None, c


def _ratio(radius: jax.Array, size: jax.Array, m: Measure) -> tuple[jax.Array, jax.Array]:
    """radius / ‖x‖ as two factors, the first of them 1 unless one number cannot hold it."""
    part = radius * ew.reciprocal_or_zero(size)
    whole = part * m.scale
    fits = jnp.isfinite(whole) & ((whole >= jnp.finfo(whole.dtype).tiny) | (part == 0))
    return jnp.where(fits, 1, m.scale), part * jnp.where(fits, m.scale, 1)


@_op
def _direction(p: float, axes: Axes, xs: Vector, m: Measure) -> list[jax.Array]:
    """∂‖x‖."""
    return gradient(xs, m, p)


def _direction_backward(
    p: float, axes: Axes, gs: Vector, xs: Vector, m: Measure
) -> tuple[Any, ...]:
    """Differentiates the textbook formula, which `gradient` evaluates with more care."""

    def formula(xs: Vector) -> list[jax.Array]:
        if p == 1:
            return [ew.sign(x).conj() for x in xs]
        if p == math.inf:
            # Only maxima have a curvature; that of a tiny entry could overflow.
            pairs = zip(xs, shares(xs, m), strict=True)
            return [ew.times(ew.sign(jnp.where(s == 0, 0, x)).conj(), s) for x, s in pairs]
        units = rescaled(p, axes, xs, m, jnp.ones_like(m.size))
        return [ew.signed_power(y, p - 1).conj() for y in units]

    return *jax.vjp(formula, xs)[1](gs), None


def _squares(axes: Axes, xs: Vector, *_: Any) -> jax.Array:
    return total([(x * x.conj()).real for x in xs], axes)


def _length(axes: Axes, xs: Vector, m: Measure, shift: jax.Array) -> jax.Array:
    length = jnp.sqrt(_squares(axes, xs))
    return length * jnp.exp2(-shift.astype(length.dtype))


def _unit(axes: Axes, xs: Vector, m: Measure, radius: jax.Array) -> list[jax.Array]:
    length = jnp.sqrt(_squares(axes, xs))
    return [radius * x / jnp.where(length == 0, 1, length) for x in xs]


def _euclidean(formula: Any, p: float, axes: Axes) -> Any:
    return functools.partial(formula, axes) if p == 2 else None


for _own, _formula in (scaled_norm, _length), (sum_of_squares, _squares), (rescaled, _unit):
    set_formula(_own, functools.partial(_euclidean, _formula))
_define(scaled_norm, _scaled_norm_backward)
_define(sum_of_squares, _sum_of_squares_backward)
_define(rescaled, _rescaled_backward)
_define(_direction, _direction_backward)
