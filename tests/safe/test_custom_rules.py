"""Functions with rules of their own keep them, even where a rule and its function disagree."""

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

import jaxdiff as jd
from tests.safe.derivatives import assert_repaired
from tests.safe.layers import dense

X = np.array([0.25, 4.0, 9.0])


def with_backward(fun, backward, make=jax.custom_vjp):
    op = make(fun)
    op.defvjp(lambda *xs: (op(*xs), None), lambda _, g: backward(g))
    return op


def straight_clip(x):
    op = jax.custom_jvp(lambda x: jnp.clip(x, 1, 2.5))
    op.defjvps(lambda t, y, x: t)
    return op(x)


# The rule of each sends a gradient to entries that its code discards.
DISAGREEING = {
    "custom_jvp": straight_clip,
    "custom_vjp": with_backward(lambda x: jnp.clip(x, 1, 2.5), lambda g: (g,)),
    "jd.custom_vjp": with_backward(lambda x: jnp.clip(x, 1, 2.5), lambda g: (g,), jd.custom_vjp),
    "one-hot": with_backward(lambda x: jax.nn.one_hot(x.argmax(), 3), lambda g: (g,)),
    "centring": with_backward(lambda x: x, lambda g: (g - g.mean(),)),
    "clipping by norm": with_backward(lambda x: x, lambda g: (g / jnp.linalg.norm(g) + g.sum(),)),
    "injection": lambda x: with_backward(lambda x, y: x, lambda g: (g, jnp.ones(())))(x, x[0]),
    "penalty": with_backward(lambda x: x, lambda g: (g + 0.1,)),
    "checkpointed loop": lambda x: eqxi.scan(
        lambda c, _: (2 * c, None), x, None, length=2, kind="checkpointed"
    )[0],
    "stop_gradient": lambda x: x + lax.stop_gradient(jnp.clip(x, 1, 2.5) - x),
}


@pytest.mark.parametrize("name", DISAGREEING)
@pytest.mark.heavy
def test_the_rule_decides_what_is_live(name):
    def loss(x):
        return jnp.exp(DISAGREEING[name](jnp.sqrt(x))[1:]).sum()

    found, plain = jax.jit(lambda x: (jax.grad(jd.safe(loss))(x), jax.grad(loss)(x)))(X)
    np.testing.assert_allclose(found, plain, rtol=1e-14)


def test_a_rule_that_clips_the_gradient_is_seen_through():
    clip = with_backward(lambda x: x, lambda g: (jnp.clip(g, -0.5, 0.5),))
    loss = jd.safe(lambda x: clip(jnp.sqrt(x))[1:].sum())
    np.testing.assert_allclose(jax.jit(jax.grad(loss))(np.array([0.0, 4])), [0, 0.125])


def test_a_rule_that_multiplies_by_a_mask_can_precede_a_singularity():
    ramp = jax.custom_jvp(lambda x: jnp.where(x > 0, x, 0))
    ramp.defjvps(lambda t, y, x: t * ((x > 0).astype(float) * x / x))
    assert_repaired(
        lambda x: jnp.sqrt(2 * ramp(x)).sum(), lambda x: jnp.sqrt(2 * x[1]), np.array([-1.0, 2])
    )


def test_a_rule_may_test_its_tangent_or_call_a_function_that_disagrees_with_its_own():
    one_sided = jax.custom_jvp(lambda x: jnp.zeros_like(x))
    one_sided.defjvps(lambda t, y, x: jnp.where(t > 0, t, 0))
    outer = jax.custom_jvp(lambda x, y: x)
    outer.defjvps(lambda t, _, x, y: t * straight_clip(y), None)

    def slopes(safe):
        mixed = jax.grad(lambda y: jax.grad(safe(lambda x, y: outer(x, jnp.exp(y))))(1.0, y))
        return jax.jvp(safe(lambda x: one_sided(jnp.sin(x))), (1.0,), (1.0,))[1], mixed(2.0)

    np.testing.assert_allclose(jax.jit(lambda: slopes(jd.safe))(), [np.cos(1), np.exp(2)])


def test_a_rule_receives_constants_as_arrays():
    @jax.custom_vjp
    def pick(x, table, scale):
        return x * table[0] * scale

    def backward(saved, g):
        table, scale = saved
        return g * table[(0 * g).astype(int)] * scale.astype(float), None, None

    pick.defvjp(lambda x, *rest: (pick(x, *rest), rest), backward)
    fun = jd.safe(lambda x: jax.jit(pick)(x, jnp.array([2.0, 5.0]), 3.0))
    assert jax.jit(jax.grad(fun))(1.0) == jax.grad(fun)(1.0) == 6


def test_a_dead_row_stays_out_of_the_weights_of_a_reverse_only_rule():
    x = np.array([[1.0, 2], [np.nan, np.inf]])
    assert_repaired(
        lambda w: jnp.sin(dense(w, x))[0].sum(),
        lambda w: jnp.sin(x[0] @ w).sum(),
        np.eye(2),
        forward=False,
    )


def test_stand_ins_leave_what_the_rule_compares_alone():
    @jax.custom_jvp
    def largest(w, x):
        return (w * x).max(1)

    largest.defjvps(lambda t, y, w, x: t * y / w, None)
    x = np.array([[0.1, 0.2], [np.nan, 1]])
    assert jax.jit(jax.grad(jd.safe(lambda w: largest(w, x)[0])))(2.0) == pytest.approx(0.2)


def test_an_unknown_primitive_behaves_as_in_plain_jax():
    double = Primitive("double")
    double.def_abstract_eval(lambda x: x)
    mlir.register_lowering(double, mlir.lower_fun(lambda x: 2 * x, multiple_results=False))
    ad.defjvp(double, lambda t, x: 2 * t)
    x = np.array([0.0, 4.0])
    after = jd.safe(lambda x: jnp.sqrt(double.bind(x))[1])
    before = jd.safe(lambda x: double.bind(jnp.sqrt(x))[1])
    found = jax.jit(lambda x: (jax.grad(after)(x), jax.grad(before)(x)))(x)
    np.testing.assert_allclose(found, [[0, 8**-0.5], [np.nan, 0.5]])


def settle(a, w):
    step = lambda h: jnp.tanh(h @ a / 9 + w)  # noqa: E731
    return jd.optimize.fixed_point(step, jnp.zeros_like(a), tol=1e-14).value


OUR_OPS = {
    "eigh": lambda a, w: jd.linalg.eigh(a)[1],
    "truncated_svd": lambda a, w: jd.linalg.truncated_svd(a, 1)[0][:, 1:],
    "qr": lambda a, w: jd.linalg.qr(a)[0],
    "polar": lambda a, w: jd.linalg.polar(a)[1],
    "matrix_function": lambda a, w: jd.linalg.matrix_function(a, lambda s: jnp.cos(w * s))[:, :1],
    "fixed_point": jax.vmap(settle, (0, None)),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n == "qr" else pytest.mark.slow) for n in OUR_OPS]
)
def test_a_dead_matrix_adds_nothing_through_our_decompositions_and_solvers(name):
    batch = np.random.default_rng(0).normal(size=(3, 2, 2))
    batch[1] = np.nan

    def losses(w):
        return jnp.sin(OUR_OPS[name](jnp.sin(w * batch), w)).sum((1, 2))

    value_and_grad = jax.jit(jax.value_and_grad(jd.safe(lambda w: jnp.nansum(losses(w)))))
    (below, _), (_, slope), (above, _) = (value_and_grad(0.7 + h) for h in (-1e-6, 0, 1e-6))
    np.testing.assert_allclose(slope, (above - below) / 2e-6, rtol=1e-7, equal_nan=False)


@pytest.mark.heavy
def test_a_solver_keeps_both_sides_of_a_select_on_a_boolean_that_it_closes_over():
    def last(x):
        def solve(_, b):
            return jnp.where(x > 0, b / x, b)

        operator = lambda v: jnp.where(x > 0, x, 1) * v  # noqa: E731
        return jax.lax.custom_linear_solve(operator, jnp.sin(x), solve, solve)[1:].sum()

    def settled(x):
        return jd.optimize.fixed_point(lambda y: 0.1 * x * y + 1, jnp.zeros(3)).value[2]

    x = np.array([1.0, -2.0, 3.0])
    found = jax.jit(lambda x: [jax.grad(jd.safe(f))(x) for f in (last, settled)])(x)
    slopes = [0, np.cos(2), np.cos(3) / 3 - np.sin(3) / 9], [0, 0, 0.1 / 0.7**2]
    np.testing.assert_allclose(found, slopes, rtol=1e-10)


@pytest.mark.parametrize("is_argument", [False, True])
def test_a_forward_rule_that_writes_a_ref_runs_before_it_is_read(is_argument):
    def loss(x):
        ref, op = jax.new_ref(jnp.ones(2)), jax.custom_vjp(lambda x, _: x)

        def forward(x, given):
            (given if is_argument else ref)[...] += jax.lax.stop_gradient(x)
            return x, None

        op.defvjp(forward, lambda _, g: (g, None))
        return jnp.sum(op(x, ref if is_argument else None) * ref[...])

    value, slope = jax.jit(jax.value_and_grad(jd.safe(loss)))(np.array([1.0, 2]))
    assert value == 8 and slope.tolist() == [2, 3]


def test_a_surrogate_rule_that_calls_its_function_on_other_entries():
    spike = jax.custom_jvp(lambda x: jnp.maximum(x, 0))
    spike.defjvp(lambda p, t: (spike(p[0]), t[0] * (1 + spike(p[0][::-1]))))
    x = np.array([-1.5, 3.0])
    found = jax.jit(jax.hessian(jd.safe(lambda x: spike(jnp.sin(x))[1])))(x)
    np.testing.assert_allclose(found[1], [np.cos(x).prod() * (1 + np.sin(3)), -np.sin(3)])
