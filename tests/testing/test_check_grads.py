import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxdiff as jd
from jaxdiff.testing import check_grads


def draw(shape, dtype="f8", scale=1.0):
    real, imaginary = np.random.default_rng(0).normal(size=(2, *np.atleast_1d(shape))) * scale
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def with_gradient(fun, alter, custom_vjp=jd.custom_vjp):
    """`fun`, with a rule that passes the true cotangent through `alter`."""
    f = custom_vjp(lambda x: fun(x))
    f.defvjp(lambda x: (f(x), x), lambda x, g: (alter(jax.vjp(fun, x)[1](g)[0]),))
    return f


SMOOTH = {
    "sin": jnp.sin,
    "norm": jnp.linalg.norm,
    "direction": lambda x: x / jnp.linalg.norm(x),
    "log": lambda x: jnp.log(jnp.abs(x)).sum(),
    "naive log1p": lambda x: jnp.log((1 + x) ** 2),
    "logsumexp": jax.nn.logsumexp,
    "relu": lambda x: jax.nn.relu(x).sum(),
    "max": jnp.max,
}


@pytest.mark.parametrize("name", SMOOTH)
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.slow
def test_float32_at_any_scale(name, scale):
    x = draw(5, "f4", scale)
    check_grads(SMOOTH[name], (x,))
    with pytest.raises(AssertionError, match="order 1"):
        check_grads(with_gradient(SMOOTH[name], lambda g: 1.05 * g), (x,), order=1)


@pytest.mark.parametrize("dtype", ["f2", jnp.bfloat16, "f4", "f8", "c8"])
@pytest.mark.slow
def test_each_precision(dtype):
    x = draw(4, dtype)
    check_grads(jnp.sin, (x,))
    with pytest.raises(AssertionError):
        check_grads(with_gradient(jnp.sin, lambda g: 2 * g), (x,))


@pytest.mark.parametrize("scale", [1e-6, 1])
@pytest.mark.slow
def test_a_derivative_that_is_zero_up_to_rounding(scale):
    check_grads(lambda x: jnp.sum((x / jnp.linalg.norm(x)) ** 2), (draw(20, "f4", scale),))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("factor", [0, 2, -1])
def test_a_tiny_wrong_gradient(dtype, factor):
    f = with_gradient(lambda x: 1e-7 * jnp.sin(x).sum(), lambda g: factor * g)
    with pytest.raises(AssertionError, match="order 1"):
        check_grads(f, (draw(3, dtype),))


def test_a_tiny_error_in_a_large_gradient():
    with pytest.raises(AssertionError):
        check_grads(with_gradient(jnp.sin, lambda g: g + 1e-7, jax.custom_vjp), (draw(3),))


def test_a_zero_gradient_where_the_value_barely_moves():
    with pytest.raises(AssertionError, match="finite differences give 1"):
        check_grads(with_gradient(jnp.exp, lambda g: 0 * g), (np.float32(1e-6),))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_one_wrong_entry_in_two_hundred_is_named(dtype):
    f = with_gradient(lambda x: jnp.sum(x**2 + x), lambda g: g.at[13, 7].multiply(1.02))
    with pytest.raises(AssertionError, match=r"args\[0\]\[13, 7\] is"):
        check_grads(f, (draw((20, 10), dtype),))


@pytest.mark.heavy
def test_one_wrong_entry_in_a_large_array():
    x = draw(20_000)
    check_grads(jnp.tanh, (x,), order=1)
    with pytest.raises(AssertionError, match="more entries, moved together"):
        check_grads(with_gradient(jnp.tanh, lambda g: g.at[777].multiply(1.01)), (x,), order=1)


@pytest.mark.parametrize("dtype", ["c8", "c16"])
@pytest.mark.parametrize("fun", [jnp.sin, lambda z: jnp.abs(z).sum()], ids=["holomorphic", "real"])
@pytest.mark.slow
def test_a_missing_conjugate(fun, dtype):
    check_grads(fun, (draw(3, dtype),))
    with pytest.raises(AssertionError, match="imaginary part"):
        check_grads(with_gradient(fun, jnp.conj, jax.custom_vjp), (draw(3, dtype),))


@pytest.mark.parametrize("custom_vjp", [jd.custom_vjp, jax.custom_vjp])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_rule_that_is_wrong_only_at_second_order(custom_vjp, dtype):
    f = custom_vjp(lambda x: jnp.sin(x))
    f.defvjp(lambda x: (jnp.sin(x), lax.stop_gradient(jnp.cos(x))), lambda c, g: (g * c,))
    check_grads(f, (draw(3, dtype),), order=1)
    with pytest.raises(AssertionError, match=r"-over-reverse mode, order 2.*args\[0\]"):
        check_grads(f, (draw(3, dtype),))


@pytest.mark.parametrize("misuse", [lambda g: 1, lambda g: g * g, lambda g: 1 / g, jnp.abs])
def test_a_rule_that_misuses_its_cotangent_or_tangent(misuse):
    f = jax.custom_vjp(lambda x: jnp.sum(x**2))
    f.defvjp(lambda x: (f(x), x), lambda x, g: (2 * x * misuse(g),))
    with pytest.raises(AssertionError, match="reverse mode, order 1"):
        check_grads(f, (draw(3),))
    square = jax.custom_jvp(lambda x: x**2)
    square.defjvp(lambda x, t: (x[0] ** 2, 2 * x[0] * jnp.abs(t[0])))
    with pytest.raises(AssertionError, match="forward mode, order 1"):
        check_grads(square, (0.3,))


@pytest.mark.parametrize("offset", [5, np.nan])
def test_a_rule_that_returns_another_value(offset):
    f = jax.custom_vjp(lambda x: jnp.sin(x))
    f.defvjp(lambda x: (jnp.sin(x) + offset, x), lambda x, g: (g * jnp.cos(x),))
    with pytest.raises(AssertionError, match=r"the rule gives .* but the function gives"):
        check_grads(f, (draw(3),))


def test_a_small_wrong_entry_beside_ordinary_ones():
    for dtype, small in (("f4", 1e-4), ("f8", 1e-7)):
        f = with_gradient(jnp.square, lambda g: g.at[0].set(0), jax.custom_vjp)
        with pytest.raises(AssertionError, match=r"args\[0\]\[0\]"):
            check_grads(f, (np.array([small, 1, 2], dtype),))


def test_a_coarse_result_does_not_excuse_the_others():
    f = with_gradient(jnp.sin, lambda g: 1.05 * g)
    with pytest.raises(AssertionError):
        check_grads(lambda x: (f(x), jnp.ones((), jnp.bfloat16)), (draw(3, "f4"),))


def test_a_gradient_that_only_single_precision_gets_wrong():
    f = jax.custom_vjp(lambda y: 1e25 / y)
    f.defvjp(lambda y: (f(y), y), lambda y, g: (-g * 1e25 / lax.optimization_barrier(y * y),))
    with pytest.raises(AssertionError, match="is 0, but"):
        check_grads(f, (np.float32(1e25),), order=1)


HARD = {
    "many kinks": (lambda w: jax.nn.relu(draw((64, 8), "f4") @ w).mean(), draw((8, 16)) / 3),
    "saturated": (lambda z: jax.nn.log_softmax(z)[1], [0.0, 20]),
    "log cosh": (optax.log_cosh, [1e-6, 2e-6]),
    "cancelled": (lambda x: 1 - jnp.cos(x), 1e-6),
    "tiny probability": (lambda p: -(p * jnp.log(p)).sum(), [0.27, 0.73, 4e-12]),
    "twelve decades": (lambda x: jnp.log(x).sum(), np.logspace(-6, 6, 300)),
}


@pytest.mark.parametrize("name", HARD)
@pytest.mark.slow
def test_right_rules_that_single_precision_barely_resolves(name):
    fun, x = HARD[name]
    with jax.enable_x64(False):
        check_grads(fun, (np.asarray(x, "f4"),), order=2 if np.max(np.abs(x)) < 1 else 1)


def guarded(formula, limit, width):
    def fun(x):
        inside = jnp.abs(x) <= width
        return jnp.where(inside, limit(x), formula(jnp.where(inside, 1, x)))

    return fun


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_narrow_branch_with_the_wrong_slope(dtype):
    with pytest.raises(AssertionError, match=r"is 0, but that is the slope of a branch.* give 1\."):
        check_grads(lambda x: jnp.where(abs(x) <= 1e-8, 1, jnp.exp(x)), (np.zeros((), dtype),))


@pytest.mark.parametrize(
    ("formula", "series", "order"),
    [
        (lambda x: (jnp.exp(x) - 1) / x, lambda x: 1 + x / 2 + x**2 / 6, 1),
        (lambda x: jnp.sin(x) / x, lambda x: 1 - x**2 / 6, 2),
        (lambda x: (1 - jnp.cos(x)) / x**2, lambda x: 0.5 - x**2 / 24, 2),
    ],
)
@pytest.mark.parametrize("width", [1e-6, 1e-4])
@pytest.mark.slow
def test_a_guard_needs_the_series_and_not_just_the_limit(formula, series, order, width):
    for x, match in ((0.0, f"order {order}"), (width / 5, "finite differences give")):
        with pytest.raises(AssertionError, match=match):
            check_grads(guarded(formula, lambda x: series(0 * x), width), (x,))
    check_grads(guarded(formula, series, width), (0.0,))


@pytest.mark.parametrize(
    "fun",
    [
        jnp.median,
        lambda x: jnp.clip(x, -1e-6, 1e-6),
        lambda x: jnp.sign(x) * jax.nn.relu(jnp.abs(x) - 1e-6),
        lambda x: x**3 / (x**2 + 1e-12),
        lambda x: jnp.where(jnp.abs(x) > 0.5, x, 0),
    ],
    ids=["median", "clip", "soft threshold", "smooth", "wide"],
)
@pytest.mark.slow
def test_fine_structure_is_not_taken_for_a_guard(fun):
    check_grads(fun, (draw(21, scale=1e-6),), order=1)


def test_third_order():
    def f(x):  # The Taylor polynomial of sin about x, to second order.
        at = lax.stop_gradient(x)
        return jnp.sin(at) + jnp.cos(at) * (x - at) - jnp.sin(at) * (x - at) ** 2 / 2

    check_grads(f, (0.3,))
    with pytest.raises(AssertionError, match="order 3"):
        check_grads(f, (0.3,), order=3)


@pytest.mark.parametrize(
    ("fun", "x", "match"),
    [
        (jnp.log, -1.0, "The value: the result is not finite: it is nan"),
        (jnp.linalg.norm, np.zeros(2), r"reverse mode, order 1: the gradient for args\[0\] is not"),
        (lambda x: jnp.abs(x) ** 1.5, 0.0, "order 2.*not finite"),
        (lambda x: jnp.where(x < 1, jnp.nan, x), 1.0, "right beside this point"),
    ],
)
def test_non_finite_results(fun, x, match):
    with pytest.raises(AssertionError, match=match):
        check_grads(fun, (x,))


@pytest.mark.slow
def test_pytrees_and_fixed_leaves(device):
    def f(params, index, name, key, bad):
        y = params["w"][index] * params["b"][0] + jax.random.normal(key) * len(name)
        return {"count": index, "y": y, "z": params["small"] * bad(params["small"])}

    params = {"w": draw(3), "b": [2.0], "small": draw(2, scale=1e-9), "none": np.zeros(0)}
    args = jd.to_device((params, np.array([2, 0]), "text", jax.random.key(0)), device)
    check_grads(f, (*args, jnp.sin))
    with pytest.raises(AssertionError, match=r"result\['z'\].*args\[0\]\['small'\]\[0\]"):
        check_grads(f, (*args, lax.stop_gradient))


@pytest.mark.heavy
def test_padding_that_is_not_finite():
    x = np.array([1.0, np.nan, 3, np.inf, 1e300, -2])
    check_grads(jd.masked.var, (x, np.abs(x) < 10))


def test_a_function_with_only_forward_mode():
    def power(x, step):
        return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, step(c[1]) * x), (0, x))[1]

    check_grads(power, (1.5, lambda y: y))
    with pytest.raises(AssertionError, match="forward mode, order 1"):
        check_grads(power, (1.5, lax.stop_gradient))


def test_a_function_with_no_mode():
    with pytest.raises(AssertionError, match="neither mode"):
        check_grads(lambda x: jax.pure_callback(np.sin, x, x), (np.ones(1),))


def test_an_error_in_a_rule_is_not_taken_for_an_unsupported_mode():
    with pytest.raises(ValueError, match="bwd rule"):
        check_grads(with_gradient(jnp.sin, jnp.sum), (draw(3),))


def test_python_control_flow_and_donation():
    check_grads(lambda x: x**3 if x > 0 else -x, (2.0,))
    x = jnp.asarray(draw(3))
    check_grads(jd.jit(jnp.sin, donate_argnums=0), (x,))
    assert not x.is_deleted()


def test_rtol():
    f = with_gradient(jnp.sin, lambda g: 1.001 * g)
    check_grads(f, (0.3,), rtol=1e-2)
    with pytest.raises(AssertionError):
        check_grads(f, (0.3,), rtol=1e-4)


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: check_grads(jnp.sin, jnp.ones(2)), TypeError, r"write \(x,\)"),
        (lambda: check_grads(jnp.sin, (1,)), TypeError, "Write 1.0"),
        (lambda: check_grads(jnp.argmax, (jnp.ones(2),)), TypeError, "returns no real"),
        (lambda: check_grads(jnp.sin, (1.0,), order=0), ValueError, "at least 1"),
        (lambda: check_grads(jnp.sin, (1.0,), rtol=np.nan), ValueError, "rtol"),
    ],
)
def test_misuse(call, error, match):
    with pytest.raises(error, match=match):
        call()


def test_a_patch_is_found_beside_a_far_larger_entry():
    with pytest.raises(AssertionError, match="order 1"):
        check_grads(lambda x: jnp.where(abs(x) <= 1e-8, 1, jnp.exp(x)), (np.float32([0, 20]),))
