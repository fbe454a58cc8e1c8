"""Where a program may be singular, and which of its values vanishes there."""

import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxdiff._core.compat import P
from jaxdiff._core.custom import Custom
from jaxdiff._core.ir import Node, Step, made_by
from jaxdiff._core.source import Author, author_of_file
from jaxdiff._safe.kinks import KinkBuilder
from jaxdiff._safe.limits import axes, functions
from jaxdiff._safe.limits.axes import View
from jaxdiff._safe.limits.series import Algebra, Hidden, Wild, named

NARROW = 2e-5  # A guard this narrow only keeps a point out. `isclose` is half as wide.
COMPARISONS = {getattr(P, name): getattr(operator, name) for name in "eq ne lt le gt ge".split()}
_FOLDED = COMPARISONS | {
    P.abs: abs,
    P.max: max,
    P.min: min,
    P.is_finite: lambda x: abs(x) < math.inf,
    P.select_n: lambda which, *cases: cases[int(which)],
    P.convert_element_type: lambda x: x,
}
# The values that each takes at a point which is simple, and those points.
_POINTS: dict[Any, dict[float, float]] = {
    **dict.fromkeys((P.abs, P.sqrt, P.cbrt, P.sin, P.tan, P.sinh, P.tanh, P.erf), {0: 0}),
    **dict.fromkeys((P.expm1, P.log1p, P.asin, P.atan, P.asinh, P.atanh), {0: 0}),
    **dict.fromkeys((P.exp, P.cos, P.cosh), {1: 0}),
    **dict.fromkeys((P.log, P.acos, P.acosh), {0: 1}),
}
# The values of its first operand at which each is singular, or has a kink.
_EDGES = {
    **dict.fromkeys(("sqrt", "rsqrt", "cbrt", "log", "abs", "sign", "relu"), (0,)),
    **dict.fromkeys(("acos", "asin"), (1, -1)),
    **{"acosh": (1,), "log1p": (-1,), "logit": (0, 1)},
}
KINKS = ("abs", "relu", "max", "min")


class Locus(NamedTuple):
    """The entries at which t is zero.

    Attributes:
        pivots: With `unit` 1, t is the distance of this one value from `target`, plus `scale` times
            `partner`. With `unit` 2, t is the sum of the squares of these.
        is_total: Whether, with `unit` 2, the one pivot is that sum itself.
    """

    pivots: tuple[View, ...]
    unit: int = 1
    target: float = 0.0
    partner: View | None = None
    scale: float = 1.0
    is_total: bool = False


class Opener(NamedTuple):
    """A step that is singular, or switches, at a locus.

    Attributes:
        total: A multiple of t that the program computes, and the factor.
        blur: Within this distance of the point, the step cannot tell it from the point.
    """

    result: View
    locus: Locus
    total: tuple[View, float] | None = None
    blur: float = 0.0


def name_of(step: Step) -> str:
    """The name of a primitive, or of a function to which JAX itself gives a rule."""
    if step.primitive is not P.custom_jvp_call:
        return step.primitive.name
    name, file, _ = step.adapter(Custom).function(step)
    return name if file and author_of_file(file) is Author.LIBRARY else ""


class Sites:
    """Answers questions about the values of one program."""

    def __init__(self, builder: KinkBuilder) -> None:
        self._builder, self._numbers = builder, Algebra(1, 1, 0)
        self._constants: dict[Node, Any] = {}

    def varies(self, node: Node) -> bool:
        """Whether it matters how the program behaves near this value."""
        if self._builder.repairs_values:
            return node.is_inexact and self.constant(node) is None
        return self._builder.varies(node)

    def constant(self, node: Node, depth: int = 12) -> Any:
        """The number that every entry holds, if that can be told."""
        step = node.step
        if step is None or not depth or self._builder.varies(node):
            return _as_number(node.scalar) if step is None else None
        if node not in self._constants:
            self._constants[node] = self._folded(step, node, depth - 1)
        return self._constants[node]

    def _folded(self, step: Step, node: Node, depth: int) -> Any:
        if axes.only_renames(step):
            return self.constant(step.operands[node.position], depth)
        name = step.primitive.name
        is_float = node.is_inexact and (name in functions.KNOWN or name == "integer_pow")
        is_cast = step.primitive is P.convert_element_type and not node.is_inexact
        if is_cast or not (is_float or step.primitive in _FOLDED):
            return None
        values = []
        for x in step.operands:
            values.append(self.constant(x, depth))
            if values[-1] is None:
                return None
        try:
            if not is_float:
                return _as_number(_FOLDED[step.primitive](*values))
            xs = map(
                self._numbers.constant, [*values, *[step.params.get("y")] * (name == "integer_pow")]
            )
            return functions.apply(name.removeprefix("integer_"), *xs).number
        except (Wild, Hidden, TypeError):
            return None

    def is_tiny(self, node: Node, depth: int = 4) -> bool:
        """Whether it is a tolerance: a sum of tiny multiples."""
        value, step = self.constant(node), node.step
        if value is not None or step is None or not depth:
            return value is not None and abs(value) <= NARROW
        tiny = [self.is_tiny(x, depth - 1) for x in step.operands]
        is_sum = step.primitive is P.add or axes.only_renames(step)
        return all(tiny) if is_sum else step.primitive is P.mul and any(tiny)

    def openers(self, step: Step, divisions: bool = False) -> Iterator[Opener]:
        """The points at which a step is singular or switches. Quotients count only if asked for."""
        name = name_of(step)
        is_candidate = (
            name in _EDGES
            or step.primitive in COMPARISONS
            or name in ("max", "min", "clamp", "pow", "reduce_and", "reduce_or", "and", "or")
            or (divisions and name in ("div", "integer_pow"))
        )
        if not is_candidate or not axes.labels_of(step) or len(step.results) != 1:
            return
        (y,) = step.results
        view = y, tuple(None if n == 1 else -1 - d for d, n in enumerate(y.shape))
        xs = axes.operands(*view)
        if not xs[0][0].is_inexact:
            found = self.vector_test(view)
            if found and self.is_vector(found[0]):
                yield self._canonical(view, Locus(found[0], 2))
            return
        if name in _EDGES:
            pairs: list[tuple[View, Any]] = [(xs[0], edge) for edge in _EDGES[name]]
        elif name == "clamp":
            pairs = [(xs[1], xs[0]), (xs[1], xs[2])]
        elif name in ("pow", "integer_pow"):
            p = step.params["y"] if name != "pow" else self.constant(xs[1][0])
            is_singular = isinstance(p, int | float) and (p < 0 if p % 1 == 0 else True)
            pairs = [(xs[0], 0)] if is_singular and (divisions or p % 1) else []
        else:
            pairs = [(xs[1], 0)] if name == "div" else [(xs[0], xs[1])] * (xs[0] != xs[1])
        for x, other in pairs:
            if opener := self._located(view, x, other):
                yield opener

    def _located(self, result: View, x: View, other: View | float) -> Opener | None:
        """Follows x = other upstream, as far as it can be solved."""
        if isinstance(other, tuple) and (self.constant(x[0]) is not None or self.is_tiny(x[0])):
            x, other = other, x
        if isinstance(other, tuple):
            value = 0.0 if self.is_tiny(other[0]) else self.constant(other[0])
            if value is None:
                return self._paired(result, x, other, 1.0, 0.0)
            other = value
        if isinstance(other, complex) or not math.isfinite(other):
            return None
        target, blur = _snapped(other), 0.0
        while self.varies(x[0]):
            x, scale, shift = self.affine(x)
            target, step = _snapped((target - shift) / scale), x[0].step
            if step is None or not (xs := axes.operands(*x)):
                break
            if (
                target == 0
                and step.squared is not None
                and not step.is_inner_product
                and x[0].aval.dtype.kind == "f"
            ):
                x = xs[step.operands.index(step.squared)]
            elif target == 0 and (locus := self._vector(x)):
                return self._canonical(result, *locus)
            elif target in _POINTS.get(step.primitive, ()):
                eps = float(jnp.finfo(x[0].aval.dtype).eps)
                blur = (
                    2 * eps**0.5 if step.primitive in (P.cos, P.cosh) else 4 * eps * target or blur
                )
                x, target = xs[0], _POINTS[step.primitive][target]
            elif target == 0 and self._is_power(step):
                x = xs[0]
            elif step.primitive in (P.add, P.sub):
                if any((self.constant(z) or 0) for z in step.operands):
                    return None
                return self._paired(result, *xs, 1.0 if step.primitive is P.sub else -1.0, target)
            else:
                break
        if not self.varies(x[0]) or (target < 0 and x[0] in self._builder.squares):
            return None
        return self._canonical(result, Locus((x,), 1, target))._replace(blur=blur)

    def _is_power(self, step: Step) -> bool:
        """Whether a step is zero just where its first operand is."""
        if step.primitive is P.pow:
            return (self.constant(step.operands[1]) or 0).real > 0
        return step.primitive is P.integer_pow and step.params["y"] > 0

    def _paired(self, result: View, x: View, y: View, sign: float, target: float) -> Opener | None:
        """The locus of x = target + sign y."""
        (x, a, shift), (y, b, other) = self.affine(x), self.affine(y)
        target, scale = (target + sign * other - shift) / a, sign * b / a
        while not target and scale == 1 and (f := x[0].step) and (g := y[0].step):
            if f.primitive is not g.primitive or f.primitive not in (P.log, P.exp, P.sqrt, P.tanh):
                break
            x, y = (self.affine(axes.operands(*z)[0], only_renames=True)[0] for z in (x, y))
        order = [(self.varies(z[0]), self._builder.rank(z[0]), named(z[1])) for z in (x, y)]
        if order[0] < order[1]:
            x, y, target, scale = y, x, -target / scale, 1 / scale
        if x == y or not self.varies(x[0]):
            return None
        return self._canonical(result, Locus((x,), 1, _snapped(target), y, scale))

    def affine(self, x: View, only_renames: bool = False) -> tuple[View, float, float]:
        """The y, a and b of x = a y + b."""
        scale, shift = 1.0, 0.0
        while True:
            x = self._builder.twins.get(x[0], x[0]), x[1]
            step = x[0].step
            is_affine = step and step.primitive in (P.neg, P.add, P.sub, P.mul, P.div)
            if not step or not (axes.only_renames(step) or (is_affine and not only_renames)):
                break
            values, xs = list(map(self.constant, step.operands)), axes.operands(*x)
            i = x[0].position if not is_affine else int(values[0] is not None)
            if is_affine and step.primitive is P.neg:
                i, scale = 0, -scale
            elif is_affine:
                c = values[1 - i]
                if not isinstance(c, float) or not math.isfinite(c):
                    break
                if step.primitive in (P.add, P.sub):
                    is_sub = step.primitive is P.sub
                    shift += scale * (-c if is_sub and not i else c)
                    scale = -scale if is_sub and i else scale
                elif not c or (step.primitive is P.div and i):
                    break
                else:
                    scale = scale * c if step.primitive is P.mul else scale / c
            x = xs[i]
        return x, scale, shift

    def _vector(self, x: View) -> tuple[Locus, tuple[View, float] | None] | None:
        """The locus of a sum of squares, or of other magnitudes."""
        terms = self._terms(x, 1.0)
        bases = terms and self._whole([base for base, _ in terms])
        if bases and self.is_vector(bases):
            weights = {weight for _, weight in terms or ()}
            if weights == {None} or x[0] not in self._builder.squares:
                return Locus(bases, 2), None
            if len(weights) == 1 and len(dict(terms or ())) == len(terms or ()):
                return Locus(bases, 2), (x, weights.pop())
        if x[0] in self._builder.squares and x[0].aval.dtype.kind == "f":
            return Locus((x,), 2, is_total=True), (x, 1.0)
        return None

    def _terms(self, x: View, weight: Any, depth: int = 16) -> list[tuple[View, Any]] | None:
        """The arrays whose magnitudes x adds up, and the weight of each if it adds squares."""
        x, scale, shift = self.affine(x)
        step, weight = x[0].step, weight and weight * scale
        if step is None or shift or scale < 0 or not depth or not (xs := axes.operands(*x)):
            return None
        is_complex = step.operands[0].aval.dtype.kind == "c"
        if step.squared is not None or step.primitive is P.abs:
            i = step.operands.index(step.squared) if step.squared in step.operands else 0
            if is_complex and step.squared and not any(made_by(z, P.conj) for z in step.operands):
                return None
            base, scale, shift = self.affine(xs[i])
            if shift:
                base, scale, _ = self.affine(xs[i], only_renames=True)
            elif (inner := made_by(base[0], P.abs)) and step.squared:
                return (
                    self._terms(base, None)
                    and [(axes.operands(*base)[0], weight and weight * scale**2)]
                    if inner
                    else None
                )
            # A sum over an axis along which the base is only repeated counts each entry often.
            is_plain = (
                step.squared
                and weight
                and named(base[1]).__len__()
                >= sum(n >= 0 for n in named(xs[i][1])) + sum(n < 0 for n in named(base[1]))
            )
            return [(base, weight * scale**2 if is_plain else None)]
        if step.primitive not in (P.add, P.reduce_sum, P.real, P.max, P.reduce_max):
            return None
        weight = None if step.primitive in (P.max, P.reduce_max) else weight
        parts = [self._terms(z, weight, depth - 1) for z in xs if self.constant(z[0]) != 0]
        return None if None in parts else [term for part in parts for term in part or ()]

    def _whole(self, bases: list[View]) -> tuple[View, ...]:
        """The bases in a fixed order, or the one array whose components they all are."""
        slices = [made_by(node, P.slice, P.unstack) for node, _ in bases]
        parents = {
            axes.operands(*base)[0] if s and axes.backward(*base) else None
            for s, base in zip(slices, bases, strict=True)
        }
        if len(parents) == 1 and (parent := parents.pop()):
            starts = {
                (s.params.get("start_indices"), x.position)
                for s, (x, _) in zip(slices, bases, strict=True)
                if s
            }
            if all(n < 0 for _, own in bases for n in named(own)) and len(starts) == size_of(
                parent
            ):
                return (parent,)
        return tuple(
            sorted(set(bases), key=lambda x: (self._builder.rank(x[0]), x[0].position, named(x[1])))
        )

    def is_vector(self, bases: tuple[View, ...]) -> bool:
        """Whether these have several real components between them, and some can move."""
        sizes = [size_of(x) * (1 + (x[0].aval.dtype.kind == "c")) for x in bases]
        return sum(sizes) != 1 and any(self.varies(node) for node, _ in bases)

    def vector_test(self, x: View, depth: int = 8) -> tuple[tuple[View, ...], float, bool] | None:
        """If a predicate says whether some arrays are zero: those, a bound on the squares that pass
        for zero, and its value where they are.
        """
        step, xs = x[0].step, axes.operands(*x)
        if step is None or not xs or not depth:
            return None
        if step.primitive in COMPARISONS:
            i = int(self.constant(xs[0][0]) is not None)
            bound = self.constant(xs[1 - i][0])
            if not isinstance(bound, float) or not 0 <= bound <= NARROW or not xs[i][0].is_inexact:
                return None
            z, _, shift = self.affine(xs[i])
            root = axes.operands(*z)[0] if made_by(z[0], P.sqrt) else z
            terms = None if shift else self._terms(root, 1.0)
            at_zero, beyond = (
                COMPARISONS[step.primitive](*(v, bound)[:: 1 - 2 * i]) for v in (0, 1)
            )
            if at_zero == beyond or not (terms or (step.primitive in (P.eq, P.ne) and not shift)):
                return None
            is_squares = terms and terms[0][1] and root is z
            return (
                self._whole([b for b, _ in terms or [(z, None)]]),
                bound ** (1 if is_squares else 2),
                at_zero,
            )
        if not (
            axes.only_renames(step)
            or step.primitive in (P.not_, P.and_, P.or_, P.reduce_and, P.reduce_or)
        ):
            return None
        is_all = step.primitive in (P.and_, P.reduce_and)
        tests = [self.vector_test(z, depth - 1) for z in xs if self.constant(z[0]) != is_all]
        if not tests or None in tests:
            return None
        bases, bounds, values = zip(*filter(None, tests), strict=True)
        is_copy = len(set(bases)) == 1 and step.primitive not in (P.reduce_and, P.reduce_or)
        if len(set(values)) > 1 or not (is_copy or values[0] == is_all):
            return None
        return (
            self._whole([x for own in bases for x in own]),
            max(bounds),
            values[0] != (step.primitive is P.not_),
        )

    def _canonical(self, result: View, locus: Locus, total: Any = None) -> Opener:
        """Numbers the axes along which t varies in the order in which the pivots have them."""
        views = [*locus.pivots, *filter(None, [locus.partner])]
        own = dict.fromkeys(name for _, names in views for name in named(names) if name < 0)
        numbers = {name: -1 - i for i, name in enumerate(own)}

        def renamed(x: View) -> View:
            return x[0], axes.positions(x[0], list(map(numbers.get, x[1])))  # type: ignore[arg-type]

        partner = locus.partner and renamed(locus.partner)
        locus = locus._replace(pivots=tuple(map(renamed, locus.pivots)), partner=partner)
        return Opener(renamed(result), locus, total and (renamed(total[0]), total[1]))


def size_of(x: View) -> Any:
    """How many entries share one value of t."""
    return math.prod(n for n, name in zip(x[0].shape, x[1], strict=True) if (name or 0) >= 0)


def _snapped(value: float) -> float:
    return float(round(value)) if abs(value - round(value)) <= NARROW else value


def _as_number(value: Any) -> Any:
    return value if value is None or isinstance(value, complex) else float(value)
