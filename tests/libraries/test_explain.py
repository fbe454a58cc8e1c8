"""One `explain` around a loss on another library names the user's line, and a fix for the user."""

import blackjax
import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import lineax
import mujoco
import numpy as np
import optax
import optimistix
import pytest
from flax import nnx
from mujoco import mjx
from numpyro import distributions

import jaxdiff as jd
from jaxdiff._explain import remedy

P = np.array([2.0, 0.5])


@pytest.fixture
def without_safe(monkeypatch):
    """Trying `safe` on a solver takes several times as long as the diagnosis."""
    monkeypatch.setattr(remedy, "TRIED_UP_TO", 0)


def findings(loss, *args):
    found = jd.explain(loss)(*args).findings
    for finding in found:
        assert {finding.file, *(call.file for call in finding.calls)} == {__file__}
        assert finding.kind != "custom_rule" and "rule" not in finding.message
    return found


def solve(field, p, first_step=0.1, **options):
    control = diffrax.PIDController(1e-8, 1e-8)
    options = {"stepsize_controller": control, "max_steps": 64, **options}
    term = diffrax.ODETerm(field)
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 3, first_step, 1.0, p, **options)


def tank(t, height, p):
    return p[1] - p[0] * jnp.sqrt(height)


def test_a_sound_solve():
    assert findings(lambda p: solve(tank, p).ys[0], P) == ()


def test_a_rejected_trial_step(without_safe):
    (finding,) = findings(lambda p: solve(tank, p, 2.0).ys[0], P)
    assert (finding.kind, finding.function, finding.leaves) == ("discarded_branch", "tank", ("p",))
    assert "rejects this trial step" in finding.message
    assert finding.iteration[0] == 0 and finding.operands[0] < 0
    assert np.isfinite(jax.grad(lambda p: solve(tank, p, 0.1).ys[0])(P)).all()


def test_the_iteration_is_that_of_the_solve(without_safe):
    def field(t, y, p):
        return jnp.where(t < 1.1, jnp.sqrt(p[1] * (1.1 - t)), 0) - y

    fixed = {"stepsize_controller": diffrax.ConstantStepSize()}
    (finding,) = findings(lambda p: solve(field, p, 0.25, **fixed).ys[0], P)
    assert (finding.kind, finding.function, finding.iteration[0]) == (
        "discarded_branch",
        "field",
        4,
    )
    assert "reject" not in finding.message


def test_a_field_that_returns_nan(capfd):
    def field(t, y, p):
        return jnp.log(y - p[0])

    fault, check = findings(lambda p: solve(field, p).ys[0], P)
    assert (fault.kind, fault.function, fault.operands) == ("domain_error", "field", (-1,))
    assert (check.kind, check.function) == ("failed_check", "solve")
    assert "maximum number of solver steps" in check.message
    assert capfd.readouterr() == ("", "")


def test_a_solve_that_creeps_up_to_a_nan_and_does_not_throw():
    def field(t, y, p):
        return p[1] * jnp.log(y - 0.5) - 1

    options = {"saveat": diffrax.SaveAt(ts=np.array([3.0])), "throw": False, "max_steps": 128}
    (finding,) = findings(lambda p: solve(field, p, **options).ys[0], P)
    assert (finding.kind, finding.function) == ("domain_error", "field")
    assert "gives up" in finding.message and "safe" not in finding.hint


def test_a_stiff_solve_is_not_blamed_on_a_harmless_nan():
    def field(t, y, p):
        return jnp.where(t < 0, jnp.log(-1 - t), -1e4 * p[0] * y)

    (finding,) = findings(lambda p: solve(field, p).ys[0], P)
    assert finding.kind == "failed_check"


def test_missing_data_in_a_least_squares_fit():
    def loss(p, data):
        def residual(y, p):
            model = y[0] * p[0] * jnp.arange(3.0) + y[1] * p[1]
            return jnp.where(jnp.isnan(data), 0, model * data - 1)

        solver = optimistix.LevenbergMarquardt(1e-8, 1e-8)
        return optimistix.least_squares(residual, solver, jnp.ones(2), args=p).value.sum()

    fault, check = findings(loss, P, np.array([1, np.nan, 3]))
    assert (fault.kind, fault.function, fault.path) == ("discarded_branch", "residual", "data")
    assert fault.hint.startswith("jaxdiff.safe repairs it") and check.kind == "failed_check"


def test_a_residual_that_returns_nan():
    def residual(y, p):
        return y**3 + y - jnp.sqrt(p - 1)

    def loss(p):
        return optimistix.root_find(residual, optimistix.Newton(1e-9, 1e-9), P, args=p).value.sum()

    fault, check = findings(loss, P)
    assert (fault.kind, fault.function, fault.index) == ("domain_error", "residual", (1,))
    assert (check.kind, check.function) == ("failed_check", "loss")


def test_a_singular_linear_solve():
    def loss(a):
        return lineax.linear_solve(lineax.MatrixLinearOperator(a), jnp.asarray(P)).value.sum()

    assert [f.kind for f in findings(loss, np.ones((2, 2)))] == ["singular_matrix", "failed_check"]


def test_a_checkpointed_loop():
    def body(state):
        return state[0] + 1, jnp.where(state[1] > 0, jnp.sqrt(state[1]) - 1, state[1])

    def loss(x):
        loop = eqx.internal.while_loop
        return loop(lambda s: s[0] < 5, body, (0, x), max_steps=8, kind="checkpointed")[1]

    (finding,) = findings(loss, 9.0)
    assert (finding.kind, finding.function, finding.iteration) == ("discarded_branch", "body", (3,))


def test_an_infinite_bound():
    def loss(p):
        return distributions.TruncatedNormal(p[0], p[1], low=0.0, high=jnp.inf).log_prob(1.0)

    (finding,) = findings(loss, P)
    assert "numpyro's" in finding.message and "give the library finite values" in finding.hint


def test_a_sampler_that_starts_at_a_kink():
    def log_density(x):
        return -jnp.linalg.norm(x)

    def loss(x):
        kernel = blackjax.hmc(log_density, 0.1, jnp.ones(2), 3)
        return kernel.step(jax.random.key(0), kernel.init(x))[0].position.sum()

    (finding,) = findings(loss, np.zeros(2))
    assert (finding.kind, finding.function) == ("norm_at_zero", "log_density")


def test_a_model_that_changes_itself_is_left_as_it_was():
    def loss(model, x):
        return jnp.sqrt(model(x)).sum()

    rngs = nnx.Rngs(0)
    layers = nnx.Linear(2, 2, rngs=rngs), nnx.Dropout(0.1, rngs=rngs), nnx.BatchNorm(2, rngs=rngs)
    model = nnx.Sequential(*layers)
    (finding,) = findings(loss, model, np.eye(3, 2, dtype=np.float32))
    assert (finding.kind, finding.function) == ("domain_error", "loss")
    assert layers[1].rngs.count[...] == 0 and not layers[2].mean[...].any()


def test_a_rigid_body_with_a_bad_torque():
    body = '<body><joint type="hinge"/><geom size=".1" contype="0" conaffinity="0"/></body>'
    model = mjx.put_model(
        mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{body}</worldbody></mujoco>")
    )
    start = mjx.make_data(model)

    def loss(gain):
        def step(data, drive):
            torque = jnp.log(gain * drive)
            return mjx.step(model, data.replace(qfrc_applied=torque)), None

        return jax.lax.scan(step, start, np.array([1.0, -1, 1]))[0].qpos.sum()

    (finding,) = findings(loss, np.ones(1))
    assert finding.kind == "domain_error"
    assert (finding.source, finding.iteration) == ("torque = jnp.log(gain * drive)", (1,))


def test_forward_mode():
    def field(t, y, p):
        return jnp.sqrt(p[1] - 0.5) - y

    def solution(p):
        return solve(field, p, adjoint=diffrax.ForwardMode(), throw=False).ys

    (finding,) = jd.explain(solution, mode="jvp")(P).findings
    assert (finding.kind, finding.function) == ("singular_point", "field")


def test_a_rigid_body_at_rest_has_a_wrong_gradient(without_safe):
    body = '<body><joint type="ball"/><geom size=".1" contype="0" conaffinity="0"/></body>'
    model = mjx.put_model(
        mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{body}</worldbody></mujoco>")
    )

    def loss(spin):
        return mjx.step(model, mjx.make_data(model).replace(qvel=spin)).qpos[1]

    (finding,) = findings(loss, np.zeros(3))
    assert (finding.kind, finding.function) == ("point_patch", "loss")
    assert "mujoco's" in finding.message


@pytest.mark.parametrize("donated", [(), (0, 1)])
def test_watching_a_model_that_changes_itself(donated):
    @nnx.jit(donate_argnums=donated)
    def step(model, optimizer, x):
        value, grads = nnx.value_and_grad(lambda model: (model(jnp.log(x)) ** 3).mean())(model)
        optimizer.update(model, grads)
        return value

    rngs = nnx.Rngs(0)
    layers = nnx.Linear(2, 2, rngs=rngs), nnx.Dropout(0.1, rngs=rngs), nnx.Linear(2, 2, rngs=rngs)
    layers[2].kernel = layers[0].kernel
    model = nnx.Sequential(*layers)
    optimizer, step = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param), jd.watch(step)
    with pytest.raises(jd.GradientError) as caught:
        for i in range(9):
            step(model, optimizer, np.full((3, 2), 3.5 - i, "float32"))
    (finding,) = caught.value.report.findings
    assert (caught.value.step, finding.kind, finding.operands) == (4, "domain_error", (-0.5,))
    assert any(path.startswith("model.layers") for path in finding.outputs)

    model, optimizer, _ = caught.value.inputs[0]
    assert optimizer.step[...] == 4 and model.layers[2].kernel is model.layers[0].kernel
    assert np.isfinite(step(model, optimizer, np.ones((3, 2), "float32")))
