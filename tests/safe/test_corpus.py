"""Textbook formulas at their singular points, and random compositions of them, against mpmath."""

import jax
import numpy as np
import pytest

import jaxdiff as jd
from benchmarks.singular import CASES
from benchmarks.singular.compositions import JOINS, composition, feeders
from benchmarks.singular.oracle import derivatives, expected
from benchmarks.singular.verdicts import NON_FINITE, RIGHT, TOLERANCE, computed, defaults, verdict

# These may be non-finite, but never wrong. Three have an array for an exponent. In the
# compositions, a further singularity meets a tie or a kink.
MAY_BE_NON_FINITE = {
    "composition 32:",
    "composition 39:",
    "composition 44:",
    "polyharmonic_spline",
    "arrhenius_at_absolute_zero",
    "hill_response_at_no_dose",
}

QUICK = {"box_cox", "matern_3_2", "log_cosh", "ordered_probit", "von_neumann_entropy", 0, 5}
EVERY = [
    pytest.param(key, marks=() if key in QUICK else pytest.mark.slow)
    for key in (*CASES, *range(18), 32, 39, 44)
]


def case_of(key):
    return CASES[key] if key in CASES else composition(key)


def repaired(fun):
    """The formula's own products get all their digits. Any that `safe` adds must ask for them."""

    def precise(*args):
        with jax.default_matmul_precision("highest"):
            return fun(*args)

    return jd.safe(precise)


def in_turns():
    """The dtypes take turns. `benchmarks/limits.py` runs every case in either."""
    for i, case in enumerate(EVERY):
        dtype = ("float64", "float32")[(i + i // len(JOINS)) % 2]
        yield pytest.param(dtype, *case.values, marks=case.marks)


# Sorted, since each change of dtype empties JAX's caches.
@pytest.mark.parametrize(("dtype", "key"), sorted(in_turns(), key=lambda case: case.values[0]))
@pytest.mark.heavy
def test_safe_gives_the_derivatives(key, dtype):
    case = case_of(key)
    results = computed(case, case.point, repaired, dtype)
    is_excused = any(name in case.name for name in MAY_BE_NON_FINITE)
    for order, (got, want) in enumerate(zip(results, expected(case), strict=True)):
        excused = (order > 0 and is_excused) or (order == 2 and case.vectors)
        allowed = {RIGHT, NON_FINITE} if excused else {RIGHT}
        assert verdict(got, want) in allowed, f"{case.name}, order {order}:\n{got}\n{want}"


@pytest.mark.parametrize("key", EVERY)
def test_the_derivatives_exist(key):
    case = case_of(key)
    # Each seed's direction and its opposite, unless that leaves the domain.
    for seed, sign in [(0, -1), (1, 1), (1, -1)]:
        limits = derivatives(case, case.point, case.order, seed, sign)
        for limit, want in zip(limits, expected(case), strict=True):
            np.testing.assert_allclose(limit, want, 1e-10, 1e-10, equal_nan=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_oracle_agrees_with_plain_jax_nearby(name):
    case = CASES[name]
    results = computed(case, case.nearby)
    value, *rest = map(verdict, results, derivatives(case, case.nearby, case.order))
    assert value == RIGHT
    # An infinite constant or a discarded branch spoils JAX's derivatives at every point.
    assert set(rest) <= {RIGHT, NON_FINITE}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_a_formula_that_feeds_another_hits_its_point_exactly(dtype):
    with defaults(dtype):
        assert [c.name for c, value in feeders() if jax.jit(c.flat)(c.point) != value] == []
