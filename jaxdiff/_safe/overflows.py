"""Gives a slope of zero to a function that has levelled off further than floats can follow.

In `1 / (1 + exp(x))` the exponential overflows, and in `sqrt(1 - sigmoid(x))` the difference rounds
to zero. The true slope is tiny but not zero, so nothing is discarded: it is written as `0 * x`, and
the logarithm of either still has a slope that is not finite.
"""

import enum
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxdiff._core.compat import P
from jaxdiff._core.flat import Builder
from jaxdiff._core.ir import Node, Program, Step, on_demand
from jaxdiff._safe.cuts import reroute
from jaxdiff._safe.facts import Fact
from jaxdiff._safe.marks import edit, hold, times_zero
from jaxdiff._safe.traits import (
    EXPONENTIALS,
    LOGARITHMS,
    SIGMOIDS,
    Traits,
    denominator,
    exponent,
)

_POLYNOMIAL = (P.add, P.sub, P.mul, P.neg, P.abs, P.square, P.convert_element_type)
_LEVEL = (*EXPONENTIALS, *SIGMOIDS, P.erf, P.erfc)
_DECAY = {P.logistic: 1, P.tanh: 2}  # How fast each nears its limits.
_MOST_TERMS = 32


def absorb(flat: Program, facts: Sequence[Fact]) -> None:
    """Repairs both kinds of slope in a flat program."""
    traits = Traits(flat, facts)
    edit(flat, _Overflows(traits).before, functools.partial(_saturated, traits))


class _Form(enum.IntEnum):
    """What has become of an exponential."""

    SCALE = 0  # If many entries share it, it is a parameter and is not expected to overflow.
    SUM = 1
    LOGARITHM = 2


class _Overflows:
    """Follows each exponential through the entrywise steps that keep its overflow infinite."""

    def __init__(self, traits: Traits) -> None:
        self._traits = traits
        self._forms: dict[Node, _Form] = {}
        self._shadows: dict[Node, tuple[Node, Node]] = {}

    def before(self, builder: Builder, step: Step) -> None:
        if len(step.results) != 1 or not _is_real(step.results[0]):
            return
        (y,), i = step.results, 0 if step.primitive in _LEVEL else denominator(step)
        if i is not None and (form := self._forms.get(x := step.operands[i])) is not None:
            # Against the logarithm of the largest float, no power is small enough.
            is_level = step.primitive in _LEVEL or form is not _Form.LOGARITHM
            if is_level and (form is not _Form.SCALE or x.shape == y.shape):
                step.operands[i] = self._traits.alias(self._absorbed(builder, step, i), x)
        if _grows(step) and self._traits[y].movers:
            self._forms[y] = _Form.SCALE if step.primitive is P.exp else _Form.SUM
        elif terms := self._terms(y):
            own = _Form.SUM if step.primitive in (P.add, P.sub) else _Form.SCALE
            own = _Form.LOGARITHM if step.primitive in LOGARITHMS else own
            self._forms[y] = max(own, *(self._forms[x] for x in terms))

    def _terms(self, node: Node) -> list[Node]:
        """The operands whose overflow makes `node` infinite too."""
        step = node.step
        if step is None or _grows(step):
            return []
        is_first = step.primitive in (P.div, *LOGARITHMS) or (exponent(step) or 0) > 0
        operands = step.operands if step.primitive in _POLYNOMIAL else step.operands[:is_first]
        return [x for x in operands if x in self._forms]

    def _absorbed(self, builder: Builder, step: Step, i: int) -> Node:
        """Operand `i`, but flat where the step gives the same for its least possible size."""
        x = step.operands[i]
        shadow = functools.partial(self._shadow, builder)
        least, zero = on_demand(x, self._shadows, self._terms, shadow)
        operands = list(step.operands)
        if step.primitive is P.div:
            operands[0] = builder.call(lambda a: lax.max(abs(a), lax.full_like(a, 1)), operands[0])
        ends = [builder.add(step, [*operands[:i], y, *operands[i + 1 :]])[0] for y in (x, least)]
        return builder.call(_flat_if_level, x, zero, *ends)

    def _shadow(self, builder: Builder, node: Node) -> None:
        """Finds the value with each overflow at the largest float, and 0 times all that it uses."""
        step, terms = node.step, self._terms(node)
        assert step is not None
        operands = [self._shadows[x][0] if x in terms else x for x in step.operands]
        (least,) = builder.add(step, operands) if terms else step.results
        has_poles = step.primitive in (P.div, *LOGARITHMS)
        zeros = [
            self._shadows[x][1] if x in terms else builder.call(times_zero, x)
            for x in step.operands
            if x.is_inexact and not (x.scalar and math.isfinite(abs(x.scalar)))
        ]
        self._shadows[node] = (
            builder.call(_finite_or_nan if has_poles else _clipped, least),
            builder.call(_total, node, *zeros),
        )


def _grows(step: Step) -> bool:
    if step.primitive is P.pow:
        return isinstance(base := step.operands[0].scalar, int | float) and base > 0
    return step.primitive in (*EXPONENTIALS, P.sinh, P.cosh)


def _is_real(node: Node) -> bool:
    return node.is_inexact and node.aval.dtype.kind != "c"


def _clipped(x: Any) -> Any:
    largest = lax.full_like(x, jnp.finfo(x.dtype).max)
    return lax.clamp(-largest, x, largest)


def _finite_or_nan(x: Any) -> Any:
    return lax.select(lax.is_finite(x), x, lax.full_like(x, jnp.nan))


def _total(like: Any, *terms: Any) -> Any:
    terms = tuple(lax.convert_element_type(x.real, like.dtype) for x in terms)
    return functools.reduce(lax.add, terms, lax.full_like(like, 0))


def _flat_if_level(x: Any, zero: Any, at_infinity: Any, at_least: Any) -> Any:
    info = jnp.finfo(x.dtype)
    is_level = abs(at_infinity - at_least) <= min(float(info.eps), float(info.tiny) ** 0.25)
    is_level = lax.bitwise_and(is_level, jnp.isinf(x) & (zero == 0))
    cases = (jnp.broadcast_to(y, is_level.shape) for y in (lax.stop_gradient(x) + zero, x))
    return lax.select(is_level, *cases)


def _saturated(traits: Traits, builder: Builder, node: Node) -> Node:
    """A fractional power, but flat where its base is zero only because a sigmoid has saturated."""
    step = node.step
    if step is None or step.primitive not in (P.sqrt, P.pow) or not _is_real(node):
        return node
    if exponent(step) in range(-99, 99) or not traits[step.operands[0]].movers:
        return node
    sigmoids, others = _leaves(traits, step.operands[0])
    if not sigmoids or any(traits[x].is_differentiated for x in others):
        return node
    rates = [_DECAY[s.primitive] for s in sigmoids]

    def flat(y: Any, base: Any, *rest: Any) -> Any:
        n = len(step.operands) - 1
        power = lax.convert_element_type(rest[0], y.dtype) if n else lax.full_like(y, 0.5)
        logits = [lax.convert_element_type(z, y.dtype) for z in rest[n : n + len(rates)]]
        depth = functools.reduce(lax.min, (abs(z) * k for z, k in zip(logits, rates, strict=True)))
        # The sigmoids have saturated, and what the power would make of the gap is small as well.
        least = -math.log(float(jnp.finfo(y.dtype).eps))
        is_flat = lax.mul(depth, jnp.minimum(2 * power, 1)) >= least
        is_flat = lax.bitwise_and(is_flat, base == 0) & (y == 0)
        held = hold(y, is_flat, *rest[n + len(rates) :])
        zero = _total(y, *(times_zero(jnp.where(jnp.isinf(z), 0, z)) for z in logits))
        return reroute(y, lax.select(is_flat, held + zero, y))

    logits = [s.operands[0] for s in sigmoids]
    return traits.alias(builder.call(flat, node, *step.operands, *logits, *others), node)


def _leaves(traits: Traits, base: Node) -> tuple[list[Step], list[Node]]:
    """The sigmoids and the other values with derivatives, of which `base` is a polynomial."""
    sigmoids, others, pending = [], [], [base]
    for node in pending:
        step = node.step
        if len(pending) > _MOST_TERMS:
            return [], []
        if step is not None and step.primitive in _DECAY:
            sigmoids.append(step)
        elif step is not None and (
            step.primitive in (*_POLYNOMIAL, P.select_n)
            or (step.primitive is P.integer_pow and exponent(step) > 0)
        ):
            pending += [x for x in step.operands if traits[x].movers and x not in pending]
        else:
            others.append(node)
    return sigmoids, others
