"""Which values are host arrays."""

from typing import Any

import jax
import numpy as np

from jaxdiff._placement.findings import describe


def is_array_like(x: Any) -> bool:
    """Whether `x` is an array, of any rank, that belongs to NumPy or another host library."""
    if isinstance(x, np.ndarray | np.generic):
        return True
    return (
        hasattr(type(x), "__array__")
        and not isinstance(x, jax.Array | jax.core.Tracer)
        and getattr(type(x), "__jax_array__", None) is None
        and not hasattr(x, "__cuda_array_interface__")
        and hasattr(x, "shape")
    )


def is_host_array(x: Any) -> bool:
    """Whether `x` is a host array that matters. A 0-d one is a scalar, and float0 holds nothing."""
    if isinstance(x, np.ndarray):
        return x.ndim > 0 and x.dtype != jax.dtypes.float0
    return is_array_like(x) and len(x.shape) > 0


def is_broadcast_scalar(x: Any) -> bool:
    """Whether `x` only views a scalar, as libraries do to give a Python number some axes."""
    return isinstance(x, np.ndarray) and isinstance(x.base, np.ndarray) and x.base.ndim == 0


def describe_host_array(x: Any) -> str:
    """A noun phrase such as `a NumPy array, float64[3] (24 B)`."""
    if isinstance(x, np.ndarray):
        return f"a NumPy array, {describe(x)}"
    return f"a {type(x).__module__.partition('.')[0]}.{type(x).__name__}, {describe(x)}"
