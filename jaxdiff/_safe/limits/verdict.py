"""What the series of a value say about it: smooth, a kink, a jump or a pole."""

import cmath
import dataclasses
import math
from collections.abc import Mapping

from jaxdiff._core.compat import P
from jaxdiff._safe.limits.forms import NARROW
from jaxdiff._safe.limits.series import Grade, Note, Series, T, Tag

AGREEMENT = 1e-3  # A value this near the limit is taken for it. Only a convention hangs on that.
_ORDERS = 5  # Of a series that does not end, so many are kept.


@dataclasses.dataclass
class Verdict:
    """One value near one point.

    If a derivative exists, the series on either side gives it. The other only tells whether it does.

    Attributes:
        side: The side that counts.
        series: The series there.
        gap: By how much the other side differs from its continuation.
        value: What the program computes at the point, unless that is not finite.
        is_followed: Whether JAX's derivative is that of a side.
    """

    side: int
    series: Series
    gap: Series
    value: Series | None
    is_followed: bool
    notes: frozenset[Note]
    own_notes: frozenset[Note]

    @staticmethod
    def of(sides: Mapping[int, Series], value: Series | None) -> "Verdict":
        singular = [side for side, x in sides.items() if x.tagged(Tag.SINGULAR)]
        side, *others = singular or sides
        series = sides[side]
        gap = _smooth(series) - _mirrored(sides[others[0]]) if others else series * 0.0
        is_followed = not singular and not all(x.notes for x in sides.values())
        notes = frozenset().union(*(x.notes for x in sides.values()))
        met = (note for other in others for note in sides[other].notes if note.tag is not Tag.GIVEN)
        series = series.noting(*met)
        value = None if Note(Tag.UNSURE) in notes else value
        return Verdict(side, series, gap, value, is_followed, notes, sides[side].notes)

    def __post_init__(self) -> None:
        self.grades = self.series.graded()
        self.rough = {grade: c for grade, c in self.grades.items() if not grade.is_smooth}
        self.limit = self.series.split()[0]
        self.is_singular = bool(self.series.tagged(Tag.SINGULAR))
        self.is_wide = Note(Tag.WIDE) in self.notes
        self.flips = set(self.series.tagged(Tag.FLIPPED))

    @property
    def is_smooth(self) -> bool:
        return not self.rough and not self.gap.terms

    @property
    def kinks(self) -> dict[Grade, Series]:
        """The terms of a norm's first order, whose gradient is 0 by convention."""
        is_norm = self.series.algebra.unit == 2
        return {g: c for g, c in self.rough.items() if is_norm and g.order == 1 and not g.logs}

    @property
    def has_kink(self) -> bool:
        """Whether the two sides have one value and two slopes."""
        return not self.is_singular and not self.rough and self.gap.lowest == 1 and self.is_exact

    @property
    def is_exact(self) -> bool:
        """Whether the value at the point is the limit, whatever the arrays hold."""
        return self.value is not None and not (self.value - self.limit).terms

    @property
    def agrees(self) -> bool | None:
        """Whether the value at the point is near the limit. `None` if the arrays decide."""
        if self.is_exact or self.value is None:
            return self.is_exact or None
        value, limit = self.value.number, self.limit.number
        if value is not None and not cmath.isfinite(value):
            return False
        slopes = [
            c.number
            for g, c in self.grades.items()
            if g.power > 0 and g.order == g.power * c.algebra.unit
        ]
        if value is None or limit is None or (not limit and None in slopes):
            return (
                False
                if self._carries_all(self.value - self.limit) and not self.is_floored
                else None
            )
        slack = (
            sum(map(abs, filter(None, slopes))) * NARROW if not limit and self.is_singular else 0
        )
        return abs(value - limit) <= slack + AGREEMENT * abs(limit) * self.is_singular

    @property
    def is_floored(self) -> bool:
        """Whether the value at the point may be that of the formula at a point nearby."""
        return self.value is not None and any(
            0 < abs(c) <= AGREEMENT for c in (self.value - self.limit).terms.values()
        )

    @property
    def is_gentle(self) -> bool:
        """Whether its coefficients are numbers that leave it nearly constant on any narrow band."""
        limit, terms = self.limit.number, self.polynomial[0].terms.items()
        powers = [(dict(m).get(T, 0) if len(m) == 1 else 0, abs(c)) for m, c in terms]
        return bool(limit) and sum(
            c * NARROW**p if p else math.inf for p, c in powers
        ) < AGREEMENT * abs(limit)

    @property
    def has_doubtful_pole(self) -> bool:
        """Whether a guard keeps out a pole whose coefficient may vanish along with t."""
        poles = [c for grade, c in self.rough.items() if grade.order < 0]
        return bool(poles) and None in [c.number for c in poles[:1]] and poles[0].lowest == 0

    def conditions(self, flattens: bool) -> list[Series] | None:
        """The coefficients that must be zero for a derivative to exist. `None` if one cannot be."""
        algebra = self.series.algebra
        found = [Series(algebra, dict(terms)) for terms in self.series.tagged(Tag.ZERO)]
        found += [c for grade, c in self.gap.graded().items() if grade.order <= 1]
        for grade, c in self.rough.items():
            if grade.order < 1 or (grade.order == 1 and (grade.logs or not flattens)):
                if grade.order != round(grade.power * algebra.unit, 6):
                    return None
                found.append(c)
        return None if any(c.number is not None or self._carries_all(c) for c in found) else found

    def _carries_all(self, c: Series) -> bool:
        """Whether a coefficient is a product that is zero only if the whole polynomial is."""
        factors = {factor for monomial in c.terms for factor, _ in monomial}
        terms = _smooth(self.series).terms
        return len(c.terms) == 1 and all(factors <= dict(monomial).keys() for monomial in terms)

    @property
    def polynomial(self) -> tuple[Series, float]:
        """The smooth terms that vanish at the point, and the order from which they are not all."""
        algebra, x = self.series.algebra, _smooth(self.series).split()[1]
        dropped = [order for order in map(algebra.order, x.terms) if order >= _ORDERS]
        x = x.below(min(dropped, default=math.inf)) if x.error < math.inf else x
        steep = [g.order for g in self.rough if algebra.unit == 1 and g.order > 1]
        return x, min([x.error, *steep])

    @property
    def is_needed(self) -> bool:
        """Whether the polynomial can be right where JAX's own derivative is not."""
        if not self.is_singular:
            # A band is a guard only around a singularity. At a tie, a maximum takes both slopes.
            is_tie = len(self.flips) == 1 and all(
                s.primitive in (P.max, P.min, P.clamp) for s in self.flips
            )
            return not (self.is_followed or self.is_wide or (is_tie and self.gap.terms))
        if self.kinks and self.is_wide and all(c.number is not None for c in self.kinks.values()):
            return False
        is_flat = not self.polynomial[0].terms and bool(self.rough)
        is_norm = self.series.algebra.unit == 2
        return not (is_flat and (self.flips or (is_norm and self.value is not None)))


def _smooth(x: Series) -> Series:
    parts = (c.at(grade) for grade, c in x.graded().items() if grade.is_smooth)
    return sum(parts, Series(x.algebra, {}, x.error))


def _mirrored(x: Series) -> Series:
    """Its smooth terms, with -t for t."""
    parts = (c.at(g) * (-1.0) ** g.power for g, c in x.graded().items() if g.is_smooth)
    return sum(parts, Series(x.algebra, {}, x.error))
