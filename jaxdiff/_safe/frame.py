"""A program at given inputs, and what the rules can ask about it."""

import functools
from collections.abc import Sequence
from typing import Any

from jaxdiff._safe.activity import Reach, reaches
from jaxdiff._safe.build import Builder
from jaxdiff._safe.liveness import Liveness
from jaxdiff._safe.masks import ALL, NONE, Mask, union
from jaxdiff._safe.program import Node, Program, Step, on_demand
from jaxdiff._safe.repair import repaired
from jaxdiff._safe.rules import rule_for
from jaxdiff._safe.values import Values


class Frame:
    """One evaluation of a program.

    Args:
        program: The program.
        inputs: Its inputs.
        builder: The kind of builder that made it.
        activity: For each input, its reach and its active entries. By default all are active.
    """

    def __init__(
        self,
        program: Program,
        inputs: Sequence[Any],
        builder: Builder,
        activity: Sequence[tuple[Reach, Mask]] | None = None,
    ) -> None:
        self.program, self.inputs, self.builder = program, inputs, builder
        self.values = Values(program, inputs)
        self.structural = False
        self._wanted: set[Node] = set()
        if activity is None:
            activity = [
                (Reach.FULL, ALL) if x.varies else (Reach.NEVER, NONE) for x in program.inputs
            ]
        self._input_reaches = [reach for reach, _ in activity]
        self._active = {x: mask for x, (_, mask) in zip(program.inputs, activity, strict=True)}

    def enter(
        self,
        body: Program,
        inputs: Sequence[Any],
        activity: Sequence[tuple[Reach, Mask]] | None = None,
    ) -> "Frame":
        """The frame of a body that one of this frame's steps runs."""
        return Frame(body, inputs, self.builder, activity)

    def live_inputs(
        self, outputs: Sequence[Mask], wanted: Sequence[bool], structural: bool = False
    ) -> list[Mask]:
        """The entries of each input that reach `outputs`. Inputs not `wanted` may get all of them.

        Args:
            structural: Whether to follow values instead of derivatives, through predicates and
                `stop_gradient` too, and to let no value discard an entry.
        """
        self._prepare(wanted, structural)
        liveness = Liveness(self)
        liveness.sweep(self.program.steps, zip(self.program.outputs, outputs, strict=True))
        return [liveness.mask_of(node) for node in self.program.inputs]

    def run(self, outputs: Sequence[Mask]) -> list[Any]:
        """Evaluates the program so that only the entries that reach `outputs` have derivatives."""
        self._prepare([False] * len(self.inputs), structural=False)
        return repaired(self, outputs)

    def tracks(self, node: Node) -> bool:
        return node.varies or self.structural

    def wants(self, node: Node) -> bool:
        """Whether anything that leads to `node` can use its mask."""
        return self.structural or node in self._wanted

    @functools.cached_property
    def reach(self) -> dict[Node, Reach]:
        return self.reach_in(self.program, self._input_reaches)

    def reach_in(self, program: Program, inputs: Sequence[Reach]) -> dict[Node, Reach]:
        return reaches(program, inputs, lambda step, xs: rule_for(step).spread(self, step, xs))

    def active(self, node: Node) -> Mask:
        """The entries of `node` that depend on an input."""
        return on_demand(node, self._active, self._sources, self._find_active)

    def _sources(self, node: Node) -> Sequence[Node]:
        is_settled = node.step is None or self.reach[node] in (Reach.NEVER, Reach.FULL)
        return () if node.step is None or is_settled else node.step.operands

    def _find_active(self, node: Node) -> None:
        step: Step | None = node.step
        masks = [self._active[source] for source in self._sources(node)]
        if step is None or not masks:
            self._active[node] = NONE if self.reach[node] is Reach.NEVER else ALL
        elif self.reach[node] is Reach.UNIFORM:
            self._active[node] = union(masks)
        else:
            results = zip(step.results, rule_for(step).active(self, step, masks), strict=True)
            self._active.update((x, m) for x, m in results if self.reach[x] is Reach.PARTIAL)

    def _prepare(self, inputs: Sequence[bool], structural: bool) -> None:
        self.structural = structural
        wanted = self._wanted = {x for x, w in zip(self.program.inputs, inputs, strict=True) if w}
        for step in self.program.steps:
            rule = rule_for(step)
            if rule.sees_through and not (rule.linear and wanted.isdisjoint(step.operands)):
                wanted.update(node for node in step.results if node.varies)
