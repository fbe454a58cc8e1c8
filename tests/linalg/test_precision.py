"""Products at the default precision around an op, which are coarse with `--emulate-gpu`.

The oracle is JAX's own derivative in float64, or differences where the tie is exact.
"""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdiff as jd
from tests.explain.test_precision import is_coarse
from tests.linalg.oracle import dot, h, normal, quick_jit
from tests.safe.test_precision import X, gram, read, span, true_gradient

slow = pytest.mark.slow
GAPS = np.logspace(-5, -0.7, 60)


def exponential(linalg, a):
    w, v = linalg.eigh(a)
    return v * jnp.exp(w).astype(a.dtype)[None] @ h(v)


def projector(linalg, a):
    v = linalg.eigh(a)[1][:, : len(a) // 2]
    return v @ h(v)


def squares(linalg, a):
    return jnp.abs(linalg.eigh(a)[1]) ** 2


def of_singular_values(linalg, a):
    u, s, vh = linalg.svd(a)
    return u * jnp.exp(s).astype(a.dtype)[None] @ vh


def reverse(fun, a, weights, _):
    return jax.grad(lambda a: jnp.sum(fun(a).astype(a.dtype) * weights).real)(a)


def forward(fun, a, _, direction):
    return jax.jvp(fun, (a,), (direction,))[1]


def second(fun, a, weights, direction):
    return forward(lambda a: reverse(fun, a, weights, None), a, None, direction)


def errors(derivative, fun, a, dtype=np.float32):
    """The relative error for each matrix of a batch."""
    weights, direction = normal(np.random.default_rng(1), (2, *a.shape), dtype)
    args = [x.astype(dtype) for x in (a, weights, (direction + h(direction)) / a.shape[-1] ** 0.5)]

    def run(linalg, *args):
        def each(one):
            return derivative(lambda a: fun(linalg, a), *one)

        return np.asarray(quick_jit(lambda *args: lax.map(each, args))(*args))

    found = run(jd.linalg, *args)
    true = run(jnp.linalg, *(x.astype(np.result_type(x, float)) for x in args))
    return np.linalg.norm(found - true, axis=(1, 2)) / np.linalg.norm(true, axis=(1, 2))


def near_ties(dtype=np.float32):
    q = np.linalg.qr(normal(np.random.default_rng(0), (len(GAPS), 4, 4), dtype))[0]
    return q * np.array([[0.3, 0.3 + gap, 0.8, 1] for gap in GAPS])[:, None] @ h(q)


@pytest.mark.parametrize(
    ("derivative", "fun", "dtype"),
    [
        (reverse, exponential, np.float32),
        pytest.param(reverse, projector, np.float32, marks=slow),
        pytest.param(reverse, of_singular_values, np.complex64, marks=slow),
        pytest.param(forward, exponential, np.complex64, marks=slow),
        pytest.param(forward, of_singular_values, np.float32, marks=slow),
        pytest.param(second, exponential, np.float32, marks=slow),
    ],
)
@pytest.mark.heavy
def test_a_product_after_a_near_tie_leaves_a_digit_or_nan(derivative, fun, dtype):
    found = errors(derivative, fun, near_ties(dtype), dtype)
    assert not np.any(found > 0.25)
    wide = GAPS > 0.12 if derivative is second else GAPS > 0.01
    assert np.isfinite(found[wide]).all()


@slow
@pytest.mark.parametrize(
    "vectors",
    [lambda a: jd.linalg.eigh(a)[1][:, :1], lambda a: jd.linalg.dominant_subspace(a, 3)],
    ids=["one vector", "a cut"],
)
def test_a_product_before_a_tie_does_not_give_its_vectors_a_derivative(vectors):
    def loss(x):
        v = vectors(gram(x))
        return read(dot(v, v.T))

    for found in quick_jit(lambda x: (jax.grad(loss)(x), jax.jacfwd(loss)(x)))(np.float32(X)):
        assert np.isnan(found).any()


@slow
@pytest.mark.parametrize(("n", "count"), [(64, 30), (256, 4)])
@pytest.mark.parametrize("derivative", [reverse, forward])
def test_random_matrices_keep_their_derivatives(derivative, n, count):
    x = np.random.default_rng(2).normal(size=(count, n, 2 * n))
    symmetric, covariance = (x[..., :n] + h(x[..., :n])) / (8 * n) ** 0.5, x @ h(x) / (6 * n)
    for fun in exponential, squares:
        assert np.all(errors(derivative, fun, np.concatenate([symmetric, covariance])) < 0.1)


@slow
def test_a_nearly_dependent_column_leaves_a_digit_or_nan():
    a = np.random.default_rng(3).normal(size=(len(GAPS), 4, 4))
    a[:, :, 1] = a[:, :, 0] + GAPS[:, None] * a[:, :, 1]
    found = errors(reverse, lambda linalg, a: jnp.matmul(*linalg.qr(a)), a)
    assert not np.any(found > 0.25)
    assert np.all(found[GAPS > 0.05] < 0.05)


def test_a_loss_that_reads_the_vector_of_such_a_column_keeps_its_gradient():
    a = np.vander(np.linspace(0, 1, 7), increasing=True)[None]
    assert errors(reverse, lambda linalg, a: linalg.qr(a)[0] ** 2, a) < 0.01


def of_span(x):
    return read(gram(jd.linalg.eigh(gram(x))[1][:, :2]))


def in_a_solver(gradient):
    """The solver replays a gradient that was traced before, at the default precision."""

    def solved(x):
        traced = jax.make_jaxpr(gradient)(x)
        result = jd.optimize.fixed_point(
            lambda _, x: jax.core.eval_jaxpr(traced.jaxpr, traced.consts, x)[0], 0 * x, x
        )
        return result.value

    return solved


@pytest.mark.parametrize(
    ("gradient", "precision"),
    [
        (jax.grad(of_span), "highest"),
        pytest.param(jax.grad(jd.safe(of_span)), None, marks=slow),
        pytest.param(in_a_solver(jax.grad(of_span)), None, marks=slow),
    ],
    ids=["setting", "safe", "solver"],
)
def test_full_precision_lifts_the_refusal(gradient, precision):
    true = true_gradient(span)
    with jax.default_matmul_precision(precision) if precision else contextlib.nullcontext():
        found = quick_jit(gradient)(np.float32(X))
    np.testing.assert_allclose(found, true, atol=5e-5 * abs(true).max())


def test_only_coarse_products_bring_the_refusal():
    assert np.isnan(quick_jit(jax.grad(of_span))(np.float32(X))).any() == is_coarse()


@slow
@pytest.mark.parametrize("route", ["setting", "safe"])
def test_a_near_tie_keeps_its_gradient_at_full_precision(route):
    def fun(linalg, a):
        if route == "safe":
            return jd.safe(lambda a: exponential(linalg, a))(a)
        with jax.default_matmul_precision("highest"):
            return exponential(linalg, a)

    assert np.all(errors(reverse, fun, near_ties()[GAPS > 1e-4]) < 0.01)
