"""How an entry is cut out of a derivative while its value stays.

These are primitives because `scan` drops a `jax.custom_jvp` rule at second order before JAX 0.12.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxdiff._core.ir import Step, context_of
from jaxdiff._core.primitives import OPAQUE, RECORDS, Kind, Linear, Record, entrywise
from jaxdiff._safe.masks import ALL, Dims, Mask
from jaxdiff._sharding import broadcast_like

reroute_p = Primitive("jaxdiff_reroute")
perturbed_p = Primitive("jaxdiff_perturbed")


def reroute(value: Any, carrier: Any) -> Any:
    """Returns `value`, with the derivatives of `carrier`, whose own value compiles to nothing.

    So the repaired program computes just what the original does, and XLA merges it with the pass
    that found the masks.
    """
    return reroute_p.bind(value, carrier)


def cut(x: Any, mask: Mask) -> Any:
    """Returns `x`, with zero derivatives outside `mask`. They are never symbolic zeros."""
    return x if mask == ALL else _cut(x, mask.along(mask.dims), mask.dims)


# JAX differentiates a `jit` once, however often it is called.
@functools.partial(jax.jit, static_argnums=2, inline=True)
def _cut(x: Any, mask: Any, dims: Dims) -> Any:
    return reroute(x, _filled(x, mask, dims, 0))


@functools.partial(jax.jit, static_argnums=(2, 3), inline=True)
def _filled(x: Any, mask: Any, dims: Dims, fill: float) -> Any:
    return lax.select(broadcast_like(mask, jax.typeof(x), dims), x, lax.full_like(x, fill))


def filled(x: Any, mask: Mask, fill: float) -> Any:
    """Returns `x` in `mask`, and `fill` elsewhere."""
    if mask.is_constant:
        return x if mask == ALL else lax.full_like(x, fill)
    return _filled(x, mask.along(mask.dims), mask.dims, fill)


def with_stand_ins(
    step: Step, operands: Sequence[Any], masks: Sequence[Mask], fill: float, is_tangent: bool
) -> list[Any]:
    """Evaluates a step, but differentiates it with `fill` outside its leading operands' masks.

    The derivative in one operand multiplies by the others, and a zero cotangent would not cancel a
    NaN there.
    """
    arrays = [None if mask == ALL else mask.along(mask.dims) for mask in masks]
    how = step.primitive, tuple(step.params.items()), tuple(m.dims for m in masks), fill, is_tangent
    with context_of(step):
        return [_with_stand_ins(list(operands), arrays, *how)]


@functools.partial(jax.jit, static_argnums=range(2, 7), inline=True)
def _with_stand_ins(
    operands: list[Any],
    masks: list[Any],
    primitive: Primitive,
    params: Any,
    dims: Sequence[Dims],
    fill: float,
    is_tangent: bool,
) -> Any:
    triples = zip(operands, masks, dims, strict=False)
    stand_ins = [x if mask is None else _filled(x, mask, d, fill) for x, mask, d in triples]
    value = primitive.bind(
        *(operands if is_tangent else lax.stop_gradient(operands)), **dict(params)
    )
    return reroute(value, primitive.bind(*stand_ins, *operands[len(masks) :], **dict(params)))


def weights(mask: Mask, aval: Any) -> Any:
    """An array of type `aval` that holds 1 in `mask` and 0 elsewhere."""
    return filled(lax.full_like(ad.zeros_like_aval(aval), 1), mask, 0)


def nonzero(x: Any) -> Any:
    is_boolean = jax.typeof(x).dtype == bool and hasattr(x, "shape")
    return x if is_boolean else lax.ne(x, lax.full_like(x, 0, shape=()))


def is_perturbed(x: Any) -> Any:
    """False, until a transformation differentiates with respect to `x`.

    Under `jit`, data and parameters look alike when `safe` runs. XLA folds the answer.
    """
    return perturbed_p.bind(x)


def _reroute_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    return reroute(*primals), tangents[1]


def _reroute_batch(axis: Any, args: Sequence[Any], dims: Sequence[int | None]) -> tuple[Any, Any]:
    if all(d is None for d in dims):
        return reroute(*args), None
    dim = next(d for d in dims if d is not None)
    if dims[0] == dims[1]:
        return reroute(*args), dim
    pair = jax.vmap(lambda *xs: xs, tuple(dims), dim, spmd_axis_name=axis.spmd_name)(*args)
    return reroute(*pair), dim


RECORDS[reroute_p] = Record(Kind.ENTRYWISE, entrywise, Linear.ALL, moves=True, picks=True)
reroute_p.def_impl(lambda value, carrier: value)
reroute_p.def_abstract_eval(lambda value, carrier: value)
mlir.register_lowering(reroute_p, lambda context, value, carrier: [value])
ad.primitive_jvps[reroute_p] = _reroute_jvp
ad.primitive_transposes[reroute_p] = lambda cotangent, value, carrier: [None, cotangent]
batching.fancy_primitive_batchers[reroute_p] = _reroute_batch

RECORDS[perturbed_p] = OPAQUE
perturbed_p.def_impl(lambda x: np.False_)
perturbed_p.def_abstract_eval(lambda x: jax.typeof(np.False_))
mlir.register_lowering(perturbed_p, mlir.lower_fun(lambda x: np.False_, multiple_results=False))
ad.primitive_jvps[perturbed_p] = lambda primals, tangents: (
    is_perturbed(*primals) if isinstance(tangents[0], ad.Zero) else np.True_,
    ad.Zero(jax.typeof(np.False_).to_tangent_aval()),
)
batching.fancy_primitive_batchers[perturbed_p] = lambda _, args, dims: (is_perturbed(*args), None)
