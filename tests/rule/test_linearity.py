import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.sparse.linalg import cg
from numpy.testing import assert_allclose

import jaxdiff as jd

X = np.array([0.5, -1.0, 2.0])
G = np.array([3.0, -0.25, 1.5])


def with_backward(rule):
    f = jd.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, (x, jnp.zeros_like(x))), lambda saved, g: (rule(g, *saved),))
    return f


double = jd.custom_vjp(lambda x: 2 * x)
double.defvjp(lambda x: (2 * x, None), lambda _, g: (double(g),))

NOT_LINEAR = {
    "clip": lambda g, x, _: jnp.clip(g, -1, 1),
    "square": lambda g, x, _: g * g,
    "unit length": lambda g, x, _: g / jnp.linalg.norm(g),
    "select on the cotangent": lambda g, x, _: jnp.where(g > 0, g, 0),
    "branch on the cotangent": lambda g, x, _: lax.cond(g[0] > 0, lambda: g, lambda: -g),
    "rounded": lambda g, x, _: g.astype(int).astype(g.dtype),
    "cotangent forgotten": lambda g, x, _: jnp.maximum(x, 0),
    "constant added": lambda g, x, _: g + 1,
    "residual added": lambda g, x, _: g + 0.1 * x,
    "constant branch": lambda g, x, _: jnp.where(x > 0, g, 1.0),
    "constant in a cond": lambda g, x, _: lax.cond(x[0] < 0, lambda: g, lambda: x),
    "constant in a loop": lambda g, x, _: lax.fori_loop(0, 2, lambda i, c: c + x, g),
    "constant in a later step": lambda g, x, _: lax.scan(
        lambda c, a: ((c[0] + c[1], x), None), (g, jnp.zeros(3)), x
    )[0][0],
    "constant fill": lambda g, x, _: g.at[jnp.array([0, 1, 7])].get(mode="fill", fill_value=1.0),
    "partial product": lambda g, x, _: x.at[jnp.array([0])].mul(g[:1], unique_indices=True),
    "constant past a barrier": lambda g, x, _: sum(lax.optimization_barrier((g, x))),
    "constant solved for": lambda g, x, _: g + jnp.linalg.solve(jnp.diag(x), x),
    "nonlinear rule": lambda g, x, _: jd.clip_norm(g, 1.0),
}
LINEAR = {
    "select": lambda g, x, _: jnp.where(x > 0, g, 0),
    "scatter": lambda g, x, _: jnp.zeros(3).at[jnp.argsort(x)].add(g),
    "saved zeros": lambda g, x, zeros: zeros.at[0].set(g[1]),
    "zero by product": lambda g, x, _: g + 0 * x,
    "no gradient": lambda g, x, _: None,
    "pad": lambda g, x, _: jnp.pad(g[1:], (0, 1)),
    "solve": lambda g, x, _: jnp.linalg.solve(jnp.diag(x) + 0.1, g),
    "zeros solved for": lambda g, x, zeros: g + jnp.linalg.solve(jnp.diag(x), zeros),
    "cond": lambda g, x, _: lax.cond(x[0] > 0, lambda: x * g, lambda: jnp.zeros(3)),
    "scan": lambda g, x, z: lax.scan(lambda c, a: (jnp.cumsum(c) + a * g, None), z, x)[0],
    "zeros that move": lambda g, x, z: g + z / x + z[jnp.argsort(x)],
    "take": lambda g, x, _: jnp.take(g, jnp.argsort(x)),
    "fft and convolution": lambda g, x, _: jnp.fft.irfft(
        jnp.fft.rfft(jnp.convolve(g, x, "same")), 3
    ),
    "conjugate gradients": lambda g, x, _: lax.custom_linear_solve(
        lambda v: x**2 * v, g, lambda matvec, b: cg(matvec, b, tol=1e-15)[0], symmetric=True
    ),
    "linear rule": lambda g, x, _: double(g) * x,
}


@pytest.mark.parametrize("name", NOT_LINEAR)
@pytest.mark.heavy
def test_a_nonlinear_rule_runs_in_reverse_mode_and_is_refused_in_forward_mode(name):
    f = with_backward(NOT_LINEAR[name])
    expected = NOT_LINEAR[name](jnp.asarray(G), jnp.asarray(X), None)
    assert_allclose(jax.vjp(f, X)[1](G)[0], expected)
    for forward in (lambda x: jax.jvp(f, (x,), (x,)), jax.jit(jax.jacfwd(f))):
        with pytest.raises(TypeError, match=r"linear in the cotangent.*Use reverse mode"):
            forward(X)


@pytest.mark.parametrize("name", LINEAR)
@pytest.mark.heavy
def test_forward_mode_is_the_transpose_of_a_linear_rule(name):
    f = with_backward(LINEAR[name])
    rows = [LINEAR[name](g, jnp.asarray(X), jnp.zeros(3)) for g in jnp.eye(3)]
    expected = np.zeros((3, 3)) if rows[0] is None else np.stack(rows)
    assert_allclose(jax.jacfwd(f)(X), expected, atol=1e-13)


def pulled_back_through(fun):
    f = jd.custom_vjp(fun)
    f.defvjp(lambda a: (fun(a), a), lambda a, g: jax.vjp(fun, a)[1](g))
    return f


@pytest.mark.parametrize("name", ["eigh", "svd", "qr"])
@pytest.mark.heavy
def test_a_rule_may_pull_its_cotangent_back_through_a_decomposition(name):
    def squares(library, a):
        return getattr(library.linalg, name)((a + a.T) / 2)[1] ** 2

    a, step = np.array([[2.0, 0.3], [0.3, 1.0]]), 1e-6 * np.array([[1.0, -2.0], [0.5, 3.0]])
    f = pulled_back_through(lambda a: squares(jd, a))
    change = jax.jit(lambda a, t: jax.jvp(f, (a,), (t,))[1])(a, step)
    assert_allclose(change, (squares(np, a + step) - squares(np, a - step)) / 2, rtol=1e-7)


def test_what_a_decomposition_refuses_in_a_rule_is_nan_in_forward_mode_too():
    def rebuilt(a):
        w, v = jd.linalg.eigh(a)
        return (v @ jnp.diag(jnp.exp(w)) @ v.T)[0, 1]

    # The slope is e, all of it from the term that `eigh` lacks at a tie.
    assert np.isnan(jax.jit(jax.jacfwd(pulled_back_through(rebuilt)))(jnp.eye(2))[0, 1])
