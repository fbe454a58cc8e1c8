"""Rules for steps that move, add up or choose entries along axes.

The labels of a step's axes carry a mask as far as whole axes go. Within an axis few steps need a
formula: the primitive's own derivative, applied to ones at the entries of a mask, is non-zero at
the entries that those reach.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxdiff._core.compat import P
from jaxdiff._core.ir import Node, Step, bind, replaced
from jaxdiff._core.primitives import Kind, Labels, Linear, reshaped_runs
from jaxdiff._safe.cuts import nonzero, weights, with_stand_ins
from jaxdiff._safe.frame import RULES, Flow, Frame, Rule
from jaxdiff._safe.masks import ALL, NONE, Mask, stretched, union
from jaxdiff._safe.values import apply

_MOST_PIECES = 4


def labelled(mask: Mask, labels: Labels) -> Mask:
    """A mask of an array, with labels for its dims."""
    return mask.any([d for d in mask.dims if labels[d] is None]).moved(labels)


def placed(mask: Mask, labels: Labels) -> Mask:
    """The converse, for another array."""
    places = {label: d for d, label in enumerate(labels) if label is not None}
    return mask.any([d for d in mask.dims if d not in places]).moved(places)


def carried(step: Step, masks: Sequence[Mask], *, back: bool) -> list[Mask]:
    """What the labels alone tell of the operands from the results' masks, or the converse."""
    if all(mask.is_constant for mask in masks):
        return [union(masks)] * len(step.operands if back else step.results)
    source, target = step.labels[::-1] if back else step.labels
    joint = union(map(labelled, masks, source))
    return [placed(joint, labels) for labels in target]


def keeps_masks(step: Step, frame: Frame, results: Sequence[Mask]) -> bool:
    """Whether the results' masks are one, and change only along axes that every operand has."""
    pairs = zip(step.results, results, step.labels[1], strict=True)
    joint = {labelled(mask, labels) for y, mask, labels in pairs if frame.facts[y].varies}
    own = {
        labels[d] for mask, labels in zip(results, step.labels[1], strict=True) for d in mask.dims
    }
    operands = (
        labels
        for x, labels in zip(step.operands, step.labels[0], strict=True)
        if frame.facts[x].varies
    )
    return len(joint) == 1 and None not in own and all(own <= set(labels) for labels in operands)


class Block(Rule):
    """An entry of a result depends on all that the labels allow."""

    def backward(self, frame: Frame, step: Step, results: Sequence[Mask]) -> Flow:
        confines = results == [ALL] or keeps_masks(step, frame, results)
        return Flow(carried(step, results, back=True), confines)

    def forward(self, frame: Frame, step: Step, operands: Sequence[Mask]) -> Sequence[Mask]:
        return carried(step, operands, back=False)

    def is_linear(self, step: Step) -> bool:
        return step.record.linear is Linear.ALL

    def is_steep(self, step: Step) -> bool:
        return step.record.kind is Kind.BLOCK and not self.is_linear(step)


class Sparse(Block):
    """Shapes and indices pick the entries."""

    def backward(self, frame: Frame, step: Step, results: Sequence[Mask]) -> Flow:
        fills = step.primitive is P.pad and frame.facts[step.operands[1]].varies
        return Flow(
            self.reached(frame, step, results, back=True), not step.record.copies and not fills
        )

    def forward(self, frame: Frame, step: Step, operands: Sequence[Mask]) -> Sequence[Mask]:
        return self.reached(frame, step, operands, back=False)

    def reached(self, frame: Frame, step: Step, masks: Sequence[Mask], *, back: bool) -> list[Mask]:
        """The masks of the operands from those of the results, or the converse."""
        (source, target), nodes = step.labels[:: -1 if back else 1], (step.operands, step.results)
        sources, targets = nodes[::-1] if back else nodes
        indices = [x for x in step.operands if not x.is_inexact]
        if not frame.knows(*indices) and indices:
            return carried(step, masks, back=back)
        # The factors that lie along axes which every array has pass as they are.
        arrays = zip((*sources, *targets), (*source, *target), strict=True)
        common = set.intersection(
            *(set(a) for x, a in arrays if x.is_inexact and x.shape), set(target[0])
        )
        passing = functools.reduce(Mask.shared_with, (
            mask.split([d for d in mask.dims if a[d] is None or a[d] not in common])[0].moved(a)
            for mask, a in zip(masks, source, strict=True)
        ))  # fmt: skip
        rest = [mask.without(placed(passing, a)) for mask, a in zip(masks, source, strict=True)]
        given = [mask for mask, x in zip(rest, sources, strict=True) if x.is_inexact]
        if all(m == NONE for m in given) or (
            all(m == ALL for m in given) and (step.record.covers or not back)
        ):
            found = [given[0]] * len(targets)
        else:
            # Along such an axis, what is found is the same everywhere unless the indices change.
            changing = {a[d] for mask, a in zip(rest, source, strict=True) for d in mask.dims}
            changing.update(
                *(a for x, a in zip(step.operands, step.labels[0], strict=True) if x in indices)
            )
            steady = common - changing - {None}
            found = by_derivative(frame, step, rest, back, self._point, steady, self._apply)
        return [mask & placed(passing, a) for mask, a in zip(found, target, strict=True)]

    def _point(self, frame: Frame, node: Node) -> Any:
        return weights(NONE, node.aval)

    def _apply(self, step: Step, operands: Sequence[Any]) -> list[Any]:
        if step.primitive is P.scatter_sub:  # A difference of ones would hide both.
            operands = [*operands[:2], lax.neg(operands[2])]
        if step.params.get("mode") is lax.GatherScatterMode.PROMISE_IN_BOUNDS and step.record.moves:
            # It clamps an index that is out of range, and yet its transpose drops that.
            params = {**step.params, "mode": lax.GatherScatterMode.CLIP}
            step = step.with_equation(step.eqn.replace(params=params))
        return bind(step, operands)


def by_derivative(
    frame: Frame,
    step: Step,
    masks: Sequence[Mask],
    back: bool,
    point: Callable[[Frame, Node], Any],
    steady: Any = (),
    apply: Callable[[Step, Sequence[Any]], list[Any]] = bind,
) -> list[Mask]:
    """The entries that the step's derivative at `point` reaches from `masks`.

    The result does not change along the axes with the `steady` labels.
    """
    moving, moved = ([x.is_inexact for x in nodes] for nodes in (step.operands, step.results))
    sources, targets = (step.results, step.operands) if back else (step.operands, step.results)

    @functools.cache
    def reach() -> list[Any]:
        fixed = [None if x.is_inexact else frame.values[x] for x in step.operands]
        points = [point(frame, x) for x in step.operands if x.is_inexact]
        given = [
            weights(mask, x.aval) for x, mask in zip(sources, masks, strict=True) if x.is_inexact
        ]

        def fun(*inexact: Any) -> list[Any]:
            return list(compress(apply(step, replaced(fixed, moving, inexact)), moved))

        found = jax.vjp(fun, *points)[1](given) if back else jax.jvp(fun, points, given)[1]
        return replaced(targets, moving if back else moved, found)

    def mask_of(i: int, node: Node, labels: Labels) -> Mask:
        if not node.is_inexact:
            return ALL if back else NONE
        shape = [
            1 if a in steady and isinstance(n, int) and n != 0 and not split else n
            for a, n, split in zip(labels, node.shape, _spec(node), strict=True)
        ]
        return Mask.later(
            shape, lambda: nonzero(lax.slice(reach()[i], [0] * len(shape), shape)), None, masks
        )

    return list(map(mask_of, itertools.count(), targets, step.labels[not back]))


def _spec(node: Node) -> list[Any]:
    return [*node.aval.sharding.spec, *[None] * len(node.shape)][: len(node.shape)]


class Reshape(Sparse):
    """Keeps the factors apart that lie in different runs of axes."""

    def reached(self, frame: Frame, step: Step, masks: Sequence[Mask], *, back: bool) -> list[Mask]:
        mask, (old, new) = masks[0], (x.shape for x in (step.operands[0], step.results[0]))
        if not mask.dims or 0 in old:
            return [ALL if mask.dims else mask] * len(step.operands if back else step.results)
        runs = reshaped_runs(step.eqn)
        if back:
            old, new, runs = new, old, [(b, a) for a, b in runs]
        kept = {a[0]: b[0] for a, b in runs if len(a) == len(b) == 1}
        rest, touched = mask.split([d for d in mask.dims if d not in kept])
        if touched.is_constant:
            return [rest.moved(kept)]
        runs = [(a, b) for a, b in runs if set(a) & set(touched.dims)]
        source, target = (tuple(itertools.chain(*side)) for side in zip(*runs, strict=True))
        shape = tuple(new[d] for d in target)

        def regrouped() -> Mask:
            whole = [old[d] for d in source]
            return touched.then(
                shape, lambda: stretched(touched.along(source), whole).reshape(shape), target
            )

        return [rest.moved(kept) & touched.memo((old, source, shape, target), regrouped)]


class Slice(Sparse):
    """Keeps its window on the host, so that slices which cover an array add up to all of it."""

    def reached(self, frame: Frame, step: Step, masks: Sequence[Mask], *, back: bool) -> list[Mask]:
        old, new = step.operands[0].shape, step.results[0].shape
        sliced = [d for d in range(len(old)) if old[d] != new[d]]
        if (
            not back
            or set(sliced) & set(masks[0].dims)
            or any(map(jax.export.is_symbolic_dim, old))
        ):
            return super().reached(frame, step, masks, back=back)
        starts, strides = step.params["start_indices"], step.params["strides"] or (1,) * len(old)
        windows = (_window(old[d], starts[d], new[d], strides[d], d) for d in sliced)
        return [functools.reduce(Mask.__and__, windows, masks[0])]


class Pieces(Sparse):
    """`split` and `concatenate`. A few pieces keep their own masks, each within a window."""

    def backward(self, frame: Frame, step: Step, results: Sequence[Mask]) -> Flow:
        # Cutting the pieces spares the whole a mask that changes along the axis.
        confines = len(set(results)) == 1
        return Flow(self.reached(frame, step, results, back=True), confines)

    def reached(self, frame: Frame, step: Step, masks: Sequence[Mask], *, back: bool) -> list[Mask]:
        pieces = step.results if back else step.operands
        axis = list(step.labels[1][0]).index(None)
        sizes = [x.shape[axis] for x in pieces]
        is_static = all(isinstance(n, int) for n in sizes)
        is_plain = is_static and all(axis not in mask.dims for mask in masks)
        if not is_plain or not 1 < len(pieces) <= _MOST_PIECES or len(set(masks)) == 1:
            return super().reached(frame, step, masks, back=back)
        spans = zip(masks, itertools.accumulate(sizes, initial=0), sizes, strict=False)
        return [union(mask & _window(sum(sizes), start, n, 1, axis) for mask, start, n in spans)]


def _window(length: int, start: int, count: int, stride: int, axis: int) -> Mask:
    return (
        Mask.of(_comb(length, count, stride)[length - start :][:length], [axis]) if count else NONE
    )


@functools.lru_cache(maxsize=8)
def _comb(length: int, count: int, stride: int) -> np.ndarray:
    """Windows of one width are views of this, so that n slices do not take n² bytes."""
    line = np.zeros(2 * length, bool)
    line[length : length + count * stride : stride] = True
    return line


class Cumulative(Sparse):
    """A running product or log-sum, which depends on the same entries as a running sum."""

    def backward(self, frame: Frame, step: Step, results: Sequence[Mask]) -> Flow:
        (live,) = self.reached(frame, step, results, back=True)
        if step.params["axis"] not in live.dims:
            return Flow([live])
        return Flow(
            [live], False, lambda xs: with_stand_ins(step, xs, [live], 1, frame.must_run(step)), [0]
        )

    def is_steep(self, step: Step) -> bool:
        return True

    def _apply(self, step: Step, operands: Sequence[Any]) -> list[Any]:
        return [lax.cumsum(operands[0], step.params["axis"], step.params["reverse"])]


class ScatterProduct(Sparse):
    """At ones it uses the entries that `scatter-add` would. JAX needs distinct indices for that."""

    def backward(self, frame: Frame, step: Step, results: Sequence[Mask]) -> Flow:
        is_known = step.params["unique_indices"]
        return (Sparse if is_known else Rule).backward(self, frame, step, results)

    def _point(self, frame: Frame, node: Node) -> Any:
        return weights(ALL, node.aval)


class Choice(Block):
    """A sort or a maximum, whose values decide which entries it takes. Ties go as in JAX."""

    def backward(self, frame: Frame, step: Step, results: Sequence[Mask]) -> Flow:
        lines = carried(step, results, back=True)
        is_permutation = step.primitive is P.sort and all(mask == lines[0] for mask in results)
        if is_permutation or not frame.knows(*step.operands):
            return Flow(lines)
        live = self._winners(frame, step, results)

        def run(operands: Sequence[Any]) -> list[Any]:
            return apply(step, list(map(frame.cut, step.operands, operands, live)))

        return Flow(live, step.primitive in _REDUCTIONS, run, range(len(live)))

    def forward(self, frame: Frame, step: Step, operands: Sequence[Mask]) -> Sequence[Mask]:
        if not frame.knows(*step.operands):
            return super().forward(frame, step, operands)
        if step.primitive in _REDUCTIONS:
            return super().forward(frame, step, [operands[0] & _unbeaten(frame, step)])
        return by_derivative(frame, step, operands, False, _value)

    def _winners(self, frame: Frame, step: Step, results: Sequence[Mask]) -> list[Mask]:
        if step.primitive in _REDUCTIONS:
            return [carried(step, results, back=True)[0] & _unbeaten(frame, step)]
        live = by_derivative(frame, step, results, True, _value)
        if step.record.moves:
            return live
        # A NaN beats nothing, yet it is the maximum.
        spoilt = results[0] & frame.test("NaN", _is_nan, step.results[0])
        nans = [frame.test("NaN", _is_nan, x) if x.is_inexact else NONE for x in step.operands]
        return [
            mask | (nan & spoilt.any(spoilt.dims)) for mask, nan in zip(live, nans, strict=True)
        ]


_REDUCTIONS = (P.reduce_max, P.reduce_min)


def _unbeaten(frame: Frame, step: Step) -> Mask:
    """The entries that a reduction does not discard. A tie or a NaN keeps them."""
    if step.operands[0].aval.dtype.kind == "c":
        return ALL

    def loses(x: Any) -> Any:
        best = lax.expand_dims(frame.values[step.results[0]], step.params["axes"])
        return (lax.lt if step.primitive is P.reduce_max else lax.gt)(x, best)

    return ~frame.test(step, loses, step.operands[0])


def _value(frame: Frame, node: Node) -> Any:
    return frame.values[node]


def _is_nan(x: Any) -> Any:
    return lax.ne(x, x)


RULES.update({Kind.BLOCK: Block(), Kind.SPARSE: Sparse(), Kind.CHOICE: Choice()})
RULES.update({P.reshape: Reshape(), P.slice: Slice(), P.split: Pieces(), P.concatenate: Pieces()})
RULES.update({P.cumprod: Cumulative(), P.cumlogsumexp: Cumulative()})
RULES[P.scatter_mul] = ScatterProduct()
