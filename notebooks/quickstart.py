# %% [markdown]
# # jaxdiff quickstart
#
# Three small programs, each run in plain JAX and with jaxdiff, beside an independent reference.
# Run this file as a script, or open it as a notebook with Jupytext. JAX works in single precision
# throughout; the references are NumPy in double precision.

# %%
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdiff as jd

print(f"jaxdiff {jd.__version__} on JAX {jax.__version__}, {jax.devices()[0].device_kind}")

# %% [markdown]
# ## 1. The energy of an Ising strip, by differentiating a power iteration
#
# The largest eigenvalue λ of the row-to-row transfer matrix gives the energy per spin,
# −(∂ log λ / ∂β) / width. We find λ by iterating on a complex vector, divided by its largest
# magnitude at each step. Flipping every spin changes nothing, so that maximum is always tied. And
# in the cold λ² overflows, although λ does not: JAX 0.10 then gives a finite, wrong energy.

# %%
WIDTH = 8
spins = 1 - 2 * ((np.arange(2**WIDTH)[:, None] >> np.arange(WIDTH)) & 1)
within_row = (spins * np.roll(spins, 1, axis=1)).sum(axis=1)
bonds = spins @ spins.T + (within_row[:, None] + within_row) / 2  # T = exp(β · bonds)

start = np.exp(1j * np.random.default_rng(0).uniform(0, 2, 2**WIDTH))
start = start + start[::-1]  # Even under a flip of every spin, as the leading eigenvector is.


def exact_energy(beta):
    transfer = np.exp(beta * bonds)
    values, vectors = np.linalg.eigh(transfer)
    leading = vectors[:, -1]
    return -leading @ (bonds * transfer) @ leading / values[-1] / WIDTH


def energy_with(normalize, max_abs):
    def free_energy(beta, bonds, start):
        transfer = jnp.exp(beta * bonds).astype(start.dtype)

        def step(v, _):
            return normalize(jnp.matmul(transfer, v, precision="highest")), None

        v, _ = jax.lax.scan(step, start, length=100)
        return -jnp.log(max_abs(jnp.matmul(transfer, v, precision="highest"))) / WIDTH

    return jd.jit(jax.grad(free_energy))


plain_energy = energy_with(lambda v: v / jnp.max(jnp.abs(v)), lambda v: jnp.max(jnp.abs(v)))
our_energy = energy_with(lambda v: jd.normalize(v, jnp.inf), jd.max_abs)
strip = jd.to_device((bonds, start))

print("\n1. Energy per spin of an Ising strip")
print(f"{'beta':>8}{'plain JAX':>12}{'jaxdiff':>12}{'exact':>12}")
for beta in (0.2, 0.44, 1.0, 3.0, 5.0):
    plain, ours, exact = plain_energy(beta, *strip), our_energy(beta, *strip), exact_energy(beta)
    print(f"{beta:8.2f}{plain:12.6f}{ours:12.6f}{exact:12.6f}")
    np.testing.assert_allclose(ours, exact, rtol=1e-5)

# %% [markdown]
# ## 2. Trend and seasons in the Mauna Loa CO₂ record
#
# The weekly record (Keeling and Whorf; see `data/README.md`) has gaps. Each minibatch is a window
# of eight weeks, and a few windows hold no measurement at all. Masking the loss is not enough in
# plain JAX: the gradient multiplies each missing value by zero, and 0 × NaN is NaN.

# %%
here = Path(globals().get("__file__", "quickstart.py")).parent
co2 = np.genfromtxt(here / "data" / "mauna_loa_co2.csv", delimiter=",", skip_header=1)[:, 1]
observed = ~np.isnan(co2)

years = np.arange(co2.size) * 7 / 365.25
span = 2 * years / years[-1] - 1
waves = [wave(2 * np.pi * k * years) for k in (1, 2) for wave in (np.sin, np.cos)]
features = np.stack([np.ones_like(span), span, 1.5 * span**2 - 0.5, *waves], axis=1)
NAMES = ["level", "trend", "curvature", "sin 1/yr", "cos 1/yr", "sin 2/yr", "cos 2/yr"]
BASELINE = 340  # ppm

WINDOW, EPOCHS = 8, 200
padding = -co2.size % WINDOW
window_features = np.pad(features, [(0, padding), (0, 0)]).reshape(-1, WINDOW, len(NAMES))
window_co2 = np.pad(co2 - BASELINE, (0, padding), constant_values=np.nan).reshape(-1, WINDOW)
windows = jd.to_device((window_features, window_co2))


def plain_loss(weights, x, y):
    return jnp.mean(((x * weights).sum(axis=1) - y) ** 2, where=~jnp.isnan(y))


def our_loss(weights, x, y):
    counts = ~jnp.isnan(y)
    errors = jd.masked.apply(lambda x, y: ((x * weights).sum() - y) ** 2, counts, x, y)
    return jd.masked.mean(errors, counts)


def fit(loss):
    # Adam moves even on a zero gradient, so an empty window skips the step altogether.
    optimizer = optax.conditionally_mask(
        optax.adam(optax.cosine_decay_schedule(0.03, EPOCHS * len(window_co2))),
        lambda step, *, has_data: has_data,
        forward_extra_args=True,
    )

    @jd.jit
    def epoch(weights, state, windows, key):
        def step(carry, i):
            weights, state = carry
            x, y = windows[0][i], windows[1][i]
            grads = jax.grad(loss)(weights, x, y)
            updates, state = optimizer.update(grads, state, has_data=~jnp.isnan(y).all())
            return (optax.apply_updates(weights, updates), state), None

        order = jax.random.permutation(key, len(windows[0]))
        return jax.lax.scan(step, (weights, state), order)[0]

    weights = jnp.zeros(len(NAMES))
    state = optimizer.init(weights)
    for key in jax.random.split(jax.random.key(0), EPOCHS):
        weights, state = epoch(weights, state, windows, key)
    return np.asarray(weights)


plain, ours = fit(plain_loss), fit(our_loss)
reference = np.linalg.lstsq(features[observed], co2[observed] - BASELINE)[0]

empty = np.isnan(window_co2).all(axis=1).sum()
print(f"\n2. Mauna Loa CO2: {co2.size} weeks, {(~observed).sum()} missing, {empty} empty windows")
print(f"{'ppm':>12}{'plain JAX':>12}{'jaxdiff':>12}{'lstsq':>12}")
for name, *row in zip(NAMES, plain, ours, reference, strict=True):
    print(f"{name:>12}" + "".join(f"{value:12.3f}" for value in row))
# A mean for each window gives the weeks next to a gap a little more weight than lstsq does.
np.testing.assert_allclose(ours, reference, atol=0.03)

# %% [markdown]
# ## 3. A stray NumPy array
#
# `jax.jit` freezes a NumPy array into the compiled program and says nothing, so a later change to
# the array is ignored. `jd.jit` names the line.

# %%
coupling = np.ones((512, 512), np.float32)


def total_field(x):
    return jnp.sum(x @ coupling)


x = jnp.ones(512)
compiled = jax.jit(total_field)
compiled(x)
coupling *= 2

print("\n3. A stray NumPy array, doubled in place after the first call")
print(f"plain JAX: {compiled(x):.0f}\nNumPy:     {(np.ones(512) @ coupling).sum():.0f}")
try:
    jd.jit(total_field)(x)
except jd.PlacementError as error:
    print(f"jaxdiff:   PlacementError: {error}")
else:
    raise AssertionError("the NumPy array was not caught")

coupling = jd.to_device(coupling)
ours = jd.jit(lambda x, coupling: jnp.sum(x @ coupling))(x, coupling)
print(f"\nPassed as an argument, on the device: {ours:.0f}")
np.testing.assert_equal(float(ours), 2 * 512**2)
