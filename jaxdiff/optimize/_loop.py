"""The loop of `minimize`: takes steps, keeps the best point, and decides why it stopped."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxdiff._entrywise import times
from jaxdiff._sharding import vary_over
from jaxdiff.optimize._bfgs import BFGSState
from jaxdiff.optimize._explicit import on_explicit_axes
from jaxdiff.optimize._line_search import repelling
from jaxdiff.optimize._parameters import conjugate
from jaxdiff.optimize._progress import Progress
from jaxdiff.optimize._result import MinimizeResult, Status
from jaxdiff.optimize._shards import separate_axes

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
        return _largest(jax.tree.leaves(self.grad))

    def is_flat(self, units: Any = 1.0) -> jax.Array:
        """Each leaf has the tolerance of its own precision."""
        return _all(_largest([g]) <= _eps(g) ** 0.5 * units for g in jax.tree.leaves(self.grad))

    def meets_default(self, start: "_Point") -> jax.Array:
        """A gradient can be small merely because the loss is small, or a parameter large."""
        size = jnp.abs(start.value).astype(float)
        slope = size / jnp.maximum(1, _largest(jax.tree.leaves(start.params)))
        size = jnp.maximum(size, jnp.abs(self.value).astype(float))
        pairs = zip(jax.tree.leaves(self.grad), jax.tree.leaves(self.params), strict=True)
        # For parameters up to 1 the first test is enough, and holds even where the loss is 0.
        relative = _all(
            _largest([jnp.where(abs(x) > 1, g * x, 0)]) <= _eps(g) ** 0.5 * size for g, x in pairs
        )
        return self.is_flat(jnp.minimum(1, jnp.maximum(start.steepness, slope))) & relative


class _Run(NamedTuple):
    point: _Point
    best: _Point
    state: Any
    status: jax.Array
    steps: jax.Array
    evaluations: jax.Array
    flattest: _Point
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
        return repelling(loss(params)[0])

    def evaluate(params: Any) -> _Point:
        return vary_over(axes, _Point(params, *jax.value_and_grad(lambda p: loss(p)[0])(params)))

    # Were a shared start left so, JAX would sum its gradient over the separate problems.
    axes = separate_axes("minimize", value_fn, params, gtol, max_steps)
    params = vary_over(axes, params)
    start, state = evaluate(params), optimizer.init(params)
    if not any(isinstance(search, BFGSState) for search in _searches(state)):
        optimizer, state = on_explicit_axes(optimizer, params, state)
    eps = _eps(start.value)
    bar = Progress()

    def judged(run: _Run, stuck: jax.Array) -> _Run:
        point, best = run.point, run.best
        # A flat spot above a point already seen is no minimum, unless rounding explains the gap.
        rounding = 64 * eps * abs(best.value) + eps**0.5 * (start.value - best.value)
        flat = point.meets_default(start) if gtol is None else point.steepness <= gtol
        converged = flat & (point.value - best.value <= rounding)
        status = jnp.select(
            [~point.finite, converged, stuck, run.steps >= max_steps],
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
        return run._replace(status=status.astype(jnp.int32), best=_choose(converged, point, best))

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
        flatter = new.steepness < run.flattest.steepness
        gained = new.value < run.best.value - 4 * eps * abs(run.best.value)
        run = _Run(
            point=new,
            best=_choose(new.value <= run.best.value, new, run.best),
            state=state,
            status=run.status,
            steps=run.steps + 1,
            evaluations=run.evaluations + evaluations,
            flattest=_choose(flatter, new, run.flattest),
            unmoved=jnp.where(moved, 0, run.unmoved + 1),
            idle=jnp.where(gained | flatter, 0, run.idle + 1),
        )
        # Other optimisers rest or climb by design, in a warm-up or on their momentum.
        if isinstance(_last(state), _SEARCHES):
            stuck |= (run.unmoved >= _MOST_UNMOVED) | (run.idle >= _MOST_IDLE)
        if progress:
            bar.show(run.steps, max_steps, run.best.value)
        return vary_over(axes, judged(run, stuck))

    zero = jnp.zeros((), jnp.int32)
    first = _Run(start, start, state, zero, zero, zero + 1, start, zero, zero)
    first = vary_over(axes, judged(first, jnp.array(False)))
    try:
        end: _Run = lax.while_loop(lambda run: run.status == _RUNNING, step, first)
    except TypeError as error:
        if axes and not all(isinstance(search, BFGSState) for search in _searches(state)):
            raise TypeError(
                "minimize: optax's line searches cannot solve a separate problem on each shard of "
                f"{sorted(axes)}. Use jaxdiff.optimize.bfgs(), or jax.vmap in place of shard_map."
            ) from error
        raise
    if gtol is None:
        # A start near the minimum cannot meet the stricter default.
        flattest = end.flattest
        stalled = end.status == int(Status.STALLED)
        level = flattest.value - end.best.value <= eps**0.5 * abs(end.best.value)
        doubt = stalled & level & flattest.is_flat()
        settled = lax.cond(doubt, lambda: _is_settled(evaluate, flattest), lambda: doubt)
        end = end._replace(
            best=_choose(settled, flattest, end.best),
            status=jnp.where(settled, int(Status.CONVERGED), end.status),
            evaluations=end.evaluations + doubt.astype(jnp.int32),
        )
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


def _is_settled(evaluate: Callable[[Any], _Point], point: _Point) -> jax.Array:
    """Whether rounding, of the point or of the loss, hides what a step downhill could still gain.

    A short step gives the curvature, and so the place and depth of the minimum along it.
    """

    def nudge(x: jax.Array, g: jax.Array) -> jax.Array:
        return times(-jnp.sign(g).conj(), _eps(x) ** 0.5 * jnp.abs(x))

    def slope(grad: Any) -> jax.Array:
        parts = jax.tree.map(lambda g, s: (g * s).real.astype(float).sum(), grad, step)
        return jnp.stack(jax.tree.leaves(parts)).sum()

    step = jax.tree.map(nudge, point.params, point.grad)
    before, after = slope(point.grad), slope(evaluate(optax.apply_updates(point.params, step)).grad)
    distance, eps = before / jnp.where(after > before, before - after, -1), _eps(point.value)
    shallow = -before * distance <= 64 * eps * abs(point.value).astype(float)
    return (after > before) & ((distance <= eps**0.25) | shallow)


def _advance(
    evaluate: Callable[[Any], _Point], point: _Point, updates: Any, state: Any
) -> tuple[_Point, jax.Array]:
    """The next point, halving the step until it is finite, and the evaluations that took."""
    none = jnp.zeros_like(point.value, jnp.int32)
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


def _largest(leaves: list[jax.Array]) -> jax.Array:
    return jnp.stack([jnp.abs(x).max(initial=0).astype(float) for x in leaves]).max()


def _eps(x: jax.Array) -> float:
    return float(jnp.finfo(x.dtype).eps)
