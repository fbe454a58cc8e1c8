"""Functions of a series."""

import cmath
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxdiff._safe.limits.series import (
    LOG,
    SINGULAR,
    Algebra,
    Grade,
    Hidden,
    Note,
    Series,
    T,
    Tag,
    Wild,
    whole,
)

_SLOPES: dict[str, Callable[[Series], Series]] = {
    "exp": lambda x: apply("exp", x),
    "sin": lambda x: apply("cos", x),
    "cos": lambda x: -apply("sin", x),
    "sinh": lambda x: apply("cosh", x),
    "cosh": lambda x: apply("sinh", x),
    "tan": lambda x: 1 + power(apply("tan", x), 2),
    "tanh": lambda x: 1 - power(apply("tanh", x), 2),
    "logistic": lambda x: (y := apply("logistic", x)) * (1 - y),
    "erf": lambda x: 2 / math.sqrt(math.pi) * apply("exp", -x * x),
    "erfc": lambda x: -2 / math.sqrt(math.pi) * apply("exp", -x * x),
    "expm1": lambda x: apply("exp", x),
    "log": lambda x: power(x, -1),
    "log1p": lambda x: power(1 + x, -1),
    "asin": lambda x: power(1 - x * x, -0.5),
    "atan": lambda x: power(1 + x * x, -1),
    "asinh": lambda x: power(1 + x * x, -0.5),
    "acosh": lambda x: power(x * x - 1, -0.5),
}
_VALUES: dict[str, Callable[[Any], Any]] = {
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "erf": math.erf,
    "erfc": math.erfc,
}
# Those that others give.
_FORMULAS: dict[str, Callable[..., Series]] = {
    "neg": lambda x: -x,
    "add": lambda x, y: x + y,
    "add_any": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x * power(y, -1),
    "complex": lambda x, y: x + 1j * y,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: 1 - x * x,
    "sqrt": lambda x: power(x, 0.5),
    "rsqrt": lambda x: power(x, -0.5),
    "cbrt": lambda x: (s := sign(x)) * power(s * x, 1 / 3),
    "pow": lambda x, y: _pow(x, y),
    "exp2": lambda x: apply("exp", math.log(2) * x),
    "log2": lambda x: apply("log", x) * (1 / math.log(2)),
    "acos": lambda x: math.pi / 2 - apply("asin", x),
    "atanh": lambda x: 0.5 * (apply("log", 1 + x) - apply("log", 1 - x)),
    "atan2": lambda y, x: _atan2(y, x),
}
# Where their slopes are infinite.
_ENDS: dict[tuple[str, float], Callable[[Series], Series]] = {
    ("log1p", -1): lambda x: apply("log", 1 + x),
    ("asin", 1): lambda x: math.pi / 2 - 2 * apply("asin", power(0.5 - 0.5 * x, 0.5)),
    ("asin", -1): lambda x: -apply("asin", -x),
    ("acosh", 1): lambda x: 2 * apply("asinh", power(0.5 * x - 0.5, 0.5)),
}
# Their limits at -∞ and at ∞, which they reach faster than any power.
_PLATEAUS = {
    "exp": (0, None),
    "tanh": (-1, 1),
    "logistic": (0, 1),
    "erf": (-1, 1),
    "erfc": (2, 0),
}
KNOWN = {*_SLOPES, *_FORMULAS}


def apply(name: str, *operands: Series) -> Series:
    """The series of a primitive that is `KNOWN`."""
    if name in _FORMULAS:
        return _FORMULAS[name](*operands)
    (x,), algebra = operands, operands[0].algebra
    if x.number is not None:
        return _value(name, x).like(x)
    if name == "log" and x.lowest != 0:
        grade, first, rest = _leading(x)
        logs = grade.power * algebra.factor(LOG)
        return (logs + _value(name, first) + apply(name, 1 + rest)).noting(SINGULAR)
    x = _without_cancelled_poles(x)
    grades = x.graded()
    if name in ("expm1", "log1p") and (x.lowest < 0 or Grade(0, 0, 1) in grades):
        return apply("exp", x) - 1 if name == "expm1" else apply("log", 1 + x)
    if Grade(0, 0, 1) in grades:
        return _of_logarithm(name, x, grades[Grade(0, 0, 1)])
    if x.lowest < 0:
        return _of_pole(name, x)
    start, step = x.split()
    if (name, start.number) in _ENDS:
        return _ENDS[name, start.number](x)
    return composed(functools.partial(_taylor, name, start), step)


def composed(coefficients: Callable[[int], Sequence[Series]], step: Series) -> Series:
    """Σ cₖ stepᵏ. `coefficients(n)` gives the first n, or as many as there are."""
    if step.lowest <= 0:
        raise Wild
    algebra = step.algebra
    if step.number == 0:
        return coefficients(1)[0].like(step)
    error = min(step.error, algebra.span + step.lowest)
    known = coefficients(min(math.ceil(error / step.lowest), 2 * algebra.span))
    error = min(error, len(known) * step.lowest)
    total, term = known[0].below(error).like(step), step
    for c in known[1:]:
        total, term = total + c * term, (term * step).below(error)
    return total


def power(x: Series, p: float) -> Series:
    algebra, p = x.algebra, whole(p)
    if p == int(p) and 0 <= p <= 64:
        half = power(x, p // 2) if p else algebra.constant(1.0)
        return half * half * x if p % 2 else half * half
    if x.number == 0 and p > 0:
        return x
    grade, first, rest = _leading(x)
    binomials = [1.0]
    for k in range(2 * algebra.span):
        binomials.append(binomials[-1] * (p - k) / (k + 1))
    result = composed(lambda n: list(map(algebra.constant, binomials[:n])), rest)
    result = (result * _raised(first, p)).at(Grade(0, whole(grade.power * p), 0))
    return result.noting(SINGULAR) if grade.power else result


def leading(x: Series) -> tuple[Grade, Series]:
    """The term that outweighs all others on every way to the point."""
    grades = [item for item in x.graded().items() if item[0].order == x.lowest]
    if not grades:
        raise Wild
    grade, first = max(grades, key=lambda item: item[0].logs)
    if any(abs(g.order - g.power * x.algebra.unit) > 1e-5 for g, _ in grades):
        raise Hidden  # It depends on the direction.
    return grade, first


def sign(x: Series) -> Series:
    """The sign near the point."""
    if x.number == 0:
        return x
    grade, first = leading(x)
    return (_value("sign", first) * (-1) ** grade.logs).noting(*x.notes)


def _leading(x: Series) -> tuple[Grade, Series, Series]:
    """The grade, c and u of x = c tᵖ (1 + u)."""
    grade, first = leading(x)
    if grade.logs:
        raise Wild
    rest = x.split(grade)[1] * _raised(first, -1)
    return grade, first, rest.at(Grade(0, -grade.power, 0))


def _raised(x: Series, p: float) -> Series:
    """A power of a coefficient."""
    algebra, is_whole = x.algebra, p == int(p)
    (monomial, c), *others = x.key
    if others or (monomial and not is_whole):
        ((monomial, c),) = algebra.entrywise("itself", lambda x: x, x).key
    if not is_whole and isinstance(c, float) and c < 0:
        raise Wild
    with np.errstate(all="ignore"):
        return Series(algebra, {tuple((f, k * p) for f, k in monomial): np.power(c, p).item()})


def _value(name: str, x: Series) -> Series:
    """A function of a coefficient."""
    if x.number is None or (isinstance(x.number, complex) and name in ("erf", "erfc")):
        return x.algebra.entrywise(name, getattr(lax, name), x)
    with np.errstate(all="ignore"):
        value = np.asarray((_VALUES.get(name) or getattr(np, name))(x.number)).item()
    if cmath.isnan(value) or (cmath.isfinite(x.number) and not _is_in_range(name, value)):
        raise Wild
    is_root = name in ("sin", "cos", "tan") and abs(value) < x.algebra.eps * abs(x.number)
    return x.algebra.constant(0 if is_root and abs(x.number) < 100 else value)


def _is_in_range(name: str, value: Any) -> bool:
    return cmath.isfinite(value) and (value != 0 or name not in ("exp", "logistic", "erfc"))


def _taylor(name: str, start: Series, n: int) -> list[Series]:
    """The first n coefficients of a function about `start`, from those of its slope."""
    algebra, key = start.algebra, (name, start.key)
    if len(algebra.memo.get(key, ())) < n:
        found = [_value(name, start)]
        if n > 1:
            slope = _SLOPES[name](start + _step(algebra, n - 1)).graded()
            grades = (Grade(k, k / algebra.unit, 0) for k in range(n - 1))
            zero = algebra.constant(0)
            found += [slope.get(grade, zero) * (1 / (grade.order + 1)) for grade in grades]
        algebra.memo[key] = found
    return algebra.memo[key][:n]


def _step(algebra: Algebra, error: int) -> Series:
    return algebra.factor(T, whole(1 / algebra.unit)).below(error)


def _of_logarithm(name: str, x: Series, logs: Series) -> Series:
    """Where x is a multiple of log t, and more."""
    if logs.number is None or isinstance(logs.number, complex):
        raise Wild
    if name == "exp":
        rest = x - logs.at(Grade(0, 0, 1))
        return apply(name, rest).at(Grade(0, whole(logs.number), 0))
    if name == "logistic":
        return power(1 + apply("exp", -x), -1)
    if name == "tanh":
        return 2 * apply("logistic", 2 * x) - 1
    raise Wild


def _of_pole(name: str, x: Series) -> Series:
    side = sign(x).number
    if side not in (-1, 1):
        raise Wild
    if name == "atan":
        return side * math.pi / 2 - apply(name, power(x, -1))
    limit = _PLATEAUS.get(name, (None, None))[side > 0]
    if limit is None:
        raise Wild
    return x.algebra.constant(float(limit)).below(x.algebra.span).noting(*x.notes)


def _without_cancelled_poles(x: Series) -> Series:
    """Weights that sum to 1 cancel a pole, but only their values show it."""
    for grade, c in x.graded().items() if x.lowest < 0 else ():
        atoms = (x.algebra.atoms[number] for m in c.terms for (number, _), _ in m)
        if grade.order < 0 and (len(c.terms) > 1 or any(a.make is lax.log for a in atoms)):
            x = x.split(grade)[1].noting(Note(Tag.ZERO, c.key))
    return x


def _pow(x: Series, y: Series) -> Series:
    if y.number is not None and not cmath.isfinite(y.number):
        raise Hidden
    if isinstance(y.number, float):
        return power(x, y.number).like(y)
    if x.lowest != 0 or y.lowest < 0:
        return apply("exp", y * apply("log", x))
    (_, base, rest), (start, moved) = _leading(x), y.split()
    if start.number is not None or base.number == 1:
        value = power(base, start.number or 0)
    else:
        value = x.algebra.entrywise("pow", lambda x, y: x**y, base, start)
    logs = moved * apply("log", base) if moved.number != 0 else moved
    return value * apply("exp", y * apply("log", 1 + rest) + logs)


def _atan2(y: Series, x: Series) -> Series:
    """The angle of the leading terms, and the turn from there."""
    order = min(x.lowest, y.lowest)
    grade, _ = leading(x if x.lowest == order else y)
    a, b = (z.graded().get(grade, z.algebra.constant(0)) for z in (y, x))
    turn = apply("atan", (y * b - x * a) * power(x * b + y * a, -1))
    if a.number == 0:  # On the cut, the side that y comes from counts.
        side = sign(y) if y.terms else y.algebra.constant(1.0)
        start = math.pi / 2 * (1 - sign(b)) * side if sign(b).number != 1 else a
    elif a.number is not None and b.number is not None:
        start = a.algebra.constant(math.atan2(a.number, b.number))
    else:
        start = a.algebra.entrywise("atan2", lambda y, x: lax.atan2(y + 0 * x, x + 0 * y), a, b)
    return (start + turn).noting(*[SINGULAR] * (order != 0))
