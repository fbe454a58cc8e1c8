"""Goes through a program from its results back, and gathers its requests and blockers."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from itertools import compress

from jaxdiff._core import control
from jaxdiff._core.analysis import Recursive
from jaxdiff._core.compat import P
from jaxdiff._core.ir import Node, Scope, Step
from jaxdiff._core.report import Finding
from jaxdiff._core.source import locate
from jaxdiff._plan import blockers, naming
from jaxdiff._plan.activity import Activities, is_transparent
from jaxdiff._plan.modes import Flags, Mode
from jaxdiff._plan.probe import Probe, unevaluable
from jaxdiff._plan.requests import Draft, Drafts


@dataclass(eq=False, repr=False)
class Outcome:
    """What it takes to differentiate a step or a scope.

    Attributes:
        reads: The inputs whose tangents reach the result of the whole program.
        needs: The requests that it makes.
        blockers: What fails in it, at any depth.
        work: How many steps JAX differentiates, counting a program each time it is called.
    """

    reads: Flags
    needs: list[Draft] = field(default_factory=list)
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
        jits: The visits of the jitted functions that it calls, by the step.
    """

    scope: Scope
    active: Flags
    perturbed: Flags
    live: Flags
    jits: dict[Step, "Visit"] = field(default_factory=dict)


class Survey:
    """One pass over a program, linear in the number of ways that its programs are called.

    Args:
        activity: What is known of the program's tangents.
        search: Whether to look for blockers. If not, every tangent counts as used.
    """

    def __init__(self, activity: Activities, *, search: bool) -> None:
        self._activity, self._search = activity, search
        self._drafts = Drafts()
        self._visits: dict[Hashable, Visit] = {}

    @property
    def size(self) -> int:
        """How many steps have been looked at."""
        return sum(len(visit.scope.program.steps) for visit in self._visits.values())

    def visit(
        self, scope: Scope, inputs: Flags, live: Flags | None, mode: Mode
    ) -> Recursive[Visit]:
        """Surveys a scope, given the inputs that have a tangent and the outputs that are used."""
        program = scope.program
        active = yield self._activity[mode].within(program, inputs)
        perturbed = tuple(active[y] for y in program.outputs)
        # Forward mode computes a tangent whether or not it is used.
        every = not self._search or mode is Mode.FORWARD
        live = perturbed if every or live is None else _both(live, perturbed)
        key = program, inputs, live, mode
        if key in self._visits:
            return self._visits[key]
        visit = Visit((), scope=scope, active=inputs, perturbed=perturbed, live=live)
        used = set(filter(active.get, active) if every else compress(program.outputs, live))
        outcomes = []
        for step in reversed(program.steps):
            operands = tuple(active[x] for x in step.operands)
            if not any(operands) and not step.control:
                continue
            outcome = yield self._step(step, visit, operands, _among(step.results, used), mode)
            # What goes into a ref may be read anywhere.
            has_ref = any(x.is_ref for x in step.operands)
            used.update(
                compress(step.operands, operands if has_ref else _both(outcome.reads, operands))
            )
            outcomes.append(outcome)
        visit.reads = _among(program.inputs, used)
        _gather(visit, reversed(outcomes))
        self._visits[key] = visit
        return visit

    def _step(
        self, step: Step, caller: Visit, active: Flags, live: Flags, mode: Mode
    ) -> Recursive[Outcome]:
        mode = mode if any(active) else Mode.NONE
        probe = self._activity.probe(step, active)
        if is_transparent(step):
            outcome = yield self._call(probe, caller, live, mode)
        else:
            outcome = yield self._leaf(probe, caller.scope, live, mode)
        outcome.blockers = [blockers.called_from(found, step) for found in outcome.blockers]
        if isinstance(step.control, control.LinearSolve):
            outcome.needs = []
        outcome.needs = self._drafts.of_call(
            step, active, mode, outcome.needs, bool(outcome.blockers)
        )
        outcome.work += any(active)
        return outcome

    def _call(self, probe: Probe, caller: Visit, live: Flags, mode: Mode) -> Recursive[Outcome]:
        """A call, loop or branch, whose derivative is that of its bodies."""
        step, layout = probe.step, probe.step.layout
        assert step.control is not None
        is_while, n = step.primitive is P.while_, len(layout.carry)
        with step.control.inside(step):
            inputs, outputs = yield self._activity[mode].through(step, probe.active)
            # JAX prunes the unused tangents of every other loop.
            used = tuple(outputs) if is_while and any(live) else live
            while True:
                visits, read = [], set[int]()
                for body in layout.bodies:
                    scope = Scope(body.program, step, caller.scope)
                    visits.append((yield self.visit(scope, tuple(body.select(inputs)), used, mode)))
                    read.update(compress(body.positions, visits[-1].reads))
                read.update(compress(layout.carry, used))
                carry = tuple(i in read for i in layout.carry)
                if carry == used[:n]:
                    break
                used = carry + used[n:]
        if step.primitive is P.jit:
            caller.jits[step] = visits[0]
        outcome = Outcome(tuple(i in read for i in range(len(inputs))))
        for test in layout.helpers:
            visits.insert(
                0, (yield self._undifferentiated(Scope(test.program, step, caller.scope)))
            )
        _gather(outcome, visits)
        if not self._search or mode in (Mode.NONE, Mode.FORWARD):
            return outcome
        # An effect keeps an unused loop alive, and `checkpoint` refuses most effects.
        suspect = (
            step.primitive in (P.while_, P.remat2) and step.eqn.effects and not outcome.blockers
        )
        error = probe.error(live, Mode.REVERSE) if suspect else None
        if is_while and (any(live) or error):
            outcome.blockers.insert(0, blockers.while_loop(step))
        elif error is not None:
            effects = blockers.checkpointed_effects(visits[-1].scope, naming.function_name(step))
            outcome.blockers = effects or [blockers.failed(step, mode, error)]
        return outcome

    def _leaf(self, probe: Probe, scope: Scope, live: Flags, mode: Mode) -> Recursive[Outcome]:
        """A step that JAX differentiates by a rule, if at all."""
        step = probe.step
        outcome = Outcome(probe.active)
        if mode in (Mode.REVERSE, Mode.HESSIAN):
            outcome.work = probe.vast
        if self._search and mode is not Mode.NONE:
            outcome.reads = probe.reads(live, mode)
            outcome.blockers = yield self._blockers(probe, scope, live, mode)
        if not naming.has_rule(step) or naming.definition(step) is None:
            return outcome
        rule = None
        if mode is Mode.HESSIAN:
            rule = yield self._differentiated_rule(probe, scope, probe.perturbed(mode))
        if rule is None:
            body = Scope(step.body, step, scope)
            rule = yield self._undifferentiated(body)
        outcome.needs = rule.needs
        return outcome

    def _blockers(
        self, probe: Probe, scope: Scope, live: Flags, mode: Mode
    ) -> Recursive[list[Finding]]:
        step = probe.step
        if probe.closes_over_tracer(scope):
            return [blockers.closure(f"`{naming.function_name(step)}`", locate(step, None))]
        if mode is Mode.FORWARD:
            return _forward_blockers(probe, scope)
        if mode is Mode.TRANSPOSE:
            error = probe.error(live, mode) if any(live) else None
            return [] if error is None else [blockers.failed(step, mode, error)]
        found = []
        if probe.vast:
            found = yield self._transposed_rule(probe, scope, live)
            if not found and mode is Mode.HESSIAN:
                found = yield self._hessian_blockers(probe, scope, live)
            return found
        if (error := probe.error(live, Mode.REVERSE)) is not None:
            # With no result to pull back, only the forward pass can fail.
            early = probe.error((False,) * len(live), Mode.REVERSE) is not None
            if not early and step.primitive is P.custom_jvp_call:
                found = yield self._transposed_rule(probe, scope, live)
            stage = Mode.FORWARD if early else Mode.REVERSE
            return found or [blockers.failed(step, stage, error)]
        if mode is Mode.REVERSE:
            return []
        error = probe.error(live, mode)
        if error is not None and naming.has_rule(step):
            found = yield self._hessian_blockers(probe, scope, live)
        return found or ([] if error is None else [blockers.failed(step, mode, error)])

    def _hessian_blockers(
        self, probe: Probe, scope: Scope, live: Flags
    ) -> Recursive[list[Finding]]:
        rule = yield self._differentiated_rule(probe, scope, live)
        found = [] if rule is None else rule.blockers
        return [blockers.in_rule(blocker, probe.step, Mode.HESSIAN) for blocker in found]

    def _transposed_rule(self, probe: Probe, scope: Scope, live: Flags) -> Recursive[list[Finding]]:
        if (code := probe.tangent_code(live)) is None:
            return []
        tangents = (False,) * len(probe.active) + (True,) * sum(probe.active)
        rule = yield self.visit(Scope(code, None, scope), tangents, None, Mode.TRANSPOSE)
        return [blockers.in_rule(found, probe.step, Mode.REVERSE) for found in rule.blockers]

    def _differentiated_rule(
        self, probe: Probe, scope: Scope, live: Flags
    ) -> Recursive[Visit | None]:
        code = probe.tangent_code(live) if probe.vast else probe.gradient_code(live)
        if code is None:
            return None
        active = probe.active + (True,) * (len(code.inputs) - len(probe.active))
        return (yield self.visit(Scope(code, None, scope), active, None, Mode.FORWARD))

    def _undifferentiated(self, scope: Scope) -> Recursive[Visit]:
        return self.visit(scope, (False,) * len(scope.program.inputs), None, Mode.NONE)


def _forward_blockers(probe: Probe, around: Scope) -> list[Finding]:
    step = probe.step
    if step.primitive is P.custom_vjp_call:
        return [blockers.custom_vjp(naming.function_name(step), locate(step, None))]
    if (error := probe.error(probe.inexact, Mode.FORWARD)) is not None:
        return [blockers.failed(step, Mode.FORWARD, error)]
    if not step.control or (code := probe.tangent_code(probe.inexact)) is None:
        return []
    found = []
    for late, scope, error in unevaluable(Scope(code, None, around)):
        location = locate(late, scope)
        if error is None:
            found.append(blockers.custom_vjp(None, location))
        else:
            found.append(blockers.nonlinear_rule(late, error, location))
    return found


def _among(nodes: Iterable[Node], chosen: set[Node]) -> Flags:
    return tuple(x in chosen for x in nodes)


def _both(a: Flags, b: Flags) -> Flags:
    return tuple(x and y for x, y in zip(a, b, strict=True))


def _gather(total: Outcome, parts: Iterable[Outcome]) -> None:
    parts = list(parts)
    total.needs = list(dict.fromkeys(node for part in parts for node in part.needs))
    total.blockers = list(dict.fromkeys(found for part in parts for found in part.blockers))
    total.work = sum(part.work for part in parts)
