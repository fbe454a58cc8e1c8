"""Each way of discarding an entry, against a program that never computes that entry."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdiff as jd
from tests.safe.derivatives import assert_repaired

NAN, INF = np.nan, np.inf
X = np.array([0.0, 4.0, 9.0])
KEEP = np.array([False, True, True])


def kept(x):
    return jnp.sqrt(x[1:]).sum()


def as_float(mask):
    return mask.astype(float)


# Each drops the root of the first entry, which is 0. Then comes the program without it.
ROOT_DROPPED = {
    "where": (lambda x, m: jnp.where(m, jnp.sqrt(x), 0).sum(), kept),
    "where=": (lambda x, m: jnp.sum(jnp.sqrt(x), where=m), kept),
    "select": (lambda x, m: jnp.select([~m, m], [0 * x, jnp.sqrt(x)], 0.0).sum(), kept),
    "select_n": (lambda x, m: lax.select_n(2 * jnp.int32(m), 0 * x, x, jnp.sqrt(x)).sum(), kept),
    "maximum": (lambda x, m: jnp.maximum(jnp.sqrt(x), 1).sum() - 1, kept),
    "minimum": (lambda x, m: -jnp.minimum(-1, -jnp.sqrt(x)).sum() - 1, kept),
    "clip": (lambda x, m: jnp.clip(jnp.sqrt(x), 1, 5).sum() - 1, kept),
    "clamp": (lambda x, m: lax.clamp(1.0, jnp.sqrt(x), 5.0).sum() - 1, kept),
    "relu": (lambda x, m: jax.nn.relu(jnp.sqrt(x) - 1).sum() + 2, kept),
    "max": (lambda x, m: jnp.sqrt(x).max(), lambda x: jnp.sqrt(x[2])),
    "min": (lambda x, m: (-jnp.sqrt(x)).min(), lambda x: -jnp.sqrt(x[2])),
    "nansum": (lambda x, m: jnp.nansum(x / jnp.sqrt(x)), kept),
    "nanmean": (lambda x, m: 2 * jnp.nanmean(x / jnp.sqrt(x)), kept),
    "nanmax": (lambda x, m: jnp.nanmax(x / jnp.sqrt(x)), lambda x: jnp.sqrt(x[2])),
    "nanvar": (lambda x, m: jnp.nanvar(x / jnp.sqrt(x)), lambda x: jnp.sqrt(x[1:]).var()),
    "nanmedian": (lambda x, m: 2 * jnp.nanmedian(x / jnp.sqrt(x)), kept),
    "nan_to_num": (lambda x, m: jnp.nan_to_num(x / jnp.sqrt(x)).sum(), kept),
    "slice": (lambda x, m: jnp.sqrt(x)[1:].sum(), kept),
    "dynamic slice": (lambda x, m: lax.dynamic_slice(jnp.sqrt(x), [m.argmax()], [2]).sum(), kept),
    "gather": (lambda x, m: jnp.sqrt(x)[jnp.nonzero(m, size=2)].sum(), kept),
    "set": (lambda x, m: jnp.sqrt(x).at[m.argmin()].set(0).sum(), kept),
    "set many": (lambda x, m: jnp.sqrt(x).at[jnp.array([0, 0])].set(0).sum(), kept),
    "multiply": (lambda x, m: jnp.ones(3).at[:].mul(jnp.sqrt(x))[1:].sum(), kept),
    "other triangle": (
        lambda x, m: jax.scipy.linalg.solve_triangular(
            jnp.sqrt(x)[jnp.array([[1, 1], [0, 2]])], jnp.array([0.0, 1])
        )[1],
        lambda x: x[2] ** -0.5,
    ),
    "split": (lambda x, m: jnp.split(jnp.sqrt(x), [1])[1].sum(), kept),
    "sort": (lambda x, m: jnp.sort(-jnp.sqrt(x))[:2].sum(), lambda x: -kept(x)),
    "top_k": (lambda x, m: lax.top_k(jnp.sqrt(x), 2)[0].sum(), kept),
    "segment_sum": (lambda x, m: jax.ops.segment_sum(jnp.sqrt(x), jnp.int32(~m), 1)[0], kept),
    "segment_max": (
        lambda x, m: jax.ops.segment_max(jnp.sqrt(x), jnp.arange(3) // 2, 2).sum(),
        kept,
    ),
    "max pooling": (
        lambda x, m: lax.reduce_window(jnp.sqrt(x), -INF, lax.max, (2,), (1,), "VALID").sum(),
        kept,
    ),
    "mask product": (lambda x, m: (as_float(m) * jnp.sqrt(x)).sum(), kept),
    "complement": (lambda x, m: (jnp.sqrt(x) * (1 - as_float(~m))).sum(), kept),
    "scaled mask": (lambda x, m: (as_float(m) / as_float(m).sum() * jnp.sqrt(x)).sum() * 2, kept),
    "weighted mask": (lambda x, m: (as_float(m) * x * jnp.sqrt(x)).sum(), lambda x: kept(x**3)),
    "NumPy mask": (lambda x, m: (KEEP.astype(float) * jnp.sqrt(x)).sum(), kept),
    "mask in a dot": (lambda x, m: as_float(m) @ jnp.sqrt(x), kept),
    "one_hot": (lambda x, m: (jax.nn.one_hot(jnp.array([1, 2]), 3) @ jnp.sqrt(x)).sum(), kept),
    "mask into a scan": (
        lambda x, m: lax.scan(lambda s, a: (s + a[0] * a[1], None), 0.0, (as_float(m), x**0.5))[0],
        kept,
    ),
    "cond": (lambda x, m: lax.cond(m[1], lambda r: r[1:].sum(), jnp.sum, jnp.sqrt(x)), kept),
    "masked.sum": (lambda x, m: jd.masked.sum(jnp.sqrt(x), m), kept),
    "masked.mean": (lambda x, m: 2 * jd.masked.mean(jnp.sqrt(x), m), kept),
    "masked.var": (lambda x, m: jd.masked.var(jnp.sqrt(x), m), lambda x: jnp.sqrt(x[1:]).var()),
    "masked.min": (lambda x, m: jd.masked.min(jnp.sqrt(x), m), lambda x: jnp.sqrt(x[1])),
    "masked.softmax": (
        lambda x, m: jd.masked.softmax(jnp.sqrt(x), m)[1],
        lambda x: jax.nn.softmax(jnp.sqrt(x[1:]))[0],
    ),
    "masked.logsumexp": (
        lambda x, m: jd.masked.logsumexp(jnp.sqrt(x), m),
        lambda x: jax.nn.logsumexp(jnp.sqrt(x[1:])),
    ),
    "masked.take": (lambda x, m: jd.masked.take(jnp.sqrt(x), jnp.arange(3), mask=m).sum(), kept),
    "masked.compress": (lambda x, m: jd.masked.compress(jnp.sqrt(x), m).values.sum(), kept),
    "masked.segment_mean": (
        lambda x, m: 2 * jd.masked.segment_mean(jnp.sqrt(x), jnp.zeros(3, int), 1, mask=m)[0],
        kept,
    ),
    "norm(where=)": (lambda x, m: jd.norm(jnp.sqrt(x), 1, where=m), kept),
}
QUICK = {"where", "maximum", "relu", "max", "slice", "set", "mask product", "cond", "masked.min"}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in ROOT_DROPPED]
)
@pytest.mark.heavy
def test_a_discarded_singularity_adds_nothing(name):
    fun, reference = ROOT_DROPPED[name]
    # The square makes every entry's curvature depend on the others' tangents.
    assert_repaired(lambda x, m: fun(x, m) ** 2, lambda x, m: reference(x) ** 2, X, KEEP)


def carried(x):
    step = lambda h, _: (jnp.maximum(h - 1, 0), jnp.sqrt(h))  # noqa: E731
    return lax.scan(step, x + 2, length=2)[1][1]


# Each turns the first entry of (-1, 4, 9) into the constant 0, and takes the root after that.
ROOT_OF_A_CONSTANT = {
    "maximum": lambda x, data: jnp.sqrt(jnp.maximum(x, 0)),
    "relu": lambda x, data: jax.nn.relu(x) ** 0.5,
    "where": lambda x, data: jnp.sqrt(jnp.where(x > 0, x, 0)),
    "traced bound": lambda x, data: jnp.sqrt(jnp.maximum(x, data)),
    "mask product": lambda x, data: jnp.sqrt(as_float(x > 0) * x),
    "set": lambda x, data: jnp.sqrt(x.at[0].set(0)),
    "reduction": lambda x, data: jnp.sqrt(jnp.stack([x, data]).max(0)),
    "into a checkpoint": lambda x, data: jax.checkpoint(jnp.sqrt)(jnp.maximum(x, 0)),
    "out of a cond": lambda x, data: jnp.sqrt(lax.cond(x[1] > 0, jax.nn.relu, jnp.sin, x)),
    "into a scan": lambda x, data: lax.map(jnp.sqrt, jnp.maximum(x, 0)),
    "out of a scan": lambda x, data: jnp.sqrt(lax.map(jax.nn.relu, x)),
    "across steps": lambda x, data: carried(x - 1),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[] if n in ("relu", "traced bound") else pytest.mark.slow)
        for n in ROOT_OF_A_CONSTANT
    ],
)
def test_a_singularity_after_a_clip_adds_nothing_in_forward_mode_too(name):
    x, fun = np.array([-1.0, 4, 9]), ROOT_OF_A_CONSTANT[name]
    with_data = lambda x, data: fun(x, data).sum() ** 2  # noqa: E731
    assert_repaired(with_data, lambda x, data: kept(x) ** 2, x, np.zeros(3), fails=False)


def coulomb(p):
    r = jnp.linalg.norm(p[:, None] - p[None], axis=-1)
    return jnp.where(jnp.eye(len(p), dtype=bool), 0, 1 / r).sum() / 2


def padded_inside(a, xs):
    return lax.scan(lambda h, x: (jnp.where(jnp.isnan(x), h, a * h + a * x), None), 0 * a, xs)[0]


def padded_afterwards(a, xs, reverse=False):
    states = lax.scan(lambda h, x: (a * (h + x),) * 2, 0 * a, xs, reverse=reverse)[1]
    return jnp.where(jnp.isnan(xs), 0, states).sum()


def finite_scores(w, rows):
    scores = jax.vmap(lambda xs: lax.scan(lambda s, x: (s + jnp.log(w * x), None), 0 * w, xs)[0])(
        rows
    )
    return jnp.where(jnp.isfinite(scores), scores, 0).sum()


def unused_carry(a, xs):
    step = lambda c, x: ((c[0] + jnp.nan_to_num(a * x), c[1] + jnp.log(a * x)), None)  # noqa: E731
    return lax.scan(step, (0 * a, 0 * a), xs)[0][0]


def empty_row(x, mask):
    logp = jax.nn.log_softmax(jnp.where(mask, 0, -INF) + x)
    return jnp.where(mask.any(1), logp[:, 0], 0).sum()


# The function, its arguments and its gradient, worked out on paper.
CLOSED_FORMS = {
    "overflow": (
        lambda t, s: jnp.where(s > 0, jnp.exp(-s / t), 0).sum(),
        (2.0, [-5e3, 2]),
        0.5 / np.e,
    ),
    "diagonal": (coulomb, ([[0.0, 0], [3, 4]],), np.array([[3, 4], [-3, -4]]) / 125),
    "arccos": (lambda x: jnp.arccos(jnp.clip(x, -1, 1)).sum(), ([1.5, 0.6],), [0, -1.25]),
    "infinite row": (
        lambda w, x: jnp.maximum(x @ w, 0).sum(),
        ([1.0, 1], [[1, 2], [-INF, 5]]),
        [1, 2],
    ),
    "inside scan": (padded_inside, (0.5, [1, 2, NAN]), 3),
    "after scan": (padded_afterwards, (0.5, [1, 2, NAN]), 4),
    "after a reversed scan": (lambda a, xs: padded_afterwards(a, xs, True), (0.5, [NAN, 2, 1]), 4),
    "batch rows of a scan": (finite_scores, (2.0, [[1.0, 3], [0, 5]]), 1),
    "unused carry": (unused_carry, (2.0, [3.0, 0]), 3),
    "running product": (lambda a, x: jnp.cumprod(a * x)[1], (2.0, [1, 3, NAN]), 12),
    "convolution": (
        lambda k, x: jnp.convolve(x, k, "valid")[:2].sum(),
        ([1.0, 1], [1, 2, 4, NAN]),
        [6, 3],
    ),
    "empty row": (
        empty_row,
        ([[0.0, 0], [1, 2]], [[True] * 2, [False] * 2]),
        [[0.5, -0.5], [0, 0]],
    ),
}


@pytest.mark.parametrize("name", CLOSED_FORMS)
@pytest.mark.heavy
def test_closed_forms(name, device):
    fun, args, expected = CLOSED_FORMS[name]
    args = jd.to_device([np.array(a) for a in args], device)
    both = lambda *a: (jax.grad(jd.safe(fun))(*a), jax.jacfwd(jd.safe(fun))(*a))  # noqa: E731
    for found in jax.jit(both)(*args):
        np.testing.assert_allclose(found, expected, rtol=1e-12)


def test_a_large_layer_keeps_its_other_masks():
    rng = np.random.default_rng(0)
    w, x = rng.normal(size=(2, 16, 16))
    x[3] = NAN
    rows = np.arange(16) != 3
    assert_repaired(
        lambda w: jnp.where(rows, jax.nn.relu(x @ w).sum(1), 0).sum() ** 2,
        lambda w: jax.nn.relu(x[rows] @ w).sum() ** 2,
        w,
    )


# Plain JAX is right on these, in forward mode. Each has an entry that a careless mask would lose.
SOUND = {
    "subtract": lambda x: jnp.sin(jnp.maximum(x, 0).at[jnp.array([0])].subtract(3 * x[1:])),
    "clamped index": lambda x: jnp.sin(x)[jnp.array([0, 5])],
    "complex maximum": lambda x: jnp.sin(lax.complex(x, x)).max().imag,
    "clip, then mix": lambda x: jnp.cos(jnp.cumsum(jax.nn.relu(x - 1.5)) @ jnp.outer(x, x)),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_derivative_stays(name):
    fun = SOUND[name]
    found, plain = jax.jit(lambda x: [jax.jacfwd(f)(x) for f in (jd.safe(fun), fun)])(X[1:] / 4)
    np.testing.assert_allclose(found, plain, rtol=1e-14)
