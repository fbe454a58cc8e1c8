"""Splits the change that a gradient fails to predict among the steps of the loss.

Between two points, a step takes Δx to Δy. With the cotangents x̄ and ȳ of the backward pass, its
defect is ȳ Δy − x̄ Δx, and the defects of all steps add up to Δf − ∇f Δx. So the loss runs at both
points in step, and each step's operands and results are nudged by a multiple of their change. The
derivative in that multiple is the defect.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdiff._core import control
from jaxdiff._core.compat import P
from jaxdiff._core.custom import Custom
from jaxdiff._core.flat import Builder
from jaxdiff._core.ir import Program, Scope, Step, all_steps, bind, evaluate, is_inexact
from jaxdiff._core.primitives import Kind, Linear
from jaxdiff._core.source import callers
from jaxdiff._explain import names
from jaxdiff._explain.execution import Entry, Execution
from jaxdiff._explain.interpreter import is_loop, runner
from jaxdiff._explain.loss import Loss
from jaxdiff._explain.rewrite import marks
from jaxdiff._explain.sources import unravel
from jaxdiff._safe.cuts import reroute_p

Path = tuple[Step, ...]  # A step, and then those around it.


class Site(NamedTuple):
    """A step whose derivative can miss a part of its change."""

    path: Path

    @property
    def has_rule(self) -> bool:
        return isinstance(self.path[0].control, Custom)

    @property
    def is_switch(self) -> bool:
        return self.path[0].primitive in (P.select_n, P.cond)

    @property
    def is_plumbing(self) -> bool:
        """Whether it only steers derivatives, so that its defect offsets another's."""
        step = self.path[0]
        return step.primitive in (P.stop_gradient, reroute_p) or names.is_added_by_safe(step)

    @property
    def is_solver(self) -> bool:
        return self.has_rule and any(map(is_loop, all_steps(self.path[0].body)))


class Sites:
    """The sites of a loss. Nothing is traced until their defects are asked for."""

    def __init__(self, loss: Loss) -> None:
        self._loss = loss

    @functools.cached_property
    def all(self) -> list[Site]:
        return list(_sites(Scope(self._loss.source)))

    @functools.cached_property
    def _totals(self) -> Any:
        try:
            return self._runner({site.path: () for site in self.all}) if self.all else None
        except (NotImplementedError, TypeError, ValueError):  # Code with no derivative follows.
            return None

    def defects(self, points: Sequence[list[Any]]) -> np.ndarray | None:
        """For each point, the defect of each site."""
        return self._totals and np.array([self._totals(point) for point in points], float)

    def entry(self, site: Site, points: Sequence[list[Any]], weights: Sequence[float]) -> Entry:
        """The entry of a site's result that has the largest weighted sum of defects."""
        step, *around = site.path
        rows = [s.params["length"] for s in reversed(around) if is_loop(s)]
        node = next(y for y in step.results if y.is_inexact)
        is_entrywise = all(x.shape in (node.shape, ()) for x in (*step.operands, *step.results))
        is_entrywise &= step.record.kind is Kind.ENTRYWISE or site.has_rule
        run = self._runner({site.path: (*rows, *node.shape * is_entrywise)})
        total = sum(w * run(point)[0] for w, point in zip(weights, points, strict=True))
        at = iter(unravel(np.argmax(total), total))
        execution = Execution(self._loss.forward, self._loss.operands)
        for step in reversed(site.path):
            own = next(s for s in execution.scope.program.steps if marks(s) == marks(step))
            if step is not site.path[0]:
                turn = execution.loop_of(own).row(next(at)) if is_loop(own) else 0
                execution = next(execution.inside(own, turn))
        return Entry(execution, own.results[node.position], tuple(at) or (0,) * len(node.shape))

    def _runner(self, shapes: dict[Path, tuple[int, ...]]) -> Any:
        loss, n = self._loss, len(self._loss.operands)

        def nudged(multiples: list[Any], operands: Sequence[Any]) -> Any:
            triples = zip(operands[:n], operands[n:], loss.moving, strict=True)
            pairs = [_Pair(x, y if is_moving else None) for x, y, is_moving in triples]
            both = _InStep(dict(zip(shapes, multiples, strict=True)))
            return both.run(Scope(loss.source), pairs, ())[0].here

        def defects(*operands: Any) -> list[Any]:
            return jax.grad(nudged)([jnp.zeros(shape) for shape in shapes.values()], operands)

        with jax.numpy_dtype_promotion("standard"):
            jaxpr = jax.make_jaxpr(defects)(*loss.operands, *loss.operands)
        run = runner(Program.of(loss.rewriter(jaxpr)))
        return lambda point: [np.nan_to_num(np.asarray(x)) for x in run(*loss.operands, *point)]


def _sites(scope: Scope) -> Iterator[Site]:
    for step in scope.program.steps:
        if any(y.is_inexact for y in step.results) and _can_miss(step, scope):
            yield Site(tuple(callers(step, scope)))
        for body in step.layout.bodies if _is_entered(step) else ():
            yield from _sites(Scope(body.program, step, scope))


def _is_entered(step: Step) -> bool:
    if isinstance(step.control, control.ShardMap) or step.params.get("branches_platforms"):
        return False
    return isinstance(step.control, control.Call | control.Cond | control.Scan)


def _can_miss(step: Step, scope: Scope) -> bool:
    """Decompositions are left out, since they may assume a symmetric change."""
    record = step.record
    if isinstance(step.control, Custom):
        return not _is_meant(step, scope)
    if step.primitive in (P.cond, P.sign, P.stop_gradient, reroute_p) or _is_indicator(step):
        return not _is_users_stop(step, scope)
    is_plain = record.kind in (Kind.OPAQUE, Kind.IDENTITY) or record.on_matrices or record.flat
    return not is_plain and (record.picks or record.linear is not Linear.ALL)


def _is_indicator(step: Step) -> bool:
    is_cast = step.primitive is P.convert_element_type
    return is_cast and step.operands[0].aval.dtype == bool and step.results[0].is_inexact


def _is_users_stop(step: Step, scope: Scope | None) -> bool:
    """Those of JAX and jaxdiff are made up for, a few steps later."""
    return step.primitive is P.stop_gradient and names.is_direct(step, scope, "stop_gradient")


def _is_meant(step: Step, scope: Scope) -> bool:
    """Whether a user's rule is there to differ: around a staircase, a clip or an identity."""
    inner = [s for s in all_steps(step.body) if not s.layout.bodies]
    if not inner or not names.has_users_rule(step, scope):
        return not inner
    if Site((step,)).is_solver:
        return any(_is_users_stop(s, None) and names.package(s, None) is None for s in inner)
    code = Builder().flatten(step.body)
    has_codebook = any(s.primitive in (P.argmin, P.argmax) for s in inner)
    # Whether each value that has a slope is, piece by piece, only a multiple of an operand.
    is_plain = dict.fromkeys(code.inputs, True)
    for other in code.steps:
        record, sloped = other.record, [x for x in other.operands if x.is_inexact and x in is_plain]
        is_scale = len(sloped) == 1 and record.linear is Linear.EACH
        is_scale |= record.linear is Linear.FIRST and sloped == other.operands[:1]
        is_entrywise = record.kind in (Kind.ENTRYWISE, Kind.IDENTITY)
        keeps = is_entrywise and (is_scale or record.picks or record.linear is Linear.ALL)
        keeps |= has_codebook and (is_scale or other.primitive in (P.gather, P.dynamic_slice))
        if sloped and not record.flat:
            is_plain |= dict.fromkeys(other.results, keeps and all(map(is_plain.get, sloped)))
    return all(is_plain.get(y, True) for y in code.outputs)


class _Pair(NamedTuple):
    """A value at the point and at the other, where it may differ."""

    here: Any
    there: Any = None

    @property
    def other(self) -> Any:
        return self.here if self.there is None else self.there


class _InStep:
    """Runs the loss at two points, with the given multiple for each site."""

    def __init__(self, multiples: dict[Path, Any]) -> None:
        self._multiples = multiples

    def run(self, scope: Scope, inputs: Sequence[_Pair], rows: tuple[Any, ...]) -> list[_Pair]:
        apply = functools.partial(self._apply, scope, rows)
        return list(map(_pair, evaluate(scope.program, inputs, apply)))

    def _apply(self, scope: Scope, rows: Any, step: Step, given: Sequence[Any]) -> list[_Pair]:
        operands = list(map(_pair, given))
        here = [x.here for x in operands]
        if all(x.there is None for x in operands) or _is_users_stop(step, scope):
            return list(map(_Pair, bind(step, here)))
        multiple = self._multiples.get(tuple(callers(step, scope)))
        multiple = multiple[rows] if multiple is not None and multiple.ndim and rows else multiple
        if _is_entered(step):
            if isinstance(step.control, control.Cond):
                return self._cond(scope, rows, step, operands, multiple)
            if isinstance(step.control, control.Scan):
                return self._scan(scope, rows, step, operands)
            return self.run(Scope(step.body, step, scope), operands, rows)
        there = bind(step, [_held(x.other) for x in operands])
        if multiple is None:
            return list(map(_Pair, bind(step, here), there))
        results = bind(step, [_nudged(x, -multiple) for x in operands])
        return [_Pair(_nudged(y, multiple), y.there) for y in map(_Pair, results, there)]

    def _cond(
        self, scope: Scope, rows: Any, step: Step, operands: list[_Pair], multiple: Any
    ) -> list[_Pair]:
        """Both go down this point's branch. The step itself answers for the other's own."""

        def branch(body: Any) -> list[_Pair]:
            results = self.run(Scope(body.program, step, scope), body.select(operands), rows)
            return [_Pair(y.here, _held(y.other)) for y in results]

        index = operands[0]
        results = step.adapter(control.Cond).switch(step, index.here, branch)
        if index.there is None:
            return results
        own = bind(step, [_held(x.other) for x in operands])
        there = lax.cond(index.here == index.there, lambda: [y.there for y in results], lambda: own)
        if multiple is None:
            return [_Pair(y.here, z) for y, z in zip(results, there, strict=True)]
        pairs = zip(results, there, strict=True)
        return [_Pair(_nudged(_Pair(y.here, z), multiple, y.there), z) for y, z in pairs]

    def _scan(self, scope: Scope, rows: Any, step: Step, operands: list[_Pair]) -> list[_Pair]:
        layout, n = step.layout, len(step.layout.carry)

        def body(carry: list[_Pair], row: Any) -> Any:
            inputs = control.turn(step, operands, carry, row[0])
            outputs = self.run(Scope(step.body, step, scope), inputs, (*rows, row[1]))
            return [_Pair(y.here, _held(y.other)) for y in outputs[:n]], outputs[n:]

        start = [_Pair(operands[i].here, _held(operands[i].other)) for i in layout.carry]
        xs = [operands[i] for i in layout.rows], jnp.arange(step.params["length"])
        carry, ys = step.adapter(control.Scan).scan(step, body, start, xs)
        return [*carry, *ys]


def _pair(x: Any) -> _Pair:
    return x if isinstance(x, _Pair) else _Pair(x)


def _held(x: Any) -> Any:
    return lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) and is_inexact(x) else x


def _nudged(x: _Pair, multiple: Any, start: Any = None) -> Any:
    aval = jax.typeof(x.here)
    if x.there is None or not is_inexact(aval) or multiple.shape not in ((), aval.shape):
        return x.here
    change = x.there - (_held(x.here) if start is None else start)
    return x.here + multiple.astype(aval.dtype) * jnp.where(jnp.isfinite(change), change, 0)
