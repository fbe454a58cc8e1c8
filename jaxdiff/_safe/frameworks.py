"""What a function does besides returning, in frameworks that keep state. None is imported here."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import jax

_GONE = object()


def _nnx() -> Any:
    return sys.modules.get("flax.nnx")


def is_model(x: Any) -> bool:
    """Whether it is a module or a variable of Flax NNX."""
    return isinstance(x, tuple(getattr(_nnx(), name, ()) for name in ("Pytree", "Variable")))


def mapped(convert: Callable[[Any], Any], tree: Any) -> Any:
    """Converts the leaves and the models of a tree. Unlike JAX, it leaves a dict in its order."""

    def visit(x: Any) -> Any:
        return {k: mapped(convert, v) for k, v in x.items()} if type(x) is dict else convert(x)

    def is_leaf(x: Any) -> bool:
        return type(x) in (dict, _Original) or is_model(x)

    return jax.tree.map(visit, tree, is_leaf=is_leaf)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Original:
    """Takes the place of a model's copy, in what leaves the trace."""

    model: Any


class Models:
    """The NNX models among some arguments.

    A model can change only in the trace that made it. So the function gets copies, and what it does
    to those is done to the originals once its results are known.
    """

    def __init__(self, arguments: Any) -> None:
        self._arguments = arguments
        self._models = list(filter(is_model, _leaves(arguments))) if _nnx() else []
        self._targets: list[tuple[Any, str | None, bool]] = []

    def run(self, fun: Callable[..., Any]) -> tuple[Any, list[Any]]:
        """What `finish` takes: the function's result, and the new values in the models."""
        if not self._models:
            return fun(*self._arguments), []
        nnx = _nnx()
        nodes = (
            [x for _, x in nnx.iter_graph(models) if is_model(x)]
            for models in (self._models, nnx.clone(self._models))
        )
        pairs = list(zip(*nodes, strict=True))
        for node, copy in pairs:
            if isinstance(node, nnx.Variable):  # A ref must stay the same ref.
                copy.set_raw_value(mapped(lambda x: x, node.get_raw_value()))
        before = [{name: _leaves(x) for name, x in _contents(copy).items()} for _, copy in pairs]
        copy_of = {id(node): copy for node, copy in pairs}
        result = fun(*mapped(lambda x: copy_of.get(id(x), x), self._arguments))
        values = []
        for (node, copy), old in zip(pairs, before, strict=True):
            for name, value in (dict.fromkeys(old, _GONE) | _contents(copy)).items():
                if name not in old or list(map(id, old[name])) != list(map(id, _leaves(value))):
                    is_data = name is not None and copy._pytree__nodes.get(name, False)
                    self._targets.append((node, name, is_data))
                    values.append(value)
        original = {id(copy): _Original(node) for node, copy in pairs}
        return mapped(lambda x: original.get(id(x), x), (result, values))

    def finish(self, outputs: tuple[Any, list[Any]]) -> Any:
        """Updates the models, and returns the function's result."""
        if not self._models:
            return outputs[0]
        result, values = mapped(lambda x: x.model if isinstance(x, _Original) else x, outputs)
        for (node, name, is_data), value in zip(self._targets, values, strict=True):
            if name is None:
                node.set_raw_value(value)
            elif value is _GONE:
                delattr(node, name)
            else:
                setattr(node, name, _nnx().data(value) if is_data else value)
        return result


def _leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    mapped(lambda x: found.append(x) or x, tree)  # type: ignore[func-returns-value]
    return found


def _contents(node: Any) -> dict[str | None, Any]:
    if isinstance(node, _nnx().Variable):
        return {None: node.get_raw_value()}
    return {name: x for name, x in vars(node).items() if not name.startswith("_pytree__")}


def refusing_sites() -> contextlib.AbstractContextManager[Any]:
    """NumPyro records a model's sites, and computes their densities after it has returned."""
    numpyro = sys.modules.get("numpyro")
    if numpyro is None or not any(
        isinstance(handler, numpyro.handlers.trace) for handler in numpyro.primitives._PYRO_STACK
    ):
        return contextlib.nullcontext()

    def refuse(message: dict[str, Any]) -> None:
        if message["type"] in ("sample", "deterministic"):
            raise TypeError(
                f"safe: the function has the NumPyro site {message['name']!r}, and NumPyro "
                "computes a model's density only after the model has returned. Leave the model "
                "as it is, and put `safe` around its likelihood:\n\n"
                '    numpyro.factor("y", jd.safe(log_likelihood)(parameters, data))'
            )

    handler = numpyro.primitives.Messenger()
    handler.process_message = refuse
    return handler
