"""`jd.jit` checks its arguments, and otherwise behaves as `jax.jit`."""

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

import jaxdiff as jd
from jaxdiff._placement.check import Checker


def faults(fun, *args, **kwargs):
    with pytest.raises(jd.PlacementError) as caught:
        fun(*args, **kwargs)
    return [(f.kind, f.path or f.source) for f in caught.value.report.findings]


def on(i, x=(1.0, 1.0)):
    return jax.device_put(jnp.array(x), jax.devices()[i])


def sharding(ids, *spec, **options):
    mesh = jax.sharding.Mesh(np.array(jax.devices())[list(ids)], ("i",))
    return jax.NamedSharding(mesh, jax.P(*spec), **options)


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


def test_shardings():
    split, whole = sharding(range(4), "i"), sharding(range(4))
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


def test_device_narrows_also_on_warm_calls():
    devices = jax.devices()
    assert jd.jit(total)(on(3)) == jd.jit(total, device="cpu")(on(3)) == 2
    fun = jd.jit(total, device=devices[1:3])
    for x in (on(1), on(1), jax.device_put(on(1), sharding([1, 2], "i"))):
        assert fun(x) == 2
    for x in (on(0), jnp.ones(2), jax.device_put(on(1), sharding([2, 3], "i"))):
        assert faults(fun, x) == [("wrong_device", "params")]


def test_uncommitted_calls_run_on_the_device():
    device = jax.devices()[2]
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


def test_host_memory():
    fun = jd.jit(total)
    fun(jax.device_put(on(0), sharding([0])))
    x = jax.device_put(on(0), sharding([0], memory_kind="pinned_host"))
    assert faults(fun, x) == [("host_memory", "params")]


def test_closure_on_another_device():
    w = on(1)

    def fun(x):
        return x * w

    assert faults(jd.jit(fun, device=jax.devices()[0]), 1.0) == [("wrong_device", "return x * w")]


@pytest.mark.parametrize("where", ["host", "device"])
def test_transfers(where):
    place = jax.memory.Space.Host if where == "host" else jax.devices()[1]

    def fun(x):
        return jax.device_put(x, place)

    found = faults(jd.jit(fun, device=jax.devices()[0]), on(0))
    assert found == [("transfer", "return jax.device_put(x, place)")]


def test_results_sent_to_the_host():
    host = sharding([0], memory_kind="pinned_host")
    check = jd.check_placement(lambda x: (x, [x[:1]]), out_shardings=(None, host))
    (finding,) = check(on(0)).findings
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

    assert faults(jd.jit(fun), on(0)) == [("callback", "return callback(np.negative, x, x)")]
    np.testing.assert_array_equal(jd.jit(fun, allow=["callback"])(on(0)), -1)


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


def test_decorating_starts_no_backend():
    code = (
        "import sys, jax, jaxdiff\n"
        "jaxdiff.jit(abs, device='gpu')\n"
        "jax.config.update('jax_num_cpu_devices', 2)\n"  # JAX refuses this once it has started.
        "assert 'optax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=jd.__path__[0] + "/..")
