"""The one walk over a jaxpr and every jaxpr nested in it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax.extend import core

from jaxdiff._core import compat


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Scope:
    """A jaxpr, its constants, and the equation of the `parent` scope that holds it."""

    jaxpr: core.Jaxpr
    consts: Sequence[tuple[core.Var, Any]] = field(default=())
    caller: core.JaxprEqn | None = None
    parent: "Scope | None" = None

    @classmethod
    def of(
        cls, jaxpr: Any, caller: core.JaxprEqn | None = None, parent: "Scope | None" = None
    ) -> "Scope":
        """The scope of an open or closed jaxpr."""
        jaxpr, consts = compat.open_jaxpr(jaxpr)
        return cls(jaxpr, list(zip(jaxpr.constvars, consts, strict=False)), caller, parent)

    @classmethod
    def of_traced(cls, traced: jax.stages.Traced) -> "Scope":
        """The outermost scope of what `jax.jit(...).trace` returns."""
        return cls(*compat.traced_program(traced))


class Constant(NamedTuple):
    """A value built into a scope, and the first equation to read it (`None` if only returned)."""

    value: Any
    reader: core.JaxprEqn | None
    scope: Scope


def subjaxprs(eqn: core.JaxprEqn) -> Iterator[Any]:
    """The jaxprs among an equation's parameters, whatever the primitive."""
    pending = list(reversed(eqn.params.values()))
    while pending:
        param = pending.pop()
        if isinstance(param, core.Jaxpr | core.ClosedJaxpr):
            yield param
        elif isinstance(param, tuple | list):
            pending.extend(reversed(param))


def scopes(root: Scope) -> Iterator[Scope]:
    """Yields `root` and every scope in it, outer before inner and in program order.

    A jaxpr that several equations share comes once, so the time is linear in the size of the
    program even when the number of calls is exponential. Depth costs no Python stack.
    """
    pending = [root]
    seen = set()
    while pending:
        scope = pending.pop()
        # Closed jaxprs can share their equations and differ in their constants.
        key = (id(scope.jaxpr), *(id(value) for _, value in scope.consts))
        if key in seen:
            continue
        seen.add(key)
        yield scope
        inner = [Scope.of(sub, eqn, scope) for eqn in scope.jaxpr.eqns for sub in subjaxprs(eqn)]
        pending.extend(reversed(inner))


def equation_count(root: Scope) -> int:
    """How many distinct equations `root` and the scopes in it have."""
    return sum(len(scope.jaxpr.eqns) for scope in scopes(root))


def constants(scope: Scope) -> Iterator[Constant]:
    """Yields each constant and literal that a scope reads or returns, once, in program order."""
    values = dict(scope.consts)
    seen = set()
    uses = [(eqn, eqn.invars) for eqn in scope.jaxpr.eqns]
    for eqn, atoms in (*uses, (None, scope.jaxpr.outvars)):
        for atom in atoms:
            value = atom.val if isinstance(atom, core.Literal) else values.get(atom)
            if value is not None and id(value) not in seen:
                seen.add(id(value))
                yield Constant(value, eqn, scope)
