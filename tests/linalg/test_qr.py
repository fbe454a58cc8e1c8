"""`qr` against Gram–Schmidt at 60 digits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdiff as jd
from tests.linalg import oracle
from tests.linalg.oracle import assert_matches, curve, exact, h, normal, quick_jit


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((4, 3), np.complex128), pytest.param((3, 5), np.float32, marks=pytest.mark.slow)],
)
@pytest.mark.heavy
def test_full_rank(shape, dtype):
    def relative(q, r):
        return q, r / r[0, 0]

    rng = np.random.default_rng(0)
    curves = [curve(rng, [scale] * 3, dtype, shape) for scale in (1, 1, 1e-9, 1e9)]
    curves.append(curve(rng, [3, 2, 1], dtype, shape, rotate=False))
    # A small column is not a dependent one.
    curves.append([x * exact([1, 1e-20, *[1] * (shape[1] - 2)]) for x in curves[0]])
    assert_matches(
        lambda a: relative(*jd.linalg.qr(a)), lambda a: relative(*oracle.qr(a)), curves, dtype
    )


@pytest.mark.slow
def test_dependent_columns_leave_the_rest_exact():
    def found(a):
        q, r = jd.linalg.qr(a)
        return q[:, 0], r[0]

    def expected(a):
        q = oracle.qr(a[:, :1])[0]
        return q[:, 0], (h(q) @ a)[0]

    def gram(a):
        r = jd.linalg.qr(a)[1]
        return h(r) @ r

    rng = np.random.default_rng(1)
    curves = [curve(rng, [2, 1, 0, 0], float, (5, 4), keep_rank=True) for _ in range(3)]
    base = [exact(normal(rng, (5, 4), float)) for _ in range(3)]
    for columns, used in ([0, 1, 2, 3], [1, 1, 0, 0]), ([0, 1, 2, 3], [1, 0, 1, 1]):
        curves.append([x[:, columns] * exact(used) for x in base])
    curves.append([x[:, [0, 0, 1, 2]] for x in base])
    # The arbitrary vector of the zero column is an axis, which the columns after it span.
    block = [base[0] * exact([1, 1, 1, 0, 0])[:, None], *base[1:]]
    curves.append([x * exact([1, 0, 1, 1]) for x in block])
    assert_matches(found, expected, curves, float)
    assert_matches(gram, lambda a: h(a) @ a, curves, float)


def test_a_dependent_column_hides_no_independent_one():
    """Sparse matrices, each changed from the left, which keeps dependent columns dependent."""
    rng = np.random.default_rng(2)
    a = normal(rng, (200, 5, 4), complex) * (rng.random((200, 5, 4)) < 0.25)
    a[0] = np.outer([0, 1, 0, 1, 0], [0, 0, 1, 0]) + np.outer([0, 0, 0, 1, 0], [0, 0, 0, 1])
    a *= 10.0 ** rng.choice([-170, 0, 170], (200, 1, 4))
    change = normal(rng, (200, 5, 5), complex) @ a
    run = quick_jit(lambda a, change: jax.jvp(jd.linalg.qr, (a,), (change,)))
    (q, r), (dq, dr) = jax.tree.map(np.asarray, run(a, change))
    sizes = np.abs(a).max(axis=1, keepdims=True)
    assert np.all(np.abs(q @ r - a) <= 1e-14 * sizes)
    assert np.all(np.abs(dq @ r + q @ dr - change) <= 1e-11 * sizes)
    np.testing.assert_allclose(h(q) @ q - np.eye(4), 0, atol=1e-14)
    diagonal = np.diagonal(r, axis1=1, axis2=2)
    assert not np.tril(r, -1).any() and np.array_equal(diagonal, np.abs(diagonal))


def test_a_change_that_raises_the_rank_is_refused_and_spares_the_other_columns():
    """The loss is linear in `q @ r`, on one entry that no axis chosen for the padding would see."""
    weights = np.zeros((5, 3))
    weights[:, :2], weights[4, 2] = np.arange(10).reshape(5, 2), 1

    def loss(a):
        return (jnp.matmul(*jd.linalg.qr(a)) * weights).sum()

    a, run = np.eye(5, 3) * [1, 2, 0], quick_jit(lambda a: (jax.grad(loss)(a), jax.jacfwd(loss)(a)))
    for gradient in run(a):
        np.testing.assert_allclose(gradient[:, :2], weights[:, :2], atol=1e-14)
        assert np.isnan(gradient[2:, 2]).all()


@pytest.mark.slow
def test_a_square_singular_product_has_its_gradient_unless_the_loss_trims_r():
    a, weights = np.random.default_rng(3).normal(size=(2, 4, 4))
    a[:, 1] = 2 * a[:, 0]

    def gradient(trim):
        def loss(a):
            q, r = jd.linalg.qr(a)
            return (q @ trim(r) * weights).sum()

        return quick_jit(jax.grad(loss))(a)

    np.testing.assert_allclose(gradient(lambda r: r), weights, atol=1e-14)
    assert np.isnan(gradient(jnp.triu)[:, :2]).all()
