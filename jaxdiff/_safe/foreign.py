"""Another package's primitive, as a function with a rule that can be repaired like any other."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jaxdiff._core import compat
from jaxdiff._core.ir import Program, Step, bind, replaced
from jaxdiff._core.primitives import OPAQUE
from jaxdiff._core.source import Author, author_of, code_of
from jaxdiff._trace_key import REPAIR


def is_foreign(step: Step) -> bool:
    """Whether its rule is not JAX's, and may run the user's code, as Lineax's solve does."""
    if step.record is not OPAQUE or step.layout.bodies or step.eqn.effects:
        return False
    rule = ad.primitive_jvps.get(step.primitive)
    code = rule and code_of(rule)
    is_plain = all(x.is_array for x in (*step.operands, *step.results))
    return is_plain and code is not None and author_of(code) is Author.USER


def with_rule(step: Step) -> Program:
    @jax.custom_jvp
    def primitive(*operands: Any) -> list[Any]:
        return bind(step, operands)

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        moving = [not isinstance(t, SymbolicZero) for t in tangents]
        moved: list[bool] = []

        def fun(*xs: Any) -> list[Any]:
            results = bind(step, replaced(primals, moving, xs))
            moved.extend(map(compat.is_perturbed, results))
            return results

        ys, ts = jax.jvp(fun, list(compress(primals, moving)), list(compress(tangents, moving)))
        zeros = [SymbolicZero(jax.typeof(y).to_tangent_aval()) for y in ys]
        return ys, replaced(zeros, moved, compress(ts, moved))

    primitive.defjvp(rule, symbolic_zeros=True)
    with REPAIR(step.read.repair):
        program = Program.trace(primitive, *(x.aval for x in step.operands))
    for call in program.steps:
        call.memo["users"] = True
    return program
