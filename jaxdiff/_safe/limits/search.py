"""Finds the singular points of a program, one after the other, and repairs what follows each."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from jaxdiff._core.compat import P
from jaxdiff._core.ir import Node, Step, made_by, on_demand
from jaxdiff._safe.kinks import KinkBuilder
from jaxdiff._safe.limits import axes, linear
from jaxdiff._safe.limits.axes import View
from jaxdiff._safe.limits.expansion import Point
from jaxdiff._safe.limits.region import End, Region, by_twin
from jaxdiff._safe.limits.repair import Repair
from jaxdiff._safe.limits.roots import Root, Roots
from jaxdiff._safe.limits.series import Algebra, Series
from jaxdiff._safe.limits.sites import KINKS, Locus, Opener, Sites, name_of
from jaxdiff._safe.limits.verdict import Verdict
from jaxdiff._safe.rewrite import Rewriter

_SPANS = (6, 10, 16)  # Each pole that cancels uses up an order.


def take_limits(builder: Rewriter) -> None:
    assert isinstance(builder, KinkBuilder)
    search = Search(builder)
    builder.results[take_limits] = search
    search.run()


class Search:
    """The points of one program."""

    def __init__(self, builder: KinkBuilder) -> None:
        self.builder, self._sites = builder, Sites(builder)
        self._real, self._resolved = by_twin(builder.twins), set[Step]()
        self._rough: dict[Node, bool] = {}
        self.roots = Roots(
            builder, lambda inner: inner.results[take_limits], self.follow, self.is_rough
        )

    def run(self) -> None:
        builder, steps = self.builder, self.builder.steps
        tested = set() if builder.repairs_values else set(_tested_for_nan(steps))
        groups: defaultdict[Locus, list[Opener]] = defaultdict(list)
        first: defaultdict[Step, list[Locus]] = defaultdict(list)
        for step in steps:
            if any(map(self._may_move, step.operands)) and builder.internal.isdisjoint(
                step.results
            ):
                for opener in self._sites.openers(step, builder.repairs_values or step in tested):
                    first[step] += [opener.locus] * (opener.locus not in groups)
                    groups[opener.locus].append(opener)
        for step in steps:
            self.roots.let_out(step)
            for locus in first.get(step, ()):
                openers = [x for x in groups[locus] if x.result[0].step not in self._resolved]
                if openers and not _is_lone_switch(groups[locus]):
                    self._settle(locus, groups[locus])

    def _may_move(self, node: Node) -> bool:
        return node.is_array and (node.aval.dtype == bool or self._sites.varies(node))

    def follow(self, view: View, root: Root) -> None:
        """Deals with a root that has come here from elsewhere."""
        t = root.t, view[1]
        known = {
            view: lambda t: (
                root.scale(t.algebra, view[1])
                * t.algebra.factor((0, ()), 0.5)
                * float(bool(t.terms))
            ).noting(("singular", view[0].step))
        }
        self._settle(
            Locus((t,), 2, is_total=True), [Opener(view, Locus((t,)), (t, 1.0))], known, root
        )

    def _settle(
        self, locus: Locus, openers: Sequence[Opener], given: Any = (), root: Root | None = None
    ) -> None:
        builder = self.builder
        locus = locus._replace(
            pivots=tuple((builder.current(x), names) for x, names in locus.pivots),
            partner=locus.partner and (builder.current(locus.partner[0]), locus.partner[1]),
        )
        totals = {
            (builder.current(x.total[0][0]), x.total[0][1]): x.total[1] for x in openers if x.total
        }
        known: dict[View, Callable[[Series], Series]] = {
            view: functools.partial(Series.__mul__, other=c) for view, c in totals.items()
        }
        known.update(given)
        eps = float(jnp.finfo(locus.pivots[0][0].aval.dtype).eps)
        for span in _SPANS:
            point = Point(
                builder,
                self._sites,
                locus,
                Algebra(locus.unit, span, eps),
                known,
                [],
                self._resolved,
            )
            ends = Region(point, [x.result for x in openers], self._real).ends
            if all(end.verdict.series.error >= 2 + locus.unit for end in ends):
                break
        total = next((x.total[0] for x in openers if x.total), None)
        witness = (
            (builder.squares.witness(total[0]), total[1])
            if total and total[0] in builder.squares and ends
            else None
        )
        repair = Repair(point, _distance(point, totals), max(x.blur for x in openers), witness)
        kinked = [end for end in ends if end.verdict.has_kink]
        carried = []
        for end in ends:
            node = end.view[0]
            users = builder.users(node) if end.users is None else end.users
            is_shared = len(kinked) > 1 and end.verdict.has_kink
            new = self._repaired(point, repair, end, is_shared)
            if end.verdict.kinks and builder.flattens:
                probe = root.probe if root else functools.partial(self.roots.probe, total)
                new, onward = self.roots.let_go(repair, end, new, probe)
                carried.append(onward)
            if new is not node:
                builder.replace(node, new, users)
        for onward in carried:
            onward()

    def _repaired(self, point: Point, repair: Repair, end: End, is_shared: bool) -> Node:
        """The value with its polynomial, or as it is.

        Kinks that part ways may cancel later, so those that `is_shared` all take one side.
        """
        node, verdict = end.view[0], end.verdict
        conditions = [] if is_shared else verdict.conditions(self.builder.flattens)
        is_needed = bool(verdict.own_notes) if is_shared else verdict.is_needed
        # A root of this sum must go on seeing that a term of it is singular.
        is_term = (
            point.locus.unit == 1
            and verdict.is_singular
            and self.builder.squares.is_under_root(node)
            and self._has_root(verdict)
        )
        if conditions is None or not is_needed or verdict.agrees is False or is_term:
            return node
        start = self._start(point, verdict)
        if start is None and verdict.value is not None and verdict.value.number == 0:
            return node
        tests = [
            (c, not any(self.is_rough(x) for m in c.terms for x in point.algebra.leaves(m)))
            for c in conditions
        ]
        return repair.repaired(end.view, verdict, start, tests)

    def _has_root(self, verdict: Verdict) -> bool:
        return any(
            note[0] == "singular" and note[1] and note[1].primitive in (P.sqrt, P.pow, P.cbrt)
            for note in verdict.notes
        )

    def _start(self, point: Point, verdict: Verdict) -> Series | None:
        """The value on the locus, with the derivatives that the program has along it.

        So where t never moves, as on the diagonal of a matrix of pairs, the guard's own derivative
        counts, even if a parameter of zero makes the two agree. It is `None` if the difference
        depends on t in ways that the series do not show.
        """
        algebra, limit = point.algebra, verdict.limit
        if verdict.value is None or verdict.is_exact:
            return limit
        sources = [_sources(point, view) for view in point.locus.pivots]
        gap = {
            m: c
            for m, c in (verdict.value - limit).terms.items()
            if not any(own <= algebra.leaves(m) for own in sources)
        }
        pivots = {x for x, _ in point.locus.pivots}.union(*sources)
        partner = point.locus.partner and point.locus.partner[0]
        leaves = {x for m in gap for x in algebra.leaves(m)} - {partner}
        if _reaches(self.builder, leaves, pivots):
            return None
        return limit + Series(algebra, gap)

    def is_rough(self, node: Node) -> bool:
        """Whether a root leads to a value, which may then be zero without being smooth."""

        def needs(x: Node) -> Sequence[Node]:
            return x.step.operands if x.step and self.builder.varies(x) else ()

        def find(x: Node) -> None:
            is_root = (
                x in self.builder.twins
                or made_by(x, P.sqrt, P.pow, P.cbrt)
                or x in self.roots.arrived
            )
            self._rough[x] = self.builder.varies(x) and bool(
                is_root or any(self._rough[y] for y in needs(x))
            )

        return on_demand(node, self._rough, needs, find)


def _is_lone_switch(openers: Sequence[Opener]) -> bool:
    """Whether JAX's derivative is that of one side, with no singularity that it could hide."""
    (node, _), locus, *_ = openers[0]
    assert node.step is not None
    name = name_of(node.step)
    if len(openers) > 1 or locus.unit == 2:
        return False
    is_switch = name in (*KINKS, "clamp", "lt", "le", "gt", "ge")
    is_plain = locus.partner is None and locus.target in (-1, 0, 1)
    return (
        name == "abs"
        or (is_switch and not is_plain and name not in ("lt", "le", "gt", "ge", "max", "min"))
        or (is_switch and not is_plain and locus.partner is None)
    )


def _distance(point: Point, totals: dict[View, float]) -> Series:
    """The polynomial that t is, in the program's own values."""
    algebra, locus = point.algebra, point.locus
    if locus.unit == 1:
        partner = locus.scale * algebra.leaf(*locus.partner) if locus.partner else 0.0
        return algebra.leaf(*locus.pivots[0]) - locus.target - partner
    for view, c in totals.items():
        return algebra.leaf(*view) * (1 / c)
    squares = [linear.squares(algebra.leaf(*view), view) for view in locus.pivots]
    return sum(squares[1:], squares[0])


def _sources(point: Point, view: View) -> frozenset[Node]:
    """The values whose product a pivot is, or a part of."""
    step = (view := point.sites.affine(view)[0])[0].step
    if (
        step is None
        or step.primitive not in (P.mul, P.div, P.slice, P.unstack)
        or not axes.backward(*view)
    ):
        return frozenset([view[0]])
    factors = axes.operands(*view)[: 2 if step.primitive is P.mul else 1]
    return frozenset().union(*(_sources(point, x) for x in factors))


def _reaches(builder: KinkBuilder, nodes: set[Node], pivots: set[Node]) -> bool:
    """Whether any of `pivots` leads to any of `nodes`."""
    first, pending, seen = min(map(builder.rank, pivots)), list(nodes), set(nodes)
    while pending:
        node = pending.pop()
        if node in pivots:
            return True
        if node.step and builder.rank(node) >= first and builder.varies(node):
            pending += [x for x in node.step.operands if x not in seen]
            seen.update(node.step.operands)
    return False


def _tested_for_nan(steps: Sequence[Step]) -> Iterator[Step]:
    """The steps shortly before a test for NaN, as in `nan_to_num`."""
    tests = (
        s
        for s in steps
        if s.primitive is P.is_finite or (s.primitive is P.ne and len(set(s.operands)) == 1)
    )
    level = {x.step for s in tests for x in s.operands}
    for _ in range(12):
        found = [
            s
            for s in level
            if s
            and (
                axes.is_entrywise(s)
                or axes.only_renames(s)
                or s.primitive in (P.reduce_sum, P.concatenate, P.stack)
            )
        ]
        yield from found
        level = {x.step for s in found for x in s.operands}
