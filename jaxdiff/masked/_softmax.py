"""Softmax and its relatives over the entries that count."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxdiff._fill import as_fill
from jaxdiff._inputs import Axis, inexact_dtype, working_dtype
from jaxdiff._rule import custom_vjp
from jaxdiff.masked._arguments import reduced_shape, reduction_arguments, require_real
from jaxdiff.masked._reductions import extreme
from jaxdiff.masked._select import Axes, any_counts, finish, keep, total, typed_like


def logsumexp(
    x: ArrayLike,
    mask: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    empty: ArrayLike = -np.inf,
) -> jax.Array:
    """Returns `log(sum(exp(x)))` over the entries that count, without overflow.

    The gradient is `softmax`. Entries that are all `-inf` give `-inf` with gradient 0, and entries
    of `+inf` give `+inf` and share the gradient equally.

    Args:
        x: A real array. Integers and booleans become floats.
        mask: True where an entry counts: a scalar, of `x`'s rank, or 1-D along an integer `axis`.
        axis: The axis or axes to reduce; all by default.
        keepdims: Whether the reduced axes stay, with length 1.
        empty: The result where nothing counts. The gradient there is 0.

    Examples:
        >>> x = jnp.array([[1000.0, jnp.nan], [jnp.nan, jnp.nan]])
        >>> print(jd.masked.logsumexp(x, jnp.isfinite(x), axis=1))
        [1000.  -inf]
    """
    x, mask, axes = reduction_arguments("masked.logsumexp", x, mask, axis)
    require_real("masked.logsumexp", x)
    shape = reduced_shape(x.shape, axes, keepdims)
    fill = as_fill("masked.logsumexp", "empty", empty, inexact_dtype(x.dtype), shape)
    # An empty row gives -inf already, which saves the pass that looks for empty rows.
    plain = isinstance(empty, float) and empty == -np.inf
    return _logsumexp(x, mask, None if plain else fill, axes, keepdims)


def softmax(x: ArrayLike, mask: ArrayLike, axis: Axis = -1) -> jax.Array:
    """Returns the softmax of the entries that count, and 0 at the others.

    A row in which nothing counts, or only `-inf`, is all 0 with gradient 0. Entries of `+inf` are
    ties that share all the weight.

    Args:
        x: A real array. Integers and booleans become floats.
        mask: True where an entry counts: a scalar, of `x`'s rank, or 1-D along an integer `axis`.
        axis: The axis or axes along which the result sums to 1.

    Examples:
        >>> x = jnp.array([3.0, jnp.nan, 3.0])
        >>> print(jd.masked.softmax(x, jnp.isfinite(x)))
        [0.5 0.  0.5]
    """
    x, mask, axes = reduction_arguments("masked.softmax", x, mask, axis)
    require_real("masked.softmax", x)
    return _softmax(x, mask, axes)


def log_softmax(x: ArrayLike, mask: ArrayLike, axis: Axis = -1) -> jax.Array:
    """Returns the logarithm of `softmax`, computed without underflow: `-inf` at masked entries.

    A row in which nothing counts, or only `-inf`, is all `-inf` with gradient 0.

    Args:
        x: A real array. Integers and booleans become floats.
        mask: True where an entry counts: a scalar, of `x`'s rank, or 1-D along an integer `axis`.
        axis: The axis or axes to normalise over.

    Examples:
        >>> x = jnp.array([0.0, jnp.nan, -200.0])
        >>> print(jd.masked.log_softmax(x, jnp.isfinite(x)))
        [   0.  -inf -200.]
    """
    x, mask, axes = reduction_arguments("masked.log_softmax", x, mask, axis)
    require_real("masked.log_softmax", x)
    return _log_softmax(x, mask, axes)


@partial(jax.jit, static_argnums=(3, 4))
def _logsumexp(x: jax.Array, mask: jax.Array, empty: Any, axes: Axes, keepdims: bool) -> jax.Array:
    shifted, peak = _shifted(x, mask, axes)
    sums = total(jnp.exp(shifted), axes)
    value = keep(sums != 0, jnp.log(keep(sums != 0, sums, 1)) + peak, -np.inf)
    if empty is None:
        value = value.astype(inexact_dtype(x.dtype))
        return value if keepdims else jnp.squeeze(value, axes)
    return finish(value, any_counts(mask, x.shape, axes), empty, axes, keepdims)


@partial(jax.jit, static_argnums=2)
def _softmax(x: jax.Array, mask: jax.Array, axes: Axes) -> jax.Array:
    p, _ = _weights(axes, typed_like(mask, x.astype(working_dtype(x.dtype))), mask)
    return p.astype(inexact_dtype(x.dtype))


# The rule keeps only the result, where JAX's would keep the exponentials as well.
@partial(custom_vjp, nondiff_argnums=(0,))
def _weights(axes: Axes, x: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the softmax, and which rows have any weight."""
    e = jnp.exp(_shifted(x, mask, axes)[0])
    sums = total(e, axes)
    return keep(mask, e / keep(sums != 0, sums, 1)), sums != 0


def _weights_fwd(axes: Axes, x: jax.Array, mask: jax.Array) -> Any:
    p, alive = _weights(axes, x, mask)
    return (p, alive), (p, mask, alive)


def _weights_bwd(axes: Axes, residuals: Any, cotangents: Any) -> Any:
    # ∂x = p (g − Σ p g)
    p, mask, alive = residuals
    g = keep(mask & alive, cotangents[0])
    # The select keeps the last pass out of the sum's kernel, so that it can overwrite its input.
    mean = keep(alive, total(p * g, axes))
    return keep(mask & alive, p * (g - mean)), None


_weights.defvjp(_weights_fwd, _weights_bwd)


@partial(jax.jit, static_argnums=2)
def _log_softmax(x: jax.Array, mask: jax.Array, axes: Axes) -> jax.Array:
    shifted, _ = _shifted(x, mask, axes)
    sums = total(jnp.exp(shifted), axes)
    value = shifted - jnp.log(keep(sums != 0, sums, 1))
    return keep(mask & (sums != 0), value, -np.inf).astype(inexact_dtype(x.dtype))


def _shifted(x: jax.Array, mask: jax.Array, axes: Axes) -> tuple[jax.Array, jax.Array]:
    """Returns `x` less its peak, with `-inf` at masked entries, and the peak, or 0 for none."""
    x = keep(mask, x.astype(working_dtype(x.dtype)), -np.inf)
    peak = extreme(lax.stop_gradient(x), axes, largest=True)
    peak = keep(peak != -np.inf, peak)
    return below_peak(x, peak), peak


@custom_vjp
def below_peak(x: jax.Array, peak: jax.Array) -> jax.Array:
    """Returns `x - peak` for a constant `peak`, and 0 where both are the same infinity."""
    below = x != peak
    return keep(below, x) - keep(below, peak)


def _below_peak_fwd(x: jax.Array, peak: jax.Array) -> Any:
    return below_peak(x, peak), None


def _below_peak_bwd(_: None, g: jax.Array) -> Any:
    return g, None


below_peak.defvjp(_below_peak_fwd, _below_peak_bwd)
