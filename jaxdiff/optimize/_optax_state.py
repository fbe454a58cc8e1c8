"""Reads an optimiser's state: its wrappers, its line searches, and what those have done."""

from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxdiff.optimize._bfgs import BFGSState
from jaxdiff.optimize._objective import Point

SEARCHES = BFGSState, optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState
_WRAPPERS = optax.InjectStatefulHyperparamsState, optax.ApplyIfFiniteState


def knows_next_point(last: Any, params: Any, point: Point) -> bool:
    """Whether the last transformation has evaluated the point that it steps to."""
    # After a failed search, optax's own keeps a complex gradient in the other convention.
    real = not any(map(jnp.iscomplexobj, jax.tree.leaves(params)))
    zoom = real and isinstance(last, optax.ScaleByZoomLinesearchState)
    return (zoom or isinstance(last, BFGSState)) and last.value.dtype == point.value.dtype


def layers(state: Any) -> list[Any]:
    """The states of the wrappers that hand on the last transformation's step, and then its own."""
    while type(state) in (tuple, OrderedDict) and state:  # Of `chain`, and of `named_chain`.
        state = state[-1 if type(state) is tuple else next(reversed(state))]
    if isinstance(state, optax.MultiStepsState):
        return [state, *layers(state.inner_opt_state)]
    return [state, *layers(state.inner_state)] if isinstance(state, _WRAPPERS) else [state]


def has_acted(new: Any, old: Any) -> Any:
    """False for a step on which `optax.MultiSteps` has only gathered a gradient."""
    acted = True
    for after, before in zip(layers(new), layers(old), strict=True):
        if isinstance(after, optax.MultiStepsState):
            acted &= after.gradient_step != before.gradient_step
    return acted


def searches(state: Any) -> list[Any]:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, SEARCHES))
    return [node for node in nodes if isinstance(node, SEARCHES)]


def search_evaluations(before: Any, after: Any) -> Any:
    return sum(
        new.evaluations - old.evaluations
        if isinstance(new, BFGSState)
        else jnp.asarray(new.info.num_linesearch_steps, jnp.int32)
        for old, new in zip(searches(before), searches(after), strict=True)
    )
