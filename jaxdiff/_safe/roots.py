"""Gives the square of a kink its true derivatives, which are those of the sum under the root."""

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
from jax import lax

from jaxdiff._core.compat import P
from jaxdiff._core.flat import Builder
from jaxdiff._core.ir import Node, Step, bind, made_by, on_demand, replaced
from jaxdiff._safe.cuts import nonzero
from jaxdiff._safe.squares import rearranges

_CHOICES = {P.max, P.min, P.clamp, P.reduce_max, P.reduce_min, P.sort, P.top_k}


class Root(NamedTuple):
    """Two arrays of a value's own type. At a kink, the value is scale √radicand."""

    radicand: Node  # Exactly 0 at a kink, and of order 1 elsewhere.
    scale: Node


class Roots:
    """The nodes of one program that are roots with a kink, perhaps moved or scaled."""

    def __init__(self, builder: Builder) -> None:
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
        step = node.step
        rooted = [] if step is None else [x for x in step.operands if x in self]
        if step is None or not rooted:
            return node
        if step.primitive is not P.mul and step.squared in rooted:
            return self.completed(node, rooted[0], rooted[0])
        is_product = len(rooted) == 2 and (step.primitive is P.mul or step.is_inner_product)
        if is_product and self.of(rooted[0]).radicand is self.of(rooted[1]).radicand:
            return self.completed(node, *rooted)
        if _stays_a_root(step, rooted):
            self._makers.setdefault(node, None)
        return node

    def completed(self, product: Node, x: Node, y: Node) -> Node:
        """A product of two multiples of one root, with the term that their flat kinks leave out."""
        add_term = functools.partial(_with_missing_term, made_by(product, P.dot_general))
        return self._builder.call(add_term, product, *self.of(x), self.of(y).scale)

    def of(self, node: Node) -> Root:
        """The root that `node` is. Any other node counts as one without kinks."""
        if node not in self:
            return Root(*[self._builder.call(ones_like, node)] * 2)
        return on_demand(node, self._roots, self._sources, self._find)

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
        position = node.position
        if rearranges(step) or step.primitive in _CHOICES:
            roots = [self.of(x) if x.is_inexact else (x, x) for x in step.operands]
            radicands, scales = zip(*roots, strict=True)
            if rearranges(step):
                return Root(*(builder.add(step, [*xs])[position] for xs in (radicands, scales)))
            choose = functools.partial(_chosen, step, position)
            return Root(*(builder.call(choose, *step.operands, *xs) for xs in (radicands, scales)))

        i = int(step.operands[0] not in self)
        radicand, scale = self.of(step.operands[i])
        if step.primitive in (P.add, P.sub):  # Only a term of zero leaves a square to complete.
            radicand = builder.call(_unless_shifted, radicand, step.operands[1 - i], node)
            scale = builder.call(lax.neg, scale) if step.primitive is P.sub and i else scale
            return Root(radicand, builder.call(_stretched, scale, node))

        def scaled(i: int, part: Node, others: Sequence[Node] = step.operands) -> Node:
            return builder.add(step, [*others[:i], part, *others[i + 1 :]])[0]

        scale = scaled(i, scale)
        if step.primitive not in (P.mul, P.dot_general):
            return Root(builder.call(_stretched, radicand, node), scale)
        own = radicand
        if step.operands[i].shape != node.shape or _transposes(step):
            own = scaled(i, radicand, [builder.call(ones_like, x) for x in step.operands])
        if i == 1 or step.operands[1] not in self:
            return Root(own, scale)
        other = self.of(step.operands[1])  # Either factor can be at its kink.
        scale = builder.call(_at_kinks, scaled(1, other.scale), own, scale)
        return Root(builder.add(step, [radicand, other.radicand])[0], scale)


def _stays_a_root(step: Step, rooted: Sequence[Node]) -> bool:
    if step.primitive in (P.add, P.sub):
        return len(rooted) == 1 and not any(x.scalar for x in step.operands)
    if step.primitive is P.div:
        return step.operands[0] in rooted
    if step.primitive is P.dot_general:  # With nothing to sum, as `einsum` writes a product.
        return not step.params["dimension_numbers"][0][0]
    return step.primitive in {P.mul, P.neg, P.abs, *_CHOICES} or rearranges(step)


def _transposes(step: Step) -> bool:
    """Whether a product puts the axes of its factors in another order."""
    batches = step.params["dimension_numbers"][1] if step.primitive is P.dot_general else ()
    return any(list(axes) != list(range(len(axes))) for axes in batches)


def ones_like(x: Any) -> Any:
    return lax.full_like(x, 1)


def _chosen(step: Step, position: int, *operands_and_parts: Any) -> Any:
    """Takes from the parts the entries that a step takes from its operands."""
    n, is_moved = len(step.operands), [node.is_inexact for node in step.operands]
    operands, parts = operands_and_parts[:n], operands_and_parts[n:]
    return jax.jvp(
        lambda *xs: bind(step, replaced(operands, is_moved, xs))[position],
        [lax.stop_gradient(x) for x in compress(operands, is_moved)],
        list(compress(parts, is_moved)),
    )[1]


def _stretched(x: Any, like: Any) -> Any:
    return x if x.shape == like.shape else lax.mul(x, ones_like(like))


def _at_kinks(elsewhere: Any, radicand: Any, value: Any) -> Any:
    is_smooth = nonzero(_stretched(radicand, elsewhere))
    return lax.select(is_smooth, elsewhere, _stretched(value, elsewhere))


def _unless_shifted(radicand: Any, shift: Any, like: Any) -> Any:
    return _at_kinks(ones_like(like), shift, radicand)


def _with_missing_term(dot: Step | None, product: Any, radicand: Any, *scales: Any) -> Any:
    term = functools.reduce(lax.mul, scales, radicand)
    term = _at_kinks(lax.full_like(term, 0), radicand, term)
    return lax.add(product, term if dot is None else bind(dot, [term, ones_like(term)])[0])
