"""Rules for calls, branches, loops, `shard_map` and linear solves.

Masks that must come out of a program are found by running a copy of it that computes nothing else.
Where no values are known, or none would help, they follow the axes alone.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxdiff._core import compat, control
from jaxdiff._core.custom import runs_users_code
from jaxdiff._core.ir import Body, Control, Node, Program, Step
from jaxdiff._safe import crossing
from jaxdiff._safe.crossing import Packed, PackedRows, Span, pack, unpack, unpack_later
from jaxdiff._safe.entrywise import on_every_device
from jaxdiff._safe.facts import FIXED, Extent, Fact, is_steered_by_tangent, runs_once
from jaxdiff._safe.frame import RULES, Flow, Frame, Rule
from jaxdiff._safe.masks import ALL, NONE, Mask, union
from jaxdiff._safe.values import apply


def _by_operand(step: Step, body: Body, items: Sequence[Any], default: Any) -> list[Any]:
    """One item for each operand, from those for the inputs of one of the step's programs."""
    found = dict(zip(body.positions, items, strict=True))
    return [found.get(i, default) for i in range(len(step.operands))]


def _has_values(frame: Frame, step: Step) -> bool:
    is_steered = is_steered_by_tangent(frame.settings.facts, step, frame.seen(step))
    return frame.has_values and not runs_once(step) and not is_steered


def _entering(frame: Frame, step: Step) -> list[Mask]:
    """The active entries of a step's operands."""
    return list(map(frame.active, step.operands, frame.seen(step)))


def _tangents(frame: Frame, step: Step) -> list[Mask]:
    """The same for the tangents alone, which discard what they multiply where they are zero."""
    pairs = zip(step.operands, frame.seen(step), strict=True)
    return [frame.active(x, f) if f.is_tangent else ALL if f.varies else NONE for x, f in pairs]


def _tangent_spans(nodes: Sequence[Node], facts: Sequence[Fact]) -> list[Span]:
    pairs = zip(nodes, facts, strict=True)
    return [_whole_span(x, fact) if fact.is_tangent else fact.varies for x, fact in pairs]


def _leaving(inner: Frame, facts: Sequence[Fact]) -> list[Mask]:
    """The active entries of a program's outputs, as parts of values with these facts."""
    pairs = zip(inner.program.outputs, facts, strict=False)
    return [
        inner.active(y, f) if f.extent is Extent.PARTIAL else ALL if f.varies else NONE
        for y, f in pairs
    ]


def _whole_span(node: Node, fact: Fact) -> Span:
    """A span for any active entries that a value with this fact can have."""
    if fact.extent is not Extent.PARTIAL:
        return fact.varies
    return tuple(d for d, n in enumerate(node.shape) if n != 1)


def _live_spans(frame: Frame, step: Step, body: Body, outputs: Sequence[Span]) -> list[Span]:
    """The spans of the operands' live entries. No mask is used, so nothing is computed."""
    key = "spans", frame.settings, tuple(frame.seen(step)), tuple(outputs)
    if key not in body.program.memo:
        masks = unpack_later(list, outputs, body.program.outputs)
        nodes, facts = body.program.inputs, body.select(frame.seen(step))
        active = unpack_later(list, _tangent_spans(nodes, facts), nodes)
        live = frame.enter(step, body, [None] * len(nodes), active).live_inputs(masks)
        body.program.memo[key] = _by_operand(step, body, list(map(crossing.span_of, live)), False)
    return body.program.memo[key]


def _closed(masks: list[Mask], advance: Callable[[list[Mask]], Sequence[Mask]]) -> list[Mask]:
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
            active, live = (
                Packed(_entering(frame, step), step.operands),
                Packed(results, step.results),
            )

            def run_body(program: Program, inputs: Sequence[Any]) -> list[Any]:
                body = next(body for body in step.layout.bodies if body.program is program)
                return frame.enter(step, body, inputs, body.select(active.open())).run(live.open())

            return step.adapter(Control).rebuild(step, run_body, operands)

        return Flow(self.live(frame, step, results), False, run, range(len(step.operands)))

    def live(self, frame: Frame, step: Step, results: Sequence[Mask]) -> list[Mask]:
        (body,) = step.layout.bodies
        active = body.select(_tangents(frame, step))
        inner = frame.enter(step, body, frame.later(step, body), active)
        return _by_operand(step, body, inner.live_inputs(results), NONE)

    def forward(self, frame: Frame, step: Step, operands: Sequence[Mask]) -> Sequence[Mask]:
        (body,) = step.layout.bodies
        inner = frame.enter(
            step, body, frame.later(step, body), body.select(_entering(frame, step))
        )
        return _leaving(inner, [frame.facts[y] for y in step.results])


class CondRule(CallRule):
    def live(self, frame: Frame, step: Step, results: Sequence[Mask]) -> list[Mask]:
        def live(body: Body, inputs: Any, masks: Sequence[Mask]) -> list[Mask]:
            inner = frame.enter(step, body, inputs, body.select(masks[len(results) :]))
            return _by_operand(step, body, inner.live_inputs(masks[: len(results)]), NONE)

        given, nodes = [*results, *_tangents(frame, step)], [*step.results, *step.operands]
        if not _has_values(frame, step):
            each = (live(body, None, given) for body in step.layout.bodies)
            return list(map(union, zip(*each, strict=True)))
        outputs = list(map(crossing.span_of, results))
        local = (_live_spans(frame, step, body, outputs) for body in step.layout.bodies)
        spans = [
            crossing.joined(*own)
            if frame.facts[x].is_nonlinear
            else any(s is not False for s in own)
            for x, *own in zip(step.operands, *local, strict=True)
        ]
        found = self._by_branch(frame, step, live, given, nodes, spans, step.operands)
        return on_every_device(frame, found, step.operands)

    def forward(self, frame: Frame, step: Step, operands: Sequence[Mask]) -> Sequence[Mask]:
        facts, active = [frame.facts[y] for y in step.results], _entering(frame, step)

        def reached(body: Body, inputs: Any, masks: Sequence[Mask]) -> list[Mask]:
            return _leaving(frame.enter(step, body, inputs, body.select(masks)), facts)

        if not _has_values(frame, step):
            each = (reached(body, None, active) for body in step.layout.bodies)
            return list(map(union, zip(*each, strict=True)))
        spans = list(map(_whole_span, step.results, facts))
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
            live = Packed(results, step.results)

            def local(inputs: list[Any], arrays: Any) -> Any:
                return use(frame.enter(step, body, inputs), unpack(arrays, live.spans))

            own = list(map(_spec, live.spans, step.params["out_specs"]))
            return adapter.map(step, local, operands, live.arrays, own, specs)

        def run(operands: Sequence[Any]) -> list[Any]:
            return on_shards(Frame.run, operands, list(step.params["out_specs"]))

        if not _has_values(frame, step):
            return Flow([ALL] * len(step.operands), False, run)
        with adapter.inside(step):
            local = _live_spans(frame, step, body, list(map(crossing.span_of, results)))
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


class LoopRule(Rule):
    """A `while_loop` has no reverse mode, so it needs no cuts for the entries that die after it."""

    def backward(self, frame: Frame, step: Step, results: Sequence[Mask]) -> Flow:
        (body,), layout = step.layout.bodies, step.layout
        rows = list(map(_of_row, results[len(layout.carry) :]))

        @functools.cache
        def live(*carry: Mask) -> list[Mask]:
            inner = frame.enter(step, body, None)
            return _by_operand(step, body, inner.live_inputs([*carry, *rows]), NONE)

        carried = slice(layout.carry.start, layout.carry.stop)
        carry = _closed(list(results[: len(layout.carry)]), lambda c: live(*c)[carried])
        masks = live(*carry)
        masks = control.turn(step, masks, carry, [_of_stack(masks[i]) for i in layout.rows])
        outputs = [NONE if all(mask == NONE for mask in results) else ALL] * len(results)
        return Flow(
            masks,
            False,
            lambda xs: self.repeat(frame, step, xs, lambda inner, _: inner.run(outputs))[0],
        )

    def forward(self, frame: Frame, step: Step, operands: Sequence[Mask]) -> Sequence[Mask]:
        (body,), layout, n = step.layout.bodies, step.layout, len(step.layout.carry)
        seen, active = frame.seen(step), _entering(frame, step)
        facts = [*(seen[i] for i in layout.carry), *(frame.facts[y] for y in step.results[n:])]
        if not _has_values(frame, step):
            rows = [_of_row(active[i]) for i in layout.rows]

            def reached(carry: list[Mask]) -> list[Mask]:
                masks = body.select(control.turn(step, active, carry, rows))
                return _leaving(frame.enter(step, body, None, masks), facts)

            carry = _closed([active[i] for i in layout.carry], reached)
            return [*carry, *map(_of_stack, reached(carry)[n:])]
        spans = list(map(_whole_span, body.program.outputs, facts))

        def of_rows(inner: Frame) -> list[Any]:
            return pack(_leaving(inner, facts)[n:], spans[n:], inner.program.outputs[n:])

        def arrays() -> list[Any]:
            values = [frame.values[x] for x in step.operands]
            _, last, rows = self.repeat(frame, step, values, _silently, stack=of_rows)
            return [*last, *(rows or ())]

        return unpack_later(
            arrays, [*spans[:n], *map(crossing.of_stack, spans[n:])], step.results, active
        )

    def repeat(
        self,
        frame: Frame,
        step: Step,
        operands: Sequence[Any],
        evaluate: Callable[[Frame, Any], list[Any]],
        rows: Any = None,
        stack: Callable[[Frame], Any] | None = None,
    ) -> tuple[list[Any], list[Any], Any]:
        """Runs the loop, with `evaluate(frame, row)` for its body, and carries the active entries.

        Returns its results, the packed masks of the last carry, and what `stack` gave each turn.
        """
        adapter, (body,), layout = step.adapter(control.Loop), step.layout.bodies, step.layout
        seen, active = frame.seen(step), _entering(frame, step)
        facts, nodes = [seen[i] for i in layout.carry], [step.operands[i] for i in layout.carry]
        spans = list(map(_whole_span, nodes, facts))
        is_row = [i in layout.rows for i in range(len(active))]
        others = PackedRows(
            control.turn(step, active, [ALL] * len(nodes), [active[i] for i in layout.rows]),
            step.operands,
            is_row,
        )

        def advance(inputs: list[Any], state: Any, row: Any) -> Any:
            carry, masks = unpack(state, spans), others.open(row and row[0])
            masks[layout.carry.start : layout.carry.stop] = carry
            inner = frame.enter(step, body, inputs, body.select(masks))
            outputs = evaluate(inner, row and row[1])
            reached = _leaving(inner, facts)
            if isinstance(adapter, control.While) and adapter.is_mapped(step):
                reached = list(map(Mask.__or__, reached, carry))
            return outputs, pack(reached, spans, nodes), stack and stack(inner)

        def test(program: Program, inputs: list[Any], state: Any) -> Any:
            inner = frame.enter(step, layout.helpers[0], inputs)
            return (inner.values.outputs() if evaluate is _silently else inner.run([NONE]))[0]

        start = pack([active[i] for i in layout.carry], spans, nodes)
        return adapter.repeat(step, operands, advance, start, (others.rows, rows), test=test)


def _silently(inner: Frame, row: Any) -> list[Any]:
    return inner.values.outputs()


def _of_row(mask: Mask) -> Mask:
    return mask.any([0]).moved({d: d - 1 for d in mask.dims})


def _of_stack(mask: Mask) -> Mask:
    return mask.moved({d: d + 1 for d in mask.dims})


class ScanRule(LoopRule):
    """A mask that comes after the loop is carried back through it by a second loop.

    That leaves the live entries of each turn's carry, which the repaired loop takes as more rows.
    """

    def backward(self, frame: Frame, step: Step, results: Sequence[Mask]) -> Flow:
        if not _has_values(frame, step) or step.params["length"] == 0:
            return super().backward(frame, step, results)
        sweep = BackwardLoop(frame, step, results)

        def run(operands: Sequence[Any]) -> list[Any]:
            rows, outputs = sweep.turns()
            return self.repeat(
                frame, step, operands, lambda inner, row: inner.run(outputs(row)), rows
            )[0]

        return Flow(sweep.live, False, run, range(len(step.operands)))


class BackwardLoop:
    """The live entries of a `scan`'s operands, and of the outputs of each of its turns."""

    def __init__(self, frame: Frame, step: Step, results: Sequence[Mask]) -> None:
        self._frame, self._step, self._results = frame, step, results
        (body,), layout, n = step.layout.bodies, step.layout, len(step.layout.carry)
        outputs = list(map(crossing.span_of, results))
        self._carry, rows = outputs[:n], list(map(crossing.of_row, outputs[n:]))
        while True:
            spans = _live_spans(frame, step, body, [*self._carry, *rows])
            wider = [
                crossing.joined(a, spans[i]) for a, i in zip(self._carry, layout.carry, strict=True)
            ]
            if wider == self._carry:
                break
            self._carry = wider
        self._spans = control.turn(step, spans, self._carry, [spans[i] for i in layout.rows])
        whole = [crossing.of_stack(s) if i in layout.rows else s for i, s in enumerate(self._spans)]
        self.live = unpack_later(lambda: self._swept[0], whole, step.operands, results)

    def turns(self) -> tuple[Any, Callable[[Any], list[Mask]]]:
        """Rows for the loop, and the function from one of them to the masks of a turn's outputs."""
        is_static = all(isinstance(span, bool) for span in self._carry)
        ys = self._stacked
        carries = [None] * len(self._carry) if is_static else self._swept[1]
        return (carries, ys.rows), lambda row: [*unpack(row[0], self._carry), *ys.open(row[1])]

    @functools.cached_property
    def _stacked(self) -> PackedRows:
        n = len(self._carry)
        return PackedRows(
            self._results[n:], self._step.results[n:], [True] * len(self._results[n:])
        )

    @functools.cached_property
    def _swept(self) -> tuple[list[Any], list[Any]]:
        frame, step, spans, ys = self._frame, self._step, self._spans, self._stacked
        adapter, (body,), layout = step.adapter(control.Scan), step.layout.bodies, step.layout
        values, n = [frame.values[x] for x in step.operands], len(layout.carry)
        nodes = _by_operand(step, body, body.program.inputs, None)

        own = _tangent_spans(body.program.inputs, body.select(frame.seen(step)))

        def entering(inner: Frame) -> Any:
            inputs = inner.program.inputs
            carry = [inner.values.given[nodes[i]] for i in layout.carry]
            return carry, pack(map(inner.active, inputs), own, inputs)

        def backward(state: list[Any], row: Any) -> tuple[Any, Any]:
            inputs = body.select(control.turn(step, values, row[0][0], row[1]))
            earlier = unpack(state, [False if i in layout.rows else s for i, s in enumerate(spans)])
            live = frame.enter(step, body, inputs, unpack(row[0][1], own)).live_inputs(
                [*(earlier[i] for i in layout.carry), *ys.open(row[2])]
            )
            live = _by_operand(step, body, live, NONE)
            masks = [m if i in layout.carry else m | earlier[i] for i, m in enumerate(live)]
            arrays = pack(masks, spans, nodes)
            stacked = [state[i] for i in layout.carry], [arrays[i] for i in layout.rows]
            return control.turn(
                step, arrays, [arrays[i] for i in layout.carry], [None] * len(layout.rows)
            ), stacked

        # If no mask depends on the carry, nothing uses this history and it is not compiled.
        history = LoopRule().repeat(frame, step, values, _silently, stack=entering)[2]
        last = control.turn(step, [NONE] * len(spans), self._results[:n], [NONE] * len(layout.rows))
        start = pack(last, [False if i in layout.rows else s for i, s in enumerate(spans)], nodes)
        rows = history, [values[i] for i in layout.rows], ys.rows
        first, (carries, read) = adapter.scan(step, backward, start, rows, backwards=True)
        return control.turn(step, first, [first[i] for i in layout.carry], read), carries


class LinearSolveRule(Rule):
    """The inverse of an operator links only entries that the operator links, in some steps."""

    def backward(self, frame: Frame, step: Step, results: Sequence[Mask]) -> Flow:
        layout, n = step.layout, len(step.layout.carry)
        operators = layout.helpers[:2]

        def live(body: Body, x: Sequence[Mask]) -> list[Mask]:
            inner = self._enter(frame, step, body, None, Fact(Extent.FULL, is_nonlinear=True))
            return _by_operand(
                step,
                body,
                inner.live_inputs([*x, *[NONE] * len(results)][: len(body.program.outputs)]),
                NONE,
            )

        def linked(x: list[Mask]) -> list[Mask]:
            each = [live(body, x) for body in (*layout.bodies, *layout.helpers)]
            return [union(masks[i] for masks in each) for i in layout.carry]

        solved = [
            mask & frame.support(x) for mask, x in zip(results, step.results[:n], strict=False)
        ]
        solved = solved if all(mask == ALL for mask in solved) else _closed(solved, linked)
        masks = list(map(union, zip(*(live(body, solved) for body in operators), strict=True)))

        def run(operands: Sequence[Any]) -> list[Any]:
            b = [
                frame.cut(step.operands[i], operands[i], m)
                for i, m in zip(layout.carry, solved, strict=True)
            ]
            operands = control.turn(step, operands, b, ())
            if all(mask.is_constant for mask in solved) and not runs_users_code(step):
                return apply(step, operands)
            return self._rebuilt(frame, step, operands, Packed(solved, step.results))

        return Flow(control.turn(step, masks, solved, ()), False, run, range(len(masks)))

    def forward(self, frame: Frame, step: Step, operands: Sequence[Mask]) -> Sequence[Mask]:
        layout, tangent = step.layout, Fact(Extent.PARTIAL, is_tangent=True, is_nonlinear=True)

        def linked(x: list[Mask]) -> list[Mask]:
            masks = control.turn(step, [ALL] * len(operands), x, ())
            inner = self._enter(frame, step, layout.helpers[0], None, tangent, masks)
            return _leaving(inner, [tangent] * len(x))

        solved = _closed([operands[i] for i in layout.carry], linked)
        return [*solved, *[ALL] * (len(step.results) - len(solved))]

    def is_steep(self, step: Step) -> bool:
        return True

    def _rebuilt(
        self, frame: Frame, step: Step, operands: Sequence[Any], live: Packed
    ) -> list[Any]:
        layout = step.layout
        bodies = iter([*layout.helpers[:2], *layout.bodies, *layout.helpers[2:]])
        is_tangent = any(frame.facts[step.operands[i]].is_tangent for i in layout.carry)

        def run(program: Program, inputs: Sequence[Any]) -> list[Any]:
            body = next(bodies)
            # Only a cotangent is ever given to the transposed solve.
            vector = Fact(Extent.FULL, is_tangent=is_tangent or body in layout.helpers[2:])
            if body in layout.helpers[:2]:
                return self._enter(frame, step, body, inputs, vector).run(live.open())
            facts = [
                vector if i in layout.carry and vector.is_tangent else FIXED for i in body.positions
            ]
            return Frame(program, facts, inputs, frame.settings).run([ALL] * len(program.outputs))

        return step.adapter(Control).rebuild(step, run, operands)

    def _enter(
        self, frame: Frame, step: Step, body: Body, inputs: Any, vector: Fact, active: Any = None
    ) -> Frame:
        facts = [frame.facts[x] for x in step.operands]
        facts = control.turn(step, facts, [vector] * len(step.layout.carry), ())
        return Frame(
            body.program, body.select(facts), inputs, frame.settings, active and body.select(active)
        )


RULES.update({control.Call: CallRule(), control.Cond: CondRule(), control.ShardMap: ShardMapRule()})
RULES.update(
    {control.Loop: LoopRule(), control.Scan: ScanRule(), control.LinearSolve: LinearSolveRule()}
)
