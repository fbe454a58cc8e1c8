"""The steps that masked ops share.

An entry is always dropped by a select, never by a product with zero: a select stops NaN and inf in
values, tangents and cotangents alike, and shows in the jaxpr which entries are discarded.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdiff import _one_pass
from jaxdiff._sharding import spec_of, split_alike, vary_alike

Axes = tuple[int, ...]

_BLOCK = (16, 16)


def keep(mask: jax.Array, x: jax.Array, other: Any = 0) -> jax.Array:
    """Returns `x` where `mask` holds and `other` elsewhere, in the dtype of `x`."""
    x, mask, other = split_alike(x, mask, jnp.asarray(other, x.dtype))
    return jnp.where(mask, x, other)


def typed_like(mask: jax.Array, x: jax.Array) -> jax.Array:
    """Returns `x`, typed as split over devices wherever `mask` is. It compiles to nothing.

    A rule that masks `x` itself saves a copy, but its cotangent has this type.
    """
    return keep(mask, x, x)


def total(x: jax.Array, axes: Axes) -> jax.Array:
    """The sum over `axes`, which stay with length 1."""
    return jnp.sum(x, axes, keepdims=True)


def together(axes: Axes, *tasks: tuple[Any, jax.Array]) -> list[jax.Array]:
    """Reduces each array by `lax.add` or `lax.max`, if it can in one pass.

    A mask is counted, in the dtype of the last array. It has no derivative, and a maximum may
    overlook a NaN.
    """
    like, (merges, xs) = tasks[-1][1], zip(*tasks, strict=True)
    starts = [0 if merge is lax.add else -np.inf for merge in merges]
    if not _one_pass.suits(like, axes):
        return [
            count(x, like.shape, axes, like.dtype)
            if x.dtype == bool
            else (jnp.sum if merge is lax.add else jnp.max)(x, axes, keepdims=True, initial=start)
            for merge, x, start in zip(merges, xs, starts, strict=True)
        ]
    # The tree of sums counts exactly up to 2²⁴, and is within rounding beyond.
    arrays = vary_alike(*(jnp.broadcast_to(x, like.shape).astype(like.dtype) for x in xs))

    def merged(a: Any, b: Any) -> list[jax.Array]:
        return [merge(*pair) for merge, *pair in zip(merges, a, b, strict=True)]

    return _one_pass.reduced(arrays, starts, merged, len(axes), fold=16)


def count(mask: jax.Array, shape: tuple[int, ...], axes: Axes, dtype: Any) -> jax.Array:
    """How many entries of an array of `shape` count along `axes`, without broadcasting `mask`."""
    repeats = math.prod(shape[a] for a in axes if mask.shape[a] == 1)
    length = math.prod(mask.shape[a] for a in axes)
    if axes and _splits_into_blocks(mask, last := axes[-1]):
        # XLA fuses a short sum with its input, but copies the mask to floats for a long one.
        blocks = mask.reshape(*mask.shape[:last], -1, *_BLOCK, *mask.shape[last + 1 :])
        mask = jnp.sum(blocks, last + 1, dtype=np.uint8)
        mask = lax.collapse(mask, last, last + 2)
    # Floats are summed faster, but float32 counts exactly only up to 2²⁴.
    long = jax.export.is_symbolic_dim(length) or 2**24 < length < 2**31
    hits = jnp.sum(mask, axes, dtype=np.int32 if long else dtype, keepdims=True)
    return hits.astype(dtype) * jnp.asarray(repeats, dtype)


def _splits_into_blocks(mask: jax.Array, axis: int) -> bool:
    """Whether blocks along `axis` are whole, however devices share it."""
    if jax.export.is_symbolic_dim(mask.size):
        return False
    whole = mask.shape[axis] % (math.prod(_BLOCK) * jax.device_count()) == 0
    return whole and mask.size >= _one_pass.FEW and not any(spec_of(mask))


def any_counts(mask: jax.Array, shape: tuple[int, ...], axes: Axes) -> jax.Array:
    """Whether some entry of an array of `shape` counts along `axes`."""
    return count(mask, shape, axes, np.float32) > 0


def finish(
    value: jax.Array, defined: jax.Array, empty: Any, axes: Axes, keepdims: bool
) -> jax.Array:
    """Puts `empty` where a reduction is not `defined`, and drops the reduced axes if asked to."""
    if not keepdims:
        value, defined = jnp.squeeze(value, axes), jnp.squeeze(defined, axes)
    return keep(defined, value.astype(empty.dtype), empty)
