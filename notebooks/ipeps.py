# %% [markdown]
# # A variational iPEPS for the Heisenberg antiferromagnet
#
# One tensor of bond dimension D = 2, repeated over the infinite square lattice, stands for the
# ground state of H = Σ Sᵢ·Sⱼ. Its energy comes from a corner-transfer-matrix environment with
# χ = 16, and is minimised by its gradient. The method is that of Liao, Liu, Wang and Xiang,
# Phys. Rev. X 9, 031041. The best energy at this D is −0.66023 per site.
# The plot needs the `notebooks` extra.

# %%
import time

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxdiff as jd

jax.config.update("jax_enable_x64", True)

D, CHI = 2, 16

# %% [markdown]
# Turning every second spin about y makes the antiferromagnet uniform, so one real tensor with the
# symmetry of the square is enough. Its axes are spin, up, left, down and right.

# %%
x, z, iy = np.array([[0, 1], [1, 0]]), np.diag([1, -1]), np.array([[0, 1], [-1, 0]])
BOND = jd.to_device(-(np.kron(x, x) + np.kron(z, z) + np.kron(iy, iy)).reshape(2, 2, 2, 2) / 4)


def double_layer(tensor):
    """The tensor times its conjugate, with both spins left open."""
    for mirror in (0, 1, 4, 3, 2), (0, 3, 2, 1, 4), (0, 2, 1, 4, 3):
        tensor += tensor.transpose(mirror)
    tensor = jd.normalize(tensor)
    return jnp.einsum("suldr,tULDR->stuUlLdDrR", tensor, tensor).reshape(2, 2, *[D * D] * 4)


# %% [markdown]
# One step absorbs a row and a column, and truncates to the dominant subspace of the enlarged
# corner. Any basis of that subspace gives the same physics, but `fixed_point` needs the entries
# themselves to converge. So the basis is part of the state, and each is aligned with the last.


# %%
def renormalise(environment, site):
    corner, edge, previous = environment
    large = jnp.einsum("ab,aui,blj,uldr->irjd", corner, edge, edge, site).reshape(CHI * D * D, -1)
    basis = jd.linalg.dominant_subspace(large, CHI)
    basis = jd.linalg.align(basis, jax.lax.stop_gradient(previous))
    legs = basis.reshape(CHI, D * D, CHI)
    edge = jnp.einsum("ila,iuj,uldr,jrb->adb", legs, edge, site, legs)
    return jd.normalize(basis.T @ large @ basis), jd.normalize(edge + edge.T), basis


def energy(tensor):
    layers = double_layer(tensor)
    start = (
        jnp.zeros((CHI, CHI)).at[0, 0].set(1),
        jnp.zeros((CHI, D * D, CHI)).at[0, :, 0].set(jnp.eye(D).ravel()),
        jnp.eye(CHI * D * D, CHI),
    )
    result = jd.optimize.fixed_point(renormalise, start, jnp.trace(layers), tol=1e-7, max_steps=300)
    corner, edge, _ = result.value

    left = jnp.einsum("ab,blc,cd->ald", corner, edge, corner)
    half = jnp.einsum("alb,aui,stuldr,bdj->stirj", left, edge, layers, edge)
    density = jnp.einsum("stirj,STirj->sStT", half, half)
    return 2 * jnp.vdot(density, BOND) / jnp.einsum("sSsS", density), result


# %% [markdown]
# The gradient is implicit, so no step of the environment is stored. If the environment fails to
# converge the gradient is NaN, and `minimize` shortens its step. The callback is only for the plot.

# %%
history = []


def recorded(tensor):
    value, environment = energy(tensor)
    jax.debug.callback(lambda value: history.append(float(value)), value)
    return value, environment


first = jd.to_device(np.random.default_rng(0).uniform(size=(2, D, D, D, D)))
began = time.perf_counter()
result = jd.optimize.minimize(recorded, first, has_aux=True, gtol=1e-6)
print(f"Energy per site {result.value:.7f} after {result.steps} steps. {result.message}")
print(f"{time.perf_counter() - began:.0f} s, with compilation")
assert result.success and result.aux.success
assert abs(result.value - -0.66023) < 5e-6

# %%
figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
excess = np.minimum.accumulate(history) - min(history)
left.semilogy(excess[excess > 0])
left.set(xlabel="Evaluation", title=f"Best energy so far, above {result.value:.6f}")

spectrum, _ = jd.linalg.truncated_eigh(result.aux.value[0], CHI)
right.semilogy(np.arange(1, CHI + 1), np.abs(spectrum), "o")
right.set(xlabel="Index", xticks=range(2, CHI + 1, 2), title="Corner spectrum at the optimum")
plt.show()
