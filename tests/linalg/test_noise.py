"""Small values that are real keep their terms, and those that are rounding do not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdiff as jd
from tests.linalg.oracle import dot, h, quick_jit

pytestmark = pytest.mark.slow


def tangents(fun, dtype, a, e):
    found = quick_jit(lambda a, e: jax.jvp(fun, (a,), (e,))[1])(a.astype(dtype), e.astype(dtype))
    return jax.tree.map(lambda x: np.asarray(x).astype(float), found)


def errors(found, expected):
    return np.linalg.norm(found - expected, axis=(1, 2)) / np.linalg.norm(expected, axis=(1, 2))


def bases(rng, count, n):
    return np.linalg.qr(rng.normal(size=(count, n, n)))[0]


def projector(q):
    return dot(q, h(q))


def test_small_values_that_are_resolved_keep_their_terms():
    """Perturbation theory in the known eigenbasis. The last matrices are singular."""
    rng = np.random.default_rng(0)
    decaying, tiny = [1, 3e-6, 3e-7, 1e-7], [1, 1e-12, 1e-13, 1e-15]
    s = np.array([decaying, tiny, np.multiply(decaying, 1e9), *[decaying] * 50])
    u = np.concatenate([[np.eye(4)] * 3, bases(rng, 50, 4)])
    e = rng.normal(size=u.shape)
    rows, columns, kept = s[:, :, None], s[:, None], np.arange(4) < 2
    cut = (kept[:, None] != kept[None]) / np.maximum(np.abs(rows - columns), 1e-300)
    large, small = np.maximum(rows, columns), np.minimum(rows, columns)
    expected = (
        np.outer(kept, kept) * e + cut * large * (large * e + small * h(e)) / (rows + columns),
        cut * (e + h(e)) / 2,
        (e - h(e)) / (rows + columns),
    )
    x, dx = rng.normal(size=(2, 200, 4, 1))
    x[::2, 2:] = 0
    change = dx @ h(x) + x @ h(dx)

    def run(a):
        u, p = jd.linalg.polar(a)
        span = projector(jd.linalg.dominant_subspace(a, 2))
        best, plain = jd.linalg.low_rank(a, 2), projector(jnp.linalg.eigh(a)[1][..., 2:])
        return (best, span, u), (best, dot(span, a), p), plain

    a = np.concatenate([u * columns @ h(u), x @ h(x)])
    changes = np.concatenate([u @ e @ h(u), change])
    resolved, singular, plain = tangents(run, np.float32, a, changes)
    for found, wanted in zip(resolved, expected, strict=True):
        np.testing.assert_allclose(found[:3], wanted[:3], rtol=1e-4, atol=1e-12)
    # In a random basis, rounding moves the gap at the cut by some percent, for JAX as for us.
    for found, wanted in zip(resolved[:2], expected[:2], strict=True):
        assert np.median(errors(found[: len(s)], u @ wanted @ h(u))) < 0.05
    assert errors(resolved[1][3 : len(s)], plain[3 : len(s)]).max() < 1e-4
    for found in singular:
        assert errors(found[len(s) :], change).max() < 5e-6


def test_a_small_negative_eigenvalue_outranks_a_smaller_positive_one():
    a = np.diag(np.float32([1, 5e-6, -7e-6]))
    w, _ = quick_jit(lambda a: jd.linalg.truncated_eigh(a, 2))(a)
    np.testing.assert_allclose(w, [1, -7e-6], rtol=1e-6)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_ties_are_ties_and_gaps_are_gaps(dtype):
    """A cluster's projector, and one vector across a gap of a few ulps, in closed form."""
    rng, eps = np.random.default_rng(1), float(jnp.finfo(dtype).eps)
    u, weights = bases(rng, 100, 4), rng.normal(size=(4, 4))
    weights += weights.T

    def loss(a):
        return jnp.sum(projector(jd.linalg.eigh(a)[1][..., :2]) * weights[None].astype(dtype))

    narrow = np.diag([0.25, 1, 1 + 2 * eps, 3])
    a = np.concatenate([u * [1, 1, 2, 3] @ h(u), narrow[None]]).astype(dtype)
    found = np.asarray(quick_jit(jax.grad(loss))(a)).astype(float)
    turns = np.array([[0, 0, -1, -0.5]] * 2 + [[-1, -1, 0, 0], [-0.5, -0.5, 0, 0]])
    assert errors(found[:-1], u @ (h(u) @ weights @ u * turns) @ h(u)).max() < 8 * eps
    np.testing.assert_allclose(found[-1, 1, 2], -weights[1, 2] / (2 * eps), rtol=2 * eps)


def test_half_precision_zeros_are_zeros():
    """For a = x xᵀ of rank one, tr √a = ‖x‖, and the null space of `svd` follows x."""
    rng, dtype = np.random.default_rng(2), jnp.bfloat16
    x, dx = rng.normal(size=(2, 200, 4, 1))
    size = np.linalg.norm(x, axis=1, keepdims=True)
    x, dx = x / size, dx / size
    change, radial = dx @ h(x) + x @ h(dx), h(x) @ dx

    def run(a):
        null = projector(jd.linalg.svd(a)[0][..., 1:])
        return jd.linalg.matrix_function(a, jnp.sqrt), null, jnp.matmul(*jd.linalg.qr(a))

    expected = change - radial * projector(x), 2 * radial * projector(x) - change, change
    found = tangents(run, dtype, projector(x), change)
    for each, wanted in zip(found, expected, strict=True):
        bound = 8 * float(jnp.finfo(dtype).eps) * np.abs(change).max(axis=(1, 2), keepdims=True)
        assert np.all(np.abs(each - wanted) <= bound)
