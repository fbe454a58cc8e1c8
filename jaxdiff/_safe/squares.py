"""Recognises sums of squares, and where every term of one is zero."""

import functools
from collections.abc import Sequence
from typing import Any

from jax import lax

from jaxdiff._core.evaluate import bind
from jaxdiff._safe.build import Builder
from jaxdiff._safe.cuts import nonzero
from jaxdiff._safe.program import Node, Step, on_demand
from jaxdiff._safe.traits import MOVES

# Of non-negative operands, these are zero just where the operands that they take all are.
_TOTALS = {
    *MOVES,
    *("add", "add_any", "real", "max", "min", "reduce_sum", "reduce_max", "reduce_min"),
    *("cumsum", "scatter-add", "reduce_window_sum", "psum_invariant"),
}
_PRODUCTS = {"mul", "dot_general"}


class Squares:
    """The nodes of one program that are sums of squares, perhaps weighted."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._steps: dict[Node, Step] = {}
        self._positions: dict[Node, int] = {}
        self._witnesses: dict[Node, Node] = {}

    def __contains__(self, node: Node) -> bool:
        return node in self._steps

    def visit(self, node: Node, alias: Node) -> None:
        """Records `alias`, which has the value of `node`, if that is a sum of squares."""
        step = node.step
        if step is not None and (base_of(step) is not None or self._extends(step)):
            self._steps[alias] = step
            self._positions[alias] = step.results.index(node)

    def witness(self, node: Node) -> Node:
        """Where some term of the sum is not zero, before any of them can underflow."""
        return on_demand(node, self._witnesses, self._terms, self._find_witness)

    def _extends(self, step: Step) -> bool:
        terms = [node for node in step.operands if node.is_inexact]
        if step.name == "div":
            return step.operands[0] in self
        if step.name in ("add", "add_any"):  # Such as an epsilon, which leaves no kink.
            return any(x in self for x in terms) and all(
                x in self or (not x.varies and not x.scalar) for x in terms
            )
        return step.name in _TOTALS | _PRODUCTS and any(x in self for x in terms)

    def _terms(self, node: Node) -> Sequence[Node]:
        step = self._steps[node]
        return () if base_of(step) is not None else [x for x in step.operands if x in self]

    def _find_witness(self, node: Node) -> None:
        step, builder = self._steps[node], self._builder
        base = base_of(step)
        if base is not None and step.name not in _PRODUCTS:
            self._witnesses[node] = builder.call(nonzero, base)
        else:
            operands = [self._operand(step, x, base) for x in step.operands]
            any_term = functools.partial(_any_term, step, self._positions[node])
            self._witnesses[node] = builder.call(any_term, *operands)

    def _operand(self, step: Step, node: Node, base: Node | None) -> Node:
        if not node.is_inexact:
            return node
        if base is None and node in self:
            return self._witnesses[node]
        if base is not None:
            weight = _weight(node, base) if step.name == "mul" else None
            if weight is None:
                return self._builder.call(nonzero, node)
            node = weight
        # A constant weight of zero drops its term. One with a derivative makes a true singularity.
        is_fixed = not node.varies and step.name != "div"
        return self._builder.call(nonzero if is_fixed else _always, node)


def base_of(step: Step) -> Node | None:
    """The operand that a step squares, or whose squares it sums."""
    if is_square(step):
        return step.operands[0]
    if step.name not in _PRODUCTS:
        return None
    x, y = map(_unconjugated, step.operands)
    if step.name == "dot_general":
        return x if x is y and is_inner_product(step) else None
    if x is y:
        return x
    return y if _weight(x, y) is not None else x if _weight(y, x) is not None else None


def is_inner_product(step: Step) -> bool:
    """Whether a step pairs each entry of one operand with the same entry of the other."""
    if step.name != "dot_general":
        return False
    (left, right), (left_batch, right_batch) = step.params["dimension_numbers"]
    is_aligned = tuple(left) == tuple(right) and tuple(left_batch) == tuple(right_batch)
    return is_aligned and len(step.results[0].shape) == len(left_batch)


def is_square(step: Step) -> bool:
    """Whether a step raises its first operand to the power 2."""
    if step.name == "pow":
        return step.operands[1].scalar == 2
    return step.name == "square" or (step.name == "integer_pow" and step.params["y"] == 2)


def _weight(node: Node, x: Node) -> Node | None:
    """The w for which `node` is w x."""
    if node.step is None or node.step.name != "mul":
        return None
    others = [other for other in node.step.operands if other is not x]
    return others[0] if len(others) == 1 else None


def _unconjugated(node: Node) -> Node:
    return node.step.operands[0] if node.step is not None and node.step.name == "conj" else node


def _any_term(step: Step, position: int, *operands: Any) -> Any:
    """The witness of a result, from those of the operands. Unlike floats, booleans fuse."""
    if step.name in ("reduce_sum", "reduce_max") and step.params.get("out_sharding") is None:
        return lax.reduce_or(operands[0], step.params["axes"])
    if step.name in ("add", "add_any", "max"):
        return lax.bitwise_or(*operands)
    if step.name in ("mul", "div", "min"):
        return lax.bitwise_and(*operands)
    if step.name in ("real", "convert_element_type"):
        return operands[0]
    pairs = zip(step.operands, operands, strict=True)
    counts = [lax.convert_element_type(x, node.aval.dtype) for node, x in pairs]
    return nonzero(bind(step.eqn, counts)[position])


def _always(x: Any) -> Any:
    return lax.full_like(x, True, bool)
