"""The steps that masked ops share.

An entry is always dropped by a select, never by a product with zero: a select stops NaN and inf in
values, tangents and cotangents alike, and shows in the jaxpr which entries are discarded.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Axes = tuple[int, ...]

_BLOCK = 32


def keep(mask: jax.Array, x: jax.Array, other: Any = 0) -> jax.Array:
    """Returns `x` where `mask` holds and `other` elsewhere, in the dtype of `x`."""
    return jnp.where(mask, x, jnp.asarray(other, x.dtype))


def total(x: jax.Array, axes: Axes) -> jax.Array:
    """The sum over `axes`, which stay with length 1."""
    return jnp.sum(x, axes, keepdims=True)


def count(mask: jax.Array, shape: tuple[int, ...], axes: Axes, dtype: Any) -> jax.Array:
    """How many entries of an array of `shape` count along `axes`, without broadcasting `mask`."""
    repeats = math.prod(shape[a] for a in axes if mask.shape[a] == 1)
    length = math.prod(mask.shape[a] for a in axes)
    if axes and mask.shape[axes[-1]] % _BLOCK**2 == 0 and mask.size:
        # XLA fuses a short sum with its input, but copies the mask to floats for a long one. The
        # blocks must come in a number that devices can share without exchanging any.
        last = axes[-1]
        blocks = mask.reshape(*mask.shape[:last], -1, _BLOCK, *mask.shape[last + 1 :])
        mask = jnp.sum(blocks, last + 1, dtype=np.uint8)
    # Floats are summed faster, but float32 counts exactly only up to 2²⁴.
    hits = jnp.sum(mask, axes, dtype=np.int32 if 2**24 < length < 2**31 else dtype, keepdims=True)
    return hits.astype(dtype) * float(repeats)


def any_counts(mask: jax.Array, shape: tuple[int, ...], axes: Axes) -> jax.Array:
    """Whether some entry of an array of `shape` counts along `axes`."""
    return count(mask, shape, axes, np.float32) > 0


def finish(
    value: jax.Array, defined: jax.Array, empty: Any, axes: Axes, keepdims: bool
) -> jax.Array:
    """Puts `empty` where a reduction is not `defined`, and drops the reduced axes if asked to."""
    if not keepdims:
        value, defined = jnp.squeeze(value, axes), jnp.squeeze(defined, axes)
    return jnp.where(defined, value.astype(empty.dtype), empty)
