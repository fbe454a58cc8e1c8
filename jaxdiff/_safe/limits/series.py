"""Series in one small quantity t ≥ 0, whose coefficients are polynomials in arrays.

All of this happens at trace time. Numbers fold, and equal terms cancel, so that a formula's leading
order is known before any array is touched.

An axis goes by a name. Those along which t varies are negative, and the same in every array. Any
other has its position in the array at hand.
"""

import cmath
import dataclasses
import enum
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxdiff._core.ir import Node

Names = tuple[int | None, ...]  # For each axis of an array. One of length 1 has none.
Factor = tuple[int, tuple[int, ...]]  # The number of an atom, and the names of its axes.
Monomial = tuple[tuple[Factor, float], ...]  # Factors in order, each with its power.
Terms = tuple[tuple[Monomial, Any], ...]

T: Factor = (0, ())
LOG: Factor = (1, ())  # Of t.
_MOST_TERMS = 120


class Wild(Exception):
    """A value has no series: it is not real, it oscillates, or it grows beyond any power."""


class Undefined(Wild):
    """A value is NaN."""


class Hidden(Exception):
    """A value may well be regular, but how it depends on t is not followed."""


class Tag(enum.Enum):
    """What has happened on the way to a series."""

    SINGULAR = enum.auto()  # A step has taken a root or the logarithm of zero, or divided by it.
    FLIPPED = enum.auto()  # A step takes another case near the point than JAX does at it.
    WIDE = enum.auto()  # It takes that case on a band around the point.
    UNSURE = enum.auto()  # Only the array tells the value at the point.
    GIVEN = enum.auto()  # The series holds only where some terms have some value.
    ZERO = enum.auto()  # It holds only where some terms cancel.


class Note(NamedTuple):
    tag: Tag
    subject: Any = None


class Argument(NamedTuple):
    """A polynomial as an array with these axes, which has this type if one is given."""

    terms: Terms
    names: Names
    aval: Any = None


@dataclasses.dataclass(frozen=True, eq=False)
class Atom:
    """An array that is either a node, or `make` of `arguments`. Axes of length 1 are left out.

    Attributes:
        order: It vanishes at the point like this power of the distance.
        leaves: The nodes that it is made from.
    """

    shape: tuple[int, ...]
    order: float = 0
    leaves: frozenset[Node] = frozenset()
    node: Node | None = None
    make: Callable[..., Any] | None = None
    arguments: Sequence[Argument] = ()


class Algebra:
    """The atoms of the series about one point.

    Args:
        unit: The order of t, which is 2 if it is a sum of squares.
        span: How many orders a series has, from its first.
        eps: The precision of the program's constants.
    """

    def __init__(self, unit: int, span: int, eps: float) -> None:
        self.unit, self.span, self.eps = unit, span, eps
        self.atoms = [Atom((), unit), Atom(())]
        self.memo: dict[Any, Any] = {}
        self._numbers: dict[Hashable, int] = {}

    def constant(self, value: Any) -> "Series":
        return Series(self, {(): value} if value else {})

    def factor(self, factor: Factor, power: float = 1) -> "Series":
        return Series(self, {((factor, power),): 1.0})

    def leaf(self, node: Node, names: Names, order: float = 0) -> "Series":
        shape = tuple(n for n in node.shape if n != 1)
        return self._atom((node, order), Atom(shape, order, frozenset([node]), node), named(names))

    def made(
        self,
        key: Hashable,
        make: Callable[..., Any],
        arguments: Sequence[Argument],
        sizes: Mapping[int, int],
        order: float = 0,
    ) -> "Series":
        """An atom with the axes in `sizes`. The same `key` stands for the same operation."""
        others = (name for x in arguments for name in named(x.names))
        local = {name: i for i, name in enumerate(dict.fromkeys((*sizes, *others)))}
        arguments = tuple(
            Argument(_renamed(x.terms, local), tuple(map(local.get, x.names)), x.aval)  # type: ignore[arg-type]
            for x in arguments
        )
        leaves = frozenset().union(*(self.leaves(m) for x in arguments for m, _ in x.terms))
        atom = Atom(tuple(sizes.values()), order, leaves, None, make, arguments)
        return self._atom((key, arguments, atom.shape), atom, tuple(sizes))

    def entrywise(
        self, key: Hashable, make: Callable[..., Any], *xs: "Series", order: float = 0
    ) -> "Series":
        sizes = dict(sorted(item for x in xs for item in x.sizes.items()))
        return self.made(key, make, [Argument(x.key, tuple(sizes)) for x in xs], sizes, order)

    def order(self, monomial: Monomial) -> float:
        return round(sum(self.atoms[number].order * power for (number, _), power in monomial), 6)

    def leaves(self, monomial: Monomial) -> frozenset[Node]:
        return frozenset().union(*(self.atoms[number].leaves for (number, _), _ in monomial))

    def _atom(self, key: Hashable, atom: Atom, names: tuple[int, ...]) -> "Series":
        if key not in self._numbers:
            self._numbers[key] = len(self.atoms)
            self.atoms.append(atom)
        return self.factor((self._numbers[key], names))


class Grade(NamedTuple):
    """What the terms of one coefficient have in common."""

    order: float
    power: float  # Of t.
    logs: float

    @property
    def is_smooth(self) -> bool:
        return not self.logs and self.power >= 0 and self.power == int(self.power)


REGULAR = Grade(0, 0, 0)
SINGULAR = Note(Tag.SINGULAR)


@dataclasses.dataclass(frozen=True, eq=False)
class Series:
    """A sum of terms, up to others of order `error`. `notes` are handed on to what it leads to."""

    algebra: Algebra
    terms: Mapping[Monomial, Any]
    error: float = math.inf
    notes: frozenset[Note] = frozenset()

    @property
    def key(self) -> Terms:
        return tuple(sorted(self.terms.items(), key=lambda term: term[0]))

    @property
    def number(self) -> Any:
        """Its value, if it is a plain number."""
        is_number = self.error == math.inf and self.terms.keys() <= {()}
        return self.terms.get((), 0.0) if is_number else None

    @property
    def lowest(self) -> float:
        return min(map(self.algebra.order, self.terms), default=self.error)

    @property
    def sizes(self) -> dict[int, int]:
        atoms, factors = self.algebra.atoms, (factor for m in self.terms for factor, _ in m)
        pairs = (zip(names, atoms[number].shape, strict=True) for number, names in factors)
        return {name: size for each in pairs for name, size in each}

    @property
    def leaves(self) -> frozenset[Node]:
        return frozenset().union(*map(self.algebra.leaves, self.terms))

    def graded(self) -> dict[Grade, "Series"]:
        """The coefficient of each grade, lowest first."""
        found: dict[Grade, dict[Monomial, Any]] = {}
        for monomial, c in self.terms.items():
            powers = dict(monomial)
            grade = Grade(self.algebra.order(monomial), powers.pop(T, 0), powers.pop(LOG, 0))
            found.setdefault(grade, {})[tuple(powers.items())] = c
        return {grade: Series(self.algebra, found[grade]) for grade in sorted(found)}

    def split(self, grade: Grade = REGULAR) -> tuple["Series", "Series"]:
        """The coefficient of a grade, and the other terms."""
        own = self.graded().get(grade, self.algebra.constant(0))
        gone = own.at(grade).terms
        rest = {m: c for m, c in self.terms.items() if m not in gone}
        return own, Series(self.algebra, rest, self.error, self.notes)

    def at(self, grade: Grade) -> "Series":
        """This coefficient, times the powers of t and of its logarithm that a grade has."""
        monomial = tuple((f, p) for f, p in ((T, grade.power), (LOG, grade.logs)) if p)
        return self * Series(self.algebra, {monomial: 1.0})

    def tagged(self, tag: Tag) -> list[Any]:
        """The subjects of its notes of one kind."""
        return [note.subject for note in self.notes if note.tag is tag]

    def signed(self, step: Any) -> "Series":
        """Names the step that has just met a singularity, if one has."""
        notes = (Note(Tag.SINGULAR, step) if note == SINGULAR else note for note in self.notes)
        return dataclasses.replace(self, notes=frozenset(notes))

    def noting(self, *notes: Note) -> "Series":
        return Series(self.algebra, self.terms, self.error, self.notes.union(notes))

    def like(self, *others: "Series") -> "Series":
        """With the notes of others, and no more precise than they are."""
        error = min(x.error for x in (self, *others))
        return self.below(error).noting(*(note for x in others for note in x.notes))

    def below(self, error: float) -> "Series":
        if error >= self.error:
            return self
        terms = {m: c for m, c in self.terms.items() if self.algebra.order(m) < error}
        return Series(self.algebra, terms, error, self.notes)

    def renamed(self, names: Mapping[int, int]) -> "Series":
        if all(old == new for old, new in names.items()):
            return self
        return Series(self.algebra, dict(_renamed(self.key, names)), self.error, self.notes)

    def __add__(self, other: Any) -> "Series":
        other = self._lifted(other)
        terms = (*self.terms.items(), *other.terms.items())
        return self._collected(terms, min(self.error, other.error), other)

    def __mul__(self, other: Any) -> "Series":
        other, order = self._lifted(other), self.algebra.order
        error = min(self.error + other.lowest, other.error + self.lowest)
        end = self.lowest + other.lowest + self.algebra.span
        terms, right = [], [(m, c, order(m)) for m, c in other.terms.items()]
        for a, x in self.terms.items():
            own = order(a)
            terms += [(product(a, b), x * y) for b, y, n in right if own + n < end]
            error = min([error, *(own + n for *_, n in right if own + n >= end)])
        return self._collected(terms, error, other)

    def __neg__(self) -> "Series":
        return self * -1.0

    def __sub__(self, other: Any) -> "Series":
        return self + -other

    def __rsub__(self, other: Any) -> "Series":
        return -self + other

    __radd__, __rmul__ = __add__, __mul__

    def _lifted(self, other: Any) -> "Series":
        return other if isinstance(other, Series) else self.algebra.constant(other)

    def _collected(
        self, terms: Iterable[tuple[Monomial, Any]], error: float, other: "Series"
    ) -> "Series":
        """Adds up like terms. What is left of the rounding of constants is zero."""
        sums: dict[Monomial, Any] = {}
        sizes: dict[Monomial, float] = {}
        for monomial, c in terms:
            sums[monomial] = sums.get(monomial, 0.0) + c
            sizes[monomial] = sizes.get(monomial, 0.0) + abs(c)
        algebra = self.algebra
        kept = {
            m: c
            for m, c in sums.items()
            if (abs(c) > 2 * algebra.eps * sizes[m] or not cmath.isfinite(c))
            and (error == math.inf or algebra.order(m) < error)
        }
        if cmath.isinf(kept.get((), 0)):
            kept = {(): kept[()]}
        result = Series(algebra, kept, error, self.notes | other.notes)
        if len(kept) <= _MOST_TERMS:
            return result
        return result.below(sorted(map(algebra.order, kept))[_MOST_TERMS])


Lazy = Callable[[], Series]


def product(a: Monomial, b: Monomial) -> Monomial:
    if not a or not b:
        return a or b
    powers = dict(a)
    for factor, power in b:
        powers[factor] = whole(powers.get(factor, 0) + power)
    return tuple(sorted(item for item in powers.items() if item[1]))


def whole(power: float) -> float:
    """Thirds that were rounded still add up to 1."""
    return round(power) if abs(power - round(power)) < 1e-6 else power


def named(names: Names) -> tuple[int, ...]:
    return tuple(name for name in names if name is not None)


def _renamed(terms: Terms, names: Mapping[int, int]) -> Terms:
    def renamed(monomial: Monomial) -> Monomial:
        return tuple(
            sorted(((n, tuple(names.get(a, a) for a in axes)), p) for (n, axes), p in monomial)
        )

    return tuple(sorted(((renamed(m), c) for m, c in terms), key=lambda term: term[0]))
