"""Finite differences with error bars, for a function of one real variable at 0.

No single step suits every function: `exp` near 1e-6 needs steps far above its input's scale, and
`sin` near 1e6 steps far below it. So steps double over a wide range, and the slope is read where
the estimates level off.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

# For a step h and each of several functions f: f(h) - f(-h), the rounding error of f there,
# f(h) + f(-h) - 2 f(0), and the rounding error of just those terms of f that moved.
Difference = Callable[[float], tuple[np.ndarray, ...]]

# An estimate with a smaller relative error than this is told apart from noise.
_RESOLVED = 0.1


class Estimate(NamedTuple):
    slope: float
    error: float


def quick(difference: Difference, scale: float, eps: float) -> list[Estimate]:
    """One estimate for each function, at the step that suits most. Its error is rounding alone."""
    step = _power_of_two(scale * eps**0.2 / 4)
    slopes, noise = _extrapolated(difference, np.array([step, 2 * step]))
    return list(map(Estimate, slopes[0], noise[0]))


def careful(difference: Difference, scale: float, reach: float, eps: float) -> list[list[Estimate]]:
    """For each function, the slopes that its values support, the best first.

    Args:
        difference: The functions.
        scale: The size of the variable. Steps start near its rounding error.
        reach: The largest step that may help.
        eps: The variable's precision.
    """
    first = _power_of_two(scale * (eps if eps > 1e-8 else eps**0.75))
    last = min(max(reach, scale), scale * 2.0**64) / 2
    steps = first * 2.0 ** np.arange(max(5, 1 + int(math.log2(last / first))))
    slopes, noise = _extrapolated(difference, steps)
    return [
        _supported(steps[:-1], column, bars, scale)
        for column, bars in zip(slopes.T, noise.T, strict=True)
    ]


def _power_of_two(x: float) -> float:
    """Adding such a step to the variable does not round."""
    return 2.0 ** math.floor(math.log2(x))


def _extrapolated(difference: Difference, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fourth-order slopes from each step and its double, and their rounding errors."""
    changes, roundings, *_ = map(np.array, zip(*map(difference, steps), strict=True))
    central, noise = changes / (2 * steps[:, None]), roundings / steps[:, None]
    return (4 * central[:-1] - central[1:]) / 3, noise[:-1]


def _supported(
    steps: np.ndarray, slopes: np.ndarray, noise: np.ndarray, scale: float
) -> list[Estimate]:
    n = len(list(itertools.takewhile(np.isfinite, slopes + noise)))
    if n < 3:
        return []
    # Whatever scatter smaller steps showed in f is present at the larger ones too.
    scatter = np.maximum.accumulate(np.abs(np.diff(slopes[:n])) * steps[: n - 1])
    steps, slopes = steps[: n - 1], slopes[: n - 1]
    errors = noise[: n - 1] + 2 * scatter / steps
    errors[0] = np.inf  # One comparison can agree by luck.
    near = (steps <= scale / 4) | (np.arange(n - 1) < 2)

    def best(indices: np.ndarray) -> Estimate:
        k = indices[np.argmin(errors[indices])]
        return Estimate(slopes[k], errors[k])

    # A plateau among the far steps may be an asymptote, so it counts only if it is the first.
    plateaus = list(_runs(errors < _RESOLVED * np.abs(slopes)))
    for run in plateaus:
        # Longer steps may cross kinks, and then drift from what shorter ones have shown.
        drift = np.abs(slopes[run, None] - slopes[run]) - errors[run]
        errors[run] = np.maximum(errors[run], np.tril(drift).max(axis=1))
    found = [best(run) for i, run in enumerate(plateaus) if i == 0 or near[run[0]]]
    # Before any plateau, the function is flat or lost in noise. Only a kink contradicts that.
    before = np.flatnonzero(near[: plateaus[0][0] if plateaus else None])
    flat = best(before)
    if not found or abs(flat.slope - found[0].slope) > 8 * (flat.error + found[0].error):
        found.append(Estimate(flat.slope, 2 * flat.error))
    return sorted(found, key=lambda e: e.error / abs(e.slope) if e.slope else np.inf)


def _runs(flags: np.ndarray) -> Iterator[np.ndarray]:
    """The indices of each run of true values."""
    for flag, indices in itertools.groupby(range(len(flags)), key=flags.__getitem__):
        if flag:
            yield np.array(list(indices))
