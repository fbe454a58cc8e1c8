"""The default test of `minimize`: success only at a minimum, in any units."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from numpy.testing import assert_allclose

from jaxdiff.optimize import Status, minimize

RNG = np.random.default_rng(0)
A, Y = RNG.normal(size=(40, 5)), RNG.normal(size=40)
DEPENDENT = np.c_[A, A[:, :2] @ [[1, 2], [3, -1]]]
SAMPLE = RNG.normal(5000, 500, 200)
TIMES, YEARS = np.linspace(0, 1, 40), np.arange(1990.0, 2030)
POWERS = np.vander(TIMES, 6)
CURVE = np.sin(3 * TIMES) + Y / 100
OPTIMIZERS = {"bfgs": None, "lbfgs": optax.lbfgs(), "adam": optax.adam(0.03)}


def rosenbrock(x):
    return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2


def squares(matrix, y):
    return lambda x: jnp.mean((jnp.asarray(matrix, x.dtype) @ x - jnp.asarray(y, x.dtype)) ** 2)


def fitted(matrix, y):
    return np.linalg.lstsq(matrix, y)[0]


def near(expected, tolerance=2e-3, of=lambda x: x):
    """Relative to each entry, or to 1 where it is 0."""
    scale = np.where(np.equal(expected, 0), 1, np.abs(expected))
    return lambda x: np.all(np.abs(of(x) - expected) <= tolerance * scale)


def normal(x):
    return jnp.mean(((SAMPLE.astype(x.dtype) - x[0]) / jnp.exp(x[1])) ** 2) / 2 + x[1]


def decay(x):
    times = TIMES.astype(x.dtype)
    return jnp.mean((x[0] * jnp.exp(-x[1] * times) - 2 * jnp.exp(-3 * times)) ** 2)


def regression(matrix, y, tolerance):
    return squares(matrix, y), [0] * matrix.shape[1], near(fitted(matrix, y), tolerance)


def predictions(matrix, y):
    """For columns that are dependent or nearly so. The shift keeps the values from zero."""
    is_right = near(matrix @ fitted(matrix, y) + 5, 2e-4, lambda x: matrix @ x + 5)
    return squares(matrix, y), [0] * matrix.shape[1], is_right


def centred(x):
    return jnp.var(A.astype(x.dtype) @ x[:5] + x[5] - Y.astype(x.dtype))


def powell(x):
    return (x[0] + 10 * x[1]) ** 2 + (x[1] - 2 * x[2]) ** 4 + (x[0] - x[2]) ** 4


def inflected(x):
    return (x[0] - 1) ** 3 + (x[0] - 1) ** 4 / 4 + jnp.cosh(x[1] - 0.3)


# The loss, the start, and the test of the answer.
PROBLEMS = {
    "rosenbrock": (rosenbrock, [-1.2, 1], near(1)),
    "weak entry": (lambda x: (x[0] - 1.1) ** 2 + 1e-12 * (x[1] - 1.1) ** 2, [0, 0], near(1.1)),
    "weak block": (lambda x: rosenbrock(x[:2]) + 1e-10 * rosenbrock(x[2:]), [0] * 4, near(1)),
    "normal": (normal, [0, 0], near([SAMPLE.mean(), np.log(SAMPLE.std())])),
    "warm start": (squares(A, Y), fitted(A, Y), near(fitted(A, Y))),
    "years": regression(np.vander(YEARS, 2), YEARS / 3 + Y - 670, 1e-2),
    "polynomial": predictions(POWERS, CURVE),
    "dependent columns": predictions(DEPENDENT, Y),
    "idle entry": (centred, [0] * 5 + [1], near(fitted(A - A.mean(0), Y), 5e-3, lambda x: x[:5])),
    "zero by cancellation": (squares(np.ones((40, 1)), Y - Y.mean()), [0], near(0, 1e-5)),
    "singular at zero": (powell, [3, -1, 1], near(0, 1e-2)),
    "maximum": (lambda x: (x @ x - 1.3) ** 2, [0, 0], near(1.3, of=lambda x: x @ x)),
    "saddle": (lambda x: x[0] ** 2 - x[1] ** 2 + x[1] ** 4, [1, 0], near([0, 0.5**0.5], of=abs)),
    "inflection": (inflected, [3, 1], near([-2, 0.3])),
    "narrow and far out": (lambda x: jnp.log(jnp.cosh(x[0] - 5000.3)), [4990], near(5000.3, 4e-6)),
    "decayed": (decay, [1, 1e5], near([2, 3])),
    "level beyond": (lambda x: jnp.sum(jax.nn.relu(1 - x) ** 2), [0, -1], lambda x: min(x) > 0.999),
}


@pytest.mark.parametrize(
    ("name", "optimizer", "dtype", "least"),
    [
        *[(name, "bfgs", "f4", 21) for name in PROBLEMS],
        *[(name, "lbfgs", "f8", 21) for name in ("rosenbrock", "polynomial", "dependent columns")],
        *[(name, "adam", "f4", 8) for name in ("weak entry", "saddle")],
    ],
)
@pytest.mark.slow
def test_a_sweep_over_units(name, optimizer, dtype, least):
    loss, start, is_right = PROBLEMS[name]

    @jax.jit
    def solve(scale, offset, units):
        def scaled(x):
            return scale * (loss(x / units) + offset)

        return minimize(scaled, np.array(start, dtype) * units, optimizer=OPTIMIZERS[optimizer])

    rng, successes = np.random.default_rng(1), 0
    for i in range(24):
        scale, offset = 10.0 ** (12 * (i % 3 - 1)), [0, 0, 0, 1e4][i % 4]
        units = 10 ** (i // 6 * 1.5 * rng.uniform(-1, 1, len(start)))
        result = solve(*(np.array(x, dtype) for x in (scale, offset, units)))
        found = np.asarray(result.params, float) / units.astype(dtype)
        assert is_right(found) or not result.success, (scale, offset, units, found)
        successes += bool(result.success)
    assert successes >= least


@pytest.mark.heavy
def test_a_weak_entry_and_a_large_mean_in_float32():
    @jax.jit
    def solve(weak):
        def loss(x):
            return jnp.where(weak, (x[0] - 1) ** 2 + 1e-4 * (x[1] - 1) ** 2, normal(x))

        return minimize(loss, np.zeros(2, "f4"))

    for weak, expected in ((True, 1), (False, [SAMPLE.mean(), np.log(SAMPLE.std())])):
        result = solve(weak)
        assert result.success
        assert_allclose(result.params, expected, 1e-5)


@pytest.mark.slow
def test_very_many_parameters():
    y = np.random.default_rng(0).normal(0, 1.5, 100_000).astype("f4")
    result = minimize(lambda x: jnp.mean((x - y) ** 2), 0 * y, optimizer=OPTIMIZERS["lbfgs"])
    assert result.success and result.value < 1e-13 and result.evaluations < 40


@pytest.mark.slow
def test_newton_steps_end_when_only_noise_is_left():
    rng = np.random.default_rng(4)
    matrix = rng.normal(size=(400, 200)) * np.logspace(0, -1, 200)
    y = rng.normal(size=400)
    result = minimize(squares(matrix, y), np.zeros(200, "f4"))
    assert result.success and result.evaluations < result.steps + 50
    assert_allclose(result.params, fitted(matrix, y), atol=1e-4)


@pytest.mark.parametrize(
    "loss",
    [lambda x: -jnp.exp(-jnp.sum((x - 300) ** 2)), lambda x: jnp.exp(-x).sum()],
    ids=["plateau", "no minimum"],
)
@pytest.mark.slow
def test_a_gradient_that_underflows_is_no_success(loss):
    assert minimize(loss, np.float32([0, 1])).status == Status.STALLED


@pytest.mark.slow
def test_no_success_without_a_floor_or_on_the_slope_of_a_narrow_valley():
    # The loss, the start, and the least value.
    cases = [
        (lambda x: -x @ x, [1, 0], None),
        (lambda x: jnp.sum(x * x - x**3), [1, 1], None),
        (lambda x: -jnp.exp(x).sum(), [0, 0], None),
        (lambda x: (x[0] - x[1]) ** 2 + x.sum(), [0, 0], None),
        (lambda x: rosenbrock(x - 1e3), [0, 0], 0),
        (lambda x: rosenbrock(x - 1e4), [0, 0], 0),
        (lambda x: 1e6 * (x @ x - 1) ** 2 + x[0], [1, 0.01], -1),
        (lambda x: 1e8 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2, [2, 2], 0),
    ]
    solve = jax.jit(lambda i, x: minimize(lambda x: lax.switch(i, [c[0] for c in cases], x), x))
    for i, (_, start, least) in enumerate(cases):
        result = solve(i, np.float32(start))
        assert np.isfinite(result.value), i
        assert not result.success or (least is not None and result.value < least + 1e-3), i


@pytest.mark.slow
def test_a_saddle_in_a_corner_is_no_success():
    def loss(x):
        return x[0] ** 2 + x[1] ** 2 - 3 * x[0] * x[1] + 10 * x[2] * (x[0] + x[1])

    result = minimize(loss, np.zeros(3), bounds=(0, 1))
    assert not result.success or result.value == -1


@pytest.mark.slow
def test_a_minimum_at_a_kink_has_no_finite_wrong_derivative():
    def solve(a, offset):
        result = minimize(lambda x: offset + abs(x - a) + x * x / 10, np.float32(3))
        return jnp.stack([result.params, result.value])

    slopes = jax.jit(jax.jacfwd(solve))
    for a, offset in np.float32([[0, 1e2], [0.01, 1e4], [0.01, 1e6], [1, 1e7]]):
        found = slopes(a, offset)
        assert np.all(np.isnan(found) | np.isclose(found, np.float32([1, a / 5])))


def by_callback(x):
    """Its gradient comes from the host, so JAX has no Hessian."""

    @jax.custom_vjp
    def loss(x):
        return rosenbrock(x)

    def gradient(x):
        return np.array([400 * x[0] * (x[0] ** 2 - x[1]) + 2 * x[0] - 2, 200 * (x[1] - x[0] ** 2)])

    loss.defvjp(lambda x: (loss(x), x), lambda x, g: (g * jax.pure_callback(gradient, x, x),))
    return loss(x)


def linearised(x):
    value, gradient = jax.value_and_grad(rosenbrock)(lax.stop_gradient(x))
    return value + gradient @ (x - lax.stop_gradient(x))


@pytest.mark.parametrize(
    "loss",
    [by_callback, linearised, lambda x: rosenbrock(x) + jnp.abs(0 * x[0]) ** 1.5],
    ids=["missing", "zero", "nan"],
)
@pytest.mark.slow
def test_a_loss_without_a_hessian(loss):
    def solve(shift):
        result = minimize(lambda x: 1e-9 * loss(x - shift), np.array([-1.2, 1]))
        return result.params[0], result

    slope, result = jax.grad(solve, has_aux=True)(0.5)
    assert result.success and np.isnan(slope)
    assert_allclose(result.params, 1.5, 1e-8)


@pytest.mark.slow
def test_newton_steps_leave_a_masked_leaf_alone():
    optimizer = optax.chain(optax.masked(optax.set_to_zero(), (True, False)), optax.lbfgs())
    solve = functools.partial(minimize, optimizer=optimizer)
    result = solve(lambda p: (p[0] - 1) ** 2 + (p[1] - p[0] - 2) ** 2, (0.0, 0.0))
    assert result.status == Status.STALLED and result.params[0] == 0
    assert_allclose(result.params[1], 2)
