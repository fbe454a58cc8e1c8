"""Which leaves of a pytree are parameters, and those leaves as one real vector."""

import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jaxdiff._inputs import common_dtype, working_dtype
from jaxdiff._sharding import placed, placed_like


def is_parameter(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return jnp.issubdtype(leaf.dtype, jnp.inexact)
    return isinstance(leaf, float | complex)


def settings(tree: Any) -> list[bool]:
    """For each leaf, whether it is a Python number in an Equinox module, such as a dropout rate.

    Equinox never traces or differentiates those, and its layers rely on that.
    """
    module = getattr(sys.modules.get("equinox"), "Module", ())
    return [
        isinstance(node, module) and type(leaf) in (int, float, complex)
        for node in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, module))
        for leaf in jax.tree.leaves(node)
    ]


def traced_leaves(tree: Any, *, integers: bool) -> list[bool]:
    """For each leaf, whether to trace it: arrays, Python floats and, if asked, Python integers."""

    def is_traced(leaf: Any) -> bool:
        if isinstance(leaf, np.ndarray | np.generic):
            return leaf.dtype.kind not in "OSUMm"
        if isinstance(leaf, int):
            return integers and not isinstance(leaf, bool)
        return isinstance(leaf, jax.Array | float | complex)

    pairs = zip(jax.tree.leaves(tree), settings(tree), strict=True)
    return [is_traced(leaf) and not fixed for leaf, fixed in pairs]


def parameters(op: str, tree: Any) -> Any:
    """`tree` with arrays for its real and complex leaves, and `None` for the rest."""
    paths, structure = jax.tree.flatten_with_path(tree)
    leaves = []
    for (path, leaf), fixed in zip(paths, settings(tree), strict=True):
        if type(leaf) is int and not fixed:
            raise TypeError(
                f"{op}: params{jax.tree_util.keystr(path)} is the integer {leaf}. Write {leaf}.0 "
                "to optimise it, or keep it out of the parameters."
            )
        leaves.append(jnp.asarray(leaf) if is_parameter(leaf) and not fixed else None)
    found = jax.tree.unflatten(structure, leaves)
    if not any(x.size for x in jax.tree.leaves(found)):
        raise TypeError(
            f"{op}: the parameters hold no real or complex entry. Convert integers, and numbers "
            "in an Equinox module, with jnp.asarray(x, float)."
        )
    return found


def filled(found: Any, tree: Any) -> Any:
    """`found`, with the leaves of `tree` back in place of `None`."""
    return jax.tree.map(lambda x, y: y if x is None else x, found, tree, is_leaf=is_none)


def is_none(node: Any) -> bool:
    return node is None


def real_dtype(tree: Any) -> np.dtype:
    """The real dtype that the leaves promote to, which a loss of them has by default."""
    return jnp.finfo(common_dtype(*jax.tree.leaves(tree))).dtype


def conjugate(tree: Any) -> Any:
    return jax.tree.map(jnp.conj, tree)


class Layout:
    """Lays parameters end to end, a complex leaf as its real and then its imaginary parts.

    Checkpoints hold vectors in this order, so it must not change. On a mesh, every device holds
    the whole vector, and `unflatten` splits each leaf as its parameter is split.
    """

    def __init__(self, params: Any) -> None:
        self._leaves, self._tree = jax.tree.flatten(params)
        self.dtype = working_dtype(real_dtype(params))
        self._sizes = [x.size * (1 + jnp.iscomplexobj(x)) for x in self._leaves]
        self.size = sum(self._sizes)

    def flatten(self, tree: Any) -> jax.Array:
        leaves = [jnp.asarray(x) for x in jax.tree.leaves(tree) if is_parameter(x)]
        if (got := _shapes(leaves)) != (expected := _shapes(self._leaves)):
            raise ValueError(
                f"bfgs: got a gradient with leaves of shapes {got}, for parameters of shapes "
                f"{expected}. Differentiate with respect to exactly the parameters that you pass."
            )
        leaves = [placed(x, PartitionSpec()) for x in leaves]
        parts = [
            part.ravel().astype(self.dtype)
            for x, like in zip(leaves, self._leaves, strict=True)
            for part in ((x.real, x.imag) if jnp.iscomplexobj(like) else (x.real,))
        ]
        return placed(jnp.concatenate(parts), PartitionSpec())

    def unflatten(self, vector: jax.Array) -> Any:
        leaves = []
        for part, like in zip(lax.split(vector, self._sizes), self._leaves, strict=True):
            if jnp.iscomplexobj(like):
                part = lax.complex(part[: like.size], part[like.size :])
            leaves.append(placed_like(part.reshape(like.shape).astype(like.dtype), like))
        return jax.tree.unflatten(self._tree, leaves)


def _shapes(leaves: Sequence[jax.Array]) -> list[tuple[int, ...]]:
    return [x.shape for x in leaves]
