"""Traces a fixed-point map to a jaxpr whose operands include everything it closes over."""

from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr

from jaxdiff._core.compat import open_jaxpr, without_consts
from jaxdiff._core.ir import is_inexact, replaced
from jaxdiff._inputs import as_array
from jaxdiff._sharding import spec_of, vary_alike
from jaxdiff.optimize._parameters import traced_leaves

Arrays = list[jax.Array]


class Step(NamedTuple):
    """One application of the user's function, and the values to apply it to."""

    jaxpr: Jaxpr  # Its constants and inputs are `params`, then the iterate's leaves.
    params: list[Any]
    init: Arrays
    tree: Any


def apply(jaxpr: Jaxpr, params: list[Any], x: Arrays) -> Arrays:
    """Evaluates the jaxpr of a `Step`."""
    n = len(jaxpr.constvars)
    results = jax.core.eval_jaxpr(jaxpr, params[:n], *params[n:], *x)
    return [lax.convert_element_type(y, leaf.dtype) for y, leaf in zip(results, x, strict=True)]


def trace_step(fun: Callable[..., Any], init: Any, args: tuple[Any, ...]) -> Step:
    """Traces `fun`, with `init` cast to the types that the iteration settles on."""
    named, tree = jax.tree.flatten_with_path(init)
    if not named:
        raise ValueError(f"fixed_point: `init` holds no array, got {init!r}. Pass a first guess.")
    names = [f"init{jax.tree_util.keystr(path)}" for path, _ in named]
    x = [_as_inexact(name, leaf) for name, (_, leaf) in zip(names, named, strict=True)]
    leaves, args_tree = jax.tree.flatten(args)
    traced = traced_leaves(args, integers=False)
    dynamic = list(compress(leaves, traced))

    def flat(dynamic: list[Any], x: Arrays) -> Arrays:
        args = jax.tree.unflatten(args_tree, replaced(leaves, traced, dynamic))
        structure: Any
        results, structure = jax.tree.flatten(fun(jax.tree.unflatten(tree, x), *args))
        if structure != tree:
            raise TypeError(
                f"fixed_point: `fun` returns the structure {structure}, but `init` has {tree}. "
                "Return the next iterate alone, in the same containers."
            )
        return vary_alike(*map(_checked_result, names, x, results), *x)[: len(x)]

    # A leaf's new type can change that of the next, so in the worst case they settle one by one.
    for _ in range(len(x) + 2):
        # The fresh lambda keeps JAX from reusing a trace whose closed-over values have changed.
        closed = jax.make_jaxpr(lambda *operands: flat(*operands))(dynamic, x)
        previous, x = x, list(map(_cast, x, closed.out_avals))
        if all(old is new for old, new in zip(previous, x, strict=True)):
            break
    else:
        raise TypeError(
            "fixed_point: `fun` changes the sharding of its iterate on every step. End it with "
            "`jax.sharding.reshard` to the sharding of `init`."
        )
    jaxpr, consts = open_jaxpr(closed)
    x = [lax.convert_element_type(leaf, leaf.dtype) for leaf in x]
    return Step(without_consts(jaxpr), [*consts, *dynamic], x, tree)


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
    missing = aval.manual_axis_type.varying - jax.typeof(x).manual_axis_type.varying
    return lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x
