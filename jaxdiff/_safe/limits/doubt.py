"""Refuses the derivative of a guard whose formula has a limit that no series shows.

A numerator may vanish along with t for a reason upstream of both, as in `sin(3 x) / sin(x)` at π.
So may that of a true jump, as in `x / x.sum()`. The formula's values nearby tell them apart.
"""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdiff._core.ir import Node, Step
from jaxdiff._core.primitives import Kind
from jaxdiff._safe.cuts import reroute
from jaxdiff._safe.limits.axes import View
from jaxdiff._safe.limits.emit import Arrays, placed
from jaxdiff._safe.limits.forms import Forms
from jaxdiff._safe.limits.repair import Repair
from jaxdiff._safe.remainder import vanishing

_REACH = 10  # How many steps upstream a common cause is looked for.
_MOST_STEPS = 300
# The points that are tried, as multiples of two directions.
_STEPS = (1.0, 0.0), (0.0, 1.0), (1.0, 1.0), (1.0, -1.0)


def doubted(repair: Repair, view: View, suspects: Collection[Node]) -> Node:
    """The view, with NaN derivatives at the point if it is smooth there and JAX's are not its own.

    Args:
        repair: The point.
        view: A guarded value.
        suspects: The arrays that may vanish along with t.
    """
    (node, names), forms, locus = view, repair.point.forms, repair.point.locus
    pivots = [x for x, _ in filter(None, (*locus.pivots, locus.partner))]
    own, shared = _upstream(forms, pivots), _upstream(forms, suspects)
    causes = [x for x in own if x in shared and x.aval.dtype.kind != "c"]
    moved, fixed = _inputs(forms, [node], causes)
    if not moved:
        return node
    formula = forms.builder.between([*moved, *fixed], [node])

    def refuse(arrays: Arrays, at: Any, kink: Any, y: Any, *values: Any) -> list[Any]:
        xs, others = values[: len(moved)], lax.stop_gradient(values[len(moved) :])
        at = jnp.broadcast_to(placed(at, repair.names, names), y.shape)

        def near(*xs: Any) -> Any:
            return formula(*xs, *others)[0]

        def tests() -> list[Any]:
            return [
                at & found
                for found in _smoothness(near, lax.stop_gradient(tuple(xs)), arrays.dtype)
            ]

        sloped, curved = lax.cond(at.any(), tests, lambda: [at, at])
        change = sum((_direction(x, 1) * (x - lax.stop_gradient(x))).sum() for x in xs)
        change = jnp.broadcast_to(change, y.shape).astype(y.dtype)
        return [reroute(y, y + vanishing(change, 1, sloped) + vanishing(change, 2, curved))]

    return repair.emit(1, [node, *moved, *fixed], refuse)[0]


def _smoothness(fun: Any, xs: Any, dtype: Any) -> tuple[Any, Any]:
    """Where `fun` is smooth nearby, but not with JAX's slope, or not with its curvature."""
    h = float(jnp.finfo(dtype).eps) ** 0.25
    tolerance = max(4 * h, 0.01)
    sizes = [h * jnp.where(x == 0, 1, abs(x)) for x in xs]
    first, second = ([s * _direction(s, 2 * i + j) for i, s in enumerate(sizes)] for j in (1, 2))
    (y, slope), (_, curvature) = jax.jvp(
        lambda *xs: jax.jvp(fun, xs, tuple(second)), xs, tuple(second)
    )

    def tried(step: Any) -> Any:
        triples = zip(xs, first, second, strict=True)
        return fun(*((x + step[0] * u + step[1] * v).astype(x.dtype) for x, u, v in triples))

    a, b, plus, minus = lax.map(tried, jnp.array(_STEPS, dtype)) - y
    noise, bend = 16 * h**3 * abs(y), plus + minus - 2 * a
    bound = tolerance * (abs(a) + abs(b))
    is_linear = (abs(plus - a - b) <= bound) & (abs(minus - a + b) <= bound)
    is_quadratic = abs(bend - 2 * b) <= 2 * bound
    is_sloped = is_linear & (abs(b - slope) > 2 * bound + noise)
    is_bent = abs(bend - curvature) > abs(bend) / 4 + 8 * h * h * abs(b) + noise
    return is_sloped, is_bent & (is_linear | is_quadratic)


def _direction(like: Any, seed: int) -> Any:
    """Entries of either sign, with no pattern."""
    count = lax.iota("float32", like.size).reshape(like.shape)
    wave = jnp.sin(2.399963 * (count + 1) * (1 + seed * 0.371) + seed)
    return (wave + jnp.sign(wave) / 2).astype(like.dtype)


def _is_cheap(step: Step) -> bool:
    is_large = step.record.kind is Kind.PRODUCT and all(len(x.shape) > 1 for x in step.operands)
    return not step.eqn.effects and (not is_large or step.is_inner_product)


def _upstream(forms: Forms, nodes: Collection[Node]) -> dict[Node, None]:
    found = level = dict.fromkeys(filter(forms.builder.varies, nodes))
    for _ in range(_REACH):
        steps = (x.step for x in level if x.step and _is_cheap(x.step))
        level = {x: None for step in steps for x in step.operands if forms.builder.varies(x)}
        found = found | level
    return found


def _inputs(forms: Forms, outputs: list[Node], causes: list[Node]) -> tuple[list[Node], list[Node]]:
    """The latest causes that lead to some outputs, and all else that those are made from."""
    builder, moved, fixed, pending = forms.builder, [], [], list(outputs)
    first = min(map(builder.rank, causes), default=0)
    for node in pending:
        if node in causes:
            moved.append(node)
        elif node.step is None or builder.rank(node) < first or not _is_cheap(node.step):
            fixed.append(node)
        else:
            pending += [x for x in dict.fromkeys(node.step.operands) if x not in pending]
        if len(pending) > _MOST_STEPS:
            return [], []
    return moved, fixed
