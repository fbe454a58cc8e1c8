import functools
import inspect

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxdiff as jd
from tests.plan.programs import X, host, loop, slope, with_jvp, with_vjp


def listed(plan):
    return [(request.name, request.mode, request.rule) for request in plan.requests]


@jax.jit
def square(x):
    return x * x


@pytest.mark.parametrize(
    ("mode", "name"), [("grad", "reverse"), ("jvp", "forward"), ("hessian", "forward-over-reverse")]
)
def test_named_functions_and_loops(mode, name):
    @jax.checkpoint
    def block(x):
        return square(x)

    def step(x, _):
        return block(x), None

    def loss(x):
        x = lax.cond(x[0] > 0, square, jnp.cos, jnp.where(x > 0, x, 0))
        return lax.scan(step, x, length=3)[0].sum()

    plan = jd.plan(loss, mode=mode)(X)
    rules = {"square": "jit", "block": "checkpoint", "step": "scan", "loss": "function"}
    assert listed(plan) == [(function, name, rule) for function, rule in rules.items()]
    first, second, third, last = plan.requests
    assert [r.needs for r in plan.requests] == [(), (first,), (second,), (first, third)]
    assert {request.file for request in plan.requests} == {__file__}
    start = inspect.getsourcelines(loss)[1]
    assert (second.line, third.line, last.line) == (start - 7, start + 2, start)


@pytest.mark.parametrize(
    ("fun", "rule"),
    [
        (with_jvp(slope), "custom_jvp"),
        (with_vjp(slope), "custom_vjp"),
        (with_vjp(slope, jd.custom_vjp), "jaxdiff.custom_vjp"),
    ],
)
def test_a_rule_called_twice_appears_once(fun, rule):
    plan = jd.plan(lambda x: fun(x) + fun(2 * x))(X)
    assert listed(plan) == [("ruled", "reverse", rule), ("<lambda>", "reverse", "function")]
    assert plan.requests[0].file.endswith("programs.py")


def test_a_weak_type_is_not_another_way_of_calling():
    clipped = jax.jit(lambda x: jnp.where(x > 0, 0.1 * x, 0))
    plan = jd.plan(lambda x: clipped(x) + clipped(x.astype(jnp.float64)))(2.0)
    assert len(plan.requests) == 2


def test_each_way_of_calling_is_a_request():
    @functools.partial(jax.jit, static_argnums=2)
    def power(x, y, n):
        return x**n * y

    def loss(x, c):
        same = power(x, c, 2) + power(2 * x, c, 2)
        return same + power(x, c, 3) + power(c, x, 2) + power(c, c, 2) + power(x[0], c, 2)

    *calls, _ = jd.plan(loss)(X, X).requests
    assert [(request.arguments, request.mode) for request in calls] == [
        ("f64[3]*, f64[3]", "reverse"),
        ("f64[3]*, f64[3]", "reverse"),
        ("f64[3], f64[3]*", "reverse"),
        ("f64[3], f64[3]", "none"),
        ("f64[]*, f64[3]", "reverse"),
    ]


@pytest.mark.parametrize("cut", [lax.stop_gradient, jnp.floor, lambda x: (x > 0).astype(float)])
def test_calls_that_the_argument_does_not_reach_need_none(cut):
    outer = jax.jit(lambda x: square(loop(x)))
    plan = jd.plan(lambda x: x * outer(cut(x)))(X)
    assert [request.mode for request in plan.requests] == ["none"] * 3 + ["reverse"]


def test_a_hessian_differentiates_the_rule_and_a_gradient_does_not():
    @jax.jit
    def derivative(x):
        return 2 * x

    ruled = with_jvp(lambda x, t: t * derivative(x), square)
    assert listed(jd.plan(ruled)(X)) == [
        ("square", "none", "jit"),
        ("ruled", "reverse", "custom_jvp"),
    ]
    assert listed(jd.plan(ruled, mode="hessian")(X)) == [
        ("square", "none", "jit"),
        ("derivative", "forward", "jit"),
        ("ruled", "forward-over-reverse", "custom_jvp"),
    ]


def test_library_functions_appear_only_for_a_rule_or_loop():
    def loss(x):
        return jd.norm(jax.nn.relu(jnp.linalg.norm(x) * jnp.clip(x, 0, 1)))

    plan = jd.plan(loss)(X)
    assert [request.name for request in plan.requests] == ["relu", "norm", "loss"]
    assert {(r.file, r.line) for r in plan.requests[:2]} == {(__file__, plan.requests[2].line + 1)}


@pytest.mark.parametrize("wrap", [jax.jit, jd.jit, jax.checkpoint, functools.partial])
def test_a_wrapped_function_is_its_own_root(wrap):
    def loss(x):
        return square(x).sum()

    assert [request.name for request in jd.plan(wrap(loss))(X).requests] == ["square", "loss"]


def test_callable_objects_and_mapped_rules_are_found():
    class Model:
        def __call__(self, x):
            return jax.vmap(with_vjp(slope, jd.custom_vjp))(x)

    ruled, model, _ = jd.plan(lambda x: -jax.jit(Model())(x))(X).requests
    assert ruled.file.endswith("programs.py")
    assert (model.rule, model.line) == ("jit", Model.__call__.__code__.co_firstlineno)


def test_blocked_marks_the_way_to_a_blocker():
    plan = jd.plan(lambda x: square(jax.jit(host)(x)))(X)
    assert [(r.name, r.blocked) for r in plan.requests] == [
        ("host", True),
        ("square", False),
        ("<lambda>", True),
    ]
