"""Sums and extrema of the entries that count."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdiff._fill import as_fill
from jaxdiff._inputs import Axis, working_dtype
from jaxdiff._rule import custom_vjp
from jaxdiff.masked._arguments import reduced_shape, reduction_arguments, require_real
from jaxdiff.masked._select import Axes, any_counts, finish, keep, total, typed_like


def sum(
    x: ArrayLike,
    mask: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    empty: ArrayLike = 0,
) -> jax.Array:
    """Returns the sum of the entries that count.

    Args:
        x: The array. Integers and booleans widen as in `jnp.sum`.
        mask: True where an entry counts: a scalar, of `x`'s rank, or 1-D along an integer `axis`.
        axis: The axis or axes to reduce; all by default.
        keepdims: Whether the reduced axes stay, with length 1.
        empty: The result where nothing counts. The gradient there is 0.

    Examples:
        >>> x = jnp.array([1.0, jnp.nan, 3.0])
        >>> print(jd.masked.sum(x, jnp.isfinite(x)))
        4.0
    """
    x, mask, axes = reduction_arguments("masked.sum", x, mask, axis)
    shape = reduced_shape(x.shape, axes, keepdims)
    fill = as_fill("masked.sum", "empty", empty, _sum_dtype(x.dtype), shape)
    # An empty sum is 0 already, which saves the pass that looks for empty rows.
    plain = isinstance(empty, int | float) and empty == 0
    return _sum(x, mask, None if plain else fill, axes, keepdims)


def max(
    x: ArrayLike,
    mask: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    empty: ArrayLike = 0,
) -> jax.Array:
    """Returns the largest of the entries that count.

    Tied entries share the gradient equally, infinite ones too. A masked entry never has a share.

    Args:
        x: A real array. The result has its dtype.
        mask: True where an entry counts: a scalar, of `x`'s rank, or 1-D along an integer `axis`.
        axis: The axis or axes to reduce; all by default.
        keepdims: Whether the reduced axes stay, with length 1.
        empty: The result where nothing counts. The gradient there is 0.

    Examples:
        >>> x, mask = jnp.array([2.0, 9.0, 2.0]), jnp.array([True, False, True])
        >>> print(*jax.value_and_grad(jd.masked.max)(x, mask))
        2.0 [0.5 0.  0.5]
    """
    return _checked_extremum("masked.max", x, mask, axis, keepdims, empty, largest=True)


def min(
    x: ArrayLike,
    mask: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    empty: ArrayLike = 0,
) -> jax.Array:
    """Returns the smallest of the entries that count.

    Tied entries share the gradient equally, infinite ones too. A masked entry never has a share.

    Args:
        x: A real array. The result has its dtype.
        mask: True where an entry counts: a scalar, of `x`'s rank, or 1-D along an integer `axis`.
        axis: The axis or axes to reduce; all by default.
        keepdims: Whether the reduced axes stay, with length 1.
        empty: The result where nothing counts. The gradient there is 0.

    Examples:
        >>> x = jnp.array([[4, 0, 7], [0, 0, 0]])
        >>> print(jd.masked.min(x, x > 0, axis=1, empty=-1))
        [ 4 -1]
    """
    return _checked_extremum("masked.min", x, mask, axis, keepdims, empty, largest=False)


def _sum_dtype(dtype: np.dtype) -> np.dtype:
    if jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    unsigned = jnp.issubdtype(dtype, jnp.unsignedinteger)
    return jax.dtypes.canonicalize_dtype(np.uint64 if unsigned else np.int64)


@partial(jax.jit, static_argnums=(3, 4))
def _sum(x: jax.Array, mask: jax.Array, empty: Any, axes: Axes, keepdims: bool) -> jax.Array:
    dtype = _sum_dtype(x.dtype)
    wide = working_dtype(dtype) if jnp.issubdtype(dtype, jnp.inexact) else dtype
    value = total(keep(mask, x.astype(wide)), axes).astype(dtype)
    if empty is None:
        return value if keepdims else jnp.squeeze(value, axes)
    return finish(value, any_counts(mask, x.shape, axes), empty, axes, keepdims)


def _checked_extremum(
    op: str, x: Any, mask: Any, axis: Axis, keepdims: bool, empty: Any, largest: bool
) -> jax.Array:
    x, mask, axes = reduction_arguments(op, x, mask, axis)
    require_real(op, x)
    empty = as_fill(op, "empty", empty, x.dtype, reduced_shape(x.shape, axes, keepdims))
    return _extremum(x, mask, empty, axes, keepdims, largest)


@partial(jax.jit, static_argnums=(3, 4, 5))
def _extremum(
    x: jax.Array, mask: jax.Array, empty: jax.Array, axes: Axes, keepdims: bool, largest: bool
) -> jax.Array:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        value = extreme(keep(mask, x, _identity(x.dtype, largest)), axes, largest)
        return finish(value, any_counts(mask, x.shape, axes), empty, axes, keepdims)
    x = typed_like(mask, x.astype(working_dtype(x.dtype)))
    value, ties = _shared_extreme(axes, largest, x, mask)
    return finish(value, ties != 0, empty, axes, keepdims)


def _identity(dtype: np.dtype, largest: bool) -> Any:
    """The value that beats no other."""
    if jnp.issubdtype(dtype, jnp.floating):
        return -np.inf if largest else np.inf
    if jnp.issubdtype(dtype, jnp.integer):
        return dtype.type(jnp.iinfo(dtype).min if largest else jnp.iinfo(dtype).max)
    return not largest


def extreme(x: jax.Array, axes: Axes, largest: bool) -> jax.Array:
    """The maximum or minimum over `axes`, which stay with length 1 and may be empty.

    It may overlook a NaN: XLA's CPU backend does so in large arrays. Let a sum carry NaN instead.
    """
    reduce = jnp.max if largest else jnp.min
    return reduce(x, axes, keepdims=True, initial=_identity(x.dtype, largest))


# JAX's own rule would let the infinite padding tie with counted infinities.
@partial(custom_vjp, nondiff_argnums=(0, 1))
def _shared_extreme(
    axes: Axes, largest: bool, x: jax.Array, mask: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the extremum, and how many entries that count reach it. Both are NaN if one is."""
    best = extreme(keep(mask, x, _identity(x.dtype, largest)), axes, largest)
    ties = total(keep(_tied(x, mask, best, largest), keep(jnp.isnan(x), x, 1)), axes)
    return jnp.where(jnp.isnan(ties), ties, best), ties


def _tied(x: jax.Array, mask: jax.Array, best: jax.Array, largest: bool) -> jax.Array:
    """NaN is never beaten and beats nothing, so it reaches the count and the whole gradient."""
    return mask & ~(x < best if largest else x > best)


def _shared_extreme_fwd(axes: Axes, largest: bool, x: jax.Array, mask: jax.Array) -> Any:
    best, ties = _shared_extreme(axes, largest, x, mask)
    return (best, ties), jax.lax.stop_gradient((x, mask, best, ties))


def _shared_extreme_bwd(axes: Axes, largest: bool, residuals: Any, cotangents: Any) -> Any:
    x, mask, best, ties = residuals
    share = cotangents[0] / keep(ties != 0, ties, 1)
    return keep(_tied(x, mask, best, largest), share), None


_shared_extreme.defvjp(_shared_extreme_fwd, _shared_extreme_bwd)
