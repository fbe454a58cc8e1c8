"""Side-by-side timing, shared by the benchmarks."""

import os
import platform
import random
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import jax
import numpy as np


def interleaved(
    calls: Mapping[str, Callable[[], object]], seconds: float, repeat: int = 1
) -> dict[str, np.ndarray]:
    """Seconds for one call of each, round by round, in a new random order every round.

    The rounds of two contenders are close in time, so their ratios cancel a machine's drift.
    """
    for call in calls.values():
        call()
    times: dict[str, list[float]] = {name: [] for name in calls}
    order, shuffler = list(calls), random.Random(0)
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(times[order[0]]) < 7:
        shuffler.shuffle(order)
        for name in order:
            start = time.perf_counter()
            for _ in range(repeat):
                calls[name]()
            times[name].append((time.perf_counter() - start) / repeat)
    return {name: np.array(values) for name, values in times.items()}


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> float:
    return float(np.median(numerator / denominator))


def machine() -> str:
    device = jax.devices()[0]
    name = device.device_kind
    if device.platform == "cpu":
        info = Path("/proc/cpuinfo")
        lines = info.read_text().splitlines() if info.exists() else []
        models = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
        name = f"{models[0] if models else platform.processor()}, {os.cpu_count()} cores"
    return f"{name}; JAX {jax.__version__}, Python {platform.python_version()}"


def print_header(*columns: str) -> None:
    print()
    print_row(columns)
    print("|" + "---|" * len(columns))


def print_row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
