"""Division with a chosen result where the divisor is zero."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdiff import _entrywise as ew
from jaxdiff import _inputs
from jaxdiff._fill import in_dtype
from jaxdiff._rule import custom_vjp
from jaxdiff._rule.api import set_formula
from jaxdiff._sharding import split_alike, vary_alike


def divide(x: ArrayLike, y: ArrayLike, *, fill: ArrayLike = 0) -> jax.Array:
    """x / y, and `fill` where y is 0 or subnormal.

    There, `x` and `y` get a zero gradient, whatever `x` holds. Elsewhere the gradient never forms
    y², so it is right at scales where that would overflow or underflow.

    Args:
        x: The dividend.
        y: The divisor.
        fill: The result there. It broadcasts against the quotient, whose dtype must
            hold it: -1e9 in float16 is an error.

    Examples:
        >>> print(jax.grad(lambda y: jd.divide(8.0, y).sum())(jnp.array([2.0, 0.0])))
        [-2.  0.]
    """
    x, y = _inputs.as_array("divide", "x", x), _inputs.as_array("divide", "y", y)
    held = in_dtype("divide", "fill", fill, _inputs.common_dtype(x, y))
    shape = _inputs.broadcast_shape("divide", x=x.shape, y=y.shape, fill=held.shape)
    return _divide(x, y, held, shape)


@partial(jax.jit, static_argnums=3)
def _divide(x: jax.Array, y: jax.Array, fill: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    dtype = fill.dtype
    with jax.numpy_dtype_promotion("standard"):
        _, weak = jax.dtypes.result_type(x, y, return_weak_type_flag=True)
    operands = vary_alike(*(jnp.asarray(a, _inputs.working_dtype(dtype)) for a in (x, y, fill)))
    x, y, fill = split_alike(*(jnp.broadcast_to(a, shape) for a in operands))
    # `safe` takes its limits at the first test.
    zero = (y == 0) | (ew.largest_part(y) < jnp.finfo(y.dtype).tiny)
    result = jnp.where(zero, fill, _quotient(jnp.where(zero, 0, x), jnp.where(zero, 1, y)))
    if weak and not shape:  # A quotient of Python numbers adapts to arrays, as they do.
        return jax.lax.full_like(1j if dtype.kind == "c" else 1.0, result)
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
set_formula(_quotient, lambda: jnp.divide)
