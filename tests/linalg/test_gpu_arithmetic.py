"""Subnormals, which count only under `--emulate-gpu` or on a GPU, and an SVD that drifts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxdiff import linalg
from jaxdiff.linalg import _svd_rule
from tests.linalg.oracle import h, normal, quick_jit

WEIGHTS = np.float32([[1, 2, 3], [4, 5, 6], [7, 8, 9]])
# A subnormal entry, one that scaling would lift, and one that it would make.
SINGULAR = [
    (1, np.diag([1, 0.5, 1e-40])),
    (1e-24, np.diag([1e-24, 0.5e-24, 1e-40])),
    (1e30, np.diag([1e30, 0.5e30, 1e-30])),
]
ROOT = 0.5**0.5


@pytest.mark.parametrize(
    ("fun", "degree", "expected"),
    [
        # dU = (dA - dAᵀ) / (sᵢ + sⱼ)
        (lambda a: linalg.polar(a)[0], 0, [[0, -4 / 3, -4], [4 / 3, 0, -4], [4, 4, 0]]),
        # Below the diagonal, dQ = dA / sⱼ.
        (lambda a: linalg.qr(a)[0], 0, [[0, 0, 0], [2, 0, 0], [4, 4, 0]]),
        # The Hermitian part of dA, over √sᵢ + √sⱼ.
        (
            lambda a: linalg.matrix_function(a, jnp.sqrt),
            0.5,
            [[0.5, 3 / (1 + ROOT), 5], [3 / (1 + ROOT), 2.5 / ROOT, 7 / ROOT], [5, 7 / ROOT, 0]],
        ),
    ],
    ids=["polar", "qr", "sqrt"],
)
@pytest.mark.heavy
def test_a_subnormal_value_is_zero(fun, degree, expected):
    gradient = quick_jit(jax.grad(lambda a: (fun(a) * WEIGHTS).sum()))
    for scale, a in SINGULAR:
        if degree and scale > 1:  # A matrix function scales nothing.
            continue
        found = np.float64(gradient(np.float32(a))) * scale ** (1 - degree)
        np.testing.assert_allclose(found, expected, atol=1e-5)
    # Here the decomposition makes it, and the sign of its vector is arbitrary.
    found = gradient(np.float32([[1, 0, 1e-20], [0, 0.5, 0], [1e-20, 0, 0]]))
    np.testing.assert_allclose(found[:2, :2], np.array(expected)[:2, :2], atol=1e-5)
    assert np.isfinite(found).all()


@pytest.mark.heavy
def test_a_subnormal_gap_is_a_tie():
    def top(a):
        return linalg.eigh(a)[1][:, 2] @ WEIGHTS[0]

    def exponential(a, rate):
        return (linalg.matrix_function(a, lambda w: jnp.exp(rate * w)) * WEIGHTS).sum()

    run = quick_jit(lambda a, rate: (jax.grad(top)(a), jax.grad(exponential, 1)(a, rate)))
    by_a, by_rate = run(np.diag(np.float32([1, 1e-35, 1.0001e-35])), np.float32(1))
    np.testing.assert_allclose(by_a, [[0, 1, 1.5], [1, 0, 0], [1.5, 0, 0]], atol=1e-6)
    np.testing.assert_allclose(by_rate, np.e, rtol=1e-6)


@pytest.mark.parametrize(("shape", "dtype"), [((5, 4), np.float32), ((4, 5), np.complex128)])
def test_the_drift_of_jacobis_svd_splits_no_tie(shape, dtype, monkeypatch):
    eps, svd = np.finfo(dtype).eps, lax.linalg.svd

    def drifting(a, **options):
        u, s, vh = svd(a, **options)
        drift = 1 + eps * np.array([100, -100, 50, 0], eps.dtype)
        return u * drift[None].astype(dtype), s * drift, vh * drift[::-1, None].astype(dtype)

    monkeypatch.setattr(lax.linalg, "svd", drifting)
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(normal(rng, (n, 4), dtype))[0] for n in shape)
    a = (left * [2, 2, 1, 0] @ h(right)).astype(dtype)
    u, s, vh = map(np.asarray, quick_jit(_svd_rule._cuda_svd)(a))
    np.testing.assert_allclose(s, [2, 2, 1, 0], rtol=0, atol=8 * eps)
    np.testing.assert_allclose(u * s @ vh, a, rtol=0, atol=16 * eps)
    assert np.all(np.diff(s) <= 0)
