"""Checks the arguments of a decomposition, and brings it one matrix at a time."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxdiff._inputs import as_array, inexact_dtype, static_integer, working_dtype

T = TypeVar("T")


def as_matrix(op: str, a: Any, name: str = "a") -> jax.Array:
    a = as_array(f"linalg.{op}", name, a)
    if a.ndim < 2:
        raise ValueError(
            f"linalg.{op}: `{name}` has shape {a.shape}, but must be a matrix or a batch of them, "
            f"(..., m, n). Reshape it, as in `{name}.reshape(-1, 1)` for one column."
        )
    return a


def as_square(op: str, a: Any, instead: str) -> jax.Array:
    a = as_matrix(op, a)
    if a.shape[-2] != a.shape[-1]:
        raise ValueError(
            f"linalg.{op}: `a` has shape {a.shape}, but must be square and Hermitian, (..., n, n). "
            f"Put batch axes first. For a rectangular matrix, use `{instead}`."
        )
    return a


def as_rank(op: str, k: Any, shape: tuple[int, ...]) -> int:
    rank, limit = static_integer(k), min(shape[-2:])
    if rank is None:
        raise TypeError(
            f"linalg.{op}: `k` must be an integer, got {k!r}. It sets a shape, so pass a Python "
            "int, and make it static under jit."
        )
    if not 1 <= rank <= limit:
        fix = f"Choose it from 1 to {limit}, or pad `a` with zeros."
        raise ValueError(
            f"linalg.{op}: `k` is {rank}, but must be at least 1 and at most the shorter side of "
            f"`a`, whose shape is {shape}. {fix if limit else 'An empty matrix has no such rank.'}"
        )
    return rank


def each_matrix(fun: Callable[..., T], *matrices: jax.Array) -> T:
    """Maps `fun` over the batch axes, in at least single precision."""
    dtype = inexact_dtype(matrices[0].dtype)
    working = working_dtype(dtype)
    for _ in matrices[0].shape[:-2]:
        fun = jax.vmap(fun)
    results = fun(*(a.astype(working) for a in matrices))
    if dtype == working:
        return results
    return jax.tree.map(lambda x: x if jnp.iscomplexobj(x) else x.astype(dtype), results)
