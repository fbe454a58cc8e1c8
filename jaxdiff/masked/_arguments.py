"""Checks for the arguments that only masked ops take: fill values, indices and sizes."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdiff._inputs import Axis, aligned_mask, as_array, reduction_axes


def is_concrete(x: Any) -> bool:
    """Whether this process can read the value of `x` now."""
    if isinstance(x, jax.core.Tracer):
        return False
    return not isinstance(x, jax.Array) or x.is_fully_addressable


def reduction_arguments(
    op: str, x: Any, mask: Any, axis: Axis
) -> tuple[jax.Array, jax.Array, tuple[int, ...]]:
    """Returns `x`, a boolean mask of its rank, and the axes to reduce."""
    x = as_array(op, "x", x)
    axes = reduction_axes(op, axis, x.shape)
    return x, aligned_mask(op, "mask", mask, x.shape, axis), axes


def reduced_shape(shape: tuple[int, ...], axes: tuple[int, ...], keepdims: bool) -> tuple[int, ...]:
    """The shape of a reduction's result."""
    return tuple(1 if a in axes else n for a, n in enumerate(shape) if keepdims or a not in axes)


def require_real(op: str, x: jax.Array) -> None:
    """Refuses complex input to an op that compares entries."""
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise TypeError(
            f"{op}: `x` has dtype {x.dtype}, but must be real: complex numbers have no order. "
            "Pass `x.real` or `jnp.abs(x)`."
        )


def as_size(op: str, name: str, size: Any) -> int:
    """Returns `size` as a non-negative Python integer."""
    try:
        if isinstance(size, bool):
            raise TypeError
        length = operator.index(size)
    except TypeError:
        raise TypeError(
            f"{op}: `{name}` sets a shape, so it must be an integer known at trace time, got "
            f"{size!r}. Under jit, make it a static argument."
        ) from None
    if length < 0:
        raise ValueError(f"{op}: `{name}` is {length}, but is a length. Pass 0 or more.")
    return length


def as_indices(op: str, name: str, indices: Any) -> jax.Array:
    """Returns `indices` as an integer array in which what was out of range still is."""
    if isinstance(indices, int | np.integer | np.ndarray) and not isinstance(indices, bool):
        # JAX narrows 64-bit integers by wrapping them, which could bring one into range.
        limit = int(np.iinfo(jax.dtypes.canonicalize_dtype(np.int64)).max)
        if isinstance(indices, int):
            indices = min(max(indices, -1), limit)
        elif indices.dtype.kind in "iu" and indices.dtype.itemsize == 8:
            outside = (indices > limit) | (indices < -limit)
            if outside.any():
                indices = np.where(outside, -1, indices.astype(np.int64))
    indices = as_array(op, name, indices)
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        fix = (
            "To select with a boolean array, use jaxdiff.masked.compress."
            if indices.dtype == bool
            else f"Convert it with `{name}.astype(int)`."
        )
        raise TypeError(f"{op}: `{name}` has dtype {indices.dtype}, but must be integer. {fix}")
    return indices


def widen(indices: jax.Array) -> jax.Array:
    """Returns signed indices that can hold any length. Those too large to convert turn negative."""
    return indices.astype(np.int64 if indices.dtype.itemsize == 8 else np.int32)


def as_fill(op: str, name: str, value: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    """Returns `value` in `dtype`, to stand in for entries of a result of this shape."""
    dtype = np.dtype(dtype)
    if isinstance(value, int) and value == 0:  # The default, which eager calls should not pay for.
        return dtype.type(0)
    scalar = isinstance(value, bool | int | float | complex | np.number | np.bool_)
    array = value if scalar else as_array(op, name, value)
    got = np.shape(array)
    if got and not (
        len(got) == len(shape) and all(m in (1, n) for m, n in zip(got, shape, strict=True))
    ):
        raise ValueError(
            f"{op}: `{name}` has shape {got}, which does not fit a result of shape {shape}. "
            "Pass a scalar, or an array of the result's rank that broadcasts to it."
        )
    if isinstance(value, jax.Array) and value.dtype == dtype:
        return value
    fix = f"Choose another `{name}`, or convert the data to a dtype that holds it."
    if not is_concrete(array):
        if not _holds_dtype(dtype, array):
            raise TypeError(
                f"{op}: `{name}` is traced with dtype {array.dtype}, whose values the result's "
                f"dtype {dtype} may not hold. Convert `{name}` to {dtype}, or the data to a dtype "
                "that holds it."
            )
        return array.astype(dtype)
    exact = np.asarray(value if isinstance(value, np.ndarray) else array)
    converted = _convert(exact, dtype)
    if converted is None:
        raise ValueError(
            f"{op}: `{name}` is {exact}, which the result's dtype {dtype} cannot hold. {fix}"
        )
    if converted.ndim == 0:
        return converted[()]
    return (array if _kind(dtype) == "c" else array.real).astype(dtype)


def _kind(dtype: Any) -> str:
    """NumPy's letter for the kind of `dtype`, with "i" for every integer and "f" for bfloat16."""
    kinds = {"c": jnp.complexfloating, "f": jnp.floating, "i": jnp.integer}
    return next((letter for letter, kind in kinds.items() if jnp.issubdtype(dtype, kind)), "b")


def _holds_dtype(dtype: np.dtype, value: jax.Array) -> bool:
    """Whether `dtype` holds a traced value, up to the rounding of floats."""
    if _kind(dtype) == _kind(value.dtype) == "i":
        # A Python integer that jit has traced is as wide as x64 makes it, not as its value needs.
        return np.can_cast(value.dtype, dtype) or (value.weak_type and dtype == np.int32)
    return "bifc".index(_kind(value.dtype)) <= "bifc".index(_kind(dtype))


def _convert(value: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """Returns `value` in `dtype`, or None if that does more than round a float."""
    if _kind(dtype) != "c" and np.iscomplexobj(value):
        if value.imag.any():
            return None
        value = value.real
    if value.dtype == object:  # A Python integer of more than 64 bits.
        value = value.astype(np.float64)
    with np.errstate(all="ignore"):
        converted = value.astype(dtype)
    if _kind(dtype) in "bi":
        held = converted.tolist() == value.tolist()
    else:
        held = bool(
            (
                (np.isfinite(converted) == np.isfinite(value)) & ((converted == 0) == (value == 0))
            ).all()
        )
    return converted if held else None
