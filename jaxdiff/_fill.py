"""The values that stand in for a result's entries. They never change its dtype."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdiff._inputs import as_array, is_concrete, stretches_to


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Zero:
    """The default. It enters a jitted function as a constant, so nothing is sent to the device."""

    dtype: np.dtype
    shape = ()

    def __jax_array__(self) -> jax.Array:
        return jnp.zeros((), self.dtype)


def as_fill(op: str, name: str, value: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    """Returns `value` in `dtype`, to stand in for entries of a result of this shape."""
    fill = in_dtype(op, name, value, dtype)
    if fill.shape and not stretches_to(fill.shape, shape):
        raise ValueError(
            f"{op}: `{name}` has shape {fill.shape}, which does not fit a result of shape {shape}. "
            "Pass a scalar, or an array of the result's rank that broadcasts to it."
        )
    return fill


def in_dtype(op: str, name: str, value: Any, dtype: Any) -> Any:
    """Returns `value` in `dtype`, and refuses one that the conversion would more than round."""
    dtype = np.dtype(dtype)
    if isinstance(value, int) and value == 0:
        return _Zero(dtype)
    scalar = isinstance(value, bool | int | float | complex | np.number | np.bool_)
    array = value if scalar else as_array(op, name, value)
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
