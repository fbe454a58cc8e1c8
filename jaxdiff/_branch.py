"""A choice between a quick route for ordinary input and a careful route for any input.

On a GPU a branch waits for the host, which costs more than a pass over memory. So only the CPU
tries the quick route, and other devices run none of it.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax

T = TypeVar("T")


def quick_or_careful(quick: Callable[[], tuple[jax.Array, T]], careful: Callable[[], T]) -> T:
    """Runs `quick`, which also says where its result is sound. Unless all is, runs `careful`."""

    def attempt() -> T:
        sound, result = quick()
        return lax.cond(_everywhere(sound), lambda: result, careful)

    return lax.platform_dependent(cpu=attempt, default=careful)


def quick_if(sound: jax.Array, quick: Callable[[], T], careful: Callable[[], T]) -> T:
    """Runs just one route, since it is known beforehand whether the quick one is sound."""
    return lax.platform_dependent(
        cpu=lambda: lax.cond(_everywhere(sound), quick, careful), default=careful
    )


@jax.custom_batching.custom_vmap
def _everywhere(condition: jax.Array) -> jax.Array:
    """`all`, across mapped axes too: a `cond` on it stays a branch under `vmap`."""
    return condition.all()


@_everywhere.def_vmap
def _everywhere_mapped(size: int, mapped: Any, condition: jax.Array) -> tuple[jax.Array, bool]:
    return _everywhere(condition), False
