"""Seeded ties, graded spectra, zeros and extreme scales: each derivative is right or not finite."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdiff as jd
from tests.linalg import oracle
from tests.linalg.oracle import dot, h, mp, quick_jit

pytestmark = pytest.mark.slow


def exact_truncation(a, k):
    u, s, vh = oracle.svd(a)
    return u[:, :k] * s[:k] @ vh[:k]


OURS = types.SimpleNamespace(**vars(jd.linalg), sin=jnp.sin)
EXACT = types.SimpleNamespace(
    eigh=oracle.eigh,
    svd=oracle.svd,
    qr=oracle.qr,
    truncated_eigh=oracle.truncated_eigh,
    low_rank=exact_truncation,
    polar=lambda a: (np.matmul(*oracle.svd(a)[::2]),),
    matrix_function=oracle.matrix_function,
    sin=np.vectorize(mp.sin, otypes=[object]),
)


def rebuilt(left, values, right):
    return dot(left * values.astype(left.dtype)[None], right)


def function_by_eigh(lib, a, top):
    w, v = lib.eigh(a)
    return rebuilt(v, lib.sin(w / top), h(v))


def function_by_svd(lib, a, top):
    u, s, vh = lib.svd(a)
    return rebuilt(u, lib.sin(s / top), vh)


def truncation(lib, a, top):
    w, v = lib.truncated_eigh(a, 3)
    return rebuilt(v, w / top, h(v))


def projector(columns):
    return lambda lib, a, top: (lambda v: dot(v, h(v)))(lib.eigh(a)[1][:, columns])


def unit(a, top):
    return a / np.array(top) if a.dtype == object else a / top.astype(a.dtype)


# The loss; whether it needs a Hermitian matrix; where it has a derivative, by the ascending values;
# and the least shares of first and of second derivatives that must be right.
LOSSES = {
    "v f(w) v": (function_by_eigh, True, lambda w: True, 0.3, 0.1),
    "u f(s) vh": (function_by_svd, False, lambda w: True, 0.3, 0.1),
    "f(w).sum()": (lambda m, a, top: m.sin(m.eigh(a)[0] / top).sum(), True, lambda w: True, 1, 0.3),
    "projector": (projector(slice(2)), True, lambda w: w[1] < w[2], 0.6, 0.4),
    "vector": (projector(slice(1, 2)), True, lambda w: w[0] < w[1] < w[2], 0.6, 0.3),
    "truncation": (truncation, True, lambda w: w[0] < w[1], 0.6, 0.5),
    "low_rank": (
        lambda m, a, top: unit(m.low_rank(a, 3), top),
        False,
        lambda w: w[0] < w[1],
        0.7,
        0.7,
    ),
    "polar": (lambda m, a, top: m.polar(a)[0], False, lambda w: w[0] > 0, 0.9, 0.9),
    "qr": (lambda m, a, top: m.qr(a)[0], False, lambda w: w[0] > 0, 0.9, 0.9),
    "matrix_function": (
        lambda m, a, top: m.matrix_function(a, lambda w: m.sin(w / top)),
        True,
        lambda w: True,
        1,
        0.75,  # At the extreme scales its curvature is out of range.
    ),
}


def spectra(eps):
    """Each comes with a scale."""
    plain = [1, 1, 1, 1], [1, 2, 2, 3], [0, 0, 1, 2], [0, 1, 2, 3], [1, 1, 30, 100]
    graded = [eps**0.5, eps**0.3, eps**0.1, 1], [eps / 30, eps / 5, eps**0.6, 1]
    near = [[1, 1 + gap, 2, 3] for gap in (2 * eps, 10 * eps, 1e3 * eps, eps**0.4)]
    yield from ((w, 1) for w in (*plain, *graded, *near))
    for w in [1, 1, 2, 3], [0.3, 1, 2, 3]:
        yield from ((w, scale) for scale in (1, eps**4, eps**-4))


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_no_finite_derivative_is_wrong(name, dtype, monkeypatch):
    """float32 takes every pairing of modes, and complex128 the first order."""
    loss, hermitian, exists, *floors = LOSSES[name]
    rng, info, modes = np.random.default_rng(0), np.finfo(dtype), (jax.grad, jax.jacfwd)
    monkeypatch.setattr(mp, "dps", 100)
    monkeypatch.setattr(oracle, "STEP", mp.mpf(10) ** -30)

    @quick_jit
    @jax.default_matmul_precision("highest")  # Or else a GPU refuses the near ties too.
    def derivatives(a, d, top, weights):
        def along(t):
            y = loss(OURS, a + t.astype(dtype) * d, top).ravel()
            return (y.real + y.imag / 2) @ weights

        orders = [mode(along) for mode in modes]
        orders += [mode(inner) for mode in modes for inner in orders if dtype == np.float32]
        return [f(info.dtype.type(0) + 0 * top) for f in orders]

    errors = []
    for w, scale in spectra(float(info.eps)):
        for rotate in (True, False) if exists(w) else ():
            shape, top = None if hermitian else (6, 4), w[-1] * scale
            a, d, c = (scale * x for x in oracle.curve(rng, w[::-1], dtype, shape, rotate=rotate))
            wanted = oracle.expected(functools.partial(loss, EXACT, top=top), [(a, d / 3, c)])[0]
            wanted, n = wanted.real + wanted.imag / 2, wanted.shape[1]
            args = oracle.rounded(a, dtype), oracle.rounded(d / 3, dtype), info.dtype.type(top)
            # A single entry is what a basis of axes is blind to.
            for weights in rng.normal(size=n), np.eye(n)[-2 % n], np.ones(n):
                found = np.array(derivatives(*args, weights.astype(info.dtype)))
                rows = wanted[[1, 1, 2, 2, 2, 2][: len(found)]]
                size = (np.abs(rows).max(axis=1) + 1e4 * info.eps) * np.linalg.norm(weights)
                errors.append(np.abs(found - rows @ weights) / size)
    errors = np.array(errors)
    assert not np.any(np.isfinite(errors) & (errors > 0.02)), np.nanmax(errors, axis=0)
    for part, floor in zip((errors[:, :2], errors[:, 2:]), floors, strict=True):
        assert not part.size or np.mean(part <= 0.02) >= floor
