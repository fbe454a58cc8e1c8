"""NumPy arrays in traced code are found at their line, and nothing else is."""

import collections
import cProfile
import dataclasses
import functools
import inspect
import linecache
import sys
import threading

import jax
import jax.numpy as jnp
import jax.scipy as jsp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental.ode import odeint

import jaxdiff as jd

W = np.array([1.0, 2.0, 3.0, 4.0])
INDEX = np.array([3, 1])
MASK = np.array([True, False, True, True])


def marked_line(fun):
    lines, start = inspect.getsourcelines(fun)
    return start + next(i for i, line in enumerate(lines) if line.rstrip().endswith("# fault"))


def rejection(fun, *args):
    with pytest.raises(jd.PlacementError) as caught:
        fun(*args)
    (finding,) = caught.value.report.findings
    return finding


def on_mesh(fun):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("i",))
    return jax.shard_map(fun, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))


def operand(x):
    y = x + 1
    return y * W  # fault


def left_operand(x):
    return W @ x  # fault


def made_while_tracing(x):
    ramp = np.arange(4.0)
    return x + ramp  # fault


def converted(x):
    w = jnp.asarray(W)  # fault
    return x * w


def cast(x):
    w = jnp.array(np.arange(4), x.dtype)  # fault
    return x * w


def stacked(x):
    w = jnp.array([W, 2 * W])  # fault
    return w @ x


def inspected_first(x):
    zeros = jnp.zeros_like(W)
    y = x * W  # fault
    return y + zeros + jnp.ones(jnp.shape(W))


def beside_a_literal(x):
    y = x * jnp.array([1.0, 2.0, 3.0, 4.0])
    return y * W  # fault


def index(x):
    return x[INDEX]  # fault


def mask(x):
    return x[MASK]  # fault


def update(x):
    return x.at[INDEX].set(0.0)  # fault


def masked_update(x):
    return x.at[MASK].add(1.0)  # fault


def keyword(x):
    return jnp.sum(x, where=MASK)  # fault


def einsum(x):
    return jnp.einsum("i,i,i", x, W, x)  # fault


def scan_input(x):
    def body(carry, w):
        return carry + w * jnp.array([1.0, 0.0, 1.0, 0.0]), None

    return lax.scan(body, x, W)[0]  # fault


def returned(x):
    return {"x": x, "w": W}  # fault


def returned_by_branch(x):
    def branch():
        return W  # fault

    return lax.cond(x[0] > 0, branch, lambda: x)


def given_to_optax(x):
    return optax.l2_loss(x, W)  # fault


def computed_on_by_optax(x):
    return optax.losses.perceptron_loss(W, x)  # fault


def no_tracer_nearby(x):
    total = jnp.sum(W)  # fault
    return x * total


@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.parametrize(
    "fun",
    [
        *(operand, left_operand, made_while_tracing, converted, cast, stacked, inspected_first),
        *(beside_a_literal, index, mask, update, masked_update, keyword, einsum, scan_input),
        *(returned, returned_by_branch, given_to_optax, computed_on_by_optax, no_tracer_nearby),
    ],
)
def test_each_use_is_found_at_its_line(fun, x64, monkeypatch):
    # JAX remembers how it narrowed an array, even after x64 is switched.
    for name in ("W", "INDEX"):
        monkeypatch.setitem(globals(), name, globals()[name].copy())
    with jax.enable_x64(x64):
        report = jd.check_placement(fun)(jnp.ones(4))
    assert {(f.kind, f.file, f.line) for f in report.findings} == {
        ("host_constant", __file__, marked_line(fun))
    }


NESTINGS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "jd.jit": jd.jit,
    "cond": lambda f: lambda x: lax.cond(x[0] > 0, f, jnp.sin, x),
    "scan": lambda f: lambda x: lax.scan(lambda c, _: (f(c), None), x, length=2)[0],
    "while": lambda f: lambda x: lax.while_loop(lambda c: c[0] < 9, f, x),
    "checkpoint": jax.checkpoint,
    "vmap": lambda f: lambda x: jax.vmap(f)(x[None]),
    "shard_map": lambda f: lambda x: on_mesh(f)(jnp.tile(x, 2)),
    "grad": lambda f: jax.grad(lambda x: f(x).sum()),
    "several": lambda f: jax.jit(jax.checkpoint(NESTINGS["scan"](jax.jit(f)))),
}


@pytest.mark.parametrize("nesting", NESTINGS)
def test_any_nesting_is_rejected_every_time(nesting):
    fun = jd.jit(NESTINGS[nesting](operand))
    for _ in range(2):
        finding = rejection(fun, jnp.ones(4))
        assert (finding.kind, finding.line) == ("host_constant", marked_line(operand))


def test_warm_inner_jit():
    inner = jax.jit(operand)
    inner(jnp.ones(4))
    assert rejection(jd.jit(lambda x: inner(x) + 1), jnp.ones(4)).line == marked_line(operand)


def test_inner_jit_that_an_earlier_check_traced():
    faulty, clean = jax.jit(made_while_tracing), jax.jit(CLEAN["literal"])
    for _ in range(2):
        finding = rejection(jd.jit(lambda x: faulty(clean(x))), jnp.ones(4))
        assert finding.line == marked_line(made_while_tracing)


def test_clean_closures_leave_no_traces_of_shared_functions_behind():
    traces = []
    shared = jax.jit(lambda x: traces.append(None) or x * literal())
    for _ in range(5):
        assert jd.check_placement(lambda x: shared(x) + literal())(jnp.ones(2)).ok
    assert len(traces) == 2


def test_message():
    coupling = np.ones((512, 512))

    def energy(x):
        return x @ coupling  # fault

    with pytest.raises(jd.PlacementError) as caught:
        jd.jit(energy)(jnp.ones(512))
    title, blank, place, source, hint = str(caught.value).splitlines()
    assert title == "a NumPy array, float64[512, 512] (2.0 MB), is used in traced code."
    assert not blank
    assert place.endswith(f"test_constants.py:{marked_line(energy)} in energy")
    assert source == "      return x @ coupling  # fault"
    assert hint == "  Move it once, outside the function: coupling = jaxdiff.to_device(coupling)"


def test_following_the_hint_takes_effect():
    w = np.ones(4)
    fun = jd.jit(lambda x: x * w)
    rejection(fun, jnp.ones(4))
    w = jd.to_device(2 * w)
    np.testing.assert_array_equal(fun(jnp.ones(4)), 2)


@pytest.mark.parametrize("nesting", ["jit", "scan"])
def test_a_cached_inner_trace_does_not_outlive_the_fix_in_silence(nesting):
    w = np.ones(4)

    def body(x, _=None):
        return x * w * jnp.array([1.0, 1.0, 1.0, 1.0]), None

    inner = jax.jit(body) if nesting == "jit" else lambda x: lax.scan(body, x, length=1)
    fun = jd.jit(lambda x: inner(x)[0])
    rejection(fun, jnp.ones(4))
    w = jd.to_device(5 * w)
    finding = rejection(fun, jnp.ones(4))
    assert (finding.kind, finding.file) == ("host_constant", __file__)
    assert "jax.clear_caches()" in finding.hint
    jax.clear_caches()
    np.testing.assert_array_equal(fun(jnp.ones(4)), 5)


def test_a_literal_that_differs_between_traces_is_not_stale():
    draws = iter([1.0, 2.0])
    assert jd.jit(lambda x: x * jnp.array([next(draws), 0.0]))(1.0)[0] == 1


@pytest.mark.parametrize("called", [False, True])
@pytest.mark.parametrize("transform", [lambda f: f, jax.grad, jax.jit, jax.vmap])
def test_array_bound_by_partial(transform, called):
    loss = transform(functools.partial(optax.softmax_cross_entropy, labels=W))

    def model(x):
        return loss(x)

    x = jnp.ones((2, 4) if transform is jax.vmap else 4)
    finding = rejection(jd.jit(model if called else loss), x)
    assert finding.source == ("return loss(x)" if called else "fun(*args)")
    assert finding.kind == "host_constant"


def test_a_partial_names_the_argument():
    assert "argument 0 of dot" in rejection(jd.jit(functools.partial(jnp.dot, W)), jnp.ones(4)).hint


def test_beside_a_closed_over_tracer():
    def loss(y):
        return jd.jit(lambda x: operand(x) * y)(jnp.ones(4)).sum()

    assert rejection(jax.grad(loss), jnp.ones(4)).line == marked_line(operand)


def in_rule(where, custom_vjp=jax.custom_vjp):
    if where == "jvp":
        fun = jax.custom_jvp(jnp.sin)
        fun.defjvp(lambda xs, ts: (fun(*xs), operand(xs[0]) * ts[0]))
        return fun

    def fwd(x):
        return fun(x), operand(x) if where == "fwd" else x

    def bwd(x, g):
        return (g * (operand(x) if where == "bwd" else x),)

    fun = custom_vjp(lambda x: jnp.sin(x))
    fun.defvjp(fwd, bwd)
    return fun


def with_defjvps():
    fun = jax.custom_jvp(jnp.sin)
    fun.defjvps(lambda t, _, x: t * operand(x))
    return fun


def with_a_jit_in_the_backward_rule():
    fun, helper = jax.custom_vjp(jnp.sin), jd.jit(operand)
    fun.defvjp(lambda x: (fun(x), x), lambda x, g: (g * helper(x),))
    return fun


def refusing_one_operand(mode):
    def jvp(xs, ts):
        if not isinstance(ts[1], jax.custom_derivatives.SymbolicZero):
            raise NotImplementedError
        return xs[0] * xs[1], ts[0] * operand(xs[1])

    def fwd(x, y):
        if y.perturbed:
            raise NotImplementedError
        return x.value * y.value, y.value

    if mode == "jvp":
        fun = jax.custom_jvp(jnp.multiply)
        fun.defjvp(jvp, symbolic_zeros=True)
    else:
        fun = jax.custom_vjp(lambda x, y: x * y)
        fun.defvjp(fwd, lambda y, g: (g * operand(y), None), symbolic_zeros=True)
    return lambda x: fun(x, jnp.ones(4))


def linear_call(x):
    return jax.custom_derivatives.linear_call(
        lambda r, v: r * v, lambda r, g: operand(r) * g, jnp.ones(4), x
    )


def with_a_linear_call_on_the_tangent():
    fun = jax.custom_jvp(jnp.sin)
    fun.defjvp(lambda xs, ts: (fun(*xs), linear_call(*ts)))
    return fun


RULES = {
    "custom_gradient": lambda: jax.custom_gradient(lambda x: (x, lambda g: operand(g))),
    "defjvps": with_defjvps,
    "jd.jit in bwd": with_a_jit_in_the_backward_rule,
    "refusing jvp": lambda: refusing_one_operand("jvp"),
    "refusing vjp": lambda: refusing_one_operand("vjp"),
    "linear_call": lambda: linear_call,
    "linear_call in jvp": with_a_linear_call_on_the_tangent,
    "jvp": lambda: in_rule("jvp"),
    "fwd": lambda: in_rule("fwd"),
    "bwd": lambda: in_rule("bwd"),
    "jd fwd": lambda: in_rule("fwd", jd.custom_vjp),
    "jd bwd": lambda: in_rule("bwd", jd.custom_vjp),
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    "transform",
    [jd.jit, lambda f: jd.jit(jax.grad(f)), lambda f: jax.grad(jd.jit(f))],
    ids=["no grad", "grad inside", "grad outside"],
)
@pytest.mark.heavy
def test_custom_rules(rule, transform):
    op = RULES[rule]()
    finding = rejection(transform(lambda x: op(x).sum()), jnp.ones(4))
    assert (finding.kind, finding.line) == ("host_constant", marked_line(operand))


@pytest.mark.parametrize("rule", ["bwd", "jd bwd"])
@pytest.mark.parametrize("nesting", ["scan", "while", "vmap", "shard_map", "several"])
def test_nested_backward_rules(rule, nesting):
    report = jd.check_placement(NESTINGS[nesting](RULES[rule]()))(jnp.ones(4))
    assert [f.line for f in report.findings] == [marked_line(operand)]


@pytest.mark.parametrize("custom_vjp", [jax.custom_vjp, jd.custom_vjp])
@pytest.mark.parametrize("transform", [lambda f: f, jax.grad])
def test_other_faults_of_a_backward_rule_are_found_once_at_their_line(custom_vjp, transform, cpus):
    far = jax.device_put(jnp.ones(4), cpus[1])

    def bwd(_, g):
        g = jax.pure_callback(np.negative, g, g)
        jax.device_put(g, jax.memory.Space.Host)
        return (g * far,)

    op = custom_vjp(lambda x: x + 1)
    op.defvjp(lambda x: (op(x), None), bwd)
    report = jd.check_placement(transform(lambda x: op(x).sum()), device=cpus[0])(jnp.ones(4))
    assert sorted((f.line - bwd.__code__.co_firstlineno, f.kind) for f in report.findings) == [
        (1, "callback"),
        (2, "transfer"),
        (3, "wrong_device"),
    ]


def test_trying_one_operand_at_a_time_leaves_the_gradient_right():
    def fwd(x, y, z):
        if z.perturbed:
            raise NotImplementedError
        saved = {"y": y.value} if x.perturbed else {"x": x.value}
        return x.value * y.value, saved

    def bwd(saved, g):
        return *(g * saved[name] if name in saved else None for name in "yx"), None

    op = jax.custom_vjp(lambda x, y, z: x * y)
    op.defvjp(fwd, bwd, symbolic_zeros=True)
    fun = jd.jit(lambda x, y, z: op(x, y, z))
    assert jax.grad(fun)(2.0, 3.0, 0.0) == 3


def test_rule_that_refuses_does_not_stop_the_call():
    def bwd(_, g):
        raise NotImplementedError

    op = jax.custom_vjp(lambda x: x + 1)
    op.defvjp(lambda x: (op(x), None), bwd)
    assert jd.jit(op)(1.0) == 2.0
    with pytest.raises(NotImplementedError):
        jax.grad(jd.jit(op))(1.0)


Pair = collections.namedtuple("Pair", "first second")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Box:
    content: jax.Array


def training_step(x):
    schedule = optax.piecewise_constant_schedule(0.1, {5: 0.5})
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    updates, state = optimizer.update(jax.grad(jnp.sum)(x), optimizer.init(x), x)
    return optax.apply_updates(x, updates), state


def literal():
    return jnp.array([2.0, 2.0])


CLEAN = {
    "literal": lambda x: x * jnp.array([1.0, 2.0, 3.0, 4.0]),
    "scalars": lambda x: x * np.float64(2) + np.array(3.0) + np.pi,
    "shape": lambda x: x.reshape(np.array([2, 2])) @ literal(),
    "shape equal to a literal": lambda x: (x.reshape(np.array([2, 2])), jnp.array([2, 2])),
    "axis": lambda x: jnp.transpose(x.reshape(2, 2), np.array([1, 0])) @ literal(),
    "split": lambda x: jnp.split(x, np.array([2]))[0] * literal(),
    "like": lambda x: (jnp.zeros_like(W), jnp.array([1.0, 2.0, 3.0, 4.0])),
    "numpy on the side": lambda x: literal() * W.sum(),
    "containers": lambda x: jax.jit(lambda p: p)(Pair(literal(), Box(literal()))),
    "library rules": lambda x: (jax.nn.relu(x), jsp.special.logit(x / 2), jax.nn.relu6(x)),
    "expm": lambda x: jsp.linalg.expm(jnp.diag(x)),
    "polar": lambda x: jsp.linalg.polar(jnp.diag(x)),
    "special": lambda x: (jsp.special.spence(x), jsp.special.expi(x)),
    "odeint": lambda x: odeint(lambda y, t: -y, x, jnp.array([0.0, 1.0])),
    "optax": training_step,
    "jaxdiff": lambda x: (jd.normalize(x, jnp.inf), jax.grad(jd.norm)(x * literal()[0])),
}


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.heavy
def test_no_false_alarm(name):
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        assert jd.check_placement(CLEAN[name])(jnp.ones(4)).findings == ()


def test_clean_function_is_traced_once(cpus):
    w, traces = jnp.asarray(W), []

    @jd.jit
    def fun(x):
        traces.append(None)
        return jax.nn.relu(x * w).sum()

    x = jnp.ones(4)
    assert fun(x) == fun(x) == fun(jax.device_put(x, cpus[1])) == 10
    jax.grad(fun)(x)
    assert len(traces) == 1


def test_allow():
    np.testing.assert_array_equal(jd.jit(operand, allow=["host_constant"])(jnp.zeros(4)), W)


@pytest.mark.parametrize("file", ["<string>", "<ipython-input-3-5f2c>"])
def test_exec_and_notebook_cells(file, monkeypatch):
    code = "def fun(x):\n    y = x + 1\n    return y * w\n"
    cell = file != "<string>"
    entry = (len(code), None, code.splitlines(keepends=True) if cell else [], file)
    monkeypatch.setitem(linecache.cache, file, entry)
    namespace = {"w": W}
    exec(compile(code, file, "exec"), namespace)
    finding = rejection(jd.jit(namespace["fun"]), jnp.ones(4))
    assert (finding.file, finding.line, finding.function) == (file, 3, "fun")
    assert finding.source == ("return y * w" if cell else None)


def test_own_line_is_preferred_to_an_installed_package():
    file, package = "/env/site-packages/layers.py", {"w": np.ones((4, 8192))}
    exec(compile("def layer(x):\n    return x @ w\n", file, "exec"), package)

    def model(x):
        return package["layer"](x)  # fault

    assert rejection(jd.jit(model), jnp.ones(4)).line == marked_line(model)
    finding = rejection(jd.jit(jax.vmap(package["layer"])), jnp.ones((2, 4)))
    assert (finding.file, finding.source) == (__file__, "fun(*args)")
    assert f"{file}:2" in finding.hint


@pytest.mark.parametrize("hook", ["profile", "trace"])
def test_python_profilers_and_debuggers_keep_working(hook):
    get, install = getattr(sys, f"get{hook}"), getattr(sys, f"set{hook}")
    calls = []

    def observer(frame, event, arg):
        if event == "call" and frame.f_code is operand.__code__:
            calls.append(None)

    previous = get()
    install(observer)
    try:
        finding = rejection(jd.jit(lambda x: operand(x)), jnp.ones(4))
        assert get() is observer
    finally:
        install(previous)
    assert finding.line == marked_line(operand)
    assert len(calls) == 2


def test_cprofile_keeps_working():
    with cProfile.Profile() as profile:
        finding = rejection(jd.jit(operand), jnp.ones(4))
        literal()
    assert finding.line == marked_line(operand)
    assert literal.__code__ in [entry.code for entry in profile.getstats()]


def test_threads():
    start, results = threading.Barrier(4), {}

    def work(i):
        fun = operand if i % 2 else CLEAN["literal"]
        start.wait()
        results[i] = [jd.check_placement(fun)(jnp.ones(4)).ok for _ in range(5)]

    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {i: [i % 2 == 0] * 5 for i in range(4)}


@pytest.mark.heavy
def test_checking_leaks():
    op = jax.custom_vjp(lambda x: x * literal())
    op.defvjp(lambda x: (op(x), None), lambda _, g: (g * literal(),))
    with jax.checking_leaks():
        np.testing.assert_array_equal(jax.grad(jd.jit(lambda x: op(x).sum()))(jnp.ones(2)), 2)
        assert rejection(jd.jit(NESTINGS["scan"](operand)), jnp.ones(4)).kind == "host_constant"
