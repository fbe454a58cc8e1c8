"""Refuses the derivatives that differ from those all around the point.

Switches that cancel leave a smooth function, but at their thresholds JAX may add up the slopes of
cases that never hold together. So when one is at its threshold, the code after it is differentiated
at a few points nearby. Where those agree with each other and not with the point, the derivative is
NaN. At a true kink or jump they do not agree, and it stays as it is.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdiff._core.compat import P
from jaxdiff._core.ir import Node, Step, all_steps
from jaxdiff._safe.cuts import reroute
from jaxdiff._safe.kinks import KinkBuilder
from jaxdiff._safe.limits.crossings import Suspect, Switch
from jaxdiff._safe.limits.emit import direction, spread
from jaxdiff._safe.limits.forms import NARROW
from jaxdiff._safe.remainder import vanishing
from jaxdiff._safe.sequels import is_end

# The point itself and two on each of three rays, beyond any narrow guard, in two directions.
_STEPS = (0, 0), (1, 0), (2, 0), (-1, 0), (-2, 0), (0, 1), (0, 2)
_DISTANCE = 4 * NARROW
_SCATTER = 0.02  # How far the rays' limits may differ, as a share of their distance from JAX's.
# The test compiles second derivatives of the code after the switches. A simulator is full of
# switches that might cancel, and would take ten times as long to compile.
_MOST_STEPS = 500
_IS_AUDITING = contextvars.ContextVar("is_auditing", default=False)

# From a function and its arguments to its value, and a list of derivatives for each order.
Mode = Callable[[Callable[..., Any], list[Any]], tuple[Any, list[list[Any]]]]


def audit(builder: KinkBuilder, suspects: Sequence[Suspect]) -> None:
    """Adds the test to the last values after the suspects that can be computed again."""
    if not suspects or builder.in_rule or _IS_AUDITING.get():
        return
    builder.sort()
    switches = [switch for suspect in suspects for switch in suspect.switches]
    wanted = {builder.current(x) for switch in switches for x in switch.sources}
    order = [*builder.inputs, *(x for step in builder.steps for x in step.operands)]
    sources = [x for x in dict.fromkeys(order) if x in wanted]
    steps, ends, beyond = _sequel(builder, sources)
    tested = {x: builder.current(x) for switch in switches for x in switch.nodes}
    late = beyond.intersection([*sources, *tested.values()])
    if late:  # The test must come before these.
        early = [
            x for x in suspects if all(late.isdisjoint(_nodes(builder, y)) for y in x.switches)
        ]
        return audit(builder, early)
    inner = all_steps(*(program for step in steps for program in step.programs))
    primitives = [step.primitive for step in (*steps, *inner)]
    if not ends or len(primitives) > _MOST_STEPS or not (repair := steps[0].read.repair):
        return
    made = {*sources, *(y for step in steps for y in step.results)}
    others = list(dict.fromkeys(x for step in steps for x in step.operands if x not in made))
    others = [x for x in others if x.constant is None]
    formula = builder.between([*sources, *others], ends)
    nodes = list(dict.fromkeys([*sources, *others, *ends, *tested.values()]))

    def refuse(mode: Mode, *values: Any) -> list[Any]:
        value = dict(zip(nodes, values, strict=True))
        held = {x: lax.stop_gradient(v) if x.is_inexact else v for x, v in value.items()}

        def is_tied(suspect: Suspect) -> Any:
            ties = [x.is_tied(*(held[tested[z]] for z in x.nodes)) for x in suspect.switches]
            return jnp.array(ties).sum() >= suspect.least

        def total(*xs: Any) -> Any:
            ys = formula(*xs, *map(held.get, others))
            return sum((direction(y, i) * y).real.sum() for i, y in enumerate(ys))

        # Discarded entries would spoil plain JAX's derivatives.
        test = functools.partial(_wrong, mode, repair.wrap(total))
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            is_rare = jnp.array(list(map(is_tied, suspects))).any()
            wrong = _if(is_rare, test, [held[x] for x in sources])
            zero = sum(
                vanishing(value[x], order, where).real.sum()
                for order, found in enumerate(wrong, 1)
                for x, where in zip(sources, found, strict=True)
            )
            ys = [value[y] for y in ends]
            return [reroute(y, y + spread(zero, y).astype(y.dtype)) for y in ys]

    users = list(map(builder.users, ends))
    for mode in _modes(primitives):
        # A rule need not have derivatives of every mode and order, and may raise anything then.
        with _auditing(), contextlib.suppress(Exception):
            news = builder.call_many(functools.partial(refuse, mode), *nodes)
            break
    else:
        return
    for old, new, own in zip(ends, news, users, strict=True):
        builder.replace(old, new, [step for step in own if step not in steps])


def _nodes(builder: KinkBuilder, switch: Switch) -> Iterator[Node]:
    return map(builder.current, (*switch.sources, *switch.nodes))


def _sequel(builder: KinkBuilder, sources: list[Node]) -> tuple[list[Step], list[Node], set[Node]]:
    """The steps after some values that can be run again, what leaves those, and all after that."""
    reached, beyond, steps = set(sources), set[Node](), []
    ends = builder.outputs[: builder.main]
    for step in builder.steps:
        is_last = is_end(step) and (step.primitive is not P.custom_vjp_call or step.is_altered)
        is_last |= bool(step.eqn.effects)
        if reached.isdisjoint(step.operands) and beyond.isdisjoint(step.operands):
            continue
        if is_last or not beyond.isdisjoint(step.operands):
            beyond.update(step.results)
            ends += step.operands if any(map(builder.varies, step.results)) else ()
        else:
            steps.append(step)
            reached.update(step.results)
    reached.difference_update(sources)
    return steps, [y for y in dict.fromkeys(ends) if y in reached and builder.varies(y)], beyond


@contextlib.contextmanager
def _auditing() -> Iterator[None]:
    token = _IS_AUDITING.set(True)
    try:
        yield
    finally:
        _IS_AUDITING.reset(token)


def _if(condition: Any, fun: Callable[..., Any], xs: list[Any]) -> Any:
    """`fun(xs)`, or else zeros like it."""
    fun = jax.jit(fun)
    if fun.trace(xs).jaxpr.effects:
        raise NotImplementedError("a rule's effects must happen once")
    shapes = jax.eval_shape(fun, xs)
    return lax.cond(condition, fun, lambda _: jax.tree.map(jnp.zeros_like, shapes), xs)


def _modes(primitives: Sequence[Any]) -> list[Mode]:
    if P.while_ in primitives and P.custom_vjp_call not in primitives:
        return [_forward]
    return [functools.partial(_reverse, order) for order in (2, 1)]


def _directions(xs: Sequence[Any], seed: int) -> list[Any]:
    return [direction(x, 3 * i + seed) for i, x in enumerate(xs)]


def _reverse(order: int, fun: Callable[..., Any], xs: list[Any]) -> Any:
    both = jax.value_and_grad(lambda xs: fun(*xs))
    if order == 1:
        y, slopes = both(xs)
        return y, [slopes]
    slopes, pullback, y = jax.vjp(lambda xs: both(xs)[::-1], xs, has_aux=True)
    return y, [slopes, *pullback(_directions(xs, 0))]


def _forward(fun: Callable[..., Any], xs: list[Any]) -> Any:
    """This cannot tell the entries apart, so it has the same number for all."""
    v = _directions(xs, 0)
    (y, slope), (_, curvature) = jax.jvp(lambda *xs: jax.jvp(fun, xs, tuple(v)), xs, v)
    return y, [[spread(d, x) for x in xs] for d in (slope, curvature)]


def _wrong(mode: Mode, fun: Callable[..., Any], xs: list[Any]) -> list[list[Any]]:
    """For each order and argument, the entries where a derivative exists and is not JAX's.

    The first round finds the entries that differ. The second moves only those, so that neither a
    jump nor the curvature of the others decides whether the function is continuous.
    """

    def tested(moving: list[Any], _: None) -> Any:
        differing, is_continuous = _compared(mode, fun, xs, moving)
        suspects = [functools.reduce(jnp.logical_or, x) for x in zip(*differing, strict=True)]
        return suspects, jax.tree.map(lambda x: x & is_continuous, differing)

    rounds = lax.scan(tested, [jnp.ones_like(x, bool) for x in xs], length=2)[1]
    return jax.tree.map(lambda x: x[1], rounds)


def _compared(mode: Mode, fun: Callable[..., Any], xs: list[Any], moving: list[Any]) -> Any:
    """The derivatives whose limit is not their value, and whether the function's own limit is."""
    sizes = [_DISTANCE * jnp.maximum(abs(x), 1) * m for x, m in zip(xs, moving, strict=True)]
    eps = max(float(jnp.finfo(x.dtype).eps) for x in xs)

    def tried(step: Any) -> Any:
        parts = zip(xs, sizes, _directions(xs, 1), _directions(xs, 2), strict=True)
        near = [(x + size * (step[0] * u + step[1] * v)).astype(x.dtype) for x, size, u, v in parts]
        return mode(fun, near)

    ys, orders = lax.map(tried, jnp.array(_STEPS, "float32"))
    # The line through two of the points meets the value, but for the curvature.
    slack = sum(
        jnp.nansum(size * (4 * abs(d[2] - d[1]) + _SCATTER * abs(d[1])))
        for d, size in zip(orders[0], sizes, strict=True)
    )
    is_continuous = abs(2 * ys[1] - ys[2] - ys[0]) <= slack + 16 * eps * abs(ys[0])

    def differs(d: Any) -> Any:
        limits, change = 2 * d[1::2] - d[2::2], abs(d[2::2] - d[1::2]).max(0)
        gap, scatter = abs(limits[0] - d[0]), abs(limits - limits[0]).max(0)
        noise = eps**0.5 * abs(d).max(0) + min(256 * eps, 0.1) * jnp.nanmax(abs(d), initial=0)
        return (scatter <= _SCATTER * gap) & (gap > noise + 4 * change)

    return jax.tree.map(differs, orders), is_continuous
