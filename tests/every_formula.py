"""What each call of `every_op` computes, by its textbook formula in NumPy and float64."""

import numpy as np

from tests.every_op import IDS, MASK


def _length(x, axis=None):
    return np.sqrt((x**2).sum(axis, keepdims=axis is not None))


def _cosine(x):
    return x[0] @ x[1] / (_length(x[0]) * _length(x[1]))


def _by_row(reduce):
    return lambda x: np.array([reduce(row[kept]) for row, kept in zip(x, MASK, strict=True)])


def _softmax(x, mask, axis):
    weights = np.where(mask, np.exp(x), 0)
    return weights / weights.sum(axis, keepdims=True)


def _signs(vectors):
    """Those that make the largest entry of each column positive."""
    return np.sign(vectors[np.abs(vectors).argmax(0), np.arange(vectors.shape[1])])


def _eigh(x):
    w, v = np.linalg.eigh((x[:, :2] + x[:, :2].T) / 2)
    return w, v * _signs(v)


def _dominant(x):
    w, v = _eigh(x)
    k = [np.abs(w).argmax()]
    return w[k], v[:, k]


def _exponential(x):
    w, v = _eigh(x)
    return v * np.exp(w) @ v.T


def _svd(x, k=2):
    u, s, vh = np.linalg.svd(x)
    signs = _signs(u[:, :k])
    return u[:, :k] * signs, s[:k], signs[:, None] * vh[:k]


def _low_rank(x):
    u, s, vh = _svd(x, 1)
    return u * s @ vh


def _polar(x):
    u, s, vh = _svd(x)
    return u @ vh, vh.T * s @ vh


def _qr(x):
    q, r = np.linalg.qr(x)
    signs = np.sign(np.diag(r))
    return q * signs, signs[:, None] * r


FORMULAS = {
    "norm": _by_row(lambda v: np.cbrt((np.abs(v) ** 3).sum())),
    "squared_norm": lambda x: (x[MASK] ** 2).sum(),
    "max_abs": lambda x: np.abs(x).max(0),
    "normalize": lambda x: (x / _length(x, 1), x / np.abs(x).max()),
    "clip_norm": lambda x: x * np.minimum(1, 1.5 / _length(x, 1)),
    "divide": lambda x: np.where(MASK, x[::-1] / x, 0),
    "cdist": lambda x: _length(x[0] - x[1]) * (1 - np.eye(2)),
    "cosine_similarity": _cosine,
    "angle_between": lambda x: np.arccos(_cosine(x)),
    "masked.sum": _by_row(np.sum),
    "masked.mean": _by_row(np.mean),
    "masked.var": _by_row(np.var),
    "masked.std": _by_row(np.std),
    "masked.max": _by_row(np.max),
    "masked.min": _by_row(np.min),
    "masked.logsumexp": _by_row(np.logaddexp.reduce),
    "masked.softmax": lambda x: _softmax(x, MASK, 1),
    "masked.log_softmax": lambda x: np.log(np.where(MASK, _softmax(x, MASK, 1), 1)),
    "masked.take": lambda x: x[:, IDS] * MASK[:, 1],
    "masked.take_along_axis": lambda x: x[[0, 1], IDS][:, None],
    "masked.nonzero": lambda x: x[0, MASK[0]],
    "masked.compress": lambda x: np.column_stack([x[:, MASK[0]], np.zeros(2)]),
    "masked.segment_mean": lambda x: np.stack([x.mean(0), np.zeros(3)]),
    "masked.segment_softmax": lambda x: _softmax(x, True, 0),
    "masked.apply": lambda x: np.where(MASK, np.sin(x), 0),
    "linalg.eigh": _eigh,
    "linalg.svd": _svd,
    "linalg.qr": _qr,
    "linalg.truncated_eigh": _dominant,
    "linalg.truncated_svd": lambda x: _svd(x, 1),
    "linalg.dominant_subspace": lambda x: _dominant(x)[1],
    "linalg.matrix_function": _exponential,
    "linalg.polar": _polar,
    "linalg.low_rank": _low_rank,
    "linalg.align": lambda x: x.T @ _polar(x @ np.cos(x.T))[0],
}
