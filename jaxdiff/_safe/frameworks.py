"""What a function does besides returning, in frameworks that keep state. None is imported here."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import jax

_GONE = object()


def is_model(x: Any) -> bool:
    """Whether it is a module or a variable of Flax NNX."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(x, nnx.Pytree | nnx.Variable)


def mapped(convert: Callable[[Any], Any], tree: Any) -> Any:
    """Converts the leaves and the models of a tree. Unlike JAX, it leaves a dict in its order."""

    def visit(x: Any) -> Any:
        return {k: mapped(convert, v) for k, v in x.items()} if type(x) is dict else convert(x)

    return jax.tree.map(visit, tree, is_leaf=lambda x: type(x) is dict or is_model(x))


class Models:
    """The NNX models among some arguments.

    A model can change only in the trace that made it. So the function gets copies, and what it does
    to those is done to the originals once its results are known.
    """

    def __init__(self, arguments: Any) -> None:
        self._arguments = arguments
        self._models = list(filter(is_model, jax.tree.leaves(arguments, is_model)))
        self._targets: list[tuple[Any, str | None]] = []

    def run(self, fun: Callable[..., Any]) -> tuple[Any, list[Any]]:
        """The function's result, and the new values that `update` takes."""
        if not self._models:
            return fun(*self._arguments), []
        nnx = sys.modules["flax.nnx"]
        copies = nnx.clone(self._models)
        nodes = (
            [x for _, x in nnx.iter_graph(models) if is_model(x)]
            for models in (self._models, copies)
        )
        pairs = list(zip(*nodes, strict=True))
        for node, copy in pairs:
            if isinstance(node, nnx.Variable):  # A ref must stay the same ref.
                copy.set_raw_value(node.get_raw_value())
        before, copy_of = [_contents(x) for _, x in pairs], {id(node): x for node, x in pairs}
        result = fun(*mapped(lambda x: copy_of.get(id(x), x), self._arguments))
        values = []
        for (node, copy), old in zip(pairs, before, strict=True):
            for name, value in (dict.fromkeys(old, _GONE) | _contents(copy)).items():
                if value is not old.get(name, _GONE):
                    self._targets.append((node, name))
                    values.append(value)
        return result, values

    def update(self, values: list[Any]) -> None:
        for (node, name), value in zip(self._targets, values, strict=True):
            if name is None:
                node.set_raw_value(value)
            elif value is _GONE:
                delattr(node, name)
            else:
                setattr(node, name, value)


def _contents(node: Any) -> dict[str | None, Any]:
    if isinstance(node, sys.modules["flax.nnx"].Variable):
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
