"""Times the value and gradient of norms and masked reductions beside their unsafe forms.

    python benchmarks/ops.py [--sizes 14 20 24] [--only TEXT] [--seconds 2]
                             [--loss linear|squares] [--zero-row]

Each op is timed under `jit(value_and_grad(...))` of `sum(w * op(x))`, or with `--loss squares` of
`sum(abs(op(x) - w)²)`. Prints Markdown tables.
"""

import argparse
import dataclasses
import functools
import os
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import interleaved, machine, print_header, print_row, ratio

import jaxdiff as jd

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # Or PyTorch's idle threads spin on JAX's time.
try:
    import torch
except ImportError:
    torch = None

Op = Callable[[Any, Any], Any]  # (x, mask) -> result


@dataclasses.dataclass
class Case:
    name: str
    dtype: str
    axis: int | None
    ours: Op
    plain: Op
    optax: Op | None = None
    torch: Op | None = None


def normalize_case(p: float, dtype: str, axis: int | None) -> Case:
    def plain(x: Any, _: Any) -> Any:
        if p == np.inf:
            return x / jnp.max(jnp.abs(x))
        return x / jnp.linalg.norm(x, axis=axis, keepdims=True)

    return Case(
        "normalize, max-abs" if p == np.inf else "normalize, 2-norm",
        dtype,
        axis,
        lambda x, _: jd.normalize(x, p, axis=axis),
        plain,
        lambda x, _: x / optax.safe_norm(x, 1e-12, p, axis, keepdims=True),
        lambda x, _: torch.nn.functional.normalize(x, p, dim=-1),
    )


def masked_case(name: str, axis: int | None) -> Case:
    if name in ("logsumexp", "softmax", "log_softmax"):
        unsafe = getattr(jax.nn, name)
    elif name in ("max", "min"):
        unsafe = functools.partial(
            getattr(jnp, name), initial=np.inf * (1 if name == "min" else -1)
        )
    else:
        unsafe = getattr(jnp, name)
    in_torch = {
        "sum": lambda x, m: (x * m).sum(-1),
        "mean": lambda x, m: (x * m).sum(-1) / m.sum(-1),
        "max": lambda x, m: x.masked_fill(~m, -np.inf).amax(-1),
        "logsumexp": lambda x, m: x.masked_fill(~m, -np.inf).logsumexp(-1),
        "softmax": lambda x, m: x.masked_fill(~m, -np.inf).softmax(-1),
    }

    def finite(y: Any, mask: Any) -> Any:
        return jnp.where(mask, y, 0) if name == "log_softmax" else y

    return Case(
        f"masked.{name}",
        "float32",
        axis,
        lambda x, m: finite(getattr(jd.masked, name)(x, m, -1), m),
        lambda x, m: finite(unsafe(x, axis=-1, where=m), m),
        torch=in_torch.get(name),
    )


DTYPES = ("float32", "float64", "complex128")
MASKED = ("sum", "mean", "var", "std", "max", "min", "logsumexp", "softmax", "log_softmax")
CASES = [
    *(normalize_case(np.inf, dtype, None) for dtype in DTYPES),
    *(normalize_case(2, dtype, axis) for axis in (None, -1) for dtype in DTYPES),
    *(masked_case(name, axis) for name in MASKED for axis in (None, -1)),
]


def draw(rng: np.random.Generator, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    x = rng.normal(size=shape)
    return np.asarray(x + 1j * rng.normal(size=shape) if "complex" in dtype else x, dtype)


LOSSES = {
    "linear": lambda y, w: (y * w).sum().real,
    "squares": lambda y, w: ((y - w) * (y - w).conj()).real.sum(),
}


def compile_step(op: Op, loss: Op, *args: jax.Array) -> tuple[Any, float]:
    start = time.perf_counter()
    step = jax.jit(jax.value_and_grad(lambda x, mask, w: loss(op(x, mask), w)))
    return step.lower(*args).compile(), time.perf_counter() - start


def torch_step(op: Op, loss: Op, *arrays: np.ndarray) -> Callable[[], object]:
    on_gpu = jax.default_backend() == "gpu"
    x, mask, w = (torch.tensor(a, device="cuda" if on_gpu else "cpu") for a in arrays)
    x.requires_grad_()

    def step() -> None:
        torch.autograd.grad(loss(op(x, mask), w), x)
        if on_gpu:
            torch.cuda.synchronize()

    return step


def run(case: Case, log_size: int, options: argparse.Namespace) -> None:
    loss = LOSSES[options.loss]
    rng = np.random.default_rng(0)
    shape = (2**log_size,) if case.axis is None else (2 ** (log_size - 10), 1024)
    x, mask = draw(rng, shape, case.dtype), rng.uniform(size=shape) < 0.7
    if options.zero_row:
        x.flat[:1024] = 0
    host = x, mask, draw(rng, jax.eval_shape(case.plain, x, mask).shape, case.dtype)
    args = jd.to_device(host)

    ops = {"ours": case.ours, "plain": case.plain, "optax": case.optax}
    if "max-abs" in case.name:
        ops["2-norm"] = normalize_case(2, case.dtype, None).plain
    built = {name: compile_step(op, loss, *args) for name, op in ops.items() if op}
    steps = {name: step for name, (step, _) in built.items()}
    for ours, plain in zip(steps["ours"](*args), steps["plain"](*args), strict=True):
        valid = np.isfinite(plain)  # A zero row is NaN in the unsafe forms.
        ours, plain = np.asarray(ours)[valid], np.asarray(plain)[valid]
        np.testing.assert_allclose(ours, plain, atol=2e-3 * np.abs(plain).max(initial=0))

    steps["copy"] = jax.jit(lambda x, mask, w: -x)
    calls = {name: lambda s=s: jax.block_until_ready(s(*args)) for name, s in steps.items()}
    if torch and case.torch and (jax.default_backend() == "cpu" or torch.cuda.is_available()):
        calls["torch"] = torch_step(case.torch, loss, *host)
    times = interleaved(calls, options.seconds)

    def relative(name: str) -> str:
        return f"{ratio(times[name], times['ours']):.2f}" if name in times else ""

    pair = built["ours"], built["plain"]
    print_row(
        [
            case.name + ("" if case.axis is None else ", rows"),
            case.dtype,
            f"{np.median(times['ours']) * 1e3:.3g}",
            *map(relative, ("plain", "2-norm", "optax", "torch", "copy")),
            " / ".join(f"{elapsed:.2f}" for _, elapsed in pair),
            " / ".join(f"{s.memory_analysis().temp_size_in_bytes / 1024:,.1f}" for s, _ in pair),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[14, 20, 24], help="log2 entries")
    parser.add_argument("--only", default="", help="run the cases whose name holds this text")
    parser.add_argument("--seconds", type=float, default=2, help="timing budget for each case")
    parser.add_argument("--loss", choices=LOSSES, default="linear")
    parser.add_argument("--zero-row", action="store_true", help="force the careful routes")
    options = parser.parse_args()
    if min(options.sizes) < 10:
        parser.error("a row has 2^10 entries, so sizes start at 10")
    jax.config.update("jax_enable_x64", True)
    print(machine() + (f", PyTorch {torch.__version__}" if torch else ""))
    print("Columns marked × are that contender's time over jaxdiff's: above 1, jaxdiff is faster.")
    print("`copy` reads and writes x once. Pairs are jaxdiff / jax.numpy.")
    for log_size in options.sizes:
        print_header(
            f"2^{log_size} entries",
            *("dtype", "ms", "jax.numpy ×", "plain 2-norm ×", "optax ×", "PyTorch ×", "copy ×"),
            *("compile, s", "temporary, KiB"),
        )
        for case in CASES:
            if options.only in case.name:
                run(case, log_size, options)


if __name__ == "__main__":
    main()
