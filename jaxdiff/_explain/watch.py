"""Runs the loss with its probes, compiled once, and can disturb what any of them flags."""

import contextlib
import functools
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxdiff._core.evaluate import bind, evaluate
from jaxdiff._core.source import locate
from jaxdiff._core.walk import Scope, equation_count, scopes
from jaxdiff._explain import names, probes
from jaxdiff._explain.facts import Value, described
from jaxdiff._explain.frames import CALLS, RULES
from jaxdiff._explain.loops import FOREVER, Layout, where_running, while_loop
from jaxdiff._explain.probes import Probe
from jaxdiff._explain.program import LONG, Program
from jaxdiff._rule.traced import is_inexact


class Control(NamedTuple):
    """What one run records and disturbs. A clock ticks at every probe and every iteration."""

    start: Any = 0  # Each probe records its first visit with a flag from this tick on,
    force: Any = 0  # or if this is set, its first visit.
    group: Any = -1  # The probes of this line are disturbed, at their flags
    tick: Any = FOREVER  # up to this tick,
    stop: Any = FOREVER  # and at this tick, up to this flat index.
    only: Any = 0  # If set, nothing before that one entry is disturbed.
    fuel: Any = FOREVER  # A disturbed `while_loop` might never end, so it ends at this tick.


class Record(NamedTuple):
    """One visit to a probe. Its tick is `FOREVER` if there was none."""

    tick: Any
    rows: tuple[Any, ...]
    flags: Any
    evidence: tuple[Any, ...]


class Site(NamedTuple):
    """A probe in the program. Those of one kind on one line share a group."""

    kind: str
    eqn: core.JaxprEqn
    scope: Scope
    group: int


Records = dict[int, Record]


class Watch:
    """The instrumented loss. If `lines` is given, only the probes of those groups are in it."""

    _traced: jax.stages.Traced

    def __init__(self, program: Program, lines: Container[Any] | None = None) -> None:
        self.sites: list[Site] = []
        self._groups: dict[Any, int] = {}
        self._program, self._lines = program, lines

    @classmethod
    def of(cls, program: Program) -> "Watch | None":
        """A watch that is ready to run, or `None` if it is clear that nothing is suspect."""
        lines = None
        if equation_count(program.forward) > LONG // 4:
            # Thousands of probes would take far longer to compile than to run once.
            screen = cls(program)
            _, _, records = screen._trace(program.operands, None)
            flagged = {screen.sites[i].group for i, r in records.items() if int(r.tick) != FOREVER}
            lines = {line for line, group in screen._groups.items() if group in flagged}
            if not lines:
                return None
        watch = cls(program, lines)
        watch._traced = jax.jit(watch._trace).trace(program.operands, np.array(Control(), np.int32))
        return watch if watch.sites else None

    def __call__(self, operands: list[Any], control: Control) -> tuple[Any, int, Records]:
        """The value, the last tick, and the record of each site that has one."""
        value, ticks, records = jax.device_get(
            self._compiled(operands, np.array(control, np.int32))
        )
        return value, int(ticks), {i: r for i, r in records.items() if r.tick != FOREVER}

    @functools.cached_property
    def _compiled(self) -> Any:
        return self._traced.lower().compile()

    def _trace(self, operands: list[Any], control: jax.Array | None) -> tuple[Any, Any, Records]:
        self._control = Control() if control is None else Control(*control)
        self._screening = control is None
        self._tick: Any = jnp.int32(0)
        self._rows: tuple[Any, ...] = ()
        self._records: Records = {}
        values = list(map(Value, operands, self._program.moving))
        try:
            (value,) = self._run(self._program.forward, values)
            return value.array, self._tick, self._records
        finally:  # These hold tracers, which must not outlive the trace.
            self._control, self._tick, self._records = Control(), None, {}

    def _run(self, scope: Scope, operands: Sequence[Value]) -> list[Value]:
        return list(map(_value, evaluate(scope, operands, functools.partial(self._apply, scope))))

    def _apply(self, scope: Scope, eqn: core.JaxprEqn, given: Sequence[Any]) -> list[Value]:
        name, operands = eqn.primitive.name, list(map(_value, given))
        moving = any(x.moving for x in operands)
        if name in CALLS and not (name == "jit" and eqn.params["name"].startswith("_linalg_")):
            if name in RULES:  # The rule answers for the derivative of what is inside.
                operands = [x._replace(moving=False) for x in operands]
            inner = self._run(Scope.of(eqn.params[CALLS[name]], eqn, scope), operands)
            return [Value(x.array, moving) for x in inner] if name in RULES else inner
        if name in ("scan", "while", "cond"):
            results = getattr(self, f"_{name}")(scope, eqn, operands)
            return [Value(x, moving) for x in results]
        results = bind(eqn, [x.array for x in operands])
        with _lenient():
            if (found := probes.probe(eqn, scope, operands, results)) is not None:
                results = self._visit(found, eqn, scope) or results
            return [described(eqn, scope, operands, x) for x in results]

    def _visit(self, found: Probe, eqn: core.JaxprEqn, scope: Scope) -> list[Any]:
        """Records a probe, and returns the disturbed results if there can be any."""
        line = found.kind, locate(eqn, scope)
        if self._lines is not None and line not in self._lines:
            return []
        group = self._groups.setdefault(line, len(self._groups))
        if self._screening:
            tick = jnp.where(found.flags.any(), jnp.int32(0), FOREVER)
            self._records[len(self.sites)] = Record(tick, (), (), ())
            self.sites.append(Site(found.kind, eqn, scope, group))
            return []
        control, flags, tick = self._control, found.flags, self._tick
        seen = (tick >= control.start) & (flags.any() | (control.force == 1))
        evidence = tuple(jnp.broadcast_to(x, flags.shape) for x in found.evidence)
        record = Record(jnp.where(seen, tick, FOREVER), self._rows, flags, evidence)
        self._records[len(self.sites)] = record
        self.sites.append(Site(found.kind, eqn, scope, group))
        self._tick = tick + 1
        flat = jnp.arange(flags.size, dtype=jnp.int32).reshape(flags.shape)
        now = tick == control.tick
        earlier = (tick < control.tick) | (now & (flat < control.stop))
        chosen = (now & (flat == control.stop)) | (earlier & (control.only == 0))
        return found.disturb(flags & chosen & (control.group == group))

    def _staged(self, scope: Scope, like: Sequence[Value], row: bool) -> tuple[Any, Records]:
        """Traces a body or a branch once, since its records are known only after that.

        Returns a function of `(tick, row, arrays)` to `(tick, records, results)`, and a blank
        for each record.
        """

        def staged(tick: Any, index: Any, arrays: list[Any]) -> tuple[Any, Records, list[Any]]:
            outer = self._tick, self._rows, self._records
            self._tick, self._rows, self._records = tick + int(row), (*outer[1], *[index] * row), {}
            values = [Value(a, x.moving) for a, x in zip(arrays, like, strict=True)]
            results = [x.array for x in self._run(scope, values)]
            inner = self._tick, self._records, results
            self._tick, self._rows, self._records = outer
            return inner

        avals = [var.aval for var in scope.jaxpr.invars]
        jaxpr, shapes = jax.make_jaxpr(staged, return_shape=True)(self._tick, self._tick, avals)

        def run(*args: Any) -> Any:
            results = evaluate(Scope.of(jaxpr), jax.tree.leaves(args))
            return jax.tree.unflatten(jax.tree.structure(shapes), results)

        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes[1])
        return run, {i: r._replace(tick=jnp.int32(FOREVER)) for i, r in zeros.items()}

    def _body(self, scope: Scope, eqn: core.JaxprEqn, operands: list[Value]) -> tuple[Any, Records]:
        layout = Layout.of(eqn)
        _, consts, carry, scanned = layout.split(operands)
        moving = any(x.moving for x in operands)
        like = [*consts, *(x._replace(moving=moving) for x in carry), *scanned]
        return self._staged(Scope.of(layout.body, eqn, scope), like, row=True)

    def _scan(self, scope: Scope, eqn: core.JaxprEqn, operands: list[Value]) -> list[Any]:
        run, blank = self._body(scope, eqn, operands)
        _, consts, carry, scanned = Layout.of(eqn).split([x.array for x in operands])

        def step(state: Any, row: Any) -> Any:
            tick, records, results = run(state[0], row[0], [*consts, *state[2], *row[1]])
            return (tick, _earliest(state[1], records), results[: len(carry)]), results[
                len(carry) :
            ]

        rows = jnp.arange(eqn.params["length"], dtype=jnp.int32)
        state = self._tick, blank, carry
        state, stacked = lax.scan(step, state, (rows, scanned), reverse=eqn.params["reverse"])
        self._tick = state[0]
        self._records.update(state[1])
        return [*state[2], *stacked]

    def _while(self, scope: Scope, eqn: core.JaxprEqn, operands: list[Value]) -> list[Any]:
        run, blank = self._body(scope, eqn, operands)
        tests, consts, carry, _ = Layout.of(eqn).split([x.array for x in operands])

        def running(state: Any) -> jax.Array:
            (test,) = evaluate(Scope.of(eqn.params["cond_jaxpr"]), [*tests, *state[2]])
            return test & (state[0] < self._control.fuel)

        def step(state: Any) -> Any:
            tick, records, results = run(state[0], state[3], [*consts, *state[2]])
            results = where_running(running(state), results, state[2])
            return tick, _earliest(state[1], records), results, state[3] + 1

        self._tick, records, results, _ = while_loop(
            running, step, (self._tick, blank, carry, jnp.int32(0))
        )
        self._records.update(records)
        return results

    def _cond(self, scope: Scope, eqn: core.JaxprEqn, operands: list[Value]) -> list[Any]:
        index, arrays = operands[0], [x.array for x in operands[1:]]
        branches = [Scope.of(branch, eqn, scope) for branch in eqn.params["branches"]]
        if eqn.params.get("branches_platforms"):  # Some branches do not compile here.
            return bind(eqn, [index.array, *arrays])
        staged = [self._staged(branch, operands[1:], row=False) for branch in branches]
        blank = {i: record for _, records in staged for i, record in records.items()}

        def branch(run: Any) -> Any:
            tick, records, results = run(self._tick, self._tick, arrays)
            return tick, blank | records, results

        taken = [functools.partial(branch, run) for run, _ in staged]
        self._tick, records, results = lax.switch(index.array, taken)
        self._records.update(records)
        if index.point is None or len(branches) != 2 or names.is_own(eqn, scope):
            return results
        narrow = branches[index.point]
        eqns = (e for inner in scopes(narrow) for e in inner.jaxpr.eqns)
        # The branch is about to run where the user's code would not run it.
        if any(e.primitive.name == "while" or "callback" in e.primitive.name for e in eqns):
            return results
        if not any(map(is_inexact, results)):
            return results
        patches = evaluate(narrow, arrays)
        with _lenient():
            return self._visit(probes.patch(index, results, patches, ()), eqn, scope) or results


def _value(x: Any) -> Value:
    if isinstance(x, Value):
        return x
    known = not isinstance(x, jax.core.Tracer) and np.ndim(x) == 0
    real = known and jnp.issubdtype(jax.typeof(x).dtype, jnp.floating)
    return Value(x, constant=float(x) if real else None)


def _earliest(old: Records, new: Records) -> Records:
    return {
        i: jax.tree.map(functools.partial(jnp.where, old[i].tick == FOREVER), new[i], old[i])
        for i in old
    }


@contextlib.contextmanager
def _lenient() -> Iterator[None]:
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
