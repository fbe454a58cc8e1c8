"""Traces the function of `matrix_function`, so that what it closes over becomes an argument."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal

from jaxdiff._core.compat import open_jaxpr, without_consts
from jaxdiff._core.ir import Program, all_steps
from jaxdiff._inputs import as_array

_OP = "linalg.matrix_function"
# A length that no array inside the function is likely to have.
_PROBE = 7919
_REORDERING = {"sort", "rev", "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"}


@dataclasses.dataclass(frozen=True, eq=False)
class ScalarFunction:
    """A function of one real number. The constants of its jaxpr are the `params` of a call."""

    jaxpr: Jaxpr

    def __call__(self, params: list[Any], x: jax.Array) -> jax.Array:
        """Applies it to each entry of `x`."""
        apply = jax.vmap(lambda x: jax.core.eval_jaxpr(self.jaxpr, params, x)[0])
        return apply(x.ravel()).reshape(x.shape)

    def key(self) -> Hashable:
        """Equal for two traces only if they are the same function of `params` and `x`."""
        jaxpr = self.jaxpr
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        results = [var for eqn in jaxpr.eqns for var in eqn.outvars]
        numbers = {var: i for i, var in enumerate(inputs + results)}

        def name(x: Any) -> Hashable:
            return x.aval, np.asarray(x.val).tobytes() if isinstance(x, Literal) else numbers[x]

        steps = [(e.primitive, e.ctx, *e.params.items(), *map(name, e.invars)) for e in jaxpr.eqns]
        return *map(name, inputs), *steps, *map(name, jaxpr.outvars)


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
    if True:
        for eqn in (step.eqn for step in all_steps(Program.of(jaxpr))):
            reads, writes = (
                any(_PROBE in getattr(atom.aval, "shape", ()) for atom in atoms)
                for atoms in (eqn.invars, eqn.outvars)
            )
            name = eqn.primitive.name
            if reads and eqn.outvars and (not writes or name in _REORDERING):
                raise ValueError(
                    f"{_OP}: `fun` must act on each eigenvalue alone, but it combines them in "
                    f"`{name}`. Compute what they share outside it, or normalise the result by "
                    "its trace."
                )
