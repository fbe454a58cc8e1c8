"""Boolean selection with a static result size."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxdiff._fill import as_fill
from jaxdiff._inputs import aligned_mask, as_array, as_mask, single_axis
from jaxdiff._sharding import even_blocks, may_be_split, whole_along_last, with_result_spec
from jaxdiff.masked._arguments import as_size
from jaxdiff.masked._indexing import take_unchecked
from jaxdiff.masked._select import keep


class Nonzero(NamedTuple):
    """The result of `nonzero`."""

    indices: jax.Array
    mask: jax.Array
    total: jax.Array


class Compressed(NamedTuple):
    """The result of `compress`."""

    values: jax.Array
    mask: jax.Array
    total: jax.Array


def nonzero(mask: ArrayLike, *, size: int | None = None) -> Nonzero:
    """Returns where `mask` holds, in row-major order, padded or cut to a static size.

    A padding index is the length of its axis. Being out of range, it is dropped by
    `x.at[indices].set(...)` and its relatives, so it cannot overwrite a real entry.

    Args:
        mask: A boolean or integer array.
        size: How many indices to return; `mask.size` by default.

    Returns:
        A named tuple. `indices` has shape `(size,)` for a 1-D mask and `(size, ndim)` otherwise.
        `mask`, of shape `(size,)`, tells hits from padding. `total` is the true number of hits,
        even above `size`.

    Examples:
        >>> print(*jd.masked.nonzero(jnp.array([10, 20, -1]) == -1))
        [2 3 3] [ True False False] 1
    """
    mask = as_mask("masked.nonzero", "mask", mask)
    return _nonzero(mask, mask.size if size is None else as_size("masked.nonzero", "size", size))


def compress(
    x: ArrayLike,
    mask: ArrayLike,
    axis: int = 0,
    *,
    size: int | None = None,
    fill: ArrayLike = 0,
) -> Compressed:
    """Returns `x[mask]` along `axis`, padded or cut to a static size.

    Slices that are masked or cut off have gradient 0.

    Args:
        x: The array to select from.
        mask: True for each slice along `axis` to keep.
        axis: The axis to select along.
        size: The result's length along `axis`; that of `x` by default.
        fill: What the padding holds.

    Returns:
        A named tuple. `values` holds the kept slices in order, then padding. `mask`, of shape
        `(size,)`, tells them apart. `total` is the true number of hits, even above `size`.

    Examples:
        >>> x = jnp.array([jnp.nan, 5.0, 7.0])
        >>> print(*jd.masked.compress(x, jnp.isfinite(x)))
        [5. 7. 0.] [ True  True False] 2
    """
    op = "masked.compress"
    x = as_array(op, "x", x)
    axis = single_axis(op, axis, x.shape)
    mask = aligned_mask(op, "mask", mask, x.shape, axis)
    if any(n != 1 for a, n in enumerate(mask.shape) if a != axis):
        raise ValueError(
            f"{op}: `mask` has shape {mask.shape}, but selects whole slices of an array of shape "
            f"{x.shape} along axis {axis}, so it must have shape {(x.shape[axis],)}. To select "
            "single entries, pass `x.ravel()` and `mask.ravel()`."
        )
    size = x.shape[axis] if size is None else as_size(op, "size", size)
    fill = as_fill(op, "fill", fill, x.dtype, (*x.shape[:axis], size, *x.shape[axis + 1 :]))
    return _compress(x, mask, fill, axis, size)


@partial(jax.jit, static_argnums=1)
def _nonzero(mask: jax.Array, size: int) -> Nonzero:
    total = jnp.sum(mask, dtype=int)
    hit = jnp.arange(size) < total
    indices = with_result_spec(_positions, (), mask, hit)
    return Nonzero(indices[:, 0] if mask.ndim == 1 else indices, hit, total)


def _positions(mask: jax.Array, hit: jax.Array) -> jax.Array:
    """The coordinates of the hits, one row for each."""
    if may_be_split(mask):
        flat = _positions_in_place(mask, hit.size)
    else:
        slots = keep(mask.ravel(), jnp.cumsum(mask.ravel(), dtype=int) - 1, hit.size)
        flat = jnp.zeros(hit.size, int).at[slots].set(jnp.arange(mask.size), mode="drop")
    columns = []
    for length in reversed(mask.shape):
        flat, column = jnp.divmod(flat, max(length, 1))
        columns.append(keep(hit, column, length))
    return jnp.stack(columns[::-1], axis=1) if columns else jnp.zeros((hit.size, 0), int)


def _positions_in_place(mask: jax.Array, size: int) -> jax.Array:
    """The flat positions of the hits, by sums alone: `ravel` and `cumsum` gather a split array."""
    slots = position = jnp.zeros(mask.shape, int)
    for axis, length in enumerate(mask.shape):
        counts = jnp.sum(mask, range(axis + 1, mask.ndim), dtype=int)
        slots += jnp.expand_dims(_sum_before(counts), range(axis + 1, mask.ndim))
        position = position * length + lax.broadcasted_iota(position.dtype, mask.shape, axis)
    return jnp.zeros(size, int).at[keep(mask, slots, size)].add(position, mode="drop")


def _sum_before(counts: jax.Array) -> jax.Array:
    """For each entry, the sum of the earlier ones along the last axis."""
    n = even_blocks(counts, -1)
    blocks = counts.reshape(*counts.shape[:-1], n, counts.shape[-1] // n)
    earlier = lax.broadcast_to_rank(jnp.arange(n)[:, None] < jnp.arange(n)[None], blocks.ndim)
    offsets = whole_along_last(keep(earlier, blocks.sum(-1, keepdims=True)).sum(-2))
    return (jnp.cumsum(blocks, -1) - blocks + offsets[..., None]).reshape(counts.shape)


@partial(jax.jit, static_argnums=(3, 4))
def _compress(x: jax.Array, mask: jax.Array, fill: jax.Array, axis: int, size: int) -> Compressed:
    mask = jnp.squeeze(mask, tuple(a for a in range(x.ndim) if a != axis))
    indices, hit, total = _nonzero(jnp.broadcast_to(mask, (x.shape[axis],)), size)
    return Compressed(take_unchecked(x, indices, hit, fill, axis), hit, total)
