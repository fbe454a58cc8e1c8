"""Gives the solvers' products and convolutions full precision, unless the user has chosen one.

By default a GPU rounds float32 operands to 10 bits. The result is then a step function of its
operands, with steps 8,000 times the dtype's rounding error, and no iteration settles on it.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr

from jaxdiff._core.primitives import HIGHEST, WITH_PRECISION


def current_precision() -> str:
    return jax.default_matmul_precision.value or "highest"


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """JAX keys its traces on this setting, so it reaches functions that have been jitted before."""
    with jax.default_matmul_precision(current_precision()):
        yield


def at_full_precision(jaxpr: Jaxpr) -> Jaxpr:
    """Reaches the products that JAX replays and does not trace anew, as in `jax.linearize`."""

    @functools.cache
    def program(jaxpr: Jaxpr) -> Jaxpr:
        eqns = list(map(equation, jaxpr.eqns))
        return jaxpr if _same(eqns, jaxpr.eqns) else jaxpr.replace(eqns=eqns)

    def equation(eqn: Any) -> Any:
        params = {name: setting(value) for name, value in eqn.params.items()}
        if eqn.primitive in WITH_PRECISION:
            params["precision"] = params["precision"] or HIGHEST
        return eqn if _same(params.values(), eqn.params.values()) else eqn.replace(params=params)

    # What does not change stays the same object, by which the caches know it.
    def setting(value: Any) -> Any:
        if isinstance(value, Jaxpr):
            return program(value)
        if isinstance(value, ClosedJaxpr):
            inner = program(value.jaxpr)
            return value if inner is value.jaxpr else value.replace(jaxpr=inner)
        if isinstance(value, tuple) and not _same(parts := list(map(setting, value)), value):
            return getattr(value, "_make", tuple)(parts)
        return value

    return program(jaxpr) if current_precision() in ("highest", "float32") else jaxpr


def _same(new: Any, old: Any) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))
