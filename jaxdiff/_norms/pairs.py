"""Distances between many real points, and their gradient, with no array of all the differences.

Each sum over differences is a loop whose turns add some unrolled terms. XLA makes one vectorised
kernel of a turn, which is several times quicker than its reductions. None is differentiated.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxdiff import _entrywise as ew
from jaxdiff._branch import quick_if

_TERMS = 32  # The most in one turn. On JAX 0.10, turns of fewer than 16 are five times slower.
_FAR = 4  # A pair's distance may be this many times less than its distance from the centre.


def distances(x: jax.Array, y: jax.Array) -> jax.Array:
    """‖xᵢ - yⱼ‖ for `x` of shape (..., n, d) and `y` of shape (..., m, d)."""
    columns = jnp.moveaxis(x, -1, 0)[..., :, None], jnp.moveaxis(y, -1, 0)[..., None, :]

    def unscaled() -> jax.Array:
        return jnp.sqrt(_fold(lax.add, lambda a, b: lax.square(a - b), columns))

    def scaled() -> jax.Array:
        exponent = ew.exponent_of(_fold(lax.max, lambda a, b: lax.abs(a - b), columns))
        scale = ew.power_of_two(-exponent)
        squares = _fold(lax.add, lambda a, b: lax.square((a - b) * scale), columns)
        return ew.flushed(jnp.sqrt(squares) * ew.power_of_two(exponent))

    return quick_if(_is_moderate(x) & _is_moderate(y), unscaled, scaled)


def pulls(x: jax.Array, y: jax.Array, r: jax.Array, g: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Σⱼ and -Σᵢ of gᵢⱼ (xᵢ - yⱼ) / rᵢⱼ, without the pairs whose distance r is 0."""

    def by_differences() -> tuple[jax.Array, jax.Array]:
        return _pull(x, y, r.mT, g.mT), _pull(y, x, r, g)

    if x.shape[-1] < 16:  # Some pair is close, nearly always.
        return by_differences()
    centre = x.mean(-2, keepdims=True)
    u, v = x - centre, y - centre
    unit = ew.power_of_two(-ew.exponent_of(jnp.maximum(jnp.abs(u).max(), jnp.abs(v).max())))
    u, v = u * unit, v * unit
    # The constant keeps g / r in range.
    reach = (u * u).sum(-1)[..., :, None] + (v * v).sum(-1)[..., None, :] + 2**-10
    far = (r == 0) | ((reach < (r * unit * _FAR) ** 2) & (r < jnp.inf))

    def by_products() -> tuple[jax.Array, jax.Array]:
        """Splits each term in two, which cancel only for a pair that is close."""
        w = g * ew.reciprocal_or_zero(r * unit)
        product = functools.partial(jnp.einsum, precision="highest")
        return (
            u * w.sum(-1)[..., None] - product("...ij,...jk->...ik", w, v),
            v * w.sum(-2)[..., None] - product("...ij,...ik->...jk", w, u),
        )

    return quick_if(far, by_products, by_differences)


def _pull(x: jax.Array, y: jax.Array, r: jax.Array, g: jax.Array) -> jax.Array:
    """Σⱼ gⱼᵢ (xᵢ - yⱼ) / rⱼᵢ."""

    def factors(y: jax.Array, r: jax.Array, g: jax.Array) -> Sequence[jax.Array]:
        # g / r need not be in range, so r is taken apart. One that has overflowed gives NaN.
        scale = ew.power_of_two(-ew.exponent_of(r))
        inverse = ew.reciprocal_or_zero(r * scale) + 0 * r
        return y[..., None, :], *(ew.settled(a)[..., None] for a in (scale, g * inverse))

    rows = [jnp.moveaxis(a, -2, 0) for a in (y, r, g)]
    return _fold(lax.add, lambda y, scale, weight: (x - y) * scale * weight, rows, factors)


def _is_moderate(x: jax.Array) -> jax.Array:
    """Whether no difference of such numbers has a square that leaves the dtype's range."""
    info = jnp.finfo(x.dtype)
    bound = float(info.tiny**0.5 / info.eps)
    return jnp.all((x == 0) | ((jnp.abs(x) > bound) & (jnp.abs(x) < 1 / bound)))


def _fold(
    merge: Callable[[jax.Array, jax.Array], jax.Array],
    term: Callable[..., jax.Array],
    arrays: Sequence[jax.Array],
    prepare: Callable[..., Sequence[jax.Array]] = lambda *rows: rows,
) -> jax.Array:
    """Merges the terms of the arrays' rows, once prepared. Rows of zeros must add nothing."""
    length = len(arrays[0])
    turns = -(-length // _TERMS)
    width = -(-length // turns)
    term = jax.jit(term, inline=True)  # Traced once.

    def some(rows: Sequence[jax.Array]) -> jax.Array:
        terms = list(map(term, *prepare(*rows)))
        chains = filter(None, (terms[::2], terms[1::2]))  # Two, which a core runs side by side.
        return functools.reduce(merge, (functools.reduce(merge, chain) for chain in chains))

    if turns == 1:
        return some(arrays)
    padded = [jnp.pad(a, [(0, turns * width - length)] + [(0, 0)] * (a.ndim - 1)) for a in arrays]
    groups = [a.reshape(turns, width, *a.shape[1:]) for a in padded]
    zeros = jnp.zeros_like(term(*(a[0] for a in prepare(*(a[0] for a in groups)))))
    return lax.scan(lambda so_far, rows: (merge(so_far, some(rows)), None), zeros, groups)[0]
