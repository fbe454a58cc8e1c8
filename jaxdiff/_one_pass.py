"""Several reductions in one pass over memory, and in few kernels. None of this is differentiated.

On the CPU, XLA writes the operand of each long reduction to memory, but fuses that of a variadic
one. It does not split those into trees, which are what keeps a sum accurate, so that is done here.
"""

import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import lax

Arrays = Sequence[jax.Array]

_LANES = 256
FEW = 2**16  # XLA gives such a kernel to several threads, which fewer entries do not repay.


def suits(x: jax.Array, axes: tuple[int, ...]) -> bool:
    """Whether `axes` are long, last and whole: reshaping would gather a split array."""
    kept, mesh = x.ndim - len(axes), jax.typeof(x).sharding.mesh
    return (
        not jax.export.is_symbolic_dim(x.size)
        and axes == tuple(range(kept, x.ndim))
        and x.size >= FEW
        and math.prod(x.shape[kept:]) >= _LANES
        and all(n == 1 or name in mesh.manual_axes for name, n in mesh.shape.items())
    )


def reduced(
    xs: Arrays,
    starts: Sequence[float],
    merge: Callable[[Arrays, Arrays], Arrays],
    rank: int,
    fold: int,
) -> list[jax.Array]:
    """Reduces arrays of one shape over their last `rank` axes, which stay with length 1.

    Each stage merges groups of `fold`. Beyond 16, or 8 for a long merge, that is not vectorised.
    """
    kept = xs[0].shape[: xs[0].ndim - rank]
    initial = [np.array(start, x.dtype) for start, x in zip(starts, xs, strict=True)]

    def along(axis: int, parts: Arrays) -> Arrays:
        return lax.reduce(parts, initial, lambda a, b: list(merge(a, b)), (len(kept) + axis,))

    def whole(parts: Arrays) -> Arrays:
        parts = [x.reshape(*kept, -1) for x in parts]
        length = parts[0].shape[-1]
        # The members of a group lie whole SIMD registers apart, so that the loop vectorises.
        lanes = min(_LANES, length // (8 * fold) * 8)
        if not lanes:
            return along(0, parts)
        head = length - length % (fold * lanes)
        result = whole(along(1, [x[..., :head].reshape(*kept, -1, fold, lanes) for x in parts]))
        return merge(result, whole([x[..., head:] for x in parts])) if head < length else result

    return [x.reshape(*kept, *[1] * rank) for x in whole(xs)]
