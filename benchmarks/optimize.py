"""Compares `jd.optimize` with SciPy, Optimistix and `optax.lbfgs`.

pip install ".[benchmarks]" && python benchmarks/optimize.py [problems] [starts] [iteration]
"""

import argparse
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import scipy.optimize
from mgh import PROBLEMS
from timing import interleaved, machine, print_header, print_row, ratio

import jaxdiff as jd

GTOL, MAX_STEPS = 1e-8, 2000


def with_minimize(optimizer):
    """`minimize` runs with its default test, which has no tolerance to set."""

    def solver(loss, gtol=None):
        def solve(x):
            result = jd.optimize.minimize(loss, x, optimizer=optimizer, max_steps=MAX_STEPS)
            return result.params, result.evaluations, result.success

        return solve

    return solver


def with_scipy(loss, gtol=GTOL):
    both = jax.jit(jax.value_and_grad(loss))

    def solve(x):
        with warnings.catch_warnings(action="ignore"):
            result = scipy.optimize.minimize(
                lambda y: jax.tree.map(lambda a: np.asarray(a, float), both(y.astype(x.dtype))),
                np.asarray(x, float),
                jac=True,
                method="BFGS",
                options={"gtol": gtol or 1e-5, "maxiter": MAX_STEPS},
            )
        return result.x, result.nfev, result.success

    return solve


def with_optimistix(loss, gtol=GTOL):
    """Optimistix stops on the size of its steps, and each of its steps is one evaluation."""
    solver = optimistix.BFGS(rtol=1e-10 if gtol else 1e-6, atol=1e-10 if gtol else 1e-6)

    def fun(x, _):
        return loss(x)

    def solve(x):
        result = optimistix.minimise(fun, solver, x, max_steps=10 * MAX_STEPS, throw=False)
        success = result.result == optimistix.RESULTS.successful
        return result.value, result.stats["num_steps"], success

    return solve


SOLVERS = {
    "jaxdiff ssbfgs (default)": with_minimize(None),
    "jaxdiff bfgs": with_minimize(jd.optimize.bfgs("bfgs")),
    "jaxdiff ssbroyden": with_minimize(jd.optimize.bfgs("ssbroyden")),
    "SciPy BFGS": with_scipy,
    "Optimistix BFGS": with_optimistix,
    "optax.lbfgs, in minimize": with_minimize(optax.lbfgs()),
}


def is_local_minimum(loss, x):
    """By the dense Hessian: it is positive definite, and Newton's step is negligible."""
    gradient, hessian = jax.grad(loss)(x), jax.hessian(loss)(x)
    scale = np.abs(np.diag(hessian)) ** -0.5
    scaled = scale[:, None] * np.asarray(hessian) * scale
    if not np.isfinite(scaled).all() or np.linalg.eigvalsh(scaled)[0] < 1e-12:
        return False
    return np.linalg.norm(np.linalg.solve(scaled, scale * gradient)) < 1e-5 * np.linalg.norm(
        x / scale
    )


def problems():
    """A run is solved at a published minimum, to 1e-5 or below 1e-10, or at another local one."""
    runs = {name: {} for name in SOLVERS}
    false = {name: [] for name in SOLVERS}
    unclaimed = {name: [] for name in SOLVERS}
    for problem in PROBLEMS:
        for name, solver in SOLVERS.items():
            solve = solver(problem.loss)
            for factor in (1, 10):
                x, evaluations, success = solve(jnp.asarray(factor * problem.start))
                value, run = problem.loss(x), f"{problem.name} ×{factor}"
                solved = any(abs(value - m) <= max(1e-5 * m, 1e-10) for m in problem.minima)
                with np.errstate(all="ignore"):
                    solved = solved or is_local_minimum(problem.loss, jnp.asarray(x))
                runs[name][run] = int(evaluations) if solved else None
                if solved != bool(success):
                    (unclaimed if solved else false)[name].append(run)
        jax.clear_caches()
    costs = "Evaluations ÷ SciPy's: total", "median"
    print_header("Solver", "Solved", *costs, "Not solved", "False successes", "False failures")
    reference = runs["SciPy BFGS"]
    for name, counts in runs.items():
        failed = [run for run, count in counts.items() if count is None]
        shared = [run for run in counts if counts[run] and reference[run]]
        cost = sum(counts[run] for run in shared) / sum(reference[run] for run in shared)
        median = np.median([counts[run] / reference[run] for run in shared])
        solved = f"{len(counts) - len(failed)} of {len(counts)}"
        lists = map(", ".join, (failed, false[name], unclaimed[name]))
        print_row([name, solved, f"{cost:.2f}", f"{median:.2f}", *lists])


def starts():
    """A start is solved if it ends within 1e-3 of the minimum. JAX solvers run under `vmap`."""
    rng = np.random.default_rng(0)
    slopes = jnp.arange(1.0, 6)
    cases = [
        (PROBLEMS[0].loss, rng.uniform(-5, 5, (100, 2)).astype("f4"), 1),
        (lambda x: slopes @ x - jnp.log(x).sum(), 10 ** rng.uniform(-2, 2, (100, 5)), 1 / slopes),
    ]
    print_header("Solver", "Rosenbrock, float32", "Log barrier")
    for name, solver in SOLVERS.items():
        cells = []
        for loss, points, minimum in cases:
            minimum = np.asarray(minimum)
            with jax.enable_x64(points.dtype == float):
                solve = solver(loss, gtol=None)
                if solver is with_scipy:
                    ends = np.array([solve(x)[0] for x in points])
                else:
                    ends = np.asarray(jax.vmap(solve)(jnp.asarray(points))[0])
            cells.append(f"{(np.abs(ends - minimum).max(1) < 1e-3).sum()} of 100")
        print_row([name, *cells])


def iteration(steps=20):
    """The loss's own cost is linear in n.

    An Optimistix step is one evaluation, accepted or not. SciPy takes two steps, with its set-up.
    """
    print_header("n", "Read and write H, ms", "jaxdiff ×", "Optimistix ×", "SciPy ×")
    for n in (1000, 3000):
        weights = jnp.logspace(-3, 0, n)
        x = jnp.ones(n) / n

        def loss(x, _=None, weights=weights):
            return weights @ (x**2 + x**4)

        @functools.partial(jax.jit, static_argnums=1)
        def rewrite(x, steps):
            start = x[:, None] * x[None]
            return jax.lax.fori_loop(0, steps, lambda i, h: h * 0.999 + 1, start)

        solver = optimistix.BFGS(rtol=0, atol=0)
        runs = {
            "memory": lambda k, x=x: rewrite(x, k),
            "ours": lambda k, x=x: jd.optimize.minimize(loss, x, gtol=0, max_steps=k),
            "optimistix": lambda k, x=x, solver=solver: optimistix.minimise(
                loss, solver, x, max_steps=k, throw=False
            ),
        }
        assert runs["ours"](2 * steps).steps == 2 * steps
        calls = {
            f"{name} {k}": lambda run=run, k=k: jax.block_until_ready(run(k))
            for name, run in runs.items()
            for k in (steps, 2 * steps)
        }
        times = interleaved(calls, seconds=6)
        # The difference of two run lengths leaves out allocation and set-up.
        each = {
            name: (times[f"{name} {2 * steps}"] - times[f"{name} {steps}"]) / steps for name in runs
        }
        memory = np.median(each["memory"])
        both = jax.jit(jax.value_and_grad(loss))
        options = {"jac": True, "method": "BFGS", "options": {"gtol": 0, "maxiter": 2}}
        call = functools.partial(scipy.optimize.minimize, both, np.asarray(x), **options)
        in_scipy = np.median(interleaved({"scipy": call}, seconds=0)["scipy"]) / 2
        ratios = [f"{ratio(each[name], each['memory']):.1f}" for name in ("ours", "optimistix")]
        print_row([f"{n:,}", f"{memory * 1e3:.2f}", *ratios, f"{in_scipy / memory:.0f}"])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (problems, starts, iteration)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {list(parts)}; all by default")
    chosen = parser.parse_args().parts or parts
    if unknown := set(chosen) - set(parts):
        parser.error(f"unknown parts {sorted(unknown)}: choose from {list(parts)}")
    jax.config.update("jax_enable_x64", True)
    print(f"{machine()}; SciPy {scipy.__version__}, Optimistix {optimistix.__version__}")
    for name in chosen:
        parts[name]()
