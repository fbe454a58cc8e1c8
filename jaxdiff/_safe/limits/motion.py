"""What lies shortly before a singular point, and whether that can move it."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdiff._core.ir import Node, Step
from jaxdiff._core.primitives import Kind
from jaxdiff._safe.limits.emit import Arrays, direction, laid, spread
from jaxdiff._safe.limits.forms import Forms
from jaxdiff._safe.limits.repair import Repair
from jaxdiff._safe.sequels import is_end

_REACH = 14  # How many steps upstream a common cause is looked for.
_MOST_STEPS = 2000


def motion(repair: Repair) -> list[Node]:
    """A generic linear function of each entry's way from the point, and whether that can change.

    On the diagonal of a matrix of pairs it cannot. Reverse mode would not see that by itself, since
    NaN never cancels.
    """
    forms, locus = repair.point.forms, repair.point.locus
    views = [*locus.pivots, *filter(None, [locus.partner])]
    pivots = [x for x, _ in views]
    before = upstream(forms, pivots)

    def is_first(x: Node) -> bool:
        varying = filter(forms.builder.varies, x.step.operands) if x.step else ()
        return x.step is None or not _is_cheap(x.step) or not all(z in before for z in varying)

    moved, fixed = inputs(forms, pivots, list(filter(is_first, before)))
    moved, fixed = (moved, fixed) if moved else ([x for x in pivots if x in before], pivots)
    fixed = [x for x in fixed if x not in moved]
    pivots_at = forms.builder.between([*moved, *fixed], pivots)

    def change(xs: Sequence[Any]) -> Any:
        terms = []
        for i, (x, (_, names)) in enumerate(zip(xs, views, strict=True)):
            x = x.real + x.imag * 0.618 if jnp.iscomplexobj(x) else x
            shared = [d for d, name in enumerate(names) if name is not None and name >= 0]
            own = tuple(None if d in shared else name for d, name in enumerate(names))
            weight = direction(x, i) if locus.unit == 2 else (1, -locus.scale)[i]
            terms.append(laid((x * weight).sum(shared, keepdims=True), own, repair.names))
        return sum(terms[1:], terms[0])

    def find(arrays: Arrays, at: Any, kink: Any, *values: Any) -> list[Any]:
        n, m = len(moved), len(moved) + len(fixed)
        xs, others = lax.stop_gradient((values[:n], values[n:m]))
        tangents = tuple(direction(x, i) for i, x in enumerate(xs))
        speed = jax.jvp(lambda *xs: change(pivots_at(*xs, *others)), xs, tangents)[1]
        found = change(values[m:]), locus.is_total | (speed != 0)
        return [spread(x, at) for x in found]

    return repair.emit(1, [*moved, *fixed, *pivots], find)


def _is_cheap(step: Step) -> bool:
    is_large = step.record.kind is Kind.PRODUCT and all(len(x.shape) > 1 for x in step.operands)
    return not is_end(step) and (not is_large or step.is_inner_product)


def upstream(forms: Forms, nodes: Collection[Node]) -> dict[Node, None]:
    """Those of the nodes that vary, and the values shortly before them."""
    found = level = dict.fromkeys(filter(forms.builder.varies, nodes))
    for _ in range(_REACH):
        steps = (x.step for x in level if x.step and _is_cheap(x.step))
        level = {x: None for step in steps for x in step.operands if forms.builder.varies(x)}
        found = found | level
    return found


def inputs(
    forms: Forms, outputs: list[Node], causes: list[Node], cheap: bool = True
) -> tuple[list[Node], list[Node]]:
    """The latest causes that lead to some outputs, and all else that those are made from."""
    builder, moved, fixed, pending = forms.builder, [], [], list(outputs)
    first = min(map(builder.rank, causes), default=0)
    for node in pending:
        if node in causes:
            moved.append(node)
        elif (
            node.step is None
            or builder.rank(node) < first
            or is_end(node.step)
            or (cheap and not _is_cheap(node.step))
        ):
            fixed.append(node)
        else:
            pending += [x for x in dict.fromkeys(node.step.operands) if x not in pending]
        if len(pending) > _MOST_STEPS:
            return [], []
    return moved, fixed
