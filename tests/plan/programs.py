"""Pieces of programs from f64[3] to f64[3], some with an obstacle, and places to put them in."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback
from jax.experimental.ode import odeint
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec as P

import jaxdiff as jd


def loop(x):
    return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, 2 * c[1]), (0, x))[1]  # loop


def host(x):
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return jax.pure_callback(np.cos, shape, x, vmap_method="sequential")  # host


def primitive(name, jvp=None):
    p = Primitive(name)
    p.def_impl(lambda x: 2 * x)
    p.def_abstract_eval(lambda x: x)
    mlir.register_lowering(p, mlir.lower_fun(lambda x: 2 * x, multiple_results=False))
    batching.defvectorized(p)
    if jvp is not None:
        ad.defjvp(p, lambda t, x: jvp(p, t))
    return p


no_rule_p = primitive("no_rule")
no_transpose_p = primitive("no_transpose", lambda p, t: p.bind(t))


def no_rule(x):
    return no_rule_p.bind(x)  # no_rule


def no_transpose(x):
    return no_transpose_p.bind(x)  # no_transpose


def with_vjp(backward, make=jax.custom_vjp, fun=jnp.sin, recursive=False):
    @make
    def ruled(x):
        return fun(x)

    ruled.defvjp(lambda x: ((ruled if recursive else fun)(x), x), lambda x, g: (backward(x, g),))
    return ruled


def with_jvp(tangent, fun=jnp.sin):
    @jax.custom_jvp
    def ruled(x):
        return fun(x)

    ruled.defjvp(lambda xs, ts: (ruled(*xs), tangent(*xs, *ts)))
    return ruled


def slope(x, g):
    return g * jnp.cos(x)


def refuse(x, t):
    raise NotImplementedError("not yet")  # refuse


def unperturbed_carry(x):
    return x * lax.while_loop(lambda c: c[1] < 3, lambda c: (c[0] * 2, c[1] + 1), (x, 0.0))[1]


def late_carry(x):
    """The loop meets a tangent only in the third iteration."""
    ones = jnp.ones(3)
    return lax.scan(lambda c, _: ((c[0], c[0], c[1]), loop(c[2])), (x, ones, ones), length=4)[1][3]


def printing_loop(x):
    lax.while_loop(lambda y: y[0] < 0, lambda y: (jax.debug.print("{}", y), y + 1)[1], x)
    return x


def logged(x):
    io_callback(lambda: None, None)
    return jnp.sin(x)


def through_ref(x):
    ref = jax.new_ref(jnp.zeros(3))
    ref[...] = x * x
    return loop(ref[...])


def solve(x):
    return jax.scipy.sparse.linalg.cg(lambda v: (2 + x**2) * v, x)[0]


def root(x):
    def newton(f, y):
        return lax.while_loop(lambda y: abs(f(y)).max() > 1e-9, lambda y: y - f(y) / 2, y)

    return lax.custom_root(lambda y: 2 * y - x, x, newton, lambda g, b: b / 2)


# Each piece, and the kind of its blocker under "grad", "jvp" and "hessian".
CLEAN = (None, None, None)
LOOP = ("while_loop", None, "while_loop")
TRANSPOSE = ("no_transpose", None, "no_transpose")
PIECES = {
    "plain": (jnp.tanh, CLEAN),
    "while": (loop, LOOP),
    "traced bound": (lambda x: lax.fori_loop(0, x.argmax() + 1, lambda _, y: y * y, x), LOOP),
    "fixed bound": (lambda x: lax.fori_loop(0, 2, lambda _, y: y * y, x), CLEAN),
    "unperturbed carry": (unperturbed_carry, CLEAN),
    "late carry": (late_carry, LOOP),
    "ref": (through_ref, LOOP),
    "callback": (host, ("callback",) * 3),
    "print": (lambda x: (jax.debug.callback(lambda _: None, x), x)[1], CLEAN),
    "no rule": (no_rule, ("no_derivative",) * 3),
    "no transpose": (no_transpose, TRANSPOSE),
    "floor": (lambda x: x * host(jnp.floor(x)), CLEAN),
    "custom_vjp": (with_vjp(slope), (None, "custom_vjp", None)),
    "recursive vjp": (with_vjp(slope, recursive=True), (None, "custom_vjp", "custom_vjp")),
    "our vjp": (with_vjp(slope, jd.custom_vjp, recursive=True), CLEAN),
    "our affine vjp": (
        with_vjp(lambda x, g: g + x, jd.custom_vjp),
        (None, "nonlinear_rule", None),
    ),
    "callback in bwd": (with_vjp(lambda x, g: g * host(x)), (None, "custom_vjp", "callback")),
    "callback in our bwd": (
        with_vjp(lambda x, g: g * host(x), jd.custom_vjp),
        (None, None, "callback"),
    ),
    "loop in bwd": (with_vjp(lambda x, g: g * loop(x)), (None, "custom_vjp", None)),
    "shielded callback": (with_jvp(slope, host), CLEAN),
    "shielded loop": (with_jvp(slope, loop), CLEAN),
    "callback in jvp": (with_jvp(lambda x, t: t * host(x)), (None, None, "callback")),
    "loop on tangent": (with_jvp(lambda x, t: loop(t)), LOOP),
    "callback on tangent": (with_jvp(lambda x, t: host(t)), ("callback", None, "callback")),
    "nonlinear jvp": (with_jvp(lambda x, t: jnp.sin(t)), TRANSPOSE),
    "vjp in jvp": (
        with_jvp(lambda x, t: jax.jvp(with_vjp(slope), (x,), (t,))[1]),
        (None, "custom_vjp", "custom_vjp"),
    ),
    "refusing rule": (with_jvp(refuse), ("derivative_error",) * 3),
    "inner gradient": (jax.grad(lambda x: with_vjp(slope)(x).sum()), CLEAN),
    "cg": (solve, CLEAN),
    "root": (root, CLEAN),
    "odeint": (
        lambda x: odeint(lambda y, _: -y, x, jnp.arange(2.0))[1],
        (None, "custom_vjp", "custom_vjp"),
    ),
    "norm": (jd.norm, CLEAN),
}


def sharded(f):
    mesh = jax.make_mesh((1,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.jit(jax.shard_map(f, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False))


# These differentiate the piece, and use its derivative.
PLACES = {
    "bare": lambda f: f,
    "jit": lambda f: jax.jit(lambda x: f(x)),
    "checkpoint": lambda f: jax.checkpoint(lambda x: f(x)),
    "scan": lambda f: lambda x: lax.scan(lambda y, _: (f(y), None), x, length=2)[0],
    "cond": lambda f: lambda x: lax.cond(x[0] > 0, lambda y: f(y), jnp.cos, x),
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([x, x]))[0],
    "shard_map": sharded,
}

# These keep the piece from the argument, or from the result.
ASIDES = {
    "stopped before": lambda f: lambda x: x * f(lax.stop_gradient(x)),
    "constant": lambda f: jax.jit(lambda x: x * f(jnp.ones(3))),
    "stopped after": lambda f: lambda x: x * lax.stop_gradient(f(x)),
    "unused": lambda f: lambda x: (f(x), x * x)[1],
    "unused in jit": lambda f: jax.jit(lambda x: (f(x), x * x)[1]),
    "unused result of jit": lambda f: lambda x: jax.jit(lambda x: (f(x), x * x))(x)[1],
    "unused carry": lambda f: (
        lambda x: lax.scan(lambda c, _: ((f(c[0]), c[1] * x), None), (x, x), length=2)[0][1]
    ),
}

X = np.array([0.3, 0.5, 0.7])
MODES = ("grad", "jvp", "hessian")


def loss_of(f):
    return lambda x: jnp.sum(f(x) ** 2)


def fails(loss, mode):
    """Whether JAX itself fails. Reverse mode raises while it is traced, forward mode as it runs."""
    x = jnp.asarray(X)
    try:
        if mode == "jvp":
            jax.jvp(loss, (x,), (x,))
        else:
            jax.eval_shape({"grad": jax.grad, "hessian": jax.hessian}[mode](loss), x)
    except Exception:
        return True
    return False
