"""What an installed package makes for itself is a warning. What the user gives it is not."""

import dataclasses
import functools
import importlib.util
import json
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdiff as jd

SOURCE = """
import dataclasses, functools
import jax, jax.numpy as jnp, numpy as np
import jaxdiff as jd

TABLE = np.array([1.0, 2.0, 3.0])
rule_traces = []

def tabled(x): return x * TABLE + np.arange(3.0)
def table(): return TABLE
def large(x): return x[0] * np.ones(20_000)
def scale(x, w): return x * w
def log_scale(x, w): return x * np.log(w)
def scale_by_field(x, config): return x * config.w
def scale_by_result(x, fun): return x * fun()
def apply(fun, x): return tabled(fun(x))
def scaler(w): return lambda x: x * np.exp(w)
def shifter(by):
    by = np.reshape(by, (1,))
    return lambda x: x + by
def count(w): return len(w)
def checked(x): return jd.jit(tabled)(x)
jitted = jax.jit(tabled)

class Layer:
    def __init__(self, w=None): self.w = np.ones(3) if w is None else 2 * w
    def __call__(self, x): return x * self.w

@jax.tree_util.register_pytree_node_class
class Model:
    def __init__(self, mass, order): self.mass, self.order = mass, order
    def tree_flatten(self): return [self.mass], Static(self.order)
    @classmethod
    def tree_unflatten(cls, static, leaves): return cls(*leaves, static.array)

class Static:
    def __init__(self, array): self.array = array

def model(): return Model(jnp.ones(3), np.array([2, 0, 1]))
def step(model, x): return (x * model.mass)[model.order]
def reset(model): return Model(np.zeros(3), model.order)

def positive(x):
    def fail(x): raise ValueError("not positive")
    return jax.lax.cond(x.min() > 0, lambda: x, lambda: jax.pure_callback(fail, x, x))

def sort_on_host(x): return jax.pure_callback(lambda x: np.sort(x), x, x)
def on_host(fun, x): return jax.pure_callback(lambda x: fun(x), x, x)

@jax.custom_jvp
def own_rule(x): return 2 * x
own_rule.defjvp(lambda xs, ts: rule_traces.append(None) or (2 * xs[0], 2 * ts[0]))

def with_slope(slope):
    fun = jax.custom_vjp(lambda x: x)
    fun.defvjp(lambda x: (x, None), lambda _, g: (slope(g) if callable(slope) else g * slope,))
    return fun
"""
W = np.array([4.0, 5.0, 6.0])


@pytest.fixture
def install(tmp_path, monkeypatch):
    def load(name="solvers", origin=None):
        site = tmp_path / "site-packages"
        (info := site / f"{name}-1.0.dist-info").mkdir(parents=True)
        (info / "RECORD").write_text(f"{name}.py,,\n")
        if origin:
            (info / "direct_url.json").write_text(json.dumps({"url": origin, "dir_info": {}}))
        (file := site / f"{name}.py").write_text(SOURCE)
        spec = importlib.util.spec_from_file_location(name, file)
        monkeypatch.setitem(sys.modules, name, importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules[name])
        return sys.modules[name]

    return load


@pytest.fixture
def lib(install):
    return install()


def findings(fun):
    """Those of `check_placement`, whose errors must be those of `jd.jit`, before and after it."""

    def errors():
        try:
            jd.jit(fun).trace(jnp.ones(3))
        except jd.PlacementError as error:
            return {(f.kind, f.message) for f in error.report.findings}
        return set()

    first, found = errors(), jd.check_placement(fun)(jnp.ones(3)).findings
    assert first == errors() == {(f.kind, f.message) for f in found if f.severity == "error"}
    return found


@dataclasses.dataclass
class Config:
    w: np.ndarray

    def field(self, x):
        return -x


def test_small_constants_are_one_warning_at_the_users_line(lib):
    def fun(x):
        return lib.tabled(x)

    (found,) = findings(fun)
    assert (found.kind, found.severity) == ("host_constant", "warning")
    assert found.message == "solvers builds 2 small host arrays of its own (48 B) into the program."
    assert found.source == "return lib.tabled(x)"
    np.testing.assert_array_equal(jd.jit(fun)(jnp.ones(3)), [1, 3, 5])
    assert jd.check_placement(fun, allow="host_constant")(jnp.ones(3)).findings == ()


ITS_OWN = {
    "the function itself": lambda lib: lib.tabled,
    "transformed": lambda lib: jax.grad(lambda x: jax.checkpoint(lib.tabled)(x).sum()),
    "in a jit": lambda lib: lambda x: lib.jitted(x),
    "in a warm jit": lambda lib: (lib.jitted(jnp.ones(3)), lambda x: lib.jitted(x))[1],
    "in an object made while tracing": lambda lib: lambda x: lib.Layer()(x),
    "a number that it gave an axis": lambda lib: lib.shifter(1.0),
    "static in its pytree": lambda lib: functools.partial(lib.step, lib.model()),
    "in a pytree that the user returns": lambda lib: lambda x: lib.reset(lib.model()),
    "beside a method's unused data": lambda lib: lambda x: lib.apply(Config(W).field, x),
    "beside a shape": lambda lib: lambda x: lib.tabled(x).reshape(np.array([3, 1])),
}


@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.parametrize("case", ITS_OWN)
def test_its_own_arrays_pass(lib, case, x64):
    with jax.enable_x64(x64):
        assert {f.severity for f in findings(ITS_OWN[case](lib))} == {"warning"}


def with_mass(lib, w):
    model = lib.model()
    model.mass = w
    return model


THE_USERS = {
    "passed": lambda lib, w: lambda x: lib.tabled(lib.scale(x, w)),
    "made and passed": lambda lib, w: lambda x: lib.scale(x, w + 1),
    "computed on": lambda lib, w: lambda x: lib.log_scale(x, w),
    "computed on under vmap": lambda lib, w: lambda x: jax.vmap(lib.log_scale, (0, None))(x, w),
    "in the user's object": lambda lib, w: lambda x: lib.scale_by_field(x, Config(w)),
    "returned to it": lambda lib, w: lambda x: lib.scale_by_result(x, lambda: w),
    "closed over": lambda lib, w: lambda x: lib.apply(lambda y: y * w, x),
    "bound": lambda lib, w: functools.partial(lib.scale, w=w),
    "of one entry": lambda lib, w: lib.shifter(np.array([1.0])),
    "in its closure": lambda lib, w: lib.scaler(w),
    "in its transformed closure": lambda lib, w: lambda x, f=jax.jit(lib.scaler(w)): f(x),  # noqa: B008
    "in its object": lambda lib, w: lib.Layer(w),
    "in its object made while tracing": lambda lib, w: lambda x: lib.Layer(w)(x),
    "a leaf of its pytree": lambda lib, w: lambda x: lib.step(with_mass(lib, w), x),
    "its table, used by the user": lambda lib, w: lambda x: x * lib.table(),
    "its attribute, used by the user": lambda lib, w: lambda x: x * lib.Layer().w,
    "in its rule": lambda lib, w: lambda x, f=lib.with_slope(w): f(x),  # noqa: B008
    "in code that its rule calls": lambda lib, w: lambda x: lib.with_slope(lambda g: g * w)(x),
}


@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.parametrize("case", THE_USERS)
def test_the_users_arrays_are_errors(lib, case, x64):
    with jax.enable_x64(x64):
        found = findings(THE_USERS[case](lib, W.copy()))
    errors = {(f.kind, f.file) for f in found if f.severity == "error"}
    assert errors == {("host_constant", __file__)}


def test_the_error_names_the_variable_and_where_it_reaches_jax(lib):
    def fun(x):
        return lib.tabled(lib.scale(x, W))

    error, warning = findings(fun)
    assert "W = jaxdiff.to_device(W)" in error.hint and "solvers.py:" in error.hint
    assert warning.severity == "warning"


def test_a_static_argument_of_a_packages_function_is_searched(lib):
    layer = lib.Layer(W)
    assert not jd.check_placement(lib.apply, static_argnums=0)(layer, jnp.ones(3)).ok


def test_an_array_that_only_another_package_reads_is_no_fault(lib, install):
    other = install("other")
    assert [f.severity for f in findings(lambda x: lib.tabled(x) * other.count(W))] == ["warning"]


def test_a_cached_array_of_the_users_is_not_taken_for_an_equal_table(lib):
    w = lib.TABLE.copy()
    inner = jax.jit(lambda x: x * w)
    inner(jnp.ones(3))
    assert findings(lambda x: lib.tabled(inner(x)))[0].severity == "error"


def test_a_large_constant_is_an_error(lib):
    (found,) = findings(lambda x: lib.large(x))
    assert found.severity == "error"
    assert "(156.2 kB), is built into the program by solvers" in found.message


def test_only_its_error_callbacks_are_warnings(lib):
    def fail(x):
        raise ValueError

    assert [(f.kind, f.severity) for f in findings(lib.positive)] == [("callback", "warning")]
    for fun in (
        lib.sort_on_host,
        functools.partial(lib.on_host, fail),
        lambda x: lax.cond(x[0] > 0, lambda: x, lambda: jax.pure_callback(fail, x, x)),
    ):
        assert [(f.kind, f.severity) for f in findings(fun)] == [("callback", "error")]


def test_its_rules_are_not_traced_and_the_function_only_once(lib):
    traces = []
    jd.jit(lambda x: traces.append(None) or lib.positive(lib.own_rule(lib.tabled(x))))(jnp.ones(3))
    assert (len(traces), lib.rule_traces) == (1, [])


def test_an_array_after_a_long_clean_stretch_is_found(lib):
    def fun(x):
        sum(map(lambda i: i, range(400_000)))  # noqa: C417
        return lib.scale(lib.tabled(x), W)

    with jax.checking_leaks():
        assert [f.severity for f in findings(jax.checkpoint(fun))] == ["error", "warning"]


@pytest.mark.parametrize("exists", [True, False])
def test_a_project_installed_from_a_local_directory_is_the_users(install, tmp_path, exists):
    project = install(origin=(tmp_path if exists else tmp_path / "elsewhere").as_uri())
    assert {f.severity for f in findings(project.tabled)} == {"error" if exists else "warning"}


def test_a_package_that_asks_for_the_check_is_the_users(install):
    with pytest.raises(jd.PlacementError):
        install("application").checked(jnp.ones(3))


def test_a_backward_rule_beneath_equinoxs_wrapper():
    op = eqx.filter_custom_vjp(lambda x: x)
    op.def_fwd(lambda _, x: (x, None))
    op.def_bwd(lambda _, g, *rest: g * W)
    assert "g * W" in findings(op)[0].source


def test_an_equinox_model_is_checked_whole():
    def step(model, x, *, key):
        return model, eqx.filter_grad(lambda model: model(x, key=key).sum())(model)

    key = jax.random.key(0)
    model = eqx.nn.Sequential([eqx.nn.MLP(3, 3, 4, 1, key=key), eqx.nn.Dropout()])
    check = jd.check_placement(step)
    assert check(model, jnp.ones(3), key=key).findings == ()
    faulty = eqx.tree_at(lambda m: m.layers[0].layers[1].bias, model, W)
    (found,) = check(faulty, jnp.ones(3), key=key).findings
    assert found.path == "model.layers[0].layers[1].bias"
