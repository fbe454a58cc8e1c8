"""Times a warm `jd.jit` call beside `jax.jit`, and the check of long programs.

python benchmarks/placement.py
"""

import functools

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


if __name__ == "__main__":
    print(machine())
    warm_calls()
    long_programs()
