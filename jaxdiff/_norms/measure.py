"""The value of a norm and of its gradient, at any scale. `rules` supplies the derivatives."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdiff import _entrywise as ew
from jaxdiff._branch import quick_or_careful
from jaxdiff._norms.reduce import Axes, maximum, peak, total

Vector = Sequence[jax.Array]  # Arrays of one precision, each real or complex.


class Measure(NamedTuple):
    """‖x‖ = size · 2^exponent, with size near 1, and what else the gradient needs.

    With u = x / 2^exponent, which is exact:

    - ord 2: `top` is Σ |u|².
    - ord inf: `top` is max |u|, squared if complex, and `weight` is the number of ties.
    - Others above 1: `top` is max |u|, and `weight` is Σ (|u| / top)^ord.
    """

    exponent: jax.Array
    size: jax.Array
    top: jax.Array
    weight: jax.Array

    @property
    def scale(self) -> jax.Array:
        return ew.power_of_two(-self.exponent)


def measure(xs: Vector, p: float, axes: Axes) -> Measure:
    xs = [lax.stop_gradient(x) for x in xs]
    if p not in (1, 2, math.inf):
        exponent, us = _scaled(xs, axes)
        magnitudes = [jnp.abs(u) for u in us]
        top = maximum(magnitudes, axes)
        weight = total((_ratio_power(a, top, p) for a in magnitudes), axes)
        return Measure(exponent, top * weight ** (1 / p), top, weight)

    squares = p == 2 or (p == math.inf and _any_complex(xs))

    def reduced(us: Vector) -> tuple[jax.Array, ...]:
        if p == math.inf:
            return peak([_height(u, squares) for u in us], axes)
        return (total(map(ew.squared if squares else jnp.abs, us), axes),)

    def scaled_first() -> tuple[jax.Array, ...]:
        exponent, us = _scaled(xs, axes)
        return exponent, *reduced(us)

    def scaled_afterwards(top: jax.Array, *rest: jax.Array) -> tuple[jax.Array, ...]:
        exponent = ew.exponent_of(top) >> int(squares)
        return exponent, ew.times(top, *[ew.power_of_two(-exponent)] * (1 + squares)), *rest

    def unscaled() -> tuple[jax.Array, tuple[jax.Array, ...]]:
        results = reduced(xs)
        # Above this bound, what 2^39 underflowing squares lose is below one ulp of float32.
        bound = math.sqrt(jnp.finfo(results[0].dtype).tiny)
        return (results[0] > bound) & (results[0] < 1 / bound), scaled_afterwards(*results)

    if p == math.inf and not squares:
        top, ties = reduced(xs)
        exponent, top, *rest = scaled_afterwards(ew.flushed(top), ties)
    else:
        exponent, top, *rest = quick_or_careful(unscaled, scaled_first)
    weight = rest[0] if rest else top
    return Measure(exponent, jnp.sqrt(top) if squares else top, top, weight)


def gradient(xs: Vector, m: Measure, p: float) -> list[jax.Array]:
    """∂‖x‖ in JAX's convention: conj(sign x) (|x| / ‖x‖)^(p - 1)."""
    if p == 1:
        return [jnp.where(m.size == 0, 0, ew.sign(x).conj()) for x in xs]
    inverse = ew.reciprocal_or_zero(m.size)
    if p == 2:
        return [ew.times(x.conj(), m.scale, inverse) for x in xs]
    if p == math.inf:
        signs = [
            ew.times(x.conj(), m.scale, inverse) if jnp.iscomplexobj(x) else ew.sign(x) for x in xs
        ]
        return list(map(ew.times, signs, shares(xs, m)))
    # (top / size)^(p - 1), without raising the rounding error of `size` to that power.
    factor = jnp.where(m.size == 0, 0, m.weight ** (1 / p) * ew.reciprocal_or_zero(m.weight))
    if p < 2:  # A ratio that underflows can have a power that does not, so powers come first.
        q = p - 1
        factor = factor * ew.reciprocal_or_zero(m.top**q)
        return [ew.times(ew.signed_power(x.conj(), q), m.scale**q, factor) for x in xs]
    powers = [_ratio_power(jnp.abs(ew.times(x, m.scale)), m.top, p - 1) for x in xs]
    return [ew.times(ew.sign(x).conj(), t, factor) for x, t in zip(xs, powers, strict=True)]


def shares(xs: Vector, m: Measure) -> list[jax.Array]:
    """Each entry's share of the largest magnitude: 1 / ties at a maximum, and 0 elsewhere."""
    squares, share = _any_complex(xs), ew.reciprocal_or_zero(m.weight)
    # The product keeps a NaN share NaN.
    return [
        jnp.where(_height(ew.times(x, m.scale), squares) == m.top, share, 0 * share) for x in xs
    ]


def _any_complex(xs: Vector) -> bool:
    return any(map(jnp.iscomplexobj, xs))


def _height(x: jax.Array, squares: bool) -> jax.Array:
    """Complex entries are ranked by their squares, in which 5 + 12i and 13 tie exactly."""
    return ew.reproducible_squared(x) if squares else jnp.abs(x)


def _scaled(xs: Vector, axes: Axes) -> tuple[jax.Array, list[jax.Array]]:
    largest = maximum(map(ew.largest_part, xs), axes)
    return ew.exponent_of(ew.flushed(largest)), [ew.times(x, ew.to_unit(largest)) for x in xs]


def _ratio_power(a: jax.Array, top: jax.Array, q: float) -> jax.Array:
    """(a / top)^q for 0 ≤ a ≤ top."""
    inverse = ew.reciprocal_or_zero(top)
    if q <= 4:
        return jnp.where(a >= top, 1, (a * inverse) ** (int(q) if q.is_integer() else q))
    # The power multiplies the ratio's rounding error by q. Near the top, where that matters,
    # a - top is exact and gives the error away.
    near, gap = 2 * a > top, (a - top) * inverse
    ratio = jnp.where(near, 1 + gap, a * inverse)
    error = jnp.where(near, (gap - (ratio - 1)) / jnp.where(near, ratio, 1), 0)
    return jnp.where(a >= top, 1, ratio**q * jnp.exp(jnp.minimum(q * error, 80)))
