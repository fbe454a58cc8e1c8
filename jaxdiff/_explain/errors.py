"""Finds the distinct faults behind a value and a gradient that are not finite."""

import dataclasses
import re
from collections.abc import Hashable, Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np

from jaxdiff._explain import sources
from jaxdiff._explain.blame import COMPILED, Blame
from jaxdiff._explain.frames import Entry, Frame, is_finite
from jaxdiff._explain.loops import INF, NAN, grade
from jaxdiff._explain.program import Program, is_long
from jaxdiff._explain.trail import bad_source, trail
from jaxdiff._jaxpr.report import Finding
from jaxdiff._jaxpr.source import locate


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
    results = program.run(program.gradient)
    if all(map(is_finite, results)):
        return [], results
    found = _faults(program, Frame(program.gradient, program.operands, fused=True))
    bad = [not is_finite(x) for x in results[1:]]
    leaves = tuple(compress(compress(program.paths, program.moving), bad))
    return found or [COMPILED.finding(leaves=leaves)], results


def _faults(program: Program, frame: Frame) -> list[Finding]:
    blame = Blame(program)
    ends: dict[Hashable, Hashable] = {}  # Trails merge, and each is walked only as far as that.
    found: dict[Hashable, Finding] = {}
    spoilt: dict[Hashable, dict[str, None]] = {}
    merged: dict[Hashable, Hashable] = {}
    names = [None, *compress(program.paths, program.moving)]
    for name, var in zip(names, frame.scope.jaxpr.outvars, strict=False):
        for start in _bad_entries(frame, var):
            path, origin = [], None
            for step in trail(start, bad_source):
                if (origin := ends.get(_key(step))) is not None:
                    break
                path.append(step)
            if origin is None and (origin := _origin(program, path)) not in merged:
                finding = blame.finding(path, in_value=name is None)
                # One line often fails twice over, in its value and in its derivative.
                same = (finding.file, finding.line) if finding.path is None else origin
                merged[origin] = same
                found.setdefault(same, finding)
            ends.update(dict.fromkeys(map(_key, path), origin))
            if name is not None:
                spoilt.setdefault(merged[origin], {})[name] = None
    return [dataclasses.replace(f, leaves=tuple(spoilt.get(k, ()))) for k, f in found.items()]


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
        return re.split(r"[\[.]", program.paths[last.position[1]])[0]
    last = last if last.eqn is not None or len(path) == 1 else path[-2]
    return locate(last.eqn, last.frame.scope), last.eqn and last.eqn.primitive
