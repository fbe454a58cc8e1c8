"""The rules inside `scan`, in every pairing of modes, and on a mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

import jaxdiff as jd
from tests.linalg import oracle
from tests.linalg.oracle import curve, quick_jit

slow = pytest.mark.slow


def projector(a):
    q = jd.linalg.dominant_subspace(a, 2)
    return q @ q.T


def exact_projector(a):
    v = oracle.truncated_eigh(a, 2)[1]
    return v @ v.T


# Between them these use every rule. Each keeps a tie for the next step.
STEPS = {
    "subspace": (projector, exact_projector),
    "polar": (lambda a: jd.linalg.polar(a)[1], lambda a: oracle.matrix_function(a, abs)),
    "function": (
        lambda a: jd.linalg.matrix_function(a, jnp.sin),
        lambda a: oracle.matrix_function(a, oracle.mp.sin),
    ),
}


@pytest.mark.parametrize(
    ("name", "inner"),
    [
        ("polar", jax.grad),
        pytest.param("subspace", jax.jacfwd, marks=slow),
        pytest.param("function", jax.jacfwd, marks=slow),
    ],
)
@pytest.mark.heavy
def test_second_order_at_a_tie_inside_scan(name, inner):
    step, exact_step = STEPS[name]
    a, d, c = curve(np.random.default_rng(0), [2, 2, -1], float)
    d = d + d.T

    def loss(t, a, d):
        return jax.lax.scan(lambda a, _: (step(a), None), a + t * d, length=2)[0][0, 1]

    def both(*args):
        return jax.grad(inner(loss))(*args), jax.jacfwd(inner(loss))(*args)

    found = quick_jit(both)(0.0, a.astype(float), d.astype(float))
    expected = oracle.expected(lambda a: exact_step(exact_step(a)), [(a, d, c)])[0, 2, 1].real
    np.testing.assert_allclose(found, [expected] * 2, rtol=1e-12)


@slow
@pytest.mark.parametrize("manual", [False, True])
def test_a_batch_split_over_devices(cpus, manual):
    """Closed forms: each term is a trace, or a sum of squares, in disguise."""

    def total(a, beta):
        q = jd.linalg.dominant_subspace(a, 2)
        terms = jd.linalg.polar(a)[1] + jd.linalg.matrix_function(a, lambda w: beta * w * w)
        return jnp.sum(terms * jnp.eye(3)[None], axis=(1, 2)) + jnp.sum(q * q, axis=(1, 2))

    mesh = jax.make_mesh((4,), ("i",), (AxisType.Explicit,), devices=cpus)
    split = PartitionSpec("i")
    if manual:
        total = jax.shard_map(total, mesh=mesh, in_specs=(split, PartitionSpec()), out_specs=split)
    a = np.arange(1.0, 5.0)[:, None, None] * np.diag([2.0, 2.0, 1.0])
    with jax.set_mesh(mesh):
        gradient = quick_jit(jax.grad(lambda *args: total(*args).sum(), (0, 1)))
        by_a, by_beta = gradient(jax.device_put(a, split), 0.5)
    np.testing.assert_allclose(by_a, np.eye(3) + a, atol=1e-14)
    np.testing.assert_allclose(by_beta, np.sum(a * a), rtol=1e-14)


@slow
def test_every_pairing_for_a_loss_that_is_linear_in_a_matrix_function():
    w = np.array([1.0, 1.0, 2.0])

    def loss(t):
        def add(total, _):
            return total + jnp.trace(jd.linalg.matrix_function(t * np.diag(w), jnp.exp)), None

        return jax.lax.scan(add, 0.0, length=2)[0]

    modes = jax.grad, jax.jacfwd
    found = quick_jit(lambda t: [outer(inner(loss))(t) for outer in modes for inner in modes])(1.0)
    np.testing.assert_allclose(found, [2 * np.sum(w * w * np.exp(w))] * 4, rtol=1e-13)


@slow
def test_a_gradient_differentiated_in_the_weight_of_one_factor():
    """The other factor's cotangent is then a constant in the same linear system."""
    a, d, c = curve(np.random.default_rng(1), [3, 2, 1], float, (4, 3))

    def loss(t, weight):
        u, _, vh = jd.linalg.truncated_svd(a.astype(float) + t * d.astype(float), 2)
        return weight * u[0, 0] + vh[0, 0]

    found = quick_jit(jax.grad(jax.grad(loss), 1))(0.0, 1.0)
    expected = oracle.expected(lambda a: oracle.svd(a)[0], [(a, d, c)])[0, 1, 0].real
    np.testing.assert_allclose(found, expected, rtol=1e-12)
