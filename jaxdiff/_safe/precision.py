"""Gives the products before and after a decomposition all the digits of their dtype.

By default an accelerator rounds the operands of a float32 product to three digits. Before a
decomposition that splits a tie, and after it the rounding of a cotangent is divided by the gap.

A loop, a branch or a checkpoint counts as a whole. A matrix that is not differentiated changes
nothing, and a rule that cannot be traced keeps its own precision.
"""

from collections.abc import Callable, Iterable

import numpy as np
from jax import lax

from jaxdiff._core.compat import P
from jaxdiff._core.custom import Custom
from jaxdiff._core.flat import rule_programs
from jaxdiff._core.ir import Node, Step, all_steps
from jaxdiff._core.primitives import HIGHEST, WITH_PRECISION
from jaxdiff._rule.refusal import guard_p

DECOMPOSITIONS = {P.eigh, P.svd, P.eig, guard_p}  # `jaxdiff.linalg` guards each of its own.
_FULL = (HIGHEST, lax.DotAlgorithmPreset.F32_F32_F32, lax.DotAlgorithmPreset.F64_F64_F64)


def may_be_coarse(step: Step) -> bool:
    """Whether it is a product that a device may compute with fewer digits than float32's."""
    if step.primitive not in WITH_PRECISION or step.params["precision"] in _FULL:
        return False
    return any(x.aval.dtype in (np.float32, np.complex64) for x in step.operands)


def decomposes(step: Step) -> bool:
    """Whether it is a decomposition, or holds one."""
    inner = all_steps(*step.programs) if step.control else ()
    return step.primitive in DECOMPOSITIONS or any(s.primitive in DECOMPOSITIONS for s in inner)


def around(steps: list[Step], sites: set[Step]) -> list[Step]:
    """The `sites` and the steps that lead to them, latest first, and then those that follow."""

    def written(step: Step) -> list[Node]:
        return [*step.results, *(x for x in step.operands if x.is_ref)]

    found: dict[Step, None] = {}
    needed: set[Node] = set()
    reached: set[Node] = set()
    for step in reversed(steps):
        if step in sites or not needed.isdisjoint(written(step)):
            needed.update(step.operands)
            found[step] = None
    for step in steps:
        if step in sites or not reached.isdisjoint(step.operands):
            reached.update(written(step))
            found[step] = None
    return list(found)


def refine(steps: Iterable[Step], chosen: Callable[[Step], bool] = may_be_coarse) -> bool:
    """Raises the precision of products in steps of a flat program. Returns whether it found any.

    A function with a rule is only marked, since its programs are flattened when they run.
    """
    is_found = False
    for step in steps:
        if isinstance(step.control, Custom):
            inner = all_steps(step.body, *rule_programs(step))
            is_changed = any(map(chosen, inner)) and step.control.can_replace(step)
            step.memo = step.memo | {"is refined": True} if is_changed else step.memo
        elif step.layout.bodies:
            is_changed = refine((s for program in step.programs for s in program.steps), chosen)
        elif is_changed := chosen(step):
            step.eqn = step.eqn.replace(params=step.params | {"precision": HIGHEST})
            step.memo = {}
        step.is_altered |= is_changed
        is_found |= is_changed
    return is_found


def is_refined(step: Step) -> bool:
    """Whether the code and the rule of a function are to be refined."""
    return "is refined" in step.memo
