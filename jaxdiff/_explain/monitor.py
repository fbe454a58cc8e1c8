"""Runs the loss with its checks, traced once, and can disturb what any of them flags."""

import contextlib
import functools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdiff._core import control
from jaxdiff._core.custom import Custom
from jaxdiff._core.ir import Program, Scope, Step, bind, evaluate, size
from jaxdiff._core.source import locate
from jaxdiff._explain import checks
from jaxdiff._explain.checks import Check
from jaxdiff._explain.facts import Value, described
from jaxdiff._explain.interpreter import LONG, can_enter, runner
from jaxdiff._explain.loops import FOREVER
from jaxdiff._explain.loss import Loss


class Probing(NamedTuple):
    """What one run records and disturbs. A clock ticks at every check and every iteration."""

    start: Any = 0  # Each check records its first visit with a flag from this tick on.
    group: Any = -1  # The checks of this line are disturbed, at their flags
    tick: Any = FOREVER  # up to this tick,
    stop: Any = FOREVER  # and at this tick, up to this flat index.
    fuel: Any = FOREVER  # A disturbed `while_loop` might never end, so it ends at this tick.


class Visit(NamedTuple):
    """One visit to a check. Its tick is `FOREVER` if there was none."""

    tick: Any
    rows: tuple[Any, ...]
    flags: Any
    evidence: tuple[Any, ...]


class Site(NamedTuple):
    """A check in the loss. Those of one kind on one line share a group."""

    kind: str
    step: Step
    scope: Scope
    group: int


Visits = dict[int, Visit]


class Monitor:
    """The instrumented loss. If `lines` is given, only the checks of those groups are in it."""

    _compute: Callable[..., Any]

    def __init__(self, loss: Loss, lines: Container[Any] | None = None) -> None:
        self.sites: list[Site] = []
        self._groups: dict[Any, int] = {}
        self._loss, self._lines = loss, lines

    @classmethod
    def of(cls, loss: Loss) -> "Monitor | None":
        """A monitor that is ready to run, or `None` if it is clear that nothing is suspect."""
        lines = None
        if size(loss.forward.program) > LONG // 4:
            # Thousands of checks would take far longer to compile than to run once.
            screen = cls(loss)
            records = _traced(lambda xs: screen._trace(xs, None), loss.operands)(loss.operands)[2]
            flagged = {screen.sites[i].group for i, r in records.items() if int(r.tick) != FOREVER}
            lines = {line for line, group in screen._groups.items() if group in flagged}
            if not lines:
                return None
        monitor = cls(loss, lines)
        monitor._compute = _traced(monitor._trace, loss.operands, np.array(Probing(), np.int32))
        return monitor if monitor.sites else None

    def __call__(self, operands: list[Any], probing: Probing) -> tuple[Any, int, Visits]:
        """The values, the last tick, and the record of each site that has one."""
        value, ticks, records = jax.device_get(self._compute(operands, np.array(probing, np.int32)))
        return value, int(ticks), {i: r for i, r in records.items() if r.tick != FOREVER}

    def _trace(self, operands: list[Any], probing: jax.Array | None) -> tuple[Any, Any, Visits]:
        self._probing = Probing() if probing is None else Probing(*probing)
        self._screening = probing is None
        self._tick: Any = jnp.int32(0)
        self._rows: tuple[Any, ...] = ()
        self._records: Visits = {}
        moving = [m or not self._loss.has_derivative for m in self._loss.moving]
        try:
            values = self._run(self._loss.forward, list(map(Value, operands, moving)))
            return [x.array for x in values], self._tick, self._records
        finally:  # These hold tracers, which must not outlive the trace.
            self._probing, self._tick, self._records = Probing(), None, {}

    def _run(self, scope: Scope, operands: Sequence[Value]) -> list[Value]:
        return list(
            map(_value, evaluate(scope.program, operands, functools.partial(self._apply, scope)))
        )

    def _apply(self, scope: Scope, step: Step, given: Sequence[Any]) -> list[Value]:
        operands = list(map(_value, given))
        moving, has_rule = any(x.moving for x in operands), isinstance(step.control, Custom)
        if isinstance(step.control, control.Loop | control.Cond):
            follow = self._cond if isinstance(step.control, control.Cond) else self._loop
            return [Value(x, moving) for x in follow(scope, step, operands)]
        if can_enter(step) and not str(step.params.get("name")).startswith("_linalg_"):
            if has_rule:  # The rule answers for the derivative of what is inside.
                operands = [x._replace(moving=False) for x in operands]
            inner = self._run(Scope(step.body, step, scope), operands)
            return [Value(x.array, moving) for x in inner] if has_rule else inner
        results = bind(step, [x.array for x in operands])
        with _lenient():
            if (found := checks.check(step, scope, operands, results)) is not None:
                results = self._visit(found, step, scope) or results
            return [described(step, operands, x) for x in results]

    def _visit(self, found: Check, step: Step, scope: Scope) -> list[Any]:
        """Visits a check, and returns the disturbed results if there can be any."""
        line = found.kind, locate(step, scope)
        if self._lines is not None and line not in self._lines:
            return []
        group = self._groups.setdefault(line, len(self._groups))
        if self._screening:
            tick = jnp.where(found.flags.any(), jnp.int32(0), FOREVER)
            self._records[len(self.sites)] = Visit(tick, (), (), ())
            self.sites.append(Site(found.kind, step, scope, group))
            return []
        probing, flags, tick = self._probing, found.flags, self._tick
        seen = (tick >= probing.start) & flags.any()
        evidence = tuple(jnp.broadcast_to(x, flags.shape) for x in found.evidence)
        record = Visit(jnp.where(seen, tick, FOREVER), self._rows, flags, evidence)
        self._records[len(self.sites)] = record
        self.sites.append(Site(found.kind, step, scope, group))
        self._tick = tick + 1
        flat = jnp.arange(flags.size, dtype=jnp.int32).reshape(flags.shape)
        chosen = (tick < probing.tick) | ((tick == probing.tick) & (flat <= probing.stop))
        return found.disturb(flags & chosen & (probing.group == group))

    def _staged(self, scope: Scope, like: Sequence[Value], row: bool) -> tuple[Any, Visits]:
        """Traces a body or a branch once, since its records are known only after that.

        Returns a function of `(tick, row, arrays)` to `(tick, records, results)`, and a blank
        for each record.
        """

        def staged(tick: Any, index: Any, arrays: list[Any]) -> tuple[Any, Visits, list[Any]]:
            outer = self._tick, self._rows, self._records
            self._tick, self._rows, self._records = tick + int(row), (*outer[1], *[index] * row), {}
            values = [Value(a, x.moving) for a, x in zip(arrays, like, strict=True)]
            results = [x.array for x in self._run(scope, values)]
            inner = self._tick, self._records, results
            self._tick, self._rows, self._records = outer
            return inner

        avals = [x.aval for x in scope.program.inputs]
        jaxpr, shapes = jax.make_jaxpr(staged, return_shape=True)(self._tick, self._tick, avals)

        def run(*args: Any) -> Any:
            results = evaluate(Program.of(jaxpr), jax.tree.leaves(args))
            return jax.tree.unflatten(jax.tree.structure(shapes), results)

        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes[1])
        return run, {i: r._replace(tick=jnp.int32(FOREVER)) for i, r in zeros.items()}

    def _loop(self, scope: Scope, step: Step, operands: list[Value]) -> list[Any]:
        adapter, layout, moving = step.control, step.layout, any(x.moving for x in operands)
        assert isinstance(adapter, control.Loop)
        like = [
            x._replace(moving=moving) if i in layout.carry else x for i, x in enumerate(operands)
        ]
        run, blank = self._staged(
            Scope(step.body, step, scope), layout.bodies[0].select(like), row=True
        )
        is_reversed = step.params.get("reverse")

        def advance(inputs: list[Any], state: Any, _: None) -> Any:
            tick, records, outputs = run(state[0], state[2], inputs)
            return (
                outputs,
                (tick, _earliest(state[1], records), state[2] + (-1 if is_reversed else 1)),
                None,
            )

        def test(program: Program, inputs: list[Any], state: Any) -> jax.Array:
            return evaluate(program, inputs)[0] & (state[0] < self._probing.fuel)

        start = self._tick, blank, jnp.int32(step.params["length"] - 1 if is_reversed else 0)
        results, state, _ = adapter.repeat(
            step, [x.array for x in operands], advance, start, test=test
        )
        self._tick = state[0]
        self._records.update(state[1])
        return results

    def _cond(self, scope: Scope, step: Step, operands: list[Value]) -> list[Any]:
        index, arrays = operands[0].array, [x.array for x in operands[1:]]
        branches = [Scope(body.program, step, scope) for body in step.layout.bodies]
        if step.params.get("branches_platforms"):  # Some branches do not compile here.
            return bind(step, [index, *arrays])
        staged = [self._staged(branch, operands[1:], row=False) for branch in branches]
        blank = {i: record for _, records in staged for i, record in records.items()}

        def branch(run: Any) -> Any:
            tick, records, results = run(self._tick, self._tick, arrays)
            return tick, blank | records, results

        taken = [functools.partial(branch, run) for run, _ in staged]
        self._tick, records, results = lax.switch(index, taken)
        self._records.update(records)
        return results


def _traced(fun: Callable[..., Any], *like: Any) -> Callable[..., Any]:
    jaxpr, shapes = jax.make_jaxpr(fun, return_shape=True)(*like)
    run, tree = runner(Program.of(jaxpr)), jax.tree.structure(shapes)
    return lambda *args: jax.tree.unflatten(tree, run(*jax.tree.leaves(args)))


def _value(x: Any) -> Value:
    return x if isinstance(x, Value) else Value(x)


def _earliest(old: Visits, new: Visits) -> Visits:
    return {
        i: jax.tree.map(functools.partial(jnp.where, old[i].tick == FOREVER), new[i], old[i])
        for i in old
    }


@contextlib.contextmanager
def _lenient() -> Iterator[None]:
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
