"""Repairs values: a NaN or an infinity times a weight of zero is 0.

A zero is no weight if it may have caused the other factor's infinity, as in `x * (1 / x)`. So it
counts only if it comes from a value that has no origin in common with the other factor, such as a
mask, or from an input while no step on the way to the other factor has left the finite numbers.
None of that depends on what is being differentiated.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxdiff._core.compat import P
from jaxdiff._core.flat import Builder
from jaxdiff._core.ir import Node, Program, Step, bind, on_demand
from jaxdiff._core.primitives import Kind, Linear
from jaxdiff._safe.cuts import reroute
from jaxdiff._safe.facts import Fact
from jaxdiff._safe.marks import edit, is_open
from jaxdiff._safe.traits import Traits, is_passive

_MASKED = -1e4  # A score that is added or selected masks if it is no greater.
_FURTHEST = 24  # How many steps may lie between a mask and its weight.


def repair_products(flat: Program, facts: Sequence[Fact]) -> None:
    """Gives each product in a flat program its repaired value. Its derivatives stay."""
    edit(flat, after=_Products(flat, facts).after)


class _Products:
    def __init__(self, flat: Program, facts: Sequence[Fact]) -> None:
        self._traits, self._inputs = Traits(flat, facts), set(flat.inputs)
        self._originals: dict[Node, Node] = {}
        self._failures: dict[Node, Node | None] = {}

    def after(self, builder: Builder, node: Node) -> Node:
        step = node.step
        if step is None or step.record.linear is not Linear.EACH or not node.is_inexact:
            return node
        x, y, *rest = step.operands
        if x is y or x.scalar or y.scalar:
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
        failure = on_demand(other, self._failures, self._terms, lambda y: self._fail(builder, y))

        @functools.cache
        def masked(node: Node, is_score: bool, depth: int) -> Node:
            """An array like `node` that is 1 at such a zero, or at a score that `exp` makes one."""
            node, test = self._originals.get(node, node), functools.partial(_masks, is_score)
            step = node.step
            if not self._traits[node].origins & origins or (depth and node.scalar is not None):
                return builder.call(test, node)
            if step is not None and depth < _FURTHEST and (sources := _sources(step, is_score)):
                is_score |= step.primitive is P.exp
                found = {x: masked(x, is_score, depth + 1) for x in sources}
                if step.record.moves:
                    return builder.add(step, [found.get(x, x) for x in step.operands])[
                        node.position
                    ]
                return builder.call(_either, node, *found.values())
            if step is not None and not is_passive(step):
                return builder.call(_either, node)
            return builder.call(test, node, *[failure] if failure else [])

        return builder.call(lambda x, m: (x == 0) & (m == 1), x, masked(x, False, 0))

    def _terms(self, node: Node) -> list[Node]:
        step = self._originals.get(node, node).step
        return [] if step is None else [x for x in step.operands if x.is_inexact]

    def _fail(self, builder: Builder, node: Node) -> None:
        """Finds whether some step up to `node` may have made a NaN or an infinity of its own."""
        step, terms = self._originals.get(node, node).step, self._terms(node)
        flags = [flag for x in terms if (flag := self._failures[x]) is not None]
        if step is None:  # What comes into a loop or a branch may have been made anywhere.
            is_data = node in self._inputs or node.constant is not None
            flags += [] if is_data else [builder.call(_is_new_failure, node)]
        elif not is_passive(step) and step.record.kind is not Kind.PRODUCT:
            is_alike = not is_open(step) and all(x.shape in ((), node.shape) for x in terms)
            known = terms if is_alike or step.record.kind is Kind.ENTRYWISE else []
            flags.append(builder.call(_is_new_failure, node, *known))
        either = functools.partial(builder.call, lax.bitwise_or)
        self._failures[node] = functools.reduce(either, dict.fromkeys(flags)) if flags else None


def _sources(step: Step, is_score: bool) -> list[Node]:
    """The operands whose zeros, or masked scores, are the step's."""
    primitive, operands = step.primitive, [x for x in step.operands if x.is_inexact]
    if step.record.moves and step.record.kind is not Kind.CHOICE:
        return operands
    if primitive is P.mul or (is_score and primitive is P.add):
        return [x for x in operands if x.scalar is None]
    return operands[: primitive in ((P.div, P.sub) if is_score else (P.div, P.neg, P.exp))]


def _masks(is_score: bool, x: Any, failure: Any = False) -> Any:
    found = x.real <= _MASKED if is_score else x == 0
    return (found & jnp.logical_not(failure)).astype(x.dtype)


def _either(like: Any, *found: Any) -> Any:
    flags = functools.reduce(lax.bitwise_or, (x == 1 for x in found), lax.full_like(like, 0, bool))
    return flags.astype(like.dtype)


def _is_new_failure(result: Any, *operands: Any) -> Any:
    finite = map(jnp.isfinite, operands)
    return functools.reduce(lax.bitwise_and, finite, ~jnp.isfinite(result)).any()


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
