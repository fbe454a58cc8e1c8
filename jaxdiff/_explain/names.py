"""Which library function a step belongs to, and which of the user's lines called it."""

import functools
import itertools
import os
import re
from collections.abc import Iterator
from typing import Any

from jaxdiff._core import compat
from jaxdiff._core.custom import runs_users_code
from jaxdiff._core.ir import Scope, Step
from jaxdiff._core.report import at, line_name, short_name
from jaxdiff._core.source import (
    Location,
    callers,
    is_installed,
    library_calls,
    locate,
    package_of,
    user_frames,
    user_lines,
)

_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_SAFE = os.path.join(_PACKAGE, "_safe")

# These only carry the user's code, as `jax.jit` does.
_CARRIERS = ("_explain", "_core", "_placement", "_rule", "_safe")


def functions(step: Step, scope: Scope | None) -> set[str]:
    """The bare names of the library functions that the step lies in."""
    return {code.co_name for code in library_calls(step, scope)}


def is_added_by_safe(step: Step) -> bool:
    """Whether `safe` has added the step, and has not just copied one of the user's."""
    return any(code.co_filename.startswith(_SAFE) for code in library_calls(step, None))


def is_direct(step: Step, scope: Scope | None, function: str) -> bool:
    """Whether the user's own call of a library function has made the step."""
    is_ours = any(code.co_filename.startswith(_PACKAGE) for code in library_calls(step, scope))
    return function in functions(step, scope) and not is_ours and called(step, scope) is None


def is_under_safe(step: Step) -> bool:
    """Whether the step lies in a function that `safe` has repaired."""
    traceback = step.source_info.traceback
    codes = () if traceback is None else traceback.raw_frames()[0]
    return any(code.co_filename.startswith(_SAFE) for code in codes)


def is_own(step: Step, scope: Scope | None) -> bool:
    """Whether the step is part of one of jaxdiff's ops."""
    return any(_own_module(code.co_filename) for code in library_calls(step, scope))


def has_users_rule(step: Step, scope: Scope | None) -> bool:
    """Whether a step carries a derivative rule that is not JAX's, optax's or jaxdiff's."""
    return not is_own(step, scope) and runs_users_code(step)


def called(step: Step, scope: Scope | None) -> str | None:
    """The library function that the user called to make a step, such as `jnp.std`."""
    for code in reversed(list(library_calls(step, scope))):
        name = code.co_name
        if name.isidentifier() and not name.startswith("_") and name not in compat.WRAPPERS:
            module = _own_module(code.co_filename) or _other_module(code.co_filename)
            if module:
                return f"{module}.{name}"
    return None


def package(step: Step, scope: Scope | None) -> str | None:
    """The installed package, other than JAX, in whose own code a step was made."""
    line = next(user_lines(step, scope), None)
    return line and package_of(line.file)


def call_site(step: Step, scope: Scope | None) -> Any:
    """The user's expression that made a step. All steps of one call to a library share it."""
    frames = (frame for caller in callers(step, scope) for frame in user_frames(caller))
    return next((frame for frame in frames if not is_installed(frame[0].co_filename)), None)


def is_alias(function: str, primitive: str) -> bool:
    """Whether a function's name says no more than that of its primitive."""
    name = function.rpartition(".")[2]
    return (
        name in compat.OPERATORS
        or name.replace("arc", "a").replace("where", "select_n") == primitive
    )


def place(step: Step | None, scope: Scope | None) -> dict[str, Any]:
    """The fields of a `Finding` that give a step's line and the calls that led there."""
    line = locate(step, scope)
    outer: Iterator[Location] = itertools.dropwhile(
        lambda other: other != line, user_lines(step, scope)
    )
    if line is not None and not is_installed(line.file):
        outer = (call for call in outer if not is_installed(call.file))
    distinct = [call for call, _ in itertools.groupby(outer, lambda call: call[:2])]
    names = {call[:2]: call for call in user_lines(step, scope)}
    return {**at(line), "calls": tuple(names[call] for call in distinct[1:])}


def other_line(step: Step, scope: Scope, blamed: dict[str, Any]) -> str:
    """` at model.py:12`, or nothing if that is the blamed line itself."""
    line = locate(step, scope)
    if line is None or line[:2] == (blamed.get("file"), blamed.get("line")):
        return ""
    return f" at {line_name(short_name(line.file), line.line)}"


@functools.lru_cache(maxsize=4096)
def _own_module(file: str) -> str | None:
    if not file.startswith(_PACKAGE):
        return None
    part = file.removeprefix(_PACKAGE).split(os.sep)[0].removesuffix(".py")
    return None if part in _CARRIERS else "jaxdiff" if part[0] == "_" else f"jaxdiff.{part}"


@functools.lru_cache(maxsize=4096)
def _other_module(file: str) -> str | None:
    path = file.replace(os.sep, "/")
    matches = ((re.search(pattern, path), name) for pattern, name in compat.PUBLIC_MODULES.items())
    return next((match.expand(name) for match, name in matches if match), None)
