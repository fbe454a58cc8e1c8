"""Norms and normalisation of an array along axes, or of a whole pytree."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdiff import _inputs
from jaxdiff._entrywise import settled, times
from jaxdiff._inputs import Axis
from jaxdiff._norms import rules
from jaxdiff._norms.measure import Measure, measure
from jaxdiff._norms.reduce import Axes
from jaxdiff._rule.refusal import with_unknown_curvature
from jaxdiff._sharding import vary_alike


def norm(
    x: Any, ord: float = 2, *, axis: Axis = None, keepdims: bool = False, where: Any = None
) -> jax.Array:
    """The vector norm (Σ |x|^ord)^(1/ord).

    Value and gradient neither overflow nor underflow where they are representable. At the zero
    vector the norm and its gradient are 0. A second derivative that moves that vector is NaN, so
    use `squared_norm` for the square.

    A zero entry has gradient 0. For `1 < ord < 2` its curvature is infinite, and comes out as NaN.
    An infinite entry gives an infinite norm, whose gradient may be NaN. A vector that is wholly
    subnormal counts as zero. float16 and bfloat16 are computed in float32, and integers are first
    rounded to floats. Orders other than 1, 2 and `jnp.inf` cost several times more.

    Args:
        x: An array, real or complex. With `axis=None`, any pytree, taken as one long vector.
        ord: A number of at least 1, or `jnp.inf`. Several axes count as one vector, never as a
            matrix.
        axis: The axis or axes of the vector. `None` takes all.
        keepdims: Whether to keep those axes, with length 1. A pytree always gives a scalar.
        where: True where an entry counts, shaped as a mask of `jaxdiff.masked`. For a pytree, a
            pytree of masks.

    Returns:
        The norm, in the real dtype of `x`.

    Examples:
        >>> print(jd.norm(jnp.array([3.0, 4.0]) * 2.0**100) / 2.0**100)
        5.0
        >>> print(jax.grad(jd.norm)(jnp.zeros(2)))
        [0. 0.]
    """
    return _norm(_vector("norm", x, axis, where), _order("norm", ord), bool(keepdims))


def squared_norm(
    x: Any, *, axis: Axis = None, keepdims: bool = False, where: Any = None
) -> jax.Array:
    """Σ |x|². It is smooth at zero, where the Hessian of `norm(x) ** 2` is NaN.

    The arguments are those of `norm`.

    Examples:
        >>> print(jax.hessian(jd.squared_norm)(jnp.zeros(1)))
        [[2.]]
    """
    return _squared_norm(_vector("squared_norm", x, axis, where), bool(keepdims))


def max_abs(x: Any, *, axis: Axis = None, keepdims: bool = False, where: Any = None) -> jax.Array:
    """The largest magnitude, `norm(x, jnp.inf)`. Tied maxima share the gradient equally.

    It is 0, with gradient 0, at the zero vector and where nothing counts. Complex entries tie if
    their squared magnitudes round to the same number. The arguments are those of `norm`.

    Examples:
        >>> print(jax.grad(jd.max_abs)(jnp.array([2.0, 1.0, -2.0])))
        [ 0.5  0.  -0.5]
    """
    return _norm(_vector("max_abs", x, axis, where), math.inf, bool(keepdims))


def normalize(x: Any, ord: float = 2, *, axis: Axis = None, where: Any = None) -> Any:
    """x / ‖x‖, with no epsilon. `ord=jnp.inf` divides by the largest magnitude.

    The zero vector gives 0, and so do all its derivatives. Entries outside `where` give 0. The
    result is right even where the norm itself would overflow. With `ord=jnp.inf`, a real maximum
    becomes exactly ±1. The arguments are those of `norm`.

    Returns:
        An array or pytree with the shapes and float dtypes of `x`.

    Examples:
        >>> print(jd.normalize(jnp.array([[1.0, -4.0], [0.0, 0.0]]), jnp.inf, axis=1))
        [[ 0.25 -1.  ]
         [ 0.    0.  ]]
    """
    vector = _vector("normalize", x, axis, where)
    return jax.tree.unflatten(jax.tree.structure(x), _normalize(vector, _order("normalize", ord)))


def clip_norm(x: Any, max_norm: ArrayLike, ord: float = 2, *, axis: Axis = None) -> Any:
    """Rescales `x` to the norm `max_norm` if it is longer, and otherwise returns it unchanged.

    Exactly at the ceiling the derivative is that of the unchanged side. A rescaled vector meets
    the ceiling up to rounding, or exactly if it is real and `ord` is `jnp.inf`.

    Args:
        x: An array or, with `axis=None`, any pytree.
        max_norm: The ceiling, from 0 to `inf`; it can be differentiated too. A scalar, or one
            ceiling for each vector, shaped as `norm(x, axis=axis, keepdims=True)`. A negative one
            is a `ValueError`, or gives NaN if it is traced or split over processes.
        ord: As for `norm`.
        axis: As for `norm`.

    Returns:
        An array or pytree with the shapes and float dtypes of `x`.

    Examples:
        >>> print(jd.clip_norm(jnp.array([[0.0, 8.0], [0.5, 1.0]]), 2.0, axis=1))
        [[0.  2. ]
         [0.5 1. ]]
    """
    vector = _vector("clip_norm", x, axis, None)
    ceiling = _ceiling(max_norm, vector)
    return jax.tree.unflatten(
        jax.tree.structure(x), _clip_norm(vector, ceiling, _order("clip_norm", ord))
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Vector:
    """Checked arguments: the leaves of `x`, their masks, and the axes to reduce."""

    leaves: list[jax.Array]
    masks: list[jax.Array] | None
    axes: Axes = dataclasses.field(metadata={"static": True})
    is_array: bool = dataclasses.field(metadata={"static": True})

    @property
    def real_dtype(self) -> np.dtype:
        return jnp.finfo(_inputs.common_dtype(*self.leaves)).dtype

    def entries(self) -> list[jax.Array]:
        """The leaves in one working precision, with 0 for entries that do not count."""
        real = _inputs.working_dtype(self.real_dtype)
        complex_ = np.promote_types(real, np.complex64)
        xs = [x.astype(complex_ if jnp.iscomplexobj(x) else real) for x in self.leaves]
        return vary_alike(*map(settled, self._masked(xs))) or [jnp.zeros(0, real)]

    def like_leaves(self, ys: list[jax.Array]) -> list[jax.Array]:
        pairs = zip(self.leaves, self._masked(ys), strict=False)
        return [y.astype(_inputs.inexact_dtype(x.dtype)) for x, y in pairs]

    def like_norm(self, result: jax.Array, keepdims: bool) -> jax.Array:
        if self.axes is not None and not keepdims:
            result = result.squeeze(self.axes)
        elif self.axes is None and keepdims and self.is_array:
            result = result.reshape((1,) * self.leaves[0].ndim)
        return result.astype(self.real_dtype)

    def _masked(self, xs: list[jax.Array]) -> list[jax.Array]:
        if self.masks is None:
            return xs
        return [jnp.where(mask, x, 0) for mask, x in zip(self.masks, xs, strict=False)]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _norm(v: _Vector, p: float, keepdims: bool) -> jax.Array:
    xs = v.entries()
    m = measure(xs, p, v.axes)
    xs = _with_cusps(xs, m, p)
    length = rules.scaled_norm(p, v.axes, xs, m, jnp.zeros_like(m.exponent))
    for x in xs:
        length = with_unknown_curvature(length, x, _Leaves(v.axes), m.size == 0)
    return v.like_norm(length, keepdims)


@functools.partial(jax.jit, static_argnums=1)
def _squared_norm(v: _Vector, keepdims: bool) -> jax.Array:
    xs = v.entries()
    return v.like_norm(rules.sum_of_squares(2, v.axes, xs, measure(xs, 2, v.axes)), keepdims)


@functools.partial(jax.jit, static_argnums=1)
def _normalize(v: _Vector, p: float) -> list[jax.Array]:
    xs = v.entries()
    m = measure(xs, p, v.axes)
    xs = _with_cusps(xs, m, p)
    return v.like_leaves(rules.rescaled(p, v.axes, xs, m, jnp.ones_like(m.size)))


@functools.partial(jax.jit, static_argnums=2)
def _clip_norm(v: _Vector, ceiling: jax.Array, p: float) -> list[jax.Array]:
    ceiling, *xs = vary_alike(ceiling, *v.entries())
    m = measure(xs, p, v.axes)
    ceiling = ceiling.astype(m.size.dtype)
    length = rules.scaled_norm(p, v.axes, xs, m, jnp.zeros_like(m.exponent))
    keep = (length <= ceiling) & (ceiling > 0)
    nan_if_negative = jnp.sqrt(jnp.minimum(jax.lax.stop_gradient(ceiling), 0))
    radius = jnp.where(keep, 0, ceiling + nan_if_negative)
    long = [jnp.where(keep, 0, x) for x in _with_cusps(xs, m, p)]
    ys = rules.rescaled(p, v.axes, long, m, radius)
    return v.like_leaves([jnp.where(keep, x, y) for x, y in zip(xs, ys, strict=True)])


@dataclasses.dataclass(frozen=True)
class _Leaves:
    """Whether a tangent takes a zero vector along `axes` away from zero."""

    axes: Axes

    def __call__(self, tangent: jax.Array, zero: jax.Array) -> jax.Array:
        return zero & jnp.any(tangent != 0, self.axes, keepdims=self.axes is not None)


def _with_cusps(xs: list[jax.Array], m: Measure, p: float) -> list[jax.Array]:
    """Between the orders 1 and 2, the curvature at a zero entry is infinite."""
    if not 1 < p < 2:
        return xs
    zeros = [(times(x, m.scale) == 0) & (m.size > 0) for x in xs]
    return [with_unknown_curvature(x, x, _Leaves(()), z) for x, z in zip(xs, zeros, strict=True)]


def _vector(op: str, x: Any, axis: Axis, where: Any) -> _Vector:
    if x is None:
        raise TypeError(f"{op}: `x` must be an array or a pytree of arrays, got None.")
    tree: Any
    paths, tree = jax.tree.flatten_with_path(x)
    names = [jax.tree_util.keystr(path) for path, _ in paths]
    leaves = [
        _inputs.as_array(op, f"x{n}", leaf) for n, (_, leaf) in zip(names, paths, strict=True)
    ]
    single = names == [""]
    if axis is not None and not single:
        raise TypeError(
            f"{op}: `axis` needs a single array, but `x` is a {type(x).__name__}. Leave out `axis` "
            "to take it as one vector, convert it with jnp.asarray, or use jax.tree.map."
        )
    axes = None if axis is None else _inputs.reduction_axes(op, axis, leaves[0].shape)
    if where is None:
        return _Vector(leaves, None, axes, single)
    if tree == jax.tree.structure(where):
        masks = jax.tree.leaves(where)
    elif single or getattr(where, "shape", None) == () or isinstance(where, bool):
        masks = [where] * len(leaves)
    else:
        raise ValueError(
            f"{op}: `where` has the structure {jax.tree.structure(where)}, but `x` has {tree}. "
            "Give one mask for each leaf, as jax.tree.map does."
        )
    aligned = [
        _inputs.aligned_mask(op, f"where{name}", mask, leaf.shape, axis)
        for name, mask, leaf in zip(names, masks, leaves, strict=True)
    ]
    return _Vector(leaves, aligned, axes, single)


def _order(op: str, ord: Any) -> float:
    if isinstance(ord, jax.core.Tracer):
        raise TypeError(f"{op}: `ord` is traced, but must be a Python number. Make it static.")
    if isinstance(ord, bool) or np.ndim(ord) or np.asarray(ord).dtype.kind not in "iuf":
        raise TypeError(
            f"{op}: `ord` must be a number of at least 1, or jnp.inf; got {ord!r}. "
            "The default, 2, is also the Frobenius norm."
        )
    if not ord >= 1:
        raise ValueError(
            f"{op}: `ord` must be at least 1, or jnp.inf; got {ord!r}, which gives no norm. "
            "Compute such a sum of powers with jax.numpy."
        )
    # No dtype can tell a larger order from infinity, and float32 could not hold it.
    return float(ord) if float(ord) < 1e30 else math.inf


def _ceiling(max_norm: ArrayLike, v: _Vector) -> jax.Array:
    ceiling = _inputs.as_array("clip_norm", "max_norm", max_norm)
    if jnp.iscomplexobj(ceiling):
        raise TypeError(f"clip_norm: `max_norm` must be real, got {ceiling.dtype}. Take its abs.")
    spread = isinstance(max_norm, jax.Array) and not _inputs.is_concrete(max_norm)
    unknown = isinstance(max_norm, jax.core.Tracer) or (spread and not ceiling.is_fully_replicated)
    if not unknown and not np.all(np.asarray(max_norm) >= 0):
        raise ValueError(
            f"clip_norm: `max_norm` must be 0 or more, got {max_norm}. Use jnp.inf for no ceiling."
        )
    shape: tuple[int, ...] = ()
    if v.axes is not None:
        shape = tuple(1 if a in v.axes else n for a, n in enumerate(v.leaves[0].shape))
    if ceiling.size == 1:
        return ceiling.reshape(())
    if not _inputs.stretches_to(ceiling.shape, shape):
        raise ValueError(
            f"clip_norm: `max_norm` has shape {ceiling.shape}, but there are norms of shape "
            f"{shape}. Give a scalar, or reshape it to match."
        )
    return ceiling
