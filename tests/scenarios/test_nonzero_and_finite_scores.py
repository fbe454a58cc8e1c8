"""Nonzero and finite scores: the hits of a search, the scores that exist, and a broken install."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdiff import masked
from tests.doctor.sandbox import JAXLIB, Sandbox, the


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


@pytest.mark.heavy
def test_doctor_names_mismatched_builds_and_catches_wrong_results(tmp_path):
    install = Sandbox(tmp_path)
    install.package("jax-cuda12-plugin", "0.9.0")
    install.package("jax-cuda12-pjrt", JAXLIB)
    # A compiler whose prefix sums, on which `nonzero` rests, are never added up.
    install.plugin("""
        from jax.extend.core.primitives import cumsum_p
        from jax.interpreters import mlir
        mlir.register_lowering(cumsum_p, lambda context, x, **params: [x], platform="cpu")
    """)
    report = install.doctor(JAX_PLATFORMS="cpu")

    assert not report["ok"]
    mismatch = the("version_mismatch", report)
    assert f"jaxlib {JAXLIB}, but jax-cuda12-plugin is 0.9.0" in mismatch["message"]
    assert f"jax-cuda12-plugin=={JAXLIB}" in mismatch["hint"]
    wrong = the("wrong_result", report)
    assert wrong["message"] == "The cpu backend computes wrong results: nonzero."
    assert "entries are wrong" in wrong["detail"]
    assert report["backends"][0]["checks"]["gather"] == "passed"
