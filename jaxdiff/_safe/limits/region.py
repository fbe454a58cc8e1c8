"""Follows a singular point through the steps after it, as far as it takes to be smooth again."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxdiff._core.ir import Node, Step
from jaxdiff._safe.limits import axes
from jaxdiff._safe.limits.axes import View
from jaxdiff._safe.limits.expansion import WIDE, Expansion, Point
from jaxdiff._safe.limits.verdict import Verdict

_MOST_STEPS = 400
_PATIENCE = 24  # For so many steps after a repair, a later one may still make a jump of it go.


class End(NamedTuple):
    """A value that is to be given its polynomial, for some steps and for the program's outputs.

    Attributes:
        users: Those steps, or `None` for all.
    """

    view: View
    verdict: Verdict
    users: Sequence[Step] | None


class _State(NamedTuple):
    repaired: frozenset[Any] | None  # The notes that a repair has dealt with, if it has with all.
    age: int


class Region:
    """The values between the steps that open a point and the ends at which it is dealt with."""

    def __init__(self, point: Point, starts: Sequence[View], real: dict[Node, list[Node]]) -> None:
        self._builder, self._real = point.builder, real
        self._sides = {side: Expansion(point, side) for side in (1, -1)[: 3 - point.locus.unit]}
        self._at_point = Expansion(point, 0)
        self._verdicts: dict[View, Verdict | None] = {}
        self._states: dict[View, _State] = {}
        self._queue: list[tuple[int, int, View]] = []
        self.ends: list[End] = []
        for view in starts:
            self._reach(view, _State(None, 0))
        while self._queue:
            self._visit(heapq.heappop(self._queue)[-1])

    def _verdict(self, view: View) -> Verdict | None:
        """`None` if the series stop before this view."""
        if view not in self._verdicts:
            found = {side: own.of(view) for side, own in self._sides.items()}
            sides = {
                side: x for side, x in found.items() if x and view not in self._sides[side].hidden
            }
            has_notes = any(x.notes for x in sides.values()) and view[0].is_inexact
            value = self._at_point.of(view) if has_notes else None
            self._verdicts[view] = Verdict.of(sides, value) if sides else None
        return self._verdicts[view]

    def _reach(self, view: View, state: _State) -> None:
        known = self._states.get(view)
        if known is None:
            rank = self._builder.rank(self._builder.twins.get(view[0], view[0]))
            heapq.heappush(
                self._queue, (max(rank, self._builder.rank(view[0])), len(self._states), view)
            )
        elif known.repaired is None or state.repaired is None:
            state = _State(None, 0)
        else:
            state = _State(known.repaired | state.repaired, min(known.age, state.age))
        self._states[view] = state

    def _visit(self, view: View) -> None:
        verdict, node, (repaired, age) = self._verdict(view), view[0], self._states[view]
        if verdict is None or not verdict.notes or age > _PATIENCE:
            return
        is_real = node.is_inexact and not (node in self._real and node in self._builder.virtual)
        if repaired is not None and (verdict.value is None or not verdict.notes <= repaired):
            repaired = None
        if (
            is_real
            and verdict.is_smooth
            and verdict.agrees is not False
            and verdict.value is not None
        ):
            is_done = verdict.is_exact and WIDE not in verdict.notes
            if verdict.is_needed and (repaired is None or is_done):
                self.ends.append(End(view, verdict, None))
                repaired, age = verdict.notes, 0
            if node in self._builder.virtual:  # The value that the formula stands for needs it too.
                repaired = None
            elif is_done:
                return
        escapes: dict[Step, None] = {}
        for step, results in self._uses(view):
            is_followed = results is not None and len(self._states) < _MOST_STEPS
            if is_followed and all(self._passes(verdict, y) for y in results or ()):
                for y in results or ():
                    self._reach(y, _State(repaired, age + 1 if repaired is not None else 0))
            elif step is not None:
                escapes[step] = None
        is_open = repaired is None and not (self.ends and self.ends[-1].view == view)
        if is_real and is_open and (escapes or node in self._builder.outputs):
            self.ends.append(End(view, verdict, list(escapes)))

    def _passes(self, verdict: Verdict, result: View) -> bool:
        """Whether the series go on to a result. They do not where it leaves their notes behind."""
        found = self._verdict(result)
        return found is not None and (
            bool(found.notes) or not result[0].step.record.kind.name == "OPAQUE"
        )

    def _uses(self, view: View) -> Iterator[tuple[Step | None, list[View] | None]]:
        builder, (node, names) = self._builder, view
        yield None, [(other, names) for other in self._real.get(node, ())]
        for step in builder.users(node):
            if (
                step.record.flat
                and step.primitive.name != "sign"
                or any(y in builder.twins or y in builder.internal for y in step.results)
            ):
                continue
            if (
                not any(y.is_inexact or y.aval.dtype == bool for y in step.results if y.is_array)
                and not step.eqn.effects
            ):
                continue
            for i, x in enumerate(step.operands):
                if x is node:
                    yield step, axes.forward(step, i, names)


def by_twin(twins: dict[Node, Node]) -> dict[Node, list[Node]]:
    found = defaultdict(list)
    for node, twin in twins.items():
        found[twin].append(node)
    return found
