"""Least-squares test problems, as residuals and a standard start.

From J. J. Moré, B. S. Garbow and K. E. Hillstrom, "Testing unconstrained optimization software",
ACM Transactions on Mathematical Software 7 (1981), 17-41. `minima` are the published values of the
sum of squares at the global and the known local minima, to six digits.

These are 24 of the 35. Left out are Jennrich-Sampson, Meyer, Gulf, both Osborne problems, Watson,
the trigonometric function, Broyden banded, both rank-1 linear problems, and Chebyquad.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Problem(NamedTuple):
    name: str
    loss: Callable[[jax.Array], jax.Array]
    start: np.ndarray
    minima: tuple[float, ...]


PROBLEMS: list[Problem] = []


def problem(start, *minima):
    def register(residuals):
        def loss(x):
            return jnp.sum(jnp.hstack(residuals(x)) ** 2)

        PROBLEMS.append(Problem(residuals.__name__, loss, np.array(start, float), minima or (0,)))

    return register


def count(n):
    return jnp.arange(1.0, n + 1)


@problem([-1.2, 1])
def rosenbrock(x):
    return 10 * (x[1] - x[0] ** 2), 1 - x[0]


@problem([0.5, -2], 0, 48.9842)
def freudenstein_roth(x):
    a, b = x
    return a - 13 + ((5 - b) * b - 2) * b, a - 29 + ((b + 1) * b - 14) * b


@problem([0, 1])
def powell_badly_scaled(x):
    return 1e4 * x[0] * x[1] - 1, jnp.exp(-x).sum() - 1.0001


@problem([1, 1])
def brown_badly_scaled(x):
    return x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2


@problem([1, 1])
def beale(x):
    return [y - x[0] * (1 - x[1] ** i) for i, y in enumerate([1.5, 2.25, 2.625], 1)]


@problem([-1, 0, 0])
def helical_valley(x):
    turns = jnp.arctan(x[1] / x[0]) / (2 * np.pi) + jnp.where(x[0] < 0, 0.5, 0)
    return 10 * (x[2] - 10 * turns), 10 * (jnp.hypot(x[0], x[1]) - 1), x[2]


@problem([1, 1, 1], 8.21487e-3, 17.4286)
def bard(x):
    y = jnp.array([14, 18, 22, 25, 29, 32, 35, 39, 37, 58, 73, 96, 134, 210, 439.0]) / 100
    u = count(15)
    return [y - x[0] - u / ((16 - u) * x[1] + jnp.minimum(u, 16 - u) * x[2])]


@problem([0.4, 1, 0], 1.12793e-8)
def gaussian(x):
    half = [9, 44, 175, 540, 1295, 2420, 3521]
    y = jnp.array([*half, 3989.0, *half[::-1]]) / 1e4
    return [x[0] * jnp.exp(-x[1] * ((8 - count(15)) / 2 - x[2]) ** 2 / 2) - y]


@problem([0, 10, 20])
def box_3d(x):
    t = count(10) / 10
    return [jnp.exp(-t * x[0]) - jnp.exp(-t * x[1]) - x[2] * (jnp.exp(-t) - jnp.exp(-10 * t))]


def powell_blocks(x):
    a, b, c, d = x.reshape(-1, 4).T
    return a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2


@problem([3, -1, 0, 1])
def powell_singular(x):
    return powell_blocks(x)


@problem([-3, -1, -3, -1])
def wood(x):
    a, b, c, d = x
    valleys = 10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c
    return *valleys, 10**0.5 * (b + d - 2), (b - d) / 10**0.5


@problem([0.25, 0.39, 0.415, 0.39], 3.07505e-4, 1.02734e-3)
def kowalik_osborne(x):
    y = jnp.array([1957, 1947, 1735, 1600, 844, 627, 456, 342, 323, 235, 246.0]) / 1e4
    u = jnp.array([4, 2, 1, 0.5, 0.25, 0.167, 0.125, 0.1, 0.0833, 0.0714, 0.0625])
    return [y - x[0] * (u**2 + u * x[1]) / (u**2 + u * x[2] + x[3])]


@problem([25, 5, -5, -1], 85822.2)
def brown_dennis(x):
    t = count(20) / 5
    return [(x[0] + t * x[1] - jnp.exp(t)) ** 2 + (x[2] + x[3] * jnp.sin(t) - jnp.cos(t)) ** 2]


@problem([1, 2, 1, 1, 1, 1], 0, 5.65565e-3)
def biggs_exp6(x):
    t = count(13) / 10
    y = jnp.exp(-t) - 5 * jnp.exp(-10 * t) + 3 * jnp.exp(-4 * t)
    return [x[2] * jnp.exp(-t * x[0]) - x[3] * jnp.exp(-t * x[1]) + x[5] * jnp.exp(-t * x[4]) - y]


@problem([-1.2, 1] * 5)
def extended_rosenbrock(x):
    return 10 * (x[1::2] - x[::2] ** 2), 1 - x[::2]


@problem([3, -1, 0, 1] * 3)
def extended_powell(x):
    return powell_blocks(x)


@problem(np.arange(1, 11), 7.08765e-5)
def penalty_1(x):
    return 1e-5**0.5 * (x - 1), x @ x - 0.25


@problem([0.5] * 10, 2.93660e-4)
def penalty_2(x):
    i, e = count(10), jnp.exp(x / 10)
    pairs = e[1:] + e[:-1] - jnp.exp(i[1:] / 10) - jnp.exp(i[:-1] / 10)
    return x[0] - 0.2, 1e-5**0.5 * pairs, 1e-5**0.5 * (e[1:] - np.exp(-0.1)), i[::-1] @ x**2 - 1


@problem(1 - np.arange(1, 11) / 10)
def variably_dimensioned(x):
    total = count(10) @ (x - 1)
    return x - 1, total, total**2


@problem([0.5] * 10, 0, 1)
def brown_almost_linear(x):
    return x[:-1] + x.sum() - 11, x.prod() - 1


GRID = np.arange(1, 11) / 11


@problem(GRID * (GRID - 1))
def discrete_boundary_value(x):
    padded = jnp.pad(x, 1)
    return [2 * x - padded[:-2] - padded[2:] + (x + count(10) / 11 + 1) ** 3 / (2 * 11**2)]


@problem(GRID * (GRID - 1))
def discrete_integral_equation(x):
    t = count(10) / 11
    kernel = jnp.minimum(t[:, None], t[None]) * (1 - jnp.maximum(t[:, None], t[None]))
    return [x + kernel @ (x + t + 1) ** 3 / 22]


@problem([-1] * 10)
def broyden_tridiagonal(x):
    padded = jnp.pad(x, 1)
    return [(3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1]


@problem([1] * 10, 10)
def linear_full_rank(x):
    return [jnp.pad(x, (0, 10)) - x.sum() / 10 - 1]
