"""Runs programs and loops step by step, for as long as that is cheaper than compiling them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdiff._core import control
from jaxdiff._core.compat import P
from jaxdiff._core.ir import Node, Program, Step, evaluate, size
from jaxdiff._explain import kernels
from jaxdiff._explain.kernels import has_numpy_type, is_plain, on_host

# XLA's time grows faster than the program. Beyond so many steps, one at a time is quicker.
LONG = 2000

# Costs, in steps that NumPy runs. They are counted and not timed, so that every run goes alike.
_COMPILING_A_STEP = 400
_STARTING_THE_COMPILER = 15_000
_DISPATCH = 25
_ENTRIES_PER_STEP = 2048


def can_enter(step: Step) -> bool:
    """Whether a step's values can be followed into its bodies."""
    is_closed = isinstance(step.control, control.ShardMap | control.LinearSolve)
    return bool(step.layout.bodies) and not is_closed and step.primitive is not P.linear_call


def is_loop(step: Step | None) -> bool:
    return step is not None and isinstance(step.control, control.Loop)


def is_interpreted(step: Step) -> bool:
    """Whether a step's bodies can be run step by step. Another platform's branch may not run."""
    if not can_enter(step) or step.params.get("branches_platforms"):
        return False
    return all(map(is_plain, (*step.operands, *step.results)))


def taken(step: Step, operands: Sequence[Any]) -> Any:
    """The body of a call, or the branch that the first operand picks."""
    bodies = step.layout.bodies
    return bodies[min(max(int(operands[0]), 0), len(bodies) - 1) if bodies[1:] else 0]


def eager(program: Program) -> Callable[..., list[Any]]:
    """A program as a function, each of whose steps JAX compiles by itself."""
    return lambda *inputs: evaluate(program, inputs)


def compiled(program: Program) -> Callable[..., list[Any]]:
    """A program as a function, compiled as a whole unless it is long."""
    return eager(program) if len(program.steps) > LONG else jax.jit(eager(program))


def compiling(*programs: Program) -> int:
    """The cost of compiling."""
    for program in programs:
        if "size" not in program.memo:
            program.memo["size"] = size(program)
    return _STARTING_THE_COMPILER + _COMPILING_A_STEP * sum(p.memo["size"] for p in programs)


def runner(program: Program) -> Callable[..., list[Any]]:
    """A program as a function, which is compiled once its calls have cost as much as that will."""
    interpreter, fallback = Interpreter(compiling(program)), compiled(program)

    def run(*inputs: Any) -> list[Any]:
        try:
            return interpreter.run(program, inputs)
        except TooCostly:
            return fallback(*inputs)

    return run


class TooCostly(Exception):
    """Compiling is cheaper."""


class Turn(NamedTuple):
    """Which members of a loop ran in one turn, and what its body returned."""

    running: Any
    carry: list[Any]
    row: list[Any]


class Interpreter:
    """Raises `TooCostly` when `credit` is spent. `watch` sees each step, operands and results."""

    def __init__(self, credit: int, watch: Callable[..., None] | None = None) -> None:
        self._credit, self._watch = credit, watch

    def run(self, program: Program, inputs: Sequence[Any]) -> list[Any]:
        return self._run(program, list(map(on_host, program.inputs, inputs)))

    def _run(self, program: Program, inputs: Sequence[Any]) -> list[Any]:
        self._credit -= _cost(program)
        if self._credit < 0:
            raise TooCostly
        if "tape" not in program.memo:
            program.memo["tape"] = _Tape(program)
        tape = program.memo["tape"]
        slots = [*inputs, *tape.slots[len(inputs) :]]
        read = slots.__getitem__
        for kernel, step, operands, results in tape.lines:
            if kernel is not None:
                slots[results] = kernel(*map(read, operands))
            elif is_loop(step):
                values = list(map(read, operands))
                slots[results] = loop_results(step, values, list(self.turns(step, values)))
            else:
                body = taken(step, [slots[operands[0]]])
                slots[results] = self._run(body.program, list(map(read, body.select(operands))))
            if self._watch is not None:
                self._watch(step, list(map(read, operands)), slots[results])
        return list(map(read, tape.outputs))

    def turns(self, step: Step, operands: Sequence[Any]) -> Iterator[Turn]:
        layout, n, length = step.layout, len(step.layout.carry), step.params.get("length")
        if _cost(step.body) * (length or 0) > self._credit:
            raise TooCostly
        carry = [operands[i] for i in layout.carry]
        rows = iter(range(length or 0)[:: -1 if step.params.get("reverse") else 1])
        while True:
            if layout.helpers:
                current, (test,) = control.turn(step, operands, carry, ()), layout.helpers
                (active,) = self._run(test.program, test.select(current))
                if not active.any():
                    break
            elif (row := next(rows, None)) is None:
                break
            else:
                xs = [operands[i][row] for i in layout.rows]
                current, active = control.turn(step, operands, carry, xs), np.True_
            outputs = self._run(step.body, layout.bodies[0].select(current))
            new = outputs[:n]
            carry = new if active.all() else list(map(functools.partial(_if, active), new, carry))
            yield Turn(active, carry, outputs[n:])


def loop_results(step: Step, operands: Sequence[Any], turns: Sequence[Turn]) -> list[Any]:
    carry = turns[-1].carry if turns else [operands[i] for i in step.layout.carry]
    rows = [turn.row for turn in turns][:: -1 if step.params.get("reverse") else 1]
    stacks = enumerate(step.results[len(carry) :])
    return [*carry, *(_stack(y, [row[i] for row in rows]) for i, y in stacks)]


def _if(active: Any, new: Any, old: Any) -> Any:
    xp = np if isinstance(new.dtype, np.dtype) else jnp
    return xp.where(active.reshape(active.shape + (1,) * (new.ndim - active.ndim)), new, old)


def _stack(node: Node, rows: list[Any]) -> Any:
    xp = np if has_numpy_type(node) else jnp
    return xp.stack(rows) if rows else xp.zeros(node.shape, node.aval.dtype)


def _is_call(step: Step) -> bool:
    return is_interpreted(step) and not is_loop(step) and step.primitive is not P.cond


def _cost(program: Program) -> int:
    """The cost of one run, but for its loops and branches."""

    def cost(step: Step) -> int:
        if is_interpreted(step):
            return _cost(step.body) if _is_call(step) else 1
        if kernels.is_copy(step):
            return 0
        entries = sum(getattr(x.aval, "size", 0) for x in step.results)
        inner = sum(map(size, step.programs))
        return (1 if kernels.kernel(step) else _DISPATCH) + entries // _ENTRIES_PER_STEP + inner

    if "cost" not in program.memo:
        program.memo["cost"] = 1 + sum(map(cost, program.steps))
    return program.memo["cost"]


class _Tape:
    """A program with its calls inlined and its copies dropped, on a list of values."""

    def __init__(self, program: Program) -> None:
        self.slots: list[Any] = [None] * len(program.inputs)
        self.lines: list[tuple[Any, Step, list[int], slice]] = []
        self.outputs = self._inline(program, range(len(program.inputs)))

    def _inline(self, program: Program, inputs: Sequence[int]) -> list[int]:
        places = dict(zip(program.inputs, inputs, strict=True))

        def place(node: Node) -> int:
            if node not in places:
                places[node] = len(self.slots)
                self.slots.append(on_host(node, node.constant))
            return places[node]

        for step in program.steps:
            operands = list(map(place, step.operands))
            results: Sequence[int]
            if kernels.is_copy(step):
                results = operands
            elif _is_call(step):
                results = self._inline(step.body, step.layout.bodies[0].select(operands))
            else:
                results = range(len(self.slots), len(self.slots) + len(step.results))
                self.slots += [None] * len(results)
                kernel = kernels.kernel(step) or functools.partial(kernels.by_xla, step)
                span = slice(results.start, results.stop)
                self.lines.append((None if is_interpreted(step) else kernel, step, operands, span))
            places.update(zip(step.results, results, strict=True))
        return list(map(place, program.outputs))
