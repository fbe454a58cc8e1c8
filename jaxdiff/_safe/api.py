"""The public `safe`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

from jaxdiff._core import compat
from jaxdiff._core.depth import within_recursion_limit
from jaxdiff._core.walk import Scope
from jaxdiff._safe.activity import Reach
from jaxdiff._safe.build import Builder
from jaxdiff._safe.cuts import is_perturbed, reroute
from jaxdiff._safe.frame import Frame
from jaxdiff._safe.kinks import KinkBuilder
from jaxdiff._safe.masks import ALL, NONE, Mask
from jaxdiff._safe.program import Node

F = TypeVar("F", bound=Callable[..., Any])


def safe(fun: F, *, has_aux: bool = False, kinks: bool = True) -> F:
    """Returns `fun` with the same values, and with discarded entries cut out of its derivatives.

    An entry that cannot reach the output, because a `where`, a mask, a clip, a maximum or an index
    drops it, adds exactly zero to every derivative, whatever it holds. That is so in reverse and
    forward mode and at every order. A true singularity on a live path stays non-finite.

    Args:
        fun: A function that `jax.jit` could trace. Arguments that are not traced already, such as
            strings, Python numbers and NumPy arrays, reach it as they are.
        has_aux: Whether `fun` returns a pair, whose second part must not keep entries alive.
            That part keeps its values and plain JAX's derivatives.
        kinks: Whether the root of a sum of squares that are all zero has zero derivatives, as
            `jaxdiff.norm` has. The square of such a root keeps its true Hessian.

    Examples:
        >>> def loss(x):
        ...     return jnp.where(x > 0, jnp.sqrt(x), 0.0).sum()
        >>> x = jnp.array([-1.0, 4.0])
        >>> print(jax.grad(loss)(x), jax.grad(jd.safe(loss))(x))
        [ nan 0.25] [0.   0.25]
    """
    if not callable(fun):
        raise TypeError(
            f"safe: expected a function, got {type(fun).__name__}. "
            "Write `jd.safe(loss)(x)`, not `jd.safe(loss(x))`."
        )
    for name, flag in (("has_aux", has_aux), ("kinks", kinks)):
        if not isinstance(flag, bool):
            raise TypeError(f"safe: `{name}` must be True or False, got {flag!r}.")

    @functools.wraps(fun, updated=())
    def safe_fun(*args: Any, **kwargs: Any) -> Any:
        def call() -> Any:
            result = fun(*args, **kwargs)
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError(
                    "safe: with `has_aux=True` the function must return a pair (value, aux), but "
                    f"it returned {jax.tree.structure(result)}."
                )
            return result

        if not compat.is_transforming():
            return call()
        with within_recursion_limit("safe"):
            return _repaired(call, has_aux, KinkBuilder() if kinks else Builder())

    return cast(F, safe_fun)


def _repaired(call: Callable[[], Any], has_aux: bool, builder: Builder) -> Any:
    seen: dict[str, Any] = {}

    def flat() -> list[Any]:
        result = call()
        leaves, seen["tree"] = jax.tree.flatten(result)
        seen["main"] = len(jax.tree.leaves(result[0])) if has_aux else len(leaves)
        traced = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)}
        seen["leaves"] = [None if i in traced else x for i, x in enumerate(leaves)]
        seen["traced"] = list(traced)
        return list(traced.values())

    # The arguments are closed over, so only those that are traced already become inputs.
    scope = Scope.of(jax.make_jaxpr(flat)())
    tracers = [(var, x) for var, x in scope.consts if isinstance(x, jax.core.Tracer)]
    nodes = [builder.input(x, var.aval) for var, x in tracers]
    inputs = [x for _, x in tracers]
    program = builder.finish(nodes, builder.inline(scope, []))

    frame = Frame(program, inputs, builder, list(map(_activity, nodes, inputs)))
    is_main = [i < seen["main"] for i in seen["traced"]]
    results = frame.run([ALL if main else NONE for main in is_main])

    leaves = seen["leaves"]
    plain = frame.values.unfrozen()
    for i, main, node, value in zip(seen["traced"], is_main, program.outputs, results, strict=True):
        # The cuts are right for the main output alone.
        leaves[i] = value if main or not node.varies else reroute(value, plain[node])
    return jax.tree.unflatten(seen["tree"], leaves)


def _activity(node: Node, value: Any) -> tuple[Reach, Mask]:
    if not node.varies:
        return Reach.NEVER, NONE
    if compat.is_differentiated(value) or not node.is_array:
        return Reach.FULL, ALL
    return Reach.UNIFORM, Mask.later((), lambda: is_perturbed(value))
