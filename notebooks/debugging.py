# %% [markdown]
# # A run that goes bad late
#
# Six microphones listen to a source that moves in a plane, and each reports its distance. We fit
# the source's velocity at every step, and each microphone's gain, from a stream of noisy readings.
# The run looks healthy for hundreds of steps. `jd.watch` and `jd.explain` find its three faults.
#
# The plots need the `notebooks` extra.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxdiff as jd

TIMES, STEPS = 60, 3000
angles = np.linspace(0, 2 * np.pi, 6, endpoint=False)
microphones = 6 * np.stack([np.cos(angles), np.sin(angles)], axis=1)
t = np.linspace(0, 2 * np.pi, TIMES + 1)[1:]
true_path = np.stack([3 * np.sin(t), 2 * np.sin(2 * t)], axis=1)
true_gains = np.array([1.0, 1.1, 0.9, 1.05, 0.85, 1.2])


def readings(i, first_channel=1):
    """The recorder numbers its channels from 1, and now and then loses a reading."""
    ranges = true_gains * np.linalg.norm(true_path[:, None] - microphones, axis=-1)
    ranges += 0.05 * np.random.default_rng(i).normal(size=ranges.shape)
    if i % 300 == 293:
        ranges[i % TIMES, 4] = np.nan
    return {"ranges": ranges.astype("float32"), "channels": first_channel + np.arange(6)}


# %% [markdown]
# The loss masks lost readings, and the learning rate decays to zero.


# %%
def loss(params, batch):
    gains = params["gains"][batch["channels"]]
    path = jnp.cumsum(params["velocities"], axis=0)
    squares = (gains * jd.cdist(path, jnp.asarray(microphones)) - batch["ranges"]) ** 2
    return jnp.where(jnp.isnan(batch["ranges"]), 0, squares).mean()


def decay(count):
    return 0.01 * jnp.sqrt(1 - count / 2499.5)


def trainer(loss, schedule):
    optimizer = optax.adam(schedule)

    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, batch):
        value, gradient = jax.value_and_grad(loss)(params, batch)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(params, updates), state, value

    return jd.watch(step, lag=0)


def run(step, params, state, history, first_channel=1):
    """Goes on from step `len(history)`. Returns the last good state, and any error."""
    try:
        for i in range(len(history), STEPS):
            params, state, value = step(params, state, readings(i, first_channel))
            history.append(float(value))
    except jd.GradientError as error:
        print(f"Stopped at step {len(history)}.")
        return *error.inputs[0][:2], error
    return params, state, None


def start():
    params = {"velocities": jnp.zeros((TIMES, 2)), "gains": jnp.ones(6)}
    return params, optax.adam(decay).init(params)


history = []
params, state, error = run(trainer(loss, decay), *start(), history)
error.report  # noqa: B018

# %% [markdown]
# ## The first lost reading
#
# It enters the arithmetic before the `where` drops it, and the backward pass multiplies that NaN by
# zero. The report says which entry of the batch it was, and that `jd.safe` helps: it has tried. The
# parameters were donated, yet the error holds them as they were, so we go on from step 293.

# %%
(lost,) = error.report.findings
assert (error.step, lost.kind, lost.path) == (293, "discarded_branch", "batch['ranges']")
assert "jaxdiff.safe" in lost.hint

params, state, error = run(trainer(jd.safe(loss), decay), params, state, history)
error.report  # noqa: B018

# %% [markdown]
# ## A fault in the optimiser
#
# This time the loss and its gradient are sound. The schedule was written for a shorter run, and
# takes the root of a negative number.


# %%
def floored(count):
    return 0.01 * jnp.sqrt(jnp.maximum(1 - count / 2499.5, 1e-4))


assert (len(history), error.report.findings[0].function) == (2500, "decay")
step = trainer(jd.safe(loss), floored)
params, state, error = run(step, params, state, history)
assert error is None

# %% [markdown]
# ## Finite, and still wrong
#
# The run now ends, and most searches would end here. But `explain` also looks for results that are
# finite and wrong.

# %%
report = jd.explain(jd.safe(loss))(params, readings(0))
assert [f.kind for f in report.findings] == ["clamped_index"]
report  # noqa: B018

# %% [markdown]
# Channel 6 is out of range, so JAX reads entry 5 in its place. Two microphones share a gain, and
# the first gain is never used. Count the channels from 0, and the path is right.

# %%
fits = {"Warning ignored": (params, history)}
history = []
fits["All three fixed"] = run(step, *start(), history, first_channel=0)[0], history
paths = {name: np.cumsum(found["velocities"], axis=0) for name, (found, _) in fits.items()}
errors = {name: np.sqrt(np.mean((path - true_path) ** 2)) for name, path in paths.items()}
for name, distance in errors.items():
    print(f"{name}: the path is off by {distance:.3f}")
assert errors["All three fixed"] < 0.05 < 0.2 < errors["Warning ignored"]

# %%
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
left.plot(*true_path.T, color="lightgrey", linewidth=6, label="True path")
left.plot(*microphones.T, "k^", label="Microphones")
for name, (_, losses) in fits.items():
    left.plot(*paths[name].T, label=name)
    right.semilogy(losses, label=name)
right.vlines([293, 2500], 1e-3, 10, "0.5", ":", label="Stopped, and resumed")
left.set(xlabel="x", ylabel="y", aspect="equal", title="The fitted path")
left.legend(loc="center left", bbox_to_anchor=(1, 0.5))
right.set(xlabel="Step of Adam", ylabel="Loss", title="No step was lost")
right.legend()
plt.show()
