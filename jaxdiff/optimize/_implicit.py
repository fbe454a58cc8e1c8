"""Gives a solver's result its implicit derivative, or NaN where the solver failed.

The solver runs without derivatives, and its result then passes through an identity that has a
rule. `lax.custom_root` would not do: JAX 0.10 and 0.11 lose its rule at second order inside `scan`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jaxdiff._core.ir import is_inexact, replaced
from jaxdiff._entrywise import times
from jaxdiff._rule import custom_vjp
from jaxdiff._sharding import vary_alike, varying_axes
from jaxdiff.optimize._precision import current_precision
from jaxdiff.optimize._vector import Arrays

# Takes a function of the operands and a cotangent for it, and returns those of the moving operands.
# With `nearby=True` it moves these a little first.
Pullback = Callable[..., Arrays]
# (result, success, operands, pullback, cotangent) -> (whether there is a derivative, f, u). The
# operands' cotangents are those that f(operands) gives u, which must be zero if there is none.
Rule = Callable[[Arrays, jax.Array, Any, Pullback, Arrays], tuple[jax.Array, Any, Arrays]]
Operator = Callable[[Any, Arrays], Arrays]


def with_rule(rule: Rule, result: Arrays, success: jax.Array, operands: Any) -> Arrays:
    """Returns `result`, as a function of the pytree `operands`. Forward mode is the transpose."""
    leaves, tree = jax.tree.flatten(operands)

    @custom_vjp
    def solution(result: Arrays, success: jax.Array, leaves: list[Any]) -> Arrays:
        return result

    def forward(result: list[Any], success: Any, leaves: list[Any]) -> tuple[Arrays, Any]:
        values = [p.value for p in leaves]
        result = solution([x.value for x in result], success.value, values)
        # Only these are differentiated: the others may be used in ways that have no derivative.
        moving = [p.value if p.perturbed and is_inexact(p.value) else None for p in leaves]
        return result, (result, success.value, values, moving)

    # JAX calls this, and with it the rules in the user's function, after the solver has returned.
    @jax.default_matmul_precision(current_precision())
    def backward(residuals: Any, cotangents: Any) -> tuple[None, None, list[Any]]:
        result, success, values, moving = residuals
        chosen = [p is not None for p in moving]
        moving = [p for p in moving if p is not None]

        def pullback(fun: Callable[[Any], Arrays], u: Arrays, *, nearby: bool = False) -> Arrays:
            return jax.vjp(
                lambda p: fun(jax.tree.unflatten(tree, replaced(values, chosen, p))),
                list(map(_nudged, moving)) if nearby else moving,
            )[1](u)[0]

        g = list(map(ad.instantiate_zeros, cotangents))
        exists, fun, u = rule(result, success, jax.tree.unflatten(tree, values), pullback, g)
        # A NaN in u must reach even an operand that mattered only on the way to the result.
        unknown = _unknown(exists, g, moving, [0 * leaf for leaf in u])
        merged = map(functools.partial(_merge, exists), pullback(fun, u), unknown)
        return None, None, replaced([None] * len(values), chosen, list(merged))

    solution.defvjp(forward, backward, symbolic_zeros=True)
    return solution(lax.stop_gradient(result), success, leaves)


def constant(result: Arrays, success: jax.Array, *_: Any) -> tuple[jax.Array, Any, Arrays]:
    """The rule for a result whose derivative is zero wherever it has one."""
    return success, lambda operands: [], []


def linear_solve(
    operator: Operator, data: Any, b: Arrays, solve: Operator, transposed: Operator | None
) -> Arrays:
    """Solves `operator(data, u) = b` by `solve(data, b)`, so that JAX can differentiate it."""
    leaves, tree = jax.tree.flatten(data)
    n, operands = len(leaves), [*leaves, *b]
    # In `shard_map`, JAX's linear solve needs all its operands to vary over the same axes.
    axes, varied = list(map(varying_axes, operands)), vary_alike(*operands)

    def lifted(fun: Operator, v: Arrays) -> Arrays:
        own = list(map(_narrowed, [*varied[:n], *v], axes))
        return vary_alike(*fun(jax.tree.unflatten(tree, own[:n]), own[n:]), *v)[: len(v)]

    u = lax.custom_linear_solve(
        functools.partial(lifted, operator),
        varied[n:],
        lambda _, b: lifted(solve, b),
        (lambda _, b: lifted(transposed, b)) if transposed else None,
    )
    return list(map(_narrowed, u, axes[n:]))


def only_if(condition: jax.Array, x: Arrays) -> Arrays:
    return [jnp.where(condition, leaf, jnp.zeros_like(leaf)) for leaf in x]


def nan_unless(condition: jax.Array, x: jax.Array) -> jax.Array:
    nan = complex(jnp.nan, jnp.nan) if jnp.iscomplexobj(x) else jnp.nan
    return jnp.where(condition, x, jnp.full_like(x, nan))


def _nudged(x: jax.Array) -> jax.Array:
    step = float(jnp.finfo(x.dtype).eps) ** 0.5
    return jnp.where(x == 0, step, x * (1 - step))


def _narrowed(x: jax.Array, axes: frozenset[str]) -> jax.Array:
    """Undoes `vary_alike`, for an `x` that in fact varies over `axes` alone."""
    extra = tuple(sorted(varying_axes(x) - axes))
    if not extra:
        return x
    return lax.pmean(x, extra) if is_inexact(x) else lax.pmax(x, extra)


def _merge(success: jax.Array, found: jax.Array, unknown: jax.Array) -> jax.Array:
    """Adds the two cases. After a failure `found` is meant to be zero, but may be 0 · NaN."""
    # In `shard_map`, a shared parameter's cotangent is already a sum, with the good shards in it.
    if varying_axes(success) <= varying_axes(found):
        (found,) = only_if(success, [found])
    shared = tuple(sorted(varying_axes(unknown) - varying_axes(found)))
    return found + (lax.psum(unknown, shared) if shared else unknown)


def _unknown(success: jax.Array, g: Arrays, params: Arrays, added: Arrays) -> Arrays:
    """The cotangents of `params` after a failure: all NaN, unless `g` is exactly zero.

    Arithmetic has no linear map that does this, but a linear solve may be any code. There is one at
    each end, since forward mode runs the map backwards. Their matrix depends on every parameter,
    which makes the higher derivatives NaN as well. Each also gets the sum of `added`.
    """
    success, *alike = vary_alike(success, *g, *params)
    g, params = alike[: len(g)], alike[len(g) :]
    entry = jnp.where(success, 1, _total(params))

    def multiply(x: Arrays) -> Arrays:
        return [times(leaf, entry.astype(leaf.real.dtype)) for leaf in x]

    def solve(_: Any, b: Arrays) -> Arrays:
        return [nan_unless(success | (leaf == 0), leaf) for leaf in b]

    def spoil(x: Arrays) -> Arrays:
        spoilt = lax.custom_linear_solve(multiply, only_if(~success, x), solve, symmetric=True)
        return only_if(~success, spoilt)

    def plus_total(x: Arrays, terms: Arrays) -> Arrays:
        return [leaf + _total(terms).astype(leaf.dtype) for leaf in x]

    unknown = spoil(plus_total(list(map(jnp.zeros_like, params)), spoil(g)))
    return plus_total(unknown, added) if added else unknown


def _total(x: Arrays) -> jax.Array:
    return functools.reduce(jnp.add, [jnp.sum(leaf).real.astype(jnp.float32) for leaf in x])
