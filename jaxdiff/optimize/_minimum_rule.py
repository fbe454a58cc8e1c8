"""The implicit derivatives of a minimum.

Entries that press on a bound follow it. On the others the gradient ∇f(x, p) stays zero, so the
cotangent g of x gives p the cotangent −(∂∇f/∂p)ᵀ u, where H u = g. That holds only if H is positive
definite and the same entries stay on their bounds nearby. The loss is stationary, so its own
derivative needs no H.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr

from jaxdiff.optimize._bounds import Box
from jaxdiff.optimize._hessian import conjugate_gradients, equilibrate, step_limit
from jaxdiff.optimize._implicit import (
    Pullback,
    constant,
    linear_solve,
    nan_unless,
    only_if,
    with_rule,
)
from jaxdiff.optimize._objective import Objective
from jaxdiff.optimize._parameters import is_parameter
from jaxdiff.optimize._result import MinimizeResult
from jaxdiff.optimize._trace import apply, is_traceable
from jaxdiff.optimize._vector import Arrays, Space, Vector, loop, maximum, where


class Operands(NamedTuple):
    """All that a minimum depends on."""

    start: Arrays
    bounds: tuple[Arrays, Arrays] | None
    plain: list[Any]  # Those of the loss and its `aux`.
    both: list[Any]  # Those of the loss and its gradient.

    def objective(self, jaxpr: Jaxpr) -> Objective:
        space = Space(self.start, join=True)
        return Objective(jaxpr, self.both, space, Box.of(self.bounds, self.start, space))


def with_derivatives(
    result: MinimizeResult,
    success: jax.Array,
    plain: Jaxpr,
    both: Jaxpr,
    operands: Operands,
    max_steps: jax.Array,
) -> MinimizeResult:
    """Gives a rule to each field of `result`, whose `params` and `grad` are vectors.

    `success` says whether it is a minimum at which the loss is smooth.
    """
    result = lax.stop_gradient(result)
    x, inputs = result.params, (operands, result.grad, max_steps)
    active = operands.objective(both).box.active(x, result.grad)
    leaves = jax.tree.leaves(result.state)
    # The state belongs to the path, which has no derivative.
    state = with_rule(
        constant, [jnp.asarray(s) for s in leaves if is_parameter(s)], success & False, operands
    )
    rest = iter(state)
    return result._replace(
        params=_minimiser(both, x, success, inputs),
        value=with_rule(
            functools.partial(_of_value, plain, both), [result.value], success, (x, inputs)
        )[0],
        grad=Vector(with_rule(constant, result.grad.parts, success & ~active.any(), operands)),
        state=jax.tree.map(lambda s: next(rest) if is_parameter(s) else s, result.state),
    )


def _minimiser(both: Jaxpr, x: Vector, success: jax.Array, inputs: Any) -> Vector:
    return Vector(with_rule(functools.partial(_of_minimiser, both), x.parts, success, inputs))


def _on_bounds(box: Box, x: Vector, active: Vector, grad: Vector) -> Vector:
    """`x`, with the bounds themselves for its active entries."""
    return x if box.lower is None else where(active, where(grad > 0, box.lower, box.upper), x)


def _of_value(
    plain: Jaxpr,
    both: Jaxpr,
    value: Arrays,
    success: jax.Array,
    inputs: Any,
    pullback: Pullback,
    g: Arrays,
) -> tuple[jax.Array, Any, Arrays]:
    x, (operands, grad, _) = inputs
    x = _minimiser(both, x, success, inputs[1])  # Higher derivatives must see it move.
    active = operands.objective(both).box.active(x, grad)

    def loss(inputs: Any) -> Arrays:
        operands = inputs[1][0]
        objective = operands.objective(both)
        leaves = objective.space.unpack(_on_bounds(objective.box, x, active, grad))
        return apply(plain, operands.plain, leaves)[:1]

    if not is_traceable(functools.partial(pullback, loss), g):
        return constant(value, success & False)
    return success, loss, only_if(success, g)


def _of_minimiser(
    both: Jaxpr, parts: Arrays, success: jax.Array, inputs: Any, pullback: Pullback, g: Arrays
) -> tuple[jax.Array, Any, Arrays]:
    (operands, grad, max_steps), x = inputs, Vector(parts)
    objective = operands.objective(both)
    active = objective.box.active(x, grad)

    def residual(inputs: Any) -> Arrays:
        objective = inputs[0].objective(both)
        point = _on_bounds(objective.box, x, active, grad)
        return where(active, point, -objective.at(point).grad).parts

    if not (objective.has_hessian(x) and is_traceable(functools.partial(pullback, residual), g)):
        return constant(parts, success & False)

    limit = jnp.where(success, step_limit(x, 10 * jnp.clip(max_steps, 100, 2**27)), 0)
    fixed = lax.stop_gradient(operands).objective(both)
    scale, regular = _regularity(fixed, lax.stop_gradient(x), active, limit)
    exists = success & regular

    def operator(data: Any, u: Arrays) -> Arrays:
        hessian, active, _, _ = data
        return where(active, Vector(u), hessian(where(active, 0, Vector(u)))[0]).parts

    def solve(data: Any, b: Arrays) -> Arrays:
        hessian, active, scale, limit = data
        u, solved = _solve(hessian, scale, Vector(b) * scale, objective.space.eps, limit)
        return [nan_unless(solved, part) for part in where(active, Vector(b), u * scale).parts]

    data = objective.linearised(x)[1], active, scale, limit
    return exists, residual, linear_solve(operator, data, only_if(exists, g), solve, solve)


def _solve(
    hessian: Any, scale: Vector, b: Vector, eps: Vector, limit: jax.Array
) -> tuple[Vector, jax.Array]:
    """Solves D H D u = b, each entry to its own precision, and says whether it has."""

    def product(v: Vector) -> Vector:
        return where(scale == 0, 0, hessian(v * scale)[0] * scale)

    size = b.largest()
    b = b / jnp.where(size == 0, 1, size)

    def scale_of(u: Vector) -> Vector:
        return maximum(abs(b), abs(u), eps * eps)

    # Conjugate gradients can lose the digits of a quiet block while they work on a loud one.
    def refine(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        rounds, _, u, wrong = carry
        found = conjugate_gradients(product, wrong, 0.0, lambda v: scale_of(u + v) * eps, limit)
        u += found.u
        residual, terms = b - product(u), maximum(scale_of(u), abs(product(u * u.noise(2))))
        # Each of these terms is about the relative error, which the condition number sets.
        solved = found.converged & (abs(residual) + abs(u) * eps <= eps ** (1 / 3)).all()
        wrong = where((abs(residual) > terms * eps * 4) & found.converged, residual, 0)
        return rounds + 1, solved, u, wrong

    first = jnp.zeros_like(size, jnp.int32), size == 0, b.full(0), b
    _, solved, u, _ = loop(lambda carry: (carry[0] < 3) & (carry[3] != 0).any(), refine, first)
    return u * size, solved


def _regularity(
    objective: Objective, x: Vector, active: Vector, limit: jax.Array
) -> tuple[Vector, jax.Array]:
    """The equilibration of H, and whether the minimum is regular as far as `x` is uncertain.

    A solve with noise shows that H is positive definite. It must also hold for the H beyond
    Newton's step from `x`, which it does not at a minimum such as that of x⁴.
    """
    eps, box = objective.space.eps, objective.box
    grad, hessian = objective.linearised(x)
    scale = equilibrate(lambda v: hessian(v)[0], x, ~active).scale
    noise = where(active, 0, x.noise(0))
    sides = jax.tree.map(lambda *b: jnp.stack(b), noise, where(active, 0, -grad * scale))
    found, solved = lax.map(lambda b: _solve(hessian, scale, b, eps, limit), sides)
    u, step = (jax.tree.map(lambda part, i=i: part[i], found) for i in (0, 1))

    doubt = step * scale * 2 + x * noise * eps * 4
    other_grad, other_hessian = objective.linearised(x + doubt)
    stable = abs(other_hessian(u * scale)[0] * scale - noise) <= 0.02
    regular = solved.all() & (active | ((scale > 0) & stable)).all()
    if box.lower is None or box.upper is None:
        return scale, regular
    # A bound that only touches the minimum leaves it a derivative on each side.
    pressed = (abs(other_grad - grad) * 4 < abs(grad)) | (box.lower == box.upper)
    clear = (x - abs(doubt) > box.lower) & (x + abs(doubt) < box.upper)
    return scale, regular & where(active, pressed, clear).all()
