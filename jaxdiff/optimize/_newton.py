"""The default test of convergence: Newton's method finds nothing left to gain.

No bound on the gradient or on the loss can tell a minimum, since both have units. Newton's step has
those of the parameters. So once the optimiser seems done, Newton steps go on from its point until
rounding stops them. The point is then a minimum if the gradient of every entry is a rounding error,
and if the loss does not fall along the directions in which it does not curve upwards.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdiff.optimize._hessian import Solution, conjugate_gradients, equilibrate, step_limit
from jaxdiff.optimize._objective import Objective, Point
from jaxdiff.optimize._vector import Vector, choose, loop, maximum, ratio, where

_MOST_ITERATIONS = 16  # Then the optimiser has another turn.
_SHAKES = 6


class History(NamedTuple):
    """What the optimiser's run has shown."""

    peak: Vector  # The largest magnitude of each entry.
    frozen: Vector  # The entries that the optimiser will not move, as if they were masked.
    descent: jax.Array  # How far the loss has fallen.


class Outcome(NamedTuple):
    point: Point
    converged: jax.Array
    running: jax.Array  # Whether there was still progress when the iterations ran out.
    evaluations: jax.Array
    products: jax.Array


class _State(NamedTuple):
    outcome: Outcome
    examining: jax.Array  # Whether the steps are over. Both phases share a loop, to compile once.
    damping: jax.Array  # In units of the precision. It stops a step along a flat direction.
    iterations: jax.Array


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
        ray, is_minimum = model.examine(solution, examining)
        new = choose(examining, ray.point, search.point)
        moved, products = (new.x != old.point.x).any(), model.products + solution.steps
        outcome = Outcome(
            point=new,
            converged=examining & ~moved & is_minimum,
            running=moved | ~examining,
            evaluations=old.evaluations + search.tries + ray.tries + model.evaluations(products),
            products=old.products + products,
        )
        # What the damping held back may have been a gentle valley.
        u = solution.u
        damped = ~examining & (u @ (u * model.shift) > jnp.abs(solution.curvature) / 8)
        again = (moved & ~search.final) | (damped & (state.damping > 0.1))
        damping = state.damping / jnp.where(damped, jnp.where(moved, 16.0, 256.0), 1.0)
        examining = ~again | (objective.slope(new) == 0).all()
        return _State(outcome, examining, damping, state.iterations + 1)

    def running(state: _State) -> jax.Array:
        allowed = (state.iterations < _MOST_ITERATIONS) & (state.outcome.products < budget)
        last = state.examining & (state.iterations < 2 * _MOST_ITERATIONS)
        return state.outcome.running & (allowed | last)

    zero, damping = jnp.zeros_like(wanted, jnp.int32), jnp.full((), 4, objective.space.dtype)
    outcome = Outcome(point, zero > 0, wanted, zero, zero)
    first = _State(outcome, (objective.slope(point) == 0).all(), damping, zero)
    return loop(running, iterate, first).outcome


class _Model:
    """The quadratic model of the loss at one point, and the trials that put it to the test."""

    def __init__(
        self, objective: Objective, point: Point, history: History, has_hessian: bool, state: _State
    ) -> None:
        self.objective, self.point, self.history = objective, point, history
        self.eps, self.dtype = objective.space.eps, objective.space.dtype
        self.zero = jnp.zeros_like(point.value, jnp.int32)
        x, self.slope = point.x, objective.slope(point)
        self.free = ~objective.box.active(x, point.grad)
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

    def search(self, solution: Solution, wanted: jax.Array) -> _Search:
        """Looks for a better point along Newton's step: first further on, and then nearer.

        The loss may be too coarse to show a gain, as it is near any minimum. Then a step counts if
        the slope along it changes as a true curvature would make it, and noise would not.
        """
        start, u = self.point, solution.u
        step = where(self.binding, self.diagonal_step, u * self.unit * self.solved)
        resolved = jnp.abs(solution.curvature) >= u @ (u * self.precision)
        convex = solution.curvature >= 0
        relative = ratio(abs(step), self.terms * self.scale * self.scale + abs(step))
        short = (relative <= self.eps**0.75).all()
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

    def examine(self, solution: Solution, wanted: jax.Array) -> tuple[_Ray, jax.Array]:
        """Returns a lower point if it finds one, and otherwise whether this is a minimum.

        It looks both ways along the direction of least curvature, unless that is positive, and
        then along the entries whose curvature vanishes here.
        """
        stationary, degenerate, shakes = self._shake(wanted)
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
        return ray, stationary & ray.rose & ~ray.underflow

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

    def _shake(self, wanted: jax.Array) -> tuple[jax.Array, Vector, jax.Array]:
        """Whether the gradient is a rounding error, the degenerate entries, and the evaluations.

        It is if it is within the rounding of its terms. A noisy loss, an entry at zero, or one that
        matters only by rounding, leaves more. That must be erratic, or unchanged, under a slight
        shake. The gradient at a kink is erratic too, but large, and promises a visible gain.

        A first, harder shake finds the entries that are far more curved nearby, as x³ is at 0.
        """
        start, size = self.point, abs(self.slope)
        small = size <= self.terms * self.eps * 64
        hard = self.eps ** (1 / 3)
        slight = abs(start.x) * self.eps * 16 + abs(self.diagonal_step) / 1024

        def shake(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            i, far, most, same = carry
            move = where(i == 0, start.x * hard, slight) * slight.noise(i)
            change = abs(self.objective.near(start.x + move).grad - start.grad)
            counted = maximum(most, change), where(change <= size * 1e-5, same + 1, same)
            return i + 1, *choose(i == 0, (change, most, same), (far, *counted))

        count = jnp.where(wanted, jnp.where(small.all(), 1, 1 + _SHAKES), self.zero)
        first = self.zero, size.full(0), size.full(0), size.full(0)
        _, far, most, same = loop(lambda carry: carry[0] < count, shake, first)
        gain = size * maximum(abs(start.x), abs(self.diagonal_step))
        slim = (size <= self.terms * self.eps**0.5) | (gain <= self._rounding(start)[0])
        erratic = (size <= most * 4) & slim
        unchanged = (same >= _SHAKES / 2) & (self.scale > 0) & self.exact
        degenerate = (far > self.terms * hard * 16) & (abs(start.x) * hard > slight)
        return (small | erratic | unchanged).all(), degenerate, count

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

    def _rounding(self, point: Point) -> tuple[jax.Array, jax.Array]:
        """The loss's rounding error, were it a sum of squares, and were its terms to cancel."""
        eps, size = self.objective.eps, jnp.abs(point.value).astype(self.dtype)
        scaled = ratio(point.x, self.scale)
        terms = scaled @ scaled
        squares = size + jnp.sqrt(size) * jnp.sqrt(terms) + eps * terms
        return 8 * eps * squares, 8 * eps * (squares + terms)
