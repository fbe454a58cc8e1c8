"""Zeros and infinities that stay as they are nearby, and those that do not."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.nn import logsumexp, sigmoid, softmax
from jax.scipy import special, stats

import jaxdiff as jd
from jaxdiff._safe import api
from tests.safe.derivatives import assert_repaired, derivatives, direction

NAN, INF = np.nan, np.inf
X, W = np.array([0.0, 4, 9]), np.array([0.0, 2, 0.5])
THETA = np.array([0.3, 1.2, 0.7])
START, MOVES = np.array([1.0, 0, 0]), np.array([[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]])
with np.errstate(divide="ignore"):
    LOG_MOVES = np.log(MOVES)


def weighted(x, _):
    return W[1:] @ jnp.sqrt(x[1:])


def in_logs(theta, log_moves, total=lambda a: logsumexp(a, 0)):
    def advance(alpha, scale):
        return total(alpha[:, None] + log_moves) + scale * theta, None

    return logsumexp(lax.scan(advance, jnp.log(START) + theta, jnp.arange(2.0, 5))[0])


def in_probabilities(theta, _):
    alpha = START * jnp.exp(theta)
    for scale in (2, 3, 4):
        alpha = alpha @ MOVES * jnp.exp(scale * theta)
    return jnp.log(alpha.sum())


def by_matrices(theta, moves):
    alpha = jnp.log(START) + theta
    for scale in (2, 3, 4):
        alpha = jnp.log(jnp.exp(alpha) @ moves) + scale * theta
    return logsumexp(alpha)


def pairwise(a):
    return jnp.logaddexp(jnp.logaddexp(a[0], a[1]), a[2])


def between(cdf):
    return lambda t, edges: jnp.log(jnp.diff(cdf((edges - t[0]) / t[1]))) @ np.array([1.0, 2])


def beside(cdf):
    return lambda t, _: jnp.log(cdf(-t[0] / t[1])) + 2 * jnp.log(cdf(t[0] / t[1]))


def by_hand(z):
    return 1 / (1 + jnp.exp(-z))


def focal(z, y, gamma=0.5):
    p = sigmoid(z)
    return ((1 - (p * y + (1 - p) * (1 - y))) ** gamma * jax.nn.softplus(z * (1 - 2 * y))).sum()


def last(fun):
    return lambda x, _: fun(x[-1])


EDGES, FAR = np.array([-INF, 0, INF]), np.array([-2000.0, 0.5])

# A function, one that has the same values and meets no infinity, the point, and some data.
CASES = {
    "float weights": (lambda x, w: (w * jnp.sqrt(x)).sum(), weighted, X, W),
    "integer weights": (
        lambda x, w: (jnp.sqrt(x) * w.cumsum().astype(float)).sum() / 2,
        weighted,
        X,
        np.array([0, 4, -3]),
    ),
    "computed weights": (lambda x, w: (2.5 * w / w.sum() * jnp.sqrt(x)).sum(), weighted, X, W),
    "weights in a dot": (lambda x, w: jnp.sqrt(x) @ w, weighted, X, W),
    "weights in a matrix": (lambda x, w: (w @ jnp.sqrt(x)).sum(), weighted, X, np.diag(W)),
    "weights under a root": (lambda x, w: jnp.sqrt(w * w * x).sum(), weighted, X, W),
    "weights as rows": (
        lambda x, w: lax.map(lambda a: a[0] * a[1], (w, jnp.sqrt(x))).sum(),
        weighted,
        X,
        W,
    ),
    "weights into a branch": (
        lambda x, w: lax.cond(x[1] > 0, jax.checkpoint(jnp.dot), lambda a, b: a[0], x**0.5, w),
        weighted,
        X,
        W,
    ),
    "a guarded factor": (
        lambda x, w: (jnp.where(w > 0, x, 0) * jnp.sqrt(x)).sum(),
        lambda x, w: (x[1:] ** 1.5).sum(),
        X,
        W,
    ),
    "a number": (lambda x, w: weighted(x, w) + 0.0 * jnp.sqrt(x[0]), weighted, X, W),
    "xlogy": (lambda x, w: special.xlogy(w, x).sum(), lambda x, w: w[1:] @ jnp.log(x[1:]), X, W),
    "xlog1py": (
        lambda x, w: special.xlog1py(w, x - 1).sum(),
        lambda x, w: w[1:] @ jnp.log(x[1:]),
        X,
        W,
    ),
    "poisson": (
        lambda x, k: stats.poisson.logpmf(k, x).sum(),
        lambda x, k: jnp.log(x[1] * x[2]) - x.sum(),
        X,
        np.array([0.0, 1, 1]),
    ),
    "bernoulli": (
        lambda p, k: stats.bernoulli.logpmf(k, p).sum(),
        lambda p, k: jnp.log((1 - p[0]) * p[1]),
        np.array([0.0, 1]),
        np.array([0.0, 1]),
    ),
    "multinomial": (
        lambda p, k: stats.multinomial.logpmf(k, 2, p),
        lambda p, k: jnp.log(2 * p[1] * p[2]),
        np.array([0.0, 0.25, 0.75]),
        np.array([0, 1, 1]),
    ),
    "entropy": (
        lambda x, w: special.entr(w * (x + 1)).sum(),
        lambda x, w: special.entr(w[1:] * (x[1:] + 1)).sum(),
        X,
        W,
    ),
    "hidden states": (in_logs, in_probabilities, THETA, LOG_MOVES),
    "by logaddexp": (
        lambda t, a: in_logs(t, jnp.log(a), pairwise),
        in_probabilities,
        THETA,
        MOVES,
    ),
    "by matrices": (by_matrices, in_probabilities, THETA, MOVES),
    "mixture": (
        lambda x, w: logsumexp(jnp.log(w) + jnp.sqrt(x)),
        lambda x, w: jnp.log(w[1:] @ jnp.exp(jnp.sqrt(x[1:]))),
        X,
        W,
    ),
    "summed logs": (
        lambda t, a: logsumexp(logsumexp((t[None, None] + a).sum(2), 1)),
        lambda t, a: t.sum() + np.log(3),
        THETA,
        np.stack([LOG_MOVES, 0 * MOVES]),
    ),
    "temperature": (
        lambda t, m: softmax(jnp.where(m, t, -INF) / t[0])[1],
        lambda t, m: softmax(t[1:] / t[0])[0],
        THETA,
        W > 0,
    ),
    "normal bounds": (between(stats.norm.cdf), beside(stats.norm.cdf), THETA, EDGES),
    "logistic bounds": (between(sigmoid), beside(sigmoid), THETA, EDGES),
    "bounds by hand": (between(by_hand), beside(sigmoid), THETA, EDGES),
    "truncated normal": (
        lambda t, b: stats.truncnorm.logpdf(1.0, -t[0] / t[1], (b - t[0]) / t[1], t[0], t[1]),
        lambda t, b: stats.norm.logpdf(1.0, t[0], t[1]) - stats.norm.logcdf(t[0] / t[1]),
        THETA,
        np.array(INF),
    ),
    "survival": (
        lambda t, a: jnp.exp(-((a / t[0]) ** t[1])).sum() + jnp.exp(-INF * t[2]),
        lambda t, a: jnp.exp(-((2 / t[0]) ** t[1])),
        THETA,
        np.array([2, INF]),
    ),
    "sigmoid": (lambda z, _: by_hand(50 * z).sum(), last(lambda z: sigmoid(50 * z)), FAR / 50, W),
    "silu": (lambda z, _: (z / (1 + jnp.exp(-z))).sum(), last(jax.nn.silu), FAR, W),
    "sech²": (
        lambda z, _: (1 / jnp.cosh(z) ** 2).sum(),
        last(lambda z: 1 - jnp.tanh(z) ** 2),
        np.array([-2000, 400, 0.5]),
        W,
    ),
    "mish": (
        lambda z, _: (z * jnp.tanh(jnp.log(1 + jnp.exp(z)))).sum(),
        lambda z, _: z[0] + jax.nn.mish(z[1]),
        -FAR,
        W,
    ),
    "Fermi": (
        lambda t, e: (1 / (jnp.exp((e - t[0]) / t[1]) + 1)).sum(),
        lambda t, e: sigmoid((t[0] - e[1]) / t[1]),
        THETA,
        -FAR,
    ),
    "Gumbel": (
        lambda z, _: jnp.exp(-jnp.exp(-z)).sum(),
        last(lambda z: jnp.exp(-jnp.exp(-z))),
        FAR,
        W,
    ),
    "focal loss": (focal, lambda z, y: focal(z[2], y[2]), np.array([40, -800, 0.5]), START),
    "optax's focal loss": (
        lambda z, y: optax.sigmoid_focal_loss(z, y, gamma=0.5).sum(),
        lambda z, y: focal(z[2], y[2]),
        np.array([40, -800, 0.5]),
        START,
    ),
    "root of tanh": (
        lambda z, _: jnp.sqrt(1 - jnp.tanh(z) ** 2).sum(),
        last(lambda z: 1 / jnp.cosh(z)),
        np.array([40, 0.5]),
        W,
    ),
}
QUICK = {"float weights", "xlogy", "by matrices", "logistic bounds", "sigmoid", "focal loss"}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in CASES]
)
@pytest.mark.heavy
def test_what_stays_put_adds_nothing(name):
    fun, reference, x, data = CASES[name]
    assert_repaired(lambda *a: fun(*a) ** 2, lambda *a: reference(*a) ** 2, x, data, fails=False)


def assert_same(found, expected):
    for mode in expected:
        np.testing.assert_allclose(found[mode], expected[mode], 1e-9, 1e-11, False, mode)


def in_a_scan(fun):
    return lambda x, data: lax.map(lambda row: fun(x, row), data[None])[0]


# Each takes `safe` and a function, and returns the repaired function in another setting.
SETTINGS = {
    "eager": lambda safe, f: safe(f),
    "jit inside": lambda safe, f: jax.jit(safe(f)),
    "vmap": lambda safe, f: lambda x, data: jax.vmap(safe(f))(x[None], data[None])[0],
    "scan outside": lambda safe, f: in_a_scan(safe(f)),
    "scan inside": lambda safe, f: jax.jit(safe(in_a_scan(f))),
    "checkpoint": lambda safe, f: jax.jit(safe(jax.checkpoint(f))),
    "cond": lambda safe, f: jax.jit(
        safe(lambda x, data: lax.cond(x.sum() < 1e9, f, lambda x, _: x.sum(), x, data))
    ),
    "twice": lambda safe, f: jax.jit(safe(safe(f))),
}


@pytest.mark.slow
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", ["xlogy", "logistic bounds", "focal loss"])
def test_other_settings(name, setting):
    fun, reference, x, data = CASES[name]
    repaired, v, data = SETTINGS[setting](jd.safe, fun), direction(x), jnp.asarray(data)
    expected = jax.jit(lambda x: derivatives(lambda x: reference(x, data), x, v))(x)
    assert_same(derivatives(lambda x: repaired(x, data), jnp.asarray(x), v), expected)


def test_a_factor_discards_only_while_it_is_not_differentiated():
    fun = jax.jit(jd.safe(lambda w, x: w * jnp.sqrt(x) + w * jnp.exp(x)))
    assert jax.grad(fun, 1)(0.0, 0.0) == 0
    assert jax.grad(fun, 0)(0.0, 4.0) == pytest.approx(2 + np.exp(4))
    assert np.isnan(jax.grad(fun, (0, 1))(0.0, 0.0)[1])
    mixed = jax.jacfwd(jax.jit(jax.grad(fun, 1)))(0.0, 4.0)
    assert mixed == pytest.approx(0.25 + np.exp(4))


def test_weights_on_shards(cpus):
    mesh = jax.sharding.Mesh(cpus[:3], "i")
    each = jax.shard_map(jnp.multiply, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    found = jax.jit(jax.grad(jd.safe(lambda x, w: each(jnp.sqrt(x), w).sum())))(X, W)
    np.testing.assert_allclose(found, [0, 1 / 2, 1 / 12])


def test_data_in_an_inner_repair_stay_data():
    slope = jax.grad(jd.safe(CASES["float weights"][0]))
    found = jax.jit(jax.value_and_grad(jd.safe(lambda x, w: slope(x, w).sum())))(X, W)
    assert found[0] == pytest.approx(1 / 2 + 1 / 12)
    np.testing.assert_allclose(found[1], [0, -1 / 16, -1 / 216])


@pytest.mark.slow
def test_a_differentiated_argument_may_be_infinite():
    found = jax.jit(jax.grad(jd.safe(in_logs), 1))(THETA, LOG_MOVES)
    steps = 1e-6 * np.eye(9).reshape(9, 3, 3)
    values = jax.jit(jax.vmap(lambda d: in_logs(THETA, LOG_MOVES + d)))
    np.testing.assert_allclose(found.ravel(), (values(steps) - values(-steps)) / 2e-6, atol=1e-8)


# A slope of zero would be wrong for each.
LIVE = {
    "1 / (1 / x)": (lambda x: 1 / (1 / x), 0.0),
    "mixture": (lambda w: jnp.logaddexp(logsumexp(jnp.log(w) + THETA), 0.0), 0.0),
    "softplus": (lambda x: jnp.log(1 + jnp.exp(x)), 1e3),
    "its reciprocal": (lambda x: 1 / jnp.log(1 + jnp.exp(x)), 1e3),
    "its tanh, scaled": (lambda x: jnp.tanh(jnp.log1p(jnp.exp(1e3 * x)) / 1e3), 1.0),
    "a small power": (lambda x: (1 + jnp.exp(x)) ** -1e-3, 1e3),
    "a large numerator": (lambda x: jnp.exp(x - 1) / (1 + jnp.exp(x)), 710.0),
    "log of a sigmoid": (lambda x: jnp.log(by_hand(x)), -1e3),
    "log of a saturated root": (lambda x: jnp.log(jnp.sqrt(1 - sigmoid(x))), 40.0),
    "a small saturated power": (lambda x: (1 - sigmoid(x)) ** 0.01, 40.0),
    "a root of more": (lambda x: jnp.sqrt(1 - sigmoid(x + 40) + x), 0.0),
    "a root of tanh at zero": (lambda x: jnp.sqrt(jnp.tanh(x)), 0.0),
    "a root under an overflow": (lambda x: by_hand(jnp.sqrt(x) - 1e3), 0.0),
    "signed root": (lambda x: jnp.sign(x) * jnp.sqrt(abs(x)), 0.0),
    "differentiated counts": (lambda x: special.xlogy(x, x), 0.0),
    "a norm of a root, twice": (jd.safe(lambda x: jnp.linalg.norm(jnp.sqrt(x)[None])), 0.0),
}


@pytest.mark.parametrize("values", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.heavy
def test_a_pole_or_an_overflow_that_matters_stays(values):
    safe = {name: jd.safe(fun, values=values) for name, (fun, _) in LIVE.items()}

    def both(xs):
        return {n: (jax.grad(f)(xs[n]), jax.jacfwd(f)(xs[n])) for n, f in safe.items()}

    found = jax.jit(both)({name: np.float64(x) for name, (_, x) in LIVE.items()})
    if values:  # Its value at the pole is then the limit.
        np.testing.assert_array_equal(found.pop("1 / (1 / x)"), 1)
    assert [name for name, slopes in found.items() if np.isfinite(slopes).any()] == []


@pytest.mark.parametrize(
    "fun",
    [
        lambda w: jnp.exp(2 * w + jnp.log(w)),
        lambda w: 1 / (1 + jnp.exp(-jnp.log(w))),
        lambda x: jnp.exp(jnp.log(jnp.expm1(x))),
        lambda x: jnp.cbrt(x) * jnp.cbrt(x * x),
    ],
)
@pytest.mark.heavy
def test_a_pole_that_is_absorbed_leaves_its_slope(fun):
    assert jax.grad(jd.safe(fun))(0.0) == 1


def test_an_infinite_logit_keeps_its_value():
    fun = jd.safe(lambda z: (sigmoid(z) ** 1.5).sum())
    value, slope = jax.value_and_grad(fun)(np.array([-INF, 0]))
    np.testing.assert_allclose([value, *slope], [0.5**1.5, 0, 0.375 * 0.5**0.5])


def test_a_network_gets_no_marks(monkeypatch):
    def loss(p, x, mask):
        h = jax.nn.standardize(x)
        h = x + softmax(jnp.where(mask, h @ p["w"] @ h.T, -INF)) @ h
        h = jnp.tanh(jax.nn.gelu(jax.nn.standardize(h) @ p["w"] + p["b"]) @ p["w"] + p["b"])
        return jax.nn.log_softmax(h)[:, 0].sum()

    def size():
        args = {"w": MOVES, "b": MOVES}, MOVES, MOVES > 0
        return len(jax.make_jaxpr(jax.grad(jd.safe(loss)))(*args).eqns)

    marked = size()
    for name in ("mark", "absorb"):
        monkeypatch.setattr(api, name, lambda *_: None)
    assert marked == size()


def attention(x, values, mask):
    scores = jnp.where(mask, x[:, None] * x[None], -INF)
    return (softmax(scores) @ (values * x)).sum()


def variance(x, data, w):
    mean = (w * data * x).sum() / w.sum()
    return (w * (data * x - mean) ** 2).sum() / w.sum()


def entropy(x, data, mask):
    p = softmax(jnp.where(mask, x, -INF))
    return -(p * jnp.log(p)).sum()


def unmasked_attention(x, values):
    return (softmax(x[:, None] * x[None, 1:]) @ (values * x[1:])).sum()


PADDED = np.array([NAN, 2, 3])
# A function of a point, `PADDED` and a mask, and the same of the entries that count.
VALUES = {
    "float mask": (
        lambda x, data, w: (w * (x - data) ** 2).sum(),
        W,
        lambda x, data: W[1:] @ (x[1:] - data) ** 2,
    ),
    "dot": (lambda x, data, w: (x * data) @ w, W, lambda x, data: W[1:] @ (x[1:] * data)),
    "convolution": (
        lambda x, data, w: lax.conv(
            (x * data)[None, :, None], w[None, :, None], (1,), "SAME"
        ).sum(),
        W,
        lambda x, data: W[1:] @ (x[1:] * data),
    ),
    "divergence": (
        lambda x, data, w: optax.kl_divergence(jnp.log(x * jnp.nan_to_num(data)), w),
        W,
        lambda x, data: special.rel_entr(W[1:], x[1:] * data).sum(),
    ),
    "variance": (variance, W, lambda x, data: variance(x[1:], data, W[1:])),
    "attention": (attention, W[None] > 0, unmasked_attention),
    "attention in a scan": (
        lambda x, data, mask: lax.map(lambda v: attention(x, v, mask), (data + 0 * x)[None])[0],
        W[None] > 0,
        unmasked_attention,
    ),
    "additive mask": (
        lambda x, data, bias: (softmax(x[:, None] * x[None] + bias) @ (data * x)).sum(),
        np.array([[-INF, 0, 0]]),
        unmasked_attention,
    ),
    "entropy": (entropy, W > 0, lambda x, data: special.entr(softmax(x[1:])).sum()),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n == "dot" else pytest.mark.slow) for n in VALUES]
)
def test_values_lose_a_nan_with_no_weight(name):
    fun, mask, reference = VALUES[name]
    expected, repaired = reference(THETA, PADDED[1:]), jd.safe(fun, values=True)
    assert repaired(THETA, PADDED, mask) == pytest.approx(expected)
    assert jax.jit(repaired)(THETA, PADDED, mask) == pytest.approx(expected)
    assert np.isnan(jax.jit(jd.safe(fun))(THETA, PADDED, mask))
    assert_repaired(
        fun, lambda x, data, _: reference(x, data[1:]), THETA, PADDED, mask, values=True
    )


def test_values_keep_a_nan_that_has_a_weight():
    weights = np.array([[0.0, 1, 1], [1e-300, 1, 1]])
    for fun in (jnp.dot, lambda w, x: (w * x[None]).sum(1)):
        np.testing.assert_array_equal(jd.safe(fun, values=True)(weights, PADDED), [5, NAN])
    slope = jax.grad(jd.safe(jnp.dot, values=True))(weights[0], PADDED)
    np.testing.assert_array_equal(slope, PADDED)


@pytest.mark.parametrize(
    ("fun", "x"),
    [
        (lambda x: x * jnp.reciprocal(x), 0.0),
        (lambda x: jnp.sin(x) * (1 / x), np.float64(0)),
        (lambda x: x * (jnp.sin(x) / x**2), np.float64(0)),
        (lambda x: x * (1 / x), np.float64(INF)),
        (lambda x: jnp.exp(-x) * jnp.exp(x), np.float64(2e4)),
        (lambda n: jnp.sin(r := jnp.arange(n, dtype=float)) @ (1 / r), 1),
        (lambda x: jax.checkpoint(jnp.multiply)(x, 1 / x), np.float64(0)),
    ],
)
def test_values_never_take_a_zero_that_cancels_a_pole_for_a_weight(fun, x):
    found = jd.safe(fun, values=True)(x)
    assert np.isnan(found) or found == 1
