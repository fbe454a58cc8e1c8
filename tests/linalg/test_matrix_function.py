"""`matrix_function` against 60-digit differences and closed forms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdiff as jd
from tests.linalg import oracle
from tests.linalg.oracle import GAPS, assert_matches, curve, mp, quick_jit

slow = pytest.mark.slow
FUNCTIONS = {
    "root": (jnp.sqrt, lambda w: mp.sqrt(w) if w > 1e-45 else mp.zero),
    "log": (jnp.log, mp.log),
    "kink": (lambda w: jax.nn.relu(w - 2), lambda w: max(w - 2, 0)),
    "jump": (lambda w: w > 2, lambda w: mp.mpf(int(w > 2))),
    "nearly linear": (lambda w: jnp.sin(1e-9 * w), lambda w: mp.sin(1e-9 * w)),
    "cancelling": (lambda w: jnp.exp(w / 100) - 1, lambda w: mp.expm1(w / 100)),
    "complex": (lambda w: jnp.exp(jax.lax.complex(0 * w, w)), mp.expj),
}


@functools.cache
def pair(name):
    fun, reference = FUNCTIONS[name]
    return (
        functools.partial(jd.linalg.matrix_function, fun=fun),
        functools.partial(oracle.matrix_function, fun=reference),
    )


def ulps(dtype):
    """Second differences are good to eps^(2/3) at the worst gap."""
    return np.array([200, 200, 4 * np.finfo(dtype).eps ** (-1 / 3)])


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("root", np.complex128),
        pytest.param("log", np.float32, marks=slow),
        *(pytest.param(name, np.float64, marks=slow) for name in list(FUNCTIONS)[2:]),
    ],
)
def test_every_gap(name, dtype):
    rng = np.random.default_rng(0)
    curves = [curve(rng, [1, 1 + gap, 1 + 2.7 * gap, 3], dtype) for gap in GAPS]
    curves.append(curve(rng, [1, 1, 3, 3], dtype, rotate=False))
    if name in ("root", "log"):
        curves += [curve(rng, np.array([1, 1, 1.001, 3]) * scale, dtype) for scale in (1e-9, 1e9)]
    assert_matches(*pair(name), curves, dtype, ulps=ulps(dtype))


def test_the_root_of_a_singular_matrix_is_exact_while_the_rank_stays():
    rng = np.random.default_rng(1)
    curves = [
        curve(rng, s, np.complex128, rotate=r, keep_rank=True)
        for s in ([1, 2, 0, 0], [0, 0, 1, 1], [0, 1, 2, 3])
        for r in (True, True, False)
    ]
    assert_matches(*pair("root"), curves, np.complex128)


def test_a_tiny_eigenvalue_that_is_resolved_is_not_noise():
    corner = quick_jit(jax.value_and_grad(lambda a: pair("root")[0](a)[1, 1]))
    value, gradient = corner(np.diag([1, 1e-20]))
    np.testing.assert_allclose([value, gradient[1, 1]], [1e-10, 0.5e10], rtol=1e-14)


def test_parameters_that_the_function_closes_over():
    """The last row of the curve holds them, so every mixed second derivative takes part."""

    def found(x):
        theta = x[3]
        return jd.linalg.matrix_function(
            x[:3], lambda w: jnp.exp(-theta[0] * w) + theta[1] * jnp.sin(5 * w + theta[2])
        )

    def expected(x):
        theta = x[3]
        return oracle.matrix_function(
            x[:3], lambda w: mp.exp(-theta[0] * w) + theta[1] * mp.sin(5 * w + theta[2])
        )

    rng = np.random.default_rng(2)
    curves = []
    # At θ = 0 the function is constant, and gives no hint of how its derivative oscillates.
    for theta in [0.7, 0.3, 0.1], [0, 0, 0]:
        for gap in (0, 1e-9, 1e-3, 0.5):
            rows = oracle.exact([theta, rng.normal(size=3), rng.normal(size=3)])
            matrices = curve(rng, [1, 1 + gap, 0], float)
            curves.append([np.vstack(x) for x in zip(matrices, rows, strict=True)])
    assert_matches(found, expected, curves, float, ulps=ulps(float))


@slow
def test_any_order_in_a_parameter_and_no_third_in_the_matrix():
    a = np.diag([1.0, 1.0, 2.0])

    def partition(beta, t):
        return jnp.trace(jd.linalg.matrix_function(t * a, lambda w: jnp.exp(-beta * w)))

    third = quick_jit(jax.grad(jax.grad(jax.grad(partition))))(0.5, 1.0)
    np.testing.assert_allclose(third, -2 * np.exp(-0.5) - 8 * np.exp(-1), rtol=1e-14)
    for first in (0, 1):
        with pytest.raises(NotImplementedError, match="first and second derivatives"):
            jax.eval_shape(jax.grad(jax.grad(jax.grad(partition, first), 1), 1), 0.5, 1.0)


def test_eager_calls_see_new_values_and_compile_once(caplog):
    a = jnp.eye(2)

    def scaled(factor):
        return jd.linalg.matrix_function(a, lambda w: factor * w)

    assert [scaled(factor)[0, 0] for factor in (2.0, 3.0, jnp.array(4.0))] == [2, 3, 4]
    five = jnp.array(5.0)
    with jax.log_compiles():
        result = scaled(five)
    assert "Compiling" not in caplog.text
    assert result[0, 0] == 5
