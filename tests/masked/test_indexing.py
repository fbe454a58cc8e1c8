"""take, take_along_axis, nonzero and compress against NumPy's indexing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxdiff import masked
from tests.masked.oracles import assert_close, poisoned

shapes = st.lists(st.sampled_from([3, 4, 1, 0]), min_size=1, max_size=3).map(tuple)


def check_gather(op, x, sources):
    """`sources` holds the flat position in `x` of each result, or -1 for a fill of 7."""
    x = poisoned(x, np.isin(np.arange(x.size), sources).reshape(x.shape))
    g = poisoned(np.random.default_rng(0).normal(size=sources.shape), sources >= 0)

    @jax.jit
    def run(x, g):
        value, pullback = jax.vjp(op, x)
        return value, pullback(g)[0]

    value, gradient = run(x, g)
    np.testing.assert_array_equal(value, np.append(x, 7)[sources], strict=True)
    expected = np.zeros(x.size + 1)
    np.add.at(expected, sources[sources >= 0], g[sources >= 0])
    assert_close(gradient, expected[:-1].reshape(x.shape))


def positions(shape, axis):
    """Flat positions, with an extra last slice of -1 along `axis`."""
    widths = [(0, int(a == axis % len(shape))) for a in range(len(shape))]
    return np.pad(np.arange(np.prod(shape)).reshape(shape), widths, constant_values=-1)


@settings(max_examples=10)
@given(shapes, st.sampled_from([(5,), (2, 3), (), (0,)]), st.data())
def test_take(shape, index_shape, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    rng = np.random.default_rng(1)
    indices = rng.integers(-2, shape[axis] + 2, index_shape)
    mask = (indices >= 0) & (indices < shape[axis]) & (rng.random(index_shape) < 0.8)
    sources = np.take(positions(shape, axis), np.where(mask, indices, -1), axis)
    x = rng.normal(size=shape)
    check_gather(lambda x: masked.take(x, indices, axis, mask=mask, fill=7), x, np.asarray(sources))


@settings(max_examples=10)
@given(shapes, st.data())
def test_take_along_axis(shape, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    index_shape = [data.draw(st.sampled_from([2 if n == 1 else n, 1])) for n in shape]
    index_shape[axis] = data.draw(st.sampled_from([5, 1, 0]))
    rng = np.random.default_rng(2)
    indices = rng.integers(-1, shape[axis] + 1, index_shape)
    mask = (indices >= 0) & (indices < shape[axis])
    sources = np.take_along_axis(positions(shape, axis), np.where(mask, indices, -1), axis)
    x = rng.normal(size=shape)
    check_gather(lambda x: masked.take_along_axis(x, indices, axis, mask=mask, fill=7), x, sources)


@settings(max_examples=10)
@given(shapes, st.sampled_from([None, 2, 6, 0]), st.data())
@pytest.mark.heavy
def test_compress(shape, size, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    mask = np.array([data.draw(st.booleans()) for _ in range(shape[axis])], bool)
    length = shape[axis] if size is None else size
    hits = np.append(np.flatnonzero(mask), np.full(length, -1))[:length]
    x = np.random.default_rng(3).normal(size=shape)

    def op(x):
        return masked.compress(x, mask, axis, size=size, fill=7)

    check_gather(lambda x: op(x).values, x, np.take(positions(shape, axis), hits, axis))
    result = op(x)
    np.testing.assert_array_equal(result.mask, hits >= 0)
    assert result.total == mask.sum()


@pytest.mark.parametrize("shape", [(), (0,), (7,), (3, 4), (2, 0, 3), (2, 3, 2)])
@pytest.mark.parametrize("size", [None, 0, 3])
def test_nonzero(shape, size):
    for density in (0, 0.5, 1):
        mask = np.asarray(np.random.default_rng(4).random(shape) < density)
        length = mask.size if size is None else size
        expected = np.vstack([np.argwhere(mask), np.tile(shape, (length, 1))])[:length]
        result = masked.nonzero(mask, size=size)
        np.testing.assert_array_equal(
            result.indices, expected[:, 0] if mask.ndim == 1 else expected
        )
        np.testing.assert_array_equal(result.mask, np.arange(length) < mask.sum())
        assert result.total == mask.sum()


@pytest.mark.parametrize("op", [masked.take, masked.take_along_axis])
class TestOutOfRange:
    @pytest.mark.parametrize("index", [-1, 3, 2**32, -(2**32) + 1])
    def test_known_index_raises_even_with_x64_off(self, op, index):
        indices = np.array([0, index])
        with jax.enable_x64(False):
            message = rf"index {index} \(at indices\[1\]\) is out of range for axis 0"
            with pytest.raises(IndexError, match=message):
                op(jnp.ones(3), indices)
            with pytest.raises(IndexError, match=message):
                jax.jit(lambda x: op(x, indices))(jnp.ones(3))
            late = jax.jit(lambda mask: op(jnp.ones(3), indices, mask=mask))(jnp.ones(2, bool))
        np.testing.assert_array_equal(late, [1, np.nan])

    @pytest.mark.parametrize("dtype", [np.float16, np.complex64, np.int32, np.uint8, bool])
    def test_traced_index_gives_the_fill_of_jnp_take(self, op, dtype):
        x = jnp.zeros(3, dtype)
        result = jax.jit(op)(x, jnp.array([-1, 3, 2**32, 2]))
        np.testing.assert_array_equal(result, jnp.take(x, jnp.array([3, 3, 3, 2])), strict=True)

    def test_empty_table(self, op):
        result = jax.jit(op)(jnp.ones(0), jnp.array([0, 0]), mask=jnp.array([True, False]))
        np.testing.assert_array_equal(result, [np.nan, 0])

    @pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint32, np.uint64])
    def test_narrow_and_unsigned_indices(self, op, dtype):
        indices = np.array([0, 127, -1]).astype(dtype)
        result = jax.jit(op)(jnp.arange(300.0), indices)
        np.testing.assert_array_equal(result, [0, 127, 255 if dtype == np.uint8 else np.nan])
        np.testing.assert_array_equal(op(jnp.arange(300.0), indices[:2]), [0, 127])


def test_python_integer_index():
    assert masked.take(jnp.arange(3.0), 2) == 2
    assert masked.take(jnp.arange(3.0), 2**70, mask=False) == 0
    with pytest.raises(IndexError, match=f"index {2**70} is out of range"):
        masked.take(jnp.arange(3.0), 2**70)


def test_repeated_indices_sum_their_gradients_in_float32():
    table, ids = jnp.ones(2, jnp.bfloat16), jnp.zeros(1024, int)
    np.testing.assert_array_equal(jax.grad(lambda t: masked.take(t, ids).sum())(table), [1024, 0])
