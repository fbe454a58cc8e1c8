"""Run-time checks, solvers, and the rules and primitives of installed packages."""

import importlib.util
import textwrap

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint

import jaxdiff as jd
from jaxdiff._explain import remedy

X = np.array([4.0, -1, 9])

PACKAGE = """
    import jax
    import jax.numpy as jnp
    from jax.extend.core import Primitive
    from jax.interpreters import ad, mlir

    @jax.custom_vjp
    def size(x):
        return jnp.abs(x)

    size.defvjp(lambda x: (size(x), x), lambda x, g: (g * x / jnp.abs(x),))

    def length(x):
        return jnp.sqrt(x @ x)

    second_p = Primitive("second")
    second_p.def_impl(lambda x, y: y)
    second_p.def_abstract_eval(lambda x, y: y)
    mlir.register_lowering(second_p, mlir.lower_fun(second_p.impl, multiple_results=False))
    ad.primitive_jvps[second_p] = lambda xs, ts: (second_p.bind(*xs), ts[1])
"""


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    path = tmp_path_factory.mktemp("env") / "site-packages" / "physics.py"
    path.parent.mkdir()
    path.write_text(textwrap.dedent(PACKAGE))
    spec = importlib.util.spec_from_file_location("physics", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def without_safe(monkeypatch):
    """Trying `safe` on a solver takes several times as long as the diagnosis."""
    monkeypatch.setattr(remedy, "TRIED_UP_TO", 0)


def test_the_fault_behind_a_failed_check(capfd):
    def loss(x):
        y = jnp.log(x)
        return eqx.error_if(y, jnp.isnan(y), "not a number").sum()

    fault, check = jd.explain(loss)(X).findings
    assert (fault.kind, fault.source) == ("domain_error", "y = jnp.log(x)")
    assert (check.kind, check.line) == ("failed_check", fault.line + 1)
    assert check.message == "a run-time check fails: not a number"
    assert capfd.readouterr() == ("", "")


def test_a_failed_check_is_an_error_at_its_own_call_and_iteration():
    @jax.jit
    def checked(x):
        return eqx.error_if(x, x < 0, "negative")

    def loss(xs):
        first = checked(xs[0])
        return lax.scan(lambda total, x: (total + checked(x), None), first, xs)[0]

    (finding,) = jd.explain(loss)(X).findings
    assert (finding.kind, finding.severity, finding.iteration) == ("failed_check", "error", (1,))
    assert finding.calls[0].line == loss.__code__.co_firstlineno + 2


def test_a_check_that_the_compiler_drops_is_no_finding():
    @jax.jit
    def loss(x):
        eqx.error_if(x, x < 0, "negative")
        return x.sum()

    assert jd.explain(loss)(X).findings == ()


def test_a_callback_that_raises():
    def loss(w, x):
        y = jnp.sqrt(x)
        return w * jax.pure_callback(np.asarray_chkfinite, y, y).sum()

    fault, check = jd.explain(loss)(1.0, X).findings
    assert (fault.operation, check.kind, check.line) == ("sqrt", "failed_check", fault.line + 1)
    assert "must not contain infs or NaNs" in check.message


def test_a_callback_in_a_branch_that_does_not_raise():
    def loss(w, x):
        y = lax.cond(x[1] < 0, lambda x: jax.pure_callback(np.negative, x, x), lambda x: x, x)
        return w * jnp.log(y).sum()

    assert jd.explain(loss)(1.0, X).findings[0].operands == (-4,)


@pytest.mark.parametrize("name", ["size", "length"])
def test_a_fault_in_a_package_gets_the_users_line_and_a_fix_for_the_user(package, name):
    def loss(x):
        return jnp.sum(getattr(package, name)(x))

    (finding,) = jd.explain(loss)(np.zeros(2)).findings
    assert (finding.file, finding.line) == (__file__, loss.__code__.co_firstlineno + 1)
    assert finding.kind != "custom_rule" and "physics.py:" in finding.message
    assert "hange what you pass to physics" in finding.hint and "jaxdiff.norm" not in finding.hint


def test_the_users_rule_is_blamed_through_a_packages_wrapper():
    @eqx.filter_custom_vjp
    def size(x):
        return jnp.abs(x)

    size.def_fwd(lambda _, x: (size(x), None))

    @size.def_bwd
    def _(residuals, g, perturbed, x):
        return g * x / jnp.abs(x)

    (finding,) = jd.explain(lambda x: size(x).sum())(np.zeros(2)).findings
    assert (finding.kind, finding.source) == ("custom_rule", "return g * x / jnp.abs(x)")


def test_a_packages_primitive_is_seen_through(package):
    def loss(x):
        unused = jnp.log(lax.stop_gradient(x))
        return package.second_p.bind(unused, jnp.sqrt(x)).sum()

    assert [f.operation for f in jd.explain(loss)(X).findings] == ["sqrt"]


def test_the_users_own_where_in_a_loop_is_no_rejected_step():
    def loss(w, xs):
        def step(h, x):
            return jnp.where(x > 0, h * jnp.sqrt(w * x), h), None

        return lax.scan(step, 1.0, xs)[0]

    (finding,) = jd.explain(loss)(1.0, X).findings
    assert finding.kind == "discarded_branch" and "solver" not in finding.message


@pytest.mark.heavy
def test_a_guard_in_a_field_that_stops_the_adjoint(without_safe):
    def field(y, t):
        return 1 - jnp.where(y > 0, jnp.sqrt(y), 0)

    (finding,) = jd.explain(lambda y: odeint(field, y, np.array([0.0, 1]))[-1].sum())(X).findings
    assert (finding.kind, finding.function, finding.operands) == (
        "discarded_branch",
        "field",
        (-1,),
    )
    assert finding.leaves == ("y",)


@pytest.mark.parametrize("moves", [True, False], ids=["error", "warning"])
@pytest.mark.heavy
def test_a_nan_that_ends_a_solvers_loop(without_safe, moves):
    def field(y, t):
        return jnp.sqrt(0.5 - t) - y

    def loss(w, start):
        return w * odeint(field, w * start if moves else start, np.array([0.0, 1]))[-1].sum()

    (finding,) = jd.explain(loss)(1.0, np.ones(3)).findings
    assert finding.kind == ("domain_error" if moves else "stalled_solver")
    assert finding.function == "field" and "gives up" in finding.message
