# %% [markdown]
# # The 2D Ising model, by differentiating a tensor network
#
# The corner-transfer-matrix renormalisation group contracts the infinite square lattice and gives
# ln Z per site. The energy and the specific heat are its first two derivatives in β, so `jax.grad`
# should give both, through every truncation of the loop. Onsager's solution tells whether it does.
# The plot needs the `notebooks` extra.

# %%
import functools

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxdiff as jd

jax.config.update("jax_enable_x64", True)

CHI, STEPS = 16, 400

# %% [markdown]
# Each bond's Boltzmann weight is split between its two sites, which leaves one tensor a site. The
# environment is a corner matrix and an edge tensor. It starts as a border of up spins, which fills
# one entry of the corner: `scan` needs fixed shapes, so the rest is zeros.


# %%
def start(beta):
    even, odd = jnp.sqrt(jnp.cosh(beta)), jnp.sqrt(jnp.sinh(beta))
    half_bond = jnp.array([[even, odd], [even, -odd]])
    site = jnp.einsum("su,sl,sd,sr->uldr", *[half_bond] * 4)
    corner = jnp.zeros((CHI, CHI)).at[0, 0].set(1)
    edge = jnp.zeros((CHI, 2, CHI)).at[0, :, 0].set(half_bond[0])
    return site, corner, edge


def enlarged(site, corner, edge):
    return jnp.einsum("ab,aui,blj,uldr->irjd", corner, edge, edge, site).reshape(2 * CHI, 2 * CHI)


def log_z(beta, subspace=jd.linalg.dominant_subspace):
    site, *environment = start(beta)

    def step(environment, _):
        corner, edge = environment
        large = enlarged(site, corner, edge)
        basis = subspace(large, CHI)
        legs = basis.reshape(CHI, 2, CHI)
        edge = jnp.einsum("ila,iuj,uldr,jrb->adb", legs, edge, site, legs)
        return (jd.normalize(basis.T @ large @ basis), jd.normalize(edge)), None

    (corner, edge), _ = jax.lax.scan(step, tuple(environment), length=STEPS)

    # One site's share: a 3 × 3 network and a 2 × 2 one, over two of 2 × 3.
    half = jnp.einsum("ab,buc,cd->aud", corner, edge, corner)
    column = jnp.einsum("alb,aui,uldr,bdj->irj", half, edge, site, edge)
    ring = jnp.trace(jnp.linalg.matrix_power(corner, 4))
    return jnp.log(jnp.vdot(column, half) * ring / jnp.vdot(half, half) ** 2)


@functools.partial(jd.jit, static_argnums=1)
def observables(beta, subspace=jd.linalg.dominant_subspace):
    slope = jax.grad(log_z)
    return -slope(beta, subspace), beta**2 * jax.grad(slope)(beta, subspace)


# %% [markdown]
# Onsager's formulas hold complete elliptic integrals, which the midpoint rule gives to full
# precision because their integrands are periodic.


# %%
def onsager(beta):
    tanh = np.tanh(2 * beta)
    root = np.sqrt(
        1 - (2 * tanh / np.cosh(2 * beta) * np.sin((np.arange(4000) + 0.5) * np.pi / 8000)) ** 2
    )
    first, second = np.pi / 2 * np.mean(1 / root), np.pi / 2 * np.mean(root)
    shift = 2 * tanh**2 - 1
    energy = -(1 + 2 / np.pi * shift * first) / tanh
    bracket = 2 * (first - second) - (1 - shift) * (np.pi / 2 + shift * first)
    return energy, 2 / np.pi * (beta / tanh) ** 2 * bracket


for beta in (0.3, 0.4, 0.5):
    energy, heat = observables(beta)
    errors = np.abs(np.subtract((energy, heat), onsager(beta)))
    print(f"β = {beta}: energy {energy:.12f} ± {errors[0]:.0e}, heat {heat:.10f} ± {errors[1]:.0e}")
    assert errors[0] < 1e-9 and errors[1] < 1e-7

# %% [markdown]
# With JAX's own `eigh` the value is the same, but its rule divides by the gaps between the zeros.


# %%
def plain_subspace(matrix, k):
    values, vectors = jnp.linalg.eigh(matrix)
    return vectors[:, jnp.argsort(-jnp.abs(values))[:k]]


value, slope = jd.jit(jax.value_and_grad(lambda beta: log_z(beta, plain_subspace)))(0.4)
print(f"Plain JAX: ln Z = {value:.12f}, energy {-slope}")
assert jnp.isnan(slope)

# %% [markdown]
# Across the transition. Close to it the correlation length outgrows both χ and the number of steps,
# and the error is that of the method.

# %%
CRITICAL = np.arcsinh(1) / 2
betas, fine = np.linspace(0.2, 0.7, 21), np.linspace(0.2, 0.7, 400)
found = np.array([observables(float(beta)) for beta in betas]).T
exact, curves = (np.array([onsager(beta) for beta in grid]).T for grid in (betas, fine))

figure, axes = plt.subplots(1, 3, figsize=(11, 3.5), layout="constrained")
for i, name in enumerate(["Energy", "Specific heat"]):
    axes[i].plot(fine, curves[i], color="grey", label="Onsager")
    axes[i].plot(betas, found[i], "o", color=f"C{i}", markersize=4, label=f"CTMRG, χ = {CHI}")
    axes[i].set_title(f"{name} per site")
    axes[2].semilogy(betas, np.maximum(abs(found[i] - exact[i]), 1e-16), "o-", ms=4, label=name)
axes[2].set_title("Absolute error")
for panel in axes:
    panel.axvline(CRITICAL, color="grey", linestyle=":", linewidth=1)
    panel.set_xlabel("β")
    panel.legend()
plt.show()
