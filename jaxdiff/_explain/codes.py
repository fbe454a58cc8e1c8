"""For each of some arrays, one number that says which values in it are not finite."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdiff._explain.state import together

BITS = (1, 2, 4)  # NaN, inf and -inf.


def on_host(arrays: Sequence[Any]) -> list[Any]:
    """NumPy reads a CPU's arrays in place, and sums their squares faster than XLA."""

    def code(x: np.ndarray) -> int:
        if x.dtype.itemsize >= 4 and math.isfinite(np.vdot(x, x).real):
            return 0
        return int(_code(np, x))

    return [[code(np.asarray(x)) for x in arrays]]


def on_device(arrays: Sequence[Any]) -> list[Any]:
    """The codes, in one or more arrays. It waits for nothing."""
    return together(_codes, arrays)


@jax.jit
def _codes(arrays: Sequence[Any]) -> jax.Array:
    return jnp.stack([_code(jnp, x) for x in arrays])


def _code(xp: Any, x: Any) -> Any:
    is_infinite, is_negative = xp.isinf(x), x.real < 0
    tests = xp.isnan(x), is_infinite & ~is_negative, is_infinite & is_negative
    return sum(xp.any(test).astype("int32") * bit for test, bit in zip(tests, BITS, strict=True))
