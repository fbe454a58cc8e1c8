"""Every public function in hostile settings: x64 off, leak checks, threads, and unfit input."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdiff as jd
from tests.every_op import IDS, MASK, OPS, X, with_derivatives


def loss(x):
    return jnp.where(x > 0, jnp.sqrt(x), 0).sum()


def slope(fun, x):
    return float(jax.jit(jax.grad(fun))(x)[1])


def root_of(a):
    return jd.optimize.fixed_point(lambda x, a: (x + a / x) / 2, jnp.ones_like(a), a).value


# Each takes (-1, 4), and comes with what it must return.
TOOLS = {
    "safe": (lambda x: slope(jd.safe(loss), x), 0.25),
    "explain": (lambda x: jd.explain(loss)(x).findings[0].kind, "discarded_branch"),
    "plan": (lambda x: jd.plan(loss)(x).requests[-1].name, "loss"),
    "check_placement": (lambda x: jd.check_placement(lambda x: x * X[0, :2])(x).ok, False),
    "jit": (lambda x: float(jd.jit(loss)(jd.to_device(np.asarray(x)))), 2),
    "minimize": (lambda x: bool(jd.optimize.minimize(jd.squared_norm, x).success), True),
    "fixed_point": (lambda x: round(slope(lambda x: root_of(x[1]), x), 5), 0.25),
    "check_grads": (lambda x: jd.testing.check_grads(jnp.sin, (x,), order=1), None),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_an_op_traces_without_x64_and_leaks_nothing(name):
    with jax.enable_x64(False), jax.checking_leaks():
        results = jax.eval_shape(with_derivatives(OPS[name]), X, MASK, IDS)
    assert {x.dtype for x in jax.tree.leaves(results)} == {np.dtype("float32")}


@pytest.mark.slow
@pytest.mark.parametrize("name", TOOLS)
def test_a_tool_runs_without_x64_and_leaks_nothing(name):
    run, expected = TOOLS[name]
    with jax.enable_x64(False), jax.checking_leaks():
        assert run(jnp.array([-1.0, 4])) == expected


@pytest.mark.slow
def test_threads_get_what_one_thread_would():
    x = jnp.array([-1.0, 4], "float32")

    def traced(name):
        return str(jax.eval_shape(with_derivatives(OPS[name]), X.astype("float16"), MASK, IDS))

    with ThreadPoolExecutor(4) as pool:
        tools = list(pool.map(lambda name: TOOLS[name][0](x), [*TOOLS, *TOOLS]))
        ops = list(pool.map(traced, sorted([*OPS, *OPS])))
    assert tools == [expected for _, expected in TOOLS.values()] * 2
    assert ops[::2] == ops[1::2] and not any("float32" in types for types in ops)


@pytest.mark.parametrize("columns", [0, 2**32], ids=["empty", "huge"])
@pytest.mark.heavy
def test_ops_take_any_size_or_say_why_not(columns):
    refused = set()
    for name, op in OPS.items():
        x, mask = (jax.ShapeDtypeStruct((2, columns), dtype) for dtype in ("float32", bool))
        try:
            results = jax.eval_shape(op, x, mask, IDS)
        except (IndexError, ValueError) as error:
            assert name.split(".")[-1] in str(error) or "index" in str(error).lower(), name
            refused.add(name)
        else:
            assert all(y.dtype == "float32" for y in jax.tree.leaves(results)), name
    # Here these get a matrix that is not square, or a rank that it does not have.
    assert all(name.startswith("linalg.") for name in refused) and (columns == 0 or not refused)


def public_ops():
    for name in OPS:
        module, _, function = name.rpartition(".")
        yield name, getattr(getattr(jd, module) if module else jd, function)


@pytest.mark.parametrize("bad", ["text", jax.random.key(0), np.array(["a"])], ids=type)
def test_an_op_names_itself_when_given_no_numbers(bad):
    for name, op in public_ops():
        required = [p for p in inspect.signature(op).parameters.values() if p.default is p.empty]
        with pytest.raises(TypeError, match=name.split(".")[-1]):
            op(*[bad] * len(required))


@pytest.mark.parametrize(
    "tool", [jd.safe, jd.explain, jd.plan, jd.check_placement, jd.jit, jd.custom_vjp]
)
def test_a_tool_asks_for_a_function(tool):
    with pytest.raises(TypeError, match=r"function|callable"):
        tool(np.ones(2))


@pytest.mark.parametrize("x", [np.zeros(0), {}], ids=["no entries", "no leaves"])
def test_tools_take_empty_arguments(x):
    def total(tree):
        return sum(map(loss, jax.tree.leaves(tree)), jnp.zeros(()))

    x = jd.to_device(x)
    assert jax.tree.map(jnp.shape, jax.grad(jd.safe(total))(x)) == jax.tree.map(jnp.shape, x)
    assert jd.check_placement(total)(x).ok


def nest(wrap, depth):
    fun = jnp.sin
    for _ in range(depth):
        fun = wrap(lambda x, inner=fun: 2 * inner(x))
    return fun


@pytest.mark.parametrize(
    "tool",
    [lambda f: jax.grad(jd.safe(f)), jd.explain, jd.plan, jd.check_placement],
    ids=["safe", "explain", "plan", "check_placement"],
)
def test_calls_nested_too_deeply_are_refused(tool):
    with pytest.raises(ValueError, match="nested too deeply"):
        tool(nest(jax.jit, 1000))(jnp.ones(()))


def test_safe_takes_loops_nested_deeply():
    fun = nest(lambda f: lambda x: lax.map(f, x[None])[0], 13)
    assert jax.jit(jax.grad(jd.safe(fun)))(0.0) == 2**13
