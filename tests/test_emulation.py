"""The emulation rests on JAX's internals. If it lapsed, its tests would pass and show nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest


def test_the_emulation_is_in_force(request):
    if not request.config.getoption("--emulate-gpu"):
        pytest.skip("needs --emulate-gpu")
    x = np.random.default_rng(0).uniform(1, 2, (8, 8)).astype("f4")
    assert (
        abs(jnp.dot(x, x) - x @ x).max()
        > 1e-3
        > abs(jnp.dot(x, x, precision="highest") - x @ x).max()
    )
    assert (jnp.divide(x, x) != 1).any()
    assert jax.lax.platform_dependent(cpu=lambda: 0, default=lambda: 1) == 1
    assert (jnp.asarray(np.float32(1e-40)) * 2 > 0) == (jax.__version_info__ >= (0, 12))
