"""Gives a function with a custom rule a new rule: the old one, traced, and run in another way."""

import operator
from collections.abc import Sequence
from itertools import compress
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jaxdiff._core import compat, custom
from jaxdiff._core.custom import Custom, Derivative, Flags
from jaxdiff._core.ir import Step, bind, context_of, replaced


class Runner(Protocol):
    """Evaluates a function, and the programs of its derivative.

    Their inputs end with the values that the rule closes over. `extra` is that of `rewrapped`, and
    `absent` flags the tangents or cotangents that are only zeros.
    """

    def value(self, operands: Sequence[Any], extra: Any) -> list[Any]: ...

    def forward(self, found: Derivative, inputs: list[Any], extra: Any, absent: Flags) -> Any: ...

    def backward(self, found: Derivative, inputs: list[Any], extra: Any, absent: Flags) -> Any: ...


def apply(step: Step, operands: Sequence[Any]) -> list[Any]:
    """Applies a step with a rule as it is. The rule's code expects arrays, and no constants."""
    own = operands[: len(step.eqn.invars)]
    return bind(step, [x if isinstance(x, jax.Array | jax.Ref) else jnp.copy(x) for x in own])


def rewrapped(step: Step, operands: Sequence[Any], runner: Runner, extra: Any = ()) -> list[Any]:
    """Applies a step, with its function and its rule as `runner` evaluates them.

    The rule is traced when JAX asks for it, and so for just the operands that are perturbed. If it
    cannot be traced, it runs as it is.
    """
    n, tree = len(step.operands), jax.tree.structure(extra)
    rule = _Rule(step, runner, tree)

    def fun(*args: Any) -> list[Any]:
        return runner.value(args[:n], jax.tree.unflatten(tree, args[n:]))

    fun.__name__ = step.adapter(Custom).function(step)[0]
    with_rule: Any = (jax.custom_jvp if step.adapter(Custom).forward else jax.custom_vjp)(fun)
    if step.adapter(Custom).forward:
        with_rule.defjvp(rule.jvp, symbolic_zeros=True)
    else:
        with_rule.defvjp(rule.forward, lambda pullback, gs: pullback(gs), symbolic_zeros=True)
    with context_of(step):
        args = [*operands, *jax.tree.leaves(extra)]
        return list(step.adapter(Custom).replacement(step, fun, with_rule, args))


class _Rule:
    """Its arguments are the equation's operands, what the rule closes over, and the extra ones."""

    def __init__(self, step: Step, runner: Runner, extra: Any) -> None:
        self._step, self._runner, self._extra = step, runner, extra

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        step, n = self._step, len(self._step.results)
        own, captured, extra = self._split(primals)
        perturbed, traced = self._perturbed([not isinstance(t, SymbolicZero) for t in tangents])
        found = custom.derivative(step, traced) if any(perturbed) else None
        if found is None:
            xs, ts = (list(compress(values, perturbed)) for values in (own, tangents))
            return jax.jvp(lambda *xs: custom.call(step, replaced(own, perturbed, xs)), xs, ts)
        given, absent = _instantiated(list(compress(tangents, traced)))
        outputs = self._runner.forward(found, [*own, *given, *captured], extra, absent)
        zeros = [SymbolicZero(jax.typeof(y).to_tangent_aval()) for y in outputs[:n]]
        return outputs[:n], replaced(zeros, found.moved, outputs[n:])

    def forward(self, *args: Any) -> Any:
        step, n = self._step, len(self._step.results)
        own, captured, extra = self._split([x.value for x in args])
        _, traced = self._perturbed([x.perturbed for x in args])
        found = custom.derivative(step, traced)
        if found is None:
            results, pullback = custom.vjp(step, traced, own)
            residuals, tree = jax.tree.flatten(pullback)
        else:
            outputs = self._runner.forward(found, [*own, *captured], extra, ())
            results, residuals, tree = outputs[:n], outputs[n:], found.pullback

        def backward(residuals: list[Any], captured: list[Any], extra: Any, gs: Any) -> Any:
            moved = tuple(y.is_inexact for y in step.results)
            if compat.has_symbolic_zeros(step.eqn):
                pairs = zip(moved, gs, strict=True)
                moved = tuple(m and not isinstance(g, SymbolicZero) for m, g in pairs)
            given, absent = _instantiated(list(compress(gs, moved)))
            exact = found and custom.derivative(step, traced, moved)
            if exact is None or exact.backward is None:
                pulled = custom.pull_back(step, jax.tree.unflatten(tree, residuals), moved, given)
            else:
                inputs = [*residuals, *given, *captured]
                pulled = self._runner.backward(exact, inputs, extra, absent)
            return *replaced([t and _nan(t) for t in lost], traced, pulled), *others

        triples = zip(step.operands, args, custom.perturbable(step), strict=False)
        lost = [n.aval if x.perturbed and n.is_inexact > p else None for n, x, p in triples]
        others = [None] * (len(args) - len(own))
        return results, jax.tree_util.Partial(backward, residuals, captured, extra)

    def _split(self, args: Sequence[Any]) -> tuple[list[Any], list[Any], Any]:
        n, m = len(self._step.eqn.invars), len(self._step.operands)
        return list(args[:n]), list(args[n:m]), jax.tree.unflatten(self._extra, args[m:])

    def _perturbed(self, flags: Sequence[bool]) -> tuple[Flags, Flags]:
        """The operands that are perturbed, and those for which the rule is traced."""
        step, control = self._step, self._step.adapter(Custom)
        possible = custom.perturbable(step)
        own, captured = flags[: len(possible)], flags[len(possible) : len(step.operands)]
        is_lost = any(map(operator.gt, own, possible))
        if is_lost and (any(captured) if control.forward else compat.knows_perturbed()):
            raise TypeError(
                f"safe: the custom rule of `{control.function(step)[0]}` closes over a value "
                "that is being differentiated. Pass that value to the function as an argument."
            )
        perturbed = tuple(a and b for a, b in zip(own, possible, strict=True))
        # A rule that cannot tell a symbolic zero is the same for every choice.
        return perturbed, perturbed if compat.has_symbolic_zeros(step.eqn, True) else possible


def _nan(aval: Any) -> Any:
    return jnp.full_like(ad.zeros_like_aval(aval.to_ct_aval()), jnp.nan)


def _instantiated(values: Sequence[Any]) -> tuple[list[Any], Flags]:
    absent = tuple(isinstance(x, SymbolicZero) for x in values)
    return [
        ad.zeros_like_aval(x.aval) if a else x for x, a in zip(values, absent, strict=True)
    ], absent
