"""`explain` of a value alone, of forward mode, and of a Hessian."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdiff as jd
from tests.explain import planted

X = np.array([4.0, 0, 9])


def test_the_value_of_any_outputs():
    def fun(x, name):
        return {"name": name, "count": (x > 0).sum(), "logs": [jnp.sqrt(x), jnp.log(x - 5)]}

    (finding,) = jd.explain(fun, mode="value")(X, "a").findings
    assert (finding.operation, finding.outputs) == ("log", ("result['logs'][1]",))
    assert "spoils:" in str(finding) and not finding.leaves
    assert jd.explain(fun, mode="value")(X + 6, "a").findings == ()


def test_the_value_of_a_function_of_integers_that_python_reads():
    def schedule(step):
        fraction = step.astype(float) / 300
        return jnp.sqrt(1 - fraction) if float(fraction) > 0.5 else 1.0

    (finding,) = jd.explain(schedule, mode="value")(jnp.array(600)).findings
    assert (finding.kind, finding.phase, finding.operands) == ("domain_error", "forward", (-1,))


def test_a_clamped_index_in_a_value():
    report = jd.explain(lambda x, i: (x, x[i]), mode="value")(X, np.array([0, 5]))
    assert [(f.kind, f.index) for f in report.findings] == [("clamped_index", (1,))]


def test_forward_mode_of_a_loop_that_has_no_reverse_mode():
    def fun(x):
        return lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, jnp.sqrt(s[1]) - 1), (0, x))

    (finding,) = jd.explain(fun, mode="jvp")(np.array([100.0, 4])).findings
    assert (finding.kind, finding.iteration, finding.index) == ("singular_point", (2,), (1,))
    assert finding.outputs == ("result[1]",)
    assert jd.explain(fun, mode="jvp")(np.array([100.0])).findings == ()
    with pytest.raises(ValueError, match="mode='jvp'"):
        jd.explain(lambda x: fun(x)[1])(100.0)


def test_a_fault_that_only_reverse_mode_has():
    def fun(x):
        return jnp.where(x > 0, jnp.sqrt(x), 0).sum()

    assert jd.explain(fun, mode="jvp")(X - 1).ok and not jd.explain(fun)(X - 1).ok


def test_a_finite_wrong_tangent():
    def fun(x):
        return jnp.where(x == 0, 1, jnp.expm1(x) / jnp.where(x == 0, 1, x))

    assert [f.kind for f in jd.explain(fun, mode="jvp")(X).findings] == ["point_patch"]


def test_a_fault_at_second_order():
    def loss(params):
        return jnp.sum(params["a"] ** 1.5 + params["b"] ** 2)

    params = {"a": X, "b": X}
    assert jd.explain(loss)(params).findings == ()
    (finding,) = jd.explain(loss, mode="hessian")(params).findings
    assert (finding.kind, finding.index, finding.leaves) == (
        "singular_point",
        (1,),
        ("params['a']",),
    )
    assert "second derivative" in finding.message


@pytest.mark.heavy
def test_a_finite_wrong_hessian():
    def sinc(x):
        away = jnp.where(x == 0, 1, x)
        return jnp.where(x == 0, 1, jnp.sin(away) / away)

    assert jd.explain(sinc)(0.0).findings == () and jax.hessian(sinc)(0.0) == 0
    (finding,) = jd.explain(sinc, mode="hessian")(0.0).findings
    assert (finding.kind, finding.function) == ("point_patch", "sinc")
    assert jd.explain(jd.safe(sinc), mode="hessian")(0.0).findings == ()


def test_an_unknown_mode():
    with pytest.raises(ValueError, match="'grad', 'value', 'jvp', 'hessian'"):
        jd.explain(jnp.sin, mode="forward")


ERRORS = [
    n
    for n, case in planted.CASES.items()
    if "tied" not in n
    and case.kind
    in ("discarded_branch", "norm_at_zero", "singular_point", "overflow", "underflow", "empty_mask")
]


@pytest.mark.slow
@pytest.mark.parametrize("name", ERRORS)
def test_a_step_that_takes_the_gradient_itself(name):
    case = planted.CASES[name]
    (finding,) = jd.explain(jax.value_and_grad(case.fun), mode="value")(*case.args).findings
    assert finding.line == case.line
    if case.kind == "discarded_branch":
        assert "jaxdiff.safe repairs it" in finding.hint
    elif name != "invariant_of_a_scan":  # JAX moves its root out of the loop, and not the division.
        assert finding.kind == case.kind
