"""Recognises what a fatal zero is: a norm, a count, or a function that has saturated."""

import functools
from collections import deque
from collections.abc import Iterator

import numpy as np

from jaxdiff._core.compat import P
from jaxdiff._core.ir import made_by
from jaxdiff._core.primitives import Kind
from jaxdiff._explain import names, sources
from jaxdiff._explain.execution import Entry
from jaxdiff._explain.loops import ORDINARY, ZERO
from jaxdiff._explain.trail import trail, zero_source

_SUMS = (P.reduce_sum, P.scatter_add, P.dot_general)
_ANCESTORS = 24
_LIMITS = {P.logistic: (0, 1), P.tanh: (-1, 1), P.erf: (-1, 1), P.erfc: (0, 2), P.exp: (0, 1)}


def ancestors(entry: Entry) -> Iterator[Entry]:
    """Some entries that one is made from, nearest first. The walk ends at a sum or a matrix."""
    pending = deque([entry])
    for _ in range(_ANCESTORS):
        if not pending:
            break
        link = next(trail(pending.popleft(), lambda _: None))
        if link.is_computed:
            yield link
            if link.record.moves and link.record.kind is not Kind.CHOICE:
                parts = sources.sources(link)
                pending += filter(None, (sources.first(link, part, link.grade) for part in parts))
            else:
                pending += sources.operands(link)


def saturated(zero: Entry) -> Entry | None:
    """The function whose result has been rounded to its limit, just before a zero."""
    for link in ancestors(zero):
        is_rounded = link.primitive in _LIMITS and link.value.item() in _LIMITS[link.primitive]
        if is_rounded and sources.operands(link)[0].grade == ORDINARY:
            return link
    return None


def is_count(path: list[Entry], divided: Entry | None) -> bool:
    """Whether a zero is the sum of a mask: of Booleans, or of data that is all ones and zeros."""
    last, is_summed = path[-1], any(link.primitive in _SUMS for link in path)
    if not last.is_computed:
        others = (link for link in path[:-1] if link.primitive not in (*_SUMS, P.abs))
        if not is_summed or not all(link.record.moves for link in others):
            return False
        values = np.asarray(last.execution[last.node])
        is_mean = divided is None or any(x.primitive in _SUMS for x in ancestors(divided))
        return is_mean and bool(np.all((values == 0) | (values == 1)))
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
    if any(x.is_computed and names.called(x.step, x.scope) == "jnp.hypot" for x in path):
        return True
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


def is_running_mean(zero: Entry) -> bool:
    """Whether a zero is an old value plus a new square, as the second moment of Adam is."""
    paths = [list(trail(zero, functools.partial(zero_source, choose=f))) for f in (min, max)]
    if any(link.primitive in _SUMS for path in paths for link in path):
        return False
    is_mixed = {is_norm(path, rooted=True) for path in paths} == {True, False}
    in_optax = (names.called(x.step, x.scope) or "" for x in paths[0] if x.is_computed)
    is_added = any(link.primitive is P.add for link in paths[0])
    return (is_mixed and is_added) or any(name.startswith("optax.") for name in in_optax)


def underflowed(path: list[Entry]) -> str:
    return " (its squares underflow)" if path[-1].is_computed and path[-1].step.squared else ""
