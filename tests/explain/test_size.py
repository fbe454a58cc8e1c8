"""Long loops, many leaves and deep calls. The benchmark has their cost."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdiff as jd
from jaxdiff._explain import interpreter, loops, monitor

STEPS = 10_000


@pytest.fixture
def replays(monkeypatch):
    """The iterations that `explain` looks into."""
    steps, before = [], loops.Replay.before
    monkeypatch.setattr(loops.Replay, "before", lambda *a: steps.append(a[1]) or before(*a))
    return steps


def data(bad_step):
    return np.where(np.arange(STEPS) == bad_step, -1.0, 1.0)


def test_a_long_scan_is_entered_a_few_times(replays):
    def loss(w, xs):
        return lax.scan(lambda h, x: (jnp.log(w * x) + h / 2, None), 0.0, xs)[0]

    xs = data(9_000) * data(9_990) * data(9_999)
    assert jd.explain(loss)(1.0, xs).findings[0].iteration == (9_000,)
    assert 0 < len(replays) < 12


@pytest.mark.slow
def test_a_nan_that_keeps_moving(replays):
    def loss(w, xs):
        def step(ring, x):
            return jnp.roll(ring, 1).at[0].add(jnp.log(w * x)), None

        return lax.scan(step, jnp.zeros(7), xs)[0].sum()

    assert jd.explain(loss)(1.0, data(77)).findings[0].iteration == (77,)
    assert 0 < len(replays) < 100


@pytest.mark.slow
def test_a_carry_that_starts_infinite_on_purpose():
    def loss(w, xs):
        def step(best, x):
            return jnp.where(jnp.arange(2) == 0, jnp.maximum(best, x), best) + jnp.log(w * x), None

        return lax.scan(step, jnp.full(2, -jnp.inf), xs)[0][::-1].max()

    finding = jd.explain(loss)(1.0, data(4_321)).findings[0]
    assert (finding.operation, finding.iteration) == ("log", (4_321,))


def test_the_one_index_that_counts_among_thousands_that_do_not():
    def loss(w, ids, valid):
        return lax.scan(lambda h, t: (h + jnp.where(t[1], w[t[0]], 0), None), 0.0, (ids, valid))[0]

    valid = np.arange(STEPS) % 2 == 1
    ids = np.where(valid, 0, 5)
    ids[9_991] = 7
    (finding,) = jd.explain(loss)(np.ones(2), ids, valid).findings
    assert (finding.iteration, finding.operands) == ((9_991,), (7,))


def test_a_disturbed_loop_that_would_never_end():
    def loss(w, table):
        return w * lax.while_loop(lambda i: i != 0, lambda i: table[i], 9).astype(float)

    # Clamping reads 0 and stops. With that changed to 1, the table points at itself.
    assert jd.explain(loss)(1.0, np.array([0, 1, 0])).findings[0].kind == "clamped_index"


def test_a_long_program_is_screened_for_warnings(monkeypatch):
    monkeypatch.setattr(interpreter, "LONG", 8)
    monkeypatch.setattr(monitor, "LONG", 8)

    def fun(x, i):
        for _ in range(3):
            x = x / jnp.sqrt(x @ x)
        return x[i]

    assert jd.explain(fun)(np.ones(3), np.int32(1)).findings == ()
    assert jd.explain(fun)(np.ones(3), np.int32(3)).findings[0].source == "return x[i]"


def test_many_leaves_give_one_finding():
    report = jd.explain(lambda xs: sum(jnp.sqrt(x).sum() for x in xs))([-np.ones(3)] * 300)
    (finding,) = report.findings
    assert len(finding.leaves) == 300
    assert "xs[5] and 294 more" in str(report)


@pytest.mark.slow
def test_deep_calls():
    def fun(x):
        return jnp.log(x)

    for _ in range(30):
        fun = jax.jit(lambda x, inner=fun: 2 * inner(x))
    finding = jd.explain(fun)(-1.0).findings[0]
    assert (finding.source, finding.operands) == ("return jnp.log(x)", (-1,))
