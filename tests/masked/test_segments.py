"""Segment ops against a loop over the segments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdiff import masked
from tests.masked import oracles
from tests.masked.oracles import assert_close, poisoned


@pytest.mark.parametrize(
    ("shape", "mask_shape", "size"),
    [
        ((12,), (12,), 5),
        ((12, 3), (12,), 4),
        ((120, 3), (120, 3), 2),
        ((0, 2), (0,), 2),
        ((3,), (), 0),
    ],
)
@pytest.mark.heavy
def test_against_a_loop(shape, mask_shape, size):
    rng = np.random.default_rng(0)
    ids, mask = rng.integers(-1, size + 1, shape[0]), rng.random(mask_shape) < 0.7
    rows = (-1,) + (1,) * (len(shape) - 1)
    full = np.reshape(mask, rows) if len(mask_shape) == 1 else mask
    members = [(ids == k).reshape(rows) & full for k in range(size)]
    counts = sum(members, np.zeros(shape)) > 0
    x, g = (poisoned(rng.normal(size=shape), counts) for _ in range(2))

    @jax.jit
    def run(x, ids, mask, g):
        mean, of_mean = jax.vjp(lambda x: masked.segment_mean(x, ids, size, mask=mask, empty=9), x)
        p, of_p = jax.vjp(lambda x: masked.segment_softmax(x, ids, size, mask=mask), x)
        return mean, of_mean(jnp.ones_like(mean))[0], p, of_p(g)[0]

    mean, of_mean, p, of_p = run(x, ids, mask, g)
    means = [oracles.reduce("mean", x, m, 0, empty=9) for m in members]
    weights = [oracles.reduce("logsumexp", x, m, 0)[1] for m in members]
    g, zero = np.where(counts, g, 0), np.zeros(shape)
    assert_close(mean, np.reshape([value for value, _ in means], (size, *shape[1:])))
    assert_close(of_mean, sum((slope for _, slope in means), zero))
    assert_close(p, sum(weights, zero))
    assert_close(of_p, sum((w * (g - (g * w).sum(0)) for w in weights), zero))


def test_mean_at_the_ends_of_the_range():
    x = np.array([3e38, 3e38, 2e-38, 2e-38, 3e38, 3e38, -3e38, np.inf, 1, np.nan, 1], np.float32)
    ids = np.array([0, 0, 1, 1, 2, 2, 2, 3, 3, 4, 4])
    mean, pullback = jax.vjp(lambda x: masked.segment_mean(x, ids, 5), x)
    np.testing.assert_allclose(mean, [3e38, 2e-38, 1e38, np.inf, np.nan], rtol=2e-7)
    assert_close(pullback(jnp.ones_like(mean))[0], 1 / np.bincount(ids)[ids], 1e-7)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32])
@pytest.mark.heavy
def test_long_segments(dtype):
    x = (np.random.default_rng(1).random(200_000) + 10).astype(dtype)
    ids = np.zeros(x.size, np.uint8)
    tolerance = 4 * float(jnp.finfo(dtype).eps)
    mean = masked.segment_mean(x, ids, 1)
    assert mean.dtype == dtype
    assert_close(mean, [x.astype(float).mean()], tolerance)
    length = 5000 if dtype == jnp.float16 else x.size  # Beyond that, the weights are subnormal.
    p = masked.segment_softmax(x[:length], ids[:length], 1)
    assert p.dtype == dtype
    assert_close(p, oracles.reduce("logsumexp", x[:length], True)[1], tolerance)


@jax.jit
def mean_weights_and_slope(x, ids, g):
    p, pullback = jax.vjp(lambda x: masked.segment_softmax(x, ids, 1000), x)
    return masked.segment_mean(x, ids, 1000), p, pullback(g)[0]


@pytest.mark.parametrize("period", [1, 64])
@pytest.mark.parametrize("case", ["equal", "offset", "ramp", "peaked"])
def test_a_long_segment_among_short_ones_keeps_its_digits(case, period):
    rng = np.random.default_rng(2)
    position = np.arange(2**18)
    ids = np.where(position % period == 0, 0, rng.integers(1, 1000, position.size))
    x = {
        "equal": np.full(ids.size, 0.1),
        "offset": 1000 + rng.random(ids.size),
        "ramp": position // 2**16 * 0.7,
        "peaked": np.where(position == 0, 0, -19.0),
    }[case].astype(np.float32)
    g = np.where(position < 2**17, 0.1, 0.7).astype(np.float32)
    mean, p, slope = map(np.asarray, mean_weights_and_slope(x, ids, g))
    long, tolerance = ids == 0, 4 * np.finfo(np.float32).eps
    w, g = oracles.reduce("logsumexp", x[long], True)[1], g[long].astype(float)
    assert_close(mean[0], x[long].astype(float).mean(), tolerance)
    assert_close(p[long], w, tolerance)
    # The gradient carries the errors of two sums, and its terms cancel.
    assert abs(slope[long] - w * (g - w @ g)).max() <= 2 * tolerance * (w * g).max()


def test_no_weight_exceeds_one():
    x = np.random.default_rng(3).uniform(-100, -20, (1000, 3)).astype(np.float32)
    x[0], x[:, 0] = [0, -80, -90], 0
    p = masked.segment_softmax(x.ravel(), np.arange(x.size) // 3, len(x))
    np.testing.assert_array_equal(p[::3], 1)


def test_ids_never_wrap():
    x = np.array([1, 2, 4], np.int32)
    with jax.enable_x64(False):
        assert masked.segment_mean(x, np.array([0, 2**32, -(2**32)]), 1) == 1
    mean = masked.segment_mean(x, np.array([127, -1, 44], np.int8), 300)
    np.testing.assert_array_equal(mean, np.bincount([127, 44], [1, 4], 300))


def test_complex_mean():
    mean = masked.segment_mean(np.array([1 + 2j, 3, np.nan]), np.array([1, 1, 5]), 2, empty=1j)
    np.testing.assert_array_equal(mean, [1j, 2 + 1j])
