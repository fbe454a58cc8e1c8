"""Ties and singular points in a function that a solver or a rule differentiates."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint

import jaxdiff as jd
from tests.safe.test_inner_derivatives import exprel
from tests.safe.test_precision import WEIGHTS, X, assert_right, gram, of_span, read

slow = pytest.mark.slow
ZERO = np.float32(0)


def fixed_point(f, x):
    return jd.optimize.fixed_point(lambda z: z / 2 + f(x) / 2, ZERO).value


def forward_rule(slope):
    def call(f, x):
        fun = jax.custom_jvp(lambda x: f(x))
        fun.defjvp(lambda xs, ts: (f(*xs), slope(f, *xs, *ts)))
        return fun(x)

    return call


def reverse_rule(f, x):
    fun = jax.custom_vjp(lambda x: f(x))
    fun.defvjp(lambda x: (f(x), x), lambda x, g: jax.vjp(f, x)[1](g))
    return fun(x)


def linear_solve(f, x):
    return lax.custom_linear_solve(lambda v: v / f(x), ZERO + 1, lambda _, b: b * f(x), None, True)


# Each returns f(x).
WAYS = {
    "fixed_point": fixed_point,
    "minimiser": lambda f, x: jd.optimize.minimize(lambda z: (z - f(x)) ** 2, ZERO).params,
    "minimum": lambda f, x: jd.optimize.minimize(lambda z: (z - 1) ** 2 + f(x), ZERO).value,
    "nested": lambda f, x: fixed_point(jax.jit(lambda x: fixed_point(f, x)), x),
    "custom_root": lambda f, x: lax.custom_root(
        lambda y: y - f(x), ZERO, lambda *_: f(x), lambda g, y: y / g(ZERO + 1)
    ),
    "odeint": lambda f, x: odeint(
        lambda y, t, x: f(x), ZERO, np.float32([0, 1]), x, rtol=1e-5, atol=1e-5
    )[1],
    "jvp": forward_rule(lambda f, x, t: jax.jvp(f, (x,), (t,))[1]),
    "vjp": reverse_rule,
    "closing over the tangent": forward_rule(
        lambda f, x, t: jnp.einsum("ijij", jax.jacfwd(lambda x: f(x) * t)(x))
    ),
    "linear_solve": linear_solve,
}


def ways(*names):
    return [pytest.param(WAYS[x], id=x, marks=[slow] * (x != "fixed_point")) for x in names]


@pytest.mark.parametrize("way", ways(*WAYS))
@pytest.mark.heavy
def test_a_tie(way):
    assert_right(lambda x: way(of_span, x))


@slow
def test_a_tie_in_forward_mode():
    assert_right(lambda x: fixed_point(of_span, x), derivative=lambda f: jax.jit(jax.jacfwd(f)))


@slow
def test_a_value_in_a_solver():
    fun = jd.safe(lambda x: fixed_point(lambda x: jnp.expm1(x) / x, x), values=True)
    np.testing.assert_allclose(jax.jit(jax.value_and_grad(fun))(ZERO), [1, 1 / 2], rtol=1e-6)


@pytest.mark.parametrize("way", ways("fixed_point", "minimiser", "minimum", "nested"))
def test_a_removable_singularity(way):
    slope = jax.jit(jax.grad(jd.safe(lambda x: way(exprel, x))))
    np.testing.assert_allclose(slope(ZERO), 1 / 2, rtol=1e-6)


@slow
@pytest.mark.parametrize("way", ways("fixed_point", "minimiser", "linear_solve"))
def test_a_vector_of_the_tie_has_no_gradient(way):
    def of_vector(x):
        return read(gram(jnp.linalg.eigh(gram(x))[1][:, :1]))

    slope = jax.jit(jax.grad(jd.safe(lambda x: way(of_vector, x))))
    assert np.isnan(slope(np.float32(X))).any()


@pytest.mark.heavy
def test_a_fixed_point_that_lies_at_a_guard():
    def root(p):
        return jd.optimize.fixed_point(lambda y: 1 + p - exprel(y), 0.0).value

    slope = jax.grad(jd.safe(root))
    np.testing.assert_allclose(jax.jit(jax.value_and_grad(slope))(0.0), [2 / 3, -8 / 81])


@slow
def test_a_minimum_that_lies_at_a_guard():
    def least(p):
        """The loss is 1 + z² / 2 + z² / 6 - p z + …"""
        return jd.optimize.minimize(lambda z: z**2 / 2 + exprel(z**2 / 3) - p * z, 0.0).params

    np.testing.assert_allclose(jax.jit(jax.grad(jd.safe(least)))(0.0), 3 / 4)


@slow
def test_a_kink_that_leaves_a_solver_has_no_known_curvature():
    loss = jd.safe(lambda v: fixed_point(jnp.linalg.norm, v) ** 2)
    assert np.isnan(jax.jit(jax.hessian(loss))(np.zeros(2, np.float32))[0, 0])


@pytest.mark.heavy
def test_a_solvers_gradient_inside_the_loss_keeps_its_value():
    slope = jax.grad(lambda x: fixed_point(exprel, x))
    assert jax.jit(jd.safe(slope))(ZERO) == 0


@pytest.mark.parametrize("kind", ["jvp", pytest.param("vjp", marks=pytest.mark.slow)])
@pytest.mark.heavy
def test_a_hessian_through_a_tie_in_a_rule_written_by_hand(kind):
    def cosine(a, module=jnp):
        w, v = module.linalg.eigh(a)
        return v * module.cos(w)[None] @ v.T

    fun = getattr(jax, f"custom_{kind}")(lambda a: jnp.sin(jnp.linalg.eigvalsh(a)).sum())
    if kind == "jvp":
        fun.defjvp(lambda xs, ts: (fun(*xs), jnp.sum(cosine(*xs) * ts[0])))
    else:
        fun.defvjp(lambda a: (fun(a), a), lambda a, g: (g * cosine(a),))
    a, v = X @ X.T, WEIGHTS + WEIGHTS.T
    true = (cosine(a + 1e-5 * v, np) - cosine(a - 1e-5 * v, np)) / 2e-5
    product = jax.grad(lambda a: jnp.sum(jax.grad(jd.safe(fun))(a) * np.float32(v)))
    with jax.default_matmul_precision("highest"):
        found = jax.jit(product)(np.float32(a))
    np.testing.assert_allclose(found, true, atol=5e-5 * abs(true).max())
