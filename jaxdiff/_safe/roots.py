"""Gives the square of a kink its true derivatives, which are those of the sum under the root."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from jax import lax
from jax.extend import core

from jaxdiff import _compat
from jaxdiff._jaxpr.evaluate import bind
from jaxdiff._safe.build import bodies, input_like
from jaxdiff._safe.program import Node, Step, on_demand
from jaxdiff._safe.squares import base_of, is_square
from jaxdiff._safe.traits import MOVES
from jaxdiff._sharding import broadcast_like

if TYPE_CHECKING:
    from jaxdiff._safe.kinks import KinkBuilder


class _Root(NamedTuple):
    """A value that is ±scale √radicand wherever `radicand` is zero. No scale stands for 1."""

    radicand: Node
    scale: Node | None = None


class Roots:
    """The nodes of one program that are roots with a kink, perhaps moved or scaled."""

    def __init__(self, builder: "KinkBuilder") -> None:
        self._builder = builder
        self._radicands: dict[Node, Callable[[], Node] | None] = {}
        self._roots: dict[Node, _Root] = {}

    def __contains__(self, node: Node) -> bool:
        return node in self._radicands

    def add(self, node: Node, radicand: Callable[[], Node]) -> None:
        self._radicands.setdefault(node, radicand)

    def visit(self, node: Node) -> Node:
        """Notes a node that is a root. For the square of one, returns a better node."""
        step = node.step
        rooted = [] if step is None else [x for x in step.operands if x in self]
        if step is None or not rooted:
            return node
        if is_square(step) and step.operands[0] in self:
            return self._builder.call(_at_kinks, node, self.square(step.operands[0]))
        if step.name == "dot_general" and base_of(step) is not None:
            square = self.square(rooted[0])
            return self._builder.call(functools.partial(_plus_kinks, step.eqn), node, square)
        if step.name == "mul" and len(rooted) == 2:
            a, b = map(self._root, rooted)
            if a.radicand is b.radicand:
                return self._builder.call(_at_kinks, node, self._scaled(*a, b.scale))
        elif step.name in ("mul", "neg", *MOVES) or (
            step.name == "div" and rooted == step.operands[:1]
        ):
            self._radicands.setdefault(node, None)
        return node

    def square(self, node: Node) -> Node:
        """A smooth stand-in for the square of `node`, wherever that stand-in is zero."""
        if node not in self:
            return self._builder.call(lambda x: lax.full_like(x, 1), node)
        root = self._root(node)
        square = self._scaled(*root, root.scale)
        if square.shape == node.shape:
            return square
        return self._builder.call(lambda s: broadcast_like(s, node.aval, range(s.ndim)), square)

    def through_bodies(self, eqn: core.JaxprEqn, operands: list[Node]) -> list[Node]:
        """Adds a step with bodies, and the square of each root that enters or leaves them."""
        consts, carries = _compat.scan_layout(eqn) if eqn.primitive.name == "scan" else (0, 0)
        entering = [i for i, x in enumerate(operands) if x in self and i >= consts + carries]
        squares = [self.square(operands[i]) for i in entering]
        built = []
        for scope, inputs in bodies(eqn, operands):
            builder = self._builder.fresh()
            roots = [inputs[i - len(operands)] for i in entering]
            extra = [input_like(None, root.aval) for root in roots]
            for root, square in zip(roots, extra, strict=True):
                builder.roots.add(root, functools.partial(lambda x: x, square))
            built.append((builder, [*inputs, *extra], builder.inline(scope, inputs)))

        count = len(eqn.outvars)
        leaving = [i for i in range(carries, count) if any(ys[i] in b.roots for b, _, ys in built)]
        step = Step(eqn, eqn.primitive.name, [*operands, *squares])
        for builder, inputs, outputs in built:
            extra = [builder.roots.square(outputs[i]) for i in leaving]
            step.bodies.append(builder.finish(inputs, [*outputs, *extra]))
        avals = [var.aval for var in eqn.outvars]
        results = self._builder.append(step, [*avals, *(avals[i] for i in leaving)])
        for i, square in zip(leaving, results[count:], strict=True):
            self.add(results[i], functools.partial(lambda x: x, square))
        return results[:count]

    def _root(self, node: Node) -> _Root:
        return on_demand(node, self._roots, self._sources, self._find_root)

    def _sources(self, node: Node) -> list[Node]:
        if self._radicands[node] is not None or node.step is None:
            return []
        return [x for x in node.step.operands if x in self]

    def _find_root(self, node: Node) -> None:
        radicand, step, builder = self._radicands[node], node.step, self._builder
        if radicand is not None:
            self._roots[node] = _Root(radicand())
            return
        assert step is not None
        if step.name in MOVES:
            operands = [self.square(x) if x.is_inexact else x for x in step.operands]
            self._roots[node] = _Root(builder.add(step.eqn, operands)[0])
            return
        (source,) = self._sources(node)
        root = self._roots[source]
        scale = root.scale or builder.call(lambda x: lax.full_like(x, 1, shape=()), source)
        others = [x for x in step.operands if x is not source]
        self._roots[node] = root._replace(
            scale=builder.call(getattr(lax, step.name), scale, *others)
        )

    def _scaled(self, node: Node, *scales: Node | None) -> Node:
        for scale in filter(None, scales):
            node = self._builder.call(lax.mul, node, scale)
        return node


def _at_kinks(value: Any, square: Any) -> Any:
    square = lax.add(square, lax.full_like(value, 0))
    return lax.select(lax.eq(square, lax.full_like(square, 0)), square, value)


def _plus_kinks(eqn: core.JaxprEqn, value: Any, square: Any) -> Any:
    """An inner product of roots has no derivative at their kinks, so theirs can be added."""
    terms = _at_kinks(lax.full_like(square, 0), square)
    return lax.add(value, bind(eqn, [terms, lax.full_like(terms, 1)])[0])
