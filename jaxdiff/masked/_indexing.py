"""Look-ups that never clamp or wrap an index."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdiff._fill import as_fill
from jaxdiff._inputs import aligned_mask, as_array, is_concrete, single_axis, working_dtype
from jaxdiff._sharding import spec_of, tied, with_result_spec
from jaxdiff.masked._arguments import as_indices, widen
from jaxdiff.masked._select import keep


def take(
    x: ArrayLike,
    indices: ArrayLike,
    axis: int = 0,
    *,
    mask: ArrayLike | None = None,
    fill: ArrayLike = 0,
) -> jax.Array:
    """Returns the slices of `x` at the indices that count, and `fill` for the others.

    A masked index may hold anything, and adds nothing to the gradient. One that counts must lie in
    `[0, x.shape[axis])`. If it does not, and `indices` or `mask` is traced or spans processes, its
    result is NaN (for integers and booleans, what `jnp.take` fills with) and its gradient 0.

    NumPy's 64-bit indices are checked at full width. With x64 off, however, `jax.jit` wraps its
    arguments to 32 bits before any check can see them.

    Args:
        x: The array to read.
        indices: Integers. Their shape replaces `axis` in the result.
        axis: The axis that they index.
        mask: True where an index counts, in the shape of `indices`. By default all count.
        fill: The result for a masked index.

    Raises:
        IndexError: An index that counts is out of range, and is known at trace time.

    Examples:
        >>> ids = jnp.array([2, -1, 0])
        >>> print(jd.masked.take(jnp.array([10.0, 20.0, 30.0]), ids, mask=ids >= 0))
        [30.  0. 10.]
    """
    op = "masked.take"
    x = as_array(op, "x", x)
    axis = single_axis(op, axis, x.shape)
    index = as_indices(op, "indices", indices)
    counts = aligned_mask(op, "mask", True if mask is None else mask, index.shape, None)
    shape = x.shape[:axis] + index.shape + x.shape[axis + 1 :]
    fill = as_fill(op, "fill", fill, x.dtype, shape)
    _check_range(op, indices, mask, counts.shape, x.shape, axis)
    return take_unchecked(x, index, counts, fill, axis)


def take_along_axis(
    x: ArrayLike,
    indices: ArrayLike,
    axis: int = -1,
    *,
    mask: ArrayLike | None = None,
    fill: ArrayLike = 0,
) -> jax.Array:
    """Returns one entry of `x` for each index that counts, and `fill` for the others.

    Masked indices and those out of range are treated as in `take`.

    Args:
        x: The array to read.
        indices: Integers of `x`'s rank. Apart from `axis`, the two shapes must broadcast.
        axis: The axis that they index.
        mask: True where an index counts, in the shape of `indices`. By default all count.
        fill: The result for a masked index.

    Raises:
        IndexError: An index that counts is out of range, and is known at trace time.

    Examples:
        >>> scores, labels = jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.array([[1], [-100]])
        >>> print(jd.masked.take_along_axis(scores, labels, mask=labels >= 0)[:, 0])
        [2. 0.]
    """
    op = "masked.take_along_axis"
    x = as_array(op, "x", x)
    axis = single_axis(op, axis, x.shape)
    index = as_indices(op, "indices", indices)
    pairs = list(enumerate(zip(x.shape, index.shape, strict=False)))
    if index.ndim != x.ndim or any(a != axis and n != m and 1 not in (n, m) for a, (n, m) in pairs):
        fix = (
            f"Add the indexed axis, as in `jnp.expand_dims(indices, {axis})`."
            if index.ndim == x.ndim - 1
            else "Give an index for every row, and mask those that do not count."
        )
        raise ValueError(
            f"{op}: `indices` has shape {index.shape}, which does not fit `x` of shape {x.shape}. "
            f"The ranks must be equal, and the lengths equal or 1 except along axis {axis}. {fix}"
        )
    counts = aligned_mask(op, "mask", True if mask is None else mask, index.shape, axis)
    shape = tuple(m if a == axis or n == 1 else n for a, (n, m) in pairs)
    fill = as_fill(op, "fill", fill, x.dtype, shape)
    _check_range(op, indices, mask, counts.shape, x.shape, axis)
    return _take_along_axis(x, index, counts, fill, axis)


def _check_range(
    op: str, indices: Any, mask: Any, mask_shape: tuple[int, ...], shape: tuple[int, ...], axis: int
) -> None:
    """Reads the caller's own arrays, since under jit anything derived from them is traced."""
    indices, mask = (x.__jax_array__() if _is_wrapper(x) else x for x in (indices, mask))
    if not (is_concrete(indices) and is_concrete(mask)):
        return
    indices, mask = map(np.asarray, jax.device_get((indices, True if mask is None else mask)))
    bad = (indices < 0) | (indices >= shape[axis])
    bad = bad & (mask.reshape(mask_shape) != 0)
    if bad.any():
        where = tuple(np.argwhere(bad)[0].tolist())
        place = f" (at indices{list(where)})" if where else ""
        raise IndexError(
            f"{op}: index {indices[where]}{place} is out of range for axis {axis} of shape "
            f"{shape}. An index that counts must satisfy 0 <= index < {shape[axis]}. If it is "
            "padding, leave it out with `mask`."
        )


def _is_wrapper(x: Any) -> bool:
    return not isinstance(x, jax.Array) and hasattr(x, "__jax_array__")


@partial(jax.jit, static_argnums=4)
def take_unchecked(
    x: jax.Array, indices: jax.Array, mask: jax.Array, fill: jax.Array, axis: int
) -> jax.Array:
    """`take`, for arguments that are validated already."""
    spec = spec_of(x)[:axis] + spec_of(indices) + spec_of(x)[axis + 1 :]
    values = with_result_spec(partial(_gather, jnp.take, axis), spec, x, indices, mask)
    others = [*range(axis), *range(axis + indices.ndim, values.ndim)]
    return keep(jnp.expand_dims(mask, others), values, fill)


@partial(jax.jit, static_argnums=4)
def _take_along_axis(
    x: jax.Array, indices: jax.Array, mask: jax.Array, fill: jax.Array, axis: int
) -> jax.Array:
    pairs = enumerate(zip(spec_of(indices), spec_of(x), strict=True))
    spec = [ours if a == axis else ours or theirs for a, (ours, theirs) in pairs]
    values = with_result_spec(partial(_gather, jnp.take_along_axis, axis), spec, x, indices, mask)
    return keep(mask, values, fill)


def _gather(
    gather: Callable[..., jax.Array], axis: int, x: jax.Array, indices: jax.Array, mask: jax.Array
) -> jax.Array:
    """Reads `x` at the indices that count, and at 0 for the others, which so make no NaN."""
    length, dtype = x.shape[axis], x.dtype
    if length == 0:  # JAX cannot gather from nothing.
        x = jnp.pad(x, [(0, int(a == axis)) for a in range(x.ndim)])
    if jnp.issubdtype(dtype, jnp.floating):  # The gradients of a repeated index are summed.
        x = x.astype(working_dtype(dtype))
    x = tied(x, x)  # The gradient is scattered into zeros, which nothing else would split.
    indices = widen(indices)
    if not jax.export.is_symbolic_dim(length) and length > jnp.iinfo(indices.dtype).max:
        indices = indices.astype(int)  # To hold the length, which stands for an index out of range.
    indices = keep(mask, keep((indices >= 0) & (indices < length), indices, x.shape[axis]))
    return gather(x, indices, axis, mode="fill").astype(dtype)
