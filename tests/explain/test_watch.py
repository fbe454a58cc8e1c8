"""`watch` stops at the first bad step, with its line and its inputs."""

import dataclasses
import pickle
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxdiff as jd
from jaxdiff._explain import watching

ADAM = optax.adam(0.1)


@pytest.fixture(autouse=True)
def _usual_promotion():
    """optax was not written for strict promotion."""
    with jax.numpy_dtype_promotion("standard"):
        yield


def loss(params, batch):
    return jnp.mean(jnp.log(batch["x"] * jnp.exp(params["w"])) ** 2)


def update(params, state, batch, optimizer=ADAM):
    value, gradient = jax.value_and_grad(loss)(params, batch)
    change, state = optimizer.update(gradient, state, params)
    return optax.apply_updates(params, change), state, value


def batch_of(i, bad=-1.0):
    return {"x": np.array([1.0, bad if i == 5 else 2.0, 3, 4])}


def failure(step, batches=batch_of, optimizer=ADAM, params=None, steps=9):
    params = {"w": jnp.ones(4)} if params is None else params
    state = optimizer.init(params)
    with pytest.raises(jd.GradientError) as caught:
        for i in range(steps):
            params, state, _ = step(params, state, batches(i))
        step.check()
    return caught.value


def reading(*args):
    params, state, value = update(*args)
    return params, state, float(value) if value < 1e9 else value.item()


STEPS = {
    "jit": lambda: jax.jit(update),
    "eager": lambda: update,
    "python reads": lambda: reading,
    "donating": lambda: jax.jit(update, donate_argnums=(0, 1)),
    "equinox": lambda: eqx.filter_jit(update, donate="all"),
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("lag", [None, 2])
@pytest.mark.heavy
def test_the_first_bad_step(name, lag):
    error = failure(jd.watch(STEPS[name](), lag=lag))
    (finding,) = error.report.findings
    assert (error.step, finding.kind, finding.function) == (5, "domain_error", "loss")
    assert finding.index == (1,) and "result[0]['w']" in finding.outputs
    assert "step 5" in str(error) and "did not come in" in str(error)

    params = {"w": jnp.ones(4)}
    state = ADAM.init(params)
    for i in range(5):
        params, state, _ = update(params, state, batch_of(i))
    expected = (params, state, batch_of(5)), {}
    jax.tree.map(np.testing.assert_allclose, error.inputs, expected)


def test_a_fault_that_came_in_with_the_data_and_going_on_after_it():
    step = jd.watch(jax.jit(update))
    error = failure(step, lambda i: batch_of(i, np.nan))
    assert error.report.findings[0].path == "batch['x']" and "in with batch['x']" in str(error)
    params, state, _ = error.inputs[0]
    assert np.isfinite(step(params, state, batch_of(6))[2])
    assert pickle.loads(pickle.dumps(error)).step == 5


def test_a_fault_in_the_schedule():
    def schedule(count):
        return 0.01 * jnp.sqrt(1 - count.astype(float) / 3)

    optimizer = optax.sgd(schedule)
    step = jd.watch(jax.jit(lambda *args: update(*args, optimizer)))
    error = failure(step, lambda _: batch_of(0), optimizer)
    (finding,) = error.report.findings
    assert (error.step, finding.function, finding.phase) == (4, "schedule", "forward")
    assert "result[2]" not in finding.outputs and "cdist" not in finding.hint


def test_safe_is_advised_for_the_loss_inside_the_step():
    @jax.jit
    def step(w, x):
        return w - jax.grad(lambda w: jnp.where(x > 0, jnp.sqrt(w * x), 0).sum())(w)

    with pytest.raises(jd.GradientError) as caught:
        jd.watch(step)(1.0, np.array([1.0, -1]))
    (finding,) = caught.value.report.findings
    assert finding.kind == "discarded_branch" and "jaxdiff.safe(loss)" in finding.hint


def test_several_steps_in_one_scan():
    def steps(params, state, batches):
        def body(carry, batch):
            *carry, value = update(*carry, batch)
            return carry, value

        carry, values = lax.scan(body, [params, state], batches)
        return *carry, values

    def batches(i):
        return {"x": np.stack([batch_of(3 * i + j)["x"] for j in range(3)])}

    error = failure(jd.watch(jax.jit(steps)), batches)
    assert (error.step, error.report.findings[0].iteration) == (1, (2,))


def test_sharded_and_donated_arrays(cpus):
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(cpus), ("i",)), jax.P("i"))
    params = {"w": jax.device_put(np.ones(4), sharding)}
    error = failure(jd.watch(jax.jit(update, donate_argnums=0)), params=params)
    assert (error.step, error.report.findings[0].index) == (5, (1,))
    assert error.inputs[0][0]["w"].sharding == sharding


def test_outputs_on_different_devices(cpus):
    def step(x):
        return jax.device_put(x, cpus[1]), jax.device_put(jnp.log(x), cpus[2])

    with pytest.raises(jd.GradientError, match="log"):
        jd.watch(step)(-jnp.ones(2))


@pytest.mark.heavy
def test_infinities_that_belong_there():
    lbfgs = optax.lbfgs()

    @jax.jit
    def step(x, state, best, worst):
        fun = lambda x: jnp.sum((x - 2) ** 4)  # noqa: E731
        value, grad = optax.value_and_grad_from_state(fun)(x, state=state)
        change, state = lbfgs.update(grad, state, x, value=value, grad=grad, value_fn=fun)
        metric = jnp.where(value < 1, value, jnp.nan)
        return x + change, state, jnp.where(value < 1, value, best), worst + value, metric

    step, x = jd.watch(step), jnp.zeros(2)
    carry = x, lbfgs.init(x), jnp.inf, -jnp.inf
    for _ in range(12):
        *carry, metric = step(*carry)
    assert carry[2] == metric < 1e-3


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "complex64"])
def test_large_entries_are_finite_and_one_more_is_not(lag, dtype):
    step, x = (
        jd.watch(jax.jit(lambda x: 2 * x), lag=lag),
        jnp.full(99, jnp.finfo(dtype).max / 3, dtype),
    )
    x = step(x)
    step.check()
    with pytest.raises(jd.GradientError, match="overflows"):
        step(x)
        step.check()


def test_an_infinity_that_is_new_beside_one_that_is_not():
    step = jd.watch(jax.jit(lambda x, best: (jnp.exp(x), jnp.minimum(best, jnp.inf))))
    x, best = jnp.array(2.0), jnp.inf
    with pytest.raises(jd.GradientError, match="overflows") as caught:
        for _ in range(9):
            x, best = step(x, best)
    assert caught.value.step == 2 and caught.value.report.findings[0].outputs == ("result[0]",)


def test_state_in_a_ref_and_in_a_dict():
    def step(ref, state):
        ref[...] -= 1
        state["log"] = jnp.log(ref[...])

    step, ref, state = jd.watch(step), jax.new_ref(2.5), {"log": jnp.zeros(())}
    with pytest.raises(jd.GradientError) as caught:
        for _ in range(9):
            step(ref, state)
    assert caught.value.report.findings[0].outputs == ("state['log']",)
    old_ref, old_state = caught.value.inputs[0]
    assert (old_ref[...], old_state["log"]) == (0.5, np.log(0.5))


@pytest.mark.parametrize("beside", [0.0, np.inf])
def test_a_step_that_does_not_repeat_is_still_stopped(beside):
    values = iter([1.0, *[1] * int(np.isinf(beside)), -1, 1])
    step = jd.watch(lambda x: (jnp.log(x * next(values)), jnp.full(2, beside)))
    step(1.0)
    with pytest.raises(jd.GradientError, match="finite when the step runs again") as caught:
        step(2.0)
    assert caught.value.inputs == ((2.0,), {})


def test_a_late_report_of_the_last_step(caplog):
    assert failure(jd.watch(jax.jit(update), lag=1), steps=6).step == 5
    step = jd.watch(jax.jit(jnp.log), lag=1)
    caplog.clear()
    step(-1.0)
    for _ in range(1000):
        if "step 0 is not finite" not in caplog.text:
            time.sleep(0.01)
    assert "step 0 is not finite" in caplog.text
    watching._report_the_rest()
    assert "domain error" in caplog.text


def padded_log(x):
    return jnp.where(x == 0, jnp.nan, jnp.log(x))


MISSED = {
    "read by Python": (lambda x: float(jnp.log(x)), [jnp.array(-1.0)]),
    "among padding": (padded_log, [jnp.array([0.0, -1, 0])]),
    "beside both infinities": (
        lambda x: jnp.array([-np.inf, 0, np.inf]).at[1].set(jnp.log(x)),
        [jnp.array(1.0), jnp.array(-1.0)],
    ),
    "under another name": (
        lambda x: {"eval": jnp.full((), np.nan)} if x > 0 else {"loss": jnp.log(x)},
        [jnp.array(1.0), jnp.array(-1.0)],
    ),
    "after a clean step": (padded_log, [jnp.zeros(1), jnp.ones(1), -jnp.ones(1)]),
}


@pytest.mark.parametrize("name", MISSED)
def test_a_fault_that_looks_like_padding(name):
    fun, (*healthy, bad) = MISSED[name]
    step = jd.watch(fun)
    list(map(step, healthy))
    with pytest.raises(jd.GradientError, match=r"log\(-1\)"):
        step(bad)


def test_a_step_that_is_compiled_or_returns_a_record():
    record = dataclasses.make_dataclass("Record", ["w"])
    x = -jnp.ones(2)
    compiled = jax.jit(jnp.log).lower(x).compile()
    for step in (compiled, lambda x: compiled(x), lambda x: record(jnp.log(x))):
        with pytest.raises(jd.GradientError):
            jd.watch(step)(x)


def test_masked_logits_at_a_temperature():
    logits = jd.watch(jax.jit(lambda x: jnp.where(x > 0, x, -jnp.inf) / 0.5))(jnp.array([1.0, -1]))
    assert logits.tolist() == [2, -np.inf]


def test_a_nan_that_numpy_has_made():
    with np.errstate(invalid="ignore"), pytest.raises(jd.GradientError):
        jd.watch(lambda x: np.log(np.asarray(x)))(-jnp.ones(2))


def test_an_infinite_update_and_an_impossible_datum():
    with pytest.raises(jd.GradientError, match="came in with g"):
        jd.watch(lambda w, g: w - g)(jnp.ones(2), jnp.array([1, np.inf]))
    with pytest.raises(jd.GradientError):
        jd.watch(lambda x: -jax.scipy.stats.expon.logpdf(x))(jnp.array(-1.0))


def test_a_metric_that_is_seldom_due_is_examined_only_a_few_times():
    runs = []
    step = jd.watch(lambda x: runs.append(1) or padded_log(x))
    for i in range(20):
        step(jnp.array(i % 2, float))
    assert len(runs) == 20 + 3


@pytest.mark.parametrize("jit", [jax.jit, lambda f: f])
def test_examining_a_step_changes_no_state(jit):
    count = jax.new_ref(0.0)

    def step(x):
        count[...] += 1
        return padded_log(x)

    jd.watch(jit(step))(jnp.zeros(2))
    assert count[...] == 1


def test_arguments_that_are_no_pytrees():
    @dataclasses.dataclass
    class Trainer:
        w: jax.Array

        @jd.watch
        def step(self, rng):
            self.w -= 1 + 0 * rng.random()
            return jnp.log(self.w)

    trainer, rng = Trainer(jnp.array(0.5)), np.random.default_rng(0)
    with pytest.raises(jd.GradientError, match=r"log\(-0.5\)") as caught:
        trainer.step(rng)
    assert (trainer.w, caught.value.inputs[0][0].w) == (-0.5, 0.5)
    assert rng.random() == np.random.default_rng(0).random(2)[1]


def test_arrays_that_are_donated_only_from_the_second_call():
    inner = jax.jit(jnp.log, donate_argnums=0)
    step = jd.watch(lambda x: inner(x))
    with pytest.raises(jd.GradientError) as caught:
        step(step(np.array([0.5])))
    np.testing.assert_allclose(caught.value.inputs[0][0], np.log(0.5))


@pytest.mark.parametrize("lag", [0, 1])
def test_a_healthy_step_moves_nothing_and_compiles_once(compilations, lag):
    step, x = jd.watch(jax.jit(lambda x: x / 2, donate_argnums=0), lag=lag), jnp.ones(3)
    x = step(step(x))
    with compilations() as seen, jax.transfer_guard("disallow"):
        x = step(x)
    assert not seen and (x == 1 / 8).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jd.watch(3), TypeError, "expected a function"),
        (lambda: jd.watch(jnp.sin, lag=-1), ValueError, "whole number"),
        (lambda: jax.jit(jd.watch(jnp.sin))(1.0), TypeError, "outside jit and scan"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
