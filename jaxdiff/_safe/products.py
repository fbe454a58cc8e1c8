"""Rules for matrix products, convolutions and triangular solves."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxdiff._core.compat import P
from jaxdiff._core.ir import Step
from jaxdiff._core.primitives import Kind, Linear
from jaxdiff._safe.arrays import by_derivative, keeps_masks, labelled, placed
from jaxdiff._safe.cuts import filled, nonzero, weights, with_stand_ins
from jaxdiff._safe.frame import RULES, Flow, Frame, Rule
from jaxdiff._safe.masks import ALL, Mask, union
from jaxdiff._safe.values import apply

_LARGEST_TRIANGLE = 2048  # Its mask is built on the host.


class Contraction(Rule):
    """The derivative in one operand sums over the other's rows, so dead ones must be zero."""

    def backward(self, frame: Frame, step: Step, results: Sequence[Mask]) -> Flow:
        supports = self._supports(frame, step)
        live = self._live(frame, step, results[0], supports)
        zeroed = [
            mask if self._sums_over(step, i, mask) or supports[1 - i] != ALL else ALL
            for i, mask in enumerate(live)
        ]
        varies = [frame.facts[x].varies for x in step.operands]

        def run(operands: Sequence[Any]) -> list[Any]:
            if any(zeroed[i] != ALL and varies[1 - i] for i in (0, 1)):
                return with_stand_ins(step, operands, zeroed, 0, frame.must_run(step))
            return apply(
                step, [*map(frame.cut, step.operands, operands[:2], zeroed), *operands[2:]]
            )

        is_zeroed = zeroed != [ALL, ALL]
        confines = not is_zeroed and keeps_masks(step, frame, results)
        # A product of the cotangent, which has been cut, with zeros gives zeros.
        is_clean = is_zeroed and step.record.linear is Linear.EACH
        clean = [i for i in (0, 1) if is_clean or zeroed[i] != ALL]
        return Flow([*live, *[ALL] * len(step.operands[2:])], confines, run, clean)

    def forward(self, frame: Frame, step: Step, operands: Sequence[Mask]) -> Sequence[Mask]:
        labels, (result,) = step.labels
        supports = self._supports(frame, step)
        return [
            union(
                placed(labelled(operands[i], labels[i]) & supports[1 - i], result) for i in (0, 1)
            )
        ]

    def is_steep(self, step: Step) -> bool:
        return True

    def on_tangents(self, frame: Frame, step: Step, operands: list[Any]) -> list[Any]:
        for i, support in zip((1, 0), self._supports(frame, step), strict=True):
            mask = placed(support, step.labels[0][i])
            if frame.facts[step.operands[1 - i]].is_tangent and self._sums_over(step, i, mask):
                operands[i] = filled(operands[i], mask, 0)
        return operands

    def _supports(self, frame: Frame, step: Step) -> list[Mask]:
        if step.record.linear is not Linear.EACH:
            return [ALL, ALL]
        pairs = zip(step.operands[:2], step.labels[0], strict=False)
        return [labelled(frame.support(x), labels) for x, labels in pairs]

    def _live(self, frame: Frame, step: Step, result: Mask, supports: list[Mask]) -> list[Mask]:
        labels, (own,) = step.labels
        return [placed(labelled(result, own) & supports[1 - i], labels[i]) for i in (0, 1)]

    def _sums_over(self, step: Step, i: int, mask: Mask) -> bool:
        """Whether the mask of operand `i` changes along other axes than those of a batch."""
        labels, (result,) = step.labels
        batch = set(result) & set(labels[0]) & set(labels[1]) - {None}
        return any(labels[i][d] not in batch for d in mask.dims)


class Convolution(Contraction):
    def _live(self, frame: Frame, step: Step, result: Mask, supports: list[Mask]) -> list[Mask]:
        params, live = step.params, super()._live(frame, step, result, supports)
        _, _, (batch, feature, *_) = params["dimension_numbers"]
        is_grouped = params["feature_group_count"] > 1 and feature in result.dims
        if result.dims and (is_grouped or params["batch_group_count"] > 1):
            return by_derivative(frame, step, [result], True, lambda _, x: weights(ALL, x.aval))
        if set(result.any([feature]).dims) <= {batch}:
            return live
        return [_under_windows(step, result.any([feature])), live[1]]


def _under_windows(step: Step, pixels: Mask) -> Mask:
    """The inputs under the windows of `pixels`, from a convolution with a single channel."""
    params = step.params
    image, kernel, _ = numbers = params["dimension_numbers"]
    window = {k: params[k] for k in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")}
    shapes = [
        [1 if d in channels else n for d, n in enumerate(x.shape)]
        for x, channels in zip(step.operands, (image[1:2], kernel[:2]), strict=True)
    ]

    def reach() -> Any:
        x, ones = (lax.full(shape, 1, "float32") for shape in shapes)
        y, pullback = jax.vjp(
            lambda x: lax.conv_general_dilated(x, ones, dimension_numbers=numbers, **window), x
        )
        return nonzero(*pullback(weights(pixels, jax.typeof(y))))

    return Mask.later(shapes[0], reach, None, [pixels])


class TriangularSolve(Contraction):
    def backward(self, frame: Frame, step: Step, results: Sequence[Mask]) -> Flow:
        flow, matrix = super().backward(frame, step, results), step.operands[0]
        n, (a, b) = matrix.shape[-1], flow.live
        if not frame.facts[matrix].is_nonlinear or not isinstance(n, int) or n > _LARGEST_TRIANGLE:
            return flow
        triangle = np.tri(n, k=-step.params["unit_diagonal"], dtype=bool)
        axes = range(len(matrix.shape))[-2:]
        read = Mask.of(triangle, axes if step.params["lower"] else axes[::-1])
        # JAX's own rule gives the other triangle a clean zero.
        return flow._replace(live=[a & read, b], clean=[*flow.clean, *[0] * (a == ALL)])


RULES.update({Kind.PRODUCT: Contraction(), P.conv_general_dilated: Convolution()})
RULES[P.triangular_solve] = TriangularSolve()
