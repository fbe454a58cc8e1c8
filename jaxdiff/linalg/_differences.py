"""Divided differences of a function on a spectrum, accurate at every gap.

The quotient (f(y) − f(x)) / (y − x) cancels when the gap is small, and the mean of f′ by
quadrature is poor when it is large. What counts as small depends on f and not on the matrix, so no
threshold on the gap decides. Both are computed, and the quadrature is taken where the quotient
cannot tell it from the truth. A kink or a jump between x and y thus gets the quotient.

A function that cancels inside, as exp(w) − 1 does, is noisier than its size suggests, and its noise
looks like a small jump. So slight disagreement is forgiven, unless f has proved accurate.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdiff._entrywise import reciprocal_or_zero, rounded
from jaxdiff.linalg._algebra import product, weighted
from jaxdiff.linalg._ties import tie_tolerance

Function = Callable[[jax.Array], jax.Array]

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
    refuted: jax.Array  # Where an accurate function shows the quadrature to be wrong.

    @property
    def table(self) -> jax.Array:
        return jnp.where(self.close, self.quadrature, self.quotient)


def first_differences(f: Function, w: jax.Array) -> Differences:
    """f[wᵢ, wⱼ]."""
    values, slopes = f(w), _between(f, _derivative(f), w)
    error, accurate = _error(w, values, slopes[0][:, 0], _rounding(w)), _is_accurate(f, w)
    rise, trusted = values[None] - values[:, None], accurate[None] & accurate[:, None]
    return _differences(w, rise, error[None] + error[:, None], slopes, trusted)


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
    first = first_differences(f, w)
    slopes, gaps = first.table, w[:, None] - w[None]
    curvatures = _between(f, _derivative(_derivative(f)), w)
    second = _differences(
        w,
        slopes - jnp.diagonal(slopes)[:, None],
        first.error + jnp.diagonal(first.error)[:, None],
        [(1 - t) * sample for t, sample in zip(_NODES, curvatures, strict=True)],
        first.refuted,
    ).table
    accurate = jnp.all(_is_accurate(f, w) & _is_accurate(_derivative(f), w))
    near = _near(w, *lax.stop_gradient((slopes, second, first.error)), accurate)
    return SecondOrder(slopes, second, jnp.where(near, 0, reciprocal_or_zero(gaps)))


def _near(
    w: jax.Array, first: jax.Array, second: jax.Array, error: jax.Array, accurate: jax.Array
) -> jax.Array:
    """Where the mean beats the quotient: it agrees with it, or its two terms agree anyway."""
    gaps, small = w[:, None] - w[None], float(jnp.finfo(w.dtype).eps) ** (1 / 3)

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
    return (steady & ~(accurate & refuted)) | (defect <= noise)


def _differences(
    w: jax.Array, rise: jax.Array, error: jax.Array, slopes: Sequence[jax.Array], trusted: jax.Array
) -> Differences:
    """Compares `rise` over each gap with the mean of `slopes`.

    `error` bounds the error of `rise` where it is `trusted`, and may be too low elsewhere.
    """
    gaps, info = w[None] - w[:, None], jnp.finfo(w.dtype)
    mean, rough = (_combined(weights, slopes) for weights in (_LOBATTO, _SIMPSON))
    mismatch = jnp.abs(rise - weighted(mean, gaps))
    smooth = 8 * jnp.abs(mean - rough) * jnp.abs(gaps) <= mismatch
    slack = _error(jnp.max(jnp.abs(w)), jnp.max(jnp.abs(rise)), mean, math.sqrt(info.eps))
    bound = error + float(info.tiny)
    refuted = trusted & (mismatch > _SIGNIFICANT * bound)
    slight = ((mismatch <= slack) & ~refuted) | (jnp.abs(gaps) <= tie_tolerance(w, len(w)))
    close = (gaps == 0) | (jnp.isfinite(mismatch) & ((mismatch <= bound) | (smooth & slight)))
    inverse = reciprocal_or_zero(gaps)
    error = jnp.where(close, _rounding(w) * jnp.abs(mean), error * jnp.abs(inverse))
    quotient = weighted(rise, inverse)
    return Differences(mean, quotient, close, lax.stop_gradient(error), refuted & ~close)


def _is_accurate(f: Function, w: jax.Array) -> jax.Array:
    """Where `f` follows its slope to within rounding, over short steps to one side or the other."""
    steps = math.sqrt(jnp.finfo(w.dtype).eps) * np.outer([-1, 1], np.sqrt([0, 2, 3, 5, 7, 11, 13]))
    # Each point must be the same number to `f` and in the differences below.
    x = rounded(w[None, None] * (1 + steps[..., None]).astype(w.dtype))
    values, slopes = lax.stop_gradient(jax.jvp(f, (x,), (jnp.ones_like(x),)))
    run = jnp.diff(x, axis=1).astype(slopes.dtype)
    mismatch = jnp.diff(values, axis=1) - (slopes[:, 1:] / 2 + slopes[:, :-1] / 2) * run
    follows = jnp.abs(mismatch) <= _error(x, values, slopes, 2 * _rounding(w))[:, 1:]
    return (w == 0) | follows.all(axis=1).any(axis=0)


def _error(x: jax.Array, value: jax.Array, slope: jax.Array, relative: float) -> jax.Array:
    """How far `value` moves if both it and `x` have this relative error."""
    # x f′(x) can overflow where f does not, and an infinite bound would accept any quadrature.
    return relative * jnp.abs(value) + rounded(relative * jnp.abs(x)) * jnp.abs(slope)


def _combined(weights: Sequence[float], samples: Sequence[jax.Array]) -> jax.Array:
    first, *rest = (weight * x for weight, x in zip(weights, samples, strict=True) if weight)
    return sum(rest, first)


def _rounding(w: jax.Array) -> float:
    return 2 * float(jnp.finfo(w.dtype).eps)


def _derivative(f: Function) -> Function:
    return lambda x: jax.jvp(f, (x,), (jnp.ones_like(x),))[1]


def _between(f: Function, derivative: Function, w: jax.Array) -> list[jax.Array]:
    """A derivative of `f` at each node between wᵢ and wⱼ.

    Where `f` is finite at 0 and the derivative is not, as for a root, it counts as 0. The terms
    that it multiplies cancel for any change of the matrix that keeps its rank.
    """
    x = jnp.stack([w[:, None] + t * (w[None] - w[:, None]) for t in _NODES[1:-1]])
    found = lax.stop_gradient(derivative(x))
    regular = jnp.isfinite(found)
    # The parameters' cotangents must not meet an infinity, even at a node that goes unused.
    largest = w[jnp.argmax(jnp.abs(w))]
    samples = derivative(jnp.where(regular, x, jnp.where(largest == 0, 1, largest)))
    rooted = (x == 0) & jnp.isfinite(f(jnp.zeros_like(w[0])))
    samples = jnp.where(regular, samples, jnp.where(rooted, 0, found))
    ends = jnp.diagonal(samples[0])
    return [ends[:, None], *samples, ends[None]]
