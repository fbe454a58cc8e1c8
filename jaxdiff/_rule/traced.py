"""A function and its derivative rule, traced to jaxprs for one set of argument types."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxdiff._core.compat import held_weakly
from jaxdiff._core.ir import is_inexact, replaced
from jaxdiff._core.key import TraceCache

FlatFunction = Callable[..., Sequence[jax.Array]]


@held_weakly
@dataclasses.dataclass(frozen=True, eq=False)
class Derivative:
    """The two passes of a rule, for one choice of perturbed arguments."""

    name: str
    forward: ClosedJaxpr  # arguments -> (*results, *residuals)
    backward: ClosedJaxpr  # (*residuals, *cotangents of inexact results) -> argument cotangents
    num_residuals: int

    def __repr__(self) -> str:
        return self.name


@held_weakly
class TracedRule:
    """A flat function, its twin that carries the `jax.custom_vjp` rule, and their traces.

    The derivative is traced on demand, since a forward rule may call the function itself.
    """

    def __init__(
        self, name: str, fun: FlatFunction, with_vjp: FlatFunction, args: Sequence[Any]
    ) -> None:
        self.name = name
        self.with_vjp = with_vjp
        self._derivatives: TraceCache[Derivative] = TraceCache()
        self._batched: TraceCache[TracedRule] = TraceCache()
        self.primal = self._trace(fun, args, "The function")
        # The function, and the two passes of its rule, as their author wrote them.
        self.source: Any = None
        self.passes: tuple[Any, ...] = ()
        self.sees_zeros = False
        self.formula: FlatFunction | None = None  # The function as a textbook would write it.
        self.is_replaced = False  # Whether `safe` and a transpose take the formula instead.

    def __repr__(self) -> str:
        return self.name

    @functools.cached_property
    def compiled(self) -> FlatFunction:
        return jax.jit(jaxpr_as_fun(self.primal))

    def derivative(self, perturbed: tuple[bool, ...], args: Sequence[Any]) -> Derivative:
        return self._derivatives.get(perturbed, args, lambda: self._differentiate(perturbed, args))

    def like(self, fun: FlatFunction, with_vjp: FlatFunction, args: Sequence[Any]) -> "TracedRule":
        """A rule that is derived from this one, and has its name and its author."""
        rule = TracedRule(self.name, fun, with_vjp, args)
        rule.source, rule.passes, rule.sees_zeros = self.source, self.passes, self.sees_zeros
        return rule

    def batched(self, args: Sequence[Any], **vmap_options: Any) -> "TracedRule":
        def trace() -> TracedRule:
            fun = jax.vmap(jaxpr_as_fun(self.primal), **vmap_options)
            rule = self.like(fun, jax.vmap(self.with_vjp, **vmap_options), args)
            rule.formula = self.formula and jax.vmap(self.formula, **vmap_options)
            rule.is_replaced = self.is_replaced
            return rule

        return self._batched.get(tuple(vmap_options.items()), args, trace)

    def _differentiate(self, perturbed: tuple[bool, ...], args: Sequence[Any]) -> Derivative:
        backward_passes = []

        def forward(*args: jax.Array) -> list[jax.Array]:
            # Unperturbed arguments stay out, so an infinite slope in one never meets a zero.
            def of_perturbed(*moving: jax.Array) -> tuple[list[jax.Array], Sequence[jax.Array]]:
                outs = self.with_vjp(*replaced(args, perturbed, moving))
                return [out for out in outs if is_inexact(out)], outs

            moving = list(compress(args, perturbed))
            dtypes = [x.dtype for x in moving]
            inexact_outs, pullback, outs = jax.vjp(of_perturbed, *moving, has_aux=True)
            residuals, tree = jax.tree.flatten(pullback)
            n = len(residuals)

            def backward(*operands: jax.Array) -> list[jax.Array]:
                pullback = jax.tree.unflatten(tree, operands[:n])
                return list(map(_cast, pullback(list(operands[n:])), dtypes))

            operands = [*residuals, *inexact_outs]
            backward_passes.append(self._trace(backward, operands, "The backward rule of"))
            return [*outs, *residuals]

        jaxpr = self._trace(forward, args, "The forward rule of")
        num_residuals = len(jaxpr.out_avals) - len(self.primal.out_avals)
        return Derivative(self.name, jaxpr, backward_passes[0], num_residuals)

    def _trace(self, fun: FlatFunction, args: Sequence[Any], part: str) -> ClosedJaxpr:
        """A rule may run after the trace that it closes over has ended, so none is allowed."""
        message = (
            f"{part} `{self.name}` closes over a value that is being traced (by jit, grad, vmap or "
            f"a loop). Pass that value to `{self.name}` as an argument, hand it to the backward "
            "rule as a residual, and return its cotangent, or None if it needs none."
        )
        try:
            # The fresh lambda keeps the result out of JAX's caches.
            jaxpr = jax.make_jaxpr(lambda *args: fun(*args))(*args)
        except jax.errors.UnexpectedTracerError as error:
            raise TypeError(message) from error
        if any(isinstance(const, jax.core.Tracer) for const in jaxpr.consts):
            raise TypeError(message)
        return jaxpr


def _cast(cotangent: jax.Array, dtype: np.dtype) -> jax.Array:
    """JAX lets a backward rule return another float type than the argument has."""
    if not jnp.issubdtype(dtype, jnp.complexfloating):
        cotangent = cotangent.real
    return cotangent.astype(dtype)
