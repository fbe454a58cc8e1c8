"""Warnings: a product that the device rounds coarsely, where a decomposition magnifies that.

No platform is asked for its name. The derivative is taken again with the products at the highest
precision, and must change by more than a like rounding of the arguments would explain.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np

from jaxdiff._core import compat
from jaxdiff._core.flat import Builder, TooLarge
from jaxdiff._core.ir import Program, Step, all_steps, bind
from jaxdiff._core.report import Finding, line_name, short_name
from jaxdiff._core.source import locate
from jaxdiff._explain import names
from jaxdiff._explain.execution import is_finite
from jaxdiff._explain.findings import Cause
from jaxdiff._explain.interpreter import runner
from jaxdiff._explain.loss import Loss
from jaxdiff._explain.remedy import try_safe
from jaxdiff._safe.precision import DECOMPOSITIONS, around, decomposes, may_be_coarse, refine
from jaxdiff._safe.values import Values
from jaxdiff.linalg._coarse import rounding_p

_LEAST_ERROR = 0.01
_ROUNDING = 2.0**-10  # That of TF32.
_MOST_LINES = 8

Run = Callable[..., Sequence[Any]]


def coarse_products(loss: Loss, results: Sequence[Any]) -> list[Finding]:
    """At most one finding, for the line nearest to the decomposition that accounts for the gap."""
    steps = list(all_steps(loss.gradient.program))
    if not any(s.primitive in DECOMPOSITIONS for s in steps) or not any(map(may_be_coarse, steps)):
        return []
    try:
        flat = Builder().flatten(loss.gradient.program)
    except TooLarge:
        return []
    lines: dict[Any, Step] = {}
    products = (s for s in _nearest(flat) if may_be_coarse(s) and s.primitive is not rounding_p)
    for step in sorted(products, key=lambda step: compat.is_backward(step.source_info)):
        if (line := _line(step)) not in lines and _is_coarse(step):
            lines[line] = step
    with loss.rewriter.pretence(), np.errstate(all="ignore"):
        return list(_findings(loss, results, lines)) if lines else []


def _findings(loss: Loss, results: Sequence[Any], lines: dict[Any, Step]) -> Iterator[Finding]:
    def apart(these: Sequence[Any], those: Sequence[Any]) -> float:
        return _distance(these[loss.count :], those[loss.count :])

    run = _refined(loss, lambda step: _line(step) in lines)
    true = refined = run(*loss.operands)
    if apart(results, refined) < _LEAST_ERROR:
        return
    # At a tie our ops give the derivative or NaN. JAX's may give any number.
    sites = (step for step in all_steps(loss.forward.program) if step.primitive in DECOMPOSITIONS)
    is_sure = all(names.is_own(step, None) for step in sites) and all(map(is_finite, refined))
    if not is_sure and (repaired := try_safe(loss)) is not None:
        run, true = repaired
    error = apart(results, true)
    if error < _LEAST_ERROR:
        return
    nearby = (apart(run(*_rounded(loss, seed)), true) for seed in range(2))
    if math.isfinite(error) and any(error < 4 * change < math.inf for change in nearby):
        return

    @functools.cache
    def unrefused() -> Sequence[Any]:
        return results if math.isfinite(error) else _refined(loss, lambda _: False)(*loss.operands)

    def matters(line: Any) -> bool:
        alone = _refined(loss, lambda step: _line(step) == line)(*loss.operands)
        return apart(unrefused(), alone) >= min(error, 1) / 10

    line = next(filter(matters, list(lines)[: _MOST_LINES * (len(lines) > 1)]), next(iter(lines)))
    others = [line_name(short_name(x[0]), x[1]) for x in lines if x and x != line][:_MOST_LINES]
    cause = _cause(error, all(map(is_finite, true)), apart(refined, true) < _LEAST_ERROR, others)
    step = lines[line]
    phase = "backward" if compat.is_backward(step.source_info) else "forward"
    yield cause.finding(**names.place(step, None), operation=step.primitive.name, phase=phase)


def _cause(error: float, exists: bool, is_enough: bool, others: list[str]) -> Cause:
    """`exists` tells whether the true derivative is finite, and `is_enough` whether digits do."""
    if not exists:
        effect = "That hides a tie, at which the gradient is not finite."
    elif math.isfinite(error):
        effect = f"Near a tie that is magnified, and the gradient is {error:.0%} off."
    else:
        effect = "With all digits the gradient can be finite."
    message = (
        "this device rounds the operands of a float32 product to about three digits, here before "
        f"or after a decomposition. {effect}"
    )
    fix = 'precision="highest" here' + f" and at {', '.join(others)}" * bool(others)
    if not exists:
        hint = f"Pass {fix}, as jaxdiff.safe does, and run explain again."
    elif is_enough and not math.isfinite(error):  # Our ops go by the setting, not by each product.
        hint = 'Set jax_default_matmul_precision to "highest", or differentiate jaxdiff.safe(fun).'
    elif is_enough:
        hint = f"Pass {fix}, or differentiate jaxdiff.safe(fun), which does that."
    else:
        hint = f"Differentiate jaxdiff.safe(fun). It uses {fix}, and repairs the tie that appears."
    return Cause("coarse_product", message, hint)


def _line(step: Step) -> Any:
    found = locate(step, None)
    return found and found[:2]


def _nearest(program: Program) -> Iterator[Step]:
    """The steps before a decomposition, latest first, and then those after it."""
    sites = set(filter(decomposes, program.steps))
    forward = {step for step in sites if not compat.is_backward(step.source_info)}
    for step in around(program.steps, forward or sites):
        for inner in step.programs:
            yield from _nearest(inner)
            yield from reversed(list(all_steps(inner)))
        yield step


def _is_coarse(step: Step) -> bool:
    """Whether a product of these shapes does lose digits."""
    rng, precise = np.random.default_rng(0), step.copy(step.operands)
    refine([precise])
    operands = [rng.uniform(-1, 1, x.shape).astype(x.aval.dtype) for x in step.operands]
    return _distance(bind(step, operands), bind(precise, operands)) > _ROUNDING / 32


def _refined(loss: Loss, chosen: Callable[[Step], bool]) -> Run:
    """The derivative, with the chosen products at the highest precision.

    Our ops then refuse nothing for fear of the others.
    """
    flat = Builder().flatten(loss.gradient.program)
    refine(flat.steps, lambda s: may_be_coarse(s) and (s.primitive is rounding_p or chosen(s)))

    def run(*operands: Any) -> list[Any]:
        return Values(flat, operands, lambda _: False).outputs()

    return runner(Program.trace(run, *(x.aval for x in flat.inputs)))


def _rounded(loss: Loss, seed: int) -> list[Any]:
    """The operands, moved as far as a coarse product moves its own."""
    rng, moving = np.random.default_rng(seed), compress(loss.operands, loss.moving)
    scales = (np.where(x == 0, 1, abs(x)) for x in map(np.asarray, moving))
    return loss.moved([_ROUNDING * x * rng.uniform(-1, 1, x.shape) for x in scales])


def _distance(these: Sequence[Any], those: Sequence[Any]) -> float:
    """The largest relative error of a leaf. It is infinite if only one side is finite."""

    def distance(x: np.ndarray, y: np.ndarray) -> float:
        if not (is_finite(x) and is_finite(y)):
            return 0.0 if is_finite(x) == is_finite(y) else math.inf
        return float(np.linalg.norm(x - y) / (np.linalg.norm(y) or np.linalg.norm(x) or 1))

    wide = functools.partial(np.asarray, dtype=complex)
    return max(map(distance, map(wide, these), map(wide, those)), default=0.0)
