"""What a called function is named, where it is defined, and whether two calls are the same."""

import functools
import inspect
import re
from collections.abc import Hashable
from typing import Any

import numpy as np
from jax.extend import core

from jaxdiff._core.source import Author, Location, author_of, author_of_file, is_installed
from jaxdiff._core.walk import Scope, subjaxprs
from jaxdiff._plan.modes import Mask

_SHOWN_TYPES = 4

# JAX's own reading of this text ends the name at its first space.
_DESCRIPTION = re.compile(r"(.*?) at (.+):(\d+)", re.DOTALL)


def body_of(eqn: core.JaxprEqn) -> core.Jaxpr:
    """The jaxpr of the function that an equation calls or repeats."""
    return Scope.of(eqn.params.get("body_jaxpr") or next(subjaxprs(eqn))).jaxpr


def function_name(eqn: core.JaxprEqn) -> str:
    kind = eqn.primitive.name
    if kind == "jit":
        return eqn.params["name"]
    if kind == "jaxdiff_call":
        return eqn.params["rule"].name
    if kind == "custom_linear_solve" or not any(subjaxprs(eqn)):
        return kind
    if kind in ("scan", "while") and definition(eqn) is None:
        return "loop"
    described = body_of(eqn).debug_info.func_src_info
    return parts[1] if (parts := _DESCRIPTION.fullmatch(described)) else described


def definition(eqn: core.JaxprEqn) -> Location | None:
    """Where the user defined the function that an equation calls, if the user did."""
    kind = eqn.primitive.name
    if kind == "custom_linear_solve":
        return None
    if kind == "jaxdiff_call":
        return defined_at(eqn.params["rule"].source)
    body = body_of(eqn)
    parts = _DESCRIPTION.fullmatch(body.debug_info.func_src_info)
    stated = None
    if parts and author_of_file(parts[2]) is Author.USER:
        stated = Location(parts[2], int(parts[3]), parts[1])
    if kind != "jit" or (stated is not None and not is_installed(stated.file)):
        return stated
    # JAX cannot see through a callable object or a wrapper, but the body's tracebacks can.
    for inner in body.eqns:
        if (traceback := inner.source_info.traceback) is not None:
            for code in reversed(traceback.raw_frames()[0]):
                fits = not parts or code.co_name == eqn.params["name"]
                if fits and author_of(code) is Author.USER:
                    return Location(code.co_filename, code.co_firstlineno, code.co_name)
    return stated


def unwrapped(fun: Any) -> Any:
    while isinstance(fun := inspect.unwrap(fun), functools.partial):
        fun = fun.func
    return fun


def defined_at(fun: Any) -> Location | None:
    """Where the user defined a Python callable, if the user did."""
    fun = unwrapped(fun)
    code = getattr(fun, "__code__", None) or getattr(type(fun).__call__, "__code__", None)
    if code is None or author_of(code) is not Author.USER:
        return None
    return Location(code.co_filename, code.co_firstlineno, code.co_name)


def fingerprint(eqn: core.JaxprEqn, active: Mask) -> Hashable:
    """Equal for two calls of one function with the same types, tangents and static arguments.

    The jaxprs cannot be compared instead: JAX traces a function with a rule anew at each call.
    """
    code = tuple(
        (
            inner.primitive.name,
            *(_number(x) for x in inner.invars if isinstance(x, core.Literal)),
            *(p for p in inner.params.values() if isinstance(p, int | float | str)),
            *(_type(y) for y in inner.outvars),
        )
        for inner in body_of(eqn).eqns
        # A weakly typed argument adds these.
        if inner.primitive.name != "convert_element_type"
    )
    return code, tuple(map(_type, eqn.invars)), active, eqn.params.get("length")


def signature(atoms: list[Any], active: Mask) -> str:
    """The types of the operands, as in `f32[3]*, i32[]`, where a star marks a tangent."""
    pairs = zip(atoms[:_SHOWN_TYPES], active, strict=False)
    shown = [_type(x) + "*" * moving for x, moving in pairs]
    rest = len(atoms) - len(shown)
    return ", ".join(shown + [f"{rest} more"] * (rest > 0))


def _type(atom: Any) -> str:
    aval = atom.aval
    if not hasattr(aval, "dtype"):
        return str(aval)
    dtype = aval.dtype.name
    for long, short in ("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c"):
        dtype = dtype.replace(long, short)
    return f"{dtype}[{','.join(map(str, aval.shape))}]"


def _number(literal: Any) -> str | None:
    """A scalar's value, whether or not it is weakly typed."""
    if getattr(literal.aval, "shape", None) != () or not isinstance(literal.aval.dtype, np.dtype):
        return None
    return str(np.asarray(literal.val).astype(literal.aval.dtype))
