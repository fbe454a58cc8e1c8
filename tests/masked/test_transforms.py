"""Every op under JAX's transformations. One function gathers them all, to compile rarely."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdiff import masked
from tests.masked import oracles
from tests.masked.oracles import assert_close, poisoned

MASK = np.array([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 0, 0], [1, 1, 1, 0]], bool)
CLEAN = np.random.default_rng(0).uniform(1, 2, MASK.shape)
X = poisoned(CLEAN, MASK)

# For large programs that run once on a few numbers, where optimising the machine code is the cost.
jit_once = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def ranks(mask):
    return jnp.cumsum(mask, dtype=np.int32) % 2


# Each takes one row and its mask.
OPS = {
    **{n: lambda x, m, n=n: getattr(masked, n)(x, m, empty=0.5) for n in oracles.REDUCTIONS},
    "softmax": masked.softmax,
    "log_softmax": lambda x, m: jnp.where(m, masked.log_softmax(x, m), 0),
    "take": lambda x, m: masked.take(x, jnp.arange(4)[::-1], mask=m[::-1]),
    "take_along_axis": lambda x, m: masked.take_along_axis(x, jnp.arange(4), mask=m),
    "compress": lambda x, m: masked.compress(x, m, size=2).values,
    "segment_mean": lambda x, m: masked.segment_mean(x, ranks(m), 3, mask=m),
    "segment_softmax": lambda x, m: masked.segment_softmax(x, ranks(m), 3, mask=m),
    "apply": lambda x, m: masked.apply(jnp.log, m, x),
}


def losses(x, mask):
    """One nonlinear scalar for each op."""
    return jnp.stack([jnp.sin(op(x, mask)).sum() for op in OPS.values()])


def loss(x, mask):
    """Unequal weights keep one op's error from cancelling another's."""
    return (losses(x, mask) * jnp.sqrt(jnp.arange(1, len(OPS) + 1, dtype=x.dtype))).sum()


row_value = jax.jit(loss)
row_gradient = jax.jit(jax.grad(loss))


@pytest.fixture(scope="module")
def gradients():
    """Checked against finite differences, so that other tests may compare with it closely."""
    result = np.stack([row_gradient(x, mask) for x, mask in zip(X, MASK, strict=True)])
    for gradient, x, mask in zip(result, CLEAN, MASK, strict=True):
        assert_close(gradient, oracles.jacobian(lambda x, m=mask: row_value(x, m), x), 1e-8)
    assert not result[~MASK].any()
    return result


def scanned(xs, masks):
    return jax.lax.scan(lambda c, row: (c + loss(*row), None), 0.0, (xs, masks))[0]


def vmapped(xs, masks):
    return jax.vmap(loss)(xs, masks).sum()


def branched(xs, masks):
    return jax.lax.cond(masks.any(), jax.checkpoint(vmapped), lambda *_: jnp.zeros(()), xs, masks)


def mesh_of(kind=AxisType.Auto):
    return Mesh(jax.devices("cpu"), ("d",), axis_types=(kind,))


def sharded(xs, masks):
    def local(x, mask):
        return jax.lax.psum(loss(x[0], mask[0]), "d")

    return jax.shard_map(local, mesh=mesh_of(), in_specs=P("d"), out_specs=P())(xs, masks)


@pytest.mark.parametrize("total", [branched, sharded])
@pytest.mark.slow
def test_gradient_inside(total, gradients):
    assert_close(jit_once(jax.grad(total))(X, MASK), gradients)


@pytest.mark.heavy
def test_shard_map_with_shared_data_and_split_masks():
    def total(x, masks):
        def local(x, mask):
            return jax.lax.psum(loss(x, mask[0]), "d")

        return jax.shard_map(local, mesh=mesh_of(), in_specs=(P(), P("d")), out_specs=P())(x, masks)

    expected = sum(row_gradient(CLEAN[0], mask) for mask in MASK)
    assert_close(jit_once(jax.grad(total))(CLEAN[0], MASK), expected)


def test_shard_map_with_split_data_and_a_shared_mask():
    names = ("std", "max", "logsumexp")

    def local(x, mask):
        constant = masked.softmax(x, mask).sum()
        return jax.lax.psum(constant + sum(getattr(masked, n)(x, mask) for n in names), "d")

    total = jax.shard_map(local, mesh=mesh_of(), in_specs=(P("d"), P()), out_specs=P())
    expected = sum(oracles.reduce(name, CLEAN, MASK[:1], 1)[1] for name in names)
    assert_close(jit_once(jax.grad(total))(CLEAN, MASK[:1]), expected)


def test_export_with_symbolic_axes():
    def run(x, mask):
        values = {name: getattr(masked, name)(x, mask, 0) for name in oracles.REDUCTIONS}
        means = masked.segment_mean(x, jnp.zeros(x.shape[0], int), 1, mask=mask)
        return values, means, masked.mean(x, True)

    shapes = jax.export.symbolic_args_specs((X, MASK), "n, d")
    values, means, whole = jit_once(jax.export.export(jax.jit(run))(*shapes).call)(CLEAN, MASK)
    for name, value in values.items():
        assert_close(value, oracles.reduce(name, CLEAN, MASK, 0)[0][0], name=name)
    assert_close(means, oracles.reduce("mean", CLEAN, MASK, 0)[0])
    assert_close(whole, CLEAN.mean())


@pytest.mark.heavy
def test_forward_mode_ignores_tangents_of_padding(gradients):
    v = poisoned(CLEAN[::-1], MASK)
    slope = jit_once(lambda x, m, v: jax.jvp(lambda x: scanned(x, m), (x,), (v,))[1])(X, MASK, v)
    assert_close(slope, (gradients * CLEAN[::-1]).sum())


@pytest.mark.parametrize("inner", ["forward", "reverse"])
@pytest.mark.parametrize("outer", ["forward", "reverse"])
@pytest.mark.slow
def test_second_order_in_scan(outer, inner, gradients):
    u, v = np.random.default_rng(1).normal(size=(2, *X.shape))

    def along(mode, f, direction):
        if mode == "forward":
            return lambda x: jax.jvp(f, (x,), (poisoned(direction, MASK),))[1]
        return lambda x: (jax.grad(f)(x) * direction).sum()

    def slope(t):
        rows = zip(CLEAN + t * u, MASK, strict=True)
        return (np.stack([row_gradient(x, mask) for x, mask in rows]) * v).sum()

    curvature = jit_once(along(outer, along(inner, lambda x: scanned(x, MASK), v), u))(X)
    assert_close(curvature, oracles.jacobian(slope, 0.0, 1e-6), 1e-7)


def test_x64_off_and_no_host_constants(gradients):
    def constants(jaxpr):
        yield from getattr(jaxpr, "consts", ())
        for eqn in getattr(jaxpr, "jaxpr", jaxpr).eqns:
            for inner in (*jaxprs_in_params(eqn.params), eqn.params.get("jaxpr")):
                yield from constants(inner) if inner is not None else ()

    with jax.enable_x64(False):
        traced = row_gradient.trace(jnp.asarray(X[0]), jnp.asarray(MASK[0]))
        gradient = row_gradient(jnp.asarray(X[0]), jnp.asarray(MASK[0]))
    assert gradient.dtype == np.float32
    assert_close(gradient, gradients[0], 2e-6)
    assert not [c for c in constants(traced.jaxpr) if np.ndim(c)]


@pytest.mark.slow
def test_good_input_makes_no_nan_on_the_way(gradients):
    with jax.debug_nans(True), jax.disable_jit():
        for x, mask, expected in zip(CLEAN, MASK, gradients, strict=True):
            assert_close(jax.grad(loss)(jnp.asarray(x), jnp.asarray(mask)), expected)


def whole_array_ops(x, mask, ids):
    rows = mask[:, 0]
    return {
        "take": masked.take(x, ids, mask=rows),
        "take_along_axis": masked.take_along_axis(x, ids[:, None], mask=rows[:, None]),
        "compress": masked.compress(x, rows, size=3).values,
        "nonzero": masked.nonzero(mask).indices.astype(float),
        "segment_mean": masked.segment_mean(x, ids, 3, mask=mask),
        "segment_softmax": masked.segment_softmax(x, ids, 3, mask=mask),
    }


def local_ops(x, mask, ids):
    ops = {name: getattr(masked, name)(x, mask, 0) for name in oracles.REDUCTIONS}
    return ops | {
        "whole": masked.std(x, mask),
        "softmax": masked.softmax(x, mask, 0),
        "log_softmax": masked.log_softmax(x, mask, 0),
        "apply": masked.apply(jnp.log, mask, x),
    }


@pytest.mark.parametrize("ops", [local_ops, whole_array_ops])
@pytest.mark.slow
def test_arrays_split_over_a_mesh(ops):
    rng = np.random.default_rng(2)
    mask = rng.random((1024, 3)) < 0.7
    args = rng.uniform(1, 2, mask.shape), mask, rng.integers(0, 3, len(mask))

    @jit_once
    def run(x, mask, ids):
        values, pullback = jax.vjp(lambda x: ops(x, mask, ids), x)
        return values, pullback(jax.tree.map(jnp.tanh, values))[0]

    expected = run(*args)
    for kind in (AxisType.Auto, AxisType.Explicit):
        sharding = NamedSharding(mesh_of(kind), P("d"))
        with jax.set_mesh(sharding.mesh):
            split = jax.device_put(args, sharding)
            compiled = run.lower(*split).compile()
            values, gradient = compiled(*split)
        jax.tree.map(assert_close, (values, gradient), expected)
        if ops is local_ops:
            assert gradient.sharding.is_equivalent_to(sharding, 2)
            assert "all-gather" not in compiled.as_text()


def test_explicit_axes_without_a_current_mesh():
    sharding = NamedSharding(mesh_of(AxisType.Explicit), P("d"))
    x, ids = jax.device_put((CLEAN, np.array([3, 0, 0, 1])), sharding)
    assert_close(masked.take(x, ids), CLEAN[[3, 0, 0, 1]])
    assert_close(masked.var(x, MASK), CLEAN[MASK].var())
    assert_close(masked.apply(jnp.log, MASK, x), np.log(CLEAN) * MASK)


@pytest.mark.parametrize("specs", [(P("d"), P()), (P(), P("d")), (P(None, "d"), P("d"))], ids=str)
@pytest.mark.heavy
def test_data_and_mask_that_are_split_differently(specs):
    names = ("mean", "std", "max")

    def total(x, mask):
        constant = masked.softmax(x, mask).sum()
        return constant + sum(getattr(masked, name)(x, mask, 1).sum() for name in names)

    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        gradient = jit_once(jax.grad(total))(*jax.device_put((X, MASK), specs))
    assert_close(gradient, sum(oracles.reduce(name, X, MASK, 1)[1] for name in names))


@pytest.mark.parametrize(("name", "copies"), [("softmax", 1), ("var", 0)])
def test_temporary_memory_of_value_and_gradient(name, copies):
    def loss(x, mask, w):
        return (getattr(masked, name)(x, mask, -1) * w).sum()

    cpu = NamedSharding(Mesh(jax.devices("cpu")[:1], ("d",)), P())
    x, mask = (jax.ShapeDtypeStruct((2**20,), t, sharding=cpu) for t in (np.float32, bool))
    w = jax.eval_shape(getattr(masked, name), x, mask)
    memory = jax.jit(jax.value_and_grad(loss)).lower(x, mask, w).compile().memory_analysis()
    partial_sums = 3.5 / 16 if name == "var" else 0.1  # Three reductions, each over groups of 16.
    assert memory.temp_size_in_bytes < (copies + partial_sums) * 4 * x.size
