"""`eigh`, `truncated_eigh` and `dominant_subspace` against 60-digit differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdiff as jd
from jaxdiff.linalg._ties import tie_tolerance
from tests.linalg import oracle
from tests.linalg.oracle import GAPS, assert_matches, curve, dot, h, quick_jit

slow = pytest.mark.slow


def whole_clusters(w, v):
    """What a loss may see if columns 1 and 2 are tied. Column 0 keeps its phase."""
    return v[:, 0], dot(v[:, 1:3], h(v[:, 1:3])), w[:1], w[1:2] + w[2:3]


@pytest.mark.parametrize("dtype", [np.complex128, pytest.param(np.float32, marks=slow)])
@pytest.mark.heavy
def test_eigh_is_exact_for_whole_clusters(dtype):
    rng = np.random.default_rng(0)
    spectra = [-2, 1, 1, 3], [-2, 0, 0, 3], [-2, -1, 1, 3], [-2e9, 1e9, 1e9, 3e9]
    curves = [curve(rng, s, dtype, rotate=r) for s in spectra for r in (True, True, False)]
    curves.append(curve(rng, [-2e-9, 1e-9, 1e-9, 3e-9], dtype))
    assert_matches(
        lambda a: whole_clusters(*jd.linalg.eigh(a)),
        lambda a: whole_clusters(*oracle.eigh(a)),
        curves,
        dtype,
    )


@pytest.mark.heavy
def test_truncated_eigh_is_exact_whatever_else_is_tied():
    rng = np.random.default_rng(1)
    rests = [0, 0, 0], [1, 1, 1], [1, 0, 0], [1, -1, 0.5]
    curves = [curve(rng, [-4, 2, 2, *s], float, rotate=r) for s in rests for r in (True, False)]
    # k = 4 cuts through a cluster, which this loss does not see.
    assert_matches(
        lambda a: whole_clusters(*jd.linalg.truncated_eigh(a, 4)),
        lambda a: whole_clusters(*oracle.truncated_eigh(a, 4)),
        curves,
        float,
    )


def test_a_small_gap_is_not_broadened():
    """The vectors of diag(1, 1 + gap) turn at the rate 1 / gap."""
    turn = quick_jit(jax.grad(lambda a: jd.linalg.eigh(a)[1][0, 1]))
    for scale in (2.0**-30, 1.0, 2.0**30):
        for gap in 2.0 ** np.arange(-46, 0, 5):
            found = turn(scale * np.diag([1, 1 + gap]))
            np.testing.assert_allclose(found * gap * scale, [[0, 0.5], [0.5, 0]], rtol=1e-14)


def test_tangents_stay_orthonormal_across_a_small_gap():
    """Otherwise a renormalisation loop, whose spectrum has such gaps, amplifies the stretch."""
    rng = np.random.default_rng(6)
    basis = np.linalg.qr(rng.normal(size=(4, 4)))[0]
    a = basis * [3, 1 + 1e-11, 1, 0.5] @ basis.T
    v, dv = quick_jit(lambda a: jax.jvp(lambda a: jd.linalg.eigh(a)[1], (a,), (a @ a,)))(a)
    np.testing.assert_allclose(v.T @ dv + dv.T @ v, 0, atol=1e-14)


def pivoted_cholesky(a, k):
    v = oracle.truncated_eigh(a, k)[1]
    rest, columns = v @ h(v), []
    for _ in range(k):
        squares = np.diag(rest).astype(complex).real
        pivot = np.argmax(squares >= 0.999**2 * squares.max())
        columns.append(rest[:, pivot] / oracle.mp.sqrt(rest[pivot, pivot]))
        rest = rest - np.outer(columns[-1], columns[-1].conj())
    return np.stack(columns, axis=1)


@pytest.mark.heavy
def test_dominant_subspace_is_exact_entry_by_entry():
    rng, dtype = np.random.default_rng(2), np.complex128
    spectra = [[2, 2 + gap, 1, 1 + gap] for gap in GAPS] + [[2, -2, 0, 0], [1, 1, 0.5, -0.5]]
    spectra += [[scale, scale, 0, 0] for scale in (1e-9, 1e9)]
    curves = [curve(rng, s, dtype) for s in spectra]
    curves.append(curve(rng, [2, 2, 0, 0], dtype, rotate=False))
    assert_matches(
        lambda a: jd.linalg.dominant_subspace(a, 2), lambda a: pivoted_cholesky(a, 2), curves, dtype
    )


@slow
def test_a_subspace_larger_than_the_rank_reproduces_the_matrix():
    def projected(a):
        q = jd.linalg.dominant_subspace(a, 3)
        return dot(q, h(q), a, q, h(q))

    rng = np.random.default_rng(3)
    curves = [curve(rng, [2, 2, 0, 0, 0], float, rotate=r, keep_rank=True) for r in (True, False)]
    assert_matches(projected, lambda a: a, curves, np.float32)


def test_order_and_signs_do_not_depend_on_rounding():
    """A path graph has eigenvalues ±λ, and vectors whose entries are equal in pairs."""
    path = np.eye(4, k=1) + np.eye(4, k=-1)
    scales = np.random.default_rng(4).uniform(0.1, 10, 50)
    w, v = jd.linalg.truncated_eigh(scales[:, None, None] * path, 4)
    angles = np.array([1, 4, 2, 3]) * np.pi / 5
    expected = np.sqrt(0.4) * np.sin(np.outer(np.arange(1, 5), angles)) * [1, -1, 1, 1]
    np.testing.assert_allclose(w, np.outer(scales, 2 * np.cos(angles)), rtol=1e-13)
    np.testing.assert_allclose(v, np.broadcast_to(expected, v.shape), atol=1e-13)


@pytest.mark.parametrize("n", [3, 96])
@pytest.mark.heavy
def test_the_tolerance_covers_what_rounding_does_to_a_tie(n):
    bases = np.linalg.qr(np.random.default_rng(5).normal(size=(600 // n, n, n)))[0]
    a = bases * np.r_[0.3, np.ones(n - 1)] @ h(bases)
    for dtype in (np.float32, np.float64):
        w = jnp.linalg.eigh(a.astype(dtype))[0]
        assert np.all(w[:, -1] - w[:, 1] <= tie_tolerance(w, n))
