"""Derivatives by finite differences in mpmath, taken beside the singular point and never at it."""

import functools
import itertools

import numpy as np
from mpmath import mp

from .twins import exactly, precise

OFFSET = 1e-24  # From the point. A Hessian that converges as its square root keeps 12 digits.
STEP = 1e-40  # Far below the offset, so that no difference straddles the singularity.
DIGITS = 320  # A second difference cancels 80, and a formula up to 24 for each order that vanishes.


def derivatives(case, point, order, seed=0, sign=1):
    """The value and the derivatives up to `order`, as limits along a random direction."""
    rng, n = np.random.default_rng(seed), point.size
    direction = case.inward(sign * rng.choice([-1, 1], n) * rng.uniform(0.5, 1, n))
    with exactly(DIGITS):
        base, h = precise(point) + precise(OFFSET * direction), mp.mpf(STEP)

        @functools.cache
        def f(*steps):
            return case.flat(base + np.array([h * steps.count(i) for i in range(n)]))

        def difference(axes, steps=()):
            if not axes:
                return f(*sorted(steps))
            return (difference(axes[1:], (*steps, axes[0])) - difference(axes[1:], steps)) / h

        return [
            np.reshape(
                [float(difference(i)) for i in itertools.product(range(n), repeat=k)], [n] * k
            )
            for k in range(order + 1)
        ]


@functools.cache
def expected(case):
    return derivatives(case, case.point, case.order)
