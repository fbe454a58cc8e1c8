import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxdiff as jd
from tests.norms import oracle
from tests.norms.oracle import assert_ulps, exact


def pairwise(x, y, weights):
    """Distances, and the gradients of their weighted sum, in float64."""
    difference = x.astype(float)[..., :, None, :] - y.astype(float)[..., None, :, :]
    distance = np.sqrt((difference**2).sum(-1))
    pull = difference * (weights / np.where(distance == 0, np.inf, distance))[..., None]
    return distance, pull.sum(-2), -pull.sum(-3)


@pytest.mark.parametrize(("n", "m", "d"), [(5, 4, 3), (301, 150, 37), (901, 400, 3)])
@pytest.mark.parametrize(("scale", "offset"), [(1e-3, 1e3), (1e-25, 0), (1e25, 0)])
@pytest.mark.parametrize("gap", [0, 0.3, 1e-5])
@pytest.mark.heavy
def test_cdist_of_close_coincident_and_extreme_points(n, m, d, scale, offset, gap):
    rng = np.random.default_rng(0)
    x, y = ((offset + scale * rng.normal(size=(2, k, d))).astype("f4") for k in (n, m))
    y[:, 1] = x[:, 2]
    y[:, 3] = x[:, 0] + gap * (y[:, 3] - offset)
    everything, nearest = rng.uniform(size=(2, n, m)).astype("f4"), np.zeros((2, n, m), "f4")
    nearest[:, 0, 3] = 1e-20 * scale**0.5
    distance, pullback = jax.vjp(jd.cdist, x, y)
    for weights in everything, nearest:
        expected, *gradients = pairwise(x, y, weights)
        assert_allclose(distance, expected, rtol=5e-7)
        for result, gradient in zip(pullback(weights), gradients, strict=True):
            assert_allclose(result, gradient, atol=1e-6 * np.abs(gradient).max())


def test_cdist_of_many_points_on_different_scales():
    rng = np.random.default_rng(0)
    x, y = (rng.normal(size=(2, k, 37)) * 10 ** rng.uniform(-30, 30, (k, 1)) for k in (301, 150))
    x, y, weights = x.astype("f4"), y.astype("f4"), np.ones((2, 301, 150), "f4")
    distance, pullback = jax.vjp(jd.cdist, x, y)
    expected, *gradients = pairwise(x, y, weights)
    assert_allclose(distance, expected, rtol=5e-7)
    for result, gradient in zip(pullback(weights), gradients, strict=True):
        assert_allclose(result, gradient, atol=1e-6 * np.abs(gradient).max())
    x[0, 7, 5] = np.nan
    assert_array_equal(np.isnan(jd.cdist(x, y)), np.isnan(pairwise(x, y, weights)[0]))


@pytest.mark.parametrize(("n", "m", "d"), [(2, 3, 40_000), (1, 200_000, 2), (50_000, 2, 40)])
@pytest.mark.heavy
def test_cdist_keeps_its_digits_along_a_long_axis(n, m, d):
    rng = np.random.default_rng(0)
    x, y = (
        np.float32(0.01 * rng.normal(size=(n, d))),
        np.float32(0.01 * rng.normal(size=(m, d)) + 1),
    )
    distance, pullback = jax.vjp(jd.cdist, x, y)
    expected, *gradients = pairwise(x, y, np.ones((n, m)))
    assert_allclose(distance, expected, rtol=5e-7)
    for result, gradient in zip(pullback(np.ones((n, m), "f4")), gradients, strict=True):
        assert_allclose(result, gradient, rtol=2e-6)


def test_cdist_of_many_points_with_a_distance_that_overflows():
    x, y = (np.random.default_rng(k).normal(size=(2, k, 37)).astype("f4") for k in (301, 150))
    x[:, 0], weights = 3e38, np.ones((2, 301, 150), "f4")
    distance, pullback = jax.vjp(jd.cdist, x, y)
    assert np.isposinf(distance[:, 0]).all()
    for result, gradient in zip(pullback(weights), pairwise(x, y, weights)[1:], strict=True):
        assert_allclose(result, gradient, atol=1e-6 * np.abs(gradient).max())
    huge = np.full_like(x, 3e38), np.full_like(y, 3e38)
    assert not any(g.any() for g in jax.vjp(jd.cdist, *huge)[1](weights))


def test_cdist_of_many_complex_points_that_broadcast():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(3, 100, 6, 2)), rng.normal(size=(90, 6, 2))
    distance, pullback = jax.vjp(jd.cdist, x @ [1, 1j], y @ [1, 1j])
    weights = rng.normal(size=distance.shape)
    expected, _, pull = pairwise(x.reshape(3, 100, 12), y.reshape(90, 12), weights)
    assert_allclose(distance, expected)
    assert_allclose(pullback(weights)[1], pull.sum(0).reshape(y.shape) @ [1, -1j])


@pytest.mark.slow
def test_curvature_of_many_coincident_points_is_refused_and_safe_finds_it():
    x, v = np.random.default_rng(0).normal(size=(2, 100, 16))
    x[1] = x[0]
    expected = 4 * (len(v) * v - v.sum(0))

    def product(loss):
        return jax.jit(lambda x: jax.jvp(jax.grad(loss), (x,), (v,))[1])(x)

    def loss(x):
        return (jd.cdist(x, x) ** 2).sum()

    plain = product(loss)
    assert np.isnan(plain[:2]).all()
    assert_allclose(plain[2:], expected[2:])
    assert_allclose(product(jd.safe(loss)), expected)


@pytest.mark.heavy
def test_cdist_in_blocks_in_forward_mode_and_at_second_order():
    rng = np.random.default_rng(0)
    x, y, v = rng.normal(size=(3, 200, 32))
    ones = np.ones((200, 200))

    def total(x):
        return jd.cdist(x, y).sum()

    assert_allclose(jax.jvp(total, (x,), (v,))[1], np.vdot(pairwise(x, y, ones)[1], v))
    ahead, behind = (pairwise(x + h * v, y, ones)[1] for h in (1e-5, -1e-5))
    product = (ahead - behind) / 2e-5
    assert_allclose(jax.jvp(jax.grad(total), (x,), (v,))[1], product, atol=1e-6)
    assert_allclose(jax.grad(lambda x: jax.jvp(total, (x,), (v,))[1])(x), product, atol=1e-6)


@pytest.mark.parametrize("n", [5, 200])
@pytest.mark.heavy
def test_cdist_of_points_that_were_just_scaled(n):
    def diagonal(x):
        return jnp.trace(jd.cdist(0.7 * x, 0.7 * x)) + jd.cdist(0.7 * x, (0.7 * x)[:1])[0, 0]

    x = np.random.default_rng(0).normal(size=(n, 32)).astype("f4")
    value, gradient = jax.jit(jax.value_and_grad(diagonal))(x)
    assert value == 0
    assert_array_equal(gradient, 0)


@pytest.mark.heavy
def test_cdist_never_holds_all_the_differences():
    points = jax.ShapeDtypeStruct((4000, 64), "f4")
    step = jax.jit(jax.value_and_grad(lambda x, y: jnp.sin(jd.cdist(x, y)).sum(), (0, 1)))
    for run in step, jax.jit(lambda x, y: jax.jvp(jd.cdist, (x, y), (y, x))):
        used = run.lower(points, points).compile().memory_analysis().temp_size_in_bytes
        assert used < 5 * 4000 * 4000 * 4


def test_cdist_shapes_and_dtypes():
    assert jd.cdist(np.ones((5, 1, 2, 3)), np.ones((4, 6, 3))).shape == (5, 4, 2, 6)
    assert jd.cdist(np.ones((0, 3)), np.ones((4, 3))).shape == (0, 4)
    assert_array_equal(jd.cdist(np.ones((2, 0)), np.ones((1, 0))), [[0], [0]])
    assert_array_equal(
        jd.cdist(np.uint8([[0]]), np.uint8([[200]])), np.float32([[200]]), strict=True
    )
    assert_array_equal(
        jd.cdist(np.float16([[3e2]]), np.float16([[0]])), np.float16([[3e2]]), strict=True
    )
    assert jd.cdist(np.array([[3j]]), np.array([[4.0]])) == 5


@pytest.mark.parametrize("scale", [1e-15, 1, 1e25])
@pytest.mark.parametrize("side", [1, -1])
@pytest.mark.parametrize("t", [1e-20, 1e-6, 1e-3, 1])
def test_angles_near_zero_and_pi(t, side, scale):
    x, y = np.float32([2 * scale, 0]), np.float32([side * scale, t * scale])
    angle, (x_bar, y_bar) = jax.value_and_grad(jd.angle_between, (0, 1))(x, y)
    a, b = y.astype(float)
    assert_allclose(angle, np.arctan2(b, a), rtol=5e-7)
    assert_allclose(x_bar * scale, [0, -0.5], atol=3e-7)
    assert_allclose(y_bar * scale, np.array([-b, a]) / (a * a + b * b) * scale, atol=5e-7)
    assert_allclose(jd.cosine_similarity(x, y), a / np.hypot(a, b), rtol=5e-7)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.heavy
def test_small_angles_keep_their_digits_in_any_basis(dtype):
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, 6, 5))
    y = 3.7 * x + noise * np.finfo(dtype).eps ** np.linspace(0, 1, 6)[:, None]
    x, y = x.astype(dtype), y.astype(dtype)
    angles, pullback = jax.vjp(jd.angle_between, x, y)
    gradients = pullback(np.ones(6, dtype))[1]
    for angle, gradient, u, v in zip(angles, gradients, exact(x), exact(y), strict=True):
        length = oracle.norm(v, 2)
        u, v = oracle.normalize(u, 2), v / length
        expected = oracle.mp.acos((u @ v).real)
        assert_ulps(angle, expected)
        slope = (v * (u @ v) - u) / oracle.mp.sin(expected) / length
        assert_ulps(gradient, slope, size=1 / length)


@pytest.mark.parametrize(("side", "expected"), [(1, 0), (-1, np.pi)])
@pytest.mark.heavy
def test_equal_and_opposite_vectors(side, expected):
    x = np.random.default_rng(0).normal(size=(200, 7)).astype("f4").astype(float)
    angle, pullback = jax.vjp(jd.angle_between, x, 3 * side * x)
    assert_array_equal(angle, expected)
    assert_allclose(pullback(np.ones(200)), 0, atol=1e-15)
    assert np.abs(jd.cosine_similarity(x, side * x)).max() == 1
    hessian = jax.hessian(jd.cosine_similarity)(x[0], side * x[0])
    unit = x[0] / np.linalg.norm(x[0])
    assert_allclose(hessian, side * (np.outer(unit, unit) - np.eye(7)) / (x[0] @ x[0]), atol=1e-14)


@pytest.mark.parametrize(
    ("op", "value"), [(jd.cosine_similarity, 0), (jd.angle_between, np.pi / 2)]
)
@pytest.mark.parametrize("other", [0.0, 1.0])
@pytest.mark.slow
def test_a_zero_vector(op, value, other):
    x, y = np.zeros(2), np.full(2, other)
    assert op(x, y) == op(y, x) == value
    assert_array_equal(jax.grad(op, (0, 1))(x, y), 0)
    assert_array_equal(jax.jit(jax.hessian(op, (0, 1)))(x, y), 0)
    assert np.isnan(op(x, y + np.nan))


@pytest.mark.heavy
def test_axis_broadcasting_and_complex_vectors():
    x, y = np.random.default_rng(0).normal(size=(2, 3, 4))
    expected = (x * y[:, :1]).sum(0) / np.linalg.norm(x, axis=0) / np.linalg.norm(y[:, 0])
    assert_allclose(jd.cosine_similarity(x, y[:, :1], axis=0), expected)
    assert_allclose(jd.angle_between(x.T, y[:, 0]), np.arccos(expected))
    assert_allclose(jd.angle_between(np.array([1j]), np.array([1 + 1j])), np.pi / 4)
