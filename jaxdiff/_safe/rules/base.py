"""What a rule says about a primitive. The base class is the rule for one that is not known."""

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jax import lax

from jaxdiff._safe.activity import Reach
from jaxdiff._safe.cuts import cut, reroute
from jaxdiff._safe.masks import ALL, Mask
from jaxdiff._safe.program import Step
from jaxdiff._safe.values import apply

if TYPE_CHECKING:
    from jaxdiff._safe.frame import Frame

Run = Callable[[Sequence[Any]], list[Any]]


class Flow(NamedTuple):
    """How liveness passes through one step."""

    live: Sequence[Mask]  # For each operand, the entries that reach a live result.
    confines: bool = False  # Whether dead results send their cotangents to dead operands only.
    run: Run | None = None  # Evaluates the step, if that needs cuts of its own.
    sealed: Collection[int] = ()  # The operands that `run` cuts.


class Rule:
    """Every entry of every operand is live, and the derivative is JAX's."""

    sees_through = False
    linear = False  # Whether it only adds and moves entries, and so keeps a zero cotangent zero.
    steep = False

    def live(self, frame: "Frame", step: Step, results: Sequence[Mask]) -> Flow:
        """The flow for the given live entries of the results."""
        return self.blind(frame, step)

    def blind(self, frame: "Frame", step: Step) -> Flow:
        """The flow that keeps every entry."""
        return Flow([ALL] * len(step.operands))

    def spread(self, frame: "Frame", step: Step, operands: list[Reach]) -> Reach | list[Reach]:
        """The reach of the results."""
        return Reach.FULL

    def active(self, frame: "Frame", step: Step, operands: Sequence[Mask]) -> Sequence[Mask]:
        """The entries of the results that depend on the given entries of the operands."""
        return [ALL] * len(step.results)

    def is_steep(self, step: Step) -> bool:
        """Whether it can turn a zero tangent into NaN."""
        return self.steep

    def chains(self, step: Step) -> bool:
        """Whether each entry of the result depends on the same entry of every operand."""
        return False

    def plain(self, frame: "Frame", step: Step, operands: Sequence[Any]) -> list[Any]:
        """Evaluates the step without cuts."""
        return apply(step, operands)


def picked(step: Step, operands: Sequence[Reach]) -> Reach:
    """The reach of a result that takes each entry from one of the inexact operands."""
    sources = [r for r, node in zip(operands, step.operands, strict=True) if node.is_inexact]
    if len(sources) == 1 or min(sources, default=Reach.FULL) is Reach.FULL:
        return min(sources, default=Reach.FULL)
    return Reach.PARTIAL


def cutting(step: Step, live: Sequence[Mask], confines: bool = False) -> Flow:
    """For a step whose own derivative drops entries by multiplying them with zero."""

    def run(operands: Sequence[Any]) -> list[Any]:
        return apply(step, cut_all(step, operands, live))

    return Flow(live, confines, run, range(len(live)))


def cut_all(step: Step, operands: Sequence[Any], masks: Sequence[Mask]) -> list[Any]:
    triples = zip(step.operands, operands, masks, strict=True)
    return [cut(x, mask) if node.varies else x for node, x, mask in triples]


def with_stand_ins(step: Step, operands: Sequence[Any], stand_ins: Sequence[Any]) -> list[Any]:
    """Evaluates a step, but differentiates it at `stand_ins`, whose dead entries are harmless.

    The derivative in one operand multiplies by the others, and a zero cotangent would not cancel
    a NaN there.
    """
    pairs = zip(step.operands, operands, strict=True)
    values = apply(step, [lax.stop_gradient(x) if node.varies else x for node, x in pairs])
    carriers = apply(step, stand_ins)
    results = zip(step.results, values, carriers, strict=True)
    return [reroute(value, carrier) if node.varies else value for node, value, carrier in results]
