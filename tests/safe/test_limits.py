"""Removable singularities, in every spelling, mode and transformation, against Taylor series."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdiff as jd

norm = jnp.linalg.norm
ZERO, ROWS = np.zeros(3), np.array([[0.0, 0, 0], [0.3, -0.2, 0.5], [0, 0, 0]])


def ratio(x):
    return jnp.expm1(x) / x


def guarded(x):
    return jnp.where(x == 0, 1, ratio(x))


def series(x):
    """That ratio, to rounding for |x| < 1."""
    return sum(x**k * (1 / math.factorial(k + 1)) for k in range(18))


def sinc(v):
    r = norm(v, axis=-1)
    return jnp.where(r > 0, jnp.sin(r) / r, 1)


def squares(v):
    return (v * v).sum(-1)


def sinc_series(v):
    return sum((-squares(v)) ** k * (1 / math.factorial(2 * k + 1)) for k in range(9))


def cos_series(v):
    return sum((-squares(v)) ** k * (1 / math.factorial(2 * k)) for k in range(9))


def both(fun, x):
    return jax.jit(lambda x: (jax.grad(fun)(x), jax.hessian(fun)(x)))(jnp.asarray(x))


def assert_like(fun, reference, x, **options):
    found = both(jd.safe(lambda x: fun(x).sum(), **options), x)
    for got, want in zip(found, both(lambda x: reference(x).sum(), x), strict=True):
        np.testing.assert_allclose(got, want, 1e-9, 1e-11, equal_nan=False)


BY_SIGN = ratio, jnp.ones_like, ratio
SPELLINGS = {
    "equal": guarded,
    "unequal": lambda x: jnp.where(x != 0, ratio(x), 1),
    "magnitude": lambda x: jnp.where(abs(x) > 0, ratio(x), 1),
    "narrow": lambda x: jnp.where(abs(x) < 1e-8, 1, ratio(x)),
    "isclose": lambda x: jnp.where(jnp.isclose(x, 0), 1, ratio(x)),
    "double where": lambda x: jnp.where(x == 0, 1, ratio(jnp.where(x == 0, 1, x))),
    "denominator": lambda x: jnp.expm1(x) / jnp.where(x == 0, 1, x) + (x == 0).astype(float),
    "nan_to_num": lambda x: jnp.nan_to_num(ratio(x), nan=1.0),
    "isnan": lambda x: jnp.where(jnp.isnan(ratio(x)), 1, ratio(x)),
    "select": lambda x: jnp.select([x == 0], [jnp.ones_like(x)], ratio(x)),
    "cond": lambda x: lax.map(lambda x: lax.cond(x == 0, jnp.ones_like, ratio, x), x),
    "mapped cond": jax.vmap(lambda x: lax.cond(x == 0, jnp.ones_like, ratio, x)),
    "divide": lambda x: jd.divide(jnp.expm1(x), x, fill=1.0),
    "tolerance": lambda x: jnp.where(abs(x) < 1e-9 * (1 + x[1]), 1, ratio(x)),
    "unknown tolerance": lambda x: jnp.where(abs(x) < jnp.exp(-40 * x[1]), 1, ratio(x)),
    "switch": jax.vmap(lambda x: lax.switch(jnp.sign(x).astype(int) + 1, BY_SIGN, x)),
    "switch in a loop": lambda x: lax.map(
        lambda x: lax.switch((jnp.sign(x) + 1).astype(int), BY_SIGN, x), x
    ),
    "copysign": lambda x: ratio(jnp.copysign(jnp.maximum(abs(x), 1e-30), x)),
    "negative target": lambda x: jnp.where((y := jnp.maximum(x - 1, -5)) == -1, 1, ratio(y + 1)),
    "two values": lambda x: jnp.where(x + 1 == 1, 1, ratio(x)),
}


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.heavy
def test_a_guard_in_any_spelling(name):
    assert_like(SPELLINGS[name], series, [0.0, 0.5])


def scanned(fun):
    return lambda x: lax.scan(lambda total, row: (total / 2 + fun(row).sum(), None), 0.0, x)[0]


TRANSFORMS = {
    "vmap": jax.vmap,
    "scan": scanned,
    "cond": lambda f: lambda x: lax.cond(x.sum() < 9, f, lambda x: 2 * f(x), x),
    "checkpoint": jax.checkpoint,
    "safe": jd.safe,
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("fun, reference", [(guarded, series), (sinc, sinc_series)])
@pytest.mark.heavy
def test_within_a_transformation(name, fun, reference):
    assert_like(TRANSFORMS[name](fun), TRANSFORMS[name](reference), ROWS)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.heavy
def test_every_pairing_of_modes(dtype):
    fun = jd.safe(lambda v: sinc(v) * guarded(v[0]))
    modes = list(itertools.product((jax.jacfwd, jax.jacrev), repeat=2))
    found = jax.jit(lambda v: [outer(inner(fun))(v) for outer, inner in modes])(ZERO.astype(dtype))
    for hessian in found:
        assert hessian.dtype == dtype
        np.testing.assert_allclose(hessian, np.diag([0, -1 / 3, -1 / 3]), atol=2e-7)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision(dtype):
    slope = jax.grad(jd.safe(guarded))(jnp.zeros((), dtype))
    assert slope.dtype == dtype and slope == 0.5


@pytest.mark.heavy
def test_without_jit_and_under_an_outer_vmap():
    np.testing.assert_allclose(jax.hessian(jd.safe(sinc))(ZERO), -np.eye(3) / 3)
    found = jax.vmap(jax.hessian(jd.safe(sinc)))(ROWS)
    np.testing.assert_allclose(found, jax.vmap(jax.hessian(sinc_series))(ROWS), atol=1e-12)


def test_a_symbolic_shape():
    (n,) = jax.export.symbolic_shape("n")
    curvature = jax.grad(lambda x: jax.grad(jd.safe(lambda x: sinc(x).sum()))(x)[:, 0].sum())
    exported = jax.export.export(jax.jit(curvature))(jax.ShapeDtypeStruct((n, 3), float))
    np.testing.assert_allclose(exported.call(ROWS)[0], [-1 / 3, 0, 0])


def cosine_in_a_scan(v):
    return lax.map(jnp.cos, norm(v, axis=-1))


def norm_in_a_scan(v):
    return jnp.cos(lax.map(norm, v))


def unit(v):
    r = norm(v, axis=-1, keepdims=True)
    return jnp.where(r > 0, v / r, 0)


def turned(v):
    return v * sinc_series(v)[:, None]


def sine(v):
    return jnp.sin(norm(v, axis=-1, keepdims=True))


FUNCTIONS_OF_A_NORM = {
    "indexed": (lambda v: jnp.cos(norm(v, axis=-1)[1:]), lambda v: cos_series(v)[1:]),
    "sorted": (lambda v: jnp.cos(jnp.sort(norm(v, axis=-1))), cos_series),
    "into a scan": (cosine_in_a_scan, cos_series),
    "out of a scan": (norm_in_a_scan, cos_series),
    "floored": (lambda v: jnp.cos(jnp.sqrt(jnp.maximum(squares(v), 1e-30))), cos_series),
    "hypot": (lambda v: jnp.cos(jnp.hypot(v[:, 0], v[:, 1])), lambda v: cos_series(v[:, :2])),
    "complex": (
        lambda v: jnp.cos(abs(lax.complex(v[:, 0], v[:, 1]))),
        lambda v: cos_series(v[:, :2]),
    ),
    "norm": (lambda v: jnp.cos(jd.norm(v, axis=-1)), cos_series),
    "cdist": (lambda v: jnp.cos(jd.cdist(v, jnp.zeros((1, 3)))), cos_series),
    "direction": (lambda v: unit(v) * sine(v), turned),
    "normalize": (lambda v: jd.normalize(v, axis=-1) * sine(v), turned),
    "epsilon": (lambda v: sine(v) * v / (norm(v, axis=-1, keepdims=True) + 1e-30), turned),
    "each component": (
        lambda v: jnp.where(
            (v[:, 0] == 0) & (v[:, 1] == 0),
            1,
            jnp.sin(r := jnp.sqrt(v[:, 0] ** 2 + v[:, 1] ** 2)) / r,
        ),
        lambda v: sinc_series(v[:, :2]),
    ),
    "direction in a checkpoint": (lambda v: jax.checkpoint(unit)(v) * sine(v), turned),
    "normalize in a checkpoint": (
        lambda v: jax.checkpoint(lambda v: jd.normalize(v, axis=-1))(v) * sine(v),
        turned,
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS_OF_A_NORM)
@pytest.mark.heavy
def test_a_smooth_function_of_a_norm(name):
    assert_like(*FUNCTIONS_OF_A_NORM[name], ROWS)


@pytest.mark.parametrize(
    "number, dtype, left", [(3, "bool", 1), (2.5, "int32", 2), (257.0, "bfloat16", 256)]
)
def test_a_constant_is_what_its_cast_leaves(number, dtype, left):
    def fun(v):
        return jnp.cos(jnp.full(1, number).astype(dtype).astype(float) * norm(v))

    assert_like(fun, lambda v: -(left**2) * (v @ v) / 2, ZERO)


@pytest.mark.parametrize(
    "fun, reference",
    [
        (lambda z: jnp.sign(z) * abs(z).astype(complex), lambda z: z),
        (lambda z: jnp.sign(z).conj() * jnp.sign(z) * z, lambda z: z),
        (
            lambda z: jnp.where(z == 0, 0, z / abs(z).astype(complex)) * abs(z).astype(complex),
            lambda z: z,
        ),
    ],
    ids=["length", "square", "written out"],
)
@pytest.mark.heavy
def test_the_sign_of_a_complex_number(fun, reference):
    def real(f):
        return lambda v: (f(lax.complex(v[:, 0], v[:, 1])) * (2 + 1j)).real

    assert_like(real(fun), real(reference), ROWS)


@pytest.mark.parametrize(
    "fun, reference, x",
    [
        (lambda v: (v.max() - v.min()) ** 2, lambda v: (v[0] - v[1]) ** 2, [0.0, 0]),
        (lambda x: (2 * jnp.maximum(x, 2) - x - 2) ** 2, lambda x: (x - 2) ** 2, 2.0),
        (
            lambda x: jnp.maximum(x, 0)[0] + jnp.log1p(jnp.exp(-abs(x[0]))),
            lambda x: jnp.log1p(jnp.exp(x[0])),
            [0.0, 1],
        ),
        (
            lambda p: jnp.logaddexp(jnp.log(p), jnp.log1p(-p) + 1),
            lambda p: jnp.log(p + (1 - p) * np.e),
            [0.0, 1],
        ),
        (
            lambda x: jnp.where(abs(jnp.sin(x)) < 1e-8, 3, jnp.sin(3 * x) / jnp.sin(x)),
            lambda x: 1 + 2 * jnp.cos(2 * x),
            0.0,
        ),
    ],
    ids=["range", "shifted", "indexed", "both edges", "Dirichlet"],
)
@pytest.mark.heavy
def test_points_that_several_steps_share(fun, reference, x):
    assert_like(fun, reference, x)


@pytest.mark.parametrize(
    "fun, x",
    [
        (lambda x: jnp.where(x == 1.7e9, 1, jnp.sinc((x - 1.7e9) / 400)), np.float32(1.7e9 + 384)),
        (lambda x: jnp.where(jnp.cos(x) == 1, 1, ratio(1e4 * x)), np.float32(6e-4)),
        (lambda x: jnp.sqrt(jnp.maximum(x * x, 1e-5)) ** 2, 1e-3),
    ],
)
@pytest.mark.heavy
def test_what_is_only_near_a_point_keeps_its_derivative(fun, x):
    np.testing.assert_allclose(jax.grad(jd.safe(fun))(x), jax.grad(fun)(x), 1e-5, equal_nan=False)


def test_a_narrow_input_does_not_round_the_series():
    def fun(x):
        x = x.astype("float32")
        return jnp.where(
            x == 0, np.float32(np.cos(25)), (jnp.sin(x + 25) - np.float32(np.sin(25))) / x
        )

    slope = jax.grad(jd.safe(fun))(jnp.zeros((), "bfloat16"))
    np.testing.assert_allclose(float(slope), -np.sin(25) / 2, 1e-2)


def test_an_infinite_exponent_is_no_singular_point():
    assert jax.grad(jd.safe(lambda x: jnp.where(x > 1, x**jnp.inf, x)))(0.5) == 1


@pytest.mark.parametrize("spec", [jax.P("i"), jax.P(None, "i"), "shard_map"])
@pytest.mark.heavy
def test_on_shards(spec, cpus):
    def loss(v):
        total = (unit(v) * sine(v)).sum() + OUT_OF_REACH["a zero upstream"][0](v + 1).sum()
        return total if spec == jax.P(None, "i") else total + jnp.sum(jnp.hstack([sine(v), v]) ** 2)

    v = np.vstack([np.zeros(4), np.linspace(0.1, 0.4, 4)])
    expected = jax.jit(jax.grad(jd.safe(loss)))(v)
    with jax.set_mesh(jax.make_mesh((2,), ("i",), devices=cpus[:2])):
        if spec == "shard_map":
            spec, local = jax.P("i"), loss
            whole = jax.shard_map(lambda v: lax.psum(local(v), "i"), out_specs=jax.P())
        else:
            whole = loss
        found = jax.jit(jax.grad(jd.safe(whole)))(jax.device_put(v, spec))
    np.testing.assert_allclose(found, expected, 1e-12, equal_nan=False)


def test_limits_are_taken_without_the_convention_for_kinks():
    assert_like(sinc, sinc_series, ROWS, kinks=False)


# Each has a derivative that no series finds.
OUT_OF_REACH = {
    "a zero upstream": (
        lambda x: jnp.where(abs(jnp.sin(x)) < 1e-9, 3, jnp.sin(3 * x) / jnp.sin(x)),
        lambda x: 1 + 2 * jnp.cos(2 * x),
        [np.pi],
    ),
    "a difference of squares": (
        lambda x: jnp.where(x[0] ** 2 == x[1] ** 2, 0.5 / x[0], (x[0] - x[1]) / (x @ (x * SIGNS))),
        lambda x: 1 / x.sum(),
        [1.0, 1.0],
    ),
    "a later period": (
        lambda x: jnp.where(
            jnp.cos(x) == 1, 1, jnp.expm1(jnp.sin(x)) * jnp.sin(x) / (2 - 2 * jnp.cos(x))
        ),
        lambda x: series(jnp.sin(x)) * (1 + jnp.cos(x)) / 2,
        [2 * np.pi],
    ),
    "a product of matrices": (
        lambda x: jnp.where(
            x == 0, 20, (jnp.expm1(x * np.ones((2, 20))) @ np.ones((20, 2)))[0, 0] / x
        ),
        lambda x: 20 * series(x),
        0.0,
    ),
    "a guard that is sliced": (
        lambda x: jnp.where((x == 0)[:1], 1, ratio(x)[:1]),
        lambda x: series(x[:1]),
        [0.0, 0.5],
    ),
    "a direction that is indexed": (
        lambda v: unit(v)[:2] * sine(v)[:2],
        lambda v: turned(v)[:2],
        ROWS,
    ),
    "a direction out of a scan": (lambda v: lax.map(unit, v) * sine(v), turned, ROWS),
    "a direction into a scan": (
        lambda v: lax.map(lambda xs: xs[0] * xs[1], (unit(v), sine(v))),
        turned,
        ROWS,
    ),
    "a direction and a length of two spellings": (
        lambda v: unit(v) * jnp.sin(jnp.sqrt(jnp.einsum("ij,ij->i", v + 0.0, v + 0.0)))[:, None],
        turned,
        ROWS,
    ),
    "a reciprocal that is reshaped": (
        lambda v: (
            (lambda r: jnp.where(r > 0, 1 / r, 0))(norm(v, axis=-1))[::-1, None]
            * v[::-1]
            * sine(v)[::-1]
        ),
        turned,
        ROWS,
    ),
    "directions summed by a product": (lambda v: sine(v)[:, 0] @ unit(v), turned, ROWS),
    "a norm that is carried": (
        lambda v: lax.scan(lambda r, row: (norm(row), jnp.cos(r)), 0.0, v)[1][1:],
        lambda v: cos_series(v[:-1]),
        ROWS,
    ),
    "two norms": (lambda v: norm(v) * norm(2 * v[::-1]), lambda v: 2 * squares(v), ZERO),
}
SIGNS = np.array([1.0, -1])


@pytest.mark.parametrize("name", OUT_OF_REACH)
@pytest.mark.heavy
def test_what_is_out_of_reach_is_never_a_wrong_number(name):
    fun, reference, x = OUT_OF_REACH[name]
    found = both(jd.safe(lambda x: fun(x).sum()), x)
    for got, want in zip(found, both(lambda x: reference(x).sum(), x), strict=True):
        np.testing.assert_allclose(np.where(np.isfinite(got), got, want), want, 1e-6, 1e-9)


@pytest.mark.parametrize(
    "fun, slopes",
    [
        (guarded, [1 / (k + 2) for k in range(6)]),
        (lambda x: jnp.cos(norm(jnp.stack([x, 0]))), [0, -1, 0, 1, 0, -1]),
    ],
)
@pytest.mark.heavy
def test_orders_beyond_the_series_are_nan(fun, slopes):
    def along(f):
        return lambda x: jax.jvp(f, (x,), (1.0,))[1]

    orders = list(itertools.accumulate(slopes, lambda f, _: along(f), initial=jd.safe(fun)))[1:]
    found = np.array(jax.jit(lambda x: [f(x) for f in orders])(0.0))
    assert np.isfinite(found[:3]).all() and np.isnan(found[-1])
    np.testing.assert_allclose(np.where(np.isnan(found), slopes, found), slopes, atol=1e-12)


@pytest.mark.parametrize(
    "fun",
    [jnp.sqrt, jnp.cbrt, lambda x: jnp.sin(jnp.sqrt(x)), lambda x: jax.scipy.special.xlogy(x, x)],
)
def test_a_true_singularity_stays(fun):
    assert not np.isfinite(jax.grad(jd.safe(fun))(jnp.zeros(())))


@pytest.mark.parametrize(
    "fun",
    [
        lambda x: jnp.where(x == 0, 0, 1 / x),
        lambda x: jnp.where(x == 0, 0, ratio(x)),
        lambda x: jnp.where(x > 0, x * jnp.log(x), 0),
        lambda x: jnp.where(abs(x) < 0.1, 1, ratio(x)),
    ],
    ids=["pole", "jump", "entropy", "wide"],
)
def test_a_real_jump_keeps_the_derivative_of_its_branch(fun):
    assert jax.grad(jd.safe(fun))(0.0) == 0


@pytest.mark.heavy
def test_a_direction_that_is_gathered_stays_repaired():
    def forces(x, diagonal):
        v = (x[:, None] - x[None] + diagonal).reshape(-1, 3)
        index = np.array([0, 1, 2, 4, 5])
        return (unit(v)[index] * sine(v)[index] + unit(v)[index] * jnp.exp(sine(v))[index]).sum()

    x, apart = ROWS + np.eye(3), np.eye(3)[..., None]
    np.testing.assert_allclose(jax.grad(jd.safe(forces))(x, 0.0), jax.grad(forces)(x, apart))


def test_a_true_kink_keeps_its_gradient_of_zero():
    assert not jax.grad(jd.safe(lambda v: jnp.exp(-norm(v))))(ZERO).any()


@pytest.mark.parametrize(
    "fun, x, value, slope",
    [
        (ratio, 0.0, 1, 0.5),
        (lambda x: (1 + x) ** (1 / x), np.zeros(()), np.e, -np.e / 2),
        (lambda k: (ZERO / jnp.expm1(k * jnp.asarray(ZERO)))[0], 2.0, 0.5, -0.25),
        (lambda v: jnp.sin(norm(v)) / norm(v), ZERO, 1, ZERO),
        (lambda v: (v / norm(v) * jnp.tanh(norm(v)))[0], ZERO, 0, [1, 0, 0]),
        (lambda x: (jnp.exp(x[0]) - jnp.exp(x[1])) / (x[0] - x[1]), np.zeros(2), 1, [0.5, 0.5]),
    ],
)
@pytest.mark.heavy
def test_values_are_repaired_only_on_request(fun, x, value, slope):
    repaired = jd.safe(fun, values=True)
    assert repaired(x) == jax.jit(repaired)(x) == value
    np.testing.assert_allclose(jax.grad(repaired)(x), slope)
    np.testing.assert_equal(*map(float, (jax.value_and_grad(jd.safe(fun))(x)[0], jax.jit(fun)(x))))


@pytest.mark.parametrize("fun", [lambda x: 1 / x, lambda x: abs(x) / x, lambda x: x / x**2])
def test_a_value_without_a_limit_is_not_repaired(fun):
    assert not np.isfinite(jd.safe(fun, values=True)(jnp.zeros(())))


def test_repairing_values_keeps_the_order_of_a_dict():
    stacked = jd.safe(lambda d: jnp.stack(list(d.values())), values=True)
    assert stacked({"b": 1.0, "a": 2.0}).tolist() == [1, 2]


def test_a_number_that_is_an_option_stays_a_number():
    fun = jd.safe(lambda x, rate: ratio(x) if rate > 0 else x, values=True)
    assert fun(np.zeros(()), 0.5) == 1


def test_a_program_without_a_singular_point_gets_no_step():
    def loss(w, x):
        return jnp.mean((jnp.tanh(x @ w) - jax.nn.softmax(x @ w)) ** 2)

    def steps(fun):
        text = jax.jit(jax.grad(fun)).lower(np.ones((3, 3)), np.ones((4, 3))).as_text()
        return text.count("stablehlo.")

    assert steps(jd.safe(loss)) <= steps(loss)


@pytest.mark.heavy
def test_a_scan_does_not_store_the_terms_of_its_series():
    def loss(xs):
        def step(h, x):
            y = jnp.tanh(h + jnp.where(x > 0, jnp.sqrt(x), 0))
            return y / 2, y * y

        return lax.scan(step, jnp.zeros(8), xs)[1].sum()

    def compiled(fun):
        return jax.jit(jax.grad(fun)).lower(np.zeros((500, 8))).compile()

    plain, repaired = compiled(loss), compiled(jd.safe(loss))
    held = [f.memory_analysis().temp_size_in_bytes for f in (repaired, plain)]
    assert held[0] <= 2 * held[1]
    xs = np.full((500, 8), -1.0)
    xs[-1] = 0  # There the loss is tanh(√x)², whose slope is 1.
    np.testing.assert_allclose(repaired(xs), xs + 1)
