"""Divided differences of a function on a spectrum, accurate at every gap.

The quotient (f(y) − f(x)) / (y − x) cancels when the gap is small, and the mean of f′ by
quadrature is poor when it is large. What counts as small depends on f and not on the matrix, so no
threshold on the gap decides. Both are computed, and the quadrature is taken where the quotient
cannot tell it from the truth. A kink or a jump between x and y thus gets the quotient.

A function that cancels inside, as exp(w) − 1 does, is noisier than its size suggests, and its noise
looks like a small jump. So the noise is measured, and no more than that is forgiven.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdiff._branch import quick_or_careful
from jaxdiff._entrywise import flushed, reciprocal_or_zero, rounded, settled
from jaxdiff._rule.refusal import spoiled
from jaxdiff.linalg._algebra import product, weighted
from jaxdiff.linalg._null_space import Function, derivative, slope_limit

# Lobatto's five-point rule on [0, 1], and Simpson's, which shares its nodes and gauges its error.
_NODES = (0, 0.5 - math.sqrt(21) / 14, 0.5, 0.5 + math.sqrt(21) / 14, 1)
_LOBATTO = (1 / 20, 49 / 180, 16 / 45, 49 / 180, 1 / 20)
_SIMPSON = (1 / 6, 0, 2 / 3, 0, 1 / 6)
# This many times the bound on its rounding error, a disagreement is no noise.
_SIGNIFICANT = 64


class Differences(NamedTuple):
    """The two ways to a table of divided differences, and the choice between them."""

    quadrature: jax.Array
    quotient: jax.Array
    close: jax.Array  # Where the quadrature is the better one.
    error: jax.Array  # A bound on the rounding error of the better one.
    abrupt: jax.Array  # Where f seems to jump, since the quadrature has converged and yet fails.

    @property
    def table(self) -> jax.Array:
        return jnp.where(self.close, self.quadrature, self.quotient)


def first_differences(f: Function, w: jax.Array, lazily: bool = True) -> Differences:
    """f[wᵢ, wⱼ]. If `lazily`, the noise of `f` is measured only if the table depends on it."""
    values, slopes = f(w), _between(f, derivative(f), w, slope_limit(f, w).point)
    rise, rounding = values[None] - values[:, None], _error(w, values, slopes[0][:, 0])

    def with_error(error: jax.Array) -> Differences:
        return _differences(w, rise, error[None] + error[:, None], slopes)

    def unmeasured() -> tuple[jax.Array, jax.Array]:
        return ~with_error(rounding).abrupt, jnp.zeros_like(w)

    noise = quick_or_careful(unmeasured, lambda: _noise(f, w)) if lazily else _noise(f, w)
    return with_error(rounding + noise / 4)


@dataclasses.dataclass(frozen=True, eq=False)
class SecondOrder:
    """What Σⱼ f[wᵢ, wⱼ, wₖ] Eᵢⱼ Eⱼₖ needs, in matrices where the plain sum would take n³ numbers.

    If wᵢ and wₖ are far apart, f[wᵢ, wⱼ, wₖ] = (f[wᵢ, wⱼ] − f[wⱼ, wₖ]) / (wᵢ − wₖ). If they are
    near, it is the mean of f[wᵢ, wᵢ, wⱼ] and f[wₖ, wₖ, wⱼ]. Either sum is a matrix product.
    """

    first: jax.Array  # f[wᵢ, wⱼ]
    second: jax.Array  # f[wᵢ, wᵢ, wⱼ]
    inverse_gaps: jax.Array  # 1 / (wᵢ − wₖ), and 0 where they are near.

    def __call__(self, e: jax.Array) -> jax.Array:
        sloped = weighted(e, self.first)
        far = weighted(product(sloped, e) - product(e, sloped), self.inverse_gaps)
        near = product(weighted(e, self.second), e) + product(e, weighted(e, self.second.T))
        return jnp.where(self.inverse_gaps == 0, near / 2, far)


def second_order(f: Function, w: jax.Array) -> SecondOrder:
    first = first_differences(f, w, lazily=False)
    slopes, gaps, noise = first.table, _gaps(w).T, _noise(derivative(f), w) / 4
    error = first.error + jnp.where(first.close, noise[None] + noise[:, None], 0)
    curvatures = _between(f, derivative(derivative(f)), w, jnp.zeros_like(w[0]))
    second = _differences(
        w,
        slopes - jnp.diagonal(slopes)[:, None],
        error + jnp.diagonal(error)[:, None],
        [(1 - t) * sample for t, sample in zip(_NODES, curvatures, strict=True)],
    ).table
    near = _near(w, *lax.stop_gradient((slopes, second, error)))
    second = spoiled(second, _curvature_underflows(f, w))
    return SecondOrder(slopes, second, jnp.where(near, 0, reciprocal_or_zero(gaps)))


def _curvature_underflows(f: Function, w: jax.Array) -> jax.Array:
    """Whether f″, or a step on JAX's way to it, has left the range though the slope does change."""
    info, step, boost = jnp.finfo(w.dtype), 2.0**-10, 2.0**32
    x, least = rounded(jnp.stack([w, w * (1 - step), w])), float(info.tiny / info.eps)
    tangents = settled(jnp.ones_like(x) * np.array([[1], [1], [boost]], w.dtype))
    slopes, curvatures = lax.stop_gradient(jax.jvp(derivative(f), (x,), (tangents,)))
    # Times |w|, all of these are in range. Just above its end, the quadrature's terms are not.
    size, run = jnp.abs(w), (x[0] - x[1]).astype(slopes.dtype)
    curvatures = weighted(jnp.where(jnp.abs(curvatures) < 2**12 * info.tiny, 0, curvatures), size)
    slopes, curvatures = settled(weighted(slopes, size)), settled(curvatures)
    rise = slopes[0] - slopes[1]
    missing = jnp.abs(rise - (curvatures[0] / 2 + curvatures[1] / 2) * run)
    extreme = (jnp.abs(rise) < settled(least * size) * step * size) | (size > least**-0.5)
    noise = jnp.abs(rise) / 256 + 8 * info.eps * jnp.abs(slopes[0])
    # Where subnormals are kept, digits go gradually. A larger tangent keeps them.
    lost = jnp.abs((curvatures[0] - curvatures[2] / boost) * run)
    floor = step * info.eps * jnp.nanmax(jnp.abs(slopes[0]))
    fading = jnp.isfinite(lost) & (lost > jnp.maximum(jnp.abs(rise) / 2**13, floor))
    return jnp.any(extreme & (fading | (missing > jnp.maximum(noise, floor))))


def _near(w: jax.Array, first: jax.Array, second: jax.Array, error: jax.Array) -> jax.Array:
    """Where the mean beats the quotient: it agrees with it, or its two terms agree anyway."""
    gaps, small = _gaps(w).T, float(jnp.finfo(w.dtype).eps) ** (1 / 3)

    def update(worst: tuple[jax.Array, ...], columns: tuple[jax.Array, ...]) -> tuple[tuple, None]:
        slope, curve = columns
        defect = slope[:, None] - slope[None] - weighted(curve[:, None] + curve[None], gaps / 2)
        found = jnp.abs(defect), jnp.abs(curve[:, None] - curve[None])
        return tuple(map(jnp.maximum, worst, found)), None

    start = jnp.zeros_like(error), jnp.abs(second - second.T)
    (defect, change), _ = lax.scan(update, start, (first.T, second.T))
    noise, size = jnp.max(error, axis=1) / 8, jnp.max(jnp.abs(second), axis=1)
    noise = noise[:, None] + noise[None]
    # The mean errs by the square of the relative change, the quotient by eps over it.
    steady = change <= small * (size[:, None] + size[None])
    # Unless a large constant curvature hides the change, as that of w² does in w² + ε sin(w).
    refuted = (defect > _SIGNIFICANT * noise) & (jnp.abs(gaps) > small * jnp.max(jnp.abs(w)))
    return (steady & ~refuted) | (defect <= noise)


def _differences(
    w: jax.Array, rise: jax.Array, error: jax.Array, slopes: Sequence[jax.Array]
) -> Differences:
    """Compares `rise`, which has this `error`, with the mean of `slopes` over each gap."""
    gaps = _gaps(w)
    mean, rough = (_combined(weights, slopes) for weights in (_LOBATTO, _SIMPSON))
    mismatch = jnp.abs(rise - weighted(mean, gaps))
    smooth = 8 * jnp.abs(mean - rough) * jnp.abs(gaps) <= mismatch
    bound = (error + float(jnp.finfo(w.dtype).tiny)) * jnp.where(smooth, _SIGNIFICANT, 1.0)
    close = (gaps == 0) | (jnp.isfinite(mismatch) & (mismatch <= bound))
    # The largest gaps have no inverse.
    shrink = jnp.where(jnp.abs(gaps) > 16, 1 / 16, jnp.ones_like(gaps))
    inverse = reciprocal_or_zero(flushed(w[None] * shrink - w[:, None] * shrink))
    error = jnp.where(close, _rounding(w) * jnp.abs(mean), error * shrink * jnp.abs(inverse))
    quotient = weighted(weighted(rise, shrink), inverse)
    return Differences(mean, quotient, close, lax.stop_gradient(error), smooth & ~close)


def _gaps(w: jax.Array) -> jax.Array:
    return flushed(w[None] - w[:, None])


def _noise(f: Function, w: jax.Array) -> jax.Array:
    """How far `f` strays from its slope, over steps that grow until it has begun to follow it.

    Noise lies on both sides of a point, and a jump on one.
    """
    info, size = jnp.finfo(w.dtype), jnp.abs(w)
    shortest = math.sqrt(info.eps) * jnp.maximum(size, info.eps**2 * jnp.max(size))
    steps = (
        np.outer([-1, 1], 3.7 ** np.arange(40))[..., None].astype(w.dtype) * shortest[None, None]
    )
    # Each point must be the same number to `f` and in the differences below.
    x = rounded(jnp.stack([w[None, None] + steps / 2, w[None, None] + steps]))
    (_, ends), (middle, last) = lax.stop_gradient(jax.jvp(f, (x,), (jnp.ones_like(x),)))
    start, first = lax.stop_gradient(jax.jvp(f, (w[None, None],), (jnp.ones_like(w)[None, None],)))
    rise = (first / 6 + middle / 1.5 + last / 6) * (x[1] - w[None, None]).astype(ends.dtype)
    strays = jnp.abs(ends - start - rise)
    follows = strays <= jnp.abs(rise) / 256 + _error(x[1], ends, last)
    # One step can follow by chance.
    rungs = lax.broadcasted_iota("int32", follows.shape, 1)
    early = rungs <= jnp.min(jnp.where(follows, rungs, 40), axis=1, keepdims=True) + 2
    noise = jnp.max(jnp.where(early, strays, 0), axis=1)
    noise = jnp.min(jnp.where(early[:, -1] | jnp.isnan(noise), jnp.inf, noise), axis=0)
    return jnp.where(jnp.isfinite(noise), noise, 0)


def _error(x: jax.Array, value: jax.Array, slope: jax.Array) -> jax.Array:
    """How far `value` moves if both it and `x` are rounded."""
    # x f′(x) can overflow where f does not, and an infinite bound would accept any quadrature.
    return _rounding(x) * jnp.abs(value) + rounded(_rounding(x) * jnp.abs(x)) * jnp.abs(slope)


def _combined(weights: Sequence[float], samples: Sequence[jax.Array]) -> jax.Array:
    first, *rest = (weight * x for weight, x in zip(weights, samples, strict=True) if weight)
    return sum(rest, first)


def _rounding(w: jax.Array) -> float:
    return 2 * float(jnp.finfo(w.dtype).eps)


def _between(f: Function, slope: Function, w: jax.Array, near_zero: jax.Array) -> list[jax.Array]:
    """The `slope` of `f`, or a higher derivative, at each node between wᵢ and wⱼ.

    Where `f` is finite at 0 and the derivative is not, that is taken at `near_zero`. If it is not
    finite there either it counts as 0, and `_null_space` refuses what would need it.
    """
    x = jnp.stack([w[:, None] + t * (w[None] - w[:, None]) for t in _NODES[1:-1]])
    zero = jnp.zeros_like(w[0])
    rooted = (x == 0) & jnp.isfinite(f(zero)) & ~jnp.isfinite(slope(zero))
    x = jnp.where(rooted, near_zero, x)
    found = lax.stop_gradient(slope(x))
    regular = jnp.isfinite(found)
    # The parameters' cotangents must not meet an infinity, even at a node that goes unused.
    largest = w[jnp.argmax(jnp.abs(w))]
    samples = slope(jnp.where(regular, x, jnp.where(largest == 0, 1, largest)))
    samples = jnp.where(regular, samples, jnp.where(rooted, 0, found))
    ends = jnp.diagonal(samples[0])
    return [ends[:, None], *samples, ends[None]]
