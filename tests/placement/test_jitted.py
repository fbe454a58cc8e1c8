"""`jd.jit` checks its arguments, and otherwise behaves as `jax.jit`."""

import contextlib
import copy
import functools
import gc
import inspect
import pickle
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from jax.experimental.compute_on import compute_on

import jaxdiff as jd
from jaxdiff._placement.check import Checker


def faults(fun, *args, **kwargs):
    with pytest.raises(jd.PlacementError) as caught:
        fun(*args, **kwargs)
    return [(f.kind, f.path or f.source) for f in caught.value.report.findings]


def on(device):
    return jax.device_put(jnp.ones(2), device)


def sharding(devices, *spec, **options):
    return jax.NamedSharding(jax.sharding.Mesh(np.array(devices), ("i",)), jax.P(*spec), **options)


def total(params, *rest, scale=1.0, **extra):
    return scale * sum(jnp.sum(x) for x in jax.tree.leaves((params, rest, extra)))


@pytest.mark.parametrize("warm", [False, True])
def test_numpy_arguments_are_named(warm):
    def call(fun, x):
        return fun({"layers": [jnp.ones(2), x]}, 1.0, x, scale=x, other=(x,))

    fun = jd.jit(total)
    for _ in range(2 * warm):
        call(fun, jnp.ones(2))
    paths = ["params['layers'][1]", "rest[1]", "other[0]", "scale"]
    for _ in range(2):
        assert faults(call, fun, np.ones(2)) == [("host_argument", path) for path in paths]


def test_warm_calls_run_no_check_in_python(monkeypatch):
    fun, sizes = jd.jit(total), [1, 2, 3]
    for size in sizes:
        fun(jnp.zeros(size))
    monkeypatch.setattr(Checker, "_enforce", None)
    assert [fun(jnp.ones(size)) for size in sizes] == sizes


def test_a_plain_jit_of_the_same_function_opens_no_gap():
    jax.jit(total)(np.ones(2))
    jd.jit(total, allow="host_argument")(np.ones(2))
    assert faults(jd.jit(total), np.ones(2)) == [("host_argument", "params")]


@pytest.mark.parametrize("x", [2.0, np.float64(2), np.array(2.0)], ids=repr)
def test_scalars_pass(x):
    assert jd.jit(total)(x, scale=x) == 4


@pytest.mark.parametrize("transform", [jax.grad, jax.vmap])
def test_numpy_beneath_a_transformation(transform):
    assert faults(transform(jd.jit(total)), np.ones((2, 2))) == [("host_argument", "params")]


class Foreign:
    shape, dtype = (2,), np.dtype("float64")

    def __array__(self, dtype=None, copy=None):
        return np.ones(2)


def test_other_libraries_arrays():
    assert faults(jd.jit(total), [Foreign()]) == [("host_argument", "params[0]")]
    assert [f.path for f in jd.check_placement(total)([Foreign()]).findings] == ["params[0]"]


class Table(tuple):
    """A hashable pytree with a NumPy array in it."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__


jax.tree_util.register_pytree_node(Table, lambda t: (tuple(t), None), lambda _, xs: Table(xs))


@pytest.mark.parametrize(
    "options", [{"static_argnums": 1}, {"static_argnums": -1}, {"static_argnames": "table"}]
)
def test_static_arguments_are_not_inspected(options):
    fun, table = jd.jit(lambda x, table: x * len(table[0]), **options), Table([np.ones(3)])
    assert fun(1.0, table) == fun(1.0, table) == 3
    assert faults(fun, np.ones(2), table) == [("host_argument", "x")]
    if options != {"static_argnums": -1}:
        assert fun(1.0, table=table) == 3


def test_decorators_and_methods():
    class Model:
        @jd.jit(static_argnums=0)
        def first(self, x):
            """Adds one."""
            return x + 1

        @functools.partial(jd.jit, static_argnames="self")
        def second(self, x):
            return x + 2

    assert (Model().first(1), Model().second(1)) == (2, 3)
    assert faults(Model().first, np.ones(2)) == [("host_argument", "x")]
    assert (Model.first.__name__, Model.first.__doc__) == ("first", "Adds one.")
    assert list(inspect.signature(Model().first).parameters) == ["x"]


def test_attributes_are_kept():
    def fun(x):
        return x

    fun.tag = "mine"
    assert jd.jit(fun).tag == jd.jit(jax.jit(fun)).tag == "mine"
    assert faults(jd.jit(jd.jit(fun, allow="host_argument")), np.ones(2)) == [
        ("host_argument", "x")
    ]


def test_a_clean_report_equals_an_empty_one():
    report = jd.check_placement(total)(1.0)
    assert report == jd.Report()
    assert hash(report) == hash(jd.Report())


def test_stages():
    fun, x = jd.jit(total), jax.ShapeDtypeStruct((2,), float)
    assert fun.lower(x).compile()(jnp.ones(2)) == 2
    assert fun.trace(x).out_info.shape == fun.eval_shape(x).shape == ()
    assert "jit_total" in fun.lower(x).as_text()
    assert jax.export.export(fun, platforms=["cuda"])(x).platforms == ("cuda",)
    for stage in (fun.lower, fun.trace, fun.eval_shape):
        assert faults(stage, np.ones(2)) == [("host_argument", "params")]


def test_clear_cache():
    traces = []
    fun = jd.jit(lambda x: traces.append(None) or x)
    for expected, clear in enumerate([fun.clear_cache, jax.clear_caches, fun.clear_cache], 1):
        fun(1.0), fun(1.0)
        assert len(traces) == expected
        clear()


def test_under_transformations():
    fun, x = jd.jit(lambda x: jnp.sum(x**3)), jnp.arange(3.0)
    np.testing.assert_allclose(jax.jit(jax.hessian(fun))(x), np.diag(6 * x))
    np.testing.assert_allclose(jax.vmap(jax.grad(fun))(x), 3 * x**2)
    assert jd.jit(fun)(x) == fun(x) == 9
    with jax.disable_jit():
        assert fun(x) == 9


def test_keys_and_refs():
    key, ref = jax.random.key(0), jax.new_ref(jnp.zeros(2))

    @jd.jit
    def fill(ref, other):
        ref[...] = jax.random.uniform(key, (2,)) + jax.random.uniform(other, (2,))

    fill(ref, key)
    np.testing.assert_allclose(ref[...], 2 * jax.random.uniform(key, (2,)))


def test_shardings(cpus):
    split, whole = sharding(cpus, "i"), sharding(cpus)
    fun = jd.jit(lambda x: {"y": [x, x]}, in_shardings=split, out_shardings=whole)
    assert fun(jax.device_put(jnp.ones(4), split))["y"][1].sharding == whole


def test_copy_and_pickle():
    fun = jd.jit(jnp.sin, allow=["host_argument"])
    for twin in (
        copy.deepcopy(fun),
        pickle.loads(pickle.dumps(jd.jit(abs, allow="host_argument"))),
    ):
        np.testing.assert_array_equal(twin(np.zeros(2)), 0)


def test_fresh_closures_are_freed():
    def run(w):
        def fun(x):
            return x * w * jnp.array([1.0, 2.0])

        jitted = jd.jit(fun)
        jitted(jnp.ones(2)), jitted(jnp.ones(2))
        return weakref.ref(fun), weakref.ref(w)

    references = [ref for i in range(3) for ref in run(jnp.full(2, float(i)))]
    gc.collect()
    assert [ref() for ref in references] == [None] * 6


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"allow": ["host_constants"]}, ValueError, "Did you mean 'host_constant'"),
        ({"allow": True}, TypeError, "must list finding kinds"),
        ({"device": 0}, TypeError, "must be a jax.Device"),
        ({"device": []}, TypeError, "non-empty"),
        ({"static_argnum": 0}, TypeError, "static_argnum"),
    ],
)
def test_wrong_options(options, error, text):
    with pytest.raises(error, match=text):
        jd.jit(total, **options)


def test_device_narrows_also_on_warm_calls(cpus):
    assert jd.jit(total)(on(cpus[3])) == jd.jit(total, device="cpu")(on(cpus[3])) == 2
    fun = jd.jit(total, device=cpus[1:3])
    for x in (on(cpus[1]), on(cpus[1]), jax.device_put(on(cpus[1]), sharding(cpus[1:3], "i"))):
        assert fun(x) == 2
    for x in (on(cpus[0]), jnp.ones(2), jax.device_put(on(cpus[1]), sharding(cpus[2:], "i"))):
        assert faults(fun, x) == [("wrong_device", "params")]


def test_uncommitted_calls_run_on_the_device(cpus):
    device = cpus[2]
    with jax.default_device(device):
        x = jnp.ones(2)
    fun = jd.jit(total, device=device)
    for argument in (1.0, 1.0, x, x):
        assert fun(argument).devices() == {device}
    assert faults(fun, jnp.ones(2)) == [("wrong_device", "params")]


def test_missing_platform():
    assert faults(jd.jit(total, device="tpu"), 1.0) == [("missing_device", None)]
    assert not jd.check_placement(total, device="tpu")(1.0).ok
    with pytest.raises(jd.PlacementError, match="python -m jaxdiff doctor"):
        jd.jit(total, device="tpu")(1.0)
    assert jd.jit(total, device="tpu", allow="missing_device")(1.0) == 1


def test_asking_for_a_gpu_after_a_fall_back_to_the_cpu():
    with contextlib.suppress(RuntimeError):
        pytest.skip(f"JAX has a GPU: {jax.devices('gpu')}")
    with pytest.raises(jd.PlacementError, match=r"(?s)'gpu'.*runs on 'cpu'.*jaxdiff doctor"):
        jd.jit(total, device="gpu")(1.0)
    assert faults(jd.to_device, np.ones(2), "gpu") == [("missing_device", None)]


def test_in_shardings_off_the_target(cpus):
    options = {"in_shardings": sharding(cpus[1:2])}
    inner = jax.jit(total, **options)

    def outer(x):
        return inner(x)

    assert faults(jd.jit(outer, device=cpus[0]), jnp.ones(2)) == [("transfer", "return inner(x)")]
    ((kind, _),) = faults(jd.jit(total, device=cpus[0], **options), jnp.ones(2))
    assert kind == "transfer"
    assert jd.jit(total, device=cpus[:2], **options)(jnp.ones(2)) == 2


def test_a_mesh_off_the_target_also_on_warm_calls(cpus):
    fun = jd.jit(total, device=cpus[:2])
    with jax.set_mesh(sharding(cpus[:2]).mesh):
        assert fun(1.0) == fun(1.0) == 1
    with jax.set_mesh(sharding(cpus[2:]).mesh):
        assert [kind for kind, _ in faults(fun, 1.0)] == ["wrong_device"]


def test_a_ref_on_another_device(cpus):
    near, far = jax.new_ref(on(cpus[0])), jax.new_ref(on(cpus[1]))
    fun = jd.jit(lambda ref: ref[...].sum(), device=cpus[0])
    assert fun(near) == fun(near) == 2
    assert faults(fun, far) == [("wrong_device", "ref")]
    assert [kind for kind, _ in faults(jd.jit(lambda: far[...], device=cpus[0]))] == [
        "wrong_device"
    ]


@pytest.mark.parametrize("mode", [jax.grad, jax.jacfwd, jax.jacrev, jax.hessian])
@pytest.mark.heavy
def test_derivatives_of_uncommitted_calls_run_on_the_device(mode, cpus):
    for fun in (lambda s: s**3, lambda s: 2 * s * s):
        result = mode(jd.jit(fun, device=cpus[1]))(1.0)
        assert (result, result.devices()) == (mode(fun)(1.0), {cpus[1]})


def test_computing_on_the_host():
    def fun(x):
        return compute_on(jnp.sin, compute_type="device_host", out_memory_spaces=space)(x)

    def in_context(x):
        with compute_on("device_host"):
            return jnp.linalg.norm(x)

    space = jax.memory.Space.Device
    takes_function = "out_memory_spaces" in inspect.signature(compute_on).parameters
    ((kind, source),) = faults(jd.jit(fun if takes_function else in_context), jnp.ones(2))
    assert (kind, source[:6]) == ("transfer", "return")


def test_host_memory(cpus):
    fun = jd.jit(total)
    fun(jax.device_put(on(cpus[0]), sharding(cpus[:1])))
    x = jax.device_put(on(cpus[0]), sharding(cpus[:1], memory_kind="pinned_host"))
    assert faults(fun, x) == [("host_memory", "params")]


def test_closure_on_another_device(cpus):
    w = on(cpus[1])

    def fun(x):
        return x * w

    assert faults(jd.jit(fun, device=cpus[0]), 1.0) == [("wrong_device", "return x * w")]


@pytest.mark.parametrize("where", ["host", "device"])
def test_transfers(where, cpus):
    place = jax.memory.Space.Host if where == "host" else cpus[1]

    def fun(x):
        return jax.device_put(x, place)

    found = faults(jd.jit(fun, device=cpus[0]), on(cpus[0]))
    assert found == [("transfer", "return jax.device_put(x, place)")]


def test_results_sent_to_the_host(cpus):
    host = sharding(cpus[:1], memory_kind="pinned_host")
    check = jd.check_placement(lambda x: (x, [x[:1]]), out_shardings=(None, host))
    (finding,) = check(on(cpus[0])).findings
    assert (finding.kind, "float64[1]" in finding.message) == ("transfer", True)


def test_donated_argument_used_again():
    step, x = jd.jit(lambda state: state + 1, donate_argnums=0), jnp.ones(2)
    step(step(x))
    assert x.is_deleted()
    assert faults(step, x) == [("deleted_buffer", "state")]


@pytest.mark.parametrize("warm", [False, True])
def test_donated_twice(warm):
    step, x = jd.jit(lambda a, b: (a + 1, b + 1), donate_argnames="a"), jnp.ones(2)
    if warm:
        step(jnp.ones(2), jnp.ones(2))
    assert faults(step, x, x) == [("donated_twice", "b")]
    assert not x.is_deleted()


def test_two_arrays_that_share_a_donated_buffer():
    step, x = jd.jit(lambda a, b: (a + 1, b + 1), donate_argnums=(0, 1)), jnp.ones(2) + 1
    alias = jd.to_device(x, x.device)
    assert [(f.kind, f.path) for f in jd.check_placement(step)(x, alias).findings] == [
        ("donated_twice", "b")
    ]
    assert faults(step, x, alias) == [("donated_twice", "b")]
    assert jd.check_placement(step)(x, jnp.copy(x)).ok
    assert jd.check_placement(step)(jnp.ones(0), jnp.zeros(0)).ok


@pytest.mark.parametrize("jit", [jax.jit, jd.jit])
def test_checking_a_jitted_function_uses_its_options(jit):
    class Model:
        @functools.partial(jit, static_argnums=(0, 3), donate_argnames="a")
        def step(self, a, b, n):
            return (a + b).reshape(n, -1)

    x = jnp.ones(2)
    for fun in (
        Model().step,
        jit(lambda a, b, n: a.reshape(n), static_argnums=2, donate_argnums=0),
    ):
        assert jd.check_placement(fun)(x, x + 1, 2).ok
        assert [f.kind for f in jd.check_placement(fun)(x, x, n=2).findings] == ["donated_twice"]
        assert jd.check_placement(fun, donate_argnums=())(x, x, 2).ok


def test_checking_a_jitted_function_uses_its_device_and_allowances(cpus):
    fun = jd.jit(total, device=cpus[1], allow="host_argument")
    report = jd.check_placement(fun)(np.ones(2), on(cpus[0]))
    assert [f.kind for f in report.findings] == ["wrong_device"]
    assert jd.check_placement(fun, device=cpus[0])(np.ones(2), on(cpus[0])).ok


def test_allow_does_not_hide_the_refusal_of_an_inner_jit():
    inner = jd.jit(total)
    report = jd.check_placement(lambda x: x * inner(np.ones(2)), allow="host_argument")(1.0)
    assert [(f.kind, f.path) for f in report.findings] == [("host_argument", "params")]


def test_deleted_closure_and_residual():
    w = jnp.ones(2)
    _, pullback = jax.vjp(lambda x: x * w, jnp.ones(2))
    for leaf in [w, *jax.tree.leaves(pullback)]:
        leaf.delete()

    def fun(x):
        return x * w

    assert faults(jd.jit(fun), 1.0) == [("deleted_buffer", "return x * w")]
    ((kind, path),) = faults(jd.jit(lambda back, g: back(g)), pullback, jnp.ones(2))
    assert (kind, path[:4]) == ("deleted_buffer", "back")


@pytest.mark.parametrize("callback", [jax.pure_callback, io_callback])
def test_callbacks_are_errors(callback):
    def fun(x):
        return callback(np.negative, x, x)

    assert faults(jd.jit(fun), jnp.ones(2)) == [("callback", "return callback(np.negative, x, x)")]
    np.testing.assert_array_equal(jd.jit(fun, allow=["callback"])(jnp.ones(2)), -1)


def test_a_callback_in_the_solver_of_a_root_is_an_error():
    def solve(_, y):
        return jax.pure_callback(np.negative, y, y)

    fun = jd.jit(lambda x: jax.lax.custom_root(lambda y: y + x, x, solve, lambda _, b: b))
    assert faults(fun, jnp.ones(2)) == [("callback", "return jax.pure_callback(np.negative, y, y)")]


def test_debugging_is_a_warning_and_the_check_runs_nothing():
    seen = []

    def fun(x):
        jax.debug.print("{}", x)
        jax.debug.callback(seen.append, x)
        return x

    report = jd.check_placement(fun)(np.ones(2))
    assert [f.kind for f in report.findings] == ["host_argument", *["debug_callback"] * 2]
    assert report.findings[1].source == 'jax.debug.print("{}", x)'
    assert not seen
    jd.jit(fun)(1.0)
    jax.effects_barrier()
    assert seen == [1.0]


def test_error_pickles():
    with pytest.raises(jd.PlacementError) as caught:
        jd.check_placement(total)(np.ones(2)).throw()
    twin = pickle.loads(pickle.dumps(caught.value))
    assert type(twin) is jd.PlacementError
    assert (twin.report, str(twin)) == (caught.value.report, str(caught.value))


@pytest.mark.heavy
def test_decorating_starts_no_backend():
    code = (
        "import sys, jax, jaxdiff\n"
        "jaxdiff.jit(abs, device='gpu')\n"
        "jax.config.update('jax_num_cpu_devices', 2)\n"  # JAX refuses this once it has started.
        "assert 'optax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=jd.__path__[0] + "/..")
