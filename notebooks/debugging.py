# %% [markdown]
# # From NaN to a fit
#
# Six microphones listen to a source that moves in a plane, and each reports its distance. We fit
# the source's velocity at every step, and each microphone's gain. The model below has three faults
# of kinds that are easy to write and hard to see. `jd.explain` finds all three.
#
# The plots need the `notebooks` extra.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxdiff as jd

STEPS = 60
rng = np.random.default_rng(0)
angles = np.linspace(0, 2 * np.pi, 6, endpoint=False)
microphones = 6 * np.stack([np.cos(angles), np.sin(angles)], axis=1)
true_gains = np.array([1.0, 1.1, 0.9, 1.05, 0.85, 1.2])

t = np.linspace(0, 2 * np.pi, STEPS + 1)[1:]
true_path = np.stack([3 * np.sin(t), 2 * np.sin(2 * t)], axis=1)
ranges = true_gains * np.linalg.norm(true_path[:, None] - microphones, axis=-1)
ranges += 0.02 * rng.normal(size=ranges.shape)
ranges[rng.random(ranges.shape) < 0.1] = np.nan  # A tenth of the readings are lost.

# The recorder numbers its channels from 1.
data = jd.to_device({"microphones": microphones, "ranges": ranges, "channels": np.arange(1, 7)})
start = {"velocities": jnp.zeros((STEPS, 2)), "gains": jnp.ones(6)}


# %% [markdown]
# The loss masks the lost readings, and penalises the source's speed.


# %%
def misfit(params, data):
    gains = params["gains"][data["channels"]]

    def step(position, row):
        velocity, measured = row
        position = position + velocity
        squares = (gains * jd.norm(position - data["microphones"], axis=-1) - measured) ** 2
        return position, jnp.where(jnp.isnan(measured), 0, squares).sum()

    return jax.lax.scan(step, jnp.zeros(2), (params["velocities"], data["ranges"]))[1].mean()


def speed(params):
    return jnp.linalg.norm(params["velocities"], axis=-1).mean()


def loss(params, data):
    return misfit(params, data) + 0.01 * speed(params)


value, gradient = jax.value_and_grad(loss)(start, data)
print(f"loss {value:.3f}, gradient of the gains {gradient['gains']}")

# %% [markdown]
# The value is fine and the gradient is NaN. `jax_debug_nans` would stop at the data, which holds
# NaN on purpose. `explain` starts from the gradient and works backwards.

# %%
report = jd.explain(loss)(start, data)
report  # noqa: B018

# %%
lost, _, _ = report.findings
assert [f.kind for f in report.findings] == ["discarded_branch", "norm_at_zero", "clamped_index"]
assert lost.path == "data['ranges']" and np.isnan(ranges[lost.iteration[0], lost.index[0]])
assert "jaxdiff.safe" in lost.hint

# %% [markdown]
# There are two errors. A lost reading enters the arithmetic before the `where` drops it, and the
# backward pass multiplies that NaN by zero; `explain` has tried `jd.safe` on this input, and it
# helps. And the source starts at rest, where `jnp.linalg.norm` has no finite slope; `jd.norm` has.
#
# With both repaired the gradient is finite, and most searches would end here.


# %%
def finite_loss(params, data):
    return jd.safe(misfit)(params, data) + 0.01 * jd.norm(params["velocities"], axis=-1).mean()


report = jd.explain(finite_loss)(start, data)
assert report.ok and [f.kind for f in report.findings] == ["clamped_index"]
report  # noqa: B018

# %% [markdown]
# But the warning stands. Channel 6 is out of range, so JAX reads entry 5 in its place, two
# microphones share a gain, and the first gain is never used. Nothing is NaN, and the model is
# wrong. Count the channels from 0, and the report is empty.

# %%
corrected = data | {"channels": data["channels"] - 1}
report = jd.explain(finite_loss)(start, corrected)
assert not report.findings
report  # noqa: B018


# %%
def fit(data):
    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, 3000))

    def step(carry, _):
        params, state = carry
        value, gradient = jax.value_and_grad(finite_loss)(params, data)
        updates, state = optimizer.update(gradient, state)
        return (optax.apply_updates(params, updates), state), value

    (params, _), history = jax.lax.scan(step, (start, optimizer.init(start)), length=3000)
    return jnp.cumsum(params["velocities"], axis=0), history


fits = {"Warning ignored": jd.jit(fit)(data), "All three fixed": jd.jit(fit)(corrected)}
errors = {}
for name, (path, _) in fits.items():
    errors[name] = np.sqrt(np.mean(np.sum((np.asarray(path) - true_path) ** 2, axis=-1)))
    print(f"{name}: the path is off by {errors[name]:.3f}")
assert errors["All three fixed"] < 0.05 < 0.3 < errors["Warning ignored"]

# %%
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
left.plot(*true_path.T, color="lightgrey", linewidth=6, label="True path")
left.plot(*microphones.T, "k^", label="Microphones")
for name, (path, history) in fits.items():
    left.plot(*path.T, label=name)
    right.semilogy(history, label=name)
left.set(xlabel="x", ylabel="y", aspect="equal", title="The fitted path")
left.legend(loc="center left", bbox_to_anchor=(1, 0.5))
right.set(xlabel="Step of Adam", ylabel="Loss", title="Both losses are finite")
right.legend()
plt.show()
