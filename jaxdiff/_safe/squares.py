"""Recognises sums of squares, and where every term of one is zero."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from jax import lax

from jaxdiff._core.compat import P
from jaxdiff._core.flat import Builder
from jaxdiff._core.ir import Node, Step, bind, made_by, on_demand
from jaxdiff._core.primitives import Kind
from jaxdiff._safe.cuts import nonzero, reroute_p

# Of non-negative operands, these are zero just where the operands that they take all are.
_TOTALS = {
    *(P.add, P.add_any, P.real, P.max, P.min, P.reduce_sum, P.reduce_max, P.reduce_min),
    *(P.cumsum, P.scatter_add, P.reduce_window_sum, P.psum_invariant),
}
_PRODUCTS = {P.mul, P.dot_general}


def rearranges(step: Step) -> bool:
    """Whether a step's results hold entries of its operands, whatever those are."""
    return step.record.moves and step.record.kind is not Kind.CHOICE and not step.record.flat


class Squares:
    """The nodes of one program that are sums of squares, perhaps weighted."""

    def __init__(self, builder: Builder, varies: Callable[[Node], bool]) -> None:
        self._builder, self._varies = builder, varies
        self._steps: dict[Node, Step] = {}
        self._witnesses: dict[Node, Node] = {}

    def __contains__(self, node: Node) -> bool:
        return node in self._steps

    def visit(self, node: Node) -> None:
        """Records a node if it is a sum of squares."""
        step = node.step
        if step is not None and (base_of(step) is not None or self._extends(step)):
            self._steps[node] = step

    def is_under_root(self, node: Node) -> bool:
        return node in self._witnesses

    def frontier(self, node: Node) -> tuple[list[Node], list[Node]]:
        """The arrays that are squared on the way to a sum, and the others that it is made from."""
        bases: dict[Node, None] = {}
        others: dict[Node, None] = {}
        pending = [node]
        for x in pending:
            step = self._steps.get(x)
            if step is None:
                others[x] = None
            elif base := base_of(step):
                bases[base] = None
                factors = (z for y in step.operands for z in (_weight(y, base) or y,))
                others |= dict.fromkeys(
                    z for z in factors if z is not base and not made_by(z, P.conj)
                )
            else:
                pending += [z for z in step.operands if z not in pending]
        return list(bases), [x for x in others if x not in bases]

    def witness(self, node: Node) -> Node:
        """Where some term of the sum is not zero, before any of them can underflow."""
        return on_demand(node, self._witnesses, self._terms, self._find_witness)

    def _extends(self, step: Step) -> bool:
        terms = [node for node in step.operands if node.is_inexact]
        if step.primitive is P.div:
            return step.operands[0] in self
        if step.primitive is reroute_p:
            return step.operands[1] in self
        if step.primitive in (P.add, P.add_any):  # Such as an epsilon, which leaves no kink.
            return any(x in self for x in terms) and all(
                x in self or (not self._varies(x) and not x.scalar) for x in terms
            )
        return (step.primitive in _TOTALS | _PRODUCTS or rearranges(step)) and any(
            x in self for x in terms
        )

    def _terms(self, node: Node) -> Sequence[Node]:
        step = self._steps[node]
        return () if base_of(step) is not None else [x for x in step.operands if x in self]

    def _find_witness(self, node: Node) -> None:
        step, builder = self._steps[node], self._builder
        base = base_of(step)
        if base is not None and step.primitive not in _PRODUCTS:
            self._witnesses[node] = builder.call(nonzero, base)
        else:
            operands = [self._operand(step, x, base) for x in step.operands]
            any_term = functools.partial(_any_term, step, node.position)
            self._witnesses[node] = builder.call(any_term, *operands)

    def _operand(self, step: Step, node: Node, base: Node | None) -> Node:
        if not node.is_inexact:
            return node
        if base is None and node in self:
            return self._witnesses[node]
        if base is not None:
            weight = _weight(node, base) if step.primitive is P.mul else None
            if weight is None:
                return self._builder.call(nonzero, node)
            node = weight
        # A constant weight of zero drops its term. One with a derivative makes a true singularity.
        is_fixed = not self._varies(node) and step.primitive is not P.div
        return self._builder.call(nonzero if is_fixed else _always, node)


def base_of(step: Step) -> Node | None:
    """The operand that a step squares, or whose squares it sums, perhaps with a weight."""
    if step.squared is not None or step.primitive is not P.mul:
        return step.squared
    x, y = (x.step.operands[0] if x.step and made_by(x, P.conj) else x for x in step.operands)
    return y if _weight(x, y) is not None else x if _weight(y, x) is not None else None


def floored(step: Step | None) -> Node | None:
    """The x of `max(x, 0)`."""
    if step is None or step.primitive is not P.max:
        return None
    x, y = step.operands
    return x if y.scalar == 0 else y if x.scalar == 0 else None


def is_variance(node: Node) -> bool:
    """Whether it is a mean of squares less the square of the mean, which rounding may sink."""
    difference = made_by(node, P.sub)
    square = difference and difference.operands[1].step
    if not difference or not square or not square.squared:
        return False
    first, second = _mean(square.squared), _mean(difference.operands[0])
    if not first or not second or first[1:] != second[1:]:
        return False
    return second[0].step is not None and second[0].step.squared is first[0]


def _mean(node: Node) -> tuple[Node, Any, Any] | None:
    """The array of which a node is the mean, the axes, and the shape of the result."""
    quotient = made_by(node, P.div)
    total = quotient and made_by(unmoved(quotient.operands[0]), P.reduce_sum)
    if not quotient or not total:
        return None
    x, axes = total.operands[0], total.params["axes"]
    is_mean = quotient.operands[1].scalar == math.prod(x.shape[d] for d in axes)
    return (x, axes, node.shape) if is_mean else None


def unmoved(node: Node) -> Node:
    """The array that a node repeats, or holds in another shape."""
    while step := made_by(node, P.broadcast_in_dim, P.reshape, P.squeeze):
        node = step.operands[0]
    return node


def _weight(node: Node, x: Node) -> Node | None:
    """The w for which `node` is w x."""
    product = made_by(node, P.mul)
    others = [other for other in product.operands if other is not x] if product else []
    return others[0] if len(others) == 1 else None


def _any_term(step: Step, position: int, *operands: Any) -> Any:
    """The witness of a result, from those of the operands. Unlike floats, booleans fuse."""
    if step.primitive in (P.reduce_sum, P.reduce_max) and step.params.get("out_sharding") is None:
        return lax.reduce_or(operands[0], step.params["axes"])
    if step.primitive in (P.add, P.add_any, P.max):
        return lax.bitwise_or(*operands)
    if step.primitive in (P.mul, P.div, P.min):
        return lax.bitwise_and(*operands)
    if step.primitive in (P.real, P.convert_element_type, reroute_p):
        return operands[-1]
    pairs = zip(step.operands, operands, strict=True)
    counts = [lax.convert_element_type(x, node.aval.dtype) for node, x in pairs]
    return nonzero(bind(step, counts)[position])


def _always(x: Any) -> Any:
    return lax.full_like(x, True, bool)
