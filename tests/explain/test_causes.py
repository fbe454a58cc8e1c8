"""Faults that look alike get their own cause, and a hint only where it applies."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy import special, stats

import jaxdiff as jd

ZEROS, SINGULAR = np.zeros(2), np.ones((4, 4))


@pytest.fixture(autouse=True)
def _usual_promotion():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def impossible_states(theta):
    a = jnp.log(jnp.array([1.0, 0, 0])) + theta[0]
    return jnp.logaddexp(a[0], jnp.logaddexp(a[1], a[2]))


def adam(w):
    optimizer = optax.adam(0.1)
    return optimizer.update(w, optimizer.init(w))[0].sum()


def expanded_distances(x):
    squares = (x * x).sum(1)
    return jnp.sqrt(squares[:, None] + squares - 2 * x @ x.T).sum()


def roots_of_eigenvalues(a):
    return jnp.sqrt(jnp.linalg.eigvalsh(a)).sum()


# The loss, its argument, the kind or the operation, a part of the hint, and what the hint lacks.
CASES = {
    "xlogy": (lambda p: special.xlogy(p, p).sum(), ZEROS, "xlogy", "away", "positive"),
    "logaddexp": (impossible_states, ZEROS, "logaddexp", "safe repairs", "positive"),
    "hypot": (lambda v: v[0] / jnp.hypot(*v), ZEROS, "norm_at_zero", "normalize", "divide"),
    "tanh": (lambda x: jnp.log(1 - jnp.tanh(x) ** 2), 40.0, "underflow", "softplus", "softmax"),
    "cdf": (lambda x: jnp.log(1 - stats.norm.cdf(x)), 10.0, "underflow", "logsf", "softmax"),
    "no entries": (lambda x: x[:0].mean() + x[0], ZEROS, "empty_mask", "masked.mean", "divide"),
    "sum": (lambda x: (x / x.sum())[0], ZEROS, "division_by_zero", "divide", "masked"),
    "adam": (adam, ZEROS, "singular_point", "eps_root", "norm"),
    "distances": (expanded_distances, np.eye(2), "sqrt", "cdist", "std"),
    "eigenvalue": (roots_of_eigenvalues, -np.eye(2), "domain_error", "matrix_function", "cdist"),
    "det": (lambda a: jnp.log(jnp.linalg.det(a)), SINGULAR, "singular_matrix", "identity", "pinv"),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.heavy
def test_the_cause_and_the_hint(name):
    fun, x, cause, given, withheld = CASES[name]
    (finding,) = jd.explain(fun)(x).findings
    assert cause in (finding.kind, finding.operation)
    assert given in finding.hint and withheld not in finding.hint


def test_the_formula_in_the_hint_for_tanh():
    x = np.array([-3.0, 0.5])
    stable = 2 * (jnp.log(2) - x - jax.nn.softplus(-2 * x))
    np.testing.assert_allclose(stable, np.log(1 - np.tanh(x) ** 2))


@pytest.mark.parametrize("step", [300, np.int32(300), np.array(300)], ids=repr)
def test_a_schedule_that_rounding_takes_below_zero_is_not_blamed_on_the_backward_pass(step):
    def schedule(w, t, dtype):
        return w * jnp.sqrt(1 - t.astype(dtype) / 300)

    loss = jax.jit(schedule, static_argnames="dtype")
    report = jd.explain(loss)(1.0, step, "float32")
    is_finite = np.isfinite(jax.value_and_grad(loss)(1.0, step, "float32")).all()
    assert {(f.kind, f.phase) for f in report.findings} <= {("domain_error", "forward")}
    assert is_finite or not report.ok


def ramp(w, t):
    """The compiler multiplies by 1 / 41, so at t = 41 it takes the root of -6e-8."""
    return w * jnp.sqrt(jnp.asarray(t, "float32") / 41 - 1)


CALLERS = {
    "jit": lambda w, t: 2 * jax.jit(ramp)(jnp.sin(w), t),
    "constant": lambda w, _: jax.jit(ramp)(w, 41),
    "cond": lambda w, t: jax.lax.cond(w > 0, ramp, lambda w, _: w, w, t),
    "discarded": lambda w, t: jnp.where(w > 5, jax.jit(ramp)(w, t), w),
}


@pytest.mark.parametrize("name", CALLERS)
def test_a_host_scalar_that_only_an_inner_call_takes_at_run_time(name):
    loss, args = CALLERS[name], (np.float32(1), 41)
    assert np.isnan(jax.grad(loss)(*args))
    (finding,) = jd.explain(loss)(*args).findings
    assert (finding.function, finding.operation) == ("ramp", "sqrt") and finding.operands[0] < 0
    assert ("safe repairs it" in finding.hint) == (name == "discarded")


def test_an_array_is_divided_by_a_scalar_as_the_compiler_does():
    def loss(w):
        return ramp(w, np.full(8, 41)).sum()

    w = np.float32(1)
    assert jd.explain(loss)(w).ok == np.isfinite(jax.grad(loss)(w))


@pytest.mark.parametrize("cast", [lambda mask: mask, lambda mask: mask.astype(float)])
@pytest.mark.heavy
def test_ignored_labels_under_a_boolean_mask(cast):
    def loss(logits, labels):
        each = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return (each * cast(labels != -100)).sum()

    args = np.ones((2, 3)), jnp.array([1, -100])
    value, gradient = jax.value_and_grad(jd.safe(loss))(*args)
    assert value == pytest.approx(np.log(3)) and np.isfinite(gradient).all()
    assert jd.explain(jd.safe(loss))(*args).findings == ()
