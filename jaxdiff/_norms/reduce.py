"""Reductions over several arrays at once, taken as one vector. None is differentiated here."""

import functools
import operator
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp

from jaxdiff import _one_pass

# The axes of a single array, which the result keeps with length 1; or None for every entry of
# every array, which gives a scalar.
Axes = tuple[int, ...] | None


def total(xs: Iterable[jax.Array], axes: Axes) -> jax.Array:
    return functools.reduce(operator.add, [x.sum(axes, keepdims=axes is not None) for x in xs])


def maximum(xs: Iterable[jax.Array], axes: Axes) -> jax.Array:
    """The largest of non-negative entries. XLA's CPU kernel may skip a NaN: see `peak`."""
    maxima = [x.max(axes, keepdims=axes is not None, initial=0) for x in xs]
    return functools.reduce(jnp.maximum, maxima)


def peak(xs: Sequence[jax.Array], axes: Axes) -> tuple[jax.Array, jax.Array]:
    """The largest of non-negative entries and how often it occurs; NaN if any entry is NaN."""
    top, ties = functools.reduce(_merge, (_peak(x, axes) for x in xs))
    return top, ties


def _peak(x: jax.Array, axes: Axes) -> Sequence[jax.Array]:
    if _one_pass.suits(x, own := tuple(range(x.ndim)) if axes is None else axes):
        found = _one_pass.reduced([x, jnp.ones_like(x)], [0, 0], _merge, len(own), fold=8)
        return [a.reshape(()) for a in found] if axes is None else found
    top = maximum([x], axes)
    ties = total([jnp.where(x == top, 1, jnp.minimum(x, 0))], axes)
    return jnp.where(jnp.isnan(ties), ties, top), ties


def _merge(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> Sequence[jax.Array]:
    top = jnp.maximum(a[0], b[0])
    nan = jnp.minimum(top, 0)
    return top, jnp.where(a[0] == top, a[1], nan) + jnp.where(b[0] == top, b[1], 0)
