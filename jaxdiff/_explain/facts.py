"""What the probes need to know about a value, worked out from the equations that made it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxdiff._core.walk import Scope
from jaxdiff._explain import names
from jaxdiff._explain.frames import aval
from jaxdiff._explain.zeros import squared_operand
from jaxdiff._rule.traced import is_inexact

_RESHAPES = ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose", "copy")

# `abs(x) < c` stands for `x == 0` up to this c.
_NARROW = 1e-3


class Value(NamedTuple):
    """An array, and what is known of it while tracing."""

    array: Any
    moving: bool = False  # It may depend on a differentiated argument.
    magnitude: bool = False  # It is never negative.
    root: Any = None  # The array of which it holds the squares, or the largest of several.
    conjugate: Any = None  # The array of which it is the conjugate.
    point: bool | None = None  # What this condition is at a single point, and nowhere near.
    constant: float | None = None


def described(eqn: core.JaxprEqn, scope: Scope, operands: Sequence[Value], array: Any) -> Value:
    """What follows about an equation's result from what is known of its operands."""
    name = eqn.primitive.name
    value = Value(array, name != "stop_gradient" and any(x.moving for x in operands))
    if not operands:
        return value
    x, y = operands[0], operands[-1]
    if name in _RESHAPES or name == "real":
        root = x.root if name in ("real", "convert_element_type") else None
        return x._replace(array=array, root=root, conjugate=None)
    if squares(eqn, operands):
        return value._replace(magnitude=True, root=x.array)
    if name == "add" and x.root is not None and y.root is not None:
        return value._replace(magnitude=True, root=_larger(x.root, y.root))
    if name == "abs" or (name in ("reduce_sum", "reduce_max", "sqrt") and x.magnitude):
        return value._replace(magnitude=True)
    if name == "conj":
        return value._replace(conjugate=x.array)
    if name == "not" and x.point is not None:
        return value._replace(point=not x.point)
    if name in ("and", "or", "reduce_and", "reduce_or"):
        points = [v.point for v in operands if v.point is not None]
        return value._replace(point=points[0] if len(set(points)) == 1 else None)
    if name in ("eq", "ne", "lt", "le", "gt", "ge") and value.moving:
        if not is_inexact(eqn.invars[0].aval) or names.is_own(eqn, scope):
            return value
        if name in ("eq", "ne"):
            return value._replace(point=name == "eq")
        for small, bound, below in ((x, y, name[0] == "l"), (y, x, name[0] == "g")):
            if small.magnitude and bound.constant is not None and 0 <= bound.constant <= _NARROW:
                return value._replace(point=below)
    return value


def squares(eqn: core.JaxprEqn, operands: Sequence[Value]) -> bool:
    if eqn.primitive.name not in ("mul", "dot_general"):
        return squared_operand(eqn)
    x, y = operands[:2]
    if eqn.primitive.name == "dot_general":
        (summed, _), (shared, _) = eqn.params["dimension_numbers"]
        if len(summed) + len(shared) < aval(eqn.invars[0]).ndim:
            return False
    return x.array is y.array or x.conjugate is y.array or y.conjugate is x.array


def _larger(x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.maximum(jnp.abs(x), jnp.abs(y))
