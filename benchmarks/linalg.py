"""The cost of `jd.linalg` against `jax.numpy`, as ratios from one run.

python benchmarks/linalg.py
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from timing import interleaved, machine, print_header, print_row, ratio

import jaxdiff as jd

jax.config.update("jax_enable_x64", True)

SIZES = 256, 1024
PLAIN = {
    "eigh": jnp.linalg.eigh,
    "svd": functools.partial(jnp.linalg.svd, full_matrices=False),
    "qr": jnp.linalg.qr,
}


def well_separated(n, symmetric):
    rng = np.random.default_rng(0)
    u, v = (np.linalg.qr(rng.normal(size=(n, n)))[0] for _ in range(2))
    return jnp.asarray(u * np.linspace(1, 2, n) @ (u if symmetric else v).T)


def compare(fun, plain, args, plain_args, seconds):
    calls = {
        "jaxdiff": lambda: jax.block_until_ready(fun(*args)),
        "plain": lambda: jax.block_until_ready(plain(*plain_args)),
    }
    times = interleaved(calls, seconds)
    return times, [f"{np.median(t) * 1e3:.1f} ms" for t in times.values()]


def value_and_gradient(decompose):
    def loss(a):
        return sum(jnp.sum(x**4) for x in decompose(a))

    return jax.jit(jax.value_and_grad(loss))


def full_decompositions():
    print_header("Value and gradient", "n", "jaxdiff", "jax.numpy", "Ratio (target ≤ 1.05)")
    for name, plain in PLAIN.items():
        for n in SIZES:
            args = [well_separated(n, name == "eigh")]
            pair = map(value_and_gradient, (getattr(jd.linalg, name), plain))
            times, shown = compare(*pair, args, args, seconds=2 if n < 1000 else 8)
            print_row([f"`{name}`", n, *shown, f"{ratio(times['jaxdiff'], times['plain']):.2f}"])


def sliced_eigh(a, k):
    w, v = jnp.linalg.eigh(a)
    return w[-k:], v[:, -k:]


def sliced_svd(a, k):
    u, s, vh = PLAIN["svd"](a)
    return u[:, :k], s[:k], vh[:k]


def truncations():
    print_header("Backward pass, k = n/8", "n", "jaxdiff", "Sliced", "Speed-up (target ≥ 2)")
    backward = jax.jit(lambda pullback, cotangent: pullback(cotangent))
    for name, sliced in {
        "truncated_eigh": sliced_eigh,
        "dominant_subspace": lambda a, k: sliced_eigh(a, k)[1],
        "truncated_svd": sliced_svd,
    }.items():
        for n in SIZES:
            a = well_separated(n, name != "truncated_svd")
            args = [
                jax.vjp(functools.partial(fun, k=n // 8), a)[::-1]
                for fun in (getattr(jd.linalg, name), sliced)
            ]
            times, shown = compare(backward, backward, *args, seconds=1)
            print_row([f"`{name}`", n, *shown, f"{ratio(times['plain'], times['jaxdiff']):.1f}"])


def renormalise(environment, site):
    """A corner-transfer-matrix step, as in `notebooks/ipeps.py`."""
    corner, edge, previous = environment
    chi, bond, _ = edge.shape
    large = jnp.einsum("ab,aui,blj,uldr->irjd", corner, edge, edge, site).reshape(chi * bond, -1)
    basis = jd.linalg.dominant_subspace(large, chi)
    basis = jd.linalg.align(basis, jax.lax.stop_gradient(previous))
    legs = basis.reshape(edge.shape)
    edge = jnp.einsum("ila,iuj,uldr,jrb->adb", legs, edge, site, legs)
    return jd.normalize(basis.T @ large @ basis), jd.normalize(edge + edge.T), basis


def memory(chi=64, bond=4, steps=100):
    def implicit(site, start):
        return jd.optimize.fixed_point(renormalise, start, site, max_steps=steps).value

    def unrolled(site, start):
        return jax.lax.scan(lambda x, _: (renormalise(x, site), None), start, length=steps)[0]

    def working_memory(solve):
        def loss(site, start):
            return jnp.trace(jnp.linalg.matrix_power(solve(site, start)[0], 4))

        start = jnp.zeros((chi, chi)), jnp.zeros((chi, bond, chi)), jnp.zeros((chi * bond, chi))
        compiled = jax.jit(jax.grad(loss)).lower(jnp.zeros((bond,) * 4), start).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    small, large = map(working_memory, (implicit, unrolled))
    print_header("Memory of a gradient", "Implicit", f"{steps} steps", "Ratio (target ≥ 20)")
    shown = [f"{size / 1e6:.1f} MB" for size in (small, large)]
    print_row([f"Corner transfer matrix, χ = {chi}", *shown, f"{large / small:.0f}"])


if __name__ == "__main__":
    print(f"{machine()}; float64")
    full_decompositions()
    truncations()
    memory()
