"""The refusal that every tool gives for calls that JAX itself cannot trace."""

import contextlib
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def within_recursion_limit(tool: str) -> Iterator[None]:
    """Turns a `RecursionError`, and its thousand frames, into an error that names the fix."""
    try:
        yield
    except RecursionError:
        raise ValueError(
            f"{tool}: the calls are nested too deeply for Python's recursion limit, "
            f"{sys.getrecursionlimit()}. Remove jax.jit from inner functions, turn the recursion "
            "into a lax.scan, or raise the limit with sys.setrecursionlimit."
        ) from None
