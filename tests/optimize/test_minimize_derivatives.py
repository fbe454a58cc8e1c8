"""The implicit derivatives of `minimize`, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import jaxdiff as jd
from jaxdiff.optimize import minimize

RNG = np.random.default_rng(0)
A, Y = RNG.normal(size=(20, 4)), RNG.normal(size=20)
MODES = jax.jacfwd, jax.jacrev


def ridge_loss(x, y, penalty):
    misfit = jnp.sum((A @ x - y) ** 2)
    return misfit + penalty * x @ x, misfit


def ridge(y, penalty):
    """One input comes in `args`, and the other by closure."""
    result = minimize(lambda x, y: ridge_loss(x, y, penalty), np.zeros(4), args=(y,), has_aux=True)
    return jnp.hstack([result.params, result.value, result.aux])


def exact_ridge(y, penalty):
    x = jnp.linalg.solve(A.T @ A + penalty * jnp.eye(4), A.T @ y)
    return jnp.hstack([x, *ridge_loss(x, y, penalty)])


def both_modes(fun, argnums=0):
    return jax.jit(lambda *args: [mode(fun, argnums)(*args) for mode in MODES])


@pytest.mark.heavy
def test_ridge_regression_under_vmap():
    penalties = jnp.array([0.1, 30, -100, np.nan])  # The last two have no minimum.
    found = jax.jit(jax.vmap(both_modes(ridge, (0, 1)), (None, 0)))(Y, penalties)
    expected = jax.vmap(jax.jacrev(exact_ridge, (0, 1)), (None, 0))(Y, penalties[:2])
    for slopes in found:
        for slope, exact in zip(slopes, expected, strict=True):
            assert_allclose(slope[:2], exact, atol=1e-12)
            assert np.isnan(slope[2:]).all()


@pytest.mark.parametrize("inner", MODES)
@pytest.mark.slow
def test_second_order_inside_scan(inner):
    def twice(solve):
        def advance(penalty, _):
            results = solve(Y, penalty)
            return results[4] / 9, results

        return lambda penalty: lax.scan(advance, penalty, length=2)[1]

    for found in both_modes(inner(twice(ridge)))(2.0):
        assert_allclose(found, jax.hessian(twice(exact_ridge))(2.0), atol=1e-13)


@pytest.mark.slow
def test_a_loss_that_is_not_quadratic_to_third_order():
    def log(a):
        return minimize(lambda x: jnp.exp(x) - a * x, a).params  # The start has no effect.

    assert_allclose(jax.jit(jax.grad(jax.jacfwd(jax.grad(log))))(3.0), 2 / 27, 1e-11)


@pytest.mark.slow
def test_complex_pytrees():
    def implicit(a):
        def loss(p):
            return jd.squared_norm([p["z"] * (1 + 1j) - a, p["x"] - p["z"].imag])

        return minimize(loss, {"x": 0.0, "z": 3 - 1j}).params

    def exact(a):
        return {"x": (a / (1 + 1j)).imag, "z": a / (1 + 1j)}

    def derivatives(f):
        cotangent = {"x": jnp.asarray(2.0), "z": jnp.asarray(1 - 3j)}
        return jax.tree.leaves((jax.jvp(f, (2j,), (1 + 2j,)), jax.vjp(f, 2j)[1](cotangent)))

    assert_allclose(jax.jit(lambda: derivatives(implicit))(), derivatives(exact), 1e-12)


@pytest.mark.slow
def test_the_active_set():
    def solve(p):
        target, lower, upper = p[:3], p[3], p[4]
        result = minimize(
            lambda x: jnp.sum((x - target) ** 2) + x[0] * x[1], jnp.zeros(3), bounds=(lower, upper)
        )
        return jnp.append(result.params, result.value)

    def exact(p):
        x = jnp.stack([p[3], p[1] - p[3] / 2, p[4]])
        return jnp.append(x, jnp.sum((x - p[:3]) ** 2) + x[0] * x[1])

    p = jnp.array([-1, 0.5, 3, 0.1, 1])
    slopes = both_modes(solve)
    assert_allclose(slopes(p), [jax.jacrev(exact)(p)] * 2, atol=1e-13)
    assert_allclose(jax.jit(jax.hessian(solve))(p), jax.hessian(exact)(p), atol=1e-13)
    touching = p.at[2].set(1)  # The minimiser has a kink here, but the minimum does not.
    for found in slopes(touching):
        assert np.isnan(found[:3]).all()
        assert_allclose(found[3], jax.jacrev(exact)(touching)[3], atol=1e-13)


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, a: (x[0] + x[1] - a) ** 2,
        lambda x, a: (x[0] - a) ** 4 + 2 * (x[0] - 1) ** 4 + x[1] ** 2,
    ],
    ids=["flat direction", "quartic"],
)
@pytest.mark.slow
def test_a_singular_minimum_has_only_the_derivative_of_its_value(loss):
    def solve(a):
        result = minimize(lambda x: loss(x, a) + 3 * a, jnp.zeros(2))
        return jnp.append(result.params, result.value)

    for found in both_modes(solve)(1.0):
        assert np.isnan(found[:2]).all()
        assert_allclose(found[2], 3, 1e-12)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.slow
def test_right_or_nan_for_any_scaling_and_conditioning(dtype):
    """Two blocks that do not interact. The minimiser is `units * target`, whatever the rest."""

    def solve(target, factor, units):
        def loss(x):
            residual = factor @ (x / units - target)
            return residual @ residual

        return minimize(loss, jnp.zeros_like(target)).params / units

    slopes, eps, finite = both_modes(solve), np.finfo(dtype).eps, []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        condition = (1 / eps) ** (seed % 10 / 7)
        rotation = np.linalg.qr(rng.normal(size=(3, 3)))[0]
        block = np.geomspace(1, condition**-0.5, 3)[:, None] * rotation
        factor = np.kron(np.diag(10 ** rng.uniform(-4, 4, 2)), block)
        args = rng.normal(size=6), factor, 10 ** rng.uniform(-3, 3, 6)
        for found in map(np.asarray, slopes(*(x.astype(dtype) for x in args))):
            right = np.abs(found - np.eye(6)) <= 2 * eps ** (1 / 3)
            assert (right | np.isnan(found)).all(), seed
            finite += [right.all()] if condition * eps**0.5 < 1 else []
    assert np.mean(finite) > 0.9


@pytest.mark.slow
def test_the_other_fields_and_failures():
    def solve(a, max_steps):
        return minimize(lambda x: jnp.exp(x) - a * x, 9.0, max_steps=max_steps)

    tangents = jax.jit(lambda n: jax.jvp(lambda a: solve(a, n), (2.0,), (1.0,))[1])
    moved = tangents(100)
    assert_allclose([moved.params, moved.value, moved.grad], [0.5, -np.log(2), 0], 1e-12)
    assert np.isnan(moved.state.inverse_hessian).all()
    moved = tangents(2)
    assert np.isnan([moved.params, moved.value, moved.grad]).all()


@pytest.mark.slow
def test_failed_members_can_be_masked_out():
    def total(a, signs):
        result = jax.vmap(lambda s: minimize(lambda x: s * (x - a) ** 2, 0.0, max_steps=9))(signs)
        return jnp.sum(result.params, where=result.success)

    with jax.checking_leaks():
        slopes = jax.jit(jax.grad(total, (0, 1)))(2.0, jnp.array([1, -1, np.nan]))
    assert_allclose(slopes[0], 1, 1e-12)
    assert_array_equal(slopes[1][1:], 0)


@pytest.mark.slow
def test_no_hessian_is_formed():
    def total(y):
        def loss(x):
            return jnp.sum(jnp.cosh(x - y)) + jnp.sum(jnp.diff(x) ** 2)

        return minimize(loss, jnp.zeros_like(y), optimizer=optax.lbfgs()).params.sum()

    y = jnp.full(20_000, 0.5)
    compiled = jax.jit(jax.grad(total)).lower(y).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 200 * y.nbytes
    assert_allclose(compiled(y), 1, 1e-11)
