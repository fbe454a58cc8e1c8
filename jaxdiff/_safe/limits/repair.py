"""Gives a value the derivatives of its polynomial, in the entries that are at the point."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxdiff._core.ir import Node
from jaxdiff._inputs import working_dtype
from jaxdiff._safe.cuts import reroute
from jaxdiff._safe.limits.axes import View
from jaxdiff._safe.limits.emit import Arrays, cast, emit, placed, squeezed
from jaxdiff._safe.limits.expansion import GIVEN, WIDE, Point
from jaxdiff._safe.limits.series import Names, Series
from jaxdiff._safe.limits.sites import NARROW
from jaxdiff._safe.limits.verdict import AGREEMENT, Verdict, tagged
from jaxdiff._safe.remainder import vanishing


class Repair:
    """The arrays of one point.

    Args:
        point: The point.
        t: The polynomial that t is.
        blur: Within this distance, the program cannot tell t from zero.
        witness: The entries whose t is zero only because it underflows.
    """

    def __init__(self, point: Point, t: Series, blur: float, witness: View | None) -> None:
        self._point, self._distance, self._blur, self._witness = point, t, blur, witness
        self.names = tuple(sorted(t.sizes, reverse=True))
        self._dtype = working_dtype(jnp.finfo(point.locus.pivots[0][0].aval.dtype).dtype)

    @functools.cached_property
    def place(self) -> list[Node]:
        """The array of t, and the entries that are at the point."""
        point, names = self._point, self.names
        widths = list({(a.key, b.key): (a, b) for a, b in point.widths}.values())

        def find(arrays: Arrays) -> list[Any]:
            t = arrays.of(self._distance, names)
            t = t.real if point.locus.unit == 2 else t
            size = lax.stop_gradient(abs(t))
            arrays.t = size, names
            # A pivot that is computed lands on its target only up to rounding.
            others = (
                arrays.size(Series(point.algebra, dict([term])), names)
                for term in self._distance.key
                if term[0] != self._pivot
            )
            bound = (
                sum((4 * point.algebra.eps * x for x in others), self._blur)
                if point.locus.unit == 1
                else 0
            )
            inside = [size <= lax.stop_gradient(bound)]
            for limit, term in widths:
                own = (*names, *(d for d in sorted(limit.sizes | term.sizes) if d not in names))
                is_in = abs(arrays.of(term, own)) <= 1.001 * arrays.size(limit, own)
                is_in &= placed(size, names, own) <= 1e-2 * jnp.maximum(
                    1, placed(jnp.broadcast_to(bound, size.shape), names, own) / point.algebra.eps
                )
                inside.append(
                    is_in.any(range(len(names), len(own))) if len(own) > len(names) else is_in
                )
            return [t, functools.reduce(operator.or_, inside)]

        return emit(point.builder, point.algebra, self._dtype, [], find)

    @property
    def _pivot(self) -> Any:
        return next(iter(self._point.algebra.leaf(*self._point.locus.pivots[0]).terms))

    def emit(
        self, side: int, nodes: Sequence[Node], fun: Callable[..., Sequence[Any]]
    ) -> list[Node]:
        """Adds `fun(arrays, at, *values)`, where `at` marks the entries that are at the point."""
        t, at = self.place
        extra = [self._witness[0]] if self._witness else []

        def traced(arrays: Arrays) -> Sequence[Any]:
            arrays.t = arrays.values[t] if side > 0 else -arrays.values[t], self.names
            return fun(arrays, arrays.values[at], *map(arrays.values.get, nodes))

        return emit(
            self._point.builder, self._point.algebra, self._dtype, [t, at, *nodes, *extra], traced
        )

    def at_kink(self, arrays: Arrays, at: Any) -> Any:
        """Those entries at the point whose squares have not just underflowed."""
        if self._witness is None:
            return at
        moved = placed(*squeezed(arrays.values[self._witness[0]], self._witness[1]), self.names)
        return at & ~(moved & (arrays.t[0] == 0))

    def repaired(
        self,
        view: View,
        verdict: Verdict,
        start: Series | None,
        conditions: Sequence[tuple[Series, bool]],
    ) -> Node:
        """The view, with the derivatives of `start` plus its polynomial.

        Args:
            view: The value.
            verdict: What is known of it.
            start: Its value at the point. Without one the limit serves, unless it is zero.
            conditions: Coefficients that must be zero, each with whether its terms may all be.
        """
        (node, names), algebra = view, self._point.algebra
        moving, error = verdict.polynomial
        polynomial = moving + (verdict.limit if start is None else start)

        def repair(arrays: Arrays, at: Any, y: Any) -> list[Any]:
            at = placed(self.at_kink(arrays, at) if verdict.kinks else at, self.names, names)
            value, tests = arrays.of(polynomial, names), [at]
            limit = arrays.of(verdict.limit, names)
            for c, may_vanish in conditions:
                size = arrays.size(c, names)
                tests.append(abs(arrays.of(c, names)) <= 32 * algebra.eps * (size + abs(limit)))
                tests += [jnp.isfinite(size)] + [size > 0] * (not may_vanish)
            for terms, wanted in tagged(verdict.series, GIVEN):
                tests.append(arrays.of(Series(algebra, dict(terms)), names) == wanted)
            if coefficients := [
                c for c in polynomial.graded().values() if c.lowest == 0 and c.number is None
            ]:
                tests.append(jnp.isfinite(arrays.of(sum(coefficients[1:], coefficients[0]), names)))
            fills = self._point.builder.repairs_values and verdict.value is None
            if not verdict.agrees:
                agrees = self._agrees(arrays, verdict, names, y, limit)
                tests.append(agrees | jnp.isnan(y) if fills else agrees)
            if start is None:
                tests.append(limit != 0)
            if WIDE in verdict.notes and verdict.limit.terms:
                # On the formula's own scale the band may not be narrow at all.
                tests.append((abs(value - limit) <= 30 * AGREEMENT * abs(limit)) | (limit == 0))
            ok = jnp.broadcast_to(functools.reduce(operator.and_, tests), y.shape)
            if error < math.inf:
                value = value + self._remainder(arrays, names, ok, error, WIDE in verdict.notes)
            value = jnp.broadcast_to(cast(value, y.dtype), y.shape)
            return [
                reroute(
                    jnp.where(ok & jnp.isnan(y), value, y) if fills else y, jnp.where(ok, value, y)
                )
            ]

        return self.emit(verdict.side, [node], repair)[0]

    def _agrees(self, arrays: Arrays, verdict: Verdict, names: Names, y: Any, limit: Any) -> Any:
        value = y if verdict.value is None else arrays.of(verdict.value, names)
        if not verdict.is_singular:
            return abs(value - limit) <= 32 * self._point.algebra.eps * arrays.size(
                verdict.limit, names
            )
        slack = AGREEMENT * abs(limit) + 32 * self._point.algebra.eps * arrays.size(
            verdict.limit, names
        )
        if verdict.is_floored or verdict.value is None:
            slopes = (arrays.size(c, names) for g, c in verdict.grades.items() if g.power > 0)
            slack = jnp.where(limit == 0, NARROW * sum(slopes), slack)
        return abs(value - limit) <= slack

    def _remainder(self, arrays: Arrays, names: Names, ok: Any, error: float, is_wide: bool) -> Any:
        t = jnp.broadcast_to(placed(*arrays.t, names), ok.shape)
        if self._point.locus.unit == 1:
            return vanishing(t, max(math.ceil(error), 1), ok)
        # Only at zero itself is a sum of squares small of the second order.
        at_zero = vanishing(t, max(int(error) // 2, 1), ok & (t == 0))
        return at_zero + vanishing(t, max(int(error), 1), ok) if self._point.widths else at_zero
