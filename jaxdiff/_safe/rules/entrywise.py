"""Rules for primitives that work entry by entry, those that discard entries among them."""

import cmath
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax import lax

from jaxdiff._safe.activity import Reach
from jaxdiff._safe.cuts import cut
from jaxdiff._safe.masks import ALL, NONE, Mask, union
from jaxdiff._safe.program import Node, Step
from jaxdiff._safe.rules.base import Flow, Rule, picked
from jaxdiff._safe.traits import is_layer_relu
from jaxdiff._safe.values import apply
from jaxdiff._sharding import broadcast_like, varying_axes

if TYPE_CHECKING:
    from jaxdiff._safe.frame import Frame


# Their slope is finite wherever their value is, at infinite arguments too.
_GENTLE = {"exp", "tanh", "logistic", "sin", "cos", "abs"}


class Entrywise(Rule):
    """Operands have the result's shape, or are scalars, or have length 1 along some axes."""

    sees_through = True

    def __init__(self, linear: bool = False) -> None:
        self.linear, self.steep = linear, not linear

    def used(self, frame: "Frame", step: Step) -> Sequence[Mask]:
        """For each operand, the entries of the result that do not discard it."""
        return [ALL] * len(step.operands)

    def live(self, frame: "Frame", step: Step, results: Sequence[Mask]) -> Flow:
        result = step.results[0]
        used = [ALL] * len(step.operands) if frame.structural else self.used(frame, step)
        live, cuts = [], {}
        for i, node in enumerate(step.operands):
            mask = results[0] & used[i] if frame.tracks(node) else NONE
            shared = [d for d in mask.dims if not node.shape or node.shape[d] == 1]
            if shared or (used[i] != ALL and not self.linear and node.varies):
                cuts[i] = mask
            live.append(mask.any(shared) if frame.wants(node) or not shared else ALL)

        def run(operands: Sequence[Any]) -> list[Any]:
            operands = list(operands)
            for i, mask in cuts.items():
                operands[i] = cut(_expanded(operands[i], result), mask)
            return apply(step, operands)

        return Flow(live, True, run, cuts.keys())

    def spread(self, frame: "Frame", step: Step, operands: list[Reach]) -> Reach:
        return max(operands)

    def active(self, frame: "Frame", step: Step, operands: Sequence[Mask]) -> Sequence[Mask]:
        return [union(map(Mask.__and__, operands, self.used(frame, step)))]

    def is_steep(self, step: Step) -> bool:
        return self.steep and step.name not in _GENTLE

    def chains(self, step: Step) -> bool:
        return True


class Product(Entrywise):
    """A product with a converted mask discards the other factor where the mask is False."""

    def used(self, frame: "Frame", step: Step) -> Sequence[Mask]:
        x, y = step.operands
        return [frame.values.support(y) if step.name == "mul" else ALL, frame.values.support(x)]

    def spread(self, frame: "Frame", step: Step, operands: list[Reach]) -> Reach:
        return Reach.PARTIAL if step.results[0].indicates else max(operands)

    def is_steep(self, step: Step) -> bool:
        if step.name == "div" and step.operands[0].step and step.operands[0].step.name == "exp":
            return False  # A softmax. A divisor of zero there leaves NaN in the value too.
        factors = step.operands if step.name == "mul" else step.operands[1:]
        return not any(x.scalar and cmath.isfinite(x.scalar) for x in factors)


class _Picks(Entrywise):
    """Each entry of the result comes from one of the operands."""

    def spread(self, frame: "Frame", step: Step, operands: list[Reach]) -> Reach:
        return picked(step, operands)

    def chains(self, step: Step) -> bool:
        return False


class Select(_Picks):
    def __init__(self) -> None:
        super().__init__(linear=True)

    def used(self, frame: "Frame", step: Step) -> Sequence[Mask]:
        which, *cases = step.operands
        if which.aval.dtype == bool:
            mask = frame.values.support(which)
            return [ALL, ~mask, mask][: len(step.operands)]
        is_case = lambda i, x: lax.eq(x, lax.full_like(x, i))  # noqa: E731
        return [
            ALL,
            *(
                _where(frame, step, i, functools.partial(is_case, i), which)
                for i in range(len(cases))
            ),
        ]


class Extremum(_Picks):
    """`max`, `min` and `clamp` discard the operands that lose. A tie or a NaN keeps them all."""

    def __init__(self) -> None:
        super().__init__()
        self.steep = False

    def live(self, frame: "Frame", step: Step, results: Sequence[Mask]) -> Flow:
        flow = super().live(frame, step, results)
        return flow._replace(live=[results[0]] * 2) if is_layer_relu(step) else flow

    def used(self, frame: "Frame", step: Step) -> Sequence[Mask]:
        if step.results[0].aval.dtype.kind == "c":
            return super().used(frame, step)
        if step.name == "clamp":
            low, x, high = step.operands
            floor, ceiling = _below(frame, step, x, low), _below(frame, step, high, x)
            crossed = _below(frame, step, high, low)
            return [
                ~_below(frame, step, low, x),
                ~floor & ~ceiling,
                ~_below(frame, step, x, high) | crossed,
            ]
        x, y = step.operands if step.name == "max" else step.operands[::-1]
        return [~_below(frame, step, x, y), ~_below(frame, step, y, x)]


class Reroute(Entrywise):
    """One of `safe`'s own cuts, met again when a repaired function is part of another."""

    def __init__(self) -> None:
        super().__init__(linear=True)

    def used(self, frame: "Frame", step: Step) -> Sequence[Mask]:
        return [NONE, ALL]

    def spread(self, frame: "Frame", step: Step, operands: list[Reach]) -> Reach:
        return operands[1] or Reach.PARTIAL

    def chains(self, step: Step) -> bool:
        return False


class Identities(Rule):
    """Each result is the operand at its position."""

    sees_through = linear = True

    def live(self, frame: "Frame", step: Step, results: Sequence[Mask]) -> Flow:
        return Flow(results, confines=True)

    def spread(self, frame: "Frame", step: Step, operands: list[Reach]) -> list[Reach]:
        return [reach or Reach.PARTIAL for reach in operands]

    def active(self, frame: "Frame", step: Step, operands: Sequence[Mask]) -> Sequence[Mask]:
        return operands


class Replicate(Identities):
    """In `shard_map`, a value that all devices share is about to differ between them."""

    def live(self, frame: "Frame", step: Step, results: Sequence[Mask]) -> Flow:
        live = list(map(on_every_device, results, step.operands))
        return Flow(live, confines=live == list(results))


class SumOverDevices(Identities):
    def spread(self, frame: "Frame", step: Step, operands: list[Reach]) -> list[Reach]:
        return [Reach.FULL] * len(step.results)  # Another device's entry may be active.


def on_every_device(mask: Mask, node: Node) -> Mask:
    """Gives up a mask that differs between devices which share `node`."""
    if mask.is_constant or not node.aval.sharding.mesh.manual_axes:
        return mask
    differs = varying_axes(mask.along(mask.dims)) - node.aval.manual_axis_type.varying
    return ALL if differs else mask


def _below(frame: "Frame", step: Step, x: Node, y: Node) -> Mask:
    return _where(frame, step, "below", lax.lt, x, y)


def _where(frame: "Frame", step: Step, name: Any, test: Callable[..., Any], *nodes: Node) -> Mask:
    shape = jax.lax.broadcast_shapes(*(node.shape for node in nodes))
    return frame.values.test((name, *nodes), shape, lambda: test(*(frame.values[x] for x in nodes)))


def _expanded(x: Any, result: Node) -> Any:
    shape = jax.typeof(x).shape
    return x if shape == result.shape else broadcast_like(x, result.aval, range(len(shape)))
