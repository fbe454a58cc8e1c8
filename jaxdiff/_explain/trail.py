"""The walk from an entry back to where its NaN, its infinity or its zero began."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxdiff._core.compat import P
from jaxdiff._core.primitives import Linear
from jaxdiff._explain import sources
from jaxdiff._explain.execution import Entry, Execution
from jaxdiff._explain.interpreter import can_enter, is_loop
from jaxdiff._explain.loops import INF, NAN, ORDINARY, ZERO, Replay, grade

# How many turns of one loop are followed one by one, before the walk skips to the loop's first
# bad value. Only a NaN that keeps moving from entry to entry takes more than three.
_PATIENCE = 32

_SPREADS = (P.broadcast_in_dim, P.convert_element_type, P.reshape, P.squeeze)
_TESTS = (P.eq, P.ge, P.gt, P.is_finite, P.le, P.lt, P.ne)
_LOGIC = (*_SPREADS, P.and_, P.not_, P.or_, P.reduce_and, P.reduce_or)


def bad_source(entry: Entry) -> Entry | None:
    """The operand's entry that a NaN or an infinity came from, or `None` if it began here."""
    parts = sources.sources(entry)
    for wanted in (NAN, INF):
        found = [e for part in parts if (e := sources.first(entry, part, wanted)) is not None]
        if found:
            bad = min(found, key=_age) if len(found) > 1 else found[0]
            # Libraries pass a NaN on as `where(isnan(x), nan, y)`.
            if entry.primitive is P.select_n and _is_constant(bad):
                return _tested(sources.operands(entry)[0]) or bad
            return bad
    return None


def _age(entry: Entry) -> tuple[int, ...]:
    """Oldest first, so that a running total leads to its first bad term and not to its last."""
    return (
        (2,) if entry.is_constant else (entry.node not in entry.execution.inherited(), *entry.order)
    )


def _is_constant(entry: Entry) -> bool:
    def spread(link: Entry) -> Entry | None:
        parts = sources.sources(link) if link.primitive in _SPREADS else []
        return sources.first(link, parts[0], link.grade) if parts else None

    # A loop's result is taken for computed, which spares running the loop.
    if is_loop(entry.node.step):
        return False
    *_, last = trail(entry, spread)
    return last.is_constant and np.size(last.node.constant) == 1


def _tested(condition: Entry) -> Entry | None:
    """The NaN or infinity that a condition was made from, if a short search finds one."""
    pending = [condition]
    for _ in range(_PATIENCE):
        if not pending or (link := next(trail(pending.pop(), lambda _: None), None)) is None:
            break
        if link.primitive in _TESTS:
            bad = (x for x in sources.operands(link) if x.grade >= INF and not _is_constant(x))
            if (found := next(bad, None)) is not None:
                return found
        elif link.primitive in _LOGIC:
            wanted = (
                link.grade if link.primitive is not P.not_ else ZERO if link.value else ORDINARY
            )
            parts = (sources.first(link, part, wanted) for part in sources.sources(link))
            pending += filter(None, parts)
    return None


def zero_source(entry: Entry, choose: Callable[..., Any] = max) -> Entry | None:
    """The operand's entry that a zero came from, or `None`. Of several, by default the latest."""
    record = entry.record
    keeps_zero = (
        record.keeps_zero or record.moves or record.linear not in (Linear.NONE, Linear.LAST)
    )
    # A difference that is zero says nothing of its terms.
    if not keeps_zero or entry.primitive is P.sub or not entry.node.is_inexact:
        return None
    parts = sources.sources(entry)[: 1 if entry.primitive in (P.div, P.pow) else None]
    found = [sources.first(entry, part, ZERO) for part in parts]
    if entry.primitive in (P.add, P.add_any, P.reduce_sum):  # Terms that cancel are not zeros.
        terms = (np.asarray(entry.execution[part.node])[part.region] for part in parts)
        if any(np.any(term != 0) for term in terms):
            return None
    return choose(filter(None, found), key=lambda e: e.order, default=None)


def trail(entry: Entry, source: Callable[[Entry], Entry | None]) -> Iterator[Entry]:
    """Yields the entries that `entry` came from, latest first, seeing through calls and loops.

    The last is an argument, a constant, or the result of the step where it all began.
    """
    visits: dict[Replay, set[tuple[int, int, tuple[int, ...]]]] = defaultdict(set)
    current: Entry | None = entry
    while current is not None:
        if current.is_constant or (not current.is_computed and current.execution.parent is None):
            yield current
            return
        if not current.is_computed:
            left, current = current, _leave(current, visits)
            if current is None:
                yield _whole_loop(left)
        elif (inner := _enter(current)) is not None:
            current = inner
        else:
            yield current
            current = source(current)


def _enter(entry: Entry) -> Entry | None:
    """The same number, inside the call or the loop that returned it."""
    step, execution, slot, at, turn = entry.step, entry.execution, entry.node.position, entry.at, 0
    if is_loop(step):
        loop = execution.loop_of(step)
        if slot >= len(step.layout.carry):
            turn, at = loop.row(at[0]), at[1:]
        elif loop.turns(at) == 0:
            return Entry(execution, step.operands[step.layout.carry[slot]], at)
        else:
            turn = loop.turns(at) - 1
    return _result(execution.inside(step, turn), slot, at, entry.grade) if can_enter(step) else None


def _whole_loop(carry: Entry) -> Entry:
    """Stands for a loop in which the walk has lost its way."""
    parent, step = carry.execution.parent, carry.scope.caller
    assert parent is not None and step is not None
    node = step.results[step.layout.carry.index(carry.execution.source(carry.node))]
    return Entry(parent, node, (0,) * len(node.shape))


def _result(ways: Iterator[Execution], slot: int, at: tuple[int, ...], wanted: int) -> Entry | None:
    results = (Entry(way, way.scope.program.outputs[slot], at) for way in ways)
    return next((result for result in results if result.grade == wanted), None)


def _leave(entry: Entry, visits: dict[Replay, set]) -> Entry | None:
    """The same number, where it was before it became an input of its execution."""
    execution, at = entry.execution, entry.at
    step, parent, loop, state = (
        entry.scope.caller,
        execution.parent,
        execution.loop,
        execution.state,
    )
    assert step is not None and parent is not None
    position = execution.source(entry.node)
    outer = step.operands[position]
    if loop is not None and position in step.layout.rows:
        return Entry(parent, outer, (loop.row(execution.turn), *at))
    if loop is None or state is None or position not in step.layout.carry:
        return Entry(parent, outer, at)

    slot, turn, wanted, seen = (
        step.layout.carry.index(position),
        execution.turn,
        entry.grade,
        visits[loop],
    )
    if entry.node.is_inexact:
        since = int(np.asarray(state.since[slot])[at])
        if len(seen) >= _PATIENCE and wanted != ZERO:
            turn = since
            if (start := int(state.clean[slot]) + 1) < since:
                earlier = next(parent.inside(step, start - 1))
                found = grade(np.asarray(earlier[step.body.outputs[slot]])) == wanted
                if found.any():
                    turn, at = start, sources.unravel(found.argmax(), found)
        elif any(visit[1:] == (slot, at) for visit in seen):
            turn = since  # An entry that the walk meets twice hands its grade on to itself.
    if len(seen) > (8 if wanted >= INF else 1) * _PATIENCE:
        return None
    seen.add((execution.turn, slot, at))
    if turn == 0:
        return Entry(parent, outer, at)
    return _result(parent.inside(step, turn - 1), slot, at, wanted)
