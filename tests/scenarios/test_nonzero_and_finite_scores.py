"""Nonzero and finite scores: updating the hits of a search, and summing the scores that exist."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdiff import masked

DEVICES = list(dict.fromkeys([*jax.devices(), *jax.devices("cpu")]))
pytestmark = pytest.mark.parametrize("device", DEVICES, ids=str)


def test_nonzero_finds_the_one_hit(device):
    x = jax.device_put(np.array([10, 20, -1]), device)
    hits = jax.jit(lambda x: masked.nonzero(x == -1))(x)
    assert hits.indices[0] == 2
    assert hits.total == 1
    np.testing.assert_array_equal(hits.mask, [True, False, False])
    assert hits.indices.devices() == {device}


@jax.jit
def add_one_above(x, threshold):
    hits = masked.nonzero(x > threshold)
    return x.at[hits.indices].set(masked.take(x, hits.indices, mask=hits.mask) + 1)


@pytest.mark.parametrize("threshold", [-5, 5, 15, 25])
def test_padding_updates_nothing(device, threshold):
    x = np.array([10, 20, -1])
    result = add_one_above(jax.device_put(x, device), threshold)
    np.testing.assert_array_equal(result, x + (x > threshold))


def test_dropped_scores_add_nothing_to_the_gradient(device):
    scores = jax.device_put(np.array([1.5, np.nan, -np.inf, 2.0, np.inf]), device)
    value, gradient = jax.jit(jax.value_and_grad(lambda s: masked.sum(s, jnp.isfinite(s))))(scores)
    assert value == 3.5
    np.testing.assert_array_equal(gradient, [1, 0, 0, 1, 0])


def test_dropped_scores_add_nothing_to_a_shared_parameter(device):
    def total(w, x):
        def score(x):
            return w * jnp.log(w * x)

        return masked.apply(score, jnp.isfinite(score(x)), x).sum()

    x = jax.device_put(np.array([1.0, 0.0, -1.0, 3.0, np.nan]), device)
    value, gradient = jax.jit(jax.value_and_grad(total))(2.0, x)
    np.testing.assert_allclose([value, gradient], [2 * np.log(12), np.log(12) + 2], rtol=1e-14)
