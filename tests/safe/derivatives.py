"""First and second derivatives in every mode, and a comparison with a reference function."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxdiff as jd


def direction(tree):
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda x: jnp.asarray(rng.uniform(0.5, 1.5, np.shape(x)), x.dtype), tree)


def inner(a, b):
    return sum(jnp.sum(x * y).real for x, y in zip(*map(jax.tree.leaves, (a, b)), strict=True))


def derivatives(fun, x, v, forward=True):
    """The value, the gradient, and the slope and curvature along `v`."""
    (value, grad), pullback = jax.vjp(jax.value_and_grad(fun), x)
    found = {"value": value, "reverse": grad, "reverse²": pullback((0 * value.real, v))[0]}
    if forward:
        found["forward"] = jax.jvp(fun, (x,), (v,))[1]
        found["forward over reverse"] = jax.jvp(jax.grad(fun), (x,), (v,))[1]
    return found


def assert_repaired(fun, reference, x, *data, forward=True, fails=True, **options):
    """`safe(fun)` has the derivatives that plain JAX gives `reference`, and `fun` alone has not."""
    v = direction(x)

    @jax.jit
    def compare(x, *data):
        return (
            derivatives(lambda x: jd.safe(fun, **options)(x, *data), x, v, forward),
            derivatives(lambda x: reference(x, *data), x, v, forward),
            jax.grad(fun)(x, *data),
        )

    found, expected, plain = compare(x, *data)
    for mode in expected:
        for a, b in zip(*(jax.tree.leaves(d[mode]) for d in (found, expected)), strict=True):
            assert np.isfinite(b).all(), f"the reference is not finite in {mode}"
            np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-11, err_msg=mode)
    assert not fails or not all(np.isfinite(g).all() for g in jax.tree.leaves(plain))
