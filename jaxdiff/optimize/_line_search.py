"""optax's zoom line search, on one real vector."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxdiff._core.compat import zoom_linesearch
from jaxdiff._sharding import vary_over, varying_axes

_MOST_STEPS = 30


class Search(NamedTuple):
    step: jax.Array
    value: jax.Array
    gradient: jax.Array
    evaluations: jax.Array
    failed: jax.Array


def repelling(value: jax.Array) -> jax.Array:
    """The loss as a line search should see it: it backs away from +inf, but would accept -inf."""
    return jnp.where(value == -jnp.inf, jnp.inf, value)


def line_search(
    loss: Callable[[jax.Array], jax.Array], trial: jax.Array, value: jax.Array, gradient: jax.Array
) -> Search:
    """Searches over the step, not the point, so that the loss sees just what the caller will."""

    def value_fn(step: jax.Array) -> jax.Array:
        return repelling(jnp.asarray(loss(step)).astype(value.dtype))

    zoom = _zoom_per_shard if varying_axes(trial) else _zoom
    rtol = max(1e-6, 100 * float(jnp.finfo(value.dtype).eps))
    with jax.numpy_dtype_promotion("standard"):  # optax mixes its own dtypes.
        end = zoom(value_fn, trial, value, gradient, rtol)
    # A search that fails may still offer a point, even a higher one.
    take = (~end.failed | (end.value < value)) & jnp.isfinite(end.gradient).all()
    return Search(
        jnp.where(take, end.step, 0),
        jnp.where(take, end.value, value),
        jnp.where(take, end.gradient, gradient),
        end.evaluations.astype(jnp.int32),
        end.failed,
    )


def _zoom(
    value_fn: Any, trial: jax.Array, value: jax.Array, gradient: jax.Array, rtol: float
) -> Search:
    zoom = optax.scale_by_zoom_linesearch(
        _MOST_STEPS, approx_dec_rtol=rtol, stepsize_precision=0, initial_guess_strategy="one"
    )
    origin = jnp.zeros_like(trial)
    step, end = zoom.update(
        trial, zoom.init(origin), origin, value=value, grad=gradient, value_fn=value_fn
    )
    return Search(step, end.value, end.grad, end.info.num_linesearch_steps, _failed(end.info))


def _zoom_per_shard(
    value_fn: Any, trial: jax.Array, value: jax.Array, gradient: jax.Array, rtol: float
) -> Search:
    """The same search. optax starts its own loop from constants, which `shard_map` rejects."""
    init, advance, running = zoom_linesearch(
        _MOST_STEPS, approx_dec_rtol=rtol, interval_threshold=0
    )
    advance = functools.partial(
        advance, value_and_grad_fn=jax.value_and_grad(value_fn), fn_kwargs={}
    )
    start = init(trial, jnp.zeros_like(trial), value=value, grad=gradient)
    end = lax.while_loop(running, advance, vary_over(varying_axes(trial), start))
    return Search(end.stepsize * trial, end.value, end.grad, end.count, _failed(end))


def _failed(info: Any) -> jax.Array:
    return (info.decrease_error > 0) | (info.curvature_error > 0)
