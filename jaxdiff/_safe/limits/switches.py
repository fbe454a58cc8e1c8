"""Series through comparisons and choices: which case holds near the point, and not only at it."""

import cmath
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxdiff._core.compat import P
from jaxdiff._core.ir import Step
from jaxdiff._safe.limits import functions, linear
from jaxdiff._safe.limits.forms import COMPARISONS, NARROW, NARROW_SQUARE, name_of
from jaxdiff._safe.limits.point import Point
from jaxdiff._safe.limits.series import Lazy, Note, Series, T, Tag, Undefined, Wild

SWITCHES = ("abs", "sign", "relu", "relu6", "max", "min", "clamp")
_OTHER_POINTS = ("acos", "asin", "acosh", "log1p", "logit")


def switched(point: Point, step: Step, name: str, x: Series, *others: Series) -> Series:
    """One of the `SWITCHES`."""
    zero, test = point.algebra.constant(0), functools.partial(compared, point, step)
    if name == "abs":
        return (2 * test("ge", x) - 1) * x
    if name == "sign":
        return test("gt", x) - test("lt", x)
    if name in ("relu", "relu6"):
        y = selected(test("gt", x), lambda: zero, lambda: x)
        return y if name == "relu" else selected(test("lt", y - 6), lambda: zero + 6, lambda: y)
    if name == "clamp":
        return switched(point, step, "min", switched(point, step, "max", x, others[0]), others[1])
    which = test("gt" if name == "max" else "lt", x - others[0], is_floor=True)
    return selected(which, lambda: others[0], lambda: x)


def compared(point: Point, step: Step, name: str, x: Series, is_floor: bool = False) -> Series:
    """How x compares with zero. With `is_floor`, JAX follows neither side of a tie."""
    start, rest = x.split()
    inherited = [note for note in x.notes if note.tag is not Tag.SINGULAR]
    literal, sizes = _against_zero(name, start), list(map(abs, start.terms.values()))
    is_guard = is_floor or step.primitive in COMPARISONS
    is_near = all(size <= is_guard * _width(point, rest) for size in sizes)
    is_bound = step.primitive in COMPARISONS and name not in ("eq", "ne") and sizes == [1]
    if is_bound and start.leaves and not start.sizes and rest.terms and rest.lowest > 0:
        return _against_tolerance(point, step, name, start, rest).noting(*inherited)
    if not rest.terms or not all(map(cmath.isfinite, sizes)) or not (is_near or x.lowest < 0):
        return literal.noting(*inherited)

    grade, first = functions.leading(rest)
    found = _against_zero(name, first * (-1) ** grade.logs).noting(*inherited)
    resolve(point, step, x)
    if found.key == literal.key and (sizes or not is_floor):
        return found
    if is_guard and found.number is None and (literal.number is not None or len(sizes) > 1):
        # Where the guard does not switch at the point, it has nothing to do with it.
        below = _against_zero(name, point.algebra.constant(-1))
        other = 1 - (below if literal.number is None else literal).number
        given = Note(Tag.GIVEN, (found.key, other))
        found = point.algebra.constant(other).noting(*inherited, given)
    if sizes and x.lowest >= 0:
        point.widths.append((start, first.at(grade)))
    return flipped(found, step, is_wide=bool(sizes))


def _against_tolerance(point: Point, step: Step, name: str, bound: Series, x: Series) -> Series:
    """How x + `bound` compares with zero, where only its value tells whether the bound is tiny."""
    (grade, first), width = functions.leading(x), _width(point, x)
    is_tiny = point.algebra.entrywise(("tiny", width), lambda c: abs(c) <= width, bound)
    point.widths.append((bound * is_tiny, first.at(grade)))
    near = functools.partial(_against_zero, name, first * (-1) ** grade.logs)
    return flipped(selected(is_tiny, lambda: _against_zero(name, bound), near), step, is_wide=True)


def _width(point: Point, x: Series) -> float:
    return NARROW_SQUARE if x.lowest >= 2 else NARROW * max(1, abs(point.locus.target))


def divisor(point: Point, step: Step, x: Series) -> Series:
    """A divisor without the tiny number that only keeps it from zero, as in `r + 1e-30`."""
    start, rest = x.split()
    is_floor = isinstance(start.number, float) and 0 < start.number <= _width(point, rest)
    if not is_floor or not rest.terms or rest.lowest <= 0 or not x.notes:
        return x
    grade, first = functions.leading(rest)
    point.widths.append((start, first.at(grade)))
    return flipped(rest, step, is_wide=True)


def flipped(x: Series, step: Step, is_wide: bool = False) -> Series:
    return x.noting(Note(Tag.FLIPPED, step), *[Note(Tag.WIDE)] * is_wide)


def resolve(point: Point, step: Step, x: Series) -> None:
    """Notes a step whose operand is at its own point just where t is zero."""
    moving, start = [monomial for monomial in x.terms if monomial], abs(x.terms.get((), 0))
    is_plain = x.error == math.inf and len(moving) == 1 and dict(moving[0]).keys() == {T}
    if is_plain and start <= NARROW and name_of(step) not in _OTHER_POINTS:
        point.resolved.add(step)


def _against_zero(name: str, x: Series) -> Series:
    compare = COMPARISONS[getattr(P, name)]
    if x.number is None:
        return x.algebra.entrywise(name, lambda x: compare(x, 0), x)
    return x.algebra.constant(
        float(compare(x.number if name in ("eq", "ne") else x.number.real, 0))
    )


def selected(which: Series, *cases: Lazy) -> Series:
    """The case whose number is `which`. The others are not asked for, if that is known."""
    if which.number is not None:
        return cases[int(which.number)]().noting(*which.notes)

    def chosen(xs: list[Series], order: float) -> Series:
        if len({x.key for x in xs}) == 1:
            return xs[0]
        return which.algebra.entrywise("select", _choose, which, *xs, order=order)

    try:
        return linear.by_grade([case() for case in cases], chosen).noting(*which.notes)
    except Undefined:  # That case may not be the one that is taken.
        raise Wild from None


def _choose(which: Any, first: Any, *others: Any) -> Any:
    for i, x in enumerate(others, 1):
        first = jnp.where(which == i, x, first)
    return first


def discrete(name: str, xs: Sequence[Series]) -> Series | None:
    """An operation on booleans or integers, if it is one that is followed."""
    notes = [note for x in xs for note in x.notes]
    if name in ("and", "or"):
        return _connected(float(name == "and"), *xs)
    if name == "not":
        return 1 - xs[0]
    if name in ("eq", "ne", "lt", "le", "gt", "ge"):
        return _against_zero(name, xs[0] - xs[1] if len(xs) > 1 else xs[0]).noting(*notes)
    if name == "clamp" and all(x.number is not None for x in xs):
        return sorted(xs, key=lambda x: x.number)[1].noting(*notes)
    return functions.apply(name, *xs) if name in ("add", "sub", "mul", "neg") else None


def _connected(neutral: float, x: Series, y: Series) -> Series:
    fixed, other = sorted((x, y), key=lambda z: (z.number is None, z.number == neutral))
    if fixed.number is None:
        return x * y if neutral else x + y - x * y
    if fixed.number != neutral:
        return fixed
    if other.number is None and fixed.tagged(Tag.FLIPPED):
        # A guard that also tests a mask guards the point only where the mask lets it.
        return fixed.noting(Note(Tag.GIVEN, (other.key, neutral)))
    return other.noting(*fixed.notes)


def first_true(row: Sequence[Series]) -> Series:
    """The `argmax` of some booleans, or of small counts that are known."""
    numbers, notes = [x.number for x in row], [note for x in row for note in x.notes]
    if None not in numbers:
        return row[0].algebra.constant(float(numbers.index(max(numbers)))).noting(*notes)
    index = row[0].algebra.constant(0)
    for i, x in reversed(list(enumerate(row))):
        index = selected(x, index.noting, functools.partial(index.algebra.constant, float(i)))
    return index
