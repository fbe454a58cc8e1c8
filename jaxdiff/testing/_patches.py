"""Finds a narrow branch that has the function's value but not its slope, as a guard for 0/0 has.

The shortest steps stay inside such a patch and bear out its slope. Longer ones show a smooth
function that passes through the point with another. A kink close by would leave a bend or an offset
in that function, and a smooth feature would not end abruptly.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# For a step h: f(h) - f(-h), the rounding error of f, and f(h) + f(-h) - 2 f(0).
Sides = Callable[[float], tuple[float, float, float]]

_STEP = 2.0**-9  # A branch that reaches this far is taken to be meant.
_MULTIPLES = np.array([1.0, 2, 4])


class Patch(NamedTuple):
    slope: float  # Of the function around it.
    width: float


def may_be_patched(sides: Sides, scale: float, claim: float, rtol: float) -> bool:
    """Whether a step that would leave any patch gives another slope than `claim`."""
    step = _first_step(scale)
    change, rounding, _ = sides(step)
    slope = change / (2 * step)
    return abs(slope - claim) > max(rtol, 1e-3) * max(abs(slope), abs(claim)) + 8 * rounding / step


def find_patch(sides: Sides, scale: float, claim: float) -> Patch | None:
    """The patch whose slope is `claim`, if there is one."""
    steps = _first_step(scale) * _MULTIPLES
    changes, _, bends = np.array([sides(step) for step in steps]).T
    slope, kink = _limit(changes / (2 * steps), 2), _limit(bends / steps, 1)
    gap = abs(slope - claim)
    if not max(abs(kink), abs(changes[0] / (2 * steps[0]) - slope)) < gap / 20:
        return None

    # Halve the step until two in a row lie inside.
    steps, slopes, inside = list(steps[::-1]), list((changes / (2 * steps))[::-1]), 0
    while inside < 2:
        steps.append(steps[-1] / 2)
        change, rounding, _ = sides(steps[-1])
        slopes.append(change / (2 * steps[-1]))
        noise = rounding / steps[-1]
        if noise > gap / 4 or len(steps) > 80:
            return None
        inside = inside + 1 if abs(slopes[-1] - claim) <= gap * 1e-4 + noise else 0

    width, outside = steps[-2], np.array(slopes[:-3])
    abrupt = not abs(outside[-1] - claim) < gap / 4
    through = np.abs(outside - slope) * steps[:-3] <= gap * width / 50
    # Beside a guard the formula often cancels, and its noise can drown an offset.
    cancels = not np.abs(outside - claim).max() < 100 * gap
    level = abs(outside[-1] - outside[-2]) < gap / 1000
    found = abrupt and (level or cancels or (through[1:] & through[:-1]).any())
    return Patch(slope, width) if found else None


def _first_step(scale: float) -> float:
    return _STEP * 2.0 ** np.floor(np.log2(max(1, scale)))


def _limit(values: np.ndarray, order: int) -> float:
    """The constant a in a + b / h + c h^order."""
    return np.linalg.solve(_MULTIPLES[:, None] ** [0, -1, order], values)[0]
