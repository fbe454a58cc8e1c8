"""Refuses the derivative of a guard whose formula has a limit that no series shows.

A numerator may vanish along with t for a reason upstream of both, as in `sin(3 x) / sin(x)` at π.
So may that of a true jump, as in `x / x.sum()`. The formula's values nearby tell them apart.
"""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdiff._core.ir import Node
from jaxdiff._safe.cuts import reroute
from jaxdiff._safe.limits.emit import Arrays, direction, placed, spread
from jaxdiff._safe.limits.motion import inputs, motion, upstream
from jaxdiff._safe.limits.repair import Repair
from jaxdiff._safe.limits.series import Names
from jaxdiff._safe.remainder import vanishing

# The points that are tried, as multiples of two directions.
_STEPS = (1.0, 0.0), (0.0, 1.0), (1.0, 1.0), (1.0, -1.0)


def doubted(repair: Repair, node: Node, names: Names | None, suspects: Collection[Node]) -> Node:
    """The node, with NaN derivatives at the point if it is smooth there and JAX's are not its own.

    Args:
        repair: The point.
        node: A guarded value.
        names: Its axes, if it is known which of its entries are at the point.
        suspects: The arrays that may vanish along with t.
    """
    forms, locus = repair.point.forms, repair.point.locus
    pivots = [x for x, _ in filter(None, (*locus.pivots, locus.partner))]
    own, shared = upstream(forms, pivots), upstream(forms, suspects)
    causes = [x for x in own if x in shared]
    # A product of matrices is run again only if the pivot itself goes into it.
    far = [
        x
        for x in own
        if x in repair.point.sources and x not in shared and forms.leads_to({x}, {*suspects})
    ]
    moved, fixed = inputs(
        forms, [node], [x for x in causes + far if x.aval.dtype.kind != "c"], not far
    )
    if not moved:
        return node
    formula = forms.builder.between([*moved, *fixed], [node])

    def refuse(arrays: Arrays, at: Any, kink: Any, y: Any, moves: Any, *values: Any) -> list[Any]:
        xs, others = values[: len(moved)], lax.stop_gradient(values[len(moved) :])
        at &= moves
        at = at.any() if names is None else placed(at, repair.names, names)
        at = spread(at, y)

        def near(*xs: Any) -> Any:
            return formula(*xs, *others)[0]

        def tests() -> list[Any]:
            return [
                at & found
                for found in _smoothness(near, lax.stop_gradient(tuple(xs)), arrays.dtype)
            ]

        sloped, curved = lax.cond(at.any(), tests, lambda: [at, at])
        change = sum((direction(x, 1) * (x - lax.stop_gradient(x))).sum() for x in xs)
        change = spread(change, y).astype(y.dtype)
        return [reroute(y, y + vanishing(change, 1, sloped) + vanishing(change, 2, curved))]

    return repair.emit(1, [node, motion(repair)[1], *moved, *fixed], refuse)[0]


def _smoothness(fun: Any, xs: Any, dtype: Any) -> tuple[Any, Any]:
    """Where `fun` is smooth nearby, but not with JAX's slope, or not with its curvature."""
    h = float(jnp.finfo(dtype).eps) ** 0.25
    tolerance = max(4 * h, 0.01)
    sizes = [h * jnp.where(x == 0, 1, abs(x)) for x in xs]
    first, second = ([s * direction(s, 2 * i + j) for i, s in enumerate(sizes)] for j in (1, 2))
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
