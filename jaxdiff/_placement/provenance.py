"""Tells the user's NumPy arrays from those that JAX makes itself.

In a jaxpr, `x * np.ones(2)` and `x * jnp.array([1., 1.])` are the same program: both hold a host
constant. They differ in what the user's code handed to JAX. So the function is traced again under
a `Watch`, and each constant is matched with the arrays that were handed over.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from jaxdiff._jaxpr.source import Location, user_lines
from jaxdiff._jaxpr.walk import Constant
from jaxdiff._placement.watch import Handover, Watch

# By id, the constants that an earlier watch saw a library make.
_ACQUITTED: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()


def users_arrays(fun: Callable[..., Any], trace: Callable[[], list[Constant]]) -> list[Handover]:
    """The handovers behind the host constants that `trace` finds in a new trace of `fun`."""
    # JAX never evicts the traces of its own functions, so a new token for every watch would leak.
    # A shared one can bring back a constant whose making went unseen; only then is it worth one.
    origins, complete = _attribute(fun, trace, "shared")
    return origins if complete else _attribute(fun, trace, object())[0]


def _attribute(
    fun: Callable[..., Any], trace: Callable[[], list[Constant]], token: Hashable
) -> tuple[list[Handover], bool]:
    """The handovers behind the constants, and whether every constant is accounted for."""
    watch = Watch(fun)
    constants = watch.run(trace, token)
    matcher = _Matcher(watch)
    for key, (value, _) in watch.births.items():
        if not matcher.sources(value):
            _ACQUITTED[key] = value
    suspects = [c for c in constants if id(c.value) not in _ACQUITTED]
    origins = [matcher.origin(c.value, user_lines(c.reader, c.scope)) for c in suspects]
    found = [origin for origin in origins if origin is not None]
    return found, len(found) == len(origins)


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
