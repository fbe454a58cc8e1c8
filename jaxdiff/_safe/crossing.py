"""How masks cross into and out of a loop, a branch or a rule, where only arrays can pass."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax.sharding import PartitionSpec

from jaxdiff._core.ir import Node
from jaxdiff._safe.masks import ALL, NONE, Dims, Mask
from jaxdiff._sharding import broadcast_like, vary_over

# What is known of a mask at trace time: that it has every entry or none, or else its axes.
Span = bool | Dims


def span_of(mask: Mask) -> Span:
    return mask == ALL if mask.is_constant else mask.dims


def joined(*spans: Span) -> Span:
    """A span that can hold masks of all of these."""
    if all(span is spans[0] for span in spans):
        return spans[0]
    return tuple(sorted({d for span in spans if isinstance(span, tuple) for d in span}))


def pack(masks: Iterable[Mask], spans: Sequence[Span], nodes: Sequence[Node]) -> list[Any]:
    """The array that stands for each mask of a node, or `None` if it needs none."""

    def packed(mask: Mask, span: Span, node: Node) -> Any:
        if isinstance(span, bool):
            return None
        aval, mask = node.aval, mask.any([d for d in mask.dims if d not in span])
        sharding = aval.sharding.update(spec=PartitionSpec(*(aval.sharding.spec[d] for d in span)))
        thin = aval.update(shape=[aval.shape[d] for d in span], sharding=sharding)
        array = broadcast_like(mask.along(span), thin, range(len(span)))
        return vary_over(aval.manual_axis_type.varying, array)

    return list(map(packed, masks, spans, nodes))


def unpack(arrays: Sequence[Any], spans: Sequence[Span]) -> list[Mask]:
    pairs = zip(arrays, spans, strict=True)
    return [(ALL if s else NONE) if isinstance(s, bool) else Mask.of(x, s) for x, s in pairs]


def unpack_later(
    make: Callable[[], Sequence[Any]],
    spans: Sequence[Span],
    nodes: Sequence[Node],
    needs: Sequence[Mask] = (),
) -> list[Mask]:
    """As `unpack(make(), spans)`, but `make` runs only if one of the masks is used."""
    arrays = functools.cache(make)

    def later(i: int, span: Span, node: Node) -> Mask:
        if isinstance(span, bool):
            return ALL if span else NONE
        return Mask.later([node.shape[d] for d in span], lambda: arrays()[i], span, needs)

    return list(map(later, range(len(spans)), spans, nodes))


class Packed:
    """Masks on their way into a program. What it derives from them must not outlive it."""

    def __init__(self, masks: Sequence[Mask], nodes: Sequence[Node]) -> None:
        self.spans = list(map(span_of, masks))
        self.arrays = pack(masks, self.spans, nodes)

    def open(self) -> list[Mask]:
        return unpack(self.arrays, self.spans)


class PackedRows:
    """The same for a `scan`, which takes one row at a time of the nodes that are `stacked`."""

    def __init__(
        self, masks: Sequence[Mask], nodes: Sequence[Node], stacked: Sequence[bool]
    ) -> None:
        whole = Packed(masks, nodes)
        pairs = list(zip(whole.spans, stacked, strict=True))
        changes = [s and isinstance(span, tuple) and 0 in span for span, s in pairs]
        self._spans = [of_row(span) if s else span for span, s in pairs]
        self._arrays = whole.arrays
        self.rows = [array if c else None for array, c in zip(whole.arrays, changes, strict=True)]

    def open(self, row: Sequence[Any] | None) -> list[Mask]:
        pairs = zip(self._arrays, row or self.rows, strict=True)
        return unpack([array if own is None else own for array, own in pairs], self._spans)


def of_row(span: Span) -> Span:
    return span if isinstance(span, bool) else tuple(d - 1 for d in span if d)


def of_stack(span: Span) -> Span:
    return span if isinstance(span, bool) else (0, *(d + 1 for d in span))
