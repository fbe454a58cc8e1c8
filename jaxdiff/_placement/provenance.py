"""Tells the user's NumPy arrays from those that JAX makes itself.

In a jaxpr, `x * np.ones(2)` and `x * jnp.array([1., 1.])` are the same program: both hold a host
constant. They differ in what the user's code handed to JAX. So the function is traced under a
`Watch`, and each constant is matched with the arrays that were handed over.

An array that an installed package hands over is the package's own, unless the user gave it that
array, or one from which it may have computed it.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxdiff._core.ir import Scope
from jaxdiff._core.source import Location, locate, user_lines
from jaxdiff._placement.hosts import is_host_array
from jaxdiff._placement.scopes import Constant, constants
from jaxdiff._placement.watch import Entry, Handover, Watch

# By id, the constants that an earlier watch saw a library make.
_ACQUITTED: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
# By id, the constants that an earlier watch found to be a package's own.
_PACKAGED: dict[int, Handover] = {}


class Verdict(NamedTuple):
    """Who is behind the host constants of a program.

    Attributes:
        handovers: The user's arrays among them.
        packaged: The arrays that packages made for themselves.
        stale: Those that a new trace does not have. JAX took them from a cached one.
        program: The scopes of the new trace.
    """

    handovers: list[Handover]
    packaged: list[Handover]
    stale: list[Constant]
    program: list[Scope]


def host_constants(program: Iterable[Scope]) -> list[Constant]:
    """The constants of a program that lie on the host, whoever made them."""
    return [
        c
        for scope in program
        for c in constants(scope)
        if isinstance(c.value, np.ndarray) and c.value.size > 0 and is_host_array(c.value)
    ]


def acquittal(watch: Watch, program: list[Scope], suspects: list[Constant]) -> Verdict | None:
    """The verdict of the watch of a first trace, if that proves no suspect to be the user's."""
    if not watch.is_whole:
        return None
    verdict, complete = _attribute(watch, program, suspects, is_fresh=False)
    return verdict if complete and not verdict.handovers else None


def investigate(
    new_watch: Callable[[], Watch], trace: Callable[[], list[Scope]], suspects: list[Constant]
) -> Verdict:
    """Judges the `suspects` of the program that would run, by a new `trace`."""
    # JAX never evicts the traces of its own functions, so a new token for every watch would leak.
    # A shared one can bring back a constant whose making went unseen; only then is it worth one.
    watch = new_watch()
    verdict, complete = _attribute(watch, watch.run(trace, "shared"), suspects, is_fresh=False)
    if complete:
        return verdict
    watch = new_watch()
    return _attribute(watch, watch.run(trace, object()), suspects, is_fresh=True)[0]


def _attribute(
    watch: Watch, program: list[Scope], suspects: list[Constant], *, is_fresh: bool
) -> tuple[Verdict, bool]:
    """The verdict of one watch, and whether that accounts for every constant.

    `is_fresh` says that no part of the program came from a cache.
    """
    if not suspects:
        return Verdict([], [], [], program), True
    matcher = _Matcher(watch)
    for key, (value, _) in watch.births.items():
        if not matcher.sources(value):
            _ACQUITTED[key] = value
    current = host_constants(program)
    unknown = [c for c in current if id(c.value) not in _ACQUITTED]
    origins = [matcher.origin(c.value, user_lines(c.reader, c.scope)) for c in unknown]
    found = [h for h in origins if h is not None and h.package is None]
    blamed = {_buffer(h.array) for h in found}
    packaged, complete = [], True
    for c, origin in zip(unknown, origins, strict=True):
        if origin is not None and origin.package is None:
            _PACKAGED.pop(id(c.value), None)
            continue
        # An array of the user's in a cached trace may happen to equal one of a package's.
        if origin is None or not (is_fresh or matcher.is_proven(c.value, origin)):
            origin = _PACKAGED.get(id(c.value))
        if origin is None:
            complete = False
            continue
        inputs = matcher.inputs(origin)
        found += [h for h in inputs if _buffer(h.array) not in blamed]
        blamed |= {_buffer(h.array) for h in inputs}
        packaged.append(origin._replace(location=origin.location or locate(c.reader, c.scope)))
        if not inputs:
            _remember(c.value, origin)
    stale = _vanished(suspects, current)
    return Verdict(found, packaged, stale, program), complete and not stale


def _remember(constant: np.ndarray, origin: Handover) -> None:
    if id(constant) not in _PACKAGED:
        # JAX keeps the constant for as long as the array lives, so only a blank of it is kept.
        blank = np.broadcast_to(np.zeros((), constant.dtype), constant.shape)
        _PACKAGED[id(constant)] = origin._replace(array=blank, location=None, entry=Entry(0, None))
        weakref.finalize(constant, _PACKAGED.pop, id(constant), None)


def _vanished(before: list[Constant], after: list[Constant]) -> list[Constant]:
    """The constants of `before` for which `after` has no counterpart.

    Values alone cannot decide: a literal may be drawn at random, and an array that a cached trace
    holds may equal a literal. So a type of constant must also have become rarer.
    """

    def by_type(found: list[Constant]) -> dict[Hashable, list[Constant]]:
        groups: dict[Hashable, list[Constant]] = defaultdict(list)
        for c in {id(c.value): c for c in reversed(found)}.values():
            groups[c.value.shape, c.value.dtype].append(c)
        return groups

    def mark(c: Constant) -> Hashable:
        return hash(c.value.tobytes()), locate(c.reader, c.scope)

    vanished, now = [], by_type(after)
    for key, group in by_type(before).items():
        if len(group) > len(now[key]):
            kept = Counter(map(mark, now[key]))
            for c in group:
                kept[tag := mark(c)] -= 1
                if kept[tag] < 0 and id(c.value) not in _ACQUITTED:
                    vanished.append(c)
    return vanished[::-1]


class _Matcher:
    """The handovers of a watch, indexed so that thousands of arrays match in linear time."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._by_buffer: dict[int, list[Handover]] = defaultdict(list)
        self._by_shape: dict[tuple[int, ...], list[Handover]] = defaultdict(list)
        self._by_value: dict[Hashable, dict[Hashable, dict[Location | None, Handover]]] = {}
        for handed in watch.calls:
            for handover in handed:
                self._by_buffer[_buffer(handover.array)].append(handover)
                self._by_shape[tuple(handover.array.shape)].append(handover)
        self._gifts: dict[int, list[Handover]] = defaultdict(list)
        for gift in watch.gifts.values():
            self._gifts[_buffer(gift.handover.array)].append(gift.handover)

    def origin(self, constant: np.ndarray, readers: Iterable[Location]) -> Handover | None:
        """The handover to blame, given the user's lines that led to the constant's first use."""
        if not (sources := self.sources(constant)):
            return None
        # Of several lines that handled the array, the one that computes with it is the fault.
        buffers = {_buffer(source.array): None for source in sources}
        others = [handover for key in buffers for handover in self._by_buffer[key]]
        handovers = [h for h in (*others, *sources) if h.package is None]
        gifts = [h._replace(route=sources[-1].route) for key in buffers for h in self._gifts[key]]
        if all(h.package for h in sources) and gifts:
            return gifts[0]
        handovers = handovers or sources
        lines = {handover.location: handover for handover in handovers}
        return next((lines[line] for line in readers if line in lines), handovers[-1])

    def is_proven(self, constant: np.ndarray, origin: Handover) -> bool:
        """Whether more than equal values tie a constant to its origin."""
        return id(constant) in self._watch.births or _buffer(constant) == _buffer(origin.array)

    def inputs(self, handover: Handover) -> list[Handover]:
        """The user's arrays from which a package may have computed one, with NumPy and unseen."""
        packages = handover.package, handover.entry.package
        gifts = self._watch.gifts.values()
        given = [g.handover for g in gifts if g.package in packages and not g.is_private]
        # A transformation such as `grad` passes the user's arguments on as they are.
        given += [h for h in self._watch.calls[handover.entry.call] if h.package is None]
        route = f"It is given to {handover.package}, whose constants may be computed from it."
        return [h._replace(route=route) for h in given]

    def sources(self, constant: np.ndarray) -> list[Handover]:
        """The handovers that can have become `constant`, by the strongest evidence there is."""
        views = self._by_buffer.get(_buffer(constant), [])
        views = [h for h in views if np.may_share_memory(constant, h.array)]
        if id(constant) not in self._watch.births:
            # JAX caches its conversion of an array, so this can date from an earlier trace.
            return views or self._equals(constant)
        _, call = self._watch.births[id(constant)]
        handed = self._watch.calls[call]
        return (
            [h for h in views if h.call == call]
            or views
            or self._equals(constant, call)
            or [h for h in handed if _derives(constant, h.array)]
            # `x.at[index]` takes the index in one call and uses it in the next.
            or [h for h in self._watch.indices if _derives(constant, h.array)]
            # A library may do NumPy arithmetic first. Integers may be only a shape or an axis.
            or [h for h in handed if _is_float(h.array)]
        )

    def _equals(self, constant: np.ndarray, call: int | None = None) -> list[Handover]:
        """One handover a line with the values of `constant`, in one call or in any."""
        key = constant.shape, constant.dtype
        if key not in self._by_value:
            table = self._by_value[key] = defaultdict(dict)
            for h in self._by_shape[constant.shape]:
                values = _bytes(h.array, constant.dtype)
                table[values, h.call][h.location] = table[values, None][h.location] = h
        return list(self._by_value[key].get((constant.tobytes(), call), {}).values())


def _buffer(array: Any) -> int:
    """The id of the array that owns the memory."""
    while isinstance(array, np.ndarray) and isinstance(array.base, np.ndarray):
        array = array.base
    return id(array)


def _is_float(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind in "fc"


def _bytes(array: Any, dtype: np.dtype) -> bytes | None:
    """The values of `array` after a cast, if it has one."""
    try:
        array = np.asarray(array)
        with np.errstate(all="ignore"):
            return (array if dtype.kind == "c" else array.real).astype(dtype).tobytes()
    except (TypeError, ValueError, RuntimeError):
        return None


def _derives(constant: np.ndarray, array: Any) -> bool:
    """Whether `constant` can be `array` after a cast, a reshape, stacking or use as a mask."""
    is_mask = isinstance(array, np.ndarray) and array.dtype == bool and constant.dtype.kind == "i"
    if is_mask and any(np.array_equal(hits, np.ravel(constant)) for hits in np.nonzero(array)):
        return True
    values = _bytes(array, constant.dtype)
    return bool(values and values in constant.tobytes())
