"""Spares eager calls a compilation, without ever running an outdated function."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.extend.core import Jaxpr

from jaxdiff._core.compat import derivative_order, is_staging
from jaxdiff._core.ir import Program
from jaxdiff._core.key import TraceCache, key_of

# No function owns this cache, so only its size frees an entry.
_programs: TraceCache[Callable[..., Any]] = TraceCache(32)


def run_compiled(
    solve: Callable[..., Any],
    jaxprs: tuple[Jaxpr, ...],
    order: int,
    options: Hashable,
    *operands: Any,
) -> Any:
    """Returns `solve(*jaxprs, options, *operands)`, jitted unless a trace will compile it.

    `order` is that of the derivatives which `solve` itself takes of the jaxprs.
    """
    bound = functools.partial(solve, *jaxprs, options)
    if is_staging():
        return bound(*operands)
    order += derivative_order()
    key = solve, options, *(key_of(Program.of(jaxpr), order) for jaxpr in jaxprs)
    return _programs.get(key, (), lambda: jax.jit(bound))(*operands)
