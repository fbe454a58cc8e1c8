"""Which values depend on the differentiated arguments."""

from collections.abc import Hashable, Iterable
from itertools import compress
from typing import Any

from jax.extend import core

from jaxdiff._core.walk import Scope
from jaxdiff._plan.bodies import Bodies, bodies
from jaxdiff._plan.modes import Mask, Mode
from jaxdiff._plan.probe import Probe, is_ref
from jaxdiff._plan.steps import Steps
from jaxdiff._rule.traced import is_inexact


def among(atoms: Iterable[Any], chosen: set[Any]) -> Mask:
    return tuple(not isinstance(x, core.Literal) and x in chosen for x in atoms)


def either(*masks: Mask) -> Mask:
    return tuple(map(any, zip(*masks, strict=True)))


def both(*masks: Mask) -> Mask:
    return tuple(map(all, zip(*masks, strict=True)))


class Activity:
    """Follows tangents forward through a program, once for each way a jaxpr is called."""

    def __init__(self) -> None:
        # Holding a jaxpr keeps its id from being used again.
        self._known: dict[Hashable, tuple[core.Jaxpr, set[core.Var]]] = {}
        self._answers: dict[Hashable, Any] = {}

    def probe(self, eqn: core.JaxprEqn, scope: Scope, active: Mask) -> Probe:
        return Probe(eqn, scope, active, self._answers)

    def variables(self, scope: Scope, inputs: Mask, mode: Mode) -> Steps[set[core.Var]]:
        """The variables of a scope that have a tangent, given the inputs that do."""
        key = id(scope.jaxpr), inputs, mode
        if key in self._known:
            return self._known[key][1]
        active: set[Any] = set(compress(scope.jaxpr.invars, inputs))
        for eqn in scope.jaxpr.eqns:
            operands = among(eqn.invars, active)
            if not any(operands):
                continue
            # An equation may write any of its operands into a ref.
            active.update(x for x in eqn.invars if is_ref(x) and is_inexact(x.aval))
            if inner := bodies(eqn, scope):
                _, results = yield self.through(inner, among(eqn.invars, active), mode)
            else:
                results = self.probe(eqn, scope, operands).perturbed(mode)
            active.update(compress(eqn.outvars, results))
        self._known[key] = scope.jaxpr, active
        return active

    def through(self, inner: Bodies, operands: Mask, mode: Mode) -> Steps[tuple[Mask, Mask]]:
        """The inputs and outputs of an equation's bodies that have a tangent in some iteration."""
        inputs, start, stop = operands[inner.skipped :], inner.carried.start, inner.carried.stop
        while True:
            branches = []
            for body in inner.scopes:
                active = yield self.variables(body, inputs, mode)
                branches.append(among(body.jaxpr.outvars, active))
            outputs = either(*branches)
            carry = either(inputs[start:stop], outputs[: stop - start])
            if carry == inputs[start:stop]:
                return inputs, carry + outputs[stop - start :]
            inputs = inputs[:start] + carry + inputs[stop:]
