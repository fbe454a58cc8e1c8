"""Ties in float32 matrices that products build. `--emulate-gpu` rounds those as a GPU does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdiff as jd

slow = pytest.mark.slow
_rng = np.random.default_rng(0)
WEIGHTS, NEARBY = _rng.normal(size=(2, 4, 4))
# Its singular values are 1, 1, 2 and 3.
X = np.linalg.qr(_rng.normal(size=(4, 4)))[0] * [[1, 1, 2, 3]] @ np.linalg.qr(NEARBY)[0]


def gram(x):
    return x @ x.T


def read(y):
    return jnp.sum(jnp.sin(y * WEIGHTS.astype(y.dtype)))


def of_span(x, before=gram, after=gram, eigh=jnp.linalg.eigh):
    """It sees the cluster whole."""
    return read(after(eigh(before(x))[1][:, :2]))


def lowest(a):
    """The vectors of the tie, from an op that has no use for `safe` but for its products."""
    return jd.linalg.dominant_subspace(a - 10 * jnp.eye(4, dtype=a.dtype), 2)


def span(x):
    v = np.linalg.eigh(x @ x.T)[1][:, :2]
    return v @ v.T


def true_gradient(matrix, x=X, h=1e-5):
    """Differences in float64, with NumPy alone."""
    steps = h * np.eye(x.size).reshape(-1, *x.shape)
    changes = [np.sin(matrix(x + d) * WEIGHTS) - np.sin(matrix(x - d) * WEIGHTS) for d in steps]
    return np.sum(changes, (1, 2)).reshape(x.shape) / (2 * h)


def assert_right(loss, matrix=span, x=X, derivative=lambda f: jax.jit(jax.grad(f))):
    found, true = derivative(jd.safe(loss))(np.float32(x)), true_gradient(matrix, x)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, true, atol=5e-5 * abs(true).max())


def with_jvp(x):
    fun = jax.custom_jvp(gram)
    fun.defjvp(lambda xs, ts: (fun(*xs), xs[0] @ ts[0].T + ts[0] @ xs[0].T))
    return fun(x)


def with_vjp(x, custom_vjp=jax.custom_vjp):
    fun = custom_vjp(gram)
    fun.defvjp(lambda x: (gram(x), x), lambda x, g: ((g + g.T) @ x,))
    return fun(x)


def in_scan(x):
    return lax.scan(lambda c, _: (c + gram(x) / 2, None), jnp.zeros((4, 4), x.dtype), length=2)[0]


def through_ref(x):
    ref = jax.new_ref(jnp.zeros((4, 4), x.dtype))
    ref[...] += gram(x)
    return ref[...]


PRODUCTS = {
    "nested": jax.jit(jax.checkpoint(lambda x: lax.cond(x[0, 0] < 9, in_scan, gram, x) * 2 / 2)),
    "custom_vjp": with_vjp,
    "custom_jvp": with_jvp,
    "jd.custom_vjp": functools.partial(with_vjp, custom_vjp=jd.custom_vjp),
    "rule in a loop": lambda x: lax.map(with_jvp, x[None])[0],
    "rule in a rule": lambda x: lax.custom_root(
        lambda y: y - with_jvp(x), jnp.zeros((4, 4), x.dtype), lambda *_: gram(x), lambda _, y: y
    ),
    "convolution": lambda x: lax.conv(x[:, None], x[:, None], [1], "VALID")[..., 0],
    "chosen": lambda x: jnp.matmul(x, x.T, precision="tensorfloat32"),
    "algorithm": lambda x: jnp.matmul(x, x.T, precision="BF16_BF16_F32"),
    "ref": through_ref,
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[slow] if i > 1 else []) for i, x in enumerate(PRODUCTS)]
)
@pytest.mark.heavy
def test_products_before_and_after_a_tie(name):
    product = PRODUCTS[name]
    assert_right(lambda x: read(product(lowest(product(x)))))


@pytest.mark.heavy
def test_a_loss_that_sees_the_cluster_whole():
    assert_right(of_span)


@slow
@pytest.mark.parametrize("derivative", [jax.grad, lambda f: jax.jit(jax.jacfwd(f))])
def test_eagerly_and_forward(derivative):
    loss = functools.partial(of_span, before=PRODUCTS["jd.custom_vjp"], after=with_jvp)
    assert_right(loss, derivative=derivative)


@slow
@pytest.mark.parametrize(
    "loss",
    [
        functools.partial(of_span, eigh=jd.linalg.eigh),
        lambda x: read(gram(jnp.linalg.svd(gram(x))[0][:, 2:])),
        lambda x: lax.map(lambda a: of_span(a, before=jnp.copy), gram(x)[None])[0],
        lambda x: read(gram(jax.checkpoint(lambda x: jd.linalg.eigh(gram(x))[1])(x)[:, :2])),
    ],
)
def test_other_decompositions_and_places(loss):
    assert_right(loss)


@slow
def test_a_function_of_a_matrix_of_low_rank():
    def exponential(x, eigh=np.linalg.eigh, exp=np.exp):
        w, v = eigh(x @ x.T)
        return (v * exp(-w)[None]) @ v.T

    assert_right(lambda x: read(exponential(x, jnp.linalg.eigh, jnp.exp)), exponential, X[:, :2])


@slow
def test_a_vector_of_the_tie_has_no_gradient():
    loss = jd.safe(lambda x: read(gram(jnp.linalg.eigh(gram(x))[1][:, :1])))
    assert np.isnan(jax.jit(jax.grad(loss))(np.float32(X))).any()


def test_other_products_keep_their_precision():
    def coarse(loss):
        traced = jax.jit(jd.safe(loss)).trace(np.float32(X))
        lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
        return sum("dot_general" in line and "HIGHEST" not in line for line in lines)

    assert coarse(lambda x: read(gram(gram(x)))) == 2
    assert coarse(lambda x: jnp.linalg.eigvalsh(gram(x))[0] + read(x @ x)) == 1
    assert coarse(lambda x: read(jnp.linalg.eigh(lax.stop_gradient(gram(x)))[1] @ x)) == 2
