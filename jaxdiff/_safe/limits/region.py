"""Follows a singular point through the steps after it, as far as it takes to be smooth again."""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxdiff._core.compat import P
from jaxdiff._core.ir import Node, Step
from jaxdiff._safe.limits import axes
from jaxdiff._safe.limits.axes import View
from jaxdiff._safe.limits.expansion import Expansion
from jaxdiff._safe.limits.point import Point
from jaxdiff._safe.limits.series import Note
from jaxdiff._safe.limits.verdict import Verdict

_MOST_STEPS = 400
_PATIENCE = 24  # So many steps after a repair that may not apply, a later one is still looked for.


class End(NamedTuple):
    """A value that is to be given its polynomial, for `users` and for the program's outputs.

    Attributes:
        users: With `None`, all of them.
    """

    view: View
    verdict: Verdict
    users: Sequence[Step] | None


class _State(NamedTuple):
    repaired: frozenset[Note] | None = None  # What repairs have dealt with, if on every path here.
    age: int = 0


class Region:
    """The values between the steps that open a point and the ends at which it is dealt with.

    Args:
        point: The point.
        starts: The results of those steps.
        real: For each twin, the nodes that it stands for.

    Attributes:
        ends: The ends, each after those that lead to it.
        lost: The guarded values that have no series.
    """

    def __init__(
        self, point: Point, starts: Sequence[View], real: Mapping[Node, list[Node]]
    ) -> None:
        self._builder, self._real = point.builder, real
        self._sides = {side: Expansion(point, side) for side in (1, -1)[: 3 - point.locus.unit]}
        self._at_point = Expansion(point, 0)
        self._verdicts: dict[View, Verdict | None] = {}
        self._states: dict[View, _State] = {}
        self._queue: list[tuple[int, int, View]] = []
        self.ends: list[End] = []
        self.lost: list[View] = []
        for view in starts:
            self._reach(view, _State())
        while self._queue:
            self._visit(heapq.heappop(self._queue)[-1])

    def _verdict(self, view: View) -> Verdict | None:
        """`None` if the series stop before this view."""
        if view not in self._verdicts:
            found = ((side, own.of(view)) for side, own in self._sides.items())
            sides = {s: x for s, x in found if x and view not in self._sides[s].hidden}
            is_open = view[0].is_inexact and any(x.notes for x in sides.values())
            value = self._at_point.of(view) if is_open else None
            self._verdicts[view] = Verdict.of(sides, value) if sides else None
        return self._verdicts[view]

    def _reach(self, view: View, state: _State) -> None:
        known, builder = self._states.get(view), self._builder
        if known is None:
            rank = max(map(builder.rank, (view[0], builder.twins.get(view[0], view[0]))))
            heapq.heappush(self._queue, (rank, len(self._states), view))
        elif known.repaired is None or state.repaired is None:
            state = _State()
        else:
            state = _State(known.repaired | state.repaired, min(known.age, state.age))
        self._states[view] = state

    def _visit(self, view: View) -> None:
        verdict, node, (repaired, age) = self._verdict(view), view[0], self._states[view]
        if verdict is None and not node.is_inexact:  # Stacked conditions have no series.
            self._pass_on(view, _State())
        if verdict is None or not verdict.notes or age > _PATIENCE:
            return
        is_virtual = node in self._builder.virtual
        can_end = node.is_inexact and not (is_virtual and node in self._real)
        if repaired is not None and (verdict.value is None or not verdict.notes <= repaired):
            repaired = None
        is_open = repaired is None
        if can_end and verdict.is_smooth and verdict.value and verdict.agrees is not False:
            is_done = verdict.is_exact and not verdict.is_wide
            if verdict.is_needed and (is_open or is_done):
                self.ends.append(End(view, verdict, None))
                # The value that a formula stands for needs the repair too.
                is_open, repaired, age = False, None if is_virtual else verdict.notes, 0
            if is_done and not is_virtual:
                return
        escapes = self._pass_on(view, _State() if repaired is None else _State(repaired, age + 1))
        if can_end and is_open and (escapes or node in self._builder.outputs):
            self.ends.append(End(view, verdict, escapes))

    def _pass_on(self, view: View, state: _State) -> list[Step]:
        """Reaches the results of a view's users, and returns those that the series cannot pass."""
        escapes: dict[Step, None] = {}
        for node in self._real.get(view[0], ()):
            self._reach((node, view[1]), state)
        for step, results in self._uses(view):
            is_followed = results is not None and len(self._states) < _MOST_STEPS
            if is_followed and all(not y[0].is_inexact or self._verdict(y) for y in results or ()):
                for y in results or ():
                    self._reach(y, state)
            else:
                escapes[step] = None
                self.lost += results or () if step.primitive is P.select_n else ()
        return list(escapes)

    def _uses(self, view: View) -> Iterator[tuple[Step, list[View] | None]]:
        builder, (node, names) = self._builder, view
        for step in builder.users(node):
            is_flat = step.record.flat and step.primitive is not P.sign
            if is_flat or any(y in builder.twins or y in builder.internal for y in step.results):
                continue
            for i in (i for i, x in enumerate(step.operands) if x is node):
                results = axes.forward(step, i, names)
                if results or step.eqn.effects or any(y.is_inexact for y in step.results):
                    yield step, results
