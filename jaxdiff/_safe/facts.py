"""What can be told of each value at trace time."""

import cmath
import enum
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxdiff._core import compat
from jaxdiff._core.analysis import Analysis, Recursive
from jaxdiff._core.compat import P
from jaxdiff._core.control import Call
from jaxdiff._core.custom import Custom
from jaxdiff._core.ir import Node, Program, Step, all_steps
from jaxdiff._core.primitives import PRINTS, Kind, Linear
from jaxdiff._safe.cuts import reroute_p
from jaxdiff._safe.marks import hold_p, weight_p


class Extent(enum.IntEnum):
    """Which entries are active. A sum has the greatest extent of its terms."""

    NONE = 0
    UNIFORM = 1  # Every entry or none, as JAX's symbolic zeros will settle.
    PARTIAL = 2
    FULL = 3


class Fact(NamedTuple):
    """What is known of a value.

    Attributes:
        extent: Which entries are active. An entry that is not has zero derivatives; in a tangent,
            it is zero itself.
        is_mask: Whether it is a boolean mask or is marked as a weight, perhaps converted or scaled.
        is_zero: Whether it is the constant zero.
        is_tangent: Whether it depends on the tangents or cotangents that a custom rule was given.
        is_nonlinear: Whether a nonlinear step leads to it, which a dead entry might spoil.
    """

    extent: Extent = Extent.NONE
    is_mask: bool = False
    is_zero: bool = False
    is_tangent: bool = False
    is_nonlinear: bool = False

    @property
    def varies(self) -> bool:
        return self.extent is not Extent.NONE

    @property
    def flows(self) -> bool:
        """Whether a derivative can pass through it, if only as the bits of a rule's tangent."""
        return self.varies or self.is_tangent

    def as_tangent(self) -> Extent:
        """Its extent as a term of a tangent."""
        return self.extent if self.is_tangent else Extent.NONE if self.is_zero else Extent.FULL


FIXED, VARYING = Fact(), Fact(Extent.FULL)
TANGENT = Fact(Extent.PARTIAL, is_tangent=True, is_nonlinear=True)


def of_constant(value: object, node: Node) -> Fact:
    if not node.is_array or (node.is_inexact and isinstance(value, jax.core.Tracer)):
        return VARYING
    return Fact(is_mask=node.aval.dtype == bool, is_zero=node.scalar == 0)


def is_flat(step: Step) -> bool:
    """Whether a step's results are constant nearby. The zero of `sign` is a single point."""
    return step.record.flat and step.primitive is not P.sign


def is_scaling(step: Step) -> bool:
    """Whether a product or a quotient only scales by a finite number other than zero."""
    factors = step.operands if step.primitive is P.mul else step.operands[1:]
    return any(x.scalar and cmath.isfinite(x.scalar) for x in factors)


def runs_once(step: Step) -> bool:
    """Whether a step reads the world or a ref, and so cannot be run again for its value."""
    if not step.has_effects:
        return False
    leaves = (s for s in (step, *all_steps(*step.programs)) if not s.layout.bodies)
    return any(
        s.has_effects
        and s.primitive not in PRINTS
        and (s.results or any(map(_is_state, s.operands)))
        for s in leaves
    ) or any(map(_is_state, step.operands))


def _is_state(node: Node) -> bool:
    return not node.is_array


class Facts(Analysis[Fact]):
    """Finds the fact of each value.

    Args:
        in_forward_rule: Whether every backward pass in the program works on a rule's behalf, as
            when `custom_root` builds a Jacobian. Its cotangents then count as tangents.
    """

    def __init__(self, in_forward_rule: bool = False) -> None:
        self._in_forward_rule = in_forward_rule

    def within(self, program: Program, inputs: Sequence[Fact]) -> Recursive[dict[Node, Fact]]:
        """Every boolean is a mask, wherever it comes from: a select takes its complement."""
        return super().within(program, list(map(_typed, program.inputs, inputs)))

    def constant(self, node: Node) -> Fact:
        return of_constant(node.constant, node)

    def join(self, a: Fact, b: Fact) -> Fact:
        # A carry is followed only if something can clip it.
        extents = (a.as_tangent(), b.as_tangent()) if a.is_tangent or b.is_tangent else (a[0], b[0])
        extent = Extent.PARTIAL if Extent.PARTIAL in extents else max(extents)
        return _merged(a, b, Extent.FULL if extent is Extent.UNIFORM else extent)

    def either(self, a: Fact, b: Fact) -> Fact:
        x, y = (a.as_tangent(), b.as_tangent()) if a.is_tangent or b.is_tangent else (a[0], b[0])
        return _merged(a, b, x if x is y else Extent.PARTIAL)

    def apply(self, step: Step, operands: list[Fact], facts: object) -> Recursive[Sequence[Fact]]:
        is_tangent = any(x.is_tangent for x in operands)
        if self._in_forward_rule and any(map(_may_be_seed, step.operands, operands)):
            is_tangent |= compat.is_backward(step.source_info)
        varies = not is_flat(step) and any(x.varies for x in operands)
        nonlinear = any(x.is_nonlinear for x in operands)
        if step.eqn.effects and runs_once(step):
            results = [Fact(Extent.FULL, is_tangent=is_tangent)] * len(step.results)
        elif step.layout.bodies and (varies or is_tangent or isinstance(step.control, Call)):
            results = yield self._nested(step, operands, is_tangent)
        elif step.record.kind is Kind.IDENTITY and step.record.moves and not step.record.flat:
            results = operands
        elif is_tangent:
            results = [TANGENT._replace(extent=_support(step, operands))] * len(step.results)
        else:
            is_mask = _is_mask(step, operands)
            extent = _activity(step, operands, is_mask) if varies else Extent.NONE
            if step.record.kind is Kind.OPAQUE or not varies:
                nonlinear = False
            elif step.record.linear is not Linear.ALL:
                nonlinear = True
            floats = [x for x, node in zip(operands, step.operands, strict=True) if node.is_inexact]
            is_zero = step.record.moves and all(x.is_zero for x in floats or operands)
            is_zero &= not step.params.get("fill_value")
            results = [Fact(extent, is_mask, is_zero, False, nonlinear)] * len(step.results)
        return list(map(_typed, step.results, results))

    def _nested(self, step: Step, operands: list[Fact], tangent: bool) -> Recursive[list[Fact]]:
        seen, results = yield self.through(step, operands)
        if isinstance(step.control, Custom) or step.primitive is P.custom_linear_solve:
            if tangent and step.layout.carry:
                b = [operands[i].as_tangent() for i in step.layout.carry]
                extent = Extent.FULL if Extent.FULL in b else Extent.PARTIAL
                return [TANGENT._replace(extent=extent)] * len(results)
            # A rule may pass a derivative where the code does not.
            whole, partial = (Fact(e, is_nonlinear=True) for e in (Extent.FULL, Extent.PARTIAL))
            return [
                y
                if y.is_tangent
                else whole
                if y.extent is Extent.FULL or step.layout.carry
                else partial
                for y in results
            ]
        if not is_steered_by_tangent(self, step, seen):
            return results
        # What a loop computes then depends on the tangents, by way of its number of turns.
        return [y._replace(extent=y.as_tangent(), is_tangent=True) for y in results]


FACTS, IN_FORWARD_RULE = Facts(), Facts(in_forward_rule=True)


def _may_be_seed(node: Node, fact: Fact) -> bool:
    """Whether a value can be the constant cotangent that `grad` or `jacrev` starts from."""
    return node.is_inexact and not fact.varies and node.scalar in (None, 1)


def is_steered_by_tangent(facts: Facts, step: Step, operands: Sequence[Fact]) -> bool:
    """Whether the value of a tangent picks a step's branch, or ends its loop."""
    if step.primitive is P.while_ and any(x.is_tangent for x in operands):
        (test,) = step.layout.helpers
        return facts.of(test.program, test.select(operands))[test.program.outputs[0]].is_tangent
    return step.primitive is P.cond and operands[0].is_tangent


def _merged(a: Fact, b: Fact, extent: Extent) -> Fact:
    return Fact(
        extent,
        a.is_mask and b.is_mask,
        a.is_zero and b.is_zero,
        a.is_tangent or b.is_tangent,
        a.is_nonlinear or b.is_nonlinear,
    )


def _typed(node: Node, fact: Fact) -> Fact:
    if node.is_inexact:
        return fact._replace(extent=Extent.PARTIAL) if fact.is_tangent and not fact.varies else fact
    if not node.is_array:
        return VARYING
    is_mask = not fact.is_tangent and (fact.is_mask or node.aval.dtype == bool)
    return Fact(Extent.NONE, is_mask, fact.is_zero, fact.is_tangent)


def _is_mask(step: Step, operands: Sequence[Fact]) -> bool:
    """Whether the result is zero wherever some boolean mask is False."""
    primitive = step.primitive
    if primitive is weight_p:
        return operands[0].is_mask or operands[0].extent is not Extent.FULL
    if primitive is P.mul:
        return operands[0].is_mask or operands[1].is_mask
    if primitive is P.sub:
        return operands[1].is_mask and not operands[1].varies and step.operands[0].scalar == 1
    if primitive is P.select_n:  # `where(mask, 1.0, 0.0)` is a conversion too.
        cases = [node.scalar for node in step.operands[1:]]
        return 0 in cases and None not in cases
    is_moved = step.record.moves and step.record.kind is not Kind.CHOICE
    return (is_moved or primitive is P.div or primitive is P.neg) and operands[0].is_mask


def _activity(step: Step, operands: Sequence[Fact], is_mask: bool) -> Extent:
    record = step.record
    extents = [x.extent for x, node in zip(operands, step.operands, strict=True) if node.is_inexact]
    if step.primitive is reroute_p:
        return extents[1] or Extent.PARTIAL
    if step.primitive is hold_p:
        return extents[0] if Extent.FULL in extents[1:] else Extent.PARTIAL
    if record.kind is Kind.PRODUCT and record.linear is Linear.EACH:
        pairs = zip((x.extent for x in operands[:2]), operands[1::-1], strict=True)
        is_whole = any(e in (Extent.UNIFORM, Extent.FULL) and not x.is_mask for e, x in pairs)
        return Extent.FULL if is_whole else Extent.PARTIAL
    if record.kind in (Kind.OPAQUE, Kind.PRODUCT, Kind.IDENTITY) or step.primitive is P.scatter_mul:
        return Extent.FULL  # Of a sum over devices, another device's term may be active.
    if record.picks or record.kind in (Kind.SPARSE, Kind.CHOICE):
        return _picked(extents)
    return Extent.PARTIAL if is_mask and step.primitive is P.mul else max(extents)


def _support(step: Step, operands: Sequence[Fact]) -> Extent:
    """The extent of a result that is a tangent."""
    record = step.record
    floats = [x for x, node in zip(operands, step.operands, strict=True) if node.is_inexact]
    extents = [x.as_tangent() for x in floats]
    if not floats or record.kind in (Kind.OPAQUE, Kind.CHOICE, Kind.IDENTITY):
        return Extent.FULL
    if record.linear is Linear.ALL:
        if np.nan_to_num(step.params.get("fill_value") or 0):
            return Extent.FULL
        return _picked(extents) if record.picks or record.kind is Kind.SPARSE else max(extents)
    if record.linear is Linear.EACH:
        if not any(x.is_tangent for x in floats):
            return Extent.FULL
        is_partial = any(x.is_mask or (x.is_tangent and x.extent < Extent.FULL) for x in floats)
        return Extent.PARTIAL if is_partial else Extent.FULL
    if step.primitive is P.div or step.primitive is P.triangular_solve:
        own = floats[step.primitive is not P.div]
        return own.extent if own.is_tangent else Extent.FULL
    keeps_zero = record.kind is Kind.ENTRYWISE and record.keeps_zero and step.primitive is not P.pow
    if not keeps_zero or step.params.get("y", 1) < 1:
        return Extent.FULL
    return max((x.extent for x in floats if x.is_tangent), default=Extent.FULL)


def _picked(extents: Sequence[Extent]) -> Extent:
    """The extent of a result that takes each entry from one of the operands."""
    return min(extents) if len(extents) == 1 or min(extents) is Extent.FULL else Extent.PARTIAL
