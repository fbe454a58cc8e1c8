"""What the series about one singular point share."""

import dataclasses
from collections.abc import Callable

from jaxdiff._core.ir import Step
from jaxdiff._safe.kinks import KinkBuilder
from jaxdiff._safe.limits.axes import View
from jaxdiff._safe.limits.forms import Forms
from jaxdiff._safe.limits.series import Algebra, Series
from jaxdiff._safe.limits.sites import Locus


@dataclasses.dataclass(frozen=True)
class Point:
    """A locus in a program.

    Attributes:
        known: The series of some views, given that of t.
        resolved: The steps of the program whose own locus has turned out to be an earlier one.
        widths: For each guard with a band: a bound, and the term that stays below it in the band.
    """

    forms: Forms
    locus: Locus
    algebra: Algebra
    known: dict[View, Callable[[Series], Series]]
    resolved: set[Step]
    widths: list[tuple[Series, Series]] = dataclasses.field(default_factory=list)

    @property
    def builder(self) -> KinkBuilder:
        return self.forms.builder
