"""What the series of a value say about it: smooth, a kink, a jump or a pole."""

import cmath
import functools
import math
from collections import defaultdict
from collections.abc import Mapping

from jaxdiff._core.compat import P
from jaxdiff._core.ir import Node
from jaxdiff._safe.limits.forms import NARROW
from jaxdiff._safe.limits.point import Point
from jaxdiff._safe.limits.series import REGULAR, Grade, Monomial, Note, Series, T, Tag

AGREEMENT = 1e-3  # A value this near the limit is taken for it. Only a convention hangs on that.
_ORDERS = 5  # Of a series that does not end, so many are kept.
_MOST_ARRAYS = 12  # Beyond the second order, only while it has no more terms than this.


class Verdict:
    """One value near one point.

    If a derivative exists, the series on either side gives it. The other tells whether it does.

    Args:
        point: The point.
        sides: The series on each side that has one.
        value: What the program computes at the point, unless that is not finite.
        is_nan: Whether that is known to be NaN.

    Attributes:
        side: The side that counts.
        series: The series there, with the notes of both.
        limit: Its term of order zero.
        rough: Its terms that are no polynomial.
        gap: By how much the other side differs from its continuation.
        jump: By how much the value differs from the limit, as far as that is known.
    """

    def __init__(
        self, point: Point, sides: Mapping[int, Series], value: Series | None, is_nan: bool
    ) -> None:
        singular = [side for side, x in sides.items() if x.tagged(Tag.SINGULAR)]
        self.side, *others = singular or sides
        own, other = sides[self.side], sides[others[0] if others else self.side]
        self._point, self._unit, self.is_singular = point, point.locus.unit, bool(singular)
        self.notes = frozenset[Note]().union(*(x.notes for x in sides.values()))
        self.series = own.noting(*(note for note in other.notes if note.tag is not Tag.GIVEN))
        self.value = None if Note(Tag.UNSURE) in self.notes else value
        self._is_nan = is_nan and not point.builder.repairs_values
        self.is_wide = Note(Tag.WIDE) in self.notes
        self.flips = set(self.series.tagged(Tag.FLIPPED))
        # The sides of which JAX's own derivative is the one-sided one.
        self.followed = [side for side, x in sides.items() if not x.notes]
        self.grades, self.limit = own.graded(), own.split()[0]
        self.rough = {grade: c for grade, c in self.grades.items() if not grade.is_smooth}
        self._smooth = _smooth(own, 1)
        self.gap = self._smooth - _smooth(other, -1) if others else own * 0.0
        self.jump = self.limit * 0.0 if self.value is None else self.value - self.limit

    @property
    def is_smooth(self) -> bool:
        return not self.rough and not self.gap.terms

    @property
    def is_exact(self) -> bool:
        """Whether the value at the point is the limit, whatever the arrays hold."""
        return self.value is not None and not self.jump.terms

    @property
    def kinks(self) -> dict[Grade, Series]:
        """The terms of a norm's first order, whose gradient is 0 by convention."""
        return {
            g: c for g, c in self.rough.items() if self._unit == 2 and g.order == 1 and not g.logs
        }

    @property
    def has_kink(self) -> bool:
        """Whether the two sides have one value and two slopes."""
        return not self.is_singular and not self.rough and self.gap.lowest == 1 and self.is_exact

    @property
    def has_jump(self) -> bool:
        """Whether a guard keeps out a jump or a pole, which a later factor may remove."""
        is_broken = self.agrees is False or any(grade.order <= 0 for grade in self.rough)
        return is_broken and self.is_singular and bool(self.flips)

    @functools.cached_property
    def zeros(self) -> frozenset[Node]:
        """The arrays in the jump that may be zero for the same reason as t."""
        return frozenset(filter(self._point.vanishes, self.jump.leaves))

    @property
    def is_floored(self) -> bool:
        """Whether the value at the point may be that of the formula at a point nearby."""
        return any(abs(c) <= AGREEMENT for c in self.jump.terms.values())

    @functools.cached_property
    def agrees(self) -> bool | None:
        """Whether the value at the point is near the limit. `None` if the arrays decide."""
        if self.value is None or self.is_exact:
            return False if self._is_nan else self.is_exact or None
        if not all(map(cmath.isfinite, self.jump.terms.values())):
            return False
        jump, limit = self.jump.number, self.limit.number
        if jump is None or limit is None:
            is_factor = self._carries_all(self.jump) and not (self.is_floored or self.zeros)
            return False if is_factor else None
        if not self.is_singular:
            return False
        if limit or not self.is_floored:
            return abs(jump) <= AGREEMENT * abs(limit)
        slopes = [c.number for grade, c in self.grades.items() if grade.power > 0 and not c.lowest]
        return None if None in slopes else abs(jump) <= NARROW * sum(map(abs, slopes))

    @property
    def is_gentle(self) -> bool:
        """Whether its coefficients are numbers that leave it nearly constant on any narrow band."""
        terms = ((dict(m), abs(c)) for m, c in self.polynomial[0].terms.items())
        change = sum(c * NARROW ** m[T] if m.keys() == {T} else math.inf for m, c in terms)
        return change < AGREEMENT * abs(self.limit.number or 0)

    @property
    def suspects(self) -> list[Node]:
        """The arrays that may vanish along with t: above a guarded pole, or in a divisor."""
        grade, c = next(iter(self.rough.items()), (REGULAR, self.limit))
        is_pole = grade.order < 0 and grade.power % 1 == 0 and not grade.logs and not c.lowest
        if not (self.flips or self._point.builder.repairs_values) or self.agrees:
            return []
        if is_pole or self.rough or self.is_singular or self.followed:
            return sorted(c.leaves, key=self._point.builder.rank) if is_pole else []
        inverted = (
            self.limit.algebra.leaves((item,))
            for m in self.series.terms
            for item in m
            if item[1] < 0
        )
        found = set[Node]().union(*inverted, *map(self._point.forms.divisors, c.leaves))
        return sorted(found, key=self._point.builder.rank)

    @property
    def is_needed(self) -> bool:
        """Whether the polynomial can be right where JAX's own derivative is not."""
        is_flat = not self.polynomial[0].terms
        if self.agrees is False:
            return False
        if not self.is_singular:
            # A band is a guard only around a singularity. At a tie, a maximum takes both slopes.
            is_tie = [s.primitive in (P.max, P.min, P.clamp) for s in self.flips] == [True]
            is_idle = (is_tie and self.gap.terms) or (is_flat and not self.is_exact)
            return not (self.followed or self.is_wide or is_idle)
        is_infinite = any((g.order, -g.logs) < (0, 0) for g in self.rough)
        if is_infinite and not (self.flips or self._point.builder.repairs_values):
            return False  # So is the value, unless it is NaN.
        if self.is_wide and any(c.number is not None for c in self.kinks.values()):
            return False
        is_kept = self.flips or (self._unit == 2 and self.value is not None)
        return not (is_flat and self.rough and is_kept)

    def conditions(self, flattens: bool) -> list[Series] | None:
        """The coefficients that must be zero for a derivative to exist. `None` if one cannot be."""
        found = [Series(self.series.algebra, dict(terms)) for terms in self.series.tagged(Tag.ZERO)]
        found += [c for grade, c in self.gap.graded().items() if grade.order <= 1]
        for grade, c in self.rough.items():
            if grade.order < 1 or (grade.order == 1 and (grade.logs or not flattens)):
                parts = _by_direction(c)
                if c.lowest and any(len(part.terms) == 1 for part in parts):
                    return None
                found += parts
        return None if any(c.number is not None or self._carries_all(c) for c in found) else found

    def _carries_all(self, c: Series) -> bool:
        """Whether a coefficient is a product that is zero only if the whole polynomial is."""
        factors = {factor for monomial in c.terms for factor, _ in monomial}
        return len(c.terms) == 1 and all(factors <= dict(m).keys() for m in self._smooth.terms)

    @functools.cached_property
    def polynomial(self) -> tuple[Series, float]:
        """The smooth terms that vanish at the point, and the order from which they are not all."""
        algebra, x = self.series.algebra, self._smooth.split()[1]
        if x.error < math.inf:
            orders = sorted(map(algebra.order, x.terms))
            dear = sorted(algebra.order(m) for m in x.terms if algebra.leaves(m))
            end = max(min([_ORDERS, *dear[_MOST_ARRAYS:]]), 2 + self._unit)
            x = x.below(next((order for order in orders if order >= end), math.inf))
        return x, min([x.error, *(grade.order for grade in self.steep)])

    @property
    def steep(self) -> dict[Grade, Series]:
        """The terms that have a slope of 0, and no derivative of some higher order."""
        return {g: c for g, c in self.rough.items() if self._unit == 1 and g.order > 1}


def _smooth(x: Series, sign: int) -> Series:
    """Its smooth terms, with `sign` times t for t."""
    parts = (c.at(g) * float(sign) ** g.power for g, c in x.graded().items() if g.is_smooth)
    return sum(parts, Series(x.algebra, {}, x.error))


def _by_direction(c: Series) -> list[Series]:
    """The factors of each product of bases in a coefficient."""
    parts: defaultdict[Monomial, dict[Monomial, float]] = defaultdict(dict)
    for monomial, number in c.terms.items():
        bases = tuple(item for item in monomial if c.algebra.order((item,)))
        parts[bases][tuple(item for item in monomial if item not in bases)] = number
    return [Series(c.algebra, terms) for terms in parts.values()]
