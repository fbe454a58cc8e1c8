"""Sets of entries of an array.

A mask is a conjunction of factors, each a boolean array that lies along some of the axes. So a mask
of rows stays one short vector, and keeps its identity, through broadcasts, transposes and
reductions. That tells at trace time where a mask does not change, and lets all the layers of a
network share a few masks. No array is computed until it is used.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

Dims = tuple[int, ...]
Places = Mapping[int, int] | Sequence[Any]

# Without these limits, a chain of n selects would take n² steps.
_MOST_FACTORS = 6
_DEEPEST = 3
_serials = itertools.count()


class _Bits:
    """A boolean array, and what is known of it. Masks here have its axes as their dims."""

    def __init__(self, shape: Sequence[int], make: Any, needs: Iterable["Mask"]) -> None:
        self.serial = next(_serials)  # Ordering by address would make programs irreproducible.
        self.shape = tuple(shape)
        self.derived: dict[Any, Any] = {}
        self.implies: tuple[list[_Factor], list[_Factor]] = [], []  # If it holds; if it does not.
        self.terms: Sequence[Mask] = ()  # It is their union,
        self.depth = 0  # of unions nested so deeply.
        self.source: tuple[Mask, Dims] | None = None  # It is `any` of this, along the other dims.
        self.value: Any = None
        self._make, self._needs = make, [f.bits for mask in needs for f in mask.factors or ()]

    @property
    def array(self) -> Any:
        pending = [self]  # A mask can depend on thousands of others, one after another.
        while pending:
            top = pending[-1]
            if top.value is not None:
                pending.pop()
            elif missing := [bits for bits in top._needs if bits.value is None]:
                pending += missing
            else:
                top.value, top._make, top._needs = top._make().reshape(top.shape), None, []
        return self.value


class _Factor(NamedTuple):
    serial: int
    dims: Dims  # The axis along which each of the bits' axes lies.
    negated: bool
    bits: _Bits

    @property
    def is_on_host(self) -> bool:
        return isinstance(self.bits.value, np.ndarray)

    def complement(self) -> "_Factor":
        return _Factor(self.serial, self.dims, not self.negated, self.bits)

    def moved(self, to: Places) -> "_Factor":
        return _Factor(self.serial, tuple([to[d] for d in self.dims]), self.negated, self.bits)

    def implied(self, depth: int = _DEEPEST) -> set["_Factor"]:
        """Other factors that hold wherever this one does."""
        found = {f.moved(self.dims) for f in self.bits.implies[self.negated]} if depth else set()
        return found.union(*(f.implied(depth - 1) for f in found))


@dataclass(frozen=True, slots=True)
class Mask:
    """The entries at which every factor holds. `None` stands for no entry."""

    factors: tuple[_Factor, ...] | None

    @staticmethod
    def of(array: Any, dims: Sequence[int] | None = None) -> "Mask":
        """Where `array` is True. Its axes lie along `dims`, by default the leading ones."""
        if isinstance(array, np.ndarray | np.bool_ | bool):
            array = np.asarray(array)
            if array.all() or not array.any():
                return ALL if array.all() else NONE
        mask = Mask.later(array.shape, lambda: array, dims)
        if isinstance(array, np.ndarray):
            mask._bits.value = array.reshape(mask._bits.shape)
        return mask

    @staticmethod
    def later(
        shape: Sequence[int],
        make: Callable[[], Any],
        dims: Sequence[int] | None = None,
        needs: Iterable["Mask"] = (),
    ) -> "Mask":
        """As `of(make())`, but `make` runs only if the mask is used. It may use `needs`."""
        axes = [i for i, n in enumerate(shape) if n != 1]
        bits = _Bits([shape[i] for i in axes], make, needs)
        along = tuple(axes if dims is None else (dims[i] for i in axes))
        return Mask((_Factor(bits.serial, along, False, bits),))

    @property
    def is_constant(self) -> bool:
        """Whether it is `ALL` or `NONE`."""
        return not self.factors

    @property
    def dims(self) -> Dims:
        """The axes along which the mask can change."""
        return tuple(sorted({d for factor in self.factors or () for d in factor.dims}))

    def __le__(self, other: "Mask") -> bool:
        """Whether it is known to lie within `other`."""
        if self.factors is None or other.factors is None:
            return self.factors is None
        return self._closure().issuperset(other.factors)

    def __and__(self, other: "Mask") -> "Mask":
        if self.factors is None or other.factors is None:
            return NONE
        if not self.factors or not other.factors or self == other:
            return self if self.factors else other
        both = _conjunction({*self.factors, *other.factors})
        return both._merged() if len(both.factors or ()) > _MOST_FACTORS else both

    def __or__(self, other: "Mask") -> "Mask":
        if self == other or other.factors is None or self.factors == ():
            return self
        if self <= other or other <= self:
            return other if self <= other else self
        common = self.shared_with(other)
        a, b = self.without(common), other.without(common)
        if a._complements(b) or b._complements(a):
            return common
        return common & _derived(_either, a, b)

    def __invert__(self) -> "Mask":
        if not self.factors:
            return ALL if self.factors is None else NONE
        single = self if len(self.factors) == 1 else self._merged()
        return Mask((single.factors[0].complement(),)) if single.factors else ~single

    def shared_with(self, other: "Mask") -> "Mask":
        """The factors that hold in both masks. That is a cheap bound on their union."""
        if self.factors is None or other.factors is None or self == other:
            return other if self.factors is None else self
        return _conjunction(self._closure() & other._closure())

    def widened(self, other: "Mask") -> "Mask":
        """A step towards a mask that holds both. No sequence of such steps goes on for ever.

        A factor that `other` lacks gives way to its shadows on single axes, which may survive.
        """
        if other <= self:
            return self
        shared = self.shared_with(other)
        lost = (Mask((f,)) for f in self.without(shared).factors or () if len(f.dims) > 1)
        shadows = (mask.any(set(mask.dims) - {d}) for mask in lost for d in mask.dims)
        return functools.reduce(Mask.__and__, shadows, shared)

    def without(self, part: "Mask") -> "Mask":
        """The factors that `part` does not have."""
        if not self.factors:
            return self
        return Mask(tuple(f for f in self.factors if f not in (part.factors or ())))

    def split(self, axes: Collection[int]) -> tuple["Mask", "Mask"]:
        """The factors that are constant along `axes`, and the others."""
        if not self.factors:
            return self, ALL
        rest = Mask(tuple(f for f in self.factors if not any(d in axes for d in f.dims)))
        return rest, self.without(rest)

    def moved(self, to: Places) -> "Mask":
        """The same mask, with axis `d` at `to[d]`."""
        return Mask(tuple(sorted({f.moved(to) for f in self.factors}))) if self.factors else self

    def any(self, axes: Collection[int]) -> "Mask":
        """The lines along `axes` that have an entry. The other axes keep their numbers."""
        rest, touched = self.split(axes)
        return rest & _derived(_any, touched, gone=axes) if touched.factors else rest

    def along(self, dims: Dims) -> Any:
        """The mask as an array with one axis, perhaps of length 1, for each of `dims`."""
        if not self.factors:
            return np.full((1,) * len(dims), self.factors is not None)
        conjoin = functools.partial(_combine, np.logical_and, lax.bitwise_and)
        if len(self.factors) == 1:
            return self.memo(dims, functools.partial(_laid_out, self.factors[0], dims))
        arrays = (Mask((factor,)).along(dims) for factor in self.factors)
        return self.memo(dims, lambda: functools.reduce(conjoin, arrays))

    def memo(self, key: Any, compute: Callable[[], Any]) -> Any:
        """Returns `compute()`, which runs once for this mask and `key`."""
        derived = self._bits.derived
        if (self, key) not in derived:
            derived[self, key] = compute()
        return derived[self, key]

    def then(
        self, shape: Sequence[int], make: Callable[[], Any], dims: Dims, *more: "Mask"
    ) -> "Mask":
        """A mask that `make` computes from this one and `more`: at once, if all are on the host."""
        if all(f.is_on_host for mask in (self, *more) for f in mask.factors or ()):
            return Mask.of(make(), dims)
        return Mask.later(shape, make, dims, (self, *more))

    @property
    def _bits(self) -> _Bits:
        """The newest, which therefore holds whatever is derived from them all."""
        assert self.factors
        return self.factors[-1].bits

    def _closure(self) -> set[_Factor]:
        return set(self.factors or ()).union(*(f.implied() for f in self.factors or ()))

    def _complements(self, other: "Mask") -> bool:
        if not other.factors or len(other.factors) > 1 or not other.factors[0].negated:
            return False
        conjoined = other._bits.derived.get("conjoined", NONE)
        return self in (~other, conjoined.moved(other.factors[0].dims))

    def _merged(self) -> "Mask":
        return _derived(_merged, self)


ALL = Mask(())
NONE = Mask(None)


def union(masks: Iterable[Mask]) -> Mask:
    """The entries of any of the masks."""
    # The widest come first, and may absorb the others without any operation.
    distinct = sorted(dict.fromkeys(masks), key=lambda mask: len(mask.dims))
    return functools.reduce(Mask.__or__, distinct, NONE)


def stretched(array: Any, shape: Sequence[int]) -> Any:
    """Broadcasts axes of length 1, and keeps a NumPy array on the host."""
    if isinstance(array, np.ndarray):
        return np.broadcast_to(array, shape)
    return lax.broadcast_in_dim(array, shape, range(len(shape)))


def _conjunction(factors: set[_Factor]) -> Mask:
    if any(factor.complement() in factors for factor in factors):
        return NONE
    return Mask(tuple(sorted(factors.difference(*(factor.implied() for factor in factors)))))


def _places(dims: Iterable[int]) -> dict[int, int]:
    return {d: i for i, d in enumerate(dims)}


def _shape(*masks: Mask) -> list[int]:
    """The length of each axis of some masks that between them have the leading ones."""
    factors = (f for mask in masks for f in mask.factors or ())
    sizes = {d: n for f in factors for d, n in zip(f.dims, f.bits.shape, strict=True)}
    return [sizes[d] for d in range(len(sizes))]


def _derived(make: Callable[..., Mask], *masks: Mask, gone: Collection[int] | None = None) -> Mask:
    """Calls `make` on masks whose axes are renumbered, so that it runs once wherever they lie."""
    dims = list(dict.fromkeys(d for mask in masks for f in mask.factors or () for d in f.dims))
    args: tuple[Any, ...] = tuple(mask.moved(_places(dims)) for mask in masks)
    if gone is not None:
        args += (tuple(i for i, d in enumerate(dims) if d not in gone),)
    if all(f.is_on_host for mask in masks for f in mask.factors or ()) and make is _either:
        return make(*args).moved(dims)  # A long run of unions would keep every partial result.
    derived = max((mask._bits for mask in masks), key=lambda bits: bits.serial).derived
    if (make, args) not in derived:
        derived[make, args] = make(*args)
    return derived[make, args].moved(dims)


def _merged(mask: Mask) -> Mask:
    dims = mask.dims
    merged = mask.then(_shape(mask), lambda: stretched(mask.along(dims), _shape(mask)), dims)
    if merged.factors:
        merged._bits.derived["conjoined"] = mask
        merged._bits.implies[False].extend(mask.factors or ())
    return merged


def _either(a: Mask, b: Mask) -> Mask:
    shape = _shape(a, b)
    dims = tuple(range(len(shape)))
    either = a.then(
        shape,
        lambda: _combine(np.logical_or, lax.bitwise_or, a.along(dims), b.along(dims)),
        dims,
        b,
    )
    factors = [*(a.factors or ()), *(b.factors or ())]
    depth = 1 + max(f.bits.depth for f in factors)
    # The parts of a concatenation often have much simpler projections than the whole.
    is_pieced = depth > 1 or any(f.is_on_host for f in factors)
    if either.factors and not either.factors[0].is_on_host and is_pieced and depth <= _DEEPEST:
        either._bits.terms, either._bits.depth = (a, b), depth
    return either


def _any(mask: Mask, kept: Dims) -> Mask:
    factors, shape = mask.factors or (), _shape(mask)
    gone = [d for d in range(len(shape)) if d not in kept]
    pieced = [f for f in factors if f.bits.terms and not f.negated]
    if len(pieced) == 1:
        rest = mask.without(Mask(tuple(pieced)))
        return union((rest & t.moved(pieced[0].dims)).any(gone) for t in pieced[0].bits.terms)
    first, *others = factors
    if not others and first.bits.source and not first.negated:
        source, dims = first.bits.source
        still = {dims[i]: d for i, d in enumerate(first.dims) if d in kept}
        return source.any([d for d in source.dims if d not in still]).moved(still)

    def reduce() -> Any:
        if len(kept) > 1 and all(len(f.dims) < len(shape) for f in factors):
            # A product of matrices, whose conjunction could be far larger than any of them.
            terms = [(_signed(f).astype(np.float32), f.dims) for f in factors]
            return jnp.einsum(*itertools.chain(*terms), kept) > 0
        array = mask.along(mask.dims)
        return (
            array.any(tuple(gone)) if isinstance(array, np.ndarray) else lax.reduce_or(array, gone)
        )

    found = mask.then([shape[d] for d in kept], reduce, kept)
    if found.factors:
        found._bits.source = mask, kept
        if others:
            bounds = (Mask((f,)).any(gone).moved(_places(kept)) for f in factors)
            found._bits.implies[False].extend(f for bound in bounds for f in bound.factors or ())
        else:
            first.bits.implies[first.negated].append(found.factors[0].moved(_places(first.dims)))
    return found


def _signed(factor: _Factor) -> Any:
    array = factor.bits.array
    if not factor.negated:
        return array
    return np.asarray(~array) if isinstance(array, np.ndarray) else lax.bitwise_not(array)


def _laid_out(factor: _Factor, dims: Dims) -> Any:
    sizes = dict(zip(factor.dims, factor.bits.shape, strict=True))
    order = [factor.dims.index(d) for d in dims if d in sizes]
    shape = [sizes.get(d, 1) for d in dims]
    array = _signed(factor)
    if isinstance(array, np.ndarray):
        return array.transpose(order).reshape(shape)
    places = [i for i, d in enumerate(dims) if d in sizes]
    return lax.broadcast_in_dim(lax.transpose(array, order), shape, places)


def _combine(on_host: Any, on_device: Any, a: Any, b: Any) -> Any:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.asarray(on_host(a, b))
    return on_device(a, b)
