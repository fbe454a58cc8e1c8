"""The public `check_grads`: flattens a function, and checks it order by order."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdiff.testing._comparison import Comparison
from jaxdiff.testing._directions import on_host, placed_like
from jaxdiff.testing._modes import Arrays, Function, Modes, Point


def check_grads(
    fun: Callable[..., Any], args: Sequence[Any], *, order: int = 2, rtol: float | None = None
) -> None:
    """Checks the derivatives of `fun` at `args` against finite differences.

    Forward and reverse mode are checked, then each mode of each of those, up to `order`. A mode
    that JAX refuses for `fun`, as it does forward mode for a `jax.custom_vjp`, is left out. Each
    entry of the arguments is moved on its own; in large arguments, groups of entries are.
    The tolerance is relative, and the random weights are the same on every run. A narrow branch,
    such as a guard for 0/0, must have the derivatives of the function around it. The value that a
    rule returns must be the function's.

    The step follows each entry's size. If that estimate disagrees, steps from the rounding error
    upwards are tried, and a function in less than double precision is tried in float64 as well.
    Differences resolve only what moves the result, so check in float64 where you can, above all
    if the function cancels or its results differ greatly in size.

    Args:
        fun: A pure function that is smooth at `args`. It may return any pytree.
        args: Its positional arguments, as a tuple of pytrees. Real and complex leaves are
            differentiated. Other leaves, and entries that are NaN or infinite, are held fixed.
        order: The highest order to check.
        rtol: The relative error allowed on top of the differences' own. The default is the square
            root of the precision: 3e-4 in float32, 1e-8 in float64.

    Raises:
        AssertionError: If a value or derivative is not finite, if a derivative is wrong, or if no
            mode applies. The message names the mode, the order and the leaf.

    Examples:
        >>> jd.testing.check_grads(jd.normalize, ({"w": jnp.array([3e6, 4e6j])},))
        >>> jd.testing.check_grads(lambda x: x * jax.lax.stop_gradient(x), (3.0,))
        Traceback (most recent call last):
        AssertionError: forward mode, order 1: ... args[0] is 3, but finite differences give 6 ...
    """
    __tracebackhide__ = True
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"check_grads: `args` must be a tuple of arguments, got {type(args).__name__}. "
            "For one argument, write (x,)."
        )
    if isinstance(order, bool) or not isinstance(order, int | np.integer) or order < 1:
        raise ValueError(f"check_grads: `order` must be an integer of at least 1, got {order!r}.")
    if rtol is not None and not 0 <= rtol < 1:
        raise ValueError(f"check_grads: `rtol` must be at least 0 and below 1, got {rtol!r}.")

    with jax.default_matmul_precision("highest"):  # A GPU's default has three digits.
        function, point = _flattened(fun, tuple(args))
        level = [function]
        for _ in range(order):
            found = [Modes(f, point) for f in level]
            for modes in found:
                with np.errstate(all="ignore"):  # Far steps may leave the function's domain.
                    Comparison(modes, rtol).run()
            level = [f for modes in found for f in modes.derivatives.values()]


def _flattened(fun: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Function, Point]:
    paths, tree = jax.tree.flatten_with_path(args)
    leaves = [
        jnp.asarray(x) if isinstance(x, float | complex | np.inexact) or _is_numeric(x) else x
        for _, x in paths
    ]
    moving = [i for i, x in enumerate(leaves) if _is_differentiable(x)]
    point = Point(
        [leaves[i] for i in moving], [f"args{jax.tree_util.keystr(paths[i][0])}" for i in moving]
    )

    def results(xs: Arrays) -> dict[str, jax.Array]:
        moved = dict(zip(moving, xs, strict=True))
        result = fun(*jax.tree.unflatten(tree, [moved.get(i, x) for i, x in enumerate(leaves)]))
        named = [
            (jax.tree_util.keystr(path), jnp.asarray(y) if isinstance(y, float) else y)
            for path, y in jax.tree.leaves_with_path(result)
        ]
        return {f"result{n}" if n else "the result": y for n, y in named if _is_differentiable(y)}

    if not moving:
        raise TypeError("check_grads: `args` holds no real or complex value. Write 1.0 for 1.")
    # The function may donate what it is given.
    outputs = list(results([placed_like(x, on_host(x)) for x in point.leaves]))
    if not outputs:
        raise TypeError("check_grads: the function returns no real or complex JAX array to check.")
    return Function(lambda xs: list(results(xs).values()), outputs), point


def _is_numeric(x: Any) -> bool:
    return isinstance(x, np.ndarray) and jnp.issubdtype(x.dtype, jnp.number)


def _is_differentiable(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.inexact) and x.size > 0
