"""The evaluation that gets differentiated: the program, with cuts."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from jaxdiff._safe.activity import Reach
from jaxdiff._safe.cuts import cut
from jaxdiff._safe.liveness import Liveness
from jaxdiff._safe.masks import ALL, NONE, Mask
from jaxdiff._safe.program import Node, Program, Step
from jaxdiff._safe.rules import rule_for

if TYPE_CHECKING:
    from jaxdiff._safe.frame import Frame


def repaired(frame: "Frame", masks: Sequence[Mask]) -> list[Any]:
    """The outputs of a frame's program, with derivatives for the entries that reach `masks`."""
    outputs = list(zip(frame.program.outputs, masks, strict=True))
    evaluation = _Evaluation(frame)
    for steps, needed_later in _stages(frame.program):
        made = {node for step in steps for node in step.results}
        liveness = Liveness(frame)
        roots = [(node, mask) for node, mask in outputs if node in made]
        liveness.sweep(steps, [*roots, *((node, ALL) for node in needed_later)])
        for step in steps:
            evaluation.apply(step, liveness)
    # A loop gives every carry a cotangent, if only of zeros.
    return [evaluation.read(x, m if m == NONE else evaluation.settled(x, ALL)) for x, m in outputs]


class _Evaluation:
    def __init__(self, frame: "Frame") -> None:
        self._frame = frame
        self._values = dict(zip(frame.program.inputs, frame.inputs, strict=True))
        self._cut: dict[tuple[Node, Mask], Any] = {}
        self._unsettled: set[Node] = set()  # Their constant entries may have NaN tangents.

    def settled(self, node: Node, mask: Mask) -> Mask:
        is_needed = node in self._unsettled and mask != NONE
        return mask & self._frame.active(node) if is_needed else mask

    def read(self, node: Node, mask: Mask) -> Any:
        value = self._values.get(node, node.constant)
        if mask == ALL or not node.varies:
            return value
        if (node, mask) not in self._cut:
            self._cut[node, mask] = cut(value, mask)
        return self._cut[node, mask]

    def apply(self, step: Step, liveness: Liveness) -> None:
        frame, rule, flow = self._frame, rule_for(step), liveness.flows.get(step)
        if flow is None and not step.has_effects and all(x in frame.values for x in step.results):
            # So a select follows the very predicate that its masks came from.
            self._values.update((node, frame.values[node]) for node in step.results)
            return

        masks = [liveness.cuts.get((step, i), ALL) for i in range(len(step.operands))]
        masks = [NONE] * len(masks) if flow is None else self._around_constants(step, masks)
        operands = list(map(self.read, step.operands, masks))
        if flow is not None and flow.run is not None:
            results = flow.run(operands)
        else:
            results = rule.plain(frame, step, operands)
        self._values.update(zip(step.results, results, strict=True))
        if step.runs_once:
            for node, value in zip(step.results, results, strict=True):
                frame.values.give(node, value)

    def _around_constants(self, step: Step, masks: Sequence[Mask]) -> list[Mask]:
        """Narrows the cuts of a step's operands, so that no steep step meets a constant entry.

        A chain of functions of one value needs only a cut where it starts and one where it ends.
        """
        frame, rule = self._frame, rule_for(step)
        varying = {node for node in step.operands if node.varies}
        partial = [node for node in step.results if frame.reach[node] is Reach.PARTIAL]
        if rule.chains(step) and len(varying) == 1 and varying <= self._unsettled:
            self._unsettled.update(partial)
            return list(masks)
        guarded = set()
        if partial and rule.is_steep(step):
            guarded = {node for node in varying if frame.reach[node] is Reach.PARTIAL}
            self._unsettled.update(partial if guarded else ())
        return [
            mask & frame.active(node) if node in guarded else self.settled(node, mask)
            for node, mask in zip(step.operands, masks, strict=True)
        ]


def _stages(program: Program) -> Iterator[tuple[list[Step], list[Node]]]:
    """Splits the steps into stages, each with those of its results that later stages use.

    Masks need values, and a step that may run only once has none until it has run. So it comes in
    a stage of its own, after one of the steps that it depends on and of earlier effects.
    """
    if not any(step.runs_once for step in program.steps):
        yield program.steps, []
        return
    stage_of: dict[Step, int] = {}
    stage = last = 2 * sum(step.runs_once for step in program.steps)
    first_use: dict[Node, int] = {}
    last_use: dict[Node, int] = {}
    for step in reversed(program.steps):
        stage -= 2 * step.runs_once
        uses = [first_use.get(node, last) for node in step.results]
        own = stage + 1 if step.runs_once else min([*uses, stage if step.has_effects else last])
        stage_of[step] = own
        for node in step.operands:
            first_use[node] = min(first_use.get(node, last), own - own % 2)
            last_use[node] = max(last_use.get(node, 0), own)
    stages: list[list[Step]] = [[] for _ in range(last + 1)]
    for step in program.steps:
        stages[stage_of[step]].append(step)
    for i, steps in enumerate(stages):
        yield steps, [x for step in steps for x in step.results if last_use.get(x, 0) > i]
