"""Linear algebra with a Hessian H that is known only by its products.

All of it works on the equilibrated matrix D H D, whose rows have size 1. That is the same whatever
the units of the loss and of each parameter, so thresholds on it need no units either.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdiff.optimize._vector import Vector, each, loop, maximum, ratio, where

Product = Callable[[Vector], Vector]

_PROBES, _MOST_PASSES = 3, 8


class Equilibration(NamedTuple):
    scale: Vector  # D. It is 0 for an entry that is not free, or whose row is zero or noise.
    terms: Vector  # |H| |x|: the size of the terms that cancel in the gradient at a minimum.
    products: jax.Array


def equilibrate(product: Product, x: Vector, free: Vector) -> Equilibration:
    """Ruiz's iteration, with the size of each row estimated from products with noise."""
    info = jnp.finfo(x.parts[0].dtype)
    zero = jnp.zeros_like(x.largest(), jnp.int32)

    def rows(columns: Vector, passes: jax.Array) -> tuple[Vector, Vector]:
        """The size of each row, and its rounding error: the change when a product is repeated."""
        repeats = jnp.where(passes > 1, 2, 1)

        def probe(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            i, last, size, error = carry
            again = i % repeats == 1
            z = where(again, 0.7, x.full(1)) * x.noise(_PROBES * passes + i // repeats)
            new = product(z * columns) / z
            error = where(again, maximum(error, abs(new - last)), error)
            return i + 1, new, maximum(size, abs(new)), error

        first = zero, x.full(0), x.full(0), x.full(0)
        return loop(lambda carry: carry[0] < _PROBES * repeats, probe, first)[2:]

    # The first pass measures the terms instead. In this loop, the product is compiled once.
    def advance(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        passes, _, scale, terms = carry
        found, error = rows(where(passes == 0, x, scale), passes)
        # A row near underflow has lost its digits.
        size = where((passes > 1) | (found > info.tiny / info.eps), found * scale, 0)
        done = (passes > 0) & (size.largest() * ratio(1, size).largest() <= 16)
        done |= passes == _MOST_PASSES
        size = where((error > found / 32) & done, 0, size)
        scale = where(passes == 0, scale, ratio(scale, each(jnp.sqrt, size)))
        return passes + 1, done, scale, where(passes == 0, found, terms)

    first = zero, zero > 0, where(free, x.full(1), 0), x.full(0)
    passes, _, scale, terms = loop(lambda carry: ~carry[1], advance, first)
    terms = maximum(terms, ratio(ratio(abs(x), scale), scale))
    return Equilibration(scale, terms, 2 * _PROBES * (passes - 1))


class Solution(NamedTuple):
    """Where conjugate gradients stopped."""

    u: Vector
    curvature: jax.Array  # uᵀ A u, without the shift.
    converged: jax.Array
    indefinite: jax.Array
    direction: Vector  # The last one: if A is indefinite, its curvature is negative.
    direction_curvature: jax.Array
    steps: jax.Array


def conjugate_gradients(
    product: Product, b: Vector, shift: Any, allowed: Callable[[Vector], Any], limit: jax.Array
) -> Solution:
    """Solves (A + shift) u = b, until no entry of the residual exceeds that of `allowed(u)`.

    A direction of negative curvature ends it, with a last step that still goes downhill.
    """

    # The residual is `size * r`. With r kept near 1, its square cannot underflow.
    def advance(carry: tuple[Solution, Vector, Vector, jax.Array]) -> tuple[Any, ...]:
        old, r, p, size = carry
        ap, shifted = product(p), p * shift
        curvature, least, squares = p @ ap, p @ shifted, r @ r
        indefinite = ~(curvature + least > 0)
        length = squares / jnp.where(indefinite, -curvature, curvature + least)
        u, r = old.u + p * (length * size), r - (ap + shifted) * length
        shrink = r.largest()
        new = Solution(
            u=u,
            curvature=old.curvature + (length * size) ** 2 * curvature,
            converged=~indefinite & (abs(r) * size <= allowed(u)).all(),
            indefinite=indefinite,
            direction=p,
            direction_curvature=curvature,
            steps=old.steps + 1,
        )
        r = r / shrink
        return new, r, r + p * (shrink * (r @ r) / squares), size * shrink

    def running(carry: tuple[Solution, Vector, Vector, jax.Array]) -> jax.Array:
        return ~carry[0].converged & ~carry[0].indefinite & (carry[0].steps < limit)

    size = b.largest()
    zero = jnp.zeros_like(size)
    first = Solution(b.full(0), zero, size == 0, zero > 0, b, zero, zero.astype(jnp.int32))
    return loop(running, advance, (first, b / size, b / size, size))[0]


def step_limit(x: Vector, budget: jax.Array) -> jax.Array:
    """Exact arithmetic would need a step for each entry. Rounding can take many times that."""
    return jnp.minimum(min(30 * sum(part.size for part in x.parts) + 20, 2**30), budget)
