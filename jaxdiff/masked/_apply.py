"""Any function, on the entries that count.

Masking a function's result does not protect its gradient: the zero cotangent of a masked entry
meets an infinite slope, and the NaN is summed into every parameter. No constant is a safe input for
every function, but an entry that counts is one: if its slope is not finite, neither is the true
gradient. So one such entry stands in for the masked ones, and if there is none, nothing runs.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxdiff._fill import as_fill
from jaxdiff._inputs import as_array, as_mask, is_concrete, stretches_to
from jaxdiff._sharding import varying_axes
from jaxdiff.masked._select import keep

_OP = "masked.apply"


def apply(fun: Callable[..., Any], mask: ArrayLike, *args: Any, fill: Any = 0) -> Any:
    """Returns `fun` of each entry or row that counts, and `fill` for the others.

    `fun` is mapped, as by `jax.vmap`, over the first `mask.ndim` axes of `args`: it gets entries
    if the mask has their rank, and rows if it is shorter. Masked ones add exactly 0 to every
    derivative, including those of parameters that `fun` closes over, even when nothing counts.

    It saves no work: at masked positions, `fun` runs on a copy of an entry that counts. If nothing
    counts it is skipped, except under `vmap` with a batched mask. There it runs on zeros, and the
    parameters that it closes over may be copied for each member of the batch.

    In `shard_map`, every shard must reach the call if the mask varies, since a shard on which
    nothing counts borrows an entry from another. Values that `fun` closes over must suit it too.

    Args:
        fun: A pure function of one entry or row of each argument. It may return a pytree.
        mask: True where an entry or row counts.
        *args: Pytrees of arrays that all begin with the axes of `mask`. Let `fun` close over
            anything else.
        fill: The result where `mask` is False, or a pytree with one for each result.

    Examples:
        >>> x = jnp.array([4.0, 0.0, -1.0])
        >>> print(jax.grad(lambda x: jd.masked.apply(jnp.log, x > 0, x).sum())(x))
        [0.25 0.   0.  ]
    """
    if not callable(fun):
        raise TypeError(
            f"{_OP}: `fun` must be callable, got {type(fun).__name__}. "
            "The order is apply(fun, mask, *args)."
        )
    mask = as_mask(_OP, "mask", mask)
    leaves, tree = _leaves(args, mask.shape)
    leaves, some = _replace_masked(mask, leaves)

    def mapped(*leaves: jax.Array) -> Any:
        return jax.tree.map(jnp.asarray, fun(*jax.tree.unflatten(tree, leaves)))

    for _ in range(mask.ndim):
        mapped = jax.vmap(mapped)

    def skipped(*leaves: jax.Array) -> Any:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(mapped, *leaves))

    if is_concrete(some):  # An eager `cond` would compile on every call.
        results = (mapped if some else skipped)(*leaves)
    else:
        # Under vmap both branches run, but JAX stops the gradient into the one not taken.
        results = lax.cond(some, mapped, skipped, *leaves)
    return _filled(mask, results, fill)


def _leaves(args: tuple[Any, ...], shape: tuple[int, ...]) -> tuple[list[jax.Array], Any]:
    """Flattens `args`, and checks that all begin with the same axes, and that `shape` fits them."""
    paths, tree = jax.tree.flatten_with_path(args)
    if not paths:
        raise TypeError(f"{_OP}: got no array to map `fun` over. Call apply(fun, mask, x).")
    names = [f"args{jax.tree_util.keystr(path)}" for path, _ in paths]
    leaves = [
        leaf if _is_key(leaf) else as_array(_OP, name, leaf)
        for name, (_, leaf) in zip(names, paths, strict=True)
    ]
    batch = leaves[0].shape[: len(shape)]
    for name, leaf in zip(names, leaves, strict=True):
        leading = leaf.shape[: len(shape)]
        if not stretches_to(shape, leading):
            raise ValueError(
                f"{_OP}: `{name}` has shape {leaf.shape}, which does not begin with the shape "
                f"{shape} of `mask`. Move the masked axes to the front, or, if all entries share "
                "this argument, let `fun` close over it."
            )
        if leading != batch:
            raise ValueError(
                f"{_OP}: `{name}` has shape {leaf.shape} and `{names[0]}` has {leaves[0].shape}, "
                f"but both must begin with the same {len(shape)} axes. Broadcast them first."
            )
    return leaves, tree


def _is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _over(mask: jax.Array, x: jax.Array) -> jax.Array:
    """Lines `mask` up with the leading axes of `x`."""
    return jnp.expand_dims(mask, range(mask.ndim, x.ndim))


@jax.jit
def _replace_masked(mask: jax.Array, leaves: list[jax.Array]) -> tuple[list[jax.Array], jax.Array]:
    """Puts the first entry that counts in place of the masked ones, and tells if there is one."""
    batch = leaves[0].shape[: mask.ndim]
    size = math.prod(batch)
    position = jnp.zeros(batch, int)
    for axis, length in enumerate(batch):
        position = position * length + lax.broadcasted_iota(position.dtype, batch, axis)
    position = keep(mask, position, size)
    least = jnp.min(position, initial=size)
    first, some = mask & (position == least), least < size

    # In shard_map, the gradient of a shared parameter is summed across devices inside `fun`, so
    # all of them must take one branch. A device on which nothing counts borrows an entry.
    devices = tuple(sorted(varying_axes(mask), key=str))
    if devices:
        index = lax.axis_index(devices)
        lender = lax.pmax(keep(some, index, -1), devices)

    def replace(x: jax.Array) -> jax.Array:
        if _is_key(x):
            return jax.random.wrap_key_data(
                replace(jax.random.key_data(x)), impl=jax.random.key_impl(x)
            )
        # A sum of one term, unlike a gather, leaves the rows on their devices.
        chosen = keep(_over(first, x), lax.stop_gradient(x))
        dtype = np.uint8 if x.dtype == bool else x.dtype
        entry = jnp.sum(chosen, tuple(range(mask.ndim)), dtype=dtype, keepdims=True)
        if devices:
            entry = jnp.where(some, entry, lax.psum(keep(index == lender, entry), devices))
        return keep(_over(mask, x), x, entry)

    return [replace(x) for x in leaves], lender >= 0 if devices else some


def _filled(mask: jax.Array, results: Any, fill: Any) -> Any:
    leaves, tree = jax.tree.flatten(results)
    if any(map(_is_key, leaves)):
        raise TypeError(
            f"{_OP}: `fun` returns a PRNG key, for which no `fill` can stand in. "
            "Split the keys outside `fun`, or return `jax.random.key_data(key)`."
        )
    fill_tree: Any
    fills, fill_tree = jax.tree.flatten(fill)
    if jax.tree_util.treedef_is_leaf(fill_tree) and fills:
        fills *= len(leaves)
    elif fill_tree != tree:
        raise ValueError(
            f"{_OP}: `fill` has the structure {fill_tree}, but `fun` returns {tree}. "
            "Pass one value for all results, or one for each."
        )
    fills = [as_fill(_OP, "fill", f, y.dtype, y.shape) for f, y in zip(fills, leaves, strict=True)]
    return jax.tree.unflatten(tree, _select(mask, leaves, fills))


@jax.jit
def _select(mask: jax.Array, leaves: list[jax.Array], fills: list[jax.Array]) -> list[jax.Array]:
    return [keep(_over(mask, y), y, fill) for y, fill in zip(leaves, fills, strict=True)]
