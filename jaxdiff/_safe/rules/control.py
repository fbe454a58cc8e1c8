"""Rules for checkpoints, branches, `while_loop` and `shard_map`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jaxdiff._safe import nested
from jaxdiff._safe.activity import Reach
from jaxdiff._safe.cuts import dense
from jaxdiff._safe.masks import ALL, NONE, Mask
from jaxdiff._safe.program import Node, Program, Step
from jaxdiff._safe.rules import crossing
from jaxdiff._safe.rules.base import Flow, Rule
from jaxdiff._safe.rules.crossing import Layout, Parcel
from jaxdiff._safe.rules.entrywise import on_every_device

if TYPE_CHECKING:
    from jaxdiff._safe.frame import Frame


class Nested(Rule):
    """Repairs what the bodies discard themselves, and keeps every operand."""

    def blind(self, frame: "Frame", step: Step) -> Flow:
        return Flow([ALL] * len(step.operands), run=lambda xs: self._run(frame, step, xs, ALL))

    def plain(self, frame: "Frame", step: Step, operands: Sequence[Any]) -> list[Any]:
        return self._run(frame, step, operands, NONE)

    def _run(self, frame: "Frame", step: Step, operands: Sequence[Any], mask: Mask) -> list[Any]:
        def run(body: Program, inputs: Sequence[Any]) -> list[Any]:
            return frame.enter(body, inputs).run([mask] * len(body.outputs))

        return nested.rebuilt(step, run, operands, frame.builder)


class ShardMap(Nested):
    """Also takes in the masks of its results, which are split as the results are."""

    sees_through = True

    def live(self, frame: "Frame", step: Step, results: Sequence[Mask]) -> Flow:
        passed = [i for i, mask in enumerate(results) if not mask.is_constant]

        def run_body(body: Program, inputs: Sequence[Any]) -> list[Any]:
            local = dict(zip(passed, map(Mask.of, inputs[len(body.inputs) :]), strict=True))
            masks = [local.get(i, mask) for i, mask in enumerate(results)]
            masks = list(map(on_every_device, masks, body.outputs))
            return frame.enter(body, inputs[: len(body.inputs)]).run(masks)

        def run(operands: Sequence[Any]) -> list[Any]:
            masks = [dense(results[i], step.results[i].aval) for i in passed]
            specs = [step.params["out_specs"][i] for i in passed]
            return nested.shard_map(step, run_body, [*operands, *masks], frame.builder, specs)

        return Flow([ALL] * len(step.operands), run=run)


class Branches(Nested):
    """`cond`, and `checkpoint` as a step with one branch and no index.

    A body finds its own masks again when it runs, so a checkpoint stores none of them.
    """

    sees_through = True

    def live(self, frame: "Frame", step: Step, results: Sequence[Mask]) -> Flow:
        nodes, outputs = _arguments(step, step.operands), Parcel(results, step.results)
        wanted = list(map(frame.wants, nodes))

        def reaching(body: Program, inputs: Sequence[Any]) -> list[Mask]:
            return frame.enter(body, inputs).live_inputs(outputs.open(), wanted, frame.structural)

        if not any(wanted):
            live = [ALL] * len(nodes)
        elif step.name == "remat2":
            inner = frame.enter(step.bodies[0], list(map(frame.values.later, nodes)))
            live = inner.live_inputs(results, wanted, frame.structural)
        else:
            each = [crossing.input_layouts(frame, b, outputs.layouts, wanted) for b in step.bodies]
            layouts = [
                crossing.joined(*a) if w else True for w, *a in zip(wanted, *each, strict=True)
            ]
            live = _by_branch(frame, step, reaching, layouts, nodes)
            live = list(map(on_every_device, live, nodes))

        def run(operands: Sequence[Any]) -> list[Any]:
            reaches, active = (
                [frame.reach[x] for x in nodes],
                Parcel(list(map(frame.active, nodes)), nodes),
            )

            def run_body(body: Program, inputs: Sequence[Any]) -> list[Any]:
                activity = list(zip(reaches, active.open(), strict=True))
                return frame.enter(body, inputs, activity).run(outputs.open())

            return nested.rebuilt(step, run_body, operands, frame.builder)

        index = [ALL] * (len(step.operands) - len(nodes))
        return Flow([*index, *live], False, run, range(len(step.operands)))

    def spread(self, frame: "Frame", step: Step, operands: list[Reach]) -> list[Reach]:
        inputs = _arguments(step, operands)
        each = [[frame.reach_in(body, inputs)[x] for x in body.outputs] for body in step.bodies]
        is_full = [all(r is Reach.FULL for r in reaches) for reaches in zip(*each, strict=True)]
        return [Reach.FULL if full else Reach.PARTIAL for full in is_full]

    def active(self, frame: "Frame", step: Step, operands: Sequence[Mask]) -> Sequence[Mask]:
        nodes = _arguments(step, step.operands)
        reaches, active = [frame.reach[x] for x in nodes], Parcel(_arguments(step, operands), nodes)

        def reached(body: Program, inputs: Sequence[Any]) -> list[Mask]:
            inner = frame.enter(body, inputs, list(zip(reaches, active.open(), strict=True)))
            return list(map(inner.active, body.outputs))

        if step.name == "remat2":
            return reached(step.bodies[0], list(map(frame.values.later, nodes)))
        layouts = [every_axis(x) if frame.reach[x] is Reach.PARTIAL else True for x in step.results]
        return _by_branch(frame, step, reached, layouts, step.results)


def every_axis(node: Node) -> Layout:
    return tuple(d for d, n in enumerate(node.shape) if n != 1)


def _arguments(step: Step, items: Sequence[Any]) -> list[Any]:
    return list(items[step.name == "cond" :])


def _by_branch(
    frame: "Frame", step: Step, find: Any, layouts: Sequence[Layout], nodes: Sequence[Node]
) -> list[Mask]:
    """The masks of `nodes` that `find(body, inputs)` gives for the branch that is taken."""
    if all(isinstance(layout, bool) for layout in layouts):
        return crossing.unpack_all(layouts, layouts)
    index, *inputs = (frame.values[x] for x in step.operands)
    arrays = nested.switch(
        step, index, lambda body: crossing.pack_all(find(body, inputs), layouts, nodes)
    )
    return crossing.unpack_all(arrays, layouts)
