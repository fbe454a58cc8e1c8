"""apply against the same function on the kept rows alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jaxdiff import masked
from tests.masked.oracles import assert_close, poisoned

W = np.array([0.5, 1.5])
X = np.random.default_rng(0).uniform(2, 3, (4, 2))
MASKS = np.array([[0, 1, 0, 1], [0, 0, 0, 0], [1, 1, 1, 1], [0, 0, 1, 0]], bool)
PADDED = np.stack([poisoned(X, mask[:, None]) for mask in MASKS])


def row_loss(w, row):
    """Singular at rows of 0 and of 1, the constants that could stand in for padding."""
    return jnp.log(row @ (w * w) - (w * w).sum()) / jnp.sqrt(row[0])


def loss(w, x, mask):
    return masked.apply(lambda row: row_loss(w, row), mask, x).sum()


def ragged(w, x, mask):
    return sum((row_loss(w, x[i]) for i in np.flatnonzero(mask)), 0 * w.sum())


def derivatives(f):
    modes = jax.jacfwd, jax.jacrev
    both = (0, 1)
    return lambda *args: [
        f(*args),
        *(mode(f, both)(*args) for mode in modes),
        *(outer(inner(f), both)(*args) for outer in modes for inner in modes),
    ]


def assert_trees_close(actual, expected):
    jax.tree.map(assert_close, actual, expected)


@pytest.mark.slow
def test_every_order_and_mode_with_closed_over_parameters():
    ours = jax.jit(derivatives(loss))
    mapped = jax.jit(jax.vmap(derivatives(loss), (None, 0, 0)))(W, PADDED, MASKS)
    for i in (0, 1):
        expected = jax.jit(derivatives(lambda w, x, i=i: ragged(w, x, MASKS[i])))(W, X)
        assert_trees_close(ours(W, PADDED[i], MASKS[i]), expected)
        assert_trees_close(jax.tree.map(lambda a, i=i: a[i], mapped), expected)


def scanned(w, xs, masks):
    return jax.lax.scan(lambda c, a: (c + jax.checkpoint(loss)(w, *a), None), 0.0, (xs, masks))[0]


def vmapped(w, xs, masks):
    return jax.vmap(loss, (None, 0, 0))(w, xs, masks).sum()


def sharded(w, xs, masks):
    return jax.shard_map(
        lambda w, x, mask: jax.lax.psum(loss(w, x[0], mask[0]), "d"),
        mesh=jax.sharding.Mesh(jax.devices("cpu"), ("d",)),
        in_specs=(P(), P("d"), P("d")),
        out_specs=P(),
    )(w, xs, masks)


@pytest.mark.parametrize("batched", [scanned, vmapped, sharded])
@pytest.mark.heavy
def test_an_empty_batch_member_leaves_shared_parameters_alone(batched):
    def both(f):
        return jax.jit(lambda w, *a: (jax.grad(f)(w, *a), jax.jacrev(jax.grad(f))(w, *a)))

    ours = both(batched)
    expected = both(lambda w: sum(ragged(w, X, mask) for mask in MASKS))(W)
    assert_trees_close(ours(W, PADDED, MASKS), expected)
    assert_trees_close(ours(W, PADDED * np.nan, MASKS & False), (np.zeros(2), np.zeros((2, 2))))


def test_eager_calls():
    for x, mask in zip(PADDED, MASKS, strict=True):
        assert_trees_close(
            jax.value_and_grad(loss)(W, x, mask), jax.value_and_grad(ragged)(W, X, mask)
        )


@pytest.mark.parametrize("size", [0, 3])
def test_a_singular_parameter_is_safe_when_nothing_counts(size):
    def f(w, x, mask):
        return masked.apply(lambda v: jnp.sqrt(w) * v, mask, x).sum()

    x, mask = jnp.ones((2, size)), jnp.zeros((2, size), bool)
    assert jax.jit(jax.grad(f))(0.0, x, mask) == 0
    assert jax.jit(jax.grad(lambda w: jax.vmap(f, (None, 0, 0))(w, x, mask).sum()))(0.0) == 0


def test_a_true_singularity_stays_and_stays_put():
    x, mask = jnp.array([0.0, -1.0, 4.0]), jnp.array([True, False, True])
    gradient = jax.grad(lambda x: masked.apply(jnp.sqrt, mask, x).sum())(x)
    np.testing.assert_array_equal(gradient, [np.inf, 0, 0.25])


def test_pytrees_keys_and_fills():
    mask = np.array([False, True, True])
    keys = jax.random.split(jax.random.key(0), 3)
    batch = {"z": np.array([np.nan, 1j, 2]), "n": np.array([0, 2, 4], np.int8), "b": mask}

    def fun(item, key):
        return {
            "z": item["z"] ** 2,
            "n": 8 // item["n"],
            "u": jax.random.uniform(key, (2,)),
            "c": 1.5,
        }

    fill = {"z": 1j, "n": -1, "u": 9.0, "c": 0}
    result = jax.jit(lambda *args: masked.apply(fun, *args, fill=fill))(mask, batch, keys)
    np.testing.assert_array_equal(result["z"], [1j, -1, 4])
    np.testing.assert_array_equal(result["n"], np.array([-1, 4, 2], np.int8), strict=True)
    np.testing.assert_array_equal(result["c"], [0, 1.5, 1.5])
    np.testing.assert_array_equal(
        result["u"], [[9, 9], *(jax.random.uniform(k, (2,)) for k in keys[1:])]
    )


def test_the_rank_of_the_mask_says_what_fun_gets():
    x = jnp.array([[1.0, 2.0], [3.0, 4.0]])
    rows = jnp.array([False, True])
    assert masked.apply(jnp.sum, True, x) == 10
    np.testing.assert_array_equal(masked.apply(jnp.sum, rows, x), [0, 7])
    np.testing.assert_array_equal(masked.apply(jnp.sum, rows[:, None], x), [[0, 0], [3, 4]])


def test_a_loop_never_sees_padding():
    def halvings(v):
        return jax.lax.while_loop(
            lambda s: (s[0] > 1) & (s[1] < 99), lambda s: (s[0] / 2, s[1] + 1), (v, 0)
        )[1]

    seen = []

    def fun(v):
        steps = halvings(v)
        jax.debug.callback(lambda n: seen.append(int(n)), steps)
        return steps

    x = jnp.array([np.inf, 8.0])
    np.testing.assert_array_equal(jax.jit(lambda x: masked.apply(fun, x < 9, x))(x), [0, 3])
    jax.effects_barrier()
    assert set(seen) == {3}
