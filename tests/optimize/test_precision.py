"""Products in the solvers. The tests of values have teeth on a GPU, or with `--emulate-gpu`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from numpy.testing import assert_allclose

from jaxdiff.optimize import fixed_point, minimize

RNG = np.random.default_rng(0)
W, X = np.float32(RNG.normal(size=(6, 6)) / 6), np.float32(RNG.normal(size=(4, 6)))
A, B = np.float32(RNG.normal(size=(12, 3))), np.float32(RNG.normal(size=(12, 2)))
ONE = np.float32(1)


@pytest.fixture(scope="module")
def _quick_compilation():
    """Not here: unoptimised, JAX 0.10 rounds one multiply-add differently for each of its uses."""


def layer(product, scale):
    return fixed_point(lambda z: jnp.tanh(product(z, scale * W) + X), np.zeros_like(X))


def fit(product, penalty, **options):
    def loss(w):
        return jnp.sum((product(A, w) - B) ** 2) + penalty * jnp.sum(w**2)

    return minimize(loss, np.zeros((3, 2), "f4"), **options)


def exact_layer(scale):
    z = np.zeros(X.shape)
    for _ in range(200):
        z = np.tanh(z @ (scale * np.float64(W)) + X)
    return z


def exact_fit(penalty):
    a = np.float64(A)
    return np.linalg.solve(a.T @ a + penalty * np.eye(3), a.T @ B)


SOLVERS = {"fixed_point": (layer, exact_layer), "minimize": (fit, exact_fit)}


@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.heavy
def test_values(name):
    solve, exact = SOLVERS[name]
    result = solve(jnp.matmul, ONE)
    assert result.success
    assert_allclose(result[0], exact(1), atol=5e-6)


@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.slow
def test_derivatives(name):
    solve, exact = SOLVERS[name]

    def total(s):
        return solve(jnp.matmul, s)[0].sum()

    low, middle, high = (exact(1 + h).sum() for h in (-1e-4, 0, 1e-4))
    slope, bend = (high - low) / 2e-4, (high - 2 * middle + low) / 1e-8
    assert_allclose(jax.jacfwd(total)(ONE), slope, rtol=3e-5)
    assert_allclose(jax.value_and_grad(jax.grad(total))(ONE), (slope, bend), rtol=3e-5)


@jax.custom_jvp
def with_jvp(a, b):
    return a @ b


with_jvp.defjvp(lambda x, t: (with_jvp(*x), t[0] @ x[1] + x[0] @ t[1]))


@jax.custom_vjp
def with_vjp(a, b):
    return a @ b


with_vjp.defvjp(lambda a, b: (with_vjp(a, b), (a, b)), lambda x, g: (g @ x[1].T, x[0].T @ g))


def convolved(a, b):
    return lax.conv(a[..., None], b.T[..., None], (1,), "VALID")[..., 0]


def of_every_kind(a, b):
    """Returns the product of arrays like these, as the mean of all the ways to write it."""
    jitted = jax.jit(lambda a, b: a @ b)
    jitted.trace(a, b)
    staged = jax.make_jaxpr(lambda a, b: lax.cond(a[0, 0] > 0, jitted, convolved, a, b))(a, b)

    def replayed(a, b):
        return jax.core.eval_jaxpr(staged.jaxpr, staged.consts, a, b)[0]

    ways = jnp.matmul, jitted, replayed, with_jvp, with_vjp, convolved
    return lambda a, b: sum(way(a, b) for way in ways) / len(ways)


def precisions_on_cuda(fun):
    text = jax.jit(fun).trace(ONE).lower(lowering_platforms=("cuda",)).as_text()
    lines = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    return {next(iter(re.findall("HIGHEST|HIGH", line)), "DEFAULT") for line in lines}


@pytest.mark.parametrize(
    ("solve", "operands"),
    [
        (layer, (X, W)),
        pytest.param(fit, (A, B[:3]), marks=pytest.mark.slow),
        pytest.param(
            lambda *args: fit(*args, optimizer=optax.lbfgs(), gtol=0),
            (A, B[:3]),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["fixed_point", "bfgs", "lbfgs"],
)
def test_every_product_has_full_precision_on_cuda(solve, operands):
    product = of_every_kind(*operands)
    both = jax.value_and_grad(lambda s: solve(product, s)[0].sum())
    assert precisions_on_cuda(both) == {"HIGHEST"}


def test_a_chosen_precision_is_kept():
    def gradient(product):
        return jax.grad(lambda s: layer(product, s).value.sum())

    def with_setting(s):  # The backward pass runs after the setting has ended.
        with jax.default_matmul_precision("high"):
            return layer(with_vjp, s).value.sum()

    coarse = gradient(lambda a, b: jnp.matmul(a, b, precision="default"))
    assert precisions_on_cuda(coarse) == {"DEFAULT"}
    assert precisions_on_cuda(jax.grad(with_setting)) == {"HIGH"}


def test_a_change_of_the_setting_compiles_anew(compilations):
    layer(jnp.matmul, ONE)
    with compilations() as seen:
        layer(jnp.matmul, ONE)
    assert not seen
    with jax.default_matmul_precision("high"), compilations() as seen:
        layer(jnp.matmul, ONE)
    assert seen
