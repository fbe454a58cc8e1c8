"""What each value is made from, which tells where a zero or an infinity is worth looking for."""

import enum
import functools
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdiff._core.analysis import Analysis, Recursive, finish
from jaxdiff._core.compat import P
from jaxdiff._core.custom import Custom
from jaxdiff._core.ir import Node, Program, Step, all_steps
from jaxdiff._core.primitives import Kind, Linear
from jaxdiff._safe.facts import Extent, Fact, is_flat, is_scaling
from jaxdiff._safe.marks import is_open

LOGARITHMS = (P.log, P.log2, P.log1p, P.log2p1)
EXPONENTIALS = (P.exp, P.exp2, P.expm1, P.exp2m1)
SIGMOIDS = (P.logistic, P.tanh, P.atan)
TAILS = (P.erf, P.erfc, P.igamma, P.igammac)
MASKED_SCORE = -1e4  # What is no greater stands for minus infinity in a softmax.
_SURE = 1  # The bit for all the inputs that are known to be differentiated.


class Odds(enum.IntEnum):
    """How likely an infinity is, judging by where a value comes from or by where it goes."""

    NONE = 0
    LOW = 1
    FAIR = 2
    HIGH = 3


class Slope(enum.IntEnum):
    """When a value's slope can fail to be finite."""

    NEVER = 0
    WITH_VALUE = 1  # If some value on the way is not finite either.
    ALONE = 2


class Trait(NamedTuple):
    """What is known of a value. A set of inputs is an integer, with a bit for each.

    Attributes:
        movers: The inputs that can give it a derivative.
        origins: The inputs and constants that it is computed from, other than through a boolean.
        slope: When its slope can fail to be finite.
        infinite: How likely it is to hold an infinity that stays one nearby.
    """

    movers: int = 0
    origins: int = 0
    slope: Slope = Slope.NEVER
    infinite: Odds = Odds.NONE

    @property
    def is_differentiated(self) -> bool:
        return bool(self.movers & _SURE)

    def moves_without(self, other: "Trait") -> bool:
        """Whether it may be differentiated while `other` is not."""
        return not other.is_differentiated and bool(self.movers & ~other.movers)


class Traits(Analysis[Trait]):
    """The trait of each node of a flat program, and of the programs in it.

    Origins are followed only on request, since they are slow to settle in nested loops.
    """

    def __init__(self, program: Program, facts: Sequence[Fact], *, origins: bool = False) -> None:
        self._has_origins = origins
        self._bits: dict[Hashable, int] = {}
        self._found: dict[Node, Trait] = {}
        self._collect(program, list(map(self._of_input, program.inputs, facts)))

    def __getitem__(self, node: Node) -> Trait:
        return self._found.get(node) or self.constant(node)

    def alias(self, new: Node, old: Node) -> Node:
        """Returns `new`, which takes the place of `old`."""
        self._found[new] = self[old]
        return new

    def constant(self, node: Node) -> Trait:
        value = node.constant
        if not node.is_array or node.aval.dtype == bool:
            return Trait()
        odds = Odds.FAIR if node.is_inexact else Odds.NONE
        if node.is_inexact and isinstance(value, np.ndarray | np.generic | float):
            odds = Odds.HIGH if np.isinf(value).any() else Odds.NONE
        key = id(value) if node.scalar is None else (node.scalar,)
        return Trait(0, self._origin(key), infinite=odds)

    def join(self, a: Trait, b: Trait) -> Trait:
        return Trait(a[0] | b[0], a[1] | b[1], max(a[2], b[2]), max(a[3], b[3]))

    def apply(self, step: Step, operands: list[Trait], facts: Any) -> Recursive[Sequence[Trait]]:
        if is_open(step):
            return (yield self.through(step, operands))[1]
        movers, origins, slope, odds = functools.reduce(self.join, operands, Trait())
        # A number in the code links nothing, unless it is all that a value is made from.
        arrays = [x for x, node in zip(operands, step.operands, strict=True) if node.scalar is None]
        if arrays or not operands:
            origins = _union(x.origins for x in arrays) if arrays else self._origin(step.primitive)
        if step.eqn.effects or step.primitive is P.sign:
            movers |= _SURE * bool(movers or step.eqn.effects)
        if is_flat(step) or not movers:
            movers, slope = 0, Slope.NEVER
        elif not is_passive(step):
            slope = max(slope, Slope.ALONE if is_singular(step) else Slope.WITH_VALUE)
        if step.primitive in LOGARITHMS:
            odds = max(odds, Odds.FAIR)
        elif step.primitive in (*SIGMOIDS, *TAILS) or step.record.kind is Kind.PRODUCT:
            odds = Odds.NONE
        elif step.primitive is P.reduce_sum:
            odds = min(odds, Odds.LOW)
        return [
            Trait(movers, origins, slope, odds)
            if y.is_inexact or not y.is_array
            else Trait(0, 0 if y.aval.dtype == bool else origins)
            for y in step.results
        ]

    def _bit(self, key: Hashable) -> int:
        return self._bits.setdefault(key, 2 << len(self._bits))

    def _origin(self, key: Hashable) -> int:
        return self._bit(key) if self._has_origins else 0

    def _of_input(self, node: Node, fact: Fact) -> Trait:
        own = 0 if node.is_array and node.aval.dtype == bool else self._bit(node)
        origins = own * self._has_origins
        if fact.extent > Extent.UNIFORM:
            return Trait(_SURE, origins, infinite=Odds.LOW)
        odds = Odds.FAIR if node.is_inexact else Odds.NONE
        return Trait(own * fact.varies, origins, infinite=odds)

    def _collect(self, program: Program, inputs: Sequence[Trait]) -> None:
        found = self.of(program, inputs)
        for step in filter(is_open, program.steps):
            seen, _ = finish(self.through(step, [found[x] for x in step.operands]))
            for body in step.layout.bodies:
                self._collect(body.program, body.select(seen))
        self._found.update(found)
        program.memo.clear()


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


def library_name(step: Step) -> str | None:
    """The name of a library's function that has a rule."""
    if not isinstance(step.control, Custom) or step.control.may_be_users(step):
        return None
    return step.control.function(step)[0]


def is_passive(step: Step) -> bool:
    """Whether a step only moves, picks, adds or scales entries."""
    record = step.record
    if step.primitive in (P.mul, P.div):
        return is_scaling(step)
    return record.linear is Linear.ALL or record.picks or record.kind is Kind.CHOICE


def is_singular(step: Step) -> bool:
    """Whether a step's slope can be infinite where its value is finite."""
    return any(
        s.record.singular and not (s.primitive is P.pow and exponent(s) in range(99))
        for s in (step, *all_steps(*step.programs))
    )


def exponent(step: Step) -> Any:
    """The power to which a step raises its last or only base, if that is known."""
    if step.primitive is P.pow:
        power = step.operands[1].scalar
        return None if isinstance(power, complex) else power
    if step.primitive is P.integer_pow:
        return step.params["y"]
    return {P.div: -1, P.rsqrt: -0.5, P.sqrt: 0.5}.get(step.primitive)


def denominator(step: Step) -> int | None:
    """The position of the operand that a step may raise to a negative power."""
    power = exponent(step)
    is_negative = step.primitive is P.pow if power is None else power < 0
    return int(step.primitive is P.div) if is_negative else None
