"""What stands for the terms that an expansion leaves out."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxdiff._core.primitives import RECORDS, Kind, Record, entrywise
from jaxdiff._rule.refusal import spoiled

vanishing_p = Primitive("jaxdiff_vanishing")


def vanishing(x: Any, order: int, where: Any) -> Any:
    """An unknown multiple of xᵒʳᵈᵉʳ, for an `x` that is zero in `where`.

    Its value and its lower derivatives are zero. From this order on they are NaN in `where`,
    unless a tangent leaves `x` at zero or the result goes unused.
    """
    return vanishing_p.bind(x, jnp.broadcast_to(where, x.shape), order=order)


def _vanishing(x: Any, where: Any, *, order: int) -> Any:
    """Order 0 is the linear map that order 1 has for its derivative."""
    zeros = lax.full_like(x, 0)
    return zeros if order else spoiled(zeros, where & (x != 0))


def _vanishing_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, order: int) -> Any:
    (x, where), tangent = primals, ad.instantiate_zeros(tangents[0])
    terms = [vanishing_p.bind(x, where, order=max(order - 1, 1)) * tangent] if order else []
    terms += [vanishing_p.bind(tangent, where, order=0)] if order < 2 else []
    moved = sum(terms[1:], terms[0])
    return vanishing_p.bind(x, where, order=order), moved


def _vanishing_transpose(cotangent: Any, x: Any, where: Any, *, order: int) -> list[Any]:
    is_zero = isinstance(cotangent, ad.Zero)
    return [None if is_zero else vanishing_p.bind(cotangent, where, order=order), None]


def _vanishing_batch(axis: Any, args: Sequence[Any], dims: Sequence[int | None], order: int) -> Any:
    if all(d is None for d in dims):
        return vanishing_p.bind(*args, order=order), None
    both = jax.vmap(lambda *xs: xs, tuple(dims), spmd_axis_name=axis.spmd_name)(*args)
    return vanishing_p.bind(*both, order=order), 0


RECORDS[vanishing_p] = Record(Kind.ENTRYWISE, entrywise, keeps_zero=True)
vanishing_p.def_impl(_vanishing)
vanishing_p.def_abstract_eval(lambda x, where, order: x)
mlir.register_lowering(vanishing_p, mlir.lower_fun(_vanishing, multiple_results=False))
ad.primitive_jvps[vanishing_p] = _vanishing_jvp
ad.primitive_transposes[vanishing_p] = _vanishing_transpose
batching.fancy_primitive_batchers[vanishing_p] = _vanishing_batch
