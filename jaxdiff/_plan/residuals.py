"""What the backward pass keeps, and which line computes it."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
from jax.extend import core

from jaxdiff._core import compat
from jaxdiff._core.evaluate import bind, evaluate
from jaxdiff._core.source import Location, locate
from jaxdiff._core.walk import Scope
from jaxdiff._plan.bodies import Bodies, bodies
from jaxdiff._plan.modes import Arrays, Function
from jaxdiff._plan.result import Residual
from jaxdiff._plan.steps import Steps
from jaxdiff._plan.survey import Visit
from jaxdiff._rule.traced import replaced

# A line, the position of an input, or the name of a source that has neither.
Origin = Location | int | str

# In a program too large to trace whole, calls with more work than this are summed, not traced.
_SMALL_CALL = 64
_MOST_WORK = 100_000


class Tally(NamedTuple):
    """How many bytes and arrays come from each origin."""

    nbytes: Counter[Origin]
    arrays: Counter[Origin]

    def rows(self, argument_names: Sequence[str]) -> tuple[Residual, ...]:
        """The table of a plan: a row for each line and argument, the largest first."""
        totals: dict[tuple[Any, ...], list[int]] = {}
        for origin, arrays in self.arrays.items():
            if isinstance(origin, Location):
                row: tuple[Any, ...] = origin.text or origin.function, origin.file, origin.line
            else:
                text = origin if isinstance(origin, str) else f"argument {argument_names[origin]}"
                row = text, None, None
            total = totals.setdefault(row, [0, 0])
            total[0] += self.nbytes[origin]
            total[1] += arrays
        rows = [Residual(nbytes, arrays, *row) for row, (nbytes, arrays) in totals.items()]
        return tuple(sorted(rows, key=lambda row: -row.nbytes))


def kept(fun: Function, primals: Arrays) -> list[Any]:
    """The results of `jax.vjp`, then its residuals. Raises what either of its passes would."""
    outputs, pullback = jax.vjp(fun, *primals)
    pullback(outputs)
    return [*outputs, *jax.tree.leaves(pullback)]


def tally(scope: Scope, atoms: Sequence[Any]) -> Tally:
    """Adds up some values of a scope, each once."""
    total, origins = Tally(Counter(), Counter()), _Origins()
    for atom in {id(atom): atom for atom in atoms}.values():
        if hasattr(atom.aval, "dtype"):
            origin = origins.of(atom, scope)
            total.nbytes[origin] += math.prod(atom.aval.shape) * atom.aval.dtype.itemsize
            total.arrays[origin] += 1
    return total


class _Origins:
    """Finds where values come from. It reads each call once, as one may return thousands."""

    def __init__(self) -> None:
        self._makers: dict[int, dict[core.Var, Any]] = {}
        self._bodies: dict[tuple[int, Scope], Bodies | None] = {}

    def of(self, atom: Any, scope: Scope) -> Origin:
        """Follows a value into the calls that return it, and out of those that only pass it on."""
        while True:
            maker = self._maker(atom, scope)
            caller, parent = scope.caller, scope.parent
            if isinstance(maker, tuple):
                eqn, index = maker
                inner = self._inside(eqn, scope)
                if inner is None or index < len(inner.carried):
                    return locate(eqn, scope) or "library code"
                # The branches that do not compute a residual fill its place with a constant.
                real = (s for s in inner.scopes if self._is_computed(s.jaxpr.outvars[index], s))
                scope = next(real, inner.scopes[0])
                atom = scope.jaxpr.outvars[index]
            elif caller is None or parent is None:
                return "constants" if maker is None else maker
            else:
                outer = self._inside(caller, parent)
                if maker is None or outer is None or maker in outer.carried:
                    return locate(None, scope) or "constants"
                atom, scope = caller.invars[outer.skipped + maker], parent

    def _inside(self, eqn: core.JaxprEqn, scope: Scope) -> Bodies | None:
        if (key := (id(eqn), scope)) not in self._bodies:
            self._bodies[key] = bodies(eqn, scope)
        return self._bodies[key]

    def _maker(self, atom: Any, scope: Scope) -> Any:
        """An input's position, a result's equation and position, or `None` for a constant."""
        jaxpr = scope.jaxpr
        if id(jaxpr) not in self._makers:
            self._makers[id(jaxpr)] = {
                **{x: i for i, x in enumerate(jaxpr.invars)},
                **{y: (eqn, i) for eqn in jaxpr.eqns for i, y in enumerate(eqn.outvars)},
            }
        return None if isinstance(atom, core.Literal) else self._makers[id(jaxpr)].get(atom)

    def _is_computed(self, atom: Any, scope: Scope) -> bool:
        maker = self._maker(atom, scope)
        if isinstance(maker, tuple):
            return not all(isinstance(x, core.Literal) for x in maker[0].invars)
        return maker is not None


class _Kept(NamedTuple):
    """The residuals of a call: those that only it has, and the inputs and outputs among them."""

    own: Tally
    inputs: list[bool]
    outputs: list[bool]


def summed(root: Visit) -> Steps[Tally | None]:
    """The residuals of a program with too many calls to trace, from one trace of each callee.

    Returns `None` if too much lies in a loop, branch or checkpoint, where they do not simply add.
    """
    known: dict[Visit, _Kept] = {}

    def measure(visit: Visit) -> Steps[bool]:
        large = {eqn: call for eqn, call in visit.jits.items() if call.work > _SMALL_CALL}
        rest = visit.work - sum(call.work for call in large.values())
        if rest > _MOST_WORK + _SMALL_CALL * len(visit.scope.jaxpr.eqns):
            return False
        for call in large.values():
            if call not in known and not (yield measure(call)):
                return False
        known[visit] = _measure(visit, {eqn: (c, known[c]) for eqn, c in large.items()}, root)
        return True

    return known[root].own if (yield measure(root)) else None


@jax.custom_vjp
def _linked(results: list[Any], operands: list[Any]) -> list[Any]:
    """Stands in for a call: makes `results` depend on `operands`, and keeps nothing."""
    return results


_linked.defvjp(lambda results, _: (results, None), lambda *_: (None, None))


def _measure(visit: Visit, large: dict[int, tuple[Visit, _Kept]], root: Visit) -> _Kept:
    held: list[Any] = []

    def apply(eqn: core.JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
        if id(eqn) not in large:
            return bind(eqn, operands)
        call, callee = large[id(eqn)]
        values = list(map(compat.untraced, operands))
        results = bind(eqn, values)
        held.extend([*compress(values, callee.inputs), *compress(results, callee.outputs)])
        linked = _linked(
            list(compress(results, call.perturbed)), list(compress(operands, call.reads))
        )
        return replaced(results, call.perturbed, linked)

    def forward_pass(*inputs: Any) -> Any:
        def fun(*moving: Any) -> Any:
            outputs = evaluate(visit.scope, replaced(inputs, visit.active, moving), apply)
            return list(compress(outputs, visit.live)), outputs

        _, pullback, outputs = jax.vjp(fun, *compress(inputs, visit.active), has_aux=True)
        return outputs, held, jax.tree.leaves(pullback)

    scope = Scope.of(jax.make_jaxpr(forward_pass)(*(x.aval for x in visit.scope.jaxpr.invars)))
    n = len(visit.live)
    inputs, outputs, atoms = scope.jaxpr.invars, scope.jaxpr.outvars[:n], scope.jaxpr.outvars[n:]
    # The caller counts these, since it may keep them too.
    shared = set() if visit is root else set(map(id, [*inputs, *outputs]))
    own = tally(scope, [atom for atom in atoms if id(atom) not in shared])
    for _, callee in large.values():
        own.nbytes.update(callee.own.nbytes)
        own.arrays.update(callee.own.arrays)
    ids = set(map(id, atoms))
    return _Kept(own, [id(x) in ids for x in inputs], [id(y) in ids for y in outputs])
