"""Which entries of an equation's operands one entry of its result is made from."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxdiff._core.evaluate import bind
from jaxdiff._explain.frames import Entry, aval, is_numeric
from jaxdiff._explain.loops import grade
from jaxdiff._rule.traced import is_inexact, replaced


def named(primitives: str) -> frozenset[str]:
    return frozenset(primitives.split())


ENTRYWISE = named(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp complex conj convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2
    expm1 floor ge gt igamma igamma_grad_a igammac imag integer_pow is_finite le lgamma log log1p
    log2 logistic lt max min mul ne neg nextafter not or polygamma pow real reduce_precision
    regularized_incomplete_beta rem round rsqrt select_n sign sin sinh sqrt square sub tan tanh xor
    zeta"""
)

# Result i is operand i.
IDENTITIES = named(
    """device_put jaxdiff_reroute name optimization_barrier pvary reshard sharding_constraint
    stop_gradient"""
)

# These pick or move entries, and compute none.
MOVES = IDENTITIES | named(
    """broadcast_in_dim concatenate copy dynamic_slice dynamic_update_slice gather pad reshape rev
    scatter select_n slice sort split squeeze stack tile top_k transpose unstack"""
)

REDUCTIONS = ("reduce_and", "reduce_or", "reduce_sum", "reduce_prod", "reduce_max", "reduce_min")
MATRIX_OPS = named(
    """cholesky custom_linear_solve eig eigh geqp3 geqrf hessenberg householder_product lu qr schur
    svd triangular_solve tridiagonal tridiagonal_solve"""
)

Region = tuple[int | slice, ...] | np.ndarray


class Source(NamedTuple):
    """A part of an operand: integers and whole axes, or a mask."""

    atom: Any
    region: Region


def sources(entry: Entry) -> list[Source]:
    """The parts of the operands that an entry depends on. The entry must have an equation."""
    eqn, name = entry.equation, entry.op
    rule = _entrywise if name in ENTRYWISE else _RULES.get(name, _by_transposing)
    return [source for source in rule(eqn, entry) if is_numeric(source.atom)]


def first(entry: Entry, source: Source, wanted: int) -> Entry | None:
    """The first entry of a source that has the wanted grade."""
    array, region = np.asarray(entry.frame[source.atom]), source.region
    if isinstance(region, np.ndarray):
        hits = np.flatnonzero(region)
        hits = hits[grade(array.reshape(-1)[hits]) == wanted]
        return Entry(entry.frame, source.atom, unravel(hits[0], array)) if hits.size else None
    found = grade(array[region]) == wanted
    if not found.any():
        return None
    free = iter(unravel(found.argmax(), found))
    at = tuple(next(free) if isinstance(i, slice) else i for i in region)
    return Entry(entry.frame, source.atom, at)


def operands(entry: Entry) -> list[Entry]:
    """What an entrywise equation met at this entry, and nothing for any other equation."""
    eqn = entry.eqn
    if eqn is None or eqn.primitive.name not in ENTRYWISE:
        return []
    return [Entry(entry.frame, x, _broadcast(entry.at, x)) for x in eqn.invars if is_numeric(x)]


def other_factor(product: Entry, factor: Entry) -> Entry | None:
    """The number that `factor` was multiplied by, or divided into, on its way to `product`."""
    eqn = product.eqn
    if eqn is None or eqn.primitive.name not in ("mul", "div", "dot_general"):
        return None
    side = int(factor.atom is not eqn.invars[0])
    if eqn.primitive.name != "dot_general":
        return operands(product)[1 - side]
    contracted = eqn.params["dimension_numbers"][0]
    at: list[Any] = list(list(_dot(eqn, product))[1 - side].region)
    for mine, theirs in zip(contracted[side], contracted[1 - side], strict=True):
        at[theirs] = factor.at[mine]
    return Entry(product.frame, eqn.invars[1 - side], tuple(at))


def unravel(flat: Any, array: Any) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(flat, np.shape(array))))


def _broadcast(at: tuple[int, ...], atom: Any) -> tuple[int, ...]:
    return tuple(0 if n == 1 else i for i, n in zip(at, atom.aval.shape, strict=False))


def _entrywise(eqn: core.JaxprEqn, entry: Entry) -> Iterator[Source]:
    met = [Entry(entry.frame, x, _broadcast(entry.at, x)) for x in eqn.invars]
    if eqn.primitive.name == "select_n":
        met = [met[1 + min(max(int(met[0].value), 0), len(met) - 2)]]
    elif eqn.primitive.name in ("max", "min", "clamp"):
        met = [x for x in met if x.grade == entry.grade]
    return (Source(x.atom, x.at) for x in met)


def _identity(eqn: core.JaxprEqn, entry: Entry) -> Iterator[Source]:
    yield Source(eqn.invars[eqn.outvars.index(entry.atom)], entry.at)


def _broadcast_in_dim(eqn: core.JaxprEqn, entry: Entry) -> Iterator[Source]:
    at = tuple(entry.at[axis] for axis in eqn.params["broadcast_dimensions"])
    yield Source(eqn.invars[0], _broadcast(at, eqn.invars[0]))


def _reshape(eqn: core.JaxprEqn, entry: Entry) -> Iterator[Source]:
    x = eqn.invars[0]
    order = eqn.params.get("dimensions") if eqn.primitive.name == "reshape" else None
    order = order or range(aval(x).ndim)
    flat = np.ravel_multi_index(entry.at, entry.atom.aval.shape) if entry.at else 0
    at = np.unravel_index(flat, [aval(x).shape[axis] for axis in order])
    yield Source(x, tuple(int(at[i]) for i in np.argsort(order)))


def _transpose(eqn: core.JaxprEqn, entry: Entry) -> Iterator[Source]:
    yield Source(eqn.invars[0], tuple(entry.at[i] for i in np.argsort(eqn.params["permutation"])))


def _slice(eqn: core.JaxprEqn, entry: Entry) -> Iterator[Source]:
    strides = eqn.params["strides"] or (1,) * len(entry.at)
    axes = zip(eqn.params["start_indices"], strides, entry.at, strict=True)
    yield Source(eqn.invars[0], tuple(int(start + stride * i) for start, stride, i in axes))


def _concatenate(eqn: core.JaxprEqn, entry: Entry) -> Iterator[Source]:
    axis, at = eqn.params["dimension"], list(entry.at)
    for x in eqn.invars:
        if 0 <= at[axis] < aval(x).shape[axis]:
            yield Source(x, tuple(at))
        at[axis] -= aval(x).shape[axis]


def _split(eqn: core.JaxprEqn, entry: Entry) -> Iterator[Source]:
    at = list(entry.at)
    at[eqn.params["axis"]] += int(sum(eqn.params["sizes"][: eqn.outvars.index(entry.atom)]))
    yield Source(eqn.invars[0], tuple(at))


def _reduction(eqn: core.JaxprEqn, entry: Entry) -> Iterator[Source]:
    x, kept = eqn.invars[0], iter(entry.at)
    axes = eqn.params["axes"]
    yield Source(x, tuple(slice(None) if a in axes else next(kept) for a in range(aval(x).ndim)))


def _dot(eqn: core.JaxprEqn, entry: Entry) -> Iterator[Source]:
    contracted, batch = eqn.params["dimension_numbers"]
    free = iter(entry.at[len(batch[0]) :])
    for x, summed, shared in zip(eqn.invars, contracted, batch, strict=False):
        fixed: dict[int, Any] = dict(zip(shared, entry.at, strict=False))
        fixed |= dict.fromkeys(summed, slice(None))
        yield Source(x, tuple(fixed[a] if a in fixed else next(free) for a in range(aval(x).ndim)))


def _whole(eqn: core.JaxprEqn, entry: Entry) -> Iterator[Source]:
    """Anything in the operands may matter, within one matrix if the equation is a batch of them."""
    shape = entry.atom.aval.shape
    matrices = [aval(x).shape[:-2] for x in eqn.invars if is_numeric(x) and aval(x).ndim > 2]
    batch = max(matrices, key=len, default=()) if eqn.primitive.name in MATRIX_OPS else ()
    for x in filter(is_numeric, eqn.invars):
        n = len(batch) if aval(x).shape[: len(batch)] == batch == shape[: len(batch)] else 0
        yield Source(x, (*entry.at[:n], *[slice(None)] * (aval(x).ndim - n)))


def _by_transposing(eqn: core.JaxprEqn, entry: Entry) -> Iterator[Source]:
    """The entries with a non-zero derivative, at operands that are all ones."""
    name = eqn.primitive.name
    linear = name in MOVES or name.startswith(("scatter", "cum", "conv", "reduce_window"))
    if not (linear or name == "select_and_scatter_add") or not is_inexact(entry.atom.aval):
        yield from _whole(eqn, entry)
        return
    floats = [is_numeric(x) and is_inexact(x.aval) for x in eqn.invars]
    slot = eqn.outvars.index(entry.atom)

    def reach(values: list[Any], seed: jax.Array) -> list[jax.Array]:
        def result(*moving: jax.Array) -> jax.Array:
            return bind(eqn, replaced(values, floats, moving))[slot]

        moving = [x for x, f in zip(values, floats, strict=True) if f]
        if "max" in name or "min" in name:
            # The derivative goes to the winner, which a NaN must be.
            winner = jnp.inf if "max" in name else -jnp.inf
            moving = [jnp.where(jnp.isnan(x), winner, x) for x in moving]
        elif name not in ("sort", "top_k", "select_and_scatter_add"):
            moving = [jnp.ones_like(x) for x in moving]
        return [g != 0 for g in jax.vjp(result, *moving)[1](seed)]

    # Equal equations, such as those of a network's layers, share one compilation.
    key = "reach", name, slot, repr(eqn.params), *(str(x.aval) for x in eqn.invars)
    seed = np.zeros(entry.atom.aval.shape, entry.atom.aval.dtype)
    seed[entry.at] = 1
    try:
        compiled = entry.frame.cache.setdefault(key, jax.jit(reach))
        masks = iter(compiled([entry.frame[x] for x in eqn.invars], seed))
    except (NotImplementedError, TypeError, ValueError):  # JAX has no derivative for it.
        yield from _whole(eqn, entry)
        return
    for x, is_float in zip(eqn.invars, floats, strict=True):
        if is_float:
            yield Source(x, np.asarray(next(masks)))


_RULES: dict[str, Callable[[core.JaxprEqn, Entry], Iterator[Source]]] = {
    **dict.fromkeys(IDENTITIES, _identity),
    **dict.fromkeys(REDUCTIONS, _reduction),
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": _concatenate,
    "dot_general": _dot,
    "reshape": _reshape,
    "slice": _slice,
    "split": _split,
    "squeeze": _reshape,
    "transpose": _transpose,
}
