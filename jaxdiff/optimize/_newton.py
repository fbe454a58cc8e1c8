"""The default test of convergence: Newton's method finds nothing left to gain.

No bound on the gradient or on the loss can tell a minimum, since both have units. Newton's step has
those of the parameters. So once the optimiser seems done, Newton steps go on from its point until
rounding stops them. The point is then a minimum if the gradient of every entry is a rounding error,
the last step promised no gain above the loss's noise, and the loss does not fall along the
directions in which it does not curve upwards.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdiff.optimize._hessian import Solution, conjugate_gradients, equilibrate, step_limit
from jaxdiff.optimize._objective import Objective, Point
from jaxdiff.optimize._vector import Vector, choose, loop, maximum, ratio, where

_MOST_ITERATIONS = 16  # Then the optimiser has another turn.
_SHAKES = 6
_MARGIN = 16  # A gain of up to this many times the noise of the loss counts as none.


class History(NamedTuple):
    """What the optimiser's run has shown."""

    peak: Vector  # The largest magnitude of each entry.
    frozen: Vector  # The entries that the optimiser will not move, as if they were masked.
    descent: jax.Array  # How far the loss has fallen.


class Outcome(NamedTuple):
    point: Point
    converged: jax.Array
    smooth: jax.Array  # Whether the gradient is too small there to be that of a kink.
    running: jax.Array  # Whether there was still progress when the iterations ran out.
    evaluations: jax.Array
    products: jax.Array


class _State(NamedTuple):
    outcome: Outcome
    examining: jax.Array  # Whether the steps are over. Both phases share a loop, to compile once.
    damping: jax.Array  # In units of the precision. It stops a step along a flat direction.
    iterations: jax.Array
    gain: jax.Array  # What the last step promised, if it was not taken.
    lean: Vector  # Its signs tell the entries that press on a bound, as a gradient's do.


class _Search(NamedTuple):
    point: Point
    tries: jax.Array
    running: jax.Array
    t: jax.Array  # The multiple of Newton's step to try.
    curvature: jax.Array  # What the last trial measured.
    overshot: jax.Array
    found: jax.Array
    final: jax.Array  # Whether the step was so short and so exact that another can gain nothing.


class _Ray(NamedTuple):
    point: Point
    tries: jax.Array
    rose: jax.Array
    underflow: jax.Array  # Whether the loss is level only because its gradient has underflowed.


def finish(
    objective: Objective,
    point: Point,
    history: History,
    wanted: jax.Array,
    max_steps: jax.Array,
    budget: jax.Array,
) -> Outcome:
    """Takes Newton steps from `point` if `wanted`, and begins none after `budget` products."""
    has_hessian = objective.has_hessian(point.x)
    limit = step_limit(point.x, jnp.maximum(max_steps, 100))

    def iterate(state: _State) -> _State:
        old, examining = state.outcome, state.examining
        model = _Model(objective, old.point, history, has_hessian, state)
        solution = model.solve(examining, limit)
        search = model.search(solution, ~examining)
        ray, is_minimum, smooth = model.examine(solution, examining, state.gain)
        new = choose(examining, ray.point, search.point)
        moved, products = (new.x != old.point.x).any(), model.products + solution.steps
        outcome = Outcome(
            point=new,
            converged=examining & ~moved & is_minimum,
            smooth=smooth,
            running=moved | ~examining,
            evaluations=old.evaluations + search.tries + ray.tries + model.evaluations(products),
            products=old.products + products,
        )
        # What the damping held back may have been a gentle valley.
        u = solution.u
        damped = ~examining & (u @ (u * model.shift) > jnp.abs(solution.curvature) / 8)
        again = (moved & ~search.final) | (damped & (state.damping > 0.1))
        damping = state.damping / jnp.where(damped, jnp.where(moved, 16.0, 256.0), 1.0)
        lean = where(examining | (moved & ~search.final), new.grad, model.lean(solution))
        again |= ~examining & (objective.box.active(new.x, lean) == model.free).any()
        gain = jnp.where(moved, 0, model.gain(solution))
        examining = ~again | ((objective.slope(new) == 0).all() & moved)
        return _State(outcome, examining, damping, state.iterations + 1, gain, lean)

    def running(state: _State) -> jax.Array:
        allowed = (state.iterations < _MOST_ITERATIONS) & (state.outcome.products < budget)
        last = state.examining & (state.iterations < 2 * _MOST_ITERATIONS)
        return state.outcome.running & (allowed | last)

    zero, damping = jnp.zeros_like(wanted, jnp.int32), jnp.full((), 4, objective.space.dtype)
    outcome = Outcome(point, zero > 0, zero > 0, wanted, zero, zero)
    first = _State(
        outcome, (objective.slope(point) == 0).all(), damping, zero, 0 * damping, point.grad
    )
    return loop(running, iterate, first).outcome


class _Model:
    """The quadratic model of the loss at one point, and the trials that put it to the test."""

    def __init__(
        self, objective: Objective, point: Point, history: History, has_hessian: bool, state: _State
    ) -> None:
        self.objective, self.point, self.history = objective, point, history
        self.eps, self.dtype = objective.space.eps, objective.space.dtype
        self.zero = jnp.zeros_like(point.value, jnp.int32)
        x, self.free = point.x, ~objective.box.active(point.x, state.lean)
        self.slope = where(self.free, point.grad, 0)
        self.length = where(history.peak == 0, 1, maximum(abs(x), history.peak))

        # Differences of the gradient stand in for a Hessian that is missing, NaN or wrongly zero.
        self.hessian, self.exact = None, self.zero > 0
        if has_hessian:
            self.hessian = objective.linearised(x)[1]
            probe = where(self.free, self.hessian(where(self.free, x.noise(0), 0))[0], 0)
            plausible = (probe != 0).any() | (self.slope == 0).all()
            self.exact = (abs(probe) < jnp.inf).all() & plausible
        self.precision = where(self.exact, self.eps, self.eps ** (2 / 3))  # Of a curvature.
        self.shift = self.precision * jnp.where(state.examining, 64, state.damping)
        self.scale, self.terms, self.products = equilibrate(self._product, x, self.free)
        self.unit = (self.slope * self.scale).largest()  # Slopes in this unit do not underflow.
        self.error = self._backward_error(point)

        # An entry that would cross its bound goes straight there, and the others adapt.
        self.diagonal_step = -self.slope * self.scale * self.scale
        target = x + self.diagonal_step
        self.binding = (objective.box.clip(target) != target) & ~history.frozen & ~state.examining
        self.binding &= ~objective.box.active(x, point.grad)
        self.solved = where(history.frozen | self.binding, 0, self.scale)

    def evaluations(self, products: jax.Array) -> jax.Array:
        return int(self.hessian is not None) + jnp.where(self.exact, 0, products)

    def solve(self, examining: jax.Array, limit: jax.Array) -> Solution:
        """Solves for Newton's step or, to find the direction of least curvature, for noise."""
        scale = self.solved
        noise = where(scale == 0, 0, scale.noise(-1))
        b = where(examining, noise, -self.slope * scale / jnp.where(self.unit == 0, 1, self.unit))
        # Each entry is solved to its own scale, or a loud one could drown a quiet one. At the end,
        # a gentle valley may lie beneath the rounding errors of the steep directions.
        weights = (self.terms + abs(self.slope)) * scale
        forcing = jnp.where(self.error < self.objective.eps**0.25, 1e-6, 1e-3)
        own = maximum(weights * (ratio(b, weights).largest() * forcing), self.eps**2 * b.largest())
        allowed = where(examining, 0.01 / jnp.sqrt(noise @ noise + 1), own)
        return conjugate_gradients(
            lambda v: self._product(v * scale) * scale, b, self.shift, lambda _: allowed, limit
        )

    def step(self, solution: Solution) -> Vector:
        return where(self.binding, self.diagonal_step, solution.u * self.unit * self.solved)

    def lean(self, solution: Solution) -> Vector:
        """Which way each entry is pushed at the end of Newton's step.

        In a narrow valley the gradient is mostly the noise of the steep directions, whose sign says
        nothing about a bound.
        """
        if self.objective.box.lower is None:
            return self.point.grad
        step = self.step(solution)
        return where(
            self.free, -step, self.point.grad + self._product(where(self.binding, 0, step))
        )

    def gain(self, solution: Solution) -> jax.Array:
        """The fall that the model promises. A minimum at zero has no last digit to reach."""
        u, near = solution.u, self.history.peak * self.eps**0.25
        faded = (abs(self.point.x) <= near) & (abs(self.step(solution)) <= near)
        slope = where(faded, 0, self.slope * self.solved) @ u
        curvature = jnp.abs(solution.curvature) + u @ (u * self.precision * 4)
        return jnp.where(slope == 0, 0, slope / curvature * slope / 2)

    def search(self, solution: Solution, wanted: jax.Array) -> _Search:
        """Looks for a better point along Newton's step: first further on, and then nearer.

        The loss may be too coarse to show a gain, as it is near any minimum. Then a step counts if
        the slope along it changes as a true curvature would make it, and noise would not.
        """
        start, u = self.point, solution.u
        step = self.step(solution)
        resolved = jnp.abs(solution.curvature) >= u @ (u * self.precision)
        convex = solution.curvature >= 0
        relative = ratio(abs(step), self.terms * self.scale * self.scale + abs(step))
        short = (relative <= self.eps**0.75).all() & (
            self.gain(solution) <= 100 * self._resolution()
        )
        # A minimum at zero has no last digit to reach, so the first trial goes straight there.
        fading = abs(start.x + step) < abs(start.x) * 0.9
        fading &= abs(start.x) < self.history.peak / 16
        tight, loose = self._rounding(start)
        slack = jnp.minimum(loose, tight + self.objective.eps**0.5 * self.history.descent)

        def trial(old: _Search) -> _Search:
            t, to_zero = old.t, (old.tries == 0) & fading.any()
            new = self.objective.near(where(fading & to_zero, 0, start.x + step * t))
            move = (new.x - start.x) / self.unit
            before, after = (start.grad / self.unit) @ move, (new.grad / self.unit) @ move
            curvature, left = (after - before) / (t * t), after / before
            fall = jnp.where(new.finite, old.point.value - new.value, -jnp.inf).astype(self.dtype)
            level = fall >= -slack

            # The loss falls, by no more than the slope can account for.
            least, most = map(jnp.maximum, (tight, loose), self._rounding(new))
            fell = (fall > most) | ((fall > least) & (fall / self.unit <= -2 * before * self.unit))
            # The gradient halves for the entry that is furthest from rest.
            sharper = (self.error > 1) & (self._backward_error(new) <= self.error / 2)
            sharper &= convex & (t <= 1)
            # The slope vanishes as the model says, or grows as it does off a plateau. The step
            # leans against the noise at the start, which therefore looks like more curvature.
            modelled = resolved & (curvature <= 1.25 * solution.curvature)
            turned = (modelled & (jnp.abs(left) <= 0.4)) | (left >= 16)
            # It vanishes for the entries that move most, which the others' noise may drown.
            quiet = where(relative > relative.largest() / 8, move, 0)
            early, late = (start.grad / self.unit) @ quiet, (new.grad / self.unit) @ quiet
            turned |= resolved & (t == 1) & (early > 0.1 * before) & (jnp.abs(late) < -0.1 * early)
            # It stays as it was, along a valley whose bend has turned back a longer step.
            bent = old.overshot & (relative * t > self.eps * 256).any()
            turned |= bent & (jnp.abs(1 - left) <= 0.1)
            # Two trials measure the same curvature.
            steady = jnp.abs(curvature - old.curvature) <= 0.1 * jnp.abs(curvature)
            steady &= resolved | ((curvature > 0) & (curvature <= 4 * solution.curvature))
            steady &= jnp.where(t < 1, jnp.abs(1 - left) >= 0.1 * t, left <= 0.9)
            steady &= (left >= -0.9) & (fall >= -loose)
            good = (level & (fell | sharper)) | ((before < 0) & ((level & turned) | steady))
            good = jnp.where(to_zero, level & (~fading | (new.grad == 0)).all(), good)
            good &= new.finite
            final = short & resolved & solution.converged & (t == 1) & (jnp.abs(left) <= 0.1)

            found = old.found | good
            further = (t >= 1) & (t < 4096) & level & (after <= 0.1 * before)
            nearer = ~level | (t > 1 / 32) | (bent & (left < 0.9))
            nearer &= ~found & (before != 0) & (t > 1e-9)
            secant = good & steady & ~old.found & (left < 1) & (jnp.abs(left) > 0.1)
            following = jnp.where(further, jnp.where(found, 2 * t, 4 * t), jnp.minimum(t, 1) / 4)
            following = jnp.where(secant, t / (1 - left), following)
            return _Search(
                point=choose(good, new, old.point),
                tries=old.tries + 1,
                running=jnp.where(to_zero, ~good, further | nearer | secant),
                t=jnp.where(to_zero, t, following),
                curvature=jnp.where(to_zero, old.curvature, curvature),
                overshot=old.overshot | (~to_zero & (t <= 1) & (~level | (left < -4))),
                found=found,
                final=jnp.where(good, final, old.final),
            )

        one, no = jnp.ones((), self.dtype), self.zero > 0
        first = _Search(
            start, self.zero, wanted & (step != 0).any(), one, one * jnp.nan, no, no, no
        )
        return loop(lambda search: search.running, trial, first)

    def examine(
        self, solution: Solution, wanted: jax.Array, gain: jax.Array
    ) -> tuple[_Ray, jax.Array, jax.Array]:
        """Returns a lower point if it finds one, or else whether this is a minimum, and smooth.

        It looks both ways along the direction of least curvature, unless that is positive, and
        then along the entries whose curvature vanishes here.
        """
        stationary, smooth, degenerate, shakes = self._shake(wanted, gain)
        x, indefinite = self.point.x, solution.indefinite
        least = where(indefinite, solution.direction, solution.u) * self.solved
        held_back = solution.u * self.shift
        flat = (indefinite | (held_back @ held_back > 1e-3) | ~self.exact) & (least != 0).any()
        stretch = jnp.where((x != 0).any(), x.largest(), 1) / least.largest()
        curvature = jnp.where(indefinite, solution.direction_curvature * stretch * stretch, 0)
        dead = self.free & ((self.scale == 0) | degenerate) & ~self.history.frozen
        noise = x.noise(1)
        across = where(dead, where(noise * self.slope > 0, -noise, noise) * self.length, 0)

        def look(carry: tuple[jax.Array, _Ray]) -> tuple[jax.Array, _Ray]:
            i, old = carry
            on_dead, sign = i >= 2, jnp.where(i % 2 == 0, 1, -1)
            due = (old.point.x == x).all() & jnp.where(on_dead, dead.any(), flat)
            direction = where(on_dead, across, least * stretch)
            return i + 1, self._follow(
                old, direction * sign, jnp.where(on_dead, 0, curvature), on_dead, due
            )

        # A loss that is level wherever one looks may be a plateau high above the minimum.
        first = _Ray(self.point, shakes, ~dead.all(), self.zero > 0)
        _, ray = loop(lambda carry: carry[0] < 4, look, (jnp.where(wanted, self.zero, 4), first))
        # A ray proves nothing if a bound turns it aside, or if rounding may hide much of the loss.
        blocked = indefinite & (self.objective.box.touches(x) & (least != 0)).any()
        unproven = ray.underflow | blocked | (flat & self._is_blurred())
        return ray, stationary & ray.rose & ~unproven, smooth

    def _is_blurred(self) -> jax.Array:
        """Whether the loss is more than rounding alone, and yet has hardly a digit."""
        size = jnp.abs(self.point.value).astype(self.dtype)
        tight, loose = self._rounding(self.point)
        return (size < 16 * tight) & (
            (size > 2 * self.objective.eps * loose) | (self.point.value < 0)
        )

    def _follow(
        self, ray: _Ray, direction: Vector, curvature: jax.Array, dead: jax.Array, wanted: jax.Array
    ) -> _Ray:
        """Brackets the first change of the loss along a ray, and on a plateau bisects for its edge.

        A negative `curvature` is instead followed inwards, until the gradient bears it out.
        """
        start = self.point
        tight, loose = self._rounding(start)
        faint = 1e-22 * (self.history.descent + loose / self.objective.eps)

        def trial(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            _, t, inner, outer, old = carry
            new = self.objective.near(start.x + direction * t)
            fall = jnp.where(new.finite, start.value - new.value, -jnp.inf).astype(self.dtype)
            rounding = jnp.where(dead, 16 * tight * (1 + t), self._rounding(new)[1])
            bend, modelled = (new.grad - start.grad) @ (new.x - start.x), t * t * curvature
            level = new.finite & (fall >= -rounding)
            lower = level & ((fall > rounding) | (jnp.abs(bend - modelled) < -0.1 * modelled))
            same = level & jnp.where(dead, bend <= 0, curvature == 0)
            inner, outer = jnp.where(same, t, inner), jnp.where(same, outer, t)
            bracketed = (inner > 0) & (outer < jnp.inf)
            t = jnp.where(bracketed, (inner + outer) / 2, jnp.where(same, 4 * t, t / 8))
            more = jnp.where(dead, t > 1e-3, ~bracketed & (t > 1e-12))
            more &= ~lower & (t <= 1024) & (old.tries < ray.tries + 20)
            underflow = old.underflow | (dead & (bend != 0) & (jnp.abs(bend) < faint))
            found = _Ray(choose(lower, new, start), old.tries + 1, old.rose | ~same, underflow)
            return more, t, inner, outer, found

        one = jnp.ones((), self.dtype)
        return loop(lambda carry: carry[0], trial, (wanted, one, 0 * one, jnp.inf * one, ray))[-1]

    def _shake(
        self, wanted: jax.Array, promised: jax.Array
    ) -> tuple[jax.Array, jax.Array, Vector, jax.Array]:
        """Whether it is stationary, and smooth; the degenerate entries; and the evaluations.

        The gradient may be within the rounding of its terms. A noisy loss, an entry at zero, or one
        that matters only by rounding, leaves more. That must be erratic, or unchanged, under a
        slight shake. The gradient at a kink is erratic too, but large, and promises a gain.

        Those errors can hide the slope of a narrow valley. Newton's step then has `promised` far
        more than the noise of the loss.

        A first, harder shake finds the entries that are far more curved nearby, as x³ is at 0.
        """
        start, size = self.point, abs(self.slope)
        small = size <= self.terms * self.eps * 64
        hard = self.eps ** (1 / 3)
        slight = abs(start.x) * self.eps * 16 + abs(self.diagonal_step) / 1024

        def shake(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            i, far, most, same, noise = carry
            move = where(i == 0, start.x * hard, slight) * slight.noise(i)
            new = self.objective.near(start.x + move)
            change, rise = abs(new.grad - start.grad), (new.value - start.value).astype(self.dtype)
            stray = jnp.abs(rise - (new.grad + start.grad) @ (new.x - start.x) / 2)
            noise = jnp.where((i > 0) & new.finite, jnp.maximum(noise, stray), noise)
            counted = maximum(most, change), where(change <= size * 1e-5, same + 1, same)
            return i + 1, *choose(i == 0, (change, most, same), (far, *counted)), noise

        noise = self._resolution()
        is_clear = small.all() & (promised <= _MARGIN * noise)
        count = jnp.where(wanted, jnp.where(is_clear, 1, 1 + _SHAKES), self.zero)
        first = self.zero, size.full(0), size.full(0), size.full(0), noise
        _, far, most, same, noise = loop(lambda carry: carry[0] < count, shake, first)
        gain = size * maximum(abs(start.x), abs(self.diagonal_step))
        slim = (size <= self.terms * self.eps**0.5) | (gain <= self._rounding(start)[0])
        erratic = (size <= most * 4) & slim
        unchanged = (same >= _SHAKES / 2) & (self.scale > 0) & self.exact
        degenerate = (far > self.terms * hard * 16) & (abs(start.x) * hard > slight)
        singly = self.slope * self.scale
        noise += where(unchanged | ~small, singly, 0) @ singly
        stationary = (small | erratic | unchanged).all() & (promised <= _MARGIN * noise)
        summed = abs(singly) <= self.eps * 32 * jnp.sqrt(jnp.abs(start.value)).astype(self.dtype)
        return stationary, (small | unchanged | summed).all(), degenerate, count

    def _product(self, v: Vector) -> Vector:
        def difference(carry: tuple[jax.Array, Vector]) -> tuple[jax.Array, Vector]:
            done, v = carry
            size = (v / (self.length * self.eps ** (1 / 3))).largest()
            moved = self.objective.near(self.point.x + v / jnp.where(size == 0, 1, size))
            return ~done, (moved.grad - self.point.grad) * size

        found = v if self.hessian is None else where(self.exact, self.hessian(v)[0], v)
        # Under `vmap`, a `cond` would take both branches.
        return loop(lambda carry: ~carry[0], difference, (self.exact, found))[1]

    def _backward_error(self, point: Point) -> jax.Array:
        """The largest entry of the gradient, as a multiple of what rounding may leave."""
        allowed = (self.terms + abs(self.slope)) * self.eps**0.5
        return ratio(self.objective.slope(point), allowed).largest()

    def _resolution(self) -> jax.Array:
        """The last digit of the loss, and what the last digits of the entries add to it."""
        spacing = ratio(self.point.x * self.eps, self.scale)
        return jnp.abs(self.point.value).astype(self.dtype) * self.objective.eps + spacing @ spacing

    def _rounding(self, point: Point) -> tuple[jax.Array, jax.Array]:
        """The loss's rounding error, were it a sum of squares, and were its terms to cancel."""
        eps, size = self.objective.eps, jnp.abs(point.value).astype(self.dtype)
        scaled = ratio(point.x, self.scale)
        terms = scaled @ scaled
        squares = size + jnp.sqrt(size) * jnp.sqrt(terms) + eps * terms
        return 8 * eps * squares, 8 * eps * (squares + terms)
