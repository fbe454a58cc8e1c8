"""Matrix arithmetic that the rules share."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxdiff._entrywise import flushed, largest_part
from jaxdiff._rule import custom_vjp

T = TypeVar("T")


def product(*factors: jax.Array) -> jax.Array:
    """The matrix product in full precision. A GPU's default has three digits."""
    return functools.reduce(functools.partial(jnp.matmul, precision="highest"), factors)


def adjoint(x: jax.Array) -> jax.Array:
    return x.mT.conj()


def hermitian_part(x: jax.Array) -> jax.Array:
    return x / 2 + adjoint(x) / 2


def weighted(x: jax.Array, weights: jax.Array) -> jax.Array:
    """Multiplies `x` entry by entry with a matrix, or column by column with a vector."""
    return x * jnp.atleast_2d(weights).astype(x.dtype)


def column_maxima(*matrices: jax.Array) -> jax.Array:
    """The size of the largest entry in each column, over matrices of one width."""
    return functools.reduce(jnp.maximum, [jnp.max(largest_part(x), axis=0) for x in matrices])


def diagonal_matrix(values: jax.Array, like: jax.Array) -> jax.Array:
    return jnp.where(jnp.eye(len(values), dtype=bool), values[None].astype(like.dtype), 0)


@custom_vjp
def real_diagonal(m: jax.Array) -> jax.Array:
    """Its rule is a select, which fuses. JAX's is a scatter into a new matrix."""
    return jnp.diagonal(m).real


real_diagonal.defvjp(lambda m: (real_diagonal(m), m[:0]), lambda m, g: (diagonal_matrix(g, m),))


def conjugated(tree: T) -> T:
    """Conjugating its residuals turns the adjoint of a derivative into JAX's transpose."""
    return jax.tree.map(jnp.conj, tree)


def on_finite(decompose: Callable[[jax.Array], Any], a: jax.Array) -> Any:
    """Returns the constant factors of `a`, all NaN unless `a` is finite.

    LAPACK can confine a NaN to values that a truncation drops, and never return from an infinity.
    """
    a = lax.stop_gradient(a)
    finite = jnp.isfinite(a).all()
    factors = map(flushed, decompose(jnp.where(finite, a, 0)))
    # XLA computes a quotient of two full arrays once. It would repeat a select, and with it the
    # slow pass out of LAPACK's column order, in every kernel that reads a factor.
    return tuple(x / jnp.where(finite & (x == x), 1, jnp.nan).astype(x.dtype) for x in factors)


def solve_hermitian(operator: Callable[[T], T], solve: Callable[[T], T], b: T) -> T:
    """Returns `solve(b)`, to be differentiated as the solution of `operator(x) = b`.

    So `solve` may use eigenvectors and gaps, which have no derivative at a tie, and `operator`
    costs nothing at first order. Components that `solve` sets to zero drop out of the system.
    """
    return linear_solve(operator, b, solve, lambda b: conjugated(solve(conjugated(b))))


def linear_solve(
    operator: Callable[[T], T], b: T, solve: Callable[[T], T], transposed: Callable[[T], T]
) -> T:
    """`lax.custom_linear_solve` for a tree of matrices that have the same width.

    JAX cannot transpose a solve if one leaf of `b` is linear and another constant, as it is when a
    loss is linear in one factor or ignores it. So JAX sees a single array, which XLA never builds.
    """
    leaves, tree = jax.tree.flatten(b)
    heights = [len(x) for x in leaves]

    def packed(parts: T) -> jax.Array:
        return jnp.concatenate(jax.tree.leaves(parts))

    def parts(x: jax.Array) -> T:
        return jax.tree.unflatten(tree, lax.split(x, heights) if len(heights) > 1 else [x])

    solution = lax.custom_linear_solve(
        lambda x: packed(operator(parts(x))),
        packed(b),
        lambda _, x: packed(solve(parts(x))),
        lambda _, x: packed(transposed(parts(x))),
    )
    return parts(solution)
