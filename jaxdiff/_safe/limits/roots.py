"""What becomes of a kink where its series must stop.

A plain multiple of a root is carried on: through a step that moves entries, or into or out of a
loop or a branch. Any other is flat from there, which is right for first derivatives and for sums.
But something later may square it, so a second derivative that it could spoil is NaN.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdiff._core import control
from jaxdiff._core.ir import Node, Step, bind, replaced
from jaxdiff._core.primitives import Kind, Linear
from jaxdiff._rule.refusal import with_unknown_curvature
from jaxdiff._safe.cuts import reroute
from jaxdiff._safe.kinks import KinkBuilder
from jaxdiff._safe.limits import axes
from jaxdiff._safe.limits.axes import View
from jaxdiff._safe.limits.emit import Arrays, cast, laid, placed, spread
from jaxdiff._safe.limits.forms import Forms
from jaxdiff._safe.limits.functions import power
from jaxdiff._safe.limits.region import End
from jaxdiff._safe.limits.repair import ULPS, Repair
from jaxdiff._safe.limits.series import REGULAR, Grade, Series
from jaxdiff._sharding import vary_alike

_ROOT = Grade(1, 0.5, 0)


class Root(NamedTuple):
    """Arrays of a value's own type. Where `t` is zero, the value is `factor` √t.

    Attributes:
        zero: Zeros, whose second derivative is NaN where t moves.
    """

    t: Node
    zero: Node
    factor: Node | float

    @property
    def nodes(self) -> list[Node]:
        return [x for x in self if isinstance(x, Node)]

    def like(self, nodes: Sequence[Node]) -> "Root":
        return Root(*nodes, *self[len(nodes) :])  # type: ignore[arg-type]

    def series(self, view: View, t: Series) -> Series:
        factor = self.factor
        scale = t.algebra.leaf(factor, view[1]) if isinstance(factor, Node) else factor
        return (power(t, 0.5) * scale).signed(view[0].step)


class Roots:
    """The kinks that leave the regions of one program.

    Args:
        forms: Its values.
        follow: Deals with a root that has arrived at a view.
    """

    def __init__(self, forms: Forms, follow: Callable[[View, Root], None]) -> None:
        self._forms, self._builder, self._follow = forms, forms.builder, follow
        self.has_jump = False  # Whether a guard leaves one in an output.
        self.leaving: list[tuple[int, Root]] = []  # With its position among the outputs.

    def arrive(self, node: Node, root: Root) -> None:
        self._forms.roots.add(node)
        self._follow(axes.whole(self._builder.current(node)), root)

    def _probe(self, total: View) -> View:
        """Zeros like a sum of squares, whose second derivative is NaN where a zero term moves."""
        squares = self._builder.squares
        bases, others = squares.frontier(total[0])
        add_up = self._builder.between([*bases, *others], [total[0]])

        def zeros(*values: Any) -> Any:
            xs, rest = values[: len(bases)], lax.stop_gradient(values[len(bases) :])
            marked = [with_unknown_curvature(jnp.zeros_like(x), x, _moves, x == 0) for x in xs]
            ones = [jnp.ones_like(x) for x in lax.stop_gradient(xs)]
            return jax.jvp(lambda *xs: add_up(*xs, *rest)[0], ones, marked)[1]

        return self._builder.call(zeros, *bases, *others), total[1]

    def let_go(
        self, repair: Repair, end: End, node: Node, origin: Root | View
    ) -> tuple[Node, Callable[[], None]]:
        """Returns what `node` becomes at an end, and what carries its root on once it has."""
        builder, (old, names), verdict = self._builder, end.view, end.verdict
        outputs = [i for i, y in enumerate(builder.outputs) if y is old]
        scale = _scale(builder, verdict)
        users = [step for step in end.users or () if scale and _can_carry(step, old)]
        exits = [i for i in outputs if scale and i in builder.exits]
        is_curved = self._is_curved(old, [step for step in end.users or () if step not in users])
        is_curved |= (builder.is_inner or builder.is_part) and exits != outputs
        cs = list(verdict.kinks.values())
        # Two roots may vanish together, and their product is then a square.
        leaves = sorted(frozenset().union(*(c.leaves for c in cs)), key=builder.rank)
        before = list(map(self._forms.roots_before, leaves))
        others = [x for roots in before for x in roots or ()]
        is_rough = bool(others) or None in before
        if not (is_curved or is_rough or users or exits):
            return node, lambda: None
        zero, zero_names = (
            axes.whole(origin.zero) if isinstance(origin, Root) else self._probe(origin)
        )

        def marked(arrays: Arrays, at: Any, kink: Any, y: Any, zero: Any, *roots: Any) -> list[Any]:
            where, zero = placed(at, repair.names, names), laid(zero, zero_names, names)
            size = sum(arrays.size(c, names) for c in cs)
            is_double = jnp.array([None in before, *((x == 0).any() for x in roots)]).any()
            if not is_curved:
                where &= (size == 0) & is_double
            elif not any(c.lowest for c in cs):
                kept = sum(abs(arrays.of(c, names)) for c in cs)
                where &= (kept > ULPS * cs[0].algebra.eps * size) | is_double
            return [reroute(y, y + jnp.where(where, zero, 0).astype(y.dtype))]

        def parts(arrays: Arrays, at: Any, kink: Any, y: Any, zero: Any) -> list[Any]:
            assert scale is not None
            where = placed(kink, repair.names, names)
            where &= arrays.of(verdict.limit, names) == 0
            t = jnp.where(where, placed(*arrays.t, names), 1)
            found = [
                reroute(jnp.where(where, jnp.zeros_like(t), 1), t),
                laid(zero, zero_names, names),
            ]
            found += [arrays.of(scale, names)] * (scale.number is None)
            return vary_alike(y, *(spread(cast(x, y.dtype), y) for x in found))[1:]

        new = repair.emit(1, [node, zero, *others], marked)[0] if is_curved or is_rough else node
        if not (users or exits):
            return new, lambda: None
        assert scale is not None
        root = Root(old, old, scale.number).like(repair.emit(1, [old, zero], parts))
        self.leaving += [(i, root) for i in exits]

        def carry_on() -> None:
            for step in users:
                chosen = [x is new for x in step.operands]
                (self._let_in if step.control else self._move)(step, chosen, root)

        return new, carry_on

    def _move(self, step: Step, chosen: Sequence[bool], root: Root) -> None:
        floats = [x.is_inexact for x in step.operands]

        def moved(fill: float, part: Any, *operands: Any) -> list[Any]:
            """Takes from the part the entries that the step takes from its operands."""
            parts = [
                part if c else jnp.full_like(x, fill) for c, x in zip(chosen, operands, strict=True)
            ]

            def apply(*xs: Any) -> list[Any]:
                return [
                    y
                    for y in bind(step, replaced(operands, floats, xs))
                    if jnp.issubdtype(y.dtype, jnp.inexact)
                ]

            parts = list(compress(parts, floats))
            if step.record.kind is not Kind.CHOICE:
                return apply(*parts)
            return jax.jvp(apply, list(compress(lax.stop_gradient(operands), floats)), parts)[1]

        pairs = zip((1, 0, 0), root.nodes, strict=False)
        found = [
            self._builder.call_many(functools.partial(moved, fill), x, *step.operands)
            for fill, x in pairs
        ]
        for y, *nodes in zip((y for y in step.results if y.is_inexact), *found, strict=True):
            self.arrive(y, root.like(nodes))

    def _let_in(self, step: Step, chosen: Sequence[bool], root: Root) -> None:
        for i in compress(range(len(chosen)), chosen):
            for inner, node, inputs in self._builder.pass_in(step, i, root.nodes):
                inner.roots.arrive(node, root.like(inputs))
                inner.refresh()
        self.let_out(step)

    def let_out(self, step: Step) -> None:
        """Takes over the roots that have reached the outputs of a step's programs."""
        for inner in self._builder.inner.get(step, ()):
            leaving = inner.roots.leaving
            while leaving and not self._builder.is_spelled_out(step):
                i, root = leaving.pop(0)
                nodes = self._builder.pass_out(step, inner, i, root.nodes, (1, 0, 0))
                self.arrive(step.results[i], root.like(nodes))

    def _is_curved(self, node: Node, users: Sequence[Step]) -> bool:
        """Whether anything but sums and choices lies between a node and the outputs."""
        builder, pending, seen = self._builder, [(node, step) for step in users], {node}
        while pending:
            x, step = pending.pop()
            record, is_first = step.record, step.operands[0] is x
            others = [z for z in step.operands if z is not x]
            is_factor = record.linear is Linear.EACH or (record.linear is Linear.FIRST and is_first)
            is_factor &= len(others) == len(step.operands) - 1 and not any(
                map(self._forms.is_rough, others)
            )
            results = [y for y in step.results if builder.varies(y) and y not in seen]
            if results and not (
                record.linear is Linear.ALL
                or record.picks
                or record.kind is Kind.CHOICE
                or is_factor
            ):
                return True
            if (builder.is_inner or builder.is_part) and any(y in builder.outputs for y in results):
                return True
            seen.update(results)
            pending += [(y, user) for y in results for user in builder.users(y)]
        return False


def _scale(builder: KinkBuilder, verdict: Any) -> Series | None:
    """The c of a value that is c √t wherever it is zero."""
    series = verdict.series
    is_plain = series.error == float("inf") and verdict.grades.keys() - {REGULAR} == {_ROOT}
    is_fixed = not verdict.limit.number and not any(map(builder.varies, verdict.limit.leaves))
    return (
        verdict.grades[_ROOT]
        if is_plain and is_fixed and (verdict.agrees or verdict.is_floored)
        else None
    )


def _can_carry(step: Step, node: Node) -> bool:
    if isinstance(step.control, control.Scan | control.Cond | control.Checkpoint):
        return all(
            x is not node for x in step.operands[step.layout.carry.start : step.layout.carry.stop]
        )
    return (
        node.aval.dtype.kind != "c"
        and step.record.kind is not Kind.ENTRYWISE
        and (step.record.moves or step.record.kind is Kind.CHOICE)
    )


def _moves(tangent: Any, zero: Any) -> Any:
    return zero & (tangent != 0)
