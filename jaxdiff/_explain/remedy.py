"""Tries `safe` on the input, and recommends it where it gives the right gradient."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxdiff._core import compat
from jaxdiff._core.ir import all_steps, size
from jaxdiff._core.report import Finding
from jaxdiff._explain.discards import as_discarded
from jaxdiff._explain.execution import is_finite
from jaxdiff._explain.guards import failing
from jaxdiff._explain.interpreter import runner
from jaxdiff._explain.loss import Loss

# In steps. Trying `safe` takes longer than all the rest, and yields only a hint.
TRIED_UP_TO = 10_000
_REPAIRS = "jaxdiff.safe repairs it for this input: differentiate jaxdiff.safe({}) instead."
_PATCHED = (
    "The function is patched at this one point, so jaxdiff.safe or a second `where` would give a "
    "finite wrong gradient. Use a Taylor series near it, or a rule from jaxdiff.custom_vjp."
)
_AT_A_POINT = (
    "Give the guarded branch the formula's Taylor series, and keep the operand from the formula "
    "with a second jnp.where. That alone would leave this point the slope of the branch."
)
# If `safe` repairs one of these, the bad value never reached the result.
_BAD_VALUES = ("division_by_zero", "domain_error", "empty_mask", "nonfinite_input", "out_of_range")


def with_remedy(loss: Loss, findings: list[Finding], results: Sequence[Any]) -> list[Finding]:
    """The findings, with hints that say what `safe` does for each error and each wrong gradient."""
    # Without a derivative of its own, the function is one that may take some.
    steps = () if loss.has_derivative else all_steps(loss.source)
    can_help = loss.has_derivative or any(compat.is_derived(s.source_info) for s in steps)
    if not can_help or not any(map(_may_help, findings)):
        return findings
    repaired, jumping = _repaired(loss, results)
    by_safe = _REPAIRS.format("fun, has_aux=True" if loss.has_aux else "fun")
    by_safe = by_safe if loss.has_derivative else _REPAIRS.format("loss")

    @functools.cache
    def spoilt_nearby() -> set[Any]:
        with loss.rewriter.pretence():
            nearby = runner(loss.gradient.program)(*_nearby(loss, 0.25))
        return {label for label, x in zip(loss.labels, nearby, strict=True) if not is_finite(x)}

    def is_point(found: Finding) -> bool:
        return not loss.has_derivative or spoilt_nearby().isdisjoint(found.leaves + found.outputs)

    def advised(found: Finding) -> Finding:
        if not _may_help(found):
            return found
        spoilt = (*found.leaves, *found.outputs)
        is_repaired = bool(repaired) and repaired.issuperset(spoilt or loss.labels)
        # An entry that a clip or a zero holds still is singular nearby too. A limit is not.
        is_held = found.kind == "singular_point" and is_repaired and not is_point(found)
        if is_repaired and (is_held or found.kind in _BAD_VALUES):
            found = as_discarded(found, "")
        if found.kind == "discarded_branch" and loss.has_derivative and is_point(found):
            found = dataclasses.replace(found, hint=_AT_A_POINT)
        if not jumping.isdisjoint(spoilt):
            is_guard = found.kind == "discarded_branch"
            return dataclasses.replace(found, hint=_PATCHED) if is_guard else found
        if not is_repaired or (jumping and found.severity == "warning"):
            return found
        by_hand = found.hint[0].lower() + found.hint[1:]
        return dataclasses.replace(found, hint=f"{by_safe} Or {by_hand}")

    return list(map(advised, findings))


def _may_help(found: Finding) -> bool:
    is_error = found.severity == "error" and found.kind != "failed_check"
    return is_error or found.kind in ("point_patch", "wrong_gradient")


def _nearby(loss: Loss, factor: float) -> list[Any]:
    """The operands, moved along a direction that is the same on every call."""
    rng, moving = np.random.default_rng(0), compress(loss.operands, loss.moving)
    sizes = ((factor * float(jnp.finfo(x.dtype).eps) ** 0.25, x.shape) for x in moving)
    return loss.moved([size * rng.uniform(0.5, 1, shape) for size, shape in sizes])


class Trial(NamedTuple):
    """The derivative with `safe`, and its results for the operands."""

    run: Callable[..., Sequence[Any]]
    results: Sequence[Any]


def try_safe(loss: Loss) -> Trial | None:
    """`None` if the loss is too large, or if `safe` or a run-time check fails."""
    if size(loss.forward.program) > TRIED_UP_TO:
        return None
    try:
        repaired = loss.with_safe()
        program, log = repaired.gradient.program, repaired.rewriter.raised
        run = loss.runner(program)  # Rounding alone can step off a singularity.
        log.clear()
        results = run(*repaired.operands)
        return None if failing(program, log) else Trial(run, results)
    except Exception:  # Whatever stops `safe` makes it no remedy, and leaves the diagnosis true.
        return None


def _repaired(loss: Loss, results: Sequence[Any]) -> tuple[set[Any], set[Any]]:
    """The outputs that are finite with `safe`, if it changes any; and those of them that jump."""
    trial = try_safe(loss)
    if trial is None or (loss.is_scalar and not is_finite(trial.results[0])):
        return set(), set()
    new = trial.results
    try:
        jumps = _jumps(loss, trial.run, new) if loss.has_derivative else []
    except Exception:  # A check that has no guard refuses the points nearby.
        return set(), set()
    pairs = zip(new, results, strict=False)
    is_same = len(new) == len(results) and all(np.allclose(a, b, 1e-4, 0) for a, b in pairs)
    bad = {label for label, x in zip(loss.labels, new, strict=True) if not is_finite(x)}
    return set() if is_same else set(loss.labels) - bad, set(compress(loss.labels, jumps)) - {None}


def _jumps(loss: Loss, run: Callable[..., Any], gradients: Sequence[Any]) -> list[bool]:
    """For each output, whether it tends to one limit from both sides, but has another value."""

    def gaps(factor: float) -> list[np.ndarray]:
        nearby = run(*_nearby(loss, factor))
        return [np.asarray(a) - np.asarray(b) for a, b in zip(nearby, gradients, strict=True)]

    with loss.rewriter.pretence(), np.errstate(invalid="ignore", over="ignore"):
        first = gaps(0.25)
        jumps = [gap != 0 for gap in first]
        for factor in (-0.25, 1, -1):
            if any(jump.any() for jump in jumps):
                triples = zip(jumps, first, gaps(factor), strict=True)
                jumps = [jump & (abs(b - a) < 0.1 * abs(a)) for jump, a, b in triples]
    return [bool(jump.any()) for jump in jumps]
