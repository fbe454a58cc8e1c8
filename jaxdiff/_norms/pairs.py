"""Distances between many real points, and their gradient, with no array of all the differences.

Each sum over differences is a loop whose turns add some unrolled terms. XLA makes one vectorised
kernel of a turn, which is several times quicker than its reductions. None is differentiated.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxdiff import _entrywise as ew
from jaxdiff._branch import quick_if

_PAIRS = 2**18  # In one block, whose arrays then stay in the cache.
_TERMS = 32  # The most in one turn. On JAX 0.10, turns of fewer than 16 are five times slower.
_TURNS = 32  # The most in one loop, whose rounding errors add up.
_SHRINK = -(2.0**-16)
_FAR = 4  # A pair's distance may be this many times less than its distance from the centre.


def distances(x: jax.Array, y: jax.Array) -> jax.Array:
    """‖xᵢ - yⱼ‖ for `x` of shape (..., n, d) and `y` of shape (..., m, d).

    One that overflows comes out negative and shrunk, since its gradient still needs its size.
    """
    count, rows = _blocks(x, y)
    columns, is_moderate = jnp.moveaxis(y, -1, 0)[..., None, :], _is_moderate(x) & _is_moderate(y)

    def block(i: jax.Array, r: jax.Array) -> jax.Array:
        own = lax.dynamic_slice_in_dim(x, i * rows, rows, x.ndim - 2)
        found = _lengths(jnp.moveaxis(own, -1, 0)[..., None], columns, is_moderate)
        return lax.dynamic_update_slice_in_dim(r, found, i * rows, r.ndim - 2)

    return lax.fori_loop(0, count, block, jnp.zeros_like(x, shape=(*x.shape[:-1], y.shape[-2])))


def unshrunk(r: jax.Array) -> jax.Array:
    """Lets those that are shrunk overflow. XLA could not fuse a select into a sum."""
    return jnp.abs(jnp.maximum(r, r * (1 / _SHRINK)))


def pulls(x: jax.Array, y: jax.Array, r: jax.Array, g: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Σⱼ and -Σᵢ of gᵢⱼ (xᵢ - yⱼ) / rᵢⱼ, without the pairs whose distance r is 0."""
    (count, rows), axis, of_block = _blocks(x, y), x.ndim - 2, _block_pulls(x, y)

    def block(i: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        on_x, on_y, lost = sums
        # The last block ends with the last row, and so may repeat some.
        start = jnp.minimum(i * rows, x.shape[axis] - rows)
        own, lengths, weights, before = (
            lax.dynamic_slice_in_dim(a, start, rows, axis) for a in (x, r, g, on_x)
        )
        is_new = start + lax.broadcasted_iota(i.dtype, weights.shape, axis) >= i * rows
        first, second = of_block(own, lengths, jnp.where(is_new, weights, 0))
        on_x = lax.dynamic_update_slice_in_dim(on_x, before + first, start, axis)
        total = on_y + (second + lost)  # Kahan's sum.
        return on_x, total, (second + lost) - (total - on_y)

    on_x, on_y, _ = lax.fori_loop(0, count, block, tuple(map(jnp.zeros_like, (x, y, y))))
    return on_x, on_y


def _blocks(x: jax.Array, y: jax.Array) -> tuple[int, int]:
    """How many blocks cover the rows of `x`, and the rows in each."""
    n = x.shape[-2]
    rows = -(-n // min(n, -(-n * math.prod(y.shape[:-1]) // _PAIRS)))
    return -(-n // rows), rows


def _lengths(a: jax.Array, b: jax.Array, is_moderate: jax.Array) -> jax.Array:
    """‖a - b‖ along the first axis."""

    def unscaled() -> jax.Array:
        return jnp.sqrt(_fold(lax.add, lambda a, b: lax.square(a - b), (a, b)))

    def scaled() -> jax.Array:
        largest = _fold(lax.max, lambda a, b: lax.abs(a - b), (a, b))
        scale, unit = ew.to_unit(largest), ew.power_of_two(ew.exponent_of(largest))
        size = jnp.sqrt(_fold(lax.add, lambda a, b: lax.square((a - b) * scale), (a, b)))
        return size * jnp.where(size * unit == jnp.inf, unit * _SHRINK, unit)

    return quick_if(is_moderate, unscaled, scaled)


def _block_pulls(x: jax.Array, y: jax.Array) -> Callable[..., tuple[jax.Array, jax.Array]]:
    """The function that gives `pulls` for a block of the rows of `x`, and their r and g."""
    centre = y.mean(-2, keepdims=True)
    largest = jnp.maximum(jnp.abs(x - centre).max(), jnp.abs(y - centre).max())
    unit = ew.power_of_two(-ew.exponent_of(largest))
    v = (y - centre) * unit
    reach = (v * v).sum(-1)[..., None, :] + 2**-10  # The constant keeps g / r in range.

    def of_block(x: jax.Array, r: jax.Array, g: jax.Array) -> tuple[jax.Array, jax.Array]:
        u = (x - centre) * unit

        def by_differences() -> tuple[jax.Array, jax.Array]:
            return _pull(x, y, r.mT, g.mT), _pull(y, x, r, g)

        def by_products() -> tuple[jax.Array, jax.Array]:
            """Splits each term in two, which cancel only for a pair that is close."""
            w = g * ew.reciprocal_or_zero(r * unit)
            product = functools.partial(jnp.einsum, precision="highest")
            return (
                u * w.sum(-1)[..., None] - product("...ij,...jk->...ik", w, v),
                v * w.sum(-2)[..., None] - product("...ij,...ik->...jk", w, u),
            )

        if x.shape[-1] < 16:  # Some pair is close, nearly always.
            return by_differences()
        room = jnp.where(r == 0, jnp.inf, jnp.maximum(r * unit * _FAR, 0) ** 2)
        return quick_if((u * u).sum(-1)[..., None] + reach < room, by_products, by_differences)

    return of_block


def _pull(x: jax.Array, y: jax.Array, r: jax.Array, g: jax.Array) -> jax.Array:
    """Σⱼ gⱼᵢ (xᵢ - yⱼ) / rⱼᵢ."""

    def factors(y: jax.Array, r: jax.Array, g: jax.Array) -> Sequence[jax.Array]:
        # g / r need not be in range, so r is taken apart.
        scale = ew.power_of_two(-ew.exponent_of(jnp.abs(r)))
        inverse = ew.reciprocal_or_zero(r * scale)
        inverse = jnp.where(r < 0, inverse * _SHRINK, inverse)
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
    parts = -(-length // (_TERMS * _TURNS))
    turns = -(-length // (_TERMS * parts))
    width = -(-length // (turns * parts))
    term = jax.jit(term, inline=True)  # Traced once.

    def some(rows: Sequence[jax.Array]) -> jax.Array:
        terms = list(map(term, *prepare(*rows)))
        chains = filter(None, (terms[::2], terms[1::2]))  # Two, which a core runs side by side.
        return functools.reduce(merge, (functools.reduce(merge, chain) for chain in chains))

    if turns == 1:
        return some(arrays)
    padding = 0, turns * parts * width - length
    padded = [jnp.pad(a, [padding] + [(0, 0)] * (a.ndim - 1)) for a in arrays]
    groups = [a.reshape(turns, parts, width, *a.shape[1:]) for a in padded]
    one = jnp.zeros_like(term(*(a[0] for a in prepare(*(a[:1] for a in arrays)))))
    zeros = lax.broadcast(one, [parts])
    totals, _ = lax.scan(
        lambda sums, rows: (merge(sums, jax.vmap(some)(rows)), None), zeros, groups
    )
    return _fold(merge, lambda total: total, [totals])
