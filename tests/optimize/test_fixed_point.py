"""`fixed_point` against closed forms and NumPy solves."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import jaxdiff as jd
from jaxdiff.optimize import fixed_point


def affine(x, a, b):
    return a * x + b


@functools.partial(jax.jit, static_argnames=("tol", "max_steps"))
def solve_affine(init, a, b, cotangent, **options):
    """The result, and the cotangents of `init`, `a` and `b`."""

    def solve(*args):
        result = fixed_point(affine, *args, **options)
        return result.value, result

    _, pullback, result = jax.vjp(solve, init, a, b, has_aux=True)
    return result, pullback(cotangent)


def run_affine(init, a, b, cotangent=1.0, dtype=np.float64, max_steps=10_000, **options):
    arrays = [np.broadcast_to(x, 2).astype(dtype) for x in (init, a, b, cotangent)]
    return jax.device_get(solve_affine(*arrays, max_steps=max_steps, **options))


def root(a):
    return fixed_point(lambda x: (x + a / x) / 2, 1.0).value


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
class TestScales:
    @staticmethod
    def rtol(dtype):
        return 4 * np.finfo(dtype).eps ** 0.75

    @pytest.mark.parametrize("rate", [0.0, 0.5, -0.99, 0.99])
    @pytest.mark.parametrize("scale", [1e-20, 1e-9, 1.0, 1e9])
    @pytest.mark.parametrize("init", [0.0, 1.0])
    @pytest.mark.heavy
    def test_solution(self, dtype, rate, scale, init):
        result, (d_init, d_a, d_b) = run_affine(init, rate, scale, dtype=dtype)
        gain = 1 / (1 - float(dtype(rate)))
        assert result.success and result.value.dtype == dtype
        assert result.residual <= np.finfo(dtype).eps ** 0.75
        assert_allclose(result.value, scale * gain, self.rtol(dtype))
        assert_allclose(d_a, scale * gain**2, self.rtol(dtype))
        assert_allclose(d_b, gain, self.rtol(dtype))
        assert_array_equal(d_init, 0)

    @pytest.mark.parametrize("cotangent", [0.0, 1e-36, 1e30])
    def test_cotangent(self, dtype, cotangent):
        _, (_, _, d_b) = run_affine(0, 0.875, 1, cotangent, dtype)
        assert_allclose(d_b, 8 * cotangent, self.rtol(dtype))

    @pytest.mark.parametrize("rate", [0.5, -0.9, 0.99])
    def test_solution_at_zero(self, dtype, rate):
        result, (_, d_a, d_b) = run_affine(1, rate, 0, dtype=dtype)
        assert result.success and result.steps < 3000
        assert_array_equal([result.value, d_a], 0)
        assert_allclose(d_b, 1 / (1 - float(dtype(rate))), self.rtol(dtype))

    def test_slow_entry_behind_a_fast_one(self, dtype):
        tol = np.finfo(dtype).eps ** 0.75
        result, _ = run_affine([0, 1 + 50 * tol], [0.125, 0.984375], [0.875, 0.015625], dtype=dtype)
        assert_allclose(result.value, 1, self.rtol(dtype))

    @pytest.mark.parametrize("b", [[1e6, 1e-3], [1e9, 1e-9], [1e20, 1e-15], [0, 1e-20]])
    def test_small_slow_entry_beside_a_large_one(self, dtype, b):
        a = np.array([0.5, 0.99], dtype).astype(float)
        result, (_, _, d_b) = run_affine(0, a, b, b, dtype)
        assert result.success
        assert_allclose([result.value, d_b], [b / (1 - a)] * 2, self.rtol(dtype))

    def test_a_small_solution_on_the_way_to_zero(self, dtype):
        solve = jax.jit(lambda p: fixed_point(lambda x: 0.6 * x + p * jnp.tanh(x / p) ** 2, 1.0))
        expected = 2.5
        for _ in range(200):
            expected = 0.6 * expected + np.tanh(expected) ** 2
        for p in 10.0 ** -np.arange(3, 30, 0.75):
            result = solve(dtype(p))
            assert result.success
            assert_allclose(result.value, expected * p, self.rtol(dtype))

    @pytest.mark.parametrize("tol", [None, 1e-3])
    @pytest.mark.slow
    def test_a_sweep_over_hidden_slow_modes_and_units(self, dtype, tol):
        @jax.jit
        def solve(a, solution, init):
            return fixed_point(
                lambda x: solution + a @ (x - solution), init, tol=tol, max_steps=5000
            )

        eps, successes = np.finfo(dtype).eps, 0
        for seed in range(120):
            rng = np.random.default_rng(seed)
            basis, gap = np.linalg.qr(rng.normal(size=(4, 4)))[0], 10.0 ** -(1 + seed % 4)
            units = 10 ** rng.uniform(-6, 6, 4)
            a = basis * [*rng.uniform(-0.8, 0.8, 3), 1 - gap] @ basis.T * units[:, None] / units
            solution = rng.uniform(1, 2, 4) * units
            errors = [1, 1, 1, min(1, eps / gap * 10 ** rng.uniform(1, 4))]
            args = a, solution, solution + basis @ errors * units
            result = solve(*(x.astype(dtype) for x in args))
            allowed = max(tol or eps**0.75, 4 * eps / gap) * max(1, 1 / (5000 * gap))
            assert not result.success or np.allclose(result.value, solution, 2 * allowed, 0), seed
            successes += bool(result.success)
        assert successes >= 60

    @pytest.mark.parametrize(
        ("init", "a", "b"),
        [
            (1, 2, 1),
            ([0, 1e-3], [0.5, -1], [1e12, 0]),
            (1, -1, 0),
            (1, 1 + 1e-6, 0),
            (1, 1, 1e-6),
            (1, [0.5, 1], [1, 1e-6]),
            (1e-30, 1.001, 0),
            (1, 0.5, np.nan),
            (1, 0.5, np.inf),
            (np.inf, 0.5, 1),
        ],
    )
    def test_failure(self, dtype, init, a, b):
        result, slopes = run_affine(init, a, b, [1, -1], dtype)
        assert not result.success and not np.isnan(result.residual)
        assert np.isnan(slopes).all()
        assert_array_equal(run_affine(init, a, b, 0, dtype)[1], 0)

    @pytest.mark.parametrize("a", [1, [0.5, 1], 1 - 2**-20])
    def test_adjoint_that_does_not_converge(self, dtype, a):
        result, (_, _, d_b) = run_affine(1, a, 1 - np.array(a), [1, 1e-5], dtype)
        assert result.success and result.steps == 1
        assert np.isnan(d_b).all()


def test_the_rounding_of_a_large_entry_excuses_neither_a_cycle_nor_a_drift():
    @jax.jit
    def solve(cycles):
        def step(x):
            small = jnp.where(
                cycles, jnp.where(x[1] > 0, -1.0, 1.0), 0.99 * x[1] + 1e-3 + (x[0] - 1e6)
            )
            return jnp.stack([x[0] / 2 + 5e5, small])

        return fixed_point(step, np.float32([1e6, 0]), max_steps=5000)

    assert solve(False).success and not solve(True).success
    assert_allclose(solve(False).value, [1e6, 0.1], 1e-4)


def test_drift_below_a_loose_tolerance_is_no_success():
    assert not run_affine(1, 1, 1e-9, tol=1e-3, max_steps=50)[0].success
    result, _ = run_affine(0, 0.5, 1, tol=1e-3, max_steps=50)
    assert result.success and result.steps < 20
    result, (_, _, d_b) = run_affine(0, 0.99, 1, tol=1e-3, max_steps=50)
    assert not result.success and result.steps == 50 and np.isnan(d_b).all()
    assert_allclose(result.value, 100 * (1 - 0.99**50))


def test_half_precision_does_not_stall_into_a_finite_gradient():
    result, (_, _, d_b) = run_affine(1, 1, 0, dtype=jnp.bfloat16)
    assert result.success and jnp.isnan(d_b).all()
    assert_allclose(run_affine(0, 0.5, 1, dtype=jnp.bfloat16)[1][2].astype(float), 2, 0.03)


def test_small_solutions_are_not_taken_for_zero():
    def fun(x):  # Newton's map is singular at zero; the other has an unstable fixed point there.
        return (x[0] + 1e-60 / x[0]) / 2, 1.5 * x[1] / (1 + x[1] / 1e-30), 0.9 * jnp.sin(x[2])

    result = fixed_point(fun, (1.0, 1.0, 1.0))
    assert result.success
    assert_allclose(result.value, [1e-30, 5e-31, 0], 1e-11)


def test_leaf_that_ends_as_rounding_noise():
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(30, 30)))[0]
    a, b = basis * np.linspace(1, 10, 30) @ basis.T, rng.normal(size=30)

    def heavy_ball(state):
        velocity = 0.6 * state[1] - 0.2 * (a @ state[0] - b)
        return state[0] + velocity, velocity

    result = fixed_point(heavy_ball, (np.zeros(30), np.zeros(30)))
    assert result.success and result.steps < 200
    assert_allclose(result.value[0], np.linalg.solve(a, b), atol=1e-12)


@pytest.mark.slow
def test_many_entries_that_are_small_by_cancellation():
    rng = np.random.default_rng(0)
    w, b = (rng.normal(size=(n, 300)).astype("f4") for n in (300, 100))
    w *= 0.8 / 300**0.5
    result = fixed_point(lambda x: x @ w + b, 0 * b)
    assert result.success and result.steps < 150
    assert_allclose(result.value, b @ np.linalg.inv(np.eye(300) - w), atol=1e-5)
    # Here the terms that cancel are constants.
    result = fixed_point(lambda x: b - 0.5 * jnp.exp(jnp.sin(x)), b)
    assert result.success
    assert_allclose(result.value + 0.5 * np.exp(np.sin(result.value)), b, atol=2e-6)


@pytest.mark.slow
def test_an_entry_that_fades_and_then_grows_again():
    def fun(x):
        return jnp.stack([0.97 * x[0] + 0.03, x[1] * (0.1 + x[0] ** 8) / (1 + x[1])])

    result = fixed_point(fun, jnp.array([0, 1.0]), max_steps=3000)
    assert result.success
    assert_allclose(result.value, [1, 0.1], 1e-11)


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
@pytest.mark.heavy
def test_boundary_values_held_in_init(mode):
    def solve(u, source):
        return fixed_point(lambda u: u.at[1:3].set((u[:2] + u[2:]) / 2 + source), u).value

    by_init, by_source = jax.jit(mode(solve, (0, 1)))(jnp.array([1, 7, 7, 0.0]), 0.5)
    assert_allclose(3 * by_init, [[3, 0, 0, 0], [2, 0, 0, 1], [1, 0, 0, 2], [0, 0, 0, 3]], 1e-11)
    assert_allclose(by_source, [0, 2, 2, 0], 1e-11)


@pytest.mark.slow
def test_a_solution_that_depends_on_the_path_has_no_derivative():
    def project(init, angle):
        normal = jnp.stack([jnp.cos(angle), jnp.sin(angle)])
        return fixed_point(lambda x: x - normal * (normal @ x - 1) / 2, init).value

    for mode in (jax.jacfwd, jax.jacrev):
        slopes = jax.jit(mode(project, (0, 1)))(jnp.array([2.0, 3]), 0.4)
        assert all(np.isnan(slope).all() for slope in slopes)


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.heavy
def test_an_entry_that_moved_only_on_the_way_is_no_boundary_value(power):
    def total(b):
        def step(u):
            return jnp.stack([u[0] + b**power * u[1], u[1] / 2])

        return fixed_point(step, np.array([0.0, 1])).value[0]

    assert np.isnan(jax.jit(jax.grad(total))(0.0))


@pytest.mark.heavy
def test_leaves_of_different_scales_and_dtypes():
    def total(p):
        def fun(x):
            small = 0.875 * x["small"] + 1e-18 * x["big"].astype(float)
            return {"big": x["big"] / 2 + 1e9 * p, "small": small, "none": x["none"]}

        init = {"big": 0, "small": jnp.zeros(()), "none": jnp.zeros((0, 2), jnp.complex64)}
        value = fixed_point(fun, init).value
        return value["small"], value

    slope, value = jax.jit(jax.grad(total, has_aux=True))(jnp.float32(1))
    assert (value["big"].dtype, value["small"].dtype) == (np.float32, np.float64)
    assert_allclose([value["big"], value["small"], slope], [2e9, 16e-9, 16e-9], 1e-6)


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
@pytest.mark.heavy
def test_non_normal_jacobian(mode):
    a = 0.8 * np.eye(8) + 3 * np.eye(8, k=1)
    jacobian = jax.jit(mode(lambda b: fixed_point(lambda x: a @ x + b, jnp.zeros(8)).value))
    assert_allclose(jacobian(jnp.ones(8)), np.linalg.inv(np.eye(8) - a), 1e-10)


@pytest.mark.heavy
def test_map_that_is_not_holomorphic():
    a, b = 0.3 + 0.4j, 1 - 2j

    def implicit(a, b):
        return fixed_point(lambda z, a: a * z.conj() + b, 0.0j, a).value

    def exact(a, b):
        return (b + a * b.conj()) / (1 - a * a.conj())

    @functools.partial(jax.jit, static_argnums=0)
    def derivatives(f):
        args = jnp.asarray(a), jnp.asarray(b)
        return *jax.jvp(f, args, (1j, 2 + 1j)), *jax.vjp(f, *args)[1](jnp.asarray(1 - 3j))

    assert_allclose(derivatives(implicit), derivatives(exact), 1e-11)


@pytest.mark.heavy
def test_finite_differences():
    def solve(w, b):
        return fixed_point(lambda x: jnp.tanh(w @ jd.normalize(x) + b), jnp.ones(2)).value

    args = jnp.array([[0.2, -0.3], [0.1, 0.25]]), jnp.array([0.5, -1.0])
    jd.testing.check_grads(jax.jit(solve), args, order=1)


@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.heavy
def test_second_order_inside_scan(inner, outer):
    def fourth_root(a):
        return lax.scan(lambda x, _: (root(x), None), a, length=2)[0]

    second = jax.jit(outer(inner(fourth_root)))
    assert_allclose(second(16.0), -3 / 16 * 16**-1.75, 1e-11)
    assert np.isnan(second(-1.0))


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
@pytest.mark.heavy
def test_one_failure_under_vmap(mode):
    assert_allclose(
        jax.jit(jax.vmap(mode(root)))(jnp.array([4, -1, np.nan])), [0.25, *[np.nan] * 2]
    )


def test_failed_members_can_be_masked_out():
    def loss(shared, rates):
        result = jax.vmap(lambda a: fixed_point(affine, 0.0, a, shared))(rates)
        return jnp.where(result.success, result.value, 0).sum()

    gradients = jax.jit(jax.grad(jax.checkpoint(loss), (0, 1)))(1.0, jnp.array([0.5, 9, np.nan]))
    assert_allclose(np.hstack(gradients), [2, 4, 0, 0], 1e-11)


def test_rule_that_serves_only_reverse_mode():
    @jax.custom_vjp
    def halve(x):
        return x / 2

    def backward(_, g):
        return (lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, c[1] / 2), (0, g))[1],)

    halve.defvjp(lambda x: (halve(x), None), backward)
    slope = jax.vmap(jax.grad(lambda b: fixed_point(lambda x: halve(x + b**2), 0.0).value))
    assert_allclose(jax.jit(slope)(jnp.array([1.0, 3.0])), [2, 6], 1e-11)


def test_arguments_that_are_not_differentiable():
    def fun(x, b, options, activation, key, index):
        assert options["kind"] == "plain"
        shift = lax.nextafter(jax.random.uniform(key, maxval=0), options["zero"])
        return activation(x[index] / options["parts"]) + jnp.ones(options["parts"]) * b + shift

    options = {"kind": "plain", "parts": 2, "zero": 0.0}
    rest = options, jax.nn.relu, jax.random.key(0), np.array([1, 0])
    slope = jax.grad(lambda b: fixed_point(fun, np.zeros(2), b, *rest).value[0])(1.0)
    assert_allclose(slope, 2, 1e-11)


def test_eager_calls_compile_once_and_see_changes(compilations):
    settings = {"rate": 0.5, "offset": jnp.ones(2)}

    def fun(x, b):
        return settings["rate"] * jax.nn.relu(x) + settings["offset"] + b + 0 * jd.norm(x)

    init, other = jnp.zeros(2), jnp.full(2, 3.0, float)
    assert_allclose(fixed_point(fun, init, 1.0).value, 4)
    settings["offset"] = other
    with compilations() as seen:
        value = fixed_point(fun, init, 2.0).value
    assert not seen
    assert_allclose(value, 10)
    settings["rate"] = 0.75
    with compilations() as seen:
        value = fixed_point(fun, init, 2.0).value
    assert seen
    assert_allclose(value, 20)


@pytest.mark.heavy
def test_eager_gradients_see_a_change_that_only_a_rule_holds():
    def slope(weight):
        identity = jax.custom_jvp(lambda b: b)
        identity.defjvps(lambda tangent, *_: weight * tangent)
        return jax.grad(lambda b: fixed_point(lambda x: identity(b), 0.0).value)(1.0)

    assert (slope(1.0), slope(2.0)) == (1, 2)


def test_float32_without_x64():
    with jax.enable_x64(False):
        w = 0.9 * jax.random.orthogonal(jax.random.key(0), 100)
        result = fixed_point(lambda x: jnp.tanh(w @ x + 0.1), np.zeros(100))
        assert result.success and result.value.dtype == np.float32
        assert_allclose(result.value, jnp.tanh(w @ result.value + 0.1), atol=1e-5)


def layer_loss(b, **options):
    def layer(x):
        return jnp.tanh(x.mean() / 4 + x / 2 + b)

    return fixed_point(layer, jnp.zeros(b.shape), **options).value.sum()


@pytest.mark.heavy
def test_memory_does_not_grow_with_the_steps():
    b = jnp.ones(10_000)

    def memory(max_steps):
        gradient = jax.jit(jax.grad(functools.partial(layer_loss, max_steps=max_steps)))
        return gradient.lower(b).compile().memory_analysis().temp_size_in_bytes

    assert memory(100) == memory(100_000) < 30 * b.nbytes


def test_lowers_for_cuda():
    exported = jax.export.export(jax.jit(jax.value_and_grad(layer_loss)), platforms=["cuda"])
    assert "callback" not in exported(jnp.ones(4)).mlir_module()


@pytest.mark.heavy
def test_placement(device):
    a = jax.device_put(jnp.asarray(4.0), device)
    results = jd.jit(jax.value_and_grad(root), device=device)(a)
    assert all(result.devices() == {device} for result in results)
    assert_allclose(results, [2, 0.25])


@pytest.mark.parametrize("kind", ["auto", "explicit", "manual"])
@pytest.mark.heavy
def test_sharded(kind):
    axis_type = AxisType.Auto if kind == "auto" else AxisType.Explicit
    mesh = jax.make_mesh((4,), ("i",), (axis_type,), devices=jax.devices("cpu"))
    mean = (lambda x: lax.pmean(x.mean(), "i")) if kind == "manual" else jnp.mean

    def solve(b):
        return fixed_point(lambda x: x / 2 + mean(x) / 4 + b, jnp.zeros(b.shape)).value

    if kind == "manual":
        solve = jax.shard_map(solve, in_specs=P("i"), out_specs=P("i"))
    b = 10.0 ** np.arange(8)
    with jax.set_mesh(mesh):
        split = jax.device_put(b, NamedSharding(mesh, P("i")))
        gradient = jax.jit(jax.grad(lambda b: (solve(b) ** 2).sum() / 2))(split)
    inverse = np.linalg.inv(np.eye(8) / 2 - 1 / 32)
    assert_allclose(gradient, inverse @ inverse @ b, 1e-10)
    assert gradient.sharding.is_equivalent_to(split.sharding, 1)


def test_shard_map_with_a_replicated_iterate_and_parameter():
    def solve(w, b):
        return fixed_point(lambda x: w * lax.pmean(x * b.mean(), "i") + 1, 0.0).value

    with jax.set_mesh(jax.make_mesh((4,), ("i",), devices=jax.devices("cpu"))):
        solve = jax.shard_map(solve, in_specs=(P(), P("i")), out_specs=P())
        b = jax.device_put(np.linspace(0, 2, 8), P("i"))
        gradients = jax.jit(jax.grad(solve, (0, 1)))(0.5, b)
    assert_allclose(np.hstack(gradients), [4, *[0.25] * 8], 1e-11)


@pytest.mark.parametrize(
    ("fun", "init", "options", "error", "message"),
    [
        (lambda x: (x, x), 1.0, {}, TypeError, "returns the structure"),
        (lambda x: {"a": jnp.ones(3)}, {"a": 1.0}, {}, ValueError, r"init\['a'\].*\(\).*\(3,\)"),
        (lambda x: x.astype(complex), np.ones(2), {}, TypeError, "float64.*complex128"),
        (lambda x: x > 0, 1.0, {}, TypeError, "returns bool"),
        (lambda x: x, "one", {}, TypeError, "`init` must be a numeric array"),
        (lambda x: x, None, {}, ValueError, "holds no array"),
        (1.0, jnp.cos, {}, TypeError, "`fun` must be a function"),
        *[(jnp.cos, 1.0, {"tol": t}, ValueError, "between 0 and 1") for t in (0, -1, 1, np.nan)],
        *[(jnp.cos, 1.0, {"tol": t}, TypeError, "real number") for t in ("1e-3", True, 1j)],
        (jnp.cos, 1.0, {"max_steps": 0}, ValueError, "at least 1"),
        *[(jnp.cos, 1.0, {"max_steps": n}, TypeError, "an integer") for n in (1e3, None, True)],
    ],
)
def test_errors(fun, init, options, error, message):
    with pytest.raises(error, match=message):
        fixed_point(fun, init, **options)


def test_python_numbers_in_a_module_are_settings():
    result = fixed_point(lambda x, dropout: dropout(x) / 2 + 1, 0.0, eqx.nn.Dropout(0.0))
    assert result.success and np.isclose(result.value, 2)
