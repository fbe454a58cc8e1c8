"""Equinox and optax, unmodified, on batches that are padded with NaN."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxdiff as jd

RNG = np.random.default_rng(0)


def assert_same_gradient(fun, reference, model):
    grads = [eqx.filter_grad(f) for f in (jd.safe(fun), reference, fun)]
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        results = eqx.filter_jit(lambda model: [grad(model) for grad in grads])(model)
    found, expected, plain = map(jax.tree.leaves, results)
    assert not all(np.isfinite(g).all() for g in plain)
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-12, equal_nan=False)


@pytest.mark.heavy
def test_an_attention_block():
    key = jax.random.key(0)
    model = eqx.nn.LayerNorm(4), eqx.nn.MultiheadAttention(2, 4, key=key)
    queries, memory = RNG.normal(size=(2, 3, 5, 4))
    # The second sequence is short and the third is absent.
    real = np.arange(5) < np.array([[5], [2], [0]])
    queries[~real], memory[2] = np.nan, np.nan

    def block(model, queries, memory):
        norm, attend = model
        return ((queries + attend(jax.vmap(norm)(queries), memory, memory)) ** 2).sum(-1)

    assert_same_gradient(
        lambda m: jnp.where(real, jax.vmap(block, (None, 0, 0))(m, queries, memory), 0).sum(),
        lambda m: sum(block(m, queries[i][real[i]], memory[i]).sum() for i in (0, 1)),
        model,
    )


@pytest.mark.parametrize("masked", ["inside", "afterwards"])
@pytest.mark.heavy
def test_a_recurrent_cell(masked):
    xs = RNG.normal(size=(2, 4, 3))
    real = np.arange(4) < np.array([[4], [2]])
    xs[~real] = np.nan

    def run(cell, xs, real):
        def step(state, row):
            new = cell(row[0], state)
            if masked == "inside":
                new = jax.tree.map(lambda a, b: jnp.where(row[1], a, b), new, state)
            return new, new[0].sum()

        return lax.scan(step, (jnp.zeros(2), jnp.zeros(2)), (xs, real))[1]

    assert_same_gradient(
        lambda cell: jnp.sum(jax.vmap(run, (None, 0, 0))(cell, xs, real), where=real),
        lambda cell: jnp.sum(jax.vmap(run, (None, 0, 0))(cell, np.nan_to_num(xs), real) * real),
        eqx.nn.LSTMCell(3, 2, key=jax.random.key(0)),
    )


LOSSES = {
    "integer labels": lambda y, t: optax.softmax_cross_entropy_with_integer_labels(y, t.argmax(1)),
    "sigmoid": lambda y, t: optax.sigmoid_binary_cross_entropy(y, t).sum(1),
    "focal": lambda y, t: optax.sigmoid_focal_loss(y, t).sum(1),
    "huber": lambda y, t: optax.huber_loss(y, t).sum(1),
    "log_cosh": lambda y, t: optax.log_cosh(y, t).sum(1),
    "cosine": optax.cosine_distance,
    "kl": lambda y, t: optax.kl_divergence(jax.nn.log_softmax(y), t),
    "triplet": lambda y, t: optax.losses.triplet_margin_loss(y, t, -t),
}


@pytest.mark.heavy
def test_optax_losses():
    x, targets = RNG.normal(size=(4, 3)), RNG.dirichlet(np.ones(3), 4)
    real = np.arange(4) != 1
    x[~real], targets[~real] = np.nan, np.nan
    assert_same_gradient(
        lambda ws: sum(f(x @ ws[name], targets).mean(where=real) for name, f in LOSSES.items()),
        lambda ws: sum(f(x[real] @ ws[name], targets[real]).mean() for name, f in LOSSES.items()),
        {name: jnp.asarray(RNG.normal(size=(3, 3))) for name in LOSSES},
    )
