"""Times `jd.jit` beside `jax.jit`, warm and on its first call, and the check of long programs.

python benchmarks/placement.py

The first calls need Diffrax.
"""

import functools
import importlib.util
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from timing import interleaved, machine, print_header, print_row, ratio

import jaxdiff as jd


def warm_calls() -> None:
    print_header("Leaves", "jax.jit, µs", "jd.jit ×", "jd.jit(device=...) ×")
    for count in (1, 200):
        leaves = [jnp.full(3, float(i)) for i in range(count)]
        compilers = {
            "jax": jax.jit,
            "ours": jd.jit,
            "device": functools.partial(jd.jit, device=jax.devices()[0]),
        }
        calls = {
            name: functools.partial(jit(lambda leaves: leaves[0] + 1), leaves)
            for name, jit in compilers.items()
        }
        times = interleaved(calls, seconds=2, repeat=100)
        ratios = [f"{ratio(times[name], times['jax']):.2f}" for name in ("ours", "device")]
        print_row([count, f"{np.median(times['jax']) * 1e6:.1f}", *ratios])


def chain(length: int, x: jax.Array) -> jax.Array:
    for _ in range(length):
        x = jax.lax.sin(x)
    return x


def long_programs() -> None:
    """The first call of each check traces; the timed ones walk the cached jaxpr."""
    x = jnp.ones(3)
    lengths = (10_000, 100_000)
    checks = {n: jd.check_placement(functools.partial(chain, n)) for n in lengths}
    times = interleaved({str(n): functools.partial(checks[n], x) for n in lengths}, seconds=3)
    print_header("Equations", "Check, ms", "µs for each")
    for n in lengths:
        seconds = np.median(times[str(n)])
        print_row([f"{n:,}", f"{seconds * 1e3:.0f}", f"{seconds / n * 1e6:.2f}"])


def first_call(program: str, compiler: str) -> float:
    """The CPU seconds of the first call of a function, in a process that has run nothing else."""
    import diffrax

    def solve(y: jax.Array) -> jax.Array:
        term = diffrax.ODETerm(lambda t, y, args: -y)
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0.0, 1.0, 0.1, y).ys.sum()

    def layers(x: jax.Array) -> jax.Array:
        for i in range(10):
            x = jax.nn.gelu(x * i + x.mean())
        return x.sum()

    funs = {"solve": solve, "gradient": jax.grad(solve), "plain": jax.grad(layers)}
    jit, x = {"jax": jax.jit, "ours": jd.jit}[compiler], jnp.ones(2)
    start = time.process_time()
    jit(funs[program])(x).block_until_ready()
    return time.process_time() - start


def first_calls(rounds: int = 7) -> None:
    programs = {
        "solve": "Diffrax, `Tsit5`",
        "gradient": "Its gradient",
        "plain": "The gradient of 10 layers, with no host constant",
    }
    print_header("First call", "jax.jit, CPU s", "jd.jit ×")
    for program, title in programs.items():
        commands = [[sys.executable, __file__, program, compiler] for compiler in ("jax", "ours")]
        times = [[float(subprocess.check_output(c)) for c in commands] for _ in range(rounds)]
        plain, ours = np.array(times).T
        print_row([title, f"{np.median(plain):.2f}", f"{ratio(ours, plain):.2f}"])


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(first_call(*sys.argv[1:]))
    else:
        print(machine())
        warm_calls()
        long_programs()
        if importlib.util.find_spec("diffrax"):
            first_calls()
