"""Poisoned rows pass through each kind of operation, and through random programs of them."""

import functools
import re

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

from tests.safe.derivatives import assert_repaired
from tests.safe.layers import (
    ENTRYWISE,
    LAYERS,
    MOVEMENT,
    PRODUCTS,
    REDUCTIONS,
    RULES,
    WIDTH,
    WRAPPERS,
)

POISONS = [np.nan, np.inf, -np.inf]
DISCARDS = {
    "where": lambda y, keep: jnp.where(keep, y.sum(1), 0).sum(),
    "where=": lambda y, keep: jnp.sum(y, where=keep[:, None]),
    "gather": lambda y, keep: y[jnp.nonzero(keep, size=3)].sum(),
    "set": lambda y, keep: y.at[jnp.nonzero(~keep, size=2)].set(0).sum(),
}
# Those that share the weights in a way of their own.
QUICK = {"scalar", "concatenate", "cumprod", "convolution", "shared solve", "recurrence", "relu"}


def network(program, wrapped):
    """A program is a layer's name, a list of programs, or a wrapper's name and a program."""
    if isinstance(program, str):
        return lambda w, x: jnp.sin(LAYERS[program](w, x))
    if isinstance(program, list):
        layers = [network(part, wrapped) for part in program]
        return lambda w, x: functools.reduce(lambda x, layer: layer(w, x), layers, x)
    name, inner = program
    if wrapped:
        return WRAPPERS[name](network(inner, wrapped))
    return network([inner, inner] if name == "scan" else inner, wrapped)


def check(program, discard, keep, poison, seed=0, fails=True):
    rng = np.random.default_rng(seed)
    w, x = rng.normal(size=(WIDTH, WIDTH)), rng.normal(size=(len(keep), WIDTH))
    x[~keep] = poison
    assert_repaired(
        lambda args, mask: DISCARDS[discard](network(program, True)(*args), mask) ** 2,
        lambda args, _: network(program, False)(args[0], args[1][keep]).sum() ** 2,
        (w, x),
        keep,
        forward="custom_vjp" not in str(program),
        fails=fails,
    )


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in LAYERS]
)
@pytest.mark.heavy
def test_poisoned_rows_add_nothing(name):
    keep = np.array([True, False, True, True, False])
    check([name], "where", keep, [[np.nan] * WIDTH, [np.inf, 0, -np.inf]])


CHEAP = st.sampled_from([*ENTRYWISE, *MOVEMENT, *REDUCTIONS, *list(PRODUCTS)[:3], *list(RULES)[:4]])


def wrapped(programs):
    return st.tuples(st.sampled_from(list(WRAPPERS)), programs)


PARTS = CHEAP | wrapped(CHEAP) | wrapped(wrapped(CHEAP))


@pytest.mark.slow
@settings(max_examples=20, phases=[Phase.generate])
@given(
    st.tuples(CHEAP, wrapped(st.lists(PARTS, min_size=1, max_size=2))).flatmap(st.permutations),
    st.sampled_from(list(DISCARDS)),
    st.permutations([True, True, True, False, False]).map(np.array),
    st.lists(st.sampled_from(POISONS), min_size=WIDTH, max_size=WIDTH),
    st.integers(0, 99),
)
def test_random_row_wise_programs(program, discard, keep, poison, seed):
    assume(not re.search("custom_.*'ref'", str(program)))  # JAX has no second derivative of that.
    check(program, discard, keep, poison, seed, fails=False)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["checkpoint", "cond", "scan", "map"])
def test_poisoned_rows_pass_through_control_flow_in_a_backward_rule(wrapper):
    keep = np.array([True, False, True, True, False])
    check(["product", ("custom_vjp", (wrapper, "product"))], "where", keep, np.nan)
