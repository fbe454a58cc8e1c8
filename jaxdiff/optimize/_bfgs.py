"""Dense BFGS as an optax transformation."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdiff._inputs import is_concrete
from jaxdiff._sharding import vary_over
from jaxdiff.optimize import _inverse_hessian as hessian
from jaxdiff.optimize._inverse_hessian import SCALINGS, dot
from jaxdiff.optimize._line_search import line_search
from jaxdiff.optimize._parameters import Layout, conjugate, filled, parameters, real_dtype
from jaxdiff.optimize._rows import Rows, rows_of
from jaxdiff.optimize._shards import axes_of, separate_axes

_MAX_BYTES = 2**30


class BFGSState(NamedTuple):
    """The state of `bfgs`, a pytree of arrays. One that an earlier release saved keeps loading.

    Save it with the parameters by any means, and the run continues bit for bit on the same hardware
    and JAX version. Its leaves come in the order below, and the three counters are int32. The
    vectors hold the parameters' n real entries: leaf after leaf in pytree order, each in row-major
    order, and a complex leaf as all its real parts and then all its imaginary ones. Vectors and
    matrix have the parameters' widest real dtype, and at least float32.

    The matrix and the `last_` fields belong together: to start afresh, set `restart` to true
    rather than replace any of them.

    Attributes:
        count: The steps taken.
        resets: How often the inverse Hessian was started afresh, as a multiple of the identity.
            That happens after a failed search, or if its direction is not finite or not downhill.
        evaluations: The loss and gradient evaluations of all line searches.
        restart: Whether the next step starts afresh, as it does after a failed search.
        value: The loss after the last step, for `optax.value_and_grad_from_state`.
        grad: Its gradient, as `jax.grad` gives it.
        inverse_hessian: The n × n matrix that gave the last direction. If it is split over devices,
            rows of zeros follow, up to a multiple of their number.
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
    method: str = "ssbfgs",
    *,
    max_bytes: float = _MAX_BYTES,
    sharding: jax.NamedSharding | None = None,
) -> optax.GradientTransformationExtraArgs:
    """BFGS with a dense inverse Hessian and optax's zoom line search. Use it as `optax.lbfgs()`.

    Its `update` needs the parameters and the keywords `value`, `grad` and `value_fn`; further
    keywords go to `value_fn`. As everywhere in optax, conjugate complex gradients first. The loss
    should be smooth and the same at every step, so do not use minibatches. A search that finds no
    lower finite point gives a zero update. In a loop of your own on a GPU, set
    `jax_default_matmul_precision` to `"highest"`.

    Real and complex leaves are optimised, and any others are held fixed. A Python integer is an
    error, since it is more likely a slip. Inside an Equinox module, Python numbers stay fixed.

    optax's wrappers withhold the loss from `ms = optax.MultiSteps(...)`, so give them
    `optax.GradientTransformationExtraArgs(ms.init, ms.update)` instead.

    Args:
        method: `"bfgs"`, `"ssbfgs"` (self-scaled BFGS) or `"ssbroyden"` (self-scaled Broyden, which
            is often the best for small networks that must reach a high accuracy).
        max_bytes: The most that the inverse Hessian may take on one device. The default, 1 GiB,
            holds 16,384 real parameters in float32 and 11,585 in float64. A traced limit counts as
            the default, so give `optax.inject_hyperparams` `static_args="max_bytes"` with yours.
            The limit is for one matrix, so `vmap` multiplies it.
        sharding: Splits the inverse Hessian by rows, as `jax.NamedSharding(mesh, jax.P("rows"))`
            does, for any number of parameters. They must lie on that mesh, split or not, and the
            call outside `shard_map`. `update` also takes a state that was saved with another
            `sharding` or none. If the number of rows then changes, that one step holds the whole
            matrix on each device, and cannot be the body of a `scan`. To avoid both, pad or trim
            the rows on the host.

    Returns:
        An optax transformation, whose state is a `BFGSState`.

    Examples:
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
    if isinstance(max_bytes, jax.Array) and not max_bytes.ndim:  # From `optax.inject_hyperparams`.
        max_bytes = max_bytes.item() if is_concrete(max_bytes) else _MAX_BYTES
    if not isinstance(max_bytes, int | float | np.number) or not max_bytes > 0:
        raise ValueError(f"bfgs: `max_bytes` must be a positive number, got {max_bytes!r}.")
    return _transformation(method, float(max_bytes), rows_of(sharding))


@functools.lru_cache  # Equal options give one object, which as a static argument compiles once.
def _transformation(
    method: str, max_bytes: float, rows: Rows
) -> optax.GradientTransformationExtraArgs:
    def init(params: Any) -> BFGSState:
        found = parameters("bfgs", params)
        layout = Layout(found)
        rows.check(found)
        needed = rows.rows_per_device(layout.size) * layout.size * layout.dtype.itemsize
        if needed > max_bytes:
            raise ValueError(
                f"bfgs: {layout.size:,} real parameters need an inverse Hessian of {needed:,} "
                f"bytes on a device, above the limit of {max_bytes:,.0f}. Use optax.lbfgs(), whose "
                "memory is linear, split the matrix over more devices with `sharding`, or raise "
                f"the limit: bfgs(max_bytes={needed}). In optax.inject_hyperparams, that needs "
                "static_args='max_bytes'."
            )
        return vary_over(axes_of(found), _initial_state(rows, found))

    update = functools.partial(_step, SCALINGS[method], rows)
    return optax.GradientTransformationExtraArgs(init, update)


@functools.partial(jax.jit, static_argnums=0)  # One program, which runs where the parameters are.
def _initial_state(rows: Rows, params: Any) -> BFGSState:
    point = Layout(params).flatten(params)
    zeros, zero = jnp.zeros_like(point), jnp.zeros((), jnp.int32)
    return BFGSState(
        count=zero,
        resets=zero,
        evaluations=zero,
        restart=jnp.array(True),
        value=jnp.array(jnp.inf, real_dtype(params)),
        grad=Layout(params).unflatten(zeros),
        inverse_hessian=rows.identity(hessian.fresh_scale(point, zeros[0], zeros), point.size),
        last_point=point,
        last_value=jnp.zeros((), point.dtype),
        last_gradient=zeros,
        last_direction=zeros,
    )


def _step(
    scaling: hessian.Scaling,
    rows: Rows,
    /,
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
            "update(grad, state, params, value=value, grad=grad, value_fn=loss). A wrapper must "
            "pass these keywords on: to put ms = optax.MultiSteps(...) in a chain, write "
            "optax.GradientTransformationExtraArgs(ms.init, ms.update)."
        )
    found = parameters("bfgs", params)
    layout = Layout(found)
    shape = state.inverse_hessian.shape
    fits = shape[1:] == (layout.size,) and shape[0] >= layout.size
    if not fits or state.last_point.dtype != layout.dtype:
        raise ValueError(
            f"bfgs: the state is for {state.last_point.size} parameters in {state.last_point.dtype}"
            f", but these are {layout.size} in {layout.dtype}. Make a new state with `init`."
        )
    rows.check(found)

    def loss(found: Any) -> jax.Array:
        return value_fn(filled(found, params), **extra_args)

    value = jnp.asarray(value).astype(layout.dtype)
    axes = separate_axes("bfgs", loss, found, value, updates, state)
    if shared := sorted(axes - frozenset.intersection(*map(axes_of, jax.tree.leaves(found)))):
        raise ValueError(
            f"bfgs: the problem differs between the shards of {shared}, but they share parameters, "
            "whose gradient JAX sums over them. For one problem, take jax.lax.psum of the loss. "
            f"For separate ones, start from jax.lax.pcast(params, {tuple(shared)}, to='varying')."
        )
    point, gradient, slopes = map(layout.flatten, (found, updates, grad))
    state, value, gradient, slopes = vary_over(axes, (state, value, gradient, slopes))
    matrix, direction, restart = _direction(scaling, rows, state, point, value, gradient)

    # Start from the step that would repeat the last decrease, were the loss a parabola.
    slope = dot(gradient, direction)
    guess = 2.02 * (value - state.last_value) / jnp.where(slope < 0, slope, -1)
    trial = jnp.where(restart | ~(guess > 0), 1, jnp.minimum(1, guess)) * direction

    def loss_after(step: jax.Array) -> jax.Array:
        return loss(optax.apply_updates(found, layout.unflatten(step)))

    search = line_search(loss_after, trial, value, slopes)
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


@functools.partial(jax.jit, static_argnums=(0, 1))
def _direction(
    scaling: hessian.Scaling,
    rows: Rows,
    state: BFGSState,
    point: jax.Array,
    value: jax.Array,
    gradient: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Learns from the last step. Returns H, the direction -Hg, and whether H was started afresh."""
    s, y = point - state.last_point, gradient - state.last_gradient
    old = rows.adopt(state.inverse_hessian)
    product = rows.product(old, gradient)
    # The last direction was -H g_last. That gives Hy, and for a step along it sᵀH⁻¹s, for free.
    along, slope = dot(s, state.last_gradient), dot(state.last_direction, state.last_gradient)
    sbs = -along * (along / jnp.where(slope < 0, slope, -1))
    update = hessian.update(scaling, s, y, product + state.last_direction, sbs)
    direction = -update.product(product, gradient)

    descends = (dot(direction, gradient) < 0) | ~gradient.any()
    restart = state.restart | ~(descends & jnp.isfinite(direction).all())
    fresh = functools.partial(hessian.fresh_scale, point, value, gradient)
    matrix, scale = rows.renewed(old, update, restart, fresh)
    return matrix, jnp.where(restart, -scale * gradient, direction), restart


def _no_update(leaf: Any) -> Any:
    """What `optax.apply_updates` or Equinox's needs in order to leave a leaf alone."""
    is_array = isinstance(leaf, jax.Array | np.ndarray) and isinstance(leaf.dtype, np.dtype)
    return jnp.zeros_like(leaf) if is_array else None
