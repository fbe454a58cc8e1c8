import gc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxdiff as jd
from jaxdiff.optimize import Status, minimize


def rosenbrock(x, scale=1.0):
    return scale * (100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2)


def barrier(x):
    return jnp.sum(4 * x - jnp.log(x))


def in_units(x, scales):
    return jnp.sum((x / scales - 2) ** 2)


START = np.array([-1.2, 1])
OPTIMIZERS = {
    "bfgs": None,
    "lbfgs": optax.lbfgs(),
    "adam": optax.adam(optax.cosine_decay_schedule(3.0, 900, 1e-3)),
    "backtracking": optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(30)),
    "accumulating": optax.MultiSteps(optax.sgd(0.05), 2),
    "damped bfgs": optax.chain(jd.optimize.bfgs(), optax.scale(0.5)),
}


def assert_consistent(result, loss):
    value, grad = jax.value_and_grad(loss)(result.params)
    assert_allclose(result.value, value, rtol=1e-12, atol=1e-20)
    assert_allclose(result.grad, grad, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.slow
def test_any_optimiser_backs_out_of_a_nan_region(name):
    result = minimize(barrier, np.array([2.0, 0.9]), optimizer=OPTIMIZERS[name], gtol=1e-6)
    assert result.success and result.status == Status.CONVERGED
    assert_allclose(result.params, 0.25, atol=1e-6)
    assert_consistent(result, barrier)


@pytest.mark.parametrize("name", ["bfgs", "lbfgs", "adam"])
@pytest.mark.slow
def test_complex_parameters(name):
    def loss(z):
        return jd.squared_norm(z * (1 + 1j) - 2j)

    result = minimize(loss, np.array([3 - 1j]), optimizer=OPTIMIZERS[name], gtol=1e-7)
    assert result.success
    assert_allclose(result.params, 1 + 1j, atol=1e-7)
    assert_consistent(result, loss)


@pytest.mark.parametrize("name", ["bfgs", "lbfgs", "adam"])
@pytest.mark.slow
def test_evaluations_are_counted(name):
    calls = []

    def loss(x):
        jax.debug.callback(lambda: calls.append(1))
        return rosenbrock(x)

    result = minimize(loss, START, optimizer=OPTIMIZERS[name], max_steps=10)
    jax.effects_barrier()
    assert result.evaluations == len(calls)


@pytest.mark.parametrize(
    ("loss", "starts", "minimum"),
    [
        (rosenbrock, np.random.default_rng(0).uniform(-5, 5, (100, 2)), 1),
        (barrier, 10 ** np.random.default_rng(0).uniform(-3, 3, (100, 3)), 0.25),
    ],
)
@pytest.mark.slow
def test_a_hundred_starts_under_vmap_in_float32(loss, starts, minimum):
    with jax.enable_x64(False):
        result = jax.vmap(lambda x: minimize(loss, x))(jnp.asarray(starts))
    assert result.success.all()
    assert_allclose(result.params, minimum, atol=2e-3)


@pytest.mark.heavy
def test_each_member_of_a_batch_has_its_own_status():
    starts = jnp.array([[1.0, 1], [np.nan, 0], [-1.2, 1], [1.001, 1]])
    result = jd.jit(jax.vmap(lambda x: minimize(rosenbrock, x, max_steps=15)))(starts)
    assert result.status.tolist() == [0, Status.NON_FINITE_START, Status.OUT_OF_STEPS, 0]
    assert result.steps[:3].tolist() == [0, 0, 15]
    assert [m.split()[0] for m in result.message] == [
        "Converged:",
        "Non-finite",
        "Out",
        "Converged:",
    ]
    assert_array_equal(result.params[:2], starts[:2])


@pytest.mark.parametrize("scale", [1e-30, 1e-12, 1e6])
@pytest.mark.heavy
def test_the_units_of_the_loss_fake_no_success(scale):
    result = minimize(rosenbrock, START, args=(scale,))
    assert result.success
    assert_allclose(result.params, 1, atol=1e-11)


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: jnp.abs(x - 0.1).sum() + 0.5 * x.sum(),
        lambda x: (x * jax.lax.stop_gradient(x) - 5 * x + 10 * jax.lax.stop_gradient(x)).sum(),
        lambda x: jnp.where(x.min() < 0, -jnp.inf, x.sum()),
        lambda x: -x.sum(),
    ],
    ids=["kink", "wrong gradient", "cliff", "unbounded"],
)
@pytest.mark.slow
def test_no_false_success(loss):
    def scaled(x, scale):
        return scale * loss(x)

    start = jnp.array([1.0, 2])
    for scale in (1.0, 1e-12):
        result = minimize(scaled, start, args=(scale,), max_steps=200)
        assert np.isfinite(result.value) and result.value <= scaled(start, scale)
        assert_consistent(result, lambda x, scale=scale: scaled(x, scale))
        assert not result.success and result.status in (Status.STALLED, Status.OUT_OF_STEPS)


@pytest.mark.slow
def test_a_warm_start_and_a_loss_too_small_for_the_optimiser():
    matrix, y = np.random.default_rng(0).normal(size=(2, 40, 5)).astype("f4")

    def loss(x):
        return jnp.mean((matrix @ x - y[:, 0]) ** 2)

    best = np.linalg.lstsq(matrix, y[:, 0])[0]
    result = minimize(loss, best)
    assert result.success and result.steps == 0
    result = minimize(rosenbrock, START, args=(1e-30,), optimizer=OPTIMIZERS["lbfgs"])
    assert result.success
    assert_allclose(result.params, 1, atol=1e-11)


@pytest.mark.parametrize(
    ("scales", "start"),
    [
        ([1, 1e5], [0, 1e5]),
        ([1e8, 1e8], [1e8, 1e8]),
        ([1e9, 1e9], [0, 0]),
        ([1, 1e6], [2.00001, 1e6]),
    ],
)
@pytest.mark.slow
def test_parameters_in_large_units(scales, start):
    with jax.enable_x64(False):
        result = minimize(in_units, np.float32(start), args=(np.float32(scales),))
    assert result.success
    assert_allclose(result.params, 2 * np.array(scales), rtol=1e-5)


@pytest.mark.slow
def test_python_numbers_in_a_module_are_settings():
    attention = eqx.nn.MultiheadAttention(1, 2, key=jax.random.key(0))
    x = jnp.arange(6.0).reshape(3, 2)
    result = minimize(
        lambda m, other: jd.squared_norm(m(x, x, x) - other(x, x, x) - x / 9),
        attention,
        args=(attention,),
        max_steps=3,
    )
    assert result.value < jd.squared_norm(x / 9)
    assert type(result.params.dropout.p) is float


@pytest.mark.slow
def test_a_narrow_leaf_does_not_loosen_the_others():
    def loss(p):
        return rosenbrock(p[0], 0.01) + p[1].astype(float) ** 2

    assert_allclose(minimize(loss, (START, jnp.bfloat16(0))).params[0], 1, atol=1e-5)


@pytest.mark.slow
def test_an_object_in_args_that_changes():
    def loss(x, config):
        return (x - config.target) ** 2

    config = type("Config", (), {})()
    for config.target in (1.0, 5.0):
        assert_allclose(minimize(loss, 0.0, args=(config,)).params, config.target)


def test_a_tolerance_below_rounding_stalls_early():
    matrix = np.random.default_rng(0).normal(size=(40, 9))
    result = minimize(lambda x: jnp.cosh(matrix @ x - 1).sum(), np.zeros(9), gtol=0)
    assert result.status == Status.STALLED and result.message.startswith("Stalled")
    assert result.steps < 150 and np.abs(result.grad).max() < 1e-10


@pytest.mark.heavy
def test_the_best_point_is_returned_and_a_higher_plateau_is_no_success():
    def well(x):
        return jnp.minimum(x**2, 4.0) + 1e10

    result = minimize(well, 1.0, optimizer=optax.sgd(10.0), max_steps=5)
    assert (result.params, result.value, result.grad) == (1, 1e10 + 1, 2)
    assert not result.success


@pytest.mark.slow
def test_a_warm_up_from_rest_is_no_stall():
    optimizer = optax.sgd(lambda step: jnp.where(step < 40, 0.0, 0.25))
    assert minimize(lambda x: x**2, 1.0, optimizer=optimizer).success


@pytest.mark.parametrize("shift", [-1.0, 0.0], ids=["value", "gradient"])
@pytest.mark.heavy
def test_a_non_finite_start(shift):
    result = minimize(lambda x, shift: jnp.sqrt(x + shift), 0.0, args=(shift,))
    assert (result.status, result.steps, result.params) == (Status.NON_FINITE_START, 0, 0)


@pytest.mark.heavy
def test_eager_calls_see_changes_and_new_arrays_compile_nothing(compilations):
    class Model:
        def loss(self, x, weight, name):
            gap = x - self.target
            return weight * jd.squared_norm(gap) + self.pull * jax.nn.relu(x).sum(), {name: gap}

    def solve(weight, **options):
        optimizer, args = jd.optimize.bfgs("bfgs"), (weight, "gap")
        return minimize(model.loss, START, args=args, has_aux=True, optimizer=optimizer, **options)

    model = Model()
    model.target, model.pull = np.ones(2), 0.0
    assert_allclose(solve(2.0, gtol=1e-9).params, 1)
    model.target = np.full(2, 5.0)
    with compilations() as seen:
        result = solve(3.0, gtol=1e-10, max_steps=50)
    assert not seen
    assert_allclose(result.params, 5)
    assert_array_equal(result.aux["gap"], result.params - 5)
    model.pull = 6.0
    assert_allclose(solve(3.0, gtol=1e-9).params, 4)


@pytest.mark.slow
def test_a_variable_of_a_loop_is_seen():
    def loss(x):
        return (x - 1) ** 2 + penalty * x**2

    for penalty in (0, 1, 9):
        assert_allclose(minimize(loss, 0.0).params, 1 / (1 + penalty))


@pytest.mark.slow
def test_a_rule_that_closes_over_an_argument():
    def loss(x, a):
        square = jax.custom_vjp(lambda x: (x - a) ** 2)
        square.defvjp(lambda x: (square(x), x), lambda x, g: (2 * g * (x - a),))
        return square(x)

    assert_allclose(minimize(loss, 0.0, args=(3.0,)).params, 3)


@pytest.mark.heavy
def test_a_loss_that_is_dropped_is_freed():
    def loss(x):
        return (x - 1) ** 2

    assert minimize(loss, 0.0, gtol=1e-9).success
    reference = weakref.ref(loss)
    del loss
    gc.collect()
    assert reference() is None


@pytest.mark.slow
def test_a_module_with_leaves_that_are_not_parameters():
    model = eqx.nn.MLP(1, 1, 4, 1, jnp.tanh, key=jax.random.key(0))
    x = jnp.linspace(-1, 1, 16)[:, None]

    def loss(params):
        model, power = params
        return jnp.mean((jax.vmap(model)(x) - x ** power.astype(float)) ** 2)

    result = minimize(loss, (model, jnp.array(2)), max_steps=100)
    assert result.params[1] == 2 and result.params[0].activation is jnp.tanh
    assert loss(result.params) < 1e-6


@pytest.mark.parametrize("dtype", ["f2", "f4"])
@pytest.mark.slow
def test_narrow_parameters_beside_a_python_scalar_and_a_wide_loss(dtype):
    def loss(p):
        return jd.squared_norm([p[0] - 2, p[1] + p[0]]).astype(float)

    result = minimize(loss, (np.ones(1, dtype), 0.5))
    assert result.success and result.value.dtype == np.float64
    assert [x.dtype for x in result.params] == [dtype, dtype]
    assert_allclose(np.hstack(result.params), [2, -2], atol=0.05 if dtype == "f2" else 1e-3)


@pytest.mark.slow
def test_progress(capsys):
    def solve(x, progress=True):
        return minimize(rosenbrock, x, progress=progress)

    x = jnp.asarray(START)
    batch = jnp.stack([x, x + 2])
    for run in (lambda: solve(x), lambda: solve(x), lambda: jax.vmap(solve)(batch)):
        steps = run().steps.max()
        jax.effects_barrier()
        bar = capsys.readouterr().err
        assert f"{steps}/{steps}" in bar and "loss=" in bar and bar.count("\n") == 1
    module = jax.export.export(jax.jit(lambda x: solve(x, False)), platforms=["cuda"])(x)
    assert "callback" not in module.mlir_module()


@pytest.mark.slow
def test_progress_without_a_cpu_backend(capsys, monkeypatch):
    def solve(x, progress=True, **options):
        return minimize(rosenbrock, x, progress=progress, **options)

    def local_devices(process_index=None, backend=None):
        raise RuntimeError(f"Unknown backend {backend}. Available backends are ['cuda']")

    expected = solve(START, False)
    monkeypatch.setattr(jax, "local_devices", local_devices)
    monkeypatch.delattr(jax.debug, "callback")
    result = solve(START)
    bar = capsys.readouterr().err
    assert f"{result.steps}/{result.steps}" in bar and "loss=" in bar and bar.count("\n") == 1
    assert result.success
    assert (result.steps, result.evaluations) == (expected.steps, expected.evaluations)
    assert_allclose(result.params, 1, atol=1e-11)
    for max_steps in (0, 6):
        result = solve(START, max_steps=max_steps)
        assert (result.status, result.steps) == (Status.OUT_OF_STEPS, max_steps)
    assert solve(START * np.nan).status == Status.NON_FINITE_START
    for transform in (jax.jit, jax.vmap):
        with pytest.raises(RuntimeError, match="JAX_PLATFORMS=cuda,cpu"):
            transform(solve)(np.ones((2, 2)) if transform is jax.vmap else START)


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: minimize(START, rosenbrock), TypeError, "must be a function"),
        (lambda: minimize(rosenbrock, START, args=2.0), TypeError, r"args=\(data,\)"),
        (lambda: minimize(rosenbrock, START, optimizer="bfgs"), TypeError, "optax transformation"),
        (lambda: minimize(rosenbrock, START, gtol=-1), ValueError, "gtol"),
        (lambda: minimize(rosenbrock, START, max_steps=1.5), ValueError, "whole number"),
        (lambda: minimize(rosenbrock, [1, 2.0]), TypeError, r"params\[0\] is the integer"),
        (lambda: minimize(lambda x: x, START), TypeError, r"real scalar, got float64\[2\]"),
        (lambda: minimize(lambda z: z**2, 1j), TypeError, "real part"),
        (lambda: minimize(lambda x: (x, x), 1.0), TypeError, "has_aux=True"),
        (lambda: minimize(lambda x: x, 1.0, has_aux=True), TypeError, r"Return \(loss, aux\)"),
        (lambda: minimize(jnp.sum, np.zeros(10**6)), ValueError, r"optax\.lbfgs"),
    ],
)
def test_misuse(call, error, match):
    with pytest.raises(error, match=match):
        call()
