"""A choice between a quick route for ordinary input and a careful route for any input."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax

T = TypeVar("T")


def quick_or_careful(quick: Callable[[], tuple[jax.Array, T]], careful: Callable[[], T]) -> T:
    """Returns the result of `quick` if it says that all of it is sound, or else `careful()`.

    On a GPU a branch waits for the host, which costs more than a pass over memory. So only the CPU
    tries the quick route.
    """

    def attempt() -> T:
        sound, result = quick()
        return lax.cond(_everywhere(sound), lambda: result, careful)

    return lax.platform_dependent(cpu=attempt, default=careful)


def quick_if(sound: jax.Array, quick: Callable[[], T], careful: Callable[[], T]) -> T:
    """The same, where it is known beforehand whether the quick route is sound."""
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
