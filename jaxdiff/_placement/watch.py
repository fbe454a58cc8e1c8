"""Records, through a profile hook, the host arrays that the user's code hands to JAX."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import FrameType, FunctionType
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxdiff._core import compat
from jaxdiff._core.source import Author, Location, author_of, calling_line, own_frame
from jaxdiff._placement.hosts import is_host_array
from jaxdiff._trace_key import TOKEN

T = TypeVar("T")


class Handover(NamedTuple):
    """A host array that the user's code passed or returned to JAX, optax or jaxdiff.

    `route` is a sentence on how the array got there, if `location` does not show that.
    """

    array: Any
    location: Location | None
    name: str | None
    route: str
    call: int


def is_watching() -> bool:
    """Whether this thread is inside `Watch.run`."""
    return TOKEN.value is not None


class Watch:
    """The record of one watched trace of `fun`.

    In such a trace, the equations of a backward rule have the rule's own lines.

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
        self._unpinned: list[tuple[FrameType, Callable[[], None]]] = []
        # A `functools.partial` hands its arguments over without running any of the user's code.
        self.calls[0] += [
            Handover(x, calling_line(), None, route, 0) for x, route in _host_arrays([fun])
        ]

    def run(self, trace: Callable[[], T], token: Hashable) -> T:
        """Calls `trace` and records it. Only traces made under the same `token` are reused."""
        profiler: Any = sys.getprofile()

        def both(frame: FrameType, event: str, arg: Any) -> None:
            self._observe(frame, event, arg)
            profiler(frame, event, arg)
            # Some profilers reinstall themselves when they are called from Python.
            if sys.getprofile() is not both:
                sys.setprofile(both)

        with TOKEN(token):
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
            elif author_of(frame.f_code) is Author.USER and (repin := compat.unpin_traceback()):
                self._unpinned.append((frame, repin))
        elif event == "return":
            if self._unpinned and self._unpinned[-1][0] is frame:
                self._unpinned.pop()[1]()
            entry, call = self._open[-1]
            if frame.f_code.co_name == "__new__" and compat.is_staged_array(arg):
                self.births[id(arg)] = arg, call
            if frame is entry:
                self._open.pop()
            elif arg is not None and _crosses(frame, Author.USER, Author.LIBRARY):
                self._note([arg], frame)

    def _note(self, values: Iterable[Any], frame: Any) -> None:
        _, call = self._open[-1]
        for array, route in _host_arrays(values):
            # The user's call of a layer, say, is more use than a line of the layer's package.
            own = own_frame(frame) or frame
            if own is not frame and not route:
                route = f"It reaches JAX at {frame.f_code.co_filename}:{frame.f_lineno}."
            name = _name_of(array, own)
            self.calls[call].append(Handover(array, Location.of(own), name, route, call))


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


def _arguments(frame: FrameType) -> list[Any]:
    """The arguments of a call that has just begun, and any `partial` that the callee transforms."""
    closure, variables = frame.f_code.co_freevars, frame.f_locals
    arguments = [value for name, value in variables.items() if name not in closure]
    enclosed = [variables.get(name) for name in closure]
    # JAX's entry points are thin wrappers. The function that they wrap holds the user's.
    enclosed += [x for fun in enclosed for x in _library_closure(fun)]
    return [*arguments, *(x for x in map(_unwrapped, enclosed) if isinstance(x, functools.partial))]


def _library_closure(fun: Any) -> Iterator[Any]:
    if isinstance(fun, FunctionType) and author_of(fun.__code__) is Author.LIBRARY:
        for cell in fun.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable is not bound yet.
                yield cell.cell_contents


def _unwrapped(x: Any) -> Any:
    """The function beneath transformations such as `grad`, `vmap` and `jit`."""
    try:
        if isinstance(x, functools.partial) or not callable(x):
            return x
        return inspect.unwrap(x, stop=lambda f: isinstance(f, functools.partial))
    except Exception:
        return x


def _host_arrays(values: Iterable[Any]) -> Iterator[tuple[Any, str]]:
    """The host arrays in `values`, each with a sentence on the `partial` that binds it, if any."""
    pending = [(value, "") for value in values][::-1]
    seen = set()
    while pending:
        value, route = pending.pop()
        try:
            leaves = jax.tree.leaves(value)
            arrays = [x for x in leaves if is_host_array(x) and not compat.is_staged_array(x)]
        except Exception:
            # Anything at all passes by here, such as a pytree that is only half constructed.
            continue
        yield from ((array, route) for array in arrays)
        for fun in map(_unwrapped, leaves):
            if isinstance(fun, functools.partial) and id(fun) not in seen:
                seen.add(id(fun))
                pending += [(fun.func, ""), *_bound_arguments(fun)]


def _bound_arguments(fun: functools.partial[Any]) -> Iterator[tuple[Any, str]]:
    name = getattr(fun.func, "__name__", "the function")
    for key, value in (*enumerate(fun.args), *fun.keywords.items()):
        yield value, f"A functools.partial binds it as argument {key!r} of {name}."


def _name_of(array: Any, frame: FrameType) -> str | None:
    """The variable that holds `array` from outside the function, if there is one."""
    code, scope = frame.f_code, frame.f_locals
    variables = [(name, scope.get(name)) for name in code.co_freevars]
    variables += [(name, frame.f_globals.get(name)) for name in code.co_names]
    return next((name for name, value in variables if value is array), None)
