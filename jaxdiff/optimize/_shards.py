"""Optimisation inside `shard_map`: over which axes the shards solve separate problems.

Separate problems take different numbers of steps, so shards that had to meet in a collective would
wait for each other for ever, or combine values from different iterations.
"""

from collections.abc import Callable
from typing import Any

import jax

from jaxdiff._core.compat import P, checks_vma
from jaxdiff._core.ir import Program, all_steps
from jaxdiff._sharding import manual_axes, vary_over, varying_axes

Axes = frozenset[str]


def axes_of(tree: Any) -> Axes:
    """The axes over which some array of `tree` varies."""
    arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))
    return frozenset().union(*map(varying_axes, arrays)) if manual_axes() else frozenset()


def separate_axes(op: str, loss: Callable[[Any], jax.Array], params: Any, *others: Any) -> Axes:
    """The axes over which the loss, its parameters or `others` vary. It may not talk over them."""
    if not manual_axes():
        return frozenset()
    (value,) = jax.make_jaxpr(loss)(params).out_avals
    axes = axes_of((params, others)) | value.manual_axis_type.varying
    # Without `check_vma` no type says what varies, so anything may.
    suspects = axes if checks_vma() else frozenset(manual_axes())
    if not suspects:
        return axes
    program = jax.make_jaxpr(jax.value_and_grad(loss))(vary_over(axes, params))
    for step in all_steps(Program.of(program)):
        shared = suspects.intersection(getattr(effect, "name", None) for effect in step.eqn.effects)
        if shared and step.primitive is not P.axis_index and not step.control:
            raise ValueError(
                f"{op}: the problem may differ between the shards of {sorted(shared)}, so each "
                f"would take its own steps, but the loss joins them with {step.primitive}. For "
                "one problem, keep shard_map inside the loss and optimise outside it. For separate "
                "problems, use jax.vmap, or a loss with no collective (masked.apply has one)."
            )
    return axes
