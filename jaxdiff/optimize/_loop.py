"""The loop of `minimize`: takes steps, keeps the best point, and decides why it stopped."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxdiff.optimize._bfgs import BFGSState
from jaxdiff.optimize._parameters import conjugate
from jaxdiff.optimize._progress import Progress
from jaxdiff.optimize._result import MinimizeResult, Status

Loss = Callable[[Any], tuple[jax.Array, Any]]  # params -> (value, aux)

_RUNNING = -1
_MOST_HALVINGS = 60
# With a line search: steps in a row that may leave the point alone (the second follows a reset),
# or that may lower neither the loss nor the gradient.
_MOST_UNMOVED, _MOST_IDLE = 2, 30

_SEARCHES = BFGSState, optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState


class _Point(NamedTuple):
    params: Any
    value: jax.Array
    grad: Any

    @property
    def finite(self) -> jax.Array:
        return _all(jnp.isfinite(x) for x in jax.tree.leaves(self))

    @property
    def steepness(self) -> jax.Array:
        sizes = [jnp.abs(g).max(initial=0) for g in jax.tree.leaves(self.grad)]
        return functools.reduce(jnp.maximum, [size.astype(float) for size in sizes])


class _Run(NamedTuple):
    point: _Point
    best: _Point
    state: Any
    status: jax.Array
    steps: jax.Array
    evaluations: jax.Array
    least_steepness: jax.Array
    unmoved: jax.Array
    idle: jax.Array


def run(
    loss: Loss,
    optimizer: optax.GradientTransformationExtraArgs,
    params: Any,
    gtol: jax.Array | None,
    max_steps: jax.Array,
    has_aux: bool,
    progress: bool,
) -> MinimizeResult:
    def value_fn(params: Any) -> jax.Array:
        value = loss(params)[0]
        return jnp.where(value == -jnp.inf, jnp.inf, value)  # So that a line search backs away.

    def evaluate(params: Any) -> _Point:
        return _Point(params, *jax.value_and_grad(lambda p: loss(p)[0])(params))

    start, state = evaluate(params), optimizer.init(params)
    eps = max(float(jnp.finfo(x.dtype).eps) for x in jax.tree.leaves(start))
    # By default a gradient that is small from the start must still shrink, if it can: the loss may
    # only be in small units.
    enough = eps**0.5 if gtol is None else gtol
    goal = enough * jnp.minimum(1, start.steepness) if gtol is None else enough
    bar = Progress()

    def judged(run: _Run, stuck: jax.Array) -> _Run:
        point, best = run.point, run.best
        # A flat spot above a point already seen is no minimum, unless rounding explains the gap.
        lowest = point.value - best.value <= eps**0.5 * (abs(best.value) + abs(start.value))
        flat = point.steepness <= jnp.where(stuck, enough, goal)
        status = jnp.select(
            [~point.finite, flat & lowest, stuck, run.steps >= max_steps],
            [
                int(s)
                for s in (
                    Status.NON_FINITE_START,
                    Status.CONVERGED,
                    Status.STALLED,
                    Status.OUT_OF_STEPS,
                )
            ],
            _RUNNING,
        )
        return run._replace(
            status=status.astype(jnp.int32), best=_choose(flat & lowest, point, best)
        )

    def step(run: _Run) -> _Run:
        point, grad = run.point, conjugate(run.point.grad)
        with jax.numpy_dtype_promotion("standard"):  # optax mixes its own dtypes.
            updates, state = optimizer.update(
                grad, run.state, point.params, value=point.value, grad=grad, value_fn=value_fn
            )
            state = optax.tree.cast_like(state, run.state)
            new, evaluations = _advance(evaluate, point, updates, state)
        evaluations += _search_evaluations(run.state, state)
        stuck = ~new.finite
        new = _choose(stuck, point, new)
        moved = ~_all(jax.tree.leaves(jax.tree.map(jnp.equal, new.params, point.params)))
        gained = new.value < run.best.value - 4 * eps * abs(run.best.value)
        run = _Run(
            point=new,
            best=_choose(new.value <= run.best.value, new, run.best),
            state=state,
            status=run.status,
            steps=run.steps + 1,
            evaluations=run.evaluations + evaluations,
            least_steepness=jnp.minimum(run.least_steepness, new.steepness),
            unmoved=jnp.where(moved, 0, run.unmoved + 1),
            idle=jnp.where(gained | (new.steepness < run.least_steepness), 0, run.idle + 1),
        )
        # Other optimisers rest or climb by design, in a warm-up or on their momentum.
        if isinstance(_last(state), _SEARCHES):
            stuck |= (run.unmoved >= _MOST_UNMOVED) | (run.idle >= _MOST_IDLE)
        if progress:
            bar.show(run.steps, max_steps, run.best.value)
        return judged(run, stuck)

    zero = jnp.zeros((), jnp.int32)
    first = _Run(start, start, state, zero, zero, zero + 1, start.steepness, zero, zero)
    end = lax.while_loop(lambda run: run.status == _RUNNING, step, judged(first, jnp.array(False)))
    if progress:
        bar.show(end.steps, max_steps, end.best.value, last=True)
    return MinimizeResult(
        *end.best,
        aux=loss(end.best.params)[1] if has_aux else None,
        success=end.status == int(Status.CONVERGED),
        status=end.status,
        steps=end.steps,
        evaluations=end.evaluations + int(has_aux),
        resets=sum((s.resets for s in _searches(end.state) if isinstance(s, BFGSState)), zero),
        state=end.state,
    )


def _advance(
    evaluate: Callable[[Any], _Point], point: _Point, updates: Any, state: Any
) -> tuple[_Point, jax.Array]:
    """The next point, halving the step until it is finite, and the evaluations that took."""
    none = jnp.zeros((), jnp.int32)
    if _knows_next_point(_last(state), point):
        search = _last(state)
        return _Point(optax.apply_updates(point.params, updates), search.value, search.grad), none

    def halve(carry: tuple[_Point, jax.Array]) -> tuple[_Point, jax.Array]:
        tries = carry[1]
        shorter = jax.tree.map(lambda u: u * (0.5**tries).astype(u.dtype), updates)
        return evaluate(optax.apply_updates(point.params, shorter)), tries + 1

    return lax.while_loop(
        lambda carry: (carry[1] == 0) | (~carry[0].finite & (carry[1] <= _MOST_HALVINGS)),
        halve,
        (point, none),
    )


def _knows_next_point(last: Any, point: _Point) -> bool:
    """Whether the last transformation has evaluated the point that it steps to."""
    # After a failed search, optax's own keeps a complex gradient in the other convention.
    real = not any(map(jnp.iscomplexobj, jax.tree.leaves(point.params)))
    zoom = real and isinstance(last, optax.ScaleByZoomLinesearchState)
    return (zoom or isinstance(last, BFGSState)) and last.value.dtype == point.value.dtype


def _last(state: Any) -> Any:
    """The state of the last transformation in a chain."""
    while type(state) is tuple and state:
        state = state[-1]
    return state


def _searches(state: Any) -> list[Any]:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, _SEARCHES))
    return [node for node in nodes if isinstance(node, _SEARCHES)]


def _search_evaluations(before: Any, after: Any) -> Any:
    return sum(
        new.evaluations - old.evaluations
        if isinstance(new, BFGSState)
        else jnp.asarray(new.info.num_linesearch_steps, jnp.int32)
        for old, new in zip(_searches(before), _searches(after), strict=True)
    )


def _choose(condition: jax.Array, a: _Point, b: _Point) -> _Point:
    return jax.tree.map(functools.partial(jnp.where, condition), a, b)


def _all(conditions: Any) -> jax.Array:
    return jnp.stack([condition.all() for condition in conditions]).all()
