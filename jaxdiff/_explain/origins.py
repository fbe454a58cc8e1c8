"""Finds the operation of the loss that a piece of its gradient's program was derived from."""

import functools
from collections.abc import Iterator

import numpy as np
from jax.extend import core

from jaxdiff._core.compat import is_backward
from jaxdiff._core.walk import Scope, scopes, subjaxprs
from jaxdiff._explain.frames import CALLS, LOOPS, Entry, Frame, aval
from jaxdiff._explain.program import Program

SPECTRAL = ("eig", "eigh", "svd")
NESTING = (*CALLS, *LOOPS, "cond")

# Ops whose value can be finite where their slope is not.
_STEEP = (*SPECTRAL, "acos", "acosh", "asin", "atan2", "cbrt", "log", "pow", "sqrt")


class Origins:
    """The loss's own execution, run only as far as it is asked for."""

    def __init__(self, program: Program) -> None:
        self._originals = program.rewriter.originals
        self._moving = program.moving
        self._forward = Frame(program.forward, program.operands)

    def site(self, entry: Entry) -> tuple[Frame, core.JaxprEqn] | None:
        """The equation of the loss behind an entry of the gradient, in the same iteration."""
        originals: list[core.JaxprEqn] = []
        rows: dict[int, int] = {}
        for outer, caller in zip(entry.frame.ancestry()[1:], entry.frame.callers(), strict=True):
            originals += self._originals(caller)
            if outer.loop is not None and originals:
                rows.setdefault(id(originals[-1]), outer.loop.row(outer.step))
        site, inner = None, self._forward
        for eqn in self._completed([*originals, *self._originals(entry.equation)]):
            if site is not None and inner is site[0]:
                frame, call = site
                if call.primitive.name not in NESTING:
                    break
                # What JAX has moved out of a loop is the same in every iteration.
                in_loop = call.primitive.name in LOOPS and id(call) in rows
                step = frame.loop_of(call).row(rows[id(call)]) if in_loop else 0
                inner = next(frame.inside(call, step))
            if eqn.outvars and Entry(inner, eqn.outvars[0], ()).eqn is eqn:
                site = inner, eqn
        return site

    def _completed(self, originals: list[core.JaxprEqn]) -> Iterator[core.JaxprEqn]:
        """Puts back the loops around an equation that JAX has moved out of them."""
        entered = {id(self._forward.scope.jaxpr)}
        for eqn in originals:
            chain = [eqn]
            while (home := self._homes.get(id(chain[-1]))) is not None and home[0] not in entered:
                chain.append(home[1])
            for outer in reversed(chain):
                entered.update(id(Scope.of(inner).jaxpr) for inner in subjaxprs(outer))
                yield outer

    @functools.cached_property
    def _homes(self) -> dict[int, tuple[int, core.JaxprEqn]]:
        """For each nested equation, its jaxpr and an equation that holds that."""
        return {
            id(eqn): (id(scope.jaxpr), scope.caller)
            for scope in scopes(self._forward.scope)
            if scope.caller is not None
            for eqn in scope.jaxpr.eqns
        }

    def entry(self, path: list[Entry], frame: Frame, eqn: core.JaxprEqn) -> Entry:
        """The entry of `eqn`'s result that a trail began at."""
        origin = path[-1]
        var = next((v for v in eqn.outvars if v.aval == origin.atom.aval), eqn.outvars[0])
        shape = aval(var).shape
        for step in reversed(path):
            if not any(other is eqn for other in self._originals(step.equation)):
                break
            if step.atom.aval.shape == shape:
                return Entry(frame, var, step.at)
        at = origin.at if len(origin.at) == len(shape) else (0,) * len(shape)
        return Entry(frame, var, tuple(i if i < n else 0 for i, n in zip(at, shape, strict=True)))

    def together(self, a: Entry, b: Entry) -> bool:
        """Whether two entries were derived from one equation of the loss."""
        first, second = (list(map(id, self._originals(x.equation)[-1:])) for x in (a, b))
        return first == second

    def is_mask(self, entry: Entry) -> bool:
        """Whether an entry belongs to given data that holds only ones and zeros."""
        position = entry.position
        if entry.eqn is not None or (position is not None and self._moving[position[1]]):
            return False
        values = np.asarray(entry.frame[entry.atom])
        return bool(np.any(values == 1) and np.all((values == 0) | (values == 1)))

    def is_derived(self, entry: Entry) -> bool:
        """Whether an entry is part of a derivative, and no value of the loss's own."""
        originals = self._originals(entry.equation)[-1:]
        return in_backward(entry) or any(e.primitive.name != entry.op for e in originals)


def in_backward(entry: Entry) -> bool:
    """Whether an entry lies in a backward pass: the gradient's, or one that the loss takes."""
    return any(map(is_backward, [entry.equation, *entry.frame.callers()]))


def steep_twin(entry: Entry) -> Entry | None:
    """The op whose derivative this is, where the loss itself contains a derivative."""
    eqn = entry.equation
    if not any("jvp(" in str(e.source_info.name_stack) for e in (eqn, *entry.frame.callers())):
        return None
    for other in entry.frame.scope.jaxpr.eqns[: entry.frame.positions[entry.atom][0]]:
        same = other.source_info.traceback is eqn.source_info.traceback
        if same and other.primitive.name in _STEEP:
            var = other.outvars[0]
            at = entry.at if aval(var).shape == entry.atom.aval.shape else (0,) * aval(var).ndim
            return Entry(entry.frame, var, at)
    return None
