"""Bad arguments are refused at trace time, with the fix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdiff import masked

X = np.ones((3, 3))
ROW = np.array([True, False, True])
IDS = np.array([0, 1, 1])

ERRORS = [
    (lambda: masked.sum(X, X), TypeError, "must be boolean or integer"),
    (lambda: masked.mean(X, ROW), ValueError, r"shape \(3,\).*shape \(3, 3\)"),
    (lambda: masked.var(X, True, 2), ValueError, "axis 2 is out of range"),
    (lambda: masked.var(X, True, ddof=-1), ValueError, "`ddof` is -1"),
    (lambda: jax.jit(lambda d: masked.std(X, True, ddof=d))(1), TypeError, "static"),
    (lambda: masked.sum([1.0], True), TypeError, "got list"),
    (lambda: masked.max(X * 1j, True), TypeError, "must be real"),
    (lambda: masked.min(X * 1j, True), TypeError, "must be real"),
    (lambda: masked.logsumexp(X * 1j, True), TypeError, "must be real"),
    (lambda: masked.softmax(X * 1j, True), TypeError, "must be real"),
    (lambda: masked.log_softmax(X * 1j, True), TypeError, "must be real"),
    (lambda: masked.segment_softmax(X * 1j, IDS, 2), TypeError, "must be real"),
    (lambda: masked.mean(X, True, empty=X), ValueError, r"`empty` has shape \(3, 3\)"),
    (lambda: masked.mean(X, True, empty=None), TypeError, "`empty` must be a numeric"),
    (lambda: masked.take(X, ROW), TypeError, "use jaxdiff.masked.compress"),
    (lambda: masked.take(X, X), TypeError, "must be integer"),
    (lambda: masked.take(X, IDS, mask=ROW[:2]), ValueError, r"shape \(2,\).*shape \(3,\)"),
    (lambda: masked.take_along_axis(X, IDS), ValueError, "expand_dims"),
    (lambda: masked.nonzero(ROW, size=-1), ValueError, "`size` is -1"),
    (lambda: jax.jit(lambda n: masked.nonzero(ROW, size=n))(2), TypeError, "static"),
    (lambda: masked.compress(X, X > 0), ValueError, "selects whole slices"),
    (lambda: masked.segment_mean(X, IDS[:2], 2), ValueError, r"shape \(2,\).*shape \(3, 3\)"),
    (lambda: masked.segment_mean(X, IDS, 2.0), TypeError, "`num_segments`"),
    (lambda: masked.apply(ROW, jnp.log, X), TypeError, "The order is"),
    (lambda: masked.apply(jax.random.key, ROW, IDS), TypeError, "returns a PRNG key"),
    (lambda: masked.apply(jnp.log, ROW), TypeError, "no array"),
    (lambda: masked.apply(jnp.add, ROW, X, 2.0), ValueError, r"`args\[1\]`.*close over it"),
    (lambda: masked.apply(jnp.add, ROW[:1], X, X[:2]), ValueError, "the same 1 axes"),
    (lambda: masked.apply(jnp.log, ROW, X, fill=(0, 0)), ValueError, "`fill` has the structure"),
]


@pytest.mark.parametrize(("call", "error", "message"), ERRORS)
def test_errors(call, error, message):
    with pytest.raises(error, match=rf"^masked\.\w+: .*{message}"):
        call()


def filled(dtype, fill):
    return masked.take(jnp.ones(2, dtype), 0, mask=False, fill=fill)


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        (np.int32, 0.5),
        (np.int32, np.nan),
        (np.int32, -np.inf),
        (np.int32, 2**31),
        (np.int64, 2**70),
        (np.uint8, -1),
        (np.uint8, np.array(256)),
        (bool, 2),
        (np.float16, -1e9),
        (np.float16, 1e-12),
        (jnp.bfloat16, 1e39),
        (np.float32, 1j),
    ],
)
def test_a_fill_that_the_dtype_cannot_hold(dtype, fill):
    with pytest.raises(ValueError, match="cannot hold"):
        filled(dtype, fill)


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        (np.int8, -1.0),
        (np.uint64, 2**64 - 1),
        (bool, 1),
        (np.float16, 0.1),
        (jnp.bfloat16, np.nan),
        (np.float32, -np.inf),
        (np.complex64, 2),
    ],
)
def test_a_fill_that_the_dtype_holds(dtype, fill):
    result = filled(dtype, fill)
    assert result.dtype == dtype
    assert np.asarray(result).tobytes() == np.array(fill).astype(dtype).tobytes()


def test_a_traced_fill_is_judged_by_its_dtype():
    traced = jax.jit(filled, static_argnums=0)
    assert traced(np.int32, -1) == -1
    assert traced(np.float16, 2) == 2
    for dtype, fill in [(np.int32, 1.0), (np.uint8, 1), (np.float32, 1j), (np.int32, np.int64(1))]:
        with pytest.raises(TypeError, match="is traced with dtype"):
            traced(dtype, fill)
