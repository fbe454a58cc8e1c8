"""What every op does to its arguments first: arrays, dtypes, axes and masks."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Axis = int | Sequence[int] | None


def as_array(op: str, name: str, x: Any) -> jax.Array:
    """Returns `x` as a JAX array. Like `jax.numpy`, takes arrays and scalars but no lists."""
    if getattr(x, "dtype", None) is jax.dtypes.float0:
        raise TypeError(
            f"{op}: `{name}` has dtype float0, the empty gradient of an integer. Leave that leaf "
            "out, or replace it with None."
        )
    if isinstance(x, jax.Array) and isinstance(x.dtype, np.dtype):
        return x
    numeric = isinstance(x, np.ndarray | np.generic) and x.dtype.kind not in "OSUMm"
    if isinstance(x, np.ma.MaskedArray):
        raise TypeError(
            f"{op}: `{name}` is a NumPy masked array, whose mask JAX would ignore. "
            f"Pass `{name}.data`, and `~np.ma.getmaskarray({name})` as the mask."
        )
    if not (numeric or isinstance(x, jax.Array | bool | int | float | complex)) and not hasattr(
        x, "__jax_array__"
    ):
        got = f"an array of dtype {x.dtype}" if isinstance(x, np.ndarray) else type(x).__name__
        fix = (
            f"Convert it with jnp.asarray({name})."
            if isinstance(x, list | tuple) or hasattr(x, "__array__")
            else "If it is a leaf of a model, filter out the leaves that are not arrays first."
        )
        raise TypeError(f"{op}: `{name}` must be a numeric array or scalar, got {got}. {fix}")
    x = jnp.asarray(x)
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        raise TypeError(f"{op}: `{name}` must be a numeric array, got a PRNG key. Leave it out.")
    return x


def is_concrete(x: Any) -> bool:
    """Whether this process can read the value of `x` now."""
    if isinstance(x, jax.core.Tracer):
        return False
    return not isinstance(x, jax.Array) or x.is_fully_addressable


def static_integer(value: Any) -> int | None:
    """Returns `value` as a Python integer, or None if it is traced, a boolean or no integer."""
    try:
        return None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        return None


def inexact_dtype(dtype: Any) -> np.dtype:
    """The dtype that `jax.numpy` computes in: integers and booleans become floats."""
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.dtype(dtype)
    return np.dtype(np.float64 if np.dtype(dtype).itemsize == 8 else np.float32)


def working_dtype(dtype: Any) -> np.dtype:
    """The dtype to accumulate in: at least float32."""
    dtype = inexact_dtype(dtype)
    return np.dtype(np.float32) if dtype.itemsize < 4 else dtype


def common_dtype(*arrays: Any) -> np.dtype:
    """The float or complex dtype that the arrays promote to, whatever the promotion setting."""
    with jax.numpy_dtype_promotion("standard"):
        return inexact_dtype(jnp.result_type(*arrays or [float]))


def broadcast_shape(op: str, what: str = "shapes", **shapes: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape that the named shapes broadcast to."""
    try:
        with jax.numpy_rank_promotion("allow"):
            return jnp.broadcast_shapes(*shapes.values())
    except ValueError:
        got = ", ".join(f"`{name}` has {shape}" for name, shape in shapes.items())
        raise ValueError(
            f"{op}: the {what} do not broadcast: {got}. Counted from the last axis, lengths must "
            "be equal or 1."
        ) from None


def stretches_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Whether `shape` has the rank of `target`, and each length is 1 or the target's."""
    return len(shape) == len(target) and all(
        m in (1, n) for m, n in zip(shape, target, strict=True)
    )


def single_axis(op: str, axis: Any, shape: tuple[int, ...]) -> int:
    """Returns `axis` as a non-negative index into `shape`."""
    index = static_integer(axis)
    if index is None:
        fix = "Make it static under jit." if isinstance(axis, jax.Array) else "Name one by number."
        raise TypeError(f"{op}: expected an integer axis, got {axis!r}. {fix}")
    if not -len(shape) <= index < len(shape):
        fix = f"Use {-len(shape)} to {len(shape) - 1}." if shape else "A scalar has no axes."
        raise ValueError(f"{op}: axis {index} is out of range for shape {shape}. {fix}")
    return index % len(shape)


def reduction_axes(op: str, axis: Axis, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the sorted, non-negative axes that `axis` names; `None` names all."""
    if axis is None:
        return tuple(range(len(shape)))
    if not isinstance(axis, tuple | list):
        return (single_axis(op, axis, shape),)
    axes = sorted(single_axis(op, a, shape) for a in axis)
    if len(set(axes)) != len(axes):
        raise ValueError(f"{op}: axis {axis} repeats an axis of shape {shape}. Name each once.")
    return tuple(axes)


def as_mask(op: str, name: str, mask: Any) -> jax.Array:
    """Returns `mask` as a boolean array. Integers count where they are not zero."""
    if isinstance(mask, np.ndarray) and mask.dtype.kind in "iu":
        mask = mask != 0  # Before JAX narrows 64-bit integers, which could make one zero.
    mask = as_array(op, name, mask)
    if jnp.issubdtype(mask.dtype, jnp.inexact):
        raise TypeError(
            f"{op}: `{name}` has dtype {mask.dtype}, but must be boolean or integer: floats could "
            f"mean weights or additive logits. Say which entries count, as in `{name} > 0`."
        )
    return mask if mask.dtype == bool else mask.astype(bool)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _everything(rank: int) -> jax.Array:
    """The default mask. It is made on the device, as `jax.transfer_guard` demands."""
    return jnp.ones((1,) * rank, bool)


def aligned_mask(op: str, name: str, mask: Any, shape: tuple[int, ...], axis: Axis) -> jax.Array:
    """Returns a boolean mask of the rank of `shape` that broadcasts to it.

    Trailing-axis broadcasting is refused, because on a square array it would put a mask on the
    wrong axis without any error.
    """
    rank = len(shape)
    if mask is True:
        return _everything(rank)
    mask = as_mask(op, name, mask)
    if mask.ndim == 0:
        return mask.reshape((1,) * rank)
    if stretches_to(mask.shape, shape):
        return mask
    expected = f"a scalar, or of rank {rank} with each length equal to the array's or 1"
    if axis is not None and not isinstance(axis, tuple | list):
        along = single_axis(op, axis, shape)
        if mask.shape == (shape[along],):
            return jnp.expand_dims(mask, [a for a in range(rank) if a != along])
        expected += f", or of shape {(shape[along],)} to lie along axis {axis}"
    fix = (
        f"Add the missing axes where they belong, as in `{name}[:, None]`."
        if mask.ndim < rank and all(m in (1, *shape) for m in mask.shape)
        else "Build it from the array that it masks."
    )
    raise ValueError(
        f"{op}: `{name}` has shape {mask.shape}, which does not fit an array of shape {shape}. "
        f"It must be {expected}. {fix}"
    )
