"""Solvers that reject a step or give up, and the run-time checks that then fail."""

import dataclasses
import itertools
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdiff._core import compat
from jaxdiff._core.compat import P
from jaxdiff._core.ir import Node, Step, all_steps, scopes
from jaxdiff._core.primitives import Kind
from jaxdiff._core.report import Finding
from jaxdiff._core.source import locate
from jaxdiff._explain import names, sources
from jaxdiff._explain.execution import Entry, Execution
from jaxdiff._explain.findings import Cause
from jaxdiff._explain.guards import Guard, failing, guard_of
from jaxdiff._explain.interpreter import can_enter, compiling, is_loop
from jaxdiff._explain.loops import INF
from jaxdiff._explain.trail import bad_source, trail
from jaxdiff._explain.visits import born, can_fail, visits

# So many trial steps that leave the domain are no accident, in a solver that has failed.
_REJECTIONS = 4
_EXITS = 4


def failed_checks(execution: Execution, log: dict[Guard, str]) -> list[Finding]:
    """The first check that has failed on each line. Later ones there follow from it."""
    found: dict[tuple[str | None, int | None], Finding] = {}
    for guard, message in failing(execution.scope.program, log).items():
        finding = _failed_check(execution, guard, message)
        found.setdefault((finding.file, finding.line), finding)
    return list(found.values())


def _failed_check(execution: Execution, guard: Guard, message: str) -> Finding:
    def is_wanted(step: Step) -> bool:
        return guard_of(step) is guard

    steps = execution.scope.program.steps
    failed = visits(execution, steps, is_wanted, lambda _, xs, ys: guard.error(xs))
    visit = None if guard.is_spent else next(failed, None)
    if visit is None:
        every = ((step, scope) for scope in scopes(execution.scope) for step in scope.program.steps)
        fields = names.place(*next(pair for pair in every if is_wanted(pair[0])))
    else:
        inner, step = visit
        fields = names.place(step, inner.scope)
        if not any(compat.is_backward(caller.source_info) for caller in inner.callers()):
            fields |= {"iteration": inner.rows()}
    hint = "Correct any error above first, as it may be the cause. Then follow the check's message."
    return Cause("failed_check", f"a run-time check fails: {message}", hint).finding(**fields)


class Stall(NamedTuple):
    """A result of a loop that a NaN has stopped, and the trail of that NaN."""

    loop: Entry
    path: list[Entry]


def is_rejected(entry: Entry) -> bool:
    """Whether an entry spoils an iteration, which its loop then throws away."""
    turns = (x for x in entry.execution.ancestry() if x.loop is not None and entry.grade >= INF)
    return any(path[-1].node is entry.node for turn in turns for path in _rejections(turn))


def stalls(
    execution: Execution, steps: Sequence[Step], failed: Container[tuple[Any, ...]]
) -> Iterator[Stall]:
    """The loops of libraries that cannot get past a NaN, or that end because their test reads one.

    `failed` holds the files and lines of the calls that are known to have failed.
    """
    for inner, loop in _outermost_loops(execution, steps):
        line = locate(loop, inner.scope)
        has_failed = line is not None and line[:2] in failed
        is_backward = any(compat.is_backward(x.source_info) for x in (loop, *inner.callers()))
        if (has_failed or not is_backward) and (length := inner.loop_of(loop).length):
            path = next(_rejections(next(inner.inside(loop, length - 1))), None)
            if path := path or (_rejected_often(inner, loop) if has_failed else None):
                yield Stall(Entry(inner, loop.results[0], ()), path)

    def has_nan(step: Step, _: Any, results: Sequence[Any]) -> bool:
        return any(np.isnan(results[i]).any() for i in _tested(step))

    effort = compiling(execution.scope.program)
    exits = visits(execution, steps, lambda step: bool(_tested(step)), has_nan, effort)
    for inner, loop in itertools.islice(exits, _EXITS):
        site = names.call_site(loop, inner.scope)
        for node in (loop.results[i] for i in _tested(loop)):
            if (path := _from_outside(inner, node, np.isnan(inner[node]), site)) is not None:
                yield Stall(Entry(inner, node, ()), path)


def as_warning(found: Finding) -> Finding:
    """The fault that stopped a solver, where that has left no trace in the result."""
    message = f"a solver stops before it has finished, and its result is finite: {found.message}"
    return dataclasses.replace(found, kind="stalled_solver", severity="warning", message=message)


def _tested(step: Step) -> list[int]:
    """The places of the floats in a `while_loop`'s carry that its condition depends on."""
    if step.primitive is not P.while_:
        return []
    if "tested" not in step.memo:
        used = compat.without_dead_code(step.params["cond_jaxpr"])[1][-len(step.results) :]
        step.memo["tested"] = [i for i, y in enumerate(step.results) if y.is_inexact and used[i]]
    return step.memo["tested"]


def _outermost_loops(
    execution: Execution, steps: Sequence[Step]
) -> Iterator[tuple[Execution, Step]]:
    for step in filter(can_enter, steps):
        if step.primitive is P.while_:
            yield execution, step
        elif not is_loop(step) and any(s.primitive is P.while_ for s in all_steps(*step.programs)):
            inner = next(execution.inside(step))
            yield from _outermost_loops(inner, inner.scope.program.steps)


def _rejected_often(execution: Execution, loop: Step) -> list[Entry] | None:
    """A solver creeps up to the edge of a domain, and its last steps are too small to cross it."""

    def makes_nan(_: Step, operands: Sequence[Any], results: Sequence[Any]) -> Any:
        return np.isnan(results[0]).any() and born(operands, results[0]).any()

    depth, found = len(execution.ancestry()), {}
    for inner, _ in visits(execution, [loop], can_fail, makes_nan, 2 * compiling(*loop.programs)):
        turn = inner.ancestry()[depth]
        if turn.turn not in found:
            found[turn.turn] = next(_rejections(turn), None)
        if len(paths := list(filter(None, found.values()))) == _REJECTIONS:
            return paths[-1]
    return None


def _rejections(turn: Execution) -> Iterator[list[Entry]]:
    """The trails of the NaNs and infinities in whose place an iteration hands on its old carry."""
    loop, program = turn.scope.caller, turn.scope.program
    assert loop is not None
    site = names.call_site(loop, turn.scope.parent)
    carry = (x for x in program.inputs if turn.source(x) in loop.layout.carry)
    for old, new in zip(carry, program.outputs, strict=False):
        for execution, step in _selects(turn, turn, new, set()) if new.is_inexact else ():
            before = np.asarray(turn[old])
            kept = np.asarray(execution[step.results[0]]) == before
            for case in step.operands[1:]:
                values = np.asarray(execution[case])
                dropped = kept & ~np.isfinite(values) & (values != before)
                # The user's own `where` is a mask, and no part of a solver.
                if dropped.any() and names.call_site(step, execution.scope) == site:
                    yield from filter(None, [_from_outside(execution, case, dropped, site)])


def _from_outside(execution: Execution, node: Node, bad: Any, site: Any) -> list[Entry] | None:
    """The trail of a bad entry, unless it is data, or a solver's own way to say "no limit"."""
    if not bad.any():
        return None
    path = list(trail(Entry(execution, node, sources.unravel(bad.argmax(), bad)), bad_source))
    is_users = path[-1].is_computed and names.call_site(path[-1].step, path[-1].scope) != site
    return path if is_users else None


def _selects(
    turn: Execution, execution: Execution, node: Node, seen: set[tuple[int, Node]]
) -> Iterator[tuple[Execution, Step]]:
    """The selects of one iteration, through which a whole array passes to become `node`."""
    if node.constant is not None or (execution.name, node) in seen:
        return
    seen.add((execution.name, node))
    step, caller = node.step, execution.scope.caller
    if step is None:
        if execution is not turn and execution.parent is not None and caller is not None:
            yield from _selects(
                turn, execution.parent, caller.operands[execution.source(node)], seen
            )
    elif step.primitive is P.select_n:
        yield execution, step
        for case in step.operands[1:]:
            yield from _selects(turn, execution, case, seen)
    elif step.record.kind is Kind.IDENTITY or step.primitive is P.convert_element_type:
        yield from _selects(turn, execution, step.operands[node.position], seen)
    elif can_enter(step) and not is_loop(step):
        inner = next(execution.inside(step))
        yield from _selects(turn, inner, inner.scope.program.outputs[node.position], seen)
