"""What can be read off a value from the steps that make it."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxdiff._core.compat import P
from jaxdiff._core.custom import Custom
from jaxdiff._core.ir import Node, Step, made_by, on_demand
from jaxdiff._core.primitives import Kind, Linear
from jaxdiff._core.source import Author, author_of_file
from jaxdiff._safe.kinks import KinkBuilder
from jaxdiff._safe.limits import axes, functions
from jaxdiff._safe.limits.axes import View
from jaxdiff._safe.limits.series import Algebra, Hidden, Wild
from jaxdiff._safe.squares import is_variance

NARROW = 2e-5  # A guard this narrow only keeps a point out. `isclose` is half as wide.
NARROW_SQUARE = 2e-7  # The same for a guard on a square. It lets the epsilon of float32 pass.
COMPARISONS = {getattr(P, x): getattr(operator, x) for x in ("eq", "ne", "lt", "le", "gt", "ge")}
_FOLDED: dict[Any, Callable[..., Any]] = COMPARISONS | {
    P.abs: abs,
    P.max: max,
    P.min: min,
    P.is_finite: lambda x: abs(x) < math.inf,
    P.select_n: lambda which, *cases: cases[int(which)],
}
_NUMBERS = Algebra(1, 1, 0)
_DEPTH = 12


def name_of(step: Step) -> str:
    """The name of a primitive, or of a function to which JAX itself gives a rule."""
    if step.primitive is not P.custom_jvp_call:
        return step.primitive.name
    name, file, _ = step.adapter(Custom).function(step)
    return name if file and author_of_file(file) is Author.LIBRARY else ""


def is_nan_test(step: Step) -> bool:
    return step.primitive is P.is_finite or (step.primitive is P.ne and len({*step.operands}) == 1)


class Forms:
    """Answers questions about the values of one program.

    Attributes:
        roots: The values that are roots although no step of this program takes one.
    """

    def __init__(self, builder: KinkBuilder) -> None:
        self.builder = builder
        self.roots: set[Node] = set()
        self._constants: dict[Node, Any] = {}
        self._rough: dict[Node, tuple[Node, ...] | None] = {}

    def varies(self, node: Node) -> bool:
        """Whether it matters how the program behaves near this value."""
        if self.builder.repairs_values:
            return node.is_inexact and self.constant(node) is None
        return self.builder.varies(node)

    def constant(self, node: Node, depth: int = _DEPTH) -> Any:
        """The number that every entry holds, if that can be told."""
        if node.step is None:
            return _as_number(node.scalar)
        if not depth or self.builder.varies(node):
            return None
        if node not in self._constants:
            try:
                self._constants[node] = _as_number(self._folded(node.step, node, depth - 1))
            except (Wild, Hidden, TypeError):  # Complex numbers have no order.
                self._constants[node] = None
        return self._constants[node]

    def _folded(self, step: Step, node: Node, depth: int) -> Any:
        if step.primitive is P.convert_element_type:
            return _cast(self.constant(step.operands[0], depth), node)
        if axes.only_renames(step):
            return self.constant(step.operands[node.position], depth)
        name = step.primitive.name.removeprefix("integer_")
        is_formula = node.is_inexact and name in functions.KNOWN
        if not (is_formula or step.primitive in _FOLDED):
            return None
        values = [self.constant(x, depth) for x in step.operands]
        values += [float(step.params["y"])] if step.primitive is P.integer_pow else []
        if None in values:
            return None
        if is_formula:
            return functions.apply(name, *map(_NUMBERS.constant, values)).number
        return _FOLDED[step.primitive](*values)

    def is_tiny(self, node: Node, depth: int = 4) -> bool:
        """Whether it is a tolerance: a sum of tiny multiples."""
        value, step = self.constant(node), node.step
        if value is not None or step is None or not depth:
            return value is not None and abs(value) <= NARROW
        tiny = (self.is_tiny(x, depth - 1) for x in step.operands)
        is_sum = step.primitive is P.add or axes.only_renames(step)
        return all(tiny) if is_sum else step.primitive is P.mul and any(tiny)

    def unmoved(self, x: View) -> View:
        """The array that x repeats, or holds in another layout."""
        while (step := x[0].step) and axes.only_renames(step) and x[0] not in self.builder.twins:
            x = axes.operands(*x)[x[0].position]
        return x

    def affine(self, x: View, spelled_out: bool = True) -> tuple[View, float, float]:
        """The y, a and b of x = a y + b. `spelled_out` lets it pass from a node to its twin."""
        scale, shift = 1.0, 0.0
        while True:
            x = self.unmoved(x)
            if spelled_out and x[0] in self.builder.twins:
                x = self.builder.twins[x[0]], x[1]
                continue
            step = made_by(x[0], P.neg, P.add, P.sub, P.mul, P.div)
            if step is None:
                return x, scale, shift
            values = [*map(self.constant, step.operands), -1.0]  # A negation is a product.
            i = int(values[0] is not None)
            c, is_sum = values[1 - i], step.primitive in (P.add, P.sub)
            is_factor = c and not (step.primitive is P.div and i)
            if (
                not isinstance(c, float)
                or not math.isfinite(c)
                or not (is_sum or is_factor)
                or None not in values
            ):
                return x, scale, shift
            if is_sum:
                signs = (1, -1 if step.primitive is P.sub else 1)
                scale, shift = scale * signs[i], shift + scale * signs[1 - i] * c
            else:
                scale = scale / c if step.primitive is P.div else scale * c
            x = axes.operands(*x)[i]

    def is_rough(self, node: Node) -> bool:
        """Whether a root leads to a value, which may then be zero without being smooth."""
        return self.roots_before(node) != ()

    def roots_before(self, node: Node) -> tuple[Node, ...] | None:
        """The roots that lead to a value, unless they are many."""

        def needs(x: Node) -> Sequence[Node]:
            return x.step.operands if x.step and self.builder.varies(x) else ()

        def find(x: Node) -> None:
            is_root = (
                x in self.builder.twins or x in self.roots or made_by(x, P.sqrt, P.pow, P.cbrt)
            )
            each = [
                (x,) * bool(is_root and self.builder.varies(x)),
                *map(self._rough.get, needs(x)),
            ]
            found = tuple(dict.fromkeys(root for roots in each for root in roots or ()))
            self._rough[x] = None if None in each or len(found) > _DEPTH else found

        return on_demand(node, self._rough, needs, find)

    def sources(self, node: Node, depth: int = 8) -> set[Node]:
        """A value, and those from which it may have its zeros. The terms of a sum are not."""
        step = node.step
        if step is None or not depth or not _keeps_zero(step):
            return {node}
        varying = list(filter(self.varies, step.operands[: 1 if step.primitive is P.div else None]))
        is_sum = step.primitive in (P.add, P.sub) and 0 not in map(self.constant, step.operands)
        return {node}.union(*(self.sources(x, depth - 1) for x in varying if not is_sum))

    def vanishes(self, node: Node, zeros: set[Node], depth: int = 8) -> bool:
        """Whether a value is zero whenever those are."""
        step = node.step
        if node in zeros or self.constant(node) == 0:
            return True
        if step is None or not depth or not _keeps_zero(step) or not self.varies(node):
            return False
        floats = [x for x in step.operands if x.is_inexact]
        found = (self.vanishes(x, zeros, depth - 1) for x in floats)
        if step.record.linear in (Linear.EACH, Linear.FIRST):
            return any(found) if step.record.linear is Linear.EACH else next(found)
        return all(found)

    def divisors(self, node: Node, depth: int = 5) -> set[Node]:
        """What has been divided by, shortly before a value."""
        step = node.step
        if step is None or not depth or not self.varies(node):
            return set()
        own = step.operands[1:] if step.primitive is P.div else ()
        return set(own).union(*(self.divisors(x, depth - 1) for x in step.operands))

    def is_distance(self, x: View) -> bool:
        """Whether it is |a|² + |b|² - 2 a·b or a variance, negative only by rounding."""
        pending, signs = [(x, 1.0)], set()
        if not made_by(x[0], P.add, P.sub) or is_variance(x[0]):
            return is_variance(x[0])
        for view, weight in itertools.islice(pending, 9):
            y, scale, _ = self.affine(view)
            weight, is_squares = weight * scale, y[0] in self.builder.squares
            if not is_squares and (step := made_by(y[0], P.add, P.sub)):
                weights = weight, -weight if step.primitive is P.sub else weight
                pending += zip(axes.operands(*y), weights, strict=True)
            elif is_squares or weight < 0 or self.varies(y[0]):
                is_product = made_by(y[0], P.dot_general, P.reduce_sum) and not is_squares
                signs.add((weight > 0, "squares" if is_squares else bool(is_product)))
        return signs == {(True, "squares"), (False, True)}

    def leads_to(self, starts: set[Node], nodes: set[Node]) -> bool:
        """Whether any of `nodes` has a derivative in any of `starts`."""
        builder, pending, seen = self.builder, list(nodes), set(nodes)
        first = min(map(builder.rank, starts))
        while pending:
            node = pending.pop()
            if node in starts:
                return True
            if node.step and builder.rank(node) >= first and builder.varies(node):
                pending += [x for x in node.step.operands if x not in seen]
                seen.update(node.step.operands)
        return False


def _keeps_zero(step: Step) -> bool:
    is_linear = step.record.linear in (Linear.ALL, Linear.EACH, Linear.FIRST)
    return is_linear or (
        step.record.kind is Kind.ENTRYWISE and step.record.keeps_zero and len(step.operands) == 1
    )


def _cast(value: Any, result: Node) -> Any:
    """What a cast leaves of a number. Single precision counts as exact."""
    dtype = result.aval.dtype
    if value is None or (isinstance(value, complex) and dtype.kind != "c"):
        return None
    if result.is_inexact and dtype.itemsize >= 4:
        return value
    with np.errstate(all="ignore"):
        cast = np.asarray(value).astype(dtype).item()
    return cast if result.is_inexact or dtype.kind == "b" or cast == value else None


def _as_number(value: Any) -> Any:
    return value if value is None or isinstance(value, complex) else float(value)
