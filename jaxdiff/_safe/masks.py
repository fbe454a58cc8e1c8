"""Sets of entries of an array.

A mask is a conjunction of factors, each a boolean array that lies along some of the axes. So a mask
of rows stays one short vector, and keeps its identity, through broadcasts, transposes and
reductions. That costs no operations, and tells at trace time where a mask does not change.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

Dims = tuple[int, ...]

_MOST_FACTORS = 6  # Without a limit, a chain of n selects would take n² steps.
_serials = itertools.count()


class _Bits:
    """A boolean array, computed on first use, and the masks that have been derived from it."""

    def __init__(self, shape: Sequence[int], make: Callable[[], Any]) -> None:
        self.serial = next(_serials)  # Ordering by address would make programs irreproducible.
        self.shape = tuple(shape)
        self.derived: dict[Any, Any] = {}
        self.is_on_host = False
        self._make = make

    @functools.cached_property
    def array(self) -> Any:
        return self._make().reshape(self.shape)


class _Factor(NamedTuple):
    serial: int
    dims: Dims  # The axis along which each of the bits' axes lies.
    negated: bool
    bits: _Bits

    def complement(self) -> "_Factor":
        return self._replace(negated=not self.negated)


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
        for factor in mask.factors or ():
            factor.bits.is_on_host = isinstance(array, np.ndarray)
        return mask

    @staticmethod
    def later(
        shape: Sequence[int], make: Callable[[], Any], dims: Sequence[int] | None = None
    ) -> "Mask":
        """As `of(make())`, but `make` runs only if the mask is used."""
        axes = [i for i, n in enumerate(shape) if n != 1]
        bits = _Bits([shape[i] for i in axes], make)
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

    def __and__(self, other: "Mask") -> "Mask":
        if self.factors is None or other.factors is None:
            return NONE
        if not self.factors or not other.factors:
            return self if self.factors else other
        factors = {*self.factors, *other.factors}
        if any(factor.complement() in factors for factor in factors):
            return NONE
        both = Mask(tuple(sorted(factors)))
        return both._merged() if len(factors) > _MOST_FACTORS else both

    def __or__(self, other: "Mask") -> "Mask":
        if self.factors is None or other.factors is None:
            return other if self.factors is None else self
        common = self.shared_with(other)
        a, b = self.without(common), other.without(common)
        if not a.factors or not b.factors or a._complements(b) or b._complements(a):
            return common

        def either() -> Mask:
            dims = tuple(sorted({*a.dims, *b.dims}))
            return Mask.of(
                _combine(np.logical_or, lax.bitwise_or, a.along(dims), b.along(dims)), dims
            )

        # A long run of unions on the host would keep every partial result.
        is_on_host = all(factor.bits.is_on_host for factor in (*a.factors, *b.factors))
        return common & (either() if is_on_host else a._memo(("or", b), either))

    def __invert__(self) -> "Mask":
        if not self.factors:
            return ALL if self.factors is None else NONE
        single = self if len(self.factors) == 1 else self._merged()
        return Mask((single.factors[0].complement(),)) if single.factors else ~single

    def shared_with(self, other: "Mask") -> "Mask":
        """The factors that both masks have."""
        return Mask(tuple(f for f in self.factors or () if f in (other.factors or ())))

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

    def moved(self, to: Mapping[int, int] | Sequence[int]) -> "Mask":
        """The same mask, with axis `d` at `to[d]`."""
        if not self.factors:
            return self
        moved = (f._replace(dims=tuple(to[d] for d in f.dims)) for f in self.factors)
        return Mask(tuple(sorted(set(moved))))

    def any(self, axes: Collection[int]) -> "Mask":
        """The lines along `axes` that have an entry. The other axes keep their numbers."""
        rest, touched = self.split(axes)
        if not touched.factors:
            return rest
        kept = tuple(d for d in touched.dims if d not in axes)
        return rest & touched._memo(("any", kept), lambda: Mask.of(touched._any(kept), kept))

    def along(self, dims: Dims) -> Any:
        """The mask as an array with one axis, perhaps of length 1, for each of `dims`."""
        if not self.factors:
            return np.full((1,) * len(dims), self.factors is not None)

        def array() -> Any:
            conjoin = functools.partial(_combine, np.logical_and, lax.bitwise_and)
            return functools.reduce(conjoin, (_laid_out(f, dims) for f in self.factors or ()))

        return self._memo(("along", dims), array)

    def _any(self, kept: Dims) -> Any:
        factors, dims = self.factors or (), self.dims
        sizes = {d: n for f in factors for d, n in zip(f.dims, f.bits.shape, strict=True)}
        if len(kept) > 1 and all(len(f.dims) < len(sizes) for f in factors):
            # A product of matrices, whose conjunction could be far larger than any of them.
            terms = [(_signed(f).astype(np.float32), f.dims) for f in factors]
            return jnp.einsum(*itertools.chain(*terms), kept) > 0
        axes = tuple(i for i, d in enumerate(dims) if d not in kept)
        array = self.along(dims)
        return array.any(axes) if isinstance(array, np.ndarray) else lax.reduce_or(array, axes)

    def _complements(self, other: "Mask") -> bool:
        factors = self.factors or ()
        merged = self if len(factors) == 1 else max(factors).bits.derived.get((self, "merged"))
        return merged is not None and ~merged == other

    def _merged(self) -> "Mask":
        return self._memo("merged", lambda: Mask.of(self.along(self.dims), self.dims))

    def _memo(self, key: Any, compute: Callable[[], Any]) -> Any:
        derived = max(self.factors or ()).bits.derived
        if (self, key) not in derived:
            derived[self, key] = compute()
        return derived[self, key]


ALL = Mask(())
NONE = Mask(None)


def union(masks: Iterable[Mask]) -> Mask:
    """The entries of any of the masks."""
    # The widest come first, and may absorb the others without any operation.
    distinct = sorted(dict.fromkeys(masks), key=lambda mask: len(mask.factors or ()))
    return functools.reduce(Mask.__or__, distinct, NONE)


def reshaped(mask: Mask, old: Sequence[int], new: Sequence[int]) -> Mask:
    """A mask of an array of shape `old`, for the same array in shape `new`."""
    if not mask.dims:
        return mask
    if math.prod(old) == 0:
        return ALL
    cuts = set(_prefix_sizes(old)) & set(_prefix_sizes(new))
    groups = list(zip(_groups(old, cuts), _groups(new, cuts), strict=True))
    kept = {a[0]: b[0] for a, b in groups if len(a) == len(b) == 1}
    rest, touched = mask.split([d for d in mask.dims if d not in kept])
    if touched.is_constant:
        return rest.moved(kept)
    groups = [(a, b) for a, b in groups if set(a) & set(touched.dims)]
    source, target = (tuple(itertools.chain(*side)) for side in zip(*groups, strict=True))

    def regrouped() -> Mask:
        array = stretched(touched.along(source), [old[d] for d in source])
        return Mask.of(array.reshape([new[d] for d in target]), target)

    return rest.moved(kept) & touched._memo((tuple(old), tuple(new)), regrouped)


def stretched(array: Any, shape: Sequence[int]) -> Any:
    """Broadcasts axes of length 1, and keeps a NumPy array on the host."""
    if isinstance(array, np.ndarray):
        return np.broadcast_to(array, shape)
    return lax.broadcast_in_dim(array, shape, range(len(shape)))


def _prefix_sizes(shape: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(shape, lambda a, b: a * b))


def _groups(shape: Sequence[int], cuts: Collection[int]) -> list[list[int]]:
    """Runs of axes, other than those of length 1, that end where the size reaches a cut."""
    groups: list[list[int]] = [[]]
    for axis, size in enumerate(_prefix_sizes(shape)):
        if shape[axis] != 1:
            groups[-1].append(axis)
            groups += [[]] if size in cuts else []
    return groups[:-1]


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
