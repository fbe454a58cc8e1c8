"""`minimize` and `bfgs` on a mesh, and inside `shard_map`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import NamedSharding, P, lax

import jaxdiff as jd
from jaxdiff.optimize import bfgs, minimize
from tests.sharding.meshes import (
    AUTO,
    EXPLICIT,
    QUICK,
    assert_same,
    is_split_like,
    jit_once,
    line,
    put,
    square,
)

# Thirteen parameters: on four devices, the last block has one true row and three of padding.
START = {"b": np.zeros(5), "w": np.zeros((4, 2))}
SPECS = {"b": P(), "w": P("i")}
TARGET = np.linspace(0.5, 2, 8).reshape(4, 2)
MINIMUM = {"b": np.full(5, TARGET.mean()), "w": TARGET}


def loss(params, target):
    w, b = params["w"], params["b"]
    return (target * jnp.cosh(w - target)).sum() + ((b - w.mean()) ** 2).sum()


def stepper(optimizer):
    def step(params, state, target):
        value, grad = jax.value_and_grad(loss)(params, target)
        updates, state = optimizer.update(
            grad, state, params, value=value, grad=grad, value_fn=loss, target=target
        )
        return optax.apply_updates(params, updates), state

    return step


def blocks(matrix):
    return [shard.data.shape for shard in matrix.addressable_shards]


def matrices(compiled):
    """The heights of all arrays with a column for each parameter, on one device."""
    return {int(rows) for rows in re.findall(r"f64\[(\d+),13\]", compiled.as_text())}


@pytest.fixture(scope="module")
def history():
    """Steps on one device. The fourth starts afresh."""
    step, runs = jit_once(stepper(bfgs())), [(START, bfgs().init(START))]
    for i in range(6):
        params, state = runs[-1]
        runs.append(step(params, state._replace(restart=state.restart | (i == 3)), TARGET))
    return jax.device_get(runs)


@pytest.mark.parametrize(
    ("mesh", "rows"),
    [
        pytest.param(lambda: line(EXPLICIT), "i", id="explicit"),
        pytest.param(lambda: square(AUTO, EXPLICIT), ("i", "j"), id="both", marks=pytest.mark.slow),
    ],
)
@pytest.mark.heavy
def test_a_split_matrix_in_an_optax_loop(mesh, rows, history):
    mesh = mesh()
    optimizer = bfgs(sharding=NamedSharding(mesh, P(rows)))
    params, target = put((START, TARGET), mesh, (SPECS, P("i")))
    first = state = optimizer.init(params)
    step = jd.jit(stepper(optimizer), compiler_options=QUICK).lower(params, state, target).compile()
    assert matrices(step) == {4}
    for i, expected in enumerate(history[1:]):
        if i == 3:
            state = state._replace(restart=put(np.True_, mesh, P()))
        params, state = step(params, state, target)
        matrix = np.asarray(state.inverse_hessian)
        assert_same((params, state._replace(inverse_hessian=matrix[:13])), expected)
        assert (matrix[:13] == matrix[:13].T).all() and not matrix[13:].any()
    assert state.resets == 1
    assert blocks(first.inverse_hessian) == blocks(state.inverse_hessian) == [(4, 13)] * 4
    assert jax.tree.all(jax.tree.map(is_split_like, (state, state.grad), (first, params)))
    assert blocks(params["w"])[0] < TARGET.shape


@pytest.mark.slow
def test_a_checkpoint_moves_between_a_whole_matrix_and_a_split_one(history):
    mesh = line(EXPLICIT)

    @jit_once
    def two_steps(params, state, target):
        split = stepper(bfgs(sharding=NamedSharding(mesh, P("i"))))(params, state, target)
        return split[1].inverse_hessian, stepper(bfgs())(*split, target)

    matrix, end = two_steps(*put((*history[1], TARGET), mesh, P()))
    assert blocks(matrix) == [(4, 13)] * 4
    assert_same(end, history[3])


@pytest.mark.parametrize(
    ("kind", "optimizer"),
    [
        (AUTO, "split"),  # The two-process test has explicit axes.
        (EXPLICIT, "lbfgs"),
    ],
)
@pytest.mark.slow
def test_minimize_with_split_parameters(kind, optimizer):
    mesh = line(kind)
    chosen = optax.lbfgs() if optimizer == "lbfgs" else bfgs(sharding=NamedSharding(mesh, P("i")))
    params, target = put((START, TARGET), mesh, (SPECS, P("i")))
    run = jit_once(lambda params, target: minimize(loss, params, args=(target,), optimizer=chosen))
    compiled = run.lower(params, target).compile()
    result = compiled(params, target)
    assert result.success
    assert_same(result.params, MINIMUM, 1e-7)
    assert jax.tree.all(jax.tree.map(is_split_like, (result.params, result.grad), (params, params)))
    if optimizer == "lbfgs":
        assert blocks(result.state[0].diff_params_memory["w"]) == [(10, 1, 2)] * 4
    else:
        assert blocks(result.state.inverse_hessian) == [(4, 13)] * 4
        assert matrices(compiled) == {4}


@pytest.mark.slow
def test_vmap_leaves_each_matrix_split():
    mesh = line(EXPLICIT)
    optimizer = bfgs(sharding=NamedSharding(mesh, P("i")))

    def solve(target):
        return minimize(local_loss, jnp.zeros(2), args=(target,), optimizer=optimizer).state

    with jax.set_mesh(mesh):
        state = jax.eval_shape(jax.vmap(solve), TARGET)
    assert state.inverse_hessian.sharding.spec == P(None, "i", None)


def per_shard(fun, out_specs=None):
    mesh = line(AUTO)
    return jax.shard_map(fun, mesh=mesh, in_specs=P("i"), out_specs=out_specs or P("i"))


def local_loss(x, target):
    return (target * jnp.cosh(x - target)).sum()


@pytest.mark.heavy
def test_each_shard_solves_its_own_problem_from_a_shared_start(capsys):
    def solve(target):
        def shifted(x):
            return local_loss(x, target + lax.axis_index("i").astype(float))

        result = minimize(shifted, jnp.zeros((1, 2)), progress=True)
        return result.params, result.success[None], result.steps[None]

    x, success, steps = jax.block_until_ready(jit_once(per_shard(solve))(TARGET))
    jax.effects_barrier()
    assert success.all() and len(set(steps.tolist())) > 1
    assert_same(x, TARGET + np.arange(4)[:, None], 1e-7)
    assert capsys.readouterr().err.count("\n") == 1  # One bar.


@pytest.mark.slow
def test_an_optax_loop_on_each_shard_takes_the_steps_of_one_device(history):
    def solve(targets):
        params = lax.pcast(jax.tree.map(jnp.asarray, START), "i", to="varying")
        carry = params, bfgs().init(params)
        end = lax.fori_loop(0, 3, lambda _, c: stepper(bfgs())(*c, targets[0]), carry)
        return jax.tree.map(lambda x: x[None], end)

    end = jit_once(per_shard(solve))(np.stack([3 * TARGET, TARGET, 2 * TARGET, TARGET / 9]))
    assert_same(jax.tree.map(lambda x: np.asarray(x)[1], end), history[3])


@pytest.mark.slow
def test_shards_share_one_problem_and_solve_separate_ones_along_another_axis():
    def solve(data):
        result = minimize(lambda x: lax.psum(((x - data) ** 2).sum(), "i"), jnp.zeros((1, 1)))
        return result.params

    run = jax.shard_map(
        solve, mesh=square(AUTO, AUTO), in_specs=P("i", "j"), out_specs=P(None, "j")
    )
    assert_same(jit_once(run)(TARGET), TARGET.mean(0, keepdims=True), 1e-8)


@pytest.mark.slow
def test_derivatives_of_split_and_of_separate_problems():
    def nearest(weight, target):
        def loss(x):
            return ((x - weight * target) ** 2).sum()

        return minimize(loss, jnp.zeros_like(target), bounds=(None, 2.0)).params

    mesh, free = line(EXPLICIT), TARGET < 1
    separate = jax.shard_map(nearest, mesh=mesh, in_specs=(P(), P("i")), out_specs=P("i"))
    with jax.set_mesh(mesh):
        args = put((np.float64(2), TARGET), mesh, (P(), P("i")))
        for solve in (nearest, separate):
            found = jit_once(jax.grad(lambda *a, f=solve: f(*a).sum(), (0, 1)))(*args)
            assert_same(found, (TARGET[free].sum(), 2.0 * free))
            assert is_split_like(found[1], args[1])


def update(params, value_fn, optimizer=None):
    optimizer = optimizer or bfgs()
    state = optimizer.init(params)
    return optimizer.update(params, state, params, value=1.0, grad=params, value_fn=value_fn)[0]


def joint(x):
    return lax.psum((x**2).sum(), "i")


def split():
    return bfgs(sharding=NamedSharding(line(AUTO), P("i")))


@pytest.mark.parametrize(
    ("body", "error", "match"),
    [
        (lambda t: minimize(joint, t), ValueError, r"joins them with psum.*inside the loss"),
        (lambda t: update(t, jax.jit(joint)), ValueError, "joins them with psum"),
        (lambda t: update(jnp.ones((1, 2)), lambda x: local_loss(x, t)), ValueError, "pcast"),
        (lambda t: update(t, jnp.sum, split()), ValueError, "from inside shard_map"),
        (lambda t: minimize(jnp.sum, t, optimizer=optax.lbfgs()), TypeError, "line searches"),
    ],
)
def test_what_shard_map_cannot_do_is_refused(body, error, match):
    with pytest.raises(error, match=match):
        jax.eval_shape(per_shard(body), TARGET)


def test_a_collective_is_refused_where_nothing_says_what_varies():
    specs = {"mesh": line(AUTO), "in_specs": P("i"), "out_specs": P("i"), "check_vma": False}
    with pytest.raises(ValueError, match="joins them with psum"):
        jax.eval_shape(jax.shard_map(lambda t: minimize(joint, t).params, **specs), TARGET)


@pytest.mark.parametrize(
    ("sharding", "error"),
    [
        (lambda: P("i"), TypeError),
        (lambda: NamedSharding(line(AUTO).abstract_mesh, P("i")), TypeError),
        (lambda: NamedSharding(line(AUTO), P()), ValueError),
        (lambda: NamedSharding(line(AUTO), P(None, "i")), ValueError),
        (lambda: NamedSharding(square(AUTO, AUTO), P("i", "j")), ValueError),
    ],
)
def test_a_sharding_that_is_not_by_rows_is_refused(sharding, error):
    with pytest.raises(error, match=r"Pass jax\.NamedSharding"):
        bfgs(sharding=sharding())


def test_parameters_off_the_mesh_are_refused(cpus):
    for place in (cpus[1], NamedSharding(line(EXPLICIT), P())):
        with pytest.raises(ValueError, match=r"params\['b'\] lies on.*Move the parameters"):
            split().init(jax.device_put(START, place))


def test_the_limit_is_for_one_device():
    sharding, size = NamedSharding(line(AUTO), P("i")), 4 * 13 * 8
    state = jax.eval_shape(bfgs(max_bytes=size, sharding=sharding).init, START)
    assert state.inverse_hessian.shape == (16, 13)
    with pytest.raises(ValueError, match=f"{size} bytes on a device"):
        bfgs(max_bytes=size - 1, sharding=sharding).init(START)
