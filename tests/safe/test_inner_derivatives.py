"""Rules that differentiate other code, as a solver's does its user's function."""

import threading

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

import jaxdiff as jd


def exprel(x):
    """1 + x / 2 + x² / 6 + …, to which plain JAX gives a slope of 0 at zero."""
    return jnp.where(x == 0, 1, jnp.expm1(x) / jnp.where(x == 0, 1, x))


def forward_rule(slope):
    fun = jax.custom_jvp(exprel)
    fun.defjvp(lambda xs, ts: (fun(*xs), slope(*xs, *ts)))
    return fun


def reverse_rule(pull):
    fun = jax.custom_vjp(exprel)
    fun.defvjp(lambda x: (fun(x), x), lambda x, g: (pull(x, g),))
    return fun


def by_hand(x, t):
    away = jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, t / 2, t * (away * jnp.exp(away) - jnp.expm1(away)) / away**2)


@jax.custom_jvp
def slope_with_a_rule(x):
    return jax.grad(exprel)(x)


slope_with_a_rule.defjvps(lambda t, _, x: t * jax.grad(jax.grad(exprel))(x))


def root(x):
    return lax.custom_root(
        lambda y: y - exprel(x), 1.0, lambda *_: exprel(x), lambda g, y: y / g(1.0)
    )


RULES = {
    "jvp": forward_rule(lambda x, t: jax.jvp(exprel, (x,), (t,))[1]),
    "linearize": forward_rule(lambda x, t: jax.linearize(exprel, x)[1](t)),
    "jit of grad": forward_rule(lambda x, t: t * jax.jit(jax.grad(exprel))(x)),
    "filter_jvp": forward_rule(lambda x, t: eqx.filter_jvp(exprel, (x,), (t,))[1]),
    "closing over the tangent": forward_rule(lambda x, t: jax.grad(lambda x: exprel(x) * t)(x)),
    "a guard on the tangent": forward_rule(by_hand),
    "vjp": reverse_rule(lambda x, g: jax.vjp(exprel, x)[1](g)[0]),
    "within another rule": reverse_rule(lambda x, g: g * slope_with_a_rule(x)),
    "custom_root": root,
}


@pytest.mark.parametrize("name", RULES)
@pytest.mark.heavy
def test_a_limit_is_taken_before_the_rule_differentiates(name):
    slope = jax.grad(jd.safe(RULES[name]))
    np.testing.assert_allclose(jax.jit(jax.value_and_grad(slope))(0.0), [1 / 2, 1 / 3])


def test_a_root_that_lies_at_a_guard():
    def root(p):
        return lax.custom_root(
            lambda y: y + exprel(y) - 1 - p, 0.0, lambda _, y: y, lambda g, y: y / g(1.0)
        )

    slope = jax.grad(jd.safe(root))
    np.testing.assert_allclose(jax.jit(jax.value_and_grad(slope))(0.0), [2 / 3, -8 / 81])


def test_a_rule_that_plain_jax_has_traced_before_and_traces_after():
    jax.grad(jd.safe(exprel))(0.0)
    zero = jnp.array(0.0)
    held = eqx.filter_closure_convert(RULES["jvp"], zero)
    assert [jax.grad(f)(zero) for f in (held, jd.safe(held), held)] == [0, 0.5, 0]


@pytest.mark.heavy
def test_a_kink_that_leaves_a_rule_has_no_known_curvature():
    length = jax.custom_jvp(lambda v: jnp.linalg.norm(v))
    length.defjvp(lambda xs, ts: jax.jvp(jnp.linalg.norm, xs, ts))
    assert not jax.grad(jd.safe(length))(jnp.zeros(2)).any()
    assert np.isnan(jax.hessian(jd.safe(lambda v: length(v) ** 2))(jnp.zeros(2))[0, 0])


def test_the_primitive_of_another_package():
    primitive = Primitive("exprel")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, mlir.lower_fun(exprel, multiple_results=False))
    ad.primitive_jvps[primitive] = lambda xs, ts: jax.jvp(exprel, xs, ts)
    try:
        assert jax.jit(jax.grad(primitive.bind))(0.0) == 0
        assert jax.jit(jax.grad(jd.safe(primitive.bind)))(0.0) == 0.5
    finally:
        del ad.primitive_jvps[primitive]


@pytest.mark.parametrize("is_reverse", [False, True])
@pytest.mark.parametrize("calls_itself", [False, True])
@pytest.mark.heavy
def test_a_gradient_in_the_function_itself_keeps_its_value(is_reverse, calls_itself):
    code = jax.grad(exprel)
    force = (jax.custom_vjp if is_reverse else jax.custom_jvp)(code)
    value = force if calls_itself else code
    if is_reverse:
        force.defvjp(lambda x: (value(x), None), lambda _, g: (g,))
    else:
        force.defjvp(lambda xs, ts: (value(*xs), ts[0]))
    assert jax.value_and_grad(jd.safe(force))(0.0) == (0, 1)
    assert jax.value_and_grad(jd.safe(force, values=True))(0.0) == (0.5, 1)


def test_a_jit_that_the_value_and_the_rule_share():
    slope = jax.jit(jax.grad(exprel))
    fun = jax.custom_jvp(lambda x: slope(x))

    @fun.defjvp
    def rule(xs, ts):
        jax.eval_shape(lambda x: slope(x), *xs)
        return fun(*xs), slope(*xs) * ts[0]

    assert jax.value_and_grad(jd.safe(fun))(0.0) == (0, 0.5)


def test_other_threads_and_later_calls_differentiate_as_ever():
    seen = []

    def slope(x, t):
        thread = threading.Thread(target=lambda: seen.append(jax.grad(exprel)(0.0)))
        thread.start()
        thread.join()
        return t * jax.grad(exprel)(x)

    fun = forward_rule(slope)
    assert jax.grad(jd.safe(fun))(0.0) == 0.5
    assert jax.grad(fun)(0.0) == 0 and set(map(float, seen)) == {0}
