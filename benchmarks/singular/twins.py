"""Stand-ins for JAX's modules, so that one formula serves both JAX and the oracle.

They are the real modules, except within `exactly()`. There they compute with mpmath, on scalars and
NumPy object arrays, and never call JAX.
"""

import contextlib
import contextvars
from types import SimpleNamespace

import jax
import jax.scipy.special
import numpy as np
from mpmath import mp

import jaxdiff

EXACT = contextvars.ContextVar("exact", default=False)


@contextlib.contextmanager
def exactly(digits):
    token = EXACT.set(True)
    try:
        with mp.workdps(digits), np.errstate(all="ignore"):
            yield
    finally:
        EXACT.reset(token)


def narrow(width):
    """The width of a guard or floor that only keeps a point out. The mathematics has none."""
    return 0 if EXACT.get() else width


class Twin:
    def __init__(self, module, fallback=None, **exact):
        self._module, self._fallback, self._exact = module, fallback, exact

    def __getattr__(self, name):
        if not EXACT.get():
            return getattr(self._module, name)
        return self._exact[name] if name in self._exact else getattr(self._fallback, name)


def entrywise(fun, arity=1):
    return np.frompyfunc(fun, arity, 1)


precise = entrywise(mp.mpmathify)
ELEMENTARY = {
    name: entrywise(getattr(mp, name.replace("arc", "a")))
    for group in (
        ("exp", "expm1", "log", "log1p", "sqrt", "sign"),
        ("sin", "cos", "tan", "arcsin", "arccos", "arctan"),
        ("sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh"),
    )
    for name in group
}
exp, log, sqrt = (ELEMENTARY[name] for name in ("exp", "log", "sqrt"))


def _where(condition, x, y):
    return precise(np.where(condition, x, y))


def _norm(x, axis=None, keepdims=False):
    return sqrt(np.sum(abs(x) ** 2, axis, keepdims=keepdims))


def _logsumexp(x, axis=None, b=1):
    return log(np.sum(b * exp(x), axis))


def _angle(x, y):
    return mp.acos(x @ y / _norm(x) / _norm(y))


def _factors(decompose):
    """Applies an mpmath decomposition to each matrix of a batch."""

    def batched(a, **_):
        if a.ndim > 2:
            return tuple(map(np.stack, zip(*map(batched, a), strict=True)))
        factors = (np.array(x.tolist()) for x in decompose(mp.matrix(a.tolist())))
        return tuple(x[:, 0] if x.shape[1] == 1 else x for x in factors)

    return batched


_eigh = _factors(lambda a: mp.eigh((a + a.H) / 2))
_svd = _factors(mp.svd)


def _scan(step, carry, xs):
    ys = []
    for x in xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, np.array(ys)


jnp = Twin(
    jax.numpy,
    np,
    **ELEMENTARY,
    pi=mp.pi,
    array=lambda x: precise(np.array(x)),
    real=entrywise(mp.re),
    imag=entrywise(mp.im),
    sinc=entrywise(mp.sincpi),
    arctan2=entrywise(mp.atan2, 2),
    hypot=entrywise(mp.hypot, 2),
    logaddexp=lambda x, y: log(exp(x) + exp(y)),
    where=_where,
    isclose=np.equal,
    allclose=lambda x, y: np.all(x == y),
    nan_to_num=lambda x, nan=0: x,
    linalg=SimpleNamespace(
        norm=_norm,
        det=lambda a: mp.det(a.tolist()),
        inv=lambda a: np.array(mp.inverse(a.tolist()).tolist()),
        eigh=_eigh,
        eigvalsh=lambda a: _eigh(a)[0],
        svd=lambda a, compute_uv=True, **_: _svd(a) if compute_uv else _svd(a)[1],
    ),
)
lax = Twin(jax.lax, cond=lambda p, yes, no, *args: (yes if p else no)(*args), scan=_scan)
nn = Twin(
    jax.nn,
    relu=lambda x: np.maximum(x, 0),
    sigmoid=lambda x: 1 / (1 + exp(-x)),
    softplus=lambda x: log(1 + exp(x)),
    softmax=lambda x: exp(x - _logsumexp(x)),
    log_softmax=lambda x: x - _logsumexp(x),
    logsumexp=_logsumexp,
)
special = Twin(
    jax.scipy.special,
    erf=entrywise(mp.erf),
    ndtr=entrywise(mp.ncdf),
    i0=entrywise(lambda x: mp.besseli(0, x)),
    i1=entrywise(lambda x: mp.besseli(1, x)),
    xlogy=entrywise(lambda x, y: x * mp.log(y) if x else x, 2),
)
jd = Twin(
    jaxdiff,
    norm=_norm,
    normalize=lambda x, axis=None: x / _norm(x, axis, keepdims=axis is not None),
    cdist=lambda x, y: _norm(x[:, None] - y, -1),
    divide=lambda x, y, fill=0: entrywise(lambda x, y: x / y if y else fill, 2)(x, y),
    angle_between=_angle,
    linalg=SimpleNamespace(eigh=_eigh, svd=_svd),
)
transforms = Twin(
    jax,
    vmap=lambda fun: lambda *args: np.array(list(map(fun, *args))),
    checkpoint=lambda fun: fun,
)
