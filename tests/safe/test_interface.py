"""Arguments, auxiliary outputs, effects, and `safe` inside other transformations."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import jaxdiff as jd
from jaxdiff._core import flat

X = np.array([-1.0, 4.0])
SLOPE, CURVATURE = [0, 0.25], [0, -1 / 32]


def loss(x):
    """The docstring."""
    return jnp.where(x > 0, jnp.sqrt(x), 0).sum()


def test_it_keeps_the_name_and_the_signature():
    safe = jd.safe(loss)
    assert (safe.__name__, safe.__doc__) == ("loss", "The docstring.")
    assert inspect.signature(safe) == inspect.signature(loss)


@pytest.mark.heavy
def test_pytrees_keywords_keys_and_other_arguments(device):
    def noisy(params, key, rows, *, act, mode="sum"):
        scale = jax.random.uniform(key) + params["b"][0]
        return scale * getattr(jnp, mode)(act(params["x"])[rows])

    params, key = jd.to_device(({"x": X, "b": (np.float64(1),)}, jax.random.key(0)), device)
    grads = jax.grad(jd.safe(noisy))(params, key, X > 0, act=jnp.sqrt, mode="mean")
    np.testing.assert_allclose(grads["x"], np.multiply(SLOPE, 1 + jax.random.uniform(key)))
    assert grads["b"][0] == 2 and grads["x"].devices() == {device}


def test_outputs_keep_their_structure_and_types():
    def fun(x):
        return {"y": x * 2, "n": (x > 0).sum(), "same": x, "fixed": 3, "name": "text", "no": None}

    seen = []
    jax.jit(lambda x: seen.extend([fun(x), jd.safe(fun)(x)])).trace(1.0)
    describe = lambda x: jax.typeof(x) if isinstance(x, jax.Array) else x  # noqa: E731
    assert jax.tree.map(describe, seen[0]) == jax.tree.map(describe, seen[1])


def test_an_eager_product_with_a_mask_drops_nan_as_it_does_without_safe():
    def fun(x):
        return ((x > 0) * jnp.sqrt(x)).sum()

    with jax.numpy_dtype_promotion("standard"):
        value, grad = jax.value_and_grad(jd.safe(fun))(jnp.asarray(X))
        assert value == fun(jnp.asarray(X)) == 2
    np.testing.assert_array_equal(grad, SLOPE)


@pytest.mark.parametrize("each", [jnp.sqrt, lambda x: lax.map(jnp.sqrt, x)])
def test_auxiliary_outputs_keep_their_values_but_no_entry_alive(each):
    def fun(x):
        losses = each(x)
        return jnp.where(x > 5, losses, 0).sum(), {"losses": losses}

    safe, x = jd.safe(fun, has_aux=True), np.array([-1.0, 4, 16])
    grad, aux = jax.jit(jax.grad(safe, has_aux=True))(x)
    np.testing.assert_array_equal(grad, [0, 0, 0.125])
    np.testing.assert_array_equal(aux["losses"], [np.nan, 2, 4])
    # The cuts must not reach the derivative of the auxiliary output.
    _, (_, moved) = jax.jit(lambda x: jax.jvp(safe, (x,), (jnp.ones(3),)))(x)
    np.testing.assert_array_equal(moved["losses"], [np.nan, 0.25, 0.125])


def in_scan(fun):
    return lambda x: lax.scan(lambda total, _: (total + fun(x), None), 0.0, length=1)[0]


@pytest.mark.parametrize(
    "outside",
    [jax.jit, jax.checkpoint, in_scan, jd.safe, lambda f: lambda x: jax.vmap(f)(x[:, None]).sum()],
)
def test_it_composes_from_outside(outside):
    fun = outside(jd.safe(loss))
    second = jax.grad(lambda x: jax.grad(fun)(x).sum())
    found = jax.jit(lambda x: (jax.grad(fun)(x), second(x), jnp.diag(jax.hessian(fun)(x))))(X)
    np.testing.assert_allclose(found, [SLOPE, CURVATURE, CURVATURE])


def test_a_repair_within_a_repair_that_is_differentiated_only_later():
    inner = jd.safe(lambda x: jnp.sin(jnp.maximum(x, 0)).sum())
    found = jax.grad(jax.jit(jd.safe(lambda x: inner(2 * x))))(X)
    np.testing.assert_allclose(found, [0, 2 * np.cos(8)])


def test_an_argument_that_only_an_outer_transformation_differentiates():
    fun = jd.safe(lambda x, floor: jnp.sqrt(jnp.maximum(x, floor)) ** 3)
    mixed = jax.jacfwd(jax.jit(jax.value_and_grad(fun)), argnums=1)
    np.testing.assert_allclose(mixed(1.0, 4.0), (3, 0))


def test_force_matching_through_two_repairs():
    def energy(k, x, real):
        r = jnp.linalg.norm(x[:, None] - x[None], axis=-1)
        return jnp.sum(k**2 / r, where=real[:, None] & real[None] & ~jnp.eye(3, dtype=bool)) / 2

    def mismatch(k, x, real, target):
        forces = -jax.grad(jd.safe(energy), 1)(k, x, real)
        return jnp.sum((forces - target) ** 2, where=real[:, None])

    x, target = np.array([[0.0], [2], [np.nan]]), np.array([[0.0], [0], [np.nan]])
    # Each force has size k² / 4, so the mismatch is k⁴ / 8.
    slope = jax.jit(jax.grad(jd.safe(mismatch)))(3.0, x, np.arange(3) < 2, target)
    assert slope == pytest.approx(27 / 2)


def test_a_while_loop_is_repaired_inside():
    def fun(x):
        add = lambda state: (state[0] + 1, state[1] + loss(jnp.maximum(x, 0) - 0 * x))  # noqa: E731
        return lax.while_loop(lambda state: state[0] < 2, add, (0, 0.0))[1]

    np.testing.assert_allclose(jax.jit(jax.jacfwd(jd.safe(fun)))(X), [0, 0.5])


def test_rows_of_a_mapped_while_loop_stop_on_their_own():
    halved = jax.vmap(lambda x: lax.while_loop(lambda x: x > 1, lambda x: x / 2, x))
    found = jax.jit(lambda x: jax.jvp(jd.safe(halved), (x,), (jnp.ones(2),)))(np.array([1.5, 6]))
    np.testing.assert_array_equal(found, [[0.75, 0.75], [0.5, 0.125]])


def with_a_rule(root):
    op = jax.custom_jvp(root)
    op.defjvps(lambda t, y, x: t / (2 * y))
    return op


@pytest.mark.parametrize(
    "around",
    [
        lambda f: f,
        jax.jit,
        lambda f: lambda x: lax.map(f, x[None])[0],
        lambda f: lambda x: lax.cond(x[1] > 0, f, jnp.sin, x),
        with_a_rule,
    ],
)
def test_effects_happen_once_and_keep_nothing_alive(around):
    seen = []

    def noted(x):
        y = jnp.sqrt(x)
        jax.debug.callback(seen.append, y)
        return y

    def fun(x):
        y = around(noted)(x)
        return jnp.where(jnp.isnan(y), 0, y).sum(), y

    grad, _ = jax.jit(jax.grad(jd.safe(fun, has_aux=True), has_aux=True))(X)
    jax.effects_barrier()
    np.testing.assert_array_equal(seen, [[np.nan, 2]])
    np.testing.assert_array_equal(grad, SLOPE)


def test_a_mask_may_come_from_the_host():
    calls = []

    def load():
        calls.append(1)
        return X > 0

    def fun(x):
        root = jnp.sqrt(x)
        return jnp.where(io_callback(load, jax.ShapeDtypeStruct((2,), bool)), root, 0).sum()

    np.testing.assert_array_equal(jax.jit(jax.grad(jd.safe(fun)))(X), SLOPE)
    assert calls == [1]


def test_references_work():
    def fun(x):
        total = jax.new_ref(jnp.zeros(()))
        total[...] += loss(x)
        total[...] += loss(x)
        return jnp.where(total[...] > 0, total[...], jnp.log(-total[...]))

    np.testing.assert_array_equal(jax.jit(jax.grad(jd.safe(fun)))(X), [0, 0.5])


def test_it_exports_with_a_symbolic_length():
    fun = jax.jit(jax.grad(jd.safe(lambda x: jnp.nansum(lax.map(jnp.sqrt, x)))))
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), float)
    np.testing.assert_array_equal(jax.export.export(fun)(shape).call(X), SLOPE)


@pytest.mark.heavy
def test_no_tracer_leaks():
    with jax.checking_leaks():
        fun = jd.safe(lambda x: loss(lax.map(lambda a: jax.nn.relu(a) ** 0.5, x)))
        assert jax.eval_shape(jax.grad(fun), X).shape == (2,)


def test_it_stays_on_the_device_and_lowers_for_cuda():
    step = jax.grad(jd.safe(lambda x: loss(x) + jnp.log(x)[1:].sum() + jd.norm(x, where=x > 0)))
    assert jd.check_placement(step)(jnp.asarray(X)).findings == ()
    assert "callback" not in jax.jit(step).trace(X).lower(lowering_platforms=("cuda",)).as_text()


def test_a_numpy_array_inside_is_still_reported():
    report = jd.check_placement(jax.grad(jd.safe(lambda x: loss(x * X))))(jnp.asarray(X))
    assert ["loss(x * X)" in finding.source for finding in report.findings] == [True]


@pytest.mark.heavy
def test_the_program_grows_in_proportion():
    def chain(x, links):
        for _ in range(links):
            x = lax.select(x > 0, lax.log(x), x) + x[0]
        return x.sum()

    sizes = [len(jax.make_jaxpr(lambda x, n=n: jd.safe(chain)(x, n))(X).eqns) for n in (40, 400)]
    assert sizes[1] < 11 * sizes[0]


def test_too_large_a_program_is_refused(monkeypatch):
    monkeypatch.setattr(flat, "MOST_STEPS", 100)
    fun = jnp.sin
    for _ in range(40):
        fun = jax.jit(lambda x, inner=fun: inner(inner(x)))
    with pytest.raises(ValueError, match="more than 100 operations"):
        jax.eval_shape(jd.safe(fun), 1.0)


def test_bad_arguments():
    with pytest.raises(TypeError, match="expected a function"):
        jd.safe(1.0)
    with pytest.raises(TypeError, match="`kinks` must be True or False"):
        jd.safe(loss, kinks="no")
    with pytest.raises(TypeError, match="`values` must be True or False"):
        jd.safe(loss, values=1)
    with pytest.raises(TypeError, match="must return a pair"):
        jd.safe(loss, has_aux=True)(X)
