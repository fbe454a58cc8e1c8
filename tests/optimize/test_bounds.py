import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from jaxdiff.optimize import Status, minimize

OPTIMIZERS = {"bfgs": None, "lbfgs": optax.lbfgs(), "adam": optax.adam(0.1)}


def by_enumeration(matrix, y, lower, upper):
    """The least squares within bounds, from every choice of active entries."""
    points = []
    for choice in itertools.product(range(3), repeat=len(lower)):
        x, free = np.choose(choice, [0 * lower, lower, upper]), np.equal(choice, 0)
        x[free] = np.linalg.lstsq(matrix[:, free], y - matrix @ x)[0]
        points += [x] if ((lower <= x) & (x <= upper)).all() else []
    return min(points, key=lambda x: np.sum((matrix @ x - y) ** 2))


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.slow
def test_bounded_least_squares(name):
    def loss(x, matrix, y, lower, upper):
        inside = jnp.all((lower <= x) & (x <= upper))
        return jnp.where(inside, jnp.sum((matrix @ x - y) ** 2), jnp.nan)

    for seed in range(12):
        rng = np.random.default_rng(seed)
        matrix, y, start = rng.normal(size=(8, 4)), rng.normal(size=8), rng.normal(size=4)
        bounds = -rng.uniform(0, 0.4, 4), rng.uniform(0, 0.4, 4)
        args = matrix, y, *bounds
        result = minimize(loss, start, args=args, bounds=bounds, optimizer=OPTIMIZERS[name])
        assert result.success
        assert_allclose(result.params, by_enumeration(*args), atol=1e-11)
        assert_allclose(result.grad, 2 * matrix.T @ (matrix @ result.params - y), atol=1e-11)


@pytest.mark.parametrize("gtol", [None, 1e-9])
@pytest.mark.slow
def test_against_scipy(gtol):
    scipy = pytest.importorskip("scipy.optimize")

    matrix = np.random.default_rng(0).normal(size=(60, 20))

    def loss(x):
        return jnp.sum(jax.nn.softplus(1 - matrix @ x)) + jnp.sum((x - 1) ** 4)

    both = jax.jit(jax.value_and_grad(loss))
    for seed in range(8):
        rng = np.random.default_rng(seed)
        start, upper = rng.uniform(0, 1, 20), rng.uniform(0.1, 1, 20)
        expected = scipy.minimize(
            both, start, jac=True, bounds=scipy.Bounds(0, upper), method="L-BFGS-B", tol=1e-15
        )
        result = minimize(loss, start, bounds=(0, upper), gtol=gtol)
        assert result.success and result.evaluations < 4 * expected.nfev
        assert_allclose(result.params, expected.x, atol=1e-6)


@pytest.mark.slow
def test_prefixes_pinned_entries_and_traced_bounds():
    def loss(p):
        return (
            jnp.abs(p["z"] - 2j) ** 2 + (p["pair"][0] - 5) ** 2 + jnp.sum((p["pair"][1] + 5) ** 2)
        )

    @jax.jit
    def solve(top):
        start = {"count": np.int32(3), "pair": (0.0, jnp.zeros((2, 2))), "z": 1 + 0j}
        lower = {"count": None, "pair": (None, np.array([-1, 2])), "z": None}
        return minimize(loss, start, bounds=(lower, {"count": None, "pair": top, "z": None}))

    result = solve(2.0)
    assert result.success and result.params["pair"][0] == 2
    assert result.params["pair"][1].tolist() == [[-1, 2], [-1, 2]]
    assert_allclose(result.params["z"], 2j, atol=1e-12)
    assert solve(1.0).status == Status.NON_FINITE_START


@pytest.mark.parametrize(
    ("params", "bounds", "error", "match"),
    [
        (np.ones(3), ((0, 1),) * 3, TypeError, r"tuple \(lower, upper\)"),
        ((1.0, 1.0), [(0, 1), (2, 10)], TypeError, "SciPy"),
        (np.ones(2), ((0, 1),) * 2, ValueError, "array and not a list"),
        ({"a": 1.0}, ({"b": 0}, None), ValueError, "no prefix"),
        ({"a": 1.0}, (2, 1), ValueError, r"no value of params\['a'\]"),
        (1.0, (np.nan, 1), ValueError, "None for no bound"),
        (np.ones(3), (np.zeros(2), None), ValueError, r"\(2,\).*\(3,\)"),
        (1j, (0, None), TypeError, "no order"),
        (1.0, ("0", None), TypeError, "numeric array"),
    ],
)
def test_misuse(params, bounds, error, match):
    with pytest.raises(error, match=match):
        minimize(lambda _: 0.0, params, bounds=bounds)


@pytest.mark.slow
def test_correlated_columns_whose_gradients_are_mostly_noise():
    def loss(w, matrix, y):
        return jnp.mean((matrix @ w - y) ** 2)

    solve = jax.jit(lambda *args: minimize(loss, np.zeros(6, "f4"), args=args, bounds=(0, None)))
    rng, successes = np.random.default_rng(0), 0
    for _ in range(100):
        matrix = (rng.normal(size=(30, 6)) + 300 * rng.normal(size=(30, 1))).astype("f4")
        y = (matrix @ rng.normal(0.5, size=6) + rng.normal(size=30)).astype("f4")
        least = pytest.importorskip("scipy.optimize").nnls(matrix, y)[1] ** 2 / 30
        result = solve(matrix, y)
        assert not result.success or result.value <= 1.005 * least
        successes += bool(result.success)
    assert successes >= 70  # The condition number is 1e6.
