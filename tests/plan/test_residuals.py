import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jaxdiff as jd
from jaxdiff._plan import api, residuals
from tests.plan.programs import loop, sharded, slope, with_jvp, with_vjp

W = np.linspace(0, 1, 64).reshape(8, 8)
X = np.linspace(0, 1, 32).reshape(4, 8)


def held(fun, *args):
    """The bytes of the distinct arrays in a real pullback."""
    _, pullback = jax.vjp(fun, *args)
    return sum(
        jnp.asarray(x).nbytes for x in {id(x): x for x in jax.tree.leaves(pullback)}.values()
    )


def layer(w, x):
    return jnp.sin(checkpoint_name(x @ w, "product"))


def scanned(f):
    return lambda w, x: lax.scan(lambda x, _: (f(w, x), None), x, length=5)[0]


policies = jax.checkpoint_policies
PROGRAMS = {
    "linear": lambda w, x: w.sum(),
    "plain": lambda w, x: layer(w, layer(w, x)),
    "jit": lambda w, x: jax.jit(layer)(w, jax.jit(layer)(w, x)),
    "scan": scanned(layer),
    "checkpoint": lambda w, x: jax.checkpoint(layer)(w, layer(w, x)),
    "checkpoint in scan": scanned(jax.checkpoint(layer)),
    "policy": jax.checkpoint(layer, policy=policies.save_only_these_names("product")),
    "cond": lambda w, x: lax.cond(x[0, 0] > 0, layer, lambda w, x: jnp.exp(x * w[0, 0]), w, x),
    "custom_vjp": lambda w, x: with_vjp(slope)(x @ w),
    "custom_jvp": lambda w, x: with_jvp(slope)(x @ w),
    "our rule": lambda w, x: with_vjp(slope, jd.custom_vjp)(x @ w),
    "unused": lambda w, x: (layer(w, x), jnp.exp(w))[1],
    "mask and index": lambda w, x: jnp.where(w > 0.5, w * 2.0, 0)[jnp.argmax(x, 1)],
    "complex": lambda w, x: jnp.exp(lax.complex(w, w)).real,
    "shard_map": lambda w, x: sharded(jnp.sin)(w),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_residual_bytes_are_what_vjp_holds(name):
    fun, w, x = PROGRAMS[name], jnp.asarray(W), jnp.asarray(X)
    plan = jd.plan(fun)(w, x)
    assert plan.residual_bytes == held(lambda w: fun(w, x), w)
    assert sum(row.nbytes for row in plan.residuals) == plan.residual_bytes
    assert "library code" not in [row.source for row in plan.residuals]


def test_the_table_splits_by_line_and_argument():
    @jax.jit
    def inner(x):
        return jnp.sin(x)

    def step(x, _):
        y = jnp.cos(x)
        return y, None

    def loss(params, data):
        x = inner(data @ params["w"])
        x = lax.scan(step, x, length=7)[0]
        return lax.cond(x[0, 0] > 0, jnp.negative, branch, x[:2]).sum()

    def branch(x):
        return jnp.sin(2 * x)

    plan = jd.plan(loss)({"w": W}, X)
    rows = {row.source: row.nbytes for row in plan.residuals if row.nbytes > 8}
    assert rows == {
        "y = jnp.cos(x)": 7 * X.nbytes,
        "return jnp.sin(x)": X.nbytes,
        "argument data": X.nbytes,
        "return jnp.sin(2 * x)": X.nbytes // 2,
    }
    first = plan.residuals[0]
    assert (first.file, first.line) == (__file__, inspect.getsourcelines(step)[1] + 1)


def test_other_modes_and_blocked_plans():
    assert jd.plan(layer, mode="jvp")(W, X).residual_bytes == 0
    assert jd.plan(layer, mode="hessian")(W, X).residual_bytes == 2 * X.nbytes
    blocked = jd.plan(loop)(X)
    assert (blocked.residual_bytes, blocked.residuals) == (None, ())


def test_auxiliary_outputs_keep_nothing():
    plan = jd.plan(lambda w: (w.sum(), {"name": "run", "more": jnp.sin(w)}), has_aux=True)(W)
    assert plan.residual_bytes == 0


def test_summing_over_calls_agrees_with_tracing_them(monkeypatch):
    @jax.jit
    def leaf(w, x):
        return jnp.exp(x @ w), jnp.sin(x), jnp.argmax(x)

    @jax.jit
    def middle(w, x):
        y, _, i = leaf(w, x)
        a, b, _ = leaf(w, y)
        return a * b * scanned(layer)(w, y)[i][None]

    def loss(w, x):
        leaf(w, x)
        return jnp.sum(middle(w, middle(w, x)) ** 2)

    traced = jd.plan(loss)(W, X)
    for module, limit in (api, "_MOST_WORK"), (api, "_MOST_REUSE"), (residuals, "_SMALL_CALL"):
        monkeypatch.setattr(module, limit, 0)
    monkeypatch.delattr(api, "_attempt")
    assert set(jd.plan(loss)(W, X).residuals) == set(traced.residuals)
