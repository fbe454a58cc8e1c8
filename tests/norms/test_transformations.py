"""Every op in every mode and context, against JAX's derivative of the textbook formula."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import jaxdiff as jd

X = np.array([[0.3, -1.1, 2.0], [0.9, 0.2, -0.4]])
Y = np.array([[1.0, 0.5, -0.3], [-0.2, 0.7, 1.5]])
MODES = [jax.jacfwd, jax.jacrev]


def length(x, p=2):
    return jnp.linalg.norm(x, p, axis=-1, keepdims=True)


def unit(x, p=2):
    return x / length(x, p).astype(x.dtype)


def cosine(x):
    return (unit(x).conj() * unit(jnp.asarray(Y, x.dtype))).sum(-1).real


OPS = {
    **{
        f"norm {p}": (lambda x, p=p: jd.norm(x, p, axis=-1), lambda x, p=p: length(x, p)[:, 0])
        for p in (1, 1.5, 2, 4, np.inf)
    },
    **{
        f"normalize {p}": (lambda x, p=p: jd.normalize(x, p, axis=-1), lambda x, p=p: unit(x, p))
        for p in (2, 3, np.inf)
    },
    "squared_norm": (jd.squared_norm, lambda x: (jnp.abs(x) ** 2).sum()),
    "clip_norm": (
        lambda x: jd.clip_norm(x, 1.5 * x[0, 2].real / 2, axis=-1),
        lambda x: x * jnp.minimum(1, 1.5 * x[0, 2].real / 2 / length(x)).astype(x.dtype),
    ),
    "divide": (lambda x: jd.divide(x[0], x[1]), lambda x: x[0] / x[1]),
    "cdist": (lambda x: jd.cdist(x[:1], x[1:]), lambda x: length(x[:1] - x[1:])),
    "cosine_similarity": (lambda x: jd.cosine_similarity(x, Y), cosine),
    "angle_between": (lambda x: jd.angle_between(x, Y), lambda x: jnp.arccos(cosine(x))),
}


def scalar(op, complex_):
    def loss(x):
        y = op(lax.complex(x, x[::-1] ** 2 / 3) if complex_ else x).ravel()
        return jnp.sin(y.real + 2 * y.imag) @ jnp.arange(1.0, y.size + 1)

    return loss


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("complex_", [False, True], ids=["real", "complex"])
@pytest.mark.slow
def test_both_modes_and_every_pairing_inside_scan(name, complex_):
    ours, plain = (scalar(op, complex_) for op in OPS[name])

    def looped(x):
        return lax.map(ours, x[None])[0]

    # The real case takes all four pairings; the complex one that of `jax.hessian`.
    pairings = list(itertools.product(MODES, MODES))[slice(1, 2) if complex_ else slice(None)]

    def derivatives(x):
        # The inner derivative comes along as auxiliary output, so nothing is compiled twice.
        results = [a(lambda x, b=b: (b(looped)(x),) * 2, has_aux=True)(x) for a, b in pairings]
        return [r[1] for r in results] + [jax.jacfwd(looped)(x)] * complex_, [r[0] for r in results]

    first, second = jax.jit(derivatives)(X)
    gradient, hessian = jax.jit(lambda x: (jax.grad(plain)(x), jax.hessian(plain)(x)))(X)
    for result in first:
        assert_allclose(result, gradient, atol=1e-13)
    for result in second:
        assert_allclose(result, hessian, atol=1e-12)


@pytest.mark.slow
def test_third_order():
    ours, plain = (scalar(op, False) for op in OPS["normalize 2"])
    third = [jax.jit(jax.jacrev(jax.hessian(f)))(X) for f in (ours, plain)]
    assert_allclose(*third, atol=1e-11)


@pytest.mark.parametrize("p", [1, 1.5, 2, 3, np.inf])
@pytest.mark.slow
def test_every_derivative_of_normalize_is_zero_at_the_zero_vector(p):
    def both(x):
        x = 1e9 * x  # Large tangents must not overflow on the way to their zero.
        z = lax.complex(x, x)
        return 1e9 * jnp.hstack([jd.normalize(x, p), jd.normalize(z, p).imag])

    def derivatives(x):
        return both(x), jax.jacfwd(both)(x), jax.hessian(both)(x), jax.jacrev(jax.jacrev(both))(x)

    for result in jax.jit(derivatives)(jnp.zeros(2)):
        assert (result == 0).all()


@pytest.mark.heavy
def test_hessians_at_zero_entries_and_extreme_scales():
    assert_allclose(jax.hessian(jd.squared_norm)(jnp.zeros(2)), 2 * np.eye(2))
    assert_allclose(jax.hessian(jd.norm)(jnp.array([0.0, 2])), [[0.5, 0], [0, 0]])
    assert_allclose(jax.hessian(jd.norm)(jnp.array([0.0, 2]), 3), 0)
    for scale in (1e-30, 1e30):
        x = jnp.array([3, 4], "f4") * scale
        expected = np.array([[16, -12], [-12, 9]]) / 125 / scale
        assert_allclose(jax.hessian(jd.norm)(x), expected, rtol=1e-6)
        assert_allclose(jax.jacrev(jax.grad(jd.norm))(x), expected, rtol=1e-6)


def mixture(x):
    return sum(OPS[name][0](x).sum() for name in ("norm 2", "normalize inf", "divide"))


@pytest.mark.parametrize(
    "context",
    [
        jax.checkpoint,
        lambda f: lambda x: jax.vmap(f)(jnp.stack([x, x])).mean(),
        lambda f: lambda x: lax.cond(x[0, 0] > 0, f, jnp.sum, x),
    ],
    ids=["checkpoint", "vmap", "cond"],
)
@pytest.mark.slow
def test_contexts(context):
    with jax.checking_leaks(), jax.debug_nans():
        assert_allclose(jax.grad(context(mixture))(X), jax.grad(mixture)(X), atol=1e-14)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("p", [2, np.inf])
@pytest.mark.heavy
def test_a_split_array_is_not_gathered(axis_type, p, cpus):
    x = np.random.default_rng(0).normal(size=(4, 1024))

    def loss(x):
        return jnp.sin(jd.normalize(x, p)).sum()

    expected = jax.grad(loss)(x)
    with jax.set_mesh(jax.make_mesh((4,), ("i",), (axis_type,), devices=cpus)):
        split = jax.device_put(x, P(None, "i"))
        compiled = jax.jit(jax.grad(loss)).lower(split).compile()
        assert_allclose(compiled(split), expected, atol=1e-13)
        assert compiled(split).sharding.spec == P(None, "i")
    assert "all-gather" not in compiled.as_text()
    assert "all-to-all" not in compiled.as_text()


@pytest.mark.slow
def test_shard_map(cpus):
    x = np.random.default_rng(0).normal(size=(8, 300))

    def local(x):
        return (jd.normalize(x, np.inf) + jd.clip_norm(x, 1.0, axis=1))[:, :2] * jd.cdist(x, x + 1)

    expected = jax.grad(lambda x: jax.vmap(local)(x.reshape(4, 2, -1)).sum())(x)
    with jax.set_mesh(jax.make_mesh((4,), ("i",), (AxisType.Explicit,), devices=cpus)):
        mapped = jax.shard_map(local, out_specs=P("i"))
        split = jax.device_put(x, P("i"))
        assert_allclose(jax.jit(jax.grad(lambda x: mapped(x).sum()))(split), expected, atol=1e-12)
        slope = jax.jit(lambda x: jax.jvp(mapped, (x,), (x,))[1].sum())(split)
    assert_allclose(slope, np.vdot(expected, x))


@pytest.mark.heavy
def test_shard_map_with_a_replicated_operand(cpus):
    def local(w, z):
        return jd.clip_norm(w, z[0]) + jd.normalize((z, w))[1] * jd.norm((z, w), 3)

    w, z = X[0], np.arange(1.0, 9)
    expected = jax.grad(lambda w: jax.vmap(local, (None, 0))(w, z.reshape(4, 2)).sum())(w)
    mesh = jax.make_mesh((4,), ("i",), (AxisType.Auto,), devices=cpus)
    mapped = jax.shard_map(local, mesh=mesh, in_specs=(P(), P("i")), out_specs=P("i"))
    for mode in MODES:
        assert_allclose(jax.jit(mode(lambda w: mapped(w, z).sum()))(w), expected)


@pytest.mark.heavy
def test_cdist_of_split_points(cpus):
    x = np.random.default_rng(0).normal(size=(200, 32))
    step = jax.value_and_grad(lambda x: jd.cdist(x, x).sum())
    expected = step(x)
    with jax.set_mesh(jax.make_mesh((4,), ("i",), (AxisType.Explicit,), devices=cpus)):
        value, gradient = jax.jit(step)(jax.device_put(x, P("i")))
    assert gradient.sharding.spec[0] == "i"
    assert_allclose(value, expected[0])
    assert_allclose(gradient, expected[1])


def test_export_with_symbolic_shapes():
    def f(x):
        return jd.normalize(x, np.inf), jd.norm(x, axis=0), jd.cdist(x, x)

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), X.dtype)
    results = jax.export.export(jax.jit(f))(spec).call(X)
    for result, expected in zip(results, f(X), strict=True):
        assert_allclose(result, expected)
