"""The code of custom derivative rules, which a jaxpr holds only as Python functions."""

import inspect
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import jax
from jax.extend import core

from jaxdiff._core import compat
from jaxdiff._core.report import ReportError
from jaxdiff._core.source import Author, author_of_file
from jaxdiff._core.walk import Scope, scopes
from jaxdiff._rule.traced import is_inexact

_FORWARD = ("custom_jvp_call",)
_TRANSPOSED = ("linear_call",)
_REVERSE = ("custom_vjp_call", "jaxdiff_call", *_TRANSPOSED)

# `defjvps` and `custom_gradient` wrap a rule in functions of this file, which hides its author.
_WRAPPERS = inspect.getfile(jax.custom_gradient)

# A retry costs as much as the rule has operands, so without a limit the total is quadratic.
_RETRIES = 32


def scopes_with_rules(root: Scope) -> Iterator[Scope]:
    """Yields `scopes(root)`, then the scopes of one more derivative of the user's custom rules.

    Raises:
        ReportError: A rule calls one of our tools, and that found a fault.
    """
    program = list(scopes(root))
    yield from program
    rules = []
    for scope in _rule_scopes(program, _FORWARD + _REVERSE):
        rules.append(scope)
        yield scope
    # The same backward pass transposes what a forward rule does to its tangents.
    yield from _rule_scopes(rules, _TRANSPOSED)


def _rule_scopes(program: Iterable[Scope], primitives: Collection[str]) -> Iterator[Scope]:
    seen = set()
    for scope in program:
        for eqn in scope.jaxpr.eqns:
            if eqn.primitive.name not in primitives or not may_be_users(eqn):
                continue
            if (rule := tuple(map(id, eqn.params.values()))) not in seen:
                seen.add(rule)
                for derivative in _derivatives(eqn, scope):
                    yield from scopes(Scope.of(derivative, eqn, scope))


def may_be_users(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive.name in ("jaxdiff_call", *_TRANSPOSED):
        return True  # These do not say who wrote their rule, but cache its trace.
    files = [p.debug_info.func_filename for p in eqn.params.values() if hasattr(p, "debug_info")]
    return any(file in (None, _WRAPPERS) or author_of_file(file) is Author.USER for file in files)


def _derivatives(eqn: core.JaxprEqn, scope: Scope) -> list[Any]:
    """The jaxpr of an equation's derivative or, if its rule refuses that, of the partial ones."""
    # The leading operands are closed-over values or residuals, which have no derivative.
    fixed = sum(eqn.params.get(n, 0) for n in ("num_consts", "num_callee_consts", "num_res"))
    operands = [i for i, x in enumerate(eqn.invars) if i >= fixed and is_inexact(x.aval)]
    if (whole := _trace_derivative(eqn, scope, operands)) is not None:
        return [whole]
    # Only a rule with symbolic zeros can tell which operands are perturbed.
    if not eqn.params.get("symbolic_zeros") or len(operands) == 1:
        return []
    partials = []
    for i in operands[:_RETRIES]:
        try:
            partials.append(_trace_derivative(eqn, scope, [i]))
        finally:
            compat.forget_forward_rule(eqn)
    return [partial for partial in partials if partial is not None]


def _trace_derivative(eqn: core.JaxprEqn, scope: Scope, perturbed: list[int]) -> Any:
    """The jaxpr of an equation's derivative, or `None` if its rule cannot be traced.

    Equations are differentiated one at a time because the program around them may not be
    differentiable, as with a `while_loop`.
    """

    def derivative(*operands: Any) -> Any:
        def apply(*primals: Any) -> list[Any]:
            moving = dict(zip(perturbed, primals, strict=True))
            args = [moving.get(i, x) for i, x in enumerate(operands)]
            outputs = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
            return [y for y in outputs if is_inexact(jax.typeof(y))]

        primals = [operands[i] for i in perturbed]
        if eqn.primitive.name in _FORWARD:
            return jax.jvp(apply, primals, primals)
        outputs, pullback = jax.vjp(apply, *primals)
        return outputs, pullback(outputs)

    try:
        with eqn.ctx.manager, compat.check_vma(checks_vma_in(scope)):
            mesh = jax.sharding.get_abstract_mesh()
            axes = [(name, mesh.shape[name]) for name in mesh.manual_axes]
            return jax.make_jaxpr(derivative, axis_env=axes)(*(x.aval for x in eqn.invars))
    except ReportError:
        raise
    except Exception:
        # A rule may refuse on purpose. Whoever really differentiates it will meet the error.
        return None


def checks_vma_in(scope: Scope | None) -> bool:
    """Whether `check_vma` is in force in a scope."""
    while scope is not None and scope.caller is not None:
        if scope.caller.primitive.name == "shard_map":
            return scope.caller.params["check_vma"]
        scope = scope.parent
    return compat.checks_vma()
