"""Reaches the derivatives that a custom rule takes of other code.

A solver's rule calls `jax.vjp` or `jax.jvp` on its user's function. In the traced rule that
function is differentiated already, and no limit can be taken of it any more. So while a rule is
traced for `safe`, those calls differentiate the repaired function. At any other time, and on any
other thread, they do as they always do.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from jaxdiff._core import compat
from jaxdiff._trace_key import REPAIR

# These differentiate a function for the sake of its rule, or code that they have written.
_OURS = ("jaxdiff._core", "jaxdiff._safe", "jaxdiff._rule", "jaxdiff._norms", "jaxdiff.linalg")


class Repair(NamedTuple):
    """What becomes of the functions that are differentiated within a trace.

    Attributes:
        wrap: Takes such a function, and `has_aux`.
        values: Whether it also applies where the derivative is part of a value.
        rule: Within a rule, the code of the function that traces that.
    """

    wrap: Callable[..., Any]
    values: bool
    rule: CodeType | None = None


def repairing(repair: Repair) -> contextlib.AbstractContextManager[Any]:
    """Programs that are read in this context trace their rules with `repair`."""
    _install()
    outer = REPAIR.value
    return REPAIR(repair._replace(rule=outer and outer.rule))


@functools.cache
def _install() -> None:
    compat.intercept_derivatives(_repaired)


def _repaired(fun: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
    repair = REPAIR.value
    if repair is None or not _applies(repair, sys._getframe(2)):
        return fun
    return repair.wrap(fun, has_aux=has_aux)


def _applies(repair: Repair, frame: FrameType | None) -> bool:
    while frame and compat.is_front_end(frame.f_code):
        frame = frame.f_back
    if frame and frame.f_globals.get("__name__", "").startswith(_OURS):
        return False
    # A rule may call its function again, whose value must stay as it is.
    while frame and frame.f_code is not repair.rule:
        if frame.f_code in compat.SHAPES or (frame.f_code in compat.CALLS and not repair.values):
            return False
        frame = frame.f_back
    return frame is not None or repair.values
