"""Rules for calls, branches and `shard_map`, and what all steps that hold programs share.

Masks that must come out of a program are found by running a copy of it that computes nothing else.
Where no values are known, or none would help, they follow the axes alone.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxdiff._core import compat, control
from jaxdiff._core.ir import Body, Control, Node, Program, Step
from jaxdiff._safe import crossing
from jaxdiff._safe.crossing import Packed, Span, pack, unpack, unpack_later
from jaxdiff._safe.entrywise import on_every_device
from jaxdiff._safe.facts import Extent, Fact, is_steered_by_tangent, runs_once
from jaxdiff._safe.frame import RULES, Flow, Frame, Rule
from jaxdiff._safe.masks import ALL, NONE, Mask, union


def by_operand(step: Step, body: Body, items: Sequence[Any], default: Any) -> list[Any]:
    """One item for each operand, from those for the inputs of one of the step's programs."""
    found = dict(zip(body.positions, items, strict=True))
    return [found.get(i, default) for i in range(len(step.operands))]


def has_values(frame: Frame, step: Step) -> bool:
    is_steered = is_steered_by_tangent(frame.settings.facts, step, frame.seen(step))
    return frame.has_values and not runs_once(step) and not is_steered


def entering(frame: Frame, step: Step) -> list[Mask]:
    """The active entries of a step's operands."""
    return list(map(frame.active, step.operands, frame.seen(step)))


def _tangents(frame: Frame, step: Step) -> list[Mask]:
    """The same for tangents and data alone, which discard what they multiply by zero."""
    pairs = zip(step.operands, frame.seen(step), strict=True)
    return [frame.active(x, f) if _discards(f) else ALL if f.varies else NONE for x, f in pairs]


def _discards(fact: Fact) -> bool:
    return fact.is_tangent or fact.extent is Extent.UNIFORM


def tangent_spans(nodes: Sequence[Node], facts: Sequence[Fact]) -> list[Span]:
    pairs = zip(nodes, facts, strict=True)
    return [
        whole_span(x, f) if f.is_tangent else () if _discards(f) else f.varies for x, f in pairs
    ]


def leaving(inner: Frame, facts: Sequence[Fact]) -> list[Mask]:
    """The active entries of a program's outputs, as parts of values with these facts."""
    pairs = zip(inner.program.outputs, facts, strict=False)
    return [
        inner.active(y, f) if f.extent is Extent.PARTIAL else ALL if f.varies else NONE
        for y, f in pairs
    ]


def whole_span(node: Node, fact: Fact) -> Span:
    """A span for any active entries that a value with this fact can have."""
    if fact.extent is not Extent.PARTIAL:
        return fact.varies
    return tuple(d for d, n in enumerate(node.shape) if n != 1)


def live_spans(frame: Frame, step: Step, body: Body, outputs: Sequence[Span]) -> list[Span]:
    """The spans of the operands' live entries. No mask is used, so nothing is computed."""
    key = "spans", frame.settings, tuple(frame.seen(step)), tuple(outputs)
    if key not in body.program.memo:
        masks = unpack_later(list, outputs, body.program.outputs)
        nodes, facts = body.program.inputs, body.select(frame.seen(step))
        active = unpack_later(list, tangent_spans(nodes, facts), nodes)
        live = frame.enter(step, body, [None] * len(nodes), active).live_inputs(masks)
        body.program.memo[key] = by_operand(step, body, list(map(crossing.span_of, live)), False)
    return body.program.memo[key]


def closed(masks: list[Mask], advance: Callable[[list[Mask]], Sequence[Mask]]) -> list[Mask]:
    """Widens masks until they hold all that any number of calls of `advance` makes of them."""
    while True:
        wider = list(map(Mask.widened, masks, advance(masks)))
        if wider == masks:
            return masks
        masks = wider


class CallRule(Rule):
    """A program finds its own masks again when it runs, so a checkpoint stores none of them."""

    def backward(self, frame: Frame, step: Step, results: Sequence[Mask]) -> Flow:
        def run(operands: Sequence[Any]) -> list[Any]:
            active = Packed(entering(frame, step), step.operands)
            live = Packed(results, step.results)

            def run_body(program: Program, inputs: Sequence[Any]) -> list[Any]:
                body = next(body for body in step.layout.bodies if body.program is program)
                return frame.enter(step, body, inputs, body.select(active.open())).run(live.open())

            return step.adapter(Control).rebuild(step, run_body, operands)

        return Flow(self.live(frame, step, results), False, run, range(len(step.operands)))

    def live(self, frame: Frame, step: Step, results: Sequence[Mask]) -> list[Mask]:
        (body,) = step.layout.bodies
        active = body.select(_tangents(frame, step))
        inner = frame.enter(step, body, frame.later(step, body), active)
        return by_operand(step, body, inner.live_inputs(results), NONE)

    def forward(self, frame: Frame, step: Step, operands: Sequence[Mask]) -> Sequence[Mask]:
        (body,) = step.layout.bodies
        inner = frame.enter(step, body, frame.later(step, body), body.select(entering(frame, step)))
        return leaving(inner, [frame.facts[y] for y in step.results])


class CondRule(CallRule):
    def live(self, frame: Frame, step: Step, results: Sequence[Mask]) -> list[Mask]:
        def live(body: Body, inputs: Any, masks: Sequence[Mask]) -> list[Mask]:
            inner = frame.enter(step, body, inputs, body.select(masks[len(results) :]))
            return by_operand(step, body, inner.live_inputs(masks[: len(results)]), NONE)

        given, nodes = [*results, *_tangents(frame, step)], [*step.results, *step.operands]
        if not has_values(frame, step):
            each = (live(body, None, given) for body in step.layout.bodies)
            return list(map(union, zip(*each, strict=True)))
        outputs = list(map(crossing.span_of, results))
        local = (live_spans(frame, step, body, outputs) for body in step.layout.bodies)
        spans = [
            crossing.joined(*own)
            if frame.facts[x].is_nonlinear
            else any(s is not False for s in own)
            for x, *own in zip(step.operands, *local, strict=True)
        ]
        found = self._by_branch(frame, step, live, given, nodes, spans, step.operands)
        return on_every_device(frame, found, step.operands)

    def forward(self, frame: Frame, step: Step, operands: Sequence[Mask]) -> Sequence[Mask]:
        facts, active = [frame.facts[y] for y in step.results], entering(frame, step)

        def reached(body: Body, inputs: Any, masks: Sequence[Mask]) -> list[Mask]:
            return leaving(frame.enter(step, body, inputs, body.select(masks)), facts)

        if not has_values(frame, step):
            each = (reached(body, None, active) for body in step.layout.bodies)
            return list(map(union, zip(*each, strict=True)))
        spans = list(map(whole_span, step.results, facts))
        return self._by_branch(frame, step, reached, active, step.operands, spans, step.results)

    def _by_branch(
        self,
        frame: Frame,
        step: Step,
        find: Callable[[Body, Any, Sequence[Mask]], list[Mask]],
        masks: Sequence[Mask],
        sources: Sequence[Node],
        spans: Sequence[Span],
        targets: Sequence[Node],
    ) -> list[Mask]:
        """The masks of `targets` that `find` gives for the branch that is taken."""

        def arrays() -> list[Any]:
            values, given = [frame.values[x] for x in step.operands], Packed(masks, sources)
            return step.adapter(control.Cond).switch(
                step,
                values[0],
                lambda b: pack(find(b, b.select(values), given.open()), spans, targets),
            )

        return unpack_later(arrays, spans, targets, masks)


class ShardMapRule(CallRule):
    """Masks are split as their arrays are."""

    def backward(self, frame: Frame, step: Step, results: Sequence[Mask]) -> Flow:
        adapter, (body,) = step.adapter(control.ShardMap), step.layout.bodies

        def on_shards(use: Callable[[Frame, list[Mask]], Any], operands: Any, specs: Any) -> Any:
            pairs = zip(step.operands, frame.seen(step), strict=True)
            data = [frame.active(x) if f.extent <= Extent.UNIFORM else ALL for x, f in pairs]
            given, n = Packed([*results, *data], [*step.results, *step.operands]), len(results)

            def local(inputs: list[Any], arrays: Any) -> Any:
                masks = unpack(arrays, given.spans)
                return use(frame.enter(step, body, inputs, body.select(masks[n:])), masks[:n])

            own = list(map(_spec, given.spans, [*step.params["out_specs"], *adapter.specs(step)]))
            return adapter.map(step, local, operands, given.arrays, own, specs)

        def run(operands: Sequence[Any]) -> list[Any]:
            return on_shards(Frame.run, operands, list(step.params["out_specs"]))

        if not has_values(frame, step):
            return Flow([ALL] * len(step.operands), False, run)
        with adapter.inside(step):
            local = live_spans(frame, step, body, list(map(crossing.span_of, results)))
        specs = adapter.specs(step)
        spans = [self._span(step, span, spec) for span, spec in zip(local, specs, strict=True)]

        def packed(inner: Frame, masks: list[Mask]) -> list[Any]:
            live = on_every_device(inner, inner.live_inputs(masks), inner.program.inputs)
            return pack(live, spans, inner.program.inputs)

        def arrays() -> list[Any]:
            values = [frame.values[x] for x in step.operands]
            return on_shards(packed, values, list(map(_spec, spans, specs)))

        live = unpack_later(arrays, spans, step.operands, results)
        return Flow(live, False, run, range(len(live)))

    def forward(self, frame: Frame, step: Step, operands: Sequence[Mask]) -> Sequence[Mask]:
        return [ALL] * len(step.results)

    def _span(self, step: Step, local: Span, spec: Any) -> Span:
        if isinstance(local, bool):
            return local
        # Without `check_vma` it is not known whether devices that share an array agree on its mask.
        names = set(jax.tree.leaves(tuple(spec)))
        if not step.params["check_vma"] and not names >= set(compat.manual_axes(step.eqn)):
            return True
        return tuple(sorted({*local, *(d for d, entry in enumerate(spec) if entry)}))


def _spec(span: Span, spec: Any) -> Any:
    return (
        None
        if isinstance(span, bool)
        else jax.P(*(spec[d] if d < len(spec) else None for d in span))
    )


RULES.update({control.Call: CallRule(), control.Cond: CondRule(), control.ShardMap: ShardMapRule()})
