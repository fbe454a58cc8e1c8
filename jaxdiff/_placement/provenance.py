"""Tells the user's NumPy arrays from those that JAX makes itself.

In a jaxpr, `x * np.ones(2)` and `x * jnp.array([1., 1.])` are the same program: both hold a host
constant. They differ in what crossed from the user's code into JAX's. So the function is traced
again under a profile hook that notes those crossings, and the crossing during which each
constant was made.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxdiff import _compat
from jaxdiff._jaxpr.source import Author, Location, author_of
from jaxdiff._placement.hosts import is_host_array

T = TypeVar("T")

# JAX keys its trace caches on this, so a new value makes every inner `jit` run its Python again.
# It is made on import because making one is not thread-safe.
_WATCH = jax.make_user_context(None)


class Handover(NamedTuple):
    """A host array that the user's code passed or returned to JAX, optax or jaxdiff."""

    array: Any
    location: Location | None
    name: str | None


def is_watching() -> bool:
    """Whether this thread is inside `Watch.run`."""
    return _WATCH.value is not None


class Watch:
    """The record of one watched trace.

    Args:
        fun: The function to be traced. A `functools.partial` can hand arrays over itself.
    """

    def __init__(self, fun: Callable[..., Any]) -> None:
        self._handovers: list[Handover] = []
        self._by_array: dict[int, list[Handover]] = {}
        bound = self._note([fun], None)
        # `x.at[index]` takes an index in one call and uses it in the next.
        self._indices: list[Handover] = []
        # The calls from user code into a library that are under way, and what each was handed.
        self._calls: list[tuple[FrameType | None, list[Handover]]] = [(None, bound)]
        # Each entry holds its array, so that the id is not reused.
        self._births: dict[int, tuple[np.ndarray, list[Handover]]] = {}

    def run(self, trace: Callable[[], T]) -> T:
        """Calls `trace` with cold trace caches, and records it."""
        profiler: Any = sys.getprofile()

        def both(frame: FrameType, event: str, arg: Any) -> None:
            self._observe(frame, event, arg)
            profiler(frame, event, arg)
            # Some profilers reinstall themselves when they are called from Python.
            if sys.getprofile() is not both:
                sys.setprofile(both)

        with _WATCH(object()):
            sys.setprofile(both if callable(profiler) else self._observe)
            try:
                return trace()
            finally:
                if callable(profiler) or not hasattr(profiler, "enable"):
                    sys.setprofile(profiler if callable(profiler) else None)
                else:
                    profiler.enable()  # cProfile, in Python 3.11.

    def origin(self, constant: np.ndarray, readers: Iterable[Location]) -> Handover | None:
        """The handover that `constant` came from, or `None` if a library made it.

        Args:
            constant: A host constant of the watched trace.
            readers: The user's lines that led to its first use, innermost first.
        """
        if id(constant) in self._births:
            _, nearby = self._births[id(constant)]
        else:  # JAX caches its conversion of an array, so this one dates from an earlier trace.
            nearby = [h for h in self._handovers if tuple(h.array.shape) == constant.shape]
        for candidates, matches in (
            (nearby, _shares_memory),
            (nearby, _holds_values),
            (self._handovers, _shares_memory),
            (self._indices, _holds_values),
        ):
            if found := [h for h in candidates if matches(constant, h.array)]:
                break
        else:
            return None
        # Of several lines that handled the array, the one that computes with it is the fault.
        lines = {h.location: h for match in found for h in self._by_array[id(match.array)]}
        return next((lines[line] for line in readers if line in lines), found[-1])

    def _observe(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "call":
            if author_of(frame.f_code) is Author.LIBRARY:
                caller = _caller(frame)
                if caller is not None and author_of(caller.f_code) is Author.USER:
                    handed = self._note(_arguments(frame), caller)
                    self._calls.append((frame, handed))
                    if frame.f_code.co_name == "__getitem__":
                        self._indices += handed
        elif event == "return":
            call, handed = self._calls[-1]
            if frame.f_code.co_name == "__new__" and _compat.is_staged_array(arg):
                self._births[id(arg)] = arg, handed
            if frame is call:
                self._calls.pop()
            elif arg is not None and author_of(frame.f_code) is Author.USER:
                caller = _caller(frame)
                if caller is not None and author_of(caller.f_code) is Author.LIBRARY:
                    handed += self._note([arg], frame)

    def _note(self, values: Iterable[Any], frame: FrameType | None) -> list[Handover]:
        handed = []
        for array in _host_arrays(values):
            place = (None, None) if frame is None else (Location.of(frame), _name_of(array, frame))
            handed.append(Handover(array, *place))
            self._by_array.setdefault(id(array), []).append(handed[-1])
        self._handovers += handed
        return handed


def _caller(frame: FrameType) -> FrameType | None:
    caller = frame.f_back
    while caller is not None and author_of(caller.f_code) is Author.NEUTRAL:
        caller = caller.f_back
    return caller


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


def _shares_memory(constant: np.ndarray, array: Any) -> bool:
    return isinstance(array, np.ndarray) and np.may_share_memory(constant, array)


def _holds_values(constant: np.ndarray, array: Any) -> bool:
    """Whether `constant` can be `array` after a cast, a reshape, stacking or use as a mask."""
    try:
        array = np.asarray(array)
        if array.dtype == bool and constant.dtype.kind == "i":
            hits = np.nonzero(array)
            if any(np.array_equal(axis, np.ravel(constant)) for axis in hits):
                return True
        if not 0 < array.size <= constant.size:
            return False
        with np.errstate(all="ignore"):
            cast = (array if constant.dtype.kind == "c" else array.real).astype(constant.dtype)
    except (TypeError, ValueError, RuntimeError):
        return False
    return cast.tobytes() in constant.tobytes()
