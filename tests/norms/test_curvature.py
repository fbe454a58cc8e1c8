"""Second derivatives at a kink: NaN where a tangent leaves it, and otherwise right."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import jaxdiff as jd

slow = pytest.mark.slow
PAIRINGS = list(itertools.product([jax.jacfwd, jax.jacrev], repeat=2))
POINTS = np.random.default_rng(0).normal(size=(4, 3))


def matern(r):
    return (1 + 5**0.5 * r + 5 * r**2 / 3) * jnp.exp(-(5**0.5) * r)


def hessians(fun, x):
    return jax.jit(lambda x: [outer(inner(fun))(x) for outer, inner in PAIRINGS])(x)


# Each has a Hessian at zero that is not zero.
SMOOTH = {
    "norm": lambda v: jd.norm(v) ** 2,
    "max_abs": lambda v: jd.max_abs(v[:1]) ** 2 + jd.norm(v[1:], 1) ** 2,
    "complex": lambda v: jnp.cos(jd.norm({"z": lax.complex(v[0], v[1])})),
    "cdist": lambda v: matern(jd.cdist(v[None], jnp.zeros((1, 2))))[0, 0],
    "angle_between": lambda v: jd.angle_between(jnp.append(v, 1), jnp.array([0.0, 0, 2])) ** 2,
    "std": lambda v: jd.masked.std(v + 3, True) ** 2,
    "scan": lambda v: lax.map(jax.checkpoint(lambda v: jd.norm(v) ** 2), v[None])[0],
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "norm" else slow) for name in SMOOTH]
)
def test_the_curvature_at_a_kink_is_refused_in_every_pairing(name):
    for hessian in hessians(SMOOTH[name], np.zeros(2)):
        assert np.isnan(np.diag(hessian)).all()


def test_the_gradient_is_still_zero_beside_a_second_derivative():
    found = jax.jit(lambda v: jax.jvp(jax.value_and_grad(jd.norm), (v,), (v + 1,)))(np.zeros(2))
    (value, gradient), (slope, _) = found
    assert value == slope == 0 and not gradient.any()


@slow
def test_a_zero_row_spoils_no_other():
    x = np.array([[0.0, 0], [0, 2]])
    for hessian in hessians(lambda x: jd.norm(x, axis=1).sum(), x):
        assert np.isnan(hessian[0, :, 0]).all()
        assert_allclose(hessian[1, :, 1], [[0.5, 0], [0, 0]])


def off_diagonal(kernel, x):
    i, j = np.triu_indices(len(x), 1)
    return 2 * kernel(jnp.linalg.norm(x[i] - x[j], axis=1)).sum()


@slow
def test_the_diagonal_of_a_pair_matrix_stays_right():
    def angles(x):
        return matern(jd.angle_between(x[:, None], x[None])).sum()

    def plain_angles(x):
        unit = x / jnp.linalg.norm(x, axis=1, keepdims=True)
        return off_diagonal(lambda chord: matern(2 * jnp.arcsin(chord / 2)), unit)

    for ours, plain in [
        (lambda x: matern(jd.cdist(x / 3, x / 3)).sum(), lambda x: off_diagonal(matern, x / 3)),
        (angles, plain_angles),
    ]:
        expected = jax.jit(jax.hessian(plain))(POINTS)
        for hessian in hessians(ours, POINTS):
            assert_allclose(hessian, expected, atol=1e-11)


@slow
def test_force_matching_with_padded_atoms_that_coincide():
    real = np.arange(6) < 4

    def padded(scale, x):
        x = jnp.pad(x, ((0, 2), (0, 0))) * scale
        pairs = real[:, None] & real[None]
        return jnp.where(pairs, matern(jd.cdist(x, x)), 0).sum()

    def matching(energy):
        def loss(scale, x):
            return jnp.sum((jax.grad(energy, 1)(scale, x) - 1) ** 2)

        return jax.jit(jax.grad(loss, (0, 1)))(0.7, POINTS)

    expected = matching(lambda scale, x: off_diagonal(matern, x * scale))
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-12), matching(padded), expected)


@slow
def test_entries_that_do_not_count_and_shifts_of_equal_entries_stay_right():
    mask = np.array([[True, True], [False, False], [True, False]])

    def ours(x):
        x = jnp.where(mask, x, x + jnp.nan)
        return (jd.norm(x, axis=1, where=mask) ** 2 + jd.masked.std(x, mask, 1) ** 2).sum()

    expected = np.diag([2.5, 2.5, 0, 0, 2, 0])
    expected[0, 1] = expected[1, 0] = -0.5
    for hessian in hessians(ours, POINTS[:3, :2]):
        assert_allclose(hessian.reshape(6, 6), expected, atol=1e-13)
    for curvature in hessians(lambda t: jd.masked.std(jnp.ones(3) * t * t, True) ** 2 + t**2, 2.0):
        assert curvature == 2


@slow
@pytest.mark.parametrize("op", [jd.norm, lambda x, p: jd.normalize(x, p)[1]])
def test_an_infinite_curvature_is_not_taken_for_zero(op):
    for hessian in hessians(lambda x: op(x, 1.5), np.array([0.0, 2])):
        assert np.isnan(hessian[0, 0]) and abs(hessian[1, 1]) < 1e-15
