"""The rule for functions that have derivative rules of their own, which it keeps.

Such a rule may pass a gradient where the function's code does not, as a straight-through estimator
does. So an entry is dead only if both the code and the rule leave it out.
"""

import functools
from collections.abc import Sequence
from itertools import compress, repeat
from typing import TYPE_CHECKING, Any

import jax
from jax import lax
from jax.interpreters import ad

from jaxdiff._rule import traced
from jaxdiff._safe.activity import Reach
from jaxdiff._safe.cuts import filled, where_nonzero
from jaxdiff._safe.masks import ALL, NONE, Mask, union
from jaxdiff._safe.program import Node, Program, Step
from jaxdiff._safe.rules.base import Flow, Rule, cut_all, cutting, with_stand_ins
from jaxdiff._safe.rules.derivative import derivative_of, perturbed_operands
from jaxdiff._safe.rules.mapped import MappedRows
from jaxdiff._safe.traits import RULE_CALLS, is_layer_relu
from jaxdiff._safe.values import Later, apply

if TYPE_CHECKING:
    from jaxdiff._safe.frame import Frame

# It lies inside the domain of log, sqrt, arccos, logit and a divisor alike.
_STAND_IN = 0.5


class Custom(Rule):
    """`entrywise` names the primitives that keep every entry to itself."""

    sees_through = steep = True

    def __init__(self, entrywise: Sequence[str]) -> None:
        self._entrywise = {*entrywise, *RULE_CALLS, "jit", "jaxdiff_tangent"}

    def live(self, frame: "Frame", step: Step, results: Sequence[Mask]) -> Flow:
        if is_layer_relu(step):
            return Flow(results, confines=True)
        is_whole = all(m == ALL for m, x in zip(results, step.results, strict=True) if x.varies)
        if is_whole and not any(map(frame.wants, step.operands)):
            return self.blind(frame, step)
        derivative = derivative_of(step, self._entrywise)
        if derivative.program is not None:
            live = self._reaching(frame, step, derivative.program, results, frame.structural)
        elif derivative.is_entrywise:
            live = [union(results) | mask for mask in _injected(frame, step)]
        else:
            live = [ALL] * len(step.operands)
        rows = MappedRows.of(step, results)
        if rows is not None:
            live = [mask & bound for mask, bound in zip(live, rows.masks(), strict=True)]

        # A lone array has nothing to share a derivative with.
        arrays = [x for x in step.operands if x.is_inexact and x.scalar is None]
        shares = not is_whole and len(arrays) > 1 and not derivative.is_entrywise
        if not shares or step.has_effects or frame.structural:
            return cutting(step, live)
        if rows is not None and not rows.share(step) and rows.is_whole:
            return cutting(step, live)
        kept = [ALL] * len(live)
        if derivative.program and not derivative.calls_back and not (rows and rows.is_whole):
            needed = self._reaching(frame, step, derivative.program, results, structural=True)
            kept = [
                m if x.is_inexact and m != NONE else ALL
                for x, m in zip(step.operands, needed, strict=True)
            ]
        if rows is None and all(mask == ALL for mask in kept):
            return cutting(step, live)

        def run(operands: Sequence[Any]) -> list[Any]:
            operands = cut_all(step, operands, live)
            stand_ins = list(map(filled, operands, kept, repeat(_STAND_IN)))
            return with_stand_ins(step, operands, rows.copied(stand_ins) if rows else stand_ins)

        return Flow(live, False, run, range(len(live)))

    def spread(self, frame: "Frame", step: Step, operands: list[Reach]) -> Reach:
        return Reach.PARTIAL

    def active(self, frame: "Frame", step: Step, operands: Sequence[Mask]) -> Sequence[Mask]:
        program = derivative_of(step, self._entrywise).program
        if program is None:
            return super().active(frame, step, operands)
        activity = [(frame.reach[x], mask) for x, mask in zip(step.operands, operands, strict=True)]
        inner = frame.enter(
            program,
            _inputs(frame, step),
            [*activity, *compress(activity, perturbed_operands(step))],
        )
        masks = list(map(inner.active, program.outputs))
        tangents = iter(masks[len(step.results) :])
        pairs = zip(step.results, masks, strict=False)
        return [mask | next(tangents) if node.is_inexact else NONE for node, mask in pairs]

    def _reaching(
        self,
        frame: "Frame",
        step: Step,
        program: Program,
        results: Sequence[Mask],
        structural: bool,
    ) -> list[Mask]:
        inner = frame.enter(program, _inputs(frame, step))
        outputs = [*results, *compress(results, (node.is_inexact for node in step.results))]
        masks = inner.live_inputs(outputs, [True] * len(program.inputs), structural)
        tangents = iter(masks[len(step.operands) :])
        pairs = zip(masks, perturbed_operands(step), strict=False)
        live = [mask | next(tangents) if perturbed else mask for mask, perturbed in pairs]
        if step.params.get("symbolic_zeros"):
            # Such a rule can tell whether an operand is perturbed, even one that it does not use.
            live = [ALL if mask == NONE else mask for mask in live]
        return _with_transposes(step, live) if step.name == "custom_linear_solve" else live


def _injected(frame: "Frame", step: Step) -> list[Mask]:
    """Where a backward rule gives a gradient for a cotangent of zero, as a penalty does."""
    if step.name == "custom_jvp_call":
        return [NONE] * len(step.operands)
    operands, perturbed = [frame.values[x] for x in step.operands], perturbed_operands(step)

    def call(*moving: Any) -> list[Any]:
        results = apply(step, traced.replaced(operands, perturbed, moving))
        return list(compress(results, (node.is_inexact for node in step.results)))

    results, pullback = jax.vjp(call, *compress(operands, perturbed))
    gradients = pullback([lax.full_like(y, 0) for y in results])
    masks = [where_nonzero(g) & Mask.of(lax.eq(g, g)) for g in gradients]
    return traced.replaced([NONE] * len(operands), perturbed, masks)


def _with_transposes(step: Step, live: list[Mask]) -> list[Mask]:
    """A linear solve takes its matrix again for the transposed problem, which a JVP never shows."""
    counts = step.params["const_lengths"]
    is_transposed = [i % 2 == 1 for i, n in enumerate(counts) for _ in range(n)]
    is_transposed += [False] * (len(live) - len(is_transposed))
    own: dict[Node, Mask] = {}
    for node, mask, transposed in zip(step.operands, live, is_transposed, strict=True):
        if not transposed:
            own[node] = own.get(node, NONE) | mask
    return [own.get(node, ALL) for node in step.operands]


def _inputs(frame: "Frame", step: Step) -> list[Any]:
    """The inputs of the derivative's program, each computed only if a mask needs it."""
    tangents = compress(step.operands, perturbed_operands(step))
    return [
        *map(frame.values.later, step.operands),
        *(Later(functools.partial(ad.zeros_like_aval, node.aval)) for node in tangents),
    ]
