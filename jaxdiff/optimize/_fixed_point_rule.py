"""The implicit derivative of a fixed point.

With x = f(x, p), J = ∂f/∂x and P = ∂f/∂p, the cotangent g of x gives p the cotangent Pᵀu, where
(I − Jᵀ) u = g. The solve is a `lax.custom_linear_solve`, which JAX can transpose for forward mode
and differentiate for higher orders. `lax.custom_root` would not do: JAX 0.10 and 0.11 lose its rule
at second order inside `scan`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr

from jaxdiff._entrywise import exponent_of, power_of_two, times
from jaxdiff._rule import custom_vjp
from jaxdiff._rule.traced import is_inexact, replaced
from jaxdiff.optimize._fixed_point_iterate import Arrays, Criterion, Map, iterate
from jaxdiff.optimize._fixed_point_trace import apply


def implicit_solver(jaxpr: Jaxpr, tol: float | None, max_steps: int) -> Callable[..., Any]:
    """Returns `(init, params) -> (x, success, residual, steps)`, with its derivative rule."""
    fun = functools.partial(apply, jaxpr)
    # Members of an axis that `fun` communicates over solve one problem between them.
    axes = {effect.name for effect in jaxpr.effects if hasattr(effect, "name")}
    criterion = Criterion(tol, max_steps, tuple(sorted(axes, key=str)))

    @custom_vjp
    def fixed_point(init: Arrays, params: list[Any]) -> tuple[Any, ...]:
        return iterate(functools.partial(fun, params), init, criterion)

    def forward(init: list[Any], params: list[Any]) -> tuple[Any, Any]:
        values = [p.value for p in params]
        x, success, *rest = fixed_point([leaf.value for leaf in init], values)
        # Only these are differentiated: `fun` may use the others in ways that have no derivative.
        moving = [p.value if p.perturbed and is_inexact(p.value) else None for p in params]
        return (x, success, *rest), (x, success, values, moving)

    def backward(residuals: Any, cotangents: Any) -> tuple[None, list[Any]]:
        x, success, params, moving = residuals
        chosen = [p is not None for p in moving]
        moving = [p for p in moving if p is not None]
        g = list(map(jax.interpreters.ad.instantiate_zeros, cotangents[0]))
        _, by_x = jax.vjp(functools.partial(fun, params), x)
        _, by_params = jax.vjp(lambda p: fun(replaced(params, chosen, p), x), moving)
        u = _solve(lambda v: by_x(v)[0], _only_if(success, g), criterion)
        found = _only_if(success, by_params(u)[0])
        unknown = _only_if(~success, _unknown(_only_if(~success, g), moving, success))
        return None, replaced([None] * len(params), chosen, list(map(jnp.add, found, unknown)))

    fixed_point.defvjp(forward, backward, symbolic_zeros=True)
    return fixed_point


def _solve(jacobian: Map, b: Arrays, criterion: Criterion) -> Arrays:
    """Solves u - jacobian(u) = b, or returns NaN. `jacobian` need only be linear over the reals."""

    def operator(u: Arrays) -> Arrays:
        return list(map(jnp.subtract, u, jacobian(u)))

    def transposed(u: Arrays) -> Arrays:
        return jax.linear_transpose(jacobian, b)(u)[0]

    # The solvers take the Jacobian itself: recovered from `operator`, it would lose small entries.
    def solve(_: Map, b: Arrays) -> Arrays:
        return _sum_series(jacobian, b, criterion)

    def transpose_solve(_: Map, b: Arrays) -> Arrays:
        return _sum_series(transposed, b, criterion)

    try:
        jax.eval_shape(transposed, b)
    except Exception:  # A custom backward rule that JAX cannot transpose still serves reverse mode.
        return lax.custom_linear_solve(operator, b, solve)
    return lax.custom_linear_solve(operator, b, solve, transpose_solve)


def _sum_series(jacobian: Map, b: Arrays, criterion: Criterion) -> Arrays:
    """b + J b + J² b + ..., by u ← J u + b, so that each step is the true residual of the last u.

    It converges wherever the fixed point attracts, however far J is from normal, and unlike a
    Krylov method it stores no basis and weighs no leaf against another.
    """
    size = jnp.max(criterion.largest(b))
    # A tiny b is scaled up, or its steps would underflow to zero and look converged.
    lowest = max(int(jnp.finfo(leaf.dtype).minexp) for leaf in b)
    exponent = jnp.clip(exponent_of(size), lowest, 0)

    def scaled(x: Arrays, exponent: jax.Array) -> Arrays:
        return [times(leaf, power_of_two(exponent).astype(leaf.real.dtype)) for leaf in x]

    b = scaled(b, -exponent)
    u, success, _, _ = iterate(lambda u: list(map(jnp.add, jacobian(u), b)), b, criterion)
    u = [jnp.where(success, leaf, _nan_like(leaf)) for leaf in scaled(u, exponent)]
    return _only_if(size > 0, u)


def _unknown(g: Arrays, params: Arrays, success: jax.Array) -> Arrays:
    """The cotangents of `params` after a failure: all NaN, unless `g` is exactly zero.

    Arithmetic has no linear map that does this, but a linear solve may be any code. There is one at
    each end, since forward mode runs the map backwards. Their matrix depends on every parameter,
    which makes the higher derivatives NaN as well.
    """
    entry = jnp.where(success, 1, _total(params))

    def multiply(x: Arrays) -> Arrays:
        return [times(leaf, entry.astype(leaf.real.dtype)) for leaf in x]

    def solve(_: Map, b: Arrays) -> Arrays:
        return [jnp.where(success | (leaf == 0), leaf, _nan_like(leaf)) for leaf in b]

    def spoil(x: Arrays) -> Arrays:
        return lax.custom_linear_solve(multiply, x, solve, symmetric=True)

    total = _total(spoil(g))
    return spoil([jnp.zeros_like(p) + total.astype(p.dtype) for p in params])


def _total(x: Arrays) -> jax.Array:
    return functools.reduce(jnp.add, [jnp.sum(leaf).real.astype(jnp.float32) for leaf in x])


def _only_if(condition: jax.Array, x: Arrays) -> Arrays:
    return [jnp.where(condition, leaf, jnp.zeros_like(leaf)) for leaf in x]


def _nan_like(x: jax.Array) -> jax.Array:
    return jnp.full_like(x, complex(jnp.nan, jnp.nan) if jnp.iscomplexobj(x) else jnp.nan)
