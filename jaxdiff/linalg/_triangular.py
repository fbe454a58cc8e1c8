"""The values of the QR factors, with zeros on the diagonal that the rule can rely on."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxdiff._entrywise import exponent_of, power_of_two, reciprocal_or_zero, squared
from jaxdiff.linalg._algebra import adjoint, column_maxima, product, weighted
from jaxdiff.linalg._basis import tilted

Factors = tuple[jax.Array, jax.Array]


def constant_qr(a: jax.Array, noise: float) -> Factors:
    """Thin factors, where the diagonal of R is real and not negative.

    In a tall matrix, the vector of a dependent column is generic and orthogonal to all columns.
    LAPACK's can help to span a later column, as it often does in a sparse matrix. That one would
    then look dependent too, and the rule would not follow it out of the span of Q.

    `noise` is the relative error of a column.
    """
    q, r = _householder(a)
    if q.shape[0] == q.shape[1]:
        return q, r
    needed = dependent_columns(r, noise).any()

    def branch() -> Factors:
        # Under `vmap` a `cond` would do the repair always, and this only if some matrix needs it.
        state = needed, (q, r)
        return lax.while_loop(lambda s: s[0], lambda s: (~s[0], _echelon(*s[1], noise)), state)[1]

    def select() -> Factors:
        return jax.tree.map(partial(jnp.where, needed), _echelon(q, r, noise), (q, r))

    # On a GPU a branch waits for the host. But the repair takes a step for each column.
    return branch() if len(r) > 32 else lax.platform_dependent(cpu=branch, default=select)


def dependent_columns(r: jax.Array, noise: float | jax.Array) -> jax.Array:
    """Which diagonal entries of the square `r` are only rounding."""
    return jnp.diagonal(r).real <= noise * column_maxima(r)


def _householder(a: jax.Array) -> Factors:
    # JAX 0.10 cannot lower its own assembly of these factors for a sharded batch.
    packed, scales = jnp.linalg.qr(a, mode="raw")
    k = len(scales)
    q, r = lax.linalg.householder_product(packed[:k].T, scales), jnp.triu(packed.T[:k])
    signs = jnp.where(jnp.diagonal(packed).real < 0, -1, 1)  # Reflections leave it real.
    return weighted(q, signs), weighted(r, signs[:, None])


@partial(jax.jit, static_argnums=2)  # Traced once, though it serves two branches.
def _echelon(q: jax.Array, r: jax.Array, noise: float) -> Factors:
    """Turns the factors so that the vectors of dependent columns are orthogonal to all columns."""
    k = len(r)
    units = weighted(r, power_of_two(-exponent_of(column_maxima(r))))

    def gram_schmidt(z: jax.Array, j: jax.Array) -> tuple[jax.Array, jax.Array]:
        rest = units[:, j][:, None]
        for _ in range(2):  # Twice is enough.
            rest = rest - product(z, product(adjoint(z), rest))
        length = jnp.sqrt(jnp.sum(squared(rest)))
        unit, new = weighted(rest, reciprocal_or_zero(length)), length > noise
        return jnp.where((jnp.arange(k) == j)[None] & new, unit, z), new

    z, independent = lax.scan(gram_schmidt, jnp.zeros_like(r), jnp.arange(k))
    # With the zero columns last, Householder's method keeps the others and completes the basis.
    order = jnp.argsort(~independent, stable=True)
    z = _householder(z[:, order])[0][:, jnp.argsort(order)]
    turned = product(adjoint(z), r)
    turned = jnp.where(jnp.eye(k, dtype=bool), turned.real.astype(r.dtype), jnp.triu(turned))
    return tilted(product(q, z), ~independent), jnp.where(independent[:, None], turned, 0)
