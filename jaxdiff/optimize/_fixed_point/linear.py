"""The linear solve behind the derivatives of a fixed point.

It is a `lax.custom_linear_solve`, which JAX can transpose and differentiate.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdiff._core.ir import is_inexact
from jaxdiff._entrywise import exponent_of, power_of_two, times
from jaxdiff._sharding import vary_alike, varying_axes
from jaxdiff.optimize._fixed_point.iterate import Arrays, Criterion, Map, iterate


def solve_linear(pullback: Any, b: Arrays, criterion: Criterion) -> Arrays:
    """Solves u - pullback(u) = b, or returns NaN. The map need only be linear over the reals."""
    residuals, tree = jax.tree.flatten(pullback)
    n, operands = len(residuals), [*residuals, *b]
    # In `shard_map`, JAX's linear solve needs all its operands to vary over the same axes.
    axes, varied = list(map(varying_axes, operands)), vary_alike(*operands)

    def lifted(fun: Callable[[Map, Arrays], Arrays]) -> Map:
        def run(v: Arrays) -> Arrays:
            own = list(map(_narrowed, [*varied[:n], *v], axes))
            results = fun(lambda u: jax.tree.unflatten(tree, own[:n])(u)[0], own[n:])
            return vary_alike(*results, *v)[: len(v)]

        return run

    # The solvers do not use the operator: recovered from it, the Jacobian would lose small entries.
    operator = lifted(lambda jacobian, u: list(map(jnp.subtract, u, jacobian(u))))
    solve = lifted(lambda jacobian, b: _sum_series(jacobian, b, criterion))
    transposed = lifted(lambda jacobian, b: _sum_series(_transpose(jacobian, b), b, criterion))
    u = lax.custom_linear_solve(
        operator,
        varied[n:],
        lambda _, b: solve(b),
        (lambda _, b: transposed(b)) if _is_transposable(pullback, b) else None,
    )
    return list(map(_narrowed, u, axes[n:]))


def _transpose(linear: Map, example: Arrays) -> Map:
    transposed = jax.linear_transpose(linear, example)
    return lambda v: transposed(v)[0]


def _is_transposable(pullback: Any, b: Arrays) -> bool:
    """A `jax.custom_vjp` rule need not be, and must still serve reverse mode."""
    try:
        jax.eval_shape(lambda b: _transpose(lambda u: pullback(u)[0], b)(b), b)
    except Exception:  # Each primitive fails in its own way, many with a bare assertion.
        return False
    return True


def _sum_series(jacobian: Map, b: Arrays, criterion: Criterion) -> Arrays:
    """b + J b + J² b + ..., by u ← J u + b, so that each step is the true residual of the last u.

    It converges wherever the fixed point attracts, however far J is from normal, and unlike a
    Krylov method it stores no basis and weighs no leaf against another.
    """
    size = jnp.max(criterion.largest(b))
    # A tiny b is scaled up, or its steps would underflow to zero and look converged.
    lowest = max(int(jnp.finfo(leaf.dtype).minexp) for leaf in b)
    exponent = jnp.clip(exponent_of(size) - lowest // 3, lowest, 0)

    def scaled(x: Arrays, exponent: jax.Array) -> Arrays:
        return [times(leaf, power_of_two(exponent).astype(leaf.real.dtype)) for leaf in x]

    b = scaled(b, -exponent)
    u, success, _, _ = iterate(lambda u: list(map(jnp.add, jacobian(u), b)), b, criterion)
    u = [jnp.where(success, leaf, nan_like(leaf)) for leaf in scaled(u, exponent)]
    return only_if(size > 0, u)


def _narrowed(x: jax.Array, axes: frozenset[str]) -> jax.Array:
    """Undoes `vary_alike`, for an `x` that in fact varies over `axes` alone."""
    extra = tuple(sorted(varying_axes(x) - axes))
    if not extra:
        return x
    return lax.pmean(x, extra) if is_inexact(x) else lax.pmax(x, extra)


def only_if(condition: jax.Array, x: Arrays) -> Arrays:
    return [jnp.where(condition, leaf, jnp.zeros_like(leaf)) for leaf in x]


def nan_like(x: jax.Array) -> jax.Array:
    return jnp.full_like(x, complex(jnp.nan, jnp.nan) if jnp.iscomplexobj(x) else jnp.nan)
