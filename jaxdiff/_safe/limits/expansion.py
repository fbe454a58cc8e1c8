"""The series of a program's values on one side of a singular point."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from jaxdiff._core.compat import P
from jaxdiff._core.ir import Step, made_by
from jaxdiff._core.primitives import Linear
from jaxdiff._safe.cuts import reroute_p
from jaxdiff._safe.limits import axes, functions, linear, special, switches, vectors
from jaxdiff._safe.limits.axes import View
from jaxdiff._safe.limits.forms import COMPARISONS, is_nan_test, name_of
from jaxdiff._safe.limits.point import Point
from jaxdiff._safe.limits.series import Hidden, Lazy, Note, Series, T, Tag, Undefined, Wild
from jaxdiff._safe.remainder import vanishing_p

_DEEPEST = 48  # What lies further upstream counts as a coefficient.
_LONGEST_ROW = 16


class Expansion:
    """The series of each view, found on demand.

    Args:
        point: The point.
        side: The sign of the pivot's distance from it. With 0 the series is the value that the
            program has at the point, where its guards hold.
        at_point: For a side, the expansion that has those values.

    Attributes:
        wild: The views that have no series, and why.
        hidden: The views that depend on t in a way that is not followed.
    """

    def __init__(self, point: Point, side: int, at_point: "Expansion | None" = None) -> None:
        locus, algebra, self._at_point = point.locus, point.algebra, at_point or self
        self._point, self._side, self._algebra = point, side, algebra
        self.hidden: set[View] = set()
        self.wild: dict[View, type[Wild]] = {}
        self._plain: dict[View, Series] = {}
        self._squares: Series | None = None
        self._depth = 0
        t = algebra.factor(T) * float(side)
        self._found: dict[View, Series | None] = {x: make(t) for x, make in point.known.items()}
        if locus.unit == 1:
            start = algebra.constant(locus.target)
            if locus.partner is not None:
                self._found[locus.partner] = partner = algebra.leaf(*locus.partner)
                start += locus.scale * partner
            self._found[locus.pivots[0]] = start + t
        elif not locus.is_total:
            self._squares = functools.reduce(Series.__add__, map(self._vanishing, locus.pivots))
        self._first = min(point.builder.rank(node) for node, _ in self._found)

    def _vanishing(self, view: View) -> Series:
        """Enters a base, and the first term of a difference. Returns the sum of its squares."""
        algebra, forms = self._algebra, self._point.forms
        self._found[view] = base = algebra.leaf(*view, order=1) * float(self._side)
        if (step := made_by(view[0], P.sub)) and all(map(forms.varies, step.operands)):
            x, y = (forms.unmoved(z) for z in axes.operands(*view))
            if x != y and axes.lengths(x) == axes.lengths(y) == axes.lengths(view):
                self._found[y] = other = algebra.leaf(*y)
                self._found[x] = other.renamed(axes.matched(y, x)) + base.renamed(
                    axes.matched(view, x)
                )
        return linear.squares(base, view)

    def of(self, view: View) -> Series | None:
        """The series of a view, or `None` if it has none."""
        try:
            return self._of(view)
        except Wild:
            return None

    def unflip(self, view: View) -> None:
        """Notes that a view has been repaired, so that JAX follows it from there."""
        if x := self._found.get(view):
            notes = frozenset(note for note in x.notes if note.tag is not Tag.FLIPPED)
            self._found[view] = Series(x.algebra, x.terms, x.error, notes)

    def follows(self, view: View) -> bool:
        """Whether a view has been found to have a series."""
        return self._found.get(view) is not None and view not in self.hidden

    def _of(self, view: View) -> Series:
        found = self._found[view] if self._is_dependent(view) else self.plain(view)
        if found is None:
            raise self.wild[view]
        return found

    def _is_dependent(self, view: View) -> bool:
        """Whether the view has to do with the point."""
        if view not in self._found and self._depth < _DEEPEST:
            self._depth += 1
            try:
                self._found[view] = self._expanded(view)
            except Wild as error:
                self._found[view], self.wild[view] = None, type(error)
            except Hidden:
                self._found[view] = self._algebra.leaf(*view)
                self.hidden.add(view)
            self._depth -= 1
        return self._found.get(view) is not None or view in self.wild

    def _expanded(self, view: View) -> Series | None:
        builder, (node, names) = self._point.builder, view
        if node in builder.twins:
            twin = builder.twins[node], names
            return self._of(twin) if self._is_dependent(twin) else None
        step = node.step
        if node in builder.internal and not node.is_inexact:  # It is one of a repair's own tests.
            return None
        if step is None or builder.rank(node) < self._first or not (parts := axes.backward(*view)):
            return None
        xs = [functools.partial(self._renamed, *part) for part in parts]
        if axes.only_renames(step) or step.primitive is reroute_p:
            i = -1 if step.primitive is reroute_p else node.position
            return xs[i]() if self._is_dependent(parts[i][0]) else None
        if step.primitive is P.stop_gradient or not any(self._is_dependent(x) for x, _ in parts):
            return None
        if (test := self._vector_test(view, step)) is not None:
            return test
        if step.primitive is P.argmax:
            return switches.first_true(self._row(parts[0][0], step.params["axes"][0]))
        if is_nan_test(step):
            found = self._nan_test(step, parts[0][0], xs[0])
        elif axes.is_entrywise(step):
            found = self._entrywise(step, xs)
        else:
            found = linear.through(view, parts, self._of)
        found = linear.replaced(found, self._squares) if self._squares and self._side else found
        return found.signed(step)

    def _renamed(self, view: View, renames: dict[int, int]) -> Series:
        return self._of(view).renamed(renames)

    def _entrywise(self, step: Step, operands: Sequence[Lazy]) -> Series:
        point, name, first = self._point, name_of(step), step.operands[0]
        if step.primitive is P.select_n:
            return switches.selected(operands[0](), *operands[1:])
        if not self._side and name in ("mul", "div"):
            _check_defined(name, operands)
        try:
            xs = [operand() for operand in operands]
        except Undefined:
            if self._side or step.primitive not in COMPARISONS:
                raise
            return self._algebra.constant(float(name == "ne"))  # As NaN compares.
        if not first.is_inexact:
            return self._discrete(step, name, xs)
        if name == "div" and self._side:
            xs[1] = switches.divisor(point, step, xs[1])
        if name in functions.KNOWN or name in special.FORMULAS:
            switches.resolve(point, step, xs[name == "div"])
            return special.FORMULAS.get(name, functools.partial(functions.apply, name))(*xs)
        if name == "integer_pow":
            return functions.power(xs[0], step.params["y"])
        if step.primitive is vanishing_p:
            error = xs[0].lowest * step.params["order"]
            return self._algebra.constant(0).below(error or math.inf)
        is_complex = first.aval.dtype.kind == "c"
        t_is_complex = point.locus.unit == 1 and point.locus.pivots[0][0].aval.dtype.kind == "c"
        if name in ("real", "imag", "conj") and not t_is_complex:
            return linear.entrywise(name, xs[0])
        if name in ("eq", "ne") or (step.primitive in COMPARISONS and not is_complex):
            return switches.compared(point, step, name, xs[0] - xs[1])
        if (
            name == "convert_element_type"
            and isinstance(number := xs[0].number, float)
            and abs(number) < 99
        ):
            value = np.asarray(number).astype(step.results[0].aval.dtype)
            return self._algebra.constant(float(value)).like(xs[0])
        if is_complex or not all(x.is_inexact for x in (*step.operands, *step.results)):
            raise Hidden
        if name in switches.SWITCHES:
            return switches.switched(point, step, name, *xs)
        if name == "igamma" and (xs[0].number or 0) > 0 and xs[1].lowest > 0:
            return special.igamma(xs[0].number, xs[1])
        if name in special.BESSELS and xs[0].lowest > 0:
            return special.bessel(point, step, name, xs[0])
        if step.record.flat or step.record.linear is Linear.ALL:
            raise Hidden
        return special.by_derivatives(step, xs)

    def _discrete(self, step: Step, name: str, xs: list[Series]) -> Series:
        is_boolean = step.results[0].aval.dtype == bool
        if name == "convert_element_type" and not is_boolean:
            return xs[0]
        is_bitwise = name in ("and", "or", "not") and not is_boolean
        found = switches.discrete("ne" if name == "convert_element_type" else name, xs)
        if found is None or is_bitwise:
            raise Hidden
        return found

    def _row(self, view: View, axis: int) -> list[Series]:
        """The entries along an axis of stacked conditions, as in `select` and `piecewise`."""
        (node, names), step = view, view[0].step
        own = [name for name in names if name is not None and name >= 0]
        if (
            node.is_inexact
            or not isinstance(node.shape[axis], int)
            or node.shape[axis] > _LONGEST_ROW
        ):
            raise Hidden
        if (value := self._point.forms.constant(node)) is not None:
            return [self._algebra.constant(value)] * node.shape[axis]
        if node.shape[axis] == 1:
            row = [self._of(view)]
        elif step is None or not (parts := axes.backward(*view)):
            raise Hidden
        elif step.primitive is P.stack:
            row = [self._of(x) for x, _ in parts]
        elif step.primitive in (P.concatenate, P.cumsum):
            row = [entry for x, _ in parts for entry in self._row(x, axis)]
            row = list(itertools.accumulate(row)) if step.primitive is P.cumsum else row
        elif axes.only_renames(step) or step.primitive is P.convert_element_type:
            x, renames = parts[node.position]
            row = self._row(x, {new: old for old, new in renames.items()}[axis])
        else:
            raise Hidden
        if len(own) > (node.shape[axis] != 1) and any(x.number is None for x in row):
            raise Hidden
        return row

    def _vector_test(self, view: View, step: Step) -> Series | None:
        """A test of whether all the bases are zero."""
        point, algebra = self._point, self._algebra
        if (
            view[0].aval.dtype != bool
            or not self._squares
            or axes.lengths(point.forms.unmoved(view))
        ):
            return None
        found = vectors.vector_test(point.forms, view)
        if not found or found.bases != point.locus.pivots:
            return None
        value = algebra.constant(float(found.at_zero != bool(self._side)))
        if not self._side:
            return value
        if found.bound:
            count = sum(map(axes.size_of, found.bases))
            bound = found.bound * (count if isinstance(count, int) else _LONGEST_ROW)
            point.widths.append((algebra.constant(bound), algebra.factor(T)))
        point.resolved.add(step)
        return switches.flipped(value, step, is_wide=bool(found.bound))

    def _nan_test(self, step: Step, view: View, operand: Lazy) -> Series:
        passes = self._algebra.constant(float(step.primitive is P.is_finite))
        if not self._side:
            try:
                operand()
            except Wild:
                return 1 - passes
            return passes
        if not operand().tagged(Tag.SINGULAR) or self._at_point.of(view) is not None:
            raise Hidden  # The test passes at the point as it does nearby.
        return switches.flipped(passes, step).noting(Note(Tag.UNSURE))

    def plain(self, view: View, depth: int = 6) -> Series:
        """A value that does not depend on t, as a product of its factors."""
        if view not in self._plain:
            try:
                self._plain[view] = self._factored(view, depth - 1)
            except Wild:
                self._plain[view] = self._algebra.leaf(*view)
        return self._plain[view]

    def _factored(self, view: View, depth: int) -> Series:
        forms, node, step = self._point.forms, view[0], view[0].step
        if (value := forms.constant(node)) is not None:
            return self._algebra.constant(value)
        if not step or not depth or node in self._point.builder.twins:
            return self._algebra.leaf(*view)
        is_renamed = step.primitive in _LAYOUTS and axes.only_renames(step)
        is_product = step.primitive in _PRODUCTS or (
            step.primitive is P.add and forms.is_tiny(node)
        )
        if not (is_renamed or (is_product and node.is_inexact)) or not (
            parts := axes.backward(*view)
        ):
            return self._algebra.leaf(*view)
        xs = [self.plain(x, depth).renamed(renames) for x, renames in parts]
        if step.primitive is P.integer_pow:
            return functions.power(xs[0], step.params["y"])
        return xs[0] if is_renamed else functions.apply(step.primitive.name, *xs)


def _check_defined(name: str, operands: Sequence[Lazy]) -> None:
    """Tells 0 / 0 and 0 × ∞ from an infinity, which a later step may absorb."""
    values = []
    for operand in operands:
        try:
            values.append(operand().number)
        except Undefined:
            raise
        except Wild:
            values.append(math.inf)
    if values == [0, 0] if name == "div" else set(values) == {0, math.inf}:
        raise Undefined


_LAYOUTS = P.broadcast_in_dim, P.transpose, P.squeeze, P.convert_element_type
_PRODUCTS = P.neg, P.mul, P.div, P.square, P.integer_pow
