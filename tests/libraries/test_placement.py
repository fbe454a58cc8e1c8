"""One `jd.jit` around other people's libraries runs, and still refuses the user's host arrays."""

import blackjax
import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import lineax
import mujoco
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import optimistix
import pytest
from flax import linen, nnx
from mujoco import mjx
from numpyro.infer import SVI, Trace_ELBO, autoguide

import jaxdiff as jd

PENDULUM = """
<mujoco><worldbody><geom type="plane" size="1 1 .1"/>
<body pos="0 0 1"><joint name="hinge" axis="0 1 0"/><geom size=".1" pos=".2 0 0"/></body>
</worldbody><actuator><motor joint="hinge"/></actuator></mujoco>
"""


def solve(y0, field=lambda t, y, args: -y, **options):
    term = diffrax.ODETerm(field)
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0.0, 1.0, 0.1, y0, **options).ys.sum()


def root(x, residual, args=None):
    return optimistix.root_find(residual, optimistix.Newton(1e-4, 1e-4), x, args).value


def simulation(change=lambda model, data: (model, data)):
    model = mjx.put_model(mujoco.MjModel.from_xml_string(PENDULUM))
    model, data = change(model, mjx.make_data(model))
    return lambda x: mjx.step(model, mjx.step(model, data.replace(qvel=x[:1])))


def inference(counts):
    def model(counts):
        rate = numpyro.sample("rate", dist.LogNormal(0.0, jnp.ones(2)).to_event(1))
        numpyro.sample("counts", dist.Poisson(rate).to_event(1), obs=counts)

    guide = autoguide.AutoNormal(model)
    svi = SVI(model, guide, numpyro.optim.Adam(0.1), Trace_ELBO(), counts=counts)
    state = svi.init(jax.random.key(0))
    return lambda x: svi.update(state)


def sampling(w):
    kernel = blackjax.nuts(lambda x: -(x**2).sum(), 0.1, w)
    return lambda x: kernel.step(jax.random.key(0), kernel.init(x))


def convolution(w):
    layer = linen.Conv(1, (2,), mask=w.reshape(2, 1, 1))
    params = layer.init(jax.random.key(0), jnp.ones((2, 1)))
    return lambda x: layer.apply(params, x[:, None])


def linear(w):
    layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    layer.bias = nnx.Param(w)
    return lambda x: layer(x)


# Each makes a function of two numbers that uses the array `w`.
PROGRAMS = {
    "diffrax field": lambda w: lambda x: solve(x, lambda t, y, _: -w * y),
    "diffrax constant field": lambda w: lambda x: solve(x, lambda t, y, _: w),
    "diffrax args": lambda w: lambda x: solve(x, lambda t, y, a: -a * y, args=w),
    "diffrax y0": lambda w: lambda x: solve(w),
    "diffrax save times": lambda w: lambda x: solve(x, saveat=diffrax.SaveAt(ts=w)),
    "optimistix": lambda w: lambda x: root(x, lambda y, a: y**3 + y - a, w),
    "lineax": lambda w: lambda x: lineax.linear_solve(lineax.DiagonalLinearOperator(w), x).value,
    "mjx model": lambda w: simulation(lambda m, d: (m.replace(body_mass=w), d)),
    "mjx data": lambda w: simulation(lambda m, d: (m, d.replace(ctrl=w[:1]))),
    "numpyro data": inference,
    "numpyro prior": lambda w: lambda x: dist.Exponential(w).log_prob(x),
    "blackjax": sampling,
    "linen": convolution,
    "nnx": linear,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_only_the_users_numpy_array_is_refused(name):
    w, x = np.array([0.0, 1.0] if name == "numpyro data" else [0.5, 1.0]), jnp.ones(2)
    jd.jit(PROGRAMS[name](jd.to_device(w))).trace(x)
    with pytest.raises(jd.PlacementError) as caught:
        jd.jit(PROGRAMS[name](w)).trace(x)
    found = {(f.kind, f.severity, f.file) for f in caught.value.report.findings}
    assert found == {("host_constant", "error", __file__)}


def test_a_solve_and_its_gradient_run_and_the_report_has_two_warnings():
    x = jnp.ones(2)
    value, gradient = jd.jit(jax.value_and_grad(solve))(x)
    np.testing.assert_allclose([value / 2, *gradient], np.exp(-1), rtol=1e-4)
    found = jd.check_placement(solve)(x).findings
    assert [(f.severity, f.message.split()[0]) for f in found] == [
        ("warning", "diffrax"),
        ("warning", "equinox"),
    ]


@pytest.mark.parametrize("adjoint", [diffrax.RecursiveCheckpointAdjoint, diffrax.BacksolveAdjoint])
def test_a_solve_is_traced_no_more_than_by_jax(adjoint):
    def count(jit):
        calls = []
        jit(lambda x: solve(x, lambda t, y, _: calls.append(t) or -y, adjoint=adjoint())).trace(1.0)
        return len(calls)

    assert count(jd.jit) == count(jax.jit)


def test_the_users_rule_and_callback_in_a_field_are_errors():
    w, op = np.ones(2), jax.custom_vjp(lambda y: -y)
    op.defvjp(lambda y: (-y, None), lambda _, g: (-w * g,))

    def field(t, y, _):
        return op(y) + jax.pure_callback(np.sin, y, y)

    found = jd.check_placement(lambda x: solve(x, field))(jnp.ones(2)).findings
    assert {f.kind for f in found if f.severity == "error"} == {"host_constant", "callback"}


def test_mjx_takes_its_model_as_an_argument_but_not_the_arrays_of_an_mjmodel():
    host = mujoco.MjModel.from_xml_string(PENDULUM)
    model = mjx.put_model(host)
    data = mjx.make_data(model)
    jd.jit(mjx.step).trace(model, data)
    assert not jd.check_placement(lambda d: d.qpos - host.qpos0)(data).ok


@jax.enable_x64(False)  # Flax keeps its statistics in float32.
def test_an_nnx_training_step_is_checked_and_leaves_the_model_alone():
    rngs, x = nnx.Rngs(0), jnp.ones((3, 2))
    layers = nnx.Linear(2, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
    model = nnx.Sequential(*layers)
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    def step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda model: model(x).sum())(model)
        optimizer.update(model, grads)
        return loss

    for fun in (step, nnx.jit(step)):
        assert jd.check_placement(fun)(model, optimizer, x).findings == ()
    assert optimizer.step[...] == 0 and not layers[1].mean[...].any()
    layers[0].bias = nnx.Param(np.zeros(2))
    found = jd.check_placement(lambda model, x: model(x))(model, x).findings
    assert [(f.kind, "bias" in f.path) for f in found] == [("host_argument", True)]


def test_a_neural_ode_is_checked_whole():
    @eqx.filter_jit
    def loss(model, x):
        return solve(x, lambda t, y, _: model(y))

    model = eqx.nn.MLP(2, 2, 4, 1, key=jax.random.key(0))
    assert jd.check_placement(loss)(model, jnp.ones(2)).ok
    on_host = eqx.tree_at(lambda m: m.layers[0].bias, model, np.zeros(4))
    assert jd.check_placement(loss)(on_host, jnp.ones(2)).findings[0].path == "model.layers[0].bias"
