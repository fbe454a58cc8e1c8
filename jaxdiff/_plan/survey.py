"""Goes through a program from its results back, and gathers its requests and blockers."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from itertools import compress

from jax.extend import core

from jaxdiff._core.report import Finding
from jaxdiff._core.source import locate
from jaxdiff._core.walk import Scope, subjaxprs
from jaxdiff._plan import blockers, naming
from jaxdiff._plan.activity import Activity, among, both, either
from jaxdiff._plan.bodies import RULES, Bodies, bodies
from jaxdiff._plan.modes import Mask, Mode
from jaxdiff._plan.probe import Probe, is_ref, unevaluable
from jaxdiff._plan.requests import Node, Nodes
from jaxdiff._plan.steps import Steps


@dataclass(eq=False, repr=False)
class Outcome:
    """What it takes to differentiate an equation or a scope.

    Attributes:
        reads: The inputs whose tangents reach the result of the whole program.
        needs: The requests that it makes.
        blockers: What fails in it, at any depth.
        work: How many equations JAX differentiates, counting a jaxpr each time it is called.
    """

    reads: Mask
    needs: list[Node] = field(default_factory=list)
    blockers: list[Finding] = field(default_factory=list)
    work: int = 0


@dataclass(eq=False, repr=False, kw_only=True)
class Visit(Outcome):
    """The outcome for a scope.

    Attributes:
        scope: The scope.
        active: Its inputs that have a tangent.
        perturbed: Its outputs that have one.
        live: Its outputs whose tangent is used.
        jits: The visits of the jitted functions that it calls, by the id of the equation.
    """

    scope: Scope
    active: Mask
    perturbed: Mask
    live: Mask
    jits: dict[int, "Visit"] = field(default_factory=dict)


class Survey:
    """One pass over a program, linear in the number of ways that its jaxprs are called.

    Args:
        activity: What is known of the program's tangents.
        search: Whether to look for blockers. If not, every tangent counts as used.
    """

    def __init__(self, activity: Activity, *, search: bool) -> None:
        self._activity, self._search = activity, search
        self._nodes = Nodes()
        self._visits: dict[Hashable, Visit] = {}

    @property
    def size(self) -> int:
        """How many equations have been looked at."""
        return sum(len(visit.scope.jaxpr.eqns) for visit in self._visits.values())

    def visit(self, scope: Scope, inputs: Mask, live: Mask | None, mode: Mode) -> Steps[Visit]:
        """Surveys a scope, given the inputs that have a tangent and the outputs that are used."""
        jaxpr = scope.jaxpr
        active = yield self._activity.variables(scope, inputs, mode)
        perturbed = among(jaxpr.outvars, active)
        # Forward mode computes a tangent whether or not it is used.
        every = not self._search or mode is Mode.FORWARD
        live = perturbed if every or live is None else both(live, perturbed)
        key = id(jaxpr), inputs, live, mode
        if key in self._visits:
            return self._visits[key]
        visit = Visit((), scope=scope, active=inputs, perturbed=perturbed, live=live)
        used = set(active if every else compress(jaxpr.outvars, live))
        outcomes = []
        for eqn in reversed(jaxpr.eqns):
            operands = among(eqn.invars, active)
            if not any(operands) and not any(subjaxprs(eqn)):
                continue
            results = among(eqn.outvars, used)
            outcome = yield self._equation(eqn, visit, operands, results, mode)
            # What goes into a ref may be read anywhere.
            reads = operands if any(map(is_ref, eqn.invars)) else both(outcome.reads, operands)
            used.update(compress(eqn.invars, reads))
            outcomes.append(outcome)
        visit.reads = among(jaxpr.invars, used)
        _gather(visit, reversed(outcomes))
        self._visits[key] = visit
        return visit

    def _equation(
        self, eqn: core.JaxprEqn, caller: Visit, active: Mask, live: Mask, mode: Mode
    ) -> Steps[Outcome]:
        mode = mode if any(active) else Mode.NONE
        probe = self._activity.probe(eqn, caller.scope, active)
        if inner := bodies(eqn, caller.scope):
            outcome = yield self._call(probe, inner, caller, live, mode)
        else:
            outcome = yield self._leaf(probe, live, mode)
        outcome.blockers = [blockers.called_from(found, eqn) for found in outcome.blockers]
        if eqn.primitive.name == "custom_linear_solve":
            outcome.needs = []
        outcome.needs = self._nodes.of_call(
            eqn, active, mode, outcome.needs, bool(outcome.blockers)
        )
        outcome.work += any(active)
        return outcome

    def _call(
        self, probe: Probe, inner: Bodies, caller: Visit, live: Mask, mode: Mode
    ) -> Steps[Outcome]:
        """A call, loop or branch, whose derivative is that of its bodies."""
        eqn, start, stop = probe.eqn, inner.carried.start, inner.carried.stop
        name, n = eqn.primitive.name, len(inner.carried)
        inputs, outputs = yield self._activity.through(inner, probe.active, mode)
        # JAX prunes the unused tangents of every other loop.
        used = outputs if name == "while" and any(live) else live
        while True:
            visits = []
            for body in inner.scopes:
                visits.append((yield self.visit(body, inputs, used, mode)))
            reads = either(*(visit.reads for visit in visits))
            carry = either(used[:n], reads[start:stop])
            if carry == used[:n]:
                break
            used = carry + used[n:]
        if name == "jit":
            caller.jits[id(eqn)] = visits[0]
        outcome = Outcome((False,) * inner.skipped + reads[:start] + carry + reads[stop:])
        if name == "while":
            test = Scope.of(eqn.params["cond_jaxpr"], eqn, caller.scope)
            visits.insert(0, (yield self._undifferentiated(test)))
        _gather(outcome, visits)
        if not self._search or mode in (Mode.NONE, Mode.FORWARD):
            return outcome
        # An effect keeps an unused loop alive, and `checkpoint` refuses most effects.
        suspect = name in ("while", "remat2") and bool(eqn.effects) and not outcome.blockers
        error = probe.error(live, Mode.REVERSE) if suspect else None
        if name == "while" and (any(live) or error):
            outcome.blockers.insert(0, blockers.while_loop(eqn))
        elif error is not None:
            effects = blockers.checkpointed_effects(inner.scopes[0], naming.function_name(eqn))
            outcome.blockers = effects or [blockers.failed(eqn, mode, error)]
        return outcome

    def _leaf(self, probe: Probe, live: Mask, mode: Mode) -> Steps[Outcome]:
        """An equation that JAX differentiates by a rule, if at all."""
        eqn = probe.eqn
        outcome = Outcome(probe.active)
        if mode in (Mode.REVERSE, Mode.HESSIAN):
            outcome.work = probe.vast
        if self._search and mode is not Mode.NONE:
            outcome.reads = probe.reads(live, mode)
            outcome.blockers = yield self._blockers(probe, live, mode)
        if eqn.primitive.name not in RULES or naming.definition(eqn) is None:
            return outcome
        rule = None
        if mode is Mode.HESSIAN:
            rule = yield self._differentiated_rule(probe, probe.perturbed(mode))
        if rule is None:
            body = Scope.of(next(subjaxprs(eqn)), eqn, probe.scope)
            rule = yield self._undifferentiated(body)
        outcome.needs = rule.needs
        return outcome

    def _blockers(self, probe: Probe, live: Mask, mode: Mode) -> Steps[list[Finding]]:
        eqn = probe.eqn
        if probe.closes_over_tracer():
            return [blockers.closure(f"`{naming.function_name(eqn)}`", locate(eqn, None))]
        if mode is Mode.FORWARD:
            return _forward_blockers(probe)
        if mode is Mode.TRANSPOSE:
            error = probe.error(live, mode) if any(live) else None
            return [] if error is None else [blockers.failed(eqn, mode, error)]
        found = []
        if probe.vast:
            found = yield self._transposed_rule(probe, live)
            if not found and mode is Mode.HESSIAN:
                found = yield self._hessian_blockers(probe, live)
            return found
        if (error := probe.error(live, Mode.REVERSE)) is not None:
            # With no result to pull back, only the forward pass can fail.
            early = probe.error((False,) * len(live), Mode.REVERSE) is not None
            if not early and eqn.primitive.name == "custom_jvp_call":
                found = yield self._transposed_rule(probe, live)
            stage = Mode.FORWARD if early else Mode.REVERSE
            return found or [blockers.failed(eqn, stage, error)]
        if mode is Mode.REVERSE:
            return []
        error = probe.error(live, mode)
        if error is not None and eqn.primitive.name in RULES:
            found = yield self._hessian_blockers(probe, live)
        return found or ([] if error is None else [blockers.failed(eqn, mode, error)])

    def _hessian_blockers(self, probe: Probe, live: Mask) -> Steps[list[Finding]]:
        rule = yield self._differentiated_rule(probe, live)
        found = [] if rule is None else rule.blockers
        return [blockers.in_rule(blocker, probe.eqn, Mode.HESSIAN) for blocker in found]

    def _transposed_rule(self, probe: Probe, live: Mask) -> Steps[list[Finding]]:
        if (code := probe.tangent_code(live)) is None:
            return []
        tangents = (False,) * len(probe.active) + (True,) * sum(probe.active)
        rule = yield self.visit(Scope.of(code, None, probe.scope), tangents, None, Mode.TRANSPOSE)
        return [blockers.in_rule(found, probe.eqn, Mode.REVERSE) for found in rule.blockers]

    def _differentiated_rule(self, probe: Probe, live: Mask) -> Steps[Visit | None]:
        code = probe.tangent_code(live) if probe.vast else probe.gradient_code(live)
        if code is None:
            return None
        active = probe.active + (True,) * (len(code.in_avals) - len(probe.active))
        return (yield self.visit(Scope.of(code, None, probe.scope), active, None, Mode.FORWARD))

    def _undifferentiated(self, scope: Scope) -> Steps[Visit]:
        return self.visit(scope, (False,) * len(scope.jaxpr.invars), None, Mode.NONE)


def _forward_blockers(probe: Probe) -> list[Finding]:
    eqn = probe.eqn
    if eqn.primitive.name == "custom_vjp_call":
        return [blockers.custom_vjp(naming.function_name(eqn), locate(eqn, None))]
    if (error := probe.error(probe.inexact, Mode.FORWARD)) is not None:
        return [blockers.failed(eqn, Mode.FORWARD, error)]
    if not any(subjaxprs(eqn)) or (code := probe.tangent_code(probe.inexact)) is None:
        return []
    found = []
    for late, scope, error in unevaluable(Scope.of(code, None, probe.scope)):
        location = locate(late, scope)
        if error is None:
            found.append(blockers.custom_vjp(None, location))
        else:
            found.append(blockers.nonlinear_rule(late, error, location))
    return found


def _gather(total: Outcome, parts: Iterable[Outcome]) -> None:
    parts = list(parts)
    total.needs = list(dict.fromkeys(node for part in parts for node in part.needs))
    total.blockers = list(dict.fromkeys(found for part in parts for found in part.blockers))
    total.work = sum(part.work for part in parts)
