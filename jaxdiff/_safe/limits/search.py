"""Finds the singular points of a program, one after the other, and repairs what follows each."""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxdiff._core.compat import P
from jaxdiff._core.inner import is_repaired
from jaxdiff._core.ir import Node, Step, made_by
from jaxdiff._core.primitives import Linear
from jaxdiff._inputs import working_dtype
from jaxdiff._safe.cuts import reroute
from jaxdiff._safe.kinks import KinkBuilder
from jaxdiff._safe.limits import axes, sides, sites
from jaxdiff._safe.limits.audit import audit
from jaxdiff._safe.limits.axes import View
from jaxdiff._safe.limits.crossings import Crossings
from jaxdiff._safe.limits.doubt import doubted
from jaxdiff._safe.limits.forms import Forms, is_nan_test, name_of
from jaxdiff._safe.limits.jumps import Jumps
from jaxdiff._safe.limits.point import Point
from jaxdiff._safe.limits.region import End, Region
from jaxdiff._safe.limits.repair import Repair
from jaxdiff._safe.limits.roots import Root, Roots
from jaxdiff._safe.limits.series import Algebra, Series, Tag
from jaxdiff._safe.limits.sites import Locus, Opener
from jaxdiff._safe.rewrite import Rewriter
from jaxdiff._safe.squares import floored, is_variance

_SPANS = (6, 10, 16)  # Each pole that cancels uses up an order.


def take_limits(builder: Rewriter) -> None:
    assert isinstance(builder, KinkBuilder)
    _Search(builder).run()


class _Search:
    def __init__(self, builder: KinkBuilder) -> None:
        self._builder, self._forms, self._resolved = builder, Forms(builder), set[Step]()
        self._roots = builder.roots = Roots(self._forms, self._follow)
        self._jumps = builder.jumps = Jumps(self._forms)
        self._crossings = builder.crossings = Crossings(self._forms)
        self._sums: dict[Node, None] = {}  # The sums of squares that polynomials read.
        self._doubts: list[tuple[Repair, Any, Any]] = []
        self._is_done = False
        self._real: defaultdict[Node, list[Node]] = defaultdict(list)
        for node, twin in builder.twins.items():
            self._real[twin].append(node)

    def run(self) -> None:
        builder, forms = self._builder, self._forms
        _lift_floors(builder)
        steps = builder.steps
        tested = set(_tested_for_nan(steps))
        groups = _by_locus(
            opener
            for step in steps
            if any(x.is_array and (x.aval.dtype == bool or forms.varies(x)) for x in step.operands)
            and builder.internal.isdisjoint(step.results)
            and not (builder.in_rule and is_repaired(step.source_info))
            for opener in sites.openers(forms, step, builder.repairs_values or step in tested)
        )
        first = defaultdict(list)
        vectors = {x[0].locus.pivots: x[0].result[0] for x in groups if x[0].locus.unit == 2}
        for group in sorted(groups, key=lambda x: _is_complex(x[0].locus)):
            node, locus = group[0].result[0], group[0].locus
            if _is_complex(locus):  # Series in z cannot follow |z|, so those in |z| come first.
                node = max(node, vectors.get(locus.pivots, node), key=builder.rank)
            first[node.step].append(group)
        for step in steps:
            self._roots.let_out(step)
            for group in first[step]:
                if all(x.result[0].step in self._resolved for x in group):
                    continue
                if _is_lone_switch(group):
                    self._leave_kink(group)
                    continue
                self._settle(group)
                for further in _by_locus(y for x in group for y in sites.beyond(forms, x)):
                    self._settle(further)
        builder.sort()
        suspects = self._crossings.suspects(set(steps))
        builder.kinks = sides.compared([*builder.kinks, *sides.inner_kinks(forms)])
        for kink in () if builder.is_inner else builder.kinks:
            if kink.is_shared:
                kink.follow(kink.sign)
        self._is_done = True
        self._refuse()
        self._jumps.refuse()
        for node in self._sums:
            users = builder.users(node)
            builder.replace(node, builder.call(_unfused, node), users)
        audit(builder, suspects)

    def _follow(self, view: View, root: Root) -> None:
        """Deals with a root that has come here from elsewhere."""
        t = root.t, view[1]
        self._settle([Opener(view, Locus((t,), 2, is_total=True), (t, 1.0))], root)
        if self._is_done:
            self._refuse()

    def _leave_kink(self, openers: Sequence[Opener], is_shared: bool = False) -> None:
        locus = openers[0].locus
        kink = sides.Kink(functools.partial(self._take_side, openers), locus, is_shared)
        if locus.unit == 1 and not locus.partner:
            kink = kink.at(self._forms, locus.pivots[0][0], locus.target)
        self._builder.kinks.append(kink)

    def _take_side(self, openers: Sequence[Opener], side: int) -> None:
        builder = self._builder
        repair, region, _ = self._expand(
            [x._replace(locus=x.locus._replace(sides=(side, -side))) for x in openers]
        )
        for view, verdict, users in reversed(region.ends):
            if verdict.has_kink and side not in verdict.followed:
                users = builder.users(view[0]) if users is None else users
                builder.replace(view[0], repair.repaired(view, verdict, []), users)
        if self._is_done:
            builder.refresh()

    def _expand(
        self, openers: Sequence[Opener], root: Root | None = None
    ) -> tuple[Repair, Region, View | None]:
        """The series about a locus, and the multiple of its t that the program computes."""
        builder, (start, locus, *_) = self._builder, openers[0]

        def current(x: View) -> View:
            return builder.current(x[0]), x[1]

        pivots = tuple(map(current, locus.pivots))
        locus = locus._replace(pivots=pivots, partner=locus.partner and current(locus.partner))
        totals = {current(x.total[0]): x.total[1] for x in openers if x.total}
        known: dict[View, Callable[[Series], Series]] = {
            view: functools.partial(operator.mul, c) for view, c in totals.items()
        }
        if root:
            known[start] = functools.partial(root.series, start)
        eps = float(jnp.finfo(working_dtype(pivots[0][0].aval.dtype)).eps)
        for span in _SPANS:
            point = Point(self._forms, locus, Algebra(locus.unit, span, eps), known, self._resolved)
            region = Region(point, [x.result for x in openers], self._real)
            if all(end.verdict.series.error >= 2 + locus.unit for end in region.ends):
                break
        total = next((x.total[0] for x in openers if x.total), None)
        return Repair(point, totals, total, max(x.blur for x in openers)), region, total

    def _settle(self, openers: Sequence[Opener], root: Root | None = None) -> None:
        repair, region, total = self._expand(openers, root)
        self._crossings.note(region.last)
        # Kinks that part ways may cancel later, so they will all take one side.
        kinks = sum(end.verdict.has_kink for end in region.ends)
        self._close(repair, region, root, total, kinks > 1)
        if kinks:
            self._leave_kink(openers, kinks > 1)
        found = {end.view: end.verdict.suspects for end in (*region.hidden, *region.ends)}
        doubts = [(view, suspects) for view, suspects in found.items() if suspects]
        factors = _by_locus(y for x in openers for y in sites.by_factor(self._forms, x))
        if doubts and factors:
            for group in factors:
                self._settle(group)
            return
        lost = [(x, [y for y, _ in repair.point.locus.pivots]) for x in region.lost]
        strays = [((y, None), self._forms.divisors(y)) for y in self._selects(region.strays)]
        self._doubts += [(repair, *x) for x in (*doubts, *lost, *strays)]

    def _refuse(self) -> None:
        """This comes last, since another point may have dealt with the same guard."""
        while self._doubts:
            repair, (node, names), suspects = self._doubts.pop(0)
            node = self._builder.current(node)
            if node in self._builder.linear:
                continue
            users, new = self._builder.users(node), doubted(repair, node, names, suspects)
            if new is not node:
                self._builder.replace(node, new, users)

    def _selects(self, tests: list[Node]) -> list[Node]:
        """The values that some predicates choose, after any steps that move or combine them."""
        found, pending = {}, list(tests)
        for node in itertools.islice(pending, 32):
            for step in self._builder.users(node):
                pending += [y for y in step.results if y.is_array and y.aval.dtype == bool]
                if step.primitive is P.select_n and self._builder.varies(step.results[0]):
                    found[step] = step.results[0]
        return [y for y in found.values() if y not in self._builder.internal]

    def _close(
        self, repair: Repair, region: Region, root: Root | None, total: View | None, is_shared: bool
    ) -> None:
        builder, ends, onward, done = self._builder, region.ends, [], set[View]()
        for end in reversed(ends):
            node, verdict = end.view[0], end.verdict
            before = builder.users(node)
            users = before if end.users is None else end.users
            conditions: list[Series] | None = None
            self._roots.has_jump |= verdict.has_jump and node in builder.outputs
            if (
                verdict.is_needed
                and not (is_shared and verdict.has_kink)
                and not self._is_term(end)
            ):
                conditions = verdict.conditions(builder.flattens)
            if conditions is not None and region.is_covered(end.view, done):
                continue
            new = node if conditions is None else repair.repaired(end.view, verdict, conditions)
            is_whole = end.users is None or (not conditions and {*users} >= {*before})
            if new is not node and is_whole and not verdict.series.tagged(Tag.GIVEN):
                done.add(end.view)
            if (
                new is not node
                and total
                and made_by(x := self._forms.affine(total)[0][0], P.reduce_sum)
            ):
                self._sums[x] = None
            if verdict.kinks and builder.flattens and total and node not in builder.linear:
                new, carry_on = self._roots.let_go(repair, end, new, root or total)
                onward.append(carry_on)
            if verdict.has_jump and node not in builder.linear:
                self._jumps.leave(repair, end)
            if new is not node:
                builder.replace(node, new, users)
        for carry_on in onward:
            carry_on()

    def _is_term(self, end: End) -> bool:
        """Whether it is the square of a steep root, and a norm must go on seeing that."""
        series = end.verdict.series
        is_steep = any(
            s.primitive in (P.sqrt, P.pow, P.cbrt) for s in series.tagged(Tag.SINGULAR) if s
        )
        return (
            is_steep
            and series.algebra.unit == 1
            and self._builder.squares.is_under_root(end.view[0])
        )


def _lift_floors(builder: KinkBuilder) -> None:
    """Gives `max(variance, 0)` the derivatives of the variance, unless a root needs the floor."""
    for step in builder.steps:
        if (x := floored(step)) and is_variance(x) and builder.varies(x):
            (y,), users = step.results, builder.users(step.results[0])
            if not any(user.record.singular for user in users):
                builder.replace(y, builder.call(reroute, y, x), users)
                builder.internal.add(y)
    builder.sort()


def _unfused(total: Any) -> Any:
    """Divides a sum's derivatives by 1. XLA would compute its cotangent anew for every term."""
    return reroute(total, total / lax.stop_gradient(jnp.where(jnp.isnan(total), total, 1)))


def _by_locus(openers: Iterable[Opener]) -> list[list[Opener]]:
    groups = defaultdict(list)
    for opener in openers:
        groups[opener.locus].append(opener)
    return list(groups.values())


def _is_complex(locus: Locus) -> bool:
    return locus.unit == 1 and locus.pivots[0][0].aval.dtype.kind == "c"


def _is_lone_switch(openers: Sequence[Opener]) -> bool:
    """Whether JAX's derivative is that of one side, with no singularity that it could hide."""
    ((node, _), locus, *_), *others = openers
    assert node.step is not None
    name, is_round = name_of(node.step), locus.partner or locus.target in (-1, 0, 1)
    return (
        not others
        and locus.unit == 1
        and (name == "abs" or (name in sites.COMPARED and not is_round))
    )


def _tested_for_nan(steps: Sequence[Step]) -> Iterator[Step]:
    """The steps shortly before a test for NaN, as in `nan_to_num`."""
    level = set(filter(is_nan_test, steps))
    for _ in range(12):
        steps = [x.step for step in level for x in step.operands if x.step]
        level = {s for s in steps if axes.is_entrywise(s) or s.record.linear is not Linear.NONE}
        yield from level
