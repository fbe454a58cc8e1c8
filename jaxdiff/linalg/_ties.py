"""When two eigenvalues or singular values count as equal.

Among the vectors that a caller gets one by one, a gap that is only rounding must never pass for a
real one: its term would be noise over noise. There the tolerance has room to spare. Across the cut
of a truncation, and between the two sides of a polar factor, a term that is left out is the greater
harm, since decaying spectra put real values far below that tolerance. There each value is tested.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxdiff._inputs import inexact_dtype, working_dtype
from jaxdiff.linalg._algebra import adjoint, product, weighted


def resolution(dtype: DTypeLike, size: int) -> float:
    """The relative error that forming and decomposing a matrix of this size leaves, with room."""
    return 8 * (2 + math.log2(max(size, 1))) * float(jnp.finfo(dtype).eps)


def tie_tolerance(spectrum: jax.Array, size: int) -> jax.Array:
    """Values no further apart than this are tied, and one no larger is zero.

    Args:
        spectrum: The eigenvalues or singular values along the last axis, which the result lacks.
        size: The longer side of the matrix.
    """
    return resolution(spectrum.dtype, size) * jnp.max(jnp.abs(spectrum), axis=-1, initial=0)


def extra_eps(given: DTypeLike) -> float:
    """The precision of an input that is decomposed in a finer one, and otherwise 0."""
    dtype = inexact_dtype(np.dtype(given))
    return 0.0 if dtype == working_dtype(dtype) else float(jnp.finfo(dtype).eps)


def input_rounding(
    a: jax.Array, u: jax.Array, values: jax.Array, v: jax.Array, given: DTypeLike
) -> jax.Array:
    """How far each value has moved because `a` came in half precision.

    Half an ulp in each entry moves uᴴ A v by at most eps |u|ᵀ |A| |v| / 2. There is no room to
    spare in this bound: with two or three digits, any would swallow ordinary gaps.
    """
    if not extra_eps(given) or not a.size:
        return 0 * jnp.abs(values)  # Unlike a constant, this is sharded as the values are.
    tiny = float(jnp.finfo(given).tiny)  # Below it, an ulp no longer shrinks.
    entries = jnp.maximum(jnp.abs(lax.stop_gradient(a)), tiny)
    reach = jnp.sum(jnp.abs(u) * product(entries, jnp.abs(v)), axis=0)
    # In a large matrix the errors do not all pull one way.
    limit = jnp.max(jnp.abs(values)) + math.sqrt(max(a.shape)) * tiny
    return extra_eps(given) / 2 * jnp.minimum(reach, limit)


class Noise(NamedTuple):
    """For each value of a spectrum, how far rounding may have moved it."""

    from_zero: jax.Array
    from_tie: jax.Array  # Two values share the tolerance of their gap.

    @classmethod
    def ample(cls, values: jax.Array, size: int) -> "Noise":
        tolerance = jnp.broadcast_to(tie_tolerance(values, size), values.shape)
        return cls(tolerance, tolerance / 2)

    def widened(self, rounding: jax.Array) -> "Noise":
        return Noise(self.from_zero + rounding, self.from_tie + rounding)

    def inverse_gaps(self, values: jax.Array, rows: slice, k: int) -> jax.Array:
        """1 / (valuesⱼ − valuesᵢ) for i in `rows` and j below `k`, and 0 at ties."""
        gaps = values[None, :k] - values[rows, None]
        return _inverse(gaps, self.from_tie[None, :k] + self.from_tie[rows, None])

    def inverse_sums(self, values: jax.Array, k: int) -> jax.Array:
        """1 / (valuesⱼ + valuesᵢ) for j below `k`, and 0 between zeros."""
        sums = values[None, :k] + values[:, None]
        return _inverse(sums, self.from_zero[None, :k] + self.from_zero[:, None])

    def inverses(self, values: jax.Array, k: int) -> jax.Array:
        return _inverse(values[:k], self.from_zero[:k])


def _inverse(gaps: jax.Array, tolerance: jax.Array) -> jax.Array:
    """Nothing is broadened: every resolved gap keeps its true term."""
    tied = jnp.abs(gaps) <= tolerance
    return jnp.where(tied, 0, 1 / jnp.where(tied, 1, gaps))


def tested_noise(
    a: jax.Array, u: jax.Array, values: jax.Array, v: jax.Array, doubtful: jax.Array
) -> Noise:
    """The noise that A V = U diag(values) shows, if `doubtful`, and never more than is ample."""
    a, ample = lax.stop_gradient(a), Noise.ample(values, max(a.shape))

    def test(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return ~state[0], jnp.minimum(state[1], _errors(a, u, values, v, state[1]))

    # Under `vmap` a `cond` would test always, and this only if some matrix needs it.
    errors = lax.while_loop(lambda state: state[0], test, (doubtful, ample.from_zero))[1]
    return Noise(errors, jnp.minimum(errors, ample.from_tie))


def _errors(
    a: jax.Array, u: jax.Array, values: jax.Array, v: jax.Array, tolerance: jax.Array
) -> jax.Array:
    # Were the work independent of the loop's state, it could be hoisted out and always done.
    a = jnp.where(tolerance[0] > 0, a, 0)
    eps, sizes, image = float(jnp.finfo(a.dtype).eps), jnp.abs(values), product(a, v)
    unconfirmed = jnp.abs(jnp.sum(u.conj() * image, axis=0).real - values)
    # This bounds the terms that cancel in uᴴ A v, and so what the rounding of A does to it.
    rows, columns = (jnp.sqrt(jnp.max(jnp.abs(a), axis=axis)) for axis in (1, 0))
    reach = eps * product(rows, jnp.abs(u)) * product(columns, jnp.abs(v))
    # Noise can confirm itself by chance. Below eps, only a value whose vectors are exact counts.
    residual = jnp.sum(jnp.abs(image - weighted(u, values)), axis=0)
    if u is not v:
        residual += jnp.sum(jnp.abs(product(adjoint(a), u) - weighted(v, values)), axis=0)
    floor = jnp.minimum(residual, eps / 2 * jnp.max(sizes))
    return resolution(a.dtype, max(a.shape)) / 2 * sizes + 2 * unconfirmed + reach + floor
