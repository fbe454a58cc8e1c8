"""Times `jd.explain` beside compiling and running the gradient once, and compares their memory.

python benchmarks/explain.py

Each measurement is a new process, since a user's first call has no compiled code to reuse.
"""

import json
import resource
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from timing import machine, print_header, print_row

import jaxdiff as jd

STEPS, FAULT = 10_000, 9_990


def recurrence(batch: int, width: int, discarded: bool):
    """A recurrent network that meets the root of a negative number near its last step."""
    rng = np.random.default_rng(0)
    params = {
        "w": rng.normal(size=(width, width)).astype(np.float32) / width,
        "u": np.ones(width, np.float32),
    }
    xs = rng.uniform(1, 2, (STEPS, batch, 1)).astype(np.float32)
    xs[FAULT, -1] = -1

    @jax.jit
    def loss(params, xs):
        def step(h, x):
            drive = jnp.sqrt(x * params["u"])
            if discarded:
                drive = jnp.where(x > 0, drive, 0)
            h = jnp.tanh(h @ params["w"] + drive)
            return h, jnp.sum(h * h)

        return jax.lax.scan(step, jnp.zeros((batch, width)), xs)[1].mean()

    return loss, jax.device_put((params, xs))


CASES = {
    "4 units, NaN value": (1, 4, False),
    "4 units, discarded NaN": (1, 4, True),
    "32 × 64 units, NaN value": (32, 64, False),
    "32 × 64 units, discarded NaN": (32, 64, True),
}


def peak_megabytes() -> float:
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def measure(case: str, tool: str) -> None:
    loss, args = recurrence(*CASES[case])
    explain = jd.explain(loss)
    jax.jit(lambda x: x + 1)(0.0).block_until_ready()  # Starts the compiler.
    before, start, cpu = peak_megabytes(), time.perf_counter(), time.process_time()
    if tool == "gradient":
        jax.block_until_ready(jax.jit(jax.value_and_grad(loss))(*args))
    else:
        finding = explain(*args).findings[0]
        assert (finding.operation, finding.iteration) == ("sqrt", (FAULT,)), finding
    spent = time.perf_counter() - start, time.process_time() - cpu
    print(json.dumps([*spent, peak_megabytes(), peak_megabytes() - before]))


def main() -> None:
    print(machine())
    print_header(
        f"{STEPS:,}-step scan",
        "Gradient, s",
        "explain ×",
        "In CPU time ×",
        "Gradient's added memory, MB",
        "explain's added memory ×",
        "Whole process ×",
    )
    for case in CASES:
        gradient, explain = (
            np.array(json.loads(subprocess.check_output([sys.executable, __file__, case, tool])))
            for tool in ("gradient", "explain")
        )
        wall, cpu, whole, added = (f"{x:.1f}" for x in explain / gradient)
        print_row([case, f"{gradient[0]:.2f}", wall, cpu, f"{gradient[3]:.0f}", added, whole])


def nested(depth: int):
    if not depth:
        return lambda x: jnp.where(x > 0, jnp.sqrt(x), 0).sum()
    return lambda x: jax.lax.cond(x[1] > 0, nested(depth - 1), jnp.sum, x * 1.1)


def branches() -> None:
    print_header("Nested `cond`s", "explain, CPU s")
    for depth in (4, 10, 20, 40):
        jax.clear_caches()
        start = time.process_time()
        assert jd.explain(nested(depth))(jnp.array([-1.0, 4])).findings[0].operation == "sqrt"
        print_row([depth, f"{time.process_time() - start:.2f}"])


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(*sys.argv[1:])
    else:
        main()
        branches()
