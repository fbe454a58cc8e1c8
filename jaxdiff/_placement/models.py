"""Lets a model be traced whose leaves include settings, such as functions and flags."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxdiff._placement.hosts import is_array_like


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Setting:
    """A leaf that is not traced."""

    value: Any


def set_aside(
    args: Sequence[Any], kwargs: dict[str, Any], static: tuple[Sequence[int], Sequence[str]]
) -> tuple[list[Any], dict[str, Any]] | None:
    """The same call with the settings of its models hidden from JAX, or `None` if it has none."""
    # Equinox's layers rely on its own transformations, which never trace a Python number.
    module = getattr(sys.modules.get("equinox"), "Module", ())
    found = []

    def hide(x: Any, in_module: bool = False) -> Any:
        if isinstance(x, module):
            return jax.tree.map(functools.partial(hide, in_module=True), x)
        if isinstance(x, jax.Array | jax.Ref | jax.ShapeDtypeStruct) or is_array_like(x):
            return x
        if not in_module and (hasattr(x, "shape") or core.valid_jaxtype(x)):
            return x
        found.append(x)
        return _Setting(x)

    def hidden(tree: Any) -> Any:
        return jax.tree.map(hide, tree, is_leaf=lambda x: isinstance(x, module))

    positions, names = {i % len(args) for i in static[0] if args}, static[1]
    new_args = [x if i in positions else hidden(x) for i, x in enumerate(args)]
    new_kwargs = {name: x if name in names else hidden(x) for name, x in kwargs.items()}
    return (new_args, new_kwargs) if found else None


def with_settings(fun: Callable[..., Any]) -> Callable[..., Any]:
    """`fun`, for a call from `set_aside`. It returns only what JAX can."""

    def is_setting(x: Any) -> bool:
        return isinstance(x, _Setting)

    def restored(tree: Any) -> Any:
        if not any(map(is_setting, jax.tree.leaves(tree, is_setting))):
            return tree
        return jax.tree.map(lambda x: x.value if is_setting(x) else x, tree, is_leaf=is_setting)

    @functools.wraps(fun, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        result = fun(*map(restored, args), **{name: restored(x) for name, x in kwargs.items()})
        return (set_aside([result], {}, ((), ())) or [[result]])[0][0]

    return call
