import collections
import dataclasses
import functools
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxdiff as jd
from jaxdiff.optimize import bfgs


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


START = np.array([-1.2, 1, 0.5, -0.3])


@functools.cache
def stepper(optimizer, loss):
    """The loop that optax documents for `lbfgs`."""

    @jd.jit
    def step(params, state):
        value, grad = optax.value_and_grad_from_state(loss)(params, state=state)
        grad = optax.tree.conj(grad)
        updates, state = optimizer.update(
            grad, state, params, value=value, grad=grad, value_fn=loss
        )
        return optax.apply_updates(params, updates), state

    return step


def run(optimizer, loss, params, steps, state=None):
    params = jd.to_device(params)
    state = optimizer.init(params) if state is None else state
    for _ in range(steps):
        params, state = stepper(optimizer, loss)(params, state)
    return params, state


def textbook_update(method, h, s, y):
    """The Broyden family with Al-Baali's scalings, from an explicit inverse."""
    sy, hy = s @ y, h @ y
    b, c = s @ np.linalg.solve(h, s) / sy, y @ hy / sy
    tau, phi = (1 if method == "bfgs" else min(1, 1 / b)), 1
    if method == "ssbroyden":
        a = b * c - 1
        low = min(1, c * (1 - np.sqrt(a / (1 + a))))
        theta = max((low - 1) / a, min(1 / low, (1 - b) / b))
        sigma = 1 + a * theta
        root, phi = sigma ** (1 / (1 - len(s))), (1 - theta) / sigma
        tau = min(tau * root, sigma) if theta <= 0 else tau * min(root, 1 / theta)
    v = s / sy - hy / (y @ hy)
    return (h - np.outer(hy, hy) / (y @ hy) + phi * (y @ hy) * np.outer(v, v)) / tau + np.outer(
        s, s
    ) / sy


@pytest.mark.parametrize("method", ["bfgs", "ssbfgs", "ssbroyden"])
@pytest.mark.heavy
def test_each_update_is_the_textbook_one(method):
    x, state = run(bfgs(method), rosenbrock, START, 1)
    for _ in range(12):
        s, y = np.asarray(x - state.last_point), np.asarray(state.grad - state.last_gradient)
        expected = textbook_update(method, np.asarray(state.inverse_hessian), s, y)
        x, state = run(bfgs(method), rosenbrock, x, 1, state)
        h = np.asarray(state.inverse_hessian)
        assert_allclose(h, expected, atol=1e-9 * np.abs(expected).max())
        assert_array_equal(h, h.T)
        assert_allclose(h @ y, s, atol=1e-10)
        assert_allclose(state.last_direction, -h @ state.last_gradient, atol=1e-10)
    x, state = run(bfgs(method), rosenbrock, x, 60, state)
    assert_allclose(x, 1, atol=1e-9)
    assert_allclose(state.value, rosenbrock(x), atol=1e-25)


Pair = collections.namedtuple("Pair", ["z", "half"])


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    pair: Pair
    scalar: jax.Array
    empty: jax.Array


@pytest.mark.heavy
def test_mixed_and_complex_pytrees():
    matrix = jnp.array([[2, 1j], [0.5, 1 - 1j]], "c8")
    target = jnp.array([1 + 2j, -1j], "c8")

    def loss(p):
        layer = p["layer"]
        misfit = [
            matrix @ layer.pair.z - target,
            layer.pair.half.astype(float) - 3,
            layer.scalar + 2,
        ]
        return jd.squared_norm(misfit)

    start = {"layer": Layer(Pair(np.zeros(2, "c8"), np.ones(2, "f2")), np.float64(1), np.zeros(0))}
    params, state = run(bfgs(), loss, start, 25)
    assert_allclose(params["layer"].pair.z, np.linalg.solve(matrix, target), atol=1e-3)
    assert_allclose([*params["layer"].pair.half, params["layer"].scalar], [3, 3, -2], atol=2e-3)
    assert state.inverse_hessian.shape == (7, 7)
    assert state.inverse_hessian.dtype == np.float64
    for tree in (params, state.grad):
        assert [x.dtype for x in jax.tree.leaves(tree)] == ["c8", "f2", "f8", "f8"]


def test_a_complex_gradient_is_stored_as_jax_gives_it():
    def loss(z):
        return jd.squared_norm(z**2 - 2j)

    z, state = run(bfgs(), loss, np.array([1 + 0.2j, -3j]), 2)
    assert_allclose(state.grad, jax.grad(loss)(z))


@pytest.mark.heavy
def test_an_equinox_module_with_extra_arguments():
    model = eqx.nn.MLP(1, 1, 4, 1, jnp.tanh, key=jax.random.key(0))
    x = jnp.linspace(-1, 1, 16)[:, None]
    optimizer = bfgs()

    def loss(model, x):
        return jnp.mean((jax.vmap(model)(x) - x**2) ** 2)

    @eqx.filter_jit
    def step(model, state):
        value, grad = eqx.filter_value_and_grad(loss)(model, x)
        updates, state = optimizer.update(
            grad, state, model, value=value, grad=grad, value_fn=loss, x=x
        )
        return eqx.apply_updates(model, updates), state

    state = optimizer.init(model)
    for _ in range(100):
        model, state = step(model, state)
    assert loss(model, x) < 1e-6


def test_in_a_chain():
    optimizer = optax.chain(optax.zero_nans(), bfgs())
    assert_allclose(run(optimizer, rosenbrock, START, 70)[0], 1, atol=1e-8)


def test_a_saved_state_continues_exactly(tmp_path):
    halfway = run(bfgs(), rosenbrock, START, 7)
    np.savez(tmp_path / "saved.npz", *jax.tree.leaves(halfway))
    with np.load(tmp_path / "saved.npz") as saved:
        tree = jax.tree.structure((START, bfgs().init(START)))
        x, state = jd.to_device(jax.tree.unflatten(tree, list(saved.values())))
    resumed, unbroken = run(bfgs(), rosenbrock, x, 8, state), run(bfgs(), rosenbrock, START, 15)
    jax.tree.map(assert_array_equal, resumed, unbroken)


def test_a_state_saved_by_the_first_release_continues():
    """The file holds the run of 0.1.0 after six steps, and after four more."""

    def loss(p):
        return rosenbrock(p["x"]) + jd.squared_norm(p["z"] ** 2 - 2j)

    like = {"x": np.zeros(3), "z": np.zeros(1, complex)}
    paths, tree = jax.tree.flatten_with_path((like, bfgs().init(like)))
    with np.load(Path(__file__).with_name("bfgs_state_0_1_0.npz")) as file:
        assert len(file) == 2 * len(paths)
        saved, later = (
            jax.tree.unflatten(tree, [file[when + jax.tree_util.keystr(p)] for p, _ in paths])
            for when in ("saved", "later")
        )
    params, state = run(bfgs(), loss, saved[0], 4, jd.to_device(saved[1]))
    jax.tree.map(functools.partial(assert_allclose, rtol=1e-7), (params, state), later)
    params, _ = run(bfgs(), loss, params, 60, state)
    assert_allclose(np.hstack([params["x"], params["z"]]), [1, 1, 1, 1 + 1j], atol=1e-9)


def test_the_format_of_the_state():
    """Users' checkpoints hold these leaves, in this order."""
    state = bfgs().init({"b": np.complex64([1 + 2j, 3 + 4j]), "a": np.float32([[5, 6]])})
    leaves = [
        (jax.tree_util.keystr(p), x.dtype, x.shape) for p, x in jax.tree.leaves_with_path(state)
    ]
    assert leaves == [
        (".count", "i4", ()),
        (".resets", "i4", ()),
        (".evaluations", "i4", ()),
        (".restart", bool, ()),
        (".value", "f4", ()),
        (".grad['a']", "f4", (1, 2)),
        (".grad['b']", "c8", (2,)),
        (".inverse_hessian", "f4", (6, 6)),
        (".last_point", "f4", (6,)),
        (".last_value", "f4", ()),
        (".last_gradient", "f4", (6,)),
        (".last_direction", "f4", (6,)),
    ]
    assert_array_equal(state.last_point, [5, 6, 1, 3, 2, 4])


def test_the_state_can_be_donated():
    x = jnp.asarray(START)
    step = jd.jit(stepper(bfgs(), rosenbrock), donate_argnums=1)
    assert step(x, bfgs().init(x))[1].value < rosenbrock(x)


def test_steps_at_the_minimum_change_nothing():
    x, state = run(bfgs(), rosenbrock, np.ones(4), 5)
    assert_array_equal(x, 1)
    assert (state.resets, state.evaluations) == (0, 5)
    assert np.isfinite(state.inverse_hessian).all()


def test_a_matrix_above_the_limit_is_refused_before_any_allocation():
    with pytest.raises(ValueError, match=r"4,000,000,000,000 bytes.*optax\.lbfgs.*max_bytes="):
        bfgs().init(np.zeros(10**6, "f4"))
    with pytest.raises(ValueError, match="above the limit of 100"):
        bfgs(max_bytes=100).init(np.zeros(4))
    shapes = jax.eval_shape(bfgs(max_bytes=np.inf).init, np.zeros(10**5, "f4"))
    assert shapes.inverse_hessian.shape == (10**5, 10**5)


def update(grad, params, state_of=START):
    state = bfgs().init(state_of)
    return bfgs().update(grad, state, params, value=1.0, grad=grad, value_fn=rosenbrock)


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: bfgs("lbfgs"), ValueError, "ssbroyden"),
        (lambda: bfgs(1e-3), ValueError, "no learning rate"),
        (lambda: bfgs(max_bytes=-1), ValueError, "positive"),
        (lambda: bfgs().init({"a": 1, "b": 2.0}), TypeError, r"params\['a'\].*Write 1\.0"),
        (lambda: bfgs().init(np.arange(3)), TypeError, "no real or complex"),
        (lambda: bfgs().update(START, bfgs().init(START)), TypeError, "value_fn=loss"),
        (lambda: update(START[:2], START), ValueError, r"\(2,\).*\(4,\)"),
        (lambda: update(START, START, START[:2]), ValueError, "new state"),
    ],
)
def test_misuse(call, error, match):
    with pytest.raises(error, match=match):
        call()
