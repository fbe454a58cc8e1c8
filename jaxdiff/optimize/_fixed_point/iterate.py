"""Iterates a map until it has converged. It serves the solution and the linear solves alike.

A small step proves little: at rate r the error is r / (1 - r) times the step, and a slow drift has
small steps too. So the loop keeps a window, which opens anew whenever the iterate has left its
start by more than the tolerance. It has converged when, within one window, the step of every entry
has halved or turned round. What remains of a geometric series is then less than what the window
covered, and an oscillation or rounding noise has its centre inside it. That holds for the mode that
leads each entry; a slower one with smaller steps can hide beneath it.

A leaf whose solution is zero has no size to be relative to. `_review` deals with it.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdiff._entrywise import times
from jaxdiff._inputs import working_dtype
from jaxdiff._sharding import split_alike

Arrays = list[jax.Array]
Map = Callable[[Arrays], Arrays]

_STEPS_PER_REVIEW = 32
_NOISE_ULPS = 32


@dataclasses.dataclass(frozen=True)
class Criterion:
    """When to stop. `axes` are the named axes whose members must stop together."""

    tol: float | None
    max_steps: int
    axes: tuple[Hashable, ...]

    def largest(self, values: Sequence[jax.Array]) -> jax.Array:
        """For each array the largest real or imaginary part, in magnitude. NaN counts as inf."""
        parts = list(map(_parts, values))
        dtype = max((part.dtype for part in parts), key=lambda dtype: dtype.itemsize)
        sizes = [jnp.max(jnp.where(p == p, jnp.abs(p), jnp.inf), initial=0) for p in parts]
        stacked = jnp.stack([size.astype(dtype) for size in sizes])
        return lax.pmax(stacked, self.axes) if self.axes else stacked

    def tolerances(self, x: Arrays, like: jax.Array) -> jax.Array:
        # Stacked from scalars, since a list would become a host array in the program.
        values = [self.tol or _eps(leaf) ** 0.75 for leaf in x]
        return jnp.stack([jnp.full((), value, like.dtype) for value in values])


class _State(NamedTuple):
    x: Arrays
    previous: Arrays
    start: Arrays  # Where the window opened.
    first: Arrays  # Its first step, in real parts.
    slowed: Arrays  # Whether each part's step has since halved or turned round.
    peak: jax.Array  # The largest size that each leaf has had.
    reviewed: jax.Array  # Its size at the last review.
    noise: jax.Array  # What rounding does to each leaf here, or 0 if that is not known.
    residual: jax.Array
    success: jax.Array
    running: jax.Array
    steps: jax.Array


def iterate(
    fun: Map, init: Arrays, criterion: Criterion
) -> tuple[Arrays, jax.Array, jax.Array, jax.Array]:
    """Returns the last iterate, whether it has converged, its residual and the number of steps."""
    # After 1 / eps steps a steady drift is lost in rounding, and would pass for convergence.
    limit = min(criterion.max_steps, int(0.5 / max(map(_eps, init))), 2**30)

    def run(state: _State) -> _State:
        end = state.steps + _STEPS_PER_REVIEW
        state = lax.while_loop(
            lambda s: s.running & (s.steps < end),
            functools.partial(_advance, fun, criterion, limit),
            state,
        )
        review = functools.partial(_review, fun, criterion)
        return lax.cond(state.running, review, lambda s: s, state)

    size = criterion.largest(init)
    first = [jnp.zeros_like(_parts(leaf)) for leaf in init]
    state = _State(
        x=init,
        previous=init,
        start=init,
        first=first,
        slowed=[jnp.zeros_like(part, bool) for part in first],
        peak=jnp.where(size < jnp.inf, size, 0),
        reviewed=size,
        noise=jnp.zeros_like(size),
        residual=jnp.zeros_like(size[0]),
        success=jnp.zeros_like(size[0], bool),
        running=jnp.ones_like(size[0], bool),
        steps=jnp.zeros_like(size[0], jnp.int32),
    )
    state = lax.while_loop(lambda s: s.running, run, state)
    return state.x, state.success, state.residual, state.steps


def _advance(fun: Map, criterion: Criterion, limit: int, state: _State) -> _State:
    x = fun(state.x)
    step = list(map(_parts, _minus(x, state.x)))
    size, change = criterion.largest(x), criterion.largest(step)
    tol = criterion.tolerances(x, size)

    distance = criterion.largest(_minus(x, state.start))
    reopen = (state.steps == 0) | jnp.any(distance > jnp.maximum(tol * size, state.noise))
    noise = jnp.where(reopen, 0, state.noise)
    start = [jnp.where(reopen, *pair) for pair in zip(state.x, state.start, strict=True)]
    first = [jnp.where(reopen, *pair) for pair in zip(step, state.first, strict=True)]
    slowed = [
        (state.slowed[i] & ~reopen)
        | (step[i] * jnp.sign(first[i]) < jnp.abs(first[i]) / 2)
        | (jnp.abs(step[i]) <= (size[i] * _eps(leaf) / 4).astype(step[i].dtype))
        for i, leaf in enumerate(x)
    ]

    finite = jnp.all(size < jnp.inf)
    relative = jnp.where(change == 0, 0, change / jnp.maximum(size, noise / tol))
    all_slowed = jnp.all(criterion.largest([~flags for flags in slowed]) == 0)
    success = finite & all_slowed & jnp.all(relative <= tol)
    return _State(
        x=x,
        previous=state.x,
        start=start,
        first=first,
        slowed=slowed,
        peak=jnp.maximum(state.peak, size),
        reviewed=state.reviewed,
        noise=noise,
        residual=jnp.where(finite, jnp.max(relative), jnp.inf),
        success=success,
        running=finite & ~success & (state.steps + 1 < limit),
        steps=state.steps + 1,
    )


def _review(fun: Map, criterion: Criterion, state: _State) -> _State:
    """Repeats the last step from two altered points, to recognise leaves whose solution is zero.

    One kind decays for ever. If the step, taken far closer to zero, shrinks the leaf no less, then
    no small solution attracts it there, and the leaf is set to zero. The iteration goes on.

    The other kind is a difference of larger leaves, and ends as their rounding noise. A shake of
    their last bits measures that noise, which then serves as the leaf's tolerance.
    """
    x, previous = state.x, state.previous
    size = criterion.largest(x)
    tol, eps = criterion.tolerances(x, size), max(map(_eps, x))
    faded = size <= tol * state.peak
    shrink = jnp.where(faded, eps**2, jnp.ones_like(size))

    def probe(shake: jax.Array) -> Arrays:
        factors = [
            jnp.where(shake, _jitter(leaf, i, state.steps), shrink[i].astype(leaf.real.dtype))
            for i, leaf in enumerate(previous)
        ]
        return fun(list(map(times, previous, factors)))

    # A loop, so that `fun` is compiled once for both.
    both = lax.map(probe, jnp.arange(2) == 1)
    closer, shaken = [y[0] for y in both], [y[1] for y in both]

    decays = criterion.largest(closer) <= shrink * size * (1 + eps**0.5)
    vanishes = faded & decays & (size < state.reviewed)
    # The ceiling keeps a jump in `fun` from passing for noise.
    noise = jnp.minimum(criterion.largest(_minus(shaken, x)), jnp.max(tol * size))

    # Rounding can sustain a slowly damped oscillation, at many times its own size. This ends it.
    close = state.residual <= eps**0.5
    x = [jnp.where(close, new + (old - new) / 2, new) for new, old in zip(x, previous, strict=True)]
    return state._replace(
        x=[jnp.where(vanishes[i], jnp.zeros_like(leaf), leaf) for i, leaf in enumerate(x)],
        reviewed=size,
        noise=noise,
    )


def _jitter(x: jax.Array, index: int, steps: jax.Array) -> jax.Array:
    """Factors near 1 that differ by entry, leaf and step, so that they cancel in no difference."""
    position = jnp.arange(x.size, dtype=jnp.float32).reshape(x.shape)
    wave = jnp.cos(2.4 * position + (1.7 + steps.astype(jnp.float32) / 7) * (index + 1))
    return split_alike(x, 1 + _NOISE_ULPS * _eps(x) * wave.astype(x.real.dtype))[1]


def _parts(x: jax.Array) -> jax.Array:
    """The real numbers that make up `x`, in at least float32."""
    return jnp.stack([x.real, x.imag]) if jnp.iscomplexobj(x) else x.astype(working_dtype(x.dtype))


def _minus(x: Arrays, y: Arrays) -> Arrays:
    return list(map(jnp.subtract, x, y))


def _eps(x: Any) -> float:
    return float(jnp.finfo(x.dtype).eps)
