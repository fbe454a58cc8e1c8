"""Recognises what a fatal zero is: a norm, a count, or neither."""

import functools

import numpy as np

from jaxdiff._core.compat import P
from jaxdiff._core.ir import made_by
from jaxdiff._explain import sources
from jaxdiff._explain.execution import Entry
from jaxdiff._explain.loops import ZERO
from jaxdiff._explain.trail import trail, zero_source

_SUMS = (P.reduce_sum, P.scatter_add, P.dot_general)


def is_count(path: list[Entry]) -> bool:
    """Whether a zero is the sum of a mask: of Booleans, or of data that is all ones and zeros."""
    last, is_summed = path[-1], any(link.primitive in _SUMS for link in path)
    if not last.is_computed:
        others = (link for link in path[:-1] if link.primitive not in (*_SUMS, P.abs))
        if not is_summed or not all(link.record.moves for link in others):
            return False
        values = np.asarray(last.execution[last.node])
        return bool(np.all((values == 0) | (values == 1)))
    if last.node.is_inexact:
        return False
    # Integers are not followed as zeros, so look for the sum among their steps.
    for _ in range(8):
        is_summed |= last.primitive in _SUMS
        parts = sources.sources(last) if last.is_computed else []
        if not parts or (earlier := sources.first(last, parts[0], ZERO)) is None:
            break
        last = next(trail(earlier, zero_source))
    return is_summed


def zero_trail(zero: Entry) -> list[Entry]:
    """Where a zero came from. Of a sum of zeros, any term that is a norm explains it."""
    path = list(trail(zero, zero_source))
    if any(link.primitive in (P.add, P.max) for link in path) and not is_norm(path, rooted=True):
        other = list(trail(zero, functools.partial(zero_source, choose=min)))
        return other if is_norm(other, rooted=True) else path
    return path


def is_norm(path: list[Entry], *, rooted: bool) -> bool:
    """Whether a zero is a sum of magnitudes, or of squares. Under a root one square will do."""
    summed = False
    for link in path:
        summed |= link.primitive in (P.add, P.dot_general, P.reduce_max, P.reduce_sum, P.sqrt)
        if link.primitive is P.abs and summed:
            return True
        if link.is_computed and (summed or rooted):
            # Inside a call, x and its conjugate come as two inputs.
            is_product = link.primitive in (P.mul, P.dot_general)
            if link.step.squared or (
                is_product and any(made_by(x, P.conj) for x in link.step.operands)
            ):
                return True
    return False


def underflowed(path: list[Entry]) -> str:
    return " (its squares underflow)" if path[-1].is_computed and path[-1].step.squared else ""
