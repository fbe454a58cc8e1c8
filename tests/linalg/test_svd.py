"""`svd`, `truncated_svd`, `low_rank`, `polar` and `align` against 60-digit differences."""

import jax
import numpy as np
import pytest

import jaxdiff as jd
from tests.linalg import oracle
from tests.linalg.oracle import GAPS, assert_matches, curve, dot, h, quick_jit

slow = pytest.mark.slow
SCALES = 1e-9, 1e9


def whole_clusters(u, s, vh):
    """What a loss may see if values 1 and 2 are tied. The first pair keeps its phase."""
    left, right = u[:, 1:3], vh[1:3]
    return (
        u[:, 0],
        vh[0],
        dot(left, h(left)),
        dot(h(right), right),
        dot(left, right),
        s[1:2] + s[2:3],
    )


@pytest.mark.parametrize(
    ("decompose", "shape", "dtype"),
    [
        (jd.linalg.svd, (6, 5), np.complex128),
        pytest.param(lambda a: jd.linalg.truncated_svd(a, 4), (5, 7), np.float32, marks=slow),
    ],
    ids=["tall", "truncated"],
)
@pytest.mark.heavy
def test_svd_is_exact_for_whole_clusters(decompose, shape, dtype):
    rng = np.random.default_rng(0)
    spectra = [4, 2, 2, 1, 1], [4, 2, 2, 0, 0], [4, 3, 2, 1, 0]
    curves = [curve(rng, s, dtype, shape, rotate=r) for s in spectra for r in (True, False)]
    curves += [curve(rng, np.multiply(spectra[1], scale), dtype, shape) for scale in SCALES]
    assert_matches(
        lambda a: whole_clusters(*decompose(a)),
        lambda a: whole_clusters(*oracle.svd(a)),
        curves,
        dtype,
    )


def best(a):
    u, s, vh = oracle.svd(a)
    return u[:, :2] * s[:2] @ vh[:2]


@pytest.mark.parametrize(
    ("shape", "dtype"), [((4, 5), np.complex128), pytest.param((6, 4), np.float32, marks=slow)]
)
@pytest.mark.heavy
def test_low_rank(shape, dtype):
    rng = np.random.default_rng(1)
    spectra = [[2 + gap, 2, 1 + gap, 1] for gap in GAPS] + [[2, 1, 0, 0], [3, 2, 1, 0]]
    spectra += [[scale, scale, 0, 0] for scale in SCALES]
    curves = [curve(rng, s, dtype, shape) for s in spectra]
    for rotate in (True, False):
        curves.append(curve(rng, [2, 2, 0, 0], dtype, shape, rotate=rotate))
        curves.append(curve(rng, [2, 0, 0, 0], dtype, shape, rotate=rotate, keep_rank=True))
    assert_matches(lambda a: jd.linalg.low_rank(a, 2), best, curves, dtype)


def test_low_rank_at_full_rank_is_the_identity_even_at_zero():
    tangent = np.arange(6.0).reshape(2, 3)
    found = jax.jvp(lambda a: jd.linalg.low_rank(a, 2), (0 * tangent,), (tangent,))[1]
    np.testing.assert_array_equal(found, tangent)


def polar(a):
    u, s, vh = oracle.svd(a)
    return u @ vh, h(vh) * s @ vh


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((4, 3), np.complex128),
        pytest.param((3, 3), np.float32, marks=slow),
    ],
)
@pytest.mark.heavy
def test_polar(shape, dtype):
    rng = np.random.default_rng(2)
    spectra = [[2, 1 + gap, 1] for gap in GAPS] + [[scale] * 3 for scale in (1, *SCALES)]
    curves = [curve(rng, s, dtype, shape) for s in spectra]
    curves.append(curve(rng, [1, 1, 1], dtype, shape, rotate=False))

    def relative(u, p):
        return u, p / p.trace()

    assert_matches(
        lambda a: relative(*jd.linalg.polar(a)), lambda a: relative(*polar(a)), curves, dtype
    )


@pytest.mark.heavy
def test_polar_below_full_rank_is_exact_while_the_rank_stays():
    rng = np.random.default_rng(3)
    curves = [
        curve(rng, s, float, (5, 4), rotate=r, keep_rank=True)
        for s in ([2, 2, 0, 0], [3, 2, 1, 0], [1, 0, 0, 0])
        for r in (True, False)
    ]
    assert_matches(lambda a: jd.linalg.polar(a)[1], lambda a: polar(a)[1], curves, float)


def test_align_undoes_any_change_of_gauge():
    rng = np.random.default_rng(4)
    basis = np.linalg.qr(oracle.normal(rng, (5, 3), complex))[0]
    reference = rng.normal(size=(5, 3))
    gauges = np.linalg.qr(oracle.normal(rng, (20, 3, 3), complex))[0]
    found = quick_jit(jd.linalg.align)(basis @ gauges, np.broadcast_to(reference, (20, 5, 3)))
    u, _, vh = np.linalg.svd(h(basis) @ reference)
    np.testing.assert_allclose(found, np.broadcast_to(basis @ u @ vh, found.shape), atol=1e-13)


@slow
@pytest.mark.parametrize("scale", [1e-36, 1e37])
def test_low_rank_at_the_ends_of_the_range(scale):
    """It is homogeneous, so its derivative is that at scale 1."""
    a, d, c = curve(np.random.default_rng(5), [3, 2, 1], float, (4, 3))
    expected = oracle.expected(best, [(a, d, c)])[0, 1].real
    a, d = oracle.rounded(a * scale, np.float32), oracle.rounded(d, np.float32)
    for mode in jax.jacfwd, jax.jacrev:
        jacobian = quick_jit(mode(lambda a: jd.linalg.low_rank(a, 2).ravel()))(a)
        np.testing.assert_allclose(np.tensordot(jacobian, d), expected, atol=3e-5)
