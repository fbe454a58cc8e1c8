"""Programs that look suspect and are right give no finding."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxdiff as jd

X, IDS = np.array([0.0, 1, 2]), np.array([0, 7, 2])
TIED = np.diag([4.0, 4, 1])


def guarded(x):
    return jnp.where(x == 0, 1, x)


def double_where_norm(x):
    squares = jnp.sum((x - X) ** 2)
    return jnp.where(squares == 0, 0, jnp.sqrt(guarded(squares)))


def patches_with_the_right_slope(x):
    series = jnp.where(x == 0, 1 + x / 2, jnp.expm1(x) / guarded(x))
    even = jnp.where(x == 0, 1, jnp.sin(x) / guarded(x))
    jump = jnp.where(x == 0, 0, 1 / guarded(x))
    return (series + even + jump).sum()


def indices_that_do_not_count(x):
    masked = jnp.where(IDS < 3, x[IDS], 0) + x[IDS] * (IDS < 3).astype(float)
    return (masked + x.at[IDS].get(mode="clip") + x.at[IDS].set(1.0)).sum() + x[-1]


def overflow_that_is_only_far_away(x):
    return jnp.exp(-jnp.sum((1e200 * lax.stop_gradient(x) + x) ** 2)) + x.sum()


def placeholders_in_a_loop(x):
    def step(carry, y):
        return (jnp.maximum(carry[0], y), y), None

    return sum(lax.scan(step, (-jnp.inf, jnp.nan), x)[0])


def repaired(x):
    return jd.safe(lambda x: jnp.where(x > 0, jnp.log(x), 0).sum() + jnp.linalg.norm(x - X))(x)


def own_ops(x):
    huge = jd.normalize(1e200 * x).sum()
    taken = jd.masked.take(x, IDS, mask=IDS < 3).sum()
    return jd.norm(x - X) + jd.divide(1.0, x).sum() + jd.masked.mean(x, x < 0) + huge + taken


def own_decompositions(a):
    return jd.linalg.matrix_function(a, jnp.sqrt).sum() + jd.linalg.low_rank(a, 2).sum()


def own_fixed_point(x):
    return jd.optimize.fixed_point(lambda y, x: jnp.cos(y * x / 4), jnp.zeros(3), x).value.sum()


def library_functions(x):
    functions = jax.nn.elu, jax.nn.softplus, jax.nn.logsumexp, jnp.sinc, optax.huber_loss
    entropy = optax.softmax_cross_entropy_with_integer_labels(x, jnp.array(1))
    return sum(f(x).sum() for f in functions) + entropy + jnp.interp(x + 1.5, X, X**2).sum()


@pytest.mark.parametrize(
    ("fun", "x"),
    [
        (double_where_norm, X),
        (patches_with_the_right_slope, X),
        (indices_that_do_not_count, X),
        (overflow_that_is_only_far_away, X),
        (placeholders_in_a_loop, X),
        (repaired, X),
        (lambda a: jnp.linalg.eigh(a)[0].sum(), TIED),
        (lambda x: x.sum(), np.zeros(0)),
        pytest.param(own_ops, X, marks=pytest.mark.slow),
        pytest.param(own_decompositions, TIED, marks=pytest.mark.slow),
        pytest.param(own_fixed_point, X, marks=pytest.mark.slow),
        pytest.param(library_functions, X, marks=pytest.mark.slow),
    ],
)
@pytest.mark.heavy
def test_no_finding(fun, x):
    report = jd.explain(fun)(x)
    assert report.findings == ()
    report.throw()


@pytest.mark.slow
def test_equinox_model_with_functions_and_options_among_its_leaves():
    key = jax.random.key(0)
    model = eqx.nn.Sequential([eqx.nn.MLP(3, 3, 3, 1, key=key), eqx.nn.Dropout(0.0)])
    explain = jd.explain(lambda model, x: model(x).sum())
    assert explain(model, X).findings == ()
    broken = eqx.tree_at(lambda m: m.layers[0].layers[1].bias, model, jnp.full(3, jnp.inf))
    assert explain(broken, X).findings[0].path == "model.layers[0].layers[1].bias"
