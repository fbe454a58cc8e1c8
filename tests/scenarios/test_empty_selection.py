"""Empty selection: picking labelled entries from a batch that may have no labels."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxdiff import masked

rng = np.random.default_rng(0)
PARAMS = {"w": rng.normal(size=(7, 3)), "b": rng.normal(size=(7, 1))}
INPUTS = rng.normal(size=(3, 5))


@jax.jit
@jax.value_and_grad
def loss_and_gradient(params, inputs, labels):
    output = params["w"] @ inputs + params["b"]
    labelled = labels[None] != 0
    picked = masked.take_along_axis(output, labels[None], axis=0, mask=labelled)
    return masked.mean(picked**2, labelled)


def evaluate(labels, device):
    return loss_and_gradient(*jax.device_put((PARAMS, INPUTS, np.array(labels)), device))


def test_some_labels(device):
    loss, gradient = evaluate([3, 0, 6, 0, 3], device)
    rows, columns = [3, 6, 3], [0, 2, 4]
    picked = (PARAMS["w"] @ INPUTS + PARAMS["b"])[rows, columns]
    slope = np.zeros((7, 5))
    slope[rows, columns] = 2 * picked / 3
    np.testing.assert_allclose(loss, np.mean(picked**2), rtol=1e-13)
    np.testing.assert_allclose(gradient["w"], slope @ INPUTS.T, rtol=1e-13)
    np.testing.assert_allclose(gradient["b"][:, 0], slope.sum(1), rtol=1e-13)
    assert loss.devices() == {device}


def test_no_labels(device):
    loss, gradient = evaluate([0] * 5, device)
    assert loss == 0
    assert not any(leaf.any() for leaf in gradient.values())
    adam, params = optax.adam(0.1), jax.device_put(PARAMS, device)
    with jax.numpy_dtype_promotion("standard"):  # optax raises a float to an integer count.
        updates, _ = adam.update(gradient, adam.init(params))
    jax.tree.map(np.testing.assert_array_equal, optax.apply_updates(params, updates), PARAMS)


def test_two_labels_for_five_columns(device):
    with pytest.raises(ValueError, match=r"shape \(1, 2\).*shape \(7, 5\)"):
        evaluate([1, 2], device)


def test_padded_embedding(device):
    table = np.arange(12.0).reshape(6, 2)
    table[0] = np.nan

    def loss(table, ids):
        return jnp.sum(masked.take(table, ids, mask=ids != 0) ** 2)

    args = jax.device_put((table, np.array([3, 4, 5, 0, 2])), device)
    value, gradient = jax.jit(jax.value_and_grad(loss))(*args)
    assert value == np.sum(table[2:] ** 2)
    np.testing.assert_array_equal(gradient, np.vstack([np.zeros((2, 2)), 2 * table[2:]]))


def test_skipping_the_step_on_an_empty_batch(device):
    def train(optimizer, batches):
        params = jax.device_put(PARAMS, device)
        state = optimizer.init(params)
        for labels in batches:
            gradient = evaluate(labels, device)[1]
            with jax.numpy_dtype_promotion("standard"):
                updates, state = optimizer.update(gradient, state, counts=jnp.array(any(labels)))
            params = optax.apply_updates(params, updates)
        return params["w"]

    adam = optax.with_extra_args_support(optax.adam(0.1))
    skipping = optax.conditionally_mask(adam, lambda step, counts: counts, forward_extra_args=True)
    first, empty, last = [3, 0, 6, 0, 3], [0] * 5, [0, 3, 0, 1, 0]
    expected = train(adam, [first, last])
    assert not np.allclose(train(adam, [first, empty, last]), expected)
    np.testing.assert_allclose(train(skipping, [first, empty, last]), expected, rtol=1e-13)
