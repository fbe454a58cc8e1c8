"""Gives a value the derivatives of its polynomial, in the entries that are at the point."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from jaxdiff._core.ir import Node
from jaxdiff._inputs import working_dtype
from jaxdiff._safe.cuts import reroute
from jaxdiff._safe.limits import axes, linear
from jaxdiff._safe.limits.axes import View
from jaxdiff._safe.limits.emit import Arrays, cast, emit, laid, placed, spread
from jaxdiff._safe.limits.forms import NARROW
from jaxdiff._safe.limits.point import Point
from jaxdiff._safe.limits.series import Names, Series, Tag
from jaxdiff._safe.limits.verdict import AGREEMENT, Verdict
from jaxdiff._safe.remainder import vanishing

ULPS = 32  # What a few operations may leave of terms that cancel.
_NEGLIGIBLE = 1e-4


class Repair:
    """The arrays of one point.

    Args:
        point: The point.
        totals: The multiples of t that the program computes.
        total: The first of them, as it was written.
        blur: Within this distance, the program cannot tell t from zero.

    Attributes:
        names: The axes of t.
    """

    def __init__(
        self, point: Point, totals: Mapping[View, float], total: View | None, blur: float
    ) -> None:
        algebra, locus = point.algebra, point.locus
        self.point, self._total, self._blur = point, total, blur
        self._dtype = working_dtype(jnp.finfo(locus.pivots[0][0].aval.dtype).dtype)
        self._centre = algebra.constant(locus.target)
        if locus.partner:
            self._centre += locus.scale * algebra.leaf(*locus.partner)
        if locus.unit == 1:
            self._t = algebra.leaf(*locus.pivots[0]) - self._centre
        elif totals:
            self._t = next(algebra.leaf(*view) * (1 / c) for view, c in totals.items())
        else:
            squares = (linear.squares(algebra.leaf(*view), view) for view in locus.pivots)
            self._t = functools.reduce(Series.__add__, squares)
        self._scale = self._centre
        if locus.sides == (1,):  # It is what is left of these terms.
            terms = (algebra.leaf(*x) for x in axes.operands(*locus.pivots[0]))
            self._scale = functools.reduce(Series.__add__, terms)
        self.names = tuple(sorted(self._t.sizes, reverse=True))

    @functools.cached_property
    def _place(self) -> list[Node]:
        """The array of t, and the entries that are at the point."""
        point, names = self.point, self.names

        def find(arrays: Arrays) -> list[Any]:
            t = arrays.of(self._t, names)
            t = t.real if point.locus.unit == 2 else t
            size, scale = abs(t), arrays.size(self._scale, names)
            # A pivot that is computed lands on its target only up to rounding.
            eps = float(jnp.finfo(point.locus.pivots[0][0].aval.dtype).eps)
            inside, arrays.t = size <= self._blur + 4 * eps * scale, (size, names)
            for bound, term in {(a.key, b.key): (a, b) for a, b in point.widths}.values():
                own = (*names, *sorted({*bound.sizes, *term.sizes} - {*names}))
                is_in = abs(arrays.of(term, own)) <= 1.001 * arrays.size(bound, own)
                is_in = is_in.any(range(len(names), len(own))) if own != names else is_in
                if bound.number is None or len(next(iter(term.terms))) > 1:
                    is_in &= size <= AGREEMENT * jnp.maximum(scale, 1)
                inside |= is_in
            return [t, inside]

        return emit(point.builder, point.algebra, self._dtype, [], find)

    def emit(
        self, side: int, nodes: Sequence[Node], fun: Callable[..., Sequence[Any]]
    ) -> list[Node]:
        """Adds `fun(arrays, at, kink, *values)`.

        `at` marks the entries at the point, and `kink` those of them that are no mere underflow.
        """
        point, (t, at), squares = self.point, self._place, self.point.builder.squares
        witness = (
            [squares.witness(self._total[0])] if self._total and self._total[0] in squares else []
        )

        def traced(arrays: Arrays) -> Sequence[Any]:
            values = arrays.values
            arrays.t, kink = (values[t] if side > 0 else -values[t], self.names), values[at]
            if witness and self._total:
                kink &= ~(laid(values[witness[0]], self._total[1], self.names) & (values[t] == 0))
            return fun(arrays, values[at], kink, *map(values.get, nodes))

        return emit(point.builder, point.algebra, self._dtype, [t, at, *witness, *nodes], traced)

    def repaired(self, view: View, verdict: Verdict, conditions: Sequence[Series]) -> Node:
        """The view with the derivatives of its polynomial, where all `conditions` are zero.

        Along the locus it keeps those that the program has. So where t never moves, as on the
        diagonal of a matrix of pairs, a guard stands even if a parameter of zero hides its jump.
        """
        (node, names), point, limit, jump = view, self.point, verdict.limit, verdict.jump
        forms, held, partner = point.forms, verdict.zeros, point.locus.partner
        others = jump.leaves - held - {partner[0] if partner else node}
        unclear = {x for x in others if forms.leads_to(point.sources, {x})}
        # These depend on t in ways that the series do not show. That the jump is zero all along the
        # locus is likely only if it takes a cancellation.
        if unclear and verdict.value and verdict.value.number == 0:
            return node
        moving, error = verdict.polynomial
        is_tangent = node in point.builder.linear
        if is_tangent and not verdict.is_exact:
            return self.emit(1, [node], functools.partial(self._unknown, names))[0]
        fills = point.builder.repairs_values and verdict.value is None

        def repair(arrays: Arrays, at: Any, kink: Any, y: Any) -> list[Any]:
            value = arrays.of(moving + limit, names)
            is_void = jnp.isnan(y) | (not verdict.flips)  # As 1 to an infinite power is.
            tests = [placed(kink if verdict.kinks else at, self.names, names)]
            known = arrays.without(point.builder.linear) if is_tangent else arrays
            tests += self._tests(known, verdict, names, conditions)
            if not verdict.agrees:
                agrees = self._agrees(arrays, verdict, names, y)
                tests.append(agrees | is_void if fills else agrees)
            if unclear and not verdict.is_singular:
                terms = {m: c for m, c in jump.terms.items() if unclear & point.algebra.leaves(m)}
                tests.append(arrays.size(Series(point.algebra, terms), names) != 0)
            if any(map(forms.varies, jump.leaves - held - unclear)):
                value = value + arrays.holding(held | unclear).of(jump, names)
            ok = spread(functools.reduce(operator.and_, tests), y)
            rest = ok
            if verdict.steep and all(c.number is None for c in verdict.steep.values()):
                # Where a mask makes their factors zero, they show one order later.
                rest = ok & (sum(arrays.size(c, names) for c in verdict.steep.values()) != 0)
                value = value + self._remainder(arrays, names, ok, min(moving.error, error + 1))
            if error < math.inf:
                value = value + self._remainder(arrays, names, rest, error)
            value = spread(cast(value, y.dtype), y)
            return [
                reroute(jnp.where(ok & is_void, value, y) if fills else y, jnp.where(ok, value, y))
            ]

        return self.emit(verdict.side, [node], repair)[0]

    def _unknown(self, names: Names, arrays: Arrays, at: Any, kink: Any, y: Any) -> list[Any]:
        """A tangent, whose own derivative is NaN at the point."""
        zeros = placed(vanishing(arrays.t[0], 1, at), self.names, names)
        return [reroute(y, y * (1 + zeros).astype(y.dtype))]

    def _tests(
        self,
        arrays: Arrays,
        verdict: Verdict,
        names: Names,
        conditions: Sequence[Series],
    ) -> Iterator[Any]:
        """Where the polynomial is that of the formula."""
        algebra, limit = self.point.algebra, arrays.of(verdict.limit, names)
        for c in conditions:
            size = arrays.size(c, names)
            yield abs(arrays.of(c, names)) - ULPS * algebra.eps * (size + abs(limit)) <= 0
            if any(map(self.point.forms.is_rough, c.leaves)):
                yield size > 0
        for terms, wanted in verdict.series.tagged(Tag.GIVEN):
            yield arrays.of(Series(algebra, dict(terms)), names) == wanted
        # Where another singularity meets this one, a coefficient is not finite.
        moving, error = verdict.polynomial
        parts = (verdict.limit + moving).graded().values()
        if arrays_of := [c for c in parts if c.lowest == 0 and c.number is None]:
            yield jnp.isfinite(sum(arrays.of(c, names) for c in arrays_of))
        # Beside the point, the terms that are left out must be negligible.
        orders = [c.at(g) for g, c in (verdict.limit + moving).graded().items()]
        is_wide = self._blur or self._scale.terms or self.point.widths
        if orders[1:] and orders[-1] and error < math.inf and is_wide:
            *lower, last = orders
            total = sum(abs(arrays.of(term, names)) for term in lower)
            yield abs(arrays.of(last, names)) <= _NEGLIGIBLE * total
        if verdict.is_wide and verdict.limit.terms and not verdict.is_gentle:
            # On the formula's own scale the band may not be narrow at all.
            yield (abs(arrays.of(moving, names)) <= 30 * AGREEMENT * abs(limit)) | (limit == 0)

    def _agrees(self, arrays: Arrays, verdict: Verdict, names: Names, y: Any) -> Any:
        limit = arrays.of(verdict.limit, names)
        slack = ULPS * self.point.algebra.eps * arrays.size(verdict.limit, names)
        if verdict.is_singular:
            slack += AGREEMENT * abs(limit)
        if verdict.is_singular and (verdict.is_floored or verdict.value is None):
            slopes = (
                arrays.size(c, names) for grade, c in verdict.grades.items() if grade.power > 0
            )
            slack = jnp.where(limit == 0, NARROW * sum(slopes), slack)
        return (
            abs((y if verdict.value is None else arrays.of(verdict.value, names)) - limit) <= slack
        )

    def _remainder(self, arrays: Arrays, names: Names, ok: Any, error: float) -> Any:
        t = spread(placed(*arrays.t, names), ok)
        if self.point.locus.unit == 1:
            return vanishing(t, max(math.ceil(error), 1), ok)
        # Only at zero itself is a sum of squares small of the second order.
        at_zero = vanishing(t, max(int(error) // 2, 1), ok & (t == 0))
        return at_zero + vanishing(t, max(int(error), 1), ok) if self.point.widths else at_zero
