"""The one way to run an equation, or a whole jaxpr, again."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.extend import core, source_info_util

from jaxdiff._core.walk import Scope

Apply = Callable[[core.JaxprEqn, Sequence[Any]], Sequence[Any]]


@contextlib.contextmanager
def context_of(eqn: core.JaxprEqn) -> Iterator[None]:
    """Gives new operations the source line, name and settings of an equation."""
    source = eqn.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), eqn.ctx.manager:
        yield


def bind(eqn: core.JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Applies an equation to new operands, in its own context."""
    with context_of(eqn):
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def evaluate(scope: Scope, operands: Sequence[Any], apply: Apply = bind) -> list[Any]:
    """Runs a scope's equations in order, each through `apply`, and returns its outputs."""
    values = dict(scope.consts)
    values.update(zip(scope.jaxpr.invars, operands, strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for eqn in scope.jaxpr.eqns:
        results = apply(eqn, [read(atom) for atom in eqn.invars])
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in scope.jaxpr.outvars]
