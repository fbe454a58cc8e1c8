"""`safe` around a loss that runs a solver or a simulator, against finite differences."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import lineax
import mujoco
import numpy as np
import optimistix
import pytest
from jax.experimental.ode import odeint
from mujoco import mjx

import jaxdiff as jd

DATA = np.array([1.1, np.nan, 2.9, 4.2])
SEEN = ~np.isnan(DATA)
TIMES = np.arange(4.0)


def differences(fun, x, step=1e-4):
    x, fun = np.array(x), jax.jit(fun)
    return np.array([(fun(x + h) - fun(x - h)) / (2 * step) for h in step * np.eye(len(x))])


def assert_repaired(loss, x, derivative=jax.grad, reference=None, tolerance=1e-4):
    found = jax.jit(derivative(jd.safe(loss)))(jnp.array(x))
    expected = differences(reference or loss, x)
    np.testing.assert_allclose(found, expected, tolerance, tolerance / 10, equal_nan=False)


def solve(field, start, args, end, first_step, solver=None, **options):
    options = {"stepsize_controller": diffrax.PIDController(1e-10, 1e-10), **options}
    term, solver = diffrax.ODETerm(field), solver or diffrax.Tsit5()
    return diffrax.diffeqsolve(
        term, solver, 0.0, end, first_step, start, args, max_steps=256, **options
    ).ys[-1]


def drag(t, v, _):
    return jnp.array([0, -2.0]) - jnp.linalg.norm(v) * v / 2


def drag_from_rest(v, **options):
    return solve(drag, v, None, 1.0, 0.01, **options).sum()


def exprel(x):
    return jnp.where(x == 0, 1, jnp.expm1(x) / jnp.where(x == 0, 1, x))


def guarded_rate(p, **options):
    """Plain JAX gives the first parameter a finite slope of 0."""

    def field(t, y, p):
        return exprel(p[0]) - p[1] * y

    return solve(field, jnp.array(1.0), p, 1.0, 0.1, **options)


def rejected_step(p, **options):
    def tank(t, height, p):
        return p[1] - p[0] * jnp.sqrt(height)

    return solve(tank, jnp.array(1.0), p, 3.0, 2.0, **options)


def padded_ensemble(p, **options):
    def member(y):
        return solve(lambda t, y, p: p[1] - p[0] * y, y, p, 3.0, 2.0, throw=False, **options)

    return jnp.where(jnp.array([True, False]), jax.vmap(member)(jnp.array([1.0, jnp.nan])), 0).sum()


SOLVES = {
    drag_from_rest: [0.0, 0.0],
    guarded_rate: [0.0, 0.5],
    rejected_step: [2.0, 0.5],
    padded_ensemble: [2.0, 0.5],
}
each_solve = pytest.mark.parametrize("loss", SOLVES, ids=lambda loss: loss.__name__)


@each_solve
def test_diffrax_with_its_default_adjoint(loss):
    assert_repaired(loss, SOLVES[loss])


def test_the_rejected_step_does_spoil_plain_jax():
    assert np.isnan(jax.jit(jax.grad(rejected_step))(jnp.array(SOLVES[rejected_step]))).any()


@each_solve
def test_diffrax_in_forward_mode(loss):
    assert_repaired(lambda p: loss(p, adjoint=diffrax.ForwardMode()), SOLVES[loss], jax.jacfwd)


FIXED = {"stepsize_controller": diffrax.ConstantStepSize()}


def test_diffrax_with_times_to_save():
    saveat = diffrax.SaveAt(ts=jnp.array([0.25, 0.55]))
    options = {"solver": diffrax.Heun(), "saveat": saveat, **FIXED}
    assert_repaired(lambda p: guarded_rate(p, **options), [0.0, 0.5])


def test_diffrax_with_an_implicit_solver():
    solver = diffrax.ImplicitEuler(root_finder=optimistix.Newton(1e-12, 1e-12))
    assert_repaired(lambda p: guarded_rate(p, solver=solver, **FIXED), [0.0, 0.5])


def test_diffrax_with_an_event():
    def crossing(t, y, args, **_):
        return y - exprel(args[0]) / 2

    def loss(p):
        event = diffrax.Event(crossing, optimistix.Newton(1e-12, 1e-12))
        term = diffrax.ODETerm(lambda t, y, p: -y)
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.25, 1.0, p, event=event).ts[0]

    assert_repaired(loss, [0.0])


def by_function(p):
    operator = lineax.FunctionLinearOperator(lambda x: x + exprel(p) * x, jnp.ones(2))
    return lineax.linear_solve(operator, jnp.array([1.0, 2])).value.sum()


def by_root(p):
    solver = optimistix.Newton(1e-12, 1e-12)
    return optimistix.root_find(lambda y, p: y + exprel(y) - 1 - p, solver, jnp.zeros(()), p).value


@pytest.mark.parametrize(("solution", "curvature"), [(by_function, -1 / 16), (by_root, -8 / 81)])
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_second_derivatives_of_a_solution(solution, curvature, outer):
    found = jax.jit(jax.vmap(outer(jax.grad(jd.safe(solution)))))(jnp.zeros(2))
    np.testing.assert_allclose(found, curvature)


def test_diffrax_with_the_continuous_adjoint():
    assert_repaired(lambda p: guarded_rate(p, adjoint=diffrax.BacksolveAdjoint()), [0.0, 0.5])


@pytest.mark.parametrize(
    ("field", "start"),
    [
        (lambda y, t: 1 - jnp.where(y > 0, jnp.sqrt(y), 0), [-3.0, 2.0]),
        (lambda v, t: drag(t, v, None), [0.0, 0.0]),
    ],
    ids=["where", "norm"],
)
def test_odeint(field, start):
    def loss(y):
        return odeint(field, y, jnp.array([0.0, 1.0]), rtol=1e-11, atol=1e-11)[-1].sum()

    assert_repaired(loss, start)


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_a_root_of_a_guarded_residual(derivative):
    def residual(y, p):
        return (
            y**3
            + y
            - jnp.where(p > 0, jnp.sqrt(p), 0)
            - jnp.where(p == 2, 1, jnp.sin(p - 2) / (p - 2) + p - 2)
        )

    def loss(p):
        solver = optimistix.Newton(1e-12, 1e-12)
        return optimistix.root_find(residual, solver, jnp.ones(2), args=p).value.sum()

    assert_repaired(loss, [-1.0, 2.0], derivative)


def misfit(line, p):
    return jnp.where(SEEN, line[0] + line[1] * TIMES**2 * p[1] - DATA * p[0], 0)


def fit_by_hand(p):
    design = jnp.stack([jnp.ones(4), TIMES**2 * p[1]], 1)[SEEN]
    return jnp.linalg.lstsq(design, DATA[SEEN] * p[0])[0].sum()


def test_least_squares_with_missing_data():
    def loss(p):
        solver = optimistix.LevenbergMarquardt(1e-12, 1e-12)
        return optimistix.least_squares(misfit, solver, jnp.ones(2), args=p).value.sum()

    assert_repaired(loss, [1.0, 2.0], reference=fit_by_hand)


def test_a_minimum_with_missing_data():
    def loss(p):
        def objective(line, p):
            return jnp.sum(misfit(line, p) ** 2)

        solver = optimistix.BFGS(1e-12, 1e-12)
        return optimistix.minimise(objective, solver, jnp.ones(2), args=p).value.sum()

    assert_repaired(loss, [1.0, 2.0], reference=fit_by_hand)


def test_a_fixed_point_at_rest():
    def loss(p):
        def update(v, p):
            return p - jnp.linalg.norm(v) * v / 4 + v / 3

        solver = optimistix.FixedPointIteration(1e-13, 1e-13)
        return optimistix.fixed_point(update, solver, jnp.zeros(2), args=p).value.sum()

    assert_repaired(loss, [0.0, 0.0])


@pytest.mark.parametrize("solver", [lineax.LU(), lineax.CG(1e-12, 1e-12)], ids=["LU", "CG"])
def test_a_linear_operator_with_missing_data(solver):
    def loss(p):
        def apply(x):
            weights = jnp.where(SEEN, jnp.sqrt(DATA * p[0]), 0)
            weights += jnp.where(p[1] == 2, 1, jnp.expm1(p[1] - 2) / (p[1] - 2))
            return (weights + p[1]) * x + x.sum()

        operator = lineax.FunctionLinearOperator(apply, TIMES, lineax.positive_semidefinite_tag)
        return lineax.linear_solve(operator, jnp.asarray(TIMES), solver).value @ TIMES

    assert_repaired(loss, [1.0, 2.0])


def test_a_matrix_with_missing_rows():
    def loss(p):
        design = jnp.where(SEEN[:, None], jnp.stack([DATA * p[0], TIMES + p[1]], 1), 0)
        target = jnp.where(SEEN, jnp.log(DATA * p[1]), 0)
        return lineax.linear_solve(lineax.MatrixLinearOperator(design), target, lineax.QR()).value[
            0
        ]

    assert_repaired(loss, [1.0, 2.0])


@pytest.mark.parametrize("kind", ["checkpointed", "bounded"])
def test_an_equinox_loop(kind):
    def body(state):
        i, x = state
        sinc = jnp.where(x == 0, 1, jnp.sin(x) / x + x)
        return i + 1, jnp.where(x > 5, jnp.sqrt(x - 5), x) + sinc

    def loss(x):
        loop = eqx.internal.while_loop
        return loop(lambda s: s[0] < 3, body, (0, x), max_steps=8, kind=kind)[1].sum()

    assert_repaired(loss, [0.0, 9.0])


def test_a_ball_joint_at_rest():
    geom = '<geom type="box" size=".1 .2 .3" contype="0" conaffinity="0"/>'
    xml = f'<mujoco><worldbody><body><joint type="ball"/>{geom}</body></worldbody></mujoco>'
    model = mjx.put_model(mujoco.MjModel.from_xml_string(xml))

    def loss(spin):
        start = mjx.make_data(model).replace(qvel=spin)
        end, _ = jax.lax.scan(lambda data, _: (mjx.step(model, data), None), start, length=3)
        return end.qpos[1:] @ np.array([20.0, 30, 40]) + end.qvel @ np.array([0.1, 0.2, 0.3])

    # Three steps of 2 ms, and a quaternion turns by half the angle.
    expected = 0.003 * np.array([20, 30, 40]) + [0.1, 0.2, 0.3]
    np.testing.assert_allclose(jax.jit(jax.grad(jd.safe(loss)))(jnp.zeros(3)), expected, 1e-9)
