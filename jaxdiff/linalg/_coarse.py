"""Finds the derivatives of `eigh` and `svd` that a GPU's coarse products have left without digits.

By default a GPU rounds the operands of a float32 product to three digits (TF32). An op cannot see
the products around it, so it reckons with them wherever the default precision allows them:

- One after it rounds the cotangent, and the rule divides that error by the gaps. In forward mode it
  rounds a tangent of size 1 / gap, which a smooth loss would have cancelled.
- One before it moves the values, and so splits a tie into a gap that is only rounding.

Every large matrix has a pair whose own term is lost in this way, and that is one term among n². So
unlike the tests of `_tie_guard`, these weigh the expected error against the norm of the result.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.typing import DTypeLike

from jaxdiff._core.primitives import HIGHEST, RECORDS, WITH_PRECISION, Kind, Record, entrywise
from jaxdiff._entrywise import largest_part, reciprocal_or_zero
from jaxdiff.linalg._basis import Motion
from jaxdiff.linalg._ties import Spectrum, extra_eps

TF32 = 2.0**-11
_FULL = {"highest", "float32", "F32_F32_F32", "F64_F64_F64"}
_FULL |= {"TF32_TF32_F32_X3", "BF16_BF16_F32_X6", "BF16_BF16_F32_X9"}
# The share of a result that may be error. Random matrices of width 256 come within a third of it.
_SHARE = 1 / 8
# How much smaller than its first derivative the second of a smooth loss is taken to be.
_SECOND = 8


def product_rounding(like: jax.Array, given: DTypeLike) -> jax.Array | None:
    """The relative error of the caller's products, as an array like the real constant `like`.

    It is None if the matrix, which came as dtype `given`, is not in single precision.
    """
    if like.dtype != jnp.float32 or extra_eps(given):
        return None
    is_full = jax.default_matmul_precision.value in _FULL
    return rounding_p.bind(like, precision=HIGHEST if is_full else None)


def _rounding(like: jax.Array, *, precision: Any) -> jax.Array:
    return lax.platform_dependent(
        cpu=lambda: jnp.zeros_like(like),
        default=lambda: jnp.full_like(like, 0 if precision == HIGHEST else TF32),
    )


# It stands for the products around an op. `safe` and the solvers raise its precision with theirs.
rounding_p = Primitive("jaxdiff_product_rounding")
RECORDS[rounding_p] = Record(Kind.ENTRYWISE, entrywise, flat=True)
WITH_PRECISION.add(rounding_p)
rounding_p.def_impl(_rounding)
rounding_p.def_abstract_eval(lambda like, **_: like)
mlir.register_lowering(rounding_p, mlir.lower_fun(_rounding, multiple_results=False))
batching.defvectorized(rounding_p)


class Coarse(NamedTuple):
    """What the tests know of the kept values."""

    rounding: jax.Array  # The `product_rounding`.
    margins: jax.Array  # For each, 1 / the gap to the nearest value that is dropped, or 0.

    @classmethod
    def of(cls, spectrum: Spectrum, k: int, given: DTypeLike) -> "Coarse | None":
        if not k or (rounding := product_rounding(spectrum.values[0], given)) is None:
            return None
        return cls(rounding, jnp.max(jnp.abs(spectrum.inverse_gaps(k)[k:]), axis=0, initial=0))


class CoarseTests(NamedTuple):
    """Each test returns the vectors to refuse."""

    rounding: jax.Array
    margins: jax.Array
    kept: Spectrum
    support: jax.Array  # The rows on which each vector is not zero.
    is_inner: bool  # Whether the derivative is differentiated again.

    def cotangents(
        self, motions: tuple[Motion, ...], slopes: jax.Array, torque: jax.Array, cap: jax.Array
    ) -> jax.Array:
        """Judges each block of the matrix by itself, so that a large one hides no small one.

        Args:
            motions: The cotangents of the vectors, on each side.
            slopes: Those of the values.
            torque: What turns a pair of vectors into each other.
            cap: The most that the torque can be in error.
        """
        inside = functools.reduce(jnp.add, [largest_part(x.inside) for x in motions])
        outward, top = _outward(motions), jnp.max(jnp.abs(self.kept.values))
        pull = jnp.hypot(_length(inside), outward)
        typical = self._per_entry(pull)  # The rounding of a cotangent points anywhere.
        noise = self.rounding * jnp.hypot(inside, typical[None])

        inverse_gaps = jnp.abs(self.kept.inverse_gaps(len(slopes)))
        terms = torque / 2 * inverse_gaps
        errors = jnp.minimum(math.sqrt(2) * noise, cap) / 2 * inverse_gaps
        if self.is_inner:
            # A typical tangent turns each pair at this rate. Only a steep term changes as fast.
            rates = jnp.maximum(self._per_entry(self.kept.reach)[None] * inverse_gaps, 1)
            steepness = terms * (self.kept.reach * reciprocal_or_zero(pull))[None]
            errors *= _SECOND * rates
            terms *= jnp.maximum(_SECOND * jnp.minimum(steepness, rates), 1)
        errors += terms * self._doubt(inverse_gaps)
        leaving = self._per_entry(outward) * self.margins
        at_cut = self.rounding * typical * self.margins + leaving * self._doubt_at_cut

        error = _length(jnp.vstack([errors, at_cut]))
        result = _length(jnp.vstack([terms, leaving, slopes, pull * reciprocal_or_zero(top)]))
        rows = [_length(jnp.where(self.support.T, x[:, None], 0)) for x in (error, result)]
        return (error > 0) & jnp.any(self.support & (rows[0] > _SHARE * rows[1])[:, None], axis=0)

    def tangents(self, motion: Motion, slopes: jax.Array, pairs: jax.Array) -> jax.Array:
        """The loss is not known yet, so it is taken to be smooth in the matrix.

        Args:
            motion: The tangent of the vectors.
            slopes: Those of the values.
            pairs: The vectors that turn into each other by more than rounding.
        """
        values, reach = self.kept.values, self.kept.reach
        rates, outward = largest_part(motion.inside), _outward((motion,))
        # Such a loss cancels the turn across a small gap, but not the rounding of that turn.
        gaps = jnp.abs(values[None] - values[:, None])
        left = rates * jnp.minimum(gaps * reciprocal_or_zero(self._per_entry(reach))[None], 1)
        result = _length(jnp.vstack([left, outward, slopes * reciprocal_or_zero(reach)]))
        excess = _length(jnp.where(pairs, rates, 0)) * reciprocal_or_zero(result)
        lost = self.rounding * excess * (_SECOND * excess if self.is_inner else 1) > _SHARE
        return lost | ((outward > 0) & (self._doubt_at_cut > _SHARE))

    @property
    def _counts(self) -> jax.Array:
        return jnp.maximum(jnp.sum(self.support, axis=0, dtype=self.margins.dtype), 1)

    def _per_entry(self, lengths: jax.Array) -> jax.Array:
        return lengths / jnp.sqrt(self._counts)

    def _doubt(self, inverse_gaps: jax.Array) -> jax.Array:
        """The share of each gap that a product before the op may have made.

        It falls with the width as the gaps of a random matrix do, so that those pass. It thus
        misses a tie that is split as widely as they are, in a wide matrix or among small values.
        """
        drift = 4 * self.rounding * jnp.abs(self.kept.values) / self._counts
        return jnp.minimum(drift[None] * inverse_gaps, 1)

    @property
    def _doubt_at_cut(self) -> jax.Array:
        return self._doubt(self.margins[None])[0]


def _outward(motions: tuple[Motion, ...]) -> jax.Array:
    """The length of each vector's part outside the kept ones."""
    parts = [0 * x.inside[:1] if x.outside is None else x.outside for x in motions]
    return _length(largest_part(jnp.concatenate(parts)))


def _length(x: jax.Array) -> jax.Array:
    """The norm of each column, at any scale."""
    largest = jnp.max(jnp.abs(x), axis=0)
    return largest * jnp.sqrt(jnp.sum((x * reciprocal_or_zero(largest)[None]) ** 2, axis=0))
