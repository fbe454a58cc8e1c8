"""Records, through a profile hook, the host arrays that JAX and packages are handed.

The hook makes tracing two to three times as slow, so a first trace drops it if no constant comes
early. Debuggers, `cProfile` and other profile hooks keep working beside it.
"""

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
from jaxdiff._core.source import Author, Location, author_of, code_of
from jaxdiff._placement.hosts import is_broadcast_scalar, is_host_array
from jaxdiff._placement.owners import OWNERS, Holding, Holdings, Owner, owner_of, owner_of_class
from jaxdiff._trace_key import TOKEN

T = TypeVar("T")
_USER, _NEUTRAL = Author.USER, Author.NEUTRAL
_INERT = (int, float, str, type, jax.core.Tracer)
# The Python calls after which a first trace with no host constant is taken to have none.
_PATIENCE = 300_000


class Entry(NamedTuple):
    """A call that leaves the user's code, and the package that it enters, if it enters one."""

    call: int
    package: str | None


class Handover(NamedTuple):
    """A host array that was passed or returned to JAX, optax or jaxdiff.

    Attributes:
        location: The user's nearest line.
        name: The variable that holds the array there.
        route: A sentence on how the array got to JAX, if `location` does not show that.
        call: The call that took it.
        package: The package that handed it over, or `None` if the user's code did.
        entry: The user's call during which that happened.
    """

    array: Any
    location: Location | None
    name: str | None
    route: str
    call: int
    package: str | None
    entry: Entry


class Gift(NamedTuple):
    """A host array of the user's that has come within reach of a package."""

    handover: Handover
    package: str
    is_private: bool


class _Call(NamedTuple):
    """A call in progress. `values` are its arguments, if the user is calling a package."""

    frame: FrameType | None
    number: int
    entry: Entry
    values: list[Any] | None


def is_watching() -> bool:
    """Whether this thread is inside `Watch.run`."""
    return TOKEN.value is not None


class Watch:
    """The record of one watched trace of `fun`.

    In such a trace, the equations of a backward rule have the rule's own lines.

    Attributes:
        calls: For each call into a library, the arrays passed to it or returned to it by
            callbacks. Call 0 is the trace itself.
        gifts: The user's arrays that packages could reach, each at its first line.
        is_whole: Whether the trace was watched to its end.
        indices: The arrays given to a `__getitem__`.
        births: By id, each host constant that JAX made, and the call during which it did.
    """

    def __init__(self, fun: Callable[..., Any], static: list[Any]) -> None:
        self.calls: list[list[Handover]] = [[]]
        self.indices: list[Handover] = []
        self.births: dict[int, tuple[np.ndarray, int]] = {}
        self.gifts: dict[Hashable, Gift] = {}
        self.is_whole = True
        self._holdings = Holdings()
        self._given: set[int] = set()
        self._adopted: dict[int, Holding] = {}
        self._unpinned: list[tuple[FrameType, Callable[[], None]]] = []
        # None of the user's code runs before a `functools.partial` or a package's function does.
        code = code_of(fun)
        owner = None if code is None else owner_of(code)
        call = _Call(None, 0, Entry(0, owner if isinstance(owner, str) else None), None)
        self._open, here = [call], inspect.currentframe()
        self.calls[0] += [_handover(x, here, route, call, None) for x, route in _host_arrays([fun])]
        self._give([fun, *static], here)

    def run(self, trace: Callable[[], T], token: Hashable) -> T:
        """Calls `trace` and records it. Only traces made under the same `token` are reused.

        With `None`, it is the trace that will run. That is watched only while it looks worth it.
        """
        profiler: Any = sys.getprofile()
        observe = self._hook(_PATIENCE if token is None else -1)

        def both(frame: FrameType, event: str, arg: Any) -> None:
            observe(frame, event, arg)
            profiler(frame, event, arg)
            # Some profilers reinstall themselves when they are called from Python.
            if sys.getprofile() is not both:
                sys.setprofile(both)

        with TOKEN(token):
            sys.setprofile(both if callable(profiler) else observe)
            try:
                return trace()
            finally:
                if callable(profiler) or not hasattr(profiler, "enable"):
                    sys.setprofile(profiler if callable(profiler) else None)
                else:
                    profiler.enable()  # cProfile, in Python 3.11.

    def _hook(self, patience: int) -> Callable[[FrameType, str, Any], None]:
        """The profile hook. Most calls stay with one owner, and must cost next to nothing."""
        known, staging = OWNERS.get, compat.STAGING
        # The innermost frame at which the owner changed, its owner, and the pairs further out.
        top: FrameType | None = None
        owner: Owner = Author.LIBRARY
        outer: list[tuple[FrameType | None, Owner]] = []

        def observe(frame: FrameType, event: str, arg: Any) -> None:
            nonlocal top, owner, patience
            if event == "call":
                patience -= 1
                if not patience and not self.births and sys.getprofile() is observe:
                    sys.setprofile(None)
                    top = None
                    outer.clear()
                    self._abandon()
                    return
                code = frame.f_code
                callee = known(code.co_filename)
                if (callee is owner and code is not staging) or callee is _NEUTRAL:
                    return
                callee = callee or owner_of(code)
                if callee is not _NEUTRAL:
                    outer.append((top, owner))
                    self._enter(frame, callee, owner)
                    top, owner = frame, callee
            elif frame is top and event == "return":
                callee, (top, owner) = owner, outer.pop()
                self._leave(frame, callee, owner, arg)

        return observe

    def _abandon(self) -> None:
        """Lets go of every frame, whose tracers would otherwise outlive their traces."""
        del self._open[1:]
        while self._unpinned:
            self._unpinned.pop()[1]()
        self.is_whole = False

    def _enter(self, frame: FrameType, callee: Owner, caller: Owner) -> None:
        if callee is _USER:
            if repin := compat.unpin_traceback():
                self._unpinned.append((frame, repin))
            return
        if caller is _USER:
            package = callee if isinstance(callee, str) else None
            values = list(frame.f_locals.values())
            self._begin(frame, Entry(len(self.calls), package), values if package else None)
            self._give(values, _caller(frame))
        elif callee is Author.LIBRARY and caller is not Author.LIBRARY:
            self._begin(frame, self._open[-1].entry, None)
        else:
            return
        if callee is Author.LIBRARY:
            self._note(_arguments(frame), _caller(frame), caller)
            if frame.f_code.co_name == "__getitem__":
                self.indices += self.calls[-1]

    def _leave(self, frame: FrameType, callee: Owner, caller: Owner, result: Any) -> None:
        if self._unpinned and self._unpinned[-1][0] is frame:
            self._unpinned.pop()[1]()
        if frame.f_code is compat.STAGING and result is not None:
            self.births[id(result)] = result, self._open[-1].number
        if frame is self._open[-1].frame:
            if (values := self._open.pop().values) is not None:
                self._adopt([*values, result])
        elif callee is not caller and not _is_inert(result):
            if callee is _USER:
                self._give([result], frame)
            if caller is Author.LIBRARY:
                self._note([result], frame, callee)

    def _begin(self, frame: FrameType, entry: Entry, values: list[Any] | None) -> None:
        self._open.append(_Call(frame, len(self.calls), entry, values))
        self.calls.append([])

    def _note(self, values: list[Any], frame: FrameType, owner: Owner) -> None:
        """Records the arrays that `frame` hands to JAX."""
        call = self._open[-1]
        for array, route in _host_arrays(values):
            package = owner if isinstance(owner, str) else None
            if package and not route:
                route = f"It reaches JAX at {frame.f_code.co_filename}:{frame.f_lineno}."
            elif id(array) in self._adopted and not any(x is array for x in _bare(values)):
                # The user only passes on a package's object, as the carry of a loop, say.
                package = self._adopted[id(array)].package
            self.calls[call.number].append(_handover(array, frame, route, call, package))

    def _give(self, values: list[Any], frame: FrameType | None) -> None:
        """Records the user's arrays that a package can reach through `values`."""
        call = self._open[-1]
        for array, holder, is_private in self._holdings(values):
            is_packages = holder and (id(array) in self._adopted or is_broadcast_scalar(array))
            if is_packages or type(array) is FunctionType:
                continue
            for package in {holder, call.entry.package} - {None}:
                gift = Gift(_handover(array, frame, "", call, None), str(package), is_private)
                self.gifts.setdefault((id(array), gift.package, is_private), gift)
                self._given.add(id(array))

    def _adopt(self, values: list[Any]) -> None:
        """Records the arrays that a package has put into its objects during a call."""
        for held in self._holdings(values):
            if held.package and id(held.value) not in self._given:
                self._adopted[id(held.value)] = held


def _handover(
    array: Any, frame: FrameType | None, route: str, call: _Call, package: str | None
) -> Handover:
    # The user's call of a layer, say, is more use than a line of the layer's package.
    own = frame
    while own is not None and owner_of(own.f_code) is not _USER:
        own = own.f_back
    own = own or frame
    location, name = (Location.of(own), _name_of(array, own)) if own else (None, None)
    return Handover(array, location, name, route, call.number, package, call.entry)


def _caller(frame: FrameType) -> FrameType:
    """The frame for which `frame` runs."""
    while frame.f_back is not None:
        frame = frame.f_back
        if owner_of(frame.f_code) is not _NEUTRAL:
            break
    return frame


def _is_inert(x: Any) -> bool:
    """Whether `x` is of a common type that holds no array."""
    return x is None or issubclass(type(x), _INERT)


def _bare(values: list[Any]) -> list[Any]:
    """The leaves that lie in no package's object."""
    try:
        return jax.tree.leaves(values, lambda x: isinstance(owner_of_class(type(x)), str))
    except Exception:
        return values


def _arguments(frame: FrameType) -> list[Any]:
    """The arguments of a call that has just begun, and any `partial` that the callee transforms."""
    closure, variables = frame.f_code.co_freevars, frame.f_locals
    arguments = [x for name, x in variables.items() if name not in closure and not _is_inert(x)]
    if not closure:
        return arguments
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
