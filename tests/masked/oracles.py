"""References for the masked ops: ragged NumPy in extended precision, with closed-form gradients."""

import numpy as np

POISON = np.array([np.nan, np.inf, -np.inf, 6e4, 0.0, -6e4])


def poisoned(x, mask):
    """Returns `x` with NaN, infinite and huge values wherever `mask` is False."""
    huge = POISON * np.where(np.abs(POISON) == 6e4, 5e33 if x.dtype.itemsize > 2 else 1, 1)
    return np.where(mask, x, np.resize(huge, x.shape).astype(x.dtype))


def _var(v, ddof=0):
    d = v - v.mean()
    return (d * d.conj()).real.sum() / (v.size - ddof), 2 * d.conj() / (v.size - ddof)


def _std(v, ddof=0):
    value, slope = _var(v, ddof)
    if (v == v[0]).all():
        return 0.0, np.zeros_like(v)
    return np.sqrt(value), slope / (2 * np.sqrt(value))


def _logsumexp(v):
    e = np.exp(v - v.max())
    return v.max() + np.log(e.sum()), e / e.sum()


# Each returns the value and the gradient for a non-empty vector.
REDUCTIONS = {
    "sum": lambda v: (v.sum(), np.ones_like(v)),
    "mean": lambda v: (v.mean(), np.ones_like(v) / v.size),
    "var": _var,
    "std": _std,
    "max": lambda v: (v.max(), (v == v.max()) / (v == v.max()).sum()),
    "min": lambda v: (v.min(), (v == v.min()) / (v == v.min()).sum()),
    "logsumexp": _logsumexp,
}


def reduce(name, x, mask, axis=None, empty=None, **options):
    """Returns a reduction's value, with its axes kept, and the gradient of its sum."""
    x = np.asarray(x)
    x = x.astype(np.clongdouble if np.iscomplexobj(x) else np.longdouble)
    mask = np.broadcast_to(mask, x.shape)
    axes = range(x.ndim) if axis is None else [a % x.ndim for a in np.atleast_1d(axis)]
    if empty is None:
        empty = -np.inf if name == "logsumexp" else 0
    value = np.full([1 if a in axes else n for a, n in enumerate(x.shape)], empty, x.dtype)
    gradient = np.zeros_like(x)
    for index in np.ndindex(value.shape):
        row = (*(slice(None) if a in axes else i for a, i in enumerate(index)), ...)
        kept = x[row][mask[row]]
        if kept.size > options.get("ddof", 0):
            value[index], gradient[row][mask[row]] = REDUCTIONS[name](kept, **options)
    dtype = np.complex128 if np.iscomplexobj(x) else np.float64
    with np.errstate(over="ignore", under="ignore"):
        return value.astype(dtype), gradient.astype(dtype)


def jacobian(fun, x, step=1e-5):
    """Central differences, with the axes of `x` last."""
    x = np.asarray(x)
    columns = [
        (np.asarray(fun(x + step * e)) - np.asarray(fun(x - step * e))) / (2 * step)
        for e in np.eye(x.size).reshape(x.size, *x.shape)
    ]
    return np.stack(columns, -1).reshape(columns[0].shape + x.shape)


def assert_close(actual, expected, tolerance=1e-13, name=""):
    """Compares relative to the largest finite reference entry. NaN never passes."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, name
    actual = actual.astype(np.complex128 if np.iscomplexobj(actual) else np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(
        actual, expected, rtol=0, atol=tolerance * scale, equal_nan=False, err_msg=name
    )
