# %% [markdown]
# # Steering a rigid body from rest
#
# A box on a ball joint is to make a quarter turn and stop, within one second. We optimise the
# torques through MJX, from the natural first guess: none. This needs the extras `libraries` and
# `notebooks`.

# %%
import contextlib
import io
import warnings

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import mujoco
import numpy as np
import optax

import jaxdiff as jd

with contextlib.redirect_stdout(io.StringIO()):  # It lists the backends that it lacks.
    from mujoco import mjx

warnings.filterwarnings("ignore", category=FutureWarning, module="mujoco")
jax.config.update("jax_enable_x64", True)
STEPS, DT = 20, 0.05
XML = f"""
<mujoco><option timestep="{DT}" gravity="0 0 0"/><worldbody><body>
  <joint type="ball"/><geom type="box" size=".1 .2 .3" contype="0" conaffinity="0"/>
</body></worldbody></mujoco>
"""
model = mjx.put_model(mujoco.MjModel.from_xml_string(XML))
axis = np.array([1, 2, 2]) / 3
target = jnp.array([np.cos(np.pi / 4), *(np.sin(np.pi / 4) * axis)])


@jax.jit
def simulate(torques):
    def step(data, torque):
        data = mjx.step(model, data.replace(qfrc_applied=torque))
        return data, (data.qpos, data.qvel)

    return jax.lax.scan(step, mjx.make_data(model), torques)[1]


def loss(torques):
    turns, spins = simulate(torques)
    return jnp.sum((turns[-1] - target) ** 2) + jnp.sum(spins[-1] ** 2) + 1e-5 * jnp.sum(torques**2)


# %% [markdown]
# ## The gradient at rest
#
# To turn an angular velocity into a rotation, MJX divides it by its norm, and guards that norm near
# zero. The value is right. But the guarded branch is flat, so plain JAX reports that no torque has
# any effect. There is no NaN to warn you.

# %%
rest = jnp.zeros((STEPS, 3))
gradients = {"plain JAX": jax.jit(jax.grad(loss)), "jd.safe": jax.jit(jax.grad(jd.safe(loss)))}
slopes = {name: gradient(rest)[0] for name, gradient in gradients.items()}
nudges = [rest.at[0, i].set(1e-4) for i in range(3)]
slopes["differences"] = np.array([(loss(h) - loss(-h)) / 2e-4 for h in nudges])
for name, slope in slopes.items():
    print(f"{name:>12}: {slope}")
np.testing.assert_allclose(slopes["jd.safe"], slopes["differences"], rtol=1e-6)

# %% [markdown]
# ## The motion
#
# With a gradient of zero, Adam never leaves the first guess.


# %%
def optimised(gradient, steps=600):
    adam = optax.adam(optax.cosine_decay_schedule(1.0, steps))
    torques, state, update = rest, adam.init(rest), jax.jit(adam.update)
    for _ in range(steps):
        change, state = update(gradient(torques), state)
        torques += change
    return torques


torques = {name: optimised(gradient) for name, gradient in gradients.items()}
motions = {name: simulate(found) for name, found in torques.items()}
errors = {
    name: np.degrees(2 * np.arccos(np.clip(turns @ target, -1, 1)))
    for name, (turns, _) in motions.items()
}
for name, error in errors.items():
    print(f"{name:>12} ends {error[-1]:.1f}° from the target")
assert errors["jd.safe"][-1] < 3 and abs(motions["jd.safe"][1][-1]).max() < 0.01

times = DT * np.arange(1, STEPS + 1)
figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
for name, error in errors.items():
    left.plot(times, error, label=name)
left.set(xlabel="time, s", ylabel="angle to the target, degrees")
left.legend()
right.plot(times, torques["jd.safe"], label=list("xyz"))
right.set(xlabel="time, s", ylabel="torque with jd.safe, N m")
right.legend()
plt.show()
