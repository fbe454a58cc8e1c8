"""What `jd.safe` costs a loss with a decomposition, away from ties and at one."""

import time

import jax
import jax.numpy as jnp
import numpy as np
from timing import interleaved, machine, print_header, print_row, ratio

import jaxdiff as jd

rng = np.random.default_rng(0)


def thermal(a):
    w, v = jnp.linalg.eigh(a)
    return jnp.sum(jnp.sin((v * jax.nn.softmax(-w)[..., None, :]) @ v.mT))


def spectral(a):
    return jnp.sum(jnp.cos(jnp.linalg.eigvalsh(a)))


def shrunk(a):
    u, s, vh = jnp.linalg.svd(a, full_matrices=False)
    return jnp.sum(jnp.sin((u * jnp.tanh(s)[..., None, :]) @ vh))


def determinant(a):
    return jnp.sum(jnp.linalg.det(a))


CASES = [
    ("`eigh`", thermal, (8, 8)),
    ("`eigh`", thermal, (64, 64)),
    ("`eigh`", thermal, (256, 256)),
    ("`eigh`", thermal, (1000, 3, 3)),
    ("`eigvalsh`", spectral, (64, 64)),
    ("`svd`", shrunk, (64, 64)),
    ("`det`", determinant, (64, 64)),
]


def matrices(shape, values):
    q = np.linalg.qr(rng.normal(size=shape))[0]
    return jnp.asarray((q * values) @ q.swapaxes(-1, -2), jnp.float32)


def built(fun, a):
    """The compiled gradient, and the CPU seconds to trace and compile it."""
    jax.clear_caches()
    start = time.process_time()
    gradient = jax.jit(jax.grad(fun)).lower(a).compile()
    return gradient, time.process_time() - start


def costs(name, loss, shape):
    n = shape[-1]
    values = np.linspace(0.5, 1.5, n)
    a, tied = matrices(shape, values), matrices(shape, np.maximum(values, values[1]))
    rounds = [[built(fun, a) for fun in (loss, jd.safe(loss))] for _ in range(3)]
    (plain, _), (safe, _) = rounds[-1]
    plain_build, safe_build = np.array([[seconds for _, seconds in r] for r in rounds]).T
    calls = {
        "plain": lambda: plain(a).block_until_ready(),
        "safe": lambda: safe(a).block_until_ready(),
        "tied": lambda: safe(tied).block_until_ready(),
    }
    times = interleaved(calls, seconds=2, repeat=5)
    ratios = [ratio(times[key], times["plain"]) for key in ("safe", "tied")]
    print_row(
        [
            f"{name}, {' × '.join(map(str, shape))}",
            f"{1e3 * np.median(times['plain']):.3f}",
            *(f"{x:.2f}×" for x in ratios),
            f"{np.median(plain_build):.2f}",
            f"{ratio(safe_build, plain_build):.1f}×",
        ]
    )


if __name__ == "__main__":
    print(machine())
    print_header(
        "Gradient", "Plain (ms)", "With `safe`", "At a tie", "Plain build (CPU s)", "With `safe`"
    )
    for case in CASES:
        costs(*case)
