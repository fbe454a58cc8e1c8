"""What `jd.safe` costs: at run time, to trace and compile, eagerly, and on very long programs."""

import functools
import gc
import itertools
import mmap
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from timing import interleaved, machine, print_header, print_row, ratio

import jaxdiff as jd

rng = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return jnp.asarray(scale * rng.normal(size=shape), jnp.float32)


def lennard_jones(by_hand, root):
    def energy(x):
        diagonal = jnp.eye(len(x), dtype=bool)
        squares = jnp.sum((x[:, None] - x[None]) ** 2, -1)
        if by_hand:
            squares = jnp.where(diagonal, 1, squares)
        inverse = jnp.sqrt(squares) ** -6 if root else squares**-3
        return jnp.where(diagonal, 0, 4 * (inverse * inverse - inverse)).sum() / 2

    return energy


def particles(n=700):
    grid = np.stack(np.unravel_index(np.arange(n), (9, 9, 9)), -1)
    return (1.1 * jnp.asarray(grid, jnp.float32) + normal(n, 3, scale=0.03),)


def mlp(activation, classify):
    def loss(layers, x, labels):
        for w, b in layers[:-1]:
            x = activation(x @ w + b)
        logits = x @ layers[-1][0] + layers[-1][1]
        if classify:
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
        return jnp.mean((logits - labels[:, None]) ** 2)

    return loss


def mlp_arguments(batch=256, sizes=(512, 512, 512, 512, 10)):
    layers = [(normal(m, n, scale=m**-0.5), normal(n)) for m, n in itertools.pairwise(sizes)]
    return layers, normal(batch, sizes[0]), jnp.asarray(rng.integers(0, 10, batch))


def block(p, x, mask, heads=4):
    batch, length, width = x.shape
    q, k, v = jnp.split(jax.nn.standardize(x) @ p["qkv"], 3, -1)
    q, k, v = (a.reshape(batch, length, heads, -1) for a in (q, k, v))
    scores = jnp.einsum("bthd,bshd->bhts", q, k) / np.sqrt(width // heads)
    weights = jax.nn.softmax(jnp.where(mask[:, None, None], scores, -jnp.inf))
    x = x + jnp.einsum("bhts,bshd->bthd", weights, v).reshape(x.shape) @ p["out"]
    return x + jax.nn.gelu(jax.nn.standardize(x) @ p["up"]) @ p["down"]


def transformer(p, x, mask, depth=1):
    for _ in range(depth):
        x = block(p, x, mask)
    return jnp.where(mask, jnp.mean(x * x, -1), 0).sum() / mask.sum()


def transformer_arguments(batch=8, length=128, width=256):
    shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    p = {k: normal(m * width, n * width, scale=width**-0.5) for k, (m, n) in shapes.items()}
    mask = jnp.arange(length) < jnp.asarray(rng.integers(32, length, batch))[:, None]
    return p, normal(batch, length, width), mask


CASES = {
    "Lennard-Jones from r², 700 particles": (
        lennard_jones(False, False),
        lennard_jones(True, False),
        particles,
    ),
    "Lennard-Jones from r, 700 particles": (
        lennard_jones(False, True),
        lennard_jones(True, True),
        particles,
    ),
    "MLP, tanh, squared error": (mlp(jnp.tanh, False), None, mlp_arguments),
    "MLP, relu, squared error": (mlp(jax.nn.relu, False), None, mlp_arguments),
    "MLP, gelu, cross-entropy": (mlp(jax.nn.gelu, True), None, mlp_arguments),
    "MLP, relu, cross-entropy": (mlp(jax.nn.relu, True), None, mlp_arguments),
    "Masked transformer block": (transformer, None, transformer_arguments),
    "Two blocks of width 32": (
        functools.partial(transformer, depth=2),
        None,
        functools.partial(transformer_arguments, 8, 64, 32),
    ),
    "Twelve small blocks, unrolled": (
        functools.partial(transformer, depth=12),
        None,
        functools.partial(transformer_arguments, 2, 48, 16),
    ),
}


def compiled(fun, args):
    """The executable for value and gradient, and the seconds to trace and compile it afresh."""
    jax.clear_caches()
    start = time.perf_counter()
    executable = jax.jit(jax.value_and_grad(fun)).lower(*args).compile()
    return executable, time.perf_counter() - start


def costs(cases, rounds=3):
    print_header("Program", "Baseline (ms)", "Run time", "Trace and compile")
    for name, (fun, by_hand, arguments) in cases.items():
        args = arguments()
        contenders = {"safe": jd.safe(fun), "baseline": by_hand or fun}
        builds = [{k: compiled(f, args) for k, f in contenders.items()} for _ in range(rounds)]
        calls = {
            k: lambda f=f, a=args: jax.block_until_ready(f(*a)) for k, (f, _) in builds[0].items()
        }
        (value, slope), (expected, true_slope) = (call() for call in calls.values())
        found, true = (ravel_pytree(g)[0] for g in (slope, true_slope))
        np.testing.assert_allclose(value, expected, rtol=1e-3, equal_nan=False)
        np.testing.assert_allclose(found, true, 1e-3, 1e-5 * np.abs(true).max(), equal_nan=False)
        times = interleaved(calls, seconds=4)
        building = np.median([build["safe"][1] / build["baseline"][1] for build in builds])
        run = ratio(times["safe"], times["baseline"])
        print_row(
            [name, f"{1e3 * np.median(times['baseline']):.2f}", f"{run:.2f}×", f"{building:.2f}×"]
        )


def chain(links):
    """Ten equations a link, with a new mask in each."""

    def loss(x):
        for _ in range(links):
            y = jnp.log(x * 0.5 + 1) * jnp.cos(x) + jnp.sin(x)
            x = jax.lax.select(x > 0, y, x) + 0.1
        return x.sum()

    return loss


def tracing(fun, *args):
    start = time.process_time()
    jax.jit(jax.value_and_grad(fun)).trace(*args)
    return time.process_time() - start


def growth():
    print_header("Equations", "Plain trace (CPU s)", "With `safe`", "µs per equation")
    x = normal(8)
    for links in (100, 1_000, 10_000):
        plain, safe = (tracing(fun, x) for fun in (chain(links), jd.safe(chain(links))))
        print_row(
            [f"{10 * links:,}", f"{plain:.2f}", f"{safe / plain:.2f}×", f"{1e5 * safe / links:.0f}"]
        )


def deep():
    print_header("Layers", "Plain trace (CPU s)", "With `safe`")
    args, rounds = transformer_arguments(2, 48, 16), []
    for _ in range(5):
        fun = functools.partial(transformer, depth=48)
        rounds.append([tracing(f, *args) for f in (fun, jd.safe(fun))])
    plain, safe = np.transpose(rounds)
    print_row([48, f"{np.median(plain):.2f}", f"{ratio(safe, plain):.2f}×"])


def advance(state, x):
    w, h = state
    h = jnp.tanh(h @ w + x)
    return (w, h), h.sum()


def recurrent(w, xs, mask):
    """Plain JAX compiles this loop only once, because its body is always the same function."""
    return jnp.where(mask, jax.lax.scan(advance, (w, jnp.zeros(len(w))), xs)[1], 0).sum()


def eager():
    print_header("Eager `jax.grad`", "Plain (ms)", "With `safe`", "Growth (kB a call)")
    args = normal(16, 16, scale=0.2), normal(32, 16), jnp.arange(32) < 20
    slopes = {"plain": jax.grad(recurrent), "safe": jax.grad(jd.safe(recurrent))}
    calls = {k: lambda f=f: f(*args).block_until_ready() for k, f in slopes.items()}
    times = interleaved(calls, seconds=4)
    before = resident_bytes()
    for _ in range(500):
        calls["safe"]()
    cells = f"{1e3 * np.median(times['plain']):.2f}", f"{ratio(times['safe'], times['plain']):.2f}×"
    print_row(["A loss with a `scan`", *cells, f"{(resident_bytes() - before) / 500e3:.1f}"])


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


if __name__ == "__main__":
    print(machine())
    costs(CASES)
    deep()
    eager()
    growth()
