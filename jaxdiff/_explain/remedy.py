"""Tries `safe` on the input, and recommends it where it gives the right gradient."""

import dataclasses
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdiff._core.ir import size
from jaxdiff._core.report import Finding
from jaxdiff._explain.discards import as_discarded
from jaxdiff._explain.execution import is_finite
from jaxdiff._explain.guards import failing
from jaxdiff._explain.interpreter import compiled, runner
from jaxdiff._explain.loss import Loss
from jaxdiff._safe import safe

# In steps. Trying `safe` takes longer than all the rest, and yields only a hint.
_TRIED_UP_TO = 10_000
_REPAIRS = "jaxdiff.safe repairs it for this input: differentiate jaxdiff.safe({}) instead."
_PATCHED = (
    "The function is patched at this one point, so jaxdiff.safe or a second `where` would give a "
    "finite wrong gradient. Use a Taylor series near it, or a rule from jaxdiff.custom_vjp."
)
# If `safe` repairs one of these, the bad value never reached the result.
_BAD_VALUES = ("division_by_zero", "domain_error", "empty_mask", "nonfinite_input", "out_of_range")


def with_remedy(loss: Loss, findings: list[Finding], gradients: Sequence[Any]) -> list[Finding]:
    """The findings, with hints that say what `safe` does for each error and each point patch."""
    patch = next((found for found in findings if found.kind == "point_patch"), None)
    if not any(map(_may_help, findings)):
        return findings
    repaired, jumping = _try_safe(loss, gradients)
    by_safe = _REPAIRS.format("fun, has_aux=True" if loss.has_aux else "fun")

    def advised(found: Finding) -> Finding:
        if not _may_help(found):
            return found
        is_repaired = bool(repaired) and repaired.issuperset(found.leaves)
        # An entry that a clip or a zero holds still is singular nearby too. A limit is not.
        is_held = found.kind == "singular_point" and is_repaired and _fails_nearby(loss, found)
        if is_repaired and (is_held or found.kind in _BAD_VALUES):
            found = as_discarded(found, "")
        if found.kind == "discarded_branch" and patch and found.function == patch.function:
            found = dataclasses.replace(found, hint=patch.hint)  # A second `where` would be wrong.
        if not jumping.isdisjoint(found.leaves):
            is_guard = found.kind == "discarded_branch"
            return dataclasses.replace(found, hint=_PATCHED) if is_guard else found
        if not is_repaired or (jumping and found.kind == "point_patch"):
            return found
        by_hand = found.hint[0].lower() + found.hint[1:]
        return dataclasses.replace(found, hint=f"{by_safe} Or {by_hand}")

    return list(map(advised, findings))


def _may_help(found: Finding) -> bool:
    is_error = found.severity == "error" and found.kind != "failed_check"
    return is_error or found.kind == "point_patch"


def _fails_nearby(loss: Loss, found: Finding) -> bool:
    with loss.rewriter.pretence():
        _, *gradients = runner(loss.gradient.program)(*_nearby(loss, 0.25))
    pairs = zip(compress(loss.paths, loss.moving), gradients, strict=True)
    return not all(is_finite(gradient) for path, gradient in pairs if path in found.leaves)


def _nearby(loss: Loss, factor: float) -> list[Any]:
    """The operands, moved along a direction that is the same on every call."""
    rng, moving = np.random.default_rng(0), compress(loss.operands, loss.moving)
    sizes = ((factor * float(jnp.finfo(x.dtype).eps) ** 0.25, x.shape) for x in moving)
    return loss.moved([size * rng.uniform(0.5, 1, shape) for size, shape in sizes])


def _try_safe(loss: Loss, gradients: Sequence[Any]) -> tuple[set[str], set[str]]:
    """The leaves that are finite with `safe`, if it changes any; and those of them that jump."""
    if size(loss.forward.program) > _TRIED_UP_TO:
        return set(), set()
    try:
        repaired = loss.differentiated(safe(loss))
        # Rounding alone can step off a singularity, so it runs in the way that failed.
        run = (compiled if loss.fails_only_compiled else runner)(repaired.program)
        loss.rewriter.raised.clear()
        results = run(*loss.operands)
        value, *finite = map(is_finite, results)
        if not value or not any(finite) or failing(repaired.program, loss.rewriter.raised):
            return set(), set()
        jumps = _jumps(loss, run, results[1:])
    except Exception:  # Whatever stops `safe` makes it no remedy, and leaves the diagnosis true.
        return set(), set()
    paths = list(compress(loss.paths, loss.moving))
    pairs = zip(results[1:], gradients, strict=False)
    changes = not gradients or not all(
        np.allclose(new, old, rtol=1e-4, atol=0) for new, old in pairs
    )
    return set(compress(paths, finite) if changes else ()), set(compress(paths, jumps))


def _jumps(loss: Loss, run: Callable[..., Any], gradients: Sequence[Any]) -> list[bool]:
    """For each gradient, whether it tends to one limit from both sides, but has another value."""

    def gaps(factor: float) -> list[np.ndarray]:
        _, *nearby = run(*_nearby(loss, factor))
        return [np.asarray(a) - np.asarray(b) for a, b in zip(nearby, gradients, strict=True)]

    with loss.rewriter.pretence(), np.errstate(invalid="ignore", over="ignore"):
        first = gaps(0.25)
        jumps = [gap != 0 for gap in first]
        for factor in (-0.25, 1, -1):
            if any(jump.any() for jump in jumps):
                triples = zip(jumps, first, gaps(factor), strict=True)
                jumps = [jump & (abs(b - a) < 0.1 * abs(a)) for jump, a, b in triples]
    return [bool(jump.any()) for jump in jumps]
