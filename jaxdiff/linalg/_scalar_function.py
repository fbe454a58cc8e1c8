"""Traces the function of `matrix_function`, so that what it closes over becomes an argument."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr

from jaxdiff._core.compat import P, open_jaxpr, without_consts
from jaxdiff._core.ir import Program, all_steps
from jaxdiff._inputs import as_array

_OP = "linalg.matrix_function"
# A length that no array inside the function is likely to have.
_PROBE = 7919
_REORDERING = {P.sort, P.rev, P.cumsum, P.cumprod, P.cummax, P.cummin, P.cumlogsumexp}


@dataclasses.dataclass(frozen=True, eq=False)
class ScalarFunction:
    """A function of one real number. The constants of its jaxpr are the `params` of a call."""

    jaxpr: Jaxpr

    def __call__(self, params: list[Any], x: jax.Array) -> jax.Array:
        """Applies it to each entry of `x`."""
        apply = jax.vmap(lambda x: jax.core.eval_jaxpr(self.jaxpr, params, x)[0])
        return apply(x.ravel()).reshape(x.shape)


def trace_scalar(fun: Callable[..., Any], x: jax.Array) -> tuple[ScalarFunction, list[Any]]:
    """Traces `fun` at scalars like `x`. Its results get the precision of `x`."""
    if not callable(fun):
        raise TypeError(
            f"{_OP}: `fun` must be a function, got {type(fun).__name__}. "
            "Call matrix_function(a, fun), as in matrix_function(a, jnp.exp)."
        )
    _require_entrywise(fun, x)

    def checked(x: jax.Array) -> jax.Array:
        y = as_array(_OP, "fun(w)", fun(x))
        if y.size != 1:
            raise ValueError(
                f"{_OP}: `fun` must map one eigenvalue to one number, but returns shape {y.shape}. "
                "For a batch of functions, apply `jax.vmap` to the whole call."
            )
        dtype = np.result_type(x.dtype, np.complex64) if jnp.iscomplexobj(y) else x.dtype
        return y.reshape(()).astype(dtype)

    jaxpr, params = open_jaxpr(jax.make_jaxpr(checked)(x))
    return ScalarFunction(without_consts(jaxpr)), list(params)


def _require_entrywise(fun: Callable[..., Any], x: jax.Array) -> None:
    """On a scalar, `w / w.sum()` would quietly be 1. On a vector it shows itself."""
    try:
        jaxpr = jax.make_jaxpr(lambda x: fun(jnp.broadcast_to(x, (_PROBE,))))(x)
    except (TypeError, ValueError):  # It takes only scalars, or its own trace will say why not.
        return
    for step in all_steps(Program.of(jaxpr)):
        reads, writes = (
            any(x.is_array and _PROBE in x.shape for x in nodes)
            for nodes in (step.operands, step.results)
        )
        if reads and step.results and (not writes or step.primitive in _REORDERING):
            raise ValueError(
                f"{_OP}: `fun` must act on each eigenvalue alone, but it combines them in "
                f"`{step.primitive}`. Compute what they share outside it, or normalise the result "
                "by its trace."
            )
