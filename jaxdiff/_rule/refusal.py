"""Primitives that turn into NaN just those derivatives that a rule would get wrong.

At a singular point a rule leaves out a term that it cannot know. It does not see the loss, but it
sees the tangent or the cotangent, and they tell whether that term counts. Such a test is not
linear, so each primitive names its own derivative and transpose. Neither changes a value.
"""

import enum
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from jaxdiff._core.primitives import RECORDS, Kind, Record, shapes

T = TypeVar("T")
InAxes = tuple[tuple[int | None, ...], ...]  # For each `vmap`, innermost first.


def spoiled(x: jax.Array, where: jax.Array) -> jax.Array:
    """Returns `x` with NaN in places, in both parts of a complex number."""
    nan = jnp.where(where, jnp.nan, 0).astype(x.real.dtype)
    return x + (lax.complex(nan, nan) if jnp.iscomplexobj(x) else nan)


class Order(enum.Enum):
    """The place of a derivative among those that are taken."""

    ONLY = enum.auto()
    INNER = enum.auto()  # A first derivative that is being differentiated.
    OVER_FORWARD = enum.auto()  # The derivative of such a one in forward mode.
    OUTER = enum.auto()  # Any other: that of a cotangent, or of a value beside one.

    @property
    def is_inner(self) -> bool:
        """Whether it is differentiated, and no earlier test has seen the loss's cotangent."""
        return self in (Order.INNER, Order.OVER_FORWARD)


class Guard(Protocol):
    """A hashable pair of tests. Each returns its last argument, with NaN for what it refuses."""

    # How many leading values may be given a NaN cotangent even if the loss does not read them.
    sinks: ClassVar[int]

    def tangents(self, order: Order, facts: Any, tangents: Any) -> Any: ...

    def cotangents(self, order: Order, facts: Any, used: Any, cotangents: Any) -> Any:
        """`used` is False for each value that the loss does not read at all."""


def guarded(guard: Guard, values: T, facts: Any, point: jax.Array) -> T:
    """Returns `values`, whose tangents and cotangents must pass `guard`.

    Args:
        guard: The tests.
        values: A pytree of float arrays.
        facts: A pytree of arrays for the tests, which is not differentiated.
        point: An array that moves whenever the facts do. A derivative that holds it still is only
            one of the loss, and adds nothing to the order.
    """
    tree: Any
    leaves, tree = jax.tree.flatten((values, lax.stop_gradient(facts)))
    results = guard_p.bind(
        *leaves, point, guard=guard, tree=tree, order=Order.ONLY, linear=False, used=None, axes=()
    )
    return jax.tree.unflatten(tree.children()[0], results)


# Unless it is `linear` this is the identity, and `order` is that of its next derivative. `used` is
# None for tangents.
guard_p = Primitive("jaxdiff_guard")
guard_p.multiple_results = True


def _count(tree: Any) -> int:
    return tree.children()[0].num_leaves


def _guard(
    *args: Any, guard: Guard, tree: Any, order: Order, linear: bool, used: Any, axes: InAxes
) -> Sequence[jax.Array]:
    def test(*args: Any) -> list[jax.Array]:
        values, facts = jax.tree.unflatten(tree, args[:-1])
        if used is None:
            return jax.tree.leaves(guard.tangents(order, facts, values))
        read = jax.tree.unflatten(tree.children()[0], used)
        return jax.tree.leaves(guard.cotangents(order, facts, read, values))

    return _mapped(test, axes)(*args) if linear else args[: _count(tree)]


def _guard_jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    n, order = _count(params["tree"]), params["order"]
    of_value = of_tangent = order
    if not params["linear"]:
        of_value = Order.OUTER
    elif order is not Order.OUTER and not isinstance(tangents[-1], ad.Zero):
        of_value = Order.INNER if order is Order.ONLY else order
        of_tangent = Order.OVER_FORWARD if params["used"] is None else Order.OUTER
    results = guard_p.bind(*primals, **params | {"order": of_value})
    moved = *map(ad.instantiate_zeros, tangents[:n]), *primals[n:]
    return results, guard_p.bind(*moved, **params | {"order": of_tangent, "linear": True})


def _guard_transpose(cotangents: Sequence[Any], *args: Any, **params: Any) -> list[Any]:
    n, used = len(cotangents), tuple(not isinstance(ct, ad.Zero) for ct in cotangents)
    if not any(used):
        return [None] * len(args)
    reverse = params["used"] is None
    params["used"] = used if reverse else None
    results = guard_p.bind(*map(ad.instantiate_zeros, cotangents), *args[n:], **params)
    # A zero must stay symbolic, since it tells a guard further on what is used.
    live = [not reverse or read or i < params["guard"].sinks for i, read in enumerate(used)]
    return [
        results[i] if i < n and live[i] and ad.is_undefined_primal(x) else None
        for i, x in enumerate(args)
    ]


def with_unknown_curvature(
    y: jax.Array,
    x: jax.Array,
    moves: Callable[..., jax.Array],
    where: jax.Array,
    *facts: jax.Array,
    whole: bool = False,
) -> jax.Array:
    """Returns `y`, whose second derivative in `x` is NaN along two tangents that both `moves`.

    The cotangent has no say: at a kink it may be zero only because the loss squares `y`.

    Args:
        y: A function of `x`.
        x: The point.
        moves: A hashable function of a tangent of `x`, `where` and `facts`. It says where the
            tangent leaves the singular set, in an array that broadcasts to both `x` and `y`.
        where: The entries of `x` that take part.
        *facts: Further arrays, which are not differentiated.
        whole: Whether `moves` also looks along the axes on which `x` and `y` have one length.
    """
    slots = _Slot.COTANGENT, _Slot.POINT, _Slot.POINT
    return curvature_p.bind(
        y, x, x, where, *lax.stop_gradient(facts), moves=moves, slots=slots, axes=(), whole=whole
    )


class _Slot(enum.Enum):
    """What fills one place of the form ⟨cotangent, curvature(tangent, tangent)⟩."""

    POINT = enum.auto()  # It stands for a displacement of zero.
    TANGENT = enum.auto()
    COTANGENT = enum.auto()


# Its first operand plus the form, whose first slot is the result and whose others are operands.
curvature_p = Primitive("jaxdiff_curvature")

# The results of these are their leading operands, or NaN.
REFUSALS = guard_p, curvature_p


def _curvature(
    *args: Any, moves: Callable[..., jax.Array], slots: tuple[_Slot, ...], axes: InAxes, whole: bool
) -> jax.Array:
    def test(base: jax.Array, x: jax.Array, y: jax.Array, *facts: jax.Array) -> jax.Array:
        tangents = [t for t, slot in zip((x, y), slots[1:], strict=True) if slot is _Slot.TANGENT]
        conditions = [moves(t, *facts) for t in tangents] + [facts[0]] * (slots[0] is _Slot.TANGENT)
        return spoiled(base, functools.reduce(jnp.logical_and, conditions))

    return args[0] if _Slot.POINT in slots else _mapped(test, axes)(*args)


def _curvature_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, slots: tuple[_Slot, ...], **params: Any
) -> tuple[Any, Any]:
    result = curvature_p.bind(*primals, slots=slots, **params)
    zeros = ad.zeros_like_aval(jax.typeof(result))
    terms = [
        curvature_p.bind(
            *_with((zeros, *primals[1:]), i, tangents[i]),
            slots=_with(slots, i, _Slot.TANGENT if slots[i] is _Slot.POINT else slots[i]),
            **params,
        )
        # The form is symmetric, so at the point one of its two terms says it all.
        for i in ((1,) if slots[1] is slots[2] is _Slot.POINT else (1, 2))
        if not isinstance(tangents[i], ad.Zero)
    ]
    terms += [] if isinstance(tangents[0], ad.Zero) else [tangents[0]]
    return result, functools.reduce(jnp.add, terms) if terms else tangents[0]


def _curvature_transpose(
    cotangent: Any, *args: Any, slots: tuple[_Slot, ...], **params: Any
) -> Sequence[Any]:
    nothing, i = [None] * len(args), 1 if ad.is_undefined_primal(args[1]) else 2
    if isinstance(cotangent, ad.Zero):
        return nothing
    operands = _with(_with(args, 0, ad.zeros_like_aval(args[i].aval)), i, cotangent)
    slots = _with(_with(slots, 0, slots[i]), i, slots[0])
    return _with(nothing, i, curvature_p.bind(*operands, slots=slots, **params))


def _with(values: Sequence[Any], i: int, value: Any) -> tuple[Any, ...]:
    return *values[:i], value, *values[i + 1 :]


def _mapped(fun: Callable[..., T], axes: InAxes) -> Callable[..., T]:
    for in_axes in axes:
        fun = jax.vmap(fun, in_axes)
    return fun


def _batch(
    primitive: Primitive, axis: Any, args: Sequence[Any], dims: Sequence[int | None], **params: Any
) -> tuple[Any, Any]:
    """The operands that a transpose can exchange with a result all get the new axis."""
    n = _count(params["tree"]) if primitive is guard_p else 3
    dim = None
    if any(d is not None for d in dims):
        dim, in_axes = 0, tuple(None if d is None and i >= n else 0 for i, d in enumerate(dims))
        args = jax.vmap(lambda *xs: xs, tuple(dims), in_axes, spmd_axis_name=axis.spmd_name)(*args)
        params["axes"] += (in_axes,)
    return primitive.bind(*args, **params), [dim] * n if primitive.multiple_results else dim


def _guard_axes(eqn: JaxprEqn) -> Any:
    """Only the axes of a `vmap` keep entries apart."""
    mapped = eqn.params["axes"][::-1]

    def labels(i: int, shape: Sequence[int]) -> list[int | None]:
        own = [k for k, in_axes in enumerate(mapped) if in_axes[i] is not None]
        return [*own, *[None] * (len(shape) - len(own))]

    operands = list(map(labels, itertools.count(), shapes(eqn.invars)))
    return operands, operands[: len(eqn.outvars)]


def _curvature_axes(eqn: JaxprEqn) -> Any:
    slots, n = shapes(eqn.invars[:3]), len(eqn.params["axes"])
    is_local = not eqn.params["whole"] and len(set(map(len, slots))) == 1
    kept = [
        d < n or (is_local and len(set(ns)) == 1) for d, ns in enumerate(zip(*slots, strict=False))
    ]
    operands = [
        [d if i < 3 and d < len(kept) and kept[d] else None for d in range(len(shape))]
        for i, shape in enumerate(shapes(eqn.invars))
    ]
    return operands, operands[:1]


RECORDS[guard_p] = Record(Kind.BLOCK, _guard_axes)
RECORDS[curvature_p] = Record(Kind.BLOCK, _curvature_axes)

guard_p.def_abstract_eval(lambda *avals, tree, **_: avals[: _count(tree)])
ad.primitive_jvps[guard_p] = _guard_jvp
ad.primitive_transposes[guard_p] = _guard_transpose

curvature_p.def_abstract_eval(lambda base, *_, **__: base)
ad.primitive_jvps[curvature_p] = _curvature_jvp
ad.primitive_transposes[curvature_p] = _curvature_transpose

for _primitive, _fun in (guard_p, _guard), (curvature_p, _curvature):
    _primitive.def_impl(_fun)
    mlir.register_lowering(_primitive, mlir.lower_fun(_fun, _primitive.multiple_results))
    batching.fancy_primitive_batchers[_primitive] = functools.partial(_batch, _primitive)
