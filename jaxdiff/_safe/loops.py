"""Rules for `scan` and `while_loop`, whose masks are carried from turn to turn."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxdiff._core import control
from jaxdiff._core.ir import Program, Step, size
from jaxdiff._safe import crossing
from jaxdiff._safe.crossing import PackedRows, pack, unpack, unpack_later
from jaxdiff._safe.frame import RULES, Flow, Frame, Rule
from jaxdiff._safe.masks import ALL, NONE, Mask
from jaxdiff._safe.nested import (
    by_operand,
    closed,
    entering,
    has_values,
    leaving,
    live_spans,
    tangent_spans,
    whole_span,
)


class LoopRule(Rule):
    """A `while_loop` has no reverse mode, so it needs no cuts for the entries that die after it."""

    def backward(self, frame: Frame, step: Step, results: Sequence[Mask]) -> Flow:
        (body,), layout = step.layout.bodies, step.layout
        rows = list(map(_of_row, results[len(layout.carry) :]))

        @functools.cache
        def live(*carry: Mask) -> list[Mask]:
            inner = frame.enter(step, body, None)
            return by_operand(step, body, inner.live_inputs([*carry, *rows]), NONE)

        carried = slice(layout.carry.start, layout.carry.stop)
        carry = closed(list(results[: len(layout.carry)]), lambda c: live(*c)[carried])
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
        seen, active = frame.seen(step), entering(frame, step)
        facts = [*(seen[i] for i in layout.carry), *(frame.facts[y] for y in step.results[n:])]
        if not has_values(frame, step):
            rows = [_of_row(active[i]) for i in layout.rows]

            def reached(carry: list[Mask]) -> list[Mask]:
                masks = body.select(control.turn(step, active, carry, rows))
                return leaving(frame.enter(step, body, None, masks), facts)

            carry = closed([active[i] for i in layout.carry], reached)
            return [*carry, *map(_of_stack, reached(carry)[n:])]
        spans = list(map(whole_span, body.program.outputs, facts))

        def of_rows(inner: Frame) -> list[Any]:
            return pack(leaving(inner, facts)[n:], spans[n:], inner.program.outputs[n:])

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
        seen, active = frame.seen(step), entering(frame, step)
        facts, nodes = [seen[i] for i in layout.carry], [step.operands[i] for i in layout.carry]
        spans = list(map(whole_span, nodes, facts))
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
            reached = leaving(inner, facts)
            if isinstance(adapter, control.While) and adapter.is_mapped(step):
                reached = list(map(Mask.__or__, reached, carry))
            return outputs, pack(reached, spans, nodes), stack and stack(inner)

        def test(program: Program, inputs: list[Any], state: Any) -> Any:
            inner = frame.enter(step, layout.helpers[0], inputs)
            return (inner.values.outputs() if evaluate is _silently else inner.run([NONE]))[0]

        start = pack([active[i] for i in layout.carry], spans, nodes)
        if evaluate is not _silently and _is_mostly_series(step):
            advance = jax.checkpoint(advance, prevent_cse=False)
        return adapter.repeat(step, operands, advance, start, (others.rows, rows), test=test)


def _is_mostly_series(step: Step) -> bool:
    """Whether limits have made a `scan` so long that storing each turn's terms costs the most."""
    if not isinstance(step.control, control.Scan) or step.has_effects:
        return False
    return len(step.body.steps) > 4 * size(Program.of(step.params["jaxpr"]))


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
        if not has_values(frame, step) or step.params["length"] == 0:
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
            spans = live_spans(frame, step, body, [*self._carry, *rows])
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
        nodes = by_operand(step, body, body.program.inputs, None)

        own = tangent_spans(body.program.inputs, body.select(frame.seen(step)))

        def at_start(inner: Frame) -> Any:
            inputs = inner.program.inputs
            carry = [inner.values.given[nodes[i]] for i in layout.carry]
            return carry, pack(map(inner.active, inputs), own, inputs)

        def backward(state: list[Any], row: Any) -> tuple[Any, Any]:
            inputs = body.select(control.turn(step, values, row[0][0], row[1]))
            earlier = unpack(state, [False if i in layout.rows else s for i, s in enumerate(spans)])
            live = frame.enter(step, body, inputs, unpack(row[0][1], own)).live_inputs(
                [*(earlier[i] for i in layout.carry), *ys.open(row[2])]
            )
            live = by_operand(step, body, live, NONE)
            masks = [m if i in layout.carry else m | earlier[i] for i, m in enumerate(live)]
            arrays = pack(masks, spans, nodes)
            stacked = [state[i] for i in layout.carry], [arrays[i] for i in layout.rows]
            return control.turn(
                step, arrays, [arrays[i] for i in layout.carry], [None] * len(layout.rows)
            ), stacked

        # If no mask depends on the carry, nothing uses this history and it is not compiled.
        history = LoopRule().repeat(frame, step, values, _silently, stack=at_start)[2]
        last = control.turn(step, [NONE] * len(spans), self._results[:n], [NONE] * len(layout.rows))
        start = pack(last, [False if i in layout.rows else s for i, s in enumerate(spans)], nodes)
        rows = history, [values[i] for i in layout.rows], ys.rows
        first, (carries, read) = adapter.scan(step, backward, start, rows, backwards=True)
        return control.turn(step, first, [first[i] for i in layout.carry], read), carries


RULES.update({control.Loop: LoopRule(), control.Scan: ScanRule()})
