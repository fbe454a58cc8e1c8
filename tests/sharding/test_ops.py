"""Every norm and masked op on split arrays. All share one program, to compile rarely."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import jaxdiff as jd
from jaxdiff import _norms, masked
from tests.sharding.meshes import (
    AUTO,
    EXPLICIT,
    assert_same,
    gathers,
    is_split_like,
    jit_once,
    line,
    put,
    square,
)

RNG = np.random.default_rng(0)
X, Y = RNG.uniform(1, 2, (2, 64, 8))
MASK = RNG.random(X.shape) < 0.7
MASK[:32, 0] = MASK[:, 1] = False  # Nothing counts on some devices, and in one whole column.
X[[3, 60], 2], MASK[[3, 60], 2] = 2, True  # Maxima that tie across devices.
X[:, 3] = 0
IDS = RNG.integers(0, 5, len(X))


def rows(*shape):
    """Indices that every device holds, with repeats."""
    return (lax.iota(int, np.prod(shape)).reshape(shape) ** 2) % len(X)


# Each takes (x, y, mask, ids), and reduces or indexes axis 0.
OPS = {
    "norm": lambda x, y, m, i: jd.norm(x, 3, axis=0, where=m),
    "squared_norm": lambda x, y, m, i: jd.squared_norm((x, y)),
    "max_abs": lambda x, y, m, i: jd.max_abs(x, axis=0),
    "normalize": lambda x, y, m, i: jd.normalize(x, np.inf, axis=0, where=m),
    "clip_norm": lambda x, y, m, i: jd.clip_norm(x, 12.0, axis=0),
    "divide": lambda x, y, m, i: jd.divide(y, x),
    "cdist": lambda x, y, m, i: jd.cdist(x.T, rows(3, len(X)).astype(float)),
    "cosine_similarity": lambda x, y, m, i: jd.cosine_similarity(x, y, axis=0),
    "angle_between": lambda x, y, m, i: jd.angle_between(lax.complex(x, x * x), y, axis=0),
    **{
        f"masked.{name}": lambda x, y, m, i, name=name: getattr(masked, name)(x, m, 0, empty=1)
        for name in ("sum", "mean", "var", "std", "max", "min", "logsumexp")
    },
    "masked.softmax": lambda x, y, m, i: masked.softmax(x, m, 0),
    "masked.log_softmax": lambda x, y, m, i: jnp.exp(masked.log_softmax(x, m, 0)),
    "masked.take": lambda x, y, m, i: masked.take(x, rows(12), mask=rows(12) > 0),
    "masked.take_along_axis": lambda x, y, m, i: masked.take_along_axis(x, rows(3, 8), 0),
    "masked.nonzero": lambda x, y, m, i: masked.nonzero(m).indices.astype(float) * (x * y).mean(),
    "masked.compress": lambda x, y, m, i: masked.compress(x, i > 2, size=24).values,
    "masked.segment_mean": lambda x, y, m, i: masked.segment_mean(x, i, 4, mask=m),
    "masked.segment_softmax": lambda x, y, m, i: masked.segment_softmax(x, i, 4, mask=m),
    "masked.apply": lambda x, y, m, i: masked.apply(jnp.log, m & (x > 0), x),
}


@jit_once
def everything(xs, y, mask, ids):
    """Each op has an `x` of its own, so that no other can lend its gradient a sharding."""
    values, pullback = jax.vjp(lambda xs: {n: OPS[n](xs[n], y, mask, ids) for n in OPS}, xs)
    return values, pullback(jax.tree.map(jnp.cos, values))[0]


@pytest.fixture(scope="module")
def expected():
    return jax.device_get(everything(dict.fromkeys(OPS, X), Y, MASK, IDS))


def test_no_op_is_left_out():
    assert set(OPS) == {*_norms.__all__, *(f"masked.{name}" for name in masked.__all__)}


@pytest.mark.parametrize(
    ("kind", "spec"),
    [
        pytest.param(AUTO, P("i", "j"), id="automatic"),
        pytest.param(EXPLICIT, P("i", "j"), id="explicit", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_split_along_the_reduced_axis_and_another(kind, spec, expected):
    mesh = square(kind, kind)
    x, *rest = put((X, Y, MASK, IDS), mesh, (spec, spec, spec, P(spec[0])))
    args = dict.fromkeys(OPS, x), *rest
    with jax.set_mesh(mesh):
        compiled = everything.lower(*args).compile()
        values, gradients = compiled(*args)
    assert_same((values, gradients), expected)
    assert [name for name in OPS if not is_split_like(gradients[name], x)] == []
    assert gathers(compiled) == []


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["automatic", "explicit"])
@pytest.mark.slow
def test_cdist_in_blocks_leaves_its_points_split(kind):
    x, y = RNG.normal(size=(200, 32)), RNG.normal(size=(700, 32))
    split = put(x, line(kind), P("i"))
    compiled = jit_once(jax.grad(lambda x, y: jd.cdist(x, y).sum())).lower(split, y).compile()
    gradient, differences = compiled(split, y), x[:, None] - y
    assert_same(gradient, (differences / np.linalg.norm(differences, axis=2)[..., None]).sum(1))
    assert is_split_like(gradient, split)
    assert gathers(compiled) == []


def test_a_few_split_indices_do_not_gather_a_split_table():
    table, ids = RNG.normal(size=(1000, 3)), np.array([999, 0, 0, 500])
    args = put((table, ids), line(AUTO), P("i"))
    step = jit_once(jax.grad(lambda table, ids: (masked.take(table, ids) ** 2).sum()))
    compiled = step.lower(*args).compile()
    assert_same(compiled(*args), 2 * table * np.bincount(ids)[:, None])
    assert "[1000,3]" not in compiled.as_text().split("ENTRY")[1]
