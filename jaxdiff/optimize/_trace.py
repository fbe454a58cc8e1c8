"""Traces a user's function to a jaxpr whose operands include everything that it closes over."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr

from jaxdiff._core.compat import open_jaxpr, without_consts
from jaxdiff._core.ir import replaced
from jaxdiff.optimize._parameters import traced_leaves
from jaxdiff.optimize._precision import at_full_precision


class Traced(NamedTuple):
    jaxpr: Jaxpr  # Its constants and inputs are `operands`, then the leaves of the unknown.
    operands: list[Any]
    tree: Any  # The structure of its results.


def trace(fun: Callable[[Any, Any], Any], x: Sequence[Any], args: Any, *, integers: bool) -> Traced:
    """Traces `fun(x, args)` afresh. `integers` says whether to trace Python's, too."""
    leaves, tree = jax.tree.flatten(args)
    traced = traced_leaves(args, integers=integers)
    dynamic = list(compress(leaves, traced))

    # A new function, so that JAX reuses no trace whose closed-over values have changed.
    def flat(dynamic: list[Any], x: Sequence[Any]) -> Any:
        return fun(x, jax.tree.unflatten(tree, replaced(leaves, traced, dynamic)))

    closed, shapes = jax.make_jaxpr(flat, return_shape=True)(dynamic, x)
    jaxpr, consts = open_jaxpr(closed)
    jaxpr = at_full_precision(without_consts(jaxpr))
    return Traced(jaxpr, [*consts, *dynamic], jax.tree.structure(shapes))


def apply(jaxpr: Jaxpr, operands: Sequence[Any], x: Sequence[jax.Array]) -> list[jax.Array]:
    """Evaluates the jaxpr of a `Traced`. The results are not weakly typed."""
    n = len(jaxpr.constvars)
    results = jax.core.eval_jaxpr(jaxpr, operands[:n], *operands[n:], *x)
    return [
        jax.lax.convert_element_type(y, y.dtype) if y.weak_type else y
        for y in map(jnp.asarray, results)
    ]


def is_traceable(fun: Callable[..., Any], *args: Any, closed: bool = False) -> bool:
    """Whether JAX has every rule that the derivatives taken in `fun` need.

    A rule that is first traced now may close over a value of a trace that has ended. Older JAX lets
    that pass, but it shows if `fun` is `closed`: if it has no traced value but `args`.
    """
    try:
        _, consts = open_jaxpr(jax.make_jaxpr(lambda *args: fun(*args))(*args))
    except Exception:  # Each primitive fails in its own way, many with a bare assertion.
        return False
    return not (closed and any(isinstance(x, jax.core.Tracer) for x in consts))
