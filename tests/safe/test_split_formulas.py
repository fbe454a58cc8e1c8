"""Formulas whose parts lie on both sides of a loop, a branch or a checkpoint."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import relu

import jaxdiff as jd

X = np.array([0.0, -0.7, 0.4])
WITHIN = {
    "checkpoint": jax.checkpoint,
    "cond": lambda f: lambda x: lax.cond(x[0] < 5, f, jnp.sin, x),
    "rows": lambda f: lambda x: lax.map(f, x),
    "carry": lambda f: lambda x: lax.fori_loop(0, 2, lambda _, c: c + f(x) / 2, jnp.zeros_like(x)),
}


def ramp(x):
    return jnp.maximum(x, 0)


def tail(x):
    return jnp.log1p(jnp.exp(-abs(x)))


# Each is softplus.
SPLITS = {
    "the maximum": lambda w, x: w(ramp)(x) + tail(x),
    "a negated operand": lambda w, x: ramp(x) + w(tail)(-x),
    "both, rescaled": lambda w, x: w(relu)(2 * x) / 2 + w(lambda y: tail(1 - y))(x + 1),
    "nested": lambda w, x: w(jax.checkpoint(tail))(x) + w(relu)(-x) + x,
    "reversed": lambda w, x: w(ramp)(x) + tail((-x)[::-1])[::-1],
}


def slopes(fun):
    def total(x):
        return fun(x).sum()

    return jax.jit(lambda x: (jax.grad(jd.safe(total))(x), jax.hessian(jd.safe(total))(x)))(X)


@pytest.mark.parametrize("within", WITHIN)
@pytest.mark.parametrize("split", SPLITS)
def test_kinks_cancel(split, within):
    gradient, hessian = slopes(lambda x: SPLITS[split](WITHIN[within], x))
    p = 1 / (1 + np.exp(-X))
    np.testing.assert_allclose(gradient, p)
    np.testing.assert_allclose(hessian, np.diag(p * (1 - p)), atol=1e-14)


def test_two_kinks_that_leave_together_take_the_side_of_a_third():
    pair = jax.checkpoint(lambda y: (tail(y), tail(-y)))
    gradient, _ = slopes(lambda x: sum(pair(-x)) / 2 + ramp(x))
    np.testing.assert_allclose(gradient, 1 / (1 + np.exp(-X)))


@pytest.mark.parametrize("within", WITHIN)
def test_a_lone_kink_keeps_the_slope_that_jax_gives_it(within):
    assert slopes(WITHIN[within](relu))[0].tolist() == [0, 0, 1]


@pytest.mark.parametrize("within", WITHIN)
def test_a_pole_that_a_later_factor_removes_is_not_left_flat(within):
    pole = WITHIN[within](lambda x: jnp.where(x == 0, 0, 1 / x))
    gradient, _ = slopes(lambda x: x * x * pole(x))
    np.testing.assert_allclose(gradient[1:], 1)
    assert np.isnan(gradient[0]) or gradient[0] == pytest.approx(1)
