"""Turns the refs of a program into values, through which entries can be followed."""

import jax

from jaxdiff._core import compat, control
from jaxdiff._core.custom import Custom
from jaxdiff._core.ir import Program, all_steps, evaluate
from jaxdiff._core.primitives import REF_OPS


def can_discharge(program: Program) -> bool:
    """Whether a flat program has refs, and does nothing with them but read and write.

    A custom rule may write to a ref that its function was given, and must then get the ref itself.
    """
    if not any(step.eqn.effects for step in program.steps):
        return False
    steps = list(all_steps(program))
    users = [s for s in steps if any(x.is_ref for x in (*s.operands, *s.results))]
    return (
        bool(users)
        and all(s.primitive in REF_OPS or isinstance(s.control, _TRANSPARENT) for s in users)
        # Tracing the program again would lose the values that its rules close over.
        and not any(s.is_altered and isinstance(s.control, Custom) for s in steps)
    )


_TRANSPARENT = (control.Call, control.Cond, control.Loop)


def without_refs(program: Program) -> Program:
    """A program that takes values for refs, and returns their last values after its own outputs."""
    jaxpr = jax.make_jaxpr(lambda *inputs: evaluate(program, inputs))(
        *(x.aval for x in program.inputs)
    )
    return Program.of(compat.without_refs(jaxpr))
