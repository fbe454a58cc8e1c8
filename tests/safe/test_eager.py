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


def test_new_values_and_new_closures_compile_nothing(compilations):
    scales = [jnp.asarray(np.float64(s)) for s in (2, 3)]
    for i, scale in enumerate(scales):
        with compilations() as seen:
            slope = looped(lambda y, scale=scale: jax.nn.relu(y) * scale)(X)
        assert bool(seen) == (i == 0)
        np.testing.assert_array_equal(slope, [0, scale / 4])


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


@pytest.mark.parametrize("library", [jax, jd])
def test_a_change_that_a_rule_reads_only_at_a_symbolic_zero_is_seen(library):
    op = library.custom_vjp(lambda y, z: y * z)
    op.defvjp(
        lambda y, z: (y.value * z.value, jnp.float64(1 if z.perturbed else scale)),
        lambda slope, g: (slope * g, None),
        symbolic_zeros=True,
    )
    for scale in (2.0, 8.0):
        np.testing.assert_array_equal(looped(lambda y: op(y, 1.0))(X), [0, scale / 4])


def test_a_changed_rule_is_seen_by_the_derivative_of_a_stored_pullback():
    inner, op = jax.custom_jvp(lambda g: g), jax.custom_vjp(lambda y: y)
    inner.defjvp(lambda p, t: (p[0], t[0] * scale))
    op.defvjp(lambda y: (y, None), lambda _, g: (inner(g),))
    for scale in (2.0, 8.0):
        _, pullback = jax.vjp(jd.safe(lambda x: lax.map(op, x).sum()), X)
        np.testing.assert_array_equal(jax.jvp(pullback, (1.0,), (1.0,))[1], [[scale] * 2])


def test_no_argument_is_kept_alive():
    x = X + 1
    gone = weakref.ref(x)
    looped(jnp.sin)(x)
    del x
    gc.collect()
    assert gone() is None
