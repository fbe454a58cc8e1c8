"""Gives the root of a sum of squares zero derivatives where every term is zero.

The zero is written as `0 * s`, which discards nothing: a singularity before or after the root still
shows. A sum that merely underflowed is no kink, and stays non-finite.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jax import lax
from jax.extend import core

from jaxdiff._safe.build import Builder
from jaxdiff._safe.cuts import nonzero
from jaxdiff._safe.program import Node
from jaxdiff._safe.roots import Root, Roots, ones_like
from jaxdiff._safe.squares import Squares
from jaxdiff._safe.traits import is_library_function


class KinkBuilder(Builder):
    """A builder that rewrites kinks, and the squares of kinks, as it meets them."""

    def __init__(self) -> None:
        super().__init__()
        self.squares, self.roots = Squares(self), Roots(self)

    def fresh(self) -> "KinkBuilder":
        return KinkBuilder()

    def apply(self, eqn: core.JaxprEqn, operands: list[Node]) -> list[Node]:
        if eqn.primitive.name in ("remat2", "cond", "scan"):
            return self.roots.through_bodies(eqn, operands)
        return [self._rewritten(node) if node.varies else node for node in self.add(eqn, operands)]

    def called(self, eqn: core.JaxprEqn, operands: list[Node], results: list[Node]) -> list[Node]:
        # `hypot` rescales its arguments, which hides its squares and leaves it a slope of ½ at 0.
        is_hypot = eqn.params.get("name") == "hypot" and is_library_function(eqn.params["jaxpr"])
        return [self._length(results[0], operands)] if is_hypot and results[0].varies else results

    def _rewritten(self, node: Node) -> Node:
        step = node.step
        if step is None or not step.operands:
            return node
        x = step.operands[0]
        is_root = step.name == "sqrt" or (step.name == "pow" and step.operands[1].scalar == 0.5)
        if is_root and x in self.squares and x.shape == node.shape and not _is_complex(x):
            witness = self.squares.witness(x)
            is_smooth = self.call(lambda w, r: lax.bitwise_or(w, nonzero(r)), witness, node)
            return self._flattened(node, is_smooth, x, lambda: x)
        if step.name == "abs" and _is_complex(x):
            return self._length(node, [x])
        square = self.roots.visit(node)
        self.squares.visit(node, square)
        return square

    def _length(self, length: Node, parts: Sequence[Node]) -> Node:
        """The Euclidean length of `parts`, which is exactly zero only if they all are."""

        def total(like: Any, *terms: Any) -> Any:
            result = lax.full_like(like, 0)
            for x in terms:
                x = lax.convert_element_type(x.real, like.dtype)
                result = lax.add(result, lax.broadcast_to_rank(x, like.ndim))
            return result

        def square(part: Node) -> Node:
            node = self.call(lambda x: lax.mul(x, x.conj()), part)
            return self.roots.completed(node, part, part) if part in self.roots else node

        return self._flattened(
            length,
            self.call(nonzero, length),
            self.call(total, length, *parts),
            lambda: self.call(total, length, *map(square, parts)),
        )

    def _flattened(
        self, root: Node, is_smooth: Node, argument: Node, radicand: Callable[[], Node]
    ) -> Node:
        def flatten(is_smooth: Any, root: Any, argument: Any) -> Any:
            flat = lax.mul(argument, lax.full_like(argument, 0, shape=()))
            return lax.select(is_smooth, root, lax.abs(flat))

        def make() -> Root:
            marked = self.call(lambda p, s: lax.select(p, ones_like(s), s), is_smooth, radicand())
            return Root(marked, self.call(ones_like, marked))

        node = self.call(flatten, is_smooth, root, argument)
        self.roots.add(node, make)
        return node


def _is_complex(node: Node) -> bool:
    return node.aval.dtype.kind == "c"
