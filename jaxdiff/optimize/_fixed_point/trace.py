"""Traces a fixed-point map, and finds the types that its iterates settle on."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdiff._core.inner import for_solver
from jaxdiff._core.ir import is_inexact
from jaxdiff._inputs import as_array
from jaxdiff._sharding import spec_of, vary_alike, vary_over
from jaxdiff.optimize._trace import Traced, trace
from jaxdiff.optimize._vector import Arrays


def trace_step(fun: Callable[..., Any], init: Any, args: tuple[Any, ...]) -> tuple[Traced, Arrays]:
    """Returns the trace of `fun`, and the leaves of `init` with the types that it takes."""
    named, tree = jax.tree.flatten_with_path(init)
    if not named:
        raise ValueError(f"fixed_point: `init` holds no array, got {init!r}. Pass a first guess.")
    names = [f"init{jax.tree_util.keystr(path)}" for path, _ in named]
    x = [_as_inexact(name, leaf) for name, (_, leaf) in zip(names, named, strict=True)]

    def checked(x: Arrays, args: tuple[Any, ...]) -> Any:
        structure: Any
        results, structure = jax.tree.flatten(fun(jax.tree.unflatten(tree, x), *args))
        if structure != tree:
            raise TypeError(
                f"fixed_point: `fun` returns the structure {structure}, but `init` has {tree}. "
                "Return the next iterate alone, in the same containers."
            )
        results = vary_alike(*map(_checked_result, names, x, results), *x)[: len(x)]
        return jax.tree.unflatten(tree, results)

    # A leaf's new type can change that of the next, so in the worst case they settle one by one.
    for _ in range(len(x) + 2):
        step = trace(for_solver(checked), x, args, integers=False)
        previous, x = x, list(map(_cast, x, (var.aval for var in step.jaxpr.outvars)))
        if all(old is new for old, new in zip(previous, x, strict=True)):
            return step, [lax.convert_element_type(leaf, leaf.dtype) for leaf in x]
    raise TypeError(
        "fixed_point: `fun` changes the sharding of its iterate on every step. End it with "
        "`jax.sharding.reshard` to the sharding of `init`."
    )


def _as_inexact(name: str, leaf: Any) -> jax.Array:
    """Integers become weakly typed floats, so that `fun` decides their precision."""
    x = as_array("fixed_point", name, leaf)
    with jax.numpy_dtype_promotion("standard"):
        return x if is_inexact(x) else x * 1.0


def _checked_result(name: str, x: jax.Array, result: Any) -> jax.Array:
    y = as_array("fixed_point", name.replace("init", "fun(init)", 1), result)
    if y.shape != x.shape:
        raise ValueError(
            f"fixed_point: `{name}` has shape {x.shape}, but `fun` returns shape {y.shape} for it. "
            "Every iterate has one shape: start from an array of the solution's shape."
        )
    if jax.typeof(y).weak_type and (jnp.iscomplexobj(x) or not jnp.iscomplexobj(y)):
        return y if y.dtype == x.dtype else y.astype(x.dtype)
    adapts = jax.typeof(x).weak_type and (jnp.iscomplexobj(y) or not jnp.iscomplexobj(x))
    if y.dtype != x.dtype and not (adapts and is_inexact(y)):
        fix = f"Cast `{name}` to {y.dtype}, or the" if is_inexact(y) else "Cast the"
        raise TypeError(
            f"fixed_point: `{name}` has dtype {x.dtype}, but `fun` returns {y.dtype} for it. "
            f"Every iterate has one real or complex dtype. {fix} result to {x.dtype}."
        )
    return y


def _cast(x: jax.Array, aval: Any) -> jax.Array:
    """Gives `x` the dtype and the sharding of `aval`. Returns `x` itself if it has them."""
    if x.dtype != aval.dtype or (jax.typeof(x).weak_type and not aval.weak_type):
        x = lax.convert_element_type(x, aval.dtype)
    spec = tuple(aval.sharding.spec)
    if spec_of(x) != spec + (None,) * (x.ndim - len(spec)):
        x = jax.sharding.reshard(x, aval.sharding)
    return vary_over(aval.manual_axis_type.varying, x)
