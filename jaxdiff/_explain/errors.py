"""Finds the distinct faults behind a value and a gradient that are not finite."""

import dataclasses
import re
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np

from jaxdiff._core.report import Finding
from jaxdiff._core.source import locate
from jaxdiff._explain import sources
from jaxdiff._explain.blame import COMPILED, Blame
from jaxdiff._explain.frames import Entry, Frame, is_finite
from jaxdiff._explain.loops import INF, NAN, grade
from jaxdiff._explain.program import Program, is_long
from jaxdiff._explain.trail import bad_source, trail

# How many trails are followed from each leaf, in search of further faults.
_TRAILS = 8


def errors(program: Program) -> tuple[list[Finding], list[Any]]:
    """The faults, those of the value first; and the value and the gradients.

    Rounding and simplification can make or remove a NaN, so the program must be sound both one
    equation at a time, as an eager `jax.grad` runs it, and compiled.
    """
    outputs = program.gradient.jaxpr.outvars
    frame = Frame(program.gradient, program.operands)
    results = [frame[var] for var in outputs]
    if not all(map(is_finite, results)):
        return _faults(program, frame), results
    if is_long(program.gradient):
        return [], results
    del frame
    results = program.runner(program.gradient)(*program.operands)
    if all(map(is_finite, results)):
        return [], results
    program.fails_only_compiled = True
    found = _faults(program, Frame(program.gradient, program.operands, fused=True))
    bad = [not is_finite(x) for x in results[1:]]
    leaves = tuple(compress(compress(program.paths, program.moving), bad))
    return found or [COMPILED.finding(leaves=leaves)], results


def _faults(program: Program, frame: Frame) -> list[Finding]:
    search = _Search(program)
    spoilt: dict[Hashable, list[str]] = defaultdict(list)
    names = [None, *compress(program.paths, program.moving)]
    for name, var in zip(names, frame.scope.jaxpr.outvars, strict=False):
        pending, faults = deque(_bad_entries(frame, var)), set()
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

    def __init__(self, program: Program) -> None:
        self.found: dict[Hashable, Finding] = {}
        self._program, self._blame = program, Blame(program)
        self._ends: dict[Hashable, tuple[Hashable, tuple[Entry, ...]]] = {}
        self._faults: dict[Hashable, Hashable] = {}

    def follow(self, start: Entry, *, in_value: bool) -> tuple[Hashable, tuple[Entry, ...]]:
        """The key in `found` of an entry's fault, and bad terms on the way that were passed by."""
        path = []
        for step in trail(start, bad_source):
            if _key(step) in self._ends:
                fault, forks = self._ends[_key(step)]
                break
            path.append(step)
        else:
            fault, forks = self._diagnose(path, in_value), ()
        for step in reversed(path):
            forks = (*_other_terms(step), *forks)[:_TRAILS]
            self._ends[_key(step)] = fault, forks
        return fault, forks

    def _diagnose(self, path: list[Entry], in_value: bool) -> Hashable:
        origin = _origin(self._program, path)
        if origin not in self._faults:
            finding = self._blame.finding(path, in_value=in_value)
            # One line often fails twice over, in its value and in its derivative.
            fault = (finding.file, finding.line) if finding.path is None else origin
            self._faults[origin] = fault
            self.found.setdefault(fault, finding)
        return self._faults[origin]


def _other_terms(entry: Entry) -> list[Entry]:
    """The second NaN of a sum of two. In a loop it would be the same fault, a step later."""
    if entry.op not in ("add", "add_any") or entry.frame.rows():
        return []
    terms = sources.operands(entry)
    if any(term.grade != NAN for term in terms):
        return []
    taken = bad_source(entry)
    return [term for term in terms if taken is not None and term.atom is not taken.atom]


def _bad_entries(frame: Frame, var: Any) -> Iterator[Entry]:
    """The first NaN, the first infinity and the last of either: they may have different causes."""
    array = np.asarray(frame[var])
    if not is_finite(array):
        grades = grade(array).reshape(-1)
        chosen = [np.flatnonzero(grades == wanted)[:1] for wanted in (NAN, INF)]
        for flat in dict.fromkeys(np.concatenate([*chosen, np.flatnonzero(grades >= INF)[-1:]])):
            yield Entry(frame, var, sources.unravel(flat, array))


def _key(entry: Entry) -> Hashable:
    return entry.frame.name, id(entry.atom), entry.at


def _origin(program: Program, path: Sequence[Entry]) -> Hashable:
    """Equal for trails that need no second diagnosis: one line and op, or one argument."""
    last = path[-1]
    if last.eqn is None and last.position is not None and last.frame.parent is None:
        return re.split(r"[\[.]", program.paths[last.position[1]])[0], last.grade
    last = last if last.eqn is not None or len(path) == 1 else path[-2]
    return locate(last.eqn, last.frame.scope), last.eqn and last.eqn.primitive
