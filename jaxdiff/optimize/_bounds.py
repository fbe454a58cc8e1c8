"""The `bounds` of `minimize`: their checks, and the box that they span."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdiff._inputs import as_array, is_concrete
from jaxdiff._sharding import split_alike
from jaxdiff.optimize._parameters import is_none
from jaxdiff.optimize._vector import Arrays, Space, Vector, where


class Box(NamedTuple):
    """With no bounds both are None, and nothing is computed."""

    lower: Vector | None = None
    upper: Vector | None = None

    @classmethod
    def of(cls, bounds: tuple[Arrays, Arrays] | None, like: Arrays, space: Space) -> "Box":
        def spread(bound: jax.Array, x: jax.Array) -> jax.Array:
            full = split_alike(
                x, jnp.broadcast_to(jnp.asarray(bound).astype(x.real.dtype), x.shape)
            )[1]
            return jax.lax.complex(full, full) if jnp.iscomplexobj(x) else full

        return cls(*(space.pack(list(map(spread, side, like))) for side in bounds or ()))

    def clip(self, x: Vector) -> Vector:
        """The nearest point. Unlike `jnp.clip`, it has the whole slope of `x` on a bound."""
        if self.lower is None or self.upper is None:
            return x
        inside = where(x < self.lower, self.lower, where(x > self.upper, self.upper, x))
        return where(self.lower <= self.upper, inside, jnp.nan)

    def active(self, x: Vector, grad: Vector) -> Vector:
        """The entries that the gradient presses against a bound."""
        if self.lower is None or self.upper is None:
            return x.full(False)
        pressed = ((x <= self.lower) & (grad > 0)) | ((x >= self.upper) & (grad < 0))
        return pressed | (self.lower == self.upper)

    def touches(self, x: Vector) -> Vector:
        """The entries that lie on a bound."""
        if self.lower is None or self.upper is None:
            return x.full(False)
        return (x <= self.lower) | (x >= self.upper)

    def projected(self, x: Vector, grad: Vector) -> Vector:
        """The part of the gradient that vanishes at a minimum."""
        return grad if self.lower is None else where(self.active(x, grad), 0, grad)


def checked_bounds(bounds: Any, params: Any, found: Any) -> tuple[Arrays, Arrays] | None:
    """A lower and an upper bound for each leaf of `found`, the optimised part of `params`."""
    if bounds is None:
        return None
    if not isinstance(bounds, tuple) or len(bounds) != 2:
        raise TypeError(
            "minimize: `bounds` must be a tuple (lower, upper), and not SciPy's list of pairs; "
            f"got {bounds!r}. Write bounds=(0, None) to keep every parameter from being negative."
        )
    lower = _side("lower", bounds[0], -np.inf, params, found)
    upper = _side("upper", bounds[1], np.inf, params, found)
    for (path, _), low, high in zip(jax.tree.leaves_with_path(found), lower, upper, strict=True):
        if is_concrete(low) and is_concrete(high):
            low, high = jax.device_get((low, high))
            if not np.all((low <= high) & (low < np.inf) & (high > -np.inf)):
                raise ValueError(
                    f"minimize: no value of params{jax.tree_util.keystr(path)} lies between the "
                    f"bounds {low} and {high}. Pass bounds=(lower, upper), with None for no bound."
                )
    return lower, upper


def _side(side: str, prefix: Any, none: float, params: Any, found: Any) -> list[Any]:
    tree: Any
    given, tree = jax.tree.flatten(prefix, is_leaf=is_none)
    try:
        subtrees = tree.flatten_up_to(found)
    except ValueError as error:
        raise ValueError(
            f"minimize: the {side} bounds have the structure {tree}, which is no prefix of that of "
            f"`params`, {jax.tree.structure(params)}. Give one bound for all, or one for each leaf "
            "in the same containers. For an array, give an array and not a list."
        ) from error
    spread = [b for b, sub in zip(given, subtrees, strict=True) for _ in jax.tree.leaves(sub)]
    checked = []
    for (path, x), bound in zip(jax.tree.leaves_with_path(found), spread, strict=True):
        name = f"the {side} bound of params{jax.tree_util.keystr(path)}"
        if bound is not None:
            array = as_array("minimize", name, bound)
            if jnp.iscomplexobj(x) or jnp.iscomplexobj(array):
                raise TypeError(
                    f"minimize: {name} cannot apply, since complex numbers have no order. Give "
                    "None for it, or make the real and imaginary parts leaves of their own."
                )
            trailing = zip(array.shape[::-1], x.shape[::-1], strict=False)
            if array.ndim > x.ndim or any(m not in (1, n) for m, n in trailing):
                raise ValueError(
                    f"minimize: {name} has shape {array.shape}, which does not broadcast to "
                    f"{x.shape}. Give a scalar, or an array of that shape."
                )
        # Python numbers stay as they are, so that they can be compared under `jit` too.
        checked.append(none if bound is None else float(bound) if type(bound) is int else bound)
    return checked
