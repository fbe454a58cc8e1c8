"""Softmax and its relatives, at infinite entries too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdiff import masked
from tests.masked import oracles
from tests.masked.oracles import assert_close, poisoned

INF = np.inf


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((4, 5), -1, jnp.float64),
        ((4, 5), 0, jnp.float32),
        ((4, 3, 2), (1, 2), jnp.float64),
        ((4, 600), 1, jnp.bfloat16),
        ((4, 0), 1, jnp.float64),
    ],
)
def test_against_ragged_numpy(shape, axis, dtype):
    rng = np.random.default_rng(0)
    mask = rng.random(shape) < 0.7
    mask[1] = False
    x = poisoned((3 * rng.normal(size=shape) + 800).astype(dtype), mask)
    g = poisoned(rng.normal(size=shape).astype(dtype), mask)

    @jax.jit
    def run(x, mask, g):
        pairs = [
            jax.vjp(lambda x, f=f: f(x, mask, axis), x)
            for f in (masked.softmax, masked.log_softmax)
        ]
        return [(value, pullback(g)[0]) for value, pullback in pairs]

    (p, of_p), (log_p, of_log_p) = run(x, mask, g)
    expected = oracles.reduce("logsumexp", x, mask, axis)[1]
    g = np.where(mask, g.astype(float), 0)
    tolerance = 4 * float(jnp.finfo(dtype).eps)
    assert p.dtype == log_p.dtype == dtype
    assert_close(p, expected, tolerance)
    assert_close(log_p, np.log(expected, where=mask, out=np.full(shape, -INF)), tolerance)
    tolerance = max(tolerance, 1e-14)  # The next two references cancel in float64.
    assert_close(of_p, expected * (g - (g * expected).sum(axis, keepdims=True)), tolerance)
    assert_close(of_log_p, g - expected * g.sum(axis, keepdims=True), tolerance)


def test_infinite_entries():
    x = np.array([[-INF, -INF, -INF], [-INF, 2, 2], [INF, 1e308, -INF], [INF, 0, INF]])
    x = np.pad(x, [(0, 0), (0, 1)], constant_values=INF)
    mask = np.array([True, True, True, False])
    p = np.array([[0, 0, 0, 0], [0, 0.5, 0.5, 0], [1, 0, 0, 0], [0.5, 0, 0.5, 0]])

    value, pullback = jax.vjp(lambda x: masked.logsumexp(x, mask, 1, empty=9), x)
    assert_close(value, [-INF, 2 + np.log(2), INF, INF])
    assert_close(pullback(jnp.array([np.nan, 1, 1, 1]))[0], p)
    assert_close(masked.softmax(x, mask), p)
    assert_close(masked.log_softmax(x, mask), np.log(p, where=p > 0, out=np.full((4, 4), -INF)))
    slopes = jax.vmap(jax.jacrev(masked.softmax), (0, None))(x, mask)
    assert_close(slopes, [np.diag(row) - np.outer(row, row) for row in p])
    ids = np.repeat(np.arange(4), 4)
    assert_close(masked.segment_softmax(x.ravel(), ids, 4, mask=np.tile(mask, 4)), p.ravel())


def test_nan_fills_its_row_but_not_the_masked_entries():
    x, mask = np.array([[np.nan, INF, 1], [0, 0, 0]]), np.array([True, True, False])
    np.testing.assert_array_equal(masked.softmax(x, mask), [[np.nan, np.nan, 0], [0.5, 0.5, 0]])
    np.testing.assert_array_equal(masked.log_softmax(x, mask)[0], [np.nan, np.nan, -INF])


def test_integers_become_floats():
    p = masked.softmax(np.array([3, 9, 3], np.int8), np.array([1, 0, 1]))
    assert p.dtype == np.float32
    np.testing.assert_array_equal(p, [0.5, 0, 0.5])


def test_a_product_of_the_callers_is_rounded_once():
    c, s = np.float32(1 + 3e-7 * np.arange(7)), np.float32(1.7e7)
    mask, ids = np.arange(7) != 1, np.zeros(7, int)

    @jax.jit
    def run(c, s, mask):
        logs = masked.log_softmax(c * s, mask)
        return masked.softmax(c * s, mask), masked.segment_softmax(c * s, ids, 1, mask=mask), logs

    expected = oracles.reduce("logsumexp", c * s, mask)[1]
    p, in_segment, logs = run(c, s, mask)
    assert_close(p, expected, 5e-7)
    assert_close(in_segment, expected, 5e-7)
    assert_close(logs[mask], np.log(expected[mask]), 5e-7)
