"""What the backward pass keeps, and which line computes it."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax

from jaxdiff._core import compat
from jaxdiff._core.analysis import Recursive
from jaxdiff._core.ir import Node, Program, Scope, Step, bind, evaluate, replaced
from jaxdiff._core.source import Location, locate
from jaxdiff._plan.activity import is_transparent
from jaxdiff._plan.modes import Arrays, Function
from jaxdiff._plan.result import Residual
from jaxdiff._plan.survey import Visit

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


def tally(scope: Scope, nodes: Sequence[Node]) -> Tally:
    """Adds up some values of a scope, each once."""
    total = Tally(Counter(), Counter())
    for node in dict.fromkeys(nodes):
        if hasattr(node.aval, "dtype"):
            origin = _origin(node, scope)
            total.nbytes[origin] += math.prod(node.shape) * node.aval.dtype.itemsize
            total.arrays[origin] += 1
    return total


def _origin(node: Node, scope: Scope) -> Origin:
    """Follows a value into the calls that return it, and out of those that only pass it on."""
    while True:
        step, caller = node.step, scope.caller
        if step is not None:
            if not is_transparent(step) or node.position < len(step.layout.carry):
                return locate(step, scope) or "library code"
            # The branches that do not compute a residual fill its place with a constant.
            programs = [body.program for body in step.layout.bodies]
            program = next(
                (p for p in programs if _is_computed(p.outputs[node.position])), programs[0]
            )
            node, scope = program.outputs[node.position], Scope(program, step, scope)
        elif caller is None or scope.parent is None:
            return node.position if node.constant is None else "constants"
        else:
            positions = caller.layout.bodies[0].positions
            if node.constant is not None or positions[node.position] in caller.layout.carry:
                return locate(None, scope) or "constants"
            node, scope = caller.operands[positions[node.position]], scope.parent


def _is_computed(node: Node) -> bool:
    operands = [node] if node.step is None else node.step.operands
    return any(x.constant is None for x in operands)


class _Kept(NamedTuple):
    """The residuals of a call: those that only it has, and the inputs and outputs among them."""

    own: Tally
    inputs: list[bool]
    outputs: list[bool]


def summed(root: Visit) -> Recursive[Tally | None]:
    """The residuals of a program with too many calls to trace, from one trace of each callee.

    Returns `None` if too much lies in a loop, branch or checkpoint, where they do not simply add.
    """
    known: dict[Visit, _Kept] = {}

    def measure(visit: Visit) -> Recursive[bool]:
        large = {step: call for step, call in visit.jits.items() if call.work > _SMALL_CALL}
        rest = visit.work - sum(call.work for call in large.values())
        if rest > _MOST_WORK + _SMALL_CALL * len(visit.scope.program.steps):
            return False
        for call in large.values():
            if call not in known and not (yield measure(call)):
                return False
        known[visit] = _measure(visit, {step: (c, known[c]) for step, c in large.items()}, root)
        return True

    return known[root].own if (yield measure(root)) else None


@jax.custom_vjp
def _linked(results: list[Any], operands: list[Any]) -> list[Any]:
    """Stands in for a call: makes `results` depend on `operands`, and keeps nothing."""
    return results


_linked.defvjp(lambda results, _: (results, None), lambda *_: (None, None))


def _measure(visit: Visit, large: dict[Step, tuple[Visit, _Kept]], root: Visit) -> _Kept:
    held: list[Any] = []

    def apply(step: Step, operands: Sequence[Any]) -> Sequence[Any]:
        if step not in large:
            return bind(step, operands)
        call, callee = large[step]
        values = list(map(compat.untraced, operands))
        results = bind(step, values)
        held.extend([*compress(values, callee.inputs), *compress(results, callee.outputs)])
        linked = _linked(
            list(compress(results, call.perturbed)), list(compress(operands, call.reads))
        )
        return replaced(results, call.perturbed, linked)

    def forward_pass(*inputs: Any) -> Any:
        def fun(*moving: Any) -> Any:
            outputs = evaluate(visit.scope.program, replaced(inputs, visit.active, moving), apply)
            return list(compress(outputs, visit.live)), outputs

        _, pullback, outputs = jax.vjp(fun, *compress(inputs, visit.active), has_aux=True)
        return outputs, held, jax.tree.leaves(pullback)

    scope = Scope(Program.trace(forward_pass, *(x.aval for x in visit.scope.program.inputs)))
    n = len(visit.live)
    program = scope.program
    inputs, outputs, nodes = program.inputs, program.outputs[:n], dict.fromkeys(program.outputs[n:])
    # The caller counts these, since it may keep them too.
    shared = set() if visit is root else {*inputs, *outputs}
    own = tally(scope, [node for node in nodes if node not in shared])
    for _, callee in large.values():
        own.nbytes.update(callee.own.nbytes)
        own.arrays.update(callee.own.arrays)
    return _Kept(own, [x in nodes for x in inputs], [y in nodes for y in outputs])
