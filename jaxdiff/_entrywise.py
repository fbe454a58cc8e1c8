"""Arithmetic on single entries, real or complex, that keeps its range and its rounding.

Large arrays are only ever multiplied. XLA turns `x / a` into `x * (1 / a)` and `x / a / b` into
`x / (a * b)`, and either can leave the range of the dtype when the quotient does not.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def settled(x: jax.Array) -> jax.Array:
    """Returns `x`, hidden from XLA's algebra, which for a constant x makes (x s)² into x² s²."""
    return lax.optimization_barrier(x)


def rounded(x: jax.Array) -> jax.Array:
    """Returns `x`, through a select that no compiler can drop.

    A product would otherwise enter a sum unrounded, as a fused multiply-add, and x - x not be 0.
    """
    return jnp.where(x == x, x, -x)


def times(x: jax.Array, *factors: jax.Array) -> jax.Array:
    """Multiplies by real factors in turn. Casting them to complex would make inf * 0 of an inf."""
    if jnp.iscomplexobj(x):
        return lax.complex(times(x.real, *factors), times(x.imag, *factors))
    for factor in factors:
        x = x * factor
    return x


def clipped(x: jax.Array, bound: jax.Array) -> jax.Array:
    """Limits each real or imaginary part to ±bound."""
    if jnp.iscomplexobj(x):
        return lax.complex(clipped(x.real, bound), clipped(x.imag, bound))
    bound = jnp.broadcast_to(bound, x.shape) if bound.ndim else bound
    return lax.clamp(-bound, x, bound)


def real_product(x: jax.Array, y: jax.Array) -> jax.Array:
    """Re(x y). Spelt out in parts, XLA would copy each part to memory ahead of a sum."""
    return (x * y).real


def squared(x: jax.Array) -> jax.Array:
    """|x|²."""
    return real_product(x, x.conj())


def reproducible_squared(x: jax.Array) -> jax.Array:
    """|x|², with the same bits in every kernel and for a + bi as for b + ai.

    Ties are found by equality, so the compiler must find no multiply-add to fuse.
    """
    a, b = squared(x.real), squared(x.imag)
    return jnp.maximum(a, b) + rounded(jnp.minimum(a, b))


def determinant(a: jax.Array, b: jax.Array, c: jax.Array, d: jax.Array) -> jax.Array:
    """a b - c d for real numbers of moderate size, accurate however much the products cancel."""
    (first, first_error), (second, second_error) = _exact_product(a, b), _exact_product(c, d)
    return (first - second) + (first_error - second_error)


def _exact_product(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Dekker's product: the rounded a b and its error, from half-length parts."""
    (a1, a2), (b1, b2), product = _halves(a), _halves(b), rounded(a * b)
    return product, ((a1 * b1 - product) + a1 * b2 + a2 * b1) + a2 * b2


def _halves(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    info = jnp.finfo(x.dtype)
    head = lax.reduce_precision(x, info.nexp, (info.nmant - 1) // 2)
    return head, x - head


def largest_part(x: jax.Array) -> jax.Array:
    """|x| within a factor of √2, and never an overflow."""
    return jnp.maximum(jnp.abs(x.real), jnp.abs(x.imag)) if jnp.iscomplexobj(x) else jnp.abs(x)


def exponent_of(x: jax.Array) -> jax.Array:
    """floor(log₂ x), limited so that both 2^e and 2^-e are normal numbers; 0 for x = 0."""
    info = jnp.finfo(x.dtype)
    bits = lax.bitcast_convert_type(
        jnp.where(x == 0, 1, lax.stop_gradient(x)), np.dtype(f"int{info.bits}")
    )
    return jnp.clip((bits >> info.nmant) - (info.maxexp - 1), info.minexp, -info.minexp)


def power_of_two(exponent: jax.Array) -> jax.Array:
    """2^e exactly, as a float of the width of e."""
    info = jnp.finfo(np.dtype(f"float{8 * exponent.dtype.itemsize}"))
    return lax.bitcast_convert_type((exponent + (info.maxexp - 1)) << info.nmant, info.dtype)


def to_unit(largest: jax.Array) -> jax.Array:
    """The power of two that takes `largest` near 1. It is 0 for a subnormal, as if flushed."""
    is_subnormal = (largest > 0) & (largest < jnp.finfo(largest.dtype).tiny)
    return jnp.where(is_subnormal, 0, power_of_two(-exponent_of(largest)))


def reciprocal_or_zero(x: jax.Array) -> jax.Array:
    return jnp.where(x == 0, 0, 1 / jnp.where(x == 0, 1, x))


def sign(x: jax.Array) -> jax.Array:
    """x / |x|. At 0 it is 0, and so is every derivative."""
    if not jnp.iscomplexobj(x):
        return jnp.sign(x)
    scaled = times(x, power_of_two(-exponent_of(largest_part(x))))
    square = squared(scaled)
    return times(scaled, jnp.where(square == 0, 0, 1 / jnp.sqrt(jnp.where(square == 0, 1, square))))


def signed_power(x: jax.Array, q: float) -> jax.Array:
    """sign(x) |x|^q for q > 0. At 0 every derivative that does not exist is 0."""
    if q == 1:
        return x
    if q % 2 == 1 and q < 100:  # A polynomial.
        return times(x, squared(x) ** int(q // 2))
    unit = jnp.ones_like(x.real)
    if q < 1 and jnp.iscomplexobj(x):  # |x| can leave the dtype's range when its root does not.
        exponent = exponent_of(largest_part(x))
        x, unit = times(x, power_of_two(-exponent)), power_of_two(exponent) ** q
    phase = sign(x)
    magnitude = real_product(phase.conj(), x)
    power = jnp.where(magnitude == 0, 0, jnp.where(magnitude == 0, 1, magnitude) ** q)
    return times(phase, power, unit)


@jax.custom_jvp
def flushed(x: jax.Array) -> jax.Array:
    """Returns `x` with 0 for each subnormal part, whose reciprocal overflows, as a CPU does."""
    if jnp.iscomplexobj(x):
        return lax.complex(flushed(x.real), flushed(x.imag))
    return jnp.where(jnp.abs(x) < jnp.finfo(x.dtype).tiny, 0, x)


flushed.defjvp(lambda primals, tangents: (flushed(*primals), tangents[0]))
