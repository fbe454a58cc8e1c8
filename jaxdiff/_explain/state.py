"""What a call may change in its arguments: refs, containers, donated arrays and NNX models."""

import contextlib
import copy
import dataclasses
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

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
    leaves = jax.tree.leaves_with_path(_opened(result))
    paths = [f"result{jax.tree_util.keystr(p)}" for p, _ in leaves]
    arguments, n = Arguments(fun, ((), ()), *call), len(paths)
    return [paths[i] if i < n else arguments.path(i - n) for i, _ in _outputs(result, call, before)]


def _opened(tree: Any) -> Any:
    """A dataclass that JAX does not know would be one leaf."""

    def fields(x: Any) -> dict[str, Any]:
        return {field.name: getattr(x, field.name, None) for field in dataclasses.fields(x)}

    return jax.tree.map(
        lambda x: _opened(fields(x)) if hasattr(type(x), "__dataclass_fields__") else x, tree
    )


def _outputs(result: Any, call: Any, before: Sequence[Any]) -> Iterator[tuple[int, Any]]:
    returned, old = jax.tree.leaves(result), set(map(id, before))
    if any(type(x) is not compat.ARRAY for x in returned):
        returned = jax.tree.leaves(_opened(result))
    for i, x in enumerate((*returned, *jax.tree.leaves(call))):
        if type(x) is compat.ARRAY:  # `isinstance` takes microseconds, which a step would feel.
            if (i < len(returned) or id(x) not in old) and is_inexact(x):
                yield i, x
        elif isinstance(x, jax.Ref):
            yield from [(i, x[...])] * is_inexact(x)
        elif (i < len(returned) or id(x) not in old) and is_float(x):
            yield i, x


class Keeper:
    """Copies what a step may donate or change. It learns which arrays the step leaves intact."""

    def __init__(self) -> None:
        self._is_spared: defaultdict[int, dict[int, bool]] = defaultdict(dict)

    def keep(self, leaves: Sequence[Any]) -> list[Any]:
        known = self._is_spared[len(leaves)]
        kept = [x if type(x) is compat.ARRAY else _copied(x) for x in leaves]
        chosen = [i for i, x in enumerate(kept) if not known.get(i) and _is_intact(x)]
        copies = (x for group in together(_copies, [kept[i] for i in chosen]) for x in group)
        for i, x in zip(chosen, copies, strict=True):
            kept[i] = x
        return kept

    def learn(self, leaves: Sequence[Any]) -> None:
        """Takes the same leaves, after the step."""
        known = self._is_spared[len(leaves)]
        for i, x in enumerate(leaves):
            if type(x) is compat.ARRAY or isinstance(x, jax.Array):
                known[i] = known.get(i, True) and not x.is_deleted()


def _copied(x: Any) -> Any:
    if isinstance(x, jax.Ref):
        return jax.new_ref(x[...])
    if isinstance(x, np.random.Generator | np.random.RandomState):
        return copy.deepcopy(x)
    is_record = isinstance(x, np.ndarray) or (hasattr(x, "__dict__") and not callable(x))
    with contextlib.suppress(TypeError):
        return copy.copy(x) if is_record and not isinstance(x, jax.Array) else x
    return x


def _is_intact(x: Any) -> bool:
    return isinstance(x, jax.Array) and not x.is_deleted()


def is_readable(x: Any) -> bool:
    """Whether it holds floats that this process can read."""
    return is_float(x) and (
        not isinstance(x, jax.Array) or (_is_intact(x) and x.is_fully_addressable)
    )


def equal(x: Any, y: Any) -> bool:
    return np.shape(x) == np.shape(y) and np.array_equal(x, y, equal_nan=True)


def together(fun: Callable[[Sequence[Any]], Any], arrays: Sequence[Any]) -> list[Any]:
    """One call for all the arrays, or one for each if they lie on different devices."""
    try:
        return [fun(arrays)] if arrays else []
    except ValueError:
        return [fun([x]) for x in arrays]


@jax.jit
def _copies(arrays: Sequence[Any]) -> list[Any]:
    return [x.copy() for x in arrays]
