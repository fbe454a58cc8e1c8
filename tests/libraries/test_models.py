"""`safe` around a loss on a Flax, Equinox or NumPyro model, against a repair by hand."""

import blackjax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
import pytest
from flax import errors, nnx
from numpyro import distributions as dist
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import log_density
from scipy import stats

import jaxdiff as jd

X = np.random.default_rng(0).normal(size=(6, 2)).astype("float32")
Y = np.array([0.5, np.nan, 1.5, 0.2, np.nan, 2.0], "float32")
SEEN = ~np.isnan(Y)


def assert_same(found, expected):
    def arrays(tree):
        is_key = lambda x: jnp.issubdtype(x.dtype, jax.dtypes.prng_key)  # noqa: E731
        return [jax.random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(tree)]

    for a, b in zip(arrays(found), arrays(expected), strict=True):
        np.testing.assert_allclose(a, b, 1e-5, 1e-6, equal_nan=False)


class Net(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.first, self.last = nnx.Linear(2, 4, rngs=rngs), nnx.Linear(4, 1, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, x):
        return self.last(nnx.relu(self.dropout(self.norm(self.first(x)))))[:, 0]


def masked(model, x, y):
    predictions = model(x)
    return jnp.nanmean((predictions - y) ** 2), predictions


def by_hand(model, x, y):
    predictions = model(x)
    return jnp.mean((predictions[SEEN] - y[SEEN]) ** 2), predictions


@pytest.mark.parametrize("jit", [nnx.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("values", [False, True])
def test_a_training_step_updates_the_state_once(jit, values):
    def trained(loss):
        @jit
        def step(model, optimizer, x, y):
            (value, _), grads = nnx.value_and_grad(loss, has_aux=True)(model, x, y)
            optimizer.update(model, grads)
            return value

        model = Net()
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        return [step(model, optimizer, X, Y) for _ in range(2)], nnx.state(model)

    assert_same(trained(jd.safe(masked, has_aux=True, values=values)), trained(by_hand))
    assert np.isnan(trained(masked)[0][1])


def test_a_model_that_gains_and_loses_attributes():
    def loss(models, x):
        student, teacher = models["student"], models["teacher"]
        assert student.first is teacher.first
        student.outputs = nnx.Intermediate(student(x))
        student.dropout.deterministic = True
        del student.note
        return jnp.sum((student(x) - teacher(x)) ** 2)

    def run(loss):
        student, teacher = Net(), Net(1)
        student.note, teacher.first = "new", student.first
        value = nnx.jit(loss)({"teacher": teacher, "student": student}, X)
        assert student.dropout.deterministic and not hasattr(student, "note")
        return value, nnx.state((student, teacher))

    assert_same(run(jd.safe(loss)), run(loss))


def test_containers_ties_and_results_stay_the_models_own():
    def change(model, x):
        model.counts["calls"] += x
        model.seen, model.tied = nnx.data([x]), model.first
        return model

    @nnx.jit
    def step(model, x):
        assert jd.safe(change)(model, x) is model

    model = Net()
    model.counts = nnx.data({"calls": jnp.zeros(())})
    step(model, 2.0)
    assert model.counts["calls"] == model.seen[0] == 2 and model.tied is model.first


def test_a_model_that_is_also_read_through_a_closure():
    def loss(model):
        def counted(same):
            same.norm.mean[...] += 1
            return model.norm.mean[...].sum()

        return jd.safe(counted)(model)

    assert nnx.jit(loss)(Net()) == 4


@pytest.mark.parametrize("pick", [lambda model: model, lambda model: model.__call__])
def test_safe_around_the_model_itself(pick):
    def run(wrap):
        model = Net()
        return nnx.jit(nnx.grad(lambda m: wrap(pick(m))(X).sum()))(model), nnx.state(model)

    assert_same(run(jd.safe), run(lambda f: f))


def test_options_under_keys_that_have_no_order():
    assert jax.grad(jd.safe(lambda x, options: x * options[1]))(1.0, {1: 2.0, "a": 3}) == 2


def test_a_split_model_and_a_frozen_one():
    graph, parameters, rest = nnx.split(Net(), nnx.Param, ...)
    frozen = Net(1)
    frozen.eval()

    def gradient(loss, wrap):
        def merged(parameters, rest, frozen):
            model = nnx.merge(graph, parameters, rest, copy=True)
            return loss(model, X, Y - frozen(X))[0], nnx.state(model, nnx.BatchStat)

        return jax.grad(wrap(merged, has_aux=True), has_aux=True)(parameters, rest, frozen)

    assert_same(gradient(masked, jd.safe), gradient(by_hand, lambda f, has_aux: f))


def test_a_model_from_outside_the_gradient_still_may_not_change():
    model = Net()
    with pytest.raises(errors.TraceContextError):
        jax.grad(jd.safe(lambda x, model: model(x).sum()))(X, model)
    assert_same(nnx.state(model), nnx.state(Net()))


def test_a_model_that_holds_refs():
    def run(wrap):
        model = nnx.with_vars(Net(), ref=True)
        return jax.jit(lambda x: wrap(lambda m: m(x))(model))(X), model.norm.mean[...]

    assert_same(run(jd.safe), run(lambda f: f))


def test_an_equinox_model_with_state():
    class Model(eqx.Module):
        linear: eqx.nn.Linear
        norm: eqx.nn.BatchNorm

        def __init__(self):
            self.linear = eqx.nn.Linear(2, 1, key=jax.random.key(0))
            self.norm = eqx.nn.BatchNorm(1, "rows", mode="batch")

        def __call__(self, x, state):
            return self.norm(self.linear(x), state)

    def loss(model, state, mean):
        predictions, state = jax.vmap(model, (0, None), (0, None), "rows")(X, state)
        return mean(predictions[:, 0]), state

    def gradient(loss, mean):
        model, state = eqx.nn.make_with_state(Model)()
        return eqx.filter_jit(eqx.filter_grad(loss, has_aux=True))(model, state, mean)

    assert_same(
        gradient(jd.safe(loss, has_aux=True), lambda p: jnp.nanmean((p - Y) ** 2)),
        gradient(loss, lambda p: jnp.mean((p[SEEN] - Y[SEEN]) ** 2)),
    )


def log_likelihood(mean, scale, y):
    return jnp.nansum(truncated(mean, scale).log_prob(y))


def truncated(mean, scale):
    return dist.TruncatedNormal(mean, scale, low=0.0, high=jnp.inf, validate_args=False)


def regression(y, wrap=jd.safe):
    slope = numpyro.sample("slope", dist.Normal(jnp.zeros(2)).to_event(1))
    numpyro.factor("y", wrap(log_likelihood)(X @ slope, jnp.exp(slope[0] / 4), y))


def exact_density(slope):
    mean, scale = (X @ slope)[SEEN], np.exp(slope[0] / 4)
    likelihood = stats.truncnorm.logpdf(Y[SEEN], -mean / scale, np.inf, mean, scale)
    return likelihood.sum() + stats.norm.logpdf(slope).sum()


def posterior_mean():
    grid = np.stack(np.meshgrid(*[np.linspace(-4, 4, 33)] * 2), -1).reshape(-1, 2)
    return np.average(grid, 0, np.exp(list(map(exact_density, grid))))


def unrepaired_density(slope):
    return log_density(regression, (Y, lambda f: f), {}, {"slope": slope})[0]


def test_missing_data_and_an_infinite_bound():
    slope = np.array([0.3, -0.2])
    expected = [
        (exact_density(slope + h) - exact_density(slope - h)) / 2e-6 for h in np.eye(2) / 1e6
    ]
    assert np.isnan(jax.jit(jax.grad(unrepaired_density))(slope)).all()
    np.testing.assert_allclose(
        jax.jit(jax.grad(jd.safe(unrepaired_density)))(slope), expected, 1e-6
    )


def test_numpyro_samples_with_one_line_changed():
    sampler = MCMC(NUTS(regression), num_warmup=300, num_samples=3000, progress_bar=False)
    sampler.run(jax.random.key(0), Y)
    np.testing.assert_allclose(sampler.get_samples()["slope"].mean(0), posterior_mean(), atol=0.08)


def test_a_whole_numpyro_model_is_refused_with_that_line():
    sampler = MCMC(NUTS(jd.safe(regression)), num_warmup=1, num_samples=1, progress_bar=False)
    with pytest.raises(TypeError, match=r"(?s)site 'slope'.*numpyro\.factor\(.*jd\.safe"):
        sampler.run(jax.random.key(0), Y)
    assert not numpyro.primitives._PYRO_STACK


def test_blackjax_samples():
    kernel = blackjax.nuts(jd.safe(unrepaired_density), 0.4, jnp.ones(2))

    def step(state, key):
        state, _ = kernel.step(key, state)
        return state, state.position

    keys = jax.random.split(jax.random.key(0), 3000)
    _, samples = jax.jit(lambda x: jax.lax.scan(step, kernel.init(x), keys))(jnp.zeros(2))
    np.testing.assert_allclose(samples.mean(0), posterior_mean(), atol=0.08)
