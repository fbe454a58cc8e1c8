"""How the names of axes pass through a step."""

import math
from collections.abc import Sequence
from typing import Any

from jaxdiff._core.compat import P
from jaxdiff._core.control import Inline
from jaxdiff._core.custom import Custom
from jaxdiff._core.ir import Node, Step, all_steps
from jaxdiff._core.primitives import Kind, Labels, entrywise
from jaxdiff._safe.limits.series import Names, named

View = tuple[Node, Names]


def is_entrywise(step: Step) -> bool:
    """A function with a rule of its own is so if all of its code is."""
    if not isinstance(step.control, Custom):
        return step.record.kind is Kind.ENTRYWISE
    if "is entrywise" not in step.memo:
        shape = step.results[0].shape if len(step.results) == 1 else None
        step.memo["is entrywise"] = (
            shape is not None
            and not step.eqn.effects
            and all(x.is_array and x.shape in ((), shape) for x in step.operands)
            and all(
                s.record.kind in (Kind.ENTRYWISE, Kind.IDENTITY)
                or isinstance(s.control, Inline | Custom)
                or not any(x.shape for x in s.operands)
                for s in all_steps(step.body)
            )
        )
    return step.memo["is entrywise"] and len(step.operands) == len(step.eqn.invars)


def only_renames(step: Step) -> bool:
    """Whether a step's result is the operand at its position, but for the layout of its axes."""
    if step.primitive is P.reshape:
        labels = step.labels[1][0]
        return all(
            n == 1 or d is not None for n, d in zip(step.results[0].shape, labels, strict=True)
        )
    if step.primitive is P.convert_element_type:
        old, new = step.operands[0], step.results[0]
        is_real_part = old.aval.dtype.kind == "c" != new.aval.dtype.kind
        return old.aval.dtype == new.aval.dtype or (
            old.is_inexact and new.is_inexact and not is_real_part
        )
    is_same = step.record.kind is Kind.IDENTITY and step.record.moves and not step.record.flat
    return is_same or step.primitive in (P.broadcast_in_dim, P.transpose, P.squeeze)


def labels_of(step: Step) -> tuple[Sequence[Labels], Sequence[Labels]] | None:
    if step.record.kind is Kind.IDENTITY:
        if not step.record.moves:
            return None
        own = [[(i << 8) + d for d in range(len(x.shape))] for i, x in enumerate(step.operands)]
        return own, own
    if step.record.axes is not None:
        return step.labels
    return entrywise(step.eqn) if is_entrywise(step) else None


def positions(node: Node, site: Sequence[int | None] = ()) -> Names:
    """The names of a node's axes, given those along which t varies."""
    given = site or [None] * len(node.shape)
    return tuple(
        None if n == 1 else name if name is not None and name < 0 else d
        for d, (n, name) in enumerate(zip(node.shape, given, strict=True))
    )


def backward(node: Node, names: Names) -> list[tuple[View, dict[int, int]]] | None:
    """For each operand of a node's step: its view, and the node's names for the axes they share.

    It is `None` if the step mixes entries along an axis on which t varies.
    """
    step = node.step
    labels = labels_of(step) if step else None
    if step is None or labels is None:
        return None
    by_label = dict(zip(labels[1][node.position], names, strict=True))
    pairs = zip(labels[1][node.position], names, strict=True)
    if any(label is None and name is not None and name < 0 for label, name in pairs):
        return None
    found = []
    for x, own in zip(step.operands, labels[0], strict=True):
        shared = [None if label is None else by_label.get(label) for label in own]
        view = positions(x, shared)
        renames = {
            a: b for a, b in zip(view, shared, strict=True) if a is not None and b is not None
        }
        found.append(((x, view), renames))
    return found


def operands(node: Node, names: Names) -> list[View]:
    return [view for view, _ in backward(node, names) or ()]


def forward(step: Step, i: int, names: Names) -> list[View] | None:
    """The views of a step's results, from that of operand `i`. `None` if it mixes them."""
    labels = labels_of(step)
    if labels is None:
        return None
    site = {label: name for label, name in zip(labels[0][i], names, strict=True) if (name or 0) < 0}
    results = list(zip(step.results, labels[1], strict=True))
    results = results[i : i + 1] if step.record.kind is Kind.IDENTITY else results
    if None in site or any(not site.keys() <= set(own) for _, own in results):
        return None
    return [(y, positions(y, [site.get(label) for label in own])) for y, own in results]


def lengths(x: View) -> list[Any]:
    """The lengths of the axes along which entries share one value of t."""
    return [n for n, name in zip(x[0].shape, x[1], strict=True) if name is not None and name >= 0]


def size_of(x: View) -> Any:
    return math.prod(lengths(x))


def matched(x: View, y: View) -> dict[int, int]:
    """The names in y of those axes of x, in order."""
    return dict(zip(*([d for d in named(z[1]) if d >= 0] for z in (x, y)), strict=True))


def whole(node: Node) -> View:
    """The view in which t varies along every axis."""
    long = [d for d, n in enumerate(node.shape) if n != 1]
    return node, tuple(-1 - long.index(d) if d in long else None for d in range(len(node.shape)))
