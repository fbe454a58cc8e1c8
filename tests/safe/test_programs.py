"""`safe` takes whatever JAX can differentiate, and repairs inside each of JAX's constructs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import compute_on as placing
from jax.experimental import hijax
from jax.experimental.ode import odeint

import jaxdiff as jd
from tests.safe.derivatives import assert_repaired
from tests.safe.layers import by_its_jvp, by_its_vjp, by_recomputing

X = np.array([-1.0, 4.0])


def guarded(x):
    return jnp.where(x > 0, jnp.sqrt(x), 0)


def by_hand(x):
    return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)), 0)


def written_jvp(fun):
    op = jax.custom_jvp(fun)
    op.defjvps(lambda t, y, x: jnp.where(x > 0, t / (2 * jnp.sqrt(x)), 0))
    return op if fun is guarded else fun


def written_vjp(fun):
    op = jax.custom_vjp(fun)
    op.defvjp(lambda x: (op(x), x), lambda x, g: (jnp.where(x > 0, g, 0) / (2 * jnp.sqrt(x)),))
    return op if fun is guarded else fun


def iterated(residual, y):
    return lax.fori_loop(0, 60, lambda _, y: y - residual(y) / 3, y)


def dense_solve(linear, b):
    return jnp.linalg.solve(jax.jacobian(linear)(b), b)


def root_in_parameter(fun):
    return lambda x: lax.custom_root(
        lambda y: 2 * y + jnp.sin(y) - fun(x), 0 * x, iterated, dense_solve
    )


def root_in_unknown(fun):
    return lambda x: lax.custom_root(lambda y: 2 * y + fun(y) - x, 1 + 0 * x, iterated, dense_solve)


def in_operator(fun):
    def solved(x):
        solve = lambda _, b: b / (1 + fun(x))  # noqa: E731
        return lax.custom_linear_solve(lambda v: v + fun(x) * v, jnp.cos(x), solve, solve)

    return solved


def through_a_ref(fun):
    def run(x):
        ref = jax.new_ref(jnp.zeros(2))
        lax.fori_loop(0, 2, lambda _, c: ref.__setitem__(..., ref[...] + fun(x) / 2), None)
        return ref[...]

    return run


def on_device(fun):
    place = getattr(placing, "compute_on2", placing.compute_on)
    return place(fun, compute_type="device", out_memory_spaces=jax.memory.Space.Device)


REVERSE_ONLY = {
    "vjp in fwd": by_its_vjp,
    "vjp in bwd": by_recomputing,
    "written bwd": written_vjp,
    "optimize_remat": functools.partial(by_its_vjp, optimize_remat=True),
    "scan in bwd": lambda f: by_recomputing(lambda x: lax.map(f, x)),
    "checkpoint in bwd": lambda f: by_recomputing(jax.checkpoint(f)),
    "rule in a scan": lambda f: lambda x: lax.map(by_recomputing(f), x),
    "rule under vmap": lambda f: jax.vmap(by_recomputing(f)),
}
SOLVERS = {
    "root in a parameter": root_in_parameter,
    "root in the unknown": root_in_unknown,
    "linear solve": in_operator,
}
WRAPPERS = (
    REVERSE_ONLY
    | SOLVERS
    | {
        "jvp": by_its_jvp,
        "written jvp": written_jvp,
        "our vjp": functools.partial(by_recomputing, make=jd.custom_vjp),
        "rule in a rule": lambda f: by_its_jvp(by_its_jvp(f)),
        "ref": through_a_ref,
        "compute_on": on_device,
        "checkpoint": jax.checkpoint,
    }
)
QUICK = {
    "vjp in fwd",
    "written bwd",
    "jvp",
    "our vjp",
    "root in a parameter",
    "linear solve",
    "ref",
}


def cases(names, quick=QUICK):
    return [pytest.param(n, marks=[] if n in quick else pytest.mark.slow) for n in names]


@pytest.mark.parametrize("name", cases(WRAPPERS))
@pytest.mark.heavy
def test_a_guard_inside_is_repaired(name):
    wrap = WRAPPERS[name]
    if name == "optimize_remat":  # It has no second derivative.
        found = jax.jit(jax.grad(jd.safe(lambda x: wrap(guarded)(x).sum())))(X)
        return np.testing.assert_array_equal(found, [0, 0.25])
    assert_repaired(
        lambda x: jnp.sin(wrap(guarded)(x).sum()),
        lambda x: jnp.sin((wrap if name in SOLVERS else lambda f: f)(by_hand)(x).sum()),
        X,
        forward=name not in REVERSE_ONLY,
    )


def while_halving(x):
    return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] / 2), (0, x))[1]


def solved_by_a_loop(x):
    op = jax.custom_vjp(while_halving)
    op.defvjp(lambda x: (op(x), None), lambda _, g: (while_halving(g),))
    return op(x)


def through_an_empty_ref(x):
    ref = jax.empty_ref(jax.typeof(x))
    ref[...] = x
    y = ref[...]
    jax.free_ref(ref)
    return y


def diagonal_solve(x):
    solve = lambda _, b: b / 3  # noqa: E731
    return lax.custom_linear_solve(lambda v: 3 * v, x, solve, solve)


CROSSED = {
    "ldexp": lambda x: jnp.ldexp(x, 2),
    "frexp": lambda x: jnp.frexp(x)[0],
    "relu": jax.nn.relu,
    "name": jax.checkpoint(lambda x: checkpoint_name(jnp.sin(x), "sine")),
    "jvp": by_its_jvp(jnp.sin),
    "vjp": by_its_vjp(jnp.sin),
    "loop in bwd": solved_by_a_loop,
    "root": jax.vmap(
        lambda p: lax.custom_root(lambda y: 2 * y - p, p, iterated, lambda g, b: b / g(1.0))
    ),
    "linear solve": diagonal_solve,
    "ref": through_a_ref(jnp.sin),
    "empty ref": through_an_empty_ref,
    "compute_on": on_device(jnp.sin),
    "ragged_dot": lambda x: lax.ragged_dot(
        x[:, None], jnp.full((2, 1, 1), 3.0), jnp.ones(2, "int32")
    )[:, 0],
    "running maximum": lambda x: lax.associative_scan(jnp.maximum, x[::-1])[::-1],
}


@pytest.mark.parametrize(
    "name", cases(CROSSED, {"ldexp", "relu", "vjp", "loop in bwd", "empty ref"})
)
def test_a_guard_after_it_reaches_what_came_before(name):
    def loss(x):
        return jnp.where(x > 0, CROSSED[name](jnp.sqrt(x)), 0).sum()

    found = jax.jit(jax.grad(jd.safe(loss)))(X)
    reference = jax.jit(jax.grad(lambda x: CROSSED[name](jnp.sqrt(x))[1]))(abs(X))
    np.testing.assert_allclose(found, reference, rtol=1e-12, equal_nan=False)
    assert reference[1] != 0


@pytest.mark.parametrize("op", [jax.nn.softplus, by_its_vjp(jnp.sin), jax.nn.log_softmax])
def test_a_guard_after_a_rule_that_is_applied_to_the_input_itself(op):
    x, keep = np.array([[np.nan, 0], [1, 2]]), np.array([[False], [True]])
    assert_repaired(
        lambda x: jnp.where(keep, op(x), 0).sum(), lambda x: op(x[1]).sum(), x, forward=False
    )


def test_a_clip_before_a_while_loop_and_a_root_inside_or_after_it():
    def inside(x):
        root = lambda s: (s[0] + 1, jnp.sqrt(s[1]))  # noqa: E731
        return lax.while_loop(lambda s: s[0] < 1, root, (0, jnp.maximum(x, 0)))[1].sum()

    def after(x):
        return jnp.sqrt(4 * while_halving(jnp.maximum(x, 0))).sum()

    for fun in (inside, after):
        np.testing.assert_array_equal(jax.jit(jax.jacfwd(jd.safe(fun)))(X), [0, 0.25])


@pytest.mark.parametrize("wrap", [by_its_jvp, by_its_vjp, by_recomputing])
@pytest.mark.heavy
def test_a_norm_at_zero_inside_a_rule_is_flat_and_claims_no_curvature(wrap):
    fun = jd.safe(wrap(lambda v: jnp.linalg.norm(v) ** 2 + v.sum()))
    slope, curvature = jax.jit(lambda v: (jax.grad(fun)(v), jax.jacrev(jax.grad(fun))(v)))(
        np.zeros(2)
    )
    np.testing.assert_array_equal(slope, [1, 1])
    assert np.isnan(curvature).all() or np.array_equal(curvature, 2 * np.eye(2))


def test_a_rule_may_compute_with_the_bits_of_a_tangent():
    def through_bits(x):
        return lax.bitcast_convert_type(lax.bitcast_convert_type(x, "int64"), x.dtype)

    op = jax.custom_jvp(through_bits)
    op.defjvp(lambda xs, ts: (op(*xs), through_bits(*ts)))
    fun = jd.safe(lambda x: jnp.where(x > 0, op(jnp.sqrt(x)), 0).sum())
    np.testing.assert_array_equal(jax.jit(jax.jacfwd(fun))(X), [0, 0.25])


@pytest.mark.parametrize("wrap", [by_its_jvp, by_its_vjp])
def test_a_live_singularity_inside_a_rule_stays(wrap):
    for fun in (lambda x: jnp.sqrt(x) * 2, lambda x: jnp.sqrt(jnp.linalg.norm(x[None]))):
        assert not np.isfinite(jax.jit(jax.grad(jd.safe(wrap(fun))))(0.0))


def stretch_jvp(scale):
    op = jax.custom_jvp(lambda y: y * scale)
    op.defjvp(lambda xs, ts: (op(*xs), ts[0] * scale))
    return op


def stretch_vjp(scale):
    op = jax.custom_vjp(lambda y: y * scale)
    op.defvjp(lambda y: (op(y), None), lambda _, g: (g * scale,))
    return op


def stretch_gradient(scale):
    op = jax.custom_vjp(lambda y: y)
    op.defvjp(lambda y: (y, None), lambda _, g: (g * scale,))
    return op


def stretch_by_residual(scale):
    op = jax.custom_vjp(lambda y: y * scale)
    op.defvjp(lambda y: (op(y), scale), lambda scale, g: (g * scale,))
    return op


CLOSURES = {
    "computed": lambda make, x: make(jnp.arange(2.0) + 1)(x),
    "literal": lambda make, x: make(jnp.array([1.0, 2.0]))(x),
    "stopped": lambda make, x: make(lax.stop_gradient(jnp.ceil(x / 9) + 1))(x),
    "vmap": lambda make, x: jax.vmap(lambda s, y: make(s)(y))(jnp.arange(2.0) + 1, x),
    "checkpoint": lambda make, x: jax.checkpoint(make(jnp.arange(2.0) + 1))(x),
    "scan": lambda make, x: lax.map(make(jnp.arange(2.0) + 1), x[None])[0],
}


@pytest.mark.parametrize("make", [stretch_jvp, stretch_vjp, stretch_gradient])
@pytest.mark.parametrize("name", cases(CLOSURES, {"computed", "vmap"}))
@pytest.mark.heavy
def test_a_rule_may_close_over_what_the_function_computed(make, name):
    if name == "vmap" and make is not stretch_jvp:
        make = stretch_by_residual  # JAX runs a backward rule after the `vmap` has returned.
    try:
        jax.eval_shape(jax.grad(lambda x: CLOSURES[name](make, x).sum()), X)
    except jax.errors.UnexpectedTracerError:
        pytest.skip("JAX itself refuses this closure")
    fun = jd.safe(lambda x: CLOSURES[name](make, guarded(x) + x).sum())
    found = jax.jit(lambda x: (jax.grad(fun)(x), jax.jacrev(jax.grad(fun))(x)))(X)
    np.testing.assert_array_equal(found[0], [1, 2.5])
    np.testing.assert_array_equal(found[1], np.diag([0, -1 / 16]))
    np.testing.assert_array_equal(jax.grad(fun)(X), [1, 2.5])


def test_a_rule_may_close_over_what_a_rule_around_it_computed():
    op = by_its_jvp(lambda y: stretch_jvp(jnp.arange(2.0) + 1)(y))
    fun = jd.safe(lambda x: op(guarded(x) + x).sum())
    np.testing.assert_array_equal(jax.jit(jax.grad(fun))(X), [1, 2.5])


def test_a_rule_may_close_over_an_argument_of_vmap():
    slopes = jax.vmap(jax.grad(jd.safe(lambda x, s: stretch_jvp(s)(x))))
    np.testing.assert_array_equal(jax.jit(slopes)(X, 2 * X), 2 * X)


@pytest.mark.parametrize("make", [stretch_jvp, stretch_vjp])
def test_a_rule_may_not_close_over_a_value_that_is_differentiated(make):
    slope = jax.jit(jax.grad(jd.safe(lambda x: make(x)(jnp.ones(())))))
    if make is stretch_vjp and jax.config.jax_remat3:
        assert np.isnan(slope(2.0))
    else:
        with pytest.raises(TypeError, match="closes over a value that is being differentiated"):
            slope(2.0)


def test_an_outer_derivative_in_what_a_backward_rule_closes_over():
    def inner(s):
        return jax.grad(jd.safe(lambda x: (stretch_gradient(s)(guarded(x)) ** 2).sum()))(s * X)[1]

    np.testing.assert_allclose(jax.jit(inner)(3.0), 3)
    # The rule stretches the second derivative too.
    plain = jax.grad(lambda s: jax.grad(lambda x: stretch_gradient(s)(jnp.sqrt(x)) ** 2)(4 * s))
    np.testing.assert_allclose(jax.jit(jax.grad(inner))(3.0), plain(3.0))


def test_predicates_come_from_the_function_that_jax_runs():
    shifted = jax.custom_vjp(lambda x: x)
    shifted.defvjp(lambda x: (x + 10, None), lambda _, g: (g,))

    def loss(x, data):
        y = jnp.sin(x)
        return jnp.where(shifted(x) > 0, y, 0).sum() + jnp.where(shifted(data) > 0, y, 0).sum()

    both = jax.jit(
        lambda x: [(f(x, x), jax.value_and_grad(f)(x, x)) for f in (jd.safe(loss), loss)]
    )
    jax.tree.map(np.testing.assert_allclose, *both(X))


def test_a_rule_may_write_to_a_ref():
    @jax.custom_vjp
    def stash(ref, x):
        return x

    def backward(ref, g):
        ref[...] = g
        return None, g

    stash.defvjp(lambda ref, x: (x, ref), backward)
    ref = jax.new_ref(jnp.zeros(2))
    found = jax.jit(jax.grad(jd.safe(lambda x, ref: (3 * stash(ref, guarded(x))).sum())))(X, ref)
    np.testing.assert_array_equal([found, ref[...]], [[0, 0.75], [3, 3]])


def test_a_ref_from_outside_is_read_and_written_once():
    def loss(x, count, floor):
        count[...] += 1
        return jnp.where(x > floor[...], jnp.sqrt(x), 0).sum()

    count, floor = jax.new_ref(jnp.zeros(())), jax.new_ref(jnp.zeros(()))
    for slope in (jax.grad(jd.safe(loss)), jax.jit(jax.grad(jd.safe(loss)))):
        np.testing.assert_array_equal(slope(X, count, floor), [0, 0.25])
    assert count[...] == 2


def test_a_rule_that_needs_concrete_values_runs_as_it_is():
    op = jax.custom_vjp(lambda x: 2 * x)
    op.defvjp(lambda x: (2 * x, None), lambda _, g: (jnp.asarray(2 * np.asarray(g)),))
    np.testing.assert_array_equal(jax.grad(jd.safe(lambda x: op(guarded(x)).sum()))(X), [0, 0.5])


def test_a_running_maximum_by_an_associative_scan():
    fun = jd.safe(lambda v: lax.associative_scan(jnp.maximum, v).sum())
    np.testing.assert_array_equal(jax.jit(jax.grad(fun))(np.array([1.0, 3, 2, 4])), [1, 2, 0, 1])


@pytest.mark.slow
def test_odeint_of_which_only_a_part_is_used():
    def loss(y):
        return odeint(lambda y, t: -y, y, np.linspace(0, 1, 3))[-1, :2].sum()

    found = jax.jit(jax.grad(jd.safe(loss)))(np.ones(4))
    np.testing.assert_allclose(found, [np.exp(-1)] * 2 + [0] * 2, rtol=1e-6)


@pytest.mark.slow
def test_odeint_with_a_repaired_field_and_times_from_numpy():
    def end(y, times):
        return odeint(jd.safe(lambda y, t: -guarded(y)), y, times)[-1].sum()

    # √y falls at the rate ½, and a negative y stands still.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        by_y, by_times = jax.jit(jax.grad(jd.safe(end), (0, 1)))(X, np.array([0.0, 1]))
        eager = jax.grad(jd.safe(lambda times: end(X, times)))(np.array([0.0, 1]))
    np.testing.assert_allclose(
        [by_y, by_times, eager], [[1, 0.75], [1.5, -1.5], [1.5, -1.5]], rtol=1e-6
    )


@pytest.mark.parametrize("n", [2, 16, 40])
def test_a_repair_does_not_depend_on_the_size(n):
    w, x = np.random.default_rng(0).uniform(0.5, 1, (2, n, n))
    x[1, 0] = -np.inf
    found = jax.jit(jax.grad(jd.safe(lambda w: jax.nn.relu(x @ w).sum())))(w)
    np.testing.assert_allclose(found, np.delete(x, 1, 0).sum(0)[:, None] * np.ones(n), rtol=1e-13)


class Guarded(getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive):
    def __init__(self, aval):
        self.in_avals, self.out_aval, self.params = (aval,), aval, {}
        super().__init__()

    def expand(self, x):
        return guarded(x)

    def vjp_fwd(self, _, x):
        return self(x), x

    def vjp_bwd_retval(self, x, g):
        return jax.vjp(guarded, x)[1](g)


def test_the_rule_of_a_high_level_primitive_is_repaired():
    fun = jd.safe(lambda x: Guarded(jax.typeof(x))(x).sum())
    np.testing.assert_array_equal(jax.jit(jax.grad(fun))(X), [0, 0.25])


def test_a_rule_that_prints_does_so_once_for_an_auxiliary_output_too(capsys):
    def noisy(x):
        jax.debug.print("forward")
        return jnp.sqrt(x)

    def loss(x):
        each = by_its_jvp(noisy)(x)
        return jnp.nansum(each), each

    slope, each = jax.jit(jax.grad(jd.safe(loss, has_aux=True), has_aux=True))(X)
    jax.effects_barrier()
    np.testing.assert_array_equal([slope, each], [[0, 0.25], [np.nan, 2]])
    assert capsys.readouterr().out == "forward\n"
