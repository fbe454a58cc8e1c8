"""Rules for steps that work entry by entry, those that discard entries among them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdiff._core.compat import P
from jaxdiff._core.ir import Node, Step, made_by
from jaxdiff._core.primitives import Kind, Linear
from jaxdiff._safe.cuts import reroute_p
from jaxdiff._safe.facts import is_scaling
from jaxdiff._safe.frame import RULES, Flow, Frame, Rule
from jaxdiff._safe.marks import hold_p
from jaxdiff._safe.masks import ALL, NONE, Mask, union
from jaxdiff._safe.squares import floored, unmoved
from jaxdiff._safe.values import apply
from jaxdiff._sharding import broadcast_like, varying_axes


class Entrywise(Rule):
    """Operands have the result's shape, or are scalars, or have length 1 along some axes."""

    def used(self, frame: Frame, step: Step) -> Sequence[Mask]:
        """For each operand, the entries of the result that do not discard it."""
        return [ALL] * len(step.operands)

    def backward(self, frame: Frame, step: Step, results: Sequence[Mask]) -> Flow:
        is_linear, live, cuts = self.is_linear(step), [], {}
        # A product needs a cut cotangent. Were that cut to come before a residual sum, XLA would
        # keep only the cut one, and add up the chain of sums anew for every layer.
        confines = not (step.primitive is P.add and _adds_product(step, 1))
        for i, (node, used) in enumerate(zip(step.operands, self.used(frame, step), strict=True)):
            mask = results[0] & used if frame.facts[node].flows else NONE
            shared = [d for d in mask.dims if not node.shape or node.shape[d] == 1]
            if is_linear:
                confines &= not shared
            elif mask != NONE and (shared or used != ALL):
                cuts[i] = mask
            live.append(mask.any(shared))

        def run(operands: Sequence[Any]) -> list[Any]:
            operands = list(operands)
            for i, mask in cuts.items():
                operands[i] = frame.cut(step.operands[i], _expanded(operands[i], step), mask)
            return apply(step, operands)

        return Flow(live, confines, run if cuts else None, cuts.keys())

    def forward(self, frame: Frame, step: Step, operands: Sequence[Mask]) -> Sequence[Mask]:
        return [union(map(Mask.__and__, operands, self.used(frame, step)))]

    def is_linear(self, step: Step) -> bool:
        return step.record.linear is Linear.ALL

    def is_steep(self, step: Step) -> bool:
        if step.primitive in (P.sqrt, P.rsqrt) and _has_floor(step.operands[0]):
            return False
        return not self.is_linear(step) and not step.record.gentle


class Product(Entrywise):
    """A product with a mask, a weight or a tangent discards the other factor where that is zero."""

    def used(self, frame: Frame, step: Step) -> Sequence[Mask]:
        x, y = step.operands
        return [frame.support(y) if step.primitive is P.mul else ALL, frame.support(x)]

    def is_linear(self, step: Step) -> bool:
        return is_scaling(step)

    def is_steep(self, step: Step) -> bool:
        # A softmax. A divisor of zero there leaves NaN in the value too.
        is_softmax = step.primitive is P.div and made_by(step.operands[0], P.exp)
        return not is_softmax and not self.is_linear(step)


class Select(Entrywise):
    def used(self, frame: Frame, step: Step) -> Sequence[Mask]:
        which, *cases = step.operands
        if not frame.knows(which):
            return super().used(frame, step)
        if which.aval.dtype == bool:
            return [ALL, ~frame.support(which), frame.support(which)][: len(step.operands)]
        tests = (functools.partial(_is_case, i) for i in range(len(cases)))
        return [ALL, *(frame.test(i, test, which) for i, test in enumerate(tests))]


class Extremum(Entrywise):
    """`max`, `min` and `clamp` discard the operands that lose. A tie or a NaN keeps them all."""

    def used(self, frame: Frame, step: Step) -> Sequence[Mask]:
        def below(x: Node, y: Node) -> Mask:
            return frame.test("below", lax.lt, x, y)

        if step.results[0].aval.dtype.kind == "c" or not frame.knows(*step.operands):
            return super().used(frame, step)
        if step.primitive is P.clamp:
            low, x, high = step.operands
            is_inside = ~below(x, low) & ~below(high, x)
            return [~below(low, x), is_inside, ~below(x, high) | below(high, low)]
        x, y = step.operands
        return [~below(x, y), ~below(y, x)][:: 1 if step.primitive is P.max else -1]

    def forward(self, frame: Frame, step: Step, operands: Sequence[Mask]) -> Sequence[Mask]:
        if not frame.facts[step.results[0]].is_tangent or step.results[0].aval.dtype.kind == "c":
            return super().forward(frame, step, operands)
        # A tangent that is clipped stays zero, unless a bound lies beyond zero.
        is_floor = (
            [True, None, False] if step.primitive is P.clamp else [step.primitive is P.max] * 2
        )
        masks = list(operands)
        for i, (node, floor) in enumerate(zip(step.operands, is_floor, strict=True)):
            if floor is not None and frame.knows(node):
                masks[i] &= ~frame.test(floor, functools.partial(_admits_zero, floor), node)
        return [union(masks)]


class Reroute(Entrywise):
    """One of `safe`'s own cuts, met again when a repaired function is part of another."""

    def used(self, frame: Frame, step: Step) -> Sequence[Mask]:
        return [ALL if frame.facts[step.results[0]].is_tangent else NONE, ALL]


class Hold(Entrywise):
    """Discards its first operand where that is a constant. The others only say where."""

    def used(self, frame: Frame, step: Step) -> Sequence[Mask]:
        _, where, *causes = step.operands
        held = frame.support(where) if frame.knows(*step.operands) else NONE
        return [union([~held, *map(frame.active, causes)]), *[NONE] * len(step.operands[1:])]

    def backward(self, frame: Frame, step: Step, results: Sequence[Mask]) -> Flow:
        x, moving = step.operands[0], self.used(frame, step)[0]
        flow = super().backward(frame, step, results)
        return flow._replace(run=lambda operands: [frame.cut(x, operands[0], moving)])


class Identity(Rule):
    """Each result is the operand at its position, in `shard_map` perhaps on other devices."""

    def backward(self, frame: Frame, step: Step, results: Sequence[Mask]) -> Flow:
        if step.primitive is P.pvary:
            return Flow(on_every_device(frame, results, step.operands))
        return Flow(results, confines=True)

    def forward(self, frame: Frame, step: Step, operands: Sequence[Mask]) -> Sequence[Mask]:
        return [frame.active(x) for x in step.operands]

    def is_linear(self, step: Step) -> bool:
        return True


def on_every_device(frame: Frame, masks: Sequence[Mask], nodes: Sequence[Node]) -> list[Mask]:
    """For nodes that some devices share: the entries that any of them has in each mask."""
    return list(map(functools.partial(_anywhere, frame.settings.in_step), masks, nodes))


def _anywhere(in_step: bool, mask: Mask, node: Node) -> Mask:
    axes = set(node.aval.sharding.mesh.manual_axes)
    if mask.is_constant or not axes or axes <= node.aval.manual_axis_type.varying:
        return mask
    if not in_step:
        return ALL

    def anywhere() -> Any:
        array = mask.along(mask.dims)
        differs = tuple(varying_axes(array) - node.aval.manual_axis_type.varying)
        return lax.psum(array.astype("int32"), differs) > 0 if differs else array

    return mask.then([node.shape[d] for d in mask.dims], anywhere, mask.dims)


def _adds_product(step: Step, depth: int) -> bool:
    sources = (unmoved(x).step for x in step.operands)
    return any(
        s.record.kind is Kind.PRODUCT
        or (depth and s.primitive is P.add and _adds_product(s, depth - 1))
        for s in sources
        if s is not None
    )


def _has_floor(node: Node) -> bool:
    """Whether it is `max(x, 0) + ε`, with ε so large that the slopes of its roots are finite."""
    total, least = made_by(node, P.add), float(jnp.finfo(node.aval.dtype).tiny) ** 0.25
    if total is None or node.aval.dtype.kind == "c":
        return False
    x, epsilon = sorted(total.operands, key=lambda x: x.scalar is not None)
    floor = step.operands[0] if (step := made_by(unmoved(x), reroute_p)) else unmoved(x)
    return (epsilon.scalar or 0) > least and floored(floor.step) is not None


def _is_case(i: int, which: Any) -> Any:
    return lax.eq(which, lax.full_like(which, i))


def _admits_zero(is_floor: bool, bound: Any) -> Any:
    return (lax.le if is_floor else lax.ge)(bound, lax.full_like(bound, 0))


def _expanded(x: Any, step: Step) -> Any:
    shape, aval = jax.typeof(x).shape, step.results[0].aval
    return x if shape == aval.shape else broadcast_like(x, aval, range(len(shape)))


RULES.update({Kind.ENTRYWISE: Entrywise(), Kind.IDENTITY: Identity(), reroute_p: Reroute()})
RULES.update({P.mul: Product(), P.div: Product(), P.select_n: Select(), hold_p: Hold()})
RULES.update(dict.fromkeys((P.max, P.min, P.clamp), Extremum()))
