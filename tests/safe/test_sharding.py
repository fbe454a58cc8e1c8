"""`safe` on arrays that are split over four devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import jaxdiff as jd

RNG = np.random.default_rng(0)
W, ROWS = RNG.normal(size=(3, 3)), RNG.normal(size=(8, 3))
KEEP = np.arange(8) % 3 != 0
X = np.where(KEEP[:, None], ROWS, np.nan)


def scores(w, x):
    h = lax.scan(lambda h, _: (jax.nn.softplus(h @ w), None), x, length=2)[0]
    h = jnp.concatenate([h, jnp.cumsum(h, 1)], 1)[:, 1:]
    return jnp.linalg.norm(jnp.maximum(h, 0.5), axis=1) ** 2 + h.max(1)


def loss(w, x, keep):
    return jnp.where(keep, scores(w, x), 0).sum()


def per_shard(mesh, fun, out_specs):
    return jax.shard_map(fun, mesh=mesh, in_specs=(P(), P("rows"), P("rows")), out_specs=out_specs)


def around_shard_map(mesh):
    local = per_shard(mesh, lambda w, x, keep: scores(w, x), P("rows"))
    return jd.safe(lambda w, x, keep: jnp.where(keep, local(w, x, keep), 0).sum())


def across_shard_map(mesh):
    """The guard is inside, and the operation that it guards comes before."""
    local = per_shard(mesh, lambda w, y, keep: jnp.where(keep, y, 0), P("rows"))
    return jd.safe(lambda w, x, keep: local(w, scores(w, x), keep).sum())


@pytest.fixture(scope="module")
def expected():
    w, x = jax.jit(jax.grad(lambda w, x: scores(w, x[KEEP]).sum(), (0, 1)))(W, ROWS)
    return np.asarray(w), np.asarray(x)


@pytest.mark.parametrize(
    ("axis_type", "make"),
    [
        (AxisType.Auto, lambda mesh: jd.safe(loss)),
        (AxisType.Explicit, lambda mesh: jd.safe(loss)),
        (
            AxisType.Auto,
            lambda m: per_shard(m, lambda *a: lax.psum(jd.safe(loss)(*a), "rows"), P()),
        ),
        (AxisType.Explicit, around_shard_map),
        (AxisType.Explicit, across_shard_map),
    ],
    ids=["automatic", "explicit", "inside shard_map", "around shard_map", "across shard_map"],
)
@pytest.mark.heavy
def test_gradients_are_those_of_one_device_and_stay_split(axis_type, make, cpus, expected):
    mesh = jax.make_mesh((4,), ("rows",), (axis_type,), devices=cpus)
    split = NamedSharding(mesh, P("rows"))
    args = jax.device_put(W, NamedSharding(mesh, P())), *jax.device_put((X, KEEP), split)
    with jax.set_mesh(mesh):
        compiled = jax.jit(jax.grad(make(mesh), (0, 1))).lower(*args).compile()
        found = compiled(*args)
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-12)
    assert found[1].sharding.is_equivalent_to(split, 2)
    assert "all-gather" not in compiled.as_text()


def test_a_sum_over_devices_is_active_if_any_term_is(cpus):
    mesh = jax.make_mesh((4,), ("rows",), (AxisType.Auto,), devices=cpus)
    local = jd.safe(lambda x: jnp.sin(lax.psum(jnp.maximum(x, 0), "rows")).sum())
    total = jax.shard_map(local, mesh=mesh, in_specs=P("rows"), out_specs=P())
    found = jax.jit(jax.grad(total))(np.array([-1.0, 1, 2, -3]))
    np.testing.assert_allclose(found, np.cos(3) * np.array([0, 1, 1, 0]))


@pytest.mark.parametrize("kind", ["cond", "while_loop"])
def test_devices_that_part_ways_do_not_wait_for_each_other(kind):
    def local(a, w):
        if kind == "cond":
            return jax.lax.cond(a[0] > 0, lambda: jnp.maximum(a, jnp.exp(w) - 2), lambda: a * a)
        return jax.lax.while_loop(
            lambda c: c.sum() < 9, lambda c: jnp.maximum(c + 1, jnp.sin(w)), a
        )

    mesh = jax.make_mesh(
        (2,), ("i",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )
    mapped = jax.shard_map(local, mesh=mesh, in_specs=(jax.P("i"), jax.P()), out_specs=jax.P("i"))
    loss = jd.safe(lambda w: mapped(np.array([-1.5, 0.5, 2, 3]), w).sum())
    slopes = [0, np.exp(2)] if kind == "cond" else [np.cos(1), 0]
    np.testing.assert_allclose(jax.jit(jax.jacfwd(loss))(np.array([1.0, 2.0])), slopes)
