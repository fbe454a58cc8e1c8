"""Gives the root of a sum of squares zero derivatives where every term is zero.

The zero is written as `0 * s`, which discards nothing: a singularity before or after the root still
shows. A sum that merely underflowed is no kink, and stays non-finite.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax import lax

from jaxdiff._core import compat, control
from jaxdiff._core.compat import P
from jaxdiff._core.flat import Builder, is_library_call
from jaxdiff._core.ir import Node, Step, made_by
from jaxdiff._safe.cuts import nonzero, reroute
from jaxdiff._safe.rewrite import Rewriter
from jaxdiff._safe.roots import Root, Roots, ones_like
from jaxdiff._safe.squares import Squares
from jaxdiff._safe.values import Values


class KinkBuilder(Rewriter):
    """A builder that rewrites kinks, and the squares of kinks, as it meets them."""

    def __init__(self, parent: Builder | None = None) -> None:
        super().__init__(parent)
        self.squares, self.roots = Squares(self, self.varies), Roots(self)

    def apply(self, step: Step, operands: list[Node]) -> list[Node]:
        if isinstance(step.control, control.Checkpoint | control.Cond | control.Scan):
            return self._through_bodies(step, operands)
        return [self._rewritten(y) if self.varies(y) else y for y in self.add(step, operands)]

    def called(self, step: Step, operands: list[Node], results: list[Node]) -> list[Node]:
        super().called(step, operands, results)
        # `hypot` rescales its arguments, which hides its squares and leaves it a slope of ½ at 0.
        is_hypot = step.params.get("name") == compat.HYPOT and is_library_call(step)
        return (
            [self._length(results[0], operands)]
            if is_hypot and self.varies(results[0])
            else results
        )

    def _through_bodies(self, step: Step, operands: list[Node]) -> list[Node]:
        """Adds a step with bodies, and the `Root` of each root that enters or leaves them."""
        layout, parts = step.layout, []
        entering = [i for i, x in enumerate(operands) if x in self.roots and i not in layout.carry]
        sources = sorted(2 * entering)
        added = range(len(operands), len(operands) + len(sources))
        for body in layout.bodies:
            inner, inputs = self.enter(step, body, operands)
            roots = [inputs[list(body.positions).index(i)] for i in sources]
            extra = [Node(root.aval) for root in roots]
            for root, *pair in zip(roots[::2], extra[::2], extra[1::2], strict=True):
                inner.roots.add(root, functools.partial(Root, *pair))
            outputs = inner.inline(body.program, inputs)
            parts.append((inner, [*inputs, *extra], [*body.positions, *added], outputs))

        count = len(step.results)
        leaving = [
            i for i in range(len(layout.carry), count) if any(p[3][i] in p[0].roots for p in parts)
        ]
        for inner, _, _, outputs in parts:
            outputs += [part for i in leaving for part in inner.roots.of(outputs[i])]
        operands = [*operands, *(part for i in entering for part in self.roots.of(operands[i]))]
        rows = [
            *layout.rows,
            *(new for new, i in zip(added, sources, strict=True) if i in layout.rows),
        ]
        avals = [step.results[i].aval for i in sorted(2 * leaving)]
        results = self.assemble(step, operands, parts, rows, avals)
        for i, *pair in zip(leaving, results[count::2], results[count + 1 :: 2], strict=True):
            self.roots.add(results[i], functools.partial(Root, *pair))
        return results[:count]

    def _rewritten(self, node: Node) -> Node:
        step = node.step
        if step is None or not step.operands:
            return node
        x = step.operands[0]
        is_root = step.primitive is P.sqrt or (
            step.primitive is P.pow and step.operands[1].scalar == 0.5
        )
        if is_root and x in self.squares and x.shape == node.shape and not _is_complex(x):
            witness = self.squares.witness(x)
            is_smooth = self.call(lambda w, r: lax.bitwise_or(w, nonzero(r)), witness, node)
            return self._flattened(node, is_smooth, x, lambda: x)
        if step.primitive is P.abs and _is_complex(x):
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
        assert node.step is not None
        node.step.memo["kink"] = True
        self.roots.add(node, make)
        return node


def _is_complex(node: Node) -> bool:
    return node.aval.dtype.kind == "c"


def flat_at_kinks(values: Values, node: Node, value: Any) -> Any:
    """For code that JAX has differentiated already: the slope of a root, but 0 at its kinks.

    The slope's own derivatives stay as they are there, and so are not finite.
    """
    slope = made_by(node, P.div)
    root = slope and slope.operands[0].scalar == 0.5 and slope.operands[1].step
    if not root or "kink" not in root.memo:
        return value
    return reroute(lax.select(values[root.operands[0]], value, lax.full_like(value, 0)), value)
