"""Gives `eigh` and `svd` their derivatives at ties, for which it needs the code that follows them.

In a matrix with a tie the vectors of each cluster are held still, and what that leaves out is added
where that code ends. A matrix without a tie keeps the derivative that it had.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdiff._core.compat import P
from jaxdiff._core.ir import Node, Program, Step
from jaxdiff._safe.clusters import Factors, is_crowded
from jaxdiff._safe.custom import has_users_rule
from jaxdiff._safe.cuts import reroute
from jaxdiff._safe.deferred import deferred, handover
from jaxdiff._safe.determinants import determinants
from jaxdiff._safe.facts import FACTS, FIXED, VARYING
from jaxdiff._safe.frame import Frame, Settings
from jaxdiff._safe.masks import ALL
from jaxdiff._safe.precision import around, decomposes, refine
from jaxdiff._safe.rewrite import Rewriter
from jaxdiff._safe.sequels import Decomposition, Graph, Region, decompositions, with_free_vectors
from jaxdiff._safe.tie_terms import Sequel


def with_all_digits(builder: Rewriter) -> None:
    """Keeps a device's rounding from hiding a tie, and from being divided by a gap."""
    steps = [] if builder.is_rule else builder.steps
    if sites := {s for s in steps if any(map(builder.varies, s.operands)) and decomposes(s)}:
        refine(around(steps, sites))


def ties(builder: Rewriter) -> None:
    found, inner = decompositions(builder)
    if found:
        # The code after a decomposition ends at a tangent, in which the program must stay linear.
        inner.update(s for s in builder.steps if not builder.linear.isdisjoint(s.operands))
        later = with_free_vectors(builder, found)
        _repair_all(builder, [d for d in found if d not in later], inner, later)
        _repair_all(builder, later, inner, [])


class _Tied(Rewriter):
    """The builder of a sequel, which may hold a decomposition or a determinant of its own."""

    passes = (ties, determinants)


def _repair_all(
    builder: Rewriter, found: list[Decomposition], inner: set[Step], within: list[Decomposition]
) -> None:
    """The code after each may hold the decompositions `within`."""
    if not found:
        return
    builder.sort()
    for d in found:
        d.operand = builder.current(d.operand) if d.is_ours else d.step.operands[0]
    graph = Graph(builder, found, inner, {step for d in within for step in d.steps})
    # All are read before any is edited, and each then finds its operand repaired.
    regions = {d: graph.region(d) for d in sorted(found, key=lambda d: graph.level(d.factors[0]))}
    sequels = {d: _sequel(builder, d, region) for d, region in regions.items()}
    newer: dict[Node, Node] = {}
    for _, group in itertools.groupby(regions, lambda d: graph.level(d.factors[0])):
        constants = {d: _constants(builder, d, _latest(d.operand, newer)) for d in group}
        beside = {x: y for d in constants for x, y in zip(d.factors, constants[d], strict=False)}
        for d, own in constants.items():
            _repair(builder, d, regions[d], sequels[d], own, beside, newer)


def _sequel(builder: Rewriter, d: Decomposition, region: Region) -> Sequel:
    inputs, ends = [*d.factors, *region.others], list(region.ends)
    program = Program.trace(builder.between(inputs, ends), *(x.aval for x in inputs))
    count = 3 if d.step.primitive is P.svd else len(d.factors)
    varying = list(map(builder.varies, region.others))
    judged = [
        x in builder.outputs[: builder.main]
        or any(step.results and step not in own for step in builder.users(x))
        for x, own in region.ends.items()
    ]
    return Sequel(
        jax.jit(functools.partial(_run, program, count, varying)),
        [x.aval for x in ends],
        count,
        region.reads_vectors,
        varying,
        region.beside,
        judged,
        d.is_ours,
    )


def _run(program: Program, count: int, varying: Sequence[bool], *args: Any) -> list[Any]:
    """Evaluates a sequel with its dead entries cut out. An SVD may have returned no vectors."""
    given = len(program.inputs) - len(varying)
    facts = [VARYING] * given + [VARYING if x else FIXED for x in varying]
    flat = _Tied().flatten(program, fixed=[not fact.varies for fact in facts])
    settings = Settings(_Tied, FACTS, has_users_rule(flat))
    frame = Frame(flat, facts, [*args[:given], *args[count:]], settings)
    return frame.run([ALL] * len(flat.outputs))


def _constants(builder: Rewriter, d: Decomposition, operand: Node) -> list[Node]:
    """All factors, without derivatives. They are those that JAX's rule computes, and XLA shares."""
    operand = builder.call(lax.stop_gradient, operand)
    if d.is_ours:
        return d.ordered(builder.inline(d.step.body, [operand], rewrite=False))

    def decompose(a: jax.Array) -> Factors:
        if d.step.primitive is P.eigh:
            return P.eigh.bind((a + a.mT.conj()) / 2, **d.step.params)
        return P.svd.bind(a, **d.step.params | {"full_matrices": False, "compute_uv": True})

    return d.ordered(builder.call_many(decompose, operand))


def _repair(
    builder: Rewriter,
    d: Decomposition,
    region: Region,
    sequel: Sequel,
    constants: list[Node],
    beside: dict[Node, Node],
    newer: dict[Node, Node],
) -> None:
    n, ends = len(constants), region.ends
    # A first derivative of the values alone is right as it is.
    is_late = not region.reads_vectors
    hand = functools.partial(handover, beyond_first=is_late)

    def choose(a: jax.Array, *rest: jax.Array) -> Sequence[jax.Array]:
        a, rest = lax.stop_gradient((a, rest))
        crowded = is_crowded(a, rest[:n]) & (not d.is_ours or _is_unscaled(rest[0]))
        avals = [jax.typeof(x) for x in (rest[0], rest[0][..., 0])]
        noise, held = deferred(sequel.choose, avals, crowded, a, *rest)
        return held != 0, noise

    def hold(held: jax.Array, a: jax.Array, noise: jax.Array, *factors: jax.Array) -> list[Any]:
        avals = list(map(jax.typeof, factors[:n]))
        found = deferred(sequel.hold, avals, held, a, noise, *factors[:n], beyond_first=is_late)
        return [hand(x, y, held) for x, y in zip(factors[n:], found, strict=False)]

    def complete(*args: jax.Array) -> list[jax.Array]:
        terms = deferred(sequel.missing, sequel.avals, *args[len(ends) :], live=True)
        return [reroute(y, y + term) for y, term in zip(args, terms, strict=False)]

    def replace(olds: Sequence[Node], news: Sequence[Node], users: Sequence[list[Step]]) -> None:
        newer.update(zip(olds, news, strict=True))
        for old, new, steps in zip(olds, news, users, strict=True):
            builder.replace(old, new, steps)

    matrix = d.matrix if d.is_ours else _latest(d.operand, newer)
    others = [x if x in beside else _latest(x, newer) for x in region.others]
    readers, users = builder.users(matrix), list(map(builder.users, d.factors))
    held, noise = builder.call_many(choose, matrix, *constants, *(beside.get(x, x) for x in others))
    # Its own rule divides by the gaps, and a cotangent of zero would not cancel that.
    stopped = builder.call(lambda a, held: hand(a, lax.stop_gradient(a), held), matrix, held)
    if d.is_ours:
        builder.replace(matrix, stopped, readers)
    plain = d.factors if d.is_ours else d.ordered(builder.add(d.step, [stopped]))
    replace(d.factors, builder.call_many(hold, held, matrix, noise, *constants, *plain), users)

    results = [_latest(y, newer) for y in ends]
    pairs = zip(results, ends.values(), strict=True)
    users = [[step for step in builder.users(y) if step not in own] for y, own in pairs]
    found = builder.call_many(complete, *results, held, matrix, noise, *constants, *others)
    replace(results, found, users)


def _latest(node: Node, newer: dict[Node, Node]) -> Node:
    """Unlike `Rewriter.current`, it ignores earlier edits, whose results may still read `node`."""
    while node in newer:
        node = newer[node]
    return node


def _is_unscaled(values: jax.Array) -> jax.Array:
    """Whether jaxdiff's op has left the matrix as it came. It scales one of extreme size."""
    top, limit = jnp.abs(values).max(axis=-1), 2.0 ** (jnp.finfo(values.dtype).maxexp // 2 - 1)
    return (top == 0) | ((top < limit) & (top > 2**16 / limit))
