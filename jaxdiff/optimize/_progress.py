"""A progress bar that a compiled loop drives, or the host where JAX cannot call back."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdiff._sharding import manual_axes
from jaxdiff.optimize._result import MinimizeResult, Status

_LEG_SECONDS = 0.1


class Leg(NamedTuple):
    """A part of a run: from the loop's `state` to step `until`. With no state, it only sets up."""

    state: Any
    until: int


def can_call_back() -> bool:
    """JAX puts the arguments of every callback on a CPU device, which `JAX_PLATFORMS` may omit."""
    try:
        return bool(jax.local_devices(backend="cpu"))
    except RuntimeError:
        return False


class Progress:
    """Opens a bar at a run's first step and closes it at the end, on every run of the program."""

    def __init__(self) -> None:
        self._bar: Any = None

    def show(
        self, steps: jax.Array, total: jax.Array, value: jax.Array, last: bool = False
    ) -> None:
        steps, total, value = map(_most, (steps, total, value))
        # A callback costs far more than a cheap step, so a long run reports every 1% or so.
        due = last or steps % (steps // 100 + 1) == 0
        if axes := manual_axes():  # Each shard would call back, from a thread of its own.
            due &= lax.axis_index(axes) == 0
        report = self._close if last else self._draw
        lax.cond(due, lambda: jax.debug.callback(report, steps, total, value), lambda: None)

    def drive(
        self, solve: Callable[[Leg], tuple[MinimizeResult, Any]], total: int
    ) -> MinimizeResult:
        """Runs leg after leg, which takes the same steps as one loop, and draws between them."""
        (result, state), stride = solve(Leg(None, 0)), 1
        while int(result.status) not in list(Status):
            self._draw(result.steps, total, result.value)
            begun, until = time.monotonic(), min(int(result.steps) + stride, total)
            result, state = jax.block_until_ready(solve(Leg(state, until)))
            stride = 2 * stride if time.monotonic() - begun < _LEG_SECONDS else -(-stride // 2)
        self._close(result.steps, total, result.value)
        return result

    def _draw(self, steps: Any, total: Any, value: Any) -> None:
        if self._bar is None:
            from tqdm.auto import tqdm  # It inspects the environment, so only on demand.

            self._bar = tqdm(total=int(total), desc="minimize", unit="step")
        self._bar.set_postfix_str(f"loss={float(value):.6g}", refresh=False)
        self._bar.update(int(steps) - self._bar.n)

    def _close(self, steps: Any, total: Any, value: Any) -> None:
        self._draw(steps, total, value)
        bar, self._bar = self._bar, None
        bar.total = bar.n  # A notebook would colour an early end as a failure.
        bar.close()


@jax.custom_batching.custom_vmap
def _most(x: jax.Array) -> jax.Array:
    """The largest `x` across `vmap`, so that a batch shares one bar."""
    return x


@_most.def_vmap
def _most_mapped(size: int, mapped: Any, x: jax.Array) -> tuple[jax.Array, bool]:
    return _most(jnp.nanmax(x, 0)), False
