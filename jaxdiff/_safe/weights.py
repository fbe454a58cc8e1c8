"""Repairs values: a NaN or an infinity times a weight of zero is 0.

A zero is no weight if it may have caused the other factor's infinity, as in `x * (1 / x)`. So it
counts only if it comes from a value that has no origin in common with the other factor, such as a
mask, or from an input from which no step has made the other factor non-finite. None of that
depends on what is being differentiated.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxdiff._core import compat
from jaxdiff._core.compat import P
from jaxdiff._core.flat import Builder
from jaxdiff._core.ir import Node, Program, Step, bind, on_demand
from jaxdiff._core.primitives import Kind, Linear
from jaxdiff._safe.cuts import reroute
from jaxdiff._safe.facts import Fact
from jaxdiff._safe.marks import edit, equations
from jaxdiff._safe.traits import MASKED_SCORE, Traits, is_passive, library_name

_FURTHEST = 24  # How many steps may lie between a mask and its weight.


def repair_products(flat: Program, facts: Sequence[Fact], source: Program) -> None:
    """Repairs the value of each product that a flat program has from its `source`."""
    edit(flat, after=_Products(flat, facts, source).after)


class _Products:
    def __init__(self, flat: Program, facts: Sequence[Fact], source: Program) -> None:
        self._written = equations(source)
        self._traits, self._inputs = Traits(flat, facts, origins=True), set(flat.inputs)
        self._originals: dict[Node, Node] = {}
        self._failures: dict[int, dict[Node, Node]] = {}

    def after(self, builder: Builder, node: Node) -> Node:
        step = node.step
        if step is None or step.record.linear is not Linear.EACH or not node.is_inexact:
            return node
        x, y, *rest = step.operands
        if x is y or x.scalar or y.scalar or id(step.eqn) not in self._written:
            return node
        zeros = [self._zeros(builder, x, y), self._zeros(builder, y, x)]
        new = builder.call(functools.partial(_repaired, step), node, *zeros, x, y, *rest)
        self._originals[new] = node
        return self._traits.alias(new, node)

    def _zeros(self, builder: Builder, x: Node, other: Node) -> Node:
        """Where `x` is a weight of zero for `other`."""
        origins = self._traits[other].origins
        if not self._traits[x].origins & origins:
            return builder.call(lambda x: x == 0, x)

        @functools.cache
        def masked(node: Node, is_score: bool, depth: int) -> Node:
            """An array like `node` that is 1 at such a zero, or at a score that `exp` makes one."""
            node, test = self._originals.get(node, node), functools.partial(_masks, is_score)
            step = node.step
            if not self._traits[node].origins & origins or (depth and node.scalar is not None):
                return builder.call(test, node)
            if step is not None and not is_score and library_name(step) == compat.SOFTMAX:
                scores = builder.call(
                    lambda m: m * MASKED_SCORE, masked(step.operands[0], True, depth + 1)
                )
                return builder.call(test, *builder.add(step, [scores, *step.operands[1:]]))
            if step is not None and depth < _FURTHEST and (sources := _sources(step, is_score)):
                is_score |= step.primitive is P.exp
                found = {x: masked(x, is_score, depth + 1) for x in sources}
                if step.record.moves:
                    moved = builder.add(step, [found.get(x, x) for x in step.operands])
                    return moved[node.position]
                return builder.call(_either, node, *found.values())
            if step is not None and not (is_passive(step) and _has_only_inputs(step)):
                return builder.call(_either, node)
            failed = self._failed(builder, other, self._traits[node].origins)
            return builder.call(test, node, failed)

        return builder.call(lambda x, m: (x == 0) & (m == 1), x, masked(x, False, 0))

    def _failed(self, builder: Builder, node: Node, origins: int) -> Node:
        """The entries of `node` that a step on values with these origins has made non-finite."""
        known = self._failures.setdefault(origins, {})

        def terms(node: Node) -> list[Node]:
            step = self._originals.get(node, node).step
            is_linked = self._traits[node].origins & origins
            return [x for x in step.operands if x.is_inexact] if step and is_linked else []

        def find(node: Node) -> None:
            step, xs = self._originals.get(node, node).step, terms(node)
            is_data = node in self._inputs or node.constant is not None
            if is_data or not self._traits[node].origins & origins:
                known[node] = builder.call(lambda x: lax.full_like(x, False, bool), node)
            elif step is None or not xs or not _is_plain(step):  # Any entry may have.
                known[node] = builder.call(lambda x: ~jnp.isfinite(x), node)
            else:
                failed = functools.partial(_failed, step.record.kind is Kind.ENTRYWISE)
                known[node] = builder.call(failed, node, *xs, *(known[x] for x in xs))

        return on_demand(node, known, terms, find)


def _is_plain(step: Step) -> bool:
    return (
        step.record.kind is Kind.ENTRYWISE or step.record.linear is Linear.EACH or is_passive(step)
    )


def _has_only_inputs(step: Step) -> bool:
    return all(x.step is None or x.scalar is not None for x in step.operands)


def _sources(step: Step, is_score: bool) -> list[Node]:
    """The operands whose zeros, or masked scores, are the step's."""
    primitive, operands = step.primitive, [x for x in step.operands if x.is_inexact]
    if step.record.moves and step.record.kind is not Kind.CHOICE:
        return operands
    if primitive is P.mul or (is_score and primitive is P.add):
        return [x for x in operands if x.scalar is None]
    return operands[: primitive in ((P.div, P.sub) if is_score else (P.div, P.neg, P.exp))]


def _masks(is_score: bool, x: Any, failed: Any = False) -> Any:
    found = x.real <= MASKED_SCORE if is_score else x == 0
    return (found & ~jnp.any(failed)).astype(x.dtype)


def _either(like: Any, *found: Any) -> Any:
    flags = functools.reduce(lax.bitwise_or, (x == 1 for x in found), lax.full_like(like, 0, bool))
    return flags.astype(like.dtype)


def _failed(is_entrywise: bool, result: Any, *arrays: Any) -> Any:
    """Where a result is not finite though its operands are, or because one of them failed."""
    n = len(arrays) // 2
    flags = [*(~jnp.isfinite(x) for x in arrays[:n]), *arrays[n:]]
    flags = flags if is_entrywise else [x.any() for x in flags]
    is_given, is_inherited = (functools.reduce(lax.bitwise_or, xs) for xs in (flags[:n], flags[n:]))
    return lax.bitwise_and(~jnp.isfinite(result), ~is_given | is_inherited)


def _repaired(step: Step, product: Any, x_is_zero: Any, y_is_zero: Any, *operands: Any) -> Any:
    """The product without the terms that are not finite, unless one of them has a weight."""
    x, y, *rest = operands
    x_is_finite, y_is_finite = jnp.isfinite(x), jnp.isfinite(y)
    if step.primitive is P.mul:
        is_dropped = lax.bitwise_or(
            lax.bitwise_and(x_is_zero, ~y_is_finite), lax.bitwise_and(y_is_zero, ~x_is_finite)
        )
        return reroute(lax.select(is_dropped, lax.full_like(product, 0), product), product)

    def meet(a: Any, b: Any) -> Any:
        return bind(step, [a.astype(x.dtype), b.astype(y.dtype), *rest])[0].real > 0.5

    is_spoilt = meet(~x_is_zero, ~y_is_finite) | meet(~x_is_finite, ~y_is_zero)
    cleaned = (lax.select(jnp.isfinite(z), z, lax.full_like(z, 0)) for z in (x, y))
    (clean,) = bind(step, [*cleaned, *rest])
    return reroute(lax.select(is_spoilt, product, clean), product)
