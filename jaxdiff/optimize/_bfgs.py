"""Dense BFGS as an optax transformation."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdiff.optimize import _inverse_hessian as hessian
from jaxdiff.optimize._inverse_hessian import SCALINGS, dot
from jaxdiff.optimize._parameters import Layout, conjugate, filled, parameters, real_dtype


class BFGSState(NamedTuple):
    """The state of `bfgs`, a pytree of arrays. Vectors run over the parameters' real entries.

    The matrix and the `last_` fields belong together: to start afresh, set `restart` to true
    rather than replace any of them.

    Attributes:
        count: The steps taken.
        resets: How often the inverse Hessian was started afresh.
        evaluations: The loss and gradient evaluations of all line searches.
        restart: Whether the next step starts afresh, as it does after a failed search.
        value: The loss after the last step, for `optax.value_and_grad_from_state`.
        grad: Its gradient, as `jax.grad` gives it.
        inverse_hessian: The n × n matrix that gave the last direction.
        last_point: Where the last step began.
        last_value: The loss there.
        last_gradient: The gradient there.
        last_direction: The direction of that step.
    """

    count: jax.Array  # type: ignore[assignment]
    resets: jax.Array
    evaluations: jax.Array
    restart: jax.Array
    value: jax.Array
    grad: Any
    inverse_hessian: jax.Array
    last_point: jax.Array
    last_value: jax.Array
    last_gradient: jax.Array
    last_direction: jax.Array


def bfgs(
    method: str = "ssbfgs", *, max_bytes: float = 2**30
) -> optax.GradientTransformationExtraArgs:
    """BFGS with a dense inverse Hessian and optax's zoom line search. Use it as `optax.lbfgs()`.

    Its `update` needs the parameters and the keywords `value`, `grad` and `value_fn`; further
    keywords go to `value_fn`. As everywhere in optax, conjugate complex gradients first. Real and
    complex leaves are optimised, and any others are held fixed. A search that finds no lower
    finite point gives a zero update.

    Args:
        method: `"bfgs"`, `"ssbfgs"` (self-scaled BFGS) or `"ssbroyden"` (self-scaled Broyden, which
            is often the best for small networks that must reach a high accuracy).
        max_bytes: The largest inverse Hessian to allocate. The default, 1 GiB, holds 16,384 real
            parameters in float32 and 11,585 in float64.

    Returns:
        An optax transformation, whose state is a `BFGSState`.

    Example:
        >>> import optax
        >>> loss = lambda x: (x[0] - 1) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2
        >>> optimizer = jd.optimize.bfgs()
        >>> @jd.jit
        ... def step(x, state):
        ...     value, grad = optax.value_and_grad_from_state(loss)(x, state=state)
        ...     updates, state = optimizer.update(
        ...         grad, state, x, value=value, grad=grad, value_fn=loss
        ...     )
        ...     return optax.apply_updates(x, updates), state
        >>> x = jnp.zeros(2)
        >>> state = optimizer.init(x)
        >>> for _ in range(40):
        ...     x, state = step(x, state)
        >>> print(x.round(3))
        [1. 1.]
    """
    if not isinstance(method, str) or method not in SCALINGS:
        raise ValueError(
            f"bfgs: `method` must be one of {list(SCALINGS)}, got {method!r}. There is no learning "
            "rate: a line search sets each step."
        )
    if not isinstance(max_bytes, int | float | np.number) or not max_bytes > 0:
        raise ValueError(f"bfgs: `max_bytes` must be a positive number, got {max_bytes!r}.")
    return _transformation(method, float(max_bytes))


@functools.lru_cache  # Equal options give one object, which as a static argument compiles once.
def _transformation(method: str, max_bytes: float) -> optax.GradientTransformationExtraArgs:
    def init(params: Any) -> BFGSState:
        found = parameters("bfgs", params)
        layout = Layout(found)
        needed = layout.size**2 * layout.dtype.itemsize
        if needed > max_bytes:
            raise ValueError(
                f"bfgs: {layout.size:,} real parameters need an inverse Hessian of {needed:,} "
                f"bytes, above the limit of {max_bytes:,.0f}. Use optax.lbfgs(), whose memory is "
                f"linear, or raise the limit: bfgs(max_bytes={needed})."
            )
        return _initial_state(found)

    return optax.GradientTransformationExtraArgs(init, functools.partial(_step, SCALINGS[method]))


@jax.jit  # One program, which runs where the parameters are.
def _initial_state(params: Any) -> BFGSState:
    point = Layout(params).flatten(params)
    zeros, zero = jnp.zeros_like(point), jnp.zeros((), jnp.int32)
    return BFGSState(
        count=zero,
        resets=zero,
        evaluations=zero,
        restart=jnp.array(True),
        value=jnp.array(jnp.inf, real_dtype(params)),
        grad=Layout(params).unflatten(zeros),
        inverse_hessian=hessian.fresh(point, zeros[0], zeros),
        last_point=point,
        last_value=jnp.zeros((), point.dtype),
        last_gradient=zeros,
        last_direction=zeros,
    )


def _step(
    scaling: hessian.Scaling,
    updates: Any,
    state: BFGSState,
    params: Any = None,
    *,
    value: Any = None,
    grad: Any = None,
    value_fn: Callable[..., Any] | None = None,
    **extra_args: Any,
) -> tuple[Any, BFGSState]:
    if params is None or value is None or grad is None or value_fn is None:
        raise TypeError(
            "bfgs: the line search needs the loss. Call "
            "update(grad, state, params, value=value, grad=grad, value_fn=loss)."
        )
    found = parameters("bfgs", params)
    layout = Layout(found)
    if state.inverse_hessian.shape != (layout.size,) * 2 or state.last_point.dtype != layout.dtype:
        raise ValueError(
            f"bfgs: the state is for {state.last_point.size} parameters in {state.last_point.dtype}"
            f", but these are {layout.size} in {layout.dtype}. Make a new state with `init`."
        )
    point, gradient = layout.flatten(found), layout.flatten(updates)
    value = jnp.asarray(value).astype(layout.dtype)
    matrix, direction, restart = _direction(scaling, state, point, value, gradient)

    # Start from the step that would repeat the last decrease, were the loss a parabola.
    slope = dot(gradient, direction)
    guess = 2.02 * (value - state.last_value) / jnp.where(slope < 0, slope, -1)
    trial = jnp.where(restart | ~(guess > 0), 1, jnp.minimum(1, guess)) * direction

    def loss(step: jax.Array) -> jax.Array:
        moved = optax.apply_updates(found, layout.unflatten(step))
        return value_fn(filled(moved, params), **extra_args)

    search = _line_search(loss, trial, value, layout.flatten(grad))
    state = BFGSState(
        count=optax.safe_increment(state.count),
        resets=state.resets + (restart & (state.count > 0)).astype(jnp.int32),
        evaluations=state.evaluations + search.evaluations,
        restart=search.failed,
        value=search.value.astype(state.value.dtype),
        grad=conjugate(layout.unflatten(search.gradient)),
        inverse_hessian=matrix,
        last_point=point,
        last_value=value,
        last_gradient=gradient,
        last_direction=direction,
    )
    return filled(layout.unflatten(search.step), jax.tree.map(_no_update, params)), state


@functools.partial(jax.jit, static_argnums=0)
def _direction(
    scaling: hessian.Scaling,
    state: BFGSState,
    point: jax.Array,
    value: jax.Array,
    gradient: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Learns from the last step. Returns H, the direction -Hg, and whether H was started afresh."""
    s, y = point - state.last_point, gradient - state.last_gradient
    product = dot(state.inverse_hessian, gradient)
    # The last direction was -H g_last. That gives Hy, and for a step along it sᵀH⁻¹s, for free.
    along, slope = dot(s, state.last_gradient), dot(state.last_direction, state.last_gradient)
    sbs = -along * (along / jnp.where(slope < 0, slope, -1))
    update = hessian.update(scaling, s, y, product + state.last_direction, sbs)
    direction = -update.product(product, gradient)

    descends = (dot(direction, gradient) < 0) | ~gradient.any()
    restart = state.restart | ~(descends & jnp.isfinite(direction).all())
    # A branch, not a select: XLA would redo the update's vector arithmetic for every matrix entry.
    matrix = jax.lax.cond(
        restart,
        lambda _: hessian.fresh(point, value, gradient),
        update.matrix,
        state.inverse_hessian,
    )
    return matrix, jnp.where(restart, -matrix[0, 0] * gradient, direction), restart


class _Search(NamedTuple):
    step: jax.Array
    value: jax.Array
    gradient: jax.Array
    evaluations: jax.Array
    failed: jax.Array


def _line_search(
    loss: Callable[[jax.Array], jax.Array], trial: jax.Array, value: jax.Array, gradient: jax.Array
) -> _Search:
    """Searches over the step, not the point, so that the loss sees just what the caller will."""

    def finite_loss(step: jax.Array) -> jax.Array:
        result = jnp.asarray(loss(step)).astype(value.dtype)
        return jnp.where(result == -jnp.inf, jnp.inf, result)

    zoom = optax.scale_by_zoom_linesearch(
        max_linesearch_steps=30,
        approx_dec_rtol=max(1e-6, 100 * float(jnp.finfo(value.dtype).eps)),
        stepsize_precision=0,
        initial_guess_strategy="one",
    )
    origin = jnp.zeros_like(trial)
    with jax.numpy_dtype_promotion("standard"):  # optax mixes its own dtypes.
        step, end = zoom.update(
            trial, zoom.init(origin), origin, value=value, grad=gradient, value_fn=finite_loss
        )
    failed = (end.info.decrease_error > 0) | (end.info.curvature_error > 0)
    # A search that fails may still offer a point, even a higher one.
    take = (~failed | (end.value < value)) & jnp.isfinite(end.grad).all()
    return _Search(
        jnp.where(take, step, 0),
        jnp.where(take, end.value, value),
        jnp.where(take, end.grad, gradient),
        end.info.num_linesearch_steps.astype(jnp.int32),
        failed,
    )


def _no_update(leaf: Any) -> Any:
    """What `optax.apply_updates` or Equinox's needs in order to leave a leaf alone."""
    is_array = isinstance(leaf, jax.Array | np.ndarray) and isinstance(leaf.dtype, np.dtype)
    return jnp.zeros_like(leaf) if is_array else None
