"""Poisoned rows pass through each kind of operation, and through random programs of them."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.safe.derivatives import assert_repaired
from tests.safe.layers import CONTROL, ENTRYWISE, LAYERS, MOVEMENT, PRODUCTS, REDUCTIONS, WIDTH

POISONS = [np.nan, np.inf, -np.inf]
DISCARDS = {
    "where": lambda y, keep: jnp.where(keep, y.sum(1), 0).sum(),
    "where=": lambda y, keep: jnp.sum(y, where=keep[:, None]),
    "gather": lambda y, keep: y[jnp.nonzero(keep, size=3)].sum(),
    "set": lambda y, keep: y.at[jnp.nonzero(~keep, size=2)].set(0).sum(),
}
# Those that share the weights in a way of their own.
QUICK = {"scalar", "concatenate", "cumprod", "convolution", "shared solve", "recurrence", "relu"}


def check(layers, discard, keep, poison, seed=0, fails=True):
    rng = np.random.default_rng(seed)
    w, x = rng.normal(size=(WIDTH, WIDTH)), rng.normal(size=(len(keep), WIDTH))
    x[~keep] = poison

    def network(w, x):
        for layer in layers:
            x = jnp.sin(LAYERS[layer](w, x))
        return x

    assert_repaired(
        lambda args, mask: DISCARDS[discard](network(*args), mask) ** 2,
        lambda args, _: network(args[0], args[1][keep]).sum() ** 2,
        (w, x),
        keep,
        fails=fails,
    )


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in LAYERS]
)
def test_poisoned_rows_add_nothing(name):
    keep = np.array([True, False, True, True, False])
    check([name], "where", keep, [[np.nan] * WIDTH, [np.inf, 0, -np.inf]])


CHEAP = [*ENTRYWISE, *MOVEMENT, *REDUCTIONS, *list(PRODUCTS)[:3], *list(CONTROL)[:3], "map", "relu"]


@pytest.mark.slow
@settings(max_examples=6)
@given(
    st.lists(st.sampled_from(CHEAP), min_size=2, max_size=3),
    st.sampled_from(list(DISCARDS)),
    st.permutations([True, True, True, False, False]).map(np.array),
    st.lists(st.sampled_from(POISONS), min_size=WIDTH, max_size=WIDTH),
    st.integers(0, 99),
)
def test_random_row_wise_programs(layers, discard, keep, poison, seed):
    check(layers, discard, keep, poison, seed, fails=False)
