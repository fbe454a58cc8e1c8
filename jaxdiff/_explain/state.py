"""What a call may change in its arguments: refs, containers, and the models of Flax NNX."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jaxdiff._core import compat
from jaxdiff._core.arguments import Arguments, is_float
from jaxdiff._core.ir import is_inexact


def rebuilt(like: Any, leaves: Sequence[Any]) -> Any:
    """A tree of the same structure, with other leaves. Variables that were one stay one."""
    variable = getattr(sys.modules.get("flax.nnx"), "Variable", ())
    new = jax.tree.unflatten(jax.tree.structure(like), leaves)
    first: dict[int, Any] = {}

    def tied(old: Any, x: Any) -> Any:
        return first.setdefault(id(old), x) if isinstance(old, variable) else x

    return jax.tree.map(tied, like, new, is_leaf=lambda x: isinstance(x, variable))


def outputs(result: Any, call: tuple[Any, Any], before: Sequence[Any]) -> list[Any]:
    """The floats that a call has returned, or has put into arguments whose leaves were `before`."""
    return [x for _, x in _outputs(result, call, before)]


def output_paths(
    fun: Callable[..., Any], result: Any, call: tuple[Any, Any], before: Sequence[Any]
) -> list[str]:
    """The name of each of those."""
    paths = [f"result{jax.tree_util.keystr(p)}" for p, _ in jax.tree.leaves_with_path(result)]
    arguments, n = Arguments(fun, ((), ()), *call), len(paths)
    return [paths[i] if i < n else arguments.path(i - n) for i, _ in _outputs(result, call, before)]


def _outputs(result: Any, call: Any, before: Sequence[Any]) -> Iterator[tuple[int, Any]]:
    returned, old = jax.tree.leaves(result), set(map(id, before))
    for i, x in enumerate((*returned, *jax.tree.leaves(call))):
        if type(x) is compat.ARRAY:  # `isinstance` takes microseconds, which a step would feel.
            if (i < len(returned) or id(x) not in old) and is_inexact(x):
                yield i, x
        elif isinstance(x, jax.Ref):
            yield from [(i, x[...])] * is_inexact(x)
        elif (i < len(returned) or id(x) not in old) and is_float(x):
            yield i, x
