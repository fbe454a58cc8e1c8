"""The rule for `scan`.

A mask that comes after the loop is carried back through it by a second loop, which leaves the live
entries of each step's carry. The repaired loop then takes those as further inputs.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jaxdiff._safe import nested
from jaxdiff._safe.activity import Reach
from jaxdiff._safe.masks import ALL, NONE, Mask
from jaxdiff._safe.program import Step
from jaxdiff._safe.rules import crossing
from jaxdiff._safe.rules.base import Flow
from jaxdiff._safe.rules.control import Nested, every_axis
from jaxdiff._safe.rules.crossing import Layout, Parcel, StackedParcel, pack_all, unpack_all

if TYPE_CHECKING:
    from jaxdiff._safe.frame import Frame


class Scan(Nested):
    sees_through = True

    def live(self, frame: "Frame", step: Step, results: Sequence[Mask]) -> Flow:
        if step.params["length"] == 0:
            return self.blind(frame, step)
        sweep = _BackwardSweep(frame, step, results)

        def run(operands: Sequence[Any]) -> list[Any]:
            activity = _Activity(frame, step, list(map(frame.active, step.operands)))
            consts, carry, xs = nested.scan_parts(step, operands)

            def advance(state: Any, row: Any) -> tuple[Any, list[Any]]:
                (carry, active), (x, active_x, live_carry, live_y) = state, row
                inner = activity.enter([*consts, *carry, *x], active, active_x)
                outputs = inner.run(sweep.outputs(live_carry, live_y))
                return (outputs[: len(carry)], activity.carried(inner)), outputs[len(carry) :]

            rows = xs, activity.xs.rows, sweep.carries, sweep.ys.rows
            (carry, _), ys = nested.scan(step, advance, (carry, activity.start), rows)
            return [*carry, *ys]

        return Flow(sweep.live, False, run, range(len(step.operands)))

    def spread(self, frame: "Frame", step: Step, operands: list[Reach]) -> list[Reach]:
        inputs = _input_reaches(frame, step, operands)
        carry = nested.scan_parts(step, inputs)[1]
        found = frame.reach_in(step.bodies[0], inputs)
        ys = [found[y] for y in step.bodies[0].outputs[len(carry) :]]
        return [Reach.PARTIAL if r is Reach.PARTIAL else Reach.FULL for r in (*carry, *ys)]

    def active(self, frame: "Frame", step: Step, operands: Sequence[Mask]) -> Sequence[Mask]:
        activity = _Activity(frame, step, operands)
        consts, carry, xs = nested.scan_parts(step, [frame.values[x] for x in step.operands])
        n = len(carry)
        ys = step.bodies[0].outputs[n:]
        is_partial = [frame.reach[y] is Reach.PARTIAL for y in step.results[n:]]
        layouts = [every_axis(y) if p else True for y, p in zip(ys, is_partial, strict=True)]

        def advance(state: Any, row: Any) -> tuple[Any, list[Any]]:
            inner = activity.enter([*consts, *state[0], *row[0]], state[1], row[1])
            carry = [inner.values[x] for x in inner.program.outputs[:n]]
            masks = [inner.active(y) if p else ALL for y, p in zip(ys, is_partial, strict=True)]
            return (carry, activity.carried(inner)), pack_all(masks, layouts, ys)

        start, rows = (carry, activity.start), (xs, activity.xs.rows)
        (_, last), arrays = nested.scan(step, advance, start, rows)
        return [*unpack_all(last, activity.layouts), *map(crossing.stacked, arrays, layouts)]


class _BackwardSweep:
    """The live entries of a loop's operands, and of the carry that each step returns."""

    def __init__(self, frame: "Frame", step: Step, results: Sequence[Mask]) -> None:
        self._frame, self._step, self._body = frame, step, step.bodies[0]
        consts, carry, xs = nested.scan_parts(step, step.operands)
        n = len(carry)
        tracked = [frame.tracks(x) for x in nested.scan_parts(step, self._body.inputs)[1]]
        self._wanted = [*map(frame.wants, consts), *tracked, *map(frame.wants, xs)]
        self.ys = StackedParcel(results[n:], step.results[n:])

        self._layouts = [crossing.layout_of(mask) for mask in results[:n]]
        while True:
            outputs = [*self._layouts, *self.ys.layouts]
            inputs = crossing.input_layouts(frame, self._body, outputs, self._wanted)
            wider = list(map(crossing.joined, self._layouts, nested.scan_parts(step, inputs)[1]))
            if wider == self._layouts:
                break
            self._layouts = wider
        inputs = [a if wanted else True for a, wanted in zip(inputs, self._wanted, strict=True)]
        const_layouts, _, x_layouts = nested.scan_parts(step, inputs)

        if all(isinstance(a, bool) for a in (*const_layouts, *self._layouts, *x_layouts)):
            self.carries = [None] * n
            layouts = [*const_layouts, *self._layouts, *x_layouts]
            self.live = unpack_all(layouts, layouts)
        else:
            self._sweep(results[:n], const_layouts, x_layouts)

    def outputs(self, carry: Sequence[Any], row: Sequence[Any]) -> list[Mask]:
        """The masks of one step's outputs."""
        return [*unpack_all(carry, self._layouts), *self.ys.open(row)]

    def _sweep(
        self, last: Sequence[Mask], const_layouts: Sequence[Layout], x_layouts: Sequence[Layout]
    ) -> None:
        frame, step, body = self._frame, self._step, self._body
        consts, carry, xs = nested.scan_parts(step, [frame.values[x] for x in step.operands])
        const_nodes, carry_nodes, x_nodes = nested.scan_parts(step, body.inputs)

        def forward(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
            values = frame.enter(body, [*consts, *carry, *x]).values
            return [values[node] for node in body.outputs[: len(carry)]], carry

        def backward(state: Any, row: Any) -> tuple[Any, Any]:
            (live_consts, live_carry), (carry, x, live_y) = state, row
            masks = frame.enter(body, [*consts, *carry, *x]).live_inputs(
                self.outputs(live_carry, live_y), self._wanted, frame.structural
            )
            used, earlier, read = nested.scan_parts(step, masks)
            used = list(map(Mask.__or__, used, unpack_all(live_consts, const_layouts)))
            state = (
                pack_all(used, const_layouts, const_nodes),
                pack_all(earlier, self._layouts, carry_nodes),
            )
            return state, (live_carry, pack_all(read, x_layouts, x_nodes))

        # If no mask depends on the carry, nothing uses this history and it is not compiled.
        _, history = nested.scan(step, forward, carry, xs)
        unused = pack_all([NONE] * len(consts), const_layouts, const_nodes)
        start = unused, pack_all(last, self._layouts, carry_nodes)
        rows = history, xs, self.ys.rows
        (used, first), (self.carries, read) = nested.scan(
            step, backward, start, rows, backwards=True
        )
        self.live = [
            *unpack_all(used, const_layouts),
            *unpack_all(first, self._layouts),
            *map(crossing.stacked, read, x_layouts),
        ]


class _Activity:
    """The active entries of a loop's operands, on their way through its steps."""

    def __init__(self, frame: "Frame", step: Step, operands: Sequence[Mask]) -> None:
        self._frame, self._body = frame, step.bodies[0]
        self._reaches = _input_reaches(frame, step, [frame.reach[x] for x in step.operands])
        const_nodes, self._nodes, x_nodes = nested.scan_parts(step, step.operands)
        consts, carry, xs = nested.scan_parts(step, operands)
        self._consts, self.xs = Parcel(consts, const_nodes), StackedParcel(xs, x_nodes)
        pairs = zip(self._nodes, nested.scan_parts(step, self._reaches)[1], strict=True)
        self.layouts = [every_axis(x) if r is Reach.PARTIAL else r is Reach.FULL for x, r in pairs]
        self.start = pack_all(carry, self.layouts, self._nodes)

    def enter(self, inputs: Sequence[Any], carry: Sequence[Any], row: Sequence[Any]) -> "Frame":
        masks = [*self._consts.open(), *unpack_all(carry, self.layouts), *self.xs.open(row)]
        return self._frame.enter(self._body, inputs, list(zip(self._reaches, masks, strict=True)))

    def carried(self, inner: "Frame") -> list[Any]:
        pairs = zip(self._body.outputs, self.layouts, strict=False)
        masks = [ALL if isinstance(layout, bool) else inner.active(x) for x, layout in pairs]
        return pack_all(masks, self.layouts, self._nodes)


def _input_reaches(frame: "Frame", step: Step, operands: Sequence[Reach]) -> list[Reach]:
    """The reaches of the body's inputs. A carry is followed only if something can clip it."""
    body = step.bodies[0]
    consts, start, xs = nested.scan_parts(step, operands)
    nodes = nested.scan_parts(step, body.inputs)[1]
    carry = [Reach.FULL if node.varies else Reach.NEVER for node in nodes]
    ends = start
    while True:
        wider = [
            Reach.PARTIAL if end is Reach.PARTIAL else r
            for r, end in zip(carry, ends, strict=False)
        ]
        if wider == carry and ends is not start:
            return [*consts, *carry, *xs]
        carry = wider
        found = frame.reach_in(body, [*consts, *carry, *xs])
        ends = [found[node] for node in body.outputs]
