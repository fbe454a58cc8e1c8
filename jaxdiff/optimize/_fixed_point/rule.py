"""The implicit derivative of a fixed point.

With x = f(x, p), J = ∂f/∂x and P = ∂f/∂p, the cotangent g of x gives p the cotangent Pᵀu, where
(I − Jᵀ) u = g. Forward mode is the transpose of that. `lax.custom_root` would not do: JAX 0.10 and
0.11 lose its rule at second order inside `scan`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr
from jax.interpreters import ad

from jaxdiff._core.ir import is_inexact, replaced
from jaxdiff._entrywise import times
from jaxdiff._rule import custom_vjp
from jaxdiff._sharding import vary_alike, varying_axes
from jaxdiff.optimize._fixed_point.iterate import Arrays, Criterion, Map, iterate
from jaxdiff.optimize._fixed_point.linear import nan_like, only_if, solve_linear
from jaxdiff.optimize._fixed_point.trace import apply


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
        g = list(map(ad.instantiate_zeros, cotangents[0]))
        _, by_x = jax.vjp(functools.partial(fun, params), x)
        _, by_params = jax.vjp(lambda p: fun(replaced(params, chosen, p), x), moving)
        (found,) = by_params(solve_linear(by_x, only_if(success, g), criterion))
        merged = map(functools.partial(_merge, success), found, _unknown(success, g, moving))
        return None, replaced([None] * len(params), chosen, list(merged))

    fixed_point.defvjp(forward, backward, symbolic_zeros=True)
    return fixed_point


def _merge(success: jax.Array, found: jax.Array, unknown: jax.Array) -> jax.Array:
    """Adds the two cases. After a failure `found` is meant to be zero, but may be 0 · NaN."""
    # In `shard_map`, a shared parameter's cotangent is already a sum, with the good shards in it.
    if varying_axes(success) <= varying_axes(found):
        (found,) = only_if(success, [found])
    shared = tuple(sorted(varying_axes(unknown) - varying_axes(found)))
    return found + (lax.psum(unknown, shared) if shared else unknown)


def _unknown(success: jax.Array, g: Arrays, params: Arrays) -> Arrays:
    """The cotangents of `params` after a failure: all NaN, unless `g` is exactly zero.

    Arithmetic has no linear map that does this, but a linear solve may be any code. There is one at
    each end, since forward mode runs the map backwards. Their matrix depends on every parameter,
    which makes the higher derivatives NaN as well.
    """
    success, *alike = vary_alike(success, *g, *params)
    g, params = alike[: len(g)], alike[len(g) :]
    entry = jnp.where(success, 1, _total(params))

    def multiply(x: Arrays) -> Arrays:
        return [times(leaf, entry.astype(leaf.real.dtype)) for leaf in x]

    def solve(_: Map, b: Arrays) -> Arrays:
        return [jnp.where(success | (leaf == 0), leaf, nan_like(leaf)) for leaf in b]

    def spoil(x: Arrays) -> Arrays:
        spoilt = lax.custom_linear_solve(multiply, only_if(~success, x), solve, symmetric=True)
        return only_if(~success, spoilt)

    total = _total(spoil(g))
    return spoil([jnp.zeros_like(p) + total.astype(p.dtype) for p in params])


def _total(x: Arrays) -> jax.Array:
    return functools.reduce(jnp.add, [jnp.sum(leaf).real.astype(jnp.float32) for leaf in x])
