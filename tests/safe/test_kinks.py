"""Roots of sums of squares at zero, and the singularities that must stay."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxdiff as jd

norm = jnp.linalg.norm
WEIGHTS = np.array([2.0, 3.0])
EYE = np.eye(2)

# Each root of x, with the Hessian of its square.
ROOTS = {
    "norm": (norm, 2 * EYE),
    "std": (jnp.std, EYE - 0.5),
    "hypot": (lambda x: jnp.hypot(*x), 2 * EYE),
    "complex abs": (lambda x: jnp.abs(lax.complex(*x)), 2 * EYE),
    "complex norm": (lambda x: norm(lax.complex(x, x)), 4 * EYE),
    "written out": (lambda x: (x[0] ** 2 + x[1] ** 2.0) ** 0.5, 2 * EYE),
    "repeated difference": (lambda x: jnp.sqrt((x[0] - x[1]) * (x[0] - x[1])), 4 * EYE - 2),
    "inner product": (lambda x: jnp.sqrt(x @ x), 2 * EYE),
    "weighted": (lambda x: jnp.sqrt(jnp.sum(WEIGHTS * x * x)), 2 * np.diag(WEIGHTS)),
    "mean": (lambda x: jnp.sqrt(jnp.mean(jnp.square(x))), EYE),
    "masked": (lambda x: jnp.sqrt(jnp.sum((x + EYE[1]) ** 2, where=EYE[0] > 0)), np.diag([2, 0])),
    "nearest": (lambda x: jnp.sqrt(jnp.min((x + EYE[1]) ** 2)), np.diag([2, 0])),
    "segments": (lambda x: jnp.sqrt(jax.ops.segment_sum(x * x, jnp.zeros(2, int), 1))[0], 2 * EYE),
    "tree": (lambda x: optax.tree.norm([x, x[0]]), np.diag([4, 2])),
    "norm of norms": (lambda x: norm(norm(jnp.stack([x, x]), axis=0)), 4 * EYE),
    "scaled": (lambda x: -3 * norm(x) / 2, 4.5 * EYE),
    "moved": (lambda x: norm(jnp.stack([x + 1, 2 * x]), axis=1)[::-1][0], 8 * EYE),
    "unpacked": (lambda x: [*norm(jnp.stack([x + 1, x]), axis=1)][1], 2 * EYE),
    "unpacked squares": (lambda x: jnp.sqrt(jnp.add(*jnp.split(x**2, 2)))[0], 2 * EYE),
    "over a norm": (lambda x: norm(x) / norm(0 * x + WEIGHTS), 2 * EYE / 13),
    "times a norm": (lambda x: norm(0 * x + WEIGHTS) * norm(x), 26 * EYE),
    "spring at rest": (lambda x: WEIGHTS[0] - 2 - norm(x), 2 * EYE),
    "capped": (lambda x: jnp.abs(jnp.minimum(norm(x), 5)), 2 * EYE),
    "nearest by top_k": (
        lambda x: lax.top_k(-norm(jnp.stack([x + 9, x]), axis=1), 1)[0][0],
        2 * EYE,
    ),
    "nested hypot": (lambda x: jnp.hypot(jnp.hypot(*x), x[0]), np.diag([4, 2])),
    "checkpoint": (jax.checkpoint(norm), 2 * EYE),
    "cond": (lambda x: lax.cond(x[0] < 1, norm, jnp.sum, x), 2 * EYE),
    "scan": (lambda x: lax.map(norm, x[None])[0], 2 * EYE),
}
QUICK = {"norm", "std", "hypot", "weighted", "norm of norms", "moved", "scan"}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in ROOTS]
)
@pytest.mark.heavy
def test_a_root_is_flat_at_zero_and_its_square_is_not(name):
    root, hessian = ROOTS[name]
    safe, square = jd.safe(root), jd.safe(lambda x: root(x) ** 2)

    @jax.jit
    def run(zero, x):
        flat = [safe(zero), jax.grad(safe)(zero), jax.jacfwd(safe)(zero), jax.hessian(safe)(zero)]
        return flat, jax.hessian(square)(zero), jax.grad(safe)(x), jax.grad(root)(x)

    flat, found, away, plain = run(np.zeros(2), np.array([0.3, -0.8]))
    assert not any(np.any(x) for x in flat)
    np.testing.assert_allclose(found, hessian, atol=1e-14)
    np.testing.assert_allclose(away, plain, rtol=1e-14)


@pytest.mark.parametrize(
    ("fun", "factor"),
    [
        (lambda x: norm(x) * norm(x), 2),
        (lambda x: 0.5 * norm(x) * norm(x), 1),
        (lambda x: -norm(x) * norm(x), -2),
        (lambda x: jnp.exp(-((norm(x) / 2) ** 2)), -0.5),
        (lambda x: jnp.dot(*[norm(x[:, None], axis=1)] * 2), 2),
        (lambda x: jnp.einsum("i,i,i", r := norm(x[:, None], axis=1), jnp.full(2, 3.0), r), 6),
        (lambda x: (norm(x) - jnp.ones(())) ** 2, 2),
        (lambda x: jax.checkpoint(jnp.square)(norm(x)), 2),
        (lambda x: (lambda r: lax.map(lambda w: w * r**2, WEIGHTS).sum())(norm(x)), 10),
    ],
)
@pytest.mark.heavy
def test_other_ways_to_square_a_root(fun, factor):
    found = jax.jit(jax.jacrev(jax.grad(jd.safe(fun))))(np.zeros(2))
    np.testing.assert_allclose(found, factor * EYE, atol=1e-14)


def test_a_scale_of_zero_or_a_tiny_root_makes_no_kink():
    def funs(k):
        r = jnp.where(EYE[0] > 0, norm(jnp.array([[3.0, 4], [1, 1]]) + 0 * k, axis=1), 0)
        tiny = norm(jnp.stack([k + 2.0**-13, k])).astype("float16") * 128
        return jnp.stack([(k * r * r).sum(), (k * r) @ (k * r), tiny.astype(float) ** 2])

    def orders(fun):
        return lambda k: (fun(k), jax.jacfwd(fun)(k), jax.jacfwd(jax.jacfwd(fun))(k)[:2])

    value, slope, curvature = jax.jit(orders(jd.safe(funs)))(0.0)
    assert (value.tolist(), slope.tolist()) == ([0, 0, 2**-12], [25, 0, 4])
    assert curvature.tolist() == [0, 50]


SINGULAR = {
    "sqrt": (jnp.sqrt, 0.0),
    "sine of sqrt": (lambda x: jnp.sin(jnp.sqrt(x)), 0.0),
    "a tie with the floor": (lambda x: jnp.maximum(jnp.sqrt(x), 0), 0.0),
    "norm of a root": (lambda x: norm(jnp.sqrt(x)[None]), 0.0),
    "root of a norm": (lambda x: jnp.sqrt(norm(x[None])), 0.0),
    "our norm of a root": (lambda x: jd.norm(jnp.sqrt(x)[None]), 0.0),
    "root of our norm": (lambda x: jnp.sqrt(jd.norm(x[None])), 0.0),
    "distance to a root": (
        lambda x: jd.cdist(jnp.sqrt(x)[None, None], jnp.zeros((1, 1)))[0, 0],
        0.0,
    ),
    "a weight of zero": (lambda x: jnp.sqrt(x * jnp.square(x + 1)), 0.0),
    "squares that underflow": (lambda x: norm(jnp.stack([x, 0 * x])), 1e-200),
    "a live NaN": (lambda x: jnp.where(x > 0, jnp.sin(x * np.nan), 0), 1.0),
    "a NaN in a maximum": (lambda x: jnp.maximum(jnp.sqrt(-x), 0), 1.0),
}


def test_true_singularities_stay():
    safe = {name: jd.safe(fun) for name, (fun, _) in SINGULAR.items()}
    both = lambda xs: {n: (jax.grad(f)(xs[n]), jax.jacfwd(f)(xs[n])) for n, f in safe.items()}  # noqa: E731
    found = jax.jit(both)({name: np.float64(x) for name, (_, x) in SINGULAR.items()})
    assert [name for name, slopes in found.items() if np.isfinite(slopes).any()] == []


def test_a_tie_in_relu_is_live_though_its_rule_takes_a_side():
    assert np.isnan(jax.jit(jax.grad(jd.safe(lambda x: jax.nn.relu(jnp.sqrt(x)))))(0.0))


def test_kinks_can_be_left_alone():
    assert np.isnan(jax.jit(jax.grad(jd.safe(norm, kinks=False)))(np.zeros(2))).all()
