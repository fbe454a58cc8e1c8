"""How the operands and results of a call, loop or branch line up with those of its jaxprs."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from jaxdiff._core import compat
from jaxdiff._core.walk import Scope, subjaxprs
from jaxdiff._plan.steps import Steps

_CALLS = ("jit", "remat2", "shard_map", "closed_call", "call", "eval_jaxpr")

# JAX differentiates these by their rule, and never looks at their body.
RULES = {
    "custom_jvp_call": "custom_jvp",
    "custom_vjp_call": "custom_vjp",
    "jaxdiff_call": "jaxdiff.custom_vjp",
    "custom_linear_solve": "custom_linear_solve",
}


class Bodies(NamedTuple):
    """The jaxprs that JAX differentiates in an equation's place. Each yields all its results.

    Attributes:
        scopes: The one body, or the branches.
        skipped: How many leading operands only steer, and are no input of a body.
        carried: The inputs that the leading results come back to.
    """

    scopes: Sequence[Scope]
    skipped: int = 0
    carried: range = range(0)


def unrolled_size(jaxpr: Any, known: dict[Hashable, Any]) -> Steps[int]:
    """The number of equations, with those of a shared jaxpr counted at each call."""
    jaxpr = Scope.of(jaxpr).jaxpr
    if id(jaxpr) not in known:
        size = len(jaxpr.eqns)
        for eqn in jaxpr.eqns:
            for inner in subjaxprs(eqn):
                size += yield unrolled_size(inner, known)
        # Holding a jaxpr keeps its id from being used again.
        known[id(jaxpr)] = jaxpr, size
    return known[id(jaxpr)][1]


def bodies(eqn: core.JaxprEqn, scope: Scope) -> Bodies | None:
    """Returns `None` for an equation that has a derivative rule of its own, or none at all."""
    name = eqn.primitive.name
    if name == "while":
        body = Scope.of(eqn.params["body_jaxpr"], eqn, scope)
        carried = range(eqn.params["body_nconsts"], len(body.jaxpr.invars))
        return Bodies([body], eqn.params["cond_nconsts"], carried)
    if name not in ("scan", "cond", *_CALLS):
        return None
    inner = [Scope.of(jaxpr, eqn, scope) for jaxpr in subjaxprs(eqn)]
    if name == "scan":
        consts, carry = compat.scan_layout(eqn)
        return Bodies(inner, carried=range(consts, consts + carry))
    return Bodies(inner, skipped=int(name == "cond"))
