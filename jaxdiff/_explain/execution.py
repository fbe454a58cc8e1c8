"""Every value of one execution of one program, computed when it is first asked for."""

from collections.abc import Container, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Primitive

from jaxdiff._core.compat import P
from jaxdiff._core.flat import is_library_call
from jaxdiff._core.ir import Node, Scope, Step, bind, evaluate
from jaxdiff._core.primitives import OPAQUE, Record
from jaxdiff._explain import kernels
from jaxdiff._explain.interpreter import is_interpreted, is_loop, taken
from jaxdiff._explain.loops import Replay, State, grade

_ITERATIONS_KEPT = 4
_LARGE = 2**16


class Execution:
    """A scope with its inputs.

    Attributes:
        parent: The execution that holds the step `scope.caller`.
        loop: The loop whose body this is, if any; then `state` is the state before it.
        turn: How many turns of that loop came before.
        fused: Whether the scope is compiled as a whole, and not run one step at a time.
        alone: The calls and loops that are compiled, each by itself, however small they are.
        name: Equal for equal executions, and cheap to hash at any depth.
    """

    def __init__(
        self,
        scope: Scope,
        inputs: Sequence[Any],
        parent: "Execution | None" = None,
        *,
        fused: bool = False,
        alone: Container[Step] = (),
        loop: Replay | None = None,
        state: State | None = None,
    ) -> None:
        self.scope, self.parent, self.fused, self.alone = scope, parent, fused, alone
        self.loop, self.state = loop, state
        self.turn = 0 if state is None else int(state.turn)
        self.cache: dict[Hashable, Any] = {} if parent is None else parent.cache
        path = "name", parent and parent.name, scope.caller, self.turn, fused
        self.name: int = self.cache.setdefault(path, len(self.cache))
        self._inputs = list(inputs)
        self._values = dict(zip(scope.program.inputs, inputs, strict=True))
        self._count = 0
        self._children: dict[Hashable, Execution] = {}
        self._loops: dict[Step, tuple[Replay, dict[Hashable, Execution]]] = {}
        self._returned: dict[Node, Any] = {}
        self._inherited: set[Node] | None = None

    def __getitem__(self, node: Node) -> Any:
        if node.constant is not None:
            return node.constant
        if self.fused and node not in self._values:
            self._run_fused()
        while node not in self._values:
            self._advance()
        return self._values[node]

    def _run(self, step: Step) -> Sequence[Any]:
        if step in self.alone:
            return kernels.by_xla(step, *(self[x] for x in step.operands))
        if is_loop(step):
            return self.loop_of(step).results()
        is_users_jit = step.primitive is P.jit and not is_library_call(step)
        # Compiling each level of nested calls, with all below it, would be quadratic.
        is_small = is_interpreted(step) and kernels.is_small(step)
        if is_small or (self.parent is not None and (is_users_jit or _is_branch(step))):
            inner = self._call(step, fused=False)
            inner.finish()
            return list(map(inner.__getitem__, inner.scope.program.outputs))
        return kernels.apply(step, [self[x] for x in step.operands])

    def _advance(self) -> None:
        step = self.scope.program.steps[self._count]
        self._store(step.results, self._run(step))
        self._count += 1

    def finish(self) -> None:
        """Runs the steps that are left, which may have effects."""
        while self._count < len(self.scope.program.steps):
            self._advance()

    def done(self) -> list[Step]:
        """The steps that have run."""
        return self.scope.program.steps[: self._count]

    def index(self, step: Step) -> int:
        """The position of a step in the program."""
        program = self.scope.program
        if "index" not in program.memo:
            program.memo["index"] = {step: i for i, step in enumerate(program.steps)}
        return program.memo["index"][step]

    def source(self, node: Node) -> int:
        """The position, among the caller's operands, of the one that an input takes."""
        assert self.scope.caller is not None
        return self.scope.caller.layout.bodies[0].positions[node.position]

    def inherited(self) -> set[Node]:
        """The nodes that depend on a NaN or an infinity from an earlier iteration."""
        for execution in self.ancestry():
            if execution._inherited is None:
                execution._inherited = execution._find_inherited()
        assert self._inherited is not None
        return self._inherited

    def _find_inherited(self) -> set[Node]:
        program, caller = self.scope.program, self.scope.caller
        if self.parent is None or caller is None:
            return set()
        outer = self.parent._inherited or set()
        found = {x for x in program.inputs if caller.operands[self.source(x)] in outer}
        carry = (x for x in program.inputs if self.source(x) in caller.layout.carry)
        found |= {x for x in carry if is_numeric(x) and not is_finite(self[x])}
        for step in program.steps if found else ():
            if not found.isdisjoint(step.operands):
                found.update(step.results)
        return found

    def ancestry(self) -> list["Execution"]:
        """The executions from the outermost down to this one."""
        executions = [self]
        while executions[-1].parent is not None:
            executions.append(executions[-1].parent)
        return executions[::-1]

    def callers(self) -> list[Step]:
        """The steps that this execution lies in, outermost first."""
        return [x.scope.caller for x in self.ancestry() if x.scope.caller is not None]

    def rows(self) -> tuple[int, ...]:
        """The iteration of each enclosing loop, outermost first."""
        return tuple(x.loop.row(x.turn) for x in self.ancestry() if x.loop is not None)

    def loop_of(self, step: Step) -> Replay:
        if step not in self._loops:
            self._loops[step] = Replay(step, [self[x] for x in step.operands], self.cache), {}
        return self._loops[step][0]

    def inside(self, step: Step, turn: int = 0) -> Iterator["Execution"]:
        """The execution of a call, of the branch taken, or of a loop's turn, run in two ways.

        The compiler rounds and simplifies, so a NaN may show in only one of them. The first is the
        way in which this execution runs.
        """
        for fused in (self.fused, not self.fused):
            yield self._iteration(step, turn, fused) if is_loop(step) else self._call(step, fused)

    def _iteration(self, step: Step, turn: int, fused: bool) -> "Execution":
        loop, recent = self.loop_of(step), self._loops[step][1]
        found = recent.pop((turn, fused), None)
        if found is None:
            state, inputs = loop.before(turn)
            scope = Scope(step.body, step, self.scope)
            found = Execution(scope, inputs, self, fused=fused, loop=loop, state=state)
        recent[turn, fused] = found
        if len(recent) > _ITERATIONS_KEPT:
            del recent[next(iter(recent))]
        return found

    def _call(self, step: Step, fused: bool) -> "Execution":
        if (step, fused) not in self._children:
            operands = [self[x] for x in step.operands]
            body = taken(step, operands)
            scope = Scope(body.program, step, self.scope)
            inner = Execution(scope, body.select(operands), self, fused=fused)
            inner._returned = {
                own: self._values[outer]
                for own, outer in zip(body.program.outputs, step.results, strict=True)
                if outer in self._values and getattr(own.aval, "size", 0) > _LARGE
            }
            self._children[step, fused] = inner
        return self._children[step, fused]

    def _store(self, nodes: Sequence[Node], values: Sequence[Any]) -> None:
        for node, value in zip(nodes, values, strict=True):
            # Each level of calls would otherwise hold its own copy of a long loop's residuals.
            known = self._returned.get(node)
            self._values[node] = known if known is not None and _same(known, value) else value

    def _run_fused(self) -> None:
        program = self.scope.program
        # As arguments, large constants are not built into the executable.
        held = [x for x in program.variables.values() if x.constant is not None]
        if ("fused", program) not in self.cache:

            def everything(consts: list[Any], inputs: list[Any]) -> list[Any]:
                results: list[Any] = []
                given = dict(zip(held, consts, strict=True))

                def keep(step: Step, operands: Sequence[Any]) -> list[Any]:
                    results.append(bind(step, list(map(given.get, step.operands, operands))))
                    return results[-1]

                evaluate(program, inputs, keep)
                return results

            self.cache["fused", program] = jax.jit(everything)
        results = self.cache["fused", program]([x.constant for x in held], self._inputs)
        for step, values in zip(program.steps, results, strict=True):
            self._store(step.results, values)
        self._count = len(program.steps)


def _is_branch(step: Step) -> bool:
    return step.primitive is P.cond and not step.params.get("branches_platforms")


class Entry(NamedTuple):
    """One number of one execution."""

    execution: Execution
    node: Node
    at: tuple[int, ...]

    @property
    def value(self) -> Any:
        return np.asarray(self.execution[self.node])[self.at]

    @property
    def grade(self) -> int:
        return int(grade(self.value))

    @property
    def scope(self) -> Scope:
        return self.execution.scope

    @property
    def is_constant(self) -> bool:
        return self.node.constant is not None

    @property
    def is_computed(self) -> bool:
        """Whether it is neither a constant nor an input."""
        return self.node.step is not None

    @property
    def order(self) -> tuple[int, int]:
        """Sorts the entries of an execution: constants, then inputs, then results as they come."""
        if self.node.step is None:
            return -1 - self.is_constant, self.node.position
        return self.execution.index(self.node.step), self.node.position

    @property
    def step(self) -> Step:
        """The step that computed it, where there must be one."""
        assert self.node.step is not None
        return self.node.step

    @property
    def primitive(self) -> Primitive | None:
        return self.node.step.primitive if self.node.step else None

    @property
    def record(self) -> Record:
        return OPAQUE if self.node.step is None else self.node.step.record


def is_finite(x: Any) -> bool:
    return bool(np.isfinite(np.asarray(x)).all())


def is_numeric(node: Node) -> bool:
    return kernels.has_numpy_type(node) and node.aval.dtype != jax.dtypes.float0


def _same(a: jax.Array, b: jax.Array) -> bool:
    if not isinstance(a.dtype, np.dtype):
        return False
    x, y = (np.asarray(v).reshape(-1).view(np.uint8) for v in (a, b))
    return all(
        np.array_equal(x[i : i + _LARGE], y[i : i + _LARGE]) for i in range(0, x.size, _LARGE)
    )
