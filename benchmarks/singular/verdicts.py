"""JAX's derivatives of a case, judged against the oracle's."""

import contextlib
import functools

import jax
import numpy as np

RIGHT, NON_FINITE, WRONG = "right", "non-finite", "finite wrong"
MODES = {"fwd": jax.jacfwd, "rev": jax.jacrev}

# Half of the digits, relative to the largest entry or to 1. The other half is for the formula's own
# cancellation at the regular entries of a batch, which costs a Hessian up to three.
TOLERANCE = {dtype: np.finfo(dtype).eps ** 0.5 for dtype in ("float64", "float32")}


@functools.lru_cache(maxsize=1)
def _change_to(dtype):
    jax.clear_caches()  # A cached program fixes the dtype of the NumPy constants that it holds.


@contextlib.contextmanager
def defaults(dtype):
    """The formulas are written for JAX's default promotion."""
    _change_to(dtype)
    with (
        jax.enable_x64(dtype == "float64"),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def computed(case, point, wrap=lambda fun: fun, dtype="float64", modes=("fwd", "rev")):
    """The value and the derivatives of `wrap(case.fun)`. The Hessian's outer mode comes first."""
    outer, inner = (MODES[mode] for mode in modes)

    @jax.jit
    def run(point, data):
        fun = wrap(lambda args, data: case.fun(*args, **data))

        def value(x):
            return fun(case.split(x), data)

        return [f(point) for f in (value, inner(value), outer(inner(value)))[: case.order + 1]]

    with defaults(dtype):
        return jax.device_get(run(point, case.data))


def verdict(got, want):
    """One finite wrong entry makes the whole wrong, whatever the others hold."""
    finite = np.isfinite(got)
    close = abs(got - want) <= TOLERANCE[got.dtype.name] * max(1, abs(want).max())
    return WRONG if (finite & ~close).any() else RIGHT if finite.all() else NON_FINITE
