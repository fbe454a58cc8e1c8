"""Orthonormal columns: how they move, and how their phases are chosen."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdiff._entrywise import sign, squared
from jaxdiff._rule import custom_vjp
from jaxdiff.linalg._algebra import adjoint, product, weighted


class Motion(NamedTuple):
    """A change of the columns Q, as Q `inside` + (I − Q Qᴴ) `outside`."""

    inside: jax.Array
    outside: jax.Array | None  # A square Q has none.


def at_rest(q: jax.Array) -> Motion:
    m, k = q.shape
    return Motion(jnp.zeros_like(q[:k]), jnp.zeros_like(q) if m > k else None)


def split(q: jax.Array, change: jax.Array) -> Motion:
    inside = product(adjoint(q), change)
    return Motion(inside, change - product(q, inside) if q.shape[0] > q.shape[1] else None)


def join(q: jax.Array, motion: Motion) -> jax.Array:
    """The adjoint of `split`, and its inverse."""
    inside, outside = motion
    if outside is None:
        return product(q, inside)
    return product(q, inside - product(adjoint(q), outside)) + outside


@custom_vjp
def moving(q: jax.Array, motion: Motion) -> jax.Array:
    """Returns the constant `q`, with the tangent of `motion`, whose value is zero, as its own.

    A rule's cotangents are always arrays. With a rule for each factor, one that the loss does not
    use costs no product with zeros.
    """
    return q


def _moving_fwd(q: jax.Array, motion: Motion) -> Any:
    q = moving(q, motion)
    return q, q


def _moving_bwd(q: jax.Array, g: jax.Array) -> Any:
    return None, split(q.conj(), g)


moving.defvjp(_moving_fwd, _moving_bwd)


def first_largest(squares: jax.Array) -> jax.Array:
    """Along axis 0, the first entry whose root is within 0.1% of the largest.

    Symmetry makes entries equal, and rounding must not be what chooses between them.
    """
    n = len(squares)
    large = squares >= 0.999**2 * jnp.max(squares, axis=0, keepdims=True)
    return jnp.min(jnp.where(large, lax.broadcasted_iota("int32", large.shape, 0), n - 1), axis=0)


def with_fixed_phases(q: jax.Array, *partners: jax.Array) -> tuple[jax.Array, ...]:
    """Makes the largest entry of each column of `q` positive, and turns `partners` alike."""
    if not q.size:
        return q, *partners
    rows = first_largest(squared(lax.stop_gradient(q)))
    phases = sign(jnp.take_along_axis(q, rows[None], axis=0)).conj()
    return tuple(weighted(x, phases) for x in (q, *partners))
