"""The seven reductions against ragged NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxdiff import masked
from tests.masked import oracles
from tests.masked.oracles import assert_close, poisoned

NAMES = tuple(oracles.REDUCTIONS)
MOMENTS = ("mean", "var", "std")
INF = np.inf


@partial(jax.jit, static_argnames=("names", "axis", "ddof"))
def evaluate(x, mask, names=NAMES, axis=None, ddof=None, **options):
    """Values and gradients of several reductions, from one compilation."""
    if ddof is not None:
        options["ddof"] = ddof
    results = {}
    for name in names:
        op = partial(getattr(masked, name), mask=mask, axis=axis, keepdims=True, **options)
        value, pullback = jax.vjp(op, x)
        results[name] = value, pullback(jnp.ones_like(value))[0]
    return results


def check(x, mask, names=NAMES, axis=None, tolerance=1e-13, **options):
    for name, (value, gradient) in evaluate(x, mask, names, axis, **options).items():
        expected, slope = oracles.reduce(name, x, mask, axis, **options)
        assert value.dtype == (x.real.dtype if name in ("var", "std") else x.dtype)
        assert_close(value, expected, tolerance, name)
        assert_close(gradient, slope, tolerance, name)
        assert not np.asarray(gradient)[~np.broadcast_to(mask, x.shape)].any()


@st.composite
def problems(draw):
    shape = tuple(draw(st.lists(st.sampled_from([3, 5, 2, 1, 0]), max_size=3)))
    axes = [a - len(shape) * draw(st.booleans()) for a in range(len(shape))]
    subset = tuple(a for a in axes if draw(st.booleans()))
    axis = draw(st.sampled_from([*axes, subset, None]))
    return shape, tuple(draw(st.sampled_from([n, n, 1])) for n in shape), axis


@settings(max_examples=12)
@given(problems())
@example(((3, 0), (3, 1), 1))
@example(((2, 3, 5), (2, 1, 5), (-1, 1)))
@pytest.mark.slow
def test_shapes_axes_and_masks(problem):
    shape, mask_shape, axis = problem
    rng = np.random.default_rng(0)
    for density in (0, 0.3, 0.7, 1):
        mask = np.asarray(rng.random(mask_shape) < density)
        for x in (rng.normal(size=shape), rng.integers(1, 4, shape) / 4):
            check(poisoned(np.asarray(x), mask), mask, axis=axis)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32])
@pytest.mark.heavy
def test_long_rows_accumulate_in_float32(dtype):
    rng = np.random.default_rng(1)
    mask = rng.random((3, 4096)) < np.array([[0.9], [0.0], [0.5]])
    x = poisoned((rng.normal(size=mask.shape) + 3).astype(dtype), mask)
    tolerance = float(jnp.finfo(dtype).eps) * (4 if dtype == jnp.float32 else 1)
    with jax.enable_x64(False):
        check(x, mask, axis=1, tolerance=tolerance)


def test_many_long_rows_with_constant_and_empty_ones():
    rng = np.random.default_rng(1)
    mask, x = rng.random((70, 1003)) < 0.7, np.float32(rng.normal(size=(70, 1003)) + 1)
    mask[0], mask[1], x[2], x[3], x[4] = False, np.arange(1003) == 1001, 0.1, 0, -7e-3
    check(poisoned(x, mask), mask, MOMENTS, 1, tolerance=5e-7)
    x[5] = np.where(np.arange(1003) % 2, 1e-30, -1e-30)  # Its squares underflow.
    mask[5] = np.arange(1003) < 1002
    assert_close(masked.std(x, mask, 1)[5], np.float32(1e-30), 5e-7)


def test_counts_above_the_range_of_float16():
    x = jnp.full(70_000, 3, jnp.float16)
    assert masked.mean(x, x > 0) == 3


def test_counts_in_blocks_along_any_axis():
    rng = np.random.default_rng(2)
    mask = rng.random((22, 1024, 3)) < 0.6
    check(poisoned(rng.normal(size=mask.shape) + 1, mask), mask, ("mean",), axis=(0, 1))


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.heavy
def test_complex(dtype):
    rng = np.random.default_rng(3)
    mask = rng.random((3, 6)) < np.array([[0.8], [0], [1]])
    z = rng.normal(size=mask.shape) + 1j * rng.normal(size=mask.shape)
    for x in (z, z * 1e-15, z.real + 0.1j, 1e30 + 1e-15j * z.imag):
        names = ("sum", *MOMENTS) if x.real.max() < 1e30 else ("sum", "mean")
        check(poisoned(x.astype(dtype), mask), mask, names, 1, 4 * np.finfo(dtype).eps)
    tiny = np.array([1e30 + 1e-30j, 1e30 - 1e-30j], dtype)
    assert_close(masked.std(tiny, True), 1e-30, 1e-7)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, np.int64])
@pytest.mark.heavy
def test_integers_promote_as_in_jax_numpy(dtype):
    x = np.array([[200, 0, 100, 7], [1, 2, 3, 4]]).astype(dtype)
    mask = np.array([[2, 1, -1, 0], [0, 0, 0, 0]])
    results = jax.jit(lambda x: {n: getattr(masked, n)(x, mask, 1) for n in NAMES})(x)
    for name, value in results.items():
        with jax.numpy_dtype_promotion("standard"):
            assert value.dtype == jax.eval_shape(getattr(jnp, name, jnp.mean), x).dtype
        assert_close(value, oracles.reduce(name, x, mask != 0, 1)[0][:, 0], 2e-7, name)


def test_variance_of_large_integers():
    x = np.array([2**31 - 1, 2**31 - 3, -(2**31)], np.int32)
    assert masked.var(x, x > 0) == 1
    assert_close(masked.std(x, True), x.astype(float).std(), 2e-7)


@pytest.mark.parametrize("length", [5, 40_000])
@pytest.mark.heavy
def test_nan_that_counts_gives_nan(length):
    x = np.ones((3, length), np.float32)
    x[1] = -INF
    x[0, 0] = x[1, -2] = np.nan
    mask = np.arange(length) != 1
    for name, (value, gradient) in evaluate(x, mask, axis=1).items():
        np.testing.assert_array_equal(np.isnan(value[:, 0]), [True, True, False], name)
        assert not gradient[:, 1].any()
        if name not in ("sum", "mean"):
            assert np.isnan(gradient[:2, mask]).all(), name
    assert np.isnan(masked.var(np.array([np.nan]), True, ddof=1))


@pytest.mark.parametrize("repeats", [1, 10_000])
def test_padding_never_ties_with_infinities(repeats):
    x = np.array([[-INF, -INF, -INF, -INF], [INF, INF, INF, INF], [INF, 1, INF, -INF]], np.float32)
    mask = np.array([[True, False, True, True]])
    check(np.tile(x, repeats), np.tile(mask, repeats), ("max", "min"), 1, 1e-7)


def test_infinite_means():
    x = np.array([[INF, 1.0], [-INF, -INF]])
    check(x, np.True_, ("sum", "mean"), 1)
    assert np.isnan(masked.var(x, True, 1)).all()


@pytest.mark.parametrize(
    ("dtype", "scales"),
    [(np.float32, [1e-36, 1e-25, 1e-18, 1e18, 1e25, 1e38]), (np.float64, [1e-305, 1e-150, 5e307])],
)
@pytest.mark.parametrize("length", [200, 66_000], ids=["apart", "in one pass"])
@pytest.mark.heavy
def test_extreme_scales(dtype, scales, length):
    rng = np.random.default_rng(4)
    mask = rng.random(length) < 0.8
    info = np.finfo(dtype)
    for scale in scales:
        # Among many partial sums of tiny entries, some would cancel to a subnormal number.
        for low in (-1, 1) if length < 1000 or scale > info.tiny / info.eps else (1,):
            x = (rng.uniform(low, 3, mask.shape) * scale).astype(dtype)
            x = poisoned(x * (abs(x) >= info.tiny), mask)  # XLA reads subnormal numbers as 0.
            for name, (value, gradient) in evaluate(x, mask, MOMENTS).items():
                expected, slope = oracles.reduce(name, x, mask)
                if expected > info.max:
                    assert value == INF
                elif abs(expected) < info.tiny:
                    assert value < info.tiny
                else:
                    assert_close(value, expected, 4 * info.eps, f"{name} at {scale}")
                normal = (abs(slope) >= info.tiny) | (slope == 0)
                assert (abs(np.asarray(gradient)[~normal]) <= info.tiny).all()
                gradient = np.where(normal, gradient, slope)
                assert_close(gradient, slope, 4 * info.eps, f"{name} at {scale}")


def test_a_gradient_in_range_whose_deviation_is_not():
    x, mask = np.full(200, -3e38, np.float32), np.ones(200, bool)
    x[0] = 3e38
    for name, (_, gradient) in evaluate(x, mask, MOMENTS).items():
        assert_close(gradient, oracles.reduce(name, x, mask)[1], 5e-7, name)
    v = np.arange(200, dtype=np.float32)
    curvature = jax.jit(lambda x, v: jax.jvp(lambda x: jax.grad(masked.var)(x, mask), (x,), (v,)))
    assert_close(curvature(x, v)[1], (v - v.mean()) / 100, 5e-7)


@pytest.mark.parametrize("length", [7, 5000, 66_000])
@pytest.mark.heavy
def test_a_product_of_the_callers_is_rounded_once(length):
    mask = np.arange(length) != 1
    fused = jax.jit(lambda c, s, mask: evaluate(c * s, mask))
    close = 1 + 3e-7 * np.random.default_rng(7).random(length)
    for c in np.float32([np.full(length, 0.1), close]):
        for s in np.float32([0.3, 1.7e8]):
            for name, (value, gradient) in fused(c, s, mask).items():
                expected, slope = oracles.reduce(name, c * s, mask)
                assert_close(value, expected, 1e-6, name)
                assert_close(gradient, slope, 1e-6, name)


@pytest.mark.parametrize("scale", [1e-30, 1e38])
def test_a_constant_array_at_an_extreme_scale(scale):
    x, mask = np.float32([1, 3, 2.5, 2, 3]) * np.float32(scale), np.arange(5) != 3
    names = ("mean", "std", "max", "logsumexp")
    for name, (value, gradient) in jax.jit(partial(evaluate, x, names=names))(mask).items():
        expected, slope = oracles.reduce(name, x, mask)
        assert_close(value, expected, 5e-7, name)
        assert_close(gradient, slope, 5e-7, name)


def test_a_variance_in_range_whose_sum_of_squares_is_not():
    noise = np.random.default_rng(6).normal(size=5000)
    for centre in (0, 1e21, 1e24):
        check((centre + 1e19 * noise).astype(np.float32), np.True_, ("var", "std"), tolerance=5e-7)


@pytest.mark.parametrize("ddof", [0, 1, 2.5])
@pytest.mark.heavy
def test_large_mean_and_ddof(ddof):
    rng = np.random.default_rng(5)
    mask = np.arange(500) < np.array([[500], [300], [3], [2], [1], [0]])
    for offset in (0, 1e3, 1e6, 1.6e7):
        x = poisoned((rng.normal(size=mask.shape) + offset).astype(np.float32), mask)
        check(x, mask, ("var", "std"), 1, 5e-7, ddof=ddof, empty=-1.0)


@pytest.mark.parametrize("length", [3000, 66_000])
def test_one_entry_a_rounding_step_away(length):
    x = np.full(length, 0.1, np.float32)
    x[7] = np.nextafter(x[7], np.float32(1))
    check(x, np.True_, ("var", "std"), tolerance=1e-6)


@pytest.mark.parametrize("length", [3, 7, 100_003])
@pytest.mark.heavy
def test_equal_entries_have_exactly_no_spread(length):
    x = np.array([0.1, -1 / 3, 0, 1e-37, 3e38], np.float32)[:, None] * np.ones(length, np.float32)
    for value, gradient in evaluate(x, True, ("var", "std"), 1).values():
        assert not value.any()
        assert not gradient.any()


def test_hessians_at_equal_entries():
    x, mask = jnp.array([0.1, 0.1, np.nan, 0.1]), np.array([True, True, False, True])
    centring = (np.eye(4) - 1 / 3) * np.outer(mask, mask)
    assert_close(jax.jit(jax.hessian(masked.var))(x, mask), 2 / 3 * centring)
    assert (np.isnan(jax.jit(jax.hessian(masked.std))(x, mask)) == np.outer(mask, mask)).all()
    assert not jax.jvp(lambda x: jax.grad(masked.std)(x, mask), (x,), (jnp.full(4, 1e300),))[
        1
    ].any()


def test_third_derivative_of_std():
    x, mask = np.array([0.3, 2.0, np.nan, -1.0]), np.array([True, True, False, True])
    v = np.array([1.0, -2.0, 0.0, 0.5])

    def third(f):
        return jax.jit(jax.grad(jax.grad(jax.grad(lambda t: f(x + t * v)))))(0.0)

    assert_close(third(lambda x: masked.std(x, mask)), third(lambda x: jnp.std(x[mask])), 1e-12)


@pytest.mark.parametrize("name", NAMES)
def test_empty_is_traced_and_takes_the_gradient(name):
    x, mask = jnp.array([[1.0, 2.0], [np.nan, INF]]), jnp.array([[True], [False]])

    def loss(x, empty):
        return getattr(masked, name)(x, mask, 1, empty=empty)[1]

    value, (slope, of_empty) = jax.jit(jax.value_and_grad(loss, (0, 1)))(x, jnp.array([5.0, 7.0]))
    assert value == 7
    assert not slope.any()
    np.testing.assert_array_equal(of_empty, [0, 1])


def test_vector_mask_lies_along_the_axis():
    x, mask = np.arange(9.0).reshape(3, 3), np.array([True, False, True])
    np.testing.assert_array_equal(masked.sum(x, mask, 0), x[mask].sum(0))
    np.testing.assert_array_equal(masked.sum(x, mask, -1), x[:, mask].sum(1))


def test_python_scalars():
    assert [masked.sum(2, True), masked.mean(2.5, 1), masked.max(2.0, False)] == [2, 2.5, 0]
