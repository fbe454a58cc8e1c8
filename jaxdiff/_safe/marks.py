"""Steps that change no value but tell a frame what to discard, and how they get into a program."""

from collections.abc import Callable
from typing import Any

from jax import lax
from jax.extend.core import Primitive

from jaxdiff._core import control
from jaxdiff._core.flat import Builder
from jaxdiff._core.ir import Control, Node, Program, Step, all_steps
from jaxdiff._core.primitives import RECORDS, Kind, Linear, Record, entrywise
from jaxdiff._safe.cuts import reroute

# These exist only in flat programs. JAX never has to run or transform one.
weight_p = Primitive("jaxdiff_weight")
hold_p = Primitive("jaxdiff_hold")
MARKS = (weight_p, hold_p)

for _mark in MARKS:
    _mark.def_abstract_eval(lambda x, *_: x)
RECORDS[weight_p] = Record(Kind.ENTRYWISE, entrywise, Linear.ALL, moves=True)
RECORDS[hold_p] = Record(Kind.ENTRYWISE, entrywise, Linear.ALL, picks=True)


def weight(x: Any) -> Any:
    """Returns `x`, as a factor that discards the other where it is zero and inactive."""
    return weight_p.bind(x)


def hold(x: Any, where: Any, *causes: Any) -> Any:
    """Returns `x`, as a constant at those entries of `where` at which no cause is active."""
    return hold_p.bind(x, where, *causes)


def no_weight(zero: Any) -> Any:
    """Returns `zero`, as a factor that discards nothing, even in a function repaired again."""
    return reroute(zero, zero)


def times_zero(x: Any) -> Any:
    """Zero with zero derivatives, unless `x` or its own derivatives are not finite."""
    return lax.mul(x, no_weight(lax.full_like(x, 0, shape=())))


def is_open(step: Step) -> bool:
    """Whether a step has flat bodies of its own, whose derivatives are the step's."""
    return isinstance(step.control, control.Call | control.Cond | control.Loop)


def equations(program: Program) -> set[int]:
    """The ids of a program's equations, which tell its own steps from those that a repair adds."""
    return {id(step.eqn) for step in all_steps(program)}


class _Editor(Builder):
    def keep(self, step: Step) -> None:
        """Adds a step itself, so that what is known of its results still holds."""
        self._steps.append(step)


def edit(
    program: Program,
    before: Callable[[Builder, Step], None] = lambda builder, step: None,
    after: Callable[[Builder, Node], Node] = lambda builder, node: node,
) -> bool:
    """Adds steps to a flat program and to those in it. Returns whether it added any.

    Args:
        program: The program.
        before: May give a step other operands.
        after: Returns the node that takes the place of an input or a result.
    """
    builder = _Editor()
    successors = {node: after(builder, node) for node in program.inputs}
    is_changed = False
    for step in program.steps:
        step.operands[:] = [successors.get(x, x) for x in step.operands]
        if is_open(step):
            with step.adapter(Control).inside(step):
                changes = [edit(body.program, before, after) for body in step.layout.bodies]
            step.is_altered |= any(changes)
            is_changed |= any(changes)
        before(builder, step)
        builder.keep(step)
        successors.update((y, after(builder, y)) for y in step.results)
    flat = builder.finish([], [])
    if not is_changed and len(flat.steps) == len(program.steps):
        return False
    program.steps, program.outputs = flat.steps, [successors.get(y, y) for y in program.outputs]
    program.memo.clear()
    return True
