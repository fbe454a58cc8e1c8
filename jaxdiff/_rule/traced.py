"""A function and its derivative rule, traced to jaxprs for one set of argument types."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxdiff._core.compat import held_weakly, trace_context

T = TypeVar("T")
FlatFunction = Callable[..., Sequence[jax.Array]]


class TraceCache(Generic[T]):
    """The most recent traces of one function.

    JAX's own caches hold their values strongly. A traced rule refers back to its function, so
    there it would keep every closure that ever had a rule alive. This one dies with its owner.
    """

    _SIZE = 256

    def __init__(self) -> None:
        self._entries: dict[Hashable, T] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, args: Sequence[Any], trace: Callable[[], T]) -> T:
        """Returns `trace()`, cached on `key`, the types of `args` and JAX's settings."""
        key = key, tuple(map(jax.typeof, args)), trace_context()
        try:
            hash(key)
        except TypeError:
            return trace()
        value = self._entries.get(key)
        if value is None:
            value = trace()
        with self._lock:
            self._entries.pop(key, None)
            self._entries[key] = value
            if len(self._entries) > self._SIZE:
                del self._entries[next(iter(self._entries))]
        return value

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return TraceCache, ()  # A pickled owner starts afresh.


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
class Rule:
    """A flat function, its twin that carries the `jax.custom_vjp` rule, and their traces.

    The derivative is traced on demand, since a forward rule may call the function itself.
    """

    def __init__(
        self, name: str, fun: FlatFunction, with_vjp: FlatFunction, args: Sequence[Any]
    ) -> None:
        self.name = name
        self.with_vjp = with_vjp
        self._derivatives: TraceCache[Derivative] = TraceCache()
        self._batched: TraceCache[Rule] = TraceCache()
        self.primal = self._trace(fun, args, "The function")
        self.source: Any = None  # The function as its author wrote it.
        # For each leading axis of the results that `vmap` made, that axis in each argument.
        self.mapped_axes: list[tuple[int | None, ...]] = []

    def __repr__(self) -> str:
        return self.name

    @functools.cached_property
    def compiled(self) -> FlatFunction:
        return jax.jit(jaxpr_as_fun(self.primal))

    def derivative(self, perturbed: tuple[bool, ...], args: Sequence[Any]) -> Derivative:
        return self._derivatives.get(perturbed, args, lambda: self._differentiate(perturbed, args))

    def batched(self, args: Sequence[Any], **vmap_options: Any) -> "Rule":
        def trace() -> Rule:
            fun = jax.vmap(jaxpr_as_fun(self.primal), **vmap_options)
            rule = Rule(self.name, fun, jax.vmap(self.with_vjp, **vmap_options), args)
            rule.source = self.source
            outer = vmap_options["in_axes"]
            inner = (tuple(map(_shifted, axes, outer)) for axes in self.mapped_axes)
            rule.mapped_axes = [outer, *inner]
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


def replaced(values: Sequence[Any], chosen: Sequence[bool], new: Sequence[Any]) -> list[Any]:
    """Returns `values` with the chosen ones replaced, in order, by `new`."""
    rest = iter(new)
    return [next(rest) if c else x for x, c in zip(values, chosen, strict=True)]


def is_mutable(value: Any) -> bool:
    """Whether `value` holds data that can change without changing its hash."""
    by_identity = type(value).__hash__ is object.__hash__
    return by_identity and hasattr(value, "__dict__") and not callable(value)


def is_inexact(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.inexact)


def _shifted(axis: int | None, inserted: int | None) -> int | None:
    return axis if axis is None or inserted is None else axis + (axis >= inserted)


def _cast(cotangent: jax.Array, dtype: np.dtype) -> jax.Array:
    """JAX lets a backward rule return another float type than the argument has."""
    if not jnp.issubdtype(dtype, jnp.complexfloating):
        cotangent = cotangent.real
    return cotangent.astype(dtype)
