"""Which entries of each value reach the output, and where the others must be cut off.

The cotangent of a dead entry starts as zero, and a nonlinear step may turn it into NaN. That does
no harm while it stays in dead entries. So a use of a value is cut only where such a cotangent
would land on a live entry: where the mask changes, where entries are shared, and at the inputs.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jaxdiff._safe.masks import ALL, NONE, Mask, union
from jaxdiff._safe.program import Node, Step
from jaxdiff._safe.rules import rule_for
from jaxdiff._safe.rules.base import Flow

if TYPE_CHECKING:
    from jaxdiff._safe.frame import Frame


class _Use(NamedTuple):
    mask: Mask
    leaks: bool  # Whether the cotangent may be other than zero outside the mask.
    step: Step | None
    position: int


class Liveness:
    """One backward sweep.

    Attributes:
        flows: What its rule says of each step that has a live result.
        cuts: The mask to cut with, for a step and the position of an operand.
    """

    def __init__(self, frame: "Frame") -> None:
        self._frame = frame
        self._uses: defaultdict[Node, list[_Use]] = defaultdict(list)
        self.flows: dict[Step, Flow] = {}
        self.cuts: dict[tuple[Step | None, int], Mask] = {}

    def sweep(self, steps: Sequence[Step], outputs: Iterable[tuple[Node, Mask]]) -> None:
        for node, mask in outputs:
            if self._frame.tracks(node):
                self._uses[node].append(_Use(mask, False, None, 0))
        for step in reversed(steps):
            self._visit(step)
        for uses in self._uses.values():
            self._cut(use for use in uses if use.leaks)

    def mask_of(self, node: Node) -> Mask:
        masks = [use.mask for use in self._uses.get(node, ())]
        if self._frame.wants(node):
            return union(masks)
        return NONE if all(mask == NONE for mask in masks) else ALL

    def _visit(self, step: Step) -> None:
        frame = self._frame
        masks = [ALL if step.runs_once else self.mask_of(node) for node in step.results]
        if not step.runs_once and all(mask == NONE for mask in masks):
            return
        rule = rule_for(step)
        if step.runs_once or not any(map(frame.wants, step.results)):
            flow = rule.blind(frame, step)
        else:
            flow = rule.live(frame, step, masks)
        self.flows[step] = flow

        inherits = False
        for node, mask in zip(step.results, masks, strict=True):
            leaking = [use for use in self._uses.pop(node, ()) if use.leaks]
            passed = mask if flow.confines else None
            self._cut(use for use in leaking if use.mask != passed)
            inherits |= any(use.mask == passed for use in leaking)

        for i, (node, mask) in enumerate(zip(step.operands, flow.live, strict=True)):
            if not frame.tracks(node):
                continue
            leaks = (inherits or not rule.linear) and i not in flow.sealed
            use = _Use(mask, leaks and not mask.is_constant, step, i)
            if mask == NONE:  # JAX would send it an array of zeros, which can meet an infinity.
                self._cut([use])
            self._uses[node].append(use)

    def _cut(self, uses: Iterable[_Use]) -> None:
        self.cuts.update(((use.step, use.position), use.mask) for use in uses)
