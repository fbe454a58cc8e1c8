"""Step by step, a program gives the very numbers that JAX gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdiff as jd
from jaxdiff._core.ir import Program, evaluate
from jaxdiff._explain import interpreter

VALUES = np.array([[0, -0.0, 1, -2.5], [np.nan, np.inf, -np.inf, 3], [1e-30, 3e38, 0.1, 7]], "f4")


def arithmetic(x):
    pairs = x[:, :, None, None], x[None, None]
    binary = jnp.add, jnp.subtract, jnp.multiply, jnp.divide, jnp.maximum, jnp.minimum
    tests = jnp.equal, jnp.not_equal, jnp.less, jnp.less_equal, jnp.greater, jnp.greater_equal
    unary = jnp.negative, jnp.abs, jnp.sqrt, jnp.square, jnp.floor, jnp.ceil, jnp.isfinite
    subnormal = x * np.float32(1e-10), lax.nextafter(x, x + 1)
    return [f(*pairs) for f in binary + tests], [f(x) for f in unary], x**2, subnormal


def integers_and_reductions(x):
    n, mask = x.astype(np.int32), x > 0
    logic = ~mask, mask ^ (x < 2), n & 5, ~n, n // 2, n * n, mask.astype("f4"), x.astype(bool)
    return logic, mask.any(0), mask.all(), n.sum(1), x.max(0), x.min(1), x[:0].sum(0)


def moves(x):
    far, near = np.int32(9), np.int32(1)
    return (
        (x[::-1], x[1:, ::2], x.T, x[None].squeeze(0), lax.reshape(x, (2, 6), (1, 0))),
        (jnp.concatenate([x, x], 1), jnp.split(x, [1], 1), jnp.stack([x, -x], 1), jnp.unstack(x)),
        [lax.pad(x, x[0, 2], [(1, 2, 1), (low, 1, 0)]) for low in (0, -1)],
        lax.dynamic_slice(x, (far, near), (2, 2)),
        lax.dynamic_update_slice(x, x[:2, :2], (near, far)),
        lax.select_n(np.arange(12, dtype=np.int32).reshape(3, 4) % 3, x, -x, x * x),
    )


def control_flow(x):
    def count(n):
        return lax.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1] * 2), (0 * n, x[0]))

    def step(key, row):
        key, other = jax.random.split(key)
        return key, (lax.cond(row[0] > 0, jnp.abs, jnp.negative, row), jax.random.bits(other))

    rows = [lax.scan(step, jax.random.key(0), xs, reverse=True)[1] for xs in (x, x[:0])]
    return jax.vmap(count)(np.arange(3)), rows


@pytest.mark.parametrize("fun", [arithmetic, integers_and_reductions, moves, control_flow])
@pytest.mark.heavy
def test_results_are_those_of_jax(fun):
    program = Program.of(jax.make_jaxpr(fun)(VALUES))
    results = interpreter.Interpreter(10**6).run(program, [VALUES])
    for result, expected in zip(results, evaluate(program, [jnp.asarray(VALUES)]), strict=True):
        np.testing.assert_array_equal(result, np.asarray(expected), strict=True)


@pytest.mark.parametrize(("steps", "compiles"), [(50, False), (50_000, True)])
def test_only_a_long_loop_is_compiled(compilations, steps, compiles):
    def count(x):
        return lax.while_loop(lambda x: x < steps, lambda x: x + 1, x)

    run = interpreter.runner(Program.of(jax.make_jaxpr(count)(0.0)))
    with compilations() as seen:
        assert run(np.float64(0)) == [steps]
    assert bool(seen) == compiles


def test_a_fault_beyond_the_turns_that_are_interpreted():
    def loss(w, start):
        def step(state):
            return state[0] - 1, state[1] + 1 / state[0]

        return w * lax.while_loop(lambda s: s[0] > -3, step, (start, 0.0))[1]

    assert jd.explain(loss)(1.0, np.array(20_000.0)).findings[0].iteration == (20_000,)
