"""Division with a chosen result where the divisor is zero."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdiff import _entrywise as ew
from jaxdiff import _inputs
from jaxdiff._rule import custom_vjp


def divide(x: ArrayLike, y: ArrayLike, *, fill: ArrayLike = 0) -> jax.Array:
    """x / y, and `fill` where y is exactly 0.

    There, `x` and `y` get a zero gradient, whatever `x` holds. Elsewhere the gradient never forms
    y², so it is right at scales where that would overflow or underflow.

    Args:
        x: The dividend.
        y: The divisor.
        fill: The result where `y == 0`. All three arguments broadcast and promote together.

    Example:
        >>> print(jax.grad(lambda y: jd.divide(8.0, y).sum())(jnp.array([2.0, 0.0])))
        [-2.  0.]
    """
    named = {"x": x, "y": y, "fill": fill}
    arrays = {name: _inputs.as_array("divide", name, value) for name, value in named.items()}
    _inputs.broadcast_shape("divide", "shapes", **{name: a.shape for name, a in arrays.items()})
    return _divide(*arrays.values())


@jax.jit
def _divide(x: jax.Array, y: jax.Array, fill: jax.Array) -> jax.Array:
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        plain = jax.eval_shape(lambda x, y, fill: jnp.where(True, fill, x / y), x, y, fill)
    dtype, shape = plain.dtype, plain.shape
    working = _inputs.working_dtype(dtype)
    x, y, fill = (jnp.broadcast_to(a.astype(working), shape) for a in (x, y, fill))
    zero = y == 0
    result = jnp.where(zero, fill, _quotient(jnp.where(zero, 0, x), jnp.where(zero, 1, y)))
    return result.astype(dtype)


@custom_vjp
def _quotient(x: jax.Array, y: jax.Array) -> jax.Array:
    # XLA may multiply by 1 / y, which is flushed to zero for the largest y, and its complex
    # division adds the parts of each operand.
    shrink = jnp.where(ew.largest_part(y) > 16, 1 / 16, jnp.ones_like(y.real))
    return ew.times(x, shrink) / ew.times(y, shrink)


def _quotient_forward(x: jax.Array, y: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    quotient = _quotient(x, y)
    return quotient, (quotient, y)


def _quotient_backward(saved: tuple[jax.Array, jax.Array], g: jax.Array) -> tuple[jax.Array, ...]:
    # ∂x = g / y and ∂y = -g (x / y) / y.
    quotient, y = saved
    # If x / y and 1 / y lie on either side of 1, their product is in range. If not, g passes
    # through each on its way to the result.
    opposed = (ew.largest_part(quotient) > 1) == (ew.largest_part(y) > 1)
    slope = _quotient(quotient, jnp.where(opposed, y, 1))
    return _quotient(g, y), _quotient(-g * slope, jnp.where(opposed, 1, y))


_quotient.defvjp(_quotient_forward, _quotient_backward)
