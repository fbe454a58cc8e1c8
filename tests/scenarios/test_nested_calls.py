"""Nested calls: `f` calls `g` and `h`, both call `k`, and `k` draws random numbers from a key."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdiff as jd

X = np.array([0.3, -1.2, 2.0])


def program(scale=1.0):
    @jd.custom_vjp
    def k(x, key):
        # Without its rule, this has a derivative of zero.
        return scale * jax.random.normal(key, x.shape) * jnp.sin(jax.lax.stop_gradient(x))

    def backward(kept, cotangent):
        x, key = kept
        return cotangent * scale * jax.random.normal(key, x.shape) * jnp.cos(x), None

    k.defvjp(lambda x, key: (k(x, key), (x, key)), backward)

    @jax.jit
    def g(x, key):
        return k(2 * x, key)

    @jax.checkpoint
    def h(x, key):
        return x * k(x, key)

    def f(x, keys):
        return jnp.sum(g(x, keys[0]) + h(x, keys[1]))

    return f, k


@pytest.fixture
def arguments(device):
    return jax.device_put((X, jax.random.split(jax.random.key(0))), device)


@pytest.mark.heavy
def test_derivatives_follow_the_rule_and_leak_no_tracer(arguments, device):
    (f, _), (x, keys) = program(), arguments
    a, b = (np.asarray(jax.random.normal(key, X.shape)) for key in keys)
    with jax.checking_leaks():
        slope = jax.jit(jax.jacfwd(f))(x, keys)
        hessian = jax.jit(jax.hessian(f))(x, keys)
    assert_allclose(slope, 2 * a * np.cos(2 * X) + b * (np.sin(X) + X * np.cos(X)), rtol=1e-12)
    curvature = -4 * a * np.sin(2 * X) + b * (2 * np.cos(X) - X * np.sin(X))
    assert_allclose(hessian, np.diag(curvature), rtol=1e-12)
    assert hessian.devices() == {device}


@pytest.mark.parametrize(
    ("mode", "asked"), [("jvp", "forward"), ("hessian", "forward-over-reverse")]
)
@pytest.mark.heavy
def test_the_plan_lists_k_once_and_before_its_callers(arguments, mode, asked):
    with jax.checking_leaks():
        plan = jd.plan(program()[0], mode=mode)(*arguments)
    assert plan.blockers == []
    assert [request.name for request in plan.requests] == ["k", "g", "h", "f"]
    assert {request.mode for request in plan.requests} == {asked}
    k, g, h, f = plan.requests
    assert (g.needs, h.needs, f.needs) == ((k,), (k,), (g, h))


def census():
    gc.collect()
    gc.collect()
    return len(gc.get_objects()), len(jax.live_arrays())


@pytest.mark.heavy
def test_memory_is_flat_over_a_thousand_calls(arguments):
    (f, _), (x, keys) = program(), arguments
    jitted = jax.jit(f)

    def after(calls):
        for _ in range(calls):
            jax.jvp(lambda x: jitted(x, keys), (x,), (x,))
        return census()

    (objects, arrays), (objects_after, arrays_after) = after(5), after(1000)
    assert arrays_after <= arrays
    assert objects_after - objects < 100


@pytest.mark.slow
def test_memory_is_flat_over_two_hundred_fresh_closures():
    arguments = X, jax.random.split(jax.random.key(0))

    def after(closures):
        for scale in range(closures):
            f, k = program(float(scale))
            jd.plan(f, mode="jvp")(*arguments)
        return weakref.ref(k)

    after(5)
    objects, arrays = census()
    last = after(200)
    objects_after, arrays_after = census()
    assert last() is None
    assert arrays_after <= arrays
    assert objects_after - objects < 200
