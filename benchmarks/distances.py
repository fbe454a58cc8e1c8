"""Times the value and gradient of `cdist` beside the expansion into a matrix product.

    python benchmarks/distances.py

Both sets of points are differentiated, in float32. Prints a Markdown table.
"""

import jax
import jax.numpy as jnp
import numpy as np
from timing import interleaved, machine, print_header, print_row, ratio

import jaxdiff as jd


def expanded(x: jax.Array, y: jax.Array) -> jax.Array:
    squares = (x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * x @ y.T
    return jnp.sqrt(jnp.maximum(squares, 1e-12))


def run(points: int, dimension: int, close: bool) -> None:
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, points, dimension)).astype("float32")
    if close:
        y[0] = x[0] + 1e-4 * y[0]
    args = jd.to_device((x, y, rng.normal(size=(points, points)).astype("float32")))
    steps = {
        name: jax.jit(jax.value_and_grad(lambda x, y, w, f=f: (f(x, y) * w).sum(), (0, 1)))
        for name, f in {"ours": jd.cdist, "plain": expanded, "safe": jd.safe(jd.cdist)}.items()
    }
    times = interleaved(
        {name: lambda s=s: jax.block_until_ready(s(*args)) for name, s in steps.items()}, 2
    )
    exact = np.linalg.norm(x[0].astype(float) - y[0])
    errors = (abs(float(f(x, y)[0, 0]) / exact - 1) for f in (jd.cdist, expanded))
    print_row(
        [
            f"{points:,} of dimension {dimension}" + ", one pair close" * close,
            f"{np.median(times['ours']) * 1e3:.3g}",
            f"{ratio(times['plain'], times['ours']):.2f}",
            f"{ratio(times['plain'], times['safe']):.2g}",
            " / ".join(f"{error:.0e}" for error in errors),
        ]
    )


if __name__ == "__main__":
    print(machine())
    print_header(
        "Points",
        "ms",
        "Expansion ×",
        "The same, within safe",
        "Error of the first pair, jaxdiff / expansion",
    )
    for case in (
        (2000, 128, False),
        (2000, 128, True),
        (2000, 3, False),
        (200, 16, False),
        (100, 3, False),
    ):
        run(*case)
