"""Value and gradient against exact arithmetic, over every dtype, order, pattern and scale."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdiff as jd
from tests.norms import oracle
from tests.norms.oracle import DTYPES, assert_ulps, exact

REAL = [
    [0, 0, 0, 0],
    [0.3, -0.7, 1, 0.55],
    [0, 0.75, 0, -1],
    [0, 0, -1, 0],
    [1, -1, 0.5, 1],
    [1, 0.99, -0.97, 0.6],
]
COMPLEX = [
    [0.3 + 0.2j, -0.7j, 0.1 - 1j, 0.55],
    [0.3 + 0.9j, 0.9 - 0.3j, -0.9 - 0.3j, 0],
    [1 + 1j, 0, 0.5j, -1 + 1j],
]


def cases(dtype):
    info = jnp.finfo(dtype)
    tiny, largest = float(info.tiny), float(info.max)
    scales = [1, 7, 16 * tiny, tiny**0.75, tiny**0.5, tiny**0.25, largest**0.5, largest**0.75]
    patterns = REAL + COMPLEX if dtype.kind == "c" else REAL
    rows = [np.multiply(row, s) for row in patterns for s in (*scales, largest / 3, largest)]
    rows += [[largest / 8, 1, -8 * tiny, 0], [tiny, 0, 0, -tiny]]
    if dtype.kind == "c":
        rows += [[5 + 12j, 13, -12 + 5j, 1], [8 + 15j, -17j, 3, 0]]
    return np.array(rows).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("p", [1, 1.0625, 1.5, 2, 3, 4.5, 100, np.inf])
@pytest.mark.heavy
def test_norm_and_normalize(dtype, p):
    g = np.array([0.5, -1, 0.25, 2]) * (1 - 0.5j if dtype.kind == "c" else 1)
    g = g.astype(dtype)

    @jax.jit
    def ours(x):
        y, pullback = jax.vjp(lambda x: jd.normalize(x, p), x)
        return *jax.value_and_grad(lambda x: jd.norm(x, p))(x), y, *pullback(g)

    # The magnitude of a complex entry is rounded before it is raised to the power.
    ulps = 4 + (p / 2 if dtype.kind == "c" and p < np.inf else 0)
    for x in cases(dtype):
        value, gradient, y, cotangent = ours(x)
        assert value.dtype == jnp.finfo(dtype).dtype
        assert gradient.dtype == y.dtype == dtype
        assert_ulps(value, oracle.norm(exact(x), p))
        expected = oracle.norm_gradient(exact(x), p)
        assert_ulps(gradient, expected, ulps, size=max(map(abs, expected)) if p > 3 else None)
        assert_ulps(y, oracle.normalize(exact(x), p))
        expected, size = oracle.normalize_pullback(exact(x), p, exact(g))
        assert_ulps(cotangent, expected, ulps, size=size)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_squared_norm(dtype):
    ours = jax.jit(jax.value_and_grad(jd.squared_norm))
    for x in cases(dtype):
        value, gradient = ours(x)
        assert_ulps(value, oracle.norm(exact(x), 2) ** 2)
        assert_ulps(gradient, 2 * exact(x.conj()))


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8"])
@pytest.mark.heavy
def test_max_abs_normalisation_is_exact_at_the_maximum(dtype):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(500, 40)) * 10 ** rng.uniform(-30, 30, (500, 1))).astype(dtype)
    assert (np.abs(jd.normalize(x, np.inf, axis=1)).max(1) == 1).all()
    for ceiling in (0.1, 3.0):
        largest = np.abs(jd.clip_norm(x, ceiling, np.inf, axis=1)).max(1)
        np.testing.assert_array_equal(largest, np.minimum(np.abs(x).max(1), ceiling))
    if dtype != "c8":
        peaks = jax.grad(lambda x: jd.max_abs(jd.normalize(x, np.inf, axis=1), axis=1).sum())
        np.testing.assert_array_equal(peaks(x), 0)


@pytest.mark.parametrize("p", [1, 2, np.inf])
def test_x64_off(p):
    x = cases(np.dtype("c8"))[::3, :3]
    with jax.enable_x64(False):
        y = jd.normalize(x, p, axis=1)
    assert_ulps(y, [oracle.normalize(row, p) for row in exact(x)])


SUBNORMAL = {
    "norm": (lambda x, y: jnp.stack([jd.norm(x, p) for p in (1, 2, 3, np.inf)]), 0),
    "normalize": (lambda x, y: jnp.stack([jd.normalize(x, p) for p in (1, 2, 3, np.inf)]), 0),
    "cosine_similarity": (jd.cosine_similarity, 0),
    "angle_between": (jd.angle_between, np.float32(np.pi / 2)),
    "divide": (lambda x, y: jd.divide(x, x, fill=7) + jd.divide(y, x), 7),
    "cdist": (lambda x, y: jd.cdist(x[None], -x[None]), 0),
}


@pytest.mark.parametrize("name", SUBNORMAL)
@pytest.mark.parametrize("unit", [np.float32(1), np.complex64(1 - 1j)], ids=["real", "complex"])
@pytest.mark.heavy
def test_a_subnormal_vector_is_zero_on_every_device(name, unit):
    op, expected = SUBNORMAL[name]

    def run(x, y):
        value, pullback = jax.vjp(op, x, y)
        return value, pullback(jnp.ones_like(value))

    x, y = (np.array(v, unit.dtype) * unit for v in ([1e-40, 0, -3e-42], [1, 2, 3]))
    value, gradients = jax.jit(run)(x, y)
    np.testing.assert_array_equal(value, expected)
    np.testing.assert_array_equal(gradients, 0)


def test_squares_that_underflow_alone_but_not_together():
    x = np.full(2**14, 2.0**-68, np.float32)
    assert jd.squared_norm(x) == 2.0**-122


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("p", [2, np.inf])
@pytest.mark.heavy
def test_clip_norm(dtype, p):
    info = jnp.finfo(dtype)
    g = np.array([0.5, -1, 0.25, 2]).astype(dtype)

    @jax.jit
    def ours(x, ceiling):
        y, pullback = jax.vjp(lambda x, c: jd.clip_norm(x, c, p), x, ceiling)
        return y, *pullback(g)

    for ceiling in np.array([2.5, 99 * float(info.tiny), float(info.max) / 99]).astype(info.dtype):
        for x in cases(dtype):
            y, x_bar, ceiling_bar = ours(x, ceiling)
            if oracle.norm(exact(x), p) <= float(ceiling):
                assert (np.asarray(y) == x).all() and (np.asarray(x_bar) == g).all()
                assert ceiling_bar == 0
                continue
            unit = oracle.normalize(exact(x), p)
            assert_ulps(y, unit * float(ceiling))
            expected, size = oracle.normalize_pullback(exact(x), p, exact(g))
            assert_ulps(x_bar, expected * float(ceiling), size=size * float(ceiling))
            assert_ulps(ceiling_bar, (unit @ exact(g)).real, size=4)


@pytest.mark.parametrize("p", [2, np.inf])
@pytest.mark.parametrize("dtype", [np.dtype("f4"), np.dtype("c8")], ids=str)
@pytest.mark.heavy
def test_each_row_has_its_own_scale(dtype, p):
    x = cases(dtype)
    expected = [oracle.normalize(row, p) for row in exact(x)]
    assert_ulps(jd.normalize(x, p, axis=1), expected)
    assert_ulps(jd.normalize(x.T, p, axis=0).T, expected)
    assert_ulps(jax.vmap(lambda row: jd.normalize(row, p))(x), expected)


@pytest.mark.parametrize("scale", [1e-37, 7e37])
@pytest.mark.parametrize("p", [1.5, 2, np.inf])
@pytest.mark.parametrize(
    "entries", [np.float32([3, -4]), np.complex64([3 + 1j, -4j])], ids=["real", "complex"]
)
@pytest.mark.heavy
def test_constants_that_xla_folds(entries, scale, p):
    x = jnp.asarray(entries) * scale
    y, gradient = jax.jit(lambda: (jd.normalize(x, p), jax.grad(jd.norm)(x, p)))()
    assert_ulps(y, oracle.normalize(exact(x), p))
    assert_ulps(gradient, oracle.norm_gradient(exact(x), p))
    g = x[::-1] * (64 if scale < 1 else 1 / 64)
    cotangent = jax.jit(lambda g: jax.vjp(lambda x: jd.normalize(x, p), x)[1](g)[0])(g)
    expected, size = oracle.normalize_pullback(exact(x), p, exact(g))
    assert_ulps(cotangent, expected, size=size)


@pytest.mark.parametrize("p", [1, 2, 3])
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_long_sums(dtype, p):
    x = np.random.default_rng(0).uniform(0, 0.5, 2**17).astype(dtype)
    assert_ulps(jd.norm(x, p), np.linalg.norm(x.astype(float), p))


@pytest.mark.parametrize("dtype", ["f4", "c16"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((70_001,), None), ((33, 40, 50), (1, 2)), ((2, 4096), 1), ((5000, 2), 0)]
)
@pytest.mark.heavy
def test_ties_and_nan_anywhere_in_a_long_vector(dtype, shape, axis):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, shape).astype(dtype)
    x.flat[[0, 16, 256, 1000, 1256, x.size - 1]] = [3, -3, 3, 3, -3, 3]
    ours = jax.jit(lambda x: jax.vjp(lambda x: jd.max_abs(x, axis=axis, keepdims=True), x))
    value, pullback = ours(x)
    top = np.abs(x).max(axis, keepdims=True)
    tied = np.abs(x) == top
    np.testing.assert_array_equal(value, top)
    expected = np.sign(x) * tied / tied.sum(axis, keepdims=True)
    np.testing.assert_allclose(pullback(jnp.ones_like(value))[0], expected, rtol=3e-7)
    for position in (0, 777, x.size - 1):
        poisoned = x.copy()
        poisoned.flat[position] = np.nan
        np.testing.assert_array_equal(ours(poisoned)[0], np.abs(poisoned).max(axis, keepdims=True))


@pytest.mark.parametrize("dtype", ["f4", "c16"])
@pytest.mark.parametrize("p", [1, 1.5, 2, 7, np.inf])
@pytest.mark.heavy
def test_nan_and_inf(p, dtype):
    x = np.ones((3, 5000), dtype)
    x[0, 7], x[1, 9], x[2, 7], x[2, 9] = np.nan, -np.inf, np.nan, np.inf
    np.testing.assert_array_equal(jd.norm(x, p, axis=1), [np.nan, np.inf, np.nan])
    assert np.isnan(jd.normalize(x, p, axis=1)[::2]).all()
