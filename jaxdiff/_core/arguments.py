"""The arguments of a user's call: the names of their leaves, and which are differentiated."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxdiff._core.ir import is_inexact
from jaxdiff._inputs import static_integer

# What JAX raises when Python code reads a value that is being traced.
NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class Arguments:
    """The leaves of a call's non-static arguments, in the order in which `jax.jit` takes them."""

    def __init__(
        self,
        fun: Callable[..., Any],
        static: tuple[Sequence[int], Sequence[str]],
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> None:
        positions, names = static
        skipped = {i + len(args) if i < 0 else i for i in positions}
        self._fun = fun
        self._trees: list[tuple[int | str, Any]] = [
            *((i, arg) for i, arg in enumerate(args) if i not in skipped),
            *((name, kwargs[name]) for name in sorted(kwargs) if name not in names),
        ]
        self._paths: list[str] | None = None
        self.leaves = jax.tree.leaves([tree for _, tree in self._trees])

    def path(self, index: int) -> str:
        """How the function's body would spell leaf `index`. Only a fault pays for this."""
        if self._paths is None:
            self._paths = []
            for key, tree in self._trees:
                name = key if isinstance(key, str) else _parameter_name(self._fun, key)
                paths = jax.tree.leaves_with_path(tree)
                self._paths += [name + jax.tree_util.keystr(path) for path, _ in paths]
        return self._paths[index]


def positions_of(tool: str, argnums: Any) -> tuple[int, ...]:
    """Checks a tool's `argnums`."""
    given = argnums if isinstance(argnums, Sequence) else [argnums]
    positions = tuple(i for i in map(static_integer, given) if i is not None)
    if not positions or len(positions) != len(given):
        raise TypeError(
            f"{tool}: `argnums` must be a position or a tuple of positions, such as 0 or (0, 2), "
            f"got {argnums!r}. The arguments go in a second call: jaxdiff.{tool}(fun)(*args)."
        )
    return positions


def differentiated(
    tool: str, positions: Sequence[int], args: Sequence[Any], kwargs: dict[str, Any]
) -> list[bool]:
    """For each leaf of `(args, kwargs)`, whether it is differentiated."""
    for i in positions:
        if not -len(args) <= i < len(args):
            raise TypeError(
                f"{tool}: `argnums` names argument {i}, but the call has {len(args)} positional "
                f"argument{'s' * (len(args) != 1)}. Pass the differentiated ones by position."
            )
    chosen = {i % len(args) for i in positions}
    if len(chosen) < len(positions):
        raise ValueError(f"{tool}: `argnums` {positions} repeats an argument. Name each once.")
    moving: list[bool] = []
    for i, arg in enumerate(args):
        leaves = jax.tree.leaves(arg)
        floats = [i in chosen and is_float(leaf) for leaf in leaves]
        arrays = [f and is_array(leaf) for f, leaf in zip(floats, leaves, strict=True)]
        if i in chosen and not any(floats):
            got = getattr(arg, "dtype", type(arg).__name__)
            raise TypeError(
                f"{tool}: argument {i} ({got}) holds no float or complex array to differentiate. "
                "Convert it to floats, or choose another with `argnums`."
            )
        # Among options and functions, a Python float is an option too, such as a dropout rate.
        moving += arrays if any(arrays) and not all(floats) else floats
    return moving + [False] * len(jax.tree.leaves(kwargs))


def is_array(x: Any) -> bool:
    if isinstance(x, np.ndarray | np.generic):
        return core.valid_jaxtype(x)
    return isinstance(x, jax.Array | jax.ShapeDtypeStruct)


def is_float(x: Any) -> bool:
    return isinstance(x, float | complex) or (is_array(x) and is_inexact(x))


def _parameter_name(fun: Callable[..., Any], position: int) -> str:
    try:
        parameters = list(inspect.signature(fun).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    for i, parameter in enumerate(parameters[: position + 1]):
        if parameter.kind is parameter.VAR_POSITIONAL:
            return f"{parameter.name}[{position - i}]"
        if i == position and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
            return parameter.name
    return f"args[{position}]"
