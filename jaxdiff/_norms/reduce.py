"""Reductions over several arrays at once, taken as one vector. None is differentiated here."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# The axes of a single array, which the result keeps with length 1; or None for every entry of
# every array, which gives a scalar.
Axes = tuple[int, ...] | None

_FOLD, _LANES = 8, 256


def total(xs: Iterable[jax.Array], axes: Axes) -> jax.Array:
    return functools.reduce(operator.add, [x.sum(axes, keepdims=axes is not None) for x in xs])


def maximum(xs: Iterable[jax.Array], axes: Axes) -> jax.Array:
    """The largest of non-negative entries. XLA's CPU kernel may skip a NaN: see `peak`."""
    maxima = [x.max(axes, keepdims=axes is not None, initial=0) for x in xs]
    return functools.reduce(jnp.maximum, maxima)


def peak(xs: Sequence[jax.Array], axes: Axes) -> tuple[jax.Array, jax.Array]:
    """The largest of non-negative entries and how often it occurs; NaN if any entry is NaN."""
    parts = [part for x in xs for part in _folded(x, axes)]
    top = maximum((values for values, _ in parts), axes)
    ties = total((jnp.where(v == top, counts, jnp.minimum(v, 0)) for v, counts in parts), axes)
    return jnp.where(jnp.isnan(ties), ties, top), ties


def _folded(x: jax.Array, axes: Axes) -> list[tuple[jax.Array, jax.Array]]:
    """Shrinks a long vector to an eighth, as maxima and their counts.

    That finds the maximum and its ties in one pass over memory instead of two. The group's members
    lie a whole number of SIMD lanes apart, so that the loop vectorises.
    """
    kept = 0 if axes is None else x.ndim - len(axes)
    length = math.prod(x.shape[kept:])
    if jax.export.is_symbolic_dim(x.size):
        return [(x, jnp.ones_like(x))]
    lanes = min(_LANES, length // (8 * _FOLD) * 8)
    trailing = axes is None or axes == tuple(range(kept, x.ndim))
    mesh = jax.typeof(x).sharding.mesh
    split = any(n > 1 and name not in mesh.manual_axes for name, n in mesh.shape.items())
    if not trailing or lanes < 16 or split or not x.size:  # Reshaping would gather a split array.
        return [(x, jnp.ones_like(x))]

    flat = x.reshape(*x.shape[:kept], length)
    head = length - length % (_FOLD * lanes)
    groups = flat[..., :head].reshape(*x.shape[:kept], -1, _FOLD, lanes)
    zero = np.zeros((), x.dtype)
    parts = [lax.reduce((groups, jnp.ones_like(groups)), (zero, zero), _merge, (kept + 1,))]
    if head < length:
        parts.append((flat[..., head:], jnp.ones_like(flat[..., head:])))
    shape = (*x.shape[:kept], *[1] * (x.ndim - kept - 1), -1)
    return [(values.reshape(shape), counts.reshape(shape)) for values, counts in parts]


def _merge(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    top = jnp.maximum(a[0], b[0])
    return top, jnp.where(a[0] == top, a[1], 0) + jnp.where(b[0] == top, b[1], 0)
