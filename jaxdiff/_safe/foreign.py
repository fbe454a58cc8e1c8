"""Another package's primitive, as a function with a rule that can be repaired like any other."""

import functools
from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxdiff._core import compat
from jaxdiff._core.flat import Builder
from jaxdiff._core.inner import in_rule
from jaxdiff._core.ir import Node, Program, Step, bind, evaluate, replaced
from jaxdiff._core.primitives import OPAQUE, RECORDS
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
        return _jvp(step, primals, tangents, SymbolicZero, lambda fun, *xs: fun(*xs))

    primitive.defjvp(rule, symbolic_zeros=True)
    with REPAIR(step.read.repair):
        program = Program.trace(primitive, *(x.aval for x in step.operands))
    for call in program.steps:
        call.memo["users"] = True
    return program


def _jvp(step: Step, primals: Sequence[Any], tangents: Sequence[Any], zero: type, run: Any) -> Any:
    moving = [not isinstance(t, zero) for t in tangents]
    moved: list[bool] = []

    def jvp(*inputs: Any) -> list[Any]:
        def fun(*xs: Any) -> list[Any]:
            results = bind(step, replaced(inputs[: len(moving)], moving, xs))
            moved.extend(map(compat.is_perturbed, results))
            return results

        ys, ts = jax.jvp(fun, list(compress(inputs, moving)), list(inputs[len(moving) :]))
        return [*ys, *compress(ts, moved)]

    outputs, n = run(jvp, *primals, *compress(tangents, moving)), len(step.results)
    zeros = [zero(jax.typeof(y).to_tangent_aval()) for y in outputs[:n]]
    return outputs[:n], replaced(zeros, moved, outputs[n:])


# Within a rule, a solve may be transposed, and a function with a rule then loses that rule. This
# primitive acts as the solve does, but its derivatives of any order are traced with the repair.
solve_p = Primitive("jaxdiff_foreign_solve")
solve_p.multiple_results = True


def is_solve(step: Step) -> bool:
    """Whether it is Lineax's solve, whose rule differentiates the user's operator."""
    inner = step.params.get("prim", step.primitive)  # As Equinox batches a primitive.
    return getattr(inner, "name", None) == "linear_solve" and is_foreign(step)


def solve(step: Step, *operands: Any) -> list[Any]:
    if not is_solve(step):
        return bind(step, operands)
    return solve_p.bind(*operands, step=step.copy([Node(x.aval) for x in step.operands]))


def _repaired(step: Step, fun: Any, *operands: Any) -> list[Any]:
    with in_rule(step.read.repair, None):
        program = Builder().flatten(Program.trace(fun, *map(jax.typeof, operands)))
    return evaluate(program, operands, lambda step, xs: solve(step, *xs))


def _solve_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, step: Step) -> Any:
    return _jvp(step, primals, tangents, ad.Zero, functools.partial(_repaired, step))


def _solve_transpose(cotangents: Sequence[Any], *operands: Any, step: Step) -> list[Any]:
    linear = list(map(ad.is_undefined_primal, operands))
    floats = [y.is_inexact for y in step.results]
    known = [x for x in operands if not ad.is_undefined_primal(x)]

    def transposed(*inputs: Any) -> list[Any]:
        given = replaced(operands, [not flag for flag in linear], inputs)

        def fun(*xs: Any) -> list[Any]:
            return list(compress(bind(step, replaced(given, linear, xs)), floats))

        avals = (x.aval for x in compress(operands, linear))
        return list(jax.linear_transpose(fun, *avals)(list(inputs[len(known) :])))

    given = map(ad.instantiate_zeros, compress(cotangents, floats))
    # Transposing an operator runs the part of its code that is not linear.
    run = step.read.repair.wrap(functools.partial(_repaired, step, transposed))
    return replaced([None] * len(linear), linear, run(*known, *given))


def _solve_batch(_: Any, operands: Sequence[Any], dims: Sequence[int | None], step: Step) -> Any:
    if all(d is None for d in dims):
        return solve_p.bind(*operands, step=step), [None] * len(step.results)
    results = _repaired(step, jax.vmap(lambda *xs: bind(step, xs), tuple(dims)), *operands)
    return results, [0] * len(results)


def _solve_impl(*operands: Any, step: Step) -> list[Any]:
    return bind(step, operands)


RECORDS[solve_p] = OPAQUE
solve_p.def_impl(_solve_impl)
solve_p.def_abstract_eval(lambda *_, step: [y.aval for y in step.results])
mlir.register_lowering(solve_p, mlir.lower_fun(_solve_impl))
ad.primitive_jvps[solve_p] = _solve_jvp
ad.primitive_transposes[solve_p] = _solve_transpose
batching.fancy_primitive_batchers[solve_p] = _solve_batch
