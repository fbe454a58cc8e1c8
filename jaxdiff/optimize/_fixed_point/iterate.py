"""Iterates a map until it has converged. It serves the solution and the linear solves alike.

A small step proves little: at rate r the error is r / (1 - r) times the step, and a slow drift has
small steps too. So the loop watches a window of steps, which opens anew while the iterate still
travels or its steps still shrink. It has converged when, for every entry on its own scale:

- the last step is within the tolerance, or is rounding noise;
- the step has halved or turned round in the window, so the entry's leading mode has run its course;
- the mean step in the window is a rounding error, or too small to add up to the tolerance in
  `max_steps` more. So no slower mode hides beneath the leading one.

An entry that is zero at the solution has no scale of its own: see `_noise` and `_vanishes`.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdiff.optimize._vector import Arrays, Space, Vector, each, maximum, minimum, ratio, where

Map = Callable[[Arrays], Arrays]

_MOST_STEPS_PER_REVIEW = 32
_SHAKES, _SHAKE_ULPS = 4, 4
_NOISE_ULPS = 32  # A bound on noise is this many times its typical size.
# A change counts as none if it is this small, both outright and relative to its leaf. A source that
# spreads over a grid leaves ever smaller entries ahead of it, which would each settle in turn.
_NEGLIGIBLE = 1e-30


@dataclasses.dataclass(frozen=True)
class Criterion:
    """When to stop. `axes` are the named axes whose members must stop together."""

    tol: float | None
    max_steps: int
    axes: tuple[Hashable, ...]

    def across(self, x: jax.Array) -> jax.Array:
        """The largest `x` of all members. NaN counts as infinite."""
        x = jnp.where(x == x, x, jnp.inf)
        return lax.pmax(x, self.axes) if self.axes else x

    def any(self, flag: jax.Array) -> jax.Array:
        return lax.pmax(flag.astype(jnp.int32), self.axes) > 0 if self.axes else flag


class _Window(NamedTuple):
    start: Vector
    first: Vector  # Its first step.
    slowed: Vector  # Whether each entry's step has since halved or turned round.
    lead: jax.Array  # The first step, as a multiple of the mean step that is allowed.
    length: jax.Array


class _State(NamedTuple):
    x: Vector
    previous: Vector
    window: _Window
    peak: Vector  # The largest magnitude that each entry has had.
    crossed: Vector  # Whether it has ever changed its sign.
    turned: Vector  # Whether its step has, or has been zero, since all steps became small.
    noise: Vector  # What rounding can do to it here, or 0 if that is not known.
    residual: jax.Array
    success: jax.Array
    running: jax.Array
    steps: jax.Array


def iterate(
    fun: Map, init: Arrays, criterion: Criterion, linear: bool = False
) -> tuple[Arrays, jax.Array, jax.Array, jax.Array]:
    """Returns the last iterate, whether it has converged, its residual and the number of steps."""
    iteration = _Iteration(fun, Space(init), criterion)

    def run(state: _State) -> _State:
        end = state.steps + jnp.clip(state.steps // 4, 4, _MOST_STEPS_PER_REVIEW)
        state = lax.while_loop(lambda s: s.running & (s.steps < end), iteration.advance, state)
        return iteration.review(state, linear)

    x = iteration.space.pack(init)
    zero = jnp.zeros_like(criterion.across(x.largest()))
    no, none = jnp.zeros_like(zero, bool), jnp.zeros_like(zero, jnp.int32)
    window = _Window(x, x.full(0), x.full(False), zero, zero)
    peak = where(abs(x) < jnp.inf, abs(x), 0)
    state = _State(x, x, window, peak, x.full(False), x.full(False), x.full(0), zero, no, ~no, none)
    state = lax.while_loop(lambda s: s.running, run, state)
    return iteration.space.unpack(state.x), state.success, state.residual, state.steps


class _Iteration:
    def __init__(self, fun: Map, space: Space, criterion: Criterion) -> None:
        self.space, self.criterion, self.eps = space, criterion, space.eps
        self.fun = lambda x: space.pack(fun(space.unpack(x)))
        self.tol = Vector([criterion.tol or eps**0.75 for eps in self.eps.parts])
        # After 1 / eps steps a steady drift is lost in rounding, and would pass for convergence.
        self.limit = min(criterion.max_steps, int(0.5 / max(self.eps.parts)), 2**30)

    def advance(self, state: _State) -> _State:
        x, window = self.fun(state.x), state.window
        step, size, sizes = x - state.x, abs(x), self._sizes(x)
        noise = maximum(state.noise, minimum(sizes, 1) * _NEGLIGIBLE)
        # An entry that is small by cancellation is judged by its terms, which its noise shows.
        scale = maximum(size, minimum(state.noise / (self.eps * _NOISE_ULPS), sizes))
        rounding = maximum(self.eps * size, noise / (2 * _NOISE_ULPS))
        allowed = maximum(self.tol * scale / float(self.criterion.max_steps), rounding)
        residual = self._largest(abs(step), maximum(scale, noise / self.tol))
        excess = self._largest(abs(step), maximum(self.tol * scale, noise))

        lead = self._largest(abs(step), allowed)
        reach = maximum(minimum(allowed * 64, self.tol * scale), noise * 2)
        stays = self._all(abs(x - window.start) <= reach)
        keep = (state.steps > 0) & stays & ((lead <= 1) | (lead >= window.lead / 4))
        start, first = where(keep, window.start, state.x), where(keep, window.first, step)
        halved = step * each(jnp.sign, first) < abs(first) / 2
        slowed = (window.slowed & keep) | halved | (abs(step) <= rounding / 4)
        length = jnp.where(keep, window.length, 0) + 1

        finite = functools.reduce(jnp.logical_and, (sizes < jnp.inf).parts)
        success = finite & (excess <= 1) & self._all(slowed & (abs(x - start) <= allowed * length))
        return _State(
            x=x,
            previous=state.x,
            window=_Window(start, first, slowed, jnp.where(keep, window.lead, lead), length),
            peak=maximum(state.peak, size),
            crossed=state.crossed | (x * each(jnp.sign, state.x) < 0),
            turned=state.turned
            | (step * each(jnp.sign, state.x - state.previous) < 0)
            | (step == 0),
            noise=where(excess <= 8, state.noise, 0),  # It holds only while nothing moves.
            residual=jnp.where(finite, residual, jnp.inf),
            success=success,
            running=finite & ~success & (state.steps + 1 < self.limit),
            steps=state.steps + 1,
        )

    def review(self, state: _State, linear: bool) -> _State:
        """Measures the noise once the steps are small, and ends what would go on for ever."""
        x, step = state.x, state.x - state.previous
        ceiling = (maximum(self.tol, self.eps * _NOISE_ULPS) * self._sizes(x)).largest()
        close = state.running & self._all(abs(step) <= ceiling)
        # Among many entries, a single measure leaves some far too low.
        noise = minimum(maximum(self._noise(state, close), state.noise * 0.9), ceiling)
        # What only ever moves one way is on its way somewhere, however much rounding could do.
        noise = where(state.turned, noise, 0)

        # Rounding can sustain a slowly damped oscillation, at many times its own size.
        scale = maximum(abs(x), noise / (self.eps * _NOISE_ULPS))
        calm = state.running & (state.steps >= _MOST_STEPS_PER_REVIEW)
        calm &= self._all(abs(step) <= scale * self.eps**0.5)
        x = where(calm, x - step / 2, x)
        if not linear:  # A series starts from its first term, and so does not decay to zero.
            x = where(self._vanishes(state, noise), 0, x)
        return state._replace(x=x, noise=noise, turned=state.turned & close)

    def _noise(self, state: _State, wanted: jax.Array) -> Vector:
        """A bound on each entry's noise, which is large if it is a difference of larger terms.

        If those are other entries, a shake of their last bits measures it, over a few steps so that
        it spreads. If they are constants, the entry swings on a staircase: in the middle of the
        last step, the slope of `fun` has nothing to do with that from end to end.
        """
        x, previous = state.x, state.previous
        step, unit = x - previous, self.eps * _NOISE_ULPS
        coarse = (abs(step) >= abs(x) * unit) & (abs(step) <= self._sizes(x) * unit)
        coarse &= abs(step) <= state.peak * self.eps**0.5

        def probe(carry: tuple[jax.Array, Vector, Vector, Vector]) -> tuple[Any, ...]:
            i, last, following, noise = carry
            shake = previous * x.noise(state.steps * 8 + i) * (self.eps * _SHAKE_ULPS)
            along = jnp.where(i == _SHAKES, 1, jnp.where(i == _SHAKES + 1, 0.5, 0.5 + 1 / 16))
            new = self.fun(previous + where(i < _SHAKES, last + shake, step * along)) - x
            slope = ratio((new - last) * 16, following)
            swings = (i == _SHAKES + 2) & coarse & (ratio(following, step) < 0)
            found = where(swings & ((slope < 1 / 8) | (slope > 4)), abs(step), 0)
            found = where(i < _SHAKES, abs(new), found) * (_NOISE_ULPS / _SHAKE_ULPS)
            noise = where((found > noise) & (found < jnp.inf), found, noise)
            return i + 1, new, where(i == _SHAKES, new, following), noise

        count = jnp.where(wanted, jnp.where(self._all(~coarse), _SHAKES, _SHAKES + 3), 0)
        first = jnp.zeros_like(state.steps), x.full(0), x.full(0), x.full(0)
        return lax.while_loop(lambda carry: carry[0] < count, probe, first)[-1]

    def _vanishes(self, state: _State, noise: Vector) -> Vector:
        """The entries that decay for ever, once all others are at rest.

        The last step must look the same at every smaller scale, down to zero itself. Otherwise a
        small solution may catch them on the way.
        """
        x, previous = state.x, state.previous
        moving = abs(x - previous) > maximum(self.tol * abs(x), noise)
        faded = maximum(abs(x), abs(previous)) <= state.peak * minimum(self.tol, self.eps**0.75)
        fading = moving & faded & (state.crossed | (abs(x) < abs(previous)))
        resting = ~moving | (abs(x) <= minimum(self._sizes(x), 1) * _NEGLIGIBLE)
        likely = state.running & self._all(fading | resting) & ~self._all(~fading)

        def descend(carry: tuple[jax.Array, jax.Array, Vector, Vector]) -> tuple[Any, ...]:
            _, _, point, image = carry
            last = self._all(~fading | (abs(point) < self.space.tiny / self.eps))
            point, image = (where(last, 0, v / 16) for v in (point, image))
            slack = (abs(point) + abs(image)) * self.eps**0.5 + self.space.tiny * 16
            error = abs(self.fun(where(fading, point, previous)) - image)
            return self._all(~fading | (error <= where(last, 0, slack))), last, point, image

        first = likely, jnp.zeros_like(likely), previous, x
        return fading & lax.while_loop(lambda carry: carry[0] & ~carry[1], descend, first)[0]

    def _sizes(self, x: Vector) -> Vector:
        """The largest magnitude in each leaf."""
        sizes = [jnp.where(part == part, jnp.abs(part), jnp.inf).max(initial=0) for part in x.parts]
        return Vector(list(self.criterion.across(jnp.stack(sizes))))

    def _largest(self, a: Vector, b: Vector) -> jax.Array:
        return self.criterion.across(where(a == 0, 0, a / b).largest())

    def _all(self, flags: Vector) -> jax.Array:
        return ~self.criterion.any(~flags.all())
