"""`jd.to_device` moves arrays, and only arrays, without changing their values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdiff as jd


def split(cpus):
    return jax.NamedSharding(jax.sharding.Mesh(np.array(cpus), ("i",)), jax.P("i"))


def test_only_arrays_move():
    others = ["name", np.str_("name"), 3, 2.5, None, len]
    arrays = [np.arange(3), np.float32(2), np.ones(2, jnp.bfloat16), np.ones(2, ">f8"), np.True_]
    moved = jd.to_device({"others": others, "arrays": arrays})
    assert all(a is b for a, b in zip(moved["others"], others, strict=True))
    for result, array in zip(moved["arrays"], arrays, strict=True):
        assert isinstance(result, jax.Array)
        assert (result.dtype.name, result.committed) == (array.dtype.name, False)
        np.testing.assert_array_equal(result, array)


def test_destinations(cpus):
    for x in (np.arange(4.0), jax.device_put(jnp.arange(4.0), cpus[3])):
        assert jd.to_device(x, cpus[2]).devices() == {cpus[2]}
        copies = jd.to_device(x, cpus[1:3])
        assert copies.devices() == set(cpus[1:3])
        assert copies.is_fully_replicated
        assert jd.to_device(x, split(cpus)).sharding == split(cpus)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_arrays_already_there_stay(device, cpus):
    for x in (jax.device_put(jnp.ones(4), split(cpus)), jax.random.key(0)):
        assert jd.to_device(x, device) is x


@pytest.mark.parametrize("index", [None, 0, 1, slice(2)])
def test_leaves_host_memory(index, cpus):
    device = None if index is None else cpus[index]
    x = jax.device_put(jnp.ones(4), split(cpus).with_memory_kind("pinned_host"))
    moved = jd.to_device(x, device)
    assert moved.sharding.memory_kind == "device"
    assert jd.jit(jnp.sum, device=device)(moved) == 4


def test_later_writes_do_not_reach_the_result():
    buffer = np.zeros(1024 + 8)
    aligned = buffer[-buffer.ctypes.data % 64 // 8 :][:1024]
    moved = jd.to_device(aligned)
    aligned[:] = 1
    assert moved.sum() == 0


@pytest.mark.parametrize("value", [2**31, -(2**31) - 1, np.uint64(2**32), 1e39, 1e39j])
def test_overflow_with_x64_off(value):
    with jax.enable_x64(False), pytest.raises(OverflowError, match=r"tree\['ids'\].*x64"):
        jd.to_device({"ids": np.array([value])})
    assert jd.to_device(np.array([value])).item() == value


def test_narrowing_that_keeps_the_values():
    with jax.enable_x64(False):
        ids, floats = jd.to_device([np.array([2**31 - 1]), np.array([0.1, np.inf, np.nan])])
    assert ids.item() == 2**31 - 1
    np.testing.assert_array_equal(floats, np.float32([0.1, np.inf, np.nan]))


@pytest.mark.parametrize(
    ("array", "text"),
    [
        (np.ma.masked_invalid([1.0, np.nan]), "masked array"),
        (np.array(["a"]), "dtype <U1"),
        (np.array([None]), "dtype object"),
        (np.array([1], "m8[s]"), "dtype timedelta64"),
        (np.array([1], "M8[s]"), "dtype datetime64"),
    ],
)
def test_arrays_that_jax_cannot_hold(array, text):
    with pytest.raises(TypeError, match=rf"tree\[0\].*{text}"):
        jd.to_device([array])


def test_errors_say_where(cpus):
    with pytest.raises(ValueError, match=r"moving tree\['odd'\]"):
        jd.to_device({"odd": np.ones(3)}, split(cpus))
    with pytest.raises(jd.PlacementError, match="'tpu'"):
        jd.to_device(np.ones(3), "tpu")


def test_under_transformations():
    assert jax.jit(jax.grad(lambda x: jd.to_device(x) ** 2))(3.0) == 6


def test_an_array_that_cannot_be_converted_is_named():
    class Tensor:
        shape = (2,)

        def __array__(self, dtype=None, copy=None):
            raise RuntimeError("Detach it first.")

    with pytest.raises(TypeError, match=r"tree\['a'\] is a .*Tensor.*Detach it first"):
        jd.to_device({"a": Tensor()})
