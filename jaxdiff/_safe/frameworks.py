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
        return type(x) in (dict, _Whole) or is_model(x)

    return jax.tree.map(visit, tree, is_leaf=is_leaf)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Whole:
    """A model that leaves the trace as the very object that it is."""

    model: Any


class Models:
    """The NNX models among some arguments.

    A model can change only in the trace that made it. So it is lent to ours, and what the function
    does to it there is done again once the results are known.
    """

    def __init__(self, arguments: Any) -> None:
        self._arguments = arguments
        models = list(filter(is_model, _leaves(arguments))) if _nnx() else []
        self._nodes = [x for _, x in _nnx().iter_graph(models) if is_model(x)] if models else []
        self._lent = [state for state in map(_trace_state, self._nodes) if state.is_valid()]
        self._targets: list[tuple[Any, str | None]] = []

    def run(self, fun: Callable[..., Any]) -> tuple[Any, list[Any]]:
        """What `finish` takes: the function's result, and the new values in the models."""
        if not self._nodes:
            return fun(*self._arguments), []
        before = [mapped(lambda x: x, _contents(node)) for node in self._nodes]
        traces, values = [state._jax_trace for state in self._lent], []
        for state in self._lent:
            state.__init__()
        try:
            result = fun(*self._arguments)
        finally:
            for node, old in zip(self._nodes, before, strict=True):
                for name, new in (dict.fromkeys(old, _GONE) | _contents(node)).items():
                    if _identity(new) != _identity(old.get(name, _GONE)):
                        self._targets.append((node, name))
                        values.append(new)
                        _put(node, name, old.get(name, _GONE))
            for state, trace in zip(self._lent, traces, strict=True):
                state._jax_trace = trace
        known = set(map(id, self._nodes))
        return mapped(lambda x: _Whole(x) if id(x) in known else x, (result, values))

    def finish(self, outputs: tuple[Any, list[Any]]) -> Any:
        """Updates the models, and returns the function's result."""
        if not self._nodes:
            return outputs[0]
        result, values = mapped(lambda x: x.model if isinstance(x, _Whole) else x, outputs)
        for (node, name), value in zip(self._targets, values, strict=True):
            _put(node, name, value)
        return result


def _leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    mapped(lambda x: found.append(x) or x, tree)  # type: ignore[func-returns-value]
    return found


def _identity(tree: Any) -> list[int]:
    return list(map(id, _leaves(tree)))


def _trace_state(node: Any) -> Any:
    return (node if isinstance(node, _nnx().Variable) else node._pytree__state)._trace_state


def _contents(node: Any) -> dict[str | None, Any]:
    if isinstance(node, _nnx().Variable):
        return {None: node.get_raw_value()}
    return {name: x for name, x in vars(node).items() if not name.startswith("_pytree__")}


def _put(node: Any, name: str | None, value: Any) -> None:
    """Flax has checked this change already, when the function made it."""
    if name is None:
        object.__setattr__(node, "_raw_value", value)
    elif value is _GONE:
        del vars(node)[name]
    else:
        vars(node)[name] = value


def refusing_sites() -> contextlib.AbstractContextManager[Any]:
    """NumPyro records a model's sites, and computes their densities after it has returned."""
    numpyro = sys.modules.get("numpyro")
    if numpyro is None or not any(
        isinstance(handler, numpyro.handlers.trace) for handler in numpyro.primitives._PYRO_STACK
    ):
        return contextlib.nullcontext()

    def refuse(message: dict[str, Any]) -> None:
        if message["type"] in ("sample", "deterministic", "prng_key"):
            name = message.get("name") or message["type"]
            raise TypeError(
                f"safe: the function has the NumPyro site {name!r}, and NumPyro "
                "computes a model's density only after the model has returned. Leave the model "
                "as it is, and put `safe` around its likelihood:\n\n"
                '    numpyro.factor("y", jd.safe(log_likelihood)(parameters, data))'
            )

    handler = numpyro.primitives.Messenger()
    handler.process_message = refuse
    return handler
