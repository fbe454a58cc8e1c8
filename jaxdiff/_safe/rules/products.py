"""Rules for matrix products, convolutions and triangular solves.

The derivative in one operand sums over the other's rows, so it must see zeros in the dead ones.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import lax

from jaxdiff._core.evaluate import bind
from jaxdiff._safe.activity import Reach
from jaxdiff._safe.cuts import filled, weights, where_nonzero
from jaxdiff._safe.masks import ALL, Mask, union
from jaxdiff._safe.program import Step
from jaxdiff._safe.rules.base import Flow, Rule, cut_all, with_stand_ins
from jaxdiff._safe.values import apply

if TYPE_CHECKING:
    from jaxdiff._safe.frame import Frame


_LARGEST_TRIANGLE = 2048  # Its mask is built on the host.


class Dot(Rule):
    sees_through = steep = True

    def live(self, frame: "Frame", step: Step, results: Sequence[Mask]) -> Flow:
        axes, batch = _joint_axes(step)
        live, zeroed = [], []
        for own, other in ((0, 1), (1, 0)):
            is_needed = step.operands[own].varies and not frame.structural
            support = frame.values.support(step.operands[other]) if is_needed else ALL
            mask = results[0] & support.moved(axes[other])
            mask = mask.any([d for d in axes[other] if d not in axes[own]])
            zeroed.append(support != ALL or any(d >= batch for d in mask.dims))
            live.append(mask.moved({d: i for i, d in enumerate(axes[own])}))
        confines = all(d < batch for d in results[0].dims) and not any(zeroed)
        return _bilinear(step, live, zeroed, confines)

    def spread(self, frame: "Frame", step: Step, operands: list[Reach]) -> Reach:
        pairs = list(zip(operands, step.operands[::-1], strict=True))
        if any(r in (Reach.UNIFORM, Reach.FULL) and not other.indicates for r, other in pairs):
            return Reach.FULL
        return Reach.PARTIAL

    def active(self, frame: "Frame", step: Step, operands: Sequence[Mask]) -> Sequence[Mask]:
        axes, _ = _joint_axes(step)
        summed = [d for d in axes[0] if d >= len(step.results[0].shape)]
        supports = [
            frame.values.support(x).moved(a) for x, a in zip(step.operands, axes, strict=True)
        ]
        terms = (operands[i].moved(axes[i]) & supports[1 - i] for i in (0, 1))
        return [union(term.any(summed) for term in terms)]


class Convolution(Rule):
    sees_through = True

    def live(self, frame: "Frame", step: Step, results: Sequence[Mask]) -> Flow:
        mask, params = results[0], step.params
        image, kernel, (batch, feature, *space) = params["dimension_numbers"]
        is_grouped = params["feature_group_count"] > 1 and feature in mask.dims
        if mask.dims and (is_grouped or params["batch_group_count"] > 1):
            live = _pulled_back(step, mask)
        else:
            pixels = mask.any([feature])
            if set(pixels.dims) <= {batch}:
                inputs = pixels.moved({batch: image[0]})
            else:
                inputs = _windows(step, pixels)
            live = [inputs, mask.any([batch, *space]).moved({feature: kernel[0]})]
        return _bilinear(step, live, [bool(mask.dims) for mask in live], confines=False)


class TriangularSolve(Rule):
    sees_through = True

    def live(self, frame: "Frame", step: Step, results: Sequence[Mask]) -> Flow:
        rows, columns = range(len(step.results[0].shape))[-2:]
        solved, free = (rows, columns) if step.params["left_side"] else (columns, rows)
        b = results[0].any([solved])
        a = b.any([free])
        flow = _bilinear(step, [a, b], [False, free in b.dims], confines=False)
        n = step.operands[0].shape[-1]
        if not frame.wants(step.operands[0]) or not isinstance(n, int) or n > _LARGEST_TRIANGLE:
            return flow
        triangle = np.tri(n, k=-step.params["unit_diagonal"], dtype=bool)
        read = Mask.of(triangle, (rows, columns) if step.params["lower"] else (columns, rows))
        # JAX's own rule gives the other triangle a clean zero.
        return flow._replace(live=[a & read, b], sealed=[*flow.sealed, *[0] * (a == ALL)])


def _bilinear(step: Step, live: Sequence[Mask], zeroed: Sequence[bool], confines: bool) -> Flow:
    masks = [mask if zero else ALL for mask, zero in zip(live, zeroed, strict=True)]

    def run(operands: Sequence[Any]) -> list[Any]:
        if any(masks[i] != ALL and step.operands[1 - i].varies for i in (0, 1)):
            return with_stand_ins(step, operands, list(map(filled, operands, masks, (0, 0))))
        return apply(step, cut_all(step, operands, masks))

    return Flow(live, confines, run, [i for i in (0, 1) if zeroed[i]])


def _joint_axes(step: Step) -> tuple[list[list[int]], int]:
    """Numbers each operand's axes as the result does, and the summed ones after those.

    Also returns the number of batch axes, which come first.
    """
    summed, batch = step.params["dimension_numbers"]
    rank, following = len(step.results[0].shape), len(batch[0])
    axes = []
    for node, own_summed, own_batch in zip(step.operands, summed, batch, strict=True):
        place = {d: i for i, d in enumerate(own_batch)}
        place |= {d: rank + i for i, d in enumerate(own_summed)}
        free = [d for d in range(len(node.shape)) if d not in place]
        place |= {d: following + i for i, d in enumerate(free)}
        following += len(free)
        axes.append([place[d] for d in range(len(node.shape))])
    return axes, len(batch[0])


def _pulled_back(step: Step, mask: Mask) -> list[Mask]:
    ones = [weights(ALL, node.aval) for node in step.operands]
    _, pullback = jax.vjp(lambda *xs: bind(step.eqn, xs)[0], *ones)
    return list(map(where_nonzero, pullback(weights(mask, step.results[0].aval))))


def _windows(step: Step, pixels: Mask) -> Mask:
    """The inputs under the windows of `pixels`, from a convolution with a single channel."""
    params = step.params
    image, kernel, _ = numbers = params["dimension_numbers"]
    window = {k: params[k] for k in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")}

    def thin(i: int, channels: Sequence[int]) -> Any:
        shape = [1 if d in channels else n for d, n in enumerate(step.operands[i].shape)]
        return lax.full(shape, 1, "float32")

    def convolve(x: Any) -> Any:
        return lax.conv_general_dilated(x, thin(1, kernel[:2]), dimension_numbers=numbers, **window)

    y, pullback = jax.vjp(convolve, thin(0, image[1:2]))
    return where_nonzero(*pullback(weights(pixels, jax.typeof(y))))
