"""Reaches the derivatives that a custom rule takes of other code.

A solver's rule calls `jax.vjp` or `jax.jvp` on its user's function. In the traced rule that
function is differentiated already, and no limit can be taken of it any more. So while a rule is
traced for `safe`, those calls differentiate the repaired function. At any other time, and on any
other thread, they do as they always do. `safe` does not trace the rules of jaxdiff's own solvers,
so those ask for the repaired function themselves.
"""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

import jax

from jaxdiff._core import compat
from jaxdiff._core.source import Author, author_of, is_installed
from jaxdiff._trace_key import REPAIR

# These differentiate a function for the sake of its rule, or code that they have written.
_OURS = ("jaxdiff._core", "jaxdiff._safe", "jaxdiff._rule", "jaxdiff._norms", "jaxdiff.linalg")
_SCOPE = "jaxdiff_repaired"


class Repair(NamedTuple):
    """What becomes of the functions that are differentiated within a trace.

    Attributes:
        wrap: Takes such a function, and `has_aux`.
        values: Whether it also applies where the derivative is part of a value.
        rule: Within a rule, the code of the function that traces that.
        primal: The name of the function, if this part of its rule also returns its value.
        is_solved: Whether the function that is being repaired is one that a solver was given.
    """

    wrap: Callable[..., Any]
    values: bool
    rule: CodeType | None = None
    primal: str | None = None
    is_solved: bool = False


def repairing(repair: Repair) -> contextlib.AbstractContextManager[Any]:
    """Programs that are read in this context trace their rules with `repair`."""
    _install()
    outer = REPAIR.value
    return REPAIR(repair._replace(rule=outer.rule, primal=outer.primal) if outer else repair)


def in_rule(repair: Repair | None, primal: str | None) -> contextlib.AbstractContextManager[Any]:
    """The caller traces a part of a rule in this context."""
    if repair and repair.rule and repair.primal != primal:
        primal = None  # The function is itself a part of a derivative.
    return REPAIR(repair and repair._replace(rule=sys._getframe(1).f_code, primal=primal))


def for_solver(fun: Callable[..., Any]) -> Callable[..., Any]:
    """What a solver's rule is to differentiate: `fun`, repaired if `safe` is tracing the solver."""
    if (repair := REPAIR.value) is None or not compat.is_staging():
        return fun

    def repaired(*args: Any) -> Any:
        with REPAIR(repair._replace(is_solved=True)):
            return repair.wrap(fun)(*args)

    return repaired


def is_part() -> bool:
    """Whether a rule or a solver goes on to compute with the function that is being repaired."""
    return bool(REPAIR.value and (REPAIR.value.rule or REPAIR.value.is_solved))


def is_repaired(source_info: Any) -> bool:
    """Whether an equation comes from a derivative that a rule took of a repaired function."""
    return any(part.name == _SCOPE for part in source_info.name_stack.stack)


@functools.cache
def _install() -> None:
    compat.intercept_derivatives(_repaired)
    compat.key_rule_traces(_in_force)


def _in_force() -> Any:
    repair = REPAIR.value
    return repair.wrap if repair and (repair.rule or repair.values) else None


def _repaired(fun: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
    repair, caller = REPAIR.value, sys._getframe(2)
    if repair is None:
        return fun
    while compat.is_front_end(caller.f_code) and caller.f_back:
        caller = caller.f_back
    module = caller.f_globals.get("__name__", "")
    if caller.f_code.co_qualname == compat.ROOT_RULE:
        return jax.named_scope(_SCOPE)(repair.wrap(fun, has_aux=has_aux))
    if module.startswith(_OURS) and _in_force():
        return fun
    if not (_in_force() and _applies(repair, caller)):
        return functools.partial(_unrepaired, fun)

    def wrap(fun: Callable[..., Any]) -> Callable[..., Any]:
        repaired = repair.wrap(fun, has_aux=has_aux)
        return jax.named_scope(_SCOPE)(repaired) if repair.rule else repaired

    if module.startswith("equinox.") and caller.f_code.co_name == "filter_jvp":
        # Its wrapper drops the tangent of any result that is not a tracer of this very `jvp`.
        cell = compat.cells(fun)["fn"]
        cell.cell_contents = wrap(cell.cell_contents)
        return fun
    return wrap(fun)


def _unrepaired(fun: Callable[..., Any], *args: Any) -> Any:
    with REPAIR(None):
        return fun(*args)


def _applies(repair: Repair, caller: FrameType) -> bool:
    """A solver's rule runs the solver again, and asks for types. Neither needs a repair.

    The user's code has no such exemption, since a `jit` of theirs would keep what it first traced.
    """
    frame: FrameType | None = caller
    codes = (f.f_code for f, _ in traceback.walk_stack(caller))
    may_skip = next((is_installed(c.co_filename) for c in codes if author_of(c) is Author.USER), 0)
    calls = 0
    while frame and frame.f_code is not repair.rule:
        if may_skip and frame.f_code in compat.SHAPES:
            return False
        if may_skip and frame.f_code in compat.CALLS and repair.primal:
            calls += getattr(frame.f_locals["self"], "__name__", repair.primal) == repair.primal
        frame = frame.f_back
    return repair.values or (frame is not None and not calls)
