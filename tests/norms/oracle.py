"""Norms and their gradients in 60-digit arithmetic, and a comparison in units of the last place."""

import jax.numpy as jnp
import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.dps = 60

DTYPES = [np.dtype(d) for d in ("float16", jnp.bfloat16, "float32", "float64", "c8", "c16")]


def exact(x):
    """The entries of an array as exact complex numbers."""
    return np.array([mp.mpc(complex(v)) for v in np.ravel(x)], object).reshape(np.shape(x))


def norm(x, p):
    magnitudes = [abs(v) for v in x.flat]
    if p == np.inf:
        return max(magnitudes, default=mp.zero)
    return mp.fsum(a**p for a in magnitudes) ** (1 / mp.mpf(p))


def norm_gradient(x, p):
    n = norm(x, p)
    if p == np.inf:
        tied = [abs(abs(v) - n) <= n * mp.mpf("1e-50") for v in x]
        weights = [mp.mpf(t) / sum(tied) for t in tied]
    else:
        weights = [(abs(v) / n) ** (mp.mpf(p) - 1) if v else 0 for v in x]
    return np.array([mp.conj(mp.sign(v)) * w for v, w in zip(x, weights, strict=True)], object)


def normalize(x, p):
    n = norm(x, p)
    return x / n if n else x


def normalize_pullback(x, p, g):
    """Returns the cotangent, and the size of the two terms whose difference it is."""
    n = norm(x, p)
    if not n:
        return x, 0
    along = norm_gradient(x, p) * (mp.fsum(g * x) / n).real
    return (g - along) / n, mp.fsum(map(abs, g)) / n


def assert_ulps(actual, expected, ulps=4, size=None):
    """Compares each entry to within `ulps` of its own size, or of `size`.

    What the dtype cannot hold as a normal number may be zero, or infinite.
    """
    info = jnp.finfo(actual.dtype)
    eps, tiny, largest = float(info.eps), float(info.tiny), float(info.max)
    for got, want in zip(np.ravel(actual), np.ravel(np.array(expected, object)), strict=True):
        got = complex(got)
        tolerance = ulps * eps * (abs(want) if size is None else size)
        for part, wanted in ((got.real, mp.mpc(want).real), (got.imag, mp.mpc(want).imag)):
            if np.isinf(part):
                assert np.sign(part) * wanted + tolerance > largest, (actual, expected)
            else:
                slack = tiny if abs(wanted) < tiny * (1 + ulps * eps) + tolerance and want else 0
                assert abs(part - wanted) <= tolerance + slack, (actual, expected)
