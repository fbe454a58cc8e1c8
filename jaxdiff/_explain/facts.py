"""What the checks need to know about a value, worked out from the steps that made it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdiff._core.compat import P
from jaxdiff._core.ir import Scope, Step
from jaxdiff._core.primitives import Kind
from jaxdiff._explain import names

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


def described(step: Step, scope: Scope, operands: Sequence[Value], array: Any) -> Value:
    """What follows about a step's result from what is known of its operands."""
    primitive = step.primitive
    value = Value(array, primitive is not P.stop_gradient and any(x.moving for x in operands))
    if not operands:
        return value
    x, y = operands[0], operands[-1]
    if _keeps_entries(step):
        root = x.root if primitive in (P.real, P.convert_element_type) else None
        return x._replace(array=array, root=root, conjugate=None)
    if squares(step, operands):
        return value._replace(magnitude=True, root=x.array)
    if primitive is P.add and x.root is not None and y.root is not None:
        return value._replace(magnitude=True, root=_larger(x.root, y.root))
    if primitive is P.abs or (primitive in (P.reduce_sum, P.reduce_max, P.sqrt) and x.magnitude):
        return value._replace(magnitude=True)
    if primitive is P.conj:
        return value._replace(conjugate=x.array)
    if primitive is P.not_ and x.point is not None:
        return value._replace(point=not x.point)
    if primitive in (P.and_, P.or_, P.reduce_and, P.reduce_or):
        points = [v.point for v in operands if v.point is not None]
        return value._replace(point=points[0] if len(set(points)) == 1 else None)
    if primitive in (P.eq, P.ne, P.lt, P.le, P.gt, P.ge) and value.moving:
        if not step.operands[0].is_inexact or names.is_own(step, scope):
            return value
        if primitive in (P.eq, P.ne):
            return value._replace(point=primitive is P.eq)
        for small, bound, below in (
            (x, y, primitive in (P.lt, P.le)),
            (y, x, primitive in (P.gt, P.ge)),
        ):
            if small.magnitude and bound.constant is not None and 0 <= bound.constant <= _NARROW:
                return value._replace(point=below)
    return value


def squares(step: Step, operands: Sequence[Value]) -> bool:
    """Whether a step squares its operand, also where the two factors came as two inputs."""
    if step.primitive is not P.mul and not step.is_inner_product:
        return step.squared is not None
    x, y = operands
    return x.array is y.array or x.conjugate is y.array or y.conjugate is x.array


def _keeps_entries(step: Step) -> bool:
    is_layout = step.record.moves and step.record.kind is Kind.BLOCK
    return is_layout or step.primitive in (P.reshape, P.convert_element_type, P.copy, P.real)


def _larger(x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.maximum(jnp.abs(x), jnp.abs(y))
