"""What the checks need to know about a value, worked out from the steps that made it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdiff._core.compat import P
from jaxdiff._core.ir import Step
from jaxdiff._core.primitives import Kind


class Value(NamedTuple):
    """An array, and what is known of it while tracing."""

    array: Any
    moving: bool = False  # It may depend on a differentiated argument.
    root: Any = None  # The array of which it holds the squares, or the largest of several.
    conjugate: Any = None  # The array of which it is the conjugate.


def described(step: Step, operands: Sequence[Value], array: Any) -> Value:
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
        return value._replace(root=x.array)
    if primitive is P.add and x.root is not None and y.root is not None:
        return value._replace(root=_larger(x.root, y.root))
    if primitive is P.conj:
        return value._replace(conjugate=x.array)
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
