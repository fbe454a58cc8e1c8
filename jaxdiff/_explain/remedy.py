"""Tries `safe` on the input, and recommends it where it gives the right gradient."""

import dataclasses
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdiff._core.ir import evaluate, size
from jaxdiff._core.report import Finding
from jaxdiff._explain.discards import as_discarded
from jaxdiff._explain.execution import is_finite
from jaxdiff._explain.loss import Loss
from jaxdiff._safe import safe

# In steps. Trying `safe` takes longer than all the rest, and yields only a hint.
_TRIED_UP_TO = 10_000
_REPAIRS = "jaxdiff.safe repairs it for this input: differentiate jaxdiff.safe({}) instead."
_PATCHED = (
    "The function is patched at this one point, so jaxdiff.safe or a second `where` would give a "
    "finite wrong gradient. Use a Taylor series near it, or a rule from jaxdiff.custom_vjp."
)


def with_remedy(loss: Loss, faults: list[Finding]) -> list[Finding]:
    """The faults, with hints that say what `safe` does for each."""
    if size(loss.forward.program) > _TRIED_UP_TO:
        return faults
    try:
        repaired = loss.differentiated(safe(loss))

        def eagerly(*operands: Any) -> list[Any]:
            return evaluate(repaired.program, operands)

        # Rounding alone can step off a singularity, so it runs in the way that failed.
        run = loss.runner(repaired) if loss.fails_only_compiled else eagerly
        results = run(*loss.operands)
        value, *finite = map(is_finite, results)
        jumps = _jumps(loss, run, results[1:]) if value and any(finite) else finite
    except Exception:  # Whatever stops `safe` makes it no remedy, and leaves the diagnosis true.
        return faults
    paths = list(compress(loss.paths, loss.moving))
    sound, patched = set(compress(paths, finite)), set(compress(paths, jumps))

    def advised(found: Finding) -> Finding:
        if not value or not sound.issuperset(found.leaves):
            return found
        if not patched.isdisjoint(found.leaves):
            return dataclasses.replace(found, hint=_PATCHED)
        if found.kind not in ("discarded_branch", "norm_at_zero", "custom_rule", "overflow"):
            found = as_discarded(found, "")
        by_safe = _REPAIRS.format("fun, has_aux=True" if loss.has_aux else "fun")
        by_hand = found.hint[0].lower() + found.hint[1:]
        return dataclasses.replace(found, hint=f"{by_safe} Or {by_hand}")

    return list(map(advised, faults))


def _jumps(loss: Loss, run: Callable[..., Any], gradients: Sequence[Any]) -> list[bool]:
    """For each gradient, whether it tends to one limit from both sides, but has another value."""
    rng = np.random.default_rng(0)
    steps = [
        float(jnp.finfo(x.dtype).eps) ** 0.25 * rng.uniform(0.5, 1, x.shape) if moving else None
        for x, moving in zip(loss.operands, loss.moving, strict=True)
    ]

    def nearby(factor: float) -> Sequence[Any]:
        pairs = zip(loss.operands, steps, strict=True)
        moved = [x if h is None else x + jnp.asarray(factor * h, x.dtype) for x, h in pairs]
        return run(*moved)[1:]

    def gaps(factor: float) -> list[np.ndarray]:
        return [
            np.asarray(a) - np.asarray(b) for a, b in zip(nearby(factor), gradients, strict=True)
        ]

    loss.rewriter.pretending = True
    try:
        with np.errstate(invalid="ignore", over="ignore"):
            first = gaps(0.25)
            jumps = [gap != 0 for gap in first]
            for factor in (-0.25, 1, -1):
                if any(jump.any() for jump in jumps):
                    triples = zip(jumps, first, gaps(factor), strict=True)
                    jumps = [jump & (abs(b - a) < 0.1 * abs(a)) for jump, a, b in triples]
    finally:
        loss.rewriter.pretending = False
    return [bool(jump.any()) for jump in jumps]
