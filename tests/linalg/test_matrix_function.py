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
AWKWARD = {
    "kink": (lambda w: jax.nn.relu(w - 2), lambda w: max(w - 2, 0)),
    "jump": (lambda w: w > 2, lambda w: mp.mpf(int(w > 2))),
    "nearly linear": (lambda w: jnp.sin(1e-9 * w), lambda w: mp.sin(1e-9 * w)),
    "cancelling": (lambda w: jnp.exp(w / 100) - 1, lambda w: mp.expm1(w / 100)),
    "complex": (lambda w: jnp.exp(jax.lax.complex(0 * w, w)), mp.expj),
}


def root(a):
    return jd.linalg.matrix_function(a, jnp.sqrt)


def exact_root(a):
    return oracle.matrix_function(a, lambda w: mp.sqrt(w) if w > 1e-45 else mp.zero)


def awkward(a, index):
    """One compilation serves them all."""
    return jd.linalg.matrix_function(
        a, lambda w: jnp.stack([f(w).astype(complex) for f, _ in AWKWARD.values()])[index]
    )


def at_every_gap(dtype):
    rng = np.random.default_rng(0)
    curves = [curve(rng, [1, 1 + gap, 1 + 2.7 * gap, 3], dtype) for gap in GAPS]
    return [*curves, curve(rng, [1, 1, 3, 3], dtype, rotate=False)]


def ulps(dtype):
    """Second differences are good to eps^(2/3) at the worst gap."""
    return np.array([200, 200, 4 * np.finfo(dtype).eps ** (-1 / 3)])


@pytest.mark.parametrize("dtype", [np.complex128, pytest.param(np.float32, marks=slow)])
@pytest.mark.heavy
def test_every_gap_and_scale(dtype):
    curves = at_every_gap(dtype)
    curves += [[x * scale for x in each] for each in curves[::5] for scale in (1e-9, 1e9)]
    assert_matches(root, exact_root, curves, dtype, ulps=ulps(dtype))


@slow
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_functions_at_every_gap(name):
    expected = functools.partial(oracle.matrix_function, fun=AWKWARD[name][1])
    index = list(AWKWARD).index(name)
    assert_matches(awkward, expected, at_every_gap(float), float, index, ulps=ulps(float))


@pytest.mark.heavy
def test_small_features_are_not_taken_for_noise():
    """A jump among the small eigenvalues, and a ripple on a constant curvature."""

    def found(a):
        return jd.linalg.matrix_function(
            a, lambda w: w * w + 1e-6 * jnp.sin(w) + jnp.where(w > 1e-10, w, 0)
        )

    def expected(a):
        return oracle.matrix_function(a, lambda w: w * w + 1e-6 * mp.sin(w) + (w > 1e-10) * w)

    rng = np.random.default_rng(4)
    spectra = [0.9e-10, 1.1e-10, 1], [1, 3, 6], [1, 1.5, 2]
    curves = [curve(rng, s, float, rotate=False) for s in spectra]
    # The oracle's step must be far below the gap at the jump.
    curves[0] = [x * scale for x, scale in zip(curves[0], (1, 1e-4, 1), strict=True)]
    assert_matches(found, expected, curves, float, ulps=ulps(float))


def test_a_value_near_the_end_of_the_range():
    """The slope times the eigenvalue overflows, though neither the value nor the gradient does."""
    gradient = jax.jit(jax.grad(lambda a: jd.linalg.matrix_function(a, jnp.exp)[0, 1]))
    for top in (86, 88):
        found = gradient(np.diag(np.float32([0, top])))[0, 1]
        np.testing.assert_allclose(found, np.expm1(top) / top / 2, rtol=1e-6)


def test_the_root_of_a_singular_matrix_is_exact_while_the_rank_stays():
    rng = np.random.default_rng(1)
    curves = [
        curve(rng, s, np.complex128, rotate=r, keep_rank=True)
        for s in ([1, 2, 0, 0], [0, 0, 1, 1], [0, 1, 2, 3])
        for r in (True, True, False)
    ]
    assert_matches(root, exact_root, curves, np.complex128)


@pytest.mark.heavy
def test_rounding_noise_is_never_taken_for_an_eigenvalue():
    """tr √(x xᵀ) = ‖x‖. Some of these have a row so small that noise could pass for its value."""
    x = np.random.default_rng(3).normal(size=(3000, 4, 1)).astype(np.float32)
    gradient = jax.grad(lambda x: jnp.trace(root(oracle.dot(x, x.T))))
    expected = x / np.linalg.norm(x, axis=1, keepdims=True)
    np.testing.assert_allclose(quick_jit(jax.vmap(gradient))(x), expected, atol=5e-6)


def test_a_tiny_eigenvalue_that_is_resolved_is_not_noise():
    corner = quick_jit(jax.value_and_grad(lambda a: root(a)[1, 1]))
    value, gradient = corner(np.diag([1, 1e-20]))
    np.testing.assert_allclose([value, gradient[1, 1]], [1e-10, 0.5e10], rtol=1e-14)


@slow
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


def both_gradients(fun, a):
    def loss(a):
        return jd.linalg.matrix_function(a, fun)[0, 1]

    return quick_jit(lambda a: (jax.grad(loss)(a)[0, 1], jax.jacfwd(loss)(a)[0, 1]))(a)


def sine_over(r):
    """Its slope in r² is NaN at 0, and cancels to rounding beside it."""
    one = (r == 0).astype(r.dtype)
    return (jnp.sin(r) + one) / (r + one)


@pytest.mark.parametrize(
    ("fun", "slope"),
    [
        (lambda w: jnp.cos(jnp.sqrt(w)), -0.5),
        pytest.param(lambda w: 1 + w + w * jnp.sqrt(w), 1, marks=slow),
        pytest.param(lambda w: sine_over(jnp.sqrt(w)), np.nan, marks=slow),
    ],
    ids=["cosine", "power", "cancelled"],
)
@pytest.mark.heavy
def test_a_slope_that_jax_misses_at_zero_is_its_limit_or_refused(fun, slope):
    found = both_gradients(fun, np.diag(np.float32([0, 0, 2])))
    np.testing.assert_allclose(found, [slope / 2] * 2, rtol=1e-6)


@slow
def test_what_is_missing_at_zero_is_refused_only_along_changes_that_raise_the_rank():
    def loss(t, direction):
        a = np.diag([0.0, 0, 4]) + t * direction
        return jd.linalg.matrix_function(a, lambda w: jnp.cos(jnp.sqrt(w))).sum()

    modes = jax.grad, jax.jacfwd
    run = quick_jit(lambda d: [outer(inner(loss))(0.0, d) for outer in modes for inner in modes])
    assert np.isnan(run(np.diag([1.0, 0, 0]))).all()
    np.testing.assert_allclose(run(np.diag([0.0, 0, 1])), np.sin(2) / 32 - np.cos(2) / 16)
    assert np.isnan(both_gradients(jnp.sqrt, np.diag([0.0, 0, 2]))[1])


@slow
@pytest.mark.parametrize(
    ("fun", "curvature"),
    [(jnp.log, lambda s: -2), (lambda w: w * jnp.log(w), lambda s: 3 * s), (jnp.sqrt, None)],
    ids=["log", "entropy", "root"],
)
def test_a_curvature_that_underflows_is_refused(fun, curvature):
    def loss(t, scale):
        return jnp.trace(jd.linalg.matrix_function(t * scale * np.diag(np.float32([1, 2])), fun))

    curvature = curvature or (lambda s: -(1 + 2**0.5) / 4 * s**0.5)
    run, scales = quick_jit(jax.hessian(loss)), np.float32(10.0 ** np.arange(-12, 36.5, 0.5))
    found = np.array([run(np.float32(1), s) / curvature(float(s)) for s in scales])
    assert np.all(np.isnan(found) | (np.abs(found - 1) < 1e-3))
    assert np.isfinite(found[scales < 1e17]).all()


@slow
def test_a_jump_is_told_from_noise_and_from_a_tie():
    def noisy(w):
        return jnp.exp(w / 100) - 1 + jnp.where(w > 2, 1e-5, 0)

    found = both_gradients(noisy, np.diag(np.float32([1.999, 2.001, 300])))
    np.testing.assert_allclose(found, (np.exp(0.02) / 100 + 1e-5 / 0.002) / 2, rtol=1e-2)
    found = both_gradients(lambda w: jnp.exp(w) - 1, np.diag(np.float32([1e-9, 2e-9])))
    np.testing.assert_allclose(found, 0.5, rtol=1e-6)
    np.testing.assert_allclose(both_gradients(jnp.sign, np.diag(np.float32([-1, 1, 1e7]))), 0.5)
