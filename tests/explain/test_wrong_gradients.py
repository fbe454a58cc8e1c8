"""Finite gradients that are wrong get a warning at their line. Those that are meant get none."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxdiff as jd


def exprel(x):
    y = jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, 1, jnp.expm1(y) / y).sum()  # fault


def wide_guard(x):
    y = jnp.where(abs(x) < 1e-3, 1, x)
    return jnp.where(abs(x) < 1e-3, 1, jnp.log1p(y) / y).sum()  # fault


def guard_by_arithmetic(x):
    at_zero = (x == 0).astype(x.dtype)
    return (jnp.expm1(x) / (x + at_zero) + at_zero).sum()  # fault


def underflow(x):
    """Its cotangent lies below the subnormal numbers too, which a GPU keeps."""
    e = 1 + jnp.exp(x)
    return 1e-20 * jnp.mean(jnp.log(e))  # fault


def kinks(z):
    rest = jnp.log1p(jnp.exp(-abs(z)))  # fault
    return (jnp.maximum(z, 0) + rest).sum()


def scale_of_zero(b):
    return jax.nn.logsumexp(jnp.array([1.0, 0], b.dtype), b=b)  # fault


def direction_times_length(v):
    still = jnp.allclose(v, 0)
    angle = jnp.where(still, 0, jnp.linalg.norm(jnp.where(still, 1, v)))
    axis = v / (angle + jnp.where(angle == 0, 1e-6, 0).astype(v.dtype))
    return (axis * jnp.sin(angle / 2))[0]  # fault


def own_ops(v):
    return (jd.normalize(v) * jnp.tanh(jd.norm(v)))[0]  # fault


def wrong_rule(x):
    square = jax.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (x * x, x), lambda x, g: (g * x,))
    return jnp.sin(square(x)).sum()  # fault


def wrong_transpose(x):
    running = jax.custom_vjp(lambda x: jnp.cumsum(x))
    running.defvjp(lambda x: (jnp.cumsum(x), None), lambda _, g: (jnp.cumsum(g),))
    return jnp.sin(running(x)).sum()  # fault


def wrong_rule_with_a_sign(x):
    return with_rule(lambda x: jnp.sign(x) * x * x, abs)(x).sum()  # fault


def beside_a_true_kink(x):
    y = jnp.where(x[1] == 0, 1, x[1])
    return abs(x[0]) + jnp.where(x[1] == 0, 1, jnp.expm1(y) / y)  # fault


def beside_a_stop(x):
    y = jnp.where(x == 0, 1, x)
    target = lax.stop_gradient(3 * x - 2)
    return jnp.sum((jnp.where(x == 0, 1, jnp.expm1(y) / y) - target) ** 2)  # fault


def in_a_loop(x):
    def step(total, shift):
        y = x - shift
        away = jnp.where(y == 0, 1, y)
        return total + jnp.where(y == 0, 1, jnp.expm1(away) / away).sum(), None  # fault

    return lax.scan(step, jnp.zeros((), x.dtype), jnp.arange(4, dtype=x.dtype), reverse=True)[0]


WRONG = {
    exprel: ([1, 0, 2], "point_patch", {"index": (1,)}),
    wide_guard: ([1, 2, 0], "point_patch", {"index": (2,)}),
    guard_by_arithmetic: ([0], "point_patch", {}),
    underflow: ([82] * 1000, "wrong_gradient", {"operation": "log"}),
    kinks: ([2, 0], "wrong_gradient", {"index": (1,), "operation": "abs"}),
    scale_of_zero: ([0, 1], None, {}),
    direction_times_length: ([0, 0, 0], "point_patch", {"index": (0,)}),
    own_ops: ([0, 0, 0], "point_patch", {}),
    wrong_rule: ([0.02, 0.03], "wrong_gradient", {}),
    wrong_transpose: ([0.5, 0.3], "wrong_gradient", {}),
    wrong_rule_with_a_sign: ([0.5, 0.3], "wrong_gradient", {}),
    beside_a_true_kink: ([0, 0], "point_patch", {}),
    beside_a_stop: ([0, 0], "point_patch", {}),
    in_a_loop: ([0.5, 1], "point_patch", {"index": (1,), "iteration": (1,)}),
}


def marked_line(fun):
    lines, start = inspect.getsourcelines(fun)
    return start + next(i for i, text in enumerate(lines) if text.rstrip().endswith("# fault"))


@pytest.mark.parametrize("fun", WRONG, ids=lambda fun: fun.__name__)
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
@pytest.mark.heavy
def test_a_wrong_gradient_is_followed_to_its_line(fun, dtype):
    point, kind, fields = WRONG[fun]
    x = np.array(point, dtype)
    if fun is underflow and dtype == "float64":
        x += 620
    (finding,) = jd.explain(fun)(x).findings
    assert (finding.line, finding.severity) == (marked_line(fun), "warning")
    assert kind in (None, finding.kind) and "Along one direction" in finding.message
    assert {name: getattr(finding, name) for name in fields} == fields


def test_one_entry_among_many_that_are_right():
    x = np.random.default_rng(0).normal(size=1000).astype("float32")
    x[77] = 82
    (finding,) = jd.explain(underflow)(x).findings
    assert finding.index == (77,) and "underflows" in finding.message


def test_safe_hides_no_wrong_gradient_and_leaves_none_that_it_repairs():
    for fun in (underflow, wrong_rule, wide_guard):
        x = np.array(WRONG[fun][0], "float32")
        assert [f.line for f in jd.explain(jd.safe(fun))(x).findings] == [marked_line(fun)]
    assert jd.explain(jd.safe(exprel))(np.zeros(2)).findings == ()


def test_safe_is_advised_just_where_it_is_right():
    hints = [jd.explain(f)(np.zeros(1)).findings[0].hint for f in (exprel, wide_guard)]
    assert ["jaxdiff.safe" in hint for hint in hints] == [True, False]


def with_rule(fun, slope):
    ruled = jax.custom_jvp(lambda x: fun(x))
    ruled.defjvps(lambda t, _, x: t * slope(x))
    return ruled


def nearest(x):
    codes = jnp.array([0, 1, 3], x.dtype)
    return codes[jnp.argmin(abs(codes - x))][None]


def network(x):
    rng = np.random.default_rng(0)
    for _ in range(3):
        x = jax.nn.relu(x @ rng.normal(size=(x.shape[-1], 20)).astype(x.dtype))
    return x.mean()


MEANT = {
    "relu": (lambda x: jax.nn.relu(x).sum(), [0, 1, -1]),
    "network at zero": (network, np.eye(4, 20)),
    "kinks": (lambda x: abs(x).sum() + x.max() + jnp.clip(x, 0, 1).sum(), [0, 1, 1]),
    "stop": (lambda x: jnp.sum((x - lax.stop_gradient(2 * x)) ** 2), [1, 2]),
    "straight through": (lambda x: jnp.sum((x + lax.stop_gradient(x.round() - x)) ** 2), [1.2]),
    "rounding rule": (lambda x: with_rule(jnp.round, jnp.ones_like)(x).sum(), [1.2, 0.1]),
    "spike": (lambda x: with_rule(lambda x: (x > 0).astype(x.dtype), jnp.cos)(x).sum(), [0.4]),
    "reversal": (lambda x: jnp.sin(optax.scale_gradient(x, -1)).sum(), [1, 2]),
    "scaled reversal": (lambda x: with_rule(lambda x: x * 1.0, lambda x: -1)(x).sum(), [1]),
    "quantiser": (lambda x: with_rule(lambda x: (x * 4).round() / 4, lambda x: 1)(x).sum(), [0.3]),
    "codebook": (lambda x: with_rule(nearest, lambda x: 1)(x).sum(), [0.3]),
    "sharp step": (lambda x: (x - 1e-3 * jnp.tanh(1e3 * x)).sum(), [0]),
    "epsilon": (lambda x: (x / jnp.sqrt(x @ x + 1e-12)).sum(), [0, 0]),
    "small scale": (lambda x: (x + 1e-12 / x).sum(), [1e-6]),
    "ripple": (lambda x: jnp.sin(1e4 * x).sum(), [0.3]),
    "absorbed": (lambda x: jnp.tanh((1e9 + x) - 1e9).sum(), [0.5]),
    "staircase": (lambda x: jnp.round(1000 * x).sum(), [0.3, 0.7]),
    "symmetric": (lambda a: lax.linalg.cholesky(a, symmetrize_input=False).sum(), [[2, 1], [1, 2]]),
}


@pytest.mark.parametrize("name", MEANT)
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
@pytest.mark.heavy
def test_a_gradient_that_is_right_or_meant(name, dtype):
    fun, point = MEANT[name]
    assert jd.explain(fun)(np.array(point, dtype)).findings == ()


@pytest.mark.heavy
def test_a_slope_that_safe_refuses_is_not_called_repaired():
    def identity(x):
        return (lax.map(jnp.sign, x) * abs(x)).sum()

    x = jnp.array([0, 0.5])
    (warning,) = jd.explain(identity)(x).findings
    assert warning.severity == "warning" and "safe" not in warning.hint
    (error,) = jd.explain(jd.safe(identity))(x).findings
    assert (error.kind, error.operation, error.index) == ("singular_point", "jaxdiff.safe", (0,))
