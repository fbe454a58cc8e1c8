"""The walk from an entry back to where its NaN, its infinity or its zero began."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxdiff._explain import sources
from jaxdiff._explain.frames import CALLS, LOOPS, Entry, Frame, aval
from jaxdiff._explain.loops import INF, NAN, ORDINARY, ZERO, Loop, grade
from jaxdiff._rule.traced import is_inexact

# How many steps of one loop are followed one by one, before the walk skips to the loop's first
# bad value. Only a NaN that keeps moving from entry to entry takes more than three.
_PATIENCE = 32

# An op of this kind gives zero if its operand is zero, and for no other reason.
_KEEP_ZERO = sources.MOVES | sources.named(
    """abs add add_any cbrt clamp complex conj conv_general_dilated convert_element_type cumsum div
    dot_general expm1 imag integer_pow log1p max min mul neg pow real reduce_max reduce_min
    reduce_prod reduce_sum scatter-add sin sinh sqrt square tanh"""
)

_SPREADS = ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze")
_TESTS = ("eq", "ge", "gt", "is_finite", "le", "lt", "ne")
_LOGIC = (*_SPREADS, "and", "not", "or", "reduce_and", "reduce_or")


def bad_source(entry: Entry) -> Entry | None:
    """The operand's entry that a NaN or an infinity came from, or `None` if it began here."""
    parts = sources.sources(entry)
    for wanted in (NAN, INF):
        found = [e for part in parts if (e := sources.first(entry, part, wanted)) is not None]
        if found:
            bad = min(found, key=_age) if len(found) > 1 else found[0]
            # Libraries pass a NaN on as `where(isnan(x), nan, y)`.
            if entry.op == "select_n" and _is_constant(bad):
                return _tested(sources.operands(entry)[0]) or bad
            return bad
    return None


def _age(entry: Entry) -> tuple[int, ...]:
    """Oldest first, so that a running total leads to its first bad term and not to its last."""
    if entry.position is None:
        return (2,)
    return entry.atom not in entry.frame.inherited(), *entry.position


def _is_constant(entry: Entry) -> bool:
    def spread(step: Entry) -> Entry | None:
        parts = sources.sources(step) if step.op in _SPREADS else []
        return sources.first(step, parts[0], step.grade) if parts else None

    # A loop's result is taken for computed, which spares running the loop.
    if entry.op in LOOPS:
        return False
    *_, last = trail(entry, spread)
    return last.position is None and np.size(last.frame[last.atom]) == 1


def _tested(condition: Entry) -> Entry | None:
    """The NaN or infinity that a condition was made from, if a short search finds one."""
    pending = [condition]
    for _ in range(_PATIENCE):
        if not pending or (step := next(trail(pending.pop(), lambda _: None), None)) is None:
            break
        if step.op in _TESTS:
            bad = (x for x in sources.operands(step) if x.grade >= INF and not _is_constant(x))
            if (found := next(bad, None)) is not None:
                return found
        elif step.op in _LOGIC:
            wanted = step.grade if step.op != "not" else ZERO if step.value else ORDINARY
            parts = (sources.first(step, part, wanted) for part in sources.sources(step))
            pending += filter(None, parts)
    return None


def zero_source(entry: Entry, choose: Callable[..., Any] = max) -> Entry | None:
    """The operand's entry that a zero came from, or `None`. Of several, by default the latest."""
    name = entry.op
    if name not in _KEEP_ZERO or not is_inexact(entry.atom.aval):
        return None
    parts = sources.sources(entry)[: 1 if name in ("div", "pow") else None]
    found = [sources.first(entry, part, ZERO) for part in parts]
    if name in ("add", "add_any", "reduce_sum"):  # Terms that cancel are not zeros.
        terms = (np.asarray(entry.frame[part.atom])[part.region] for part in parts)
        if any(np.any(term != 0) for term in terms):
            return None
    return choose(filter(None, found), key=lambda e: e.position or (-2, 0), default=None)


def trail(entry: Entry, source: Callable[[Entry], Entry | None]) -> Iterator[Entry]:
    """Yields the entries that `entry` came from, latest first, seeing through calls and loops.

    The last is an argument, a constant, or the result of the equation where it all began.
    """
    visits: dict[Loop, set[tuple[int, int, tuple[int, ...]]]] = defaultdict(set)
    current: Entry | None = entry
    while current is not None:
        position, eqn = current.position, current.eqn
        if position is None or (eqn is None and current.frame.parent is None):
            yield current
            return
        if eqn is None:
            frame, current = current.frame, _leave(current, position[1], visits)
            if current is None:
                yield _whole_loop(frame, position[1])
        elif (inner := _enter(current, position[1])) is not None:
            current = inner
        else:
            yield current
            current = source(current)


def _enter(entry: Entry, slot: int) -> Entry | None:
    """The same number, inside the call or the loop that returned it."""
    eqn, frame, at, step = entry.equation, entry.frame, entry.at, 0
    if eqn.primitive.name in LOOPS:
        loop = frame.loop_of(eqn)
        if slot >= loop.layout.carry:
            step, at = loop.row(at[0]), at[1:]
        elif loop.steps(at) == 0:
            return Entry(frame, loop.layout.split(eqn.invars)[2][slot], at)
        else:
            step = loop.steps(at) - 1
    elif eqn.primitive.name not in (*CALLS, "cond"):
        return None
    return _result(frame.inside(eqn, step), slot, at, entry.grade)


def _whole_loop(frame: Frame, slot: int) -> Entry:
    """Stands for a loop in which the walk has lost its way."""
    assert frame.parent is not None and frame.loop is not None
    var = frame.loop.eqn.outvars[slot - frame.loop.layout.consts]
    return Entry(frame.parent, var, (0,) * aval(var).ndim)


def _result(frames: Iterator[Frame], slot: int, at: tuple[int, ...], wanted: int) -> Entry | None:
    results = (Entry(frame, frame.scope.jaxpr.outvars[slot], at) for frame in frames)
    return next((result for result in results if result.grade == wanted), None)


def _leave(entry: Entry, slot: int, visits: dict[Loop, set]) -> Entry | None:
    """The same number, where it was before it became an operand of its frame."""
    frame, at = entry.frame, entry.at
    eqn, parent, loop, state = frame.scope.caller, frame.parent, frame.loop, frame.state
    assert eqn is not None and parent is not None
    if loop is None or state is None:
        return Entry(parent, eqn.invars[slot + (eqn.primitive.name == "cond")], at)
    outer = eqn.invars[loop.layout.tests + slot]
    slot -= loop.layout.consts
    if slot < 0:
        return Entry(parent, outer, at)
    if slot >= loop.layout.carry:
        return Entry(parent, outer, (loop.row(frame.step), *at))

    step, wanted, seen = frame.step, entry.grade, visits[loop]
    if is_inexact(entry.atom.aval):
        since = int(np.asarray(state.since[slot])[at])
        if len(seen) >= _PATIENCE and wanted != ZERO:
            step = since
            if (start := int(state.clean[slot]) + 1) < since:
                earlier = next(parent.inside(eqn, start - 1))
                found = grade(np.asarray(earlier[earlier.scope.jaxpr.outvars[slot]])) == wanted
                if found.any():
                    step, at = start, sources.unravel(found.argmax(), found)
        elif any(visit[1:] == (slot, at) for visit in seen):
            step = since  # An entry that the walk meets twice hands its grade on to itself.
    if len(seen) > (8 if wanted >= INF else 1) * _PATIENCE:
        return None
    seen.add((frame.step, slot, at))
    if step == 0:
        return Entry(parent, outer, at)
    return _result(parent.inside(eqn, step - 1), slot, at, wanted)
