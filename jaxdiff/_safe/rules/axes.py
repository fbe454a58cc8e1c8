"""Rules for primitives that relabel, add or reduce whole axes."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from jax import lax

from jaxdiff._safe.activity import Reach
from jaxdiff._safe.masks import ALL, Mask, reshaped, union
from jaxdiff._safe.program import Step
from jaxdiff._safe.rules.base import Flow, Rule, cutting

if TYPE_CHECKING:
    from jaxdiff._safe.frame import Frame


class _Joins(Rule):
    sees_through = True

    def spread(self, frame: "Frame", step: Step, operands: list[Reach]) -> Reach:
        return max(operands)


class Broadcast(_Joins):
    linear = True

    def live(self, frame: "Frame", step: Step, results: Sequence[Mask]) -> Flow:
        shape, dims = step.operands[0].shape, step.params["broadcast_dimensions"]
        source = {d: i for i, d in enumerate(dims) if shape[i] != 1}
        shared = [d for d in results[0].dims if d not in source]
        return Flow([results[0].any(shared).moved(source)], confines=not shared)

    def active(self, frame: "Frame", step: Step, operands: Sequence[Mask]) -> Sequence[Mask]:
        return [operands[0].moved(step.params["broadcast_dimensions"])]


class Reshape(_Joins):
    """A transpose, a change of shape, or the one and then the other."""

    linear = True

    def live(self, frame: "Frame", step: Step, results: Sequence[Mask]) -> Flow:
        order, shape = self._transposed(step)
        return Flow([reshaped(results[0], step.results[0].shape, shape).moved(order)], True)

    def active(self, frame: "Frame", step: Step, operands: Sequence[Mask]) -> Sequence[Mask]:
        order, shape = self._transposed(step)
        mask = operands[0].moved(np.argsort(order).tolist())
        return [reshaped(mask, shape, step.results[0].shape)]

    def _transposed(self, step: Step) -> tuple[list[int], list[int]]:
        shape = step.operands[0].shape
        key = {"transpose": "permutation", "reshape": "dimensions"}.get(step.name, "")
        order = list(map(int, step.params.get(key) or range(len(shape))))
        return order, [shape[d] for d in order]


class Reduce(_Joins):
    def __init__(self, linear: bool = False) -> None:
        self.linear, self.steep = linear, not linear

    def live(self, frame: "Frame", step: Step, results: Sequence[Mask]) -> Flow:
        return Flow([results[0].moved(_kept_axes(step))], confines=True)

    def active(self, frame: "Frame", step: Step, operands: Sequence[Mask]) -> Sequence[Mask]:
        places = {d: i for i, d in enumerate(_kept_axes(step))}
        return [operands[0].any(step.params["axes"]).moved(places)]


class ReduceExtremum(Reduce):
    """Discards the entries that lose. A tie or a NaN keeps them."""

    def __init__(self) -> None:
        super().__init__()
        self.steep = False

    def live(self, frame: "Frame", step: Step, results: Sequence[Mask]) -> Flow:
        flow = super().live(frame, step, results)
        if frame.structural:
            return flow
        return cutting(step, [flow.live[0] & self._winners(frame, step)], confines=True)

    def active(self, frame: "Frame", step: Step, operands: Sequence[Mask]) -> Sequence[Mask]:
        return super().active(frame, step, [operands[0] & self._winners(frame, step)])

    def _winners(self, frame: "Frame", step: Step) -> Mask:
        (x,), (best,) = step.operands, step.results
        if x.aval.dtype.kind == "c":
            return ALL

        def loses() -> object:
            level = lax.expand_dims(frame.values[best], step.params["axes"])
            compare = lax.lt if step.name == "reduce_max" else lax.gt
            return compare(frame.values[x], level)

        return ~frame.values.test(best, x.shape, loses)


class Blocks(_Joins):
    """Every entry of a block of the results depends on every entry of that block of the operands.

    Args:
        within: The axes that lie within a block. The others agree between operands and results.
    """

    steep = True

    def __init__(self, within: Callable[[Step], Sequence[int]]) -> None:
        self._within = within

    def live(self, frame: "Frame", step: Step, results: Sequence[Mask]) -> Flow:
        mask = self._whole(step, results)
        is_whole = all(
            other == mask for other, x in zip(results, step.results, strict=True) if x.varies
        )
        return Flow([mask] * len(step.operands), confines=is_whole)

    def active(self, frame: "Frame", step: Step, operands: Sequence[Mask]) -> Sequence[Mask]:
        return [self._whole(step, operands)] * len(step.results)

    def _whole(self, step: Step, masks: Sequence[Mask]) -> Mask:
        return union(mask.any(self._within(step)) for mask in masks)


def trailing(count: int) -> Callable[[Step], Sequence[int]]:
    """The last `count` axes of the last operand, and any later ones that a result has."""

    def within(step: Step) -> Sequence[int]:
        rank = len(step.operands[-1].shape)
        return range(rank - count, rank + 2)

    return within


def _kept_axes(step: Step) -> list[int]:
    return [d for d in range(len(step.operands[0].shape)) if d not in step.params["axes"]]
