"""Records, through a profile hook, the host arrays that the user's code hands to JAX."""

import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxdiff import _compat
from jaxdiff._jaxpr.source import Author, Location, author_of, is_installed
from jaxdiff._placement.hosts import is_host_array

T = TypeVar("T")

# JAX keys its trace caches on this, so a warm inner `jit` runs its Python again when watched.
# It is made on import because making one is not thread-safe.
_TOKEN = jax.make_user_context(None)


class Handover(NamedTuple):
    """A host array that the user's code passed or returned to JAX, optax or jaxdiff."""

    array: Any
    location: Location | None
    name: str | None
    call: int


def is_watching() -> bool:
    """Whether this thread is inside `Watch.run`."""
    return _TOKEN.value is not None


class Watch:
    """The record of one watched trace of `fun`.

    Attributes:
        calls: For each call from the user's code into a library, the arrays passed to it or
            returned to it by callbacks. Call 0 is the trace itself.
        indices: The arrays given to a `__getitem__`.
        births: By id, each host constant that JAX made, and the call during which it did.
    """

    def __init__(self, fun: Callable[..., Any]) -> None:
        self.calls: list[list[Handover]] = [[]]
        self.indices: list[Handover] = []
        self.births: dict[int, tuple[np.ndarray, int]] = {}
        self._open: list[tuple[FrameType | None, int]] = [(None, 0)]
        # A `functools.partial` hands its arguments over without running any of the user's code.
        self.calls[0] += [Handover(array, None, None, 0) for array in _host_arrays([fun])]

    def run(self, trace: Callable[[], T], token: Hashable) -> T:
        """Calls `trace` and records it. Only traces made under the same `token` are reused."""
        profiler: Any = sys.getprofile()

        def both(frame: FrameType, event: str, arg: Any) -> None:
            self._observe(frame, event, arg)
            profiler(frame, event, arg)
            # Some profilers reinstall themselves when they are called from Python.
            if sys.getprofile() is not both:
                sys.setprofile(both)

        with _TOKEN(token):
            sys.setprofile(both if callable(profiler) else self._observe)
            try:
                return trace()
            finally:
                if callable(profiler) or not hasattr(profiler, "enable"):
                    sys.setprofile(profiler if callable(profiler) else None)
                else:
                    profiler.enable()  # cProfile, in Python 3.11.

    def _observe(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "call":
            if _crosses(frame, Author.LIBRARY, Author.USER):
                self._open.append((frame, len(self.calls)))
                self.calls.append([])
                self._note(_arguments(frame), _caller(frame))
                if frame.f_code.co_name == "__getitem__":
                    self.indices += self.calls[-1]
        elif event == "return":
            entry, call = self._open[-1]
            if frame.f_code.co_name == "__new__" and _compat.is_staged_array(arg):
                self.births[id(arg)] = arg, call
            if frame is entry:
                self._open.pop()
            elif arg is not None and _crosses(frame, Author.USER, Author.LIBRARY):
                self._note([arg], frame)

    def _note(self, values: Iterable[Any], frame: Any) -> None:
        _, call = self._open[-1]
        for array in _host_arrays(values):
            own = _own_frame(frame)
            self.calls[call].append(Handover(array, Location.of(own), _name_of(array, own), call))


def _crosses(frame: FrameType, callee: Author, caller: Author) -> bool:
    if author_of(frame.f_code) is not callee:
        return False
    above = _caller(frame)
    return above is not None and author_of(above.f_code) is caller


def _caller(frame: FrameType) -> FrameType | None:
    caller = frame.f_back
    while caller is not None and author_of(caller.f_code) is Author.NEUTRAL:
        caller = caller.f_back
    return caller


def _own_frame(innermost: FrameType) -> FrameType:
    """The user's call of a layer, say, in preference to a line of the package that defines it."""
    frame: FrameType | None = innermost
    while frame is not None and frame.f_code is not Watch.run.__code__:
        if author_of(frame.f_code) is Author.USER and not is_installed(frame.f_code.co_filename):
            return frame
        frame = frame.f_back
    return innermost


def _arguments(frame: FrameType) -> list[Any]:
    """The arguments of a call that has just begun, without the variables that it closes over."""
    closure = frame.f_code.co_freevars
    return [value for name, value in frame.f_locals.items() if name not in closure]


def _host_arrays(values: Iterable[Any]) -> Iterator[Any]:
    pending = list(values)[::-1]
    while pending:
        try:
            leaves = jax.tree.leaves(pending.pop())
            arrays = [x for x in leaves if is_host_array(x) and not _compat.is_staged_array(x)]
        except Exception:
            # Anything at all passes by here, such as a pytree that is only half constructed.
            continue
        yield from arrays
        pending += [(x.args, x.keywords) for x in leaves if isinstance(x, functools.partial)]


def _name_of(array: Any, frame: FrameType) -> str | None:
    """The variable that holds `array` from outside the function, if there is one."""
    code, scope = frame.f_code, frame.f_locals
    variables = [(name, scope.get(name)) for name in code.co_freevars]
    variables += [(name, frame.f_globals.get(name)) for name in code.co_names]
    return next((name for name, value in variables if value is array), None)
