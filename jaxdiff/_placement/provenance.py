"""Tells the user's NumPy arrays from those that JAX makes itself.

In a jaxpr, `x * np.ones(2)` and `x * jnp.array([1., 1.])` are the same program: both hold a host
constant. They differ in what the user's code handed to JAX. So the function is traced again under
a `Watch`, and each constant is matched with the arrays that were handed over.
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
from jaxdiff._placement.watch import Handover, Watch

# By id, the constants that an earlier watch saw a library make.
_ACQUITTED: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()


class Verdict(NamedTuple):
    """Who is behind the host constants of a program.

    Attributes:
        handovers: The user's arrays among them.
        stale: Those that a new trace does not have. JAX took them from a cached one.
        program: The scopes of the new trace.
    """

    handovers: list[Handover]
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


def investigate(
    fun: Callable[..., Any], trace: Callable[[], list[Scope]], suspects: list[Constant]
) -> Verdict:
    """Judges the `suspects` of the program that would run, by a new `trace` of `fun`."""
    # JAX never evicts the traces of its own functions, so a new token for every watch would leak.
    # A shared one can bring back a constant whose making went unseen; only then is it worth one.
    verdict, complete = _attribute(fun, trace, suspects, "shared")
    return verdict if complete else _attribute(fun, trace, suspects, object())[0]


def _attribute(
    fun: Callable[..., Any],
    trace: Callable[[], list[Scope]],
    suspects: list[Constant],
    token: Hashable,
) -> tuple[Verdict, bool]:
    """The verdict of one watch, and whether that accounts for every constant."""
    watch = Watch(fun)
    program = watch.run(trace, token)
    if not suspects:
        return Verdict([], [], program), True
    matcher = _Matcher(watch)
    for key, (value, _) in watch.births.items():
        if not matcher.sources(value):
            _ACQUITTED[key] = value
    current = host_constants(program)
    unknown = [c for c in current if id(c.value) not in _ACQUITTED]
    origins = [matcher.origin(c.value, user_lines(c.reader, c.scope)) for c in unknown]
    found = [origin for origin in origins if origin is not None]
    stale = _vanished(suspects, current)
    return Verdict(found, stale, program), len(found) == len(origins) and not stale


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

    def origin(self, constant: np.ndarray, readers: Iterable[Location]) -> Handover | None:
        """The handover to blame, given the user's lines that led to the constant's first use."""
        if not (sources := self.sources(constant)):
            return None
        # Of several lines that handled the array, the one that computes with it is the fault.
        buffers = {_buffer(source.array): None for source in sources}
        others = [handover for key in buffers for handover in self._by_buffer[key]]
        lines = {handover.location: handover for handover in (*others, *sources)}
        return next((lines[line] for line in readers if line in lines), sources[-1])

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
