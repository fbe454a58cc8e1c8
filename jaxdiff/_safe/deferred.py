"""Derivatives that only a rare input needs, at no cost to the others.

A `lax.cond` would not do. Under `vmap` it runs both branches, in reverse mode it fills the
residuals of the branch not taken, and its code cannot tell which derivative is being taken.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxdiff._core.compat import P
from jaxdiff._core.ir import Program, Step, all_steps, is_inexact, replaced
from jaxdiff._core.primitives import RECORDS, Kind, Linear, Record, entrywise, shapes
from jaxdiff._safe.cuts import is_perturbed, weights
from jaxdiff._safe.frame import RULES, Flow, Frame, Rule
from jaxdiff._safe.masks import ALL, NONE, Mask
from jaxdiff._sharding import broadcast_like

deferred_p = Primitive("jaxdiff_deferred")
deferred_p.multiple_results = True
handover_p = Primitive("jaxdiff_handover")


class Taken(NamedTuple):
    """The derivatives that are taken of a deferred function.

    Attributes:
        moved: For each, the positions of the operands that it perturbs.
        is_reverse: Whether any is in reverse mode.
        has_failed: Whether the function has raised an error under them, and is asked again.
    """

    moved: tuple[frozenset[int], ...] = ()
    is_reverse: bool = False
    has_failed: bool = False


Function = Callable[..., Sequence[Any]]


def deferred(
    fun: Function,
    avals: Sequence[Any],
    needed: Any,
    *operands: Any,
    live: bool = False,
    beyond_first: bool = False,
) -> list[Any]:
    """Returns `fun(taken, needed, *operands)` if any entry of `needed` is set, and else zeros.

    `fun` is traced once all transformations are known. It must give zeros itself where it is not
    needed, since one member of a batch runs it for all. It keeps no entry alive, so it may read
    only values that are live for another reason.

    Args:
        fun: The function. Positions in `taken` count from the first of `operands`.
        avals: The types of its results.
        needed: A boolean array.
        *operands: Arrays.
        live: Whether `fun` also takes, last, the live entries of each result as a boolean array.
        beyond_first: Whether a first derivative needs it only if that is differentiated again.
    """
    masks = [ad.zeros_like_aval(aval) == 0 for aval in avals] if live else []
    return deferred_p.bind(
        needed,
        *operands,
        *masks,
        fun=fun,
        avals=tuple(avals),
        taken=Taken(),
        arity=len(operands),
        masks=len(masks),
        beyond_first=beyond_first,
    )


def handover(x: Any, other: Any, where: Any, *, beyond_first: bool = False) -> Any:
    """Returns `x`, with the derivatives of `other` in `where`, which has its leading axes.

    Unlike a select it keeps both alive, so it changes no mask. With `beyond_first`, a first
    derivative that is not differentiated again stays that of `x`, and `other` compiles to nothing.
    """
    where = broadcast_like(where, jax.typeof(x), range(where.ndim))
    return handover_p.bind(x, other, where, beyond_first=beyond_first)


def _traced(fun: Function, taken: Taken, *args: Any) -> Any:
    def trace(taken: Taken) -> Any:
        return jax.make_jaxpr(functools.partial(fun, taken))(*args)

    try:
        jaxpr = trace(taken)
        # Forward mode through a `jax.custom_vjp` fails only when it is compiled.
        if all(step.primitive is not P.custom_lin for step in all_steps(Program.of(jaxpr))):
            return jaxpr
    except Exception:  # Each primitive that lacks a derivative fails in its own way.
        pass
    return trace(taken._replace(has_failed=True))


def _evaluate(*args: Any, fun: Function, avals: Sequence[Any], taken: Taken, **_: Any) -> list[Any]:
    zeros, needed = list(map(ad.zeros_like_aval, avals)), jnp.any(args[0])
    is_known = not isinstance(needed, jax.core.Tracer)
    if is_known and not needed:
        return zeros
    jaxpr = _traced(fun, taken, *args)
    kept = [node.scalar != 0 for node in Program.of(jaxpr).outputs]

    def run() -> list[Any]:
        return list(compress(jaxpr_as_fun(jaxpr)(*args), kept))

    if not any(kept):
        return zeros
    found = run() if is_known else lax.cond(needed, run, lambda: list(compress(zeros, kept)))
    return replaced(zeros, kept, found)


def _deferred_jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    fun, taken, n = params["fun"], params["taken"], len(primals)
    moving = [not isinstance(t, ad.Zero) and is_inexact(jax.typeof(t)) for t in tangents]

    def slopes(taken: Taken, *args: Any) -> Sequence[Any]:
        def moved(*xs: Any) -> Sequence[Any]:
            return fun(taken, *replaced(args[:n], moving, xs))

        return jax.jvp(moved, tuple(compress(args, moving)), args[n:])[1]

    needed = primals[0]
    if params["beyond_first"]:
        needed &= jnp.array([is_perturbed(x) for x in compress(primals, moving)]).any()
        params["beyond_first"] = False
    own = frozenset(compress(range(params["arity"]), moving[1:]))
    taken = taken._replace(moved=(*taken.moved, own)) if own else taken
    avals = tuple(aval.to_tangent_aval() for aval in params["avals"])
    changed = {"fun": slopes, "taken": taken, "avals": avals}
    return (
        deferred_p.bind(*primals, **params),
        deferred_p.bind(needed, *primals[1:], *compress(tangents, moving), **params | changed),
    )


def _deferred_transpose(cotangents: Sequence[Any], *args: Any, **params: Any) -> list[Any]:
    fun, linear = params["fun"], list(map(ad.is_undefined_primal, args))
    used = [not isinstance(ct, ad.Zero) for ct in cotangents]
    if not any(used):
        return [None] * len(args)
    known, avals = [not x for x in linear], [x.aval for x in compress(args, linear)]
    n = sum(known)

    def transposed(taken: Taken, *args: Any) -> Sequence[Any]:
        def mapped(*xs: Any) -> list[Any]:
            operands = replaced(replaced(linear, linear, xs), known, args)
            return list(compress(fun(taken, *operands), used))

        return jax.linear_transpose(mapped, *map(ad.zeros_like_aval, avals))(list(args[n:]))

    taken, avals_out = params["taken"]._replace(is_reverse=True), [x.to_ct_aval() for x in avals]
    changed = {"fun": transposed, "taken": taken, "avals": tuple(avals_out)}
    found = deferred_p.bind(*compress(args, known), *compress(cotangents, used), **params | changed)
    return replaced([None] * len(args), linear, found)


def _deferred_batch(axis: Any, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
    fun, avals = params["fun"], params["avals"]
    if all(d is None for d in dims):
        return deferred_p.bind(*args, **params), [None] * len(avals)
    vmap = functools.partial(jax.vmap, in_axes=tuple(dims), spmd_axis_name=axis.spmd_name)

    def mapped(taken: Taken, *args: Any) -> Sequence[Any]:
        return vmap(functools.partial(fun, taken))(*args)

    zeros = jax.make_jaxpr(vmap(lambda *_: list(map(ad.zeros_like_aval, avals))))(*args)
    changed = {"fun": mapped, "avals": tuple(zeros.out_avals)}
    return deferred_p.bind(*args, **params | changed), [0] * len(avals)


class _Deferred(Rule):
    def backward(self, frame: Frame, step: Step, results: Sequence[Mask]) -> Flow:
        if step.params["taken"].moved:  # Nothing else may read a tangent or a cotangent.
            return super().backward(frame, step, results)

        def run(operands: Sequence[Any]) -> list[Any]:
            args = list(map(frame.values.given.get, step.operands, operands))
            start = len(args) - step.params["masks"]
            for i, (node, mask) in enumerate(zip(step.operands[start:], results, strict=False)):
                if mask != ALL and node.shape == step.results[i].shape:
                    args[start + i] &= weights(mask, node.aval)
            return deferred_p.bind(*args, **step.params)

        return Flow([NONE] * len(step.operands), run=run)


def _handover_jvp(primals: Sequence[Any], tangents: Sequence[Any], beyond_first: bool) -> Any:
    (x, other, where), (own, others) = primals, map(ad.instantiate_zeros, tangents[:2])
    if beyond_first:
        where &= is_perturbed(x) | is_perturbed(other)
    return handover_p.bind(*primals, beyond_first=False), lax.select(where, others, own)


def _handover_batch(axis: Any, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
    if all(d is None for d in dims):
        return handover_p.bind(*args, **params), None
    moved = jax.vmap(lambda *xs: xs, tuple(dims), spmd_axis_name=axis.spmd_name)(*args)
    return handover_p.bind(*moved, **params), 0


def _unlabelled(eqn: JaxprEqn) -> Any:
    return tuple([[None] * len(s) for s in shapes(atoms)] for atoms in (eqn.invars, eqn.outvars))


RULES[deferred_p] = _Deferred()
# Its derivatives are linear in their last operands, which are the tangents or the cotangents.
RECORDS[deferred_p] = Record(Kind.BLOCK, _unlabelled, Linear.LAST)
deferred_p.def_impl(_evaluate)
deferred_p.def_abstract_eval(lambda *_, avals, **__: avals)
mlir.register_lowering(deferred_p, mlir.lower_fun(_evaluate))
ad.primitive_jvps[deferred_p] = _deferred_jvp
ad.primitive_transposes[deferred_p] = _deferred_transpose
batching.fancy_primitive_batchers[deferred_p] = _deferred_batch

RECORDS[handover_p] = Record(Kind.ENTRYWISE, entrywise, Linear.ALL)
handover_p.def_impl(lambda x, other, where, **_: x)
handover_p.def_abstract_eval(lambda x, other, where, **_: x)
mlir.register_lowering(handover_p, lambda context, x, other, where, **_: [x])
ad.primitive_jvps[handover_p] = _handover_jvp
batching.fancy_primitive_batchers[handover_p] = _handover_batch
