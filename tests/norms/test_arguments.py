import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.testing import assert_allclose, assert_array_equal

import jaxdiff as jd


@given(st.data(), st.sampled_from([1, 2, 3, np.inf]), st.booleans())
@pytest.mark.heavy
def test_shapes_axes_and_masks(data, p, keepdims):
    shape = data.draw(hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3))
    axis = data.draw(st.none() | hnp.valid_tuple_axes(len(shape)))
    mask = data.draw(hnp.arrays(bool, shape))
    clean = np.where(mask, np.random.default_rng(0).normal(size=shape), 0)
    x = np.where(mask, clean, data.draw(st.sampled_from([np.nan, np.inf, 1e308])))

    @jax.jit
    def ours(x):
        value, pullback = jax.vjp(
            lambda x: jd.norm(x, p, axis=axis, keepdims=keepdims, where=mask), x
        )
        return value, *pullback(jnp.ones_like(value)), jd.normalize(x, p, axis=axis, where=mask)

    value, gradient, y = ours(x)
    if p == np.inf:
        n = np.abs(clean).max(axis, keepdims=True, initial=0)
    else:
        n = (np.abs(clean) ** p).sum(axis, keepdims=True) ** (1 / p)
    unit = clean / np.where(n == 0, 1, n)
    assert_allclose(value, n if keepdims else np.squeeze(n, axis), rtol=1e-14, strict=True)
    assert_allclose(y, unit, rtol=1e-14, strict=True)
    assert_allclose(gradient, np.sign(unit) * np.abs(unit) ** (p - 1), rtol=1e-14)


def test_a_masked_cotangent_does_not_leak():
    mask = np.array([True, False, True])
    _, pullback = jax.vjp(lambda x: jd.normalize(x, where=mask), np.array([3.0, np.nan, 4]))
    assert_allclose(pullback(np.array([1.0, np.nan, 0]))[0], np.array([16, 0, -12]) / 125)


Pair = collections.namedtuple("Pair", ["a", "b"])


@pytest.mark.parametrize("p", [1, 2, 3, np.inf])
@pytest.mark.heavy
def test_a_pytree_is_one_long_vector(p):
    tree = {
        "half": np.array([[1, -5]], np.float16),
        "pair": Pair(np.array([3 + 4j, 0], np.complex64), None),
        "empty": np.zeros((0, 2), np.float32),
    }
    flat = np.array([1, -5, 3 + 4j, 0])
    n = np.linalg.norm(flat, p)
    value, gradient = jax.value_and_grad(jd.norm)(tree, p)
    assert value.dtype == np.float32
    assert_allclose(value, n, rtol=3e-7)
    weights = np.array([0, 0.5, 0.5, 0]) if p == np.inf else (np.abs(flat) / n) ** (p - 1)
    for result, expected in (
        (gradient, np.sign(flat).conj() * weights),
        (jd.normalize(tree, p), flat / n),
        (jd.clip_norm(tree, 2, p), 2 * flat / n),
    ):
        assert jax.tree.map(lambda x: (x.shape, x.dtype), result) == jax.tree.map(
            lambda x: (x.shape, x.dtype), tree
        )
        assert_allclose(result["half"][0], expected[:2].real, rtol=1e-3)
        assert_allclose(result["pair"].a, expected[2:], rtol=5e-7)


def test_pytree_masks_and_empty_pytrees():
    tree = [np.array([3.0, np.nan]), 4.0]
    assert jd.norm(tree, where=[np.array([1, 0]), True]) == 5
    assert jd.squared_norm(tree, where=False) == 0
    assert jd.norm([np.ones((2, 2))], keepdims=True).shape == ()
    assert jd.norm({}) == jd.max_abs([]) == 0
    assert jd.normalize({}) == jd.clip_norm({}, 1.0) == {}


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    "x", [-3, 3.0, 3j, True, np.int8([-128]), np.uint8([3]), np.int32([3]), np.int64([3])], ids=repr
)
@pytest.mark.heavy
def test_integers_and_scalars_promote_as_in_jax_numpy(x, x64):
    with jax.enable_x64(x64):
        with jax.numpy_dtype_promotion("standard"):
            plain = jnp.linalg.norm(jnp.ravel(x))
        assert_array_equal(jd.norm(x), plain, strict=True)
        assert_array_equal(jd.normalize(x, np.inf), np.sign(x * 1))


def test_clip_norm_ceilings():
    x = np.array([[3.0, 4], [6, 8], [0, 0]])
    assert_allclose(jd.clip_norm(x, np.array([[10], [5], [1]]), axis=1), [[3, 4], [3, 4], [0, 0]])
    jacobian = jax.jit(jax.jacrev(jd.clip_norm))
    for point, ceiling in ((x[0], 5.0), (x[0], np.inf), (x[2], 1.0)):
        assert_array_equal(jacobian(point, ceiling), np.eye(2))
    assert_array_equal(jacobian(np.array([np.inf, 1]), np.inf), np.eye(2))
    assert_array_equal(jacobian(x[0], 0.0), 0)
    assert_array_equal(jacobian(x[2], 0.0), 0)
    assert np.isnan(jax.jit(jd.clip_norm)(x, -1.0)).all()
    assert np.isnan(jd.clip_norm(np.array([np.nan, 0.1]), 1.0)).all()


ONES = np.ones((2, 3))


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: jd.norm(ONES, 0.5), ValueError, "at least 1"),
        (lambda: jd.norm(ONES, -np.inf), ValueError, "at least 1"),
        (lambda: jd.norm(ONES, np.nan), ValueError, "at least 1"),
        (lambda: jd.norm(ONES, "fro"), TypeError, "Frobenius"),
        (lambda: jd.norm(ONES, None), TypeError, "must be a number"),
        (lambda: jax.jit(jd.norm)(ONES, 2), TypeError, "Make it static"),
        (lambda: jd.norm(ONES, axis=2), ValueError, r"axis 2 is out of range for shape \(2, 3\)"),
        (lambda: jd.norm(ONES, axis=(1, -1)), ValueError, "repeats"),
        (lambda: jd.norm(ONES, axis=1.0), TypeError, "integer axis"),
        (lambda: jd.norm([ONES], axis=0), TypeError, "single array"),
        (lambda: jd.norm(None), TypeError, "got None"),
        (lambda: jd.norm({"name": "text"}), TypeError, r"x\['name'\]"),
        (lambda: jd.norm([np.zeros(2, jax.dtypes.float0)]), TypeError, r"x\[0\].*float0"),
        (lambda: jd.norm(jax.random.key(0)), TypeError, "numeric"),
        (lambda: jd.norm(np.ma.masked_array(ONES)), TypeError, "masked array"),
        (lambda: jd.norm(ONES, where=ONES), TypeError, "boolean or integer"),
        (lambda: jd.norm(ONES, where=np.ones(3, bool)), ValueError, r"\(3,\).*\(2, 3\)"),
        (lambda: jd.norm([ONES], where=ONES > 0), ValueError, "one mask for each leaf"),
        (lambda: jd.clip_norm(ONES, -1), ValueError, "0 or more"),
        (lambda: jd.clip_norm(ONES, 1j), TypeError, "must be real"),
        (lambda: jd.clip_norm(ONES, np.ones(2), axis=1), ValueError, r"\(2,\).*\(2, 1\)"),
        (lambda: jd.divide(ONES, np.ones(2)), ValueError, r"`x` has \(2, 3\), `y` has \(2,\)"),
        (lambda: jd.cdist(ONES, np.ones(3)), ValueError, r"p\[None\]"),
        (lambda: jd.cdist(ONES, np.ones((2, 1))), ValueError, "expected shapes"),
        (lambda: jd.cdist(np.ones((2, 1, 1)), np.ones((3, 1, 1))), ValueError, "leading axes"),
        (lambda: jd.cosine_similarity(ONES, np.ones((2, 1))), ValueError, "differ in length"),
        (lambda: jd.angle_between(1.0, 2.0), ValueError, "no axes"),
    ],
)
def test_errors_name_the_cause(call, error, match):
    with pytest.raises(error, match=match):
        call()
