"""Checks for the arguments that only masked ops take: masked arrays, indices and sizes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdiff._inputs import Axis, aligned_mask, as_array, reduction_axes, static_integer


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
    length = static_integer(size)
    if length is None:
        raise TypeError(
            f"{op}: `{name}` sets a shape, so it must be an integer known at trace time, got "
            f"{size!r}. Under jit, make it a static argument."
        )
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
