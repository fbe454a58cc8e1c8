"""The Ising model by `truncated_eigh` and `diag(w)`, through padding, multiplets and a long tail.

The loss is not smooth in each truncated matrix, but no change of the temperature splits a tie.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdiff as jd
from tests.linalg.oracle import quick_jit

CHI = 16


def log_z(beta):
    even, odd = jnp.sqrt(jnp.cosh(beta)), jnp.sqrt(jnp.sinh(beta))
    half_bond = jnp.array([[even, odd], [even, -odd]])
    site = jnp.einsum("su,sl,sd,sr->uldr", *[half_bond] * 4)
    corner = jnp.zeros((CHI, CHI), beta.dtype).at[0, 0].set(1)
    edge = jnp.zeros((CHI, 2, CHI), beta.dtype).at[0, :, 0].set(half_bond[0])

    def step(environment, _):
        corner, edge = environment
        large = jnp.einsum("ab,aui,blj,uldr->irjd", corner, edge, edge, site).reshape(2 * CHI, -1)
        w, v = jd.linalg.truncated_eigh(large, CHI)
        legs = v.reshape(CHI, 2, CHI)
        edge = jnp.einsum("ila,iuj,uldr,jrb->adb", legs, edge, site, legs)
        return (jd.normalize(jnp.diag(w)), jd.normalize(edge)), None

    (corner, edge), _ = jax.lax.scan(step, (corner, edge), length=150)
    half = jnp.einsum("ab,buc,cd->aud", corner, edge, corner)
    column = jnp.einsum("alb,aui,uldr,bdj->irj", half, edge, site, edge)
    return jnp.log(jnp.vdot(column, half) * jnp.sum(corner**4) / jnp.vdot(half, half) ** 2)


def onsager(beta):
    """ln Z, by the midpoint rule, which is exact to rounding for a periodic integrand."""
    cosines = np.cos((np.arange(200) + 0.5) * np.pi / 200)
    terms = jnp.cosh(2 * beta) ** 2 - jnp.sinh(2 * beta) * (cosines[None] + cosines[:, None])
    return np.log(2) + jnp.log(terms).mean() / 2


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-8), (np.float32, 2e-3)])
def test_energy_and_specific_heat(dtype, tolerance):
    found, expected = (quick_jit(jax.value_and_grad(jax.grad(f))) for f in (log_z, onsager))
    for beta in 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 1.0:
        np.testing.assert_allclose(found(dtype(beta)), expected(beta), atol=tolerance)
