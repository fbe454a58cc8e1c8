"""Marks the steps at which a zero or an infinity that is not differentiated discards the rest.

`0 * f(x)` does not depend on x, and nor does `inf * x` or `x - inf`. A frame tells at run time
which such entries are inactive, and so a pole of a differentiated value discards nothing. Looking
has a cost, so a step is marked only if what comes before and after it makes that worthwhile.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdiff._core import compat
from jaxdiff._core.compat import P
from jaxdiff._core.flat import Builder
from jaxdiff._core.ir import Node, Program, Step, all_steps, made_by
from jaxdiff._core.primitives import Kind, Linear
from jaxdiff._safe.cuts import nonzero, reroute_p
from jaxdiff._safe.facts import Fact
from jaxdiff._safe.marks import edit, equations, hold, is_open, no_weight, weight
from jaxdiff._safe.traits import (
    EXPONENTIALS,
    LOGARITHMS,
    MASKED_SCORE,
    SIGMOIDS,
    TAILS,
    Odds,
    Slope,
    Traits,
    denominator,
    is_passive,
    is_singular,
    library_name,
)

_SUMS = (P.add, P.add_any, P.sub)
_ABSORBING = (P.mul, P.div, P.pow, P.igamma, P.igammac)
_ENOUGH = Odds.LOW + Odds.HIGH  # Of the odds from before a step and those from after it.


class Need(NamedTuple):
    """What the steps after a value make of its infinities and zeros.

    Attributes:
        absorbed: The odds that they are meant for an infinity, whose tangent must then be finite.
        inactive: The same, if they must also know that it is inactive.
        zeros: `LOW` if a zero reaches a singular step, and `HIGH` if what comes of it is absorbed.
        spoils: Whether an infinity reaches a matrix product, and so is not worth a thought.
    """

    absorbed: Odds = Odds.NONE
    inactive: Odds = Odds.NONE
    zeros: Odds = Odds.NONE
    spoils: bool = False

    def __or__(self, other: "Need") -> "Need":
        return self if self == other else Need._make(map(max, self, other))

    @property
    def net(self) -> "Need":
        return Need(zeros=self.zeros, spoils=True) if self.spoils else self


def mark(flat: Program, facts: Sequence[Fact], source: Program, everywhere: bool = False) -> None:
    """Adds the marks to a flat program.

    Args:
        flat: The program.
        facts: What is known of its inputs.
        source: The program that it was made from. A `0 * x` that a repair has added is no discard.
        everywhere: Whether any factor may be a zero that meets a NaN.
    """
    marker = _Marker(flat, facts, source, everywhere)
    edit(flat, marker.before, marker.after)


class _Marker:
    def __init__(
        self, flat: Program, facts: Sequence[Fact], source: Program, everywhere: bool
    ) -> None:
        self._traits, self._everywhere = Traits(flat, facts), everywhere
        self._inputs, self._written = set(flat.inputs), equations(source)
        self._needs: defaultdict[Node, Need] = defaultdict(Need)
        self._sweep(flat)

    def before(self, builder: Builder, step: Step) -> None:
        if step.primitive is not P.div and step.record.linear is not Linear.EACH:
            return
        for i, (x, other) in enumerate([step.operands[:2], step.operands[1::-1]]):
            if x.scalar == 0 and id(step.eqn) not in self._written:
                step.operands[i] = self._traits.alias(builder.call(no_weight, x), x)
            elif not (i and step.primitive is P.div) and self._is_weight(step, i, x, other):
                step.operands[i] = self._traits.alias(builder.call(weight, x), x)

    def after(self, builder: Builder, node: Node) -> Node:
        if not self._traits[node].movers or not node.is_inexact or node.aval.dtype.kind == "c":
            return node
        return self._traits.alias(self._held(builder, node, self._needs[node].net), node)

    def _held(self, builder: Builder, node: Node, need: Need) -> Node:
        step, is_expected = node.step, need.inactive is Odds.HIGH
        if step is None:
            is_held = is_expected and node in self._inputs
            return builder.call(lambda x: hold(x, jnp.isinf(x)), node) if is_held else node
        name = library_name(step)
        if name in compat.XLOGY:
            return self._without_counts(builder, step)
        if name == compat.SOFTMAX and need.zeros and _is_aligned(step):
            return builder.call(_held_by_score, node, step.operands[0])
        if step.primitive is P.reduce_sum and is_expected and self._traits[node].infinite:
            held = functools.partial(_held_by_term, step.params["axes"])
            return builder.call(held, node, step.operands[0])
        for x in self._infinite(step, need):
            node = builder.call(_held_by_infinity, node, x)
        return node

    def _is_weight(self, step: Step, i: int, x: Node, other: Node) -> bool:
        """Whether operand `i` may be an inactive zero, and it matters what that multiplies."""
        own, theirs = self._traits[x], self._traits[other]
        is_any = self._everywhere and step.primitive is not P.div
        zeros = Odds.HIGH if is_any else self._needs[step.results[0]].zeros
        if not theirs.movers or x is other:
            return False
        if zeros is not Odds.HIGH and not theirs.moves_without(own):
            is_guarded = step.primitive is P.mul and bool(made_by(x, P.select_n))
            return is_guarded and theirs.slope is Slope.ALONE
        # A matrix or a numerator is seldom a mask, so it is not searched for the sake of a NaN.
        is_vector = step.primitive is P.mul or (
            step.primitive is P.dot_general and set(step.labels[0][i]) <= set(step.labels[0][1 - i])
        )
        least = Slope.WITH_VALUE if is_vector else Slope.ALONE
        return (bool(zeros) or theirs.slope >= least) and _has_unknown_zeros(x)

    def _infinite(self, step: Step, need: Need) -> Iterator[Node]:
        """The operands whose infinities may have to make a step's result a constant."""
        if step.primitive not in (*_SUMS, *_ABSORBING, *EXPONENTIALS):
            return
        for x, other in dict.fromkeys(zip(step.operands, step.operands[::-1], strict=True)):
            own, odds = self._traits[x], need.absorbed
            if step.primitive in EXPONENTIALS:
                odds = odds and max(odds, Odds.FAIR)
            elif x is other or not self._traits[other].movers:
                continue
            elif step.primitive in TAILS:
                odds = Odds.HIGH
            elif step.primitive in _SUMS:  # Its tangent is finite if the other term's is.
                is_steep = other.step and is_singular(other.step) and not own.is_differentiated
                odds = odds if is_steep else need.inactive
            if x.is_inexact and odds + own.infinite >= _ENOUGH:
                yield x

    def _without_counts(self, builder: Builder, step: Step) -> Node:
        """The result of `xlogy`, whose rule divides 0 by 0 where x and y vanish."""
        (x, y, *rest), (result,) = step.operands, step.results
        if not self._traits[y].movers or x.scalar or x is y:
            return result
        # Under `vmap`, only the step itself knows how its operands line up.
        operands = (
            builder.call(lax.stop_gradient, x),
            builder.call(lambda y: lax.full_like(y, 2), y),
        )
        (probe,) = builder.add(step, [*operands, *rest])
        return builder.call(
            lambda r, probe, x: hold(r, ~nonzero(probe) & ~jnp.isnan(r), x.sum()), result, probe, x
        )

    def _sweep(self, program: Program) -> None:
        needs = self._needs
        for step in reversed(program.steps):
            if is_open(step):
                self._sweep_bodies(step)
            elif step.results and not step.record.flat:
                need = functools.reduce(Need.__or__, (needs[y] for y in step.results)).net
                if self._everywhere and step.record.linear is Linear.EACH:
                    need = need._replace(zeros=Odds.HIGH)
                for i, x in enumerate(step.operands):
                    if x.is_inexact:
                        needs[x] |= _passed(step, i, need)

    def _sweep_bodies(self, step: Step) -> None:
        needs, carry = self._needs, step.layout.carry
        for body in step.layout.bodies:
            inputs = dict(zip(body.positions, body.program.inputs, strict=True))
            wanted = [needs[y] for y in step.results]
            while True:
                for y, need in zip(body.program.outputs, wanted, strict=True):
                    needs[y] |= need
                self._sweep(body.program)
                wider = [need | needs[inputs[i]] for need, i in zip(wanted, carry, strict=False)]
                if wider == wanted[: len(carry)]:
                    break
                wanted[: len(carry)] = wider
            for i, x in inputs.items():
                needs[step.operands[i]] |= needs[x]


def _passed(step: Step, i: int, need: Need) -> Need:
    """The need of operand `i`, from that of a step's results."""
    primitive, record, name = step.primitive, step.record, library_name(step)
    odds, _, zeros, spoils = need
    if record.kind is Kind.PRODUCT:
        return Need(zeros=zeros if zeros is Odds.HIGH else Odds.NONE, spoils=True)
    if is_passive(step):
        picks = record.picks or record.kind is Kind.CHOICE
        if not (picks or record.moves or record.kind is Kind.ENTRYWISE):
            return need._replace(spoils=False) if need.inactive is Odds.HIGH else Need(zeros=zeros)
        return Need(*need[:2], Odds.NONE if primitive is P.sub else zeros, spoils and not picks)
    is_log_sum = name in compat.LOG_SUM_EXP and all(x.scalar is None for x in step.operands)
    if primitive in (*TAILS, P.cumlogsumexp) or name in compat.NORMAL_CDF or (is_log_sum and odds):
        return Need(Odds.HIGH, Odds.HIGH)
    is_exponential = primitive in EXPONENTIALS or name == compat.SOFTMAX
    if is_exponential and (odds or zeros is Odds.HIGH):
        odds = max(odds, Odds.FAIR, zeros)
        return Need(odds, odds)
    if is_exponential or primitive in SIGMOIDS or name in compat.LOG_SUM_EXP:
        return Need(Odds.FAIR, odds if name else Odds.NONE)
    if primitive in LOGARITHMS:
        return Need(min(odds, Odds.FAIR), min(odds, Odds.FAIR), Odds.HIGH if odds else Odds.LOW)
    if primitive is not P.pow and denominator(step) == i:
        return Need(Odds.LOW, Odds.LOW)
    is_product = primitive in (P.mul, P.div)
    if is_singular(step):
        zeros = max(zeros, Odds.LOW)
    elif not (is_product or record.keeps_zero):
        zeros = Odds.NONE
    odds = odds if record.kind is Kind.ENTRYWISE or name else Odds.NONE
    return Need(odds, odds, zeros, spoils and is_product)


def _is_aligned(step: Step) -> bool:
    """Whether a function's result has the axes of its first operand, which `vmap` may change."""
    is_moved = any(other.primitive is P.transpose for other in all_steps(step.body))
    return not is_moved and step.operands[0].shape == step.results[0].shape


def _has_unknown_zeros(node: Node) -> bool:
    """Whether a factor may have zeros that are meant to discard, and is not a mask already."""
    while step := made_by(node, P.broadcast_in_dim, P.reshape, P.convert_element_type, P.pvary):
        node = step.operands[0]
    if node.aval.dtype == bool or node.scalar:
        return False
    if step := made_by(node, reroute_p):
        return step.operands[0].scalar is None
    return not isinstance(node.constant, np.ndarray) or not np.asarray(node.constant).all()


def _held_by_infinity(result: Any, operand: Any) -> Any:
    return hold(result, lax.bitwise_and(jnp.isinf(operand), lax.eq(result, result)), operand)


def _held_by_score(weights: Any, scores: Any) -> Any:
    return hold(weights, (weights == 0) & (scores <= MASKED_SCORE), scores)


def _held_by_term(axes: Sequence[int], total: Any, terms: Any) -> Any:
    """The least term is inactive just where all that are minus infinity are."""
    return hold(total, total == -np.inf, lax.reduce_min(terms, axes))
