"""optax's wrappers around optimisers that search along a line."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from jaxdiff.optimize import Status, bfgs, minimize
from tests.optimize.test_minimize import START, rosenbrock

WRAPPED = {
    "nested": optax.named_chain(
        ("clean", optax.zero_nans()),
        ("search", optax.apply_if_finite(optax.inject_hyperparams(bfgs)(), 3)),
    ),
    # More steps of rest than a stall takes.
    "accumulating bfgs": optax.MultiSteps(bfgs(), 4),
    "accumulating lbfgs": optax.MultiSteps(optax.lbfgs(), 4).gradient_transformation(),
}


@pytest.mark.parametrize("name", WRAPPED)
@pytest.mark.slow
def test_minimize_tells_a_rest_from_a_stall(name):
    def loss(x, kink):
        return rosenbrock(x) + kink * jnp.abs(x[0] - 0.1)

    # With `gtol`, no Newton step can do the optimiser's work.
    def solve(kink, **options):
        return minimize(loss, START, args=(kink,), optimizer=WRAPPED[name], gtol=1e-8, **options)

    result = solve(0.0)
    assert result.success
    assert_allclose(result.params, 1, atol=1e-7)
    assert solve(0.0, max_steps=3).status == Status.OUT_OF_STEPS
    assert solve(50.0).status == Status.STALLED


@pytest.mark.slow
def test_the_default_test_with_accumulation():
    result = minimize(rosenbrock, START, optimizer=WRAPPED["accumulating bfgs"])
    assert result.success
    assert_allclose(result.params, 1, atol=1e-11)


@pytest.mark.parametrize("name", ["nested", "accumulating bfgs"])
@pytest.mark.slow
def test_a_loop_by_hand(name):
    optimizer = WRAPPED[name]

    @jax.jit
    def step(x, state):
        value, grad = optax.value_and_grad_from_state(rosenbrock)(x, state=state)
        updates, state = optimizer.update(
            grad, state, x, value=value, grad=grad, value_fn=rosenbrock
        )
        return optax.apply_updates(x, updates), state

    x = jnp.asarray(START)
    with jax.numpy_dtype_promotion("standard"):  # optax mixes its own dtypes.
        state = optimizer.init(x)
        for _ in range(240):
            x, state = step(x, state)
    assert_allclose(x, 1, atol=1e-7)


def test_an_injected_limit_on_memory():
    with pytest.raises(ValueError, match="limit of 100"):
        optax.inject_hyperparams(bfgs)(max_bytes=100).init(np.zeros(4))
    with pytest.raises(ValueError, match="static_args='max_bytes'"):
        jax.eval_shape(optax.inject_hyperparams(bfgs)().init, np.zeros(10**5))
    unlimited = optax.inject_hyperparams(bfgs, static_args="max_bytes")(max_bytes=np.inf)
    jax.eval_shape(unlimited.init, np.zeros(10**5))
