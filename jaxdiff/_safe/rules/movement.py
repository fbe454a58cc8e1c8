"""Rules for primitives that move, pick or add up entries within axes.

Most need no formula: the primitive's own derivative, applied to ones at the live entries, is
non-zero at the entries that reach them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import lax

from jaxdiff._core.evaluate import bind
from jaxdiff._safe.activity import Reach
from jaxdiff._safe.cuts import filled, weights, where_nonzero
from jaxdiff._safe.masks import ALL, NONE, Mask, stretched, union
from jaxdiff._safe.program import Step
from jaxdiff._safe.rules.base import Flow, Rule, cutting, picked, with_stand_ins

if TYPE_CHECKING:
    from jaxdiff._safe.frame import Frame

Axes = Callable[[Step], Sequence[int]]


class Linear(Rule):
    """A map that is linear in its inexact operands.

    Args:
        along: The axes on which it works, if the others agree between operands and results.
        covers: Whether every entry of the operands reaches some result.
        copies: Whether an entry can reach several.
    """

    sees_through = linear = True

    def __init__(self, along: Axes | None = None, covers: bool = False, copies: bool = False):
        self._along, self._covers, self._copies = along, covers, copies

    def live(self, frame: "Frame", step: Step, results: Sequence[Mask]) -> Flow:
        if not all(node.is_inexact for node in step.results):
            return self.blind(frame, step)
        passing = self._passing(step, results)
        rest = [mask.without(passing) for mask in results]
        # The value that `pad` fills with is a scalar, and so is shared by all entries.
        shares = [x.is_inexact and not x.shape and bool(passing.dims) for x in step.operands]
        if self._covers and all(mask == ALL for mask in rest):
            found = [ALL] * len(step.operands)
        else:
            found = self._pulled_back(frame, step, rest)
        live = [
            ALL if shared or not node.is_inexact else mask & passing
            for node, mask, shared in zip(step.operands, found, shares, strict=True)
        ]
        fills = step.name == "pad" and step.operands[1].varies
        return Flow(live, confines=not self._copies and not fills)

    def spread(self, frame: "Frame", step: Step, operands: list[Reach]) -> Reach:
        return picked(step, operands)

    def active(self, frame: "Frame", step: Step, operands: Sequence[Mask]) -> Sequence[Mask]:
        fun, points = self._as_function(frame, step)
        pairs = zip(step.operands, operands, strict=True)
        tangents = [weights(mask, node.aval) for node, mask in pairs if node.is_inexact]
        moved = iter(jax.jvp(fun, points, tangents)[1])
        return [where_nonzero(next(moved)) if x.is_inexact else NONE for x in step.results]

    def _passing(self, step: Step, results: Sequence[Mask]) -> Mask:
        """The factors of the results' masks that the primitive leaves as they are."""
        if self._along is None:
            return ALL
        first, *others = (mask for mask in results if mask != NONE)
        for other in others:
            first = first.shared_with(other)
        return first.split(self._along(step))[0]

    def _pulled_back(self, frame: "Frame", step: Step, results: Sequence[Mask]) -> list[Mask]:
        fun, points = self._as_function(frame, step)
        pairs = zip(step.results, results, strict=True)
        cotangents = [weights(mask, node.aval) for node, mask in pairs if node.is_inexact]
        moved = iter(jax.vjp(fun, *points)[1](cotangents))
        return [where_nonzero(next(moved)) if x.is_inexact else ALL for x in step.operands]

    def _as_function(self, frame: "Frame", step: Step) -> tuple[Callable[..., Any], list[Any]]:
        """The step as a function of its inexact operands, and where to differentiate that."""
        indices = {i: frame.values[x] for i, x in enumerate(step.operands) if not x.is_inexact}

        def fun(*inexact: Any) -> list[Any]:
            rest = iter(inexact)
            operands = [
                indices[i] if i in indices else next(rest) for i in range(len(step.operands))
            ]
            pairs = zip(step.results, self._apply(step, operands), strict=True)
            return [y for node, y in pairs if node.is_inexact]

        return fun, [self._point(frame, x) for x in step.operands if x.is_inexact]

    def _point(self, frame: "Frame", node: Any) -> Any:
        return weights(NONE, node.aval)

    def _apply(self, step: Step, operands: Sequence[Any]) -> list[Any]:
        eqn = step.eqn
        if step.name == "scatter-sub":  # A difference of ones would hide both.
            operands = [*operands[:2], lax.neg(operands[2])]
        if step.name == "gather" and step.params["mode"] is lax.GatherScatterMode.PROMISE_IN_BOUNDS:
            # It clamps an index that is out of range, and yet its transpose drops that.
            eqn = eqn.replace(params={**eqn.params, "mode": lax.GatherScatterMode.CLIP})
        return bind(eqn, operands)


class Slice(Linear):
    """Keeps its window on the host, so that slices which cover an array add up to all of it."""

    def __init__(self) -> None:
        super().__init__()

    def live(self, frame: "Frame", step: Step, results: Sequence[Mask]) -> Flow:
        old, new = step.operands[0].shape, step.results[0].shape
        if any(map(jax.export.is_symbolic_dim, old)):
            return super().live(frame, step, results)
        starts, strides = step.params["start_indices"], step.params["strides"] or (1,) * len(old)
        sliced = [d for d in range(len(old)) if old[d] != new[d]]
        mask, inner = results[0].split(sliced)
        for d in sliced:
            if d not in inner.dims:
                line = _comb(old[d], new[d], strides[d])[old[d] - starts[d] :][: old[d]]
                mask &= Mask.of(line, [d])
        if inner.dims:
            dims = inner.dims
            array = stretched(inner.along(dims), [new[d] for d in dims])
            spans = {d: (starts[d], (new[d] - 1) * strides[d] + 1, strides[d] - 1) for d in dims}
            padding = [(lo, old[d] - lo - n, gap) for d, (lo, n, gap) in spans.items()]
            mask &= Mask.of(lax.pad(array, np.False_, padding), dims)
        return Flow([mask], confines=True)


class Stack(Linear):
    """`stack` and `unstack`, between whose operands and results one axis comes or goes."""

    def __init__(self) -> None:
        super().__init__()

    def live(self, frame: "Frame", step: Step, results: Sequence[Mask]) -> Flow:
        axis, mask = step.params["axis"], results[0]
        if step.name == "stack" and axis not in mask.dims:
            return Flow(
                [mask.moved({d: d - (d > axis) for d in mask.dims})] * len(step.operands), True
            )
        if step.name == "unstack" and all(other == mask for other in results):
            return Flow([mask.moved({d: d + (d >= axis) for d in mask.dims})], True)
        return super().live(frame, step, results)


class Cumulative(Linear):
    """A running product or log-sum, which depends on the same entries as a running sum."""

    linear, steep = False, True

    def __init__(self) -> None:
        super().__init__(axis_of, covers=True, copies=True)

    def live(self, frame: "Frame", step: Step, results: Sequence[Mask]) -> Flow:
        live = super().live(frame, step, results).live
        if step.params["axis"] not in live[0].dims:
            return Flow(live)
        return Flow(
            live, False, lambda xs: with_stand_ins(step, xs, [filled(xs[0], live[0], 1)]), [0]
        )

    def _apply(self, step: Step, operands: Sequence[Any]) -> list[Any]:
        return [lax.cumsum(operands[0], step.params["axis"], step.params["reverse"])]


class ScatterProduct(Linear):
    """At ones it uses the entries that `scatter-add` would. JAX needs distinct indices for that."""

    linear = False

    def live(self, frame: "Frame", step: Step, results: Sequence[Mask]) -> Flow:
        is_known = step.params["unique_indices"]
        return super().live(frame, step, results) if is_known else self.blind(frame, step)

    def spread(self, frame: "Frame", step: Step, operands: list[Reach]) -> Reach:
        return Reach.FULL

    def _point(self, frame: "Frame", node: Any) -> Any:
        return weights(ALL, node.aval)


class Choice(Linear):
    """A sort or a maximum, whose values decide which entries it takes. Ties go as in JAX."""

    linear = False

    def __init__(self, along: Axes | None = None) -> None:
        super().__init__(copies=True)
        self._within = along

    def live(self, frame: "Frame", step: Step, results: Sequence[Mask]) -> Flow:
        lines = ALL
        if self._within is not None:
            lines = union(mask.any(self._within(step)) for mask in results)
        is_permutation = step.name == "sort" and all(mask == lines for mask in results)
        if frame.structural or is_permutation:
            return Flow([lines] * len(step.operands))
        live = self._pulled_back(frame, step, results)
        if step.name not in ("sort", "top_k"):  # A NaN beats nothing, yet it is the maximum.
            live = [mask | self._nans(frame, step, results, i) for i, mask in enumerate(live)]
        return cutting(step, live)

    def _nans(self, frame: "Frame", step: Step, results: Sequence[Mask], i: int) -> Mask:
        if not step.operands[i].is_inexact:
            return NONE
        x, y = frame.values[step.operands[i]], frame.values[step.results[0]]
        spoilt = results[0] & Mask.of(lax.ne(y, y))
        return Mask.of(lax.ne(x, x)) & spoilt.any(spoilt.dims)

    def _point(self, frame: "Frame", node: Any) -> Any:
        return frame.values[node]


@functools.lru_cache(maxsize=8)
def _comb(length: int, count: int, stride: int) -> np.ndarray:
    """Windows of one width are views of this, so that n slices do not take n² bytes."""
    line = np.zeros(2 * length, bool)
    line[length : length + count * stride : stride] = True
    return line


def axis_of(step: Step) -> Sequence[int]:
    params = step.params
    return [params.get("axis", params.get("dimension", -1)) % len(step.operands[0].shape)]


def resized(step: Step) -> Sequence[int]:
    """The axes along which some operand's length is not the result's."""
    shape = step.results[0].shape
    arrays = [node.shape for node in step.operands if len(node.shape) == len(shape)]
    return [d for d, n in enumerate(shape) if any(other[d] != n for other in arrays)]


def padded(step: Step) -> Sequence[int]:
    return [d for d, amounts in enumerate(step.params["padding_config"]) if any(amounts)]
