"""Which entries of a step's operands one entry of its result is made from."""

from collections.abc import Iterator
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdiff._core.compat import P
from jaxdiff._core.ir import Node, bind, replaced
from jaxdiff._core.primitives import Kind
from jaxdiff._explain.execution import Entry, is_numeric
from jaxdiff._explain.kernels import Kernel, kernel
from jaxdiff._explain.loops import grade
from jaxdiff._safe.cuts import reroute_p

Region = tuple[int | slice, ...] | np.ndarray

_MAXIMA = (P.cummax, P.scatter_max, P.reduce_window_max)
_MINIMA = (P.cummin, P.scatter_min, P.reduce_window_min)


class Source(NamedTuple):
    """A part of an operand: integers and whole axes, or a mask."""

    node: Node
    region: Region


def sources(entry: Entry) -> list[Source]:
    """The parts of the operands that an entry depends on. The entry must be computed."""
    step, kind = entry.step, entry.record.kind
    if kind is Kind.IDENTITY or step.primitive is reroute_p:
        found = [Source(step.operands[entry.node.position], entry.at)]
    elif kind is Kind.ENTRYWISE:
        found = [Source(x.node, x.at) for x in _picked(entry)]
    elif step.primitive is P.reshape:
        found = [_reshaped(entry)]
    elif kind is Kind.SPARSE and step.record.moves and (move := kernel(step)) is not None:
        found = _by_moving(entry, move)
    else:
        is_choice = kind is Kind.CHOICE and step.primitive not in (P.reduce_max, P.reduce_min)
        is_windowed = step.primitive in (P.conv_general_dilated, P.select_and_scatter_add)
        found = _by_transposing(entry) if kind is Kind.SPARSE or is_choice or is_windowed else []
        found = found or list(_by_labels(entry))
    return [source for source in found if is_numeric(source.node)]


def first(entry: Entry, source: Source, wanted: int) -> Entry | None:
    """The first entry of a source that has the wanted grade."""
    array, region = np.asarray(entry.execution[source.node]), source.region
    if isinstance(region, np.ndarray):
        hits = np.flatnonzero(region)
        hits = hits[grade(array.reshape(-1)[hits]) == wanted]
        return Entry(entry.execution, source.node, unravel(hits[0], array)) if hits.size else None
    found = grade(array[region]) == wanted
    if not found.any():
        return None
    free = iter(unravel(found.argmax(), found))
    at = tuple(next(free) if isinstance(i, slice) else i for i in region)
    return Entry(entry.execution, source.node, at)


def operands(entry: Entry) -> list[Entry]:
    """What an entrywise step met at this entry, and nothing for any other step."""
    if entry.record.kind is not Kind.ENTRYWISE:
        return []

    def met(node: Node) -> Entry:
        at = tuple(0 if n == 1 else i for i, n in zip(entry.at, node.shape, strict=False))
        return Entry(entry.execution, node, at)

    return [met(x) for x in entry.step.operands if is_numeric(x)]


def unravel(flat: Any, array: Any) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(flat, np.shape(array))))


def _picked(entry: Entry) -> list[Entry]:
    met = operands(entry)
    if entry.primitive is P.select_n:
        return met[1:] and [met[1 + min(max(int(met[0].value), 0), len(met) - 2)]]
    return [x for x in met if x.grade == entry.grade] if entry.record.picks else met


def _reshaped(entry: Entry) -> Source:
    x = entry.step.operands[0]
    order = entry.step.params["dimensions"] or range(len(x.shape))
    flat = np.ravel_multi_index(entry.at, entry.node.shape) if entry.at else 0
    at = np.unravel_index(flat, [x.shape[axis] for axis in order])
    return Source(x, tuple(int(at[i]) for i in np.argsort(order)))


def _by_moving(entry: Entry, move: Kernel) -> list[Source]:
    """Moves the entries' own numbers in their place. Start indices come last."""
    operands = entry.step.operands
    n = {P.dynamic_slice: 1, P.dynamic_update_slice: 2}.get(entry.step.primitive, len(operands))
    numbers = [n * np.arange(x.aval.size).reshape(x.shape) + i for i, x in enumerate(operands[:n])]
    moved = move(*numbers, *(entry.execution[x] for x in operands[n:]))
    flat, i = divmod(int(moved[entry.node.position][entry.at]), n)
    return [Source(operands[i], unravel(flat, numbers[i]))]


def _by_labels(entry: Entry) -> Iterator[Source]:
    """All that the labels of the step's axes allow. Without labels, anything may matter."""
    step = entry.step
    if step.record.axes is None:
        yield from (Source(x, (slice(None),) * len(x.shape)) for x in step.operands if x.is_array)
        return
    operands, results = step.labels
    index = dict(zip(results[entry.node.position], entry.at, strict=True)) | {None: slice(None)}
    for node, labels in zip(step.operands, operands, strict=True):
        yield Source(node, tuple(index.get(label, slice(None)) for label in labels))


def _by_transposing(entry: Entry) -> list[Source]:
    """The entries with a non-zero derivative, at operands that are all ones; if JAX has one."""
    step, dtype = entry.step, entry.node.aval.dtype
    is_moved_mask = dtype == np.bool_ and step.record.moves and step.record.kind is Kind.SPARSE
    if not entry.node.is_inexact and not is_moved_mask:
        return []
    floats = [x.aval.dtype == bool if is_moved_mask else x.is_inexact for x in step.operands]

    def reach(values: list[Any], seed: jax.Array) -> list[jax.Array]:
        def result(*moving: jax.Array) -> jax.Array:
            return bind(step, replaced(values, floats, moving))[entry.node.position]

        moving = list(compress(values, floats))
        if step.primitive in _MAXIMA + _MINIMA:
            # The derivative goes to the winner, which a NaN must be.
            winner = jnp.inf if step.primitive in _MAXIMA else -jnp.inf
            moving = [jnp.where(jnp.isnan(x), winner, x) for x in moving]
        elif step.record.kind is not Kind.CHOICE and step.primitive is not P.select_and_scatter_add:
            moving = [jnp.ones_like(x, seed.dtype if is_moved_mask else None) for x in moving]
        return [g != 0 for g in jax.vjp(result, *moving)[1](seed)]

    # Equal steps, such as those of a network's layers, share one compilation.
    types = (str(x.aval) for x in step.operands)
    key = "reach", step.primitive, entry.node.position, repr(step.params), *types
    seed = np.zeros(entry.node.shape, np.float32 if is_moved_mask else dtype)
    seed[entry.at] = 1
    try:
        compiled = entry.execution.cache.setdefault(key, jax.jit(reach))
        masks = compiled([entry.execution[x] for x in step.operands], seed)
    except (NotImplementedError, TypeError, ValueError):
        return []
    return list(map(Source, compress(step.operands, floats), map(np.asarray, masks)))
