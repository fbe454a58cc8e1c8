"""Orthonormal columns: how they move, and how what is arbitrary in them is chosen."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxdiff._entrywise import reciprocal_or_zero, sign, squared
from jaxdiff._rule import custom_vjp
from jaxdiff.linalg._algebra import adjoint, product, weighted

# Enough to make a basis generic, and too little to show in the residual of tied vectors.
ANGLE = 1 / 16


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


def turning(cotangent: Motion, pairs: jax.Array) -> Motion:
    """Drops what would stretch these pairs of columns, which no change of the matrix does.

    It would cancel in the end, but only after a division by the gaps that costs a Hessian digits.
    """
    inside = cotangent.inside
    return cotangent._replace(inside=jnp.where(pairs, (inside - adjoint(inside)) / 2, inside))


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


def generic_turn(angles: jax.Array, dtype: DTypeLike, seed: int) -> jax.Array:
    """A skew-Hermitian matrix that turns each pair by about its entry of the symmetric `angles`."""
    shares = jnp.maximum(jnp.sum(angles > 0, axis=0, dtype=angles.dtype), 1) ** -0.25
    turn = weighted(generic(angles.shape, dtype, seed), angles * shares[None] * shares[:, None])
    return jnp.triu(turn) - adjoint(jnp.triu(turn))


def unitary(turn: jax.Array) -> jax.Array:
    """I + turn, made orthonormal. A column that `turn` leaves alone stays exactly an axis."""
    eye = jnp.eye(len(turn), dtype=turn.dtype)
    factor = lax.linalg.cholesky(eye - product(turn, turn), symmetrize_input=False)
    return adjoint(lax.linalg.triangular_solve(factor, eye - turn, left_side=True, lower=True))


def tilted(q: jax.Array, free: jax.Array) -> jax.Array:
    """Tilts the `free` columns of a tall `q` out of its span, in a generic direction."""
    m, k = q.shape
    if m == k:
        return q
    outside = generic((m, 1), q.dtype, seed=3)
    for _ in range(2):  # Twice is enough.
        outside = _unit(outside - product(q, product(adjoint(q), outside)))
    mix = _unit(jnp.where(free[:, None], generic((k, 1), q.dtype, seed=4), 0))
    change = (math.cos(ANGLE) - 1) * product(q, mix) + math.sin(ANGLE) * outside
    return q + change * adjoint(mix)


def _unit(x: jax.Array) -> jax.Array:
    return weighted(x, reciprocal_or_zero(jnp.sqrt(jnp.sum(squared(x)))))


def generic(shape: tuple[int, ...], dtype: DTypeLike, seed: int) -> jax.Array:
    """A matrix with no pattern, whose real and imaginary parts have sizes from ½ to 1."""
    real = jnp.finfo(dtype).dtype
    if real != dtype:
        return lax.complex(generic(shape, real, seed), generic(shape, real, seed + 8))
    rows, columns = (lax.broadcasted_iota("uint32", shape, axis) for axis in (0, 1))
    bits = (rows * 65521 + columns) * 16 + seed
    for _ in range(3):  # A hash, as `jax.random` takes far longer to compile.
        bits = (bits ^ (bits >> 15)) * 747796405
    uniform = (bits >> 8).astype(real) / 2**24 - 0.5
    return uniform + jnp.where(uniform < 0, -0.5, 0.5)
