"""Distances and angles between vectors, built on the norms and their rules."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxdiff import _entrywise as ew
from jaxdiff import _inputs
from jaxdiff._norms import pairs
from jaxdiff._norms.norms import norm, normalize
from jaxdiff._rule.api import custom_vjp, set_formula
from jaxdiff._sharding import even_blocks, may_be_split, spec_of, vary_alike, with_result_spec

_FEW = 2**17  # Up to so many differences, quicker code saves less than it costs to compile.
_BLOCK = 2**20  # The most coordinate differences that `cdist` holds at once, if one row has fewer.


def cdist(x: ArrayLike, y: ArrayLike) -> jax.Array:
    """The Euclidean distance between each point of `x` and each point of `y`.

    It subtracts coordinates, so close points keep their digits however far they lie from the
    origin. Coincident points have distance 0 and gradient 0. A second derivative that separates
    them is NaN, which none does on the diagonal of `cdist(x, x)`. Rows are taken in blocks, so
    neither the value nor the gradient holds an n × m × d array.

    The gradient is quickest on a CPU, when no two distinct points are close. Forward mode, second
    derivatives, points that are split over devices, and a call within `safe` take a slower route.
    If one mesh axis splits both sets of points, one set is gathered.

    Args:
        x: Points, of shape `(..., n, d)`, real or complex.
        y: Points, of shape `(..., m, d)`. The leading axes broadcast.

    Returns:
        The distances, of shape `(..., n, m)`.

    Examples:
        >>> points = jnp.array([[0.0, 0.0], [0.0, 5.0]])
        >>> print(jax.grad(lambda p: jd.cdist(p, p).sum())(points))
        [[ 0. -2.]
         [ 0.  2.]]
    """
    x, y = _inputs.as_array("cdist", "x", x), _inputs.as_array("cdist", "y", y)
    if min(x.ndim, y.ndim) < 2 or x.shape[-1] != y.shape[-1]:
        raise ValueError(
            f"cdist: expected shapes (..., n, d) and (..., m, d), got {x.shape} and {y.shape}. "
            "Put the coordinates last; a single point is `p[None]`, points on a line `p[:, None]`."
        )
    _inputs.broadcast_shape("cdist", x=x.shape[:-2], y=y.shape[:-2], what="leading axes")
    return _cdist(x, y)


@jax.jit
def _cdist(x: jax.Array, y: jax.Array) -> jax.Array:
    x, y, dtype = _promoted(x, y)
    x, y = ew.rounded(x), ew.rounded(y)
    batch = [a or b for a, b in zip(spec_of(x)[:-2], spec_of(y)[:-2], strict=True)]
    spec = *batch, spec_of(x)[-2], spec_of(y)[-2]
    return with_result_spec(functools.partial(_distances, dtype=dtype), spec, x, y)


def _distances(x: jax.Array, y: jax.Array, dtype: jnp.dtype) -> jax.Array:
    batch = jnp.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    size = math.prod(batch) * x.shape[-2] * y.shape[-2] * y.shape[-1]
    # The quick loops would gather points that are split over devices.
    if jax.export.is_symbolic_dim(size) or size <= _FEW or may_be_split(x) or may_be_split(y):
        return _by_norms(x, y).astype(dtype)
    if jnp.iscomplexobj(x):
        x, y = (jnp.concatenate([a.real, a.imag], -1) for a in (x, y))
    x, y = vary_alike(*(jnp.broadcast_to(a, batch + a.shape[-2:]) for a in (x, y)))
    return _many_distances(x, y)[0].astype(dtype)


@custom_vjp
def _many_distances(x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`_by_norms`, with quicker code for its value and gradient, and what the gradient needs."""
    r = pairs.distances(x, y)
    return pairs.unshrunk(r), r


def _many_distances_forward(x: jax.Array, y: jax.Array) -> Any:
    results = _many_distances(x, y)
    return results, (x, y, lax.stop_gradient(results[1]))


def _pulls_by_norms(x: jax.Array, y: jax.Array, r: jax.Array, g: jax.Array) -> Any:
    return jax.vjp(_by_norms, x, y)[1](g)


_pulls = custom_vjp(pairs.pulls)
_pulls.defvjp(
    lambda *args: (_pulls(*args), args), lambda args, g: jax.vjp(_pulls_by_norms, *args)[1](g)
)
set_formula(_pulls, lambda: _pulls_by_norms, replaces=True)
_many_distances.defvjp(_many_distances_forward, lambda saved, g: _pulls(*saved, g[0]))
set_formula(_many_distances, lambda: lambda x, y: [_by_norms(x, y)] * 2, replaces=True)


def _by_norms(x: jax.Array, y: jax.Array) -> jax.Array:
    row = math.prod(jnp.broadcast_shapes(x.shape[:-2], y.shape[:-2])) * y.shape[-2] * y.shape[-1]
    rows = 1 if jax.export.is_symbolic_dim(row * x.shape[-2]) else max(1, _BLOCK // max(1, row))
    if not jax.export.is_symbolic_dim(x.shape[-2]) and x.shape[-2] <= rows:
        return norm(x[..., :, None, :] - y[..., None, :, :], axis=-1)

    # A loop along a split axis would gather it, so each turn takes rows from every device's share.
    shares = even_blocks(x, -2)
    if shares > 1:
        parts = x.reshape(*x.shape[:-2], shares, x.shape[-2] // shares, x.shape[-1])
        result = _row_by_row(parts, y[..., None, :, :], max(1, rows // shares))
        return lax.collapse(result, result.ndim - 3, result.ndim - 1)
    return _row_by_row(x, y, rows)


def _row_by_row(x: jax.Array, y: jax.Array, rows: int) -> jax.Array:
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def from_point(point: jax.Array) -> jax.Array:
        return norm(point[..., None, :] - y, axis=-1)

    return jnp.moveaxis(
        lax.map(from_point, jnp.moveaxis(x, -2, 0), batch_size=rows if rows > 1 else None), 0, -2
    )


def cosine_similarity(x: ArrayLike, y: ArrayLike, *, axis: int = -1) -> jax.Array:
    """The cosine of the angle between `x` and `y`: Re⟨x, y⟩ / (‖x‖ ‖y‖), within [-1, 1].

    If either vector is zero it is 0, and so is every derivative.

    Args:
        x: Vectors along `axis`, real or complex.
        y: Vectors of the same length. The other axes broadcast.
        axis: The axis of the vectors, in the broadcast shape.

    Examples:
        >>> x = jnp.array([[-(2.0**100), 0.0], [0.0, 0.0]])
        >>> print(jd.cosine_similarity(x, jnp.array([1.0, 0.0])))
        [-1.  0.]
    """
    return _cosine_similarity(*_pair("cosine_similarity", x, y, axis))


@functools.partial(jax.jit, static_argnums=2)
def _cosine_similarity(x: jax.Array, y: jax.Array, axis: int) -> jax.Array:
    x, y, dtype = _promoted(x, y)
    cosine = ew.real_product(normalize(x, axis=axis).conj(), normalize(y, axis=axis)).sum(axis)
    # Rounding can pass ±1. Only the value is clipped, since the curvature there is not zero.
    return (cosine + lax.stop_gradient(jnp.clip(cosine, -1, 1) - cosine)).astype(dtype)


def angle_between(x: ArrayLike, y: ArrayLike, *, axis: int = -1) -> jax.Array:
    """The angle between `x` and `y`, from 0 to π, and accurate near both ends.

    At exactly 0 or π the angle has a kink: its gradient is 0, and a second derivative that opens it
    is NaN. If either vector is zero the angle is π/2, to match `cosine_similarity`, and every
    derivative is 0. The arguments are those of `cosine_similarity`.

    Examples:
        >>> print(f"{jd.angle_between(jnp.array([1.0, 0.0]), jnp.array([1.0, 1e-20])):.1e}")
        1.0e-20
    """
    return _angle_between(*_pair("angle_between", x, y, axis))


@functools.partial(jax.jit, static_argnums=2)
def _angle_between(x: jax.Array, y: jax.Array, axis: int) -> jax.Array:
    x, y, dtype = _promoted(x, y)
    axes: tuple[int, ...] = (x.ndim + axis,)
    # `concatenate` and `argmax` are the quicker, but along a split axis they move data.
    split = any(may_be_split(v) or spec_of(v)[axis] for v in (x, y))
    if jnp.iscomplexobj(x) and not split:
        x, y = (jnp.concatenate([v.real, v.imag], axis) for v in (x, y))
    elif jnp.iscomplexobj(x):
        x, y = (jnp.stack([v.real, v.imag], axes[0]) for v in (x, y))
        axes += (axes[0] + 1,)
    x, y = jnp.broadcast_arrays(_near_one(x, axes), _near_one(y, axes))
    unit = normalize(x, axis=axes)
    if not x.shape[axis]:
        return jnp.full_like(unit.sum(axes), math.pi / 2, dtype)

    # For any numbers a and b, w = a y - b x has the same part across x as a y has. With a and b
    # the entries at x's largest one, w holds little else, and can be computed without cancellation.
    x0, y0 = lax.stop_gradient((x, y))
    is_pivot = _first_largest(jnp.abs(x0), axes, split)
    a, b = (jnp.where(is_pivot, v, 0).sum(axes, keepdims=True) for v in (x0, y0))
    # The second term is zero, and carries the derivative. For y = x that must be exactly zero too.
    w = ew.determinant(a, y0, b, x0) + (ew.rounded(a * (y - y0)) - ew.rounded(b * (x - x0)))
    defined = (a != 0) & jnp.any(y0 != 0, axes, keepdims=True)
    across = norm(w - unit * (unit * w).sum(axes, keepdims=True), axis=axes, where=defined)
    along = (unit * y).sum(axes) * jnp.abs(a.squeeze(axes))

    undefined = (across == 0) & (along == 0)
    angle = jnp.arctan2(across, jnp.where(undefined, 1, along))
    return jnp.where(undefined, math.pi / 2, angle).astype(dtype)


def _near_one(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Vectors with exactly the direction of `x`, and a largest entry near 1."""
    return x * ew.to_unit(jnp.abs(x).max(axes, keepdims=True, initial=0))


def _first_largest(x: jax.Array, axes: tuple[int, ...], split: bool) -> jax.Array:
    """True at one maximum of each vector."""
    if not split:
        (axis,) = axes
        return lax.broadcasted_iota(int, x.shape, axis) == jnp.argmax(x, axis, keepdims=True)
    found = x == x.max(axes, keepdims=True)
    for axis in axes:
        index = lax.broadcasted_iota(int, x.shape, axis)
        found &= index == jnp.where(found, index, x.shape[axis]).min(axes, keepdims=True)
    return found


def _pair(op: str, x: ArrayLike, y: ArrayLike, axis: int) -> tuple[jax.Array, jax.Array, int]:
    x, y = _inputs.as_array(op, "x", x), _inputs.as_array(op, "y", y)
    shape = _inputs.broadcast_shape(op, x=x.shape, y=y.shape)
    from_end = _inputs.single_axis(op, axis, shape) - len(shape)
    if min(x.ndim, y.ndim) < -from_end or x.shape[from_end] != y.shape[from_end]:
        raise ValueError(
            f"{op}: `x` of shape {x.shape} and `y` of shape {y.shape} differ in length along axis "
            f"{axis}. Only the other axes broadcast: check `axis`."
        )
    return x, y, from_end


def _promoted(x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array, jnp.dtype]:
    """Both arrays at one rank and working dtype, and the real dtype of a result."""
    dtype, rank = _inputs.common_dtype(x, y), max(x.ndim, y.ndim)
    x, y = (ew.settled(a.astype(_inputs.working_dtype(dtype))) for a in (x, y))
    x, y = lax.broadcast_to_rank(x, rank), lax.broadcast_to_rank(y, rank)
    return x, y, jnp.finfo(dtype).dtype
