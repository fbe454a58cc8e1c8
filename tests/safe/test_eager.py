"""Outside `jit`, a repaired loop is compiled once, and yet never runs outdated."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdiff as jd

X = jnp.array([-1.0, 4.0])


def looped(step):
    def loss(x):
        return lax.map(lambda x: step(jnp.where(x > 0, jnp.sqrt(x), 0)), x).sum()

    return jax.grad(jd.safe(loss))


@pytest.fixture
def compilations():
    seen = []

    def note(event, *_, **__):
        seen.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    yield seen
    jax.monitoring.unregister_event_duration_listener(note)


def test_new_values_and_new_closures_compile_nothing(compilations):
    scales = [jnp.asarray(np.float64(s)) for s in (2, 3)]
    np.testing.assert_array_equal(looped(lambda y: jax.nn.relu(y) * scales[0])(X), [0, 0.5])
    assert compilations
    compilations.clear()
    np.testing.assert_array_equal(looped(lambda y: jax.nn.relu(y) * scales[1])(X), [0, 0.75])
    assert not compilations


@pytest.mark.parametrize("kind", [float, np.array, jnp.asarray, lambda s: np.array([s, s])])
def test_a_changed_closure_is_seen(kind):
    slope = looped(lambda y: jnp.mean(y * scale))
    for number in (2.0, 8.0):
        scale = kind(number)
        np.testing.assert_array_equal(slope(X), [0, number / 4])


def test_an_array_that_is_changed_in_place_is_seen():
    scale = np.ones(2)
    slope = looped(lambda y: jnp.mean(y * scale))
    for number in (2.0, 8.0):
        scale[:] = number
        np.testing.assert_array_equal(slope(X), [0, number / 4])


def test_a_changed_rule_is_seen():
    op = jax.custom_vjp(lambda y: y)
    op.defvjp(lambda y: (y, None), lambda _, g: (g * scale,))
    for scale in (2.0, 8.0, jnp.asarray(12.0), jnp.asarray(16.0)):
        np.testing.assert_array_equal(looped(op)(X), [0, scale / 4])


def test_no_argument_is_kept_alive():
    x = X + 1
    gone = weakref.ref(x)
    looped(jnp.sin)(x)
    del x
    gc.collect()
    assert gone() is None
