"""A reset of the inverse Hessian, with nested parameters that are not on the default device."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxdiff as jd

START = {"outer": {"x": np.float32([-1.2, 1])}, "others": [np.complex64([2j])]}


def loss(params):
    x, (z,) = params["outer"]["x"], params["others"]
    return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2 + jd.squared_norm(z - 1)


def step(params, state, blocked):
    """A blocked step finds NaN wherever it looks, so its line search fails."""
    value, grad = jax.value_and_grad(loss)(params)
    grad = optax.tree.conj(grad)
    updates, state = jd.optimize.bfgs().update(
        grad,
        state,
        params,
        value=value,
        grad=grad,
        value_fn=lambda params: loss(params) + jnp.where(blocked, jnp.nan, 0),
    )
    return optax.apply_updates(params, updates), state


def form(tree):
    return jax.tree.map(lambda x: (x.shape, x.dtype, x.devices()), tree)


@pytest.mark.heavy
def test_a_reset_keeps_device_dtype_and_structure_and_the_run_converges(device):
    params, no, yes = jd.to_device((START, np.False_, np.True_), device)
    state = jd.optimize.bfgs().init(params)
    initial = form(state)
    assert all(x.devices() == {device} for x in jax.tree.leaves(state))
    assert state.inverse_hessian.dtype == np.float32
    checked = jd.jit(step, device=device)

    def advance(steps, blocked=no):
        nonlocal params, state
        with jax.transfer_guard("disallow"):
            for _ in range(steps):
                params, state = checked(params, state, blocked)
        assert form(state) == initial

    def is_fresh():
        matrix = np.asarray(state.inverse_hessian)
        return matrix[0, 0] > 0 and (matrix == matrix[0, 0] * np.eye(4)).all()

    advance(5)
    assert state.resets == 0 and not is_fresh()

    before = loss(params)
    advance(1, blocked=yes)
    assert loss(params) == before
    advance(1)
    assert state.resets == 1 and is_fresh()

    for count, damage in enumerate((np.nan, -1.0), 2):
        advance(2)
        state = state._replace(inverse_hessian=state.inverse_hessian * damage)
        advance(1)
        assert state.resets == count and is_fresh()

    advance(60)
    assert_allclose(np.hstack(jax.tree.leaves(params)), 1, atol=1e-3)


def test_a_matrix_on_the_default_device_would_be_caught(device):
    if device == jax.devices()[0]:
        pytest.skip("this is the default device")
    params, no = jd.to_device((START, np.False_), device)
    state = jd.optimize.bfgs().init(params)._replace(inverse_hessian=jnp.eye(4, dtype="f4"))
    with pytest.raises(jd.PlacementError, match=r"state\.inverse_hessian"):
        jd.jit(step, device=device)(params, state, no)


@pytest.mark.heavy
def test_minimize_stays_on_the_device(device):
    result = jd.optimize.minimize(loss, jd.to_device(START, device))
    assert result.success
    assert all(x.devices() == {device} for x in jax.tree.leaves(result))
