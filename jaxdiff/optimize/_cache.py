"""Spares eager calls a compilation, without ever running an outdated function.

`jax.jit` looks its programs up by the function's identity, and so misses a change to a variable
that the function closes over. Here the function is traced on every call, and the program is looked
up by what that trace computes.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jaxdiff._core.compat import is_differentiated, is_staging, open_jaxpr, untraced
from jaxdiff._core.key import TraceCache

# Beside a jaxpr, these hold a derivative rule: a Python object that is new in every trace.
_WITH_RULE = {"custom_jvp_call", "custom_vjp_call", "jaxdiff_call"}


# No function owns this cache, so only its size frees an entry.
_programs: TraceCache[Callable[..., Any]] = TraceCache(32)


def run_compiled(
    solve: Callable[..., Any], jaxprs: tuple[Jaxpr, ...], options: Hashable, *operands: Any
) -> Any:
    """Returns `solve(*jaxprs, options, *operands)`, jitted unless a trace will compile it."""
    bound = functools.partial(solve, *jaxprs, options)
    if is_staging():
        return bound(*operands)
    # Rules compare by identity alone, so they are left out where nothing can differentiate them.
    rules = any(
        is_differentiated(x) or isinstance(untraced(x), jax.core.Tracer)
        for x in jax.tree.leaves(operands)
    )
    key = solve, options, rules, *(_key_of_jaxpr(jaxpr, rules) for jaxpr in jaxprs)
    return _programs.get(key, (), lambda: jax.jit(bound))(*operands)


def _key_of_jaxpr(jaxpr: Jaxpr, rules: bool) -> Hashable:
    """Equal for two jaxprs only if they compute the same function of their constants and inputs."""
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    numbers: dict[Any, Hashable] = {var: i for i, var in enumerate(inputs)}

    def operand(atom: Any) -> Hashable:
        return (atom.aval, _key(atom.val, rules)) if isinstance(atom, Literal) else numbers[atom]

    equations = []
    for n, eqn in enumerate(jaxpr.eqns):
        params = eqn.params
        if eqn.primitive.name in _WITH_RULE and not rules:
            params = {k: v for k, v in params.items() if _is_jaxpr(v)}
        settings = tuple((k, _key(v, rules)) for k, v in params.items())
        equations.append((eqn.primitive, settings, eqn.ctx, *map(operand, eqn.invars)))
        numbers.update((var, (n, i)) for i, var in enumerate(eqn.outvars))
    types = tuple(var.aval for var in inputs)
    return len(jaxpr.constvars), types, tuple(equations), tuple(map(operand, jaxpr.outvars))


def _is_jaxpr(value: Any) -> bool:
    return isinstance(value, Jaxpr | ClosedJaxpr)


def _key(value: Any, rules: bool) -> Any:
    if _is_jaxpr(value):
        jaxpr, consts = open_jaxpr(value)
        return _key_of_jaxpr(jaxpr, rules), _key(tuple(consts), rules)
    if isinstance(value, tuple | list):
        return tuple(_key(item, rules) for item in value)
    if isinstance(value, jax.Array):
        return jax.Array, id(value)  # The cached program keeps it alive, so the id stays its own.
    if isinstance(value, np.ndarray | np.generic | float | complex):
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()  # Bytes tell -0.0 from 0.0, and match NaN.
    return value
