"""The tools on programs of ordinary and of ten times that size, each under a cap on memory."""

import resource
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
from timing import machine, print_header, print_row

import jaxdiff as jd

CAP = 8 * 2**30  # Of address space, much of which XLA's threads only reserve.


def transformer(layers):
    def loss(params, x, mask):
        for p in params:
            q, k, v = jnp.split(jax.nn.standardize(x) @ p["qkv"], 3, -1)
            x = x + jax.nn.softmax(jnp.where(mask, q @ k.T, -jnp.inf)) @ v
            x = x + jax.nn.gelu(jax.nn.standardize(x) @ p["up"]) @ p["down"]
        return jnp.where(mask, jnp.sqrt(jnp.abs(x).sum(1) * mask), 0).sum()

    shapes = {"qkv": (8, 24), "up": (8, 16), "down": (16, 8)}
    block = {k: 0.1 * jax.random.normal(jax.random.key(0), s) for k, s in shapes.items()}
    return loss, ([block] * layers, jax.random.normal(jax.random.key(1), (6, 8)), jnp.arange(6) < 4)


def leaves(count):
    def loss(tree):
        return sum(jnp.where(x > 0, jnp.sqrt(x), 0).sum() for x in tree)

    return loss, ([jnp.ones(2)] * (count - 1) + [-jnp.ones(2)],)


def nested(depth):
    def loss(x):
        return jnp.where(x > 0, jnp.sqrt(x), 0).sum()

    for _ in range(depth):
        loss = jax.jit(lambda x, inner=loss: inner(x) + 1)
    return loss, (jnp.array([-1.0, 1.0]),)


PROGRAMS = {
    "Transformer, layers": (transformer, 5, 48),
    "Pytree, leaves": (leaves, 1_000, 10_000),
    "Nested `jit`s, depth": (nested, 5, 50),
}
TOOLS = {
    "`jax.grad`, traced": lambda f, args: jax.jit(jax.grad(f)).trace(*args),
    "`safe`, traced": lambda f, args: jax.jit(jax.grad(jd.safe(f))).trace(*args),
    "`explain`": lambda f, args: jd.explain(f)(*args),
    "`plan`": lambda f, args: jd.plan(f)(*args),
    "`check_placement`": lambda f, args: jd.check_placement(jax.grad(f))(*args),
}


def measure(program, size, tool):
    """Prints the CPU seconds and the growth of peak memory, in MB, of one run in this process."""
    resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP))
    fun, args = PROGRAMS[program][0](int(size))
    start, before = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    TOOLS[tool](fun, args)
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(f"{time.process_time() - start:.1f} s, {growth / 1024:.0f} MB")


def in_new_process(*arguments):
    command = [sys.executable, __file__, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return result.stdout.strip() or result.stderr.strip().splitlines()[-1]


if __name__ == "__main__" and len(sys.argv) > 1:
    measure(*sys.argv[1:])
elif __name__ == "__main__":
    print(machine())
    print_header("Program", "Size", *TOOLS)
    for name, (_, *sizes) in PROGRAMS.items():
        for size in sizes:
            print_row([name, f"{size:,}", *(in_new_process(name, size, tool) for tool in TOOLS)])
