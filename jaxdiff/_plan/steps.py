"""Recursion that costs no Python stack, since a jaxpr can be nested to any depth."""

from collections.abc import Generator
from typing import Any, TypeVar

T = TypeVar("T")

# A recursive function that writes `result = yield call(...)` for `result = call(...)`.
Steps = Generator[Any, Any, T]


def run(steps: Steps[T]) -> T:
    """Runs a function of that kind to its end."""
    stack: list[Steps[Any]] = [steps]
    result: Any = None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as stop:
            stack.pop()
            result = stop.value
    return result
