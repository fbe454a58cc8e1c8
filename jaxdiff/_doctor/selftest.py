"""Small computations on one device, compared with NumPy. Runs in the child process.

They use plain JAX, so that a failure is the installation's and not jaxdiff's. Their sizes are odd
and span many GPU thread blocks, which is where broken kernels show.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Run = Callable[..., Any]


class Comparison(NamedTuple):
    """A result, NumPy's, and the error allowed as a fraction of NumPy's largest entry."""

    label: str
    got: np.ndarray
    expected: np.ndarray
    tolerance: float = 0.0


def run_check(name: str, device: Any) -> str | None:
    """Runs one check on `device`. Returns what was wrong, or None."""

    def run(fun: Callable[..., Any], *args: np.ndarray) -> Any:
        return jax.device_get(jax.jit(fun)(*jax.device_put(args, device)))

    faults = map(_fault, _CHECKS[name](run, np.random.default_rng(0)))
    return "\n".join(filter(None, faults)) or None


def _fault(comparison: Comparison) -> str | None:
    label, got, expected, tolerance = comparison
    if np.shape(got) != np.shape(expected):
        return f"{label}: got shape {np.shape(got)}, expected {np.shape(expected)}"
    got, expected = np.ravel(got).astype(np.float64), np.ravel(expected).astype(np.float64)
    # Negated so that NaN counts as wrong.
    wrong = np.flatnonzero(~(np.abs(got - expected) <= tolerance * np.abs(expected).max()))
    if not wrong.size:
        return None
    first = wrong[0]
    return (
        f"{label}: {wrong.size} of {got.size} entries are wrong; "
        f"entry {first} is {got[first]:.7g}, expected {expected[first]:.7g}"
    )


def _nonzero(run: Run, rng: np.random.Generator) -> Iterator[Comparison]:
    for x in (np.array([10, 20, -1], np.int32), rng.integers(-1, 9, 70_001, np.int32)):
        hits = np.flatnonzero(x == -1)
        got = run(lambda x: jnp.nonzero(x == -1, size=x.size, fill_value=-1)[0], x)
        padded = np.pad(hits, (0, x.size - hits.size), constant_values=-1)
        yield Comparison(f"nonzero of {x.size} entries", got, padded)


def _gather(run: Run, rng: np.random.Generator) -> Iterator[Comparison]:
    table = rng.standard_normal((1009, 17), np.float32)
    rows = rng.integers(0, len(table), 4099, np.int32)
    yield Comparison("table[rows]", run(lambda table, rows: table[rows], table, rows), table[rows])


def _reductions(run: Run, rng: np.random.Generator) -> Iterator[Comparison]:
    def reduce(x: Any, counts: Any) -> tuple[Any, ...]:
        return x.sum(), x.sum(axis=0), x.max(axis=1), x.argmax(axis=1), counts.sum()

    # Positive terms do not cancel, so any order of summation is accurate.
    x = rng.random((257, 263), np.float32)
    counts = rng.integers(1, 100, x.shape, np.int32)
    labels = "sum", "column sums", "row maxima", "row argmax", "integer sum"
    expected = reduce(x.astype(np.float64), counts)
    yield from map(Comparison, labels, run(reduce, x, counts), expected, (1e-4, 1e-4, 0, 0, 0))


def _gradient(run: Run, rng: np.random.Generator) -> Iterator[Comparison]:
    x = rng.standard_normal((96, 64), np.float32)
    w = rng.standard_normal((64, 32), np.float32) / 16
    got = run(jax.grad(lambda w, x: jnp.tanh(jnp.matmul(x, w)).sum()), w, x)
    expected = x.T @ np.cosh(x.astype(np.float64) @ w) ** -2
    # Products run at the default precision, as users' do: TF32 on a GPU, bfloat16 on a TPU.
    yield Comparison("gradient of sum(tanh(x @ w))", got, expected, 1e-2)


def _decomposition(run: Run, rng: np.random.Generator) -> Iterator[Comparison]:
    a = rng.standard_normal((48, 48), np.float32)
    a = a + a.T
    w, v = (part.astype(np.float64) for part in run(jnp.linalg.eigh, a))
    yield Comparison("eigenvalues", w, np.linalg.eigvalsh(a.astype(np.float64)), 5e-3)
    # Eigenvectors have no fixed sign, so they are judged by what they rebuild.
    yield Comparison("matrix rebuilt from eigh", (v * w) @ v.T, a, 5e-3)


_CHECKS = {
    "nonzero": _nonzero,
    "gather": _gather,
    "reductions": _reductions,
    "gradient": _gradient,
    "decomposition": _decomposition,
}
