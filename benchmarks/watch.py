"""What `jd.watch` adds to a healthy training step, in time and in memory."""

import jax
import numpy as np
import optax
from safe import mlp, mlp_arguments
from timing import interleaved, machine, print_header, print_row, ratio

import jaxdiff as jd

ADAM, LOSS, STEPS = optax.adam(1e-4), mlp(jax.nn.gelu, True), 10
SIZES = {
    "256 units, a batch of 2,048": (2048, (256, 256, 256, 10)),
    "512 units, a batch of 512": (512, (512, 512, 512, 10)),
    "32 units, a batch of 32": (32, (32, 32, 32, 10)),
}


def update(params, state, x, labels):
    value, gradient = jax.value_and_grad(LOSS)(params, x, labels)
    change, state = ADAM.update(gradient, state)
    return optax.apply_updates(params, change), state, value


def loop(step, params, *data):
    """A function that takes some steps, and waits only for the last."""
    carry = jax.tree.map(jax.numpy.copy, [params, ADAM.init(params)])

    def run():
        for _ in range(STEPS):
            *carry[:], value = step(*carry, *data)
        value.block_until_ready()

    return run


def megabytes():
    return sum(x.nbytes for x in jax.live_arrays()) / 1e6


def held(step, wrap, params, *data):
    """The arrays that are alive while a step runs."""
    seen = []

    def spy(*args):
        result = step(*args)
        seen.append(megabytes())
        return result

    before = megabytes()
    loop(wrap(spy), params, *data)()
    return seen[-1] - before


if __name__ == "__main__":
    print(machine())
    print_header("Network", "Donated", "Step, ms", "watch", "lag=1", "Arrays, MB", "watch", "lag=1")
    wraps = {"plain": lambda f: f, "now": jd.watch, "late": lambda f: jd.watch(f, lag=1)}
    for name, size in SIZES.items():
        for donated in ((), (0, 1)):
            args, step = mlp_arguments(*size), jax.jit(update, donate_argnums=donated)
            memory = [f"{held(step, wrap, *args):.2g}" for wrap in wraps.values()]
            times = interleaved({k: loop(wrap(step), *args) for k, wrap in wraps.items()}, 6)
            ratios = (f"{ratio(times[k], times['plain']):.2f}" for k in ("now", "late"))
            each = f"{1e3 * np.median(times['plain']) / STEPS:.2g}"
            print_row([name, "yes" if donated else "no", each, *ratios, *memory])
