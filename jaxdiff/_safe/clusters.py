"""Perturbation theory within the clusters of tied values of a batch of matrices.

Two vectors of a cluster turn into each other at a rate of their coupling over their gap. An SVD has
two more kinds of gap: sⱼ + sᵢ, across which U and V turn against each other, and sⱼ itself, across
which they leave the span of a thin factor.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdiff.linalg._algebra import adjoint, product, real_diagonal
from jaxdiff.linalg._basis import generic, moving, with_fixed_phases
from jaxdiff.linalg._eigh_rule import moving_eigenpairs
from jaxdiff.linalg._svd_rule import moving_triple
from jaxdiff.linalg._tie_guard import guarded_at_ties
from jaxdiff.linalg._ties import Spectrum, measured, resolution

Factors = Sequence[jax.Array]  # The values, and then V for `eigh`, or U and Vᴴ for `svd`.


def each(fun: Callable[..., Any], a: jax.Array) -> Callable[..., Any]:
    """Maps a function over the batch axes of `a`."""
    return functools.reduce(lambda f, _: jax.vmap(f), a.shape[:-2], fun)


def flipped(factors: Sequence[jax.Array]) -> list[jax.Array]:
    """Turns Vᴴ into V, or back."""
    return [*factors[:2], *map(adjoint, factors[2:])]


def random_like(x: jax.Array, seed: int) -> jax.Array:
    return generic((x.size, 1), x.dtype, 16 * seed).reshape(x.shape)


def band(dtype: Any) -> float:
    """Below this relative gap, l'Hôpital's rule keeps more digits than a division does."""
    return math.sqrt(jnp.finfo(dtype).eps) / 4


def is_crowded(a: jax.Array, factors: Factors) -> jax.Array:
    """Whether a matrix may have a tie, or a gap within the band. It reads the values alone."""
    values, is_svd = factors[0], len(factors) == 3
    if is_svd and (a.shape[-2] != a.shape[-1] or jnp.iscomplexobj(a)):
        values = jnp.concatenate([values, -values[..., -1:]], -1)
    top = jnp.maximum(jnp.abs(values[..., :1]), jnp.abs(values[..., -1:]))
    width = max(band(a.dtype), resolution(a.dtype, max(a.shape[-2:])))
    return jnp.any(jnp.abs(jnp.diff(values)) <= width * top, axis=-1) & jnp.isfinite(top[..., 0])


def noises(a: jax.Array, factors: Factors) -> tuple[jax.Array, jax.Array]:
    """For each value, half the widest gap that is a tie, and half the widest in the band."""
    values, *sides = flipped(factors)
    spectrum = each(measured, a)(a, sides[0], values, sides[-1])
    return spectrum.noise, jnp.maximum(spectrum.noise, band(a.dtype) / 2 * spectrum.reach)


def held_still(
    a: jax.Array, factors: Factors, noise: jax.Array, *, phases: bool = False, guard: bool = False
) -> Factors:
    """The factors as functions of `a`, in which tied vectors do not turn into each other.

    Args:
        a: The matrices.
        factors: Their factors, which have no derivatives.
        noise: See `tied_pairs`.
        phases: Whether the phases stay fixed as those of jaxdiff's ops do.
        guard: Whether the derivatives must pass the tests of those ops.
    """

    def follow(a: jax.Array, noise: jax.Array, values: jax.Array, *sides: jax.Array) -> Factors:
        spectrum = Spectrum(values, noise, noise < 0, noise)
        rule: Any = moving_eigenpairs if len(sides) == 1 else moving_triple
        m, motion = rule(len(values), False, a, *sides, spectrum)
        motions = (motion,) if len(sides) == 1 else motion
        if guard:
            spectrum = measured(lax.stop_gradient(a), sides[0], values, sides[-1])
            spectrum = spectrum._replace(noise=noise)
            m, motions = guarded_at_ties((a, m, motions), spectrum, sides, a.dtype, False)
        sides = tuple(map(moving, sides, motions))
        return [real_diagonal(m), *(with_fixed_phases(*sides) if phases else sides)]

    return flipped(each(follow, a)(a, noise, *flipped(factors)))


def gaps(x: jax.Array, factors: Factors) -> list[jax.Array]:
    """The gaps of values `x`, of each kind that these factors have."""
    shapes = [q.shape for q in flipped(factors)[1:]]
    kinds = len(shapes) + len(set(shapes)) - 1
    return [_columns(x) - _rows(x), _columns(x) + _rows(x), _columns(x)][:kinds]


def tied_pairs(factors: Factors, noise: jax.Array) -> list[jax.Array]:
    """Which gaps are within the `noise` of their values. A negative noise makes no ties."""
    distinct = lax.broadcast_to_rank(~jnp.eye(noise.shape[-1], dtype=bool), noise.ndim + 1)
    widths = [_columns(noise) + _rows(noise)] * 2 + [_columns(noise)]
    counts: list[Any] = [distinct, distinct | jnp.iscomplexobj(factors[1]), True]
    triples = zip(gaps(factors[0], factors), widths, counts, strict=False)
    return [(jnp.abs(gap) <= width) & count for gap, width, count in triples]


def involved(pairs: Sequence[jax.Array]) -> jax.Array:
    """The values that are in one of these pairs."""
    return functools.reduce(jnp.logical_or, pairs).any(axis=-2)


class Direction(NamedTuple):
    """A change of the values, and of each side Q as Q `inside` + `outside`."""

    values: jax.Array
    inside: list[jax.Array]
    outside: list[jax.Array]  # Square factors have none.

    def at(self, factors: Factors) -> Factors:
        sides = list(map(product, flipped(factors)[1:], self.inside))
        return flipped(
            [self.values, *(map(jnp.add, sides, self.outside) if self.outside else sides)]
        )


class Coupling(NamedTuple):
    """What a change of the matrix couples: pairs of vectors, and vectors to their outside."""

    inside: list[jax.Array]  # The Hermitian part of Uᴴ dA V, and for an SVD the rest.
    outside: list[jax.Array]


class Clusters:
    """The ties among some values. A list of gaps, pairs or rates has an array for each kind of gap.

    Attributes:
        involved: The values that have a tie.
        spread: A change of the values that splits every tie, and moves no other value.
        rates: 1 / gap at the ties once they are spread, and 0 elsewhere.
        unit: The scale of each cluster's values.
    """

    def __init__(self, factors: Factors, noise: jax.Array) -> None:
        values, *self._sides = flipped(factors)
        pairs, n = tied_pairs(factors, noise), noise.shape[-1]
        self._is_thin, self.involved = len(pairs) == 3, involved(pairs)
        self._square = self._sides[0][..., :n, :]

        # Ties need not be transitive, so a cluster is a run of values that no tie leaves.
        index = lax.broadcasted_iota(noise.dtype, noise.shape, noise.ndim - 1)
        far = jnp.max(jnp.where(pairs[0], _rows(index), _columns(index)), axis=-2)
        ends = jnp.where(lax.cummax(far, far.ndim - 1) == index, index, n)
        last = lax.cummin(ends, far.ndim - 1, reverse=True)
        self._same = _rows(last) == _columns(last)
        self._null = self._largest(involved(pairs[1:])) if pairs[1:] else index < 0
        self.spread = jnp.where(self._null, n - index, (last - self._largest(-index)) / 2 - index)
        self.rates = [
            jnp.where(tied, 1 / jnp.where(tied, gap, 1), 0)
            for tied, gap in zip(pairs, gaps(self.spread, factors), strict=True)
        ]
        scales = (
            self._largest(noise) / band(noise.dtype) * 2,
            jnp.abs(values).max(-1, keepdims=True),
        )
        self.unit = jnp.select([x > 0 for x in scales], scales, 1)

    def joined(self, x: jax.Array) -> jax.Array:
        """Values near `x` that have each tie exactly."""
        return jnp.where(self._null, 0, self._largest(x))

    def generic_tie(self, factors: Factors) -> Factors:
        """Factors that have each tie exactly, in a basis that the code cannot favour."""
        x = jnp.where(self._same & _columns(self.involved), random_like(self._square, 30), 0)
        eye = lax.broadcast_to_rank(jnp.eye(x.shape[-1], dtype=x.dtype), x.ndim)
        turn = (x - adjoint(x)) / (4 * math.sqrt(x.shape[-1]))
        rotation = jnp.linalg.solve(eye - turn, eye + turn)
        return flipped([self.joined(factors[0]), *(product(q, rotation) for q in self._sides)])

    def coupling(self, change: jax.Array) -> Coupling:
        u, v = self._sides[0], self._sides[-1]
        images = [product(change, v), *([product(adjoint(change), u)] if self._is_thin else [])]
        return self._split(product(adjoint(u), images[0]), images)

    def generic_coupling(self) -> Coupling:
        images = [random_like(q, 0) for q in self._sides if self._is_thin]
        return self._split(2 * jnp.triu(random_like(self._square, 1)), images)

    def turn(self, coupling: Coupling, rates: Sequence[jax.Array]) -> Direction:
        """How the vectors move, to first order."""
        common, *opposed = map(_scaled, coupling.inside, rates)
        inside = [common + opposed[0], common - opposed[0]] if opposed else [common]
        outside = [_scaled(x, rates[-1]) for x in coupling.outside]
        return Direction(jnp.zeros_like(self.spread), inside, outside)

    def repulsion(self, coupling: Coupling, rates: Sequence[jax.Array]) -> jax.Array:
        """How the values move, to second order."""
        terms = [_squared(x) * rate for x, rate in zip(coupling.inside, rates, strict=False)]
        terms += [_squared(x) * rates[-1] / 2 for x in coupling.outside]
        return functools.reduce(jnp.add, [term.sum(axis=-2) for term in terms])

    def shift(self, values: jax.Array) -> Direction:
        """A change of the values alone, in their units."""
        outside = [jnp.zeros_like(q) for q in self._sides if self._is_thin]
        inside = [jnp.zeros_like(self._square)] * len(self._sides)
        return Direction(values * self.unit, inside, outside)

    def stretch(self, seed: int, *, everywhere: bool = False) -> Direction:
        """A change of the tied vectors that is no rotation, so a loss that reads them feels it."""
        block = everywhere or self._same & _columns(self.involved)
        inside = [
            jnp.where(block, random_like(self._square, 2 * seed + i), 0)
            for i in range(len(self._sides))
        ]
        return self.shift(jnp.zeros_like(self.spread))._replace(inside=inside)

    def _split(self, k: jax.Array, images: list[jax.Array]) -> Coupling:
        inside = [(k + adjoint(k)) / 2, (k - adjoint(k)) / 2][: len(self._sides)]
        outside = [
            x - product(q, product(adjoint(q), x)) if q.shape != k.shape else jnp.zeros_like(q)
            for q, x in zip(self._sides, images, strict=False)
            if self._is_thin
        ]
        return Coupling(inside, outside)

    def _largest(self, x: jax.Array) -> jax.Array:
        """The largest of `x` in the cluster of each value."""
        return jnp.max(jnp.where(self._same, _rows(x), _columns(x)), axis=-2)


def _rows(x: jax.Array) -> jax.Array:
    return x[..., :, None]


def _columns(x: jax.Array) -> jax.Array:
    return x[..., None, :]


def _scaled(x: jax.Array, rates: jax.Array) -> jax.Array:
    return x * rates.astype(x.dtype)


def _squared(x: jax.Array) -> jax.Array:
    return (x * x.conj()).real
