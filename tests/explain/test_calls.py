"""Arguments, effects, bad input, and what the report says beyond the line."""

import pickle
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import jaxdiff as jd

X = np.array([4.0, -1, 9])


def log_loss(x):
    return jnp.log(x).sum()


def test_each_fault_lists_its_own_leaves():
    def loss(params, scale, key, *, mode):
        assert mode == "train"
        first = jnp.sqrt(params["a"] * scale).sum()
        second = jnp.arccos(params["b"][0]).sum()
        noise = jax.random.key_data(key)[0].astype(float)
        return first + second + noise * params["b"][1].sum(), {"name": "aux", "nan": jnp.nan}

    params = {"a": np.array([0.0, 1, 1]), "b": [np.array([0.5, 0.5, 1]), X], "steps": 3}
    report = jd.explain(loss, (0, 1), has_aux=True)(params, 2.0, jax.random.key(0), mode="train")
    assert [(f.operation, f.leaves) for f in report.findings] == [
        ("sqrt", ("params['a']", "scale")),
        ("acos", ("params['b'][0]",)),
    ]


def test_the_fault_of_the_value_comes_first():
    def loss(x):
        steep = jnp.sqrt(x[0] - 4)
        return steep + jnp.log(lax.stop_gradient(x[1]))

    first, second = jd.explain(loss)(X).findings
    assert (first.operation, first.leaves, second.operation) == ("log", (), "sqrt")


def test_two_faults_in_one_entry():
    def loss(x):
        first = jnp.log(x)
        second = jnp.sqrt(x)
        return jnp.sum(first + second)

    assert [f.operation for f in jd.explain(loss)(X).findings] == ["log", "sqrt"]


def test_a_check_that_refuses_the_experiment(capfd):
    def loss(x, ids):
        return eqx.error_if(x[ids], x[ids] > 9, "too large").sum()

    assert jd.explain(loss)(X, np.array([5])).findings[0].kind == "clamped_index"
    assert capfd.readouterr() == ("", "")


def test_a_check_that_is_the_only_way_out_of_a_loop():
    def loss(x):
        def turn(state):
            return state[0] + 1, eqx.error_if(state[1], state[0] > 50, "no convergence")

        return x * lax.while_loop(lambda state: state[1] > 0, turn, (0, 1.0))[1]

    (finding,) = jd.explain(loss)(1.0).findings
    assert (finding.kind, finding.function) == ("failed_check", "turn")


def test_a_subnormal_number_is_compared_as_the_device_does():
    def loss(x):
        return lax.cond(x > 0, jnp.log, jnp.negative, x)

    x = np.float32(1e-40)
    assert jd.explain(loss)(x).ok == np.isfinite(jax.grad(loss)(x))


def test_call_chain_and_printed_forms():
    def layer(x):
        return jax.jit(log_loss)(x)

    def loss(params):
        return layer(params["<b>"])

    report = jd.explain(loss)({"<b>": X})
    (finding,) = report.findings
    assert [call.function for call in finding.calls] == ["layer", "loss"]
    assert finding.calls[0].line == layer.__code__.co_firstlineno + 1
    for text in ("return jnp.log(x).sum()", "log, in the forward pass", "[1]", "in layer"):
        assert text in str(report) and text in report._repr_html_()


def test_throw():
    report = jd.explain(jnp.sqrt)(0.0)
    assert report.findings[0].source == "report = jd.explain(jnp.sqrt)(0.0)"
    with pytest.raises(jd.GradientError, match="infinite slope") as caught:
        report.throw()
    assert caught.value.report is report
    assert pickle.loads(pickle.dumps(caught.value)).report == report


def test_at_a_point_patch_safe_is_recommended_and_a_second_where_is_not():
    def loss(x):
        return jnp.where(x == 0, 1.0, jnp.expm1(x) / x)

    (error,) = jd.explain(loss)(0.0).findings
    assert error.kind == "discarded_branch" and error.hint.startswith("jaxdiff.safe repairs it")
    assert "Taylor" in error.hint and "jnp.where(mask" not in error.hint
    assert jax.grad(jd.safe(loss))(0.0) == pytest.approx(0.5)
    assert jd.explain(jd.safe(loss))(0.0).findings == ()


def test_a_mask_that_multiplies_is_pointed_out():
    (finding,) = jd.explain(lambda x, m: (jnp.log(x) * m).sum())(X, 1.0 * (X > 0)).findings
    assert "Multiplying by a mask does not remove it" in finding.message


def test_a_nan_is_followed_through_a_test_for_it():
    def loss(x):
        y = jnp.log(x)
        return jnp.where(jnp.isnan(y).any(), jnp.nan, x.sum())

    assert jd.explain(loss)(X).findings[0].operation == "log"


def test_division_is_flagged_just_where_jax_loses_the_gradient():
    def loss(y):
        return 3e200 / y

    lost = jax.grad(loss)(4e200) == 0
    assert [f.kind for f in jd.explain(loss)(4e200).findings] == ["norm_overflow"] * bool(lost)


def test_python_may_read_the_other_arguments():
    def loss(x, mask):
        return log_loss(x[mask]) if mask.any() else 0.0

    assert jd.explain(loss)(X, X < 5).findings[0].operands == (-1,)
    assert not jd.explain(lambda x, n: log_loss(x + jnp.zeros(n)))(X, jnp.array(3)).ok


def test_nothing_is_donated_or_changed():
    def loss(x, counter):
        counter[...] += 1
        return log_loss(jax.jit(lambda x: x + 0, donate_argnums=0)(x)) * counter[...]

    x, counter = jnp.array(X), jax.new_ref(0.0)
    assert jd.explain(loss)(x, counter).findings[0].operation == "log"
    np.testing.assert_array_equal(x, X)
    assert counter[...] == 0


def test_nothing_is_donated_where_python_reads_a_mask():
    def loss(w, data, mask):
        return w * jnp.log(jax.jit(lambda x: x + 0, donate_argnums=0)(data)[mask]).sum()

    data = jnp.array([-1.0, 2.0])
    assert jd.explain(loss)(1.0, data, np.ones(2, bool)).findings[0].operation == "log"
    assert not data.is_deleted()


def test_sums_of_squares_of_any_type_and_layout_are_clean():
    def loss(x):
        misses = jnp.mean((jnp.argmax(x, -1) - 1) ** 2).astype(float)
        return misses + jnp.einsum("btd,btd->tb", x, x).sum()

    assert jd.explain(loss)(np.ones((2, 3, 4))).findings == ()


def test_safe_is_not_advised_where_it_would_follow_a_patch(monkeypatch):
    def loss(x):
        return jnp.nan_to_num(jnp.expm1(x) / x, nan=1.0)

    def following_the_patch(_):
        return lambda x: [jnp.where(x == 0, 1.0, loss(jnp.where(x == 0, 1.0, x)))]

    (finding,) = jd.explain(loss)(0.0).findings
    assert "safe repairs it" in finding.hint and "Taylor" in finding.hint
    monkeypatch.setattr("jaxdiff._explain.loss.safe", following_the_patch)
    (finding,) = jd.explain(loss)(0.0).findings
    assert "patched at this one point" in finding.hint


@pytest.mark.heavy
def test_a_cut_between_opposite_eigenvalues_is_a_warning():
    report = jd.explain(lambda a: jd.linalg.truncated_eigh(a, 1)[0].sum())(np.diag([2.0, -2, 1]))
    assert [finding.kind for finding in report.findings] == ["split_cluster"]


def test_the_advice_to_use_safe_keeps_has_aux():
    def loss(x):
        return jnp.nansum(jnp.sqrt(x)), jnp.sqrt(x)

    (finding,) = jd.explain(loss, has_aux=True)(np.array([-1.0, 1])).findings
    assert "safe(fun, has_aux=True)" in finding.hint


def test_effects_are_not_repeated(capsys):
    seen = []

    def loss(x, ids):
        def step(total, i):
            jax.debug.print("step {}", i, ordered=True)
            j = io_callback(lambda j: seen.append(int(j)) or j, i, jnp.arange(3)[i])
            return total + x[0] * j.astype(float), None

        return lax.scan(step, 0.0, ids)[0]

    report = jd.explain(loss)(X, np.array([0, 1, 5]))
    jax.effects_barrier()
    assert [f.kind for f in report.findings] == ["clamped_index"]
    assert capsys.readouterr().out == ""
    assert seen == [0, 1, 2]


def test_debug_flags_do_not_interfere():
    with jax.debug_nans(True), jax.disable_jit(), jax.transfer_guard("disallow"):
        assert jd.explain(log_loss)(X).findings[0].index == (1,)


def test_sharded_argument(cpus):
    mesh = jax.sharding.Mesh(np.array(cpus), ("i",))
    x = jax.device_put(np.array([1.0, 2, -3, 4]), jax.NamedSharding(mesh, jax.P("i")))
    assert jd.explain(log_loss)(x).findings[0].index == (2,)


def test_a_loss_that_jax_cannot_differentiate():
    def loss(x):
        return lax.while_loop(lambda x: x > 0.5, jnp.log, x) ** 0.5

    first, second = jd.explain(loss)(2.0).findings
    assert (first.kind, second.kind) == ("domain_error", "not_differentiable")
    with pytest.raises(ValueError, match=r"jaxdiff\.plan"):
        jd.explain(loss)(3.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jd.explain(X), "expected a function"),
        (lambda: jd.explain(log_loss, X), "second call"),
        (lambda: jd.explain(log_loss, ()), "position"),
        (lambda: jd.explain(log_loss, 1)(X), "names argument 1"),
        (lambda: jd.explain(log_loss)(x=X), "by position"),
        (lambda: jd.explain(log_loss)(np.arange(3)), "no float or complex array"),
        (lambda: jd.explain(jnp.log)(X), r"real scalar, got float64\[3\]"),
        (lambda: jd.explain(log_loss)(X + 0j), "real scalar, got complex128"),
        (lambda: jd.explain(lambda x: (x[0], x))(X), "pass has_aux=True"),
        (lambda: jd.explain(log_loss, has_aux=True)(X), "must return a pair"),
        (lambda: jd.explain(lambda x: x if x > 0 else -x)(1.0), "lax.cond"),
        (lambda: jax.jit(jd.explain(log_loss))(X), "outside jit"),
        (lambda: jax.vmap(jd.explain(log_loss))(X), "concrete arrays"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_deleted_argument():
    x = jnp.array(X)
    x.delete()
    with pytest.raises(ValueError, match="x has been donated or deleted"):
        jd.explain(log_loss)(x)


def test_nesting_beyond_pythons_limit():
    fun = log_loss
    for _ in range(sys.getrecursionlimit()):
        fun = lambda x, inner=fun: inner(x)  # noqa: E731
    with pytest.raises(ValueError, match="setrecursionlimit"):
        jd.explain(fun)(X)
