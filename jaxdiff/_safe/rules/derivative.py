"""The derivative of a function with a custom rule, as a program that masks can pass through."""

import dataclasses
from collections.abc import Collection, Sequence
from itertools import compress
from typing import Any

import jax
from jax.extend import core

from jaxdiff._core import compat
from jaxdiff._core.evaluate import bind
from jaxdiff._core.source import Author, author_of
from jaxdiff._core.walk import Scope, scopes
from jaxdiff._rule import primitives, traced
from jaxdiff._safe.build import Builder, input_like, primal_of
from jaxdiff._safe.program import Node, Program, Step, all_steps
from jaxdiff._safe.traits import is_library_function


@dataclasses.dataclass(frozen=True)
class Derivative:
    """What is known of a function's derivative."""

    # (*operands, *tangents) -> (*results, *tangents), unless the rule refuses forward mode.
    program: Program | None
    # Whether every entry keeps to itself, in the code and in the rule.
    is_entrywise: bool
    # A callback could reject a made-up stand-in, or cost as much again.
    calls_back: bool = False


def derivative_of(step: Step, entrywise: Collection[str]) -> Derivative:
    """`entrywise` names the primitives that keep every entry to itself."""
    if "derivative" not in step.memo:
        try:
            step.memo["derivative"] = _trace(step, entrywise)
        except Exception:
            # A rule may refuse on purpose. Whoever differentiates it will meet the error.
            step.memo["derivative"] = Derivative(None, False)
        finally:
            if step.params.get("symbolic_zeros"):
                compat.forget_forward_rule(step.eqn)
    return step.memo["derivative"]


def _trace(step: Step, entrywise: Collection[str]) -> Derivative:
    perturbed = perturbed_operands(step)
    nodes = [*step.operands, *compress(step.operands, perturbed)]
    avals = [node.aval for node in nodes]
    scope = Scope.of(jax.make_jaxpr(lambda *inputs: _jvp(step, inputs))(*avals))
    is_entrywise = _is_entrywise(step, scope, entrywise)
    inputs = [input_like(node, node.aval) for node in nodes]
    for tangent in inputs[len(step.operands) :]:
        tangent.indicates = False
    # A rule calls its own function, so there the search must end. A library's rules hide no
    # operand from the rule that calls them, so it can end at those too.
    enclosing = {*step.memo.get("enclosing", ()), _origin(step.eqn)[0]}

    def opens(eqn: core.JaxprEqn) -> bool:
        origin, is_library = _origin(eqn)
        return is_library or origin in enclosing

    try:
        program = Builder(opens).build(scope, inputs)
    except TypeError:  # The backward rule is not linear, as when it clips the gradient.
        return Derivative(None, is_entrywise)
    if _tests_tangents(program, inputs[len(step.operands) :]):
        return Derivative(None, is_entrywise)
    for inner_step in all_steps(program):
        inner_step.memo["enclosing"] = enclosing
    names = {eqn.primitive.name for inner in scopes(scope) for eqn in inner.jaxpr.eqns}
    return Derivative(program, is_entrywise, "pure_callback" in names)


def _is_entrywise(step: Step, scope: Scope, entrywise: Collection[str]) -> bool:
    shape = step.results[0].shape
    if any(node.shape != shape for node in (*step.results, *step.operands) if node.varies):
        return False
    return all(
        eqn.primitive.name in entrywise
        or (eqn.primitive.name == "broadcast_in_dim" and not eqn.params["broadcast_dimensions"])
        for inner in scopes(scope)
        for eqn in inner.jaxpr.eqns
    )


def _origin(eqn: core.JaxprEqn) -> tuple[Any, bool]:
    """What tells the function of a call from others, and whether a library wrote it."""
    if eqn.primitive.name == "custom_linear_solve":
        return eqn.primitive, False
    if eqn.primitive.name == "jaxdiff_call":
        code = getattr(eqn.params["rule"].source, "__code__", None)
        return code, code is not None and author_of(code) is Author.LIBRARY
    jaxpr = primal_of(eqn)[0].jaxpr
    return jaxpr.debug_info.func_src_info, is_library_function(jaxpr)


def _tests_tangents(program: Program, tangents: Sequence[Node]) -> bool:
    """Whether a tangent's value decides a branch, so that no mask holds for every tangent."""
    moving = set(tangents)
    for step in program.steps:
        if not moving.isdisjoint(step.operands):
            if step.name in ("eq", "ne", "lt", "le", "gt", "ge", "max", "min", "clamp"):
                return True
            moving.update(node for node in step.results if node.is_inexact)
    return False


def perturbed_operands(step: Step) -> list[bool]:
    closed_over = step.params.get("num_consts", 0)
    return [i >= closed_over and x.varies and x.is_inexact for i, x in enumerate(step.operands)]


def _jvp(step: Step, inputs: Sequence[Any]) -> list[Any]:
    operands, tangents = inputs[: len(step.operands)], inputs[len(step.operands) :]
    perturbed = perturbed_operands(step)

    def call(*operands: Any) -> list[Any]:
        return bind(step.eqn, operands)

    def of_perturbed(*moving: Any) -> Sequence[Any]:
        args = traced.replaced(operands, perturbed, moving)
        if step.name != "custom_vjp_call":
            return call(*args)
        # jaxdiff's own mechanism gives JAX's reverse-only rule a forward mode.
        return primitives.call(traced.Rule(step.name, call, call, args), *args)

    results, moved = jax.jvp(of_perturbed, list(compress(operands, perturbed)), list(tangents))
    return [*results, *compress(moved, (node.is_inexact for node in step.results))]
