"""Derivatives along curves of matrices, by finite differences at 60 digits.

A curve is built exactly and then rounded, so the oracle sees a tie or a null space where jaxdiff
sees one that rounding has split. Matrices here are NumPy arrays of mpmath numbers.
"""

import functools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.dps = 60
STEP = mp.mpf(10) ** -16
GAPS = [0, 1e-15, 1e-14, 1e-12, 1e-10, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 0.3]

# Compilation is what these tests cost.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
exact = np.vectorize(mp.mpmathify, otypes=[object])


def is_complex(dtype):
    return np.issubdtype(dtype, np.complexfloating)


def normal(rng, shape, dtype):
    x = rng.normal(size=shape)
    return x + 1j * rng.normal(size=shape) if is_complex(dtype) else x


def rounded(x, dtype):
    x = np.asarray(x).astype(complex)
    return (x if is_complex(dtype) else x.real).astype(dtype)


def h(x):
    return x.conj().swapaxes(-1, -2)


def dot(*factors):
    """The product in full precision. A context would also hide a coarse one inside jaxdiff."""
    is_jax = any(isinstance(x, jax.Array) for x in factors)
    matmul = functools.partial(jnp.matmul, precision="highest") if is_jax else np.matmul
    return functools.reduce(matmul, factors)


def qr(a):
    q = a[:, : min(a.shape)].copy()
    for j in range(q.shape[1]):
        column = q[:, j] - (q[:, :j] @ (h(q[:, :j]) @ q[:, j]) if j else 0)
        q[:, j] = column / mp.norm(list(column))
    return q, h(q) @ a


def fixed_phases(q):
    squares = np.abs(q.astype(complex)) ** 2
    rows = np.argmax(squares >= 0.999**2 * squares.max(axis=0), axis=0)
    return np.array([mp.conj(mp.sign(q[i, j])) for j, i in enumerate(rows)])


def eigh(a):
    w, v = (np.array(x.tolist()) for x in mp.eigh(mp.matrix((a + h(a)) / 2)))
    return w[:, 0], v * fixed_phases(v)


def truncated_eigh(a, k):
    w, v = eigh(a)
    order = np.argsort(-np.abs(w))[:k]
    return w[order], v[:, order]


def svd(a):
    u, s, vh = (np.array(x.tolist()) for x in mp.svd(mp.matrix(a)))
    rank = min(a.shape)
    phases = fixed_phases(u[:, :rank])
    return u[:, :rank] * phases, s[:rank, 0], vh[:rank] * phases.conj()[:, None]


def matrix_function(a, fun):
    w, v = eigh(a)
    return v * np.array([fun(x) for x in w]) @ h(v)


def curve(rng, spectrum, dtype, shape=None, *, rotate=True, keep_rank=False):
    """The coefficients of a + t d + t² c, Hermitian unless a shape is given.

    With `rotate` off the bases are the axes, which makes ties exact and zeros padding.
    """
    spectrum, r = exact(spectrum), len(spectrum)
    m, n = shape or (r, r)
    u, v = (qr(exact(normal(rng, (k, r), dtype) if rotate else np.eye(k, r)))[0] for k in (m, n))
    du, dv = (exact(normal(rng, (k, r), dtype)) for k in (m, n))
    if shape is None:
        v, dv = u, du
    a = u * spectrum @ h(v)
    if keep_rank:
        return a, du * spectrum @ h(v) + u * spectrum @ h(dv), du * spectrum @ h(dv)
    return a, exact(normal(rng, (m, n), dtype)) * max(np.abs(spectrum)), 0 * a


def flat(results, xp):
    return xp.concatenate([xp.ravel(x) for x in jax.tree.leaves(results)])


def expected(fun, curves):
    """The value and two derivatives of `fun` on each curve: shape (curves, 3, entries)."""

    def along(a, d, c):
        low, mid, high = (flat(fun(a + t * d + t * t * c), np) for t in (-STEP, 0, STEP))
        return mid, (high - low) / (2 * STEP), (high - 2 * mid + low) / STEP**2

    return np.array([along(*coefficients) for coefficients in curves]).astype(complex)


@functools.cache
def _differentiated(fun):
    def run(a, d, c, *args):
        def along(t):
            t = t.astype(a.dtype)
            results = fun(a + t * d + t * t * c, *args)
            y = flat(jax.tree.map(lambda x: x.astype(complex), results), jnp)
            return jnp.stack([y.real, y.imag])

        zero = jnp.zeros((), a.real.dtype)
        slope = jax.jacrev(lambda t: (along(t),) * 2, has_aux=True)
        (first, value), (second, _) = jax.jvp(slope, (zero,), (zero + 1,))
        found = jnp.stack([x.astype(float) for x in (value, first, second)])
        return jax.lax.complex(found[:, 0], found[:, 1])

    return quick_jit(run)


def assert_matches(fun, oracle, curves, dtype, *args, ulps=200):
    """Compares the value and two derivatives on each curve, relative to their largest entries.

    `ulps` bounds the error in units of the dtype's precision, for all orders or for each.
    """
    run = _differentiated(fun)
    found = np.array([run(*(rounded(x, dtype) for x in each), *args) for each in curves])
    wanted = expected(oracle, curves)
    errors = np.abs(found - wanted).max(axis=2) / np.abs(wanted).max(axis=2) / np.finfo(dtype).eps
    assert np.all(errors <= ulps), np.array2string(errors, precision=0)
