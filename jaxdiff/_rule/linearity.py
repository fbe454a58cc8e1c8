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

from jaxdiff._core.compat import open_jaxpr
from jaxdiff._rule.traced import Derivative, is_inexact


class _Term(enum.IntEnum):
    """Ordered so that a sum has the class of its greatest term."""

    ZERO = 0
    LINEAR = 1
    OTHER = 2


# These map zeros to zeros, and each float operand is a term of the result.
_SUMS = {
    *("add", "add_any", "sub", "neg", "complex", "real", "imag", "conj", "reduce_sum", "cumsum"),
    *("concatenate", "stack", "pad", "select_n", "dynamic_update_slice"),
    *("scatter", "scatter-add", "scatter-sub", "gather", "slice", "dynamic_slice", "split", "rev"),
    *("broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze", "transpose"),
    *("pvary", "reshard", "sharding_constraint", "stop_gradient"),
}
# These vanish with any one operand.
_PRODUCTS = {"mul", "dot_general", "conv_general_dilated", "ragged_dot_general"}
# These vanish with their first operand.
_QUOTIENTS = {"div", "scatter-mul", "select_and_scatter_add", "select_and_gather_add"}
# These are linear in their right-hand side, and JAX refuses to transpose them in anything else.
_SOLVES = {"custom_linear_solve", "triangular_solve", "tridiagonal_solve", "linear_call"}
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
    jaxpr, consts = open_jaxpr(closed)
    terms = dict(zip(jaxpr.invars, inputs, strict=True))
    terms.update(zip(jaxpr.constvars, map(_constant, consts), strict=False))

    def read(atom: Any) -> _Term:
        return _constant(atom.val) if isinstance(atom, Literal) else terms.get(atom, _Term.OTHER)

    for eqn in jaxpr.eqns:
        operands = list(map(read, eqn.invars))
        if eqn.primitive.name in _CALLS:
            results = _classify_call(eqn, operands)
        elif eqn.primitive.name == "optimization_barrier":
            results = operands
        else:
            term = _classify_result(eqn, operands)
            results = [
                term if term == _Term.ZERO or is_inexact(var.aval) else _Term.OTHER
                for var in eqn.outvars
            ]
        terms.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _classify_result(eqn: Any, operands: list[_Term]) -> _Term:
    name = eqn.primitive.name
    floats = [t for t, x in zip(operands, eqn.invars, strict=True) if is_inexact(x.aval)]
    terms = floats or operands or [_Term.OTHER]
    if name == "gather" and np.nan_to_num(eqn.params["fill_value"] or 0):
        return _Term.OTHER
    if name in _SUMS:
        return max(terms)
    if name in _PRODUCTS:
        return min(terms)
    if name in _QUOTIENTS:
        return terms[0]
    if name in _SOLVES:
        return _Term.LINEAR if _Term.LINEAR in terms else _Term.OTHER
    # A function of the cotangent alone is linear, or else JAX refuses to transpose it.
    return _Term.LINEAR if max(terms) == _Term.LINEAR else _Term.OTHER


def _classify_call(eqn: Any, operands: list[_Term]) -> list[_Term]:
    if eqn.primitive.name == "cond":
        branches = [_classify(branch, operands[1:]) for branch in eqn.params["branches"]]
        return [max(terms) for terms in zip(*branches, strict=True)]
    body = eqn.params.get("jaxpr") or next(iter(jaxprs_in_params(eqn.params)))
    results = _classify(body, operands)
    if eqn.primitive.name == "scan":
        # Carries keep their rank. They are the first results, and the last operands that do.
        carries = sum(
            x.aval.ndim == y.ndim for x, y in zip(eqn.outvars, body.out_avals, strict=True)
        )
        end = sum(x.aval.ndim == y.ndim for x, y in zip(eqn.invars, body.in_avals, strict=True))
        carry = slice(end - carries, end)
        while (joined := list(map(max, operands[carry], results))) != operands[carry]:
            operands[carry] = joined
            results = _classify(body, operands)
        results[:carries] = joined
    return results
