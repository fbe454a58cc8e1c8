"""Means and softmax within groups of rows."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxdiff._fill import as_fill
from jaxdiff._inputs import aligned_mask, as_array, inexact_dtype, working_dtype
from jaxdiff._sharding import spec_of, with_result_spec
from jaxdiff.masked._arguments import as_indices, as_size, require_real, widen
from jaxdiff.masked._grouping import Grouping, grouping
from jaxdiff.masked._select import keep
from jaxdiff.masked._softmax import below_peak


def segment_mean(
    x: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int,
    *,
    mask: ArrayLike | None = None,
    empty: ArrayLike = 0,
) -> jax.Array:
    """Returns each segment's mean of the rows that count, in shape `(num_segments, *x.shape[1:])`.

    As in `jax.ops.segment_sum`, a row whose id is outside `[0, num_segments)` does not count.
    Value and gradient are summed as a tree, so a long segment is about as accurate as a short one.

    Args:
        x: An array of rows. Integers and booleans become floats.
        segment_ids: The segment of each row, of shape `(len(x),)`, in any order.
        num_segments: How many segments there are. Static.
        mask: True where a row counts, or, with `x`'s rank, an entry. By default all count.
        empty: The result for a segment in which nothing counts. The gradient there is 0.

    Examples:
        >>> print(jd.masked.segment_mean(jnp.array([1.0, 5.0, 3.0]), jnp.array([0, 2, 0]), 3))
        [2. 0. 5.]
    """
    op = "masked.segment_mean"
    x, ids, mask, size = _arguments(op, x, segment_ids, num_segments, mask)
    empty = as_fill(op, "empty", empty, inexact_dtype(x.dtype), (size, *x.shape[1:]))
    return _segment_mean(x, ids, mask, empty, size)


def segment_softmax(
    x: ArrayLike, segment_ids: ArrayLike, num_segments: int, *, mask: ArrayLike | None = None
) -> jax.Array:
    """Returns the softmax over the rows that count within each segment, and 0 at the others.

    A row whose id is outside `[0, num_segments)` does not count. Infinite entries are treated as
    in `softmax`.

    Args:
        x: A real array of rows. Integers and booleans become floats.
        segment_ids: The segment of each row, of shape `(len(x),)`, in any order.
        num_segments: How many segments there are. Static.
        mask: True where a row counts, or, with `x`'s rank, an entry. By default all count.

    Examples:
        >>> x, ids = jnp.array([1.0, 5.0, 1.0, jnp.nan]), jnp.array([0, 1, 0, -1])
        >>> print(jd.masked.segment_softmax(x, ids, 2))
        [0.5 1.  0.5 0. ]
    """
    op = "masked.segment_softmax"
    x, ids, mask, size = _arguments(op, x, segment_ids, num_segments, mask)
    require_real(op, x)
    return _segment_softmax(x, ids, mask, size)


def _arguments(
    op: str, x: Any, segment_ids: Any, num_segments: Any, mask: Any
) -> tuple[jax.Array, jax.Array, jax.Array, int]:
    x = as_array(op, "x", x)
    ids = as_indices(op, "segment_ids", segment_ids)
    if x.ndim == 0 or ids.shape != x.shape[:1]:
        raise ValueError(
            f"{op}: `segment_ids` has shape {ids.shape}, which does not fit `x` of shape "
            f"{x.shape}. Give one id for each row, and put the rows along the first axis of `x`."
        )
    mask = aligned_mask(op, "mask", True if mask is None else mask, x.shape, 0)
    return x, ids, mask, as_size(op, "num_segments", num_segments)


def _members(ids: jax.Array, mask: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """Moves stray rows to a spare last segment, and takes them out of the mask."""
    ids = widen(ids)
    inside = (ids >= 0) & (ids < size)
    return keep(inside, ids, size), mask & jnp.expand_dims(inside, range(1, mask.ndim))


@partial(jax.jit, static_argnums=4)
def _segment_mean(
    x: jax.Array, ids: jax.Array, mask: jax.Array, empty: jax.Array, size: int
) -> jax.Array:
    def means(x: jax.Array, ids: jax.Array, mask: jax.Array, empty: jax.Array) -> jax.Array:
        ids, mask = _members(ids, mask, size)
        x = x.astype(working_dtype(x.dtype))
        n = jax.ops.segment_sum(mask.astype(np.int32), ids, size + 1)
        divisor = jnp.maximum(n, 1).astype(x.real.dtype)
        average = partial(_average, groups=grouping(ids, size + 1), ids=ids, mask=mask, n=divisor)
        value = lax.complex(average(x.real), average(x.imag)) if jnp.iscomplexobj(x) else average(x)
        return keep(n[:size] > 0, value[:size].astype(empty.dtype), empty)

    return with_result_spec(means, (None, *spec_of(x)[1:]), x, ids, mask, jnp.asarray(empty))


def _average(
    x: jax.Array, groups: Grouping, ids: jax.Array, mask: jax.Array, n: jax.Array
) -> jax.Array:
    """A first estimate that cannot overflow, then the mean distance from it."""
    x = keep(mask, x)
    estimate = groups.total(x / n[ids])
    origin = lax.stop_gradient(keep(jnp.isfinite(estimate), estimate))
    refined = origin + groups.total(keep(mask, x - origin[ids])) / n
    return jnp.where(jnp.isfinite(refined), refined, estimate)


@partial(jax.jit, static_argnums=3)
def _segment_softmax(x: jax.Array, ids: jax.Array, mask: jax.Array, size: int) -> jax.Array:
    def weights(x: jax.Array, ids: jax.Array, mask: jax.Array) -> jax.Array:
        ids, mask = _members(ids, mask, size)
        logits = keep(mask, x.astype(working_dtype(x.dtype)), -np.inf)
        peak = jax.ops.segment_max(lax.stop_gradient(logits), ids, size + 1)[ids]
        e = jnp.exp(below_peak(logits, keep(peak != -np.inf, peak)))
        groups = grouping(ids, size + 1)
        # A sum of terms that are not negative is no less than any of them, so no weight exceeds 1.
        sums = groups.spread(groups.total(e))
        alive = mask & (sums != 0)
        return keep(alive, e / keep(alive, sums, 1)).astype(inexact_dtype(x.dtype))

    return with_result_spec(weights, spec_of(x), x, ids, mask)
