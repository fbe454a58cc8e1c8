"""A plan has a blocker exactly when JAX fails."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import io_callback

import jaxdiff as jd
from tests.plan import programs
from tests.plan.programs import ASIDES, MODES, PIECES, PLACES, X, fails, host, loop, loss_of

COSTLY = ("cg", "root", "odeint", "norm", "late carry", "traced bound", "ref")


def blockers(fun, mode="grad"):
    return jd.plan(loss_of(fun), mode=mode)(X).blockers


def marks(found):
    """The comment that ends the line of each blocker."""
    return [blocker.source.rpartition("# ")[2] for blocker in found]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in COSTLY)) for name in PIECES]
)
@pytest.mark.heavy
def test_pieces(name):
    piece, kinds = PIECES[name]
    for mode, kind in zip(MODES, kinds, strict=True):
        found = blockers(piece, mode)
        assert [blocker.kind for blocker in found] == [kind] * (kind is not None)
        assert all(b.file == programs.__file__ and b.severity == "error" and b.hint for b in found)
        # Forward mode has to be run to be seen to fail, and these take long to compile.
        if not (name in COSTLY and mode == "jvp"):
            assert fails(loss_of(piece), mode) == bool(found)


def several(x):
    return programs.no_transpose(programs.no_rule(host(loop(x))))


@pytest.mark.parametrize("place", PLACES)
def test_every_blocker_is_listed_with_its_line(place):
    fun = PLACES[place](several)
    assert marks(blockers(fun)) == ["loop", "host", "no_rule", "no_transpose"]
    assert marks(blockers(fun, "jvp")) == ["host", "no_rule"]


@pytest.mark.parametrize("aside", ASIDES)
@pytest.mark.parametrize("name", ["while", "callback", "custom_vjp"])
def test_pieces_that_miss_the_argument_or_the_result(aside, name):
    fun = ASIDES[aside](PIECES[name][0])
    mode = "jvp" if name == "custom_vjp" else "grad"
    found = blockers(fun, mode)
    assert bool(found) == fails(loss_of(fun), mode)
    if mode == "grad":
        # Another blocker does not bring the harmless piece under suspicion.
        more = blockers(lambda x: programs.no_rule(fun(x)))
        assert marks(more) == [*marks(found), "no_rule"]


def test_a_loop_that_feeds_only_auxiliary_outputs_is_harmless():
    def loss(x):
        return x.sum(), loop(x)

    assert jd.plan(loss, has_aux=True)(X).blockers == []
    assert marks(jd.plan(loss)(X).blockers) == ["loop"]


def test_a_rule_that_ignores_a_tangent_shields_the_loop_before_it():
    @jax.custom_jvp
    def through(x, guess):
        return guess

    through.defjvp(lambda xs, ts: (xs[1], ts[0]))
    is_shielded = not getattr(jax.config, "jax_custom_jvp3", False)
    assert marks(blockers(lambda x: host(through(x, loop(x))))) == ["loop", "host"][is_shielded:]


@pytest.mark.parametrize("make", [jax.custom_vjp, jd.custom_vjp])
def test_a_hessian_lists_the_blockers_of_both_passes(make):
    ruled = programs.with_vjp(lambda x, g: g * host(x) * programs.no_rule(x), make)
    assert marks(blockers(lambda x: loop(ruled(x)))) == ["loop"]
    found = blockers(lambda x: loop(ruled(x)), "hessian")
    assert marks(found) == ["host", "no_rule", "loop"]
    assert "rule of `ruled`, which a Hessian differentiates" in found[0].message


@pytest.mark.parametrize(
    ("name", "mode", "mark"),
    [
        ("callback in jvp", "hessian", "host"),
        ("loop on tangent", "grad", "loop"),
        ("refusing rule", "jvp", "refuse"),
    ],
)
def test_the_line_is_within_the_rule(name, mode, mark):
    assert marks(blockers(PIECES[name][0], mode)) == [mark]


def test_a_rule_that_scan_may_lose_at_second_order():
    fun = PLACES["scan"](PIECES["shielded callback"][0])
    found = [(b.kind, "inside scan" in b.hint) for b in blockers(fun, "hessian")]
    assert found == [("callback", True)] * fails(loss_of(fun), "hessian")


@pytest.mark.parametrize("place", ["bare", "jit"])
@pytest.mark.parametrize("cut", [lambda x: x, lax.stop_gradient], ids=["differentiated", "fixed"])
def test_a_rule_that_closes_over_a_traced_value(place, cut):
    def closing(x):
        c = cut(x)
        return programs.with_jvp(lambda _, t: t * c, lambda y: y * c)(x)  # closing

    fun = PLACES[place](closing)
    expected = ["closing"] * (place == "jit" or cut is not lax.stop_gradient)
    for mode in MODES:
        assert marks(blockers(fun, mode)) == expected
    assert marks(blockers(lambda x: host(fun(x)))) == [*expected, "host"]
    assert fails(loss_of(fun), "jvp") == bool(expected)


def test_effects():
    def logged(x):
        io_callback(lambda: None, None)  # log
        return jnp.sin(x)

    def printing(x):
        lax.while_loop(lambda y: y[0] < 0, lambda y: (jax.debug.print("{}", y), y)[1], x)  # print
        return x

    assert blockers(logged) == []
    for fun, mode, mark in [
        (jax.checkpoint(logged), "grad", "log"),
        (printing, "grad", "print"),
        (lambda x: lax.cond(x[0] > 0, logged, jnp.cos, x), "hessian", "branch"),  # branch
    ]:
        assert marks(blockers(fun, mode)) == [mark] * fails(loss_of(fun), mode)


def test_each_call_of_a_library_function_is_blamed():
    def loss(a):
        first = jnp.linalg.eig(a)[1]  # first
        return (first + jnp.linalg.eig(a.T)[1]).real  # second

    assert marks(jd.plan(loss)(jnp.eye(3)).blockers) == ["first", "second"]


def test_planning_leaves_a_rule_with_symbolic_zeros_usable():
    @jax.custom_vjp
    def product(x, y):
        return x * y

    def forward(x, y):
        kept = {"x": x.value} if y.perturbed else {}
        return x.value * y.value, kept | {"y": y.value}

    def backward(kept, g):
        return g * kept["y"], g * kept["x"] if "x" in kept else None

    product.defvjp(forward, backward, symbolic_zeros=True)
    jitted = jax.jit(product)
    for argnums in 0, (0, 1):
        assert jd.plan(jitted, argnums, mode="hessian")(2.0, 3.0).blockers == []
    assert jax.grad(jitted)(2.0, 3.0) == 3
    assert jax.grad(jitted, (0, 1))(2.0, 3.0) == (3, 2)
