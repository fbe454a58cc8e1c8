"""Programs on which a plan that followed every path, or recursed, would never finish."""

import pickle
import sys

import jax
import jax.numpy as jnp
import pytest

import jaxdiff as jd
from tests.plan.programs import host

X = jax.ShapeDtypeStruct((4,), jnp.float32)


def tower(depth, level, bottom=lambda x: jnp.sin(x), wrap=jax.jit):
    """Each level is traced before the next, so that building it takes no deep stack."""
    f = wrap(bottom)
    for _ in range(depth):
        jax.eval_shape(f, X)
        f = wrap(level(f))
    return f


def twice(f):
    return lambda x: f(f(x))


def once(f):
    return lambda x: -f(x)


def test_exponentially_many_paths():
    plan = jd.plan(tower(40, twice))(X)
    assert (len(plan.requests), plan.blockers) == (41, [])
    assert plan.residual_bytes == 16 * 2**40
    assert [row.arrays for row in plan.residuals] == [2**40]
    assert len(str(plan).splitlines()) < 100
    assert plan.to_dot().count("->") == 40


@pytest.mark.parametrize("mode", ["grad", "jvp", "hessian"])
def test_a_blocker_on_every_path_is_listed_once(mode):
    plan = jd.plan(tower(18, twice, lambda x: host(x)), mode=mode)(X)
    assert [blocker.kind for blocker in plan.blockers] == ["callback"]


def test_residuals_that_cannot_be_summed_are_not_guessed():
    plan = jd.plan(tower(20, twice, wrap=jax.checkpoint))(X)
    assert (len(plan.requests), plan.blockers, plan.residual_bytes) == (21, [], None)
    assert "too many nested calls" in str(plan)


@pytest.mark.parametrize("mode", ["grad", "hessian"])
def test_rules_that_differentiate_exponentially_many_paths(mode):
    def ruled(f):
        g = jax.custom_jvp(lambda x: f(x))
        g.defjvp(lambda xs, ts: jax.jvp(f, xs, ts))
        return jax.jit(g)

    plan = jd.plan(tower(20, twice, wrap=ruled), mode=mode)(X)
    assert (plan.blockers, plan.residual_bytes) == ([], None)


def test_nesting_too_deep_for_jax_is_a_blocker():
    f = tower(220, once)
    with pytest.raises(RecursionError):
        jax.eval_shape(jax.grad(lambda x: f(x).sum()), X)
    plan = pickle.loads(pickle.dumps(jd.plan(f)(X)))
    assert len(plan.requests) == 221
    assert [blocker.kind for blocker in plan.blockers] == ["too_deep"]
    assert "more, in plan.requests" in str(plan)
    assert "too large to draw" in plan._repr_html_()


def test_nesting_too_deep_to_trace_is_refused():
    f = jnp.sin
    for _ in range(sys.getrecursionlimit()):
        f = once(f)
    with pytest.raises(ValueError, match="nested too deeply"):
        jd.plan(f)(X)


@pytest.mark.slow
def test_the_hessian_of_many_leaves_has_no_block_for_each_pair():
    params = [X] * 200
    plan = jd.plan(lambda p: sum(map(jnp.sin, p)), mode="hessian")(params)
    assert (plan.blockers, plan.residual_bytes) == ([], 200 * 16)
