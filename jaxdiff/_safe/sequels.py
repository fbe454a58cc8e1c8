"""Finds the decompositions of a program, and the code that follows each.

That code ends at an output, at a later decomposition, or at a step that cannot be run again and
differentiated twice.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdiff._core.compat import P
from jaxdiff._core.custom import Custom
from jaxdiff._core.flat import is_library_call
from jaxdiff._core.ir import Node, Step, made_by
from jaxdiff._core.primitives import Kind
from jaxdiff._rule.refusal import guard_p
from jaxdiff._safe.cuts import reroute, reroute_p
from jaxdiff._safe.deferred import deferred_p, handover_p
from jaxdiff._safe.rewrite import Rewriter

# Where the values and the sides are among the results of jaxdiff's ops.
_OURS = {"_linalg_eigh": (0, 1), "_linalg_svd": (1, 0, 2)}
# A sum over devices would wait for those that have no tie.
_ENDS = {P.eigh, P.svd, P.custom_vjp_call, P.shard_map, P.pvary, P.psum_invariant, deferred_p}


@dataclasses.dataclass(eq=False)
class Decomposition:
    """A call of `eigh` or `svd`.

    Attributes:
        step: The primitive, or the `jit` of one of jaxdiff's ops.
        operand: What it was given.
        matrix: The same with its batch axes first.
        results: What it returned.
        steps: The steps that it is made of.
    """

    step: Step
    operand: Node
    matrix: Node
    results: list[Node]
    steps: Sequence[Step]

    @property
    def is_ours(self) -> bool:
        return self.step.primitive is P.jit

    @property
    def factors(self) -> list[Node]:
        return self.ordered(self.results)

    def ordered(self, results: list[Node]) -> list[Node]:
        """The values, and then V for `eigh`, or U and Vᴴ for `svd`."""
        if self.is_ours:
            return [results[i] for i in _OURS[self.step.params["name"]]]
        return results[::-1] if self.step.primitive is P.eigh else results


def decompositions(builder: Rewriter) -> tuple[list[Decomposition], set[Step]]:
    """Those that are differentiated, and the steps within all of `jaxdiff.linalg`'s ops."""
    found: list[Decomposition] = []
    inner: set[Step] = set()
    for call, operands, results in builder.calls:
        name = call.params.get("name", "")
        if name.startswith("_linalg_") and is_library_call(call):
            operands, results = (list(map(builder.current, nodes)) for nodes in (operands, results))
            steps = _between(operands, results)
            inner.update(steps)
            matrix = next((step.operands[0] for step in steps if step.primitive is guard_p), None)
            if name in _OURS and matrix is not None and matrix.aval.dtype == results[-1].aval.dtype:
                found.append(Decomposition(call, operands[0], matrix, results, steps))
    for step in builder.steps:
        if step.primitive in (P.eigh, P.svd) and step not in inner and _is_whole(step):
            (a,) = step.operands
            found.append(Decomposition(step, a, a, step.results, [step]))
    return _without_twins(builder, [d for d in found if _can_tie(builder, d.matrix)]), inner


def is_repaired(builder: Rewriter, matrix: Node) -> bool:
    """Whether the matrix is one that an inner `safe` has dealt with."""
    while step := made_by(matrix, P.div, P.add, P.conj, P.transpose, reroute_p):
        matrix = step.operands[0]
    step = made_by(matrix, handover_p)
    return step is not None and not builder.varies(step.operands[1])


def _is_whole(step: Step) -> bool:
    """Whether it returns all the values, and thin factors or none."""
    *_, m, n = step.operands[0].shape
    is_full = step.params.get("full_matrices") and step.params["compute_uv"] and m != n
    return not is_full and step.params["subset_by_index"] in (None, (0, n if m == n else None))


def _can_tie(builder: Rewriter, matrix: Node) -> bool:
    shape = matrix.shape
    if not builder.varies(matrix) or any(map(jax.export.is_symbolic_dim, shape)) or not all(shape):
        return False
    is_precise = jnp.finfo(matrix.aval.dtype).bits >= 32
    return is_precise and max(shape[-2:]) > 1 and not is_repaired(builder, matrix)


def _without_twins(builder: Rewriter, found: list[Decomposition]) -> list[Decomposition]:
    """Code may take the values from one call, and the vectors from another of the same matrix."""
    first: dict[tuple[Node, object], Decomposition] = {}
    kept = []
    for d in sorted(found, key=lambda d: -len(d.results)):
        twin = first.setdefault((d.operand, d.step.body if d.is_ours else d.step.primitive), d)
        if twin is d or not (d.is_ours or len(d.results) < len(twin.results)):
            kept.append(d)
            continue
        for old, new in zip(d.factors, twin.factors, strict=False):
            users = builder.users(old)
            builder.replace(old, new if d.is_ours else builder.call(reroute, old, new), users)
    builder.sort()
    return kept


def _sources(nodes: Iterable[Node], follows: Callable[[Node], bool]) -> Iterator[Step]:
    """The steps that lead to `nodes` by way of those that it `follows`."""
    pending, seen = list(nodes), set()
    while pending:
        node = pending.pop()
        if node.step is not None and node.step not in seen and follows(node):
            seen.add(node.step)
            pending += node.step.operands
            yield node.step


def _between(operands: Sequence[Node], results: Sequence[Node]) -> list[Step]:
    before = set(_sources(operands, lambda _: True))
    return list(_sources(results, lambda node: node.step not in before))


def is_end(step: Step) -> bool:
    """Whether a step cannot be run again and differentiated twice."""
    if step.eqn.effects or step.primitive in _ENDS:
        return True
    if isinstance(step.control, Custom):  # Its rule may close over what the program computes.
        return len(step.operands) > len(step.eqn.invars)
    if step.control:
        return any(is_end(other) for program in step.programs for other in program.steps)
    return step.record.kind is Kind.OPAQUE and any(x.is_inexact for x in step.operands)


def with_free_vectors(builder: Rewriter, found: Sequence[Decomposition]) -> list[Decomposition]:
    """Those whose matrix is written in the basis of an earlier one, as in a generalised problem.

    Such a matrix depends on that basis, and only its own decomposition can undo that.
    """
    # For each value, the axes that run along the values or the vectors of a decomposition.
    axes = {x: {len(x.shape) - 1 - (i == 2)} for d in found for i, x in enumerate(d.factors)}
    for step in builder.steps:
        if step.record.axes and not step.control and any(x in axes for x in step.operands):
            pairs = zip(step.operands, step.labels[0], strict=True)
            free = {labels[i] for x, labels in pairs for i in axes.get(x, ())} - {None}
            for y, labels in zip(step.results, step.labels[1], strict=True):
                axes.setdefault(y, {i for i, label in enumerate(labels) if label in free})
    chosen = [
        d for d in found if any(i >= len(d.operand.shape) - 2 for i in axes.get(d.operand, ()))
    ]
    # In a chain of them, each sequel would hold all the rest.
    kept: list[Decomposition] = []
    for d in chosen:
        before = set(_sources([d.operand], lambda _: True))
        if not any(other.factors[0].step in before for other in kept):
            kept.append(d)
    return kept


class Region(NamedTuple):
    """The code after a decomposition.

    Attributes:
        others: Its inputs other than the factors.
        beside: How many of those, the first, are factors of other decompositions.
        ends: Its results, each with those of its users that lie within.
        reads_vectors: Whether it reads more than the values.
    """

    others: list[Node]
    beside: int
    ends: dict[Node, set[Step]]
    reads_vectors: bool


class Graph:
    """Which steps follow which decompositions.

    Factors have an even level, above that of their matrix, and so has the code that follows them.
    Where that ends the level turns odd.

    Args:
        builder: The program.
        found: The decompositions.
        barred: Steps that end the code, whatever they are.
        allowed: Steps that do not.
    """

    def __init__(
        self,
        builder: Rewriter,
        found: Sequence[Decomposition],
        barred: set[Step],
        allowed: set[Step],
    ) -> None:
        self._builder = builder
        self._owners = {node: d for d in found for node in d.factors}
        self._levels: dict[Node, int] = {}
        self._origins: dict[Node, frozenset[Decomposition]] = {}
        of_effects = 0
        for step in builder.steps:
            level = max([of_effects if step.eqn.effects else 0, *map(self.level, step.operands)])
            of_effects = level if step.eqn.effects else of_effects
            origins = {self._origins[x] for x in step.operands if 0 < self.level(x) == level}
            # A total of losses would otherwise be part of the code after each.
            is_total = step.primitive is P.add and not step.results[0].shape and len(origins) > 1
            if level and step not in allowed and (step in barred or is_total or is_end(step)):
                level |= 1
            for node in step.results:
                if d := self._owners.get(node):
                    self._levels[node] = (self.level(d.operand) | 1) + 1
                    self._origins[node] = frozenset([d])
                elif level:
                    self._levels[node] = level
                    self._origins[node] = frozenset().union(*() if level % 2 else origins)

    def level(self, node: Node) -> int:
        return self._levels.get(node, 0)

    def region(self, d: Decomposition) -> Region:
        builder, level = self._builder, self.level(d.factors[0])
        own = [node for node, origins in self._origins.items() if d in origins]
        steps = {node.step for node in own if node.step and node not in self._owners}
        ends = {
            node: steps.intersection(builder.users(node))
            for node in filter(builder.varies, own)
            if node in builder.outputs
            or any(step.results and step not in steps for step in builder.users(node))
        }

        def is_within(node: Node) -> bool:
            if self.level(node) or node.step is None:
                return self.level(node) == level and node not in self._owners
            # The tests move each entry of an input by itself, which would undo a broadcast.
            record = node.step.record
            return (record.kind is Kind.ENTRYWISE or record.moves) and not is_end(node.step)

        read = dict.fromkeys([*ends, *(x for s in _sources(ends, is_within) for x in s.operands)])
        others = [x for x in read if not (is_within(x) or x in d.factors or x.is_on_host)]
        others.sort(key=lambda x: self.level(x) != level)
        beside = sum(self.level(x) == level for x in others)
        return Region(others, beside, ends, any(x in read for x in d.factors[1:]))
