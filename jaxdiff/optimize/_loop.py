"""The loop of `minimize`: takes steps, keeps the best point, and decides why it stopped."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxdiff.optimize import _newton
from jaxdiff.optimize._bfgs import BFGSState
from jaxdiff.optimize._explicit import on_explicit_axes
from jaxdiff.optimize._line_search import repelling
from jaxdiff.optimize._objective import Objective, Point
from jaxdiff.optimize._optax_state import (
    SEARCHES,
    has_acted,
    knows_next_point,
    layers,
    search_evaluations,
    searches,
)
from jaxdiff.optimize._parameters import conjugate
from jaxdiff.optimize._progress import Leg, Progress
from jaxdiff.optimize._result import MinimizeResult, Status
from jaxdiff.optimize._shards import axes_of
from jaxdiff.optimize._vector import Vector, choose, each, loop, maximum, where

_RUNNING = -1
_MOST_HALVINGS = 60
# With a line search: steps in a row that may leave the point alone (the second follows a reset),
# or that may lower neither the loss nor the gradient.
_MOST_UNMOVED, _MOST_IDLE = 2, 30
_LONG_SEARCH = 20  # Evaluations.


class _Run(NamedTuple):
    point: Point
    best: Point
    state: Any
    status: jax.Array
    steps: jax.Array
    evaluations: jax.Array
    products: jax.Array  # With the Hessian.
    peak: Vector  # The largest magnitude of each entry of the best points.
    sloped: Vector  # Whether the optimiser has ever been shown a slope for it,
    touched: Vector  # and whether it has ever asked to move it.
    flattest: jax.Array
    unmoved: jax.Array
    idle: jax.Array
    stuck: jax.Array
    smooth: jax.Array
    compliance: jax.Array  # The last step, over the change that it made in the gradient.
    nearness: jax.Array  # How near to a minimum, relative to `peak`, counts as nearly done.


def run(
    objective: Objective,
    optimizer: optax.GradientTransformationExtraArgs,
    tree: Any,
    x: Vector,
    gtol: jax.Array | None,
    max_steps: jax.Array,
    progress: bool,
    leg: Leg | None,
) -> tuple[MinimizeResult, _Run]:
    """Minimises from `x`, or runs one `leg` of that, and also returns the loop's last state.

    The result's `params` and `grad` are vectors, and it has no `aux`.
    """
    space, eps, slope = objective.space, objective.eps, objective.slope
    start = objective.near(x)
    params = tree.unflatten(space.unpack(start.x))
    state = optimizer.init(params)
    if not any(isinstance(search, BFGSState) for search in searches(state)):
        optimizer, state = on_explicit_axes(optimizer, params, state)
    bar = Progress()

    def candidate(run: _Run) -> Point:
        """A flat spot above an earlier point is no minimum, unless rounding explains the gap."""
        point, best = run.point, run.best
        rounding = 64 * eps * abs(best.value) + eps**0.5 * (start.value - best.value)
        return choose(point.value - best.value <= rounding, point, best)

    def seems_done(run: _Run) -> jax.Array:
        steepness = slope(candidate(run)).largest()
        if gtol is not None:
            return steepness <= gtol.astype(steepness.dtype)
        return (steepness == 0) | (steepness * run.compliance < run.nearness * run.peak.largest())

    def step(run: _Run) -> _Run:
        point = run.point
        new, state, updates, evaluations = _step(objective, optimizer, tree, point, run.state)
        stuck = ~new.finite
        new = choose(stuck, point, new)
        best, steepness = choose(new.value <= run.best.value, new, run.best), slope(new).largest()
        gained = new.value < run.best.value - 4 * eps * abs(run.best.value)
        unmoved = jnp.where((new.x != point.x).any(), 0, run.unmoved + 1)
        idle = jnp.where(gained | (steepness < run.flattest), 0, run.idle + 1)
        # Searches that run out of trials only creep. Newton's steps may do better.
        if gtol is None:
            idle = jnp.where(evaluations >= _LONG_SEARCH, run.idle + _MOST_IDLE // 5, idle)
        acted = has_acted(state, run.state)
        unmoved, idle = jnp.where(acted, unmoved, run.unmoved), jnp.where(acted, idle, run.idle)
        # Other optimisers rest or climb by design, in a warm-up or on their momentum.
        if isinstance(layers(state)[-1], SEARCHES):
            stuck |= (unmoved >= _MOST_UNMOVED) | (idle >= _MOST_IDLE)
        if progress:
            bar.show(run.steps + 1, max_steps, best.value)
        return run._replace(
            point=new,
            best=best,
            state=state,
            steps=run.steps + 1,
            evaluations=run.evaluations + evaluations,
            peak=maximum(run.peak, abs(best.x)),
            sloped=run.sloped | (slope(point) != 0),
            touched=run.touched | (updates != 0),
            flattest=jnp.minimum(run.flattest, steepness),
            unmoved=unmoved,
            idle=idle,
            stuck=stuck,
            compliance=_compliance(point, new),
        )

    def judged(run: _Run) -> _Run:
        due, point = seems_done(run), candidate(run)
        converged, spent = due, run.steps >= max_steps
        if gtol is None:
            frozen = run.sloped & ~run.touched & run.touched.any()
            history = _newton.History(
                run.peak, frozen, (start.value - point.value).astype(space.dtype)
            )
            budget = 4 * jnp.minimum(run.steps, 2**20) + 256
            end = _newton.finish(objective, point, history, due | run.stuck, max_steps, budget)
            moved, converged = (end.point.x != point.x).any(), end.converged
            run = run._replace(
                point=choose(moved, end.point, run.point),
                best=choose(moved, end.point, run.best),
                evaluations=run.evaluations + end.evaluations,
                products=run.products + end.products,
                peak=maximum(run.peak, abs(end.point.x)),
                unmoved=jnp.where(moved, 0, run.unmoved),
                idle=jnp.where(moved, 0, run.idle),
                stuck=(run.stuck | (slope(end.point) == 0).all()) & ~end.running,
                smooth=end.smooth,
                compliance=jnp.full_like(run.compliance, jnp.nan),
                nearness=run.nearness / 32,
            )
            point, spent = end.point, spent | (run.products // 16 - 32 >= max_steps)
        reasons = {
            Status.CONVERGED: converged,
            Status.STALLED: run.stuck,
            Status.OUT_OF_STEPS: spent,
        }
        status = jnp.select(list(reasons.values()), list(map(int, reasons)), _RUNNING)
        return run._replace(
            status=status.astype(jnp.int32), best=choose(converged, point, run.best)
        )

    def stepping(run: _Run) -> jax.Array:
        return ~seems_done(run) & ~run.stuck & (run.steps < max_steps)

    def whole(run: _Run) -> _Run:
        return loop(lambda r: r.status == _RUNNING, lambda r: judged(loop(stepping, step, r)), run)

    def part(run: _Run, until: int) -> _Run:
        def paused(run: _Run) -> jax.Array:
            return stepping(run) & (run.steps >= until)

        def advance(run: _Run) -> _Run:
            run = loop(lambda run: stepping(run) & ~paused(run), step, run)
            return jax.lax.cond(paused(run), lambda run: run, judged, run)

        return loop(lambda run: (run.status == _RUNNING) & ~paused(run), advance, run)

    zero, nearness = jnp.zeros((), jnp.int32), jnp.full((), eps**0.4, space.dtype)
    first = _Run(
        point=start,
        best=start,
        state=state,
        status=jnp.where(start.finite, _RUNNING, int(Status.NON_FINITE_START)).astype(jnp.int32),
        steps=zero,
        evaluations=zero + 1,
        products=zero,
        peak=abs(start.x),
        sloped=x.full(False),
        touched=x.full(False),
        flattest=slope(start).largest(),
        unmoved=zero,
        idle=zero,
        stuck=zero > 0,
        smooth=zero == 0,
        compliance=nearness * jnp.nan,
        nearness=nearness,
    )
    if gtol is None:  # A nudge shows whether the start is near a minimum already.
        nudge = each(jnp.sign, slope(start)) * abs(start.x) * nearness
        compliance = _compliance(start, objective.near(start.x - nudge))
        first = first._replace(compliance=compliance, evaluations=zero + 2)
    try:
        if leg is None:
            end = whole(first)
        elif leg.state is None:
            end = first
        else:
            end = part(*leg)
    except TypeError as error:
        if axes_of(x) and not all(isinstance(search, BFGSState) for search in searches(state)):
            raise TypeError(
                "minimize: optax's line searches cannot solve a separate problem on each shard of "
                f"{sorted(axes_of(x))}. Use jaxdiff.optimize.bfgs(), or jax.vmap in place of "
                "shard_map."
            ) from error
        raise
    if progress:
        bar.show(end.steps, max_steps, end.best.value, last=True)
    result = MinimizeResult(
        *end.best,
        aux=None,
        success=end.status == int(Status.CONVERGED),
        status=end.status,
        steps=end.steps,
        evaluations=end.evaluations,
        resets=sum((s.resets for s in searches(end.state) if isinstance(s, BFGSState)), zero),
        state=end.state,
    )
    return result, end


def _compliance(old: Point, new: Point) -> jax.Array:
    return (new.x - old.x).largest() / (new.grad - old.grad).largest()


def _step(
    objective: Objective,
    optimizer: optax.GradientTransformationExtraArgs,
    tree: Any,
    point: Point,
    state: Any,
) -> tuple[Point, Any, Vector, jax.Array]:
    """The optimiser's next point and state, its updates, and the evaluations that they took.

    With bounds it sees a loss that is level beyond them, and in the entries that press on them.
    """
    space, box = objective.space, objective.box
    active = box.active(point.x, point.grad)

    def allowed(x: Vector) -> Vector:
        return x if box.lower is None else where(active, point.x, box.clip(x))

    def pack(params: Any) -> Vector:
        return space.pack(jax.tree.leaves(params))

    def value_fn(params: Any) -> jax.Array:
        return repelling(objective.value(allowed(pack(params))))

    params, grad = (tree.unflatten(space.unpack(v)) for v in (point.x, objective.slope(point)))
    with jax.numpy_dtype_promotion("standard"):  # optax mixes its own dtypes.
        updates, new = optimizer.update(
            grad, state, params, value=point.value, grad=grad, value_fn=value_fn
        )
        new = optax.tree.cast_like(new, state)

    def after(fraction: Any) -> Vector:
        shorter = jax.tree.map(lambda u: u * jnp.asarray(fraction).astype(u.dtype), updates)
        with jax.numpy_dtype_promotion("standard"):
            return allowed(pack(optax.apply_updates(params, shorter)))

    (*wrappers, last), tries = layers(new), jnp.zeros_like(point.value, jnp.int32)
    # A wrapper that withholds a step keeps the state of an earlier search.
    if box.lower is None and not wrappers and knows_next_point(last, params, point):
        point = Point(after(1), last.value, pack(conjugate(last.grad)))
    else:
        point, tries = loop(
            lambda carry: (carry[1] == 0) | (~carry[0].finite & (carry[1] <= _MOST_HALVINGS)),
            lambda carry: (objective.at(after(0.5 ** carry[1].astype(space.dtype))), carry[1] + 1),
            (point, tries),
        )
    searched = jnp.where(has_acted(new, state), search_evaluations(state, new), 0)
    return point, new, pack(updates), tries + searched
