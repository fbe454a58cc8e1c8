# %% [markdown]
# # A physics-informed network, solved to seven digits
#
# Small networks that solve differential equations have very ill-conditioned losses. Adam and L-BFGS
# level off early on them, and a dense quasi-Newton method keeps going. Here all three fit
#
# −u″(x) = f(x) on [0, 1], with u(0) = u(1) = 0,
#
# where f is chosen so that the solution is known. The plot needs the `notebooks` extra.

# %%
import itertools

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxdiff as jd

jax.config.update("jax_enable_x64", True)


def solution(x):
    return jnp.sin(jnp.pi * x) + 0.5 * jnp.sin(4 * jnp.pi * x)


def source(x):
    return jnp.pi**2 * (jnp.sin(jnp.pi * x) + 8 * jnp.sin(4 * jnp.pi * x))


# %% [markdown]
# The network has two tanh layers of 20 units. Multiplying it by x (1 − x) makes the boundary
# conditions exact, so the loss is the equation's mean squared residual alone.


# %%
def network(layers, x):
    hidden = jnp.array([2 * x - 1])
    for weights, bias in layers[:-1]:
        hidden = jnp.tanh(hidden @ weights + bias)
    weights, bias = layers[-1]
    return x * (1 - x) * (hidden @ weights + bias)[0]


def loss(layers):
    def residual(x):
        return jax.jacfwd(jax.jacfwd(network, 1), 1)(layers, x) + source(x)

    return jnp.mean(jax.vmap(residual)(jnp.linspace(0, 1, 128)) ** 2)


def relative_error(layers):
    x = (jnp.arange(500) + 0.5) / 500
    return jd.norm(jax.vmap(network, (None, 0))(layers, x) - solution(x)) / jd.norm(solution(x))


rng = np.random.default_rng(0)
start = jd.to_device(
    [
        (rng.normal(size=(n, m)) / np.sqrt(n), rng.normal(size=m) / 10)
        for n, m in itertools.pairwise([1, 20, 20, 1])
    ]
)
print(sum(x.size for x in jax.tree.leaves(start)), "parameters")

# %% [markdown]
# `jd.optimize.bfgs` is an optax transformation, so one training loop serves all three. If you do
# not need the history, `jd.optimize.minimize(loss, start, optimizer=...)` is the whole program.

# %%
STEPS, EVERY = 4000, 20


def history(optimizer):
    optimizer = optax.with_extra_args_support(optimizer)

    def step(_, carry):
        layers, state = carry
        value, grad = jax.value_and_grad(loss)(layers)
        updates, state = optimizer.update(
            grad, state, layers, value=value, grad=grad, value_fn=loss
        )
        return optax.apply_updates(layers, updates), state

    def stretch(carry, _):
        carry = jax.lax.fori_loop(0, EVERY, step, carry)
        return carry, relative_error(carry[0])

    @jd.jit
    def run(layers):
        return jax.lax.scan(stretch, (layers, optimizer.init(layers)), length=STEPS // EVERY)[1]

    return np.asarray(run(start))


errors = {
    "Adam": history(optax.adam(optax.cosine_decay_schedule(1e-2, STEPS))),
    "L-BFGS": history(optax.lbfgs()),
    "Self-scaled Broyden": history(jd.optimize.bfgs("ssbroyden")),
}
steps = np.arange(EVERY, STEPS + 1, EVERY)
for name, curve in errors.items():
    reached = f"1e-7 at step {steps[curve < 1e-7][0]}" if curve.min() < 1e-7 else "never 1e-7"
    print(f"{name:20} final error {curve[-1]:.1e}, {reached}")
assert errors["Self-scaled Broyden"][-1] < 1e-7

# %%
figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
for name, curve in errors.items():
    axes.semilogy(steps, curve, label=name)
axes.axhline(1e-7, color="grey", linestyle=":", linewidth=1)
axes.set(xlabel="Step", ylabel="Relative L² error", xlim=(0, STEPS))
axes.set_title("1D Poisson equation, 481 parameters")
axes.legend()
plt.show()
