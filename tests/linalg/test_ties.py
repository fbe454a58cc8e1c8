"""`eigh` and `svd` at and near ties: right where they can be, and otherwise NaN."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec
from numpy.testing import assert_allclose

import jaxdiff as jd
from tests.linalg.oracle import h, quick_jit

slow = pytest.mark.slow
MODES = jax.grad, jax.jacfwd


def rebuilt(a, fun):
    w, v = jd.linalg.eigh(a)
    return v * fun(w)[None] @ h(v)


def second_derivatives(loss):
    return quick_jit(lambda *args: [f(g(loss))(0.0, *args) for f in MODES for g in MODES])


@pytest.mark.heavy
def test_a_function_of_tied_values_is_refused_and_spares_what_they_pad():
    """At the identity all cotangents of the logarithm's corner vanish, if the basis is the axes."""

    def loss(a):
        logarithm = rebuilt(a, jnp.log)
        return logarithm[0, 1] + logarithm[2, 3]

    a = np.diag([1.0, 1, 2, 4])
    for gradient in quick_jit(lambda a: [mode(loss)(a) for mode in MODES])(a):
        assert np.isnan(gradient[0, 1])
        assert_allclose(gradient[2:, 2:], np.log(2) / 4 * (1 - np.eye(2)), atol=1e-15)


@slow
def test_the_curvature_of_tied_values_is_refused_unless_the_tie_stays():
    def loss(t, direction):
        return jnp.log(jd.linalg.eigh(2 * np.eye(2) + t * direction)[0]).sum()

    run = second_derivatives(loss)
    assert np.isnan(run(1 - np.eye(2))).all()
    assert_allclose(run(np.eye(2)), -0.5)


@slow
def test_a_tie_that_only_the_second_order_splits_is_refused():
    a, coupling = np.diag([0.0, 0, 1]), np.array([[0, 0, 1], [0, 0, 2], [1, 2, 0.0]])
    assert np.isnan(second_derivatives(lambda t: jd.linalg.eigh(a + t * coupling)[0][0])()).all()


@slow
def test_a_loss_of_the_values_alone_keeps_its_gradient():
    """At an orthogonal matrix the cotangents of the second loss are pure rounding."""
    q = np.linalg.qr(np.random.default_rng(0).normal(size=(4, 4)))[0]

    def losses(a):
        s = jd.linalg.svd(a)[1]
        return jnp.stack([s.sum(), ((s - 1) ** 2).sum(), s[0]])

    for mode in jax.jacrev, jax.jacfwd:
        nuclear, penalty, spectral = quick_jit(mode(losses))(q)
        assert_allclose([nuclear, penalty], [q, 0 * q], atol=1e-14)
        assert_allclose(np.vdot(spectral, q), 1)


@pytest.mark.parametrize(
    "vectors",
    [
        lambda a: jd.linalg.eigh(a)[1][:, 0],
        pytest.param(lambda a: jd.linalg.svd(a)[0][:, 2], marks=slow),
    ],
    ids=["eigh", "svd"],
)
@pytest.mark.heavy
def test_a_large_value_ties_no_others(vectors):
    def loss(t):
        return vectors(jnp.array([[1, t, 0], [t, 2, 0], [0, 0, 1e6]], "float32"))[1] ** 2

    assert_allclose(quick_jit(lambda t: [mode(loss)(t) for mode in MODES])(0.5), 2**-1.5, 1e-6)


@slow
def test_principal_components_of_features_with_very_different_scales():
    def gradients(eigh):
        return quick_jit(jax.vmap(jax.grad(lambda x: (eigh(x.T @ x)[1][:, 1] ** 4).sum())))

    x = np.random.default_rng(1).normal(size=(6, 50, 3))
    x = np.float32(x * np.array(list(itertools.permutations([1000, 2, 1])))[:, None])
    expected = np.asarray(gradients(jnp.linalg.eigh)(x.astype(float)))
    errors = np.abs(np.asarray(gradients(jd.linalg.eigh)(x)) - expected).max(axis=(1, 2))
    assert np.all(errors < 1e-3 * np.abs(expected).max(axis=(1, 2)))


@slow
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_the_generic_basis_of_a_tie_is_still_a_decomposition(dtype):
    a, eps = (np.eye(5, 4) * [2, 2, 0, 0]).astype(dtype), np.finfo(dtype).eps
    w, v, u, s, vh, q, r = map(
        np.asarray, (*jd.linalg.eigh(a[:4]), *jd.linalg.svd(a), *jd.linalg.qr(a))
    )
    assert_allclose(
        np.vstack([v * w @ h(v), u * s @ vh, q @ r]), np.vstack([a[:4], a, a]), 0, 8 * eps
    )
    assert_allclose([h(x) @ x for x in (v, u, vh, q)], [np.eye(4)] * 4, atol=8 * eps)


@slow
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_a_tie_that_several_half_precision_steps_have_split(dtype):
    rng, eps = np.random.default_rng(2), float(jnp.finfo(dtype).eps)
    u, weights = np.linalg.qr(rng.normal(size=(200, 4, 4)))[0], rng.normal(size=(4, 4))
    w = np.tile([1.0, 1, 2, 3], (200, 1))
    w[:, 1] += np.linspace(0, 12, 200) * eps

    def gradients(eigh, a):
        def loss(a):
            v = eigh(a)[1][:, :2]
            return jnp.sum(v @ v.T * weights.astype(a.dtype))

        return np.asarray(quick_jit(jax.vmap(jax.grad(loss)))(a)).astype(float)

    a = (u * w[:, None] @ h(u)).astype(dtype)
    expected = gradients(jnp.linalg.eigh, a.astype(float))
    errors = np.abs(gradients(jd.linalg.eigh, a) - expected).max(axis=(1, 2))
    assert np.all(errors < 0.1 * np.abs(expected).max(axis=(1, 2)))


@slow
@pytest.mark.parametrize("manual", [False, True])
def test_a_refusal_stays_with_its_matrix_in_a_loop_on_a_mesh(cpus, manual):
    @jax.checkpoint
    def step(a, _):
        w, v = jd.linalg.eigh(a)
        u, s, vh = jd.linalg.svd(v * w[:, None] @ h(v))
        return jnp.matmul(*jd.linalg.qr(u * s[:, None] @ vh)), None

    def corners(a):
        return jax.lax.scan(step, a, length=2)[0][:, 0, 1]

    mesh = jax.make_mesh((4,), ("i",), (AxisType.Explicit,), devices=cpus)
    split = PartitionSpec("i")
    if manual:
        corners = jax.shard_map(corners, mesh=mesh, in_specs=split, out_specs=split)
    a = np.stack([np.diag([1.0, x]) for x in (1, 2, 3, 4)])
    with jax.set_mesh(mesh):
        a = jax.device_put(a, split)
        gradient = np.asarray(quick_jit(jax.grad(lambda a: corners(a).sum()))(a))
        slopes = np.asarray(quick_jit(lambda a: jax.jvp(corners, (a,), (a + 1,))[1])(a))
    assert np.isnan(gradient[0]).all()
    assert_allclose(gradient[1:], [[[0, 0.5], [0.5, 0]]] * 3, atol=1e-14)
    assert_allclose(slopes, [np.nan, 1, 1, 1])


@slow
@pytest.mark.parametrize("decompose", ["eigh", "svd"])
def test_a_hessian_near_a_tie_loses_only_the_square_of_the_gap(decompose):
    rng = np.random.default_rng(0)
    q, direction = np.linalg.qr(rng.normal(size=(4, 4)))[0], rng.normal(size=(4, 4))

    def entry(t):
        a = q * [0.5, 1, 1 + 1e-5, 2] @ q.T + t * (direction + direction.T)
        u, s, vh = jd.linalg.svd(a)
        return (rebuilt(a, lambda w: w) if decompose == "eigh" else u * s[None] @ vh)[0, 1]

    assert_allclose(second_derivatives(entry)(), 0, atol=1e-4, equal_nan=False)


@slow
def test_a_near_tie_among_the_small_values_of_a_truncation():
    def loss(t):
        block = jnp.array([[2 + t, t + 1e-4], [t + 1e-4, 2]])
        w, v = jd.linalg.truncated_eigh(
            jnp.diag(np.float32([100, 0, 0, 0.5])).at[1:3, 1:3].set(block), 3
        )
        kept = v * w[None] @ v.T
        return kept[0, 0] + 0.3 * kept[1, 1] + kept[1, 2]

    assert not abs(quick_jit(jax.hessian(loss))(np.float32(0))) > 1e-2
