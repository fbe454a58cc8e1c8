"""What a called function is named, where it is defined, and whether two calls are the same."""

from collections.abc import Hashable, Sequence
from typing import Any

from jaxdiff._core import compat, control
from jaxdiff._core.compat import P
from jaxdiff._core.custom import Custom
from jaxdiff._core.ir import Node, Step
from jaxdiff._core.source import (
    Author,
    Location,
    author_of,
    author_of_file,
    code_of,
    is_installed,
    user_frames,
)
from jaxdiff._plan.modes import Flags

_SHOWN_TYPES = 4


def has_rule(step: Step) -> bool:
    """Whether JAX differentiates a step by a rule of the user's choosing, and not by its body."""
    return isinstance(step.control, Custom | control.LinearSolve) and step.control.name is not None


def function_name(step: Step) -> str:
    if step.primitive is P.jit:
        return step.params["name"]
    if not step.layout.bodies or isinstance(step.control, control.LinearSolve):
        return step.eqn.primitive.name
    if isinstance(step.control, control.Loop) and definition(step) is None:
        return "loop"
    return _function(step)[0]


def definition(step: Step) -> Location | None:
    """Where the user defined the function that a step calls, if the user did."""
    if isinstance(step.control, control.LinearSolve):
        return None
    name, file, line = _function(step)
    stated = Location(file, line, name) if file and author_of_file(file) is Author.USER else None
    if step.primitive is not P.jit or (stated is not None and not is_installed(stated.file)):
        return stated
    # JAX cannot see through a callable object or a wrapper, but the body's tracebacks can.
    for inner in step.body.steps:
        for code, _ in reversed(list(user_frames(inner))):
            if file is None or code.co_name == step.params["name"]:
                return Location(code.co_filename, code.co_firstlineno, code.co_name)
    return stated


def _function(step: Step) -> tuple[str, str | None, int]:
    if isinstance(step.control, Custom):
        return step.control.function(step)
    return compat.function_info(step.eqn, step.body.jaxpr)


def defined_at(fun: Any) -> Location | None:
    """Where the user defined a Python callable, if the user did."""
    code = code_of(fun)
    if code is None or author_of(code) is not Author.USER:
        return None
    return Location(code.co_filename, code.co_firstlineno, code.co_name)


def fingerprint(step: Step, active: Flags) -> Hashable:
    """Equal for two calls of one function with the same types, tangents and static arguments.

    It reads the body alone, and leaves out what a weakly typed argument changes there.
    """
    code = tuple(
        (
            inner.primitive,
            *(str(x.scalar) for x in inner.operands if x.step is None and x.scalar is not None),
            *(p for p in inner.params.values() if isinstance(p, int | float | str)),
            *map(_type, inner.results),
        )
        for inner in step.body.steps
        if inner.primitive is not P.convert_element_type
    )
    return code, tuple(map(_type, step.operands)), active, step.params.get("length")


def signature(nodes: Sequence[Node], active: Flags) -> str:
    """The types of the operands, as in `f32[3]*, i32[]`, where a star marks a tangent."""
    pairs = zip(nodes[:_SHOWN_TYPES], active, strict=False)
    shown = [_type(x) + "*" * moving for x, moving in pairs]
    rest = len(nodes) - len(shown)
    return ", ".join(shown + [f"{rest} more"] * (rest > 0))


def _type(node: Node) -> str:
    aval = node.aval
    if not hasattr(aval, "dtype"):
        return str(aval)
    dtype = aval.dtype.name
    for long, short in ("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c"):
        dtype = dtype.replace(long, short)
    return f"{dtype}[{','.join(map(str, aval.shape))}]"
