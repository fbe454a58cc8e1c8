"""The modes of differentiation, and how JAX is asked for each."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Arrays = Sequence[Any]
Function = Callable[..., list[Any]]

# Which operands or results of an equation something holds for.
Flags = tuple[bool, ...]


class Mode(enum.Enum):
    """What is done to a piece of code. The values are those of `Request.mode`."""

    NONE = "none"
    FORWARD = "forward"
    REVERSE = "reverse"
    HESSIAN = "forward-over-reverse"
    # What reverse mode does to the tangent code of a forward rule. No request has this mode.
    TRANSPOSE = "transpose"


def forward(fun: Function, primals: Arrays) -> Any:
    return jax.jvp(fun, primals, primals)


def reverse(fun: Function, primals: Arrays) -> Any:
    outputs, pullback = jax.vjp(fun, *primals)
    return outputs, pullback(outputs)


def transpose(fun: Function, primals: Arrays) -> Any:
    return jax.linear_transpose(fun, *primals)(fun(*primals))


def hessian(fun: Function, primals: Arrays, *, last: bool = False) -> Any:
    """Two rows and columns of `jax.hessian`: all its transformations, without its n² blocks.

    Args:
        fun: The function.
        primals: Its arguments.
        last: Whether no code follows `fun`, so that its cotangents are constants.
    """

    def rows(*primals: Any) -> Any:
        outputs, pullback = jax.vjp(fun, *primals)
        seeds = _pairs([jnp.ones_like(y) for y in outputs] if last else outputs)
        return jax.vmap(pullback, axis_size=2)(seeds)

    def column(tangents: list[jax.Array]) -> Any:
        return jax.jvp(rows, list(primals), tangents)

    return jax.vmap(column, out_axes=(None, 0))(_pairs(primals))


def _pairs(arrays: Arrays) -> list[jax.Array]:
    return [lax.broadcast(x, (2,)) for x in arrays]
