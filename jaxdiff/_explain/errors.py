"""Finds the distinct faults behind a value and a gradient that are not finite."""

import dataclasses
import re
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np

from jaxdiff._core.compat import P
from jaxdiff._core.report import Finding
from jaxdiff._core.source import locate
from jaxdiff._explain import sources
from jaxdiff._explain.blame import COMPILED, Blame
from jaxdiff._explain.execution import Entry, Execution, is_finite
from jaxdiff._explain.loops import INF, NAN, grade
from jaxdiff._explain.loss import Loss, is_long
from jaxdiff._explain.trail import bad_source, trail

# How many trails are followed from each leaf, in search of further faults.
_TRAILS = 8


def errors(loss: Loss) -> tuple[list[Finding], list[Any]]:
    """The faults, those of the value first; and the value and the gradients.

    Rounding and simplification can make or remove a NaN, so the program must be sound both one
    step at a time, as an eager `jax.grad` runs it, and compiled.
    """
    outputs = loss.gradient.program.outputs
    execution = Execution(loss.gradient, loss.operands)
    results = [execution[node] for node in outputs]
    if not all(map(is_finite, results)):
        return _faults(loss, execution), results
    if is_long(loss.gradient):
        return [], results
    del execution
    results = loss.runner(loss.gradient)(*loss.operands)
    if all(map(is_finite, results)):
        return [], results
    loss.fails_only_compiled = True
    found = _faults(loss, Execution(loss.gradient, loss.operands, fused=True))
    bad = [not is_finite(x) for x in results[1:]]
    leaves = tuple(compress(compress(loss.paths, loss.moving), bad))
    return found or [COMPILED.finding(leaves=leaves)], results


def _faults(loss: Loss, execution: Execution) -> list[Finding]:
    search = _Search(loss)
    spoilt: dict[Hashable, list[str]] = defaultdict(list)
    names = [None, *compress(loss.paths, loss.moving)]
    for name, node in zip(names, execution.scope.program.outputs, strict=False):
        pending, faults = deque(_bad_entries(execution, node)), set()
        for _ in range(_TRAILS):
            if pending:
                fault, forks = search.follow(pending.popleft(), in_value=name is None)
                faults.add(fault)
                pending += forks
        for fault in faults:
            spoilt[fault] += [name] if name else []
    return [dataclasses.replace(f, leaves=tuple(spoilt[key])) for key, f in search.found.items()]


class _Search:
    """Trails merge, and each is walked only until it meets an earlier one."""

    def __init__(self, loss: Loss) -> None:
        self.found: dict[Hashable, Finding] = {}
        self._loss, self._blame = loss, Blame(loss)
        self._ends: dict[Hashable, tuple[Hashable, tuple[Entry, ...]]] = {}
        self._faults: dict[Hashable, Hashable] = {}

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
