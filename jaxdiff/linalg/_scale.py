"""Prepares a matrix whose scale is extreme, or differs much between its columns."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxdiff._entrywise import exponent_of, flushed, largest_part, power_of_two, times
from jaxdiff._rule import custom_vjp

T = TypeVar("T")


def large_first(sizes: jax.Array) -> tuple[jax.Array, jax.Array]:
    """An order for columns of these sizes, and its inverse. Those of like size keep theirs.

    LAPACK keeps the digits of a graded matrix's small values only if the large entries lead.
    """
    exponents, index = exponent_of(sizes), jnp.arange(len(sizes), dtype="int32")
    grades = (exponent_of(jnp.max(sizes)) - exponents).astype("int32") // 9
    keys = jnp.where(sizes == 0, 2**10, grades) * len(sizes) + index
    # For a batch of small matrices, counting is several times quicker than a sort.
    places = jnp.sum(keys[None] < keys[:, None], axis=1, dtype="int32")
    return jnp.sum(jnp.where(places[None] == index[:, None], index[None], 0), axis=1), places


def in_range(
    fun: Callable[[jax.Array], T], degrees: int | tuple[int, ...]
) -> Callable[[jax.Array], T]:
    """Returns `fun`, computed where gaps and their inverses are normal numbers.

    Each of its results must be homogeneous of its degree, 0 or 1.
    """

    def scaled_fun(a: jax.Array) -> T:
        exponent = exponent_of(jnp.max(largest_part(a), initial=0))
        limit = jnp.finfo(a.dtype).maxexp // 2
        excess = exponent - jnp.clip(exponent, -limit, limit)
        up, down = power_of_two(excess), power_of_two(-excess)
        factors = (None, down), (up, None)
        results = fun(flushed(_scaled(flushed(a), down, None)))
        return jax.tree.map(lambda y, degree: _scaled(y, *factors[degree]), results, degrees)

    return scaled_fun


@custom_vjp
def _scaled(x: jax.Array, value: jax.Array | None, slope: jax.Array | None) -> jax.Array:
    """`x` times `value`, whose first derivative is `slope` instead.

    On the way through `in_range` the factors of a first derivative cancel. Applying them all the
    same would push tangents and cotangents out of range. Outer derivatives see the plain product.
    """
    return _times(x, value)


def _times(x: jax.Array, factor: jax.Array | None) -> jax.Array:
    return x if factor is None else times(x, factor)


def _scaled_fwd(x: jax.Array, value: jax.Array | None, slope: jax.Array | None) -> Any:
    return _times(x, value), slope


_scaled.defvjp(_scaled_fwd, lambda slope, g: (_times(g, slope), None, None))
