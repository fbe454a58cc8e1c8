"""One of two processes, each with two devices: `python worker.py PORT RANK`."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import NamedSharding, P
from numpy.testing import assert_allclose

import jaxdiff as jd


def main(port, rank):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh = jax.make_mesh((4,), ("i",))
    rows = NamedSharding(mesh, P("i"))

    def check(array, expected):
        assert not array.is_fully_addressable and len(array.addressable_shards) == 2
        for shard in array.addressable_shards:
            assert_allclose(shard.data, expected[shard.index], rtol=1e-7, atol=1e-12)

    data, keep = np.arange(1.0, 9), np.arange(8) % 3 > 0
    x, mask = jd.to_device((data, keep), rows)

    def total(x, mask):
        logs = jd.safe(lambda x: jnp.where(mask, jnp.log(x - 1), 0).sum())(x)
        return jd.norm(2 * x) + jd.masked.mean(x, mask) + logs

    gradient = jd.jit(jax.grad(total))(x, mask)
    assert gradient.sharding.is_equivalent_to(rows, 1)
    slopes = 1 / keep.sum() + 1 / np.where(keep, data - 1, 1)
    check(gradient, 2 * data / np.linalg.norm(data) + keep * slopes)
    check(jd.optimize.fixed_point(lambda y, x: y / 2 + x, 0 * x, x).value, 2 * data)
    # Eager calls check their arguments, and must not read what the other process holds.
    points, ceilings = jd.to_device((data[:, None], data[::-1, None]), rows)
    check(jd.clip_norm(points, ceilings, axis=1), np.minimum(data, data[::-1])[:, None])

    def loss(params, x):
        return (x * (params[0] - x) ** 2).sum() + (params[1] - 1) ** 2

    optimizer = jd.optimize.bfgs(sharding=rows)
    result = jd.optimize.minimize(loss, (0 * x, 0.0), args=(x,), optimizer=optimizer)
    assert result.success, result.message
    check(result.params[0], data)
    assert [s.data.shape for s in result.state.inverse_hessian.addressable_shards] == [(3, 9)] * 2
    jax.distributed.shutdown()
    print(f"process {rank} agrees")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
