import logging

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdiff as jd
from tests.plan.programs import MODES, X, loop


def test_pytrees_keywords_keys_and_options():
    def loss(params, name, bias, *, key, repeats, activation):
        assert name == "run"
        x = params["w"] + jax.random.normal(key, (3,))
        for _ in range(repeats):
            x = activation(x)
        return (x + loop(bias)).sum(), {"name": name}

    args = {"w": X, "step": 3, "ids": np.arange(2), "none": None}, "run", X
    kwargs = {"key": jax.random.key(0), "repeats": 2, "activation": jnp.sin}
    assert jd.plan(loss, has_aux=True)(*args, **kwargs).residual_bytes == 2 * X.nbytes
    assert len(jd.plan(loss, (0, -1), has_aux=True)(*args, **kwargs).blockers) == 1


def test_a_model_with_functions_among_its_leaves():
    model = eqx.filter_eval_shape(eqx.nn.MLP, 3, 1, 8, 2, key=jax.random.key(0))
    plan = jd.plan(lambda model, x: model(x).sum())(model, X)
    assert [request.name for request in plan.requests] == ["relu", "<lambda>"]
    assert {"argument model", "argument x"} <= {row.source for row in plan.residuals}


def test_requests_point_at_the_users_lines_not_a_packages():
    @eqx.filter_jit
    def inner(x):
        return eqx.error_if(x, x[0] < 0, "negative")

    plan = jd.plan(lambda x: -inner(x))(X)
    assert {request.file for request in plan.requests} == {__file__}
    assert plan.requests[-2].line == inner.__wrapped__.__code__.co_firstlineno


@pytest.mark.parametrize("outer", [jax.make_jaxpr, jax.grad, jax.vmap])
def test_planning_inside_a_transformation(outer):
    plans = []

    def step(w):
        plans.append(jd.plan(jax.jit(lambda x: jnp.sin(x * w)))(w))
        return w.sum()

    outer(step)(X)
    assert plans[0].blockers == []


def test_python_may_read_an_array_that_is_not_differentiated():
    plan = jd.plan(lambda x, n: jnp.sin(x[: int(n)]))(X, np.array(2))
    assert plan.residual_bytes == 16


@pytest.mark.parametrize("mode", MODES)
def test_nothing_is_run_or_compiled(mode, caplog):
    calls = []

    def loss(x):
        jax.debug.callback(calls.append, x)
        return jd.norm(jnp.sin(x) * jnp.arange(x.size, dtype=x.dtype))

    terabytes = jax.ShapeDtypeStruct((2**40,), jnp.float32)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        plan = jd.plan(loss, mode=mode)(terabytes)
    assert (plan.blockers, calls) == ([], [])
    assert "Compiling" not in caplog.text
    assert (plan.residual_bytes > 2**42) == (mode != "jvp")


@pytest.mark.parametrize(
    ("ask", "error", "text"),
    [
        (lambda: jd.plan(X), TypeError, "expected a function"),
        (lambda: jd.plan(jnp.sin, mode="vjp"), ValueError, "'grad', 'jvp' or 'hessian'"),
        (lambda: jd.plan(jnp.sin, X), TypeError, "second call"),
        (lambda: jd.plan(jnp.sin, ()), TypeError, "`argnums` must be"),
        (lambda: jd.plan(jnp.sin, 1)(X), TypeError, "has 1 positional argument"),
        (lambda: jd.plan(jnp.sin)(x=X), TypeError, "by position"),
        (lambda: jd.plan(jnp.sin, (0, -1))(X), ValueError, "repeats"),
        (lambda: jd.plan(jnp.sin)(3), TypeError, "Convert it to floats"),
        (lambda: jd.plan(jnp.argmax)(X), TypeError, "returns no float"),
        (lambda: jd.plan(lambda x: (x, "name"))(X), TypeError, "set has_aux=True"),
        (lambda: jd.plan(jnp.sin, has_aux=True)(X), TypeError, "must return a pair"),
        (lambda: jd.plan(lambda x: x if x > 0 else -x)(1.0), TypeError, "knows only shapes"),
        (lambda: jd.plan(lambda x: x + x[:2])(X), TypeError, "incompatible shapes"),
    ],
)
def test_bad_input(ask, error, text):
    with pytest.raises(error, match=text):
        ask()
