"""Gives the root of a sum of squares zero derivatives where every term is zero.

The zero is written as `0 * s`, which discards nothing: a singularity before or after the root still
shows. A sum that merely underflowed is no kink, and stays non-finite.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxdiff._core import compat, control
from jaxdiff._core.compat import P
from jaxdiff._core.custom import Custom
from jaxdiff._core.flat import Builder, is_library_call
from jaxdiff._core.ir import Node, Program, Step
from jaxdiff._core.primitives import Kind
from jaxdiff._rule.refusal import curvature_p
from jaxdiff._safe.cuts import nonzero, reroute
from jaxdiff._safe.facts import is_flat
from jaxdiff._safe.foreign import is_foreign, is_solve, solve, with_rule
from jaxdiff._safe.rewrite import Rewriter
from jaxdiff._safe.squares import Squares
from jaxdiff._sharding import vary_alike

_LONGEST_BODY = 600
_PAIRWISE = {P.reduce_max: lax.max, P.reduce_min: lax.min}


def _is_log_sum(step: Step) -> bool:
    """The rule of `logsumexp` is the derivative of its code, whose limits it would hide."""
    return isinstance(step.control, Custom) and step.control.function(step)[0] == compat.LOG_SUM


def _phase(z: Any) -> list[Any]:
    """The sign of a complex number, which older JAX takes for a constant."""
    r = abs(z)
    return [jnp.where(r > 0, z / r.astype(z.dtype), 0)]


class KinkBuilder(Rewriter):
    """A builder that flattens kinks as it meets them, and spells out the formulas that code hides.

    Attributes:
        twins: For a value whose code is careful, or branches, a node with its plain formula.
        virtual: The nodes of those formulas, which the program does not use.
        internal: The nodes of the careful code.
        roots: Takes the roots that other programs pass in, once the passes have run.
        is_part: Whether unknown code goes on to compute with its outputs.
        jumps: Knows the jumps among its outputs, likewise.
        kinks: Those that a kink outside the program may cancel, likewise.
        crossings: Knows its switches, likewise.
    """

    flattens: ClassVar[bool] = True

    def __init__(self, parent: Builder | None = None) -> None:
        super().__init__(parent)
        self.squares = Squares(self, self.varies)
        self.twins: dict[Node, Node] = {}
        self.virtual: set[Node] = set()
        self.internal: set[Node] = set()
        self._rooted: set[Node] = set()  # What a kink leads to, short of a product of matrices.
        self._is_spelling = False
        self.roots: Any = None
        self.jumps: Any = None
        self.crossings: Any = None
        self.kinks: list[Any] = []
        self.is_part = False

    def apply(self, step: Step, operands: list[Node]) -> list[Node]:
        if not self.in_rule and is_foreign(step) and any(map(self.varies, operands)):
            return self.inline(with_rule(step), operands)
        if self.in_rule and step.read.repair and is_solve(step):
            return self._traced(functools.partial(solve, step), operands)
        if _is_log_sum(step):
            return self.inline(step.body, operands)
        if getattr(step.params.get("rule"), "is_replaced", False):
            return self._traced(step.params["rule"].formula, operands)
        if step.primitive is P.sign and operands[0].aval.dtype.kind == "c":
            (value,) = self.add(step, operands)
            self.internal.add(value)
            return self.call_many(
                lambda *xs: [reroute(*xs)], value, *self._traced(_phase, operands)
            )
        results = self.add(step, operands)
        self.internal.difference_update(results)
        self.virtual.difference_update(() if self._is_spelling else results)
        if not (self.repairs_values or any(map(self.varies, results))):
            return results
        if formula := getattr(step.params.get("rule"), "formula", None):
            self._spell_out(results, lambda: self._traced(formula, operands))
        elif step.primitive is curvature_p and operands[0] in self.twins:
            self.twins[results[0]] = operands[0]
        elif isinstance(step.control, control.Cond | control.Checkpoint) and self._hides(
            self._steps[-1]
        ):
            self._spell_out(results, lambda: self._selected(step, operands))
        elif step.is_inner_product and self._rooted.issuperset(operands):
            results = [self._termwise(step, results[0], operands)]
        elif step.primitive in _PAIRWISE and [
            operands[0].shape[d] for d in step.params["axes"]
        ] == [2]:
            results = [self._pairwise(step, results[0], operands[0])]
        if not self._rooted.isdisjoint(operands) and (
            step.record.kind is not Kind.PRODUCT or step.is_inner_product
        ):
            self._rooted.update(results)
        return list(map(self._flat_if_root, results))

    def is_spelled_out(self, step: Step) -> bool:
        """Whether the series pass through a step's formula, so that nothing need cross it."""
        return not self.twins.keys().isdisjoint(step.results)

    def call(self, fun: Callable[..., Any], *operands: Node) -> Node:
        start, node = len(self._steps), super().call(fun, *operands)
        if not self.outputs:
            self.internal.update(y for step in self._steps[start:] for y in step.results)
        return node

    def _termwise(self, step: Step, node: Node, operands: list[Node]) -> Node:
        """An inner product, with the derivatives of a sum of terms that can each have a limit."""
        (own, _), (kept,) = step.labels

        def formula(x: Any, y: Any) -> list[Any]:
            terms = lax.transpose(x * y, [own.index(label) for label in range(len(own))])
            return [terms.sum(range(len(kept), len(own))).astype(node.aval.dtype)]

        total = self._traced(formula, operands)[0]
        result = self.call_many(lambda *xs: [reroute(*xs)], node, total)[0]
        self.internal.add(node)
        return result

    def _pairwise(self, step: Step, node: Node, x: Node) -> Node:
        """The extreme of two entries, as a step whose kink another's can cancel."""
        (axis,) = step.params["axes"]

        def formula(y: Any, x: Any) -> list[Any]:
            entries = (lax.index_in_dim(x, i, axis, keepdims=False) for i in (0, 1))
            return [reroute(y, _PAIRWISE[step.primitive](*entries))]

        is_kept = x.aval.sharding.spec[axis] or x in self.squares or x.aval.dtype.kind == "c"
        return node if is_kept else self.call_many(formula, node, x)[0]

    def called(self, step: Step, operands: list[Node], results: list[Node]) -> list[Node]:
        super().called(step, operands, results)
        name = step.params.get("name") if is_library_call(step) else None
        if name == compat.SIGNBIT and self.varies(operands[0]):
            self._spell_out(results, lambda: self._traced(lambda x: [x < 0], operands))
        # `hypot` rescales its arguments, which hides its squares and leaves it a slope of ½ at 0.
        if name != compat.HYPOT:
            return results
        pending = list(results)
        while pending:
            node = pending.pop()
            if node.step and node not in operands and node not in self.internal:
                self.internal.add(node)
                pending += node.step.operands
        return [self._length(results[0], operands)]

    def _flat_if_root(self, node: Node) -> Node:
        step = node.step
        if step is None or not step.operands or not node.is_inexact:
            return node
        x = step.operands[0]
        if step.primitive is P.abs and x.aval.dtype.kind == "c":
            self.internal.add(node)
            return self._length(node, [x])
        is_root = step.primitive is P.sqrt or (
            step.primitive is P.pow and step.operands[1].scalar == 0.5
        )
        if (
            not (is_root and x in self.squares and x.shape == node.shape)
            or x.aval.dtype.kind == "c"
        ):
            self.squares.visit(node)
            return node
        witness = self.squares.witness(x)
        flat = self._flattened(node, self.call(lambda w, r: w | nonzero(r), witness, node), x)
        if flat is not node:
            self.twins[flat] = node
            self.virtual.add(node)
        return flat

    def _length(self, length: Node, operands: Sequence[Node]) -> Node:
        """The Euclidean length of some arrays, which is exactly zero only if they all are."""
        dtype, rank = length.aval.dtype, len(length.shape)

        def add_up(term: Callable[[Any], Any], *xs: Any) -> Any:
            floats = (x if jnp.iscomplexobj(x) else x.astype(dtype) for x in xs)
            terms = (lax.broadcast_to_rank(term(x).real, rank) for x in floats)
            return functools.reduce(lax.add, terms)

        def formula(*xs: Any) -> list[Any]:
            return [lax.sqrt(add_up(lambda x: x * x.conj(), *xs))]

        total = self.call(functools.partial(add_up, lambda x: x), *operands)
        flat = self._flattened(length, self.call(nonzero, length), total)
        self._spell_out([flat], lambda: self._traced(formula, operands))
        return flat

    def _flattened(self, root: Node, is_smooth: Node, argument: Node) -> Node:
        def flatten(is_smooth: Any, root: Any, argument: Any) -> Any:
            flat = lax.mul(argument, lax.full_like(argument, 0, shape=()))
            return lax.select(is_smooth, root, lax.abs(flat))

        if not self.flattens or not self.varies(root):
            return root
        node = self.call(flatten, is_smooth, root, argument)
        self.internal.discard(node)
        self._rooted.add(node)
        return node

    def _spell_out(self, results: Sequence[Node], formula: Callable[[], list[Node]]) -> None:
        start, outer, self._is_spelling = len(self._steps), self._is_spelling, True
        self.twins.update(zip(results, formula(), strict=True))
        self._is_spelling = outer
        self._rooted.update(y for y in results if self.twins[y] in self._rooted)
        self.virtual.update(y for step in self._steps[start:] for y in step.results)

    def _traced(self, fun: Callable[..., Sequence[Any]], operands: Sequence[Node]) -> list[Node]:
        with jax.numpy_dtype_promotion("standard"):
            program = Program.of(jax.make_jaxpr(fun)(*(x.aval for x in operands)))
        return self.inline(program, operands)

    def _hides(self, step: Step) -> bool:
        """Whether a short branch or call holds only a part of a singular formula."""
        if step.eqn.effects or step.params.get("branches_platforms"):
            return False
        steps = [(other, inner) for inner in self.inner[step] for other in inner.steps]
        if len(steps) > _LONGEST_BODY or any(
            isinstance(other.control, control.Cond | control.Loop)
            and any(map(inner.varies, other.results))
            and not other.params.get("branches_platforms")
            for other, inner in steps
        ):
            return False
        tested = set(step.operands[: isinstance(step.control, control.Cond)])
        for _ in range(12):
            tested = {x for y in tested for x in self._deciding(y)}
        is_guard = any(x.is_inexact and (self.repairs_values or self.varies(x)) for x in tested)
        has_jump = any(inner.roots and inner.roots.has_jump for inner in self.inner[step])
        return is_guard or has_jump or len(self._rooted.intersection(step.operands)) > 1

    def _deciding(self, node: Node) -> Sequence[Node]:
        """The operands from which a predicate or an index is made, or else the node itself."""
        if node.step is None or self.varies(node) or (node.is_inexact and self.repairs_values):
            return [node]
        return [] if node.is_inexact and is_flat(node.step) else node.step.operands

    def _selected(self, step: Step, operands: list[Node]) -> list[Node]:
        def select(*xs: Any) -> list[Any]:
            return [lax.select_n(*vary_alike(*xs))]

        cases = [self.inline(body.program, body.select(operands)) for body in step.layout.bodies]
        if len(cases) == 1:
            return cases[0]
        return [self._traced(select, [operands[0], *xs])[0] for xs in zip(*cases, strict=True)]
