"""Searches an execution, through its calls and its iterations, for a step with certain values."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxdiff._core.compat import P
from jaxdiff._core.ir import Program, Step, all_steps
from jaxdiff._core.primitives import Kind
from jaxdiff._core.source import callers, user_frames
from jaxdiff._explain import sources
from jaxdiff._explain.execution import Entry, Execution
from jaxdiff._explain.interpreter import Interpreter, TooCostly, can_enter, is_loop
from jaxdiff._explain.loops import INF

# In the interpreter's units: some seconds. A search adds only detail to a finding.
_EFFORT = 4_000_000
_ITERATIONS_ENTERED = 64

# Takes a step, its operands and its results.
Test = Callable[[Step, Sequence[Any], Sequence[Any]], Any]


def visits(
    execution: Execution,
    steps: Sequence[Step],
    is_wanted: Callable[[Step], bool],
    test: Test,
    effort: int = _EFFORT,
) -> Iterator[tuple[Execution, Step]]:
    """The first visits, within some steps, at which a wanted step passes a test."""
    holding: dict[Program, bool] = {}
    hits: list[Step] = []
    entered = iter(range(_ITERATIONS_ENTERED))

    def holds(program: Program) -> bool:
        if program not in holding:
            holding[program] = any(map(is_wanted, all_steps(program)))
        return holding[program]

    def watch(step: Step, operands: Sequence[Any], results: Sequence[Any]) -> None:
        if step in wanted and test(step, operands, results):
            hits.append(step)

    def search(execution: Execution, steps: Sequence[Step]) -> Iterator[tuple[Execution, Step]]:
        for step in steps:
            if is_wanted(step):
                if test(
                    step, *([execution[x] for x in xs] for xs in (step.operands, step.results))
                ):
                    yield execution, step
            elif can_enter(step) and any(holds(body.program) for body in step.layout.bodies):
                for turn in turns(execution, step) if is_loop(step) else [0]:
                    inner = next(execution.inside(step, turn))
                    yield from search(inner, inner.scope.program.steps)

    def turns(execution: Execution, step: Step) -> Iterator[int]:
        loop = execution.loop_of(step)
        for turn in itertools.takewhile(loop.has_turn, itertools.count()):
            hits.clear()
            interpreter.run(step.body, loop.before(turn)[1])
            if hits:
                if next(entered, None) is None:
                    raise TooCostly
                yield turn

    wanted = set(filter(is_wanted, all_steps(*(p for step in steps for p in step.programs))))
    interpreter = Interpreter(effort, watch)
    try:
        yield from search(execution, steps)
    except TooCostly:
        return


def can_fail(step: Step) -> bool:
    """Whether an entrywise step has operands at which it, or its slope, is not finite."""
    record = step.record
    is_partial = bool(record.domain) or record.singular or step.primitive is P.div
    return record.kind is Kind.ENTRYWISE and is_partial and step.results[0].is_inexact


def born(operands: Sequence[Any], result: Any) -> np.ndarray:
    """Where an entrywise step makes a NaN or an infinity of finite operands."""
    flags = np.asarray(~np.isfinite(result))
    if not flags.any():
        return flags
    return np.asarray(np.all(np.broadcast_arrays(flags, *map(np.isfinite, operands)), 0))


def in_function(subject: Entry, execution: Execution, call: Step) -> Entry | None:
    """Where a function's own code first meets the fault that its rule met, in running it again.

    A rule that recomputes the function, as the adjoint of a solver does, has loops of its own.
    Their iterations mean nothing to the user, and what they discard cannot be told from them.
    """
    place, met = _call_site(subject.execution, subject.step), sources.operands(subject)

    def is_wanted(step: Step) -> bool:
        return can_fail(step) or (
            step.primitive is subject.primitive and step.results[0].is_inexact
        )

    def failing(step: Step, operands: Sequence[Any], results: Sequence[Any]) -> np.ndarray:
        if subject.grade >= INF or step.primitive is not subject.primitive:
            return born(operands, results[0])
        same = (np.asarray(x) == y.value for x, y in zip(operands, met, strict=True))
        return np.asarray(np.all(np.broadcast_arrays(*same), 0))

    for inner, step in visits(execution, [call], is_wanted, lambda *a: failing(*a).any()):
        if _call_site(inner, step) == place:
            flags = failing(step, [inner[x] for x in step.operands], [inner[step.results[0]]])
            is_same = flags.shape == subject.node.shape and flags[subject.at]
            at = subject.at if is_same else sources.unravel(flags.argmax(), flags)
            return Entry(inner, step.results[0], at)
    return None


def _call_site(execution: Execution, step: Step) -> Any:
    return next((f for caller in callers(step, execution.scope) for f in user_frames(caller)), None)
