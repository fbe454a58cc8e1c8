"""Finds a constant term in a backward rule.

JAX refuses to transpose a nonlinear function, but transposes `g + c` as if it were `g`. Forward
mode would then quietly disagree with reverse mode, as it would for a rule that forgets to multiply
by the cotangent. So each value is classed by what it holds when the cotangent is zero.
"""

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from jaxdiff._rule.traced import Derivative, is_inexact


class _Term(enum.IntEnum):
    """Ordered so that a sum has the class of its greatest term."""

    ZERO = 0
    LINEAR = 1
    OTHER = 2


# Every float operand of these is a term of the result.
_SUMS = {
    *("add", "add_any", "sub", "neg", "complex", "real", "imag", "conj", "reduce_sum"),
    *("concatenate", "stack", "pad", "select_n", "dynamic_update_slice"),
    *("scatter", "scatter-add", "scatter-sub"),
    *("broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze", "transpose"),
    *("slice", "dynamic_slice", "pvary", "reshard", "sharding_constraint", "stop_gradient"),
}
_PRODUCTS = {"mul", "dot_general"}
# The last operands of these are the inputs of their jaxprs, in order.
_CALLS = {
    *("jit", "closed_call", "remat2", "cond", "scan", "shard_map"),
    *("custom_jvp_call", "custom_vjp_call", "jaxdiff_call"),
}


def maps_zero_to_zero(derivative: Derivative) -> bool:
    forward, backward, n = derivative.forward, derivative.backward, derivative.num_residuals
    values = _classify(forward, [_Term.OTHER] * len(forward.in_avals))
    cotangents = [_Term.LINEAR] * (len(backward.in_avals) - n)
    return _Term.OTHER not in _classify(backward, values[len(values) - n :] + cotangents)


def _constant(value: Any) -> _Term:
    try:
        return _Term.OTHER if np.any(value) else _Term.ZERO
    except TypeError:  # A PRNG key.
        return _Term.OTHER


def _classify(closed: Any, inputs: Sequence[_Term]) -> list[_Term]:
    jaxpr = getattr(closed, "jaxpr", closed)
    terms = dict(zip(jaxpr.invars, inputs, strict=True))
    terms.update(zip(jaxpr.constvars, map(_constant, getattr(closed, "consts", ())), strict=False))

    def read(atom: Any) -> _Term:
        return _constant(atom.val) if isinstance(atom, Literal) else terms.get(atom, _Term.OTHER)

    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        if name in _CALLS:
            results = _classify_call(eqn, list(map(read, eqn.invars)))
        else:
            floats = [atom for atom in eqn.invars if is_inexact(atom.aval)]
            operands = list(map(read, floats or eqn.invars))
            if name in _SUMS:
                term = max(operands, default=_Term.OTHER)
            elif name in _PRODUCTS:
                term = min(operands, default=_Term.OTHER)
            else:  # Linear in the cotangent, or else JAX refuses to transpose it.
                term = _Term.LINEAR if _Term.LINEAR in operands else _Term.OTHER
            results = [
                term if term == _Term.ZERO or is_inexact(var.aval) else _Term.OTHER
                for var in eqn.outvars
            ]
        terms.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _classify_call(eqn: Any, operands: list[_Term]) -> list[_Term]:
    if eqn.primitive.name == "cond":
        bodies, operands = eqn.params["branches"], operands[1:]
    else:
        bodies = [eqn.params.get("jaxpr") or next(iter(jaxprs_in_params(eqn.params)))]
    if eqn.primitive.name == "scan":  # A carry that starts at zero does not stay there.
        floor = _Term.LINEAR if _Term.LINEAR in operands else _Term.OTHER
        operands = [max(term, floor) for term in operands]
    return [max(terms) for terms in zip(*[_classify(b, operands) for b in bodies], strict=True)]
