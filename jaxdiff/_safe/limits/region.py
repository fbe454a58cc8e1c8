"""Follows a singular point through the steps after it, as far as it takes to be smooth again."""

import heapq
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxdiff._core.compat import P
from jaxdiff._core.ir import Node, Step, made_by
from jaxdiff._safe.limits import axes
from jaxdiff._safe.limits.axes import View
from jaxdiff._safe.limits.expansion import Expansion
from jaxdiff._safe.limits.point import Point
from jaxdiff._safe.limits.series import Tag, Undefined
from jaxdiff._safe.limits.verdict import Verdict

_MOST_STEPS = 400
_LONGEST_SUM = 12  # Each term of a total of many losses would be followed to its end.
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
    repaired: frozenset[Any] | None = None  # What repairs have dealt with, if on every path here.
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
        hidden: The guarded values whose formula has a divisor that the series do not see.
        strays: The guards' predicates that go on where the series cannot.
    """

    def __init__(
        self, point: Point, starts: Sequence[View], real: Mapping[Node, list[Node]]
    ) -> None:
        self._point, self._builder, self._real = point, point.builder, real
        self._at_point, sides = Expansion(point, 0), point.locus.sides[: 3 - point.locus.unit]
        self._sides = {side: Expansion(point, side, self._at_point) for side in sides}
        self._verdicts: dict[View, Verdict | None] = {}
        self._states: dict[View, _State] = {}
        self._queue: list[tuple[int, int, View]] = []
        self._open: dict[View, Verdict] = {}
        self.ends: list[End] = []
        self.lost: list[View] = []
        self.hidden: list[End] = []
        self.strays: list[Node] = []
        for view in starts:
            self._reach(view, _State())
        while self._queue:
            self._visit(heapq.heappop(self._queue)[-1])
        for view, verdict in self._open.items():
            if (escapes := self._escapes(view)) or view[0] in self._builder.outputs:
                self.ends.append(End(view, verdict, escapes))
        order = {view: i for i, view in enumerate(self._verdicts)}
        self.ends.sort(key=lambda end: order[end.view])

    @property
    def last(self) -> list[Verdict]:
        """The verdicts of the ends, and of any other values after which the series stop."""
        return [end.verdict for end in self.ends] + [
            verdict
            for view, verdict in self._verdicts.items()
            if verdict
            and verdict.flips
            and (view[0] in self._builder.outputs or self._escapes(view))
        ]

    def _escapes(self, view: View) -> list[Step]:
        return list(dict.fromkeys(step for step, ys in self._uses(view) if not self._passes(ys)))

    def _verdict(self, view: View) -> Verdict | None:
        """`None` if the series stop before this view."""
        if view not in self._verdicts:
            found = ((side, own.of(view)) for side, own in self._sides.items())
            sides = {s: x for s, x in found if x and view not in self._sides[s].hidden}
            is_open = view[0].is_inexact and any(x.notes for x in sides.values())
            value = self._at_point.of(view) if is_open else None
            is_nan = self._at_point.wild.get(view) is Undefined
            self._verdicts[view] = Verdict(self._point, sides, value, is_nan) if sides else None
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
        if not node.is_inexact and (verdict is None or axes.lengths(view)):
            self._pass_on(view, self._states[view])  # Stacked conditions have no series.
        if verdict is None and made_by(node, P.select_n) and node.is_inexact:
            self.lost.append(view)
        if not node.is_inexact and verdict and verdict.flips:
            moves = (step for step in self._builder.users(node) if step.record.moves)
            uses = ((s, axes.forward(s, s.operands.index(node), view[1])) for s in moves)
            self.strays += [y for step, views in uses if views is None for y in step.results]
        if verdict is None or not verdict.notes or age > _PATIENCE:
            return
        if made_by(node, P.select_n) and not verdict.is_singular and node.is_inexact:
            self.hidden.append(End(view, verdict, None))
        is_virtual = node in self._builder.virtual
        can_end = node.is_inexact and not (is_virtual and node in self._real)
        concerns = frozenset(x for x in verdict.notes if x.tag is not Tag.GIVEN) | verdict.zeros
        is_void = node.is_inexact and verdict.value is None
        if repaired is not None and (is_void or not concerns <= repaired):
            repaired = None
        is_open = repaired is None
        # A guard on a formula that is not singular is rare. It is looked at only where it stands.
        is_plausible = verdict.is_singular or verdict.is_exact or bool(made_by(node, P.select_n))
        can_end &= is_plausible or node in self._builder.twins
        if can_end and verdict.is_smooth and verdict.value:
            is_done = verdict.is_exact and not verdict.is_wide
            if verdict.is_needed and (is_open or is_done):
                self.ends.append(End(view, verdict, None))
                # The value that a formula stands for needs the repair too.
                is_open, repaired, age = False, None if is_virtual else concerns, 0
            if is_done and not is_virtual:
                for series in self._sides.values():
                    series.unflip(view)
                return
        if len(verdict.limit.terms) <= _LONGEST_SUM:
            self._pass_on(view, _State() if repaired is None else _State(repaired, age + 1))
        if can_end and is_open:
            self._open[view] = verdict

    def _pass_on(self, view: View, state: _State) -> None:
        for node in self._real.get(view[0], ()):
            self._reach((node, view[1]), state)
        for _, results in self._uses(view) if len(self._states) < _MOST_STEPS else ():
            for y in results or ():
                self._reach(y, state)

    def _passes(self, results: Sequence[View] | None) -> bool:
        """Whether the series have gone on to the results of a step."""
        return results is not None and all(
            not y[0].is_inexact or self._verdicts.get(y) for y in results
        )

    def is_covered(self, view: View, repaired: Collection[View], depth: int = _PATIENCE) -> bool:
        """Whether a view reaches the rest of the program only through views that are repaired."""
        builder, series = self._builder, self._sides[1]

        def is_inside(y: View) -> bool:
            is_root = y[0] in builder.virtual or made_by(y[0], P.sqrt, P.pow)
            is_followed = series.follows(y) and not is_root and depth
            return (
                y in repaired
                or not y[0].is_inexact
                or bool(is_followed and self.is_covered(y, repaired, depth - 1))
            )

        if view[0] in builder.outputs or view[0] in self._real:
            return False
        return all(ys is not None and all(map(is_inside, ys)) for _, ys in self._uses(view))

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
