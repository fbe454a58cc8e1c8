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

if TYPE_CHECKING:
    from jaxdiff._safe.kinks import KinkBuilder


class Root(NamedTuple):
    """Two arrays of a value's own type. At a kink, the value is scale √radicand."""

    radicand: Node  # Exactly 0 at a kink, and 1 elsewhere.
    scale: Node


class Roots:
    """The nodes of one program that are roots with a kink, perhaps moved or scaled."""

    def __init__(self, builder: "KinkBuilder") -> None:
        self._builder = builder
        # How to make each one's `Root`, or `None` if that follows from its operands.
        self._makers: dict[Node, Callable[[], Root] | None] = {}
        self._roots: dict[Node, Root] = {}

    def __contains__(self, node: Node) -> bool:
        return node in self._makers

    def add(self, node: Node, make: Callable[[], Root]) -> None:
        self._makers.setdefault(node, make)

    def visit(self, node: Node) -> Node:
        """Notes a node that is a root. For the square of one, returns a better node."""
        step, call = node.step, self._builder.call
        if step is None or not any(x in self for x in step.operands):
            return node
        first, *others = step.operands
        if is_square(step) and first in self:
            root = self.of(first)
            return call(_squared_at_kinks, node, *root, root.scale)
        if step.name == "dot_general" and base_of(step) is first is others[0]:
            return call(functools.partial(_plus_kinks, step.eqn), node, *self.of(first))
        if step.name == "mul" and first in self and others[0] in self:
            a, b = self.of(first), self.of(others[0])
            if a.radicand is b.radicand:
                return call(_squared_at_kinks, node, *a, b.scale)
        if step.name in ("mul", "neg", *MOVES) or (step.name == "div" and first in self):
            self._makers.setdefault(node, None)
        return node

    def of(self, node: Node) -> Root:
        """The root that `node` is. Any other node counts as one without kinks."""
        if node not in self:
            return Root(*[self._builder.call(ones_like, node)] * 2)
        return on_demand(node, self._roots, self._sources, self._find)

    def through_bodies(self, eqn: core.JaxprEqn, operands: list[Node]) -> list[Node]:
        """Adds a step with bodies, and the `Root` of each root that enters or leaves them."""
        consts, carries = _compat.scan_layout(eqn) if eqn.primitive.name == "scan" else (0, 0)
        carried = range(consts, consts + carries)
        entering = [i for i, x in enumerate(operands) if x in self and i not in carried]
        step = Step(eqn, eqn.primitive.name, list(operands))
        for i in entering:
            parts: Any = self.of(operands[i])
            if i < consts:  # A further operand of a `scan` can only be a sequence.
                repeated = functools.partial(lax.broadcast, sizes=(eqn.params["length"],))
                parts = [self._builder.call(repeated, part) for part in parts]
            step.operands += parts

        built = []
        for scope, inputs in bodies(eqn, operands):
            builder, extra = self._builder.fresh(), []
            for root in (inputs[i - len(operands)] for i in entering):
                extra += [input_like(None, root.aval), input_like(None, root.aval)]
                builder.roots.add(root, functools.partial(Root, *extra[-2:]))
            built.append((builder, [*inputs, *extra], builder.inline(scope, inputs)))

        count = len(eqn.outvars)
        leaving = [i for i in range(carries, count) if any(ys[i] in b.roots for b, _, ys in built)]
        for builder, inputs, outputs in built:
            extra = [part for i in leaving for part in builder.roots.of(outputs[i])]
            step.bodies.append(builder.finish(inputs, [*outputs, *extra]))
        avals = [var.aval for var in eqn.outvars]
        results = self._builder.append(step, avals + [avals[i] for i in sorted(2 * leaving)])
        for i, *parts in zip(leaving, results[count::2], results[count + 1 :: 2], strict=True):
            self.add(results[i], functools.partial(Root, *parts))
        return results[:count]

    def _sources(self, node: Node) -> list[Node]:
        if self._makers[node] is not None or node.step is None:
            return []
        return [x for x in node.step.operands if x in self]

    def _find(self, node: Node) -> None:
        make = self._makers[node]
        self._roots[node] = self._derived(node) if make is None else make()

    def _derived(self, node: Node) -> Root:
        builder, step = self._builder, node.step
        assert step is not None
        if step.name in MOVES:
            roots = [self.of(x) if x.is_inexact else (x, x) for x in step.operands]
            moved = (builder.add(step.eqn, list(parts)) for parts in zip(*roots, strict=True))
            radicand, scale = (results[step.results.index(node)] for results in moved)
            return Root(radicand, scale)
        x, *others = step.operands if step.operands[0] in self else step.operands[::-1]
        radicand, scale = self.of(x)
        scale = builder.call(getattr(lax, step.name), scale, *others)
        if step.name == "mul" and others[0] in self:  # Either factor can be at its kink.
            other = self.of(others[0])
            scale = builder.call(_at_kinks, builder.call(lax.mul, other.scale, x), radicand, scale)
            radicand = builder.call(lax.mul, radicand, other.radicand)
        return Root(builder.call(_stretched, radicand, node), scale)


def ones_like(x: Any) -> Any:
    return lax.full_like(x, 1)


def _stretched(x: Any, like: Any) -> Any:
    return x if x.shape == like.shape else lax.mul(x, ones_like(like))


def _at_kinks(elsewhere: Any, radicand: Any, value: Any) -> Any:
    is_kink = lax.eq(_stretched(radicand, elsewhere), lax.full_like(radicand, 0, shape=()))
    return lax.select(is_kink, _stretched(value, elsewhere), elsewhere)


def _squared_at_kinks(value: Any, radicand: Any, *scales: Any) -> Any:
    return _at_kinks(value, radicand, functools.reduce(lax.mul, scales, radicand))


def _plus_kinks(eqn: core.JaxprEqn, value: Any, radicand: Any, scale: Any) -> Any:
    """Roots have zero derivatives at their kinks, so an inner product lacks just those terms."""
    terms = _squared_at_kinks(lax.full_like(radicand, 0), radicand, scale, scale)
    return lax.add(value, bind(eqn, [terms, ones_like(terms)])[0])
