"""The code of custom derivative rules, which a jaxpr holds only as Python functions."""

from collections.abc import Iterator
from typing import Any

import jax
from jax.extend import core

from jaxdiff import _compat
from jaxdiff._jaxpr.source import Author, author_of_file
from jaxdiff._jaxpr.walk import Scope, scopes

_FORWARD = ("custom_jvp_call",)
_REVERSE = ("custom_vjp_call", "jaxdiff_call")


def scopes_with_rules(root: Scope) -> Iterator[Scope]:
    """Yields `scopes(root)`, then the scopes of one more derivative of the user's custom rules."""
    program = list(scopes(root))
    yield from program
    seen = set()
    for scope in program:
        for eqn in filter(_has_user_rule, scope.jaxpr.eqns):
            rule = tuple(map(id, eqn.params.values()))
            if rule not in seen and (derivative := _trace_derivative(eqn, scope)) is not None:
                yield from scopes(Scope.of(derivative, eqn, scope))
            seen.add(rule)


def _has_user_rule(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive.name not in _FORWARD + _REVERSE:
        return False
    if eqn.primitive.name == "jaxdiff_call":
        return True  # It does not say who wrote its rule, but caches the rule's trace.
    files = [p.debug_info.func_filename for p in eqn.params.values() if hasattr(p, "debug_info")]
    return any(file is None or author_of_file(file) is Author.USER for file in files)


def _trace_derivative(eqn: core.JaxprEqn, scope: Scope) -> Any:
    """The jaxpr of an equation's derivative, or `None` if its rule cannot be traced.

    Equations are differentiated one at a time because the program around them may not be
    differentiable, as with a `while_loop`.
    """

    def derivative(*operands: Any) -> Any:
        def apply(*inexact: Any) -> list[Any]:
            rest = iter(inexact)
            args = [next(rest) if varies else x for x, varies in zip(operands, mask, strict=True)]
            outputs = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
            return [y for y in outputs if _is_inexact(y)]

        # The leading operands are closed-over values, for which a rule gives no derivative.
        closed = eqn.params.get("num_consts", 0)
        mask = [i >= closed and _is_inexact(x) for i, x in enumerate(operands)]
        primals = [x for x, varies in zip(operands, mask, strict=True) if varies]
        if eqn.primitive.name in _FORWARD:
            return jax.jvp(apply, primals, primals)
        outputs, pullback = jax.vjp(apply, *primals)
        return outputs, pullback(outputs)

    try:
        with eqn.ctx.manager, _compat.check_vma(_checks_vma(scope)):
            mesh = jax.sharding.get_abstract_mesh()
            axes = [(name, mesh.shape[name]) for name in mesh.manual_axes]
            return jax.make_jaxpr(derivative, axis_env=axes)(*(x.aval for x in eqn.invars))
    except Exception:
        # A rule may refuse on purpose. Whoever really differentiates it will meet the error.
        return None


def _checks_vma(scope: Scope | None) -> bool:
    while scope is not None and scope.caller is not None:
        if scope.caller.primitive.name == "shard_map":
            return scope.caller.params["check_vma"]
        scope = scope.parent
    return _compat.checks_vma()


def _is_inexact(x: Any) -> bool:
    return jax.dtypes.issubdtype(jax.typeof(x).dtype, jax.numpy.inexact)
