"""The series of a program's values on one side of a singular point."""

import cmath
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdiff._core.compat import P
from jaxdiff._core.ir import Step, made_by
from jaxdiff._core.primitives import Linear
from jaxdiff._safe.cuts import reroute_p
from jaxdiff._safe.kinks import KinkBuilder
from jaxdiff._safe.limits import axes, functions, linear
from jaxdiff._safe.limits.axes import View
from jaxdiff._safe.limits.functions import SINGULAR
from jaxdiff._safe.limits.series import Algebra, Hidden, Series, T, Wild
from jaxdiff._safe.limits.sites import COMPARISONS, NARROW, Locus, Sites, name_of, size_of
from jaxdiff._safe.remainder import vanishing_p
from jaxdiff._safe.values import apply

# Notes on a series.
FLIPPED = "flipped"  # With a step: it takes another case near the point than JAX does at it.
WIDE = "wide"  # It takes that case on a band around the point.
GIVEN = "given"  # With a mask and its value: the series holds only there.
UNSURE = "unsure"  # Only the array tells the value at the point.

_DEEPEST = 64


class Point(NamedTuple):
    """What the expansions about one locus share.

    Attributes:
        known: The series of some nodes, given that of t.
        widths: For each guard with a band: a bound, and what stays below it in the band.
        resolved: The steps whose own locus has turned out to be this one.
    """

    builder: KinkBuilder
    sites: Sites
    locus: Locus
    algebra: Algebra
    known: dict[View, Callable[[Series], Series]]
    widths: list[tuple[Series, Series]]
    resolved: set[Step]


class Expansion:
    """The series of each view, found on demand.

    Args:
        point: The point.
        side: The sign of the pivot's distance from it. With 0 the series is the value that the
            program has at the point, where its guards hold.
    """

    def __init__(self, point: Point, side: int) -> None:
        self._point, self._side, self._algebra = point, side, point.algebra
        self._found: dict[View, Series | Wild | None] = {}
        self._plain: dict[View, Series] = {}
        self.hidden: set[View] = set()
        locus, algebra = point.locus, point.algebra
        t = algebra.factor(T) * float(side)
        self._found.update((view, series(t)) for view, series in point.known.items())
        self._squares: Series | None = None
        if locus.unit == 1:
            start = algebra.constant(locus.target)
            if locus.partner is not None:
                self._found[locus.partner] = partner = algebra.leaf(*locus.partner)
                start += locus.scale * partner
            self._found[locus.pivots[0]] = start + t
        elif not locus.is_total:
            squares = [self._vanishing(view) for view in locus.pivots]
            self._squares = sum(squares[1:], squares[0])
        self._first = min(point.builder.rank(node) for node, _ in self._found)

    def _vanishing(self, view: View) -> Series:
        """Enters a base, and the first term of a difference. Returns the sum of its squares."""
        algebra, sites = self._algebra, self._point.sites
        self._found[view] = base = algebra.leaf(*view, order=1) * float(self._side)
        if (step := made_by(view[0], P.sub)) and all(map(sites.varies, step.operands)):
            x, y = (sites.affine(z, only_renames=True)[0] for z in axes.operands(*view))
            if x != y and all(size_of(z) == size_of(view) for z in (x, y)):
                own, others = ([n for n in z[1] if n is not None and n >= 0] for z in (view, x))
                second = [n for n in y[1] if n is not None and n >= 0]
                self._found[y] = algebra.leaf(*y)
                moved = self._found[y].renamed(dict(zip(second, others, strict=True)))  # type: ignore[union-attr]
                self._found[x] = moved + base.renamed(dict(zip(own, others, strict=True)))
        return linear.squares(base, view)

    def of(self, view: View) -> Series | None:
        """The series of a view, or `None` if it has none."""
        try:
            return self._of(view, _DEEPEST)
        except Wild:
            return None

    def _of(self, view: View, depth: int) -> Series:
        found = self._dependent(view, depth)
        return self.plain(view) if found is None else found

    def _dependent(self, view: View, depth: int) -> Series | None:
        """The series, unless the view has nothing to do with the point."""
        if view not in self._found:
            try:
                self._found[view] = self._expanded(view, depth - 1) if depth else None
            except Wild as error:
                self._found[view] = error.with_traceback(None)
            except Hidden:
                self._found[view] = self._algebra.leaf(*view)
                self.hidden.add(view)
        found = self._found[view]
        if isinstance(found, Wild):
            raise Wild
        return found

    def _is_dependent(self, view: View, depth: int) -> bool:
        try:
            return self._dependent(view, depth) is not None
        except Wild:
            return True

    def _expanded(self, view: View, depth: int) -> Series | None:
        builder, (node, names) = self._point.builder, view
        if node in builder.twins:
            return self._dependent((builder.twins[node], names), depth)
        step = node.step
        if step is None or builder.rank(node) < self._first or not (parts := axes.backward(*view)):
            return None
        if axes.only_renames(step) or step.primitive is reroute_p:
            x, renames = parts[-1 if step.primitive is reroute_p else node.position]
            found = self._dependent(x, depth)
            return found and found.renamed(renames)
        if not any(self._is_dependent(x, depth) for x, _ in parts):
            return None
        if not axes.is_entrywise(step):
            test = self._vector_test(view)
            if test is not None:
                return test
            if step.record.flat:
                return None
            return self._total(linear.through(view, parts, lambda x: self._of(x, depth)))

        def operand(i: int) -> Series:
            return self._of(parts[i][0], depth).renamed(parts[i][1])

        found = self._total(self._entrywise(view, step, operand))
        notes = {(SINGULAR, step) if note == SINGULAR else note for note in found.notes}
        return Series(self._algebra, found.terms, found.error, frozenset(notes))

    def _total(self, x: Series) -> Series:
        """Writes t for the sum of the squares of the bases."""
        return x if not self._squares or not self._side else linear.replaced(x, self._squares)

    def _entrywise(self, view: View, step: Step, operand: Callable[[int], Series]) -> Series:
        name, n = name_of(step), len(step.operands)
        if step.primitive is P.select_n and n == 3 and step.operands[0].aval.dtype == bool:
            return _select(operand(0), lambda: operand(2), lambda: operand(1))
        if step.primitive is P.is_finite or (
            step.primitive is P.ne and len(set(step.operands)) == 1
        ):
            return self._nan_test(step, operand)
        if not step.operands[0].is_inexact and step.operands[0].aval.dtype == bool:
            return self._vector_test(view) or _logic(name, list(map(operand, range(n))))
        xs = list(map(operand, range(n)))
        if not all(x.is_inexact for x in step.operands[: 1 if name == "pow" else n]):
            raise Hidden
        if name in functions.KNOWN or name in _RULES:
            self._resolve(step, xs[name == "div"])
            return (_RULES.get(name) or functools.partial(functions.apply, name))(*xs)
        if name == "integer_pow":
            return functions.power(xs[0], step.params["y"])
        if step.primitive is vanishing_p and step.params["order"]:
            return (
                self._algebra.constant(0)
                .below(xs[0].lowest * step.params["order"])
                .noting(*xs[0].notes)
            )
        is_complex = step.operands[0].aval.dtype.kind == "c"
        if (
            is_complex
            and self._point.locus.pivots[0][0].aval.dtype.kind == "c"
            and self._point.locus.unit == 1
            and name not in ("eq", "ne")
        ):
            raise Hidden  # Its t is complex too.
        if name in ("real", "imag", "conj"):
            return linear.entrywise(name, xs[0])
        if step.primitive in COMPARISONS:
            return self._vector_test(view) or self._compared(step, name, *xs, wide=True)
        if name in ("abs", "sign", "relu", "max", "min", "clamp") and not is_complex:
            return self._switched(step, name, xs)
        if (
            step.record.flat
            or is_complex
            or not view[0].is_inexact
            or step.record.linear is Linear.ALL
        ):
            raise Hidden
        return _by_derivatives(step, xs)

    def _resolve(self, step: Step, x: Series) -> None:
        """Notes a step whose operand is as near its own point as t is to zero."""
        moving = [monomial for monomial in x.terms if monomial]
        if (
            self._side
            and x.error == math.inf
            and len(moving) == 1
            and dict(moving[0]).keys() == {T}
        ):
            start = x.terms.get((), 0)
            if abs(start) <= NARROW or (
                abs(start) == 1 and step.primitive in (P.acos, P.asin, P.acosh)
            ):
                self._point.resolved.add(step)

    def _switched(self, step: Step, name: str, xs: Sequence[Series]) -> Series:
        zero = self._algebra.constant(0)
        if name in ("abs", "sign"):
            up = self._compared(step, "ge" if name == "abs" else "gt", xs[0], zero)
            if name == "abs":
                return (2 * up - 1) * xs[0]
            return up - self._compared(step, "lt", xs[0], zero)
        if name == "relu":
            return _select(self._compared(step, "gt", xs[0], zero), lambda: xs[0], lambda: zero)
        if name == "clamp":
            return self._switched(step, "min", [self._switched(step, "max", xs[:2]), xs[2]])
        which = self._compared(step, "gt" if name == "max" else "lt", *xs, wide=True, halves=True)
        return _select(which, lambda: xs[0], lambda: xs[1])

    def _compared(
        self, step: Step, name: str, x: Series, y: Series, wide: bool = False, halves: bool = False
    ) -> Series:
        """A comparison near the point. With `halves`, JAX follows neither side of a tie."""
        gap, algebra = x - y, self._algebra
        inherited = [note for note in gap.notes if note[0] != SINGULAR]
        start, rest = gap.split()
        literal = _against_zero(name, start)
        sizes = list(map(abs, start.terms.values()))
        is_near = all(size <= NARROW * wide for size in sizes)
        if not all(map(cmath.isfinite, sizes)) or not rest.terms or not (is_near or gap.lowest < 0):
            return literal.noting(*inherited)
        found = _against_zero(
            name,
            functions.sign(rest) if name not in ("eq", "ne") else functions.leading(rest)[1],
        )
        found = Series(algebra, found.terms).noting(*inherited)
        self._resolve(step, gap)
        if found.key == literal.key and not (halves and not sizes):
            return found
        if sizes and gap.lowest >= 0:
            grade, first = functions.leading(rest)
            self._point.widths.append((start, first.at(grade)))
        return found.noting((FLIPPED, step), *[WIDE] * bool(sizes))

    def _vector_test(self, view: View) -> Series | None:
        locus, step = self._point.locus, view[0].step
        found = view[0].aval.dtype == bool and self._squares and self._point.sites.vector_test(view)
        # It must have looked along the whole vector.
        if not found or found[0] != locus.pivots or step is None or not _is_reduced(view, locus):
            return None
        _, bound, at_zero = found
        value = self._algebra.constant(float(at_zero != bool(self._side)))
        if not self._side:
            return value
        if bound:
            bound *= sum(map(size_of, locus.pivots))
            self._point.widths.append((self._algebra.constant(bound), self._algebra.factor(T)))
        self._point.resolved.add(step)
        return value.noting((FLIPPED, step), *[WIDE] * bool(bound))

    def _nan_test(self, step: Step, operand: Callable[[int], Series]) -> Series:
        is_finite = float(step.primitive is P.is_finite)
        try:
            x = operand(0)
        except Wild:
            if self._side:
                raise
            return self._algebra.constant(1 - is_finite)
        if self._side and all(note[0] != SINGULAR for note in x.notes):
            raise Hidden
        notes = [(FLIPPED, step), UNSURE] if self._side else []
        return self._algebra.constant(is_finite).noting(*notes)

    def plain(self, view: View, depth: int = 6) -> Series:
        """A value that does not depend on t, as a product of its factors."""
        if view not in self._plain:
            self._plain[view] = self._factored(view, depth - 1)
        return self._plain[view]

    def _factored(self, view: View, depth: int) -> Series:
        sites, node, step = self._point.sites, view[0], view[0].step
        if (value := sites.constant(node)) is not None:
            return self._algebra.constant(value)
        parts = step and depth and node not in self._point.builder.twins and axes.backward(*view)
        if step and parts:
            is_renamed = step.primitive in (
                P.broadcast_in_dim,
                P.transpose,
                P.squeeze,
                P.convert_element_type,
            ) and axes.only_renames(step)
            is_product = node.is_inexact and (
                step.primitive in (P.neg, P.mul, P.div, P.square, P.integer_pow)
                or (step.primitive is P.add and sites.is_tiny(node))
            )
            if is_renamed or is_product:
                xs = [self.plain(x, depth).renamed(renames) for x, renames in parts]
                try:
                    if step.primitive is P.integer_pow:
                        return functions.power(xs[0], step.params["y"])
                    return xs[0] if is_renamed else functions.apply(step.primitive.name, *xs)
                except Wild:
                    pass
        return self._algebra.leaf(*view)


def _is_reduced(view: View, locus: Locus) -> bool:
    """Whether a predicate is the same for all entries that share one value of t."""
    node, names = view
    while node.step is not None and axes.only_renames(node.step):
        node, names = axes.operands(node, names)[node.position]
    return size_of((node, names)) == 1


def _against_zero(name: str, x: Series) -> Series:
    if x.number is not None:
        value = x.number if name in ("eq", "ne") else x.number.real
        return x.algebra.constant(float(COMPARISONS[getattr(P, name)](value, 0)))
    return x.algebra.entrywise(name, lambda x: COMPARISONS[getattr(P, name)](x, 0), x)


def _select(which: Series, yes: Callable[[], Series], no: Callable[[], Series]) -> Series:
    if which.number is not None:
        return (yes() if which.number else no()).noting(*which.notes)

    def chosen(xs: list[Series], order: float) -> Series:
        if xs[0].key == xs[1].key:
            return xs[0]
        return which.algebra.entrywise("select", jnp.where, which, *xs, order=order)

    return linear.by_grade([yes(), no()], chosen).noting(*which.notes)


def _logic(name: str, xs: list[Series]) -> Series:
    if name == "convert_element_type":
        return xs[0]
    if name == "not":
        return 1 - xs[0]
    if name not in ("and", "or"):
        raise Hidden
    neutral = float(name == "and")
    fixed, other = sorted(xs, key=lambda x: (x.number is None, x.number == neutral))
    if fixed.number is None:
        return xs[0] * xs[1] if neutral else xs[0] + xs[1] - xs[0] * xs[1]
    if fixed.number != neutral:
        return fixed
    if other.number is None and any(note[0] == FLIPPED for note in fixed.notes):
        # A guard that also tests a mask guards the point only where the mask lets it.
        return fixed.noting((GIVEN, other.key, neutral))
    return other.noting(*fixed.notes)


def _logaddexp(x: Series, y: Series) -> Series:
    starts = [z.split()[0] for z in (x, y)]
    finite = [c for c, z in zip(starts, (x, y), strict=True) if not any(g.logs for g in z.graded())]
    if len(finite) == 1:
        top = finite[0]
    else:
        top = x.algebra.entrywise("top", lambda *xs: lax.stop_gradient(jnp.maximum(*xs)), *starts)
        if all(c.number is not None for c in starts):
            top = x.algebra.constant(max(c.number for c in starts))
    return top + functions.apply(
        "log", functions.apply("exp", x - top) + functions.apply("exp", y - top)
    )


# Functions to which JAX gives a rule.
_RULES: dict[str, Callable[..., Series]] = {
    "logaddexp": _logaddexp,
    "logit": lambda p: functions.apply("log", p) - functions.apply("log", 1 - p),
    "xlogy": lambda x, y: x if x.number == 0 else x * functions.apply("log", y),
    "xlog1py": lambda x, y: x if x.number == 0 else x * functions.apply("log1p", y),
}


def _by_derivatives(step: Step, xs: list[Series]) -> Series:
    """The series of any other smooth function of one value, from what JAX makes of it."""
    algebra = xs[0].algebra
    starts, rests = zip(*(x.split() for x in xs), strict=True)
    moving = [i for i, x in enumerate(rests) if x.number != 0]
    if len(moving) > 1:
        raise Hidden
    i = moving[0] if moving else 0

    def derivative(k: int, *args: Any) -> Any:
        shape = jnp.broadcast_shapes(*(x.shape for x in args))
        if k:
            at = jnp.broadcast_to(args[i], shape)
            return jax.grad(lambda x: derivative(k - 1, *args[:i], x, *args[i + 1 :]).sum())(at) / k
        flat = [
            jnp.broadcast_to(x, shape).astype(z.aval.dtype).ravel()
            for x, z in zip(args, step.operands, strict=True)
        ]

        def one(*entries: Any) -> Any:
            operands = [
                jnp.broadcast_to(x, z.shape) for x, z in zip(entries, step.operands, strict=True)
            ]
            return apply(step, operands)[0].ravel()[0]

        def direct() -> Any:
            return apply(step, flat)[0]

        return (jax.vmap(one)(*flat) if step.control else direct()).reshape(shape)

    def coefficients(n: int) -> list[Series]:
        ks = range(min(n, 5))
        return [
            algebra.entrywise((step, i, k), functools.partial(derivative, k), *starts) for k in ks
        ]

    return functions.composed(coefficients, rests[i]).like(*xs[:i], *xs[i + 1 :])
