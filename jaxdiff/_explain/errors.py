"""Finds the distinct faults behind a value and a gradient that are not finite."""

import dataclasses
import functools
import itertools
import re
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np

from jaxdiff._core import compat
from jaxdiff._core.compat import P
from jaxdiff._core.ir import Node, Program, Step, all_steps
from jaxdiff._core.report import Finding, Report
from jaxdiff._core.source import locate
from jaxdiff._explain import names, sources
from jaxdiff._explain.blame import COMPILED, Blame, is_users_filler, noting
from jaxdiff._explain.execution import Entry, Execution, is_finite
from jaxdiff._explain.failures import Stall, as_warning, failed_checks, stalls
from jaxdiff._explain.guards import failing
from jaxdiff._explain.interpreter import compiled, eager
from jaxdiff._explain.loops import INF, NAN, grade
from jaxdiff._explain.loss import Loss
from jaxdiff._explain.origins import in_backward
from jaxdiff._explain.trail import bad_source, trail

# How many trails are followed from each leaf, in search of further faults.
_TRAILS = 8
_SAMPLE = 64
_SECOND_ORDER = "It spoils only the second derivative."
_CALLBACKS = ("io_callback", "pure_callback")


def errors(loss: Loss) -> tuple[list[Finding], list[Any]]:
    """The faults, those of the value first; and the value and the gradients.

    Rounding and simplification can make or remove a NaN, so the program must be sound in three
    ways: one step at a time, compiled as a whole, and with its calls on constants compiled alone.
    """
    try:
        return _errors(loss)
    except Exception:
        if not (spent := {g: text for g, text in loss.rewriter.raised.items() if g.is_spent}):
            raise
        return failed_checks(Execution(loss.gradient, loss.operands), spent), [np.nan] * loss.count


def _errors(loss: Loss) -> tuple[list[Finding], list[Any]]:
    program, log = loss.gradient.program, loss.rewriter.raised

    def is_sound(results: Sequence[Any]) -> bool:
        return all(map(is_finite, results)) and not failing(program, log)

    execution = Execution(loss.gradient, loss.operands)
    values = [execution[node] for node in program.outputs[: loss.count]]
    # Past a failed check there is no gradient. It is consulted only for want of another clue.
    if failing(program, log):
        found = _faults(loss, execution, program.outputs[: loss.count])
        if found[0].kind != "failed_check":
            return found, values
    execution.finish()
    results = [execution[node] for node in program.outputs]
    found = _faults(loss, execution, program.outputs)
    is_meant = loss.mode == "step" and not all(map(is_finite, results))
    if not Report(found).ok or is_meant:
        return found, results
    del execution
    log.clear()
    results = compiled(program)(*loss.operands)
    if not is_sound(results):
        execution, loss.runner = Execution(loss.gradient, loss.operands, fused=True), compiled
    elif alone := _calls_on_constants(program):
        execution = Execution(loss.gradient, loss.operands, alone=alone)
        if is_sound(outputs := [execution[node] for node in program.outputs]):
            return found, results
        results, loss.runner = outputs, eager
    else:
        return found, results
    found = _faults(loss, execution, program.outputs)
    bad = [not is_finite(x) for x in results]
    lost = _spoiling(loss, COMPILED.finding(), list(compress(loss.labels, bad)))
    return [*found, lost] if Report(found).ok else found, results


def _calls_on_constants(program: Program) -> set[Step]:
    """The calls, branches and loops that may round in a way of their own under an eager `jax.grad`.

    That compiles each by itself, and hands it constants at run time. Compiled as a whole, the
    program has them folded in, and with them goes the rounding that can take 1 - t / 300 below 0.
    """
    varying, found = set(program.inputs), set()
    for step in program.steps:
        changing = (*step.layout.carry, *step.layout.rows)
        given = (x for i, x in enumerate(step.operands) if i not in changing)
        inner = (s for s in all_steps(*step.programs) if s.primitive in (P.mul, P.div))
        if not varying.issuperset(given) and any(s.results[0].is_inexact for s in inner):
            found.add(step)
        if not varying.isdisjoint(step.operands):
            varying.update(step.results)
    # The constant of a backward pass is mostly its first cotangent, 1.
    return set() if all(compat.is_backward(step.source_info) for step in found) else found


def _spoiling(loss: Loss, found: Finding, labels: Sequence[str | None]) -> Finding:
    paths = tuple(dict.fromkeys(filter(None, labels)))
    return dataclasses.replace(found, **{"leaves" if loss.is_scalar else "outputs": paths})  # type: ignore[arg-type]


def _faults(loss: Loss, execution: Execution, outputs: Sequence[Node]) -> list[Finding]:
    choose = _new_entries if loss.mode == "step" else _bad_entries
    starts = [list(choose(execution, node)) for node in outputs]
    checks = failed_checks(execution, loss.rewriter.raised)
    search = _Search(loss)
    failed = {(f.file, f.line) for f in checks} | _filling_lines(starts[: loss.count])
    for stall in stalls(execution, execution.done(), failed):
        search.add_stall(stall)
    if not any(starts) and not checks:
        return list(map(as_warning, search.found.values()))
    spoilt: dict[Hashable, list[str | None]] = defaultdict(list)
    second = loss.count + sum(loss.moving) if loss.mode == "hessian" else len(starts)
    for i, (name, entries) in enumerate(zip(loss.labels, starts, strict=False)):
        pending, faults, known = deque(entries), set(), set(search.found)
        for _ in range(_TRAILS):
            if pending:
                fault, forks = search.follow(pending.popleft(), in_value=i < loss.count)
                faults.add(fault)
                pending += forks
        for fault in faults:
            spoilt[fault].append(name)
            if i >= second and fault not in known:
                search.found[fault] = noting(search.found[fault], _SECOND_ORDER)
    found = [_spoiling(loss, f, spoilt[key]) for key, f in search.found.items()]
    # A callback that raised has answered with NaN.
    return [f for f in found if not checks or f.operation not in _CALLBACKS] + checks


def _new_entries(execution: Execution, node: Node) -> list[Entry]:
    """Some bad entries that are no padding or the like, from a sample of all."""
    array = np.asarray(execution[node])
    flats = np.flatnonzero(~np.isfinite(array))
    spread = (sources.unravel(i, array) for i in flats[:: 1 + len(flats) // _SAMPLE])
    sample = (*_bad_entries(execution, node), *(Entry(execution, node, at) for at in spread))
    return list(itertools.islice(itertools.filterfalse(_is_passed_on, dict.fromkeys(sample)), 3))


def _is_passed_on(entry: Entry) -> bool:
    """Whether a bad entry was given or written out, and no arithmetic has made use of it."""
    *links, origin = trail(entry, bad_source)
    is_logarithm = entry.value == origin.value == -np.inf
    shifts = (P.add, P.sub) * bool(is_logarithm) + (P.reduce_max, P.reduce_min)
    shifts += (P.neg, *(P.mul, P.div) * bool(is_logarithm)) * origin.is_constant
    if is_logarithm and origin.primitive is P.shard_map:
        return True  # Nothing can be seen of it, and it is most likely a mask.
    if origin.is_computed or not all(
        link.grade == entry.grade
        and (link.record.moves or link.record.picks or link.primitive in shifts)
        for link in links
    ):
        return False
    if not origin.is_constant or not links:
        return True
    # A library fills in a NaN where it has failed, and a density an infinity.
    function = names.called(links[-1].step, links[-1].scope) or ""
    return is_users_filler(links[-1]) if entry.grade == NAN else "scipy.stats" not in function


def _filling_lines(values: Sequence[Sequence[Entry]]) -> set[tuple[Any, ...]]:
    """The lines that gave the value a constant NaN or infinity, as a solver does if it fails."""
    paths = (list(trail(entry, bad_source)) for entries in values for entry in entries)
    readers = (path[-2] for path in paths if path[1:] and path[-1].is_constant)
    return {line[:2] for x in readers if (line := locate(x.step, x.scope)) is not None}


class _Search:
    """Trails merge, and each is walked only until it meets an earlier one."""

    def __init__(self, loss: Loss) -> None:
        self.found: dict[Hashable, Finding] = {}
        self._loss = loss
        self._stalled: dict[Any, Hashable] = {}
        self._ends: dict[Hashable, tuple[Hashable, tuple[Entry, ...]]] = {}
        self._faults: dict[Hashable, Hashable] = {}

    @functools.cached_property
    def _blame(self) -> Blame:
        return Blame(self._loss)

    def add_stall(self, stall: Stall) -> None:
        if not self._blame.is_solver(stall.loop):
            return
        if in_backward(stall.loop):
            finding = self._blame.finding(stall.path, in_value=False)
        else:
            finding, self._loss.gives_up = self._blame.of_stall(stall.path), True
        fault = finding.file, finding.line
        self.found.setdefault(fault, finding)
        self._faults[_origin(self._loss, stall.path)] = fault
        self._stalled[names.call_site(stall.loop.step, stall.loop.scope)] = fault

    def follow(self, start: Entry, *, in_value: bool) -> tuple[Hashable, tuple[Entry, ...]]:
        """The key in `found` of an entry's fault, and bad terms on the way that were passed by."""
        path = []
        for link in trail(start, bad_source):
            if _key(link) in self._ends:
                fault, forks = self._ends[_key(link)]
                break
            path.append(link)
        else:
            fault, forks = self._diagnose(path, in_value), ()
        for link in reversed(path):
            forks = (*_other_terms(link), *forks)[:_TRAILS]
            self._ends[_key(link)] = fault, forks
        return fault, forks

    def _diagnose(self, path: list[Entry], in_value: bool) -> Hashable:
        origin = _origin(self._loss, path)
        # What a solver makes of its unfinished state is no fault of its own.
        made = next((link for link in path[:-3:-1] if link.is_computed), None)
        is_own = made is not None and (made is path[-1] or path[-1].is_constant)
        if made and is_own and (site := names.call_site(made.step, made.scope)) in self._stalled:
            return self._stalled[site]
        if origin not in self._faults:
            finding = self._blame.finding(path, in_value=in_value)
            # One line often fails twice over, in its value and in its derivative.
            fault = (finding.file, finding.line) if finding.path is None else origin
            self._faults[origin] = fault
            self.found.setdefault(fault, finding)
        return self._faults[origin]


def _other_terms(entry: Entry) -> list[Entry]:
    """The second NaN of a sum of two. In a loop it would be the same fault, a step later."""
    if entry.primitive not in (P.add, P.add_any) or entry.execution.rows():
        return []
    terms = sources.operands(entry)
    if any(term.grade != NAN for term in terms):
        return []
    taken = bad_source(entry)
    return [term for term in terms if taken is not None and term.node is not taken.node]


def _bad_entries(execution: Execution, node: Any) -> Iterator[Entry]:
    """The first NaN, the first infinity and the last of either: they may have different causes."""
    array = np.asarray(execution[node])
    if not is_finite(array):
        grades = grade(array).reshape(-1)
        chosen = [np.flatnonzero(grades == wanted)[:1] for wanted in (NAN, INF)]
        for flat in dict.fromkeys(np.concatenate([*chosen, np.flatnonzero(grades >= INF)[-1:]])):
            yield Entry(execution, node, sources.unravel(flat, array))


def _key(entry: Entry) -> Hashable:
    return entry.execution.name, entry.node, entry.at


def _origin(loss: Loss, path: Sequence[Entry]) -> Hashable:
    """Equal for trails that need no second diagnosis: one line and op, or one argument."""
    last = path[-1]
    if not last.is_computed and not last.is_constant:
        return re.split(r"[\[.]", loss.paths[last.node.position])[0], last.grade
    last = last if last.is_computed or len(path) == 1 else path[-2]
    return locate(last.node.step, last.scope), last.primitive
