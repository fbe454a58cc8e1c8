import functools
import sys

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxdiff._core.ir import Program, Scope, scopes
from jaxdiff._core.source import locate
from jaxdiff._placement.scopes import constants


def root(fun):
    return Scope(Program.of(jax.make_jaxpr(fun)(jnp.ones(2))))


def steps(scope):
    return [(step, inner) for inner in scopes(scope) for step in inner.program.steps]


def test_reaches_every_kind_of_nesting():
    def fun(x):
        x = lax.cond(x[0] > 0, lax.sin, lax.cos, x)
        x = lax.while_loop(lambda x: lax.tan(x[0]) > 0, jax.checkpoint(lax.exp), x)
        x = lax.scan(lambda c, _: (jax.jit(lax.log)(c), None), x, length=2)[0]
        return lax.custom_linear_solve(lax.neg, x, lambda _, b: lax.neg(b))

    names = {step.primitive.name for step, _ in steps(root(fun))}
    assert names >= {"sin", "cos", "tan", "exp", "log", "neg"}


def test_shared_jaxprs_come_once():
    fun = lax.sin
    for _ in range(30):
        fun = jax.jit(lambda x, inner=fun: inner(inner(x)))
    assert len(list(scopes(root(fun)))) == 31


def test_depth_needs_no_stack():
    closed = jax.make_jaxpr(lambda x: jax.jit(lax.sin)(x))(1.0)
    (call,), depth = closed.eqns, 2 * sys.getrecursionlimit()
    nested = closed
    for _ in range(depth):
        eqn = call.replace(params={**call.params, "jaxpr": nested})
        nested = closed.jaxpr.replace(eqns=[eqn])
    *_, (step, scope) = found = steps(Scope(Program.of(nested)))
    assert len(found) == depth + 2
    assert locate(step, scope).file == __file__


def test_constants_come_once_with_their_first_reader():
    read, returned = jnp.ones(2), jnp.zeros(2)
    found = list(constants(root(lambda x: (x * read + read, returned))))
    assert [id(constant.value) for constant in found] == [id(read), id(returned)]
    assert (found[0].reader.primitive.name, found[1].reader) == ("mul", None)


def test_code_inside_jax_is_located_at_its_caller():
    jax.make_jaxpr(jnp.linalg.norm)(jnp.ones(2))

    def fun(x):
        return jnp.linalg.norm(x)

    lines = {locate(step, scope).text for step, scope in steps(root(fun))}
    assert lines == {"return jnp.linalg.norm(x)"}


def test_a_later_jaxpr_is_not_taken_for_one_that_a_program_has_let_go():
    for _ in range(100):
        program = Program.of(jax.make_jaxpr(lambda x: lax.sin(x))(1.0))
        program.lift(lambda _: False)
        later = [jax.make_jaxpr(lambda x: lax.cos(x))(1.0) for _ in range(5)]
        assert all(program.steps[0].read(jaxpr).steps[0].primitive is lax.cos_p for jaxpr in later)


@pytest.mark.parametrize(
    ("number", "dtypes", "is_known"),
    [
        (2, ["float32", "complex64"], True),
        (2.0, ["int32", "bfloat16", "float64"], True),
        (0.1, ["float32"], True),
        (1, ["bool", "float32"], True),
        (2, ["bool", "float32"], False),
        (2.5, ["int32", "float32"], False),
        (257.0, ["bfloat16", "float32"], False),
        (300, ["int8"], False),
    ],
)
def test_a_scalar_is_the_number_that_its_casts_leave(number, dtypes, is_known):
    def fun():
        return functools.reduce(lax.convert_element_type, dtypes, jnp.full(1, number))

    scalar = Program.of(jax.make_jaxpr(fun)()).outputs[0].scalar
    assert scalar == (pytest.approx(fun().item(), rel=1e-7) if is_known else None)
