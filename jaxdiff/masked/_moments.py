"""Mean, variance and standard deviation of the entries that count.

On the CPU the variance tries plain sums first and checks the result. Only when a sum has left the
range of the dtype or has lost its digits does it take the slower, rescaled route. One row that is
nearly constant or of extreme scale sends the whole call there, across `vmap` too.

Entries are `rounded` before each subtraction, or a product of the caller's would enter it with more
digits than the mean has seen. Rounding them once, ahead of all passes, would cost a copy.
"""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxdiff import _entrywise as ew
from jaxdiff import _one_pass
from jaxdiff._branch import quick_or_careful
from jaxdiff._fill import as_fill
from jaxdiff._inputs import Axis, inexact_dtype, working_dtype
from jaxdiff._rule.api import custom_vjp, set_formula
from jaxdiff._rule.refusal import with_unknown_curvature
from jaxdiff.masked._arguments import reduced_shape, reduction_arguments
from jaxdiff.masked._reductions import extreme
from jaxdiff.masked._select import Axes, finish, keep, together, total, typed_like


def mean(
    x: ArrayLike,
    mask: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    empty: ArrayLike = 0,
) -> jax.Array:
    """Returns the mean of the entries that count, even where their sum would overflow.

    Args:
        x: The array. Integers and booleans become floats.
        mask: True where an entry counts: a scalar, of `x`'s rank, or 1-D along an integer `axis`.
        axis: The axis or axes to reduce; all by default.
        keepdims: Whether the reduced axes stay, with length 1.
        empty: The result where nothing counts. The gradient there is 0.

    Examples:
        >>> x = jnp.array([[1.0, 3.0], [jnp.nan, jnp.nan]])
        >>> print(jd.masked.mean(x, jnp.isfinite(x), axis=1))
        [2. 0.]
    """
    x, mask, axes = reduction_arguments("masked.mean", x, mask, axis)
    shape = reduced_shape(x.shape, axes, keepdims)
    empty = as_fill("masked.mean", "empty", empty, inexact_dtype(x.dtype), shape)
    return _mean(x, mask, empty, axes, keepdims)


def var(
    x: ArrayLike,
    mask: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    empty: ArrayLike = 0,
    ddof: float = 0,
) -> jax.Array:
    """Returns the variance of the entries that count, accurately even about a large mean.

    Equal entries give exactly 0, with gradient 0 and the true Hessian.

    Args:
        x: The array. Integers and booleans become floats; complex input gives a real result.
        mask: True where an entry counts: a scalar, of `x`'s rank, or 1-D along an integer `axis`.
        axis: The axis or axes to reduce; all by default.
        keepdims: Whether the reduced axes stay, with length 1.
        empty: The result where no more than `ddof` entries count. The gradient there is 0.
        ddof: The sum of squares is divided by the count less this static number.

    Examples:
        >>> x = jnp.array([1.0, 3.0, jnp.inf])
        >>> print(jd.masked.var(x, jnp.isfinite(x), ddof=1))
        2.0
    """
    return _checked_spread("masked.var", x, mask, axis, keepdims, empty, ddof, root=False)


def std(
    x: ArrayLike,
    mask: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    empty: ArrayLike = 0,
    ddof: float = 0,
) -> jax.Array:
    """Returns the standard deviation of the entries that count, even where squares overflow.

    Equal entries give exactly 0, with gradient 0. A second derivative that separates them is NaN,
    so use `var` for the square.

    Args:
        x: The array. Integers and booleans become floats; complex input gives a real result.
        mask: True where an entry counts: a scalar, of `x`'s rank, or 1-D along an integer `axis`.
        axis: The axis or axes to reduce; all by default.
        keepdims: Whether the reduced axes stay, with length 1.
        empty: The result where no more than `ddof` entries count. The gradient there is 0.
        ddof: The sum of squares is divided by the count less this static number.

    Examples:
        >>> x = jnp.array([0.1, 0.1, 0.1, 7.0])
        >>> print(*jax.value_and_grad(jd.masked.std)(x, x < 1))
        0.0 [0. 0. 0. 0.]
    """
    return _checked_spread("masked.std", x, mask, axis, keepdims, empty, ddof, root=True)


@partial(jax.jit, static_argnums=(3, 4))
def _mean(x: jax.Array, mask: jax.Array, empty: jax.Array, axes: Axes, keepdims: bool) -> jax.Array:
    x = keep(mask, x.astype(working_dtype(x.dtype)))
    value, n = _average(x.real, mask, axes)
    if jnp.iscomplexobj(x):
        value = lax.complex(value, _average(x.imag, mask, axes)[0])
    return finish(value, n > 0, empty, axes, keepdims)


def _average(x: jax.Array, mask: jax.Array, axes: Axes) -> tuple[jax.Array, jax.Array]:
    """The plain sum may overflow and the shrunk one may underflow, but never both."""
    length = jnp.asarray(math.prod(x.shape[a] for a in axes), x.dtype)
    shrink, fixed = ew.power_of_two(-2 - ew.exponent_of(length)), lax.stop_gradient(x)
    n, plain, shrunk = together(axes, (lax.add, mask), (lax.add, fixed), (lax.add, fixed * shrink))
    divisor = jnp.maximum(n, 1)
    value = jnp.where(jnp.isfinite(plain), plain / divisor, shrunk / (divisor * shrink))
    return _valued(total(x, axes) / divisor, value), n


@custom_vjp
def _valued(formula: jax.Array, value: jax.Array) -> jax.Array:
    """`value`, with the derivatives of `formula`, which is never evaluated."""
    return value


_valued.defvjp(lambda *args: (_valued(*args), None), lambda _, g: (g, None))
set_formula(_valued, lambda: lambda formula, _: formula)


def _checked_spread(
    op: str, x: Any, mask: Any, axis: Axis, keepdims: bool, empty: Any, ddof: Any, root: bool
) -> jax.Array:
    x, mask, axes = reduction_arguments(op, x, mask, axis)
    if not isinstance(ddof, numbers.Real):
        raise TypeError(
            f"{op}: `ddof` must be a real number known at trace time, got {ddof!r}. "
            "Under jit, make it a static argument."
        )
    if not 0 <= float(ddof) < math.inf:
        raise ValueError(
            f"{op}: `ddof` is {ddof}, but must be finite and not negative. "
            "Use 0 for a population and 1 for a sample."
        )
    dtype = jnp.finfo(inexact_dtype(x.dtype)).dtype
    empty = as_fill(op, "empty", empty, dtype, reduced_shape(x.shape, axes, keepdims))
    return _spread(x, mask, empty, axes, keepdims, float(ddof), root)


class _Plan(NamedTuple):
    """Means are taken over `axes`, and squares summed over `pooled`."""

    axes: Axes
    pooled: Axes
    root: bool


@dataclasses.dataclass(frozen=True)
class _Separates:
    """Whether a tangent takes entries that are equal away from each other."""

    plan: _Plan

    def __call__(self, tangent: jax.Array, mask: jax.Array, equal: jax.Array) -> jax.Array:
        high = extreme(keep(mask, tangent, -np.inf), self.plan.axes, largest=True)
        return equal & jnp.any(mask & (tangent != high), self.plan.pooled, keepdims=True)


class _Moments(NamedTuple):
    """The deviations are `((x - origin) * scale - centre - residue) / scale`.

    `scale` is a power of two, `residue` is what rounding took from the mean `centre`, and `squares`
    sums the squares of the scaled deviations.
    """

    origin: jax.Array
    scale: jax.Array
    centre: jax.Array
    residue: jax.Array
    squares: jax.Array


@partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _spread(
    x: jax.Array,
    mask: jax.Array,
    empty: jax.Array,
    axes: Axes,
    keepdims: bool,
    ddof: float,
    root: bool,
) -> jax.Array:
    if jnp.issubdtype(x.dtype, jnp.integer):
        # Neighbouring large integers round to one float, but their offsets do not.
        least = extreme(keep(mask, x, x.dtype.type(jnp.iinfo(x.dtype).max)), axes, largest=False)
        x = (x - least).astype(f"uint{8 * x.dtype.itemsize}")
    x = typed_like(mask, x.astype(working_dtype(x.dtype)))
    if jnp.iscomplexobj(x):
        plan, parts = _Plan(axes, (*axes, x.ndim), root), jnp.stack([x.real, x.imag], axis=-1)
        value, defined = (a[..., 0] for a in _real_spread(plan, parts, mask[..., None], ddof))
    else:
        value, defined = _real_spread(_Plan(axes, axes, root), x, mask, ddof)
    return finish(value, defined | jnp.isnan(value), empty, axes, keepdims)


def _real_spread(
    plan: _Plan, x: jax.Array, mask: jax.Array, ddof: float
) -> tuple[jax.Array, jax.Array]:
    fixed = lax.stop_gradient(x)
    tasks = [(lax.add, mask), (lax.add, keep(mask, fixed))]
    if _one_pass.suits(x, plan.axes):  # The maximum is then free, and shows a constant row.
        n, sums, high = together(plan.axes, *tasks, (lax.max, keep(mask, fixed, -np.inf)))
    else:
        n, sums = together(plan.axes, *tasks)
        high = jnp.full_like(sums, np.inf)
    divisors = jnp.maximum(n, 1), keep(n > ddof, n - ddof, 1)
    value, m = _deviation(plan, x, mask, *divisors, (sums, high))
    if plan.root:
        value = with_unknown_curvature(value, x, _Separates(plan), mask, m.squares == 0)
    return value, n > ddof


def _plain_moments(
    plan: _Plan, x: jax.Array, mask: jax.Array, n: jax.Array, found: Sequence[jax.Array]
) -> tuple[jax.Array, _Moments]:
    """Returns where plain sums can be trusted, and the moments that they give."""
    (axes, pooled, _), (sums, high), info = plan, found, jnp.finfo(x.dtype)
    mean = sums / n
    # A greatest entry that is as good as the mean leaves equal entries at exactly 0.
    centre = jnp.where(jnp.abs(high - mean) < 16 * info.eps * jnp.abs(mean), high, mean)
    d = keep(mask, ew.rounded(x) - centre)
    residue, squares = together(axes, (lax.add, d), (lax.add, d * d))
    # Beside a moderate centre no square underflows. Entries up to 0 that sum to 0 are all 0.
    is_exact = (jnp.abs(centre) > float(info.tiny**0.5 / info.eps)) | (sums == 0) & (high <= 0)
    equal = jnp.all((squares == 0) & (is_exact | (n == 1)), pooled, keepdims=True)
    residue = residue / n
    excess = total(n * residue * residue, pooled)
    squares = total(squares, pooled) - excess
    # Squares that underflowed are negligible above this floor, and so is cancellation.
    floor = jnp.maximum(n * float(info.tiny / info.eps), 4 * excess)
    trusted = jnp.isfinite(squares) & ((squares > floor) | equal)
    origin, scale = jnp.zeros_like(centre), jnp.ones_like(squares)
    return trusted, _Moments(origin, scale, centre, residue, squares)


@partial(jax.jit, static_argnums=0)  # Traced once, though it serves two branches.
def _rescaled_moments(plan: _Plan, x: jax.Array, mask: jax.Array, n: jax.Array) -> _Moments:
    axes, pooled, _ = plan
    high, negated = together(axes, *((lax.max, keep(mask, a, -np.inf)) for a in (x, -x)))
    low = -negated
    # The mean of equal entries may round, but their distance from one of them is exactly 0.
    origin = keep((low == high) & jnp.isfinite(low), low)
    largest = extreme(keep(low < high, jnp.maximum(-low, high), 0), pooled, largest=True)
    scale = ew.power_of_two(-ew.exponent_of(keep(largest > 0, largest)))
    y = keep(mask, ew.rounded(x) - origin) * scale
    centre = total(y, axes) / n
    residue = total(keep(mask, y - centre), axes) / n
    z = keep(mask, y - centre - residue)
    return _Moments(origin, scale, centre, residue, total(z * z, pooled))


# The moments are results too, so that the rule's own derivatives follow from the rule.
@partial(custom_vjp, nondiff_argnums=(0,))
def _deviation(
    plan: _Plan, x: jax.Array, mask: jax.Array, n: jax.Array, dof: jax.Array, found: Any
) -> tuple[jax.Array, _Moments]:
    """`found` holds the sum of the entries that count, and the greatest, or inf if not known."""
    args = plan, x, mask, n
    m = quick_or_careful(partial(_plain_moments, *args, found), partial(_rescaled_moments, *args))
    if plan.root:
        return jnp.sqrt(m.squares / dof) / m.scale, m
    # XLA would merge repeated divisions by the scale into one by its square, which may be 0.
    unit = ew.power_of_two(-ew.exponent_of(m.scale))
    # The variance's gradient is linear in the deviations. Halving keeps the largest of them in
    # range, and the full scale would push the tangents of a second derivative out of it.
    half = jnp.clip(m.scale, 0.5, 1)
    centre, residue = (m.origin + m.centre * unit) * half, m.residue * unit * half
    return m.squares / dof * unit * unit, m._replace(scale=half, centre=centre, residue=residue)


def _deviation_fwd(plan: _Plan, *args: Any) -> Any:
    value, m = _deviation(plan, *args)
    return (value, m), (*args[:-1], m)


def _deviation_bwd(plan: _Plan, residuals: Any, cotangents: Any) -> Any:
    x, mask, n, dof, m = residuals
    g, g_m = cotangents
    x = -ew.rounded(-x)  # Without the signs, XLA would keep the forward pass's copy in memory.
    if plan.root:
        # ∂std = z / √(dof Σz²), ∂Σz² = 2 z scale and ∂centre = scale / n, for scaled deviations z.
        origin, scale = lax.stop_gradient((m.origin, m.scale))
        z = keep(mask, keep(mask, x - origin) * scale - m.centre - m.residue)
        varies = m.squares != 0
        slope = keep(varies, lax.rsqrt(keep(varies, m.squares, 1)) * lax.rsqrt(dof))
        g_x = (
            keep(varies, keep(varies, g) * (z * slope))
            + (2 * g_m.squares * z + g_m.centre / n) * scale
        )
    else:
        # ∂var = 2 z / (dof scale) and ∂centre = scale / n, for scaled deviations z.
        scale = lax.stop_gradient(m.scale)
        z = keep(mask, x * scale - m.centre - m.residue)
        g_x = 2 * g / dof / scale * z + g_m.centre / n * scale
    return keep(mask, g_x), None, None, None, None


_deviation.defvjp(_deviation_fwd, _deviation_bwd)
