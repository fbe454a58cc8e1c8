"""One call of each public op."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxdiff as jd

X = np.float32([[0.3, -1.1, 2.0], [0.9, 0.2, -0.4]])
MASK = np.array([[True, False, True], [True, True, True]])
IDS = np.int32([1, 0])
REDUCTIONS = "sum", "mean", "var", "std", "max", "min", "logsumexp", "softmax"

# Each takes (x, mask, ids).
OPS = {
    "norm": lambda x, m, i: jd.norm(x, 3, axis=1, where=m),
    "squared_norm": lambda x, m, i: jd.squared_norm(x, where=m),
    "max_abs": lambda x, m, i: jd.max_abs(x, axis=0),
    "normalize": lambda x, m, i: (jd.normalize(x, axis=1), jd.normalize(x, np.inf)),
    "clip_norm": lambda x, m, i: jd.clip_norm(x, 1.5, axis=1),
    "divide": lambda x, m, i: jd.divide(x[::-1], jnp.where(m, x, 0)),
    "cdist": lambda x, m, i: jd.cdist(x, x),
    "cosine_similarity": lambda x, m, i: jd.cosine_similarity(*x),
    "angle_between": lambda x, m, i: jd.angle_between(*x),
    **{
        f"masked.{name}": lambda x, m, i, name=name: getattr(jd.masked, name)(x, m, 1)
        for name in REDUCTIONS
    },
    "masked.log_softmax": lambda x, m, i: jnp.where(m, jd.masked.log_softmax(x, m), 0),
    "masked.take": lambda x, m, i: jd.masked.take(x, i, 1, mask=m[:, 1:2].any(1)),
    "masked.take_along_axis": lambda x, m, i: jd.masked.take_along_axis(x, i[:, None]),
    "masked.nonzero": lambda x, m, i: jd.masked.take(x[0], jd.masked.nonzero(m[0], size=2).indices),
    "masked.compress": lambda x, m, i: jd.masked.compress(x, m[0], 1).values,
    "masked.segment_mean": lambda x, m, i: jd.masked.segment_mean(x, 0 * i, 2),
    "masked.segment_softmax": lambda x, m, i: jd.masked.segment_softmax(x, 0 * i, 2),
    "masked.apply": lambda x, m, i: jd.masked.apply(jnp.sin, m, x),
    "linalg.eigh": lambda x, m, i: jd.linalg.eigh(x[:, :2]),
    "linalg.svd": lambda x, m, i: jd.linalg.svd(x),
    "linalg.qr": lambda x, m, i: jd.linalg.qr(x),
    "linalg.truncated_eigh": lambda x, m, i: jd.linalg.truncated_eigh(x[:, :2], 1),
    "linalg.truncated_svd": lambda x, m, i: jd.linalg.truncated_svd(x, 1),
    "linalg.dominant_subspace": lambda x, m, i: jd.linalg.dominant_subspace(x[:, :2], 1),
    "linalg.matrix_function": lambda x, m, i: jd.linalg.matrix_function(x[:, :2], jnp.exp),
    "linalg.polar": lambda x, m, i: jd.linalg.polar(x),
    "linalg.low_rank": lambda x, m, i: jd.linalg.low_rank(x, 1),
    "linalg.align": lambda x, m, i: jd.linalg.align(x.T, jnp.cos(x.T)),
}


def with_derivatives(op):
    """Gives y, the pullback of cos(y), and the tangent along cos(x).

    Along x or y themselves, the derivatives of an op that ignores scale would all be zero.
    """

    def run(x, mask, ids):
        y, pullback = jax.vjp(lambda x: op(x, mask, ids), x)
        _, tangent = jax.jvp(lambda x: op(x, mask, ids), (x,), (jnp.cos(x),))
        return y, pullback(jax.tree.map(jnp.cos, y)), tangent

    return run
