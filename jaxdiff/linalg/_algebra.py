"""Matrix arithmetic that the rules share."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

T = TypeVar("T")


def product(*factors: jax.Array) -> jax.Array:
    """The matrix product in full precision. A GPU's default has three digits."""
    return functools.reduce(functools.partial(jnp.matmul, precision="highest"), factors)


def adjoint(x: jax.Array) -> jax.Array:
    return x.T.conj()


def hermitian_part(x: jax.Array) -> jax.Array:
    return x / 2 + adjoint(x) / 2


def weighted(x: jax.Array, weights: jax.Array) -> jax.Array:
    """Multiplies `x` entry by entry with a matrix, or column by column with a vector."""
    return x * jnp.atleast_2d(weights).astype(x.dtype)


def diagonal_matrix(values: jax.Array, like: jax.Array) -> jax.Array:
    return jnp.where(jnp.eye(len(values), dtype=bool), values[None].astype(like.dtype), 0)


def conjugated(tree: T) -> T:
    """Conjugating its residuals turns the adjoint of a derivative into JAX's transpose."""
    return jax.tree.map(jnp.conj, tree)


def on_finite(decompose: Callable[[jax.Array], Any], a: jax.Array) -> Any:
    """Returns the constant factors of `a`, all NaN unless `a` is finite.

    LAPACK can confine a NaN to values that a truncation drops, and never return from an infinity.
    """
    a = lax.stop_gradient(a)
    finite = jnp.isfinite(a).all()
    factors = decompose(jnp.where(finite, a, 0))
    return tuple(jnp.where(finite, x, jnp.nan) for x in factors)


def solve_hermitian(operator: Callable[[T], T], solve: Callable[[T], T], b: T) -> T:
    """Returns `solve(b)`, to be differentiated as the solution of `operator(x) = b`.

    So `solve` may use eigenvectors and gaps, which have no derivative at a tie, and `operator`
    costs nothing at first order. Components that `solve` sets to zero drop out of the system.
    """
    return lax.custom_linear_solve(
        operator, b, lambda _, b: solve(b), lambda _, b: conjugated(solve(conjugated(b)))
    )
