"""Which eigenvalues or singular values rounding cannot tell apart, and a basis for their vectors.

Values that are well apart on the scale of the largest need no further thought. For the others each
value gets a bound of its own, since a graded matrix fixes its small values far better than that.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxdiff._branch import quick_or_careful
from jaxdiff._entrywise import flushed
from jaxdiff._inputs import inexact_dtype, working_dtype
from jaxdiff.linalg._algebra import adjoint, diagonal_matrix, product
from jaxdiff.linalg._basis import ANGLE, generic_turn, tilted, unitary


def resolution(dtype: DTypeLike, size: int) -> float:
    """The relative error that forming and decomposing a matrix of this size leaves, with room."""
    return 8 * (2 + math.log2(max(size, 1))) * float(jnp.finfo(dtype).eps)


def tie_tolerance(spectrum: jax.Array, size: int) -> jax.Array:
    """Values further apart than this are never tied.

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
    """How far each value has moved because `a` came in half precision."""
    if not extra_eps(given) or not a.size:
        return 0 * jnp.abs(values)  # Unlike a constant, this is sharded as the values are.
    tiny = float(jnp.finfo(given).tiny)  # Below it, an ulp no longer shrinks.
    reach = _reach(jnp.maximum(jnp.abs(lax.stop_gradient(a)), tiny), u, v)
    # In a large matrix the errors do not all pull one way.
    limit = jnp.max(jnp.abs(values)) + math.sqrt(max(a.shape)) * tiny
    return extra_eps(given) / 2 * jnp.minimum(reach, limit)


def _reach(a: jax.Array, u: jax.Array, v: jax.Array) -> jax.Array:
    """|u|ᵀ |A| |v|: an ulp in each entry moves uᴴ A v by at most eps times this."""
    return jnp.sum(jnp.abs(u) * product(jnp.abs(a), jnp.abs(v)), axis=0)


class Spectrum(NamedTuple):
    """The values of a decomposition, and what rounding has done to each."""

    values: jax.Array
    noise: jax.Array  # Two values are tied if they differ by no more than the sum of theirs.
    exact: jax.Array  # Whether its ties are known to be exact, and not only too close to tell.
    reach: jax.Array  # How far it can move if each entry of the matrix changes by its own size.

    def tied(self, k: int, sign: int = -1) -> jax.Array:
        """For j below `k`, whether valuesⱼ + sign · valuesᵢ is only noise."""
        gaps = flushed(self.values[None, :k] + sign * self.values[:, None])
        return jnp.abs(gaps) <= self.noise[None, :k] + self.noise[:, None]

    @property
    def null(self) -> jax.Array:
        return jnp.abs(self.values) <= self.noise

    def inverse_gaps(self, k: int, sign: int = -1) -> jax.Array:
        """1 / (valuesⱼ + sign · valuesᵢ) for j below `k`, and 0 at ties. Nothing is broadened."""
        return _inverse(self.values[None, :k] + sign * self.values[:, None], self.tied(k, sign))

    def close(self, k: int, sides: int) -> jax.Array:
        """The pairs of the first `k` with a small gap, whose vectors have every derivative."""
        tied, kept = self.tied(k), self.values[:k]
        regular = ~tied[k:].any(axis=0) & ~(self.null[:k] & (sides == 2))
        small = jnp.abs(kept[None] - kept[:, None]) < jnp.abs(kept[None] + kept[:, None]) / 8
        return small & ~tied[:k] & regular[None] & regular[:, None]

    def inverses(self, k: int) -> jax.Array:
        return _inverse(self.values, self.null)[:k]


def _inverse(gaps: jax.Array, tied: jax.Array) -> jax.Array:
    return jnp.where(tied, 0, 1 / jnp.where(tied, 1, gaps))


def measured(a: jax.Array, u: jax.Array, values: jax.Array, v: jax.Array) -> Spectrum:
    """Checks Uᴴ A V against the values. Each is `exact` if its own vectors show no error."""
    size, eps = max(a.shape), float(jnp.finfo(a.dtype).eps)
    tolerance, reach = tie_tolerance(values, size), flushed(_reach(a, u, v))
    defect = jnp.abs(product(adjoint(u), product(a, v)) - diagonal_matrix(values, a))
    near = jnp.abs(values[None] - values[:, None]) <= tolerance
    error = flushed(jnp.max(jnp.where(near, jnp.maximum(defect, defect.T), 0), axis=0))
    # An error that stands out from the rounding of this very test may be 3% of a gap.
    proven = jnp.minimum(32 * (error - 2 * eps * reach), tolerance / 3)
    noise = resolution(a.dtype, size) / 2 * jnp.abs(values) + jnp.maximum(10 * eps * reach, proven)
    # In a large matrix the entries do not all pull one way.
    reach = jnp.minimum(reach, jnp.max(jnp.abs(values)))
    return Spectrum(values, jnp.minimum(noise, tolerance / 2), error == 0, reach)


Sides = tuple[jax.Array, ...]  # The vectors: one matrix for `eigh`, and two for `svd`.


def examined(
    a: jax.Array, values: jax.Array, sides: Sides, k: int, given: DTypeLike, span_only: bool
) -> tuple[Spectrum, Sides]:
    """Finds the ties that touch the first `k` vectors, and gives each cluster a generic basis.

    In such a basis the diagonal of a cluster's block shows whether the whole block is a multiple of
    the identity. In LAPACK's, which is often the axes, it does not.

    Args:
        a: The matrix.
        values: Its eigenvalues or singular values.
        sides: Their vectors.
        k: How many are kept.
        given: The dtype that `a` came in.
        span_only: Whether the caller sees only the span of the kept vectors.
    """
    top = jnp.broadcast_to(jnp.max(jnp.abs(values), initial=0), values.shape)
    spectrum = Spectrum(values, resolution(a.dtype, max(a.shape)) / 2 * top, top < 0, top)
    if not a.size:
        return spectrum, sides
    half = 0.0 if span_only else extra_eps(given)
    careful = functools.partial(_careful, lax.stop_gradient(a), values, sides, k, half, span_only)
    if half:
        return careful()
    return quick_or_careful(
        lambda: (~_involved(spectrum, k, len(sides), span_only), (spectrum, sides)), careful
    )


def _involved(spectrum: Spectrum, k: int, sides: int, span_only: bool) -> jax.Array:
    """Which values have a tie that the caller can see."""
    n = len(spectrum.values)
    rows, columns = (lax.broadcasted_iota("int32", (n, k), axis) for axis in (0, 1))
    pairs = spectrum.tied(k) & (rows >= k if span_only else rows != columns)
    involved = pairs.any(axis=1) | jnp.pad(pairs.any(axis=0), (0, n - k))
    return involved | (spectrum.null & spectrum.null[:k].any()) if sides == 2 else involved


@functools.partial(jax.jit, static_argnums=(3, 4, 5))  # Traced once, though it serves two branches.
def _careful(
    a: jax.Array, values: jax.Array, sides: Sides, k: int, half: float, span_only: bool
) -> tuple[Spectrum, Sides]:
    n, spectrum = len(values), measured(a, sides[0], values, sides[-1])
    tied, null = spectrum.tied(n), spectrum.null & (len(sides) == 2)
    equal = (values[None] == values[:, None]) & spectrum.exact[:, None]
    exact = jnp.all(equal | ~tied, axis=0) & ((values == 0) | ~null)

    # In half precision, the term of a gap below this has no digits.
    widest = spectrum._replace(noise=spectrum.noise + 3 * half * spectrum.reach)
    involved = _involved(widest, k, len(sides), span_only)
    pairs = widest.tied(n) & involved[None] & involved[:, None] & ~jnp.eye(n, dtype=bool)
    # Vectors that only half precision confuses are well defined, and must not visibly move.
    angles = pairs.astype(values.dtype) * jnp.where(tied, ANGLE, ANGLE / 256)
    turn = generic_turn(angles, a.dtype, seed=1)
    if len(sides) == 1:
        return spectrum._replace(exact=exact), (product(sides[0], unitary(turn)),)
    # Nothing ties the two vectors of a zero to each other, or to the span of a thin factor.
    null &= involved
    apart = generic_turn((null[None] & null[:, None]).astype(values.dtype) * ANGLE, a.dtype, seed=2)
    # As one batch: two batched LAPACK calls side by side can deadlock XLA's thread pool.
    both = jax.vmap(unitary)(jnp.stack([turn + apart, turn]))
    sides = tuple(tilted(product(q, both[i]), null) for i, q in enumerate(sides))
    return spectrum._replace(exact=exact), sides
