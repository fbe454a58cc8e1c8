import copy
import gc
import logging
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import jaxdiff as jd


def scaled_sine(scale):
    @jd.custom_vjp
    def f(x):
        return lax.fori_loop(0, 1, lambda _, x: scale * jnp.sin(x), x)

    f.defvjp(lambda x: (f(x), x), lambda x, g: (g * scale * jnp.cos(x),))
    return f


def every_eager_use(f, x):
    f(x)
    jax.vmap(f)(x)
    jax.jvp(f, (x,), (x,))
    jax.vjp(f, x)[1](x)


def test_eager_calls_compile_once_per_shape(caplog):
    f = scaled_sine(2.0)

    def compilations(x):
        caplog.clear()
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            every_eager_use(f, x)
        return sum("Compiling" in record.message for record in caplog.records)

    three, five = jnp.ones(3), jnp.ones(5)
    assert compilations(three) > 0
    assert compilations(five) > 0
    assert compilations(three) == compilations(five) == 0


@pytest.mark.heavy
def test_memory_is_flat_over_a_thousand_calls():
    f, x = scaled_sine(2.0), jnp.ones(3)

    def census(calls):
        for _ in range(calls):
            every_eager_use(f, x)
        gc.collect()
        return len(gc.get_objects()), len(jax.live_arrays())

    objects, arrays = census(10)
    objects_after, arrays_after = census(250)
    assert arrays_after <= arrays
    assert objects_after - objects < 100


def test_a_rule_dies_with_its_function():
    f = scaled_sine(2.0)
    every_eager_use(f, jnp.ones(3))
    jax.jit(jax.hessian(lambda x, f=f: f(x)))(1.0)
    reference = weakref.ref(f)
    del f
    gc.collect()
    gc.collect()
    assert reference() is None


def test_settings_are_part_of_the_cache_key():
    f = jd.custom_vjp(lambda x: jnp.zeros(()))
    f.defvjp(lambda x: (f(x), None), lambda _, g: (None,))
    x = jnp.float32(1)
    assert f(x).dtype == np.float64
    with jax.enable_x64(False):
        assert f(x).dtype == np.float32


def sine(x):
    return jnp.sin(x)


def sine_forward(x):
    return sine(x), x


def sine_backward(x, g):
    return (g * jnp.cos(x),)


def test_pickling():
    f = jd.custom_vjp(sine)
    f.defvjp(sine_forward, sine_backward)
    f(1.0)
    assert_allclose(jax.jacfwd(pickle.loads(pickle.dumps(f)))(1.0), np.cos(1))


def test_threads_and_copies():
    f = copy.deepcopy(scaled_sine(2.0))
    with ThreadPoolExecutor(4) as pool:
        slopes = list(pool.map(jax.grad(f), np.arange(8.0)))
    assert_allclose(slopes, 2 * np.cos(np.arange(8.0)))
