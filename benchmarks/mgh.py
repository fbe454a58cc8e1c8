"""Least-squares test problems, as residuals and a standard start.

From J. J. Moré, B. S. Garbow and K. E. Hillstrom, "Testing unconstrained optimization software",
ACM Transactions on Mathematical Software 7 (1981), 17-41. `minima` are the published values of the
sum of squares at the global and the known local minima, to six digits. These are all 35, in the
paper's order.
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


def table(text):
    return jnp.array([float(word) for word in text.split()])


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


@problem([0.3, 0.4], 124.362)
def jennrich_sampson(x):
    i = count(10)
    return [2 + 2 * i - jnp.exp(i * x[0]) - jnp.exp(i * x[1])]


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


@problem([0.02, 4000, 250], 87.9458)
def meyer(x):
    y = table("""
        34780 28610 23650 19630 16370 13720 11540 9744 8261 7030 6005 5147 4427 3820 3307 2872
    """)
    return [x[0] * jnp.exp(x[1] / (45 + 5 * count(16) + x[2])) - y]


@problem([5, 2.5, 0.15])
def gulf(x):
    t = count(99) / 100
    y = 25 + (-50 * jnp.log(t)) ** (2 / 3)
    return [jnp.exp(-(jnp.abs(y - x[1]) ** x[2]) / x[0]) - t]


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


@problem([0.5, 1.5, -1, 0.01, 0.02], 5.46489e-5)
def osborne_1(x):
    y = table("""
        844 908 932 936 925 908 881 850 818 784 751 718 685 658 628 603 580 558 538 522 506 490 478
        467 457 448 438 431 424 420 414 411 406
    """)
    t = 10 * (count(33) - 1)
    return [y / 1000 - x[0] - x[1] * jnp.exp(-t * x[3]) - x[2] * jnp.exp(-t * x[4])]


@problem([1, 2, 1, 1, 1, 1], 0, 5.65565e-3)
def biggs_exp6(x):
    t = count(13) / 10
    y = jnp.exp(-t) - 5 * jnp.exp(-10 * t) + 3 * jnp.exp(-4 * t)
    return [x[2] * jnp.exp(-t * x[0]) - x[3] * jnp.exp(-t * x[1]) + x[5] * jnp.exp(-t * x[4]) - y]


@problem([1.3, 0.65, 0.65, 0.7, 0.6, 3, 5, 7, 2, 4.5, 5.5], 4.01377e-2)
def osborne_2(x):
    y = table("""
        1366 1191 1112 1013 991 885 831 847 786 725 746 679 608 655 616 606 602 626 651 724 649 649
        694 644 624 661 612 558 533 495 500 423 395 375 372 391 396 405 428 429 523 562 607 653 672
        708 633 668 645 632 591 559 597 625 739 710 729 720 636 581 428 292 162 98 54
    """)
    t = (count(65) - 1) / 10
    peaks = x[1:4] @ jnp.exp(-x[5:8, None] * (t[None] - x[8:, None]) ** 2)
    return [y / 1000 - x[0] * jnp.exp(-t * x[4]) - peaks]


@problem([0] * 9, 1.39976e-6)
def watson(x):
    powers = jnp.vander(count(29) / 29, 9, increasing=True)
    slopes = powers[:, :-1] @ (count(8) * x[1:])
    return slopes - (powers @ x) ** 2 - 1, x[0], x[1] - x[0] ** 2 - 1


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


@problem([0.1] * 10)
def trigonometric(x):
    return [10 - jnp.cos(x).sum() + count(10) * (1 - jnp.cos(x)) - jnp.sin(x)]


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


@problem([-1] * 10)
def broyden_banded(x):
    band = jnp.tri(10, k=1) - jnp.tri(10, k=-6) - jnp.eye(10)
    return [x * (2 + 5 * x**2) + 1 - band @ (x * (1 + x))]


@problem([1] * 10, 10)
def linear_full_rank(x):
    return [jnp.pad(x, (0, 10)) - x.sum() / 10 - 1]


@problem([1] * 10, 20 * 19 / (2 * 41))
def linear_rank_1(x):
    return [count(20) * (count(10) @ x) - 1]


@problem([1] * 10, (20**2 + 3 * 20 - 6) / (2 * 37))
def linear_rank_1_with_zeros(x):
    return [jnp.pad(count(18), 1) * (count(10)[1:-1] @ x[1:-1]) - 1]


@problem(np.arange(1, 9) / 9, 3.51687e-3)
def chebyquad(x):
    chebyshev = [jnp.ones(8), 2 * x - 1]
    for _ in range(7):
        chebyshev.append(2 * chebyshev[1] * chebyshev[-1] - chebyshev[-2])
    return [chebyshev[i].mean() + (0 if i % 2 else 1 / (i**2 - 1)) for i in range(1, 9)]
