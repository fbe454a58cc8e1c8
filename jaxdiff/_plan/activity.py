"""Which values depend on the differentiated arguments."""

from collections.abc import Hashable, Sequence
from typing import Any

from jaxdiff._core import control
from jaxdiff._core.analysis import Analysis, Recursive
from jaxdiff._core.ir import Node, Step, is_inexact
from jaxdiff._plan.modes import Flags, Mode
from jaxdiff._plan.probe import Probe


def is_transparent(step: Step) -> bool:
    """Whether the derivative of a step is that of its bodies."""
    return isinstance(step.control, control.Call | control.Cond | control.Loop)


class Activity(Analysis[bool]):
    """Follows tangents forward through a program, in one mode."""

    def __init__(self, mode: Mode, answers: dict[Hashable, Any]) -> None:
        self._mode, self._answers = mode, answers

    def constant(self, node: Node) -> bool:
        return False

    def join(self, a: bool, b: bool) -> bool:
        return a or b

    def apply(self, step: Step, operands: list[bool], facts: Any) -> Recursive[Sequence[bool]]:
        if not any(operands):
            return [False] * len(step.results)
        # A step may write any of its operands into a ref.
        facts.update((x, True) for x in step.operands if x.is_ref and is_inexact(x.aval))
        if step.control is None or not is_transparent(step):
            return Probe(step, tuple(operands), self._answers).perturbed(self._mode)
        with step.control.inside(step):
            return (yield self.through(step, [facts[x] for x in step.operands]))[1]


class Activities(dict[Mode, Activity]):
    """The analysis for each mode, and what their probes have learnt of one program."""

    def __init__(self) -> None:
        self._answers: dict[Hashable, Any] = {}

    def __missing__(self, mode: Mode) -> Activity:
        return self.setdefault(mode, Activity(mode, self._answers))

    def probe(self, step: Step, active: Flags) -> Probe:
        return Probe(step, active, self._answers)
