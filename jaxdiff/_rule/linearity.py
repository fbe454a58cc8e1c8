"""Finds a constant term in a backward rule.

JAX refuses to transpose a nonlinear function, but transposes `g + c` as if it were `g`. Forward
mode would then quietly disagree with reverse mode, as it would for a rule that forgets to multiply
by the cotangent. So each value is classed by what it holds when the cotangent is zero.
"""

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdiff._core.analysis import Analysis, Recursive
from jaxdiff._core.ir import Node, Program, Step
from jaxdiff._core.primitives import Kind, Linear
from jaxdiff._rule.refusal import REFUSALS
from jaxdiff._rule.traced import Derivative


class _Term(enum.IntEnum):
    """Ordered so that a sum has the class of its greatest term."""

    ZERO = 0
    LINEAR = 1
    OTHER = 2


def maps_zero_to_zero(derivative: Derivative) -> bool:
    forward, backward = map(Program.of, (derivative.forward, derivative.backward))
    n, terms = derivative.num_residuals, _Terms()
    values = terms.of(forward, [_Term.OTHER] * len(forward.inputs))
    residuals = [values[x] for x in forward.outputs[len(forward.outputs) - n :]]
    found = terms.of(backward, residuals + [_Term.LINEAR] * (len(backward.inputs) - n))
    return all(found[x] is not _Term.OTHER for x in backward.outputs)


class _Terms(Analysis[_Term]):
    def constant(self, node: Node) -> _Term:
        try:
            return _Term.OTHER if np.any(node.constant) else _Term.ZERO
        except TypeError:  # A PRNG key.
            return _Term.OTHER

    def join(self, a: _Term, b: _Term) -> _Term:
        return max(a, b)

    def apply(self, step: Step, operands: list[_Term], facts: Any) -> Recursive[Sequence[_Term]]:
        if step.layout.bodies and step.record.linear is not Linear.LAST:
            return (yield self.through(step, operands))[1]
        if step.record.kind is Kind.IDENTITY or step.primitive in REFUSALS:
            return operands[: len(step.results)]
        term = _term(step, operands)
        return [term if term is _Term.ZERO or y.is_inexact else _Term.OTHER for y in step.results]


def _term(step: Step, operands: list[_Term]) -> _Term:
    floats = [t for t, x in zip(operands, step.operands, strict=True) if x.is_inexact]
    terms, linear = floats or operands or [_Term.OTHER], step.record.linear
    if np.nan_to_num(step.params.get("fill_value") or 0):
        return _Term.OTHER
    if linear is Linear.ALL:
        return max(terms)
    if linear is Linear.EACH:
        return min(terms)
    if linear is Linear.FIRST:
        return terms[0]
    if linear is Linear.LAST:
        if _Term.LINEAR in terms:  # JAX refuses to transpose a solve in anything else.
            return _Term.LINEAR
        has_one_side = step.record.on_matrices and len(step.results) == 1
        return terms[-1] if has_one_side else _Term.OTHER
    # A function of the cotangent alone is linear, or else JAX refuses to transpose it.
    return _Term.LINEAR if max(terms) is _Term.LINEAR else _Term.OTHER
