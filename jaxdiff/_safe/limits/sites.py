"""Where a program may be singular, and which of its values vanishes there."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxdiff._core.compat import P
from jaxdiff._core.ir import Step, made_by
from jaxdiff._safe.cuts import reroute_p
from jaxdiff._safe.limits import axes, vectors
from jaxdiff._safe.limits.axes import View
from jaxdiff._safe.limits.forms import NARROW, Forms, name_of
from jaxdiff._safe.limits.series import named
from jaxdiff._safe.squares import floored

# The values that each takes at a point which is simple, and those points.
_POINTS: dict[Any, dict[float, float]] = {
    **{f: {0: 0} for f in (P.abs, P.sqrt, P.cbrt, P.sin, P.tan, P.sinh, P.tanh, P.erf)},
    **{f: {0: 0} for f in (P.expm1, P.log1p, P.asin, P.atan, P.asinh, P.atanh)},
    **{f: {1: 0} for f in (P.exp, P.cos, P.cosh)},
    **{f: {0: 1} for f in (P.log, P.acos, P.acosh)},
}
# The values of its operand at which each is singular, or has a kink.
_EDGES = {
    **dict.fromkeys(("sqrt", "rsqrt", "cbrt", "log", "abs", "sign", "relu", "relu6"), (0,)),
    **dict.fromkeys(("bessel_i0e", "bessel_i1e", "i0", "_i0"), (0,)),
    **{"acos": (1, -1), "asin": (1, -1), "acosh": (1,), "log1p": (-1,), "logit": (0, 1)},
}
COMPARED = ("lt", "le", "gt", "ge")
ONE_SIDED = (*COMPARED, "max", "min", "clamp")
_CANDIDATES = {*_EDGES, *ONE_SIDED, "eq", "ne", "pow", "and", "or", "reduce_and", "reduce_or"}


class Locus(NamedTuple):
    """The entries at which t is zero.

    Attributes:
        pivots: With `unit` 1, t is the distance of this one value from `target` plus `scale` times
            `partner`. With `unit` 2, t is the sum of the squares of these.
        is_total: Whether, with `unit` 2, the one pivot is that sum itself.
        sides: With `unit` 1, the signs that the distance can have.
    """

    pivots: tuple[View, ...]
    unit: int = 1
    target: float = 0.0
    partner: View | None = None
    scale: float = 1.0
    is_total: bool = False
    sides: tuple[int, ...] = (1, -1)


class Opener(NamedTuple):
    """A step that is singular, or switches, at a locus.

    Attributes:
        total: A multiple of t that the program computes, and the factor.
        blur: Within this distance of the point, the step cannot tell it from the point.
        wave: The locus of a periodic function on the way, which has further points.
    """

    result: View
    locus: Locus
    total: tuple[View, float] | None = None
    blur: float = 0.0
    wave: Locus | None = None


def openers(forms: Forms, step: Step, divisions: bool) -> Iterator[Opener]:
    """The points at which a step is singular or switches. Quotients count only if asked for."""
    name = name_of(step)
    is_candidate = name in _CANDIDATES or (divisions and name in ("div", "integer_pow"))
    if not is_candidate or len(step.results) != 1 or not axes.labels_of(step):
        return
    view = axes.whole(step.results[0])
    x, *others = axes.operands(*view)
    if not x[0].is_inexact:
        test = vectors.vector_test(forms, view)
        if test and vectors.is_vector(forms, test.bases):
            yield _canonical(Opener(view, Locus(test.bases, 2)))
        return
    pairs: list[tuple[View, Any]]
    if name in _EDGES:
        pairs = [(x, edge) for edge in _EDGES[name]]
    elif name in ("pow", "integer_pow"):
        p = forms.constant(others[0][0]) if others else step.params["y"]
        is_number = isinstance(p, int | float) and math.isfinite(p)
        pairs = [(x, 0)] * bool(is_number and (p % 1 or (divisions and p < 0)))
    elif name == "div":
        pairs = [(others[0], 0)]
    else:
        pairs = [(others[0], z) for z in (x, *others[1:]) if z != others[0]]
        if name in COMPARED:  # A single number may be a tolerance, though it is not known yet.
            sides = (x, others[0]), (others[0], x)
            pairs += [(a, 0) for a, b in sides if _is_size(forms, a) and _is_unknown(forms, b)]
    for pair in pairs:
        if opener := _equation(forms, view, *pair, is_loose=name in ONE_SIDED):
            yield _canonical(opener)


def by_factor(forms: Forms, opener: Opener) -> Iterator[Opener]:
    """If the pivot is a product, the same step at the zero of each factor."""
    (pivot, *_), unit, target, partner, *_ = opener.locus
    if unit == 1 and not target and not partner and (step := made_by(pivot[0], P.mul, P.div)):
        for x in axes.operands(*pivot)[: 2 if step.primitive is P.mul else 1]:
            yield from map(_canonical, filter(None, [_solved(forms, opener.result, x, 0)]))


def beyond(forms: Forms, opener: Opener) -> Iterator[Opener]:
    """The same step at other points: that of a squared factor, or a later zero of a sine."""
    result, locus = opener.result, opener.locus
    if locus.unit == 2 and opener.total and not locus.is_total:
        # The norm of t² v is smooth in t, which the kink at v = 0 does not show.
        factors = list(locus.pivots)
        for view in factors:
            x = forms.affine(view)[0]
            step = made_by(x[0], P.mul, P.square, P.integer_pow)
            if step and _is_power(forms, step) and not axes.lengths(x):
                yield from map(_canonical, filter(None, [_solved(forms, result, x, 0)]))
            elif step and step.primitive is P.mul and len(factors) < 8:
                factors += axes.operands(*x)
    elif opener.wave and result[0].aval.dtype == bool:
        yield _canonical(Opener(result, opener.wave))


def _equation(
    forms: Forms, result: View, x: View, y: View | float, is_loose: bool
) -> Opener | None:
    """The locus of x = y. A loose y may lie a tolerance away from the point that it keeps out."""
    if not isinstance(y, tuple):
        return _solved(forms, result, x, y)
    for a, b in (x, y), (y, x):
        c = 0.0 if is_loose and forms.is_tiny(b[0]) else forms.constant(b[0])
        if c is not None:
            if c.imag or not math.isfinite(c.real):
                return None
            is_near = is_loose and abs(c - round(c.real)) <= NARROW
            return _solved(forms, result, a, round(c.real) if is_near else c.real)
    return _paired(forms, result, x, y, 1.0, 0.0)


def _solved(forms: Forms, result: View, x: View, target: float) -> Opener | None:
    """Follows x = target upstream, as far as it can be solved."""
    blur, wave = 0.0, None
    while forms.varies(x[0]):
        if target == 0 and forms.is_distance(forms.unmoved(x)):
            return Opener(result, Locus((forms.unmoved(x),), sides=(1,)))
        x, scale, shift = forms.affine(x)
        target, step, xs = (target - shift) / scale + 0.0, x[0].step, axes.operands(*x)
        if target < 0 and _is_magnitude(forms, x):
            return None
        if target == 0 and (found := _vector(forms, result, x)):
            return found
        if step is None or not xs:
            break
        if target == 0 and _is_power(forms, step):
            x = next((z for z in xs if z[0] is step.squared), xs[0])
        elif target in _POINTS.get(step.primitive, ()):
            eps = float(jnp.finfo(x[0].aval.dtype).eps)
            if target:
                blur = 4 * eps if step.primitive is P.exp else 2 * eps**0.5
            if step.primitive in (P.sin, P.cos, P.tan):
                wave = wave or Locus((x,), 1, target)
            x, target = xs[0], _POINTS[step.primitive][target]
        elif step.primitive in (P.add, P.sub):
            sign = 1.0 if step.primitive is P.sub else -1.0
            found = _paired(forms, result, xs[0], xs[1], sign, target)
            return found and found._replace(wave=wave)
        else:
            break
    return Opener(result, Locus((x,), 1, target), None, blur, wave) if forms.varies(x[0]) else None


def _is_size(forms: Forms, x: View) -> bool:
    x = forms.affine(x)[0]
    return bool(made_by(x[0], P.sqrt) or vectors.terms_of(forms, x))


def _is_unknown(forms: Forms, x: View) -> bool:
    return set(forms.unmoved(x)[0].shape) <= {1} and forms.constant(x[0]) is None


def _is_magnitude(forms: Forms, x: View) -> bool:
    """Whether it cannot be negative."""
    step = made_by(x[0], reroute_p)
    is_floored = floored(step.operands[0].step if step else x[0].step)
    return bool(is_floored or made_by(x[0], P.exp) or vectors.terms_of(forms, x))


def _is_power(forms: Forms, step: Step) -> bool:
    """Whether a step is zero just where one operand is."""
    if step.primitive is P.pow:
        return (forms.constant(step.operands[1]) or 0).real > 0
    is_square = step.squared is not None and not step.is_inner_product
    return is_square or (step.primitive is P.integer_pow and step.params["y"] > 0)


def _paired(
    forms: Forms, result: View, x: View, y: View, sign: float, target: float
) -> Opener | None:
    """The locus of x = target + sign y."""
    (x, a, shift), (y, b, other) = (forms.affine(z, spelled_out=False) for z in (x, y))
    target, scale = (target + sign * other - shift) / a, sign * b / a
    while (
        not target
        and scale == 1
        and (f := made_by(x[0], P.log, P.exp, P.sqrt, P.tanh))
        and made_by(y[0], f.primitive)
    ):
        x, y = (forms.unmoved(axes.operands(*z)[0]) for z in (x, y))
    # The partner must not depend on the pivot.
    order = [
        (forms.varies(z[0]), forms.builder.rank(z[0]), z[0].position, named(z[1])) for z in (x, y)
    ]
    if order[0] < order[1]:
        x, y, target, scale = y, x, -target / scale, 1 / scale
    if x == y or not forms.varies(x[0]):
        return None
    return Opener(result, Locus((x,), 1, target + 0.0, y, scale))


def _vector(forms: Forms, result: View, x: View) -> Opener | None:
    """The locus of a sum of squares, or of other magnitudes."""
    terms, step = vectors.terms_of(forms, x), x[0].step
    bases, is_squares = (
        vectors.gathered(forms, [base for base, _ in terms]),
        x[0] in forms.builder.squares,
    )
    if terms and vectors.is_vector(forms, bases):
        (weight, *others) = {weight for _, weight in terms}
        if not is_squares:
            return Opener(result, Locus(bases, 2))
        if weight and not others and len(dict(terms)) == len(terms):
            return Opener(result, Locus(bases, 2), (x, weight))
    elif step is None or _is_power(forms, step):
        return None
    if is_squares and x[0].aval.dtype.kind != "c":
        return Opener(result, Locus((x,), 2, is_total=True), (x, 1.0))
    return None


def _canonical(opener: Opener) -> Opener:
    """Numbers the axes along which t varies in the order in which the pivots have them."""
    result, locus, total, blur, wave = opener
    views = [*locus.pivots, *filter(None, [locus.partner])]
    own = dict.fromkeys(name for _, names in views for name in named(names) if name < 0)
    numbers: dict[int | None, int] = {name: -1 - i for i, name in enumerate(own)}

    def renamed(x: View) -> View:
        return x[0], axes.positions(x[0], list(map(numbers.get, x[1])))

    partner = locus.partner and renamed(locus.partner)
    locus = locus._replace(pivots=tuple(map(renamed, locus.pivots)), partner=partner)
    wave = wave and wave._replace(pivots=tuple(map(renamed, wave.pivots)))
    return Opener(renamed(result), locus, total and (renamed(total[0]), total[1]), blur, wave)
