"""Formulas whose parts lie on both sides of a loop, a branch or a checkpoint."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import relu

import jaxdiff as jd

X = np.array([0.0, -0.7, 0.4])
WITHIN = {
    "checkpoint": jax.checkpoint,
    "cond": lambda f: lambda x: lax.cond(x[0] < 5, f, jnp.sin, x),
    "rows": lambda f: lambda x: lax.map(f, x),
    "carry": lambda f: lambda x: lax.fori_loop(0, 2, lambda _, c: c + f(x) / 2, jnp.zeros_like(x)),
}


def in_a_while_loop(f):
    def turn(state):
        return state[0] + 1, state[1] + f(state[2]) / 2, state[2]

    return lambda x: lax.while_loop(lambda state: state[0] < 2, turn, (0, 0 * x, x))[1]


def ramp(x):
    return jnp.maximum(x, 0)


def tail(x):
    return jnp.log1p(jnp.exp(-abs(x)))


# Each is softplus.
SPLITS = {
    "the maximum": lambda w, x: w(ramp)(x) + tail(x),
    "a negated operand": lambda w, x: ramp(x) + w(tail)(-x),
    "both, rescaled": lambda w, x: w(relu)(2 * x) / 2 + w(lambda y: tail(1 - y))(x + 1),
    "nested": lambda w, x: w(jax.checkpoint(tail))(x) + w(relu)(-x) + x,
    "reversed": lambda w, x: w(ramp)(x) + tail((-x)[::-1])[::-1],
}


def slopes(fun):
    slope = jax.grad(jd.safe(lambda x: fun(x).sum()))
    return jax.jit(lambda x: (slope(x), jax.jacfwd(slope)(x)))(X)


@pytest.mark.parametrize("within", WITHIN)
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.heavy
def test_kinks_cancel(split, within):
    gradient, hessian = slopes(lambda x: SPLITS[split](WITHIN[within], x))
    p = 1 / (1 + np.exp(-X))
    np.testing.assert_allclose(gradient, p)
    np.testing.assert_allclose(hessian, np.diag(p * (1 - p)), atol=1e-14)


def test_two_kinks_that_leave_together_take_the_side_of_a_third():
    pair = jax.checkpoint(lambda y: (tail(y), tail(-y)))
    gradient, _ = slopes(lambda x: sum(pair(-x)) / 2 + ramp(x))
    np.testing.assert_allclose(gradient, 1 / (1 + np.exp(-X)))


@pytest.mark.parametrize("within", WITHIN)
def test_a_lone_kink_keeps_the_slope_that_jax_gives_it(within):
    assert slopes(WITHIN[within](relu))[0].tolist() == [0, 0, 1]


@pytest.mark.parametrize("within", WITHIN)
@pytest.mark.heavy
def test_a_pole_that_a_later_factor_removes_is_not_left_flat(within):
    pole = WITHIN[within](lambda x: jnp.where(x == 0, 0, 1 / x))
    gradient, _ = slopes(lambda x: x * x * pole(x))
    np.testing.assert_allclose(gradient[1:], 1)
    assert np.isnan(gradient[0]) or gradient[0] == pytest.approx(1)


def gradient(fun, x=X, mode=jax.jacrev):
    return jax.jit(mode(jd.safe(lambda x: fun(x).sum())))(x)


def assert_right_or_nan(found, expected):
    """Only the first entry is at the point."""
    np.testing.assert_allclose(found[1:], expected[1:], atol=1e-12)
    assert np.isnan(found[0]) or found[0] == pytest.approx(expected[0])


# Each is x, though JAX has another slope at 0.
CANCELLING = {
    "a sum of jumps": lambda w, x: (
        w(lambda y: jnp.where(y > 0, 1 + y, 0))(x)
        + jnp.where(x < 0, 1 + x, (x == 0).astype(float))
        - 1
    ),
    "a sign and a size": lambda w, x: w(jnp.sign)(x) * abs(x),
    "a hole": lambda w, x: w(lambda y: jnp.where(y == 0, 0.0, 1))(x) * x,
    "a direction": lambda w, x: w(lambda y: jnp.where(y == 0, 0, y / abs(y)))(x) * abs(x),
    "a pole": lambda w, x: w(lambda y: jnp.where(y == 0, 0, 1 / y))(x) * x * x,
    "a sign that passes through": lambda w, x: w(jnp.positive)(jnp.sign(x)) * abs(x),
    "a kink of a result": lambda w, x: relu(x) - relu(w(jnp.negative)(x)),
    "a kink of a sinh": lambda w, x: relu(x) - jnp.arcsinh(w(lambda y: relu(-jnp.sinh(y)))(x)),
    "a kink of a cubic": lambda w, x: 2 * ramp(x) - w(lambda y: abs(2 * y + y**3))(x) / (2 + x * x),
    "two arrays": lambda w, x: (
        jnp.maximum(x, -2 * x) + w(lambda y: jnp.where(-2 * y < y, -2 * y, y))(x) + 2 * x
    ),
}


@pytest.mark.parametrize(
    "name, within", list(zip(CANCELLING, itertools.cycle(["rows", "carry", "checkpoint", "cond"])))
)
@pytest.mark.heavy
def test_switches_that_cancel_leave_no_wrong_slope(name, within):
    assert_right_or_nan(gradient(lambda x: CANCELLING[name](WITHIN[within], x)), np.ones(3))


@pytest.mark.parametrize("name", ["a pole", "a sign that passes through", "a kink of a cubic"])
@pytest.mark.heavy
def test_nor_do_those_in_a_while_loop(name):
    (found,) = gradient(lambda x: CANCELLING[name](in_a_while_loop, x), X[:1], jax.jacfwd)
    assert np.isnan(found) or found == pytest.approx(1)
    away = gradient(lambda x: CANCELLING[name](in_a_while_loop, x), X[1:], jax.jacfwd)
    np.testing.assert_allclose(away, 1)


def test_one_wrong_slope_is_found_among_many_in_single_precision():
    x = np.linspace(0, 3, 10_000, dtype="float32")
    assert_right_or_nan(gradient(lambda x: lax.map(jnp.sign, x) * abs(x), x), np.ones(len(x)))


@pytest.mark.heavy
@pytest.mark.parametrize(
    "after, slope",
    [
        (lambda y: (y - 0.001) ** 2, lambda x: 2 * (x - 0.001)),
        (lambda y: jnp.sin(200 * y + 1), lambda x: 200 * np.cos(200 * x + 1)),
        (lambda y: y + jnp.where(y > X[1], 1.0, 0), np.ones_like),
    ],
    ids=["near a minimum", "steep", "beside a true jump"],
)
def test_what_follows_hides_no_wrong_slope(after, slope):
    assert_right_or_nan(gradient(lambda x: after(lax.map(jnp.sign, x) * abs(x)), X), slope(X))


@pytest.mark.heavy
def test_a_right_slope_stays_where_only_the_curvature_would_be_wrong():
    slope, hessian = slopes(lambda x: lax.map(relu, x) ** 2 + jnp.arcsinh(relu(-jnp.sinh(x))) ** 2)
    np.testing.assert_allclose(slope, 2 * X)
    assert_right_or_nan(np.diag(hessian), np.full(3, 2))


@pytest.mark.parametrize(
    "fun",
    [
        lambda x: lax.map(jnp.sign, x) * x + relu(x),
        lambda x: lax.map(lambda y: relu(y + y**3), x) + 3 * abs(x),
        lambda x: lax.map(lambda y: jnp.where(y == 0, 0, jnp.exp(y)), x) + x,
    ],
    ids=["kink", "two kinks", "mask"],
)
@pytest.mark.heavy
def test_switches_that_do_not_cancel_keep_the_slopes_that_jax_gives_them(fun):
    x = np.tile(X, 3000).astype("float32")
    np.testing.assert_allclose(gradient(fun, x), jax.jit(jax.grad(lambda x: fun(x).sum()))(x), 1e-6)


def test_switches_of_data_change_no_slope():
    def loss(w, x):
        return (w * lax.map(jnp.sign, x) * abs(x) + jnp.where(x != 0, w, 0)).sum()

    found = jax.jit(jax.grad(jd.safe(loss)))(np.zeros(3), X)
    np.testing.assert_allclose(found, X + (X != 0))


def test_an_ordinary_recurrence_is_not_tested_at_run_time():
    def loss(w, xs, mask):
        def step(h, row):
            h = jnp.where(row[1] > 0, relu(h @ w + row[0]), h)
            return h, jnp.clip(h, 0, 6)

        return (relu(lax.scan(step, 0 * xs[0], (xs, mask))[1]) * jnp.where(mask > 0, 1.0, 0)).sum()

    args = np.eye(2), np.array([[0.0, 1], [0, -1], [0, 0]]), np.ones((3, 2))
    found = jax.make_jaxpr(jax.grad(jd.safe(loss), (0, 1)))(*args)
    assert "cond[" not in str(found)


def test_nor_is_one_that_finds_its_padding_in_what_is_differentiated():
    def loss(w, xs):
        def step(h, x):
            return (jnp.where((x != 0).any(-1, keepdims=True), relu(h @ w + x), 0),) * 2

        xs = xs @ w
        return ((xs + lax.scan(step, 0 * xs[0], xs)[1]) ** 2).sum()

    found = jax.make_jaxpr(jax.grad(jd.safe(loss)))(np.eye(2), np.zeros((3, 4, 2)))
    assert "cond[" not in str(found)


def test_a_rule_after_such_switches_has_its_effects_once():
    seen = []
    spy = jax.custom_vjp(lambda x: x)
    spy.defvjp(lambda x: (x, None), lambda _, g: (jax.debug.callback(seen.append, g), g)[1:])
    gradient(lambda x: spy(lax.map(jnp.sign, x) * x + relu(x))).block_until_ready()
    jax.effects_barrier()
    np.testing.assert_array_equal(seen, np.ones((1, 3)))


@jax.custom_vjp
def length(v):
    return jnp.linalg.norm(v)


length.defvjp(lambda v: (length(v), v), lambda v, g: (g * v / jnp.maximum(length(v), 1e-30),))


@pytest.mark.parametrize(
    "size",
    [length, lambda v: jd.norm(v, ord=1), lambda v: lax.map(jnp.linalg.norm, v[None])[0]],
    ids=["custom rule", "op", "scan"],
)
@pytest.mark.heavy
def test_a_floor_after_a_hidden_root_leaves_no_wrong_slope(size):
    def fun(v):
        return v[0] / jnp.maximum(s := size(v), 1e-30) * jnp.tanh(s)

    assert_right_or_nan(gradient(fun, np.zeros(2)), [1, 0])
