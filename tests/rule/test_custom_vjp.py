import functools
import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import jaxdiff as jd


@jd.custom_vjp
def sine(x):
    """JAX's own derivative of this is zero, so a dropped rule shows."""
    return jnp.sin(lax.stop_gradient(x))


@jd.custom_vjp
def cosine(x):
    return jnp.cos(lax.stop_gradient(x))


sine.defvjp(lambda x: (sine(x), x), lambda x, g: (g * cosine(x),))
cosine.defvjp(lambda x: (cosine(x), x), lambda x, g: (-g * sine(x),))

X = np.array([0.3, -1.1, 2.0, 0.7])
MODES = [jax.jacfwd, jax.jacrev]
CONTEXTS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "vmap": jax.vmap,
    "checkpoint": jax.checkpoint,
    "cond": lambda f: lambda x: lax.cond(x[0] > 0, f, lambda x: x, x),
    "scan": lambda f: lambda x: lax.scan(lambda c, _: (f(f(c) * x), None), x, length=3)[0],
    "scan of an invariant": lambda f: (
        lambda x: lax.scan(lambda c, _: (c * f(x), None), x, length=3)[0]
    ),
    "scan of vmap": lambda f: lambda x: lax.map(jax.vmap(f), x.reshape(2, 2)).ravel(),
}


@pytest.mark.parametrize("context", CONTEXTS)
@pytest.mark.heavy
def test_every_mode_and_pairing_uses_the_rule(context):
    ours, plain = (lambda x, f=f: jnp.sum(CONTEXTS[context](f)(x) ** 2) for f in (sine, jnp.sin))
    x = jnp.asarray(X)
    gradient, hessian = jax.jit(lambda x: (jax.grad(plain)(x), jax.hessian(plain)(x)))(x)

    def derivatives(x):
        pairings = itertools.product(MODES, MODES)
        return ours(x), [mode(ours)(x) for mode in MODES], [a(b(ours))(x) for a, b in pairings]

    with jax.check_tracer_leaks(context in ("eager", "scan")):
        value, first, second = (derivatives if context == "eager" else jax.jit(derivatives))(x)
    assert_allclose(value, plain(x), rtol=1e-14)
    for result in first:
        assert_allclose(result, gradient, rtol=1e-13)
    for result in second:
        assert_allclose(result, hessian, rtol=1e-12)


def test_third_order():
    assert_allclose(jax.jacfwd(jax.grad(jax.jacfwd(sine)))(0.3), -np.cos(0.3), rtol=1e-14)


def test_linearize_and_its_transpose():
    _, linear = jax.linearize(sine, X)
    assert_allclose(linear(X), np.cos(X) * X)
    assert_allclose(jax.linear_transpose(linear, X)(X)[0], np.cos(X) * X)


@pytest.mark.parametrize("mode", MODES)
def test_sharded(mode, cpus):
    explicit = jax.make_mesh((4,), ("i",), (AxisType.Explicit,), devices=cpus)
    with jax.set_mesh(explicit):
        x = jax.device_put(X, P("i"))
        mapped = jax.shard_map(sine, out_specs=P("i"))
        for f in (sine, jax.vmap(sine), mapped):
            if mode is jax.jacrev:
                result = jax.jit(jax.grad(lambda x, f=f: f(x).sum()))(x)
            else:
                result = jax.jit(lambda x, f=f: jax.jvp(f, (x,), (jnp.ones_like(x),))[1])(x)
            assert_allclose(result, np.cos(X), rtol=1e-14)
            assert result.sharding.spec == P("i")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.heavy
def test_pytrees_integers_keys_and_none(mode):
    @jd.custom_vjp
    def f(pair, index, key, frozen):
        noise = jax.random.normal(key)
        return {"y": pair["a"] * pair["b"][index] * noise * frozen, "index": index + 1}

    def fwd(pair, index, key, frozen):
        return f(pair, index, key, frozen), (pair, index, jax.random.normal(key) * frozen)

    def bwd(saved, g):
        pair, index, factor = saved
        b = jnp.zeros_like(pair["b"]).at[index].add(g["y"] * factor * pair["a"])
        return {"a": g["y"] * factor * pair["b"][index], "b": b}, None, None, None

    f.defvjp(fwd, bwd)
    key = jax.random.key(0)
    noise = jax.random.normal(key)
    pair = {"a": 3.0, "b": X}
    pair, frozen = mode(lambda p, c: f(p, 2, key, c)["y"], (0, 1))(pair, 5.0)
    assert_allclose(pair["a"], X[2] * noise * 5)
    assert_allclose(pair["b"], np.array([0.0, 0, 15, 0]) * noise)
    assert frozen == 0
    assert f({"a": 3.0, "b": X}, 2, key, 1.0)["index"] == 3


@pytest.mark.parametrize("mode", MODES)
def test_nondiff_arguments_keywords_and_defaults(mode):
    @functools.partial(jd.custom_vjp, nondiff_argnums=(0,), nondiff_argnames=("options",))
    def f(g, x, options=(2.0,)):
        return options[0] * g(x)

    f.defvjp(
        lambda g, x, options: (f(g, x, options), x),
        lambda g, options, x, ct: (ct * options[0] * jax.grad(g)(x),),
    )
    assert_allclose(mode(lambda x: f(jnp.sin, x))(0.5), 2 * np.cos(0.5))
    assert_allclose(mode(lambda x: f(jnp.exp, options=[3.0], x=x))(0.5), 3 * np.exp(0.5))
    unhashable = np.array([4.0])
    for value in (4.0, 5.0):
        unhashable[0] = value
        assert_allclose(mode(lambda x: f(jnp.exp, x, unhashable))(0.0), value)


@pytest.mark.parametrize("container", [dict, types.SimpleNamespace, type("Config", (), {})])
def test_a_static_argument_that_changes(container):
    def read(config):
        return config["k"] if container is dict else config.k

    def holding(k):
        config = container()
        (config if container is dict else vars(config))["k"] = k
        return config

    f = jd.custom_vjp(lambda c, x: read(c) * x, nondiff_argnums=(0,))
    f.defvjp(lambda c, x: (f(c, x), None), lambda c, _, g: (read(c) * g,))
    config = holding(2.0)
    assert f(config, 1.0) == 2
    (config if container is dict else vars(config))["k"] = 5.0
    assert jax.value_and_grad(f, 1)(config, 1.0) == (5, 5)
    assert jax.value_and_grad(f, 1)(holding(2.0), 1.0) == (2, 2)


def test_a_new_jit_sees_a_rebound_variable():
    f = jd.custom_vjp(lambda x: k * x)
    f.defvjp(lambda x: (f(x), None), lambda _, g: (k * g,))
    k = 2.0
    assert f(1.0) == 2
    k = 5.0
    assert jax.jit(jax.value_and_grad(f))(1.0) == (5, 5)


def test_equal_static_arguments_of_different_type_are_traced_apart():
    f = jd.custom_vjp(lambda c, x: jnp.asarray(c), nondiff_argnums=(0,))
    f.defvjp(lambda c, x: (f(c, x), None), lambda c, _, g: (None,))
    assert [f(c, 0.0).dtype.kind for c in (1, 1.0, True)] == ["i", "f", "b"]
    assert [bool(jnp.signbit(f(c, 0.0))) for c in (0.0, -0.0)] == [False, True]


def test_complex_forward_mode_follows_jax():
    @jd.custom_vjp
    def f(z):
        return (z * z.conj()).real

    f.defvjp(lambda z: (f(z), z), lambda z, g: (2 * g.astype(z.dtype) * z.conj(),))
    assert_allclose(jax.grad(f)(1 + 2j), 2 - 4j)
    assert_allclose(jax.jvp(f, (1 + 2j,), (3 - 1j,))[1], 2 * (1 * 3 - 2 * 1))


def test_an_infinite_slope_in_an_unperturbed_argument_does_no_harm():
    f = jd.custom_vjp(lambda x, y: x + jnp.sqrt(y))
    f.defvjp(lambda x, y: (f(x, y), y), lambda y, g: (g, g / (2 * jnp.sqrt(y))))
    assert jax.jvp(lambda x: f(x, 0.0), (1.0,), (1.0,))[1] == 1


@pytest.mark.parametrize("mode", MODES)
def test_vmap_sums_the_cotangent_of_a_shared_argument(mode):
    f = jd.custom_vjp(lambda w, x: w * x)
    f.defvjp(lambda w, x: (f(w, x), (w, x)), lambda r, g: (g * r[1], g * r[0]))
    assert_allclose(mode(lambda w: jax.vmap(f, (None, 0))(w, X).sum())(2.0), X.sum())


def test_collective_over_a_mapped_axis():
    f = jd.custom_vjp(lambda x: x * lax.axis_index("i").astype(x.dtype))
    f.defvjp(lambda x: (f(x), None), lambda _, g: (g * lax.axis_index("i").astype(g.dtype),))

    def total(w):
        return jax.vmap(lambda x: f(w) * x, axis_name="i")(X).sum()

    assert_allclose(total(2.0), 2 * X @ np.arange(4))
    assert_allclose(jax.grad(total)(2.0), X @ np.arange(4))


def test_a_callback_as_the_function_and_effects_in_the_rule():
    seen = []

    @jd.custom_vjp
    def f(x):
        return jax.pure_callback(np.sin, x, x)

    def bwd(x, g):
        jax.debug.callback(lambda g: seen.append(float(g)), g, ordered=True)
        return (g * jnp.cos(x),)

    f.defvjp(lambda x: (f(x), x), bwd)
    x = jnp.float64(0.5)
    assert_allclose(jax.jit(jax.grad(lambda x: 3 * f(x)))(x), 3 * np.cos(0.5))
    jax.effects_barrier()
    assert seen == [3]
    assert_allclose(jax.jit(jax.jacfwd(f))(x), np.cos(0.5))


def test_primitives_that_jax_expands_before_lowering():
    f = jd.custom_vjp(lambda x: jnp.ldexp(*jnp.frexp(x)))
    f.defvjp(lambda x: (f(x), x), lambda x, g: (g * jnp.frexp(x)[0],))
    assert f(6.0) == jax.jit(f)(6.0) == 6
    for mode in MODES:
        assert mode(f)(6.0) == jax.jit(mode(f))(6.0) == 0.75


def test_options_of_defvjp():
    perturbed = []
    f = jd.custom_vjp(lambda x, y: x * y)

    def fwd(x, y):
        perturbed.append((x.perturbed, y.perturbed))
        return f(x.value, y.value), y.value

    f.defvjp(fwd, lambda y, g: (g * y, None), symbolic_zeros=True)
    assert jax.jacfwd(f)(2.0, 3.0) == 3
    assert perturbed == [(True, False)]
    f.defvjp(lambda x, y: (x * y, y), lambda y, g: (2 * g * y, None), optimize_remat=True)
    assert jax.jacfwd(f)(2.0, 3.0) == jax.grad(f)(2.0, 3.0) == 6


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: jd.custom_vjp(jnp.sin)(1.0), AttributeError, "sin.defvjp"),
        (lambda: jd.custom_vjp(3), TypeError, "expected a function"),
        (lambda: jd.custom_vjp(jnp.sin, 0), TypeError, r"such as \(0,\)"),
        (lambda: sine("text"), TypeError, "Add 0 to `nondiff_argnums`"),
    ],
)
def test_misuse(call, error, match):
    with pytest.raises(error, match=match):
        call()


def test_a_forward_rule_with_another_result_is_refused():
    f = jd.custom_vjp(lambda x: x.sum())
    f.defvjp(lambda x: (x, None), lambda _, g: (g,))
    ours, jaxs = r"float64\[\].*forward rule returns.*float64\[4\]", r"fwd output type float64\[4\]"
    with pytest.raises(TypeError, match=jaxs if jax.config.jax_custom_vjp3 else ours):
        jax.vjp(f, X)


def test_traced_nondiff_argument():
    f = jd.custom_vjp(lambda c, x: c * x, nondiff_argnums=(0,))
    f.defvjp(lambda c, x: (c * x, None), lambda c, _, g: (c * g,))
    with pytest.raises(TypeError, match="Take it off that list"):
        jax.jit(f)(1.0, 2.0)


@pytest.mark.parametrize("part", ["function", "forward rule", "backward rule"])
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.jit(jax.grad(f)),
        lambda f: jax.grad(jax.jit(f)),
        lambda f: jax.grad(f, (0, 1)),
        lambda f: lambda x, c: jax.vmap(jax.grad(f))(x * X, c * X),
    ],
)
def test_a_closed_over_tracer_is_refused(part, transform):
    def loss(x, c):
        def factor(where):
            return c if where == part else 2.0

        f = jd.custom_vjp(lambda x: factor("function") * x)
        f.defvjp(
            lambda x: (factor("forward rule") * x, None),
            lambda _, g: (factor("backward rule") * g,),
        )
        return f(x)

    with pytest.raises(TypeError, match=r"closes over a value.*as an argument"):
        transform(loss)(1.0, 2.0)
