"""The rule for functions that have derivative rules of their own, which it keeps and repairs.

Such a rule may pass a gradient where the function's code does not, as a straight-through estimator
does. So an entry is dead only if both the code and the rule leave it out.
"""

import dataclasses
import functools
from collections.abc import Sequence
from itertools import compress
from typing import Any

from jax import lax
from jax.interpreters import ad

from jaxdiff._core import compat
from jaxdiff._core.compat import P
from jaxdiff._core.custom import Custom, Derivative, Flags, derivative, perturbable, runs_users_code
from jaxdiff._core.flat import Builder, captured_by
from jaxdiff._core.inner import is_repaired
from jaxdiff._core.ir import Body, Program, Step, all_steps, replaced
from jaxdiff._rule.primitives import call_p
from jaxdiff._safe import rewrap
from jaxdiff._safe.crossing import Packed, unpack
from jaxdiff._safe.cuts import reroute
from jaxdiff._safe.facts import (
    FACTS,
    IN_FORWARD_RULE,
    TANGENT,
    VARYING,
    Extent,
    Fact,
    Facts,
    runs_once,
)
from jaxdiff._safe.frame import RULES, Flow, Frame, Rule, Settings
from jaxdiff._safe.infinities import mark
from jaxdiff._safe.masks import ALL, NONE, Mask
from jaxdiff._safe.precision import is_refined, refine
from jaxdiff._safe.values import Later, apply, value

_PLAINER: dict[type[Builder], type[Builder]] = {}
_DEEPEST = 3  # Rules that call ever new functions are looked through only so far.


def has_users_rule(program: Program) -> bool:
    return any(
        runs_users_code(step)
        if isinstance(step.control, Custom)
        else any(map(has_users_rule, step.programs))
        for step in program.steps
        if step.control
    )


class _Passes:
    """The frames of a step's derivative.

    Args:
        step: The step.
        facts: What is known of its operands.
        settings: The settings of its frame.
        found: The derivative.
    """

    def __init__(
        self, step: Step, facts: Sequence[Fact], settings: Settings, found: Derivative
    ) -> None:
        self._step, self._found, self._settings = step, found, settings
        self._own, self._captured = facts[: len(step.eqn.invars)], facts[len(step.eqn.invars) :]

    def forward(
        self, inputs: Any, tangents: Sequence[Mask] = (), active: Sequence[Mask] = ()
    ) -> Frame:
        """The frame of the forward pass, given the active entries of its tangents and operands."""
        facts = [*self._own, *map(_tangent, tangents), *self._captured]
        masks = [*(active or [ALL] * len(self._own))[: len(self._own)], *tangents]
        analysis = IN_FORWARD_RULE if self._step.adapter(Custom).forward else FACTS
        return _frame(
            self._step, self._found.forward, facts, inputs, self._settings, masks, analysis
        )

    def backward(self, inputs: Any, cotangents: Sequence[Mask]) -> Frame:
        """The frame of the backward pass, given the active entries of its cotangents."""
        forward = self.forward(None)
        residuals = [forward.facts[x] for x in forward.program.outputs[len(self._step.results) :]]
        facts = [
            x._replace(extent=Extent.FULL, is_nonlinear=True) if x.varies else x for x in residuals
        ]
        masks = [ALL if x.varies else NONE for x in facts]
        facts += [*map(_tangent, cotangents), *self._captured]
        assert self._found.backward is not None
        return _frame(
            self._step, self._found.backward, facts, inputs, self._settings, [*masks, *cotangents]
        )

    def backward_of(self, forward: Frame, cotangents: Sequence[Mask]) -> Frame:
        """The same, for its masks alone. A `while_loop` is not run again for those."""
        found, inputs, n = self._found, None, len(self._step.results)
        assert found.backward is not None
        steps = list(all_steps(found.backward))
        if forward.has_values and not any(s.primitive is P.while_ or runs_once(s) for s in steps):
            captured = forward.program.inputs[len(self._own) :]
            residuals = list(map(forward.values.later, forward.program.outputs[n:]))
            zeros = _zeros(found.backward.inputs[len(residuals) :])
            inputs = [*residuals, *zeros, *map(forward.values.later, captured)]
        return self.backward(inputs, cotangents)

    def residuals(self, forward: Frame, results: Sequence[Mask]) -> list[Mask]:
        """The live entries of the residuals, which a second derivative needs."""
        count = len(forward.program.outputs) - len(results)
        if self._found.backward is None:
            return [ALL] * count
        inner = self.backward_of(forward, list(compress(results, self._found.moved)))
        return inner.live_inputs([ALL] * len(inner.program.outputs))[:count]


def _frame(
    step: Step,
    program: Program,
    facts: Sequence[Fact],
    inputs: Any,
    settings: Settings,
    active: Any = None,
    analysis: Facts = FACTS,
) -> Frame:
    """The frame of a step's code, or of a part of its rule. It ends with what that closes over."""
    # A library's rules have their own ways at a kink.
    builder = settings.builder if runs_users_code(step) else Builder
    if step.primitive is call_p and not step.adapter(Custom).may_be_users(step):
        builder = _without_limits(builder)
    key = builder, is_refined(step)
    if key not in program.memo:
        own = builder()
        own.in_rule = own.is_rule = True
        is_forward = analysis is IN_FORWARD_RULE
        linear = [is_forward and fact.is_tangent for fact in facts]
        flat = own.flatten(program, captured_by(step), linear=linear)
        refine(flat.steps if is_refined(step) else ())
        if builder is not Builder:
            mark(flat, [VARYING] * len(flat.inputs), program)
        program.memo[key] = flat, has_users_rule(flat)
    flat, is_exact = program.memo[key]
    settings = dataclasses.replace(settings, facts=analysis, exact_rules=is_exact)
    return Frame(flat, facts, inputs, settings, active)


def _without_limits(builder: type[Builder]) -> type[Builder]:
    """For our own rules, and for the code of a function with a rule: neither needs them."""
    if getattr(builder, "passes", ()) and builder not in _PLAINER:
        _PLAINER[builder] = type(builder.__name__, (builder,), {"passes": ()})
    return _PLAINER.get(builder, builder)


def _tangent(mask: Mask) -> Fact:
    return TANGENT._replace(extent=Extent.FULL) if mask == ALL else TANGENT


def _zeros(nodes: Sequence[Any]) -> list[Later]:
    return [Later(functools.partial(ad.zeros_like_aval, node.aval)) for node in nodes]


class _Repair:
    """Runs a rule so that only the live entries of the function's results count."""

    def __init__(self, frame: Frame, step: Step, live: Packed) -> None:
        self._step, self._spans = step, live.spans
        self._settings = dataclasses.replace(frame.settings, within=())
        facts = (frame.facts[x] for x in step.operands)
        self._facts = [VARYING if x.varies else x._replace(is_tangent=False) for x in facts]

    def value(self, operands: Sequence[Any], extra: Any) -> list[Any]:
        step, live = self._step, unpack(extra, self._spans)
        is_dropped = compat.SCAN_DROPS_JVP_RULES and step.adapter(Custom).forward
        if not is_refined(step) and (not is_dropped or all(mask.is_constant for mask in live)):
            return rewrap.apply(step, operands)
        return _frame(step, step.body, self._facts, operands, self._settings).run(live)

    def forward(self, found: Derivative, inputs: list[Any], extra: Any, absent: Flags) -> Any:
        passes = _Passes(self._step, self._facts, self._settings, found)
        live = unpack(extra, self._spans)
        frame = passes.forward(inputs, [NONE if a else ALL for a in absent])
        if self._step.adapter(Custom).forward:
            outputs = frame.run([*live, *compress(live, found.moved)])
        else:
            looking = _Passes(self._step, self._facts, _within(self._settings, self._step), found)
            outputs = frame.run([*live, *looking.residuals(frame, live)])
        if _changes_values(self._step, found):
            n, m = len(self._step.eqn.invars), len(self._step.operands)
            own = lax.stop_gradient([*inputs[:n], *inputs[len(inputs) - (m - n) :]])
            outputs[: len(live)] = map(reroute, value(self._step, own), outputs[: len(live)])
        return outputs

    def backward(self, found: Derivative, inputs: list[Any], extra: Any, absent: Flags) -> Any:
        pairs = zip(compress(unpack(extra, self._spans), found.moved), absent, strict=True)
        passes = _Passes(self._step, self._facts, self._settings, found)
        frame = passes.backward(inputs, [NONE if a else mask for mask, a in pairs])
        return frame.run([ALL] * len(frame.program.outputs))


def _changes_values(step: Step, found: Derivative) -> bool:
    """Whether a function's value holds a derivative, which has been repaired in its rule."""
    if step.read.repair is None or step.read.repair.values:
        return False
    needed, steps = set(found.forward.outputs[: len(step.results)]), []
    for other in reversed(found.forward.steps):
        if not needed.isdisjoint(other.results):
            needed.update(other.operands)
            steps += [other, *all_steps(*other.programs)]
    return any(is_repaired(s.source_info) for s in steps) and any(
        compat.is_derived(s.source_info) for s in all_steps(step.body)
    )


def _within(settings: Settings, step: Step) -> Settings:
    return dataclasses.replace(
        settings, within=(*settings.within, step.adapter(Custom).function(step))
    )


def _is_recursion(frame: Frame, step: Step) -> bool:
    """Whether a rule calls its own function, whose code may then stand for that call.

    A user's rule need not be the derivative of the code, so it is looked through once more.
    """
    control = step.adapter(Custom)
    return frame.settings.within.count(control.function(step)) > control.may_be_users(step)


class CustomRule(Rule):
    def backward(self, frame: Frame, step: Step, results: Sequence[Mask]) -> Flow:
        live = self._live(frame, step, results)

        def run(operands: Sequence[Any]) -> list[Any]:
            operands = list(map(frame.cut, step.operands, operands, live))
            # Around a library's rule that shares nothing with dead entries, those cuts are enough.
            pairs = zip(step.operands, live, strict=True)
            is_mixing = not all(
                mask.is_constant or (x.shape == y.shape and own <= mask)
                for x, own in pairs
                if frame.facts[x].varies
                for y, mask in zip(step.results, results, strict=True)
            )
            if not step.adapter(Custom).can_replace(step) or not (
                is_mixing or runs_users_code(step) or is_refined(step)
            ):
                return apply(step, operands)
            packed = Packed(results, step.results)
            return rewrap.rewrapped(step, operands, _Repair(frame, step, packed), packed.arrays)

        return Flow(live, False, run, range(len(live)))

    def forward(self, frame: Frame, step: Step, operands: Sequence[Mask]) -> Sequence[Mask]:
        n, flags = len(step.results), perturbable(step)
        inner = self._code(frame, step, list(map(frame.active, step.operands)))
        active = list(map(inner.active, inner.program.outputs))
        if any(frame.facts[x].is_tangent for x in step.operands):
            pairs = zip(step.results, active, strict=True)
            return [mask if frame.facts[y].is_tangent else ALL for y, mask in pairs]
        if _is_recursion(frame, step) or all(m == ALL for m in active):
            return active
        if (found := self._derivative(frame, step)) is None:
            return [ALL] * n
        passes, tangents = self._passes(frame, step, found), list(compress(operands, flags))
        if found.backward is None:
            inner = passes.forward(self._inputs(frame, step, found), tangents, operands)
            moved = [inner.active(y, TANGENT) for y in inner.program.outputs[n:]]
        else:
            inner = passes.forward(self._inputs(frame, step, found), (), operands)
            backward = passes.backward_of(inner, [ALL] * sum(found.moved))
            moved = backward.live_inputs(tangents)[len(inner.program.outputs) - n :]
        triples = zip(
            active, inner.program.outputs, replaced([NONE] * n, found.moved, moved), strict=False
        )
        return [mask | inner.active(y) | tangent for mask, y, tangent in triples]

    def is_steep(self, step: Step) -> bool:
        return True

    def _live(self, frame: Frame, step: Step, results: Sequence[Mask]) -> list[Mask]:
        flags, everything = perturbable(step), [ALL] * len(step.operands)
        code = self._code(frame, step).live_inputs(results)
        if _is_recursion(frame, step):
            return [*code[: len(flags)], *everything[len(flags) :]]
        varying = [f and frame.facts[x].varies for f, x in zip(flags, step.operands, strict=False)]
        if all(mask == ALL for mask in compress(code, varying)):
            return everything
        if (found := self._derivative(frame, step)) is None:
            return everything
        passes, inputs = self._passes(frame, step, found), self._inputs(frame, step, found)
        moved = list(compress(results, found.moved))
        if found.backward is None:
            inner = passes.forward(inputs, [ALL if v else NONE for v in compress(varying, flags)])
            masks = inner.live_inputs([*results, *moved])
            gradients = masks[len(flags) :]
        else:
            inner = passes.forward(inputs)
            masks = inner.live_inputs([*results, *passes.residuals(inner, results)])
            backward = passes.backward_of(inner, moved)
            gradients = [backward.active(x, TANGENT) for x in backward.program.outputs]
        triples = zip(code, masks, replaced([ALL] * len(flags), flags, gradients), strict=False)
        return [*(a | b | c for a, b, c in triples), *everything[len(flags) :]]

    def _code(self, frame: Frame, step: Step, active: Any = None) -> Frame:
        facts = [frame.facts[x] for x in step.operands]
        inputs = frame.later(step, Body(step.body, range(len(facts))))
        settings = dataclasses.replace(
            frame.settings, builder=_without_limits(frame.settings.builder)
        )
        return _frame(step, step.body, facts, inputs, settings, active, frame.settings.facts)

    def _derivative(self, frame: Frame, step: Step) -> Derivative | None:
        """The derivative, if masks can be followed through it."""
        if len(set(frame.settings.within)) > _DEEPEST or runs_once(step):
            return None
        if step.eqn.primitive is P.call_hi_primitive and not compat.is_plain_rule(step.eqn):
            return None
        found = derivative(step, perturbable(step))
        return found if found and (step.adapter(Custom).forward or found.backward) else None

    def _passes(self, frame: Frame, step: Step, found: Derivative) -> _Passes:
        facts = [frame.facts[x] for x in step.operands]
        return _Passes(step, facts, _within(frame.settings, step), found)

    def _inputs(self, frame: Frame, step: Step, found: Derivative) -> list[Later] | None:
        if not frame.has_values or any(map(runs_once, found.forward.steps)):
            return None
        values, n = list(map(frame.values.later, step.operands)), len(step.eqn.invars)
        return [*values[:n], *_zeros(found.forward.inputs[n:]), *values[n:]]


RULES[Custom] = CustomRule()
