"""Derivatives at ties and at singular matrices, against finite differences of plain values."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdiff as jd

slow = pytest.mark.slow
eigh, svd = jnp.linalg.eigh, functools.partial(jnp.linalg.svd, full_matrices=False)


def normal(shape, dtype=float, seed=0):
    x, y = np.random.default_rng(seed).normal(size=(2, *shape))
    return x + 1j * y if np.dtype(dtype).kind == "c" else x


def with_values(values, dtype=float, shape=None):
    """A Hermitian matrix with these eigenvalues, or with a shape, these singular values."""
    n = len(values)
    u, v = (np.linalg.qr(normal((k, n), dtype, i))[0] for i, k in enumerate(shape or (n, n)))
    return (u * values) @ (v if shape else u).conj().T


def spectra(dtype=float):
    """Exact ties, ties that rounding splits, gaps on both sides of the tolerance, and no tie."""
    eps = np.finfo(dtype).eps
    near = [[1, 1 + gap, 2, 2] for gap in (0, 20 * eps, 200 * eps, eps**0.5 / 8, 4 * eps**0.5)]
    rotated = [with_values(w, dtype) for w in (*near, [1, 3, 3, 3], [0.5, 1, 2, 3])]
    return [np.eye(4) + 0 * rotated[0], *rotated]


def singular_spectra(shape, dtype):
    values = [1, 1, 1], [2, 1, 1], [1, 1, 0], [2, 0, 0], [0, 0, 0], [2, 1, 1e-11], [3, 2, 1]
    return [np.eye(*shape, dtype=dtype), *(with_values(s, dtype, shape) for s in values)]


TIED, APART = with_values([1, 1, 2, 2]), with_values([0.5, 1, 2, 3])


def read(x):
    """A loss that feels every entry."""
    y = x * normal(x.shape, x.dtype, 5).astype(x.dtype)
    return jnp.sum(jnp.sin(y.real))


def of_matrix(f, a, decompose=eigh):
    w, v = decompose(a)
    return (v * f(w)[..., None, :].astype(v.dtype)) @ v.mT.conj()


def derivative(fun, modes):
    """The derivative of a function of a number. The outermost mode comes first."""
    for mode in modes[::-1]:
        fun = jax.grad(fun) if mode == "r" else jax.jacfwd(fun)
    return fun


def differences(fun, order, h=0.01):
    k = np.arange(-4, 5.0)
    weights = np.linalg.inv(np.vander(k, increasing=True))[order] * math.factorial(order)
    return sum(w * np.asarray(fun(h * x)) for w, x in zip(weights, k, strict=True)) / h**order


def along(loss, matrices, modes, dtype=None):
    """The derivatives of `safe(loss)` in one direction, and the true ones."""
    dtype = dtype or matrices[0].dtype
    change = normal(matrices[0].shape, dtype, 7) / 2

    @jax.jit
    def found(a):
        def moved(t):
            return jd.safe(loss)(a + t.astype(dtype) * change.astype(dtype))

        return derivative(moved, modes)(jnp.zeros((), a.real.dtype))

    value = jax.jit(loss)
    true = [differences(lambda t, a=a: value(a + t * change), len(modes)) for a in matrices]
    return np.array([found(a.astype(dtype)) for a in matrices]), np.array(true)


def assert_exact(loss, matrices, modes, dtype=None):
    found, true = along(loss, matrices, modes, dtype)
    tolerance = 3e-3 if found.dtype == np.float32 else 1e-6
    np.testing.assert_allclose(found, true, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_refused(loss, modes, tied=(TIED,)):
    found, true = along(loss, [*tied, APART], modes)
    assert np.isnan(found[:-1]).all()
    np.testing.assert_allclose(found[-1], true[-1], rtol=1e-5)


def cases(*rows):
    """All but the first are slow."""
    return [pytest.param(*row, marks=[slow] if i else []) for i, row in enumerate(rows)]


@pytest.mark.parametrize(
    ("decompose", "modes", "dtype"),
    cases(
        (eigh, "r", np.float64),
        (eigh, "f", np.complex128),
        (eigh, "r", np.float32),
        (jd.linalg.eigh, "r", np.complex64),
        (jd.linalg.eigh, "f", np.float64),
    ),
)
@pytest.mark.heavy
def test_a_function_of_a_matrix(decompose, modes, dtype):
    assert_exact(lambda a: read(of_matrix(jnp.sin, a, decompose)), spectra(dtype), modes, dtype)


@pytest.mark.parametrize(
    ("decompose", "modes", "dtype"),
    cases(
        (eigh, "fr", np.float64),
        (eigh, "rr", np.complex128),
        (eigh, "rf", np.float32),
        (eigh, "ff", np.float64),
        (jd.linalg.eigh, "fr", np.float64),
    ),
)
@pytest.mark.heavy
def test_the_hessian_of_a_symmetric_function(decompose, modes, dtype):
    def loss(a):
        w = decompose(a)[0]
        return jnp.log(w).sum() * jnp.var(w)

    assert_exact(loss, spectra(dtype), modes, dtype)


@slow
@pytest.mark.parametrize(
    ("decompose", "modes", "shape", "dtype"),
    [(svd, "r", (3, 3), float), (svd, "r", (3, 4), complex), (jd.linalg.svd, "f", (4, 3), complex)],
)
def test_a_function_of_singular_values(decompose, modes, shape, dtype):
    def loss(a):
        u, s, vh = decompose(a)
        return read((u * jnp.sin(s)[None].astype(u.dtype)) @ vh)

    assert_exact(loss, singular_spectra(shape, dtype), modes)


@slow
@pytest.mark.parametrize(
    ("modes", "shape", "dtype"), [("fr", (5, 3), float), ("rr", (3, 3), complex)]
)
def test_the_hessian_of_singular_values(modes, shape, dtype):
    loss = lambda a: jnp.cos(jnp.linalg.svdvals(a)).prod()  # noqa: E731
    assert_exact(loss, singular_spectra(shape, dtype), modes)


def root(a):
    return of_matrix(jnp.sqrt, a)


def sylvester(a):
    (w, v), (x, u) = eigh(a), eigh((a + a.T) @ (a + a.T))
    return read(v @ (v.T @ APART @ u / (w[:, None] + x[None])) @ u.T)


def generalised(a):
    w, v = eigh(a)
    basis = v / jnp.sqrt(w)[None]
    lowest = basis @ eigh(basis.T @ (APART + np.diag([0.0, 1, 4, 9])) @ basis)[1][:, :2]
    return read(lowest @ lowest.T)


def two_calls(a):
    u, _, vh = svd(a)
    return read((u * jnp.sin(jnp.linalg.svdvals(a))[None]) @ vh)


def nearest_rotation(a):
    u, _, vh = svd(a)
    return read(u.at[:, -1].multiply(jnp.sign(jnp.linalg.det(u @ vh))) @ vh)


def thermal(a):
    return read(of_matrix(lambda w: jax.nn.softmax(jnp.full(4, a[0, 1] + 1) * w), a))


def masked(a):
    return read(of_matrix(lambda w: jnp.where(w > 1.5, jnp.sqrt(w - 1.5), 0), a))


PROGRAMS = {
    "scan": lambda a: read(lax.scan(lambda c, _: (root(c), None), a, length=2)[0]),
    "cond": lambda a: lax.cond(a[0, 0] > 0, lambda: read(root(a)), a.sum),
    "checkpoint": jax.checkpoint(lambda a: read(root(a))),
    "series": lambda a: read(of_matrix(jnp.log, root(a))),
    "batch": lambda a: read(root(jnp.stack([a, a + APART]))),
    "mapped last": lambda a: read(
        jax.vmap(lambda x: of_matrix(jnp.sin, x, jd.linalg.eigh), 2)(jnp.stack([a, 2 * a] * 2, 2))
    ),
    "ours twice": lambda a: read(
        of_matrix(jnp.sin, a, lambda a: (jd.linalg.eigh(a)[0], jd.linalg.eigh(a)[1]))
    ),
    **{
        f.__name__: f
        for f in (sylvester, generalised, two_calls, nearest_rotation, thermal, masked)
    },
}


@slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name):
    assert_exact(PROGRAMS[name], [TIED, np.diag([1.0, 1, 1, 2]), APART], "r")


@slow
def test_a_hessian_in_a_scan_and_of_a_repaired_gradient():
    def looped(a):
        step = lambda c, x: (c + jnp.log(eigh(a + x * np.eye(4))[0]).sum(), None)  # noqa: E731
        return lax.scan(step, 0.0, jnp.arange(2.0))[0]

    assert_exact(looped, [TIED], "rr")
    force = jax.grad(jd.safe(lambda a: jnp.log(eigh(a)[0]).sum()))
    found = jax.jit(jax.grad(jd.safe(lambda a: read(force(a)))))(TIED)
    true = jax.grad(lambda a: read(jnp.linalg.inv((a + a.T) / 2)))(TIED)
    np.testing.assert_allclose(found, true, atol=1e-10)


def leaves_raw(a):
    """At the identity the cotangent of the vectors is zero, and its limit over the gap is not."""
    return read(of_matrix(lambda w: w - 1, a, jax.checkpoint(eigh)))


def rayleigh(a):
    v = eigh(a)[1]
    return read((v * jnp.sin(jnp.diag(v.T @ a @ v))[None]) @ v.T)


@jax.custom_vjp
def opaque(x):
    return jnp.sin(x)


opaque.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x),))


@pytest.mark.parametrize(
    ("loss", "modes"),
    cases(
        (leaves_raw, "r"),
        (rayleigh, "f"),
        (lambda a: read(of_matrix(opaque, a)), "r"),
        (lambda a: read(of_matrix(lambda w: (w - 1) ** 2, a)), "fr"),
        (lambda a: jnp.sum((jax.checkpoint(jnp.linalg.eigvalsh)(a) - 1) ** 2), "rr"),
        (lambda a: jnp.log(eigh(a)[0]).sum(), "ffr"),
    ),
)
@pytest.mark.heavy
def test_what_is_not_computed_is_nan(loss, modes):
    assert_refused(loss, modes, [TIED, np.eye(4)])


@slow
def test_the_vectors_of_zeros_have_no_second_derivative():
    def loss(a):
        u = svd(a)[0][:, 2:]
        return read(u @ u.T)

    assert_refused(loss, "fr", [with_values([2, 1, 0, 0])])


@slow
@pytest.mark.parametrize(("decompose", "modes"), [(eigh, "ffr"), (jax.checkpoint(eigh), "r")])
def test_a_vector_apart_from_the_tie_keeps_its_derivatives(decompose, modes):
    def loss(a):
        v = decompose(a)[1][:, -1]
        return read(jnp.outer(v, v))

    assert_exact(loss, [np.diag([1.0, 1, 1, 3]), with_values([1, 1, 1, 3])], modes)


@slow
def test_our_op_keeps_what_it_has_alone():
    def span(a):
        v = jax.checkpoint(jd.linalg.eigh)(a)[1][:, :2]
        return read(v @ v.T)

    assert_exact(span, [TIED], "r")
    scaled = lambda t: read(of_matrix(jnp.sin, t**3 * TIED, jd.linalg.eigh))  # noqa: E731
    found = jax.jit(derivative(jd.safe(scaled), "ff"))(1.0)
    np.testing.assert_allclose(found, differences(lambda t: scaled(1 + t), 2, 1e-3), rtol=1e-6)


@slow
@pytest.mark.parametrize("values", [[1, 2, 1e6], [1, 1 + 2**-15, 2]])
def test_a_small_gap_that_is_real_stays_one(values):
    def loss(t):
        a = np.diag(values).astype("f4") + t * np.float32([[0, 1, 0], [1, 0, 0], [0, 0, 0]])
        w, v = eigh(a)
        return v[1, 0] ** 2 + w[0]

    gap = values[1] - values[0]
    found = jax.jit(jax.hessian(jd.safe(loss)))(np.float32(0))
    np.testing.assert_allclose(found, 2 / gap**2 - 2 / gap, rtol=1e-4, atol=1e-5)


@slow
def test_a_large_tied_matrix_hides_no_gap_of_its_neighbour():
    def loss(a):
        v = eigh(a)[1][1]
        return v[0, 0] * v[1, 0]

    a = np.float32([1e7 * np.eye(2), np.diag([1, 1.00005])])
    np.testing.assert_allclose(jax.jit(jax.grad(jd.safe(loss)))(a)[1], jax.grad(loss)(a)[1], 1e-5)


@pytest.mark.heavy
def test_a_gap_within_the_noise_stays_one_for_a_steep_loss():
    def loss(t):
        w, v = eigh(jnp.array([[1e6, t], [t, 1e6 + 1]], "float32"))
        return ((v * jax.nn.softmax(-w)[None]) @ v.T)[0, 1]

    np.testing.assert_allclose(jax.jit(jax.grad(jd.safe(loss)))(np.float32(0)), -np.tanh(0.5), 1e-5)


@pytest.mark.heavy
def test_values_that_come_from_the_vectors_are_refused_in_any_basis():
    def polar(t):
        f = jnp.eye(3).at[0, 1].set(t)
        v = eigh(f.T @ f)[1]
        return ((f @ v / jnp.linalg.norm(f @ v, axis=0, keepdims=True)) @ v.T)[0, 1]

    assert np.isnan(jax.jit(jax.grad(jd.safe(polar)))(0.0))


def test_a_badly_scaled_matrix_is_not_singular():
    d = np.array([1e-3, 1e3, 1, 0.1])
    a = d[:, None] * np.random.default_rng(0).normal(size=(4, 4)) * d
    found = jax.jit(jax.grad(jd.safe(jnp.linalg.det)))(np.float32(a))
    np.testing.assert_allclose(found, np.linalg.det(a) * np.linalg.inv(a).T, 1e-3)


@pytest.mark.heavy
def test_a_matrix_beside_a_tied_or_a_dead_one_keeps_every_order():
    def curvature(loss, a, change):
        return jax.jvp(jax.grad(loss), (a,), (change,))[1]

    each = lambda a: jnp.sin(root(a) * APART[None]).sum((1, 2))  # noqa: E731
    batch, change = np.stack([APART, TIED, np.nan * TIED]), np.zeros((3, 4, 4))
    change[0] = normal((4, 4))
    found = jax.jit(functools.partial(curvature, jd.safe(lambda a: jnp.nansum(each(a)))))
    true = curvature(lambda a: each(a).sum(), batch[:1], change[:1])[0]
    np.testing.assert_allclose(found(batch, change)[::2], [true, 0 * true], atol=1e-12)


@slow
@pytest.mark.parametrize("decompose", [eigh, jd.linalg.eigh])
def test_values_and_signs_stay_under_vmap_and_with_an_auxiliary_basis(decompose):
    def loss(a):
        w, v = decompose(a)
        return jnp.sum((v * w[None] ** 2) @ v.T * APART), (w, v)

    batch = np.stack([TIED, APART])
    found, aux = jax.jit(jax.vmap(jax.grad(jd.safe(loss, has_aux=True), has_aux=True)))(batch)
    np.testing.assert_allclose(found, batch @ APART + APART @ batch, atol=1e-12)
    jax.tree.map(np.testing.assert_array_equal, aux, tuple(jax.jit(jax.vmap(decompose))(batch)))


@slow
def test_eagerly_on_shards_and_with_a_print(cpus):
    def loss(a):
        w, v = eigh(a)
        jax.debug.callback(lambda v: None, v)
        return jnp.sum((v * w[..., None, :] ** 2) @ v.mT * APART[None], (1, 2))

    batch, mesh = np.stack([TIED, APART]), jax.sharding.Mesh(cpus[:2], "x")
    sharded = jax.shard_map(loss, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    eager, split = (jax.grad(jd.safe(lambda a, f=f: f(a).sum())) for f in (loss, sharded))
    for found in eager(batch), jax.jit(split)(batch):
        np.testing.assert_allclose(found, batch @ APART + APART @ batch, atol=1e-12)


def test_a_rule_with_a_decomposition_stays_linear_in_its_tangent():
    trace = jax.custom_jvp(lambda a: jnp.exp(eigh(a)[0]).sum())

    @trace.defjvp
    def _(primals, tangents):
        w, v = eigh(*primals)
        return jnp.exp(w).sum(), jnp.diag(v.T @ tangents[0] @ v) @ jnp.exp(w)

    assert_exact(trace, [TIED], "r")


@slow
def test_code_that_has_only_a_first_derivative_still_runs():
    sine = jax.custom_jvp(jnp.sin)
    sine.defjvps(lambda t, _, x: t * jax.pure_callback(np.cos, x, x, vmap_method="sequential"))
    assert_exact(lambda a: read(of_matrix(sine, a)), [TIED], "r")
    assert_refused(lambda a: read(sine(of_matrix(jnp.exp, a))), "r")


def test_a_program_without_a_decomposition_has_no_branch():
    assert "deferred" not in str(jax.make_jaxpr(jax.grad(jd.safe(read)))(TIED))


@pytest.mark.parametrize(
    ("modes", "n", "dtype"),
    cases(
        ("fr", 4, float), ("r", 4, float), ("rr", 5, complex), ("ff", 4, float), ("rf", 3, float)
    ),
)
def test_the_determinant_of_a_singular_matrix(modes, n, dtype):
    values = [[3, 2, 1, 1, 1][: n - k] + [small] * k for k in (1, 2, 3) for small in (0, 1e-10)]
    matrices = [with_values(s, dtype, (n, n)) for s in values]
    matrices += [np.diag(s[::-1]).astype(dtype) for s in values]
    assert_exact(lambda a: jnp.linalg.det(a).real, matrices, modes)


@slow
def test_the_third_derivative_of_a_singular_determinant_is_nan():
    assert_refused(jnp.linalg.det, "ffr", [np.diag([0.0, 0, 0, 1])])


@pytest.mark.heavy
def test_a_limit_in_a_loop_after_a_tie():
    def exprel(x):
        return jnp.where(x == 0, 1, jnp.expm1(x) / jnp.where(x == 0, 1, x))

    def loss(t):
        energy = jnp.sum(jnp.linalg.eigvalsh(jnp.array([[1, t], [t, 1]])) ** 2 - 1) + t
        return jax.lax.map(exprel, energy[None])[0]

    np.testing.assert_allclose(jax.jit(jax.hessian(jd.safe(loss)))(0.0), 7 / 3)
