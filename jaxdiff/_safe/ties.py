"""Gives `eigh` and `svd` their derivatives at ties, for which it needs the code that follows them.

In a matrix with a tie the vectors of each cluster are held still, and what that leaves out is added
where the code ends: at an output, at a later decomposition, or at a step that cannot be run again
and differentiated twice. A matrix without a tie keeps the derivative that it had.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdiff._core.compat import P
from jaxdiff._core.custom import Custom
from jaxdiff._core.flat import Builder, is_library_call
from jaxdiff._core.ir import Node, Program, Step, made_by
from jaxdiff._core.primitives import Kind
from jaxdiff._rule.refusal import guard_p
from jaxdiff._safe.clusters import Factors, is_crowded
from jaxdiff._safe.custom import FACTS, has_users_rule
from jaxdiff._safe.cuts import reroute, reroute_p
from jaxdiff._safe.deferred import deferred, deferred_p, handover, handover_p
from jaxdiff._safe.facts import FIXED, VARYING
from jaxdiff._safe.frame import Frame, Settings
from jaxdiff._safe.masks import ALL
from jaxdiff._safe.rewrite import Rewriter
from jaxdiff._safe.tie_terms import Sequel

# Where the values and the sides are among the results.
_OURS = {"_linalg_eigh": (0, 1), "_linalg_svd": (1, 0, 2)}
# A sum over devices would wait for those that have no tie.
_ENDS = {P.eigh, P.svd, P.custom_vjp_call, P.shard_map, P.pvary, P.psum_invariant, deferred_p}


@dataclasses.dataclass(eq=False)
class _Decomposition:
    """A call of `eigh` or `svd`.

    Attributes:
        step: The primitive, or the `jit` of one of jaxdiff's ops.
        operand: What it was given.
        matrix: The same with its batch axes first.
        factors: Its results, in the order of `Factors`.
        constants: The factors once more, all of them, computed without derivatives.
    """

    step: Step
    operand: Node
    matrix: Node
    factors: list[Node]
    constants: list[Node] = dataclasses.field(default_factory=list)

    @property
    def is_ours(self) -> bool:
        return self.step.primitive is P.jit


def ties(builder: Rewriter) -> None:
    if builder.in_rule:
        return
    found, inner = _decompositions(builder)
    if not found:
        return
    graph = _Graph(builder, found, inner)
    # All are read before any is edited. Then a later one finds its operand repaired.
    found.sort(key=lambda d: graph.level(d.factors[0]))
    sequels = list(map(graph.sequel, found))
    for level in sorted({graph.level(d.factors[0]) for d in found}):
        group = [
            (d, x)
            for d, x in zip(found, sequels, strict=True)
            if graph.level(d.factors[0]) == level
        ]
        constants = {}
        for d, _ in group:
            d.constants = _constants(builder, d)
            constants.update(zip(d.factors, d.constants, strict=False))
        for d, sequel in group:
            _repair(builder, d, constants, *sequel)


def is_repaired(matrix: Node) -> bool:
    """Whether the matrix is one that an inner `safe` has dealt with."""
    while step := made_by(matrix, P.div, P.add, P.conj, P.transpose, reroute_p):
        matrix = step.operands[0]
    return made_by(matrix, handover_p) is not None


def _decompositions(builder: Rewriter) -> tuple[list[_Decomposition], set[Step]]:
    """Those that are differentiated, and the steps within all of `jaxdiff.linalg`'s ops."""
    found: list[_Decomposition] = []
    inner: set[Step] = set()
    for call, operands, results in builder.calls:
        name = call.params.get("name", "")
        if not name.startswith("_linalg_") or not is_library_call(call):
            continue
        operands, results = (list(map(builder.current, nodes)) for nodes in (operands, results))
        before = set(_sources(operands, lambda _: True))
        steps = list(_sources(results, lambda x, before=before: x.step not in before))  # type: ignore[misc]
        inner.update(steps)
        matrix = next((step.operands[0] for step in steps if step.primitive is guard_p), None)
        if name not in _OURS or matrix is None or matrix.aval.dtype != results[-1].aval.dtype:
            continue
        factors = [results[i] for i in _OURS[name]]
        twins = (d for d in found if d.operand is operands[0] and d.step.body is call.body)
        if (twin := next(twins, None)) is None:
            found.append(_Decomposition(call, operands[0], matrix, factors))
        for old, new in zip(factors, twin.factors if twin else (), strict=False):
            builder.replace(old, new, builder.users(old))
    for step in builder.steps:
        if step.primitive in (P.eigh, P.svd) and step not in inner and _is_whole(step):
            factors = step.results[::-1] if step.primitive is P.eigh else step.results
            found.append(_Decomposition(step, step.operands[0], step.operands[0], factors))
    builder.sort()
    return [d for d in found if _can_tie(builder, d)], inner


def _is_whole(step: Step) -> bool:
    """Whether it returns all the values, and thin factors or none."""
    *_, m, n = step.operands[0].shape
    is_full = step.params.get("full_matrices") and step.params["compute_uv"] and m != n
    return not is_full and step.params["subset_by_index"] in (None, (0, n if m == n else None))


def _can_tie(builder: Rewriter, d: _Decomposition) -> bool:
    shape, dtype = d.matrix.shape, d.matrix.aval.dtype
    if not builder.varies(d.matrix) or any(map(jax.export.is_symbolic_dim, shape)):
        return False
    return (
        all(shape)
        and max(shape[-2:]) > 1
        and jnp.finfo(dtype).bits >= 32
        and not is_repaired(d.matrix)
    )


def _sources(nodes: Iterable[Node], follows: Callable[[Node], bool]) -> Iterator[Step]:
    """The steps that lead to `nodes` by way of those that it `follows`."""
    pending, seen = list(nodes), set()
    while pending:
        node = pending.pop()
        if node.step is not None and node.step not in seen and follows(node):
            seen.add(node.step)
            pending += node.step.operands
            yield node.step


def _ends_sequel(step: Step) -> bool:
    if step.eqn.effects or step.primitive in _ENDS:
        return True
    if isinstance(step.control, Custom):  # Its rule may close over what the program computes.
        return len(step.operands) > len(step.eqn.invars)
    if step.control:
        return any(_ends_sequel(s) for program in step.programs for s in program.steps)
    return step.record.kind is Kind.OPAQUE and any(x.is_inexact for x in step.operands)


class _Graph:
    """Which steps follow which decompositions.

    Factors have an even level, above that of their matrix, and so has the code that follows them.
    Where that ends the level turns odd.
    """

    def __init__(
        self, builder: Rewriter, found: Sequence[_Decomposition], inner: set[Step]
    ) -> None:
        self._builder = builder
        self._owners = {node: d for d in found for node in d.factors}
        self._levels: dict[Node, int] = {}
        self._follows: dict[Node, frozenset[_Decomposition]] = {}
        effects = 0
        for step in builder.steps:
            level = max(
                [*map(self.level, step.operands), effects if step.eqn.effects else 0], default=0
            )
            effects = level if step.eqn.effects else effects
            origins = [self._origins(x) for x in step.operands if self.level(x) == level]
            # A total of losses would otherwise be part of the sequel of each.
            is_total = (
                step.primitive is P.add and not step.results[0].shape and len(set(origins)) > 1
            )
            if level and (step in inner or is_total or _ends_sequel(step)):
                level |= 1
            for node in step.results:
                if node in self._owners:
                    self._levels[node] = (self.level(self._owners[node].operand) | 1) + 1
                    self._follows[node] = frozenset([self._owners[node]])
                elif level:
                    self._levels[node] = level
                    self._follows[node] = frozenset() if level % 2 else frozenset().union(*origins)

    def level(self, node: Node) -> int:
        return self._levels.get(node, 0)

    def _origins(self, node: Node) -> frozenset[_Decomposition]:
        return self._follows.get(node, frozenset())

    def sequel(self, d: _Decomposition) -> tuple[Sequel, list[Node], dict[Node, set[Step]]]:
        """The code after `d`, its other inputs, and its results with the users that it includes."""
        builder, level = self._builder, self.level(d.factors[0])
        own = [node for node, origins in self._follows.items() if d in origins]
        steps = {node.step for node in own if node not in self._owners}
        ends = [
            node
            for node in own
            if builder.varies(node)
            and (
                node in builder.outputs
                or any(s not in steps and s.results for s in builder.users(node))
            )
        ]

        def is_included(node: Node) -> bool:
            if self.level(node):
                return self.level(node) == level and node not in self._owners
            # The tests move each entry of an input by itself, which would undo a broadcast.
            step = node.step
            is_cheap = step is not None and (
                step.record.kind is Kind.ENTRYWISE or step.record.moves
            )
            return is_cheap and step is not None and not _ends_sequel(step)

        included = list(_sources(ends, is_included))
        read = dict.fromkeys([*ends, *(x for step in included for x in step.operands)])
        others = [
            x
            for x in read
            if not is_included(x) and x not in d.factors and not _is_host_constant(x)
        ]
        beside = [x for x in others if self.level(x) == level]
        others = [*beside, *(x for x in others if x not in beside)]
        inputs, count = [*d.factors, *others], 3 if d.step.primitive is P.svd else len(d.factors)
        program = Program.trace(builder.between(inputs, ends), *(x.aval for x in inputs))
        varying = list(map(builder.varies, others))
        sequel = Sequel(
            jax.jit(functools.partial(_run, program, count, varying)),
            count,
            any(x in read for x in d.factors[1:]),
            varying,
            len(beside),
            [not self._is_auxiliary(x, steps) for x in ends],
            d.is_ours,
        )
        return sequel, others, {x: steps.intersection(builder.users(x)) for x in ends}

    def _is_auxiliary(self, node: Node, steps: set[Any]) -> bool:
        builder = self._builder
        is_read = any(s not in steps and s.results for s in builder.users(node))
        return not is_read and node not in builder.outputs[: builder.main]


def _is_host_constant(node: Node) -> bool:
    return isinstance(node.constant, np.ndarray | np.generic | bool | int | float | complex)


def _run(program: Program, count: int, varying: Sequence[bool], *args: Any) -> list[Any]:
    """Evaluates a sequel with its dead entries cut out. An SVD may have returned no vectors."""
    given = len(program.inputs) - len(varying)
    facts = [VARYING] * given + [VARYING if x else FIXED for x in varying]
    flat = Builder().flatten(program)
    settings = Settings(Builder, FACTS, has_users_rule(flat))
    return Frame(flat, facts, [*args[:given], *args[count:]], settings).run(
        [ALL] * len(flat.outputs)
    )


def _constants(builder: Rewriter, d: _Decomposition) -> list[Node]:
    """They are computed just as the derivative computes them, so XLA does it once."""
    operand = builder.call(lax.stop_gradient, builder.current(d.operand))
    if d.is_ours:
        results = builder.inline(d.step.body, [operand], rewrite=False)
        return [results[i] for i in _OURS[d.step.params["name"]]]

    def decompose(a: jax.Array) -> Factors:
        if d.step.primitive is P.eigh:
            return P.eigh.bind((a + a.mT.conj()) / 2, **d.step.params)[::-1]
        return P.svd.bind(a, **d.step.params | {"full_matrices": False, "compute_uv": True})

    return builder.call_many(decompose, operand)


def _repair(
    builder: Rewriter,
    d: _Decomposition,
    constants: dict[Node, Node],
    sequel: Sequel,
    others: list[Node],
    ends: dict[Node, set[Step]],
) -> None:
    n = sequel.count
    others = [x if x in constants else builder.current(x) for x in others]

    def choose(a: jax.Array, *rest: jax.Array) -> Sequence[jax.Array]:
        a, rest = lax.stop_gradient((a, rest))
        crowded = is_crowded(a, rest[:n]) & (_is_unscaled(rest[0]) if d.is_ours else True)
        avals = [jax.typeof(x) for x in (rest[0], rest[0][..., 0])]
        noise, held = deferred(sequel.choose, avals, crowded, a, *rest)
        return held != 0, noise

    def hold(held: jax.Array, a: jax.Array, noise: jax.Array, *factors: jax.Array) -> list[Any]:
        avals = list(map(jax.typeof, factors[:n]))
        found = deferred(sequel.hold, avals, held, a, noise, *factors[:n])
        return [handover(x, y, held) for x, y in zip(factors[n:], found, strict=False)]

    def complete(*args: jax.Array) -> list[jax.Array]:
        results, avals = args[: len(ends)], list(map(jax.typeof, args[: len(ends)]))
        terms = deferred(sequel.missing, avals, *args[len(ends) :], live=True)
        return [reroute(y, y + term) for y, term in zip(results, terms, strict=True)]

    matrix = d.matrix if d.is_ours else builder.current(d.matrix)
    readers, users = builder.users(matrix), list(map(builder.users, d.factors))
    held, noise = builder.call_many(
        choose, matrix, *d.constants, *(constants.get(x, x) for x in others)
    )
    # Its own rule divides by the gaps, and a cotangent of zero would not cancel that.
    stopped = builder.call(lambda a, held: handover(a, lax.stop_gradient(a), held), matrix, held)
    if d.is_ours:
        builder.replace(matrix, stopped, readers)
        plain = d.factors
    else:
        plain = builder.add(d.step, [stopped])[:: -1 if d.step.primitive is P.eigh else 1]
    results = builder.call_many(hold, held, matrix, noise, *d.constants, *plain)
    for old, new, steps in zip(d.factors, results, users, strict=True):
        builder.replace(old, new, steps)

    if ends:
        current = list(map(builder.current, ends))
        users = [
            [s for s in builder.users(y) if s not in own]
            for y, own in zip(current, ends.values(), strict=True)
        ]
        results = builder.call_many(complete, *current, held, matrix, noise, *d.constants, *others)
        for old, new, steps in zip(current, results, users, strict=True):
            builder.replace(old, new, steps)


def _is_unscaled(values: jax.Array) -> jax.Array:
    """Whether jaxdiff's op has left the matrix as it came. It scales one of extreme size."""
    top, limit = jnp.abs(values).max(axis=-1), 2.0 ** (jnp.finfo(values.dtype).maxexp // 2 - 1)
    return (top == 0) | ((top < limit) & (top > 2**16 / limit))
