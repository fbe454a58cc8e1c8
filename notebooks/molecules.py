# %% [markdown]
# # Forces, vibrations and force matching on padded molecules
#
# Clusters of three to six atoms share one batch, so the smaller ones are padded. The energy below
# is written as a textbook would write it, and masks the padding and the diagonal at the end. Plain
# JAX returns NaN for every derivative of it. `jd.safe` repairs them all. The plots need the
# `notebooks` extra.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxdiff as jd

jax.config.update("jax_enable_x64", True)
SLOTS = 6


def energy(params, positions, real):
    """A Morse potential, summed over pairs of real atoms."""
    r = jnp.linalg.norm(positions[:, None] - positions[None], axis=-1)
    decay = jnp.exp(-params["stiffness"] * (r - params["length"]))
    pairs = real[:, None] & real[None] & ~jnp.eye(len(real), dtype=bool)
    return jnp.sum(params["depth"] * decay * (decay - 2), where=pairs) / 2


def forces(energy, params, positions, real):
    return -jax.grad(energy, argnums=1)(params, positions, real)


# %% [markdown]
# Each cluster is part of a shaken octahedron. The padding is NaN, so that any leak shows.

# %%
rng = np.random.default_rng(0)
truth = {"depth": 0.8, "stiffness": 3.0, "length": 1.1}
octahedron = 0.8 * np.concatenate([np.eye(3), -np.eye(3)])
real = np.arange(SLOTS) < rng.integers(3, SLOTS + 1, size=(32, 1))
positions = np.where(real[..., None], octahedron + 0.08 * rng.normal(size=(32, SLOTS, 3)), np.nan)
positions, real = jd.to_device((positions, real))

# %% [markdown]
# ## Forces
#
# The energy is finite, but plain JAX's forces are not. The repaired ones match finite differences.

# %%
small = int(real.sum(1).argmin())
x, mask = positions[small], real[small]
plain, repaired = (
    jax.jit(forces, static_argnums=0)(e, truth, x, mask) for e in (energy, jd.safe(energy))
)
print("energy:", energy(truth, x, mask))
print("plain JAX:", plain, "jd.safe:", repaired, sep="\n")

nudge = jnp.zeros_like(x).at[0, 0].set(1e-6)
difference = (energy(truth, x - nudge, mask) - energy(truth, x + nudge, mask)) / 2e-6
np.testing.assert_allclose(repaired[0, 0], difference, rtol=1e-6)

# %% [markdown]
# ## The Hessian
#
# Three atoms relax into an equilateral triangle. With a spring constant k = 2 · depth · stiffness²
# on each side, its Hessian has the eigenvalues 3k/2, 3k/2 and 3k, and zeros for the rigid motions
# and the padding.

# %%
relaxed = jd.optimize.minimize(
    jd.safe(lambda x: energy(truth, x, mask)), jnp.nan_to_num(x), gtol=1e-10
).params
relaxed = jnp.where(mask[:, None], relaxed, jnp.nan)
hessians = {
    name: jax.jit(jax.hessian(e, argnums=1))(truth, relaxed, mask).reshape(3 * SLOTS, -1)
    for name, e in [("plain JAX", energy), ("jd.safe", jd.safe(energy))]
}
k = 2 * truth["depth"] * truth["stiffness"] ** 2
modes = jnp.linalg.eigvalsh(hessians["jd.safe"]) / k
print("largest eigenvalues / k:", modes[-4:].round(6))
np.testing.assert_allclose(modes, [0] * 15 + [1.5, 1.5, 3], atol=1e-7)

figure, axes = plt.subplots(1, 2, figsize=(8, 3.4), layout="constrained")
colours = plt.colormaps["RdBu_r"].with_extremes(bad="0.6")
for axis, (name, hessian) in zip(axes, hessians.items(), strict=True):
    image = axis.imshow(hessian / k, cmap=colours, vmin=-1.5, vmax=1.5)
    axis.set(title=f"{name}: {int(jnp.isnan(hessian).sum())} NaN (grey)", xlabel="coordinate")
    axis.set(xticks=range(0, 18, 3), yticks=range(0, 18, 3))
figure.colorbar(image, label="Hessian / k")
plt.show()

# %% [markdown]
# ## Force matching
#
# Now recover the three parameters from forces alone. The loss holds a gradient, so its own gradient
# is a second derivative, and the padded targets are NaN too. Both functions get `jd.safe`.

# %%
safe_energy = jd.safe(energy)


def batch_forces(energy, params, positions, real):
    return jax.vmap(lambda x, mask: forces(energy, params, x, mask))(positions, real)


def mismatch(params, positions, real, targets, energy=safe_energy):
    errors = batch_forces(energy, params, positions, real) - targets
    return jnp.mean(errors**2, where=real[..., None])


exact = jax.jit(batch_forces, static_argnums=0)(safe_energy, truth, positions, real)
targets = jnp.where(real[..., None], exact + 0.05 * rng.normal(size=exact.shape), jnp.nan)
guess = jd.to_device(
    {"depth": np.float64(0.4), "stiffness": np.float64(2), "length": np.float64(1)}
)
data = positions, real, targets

print("plain JAX:", jax.jit(jax.grad(lambda p: mismatch(p, *data, energy)))(guess)["depth"])
fit = jd.optimize.minimize(jd.safe(mismatch), guess, args=data)
for name, value in truth.items():
    print(f"{name}: {fit.params[name]:.3f} (true {value})")
    np.testing.assert_allclose(fit.params[name], value, rtol=0.02)

figure, axis = plt.subplots(figsize=(4.5, 4), layout="constrained")
for label, params in [("first guess", guess), ("fitted", fit.params)]:
    predicted = jax.jit(batch_forces, static_argnums=0)(safe_energy, params, positions, real)
    axis.plot(targets[real].ravel(), predicted[real].ravel(), ".", markersize=4, label=label)
axis.axline((0, 0), slope=1, color="0.5", linewidth=0.8, zorder=0)
axis.set(xlabel="measured force", ylabel="model's force")
axis.legend()
plt.show()
