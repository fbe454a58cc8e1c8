import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

import jaxdiff as jd
from tests.norms.oracle import DTYPES, assert_ulps, exact


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(), (2,)], ids=["scalar", "broadcast"])
@pytest.mark.heavy
def test_value_and_gradient_at_every_scale(dtype, shape):
    info = jnp.finfo(dtype)
    tiny, largest = float(info.tiny), float(info.max)
    scales = [8 * tiny, tiny**0.7, 1, largest**0.7, largest]
    a, b = (0.9 - 0.8j, -0.7 + 0.95j) if dtype.kind == "c" else (0.9, -0.7)

    @jax.jit
    def ours(x, y):
        q, pullback = jax.vjp(jd.divide, x, y)
        return q, *pullback(jnp.ones_like(q))

    for s, t in itertools.product(scales, scales):
        if not tiny * 4 < s / t < largest / 4:
            continue
        x, y = np.full(shape, a * s).astype(dtype), np.array(b * t).astype(dtype)
        q, x_bar, y_bar = ours(x, y)
        top, bottom = exact(x).flat[0], exact(y).item()
        assert_ulps(q.ravel()[0], top / bottom)
        assert_ulps(x_bar.ravel()[0], 1 / bottom)
        assert_ulps(y_bar, -x.size * top / bottom**2)


@pytest.mark.parametrize(
    ("g", "x", "y"), [(1e-20, 1e-35, 1e-15), (1e20, 1e30, 1e10), (1e-30, 1, 1e-25), (1e30, 1, 1e25)]
)
def test_an_extreme_cotangent(g, x, y):
    g, x, y = np.float32([g, x, y])
    slope = jax.jit(jax.grad(lambda y, x, g: g * jd.divide(x, y)))(y, x, g)
    assert_ulps(slope, -float(g) * float(x) / float(y) ** 2)


@pytest.mark.heavy
def test_a_zero_divisor_gives_the_fill_and_hides_the_dividend():
    x, y = np.array([np.nan, np.inf, 0, 6]), np.array([0, -0.0, 0, 2])
    assert_array_equal(jd.divide(x, y, fill=-1), [-1, -1, -1, 3])

    def total(x, y, fill):
        return jd.divide(x, y, fill=fill).sum()

    for mode in (jax.jacfwd, jax.jacrev):
        x_bar, y_bar, fill_bar = mode(total, (0, 1, 2))(x, y, 1.0)
        assert_array_equal(x_bar, [0, 0, 0, 0.5])
        assert_array_equal(y_bar, [0, 0, 0, -1.5])
        assert fill_bar == 3
    assert_array_equal(jax.hessian(total, 1)(x, y, 1.0), np.diag([0, 0, 0, 1.5]))


def test_promotion_broadcasting_and_non_finite_operands():
    ratio = jd.divide(np.int32([[1], [3]]), np.int32([2, 0]), fill=0.25)
    assert_array_equal(ratio, np.float32([[0.5, 0.25], [1.5, 0.25]]), strict=True)
    assert jd.divide(np.float16(1), 2).dtype == np.float16
    assert jd.divide(1j, 0.0, fill=1j) == 1j
    assert_array_equal(
        jd.divide(np.array([1, np.inf, np.nan, 1]), np.array([np.inf, 2, 1, np.nan])),
        [0, np.inf, np.nan, np.nan],
    )


def test_the_fill_broadcasts_but_never_changes_the_dtype():
    x, y = np.float16([1, 1]), np.float16([0, 2])
    ratio = jd.divide(x, y, fill=np.array([[3.0], [4.0]]))
    assert_array_equal(ratio, np.float16([[3, 0.5], [4, 0.5]]), strict=True)
    for fill in (-1e9, 1j):
        with pytest.raises(ValueError, match=r"^divide: `fill` .* float16 cannot hold"):
            jd.divide(x, y, fill=fill)
    with pytest.raises(ValueError, match=r"`fill` has \(3,\)"):
        jd.divide(x, y, fill=np.zeros(3))


@pytest.mark.parametrize("x", [1, 1.0, 1j, True, np.float32(1), np.int32(1)], ids=repr)
def test_scalars_have_the_type_that_jax_numpy_gives(x):
    with jax.numpy_dtype_promotion("standard"):
        expected = jnp.divide(x, 2.0)
    assert jax.typeof(jd.divide(x, 2.0)) == jax.typeof(expected)
    assert jd.divide(x, 2.0) == expected


V = np.array([1.0, 0.0, 4.0, -2.0])


def squares(x, y, fill):
    return (jd.divide(x, y, fill=fill) ** 2).sum()


@pytest.mark.parametrize(
    "operands",
    [
        lambda v: (v, 2.0, 3.0),
        lambda v: (v, v, 3.0),
        lambda v: (1.0, v, 3.0),
        lambda v: (V, 0.0, v),
        lambda v: (v[:, None], v, V),
    ],
    ids=["x", "both", "y", "fill", "outer"],
)
def test_explicitly_split_operands(operands):
    mesh = Mesh(jax.devices("cpu"), ("d",), axis_types=(AxisType.Explicit,))
    v = jax.device_put(V, NamedSharding(mesh, P("d")))
    x, y, fill = operands(v)
    assert jd.divide(x, y, fill=fill).sharding.spec[0] == "d"
    run = jax.jit(jax.value_and_grad(lambda v: squares(*operands(v))))
    expected = run(V)
    with jax.set_mesh(mesh):
        jax.tree.map(assert_array_equal, run(v), expected)


@pytest.mark.parametrize("varying", range(3), ids=["x", "y", "fill"])
def test_shard_map_with_one_operand_that_varies(varying):
    args = [V if i == varying else np.array([2.0]) for i in range(3)]
    total = jax.shard_map(
        lambda *args: jax.lax.psum(squares(*args), "d"),
        mesh=Mesh(jax.devices("cpu"), ("d",)),
        in_specs=tuple(P("d") if i == varying else P() for i in range(3)),
        out_specs=P(),
    )
    ours, expected = (jax.jit(jax.grad(f, (0, 1, 2)))(*args) for f in (total, squares))
    jax.tree.map(assert_array_equal, ours, expected)
