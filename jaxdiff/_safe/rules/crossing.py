"""How masks cross into and out of a loop or a branch, where only arrays can pass."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax.sharding import PartitionSpec

from jaxdiff._safe.masks import ALL, NONE, Dims, Mask
from jaxdiff._safe.program import Program
from jaxdiff._sharding import broadcast_like, vary_over

if TYPE_CHECKING:
    from jaxdiff._safe.frame import Frame

# What is known of a mask at trace time: that it has every entry or none, or else its axes.
Layout = bool | Dims


def layout_of(mask: Mask) -> Layout:
    return mask == ALL if mask.is_constant else mask.dims


def joined(*layouts: Layout) -> Layout:
    """A layout that can hold masks of all of these."""
    if all(layout is layouts[0] for layout in layouts):
        return layouts[0]
    return tuple(sorted({d for layout in layouts if isinstance(layout, tuple) for d in layout}))


def packed(mask: Mask, layout: Layout, aval: Any) -> Any:
    """The array that stands for a mask of a value of type `aval`, or `None` if it needs none."""
    if isinstance(layout, bool):
        return None
    mask = mask.any([d for d in mask.dims if d not in layout])
    spec = PartitionSpec(*(aval.sharding.spec[d] for d in layout))
    thin = aval.update(
        shape=[aval.shape[d] for d in layout], sharding=aval.sharding.update(spec=spec)
    )
    array = broadcast_like(mask.along(layout), thin, range(len(layout)))
    return vary_over(aval.manual_axis_type.varying, array)


def unpacked(array: Any, layout: Layout) -> Mask:
    if isinstance(layout, bool):
        return ALL if layout else NONE
    return Mask.of(array, layout)


def pack_all(masks: Sequence[Mask], layouts: Sequence[Layout], nodes: Sequence[Any]) -> list[Any]:
    return [packed(m, a, x.aval) for m, a, x in zip(masks, layouts, nodes, strict=True)]


def unpack_all(arrays: Sequence[Any], layouts: Sequence[Layout]) -> list[Mask]:
    return [unpacked(array, layout) for array, layout in zip(arrays, layouts, strict=True)]


class Parcel:
    """Masks on their way into a body. What a body derives from them must not outlive it."""

    def __init__(self, masks: Sequence[Mask], nodes: Sequence[Any]) -> None:
        self.layouts = list(map(layout_of, masks))
        self.arrays = pack_all(masks, self.layouts, nodes)

    def open(self) -> list[Mask]:
        return unpack_all(self.arrays, self.layouts)


class StackedParcel:
    """Masks of stacked values, on their way into a `scan` that takes one row at a time."""

    def __init__(self, masks: Sequence[Mask], nodes: Sequence[Any]) -> None:
        whole = Parcel(masks, nodes)
        changes = [isinstance(layout, tuple) and 0 in layout for layout in whole.layouts]
        self.layouts: list[Layout] = [
            a if isinstance(a, bool) else tuple(d - 1 for d in a if d) for a in whole.layouts
        ]
        self.rows = [array if c else None for array, c in zip(whole.arrays, changes, strict=True)]
        self._arrays = whole.arrays

    def open(self, row: Sequence[Any]) -> list[Mask]:
        arrays = [a if r is None else r for a, r in zip(self._arrays, row, strict=True)]
        return unpack_all(arrays, self.layouts)


def stacked(array: Any, layout: Layout) -> Mask:
    """The mask of a stacked value, from the packed masks of its rows."""
    return unpacked(array, layout if isinstance(layout, bool) else (0, *(d + 1 for d in layout)))


def input_layouts(
    frame: "Frame", body: Program, outputs: Sequence[Layout], wanted: Sequence[bool]
) -> list[Layout]:
    """The layouts of the live entries of a body's inputs, found without computing anything."""
    key = "layouts", tuple(outputs), tuple(wanted), frame.structural
    if key not in body.memo:

        def trace(*inputs: Any) -> None:
            arrays = pack_all([ALL] * len(outputs), outputs, body.outputs)
            inner = frame.enter(body, inputs)
            masks = inner.live_inputs(unpack_all(arrays, outputs), wanted, frame.structural)
            body.memo[key] = list(map(layout_of, masks))

        jax.make_jaxpr(trace)(*(node.aval for node in body.inputs))
    return body.memo[key]
