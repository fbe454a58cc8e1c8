"""Recognises what a fatal zero is: a norm, a count, or neither."""

import functools

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxdiff._explain import sources
from jaxdiff._explain.frames import Entry
from jaxdiff._explain.loops import ZERO
from jaxdiff._explain.trail import trail, zero_source


def squared_operand(eqn: core.JaxprEqn) -> bool:
    """Whether an equation multiplies its operand by itself."""
    name = eqn.primitive.name
    if name in ("mul", "dot_general"):
        return eqn.invars[0] is eqn.invars[1]
    if name == "pow":
        return isinstance(eqn.invars[1], core.Literal) and bool(np.all(eqn.invars[1].val == 2))
    return name == "square" or (name == "integer_pow" and eqn.params["y"] == 2)


def is_count(path: list[Entry], steps: list[str]) -> bool:
    """Whether a zero is the sum of a mask: of Booleans, or of data that is all ones and zeros."""
    last = path[-1]
    sums = {"reduce_sum", "scatter-add", "dot_general"}
    if last.eqn is None:
        if not sums & set(steps) or not set(steps) <= {
            *sums,
            *sources.MOVES,
            "convert_element_type",
            "abs",
        }:
            return False
        values = np.asarray(last.frame[last.atom])
        return bool(np.all((values == 0) | (values == 1)))
    if jnp.issubdtype(last.atom.aval.dtype, jnp.inexact):
        return False
    # Integers are not followed as zeros, so look for the sum among their equations.
    for _ in range(8):
        if last.eqn is None:
            break
        steps = [*steps, last.eqn.primitive.name]
        if not (parts := sources.sources(last)):
            break
        if (earlier := sources.first(last, parts[0], ZERO)) is None:
            break
        last = next(trail(earlier, zero_source))
    return bool(sums & set(steps))


def zero_trail(zero: Entry) -> list[Entry]:
    """Where a zero came from. Of a sum of zeros, any term that is a norm explains it."""
    path = list(trail(zero, zero_source))
    if any(step.op in ("add", "max") for step in path) and not is_norm(path, rooted=True):
        other = list(trail(zero, functools.partial(zero_source, choose=min)))
        return other if is_norm(other, rooted=True) else path
    return path


def is_norm(path: list[Entry], *, rooted: bool) -> bool:
    """Whether a zero is a sum of magnitudes, or of squares. Under a root one square will do."""
    summed = False
    for step in path:
        summed |= step.op in ("add", "dot_general", "reduce_max", "reduce_sum", "sqrt")
        if step.op == "abs" and summed:
            return True
        if step.eqn is None or not (summed or rooted):
            continue
        factors = [Entry(step.frame, x, ()).op for x in step.eqn.invars]
        if squared_operand(step.eqn) or (step.op in ("mul", "dot_general") and "conj" in factors):
            return True
    return False


def underflowed(path: list[Entry]) -> str:
    last = path[-1]
    return " (its squares underflow)" if last.eqn is not None and squared_operand(last.eqn) else ""
