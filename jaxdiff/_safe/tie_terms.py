"""What a derivative lacks when tied vectors are held still, and the tests of whether that is all.

Let g be the code after a decomposition. The term of a pair is its torque, the slope of g as the two
vectors turn, over their gap. At a tie both vanish, and l'Hôpital's rule takes the derivative of
each along a `spread` of the values. Second derivatives of the values have the difference of two
slopes over the gap, and the same rule serves.

Only a g that the choice of basis does not change has these limits. That is tested by its slopes in
generic directions, against those in directions that it must feel.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jaxdiff._core.ir import replaced
from jaxdiff._rule.refusal import guarded
from jaxdiff._safe.clusters import (
    Clusters,
    Direction,
    Factors,
    band,
    flipped,
    gaps,
    held_still,
    involved,
    noises,
    random_like,
    tied_pairs,
)
from jaxdiff._safe.cuts import reroute
from jaxdiff._safe.deferred import Taken
from jaxdiff._safe.remainder import vanishing
from jaxdiff.linalg._ties import resolution

Arrays = Sequence[jax.Array]


class Sequel(NamedTuple):
    """The code after a decomposition. Its methods are functions for `deferred`.

    Attributes:
        fun: From the factors and then other arrays to a list of arrays.
        avals: The types of its results.
        arity: The number of factors.
        reads_vectors: Whether `fun` reads more than the values.
        varying: Which of the other arrays can have derivatives.
        beside: How many of them, the first, are factors of other decompositions.
        judged: Which of its results count for `choose`.
        is_ours: Whether the decomposition is jaxdiff's, which refuses by itself what is wrong.
    """

    fun: Callable[..., list[jax.Array]]
    avals: Sequence[Any]
    arity: int
    reads_vectors: bool
    varying: Sequence[bool]
    beside: int
    judged: Sequence[bool]
    is_ours: bool

    def choose(self, taken: Taken, crowded: jax.Array, a: jax.Array, *rest: jax.Array) -> Arrays:
        """The noise within which values are held together, and 1 for each matrix that has any.

        Gaps in the band are ties if the code is smooth across them.
        """
        factors, others = rest[: self.arity], rest[self.arity :]
        narrow, wide = noises(a, factors)
        is_smooth = is_steep = jnp.zeros_like(crowded)
        if not taken.has_failed:
            is_smooth, is_steep = self._smoothness(factors, others, narrow, wide)
        narrow = jnp.where(is_steep[..., None], 0, narrow)
        noise = jnp.where(is_smooth[..., None], wide, -1 if self.is_ours else narrow)
        is_held = crowded & involved(tied_pairs(factors, noise)).any(axis=-1)
        return jnp.where(is_held[..., None], noise, -1), is_held.astype(noise.dtype)

    def hold(
        self, taken: Taken, held: jax.Array, a: jax.Array, noise: jax.Array, *factors: jax.Array
    ) -> Arrays:
        """The factors, with the derivatives that they have if tied vectors are held still."""
        change, order = _change(a, held), len(taken.moved)
        phases = self.is_ours and jnp.iscomplexobj(a)
        found = held_still(reroute(a, change), factors, noise, phases=phases)
        if order < 2 or len(factors) < 3:
            return found
        # The rule drops what couples a zero singular value to its negative and to the null space.
        # That spoils its vectors at second order, and everything at third.
        null = involved(tied_pairs(factors, noise)[1:])
        lost = null.any(-1, keepdims=True) & (null | (order > 2))
        power = jnp.sum(random_like(a, 9) * change, (-2, -1)).real[..., None] ** order
        unknown = vanishing(jnp.broadcast_to(power, lost.shape), 1, lost)
        values, *sides = flipped(found)
        sides = [q + _like(unknown[..., None, :], q) for q in sides]
        return flipped([values + unknown if order > 2 else values, *sides])

    def missing(
        self, taken: Taken, held: jax.Array, a: jax.Array, noise: jax.Array, *rest: jax.Array
    ) -> Arrays:
        """Zeros, whose derivatives are what those of `fun` lack, or NaN where that is unknown."""
        split = self.arity + len(self.varying)
        factors, others, live = rest[: self.arity], rest[self.arity : split], rest[split:]
        first, order = 2 + self.arity, len(taken.moved)
        moving = [any(first + i in moved for moved in taken.moved) for i in range(len(others))]
        in_matrix = sum(0 in moved for moved in taken.moved)
        terms: Arrays = list(map(ad.zeros_like_aval, self.avals))
        if not in_matrix or (order == 1 and not self.reads_vectors):
            return terms
        # The limit is exact along any path of the other arrays, unless those lack such terms too.
        is_linear = in_matrix == 1 and (order == 1 or not any(moving[: self.beside]))
        change, fixed, wrong = _change(a, held), lax.stop_gradient(others), list(live)
        if not taken.has_failed:
            clusters, at = Clusters(factors, noise), others if is_linear and order > 1 else fixed
            terms = self._limits(factors, at, clusters, change, is_linear)
            strays = self._strays(factors, fixed, clusters, moving, order, is_linear)
            wrong = list(map(jnp.logical_and, live, strays))

        anywhere = functools.reduce(jnp.logical_or, (x.any() for x in wrong), jnp.bool(False))
        if self.is_ours and not taken.is_reverse:  # A tangent that keeps the ties lacks nothing.
            found = held_still(reroute(a, change), factors, noise, guard=True)
            unknown = 0 * _total(jnp.where(held[..., None, None], found[1], 0))
        else:
            unknown = _total(vanishing(change, 1, held[..., None, None] & anywhere))
        # This passes the refusal on to derivatives that mix a held matrix with anything else.
        for x in [a, *compress(others, moving)] if order > 1 else []:
            unknown *= jnp.exp(_total(reroute(jnp.zeros_like(x), x))).astype(unknown.dtype)
        unknown = guarded(_Insistence(), unknown, anywhere, unknown)
        return [y + jnp.where(x, _like(unknown, y), 0) for y, x in zip(terms, wrong, strict=True)]

    def _limits(
        self, factors: Factors, others: Arrays, clusters: Clusters, change: Any, is_linear: bool
    ) -> Arrays:
        coupling = clusters.coupling(change)
        direction = clusters.turn(coupling, clusters.rates)
        if not is_linear:
            direction = direction._replace(values=clusters.repulsion(coupling, clusters.rates))
        moved = direction.at(factors)

        def slope(values: jax.Array) -> Arrays:
            if is_linear:
                vectors = lambda *xs: self.fun(values, *xs, *others)  # noqa: E731
                return jax.jvp(vectors, tuple(factors[1:]), tuple(moved[1:]))[1]
            return jax.jvp(lambda *xs: self.fun(*xs, *others), (values, *factors[1:]), (*moved,))[1]

        return jax.jvp(slope, (factors[0],), (clusters.spread,))[1]

    def _slopes(
        self,
        factors: Factors,
        others: Arrays,
        moving: Sequence[bool],
        directions: Sequence[Direction],
        paths: Sequence[tuple[Direction, float]],
        depth: int,
        by_matrix: bool = False,
    ) -> Iterator[jax.Array]:
        """For each result, the derivatives of its slopes, by order, path and direction.

        A path moves the factors, and the `moving` ones of the other arrays at some speed.
        With `by_matrix` there is one result, each matrix's share of a generic sum of those judged.
        """
        chosen = [x for x, m in zip(others, moving, strict=True) if m]
        sizes = [jnp.where((x != 0) & jnp.isfinite(x), x, 1) for x in chosen]
        steps = [random_like(x, 20 + i) * x for i, x in enumerate(sizes)]

        def slopes(factors: Factors, chosen: Arrays) -> list[Any]:
            def fun(factors: Factors) -> Arrays:
                return self.fun(*factors, *replaced(others, moving, chosen))

            def slope(d: Direction) -> Any:
                return jax.jvp(fun, (factors,), (d.at(factors),))[1]

            def total(factors: Factors) -> jax.Array:
                judged = enumerate(compress(fun(factors), self.judged))
                terms = (_total(_finite(y) * random_like(y, 40 + i)) for i, y in judged)
                return sum(
                    (x.astype(factors[0].dtype) for x in terms), jnp.zeros((), factors[0].dtype)
                )

            def shares(d: Direction) -> Any:
                pairs, rank = zip(gradient, d.at(factors), strict=True), factors[0].ndim - 1
                return [sum((g * x).real.sum(range(rank, x.ndim)) for g, x in pairs)]

            gradient = jax.grad(total)(list(factors)) if by_matrix else ()
            return [jax.vmap(shares if by_matrix else slope)(_stacked(directions))]

        def along(path: tuple[Direction, jax.Array]) -> list[Any]:
            tangents = path[0].at(factors), [x * path[1].astype(x.dtype) for x in steps]

            def deeper(fun: Callable[..., list[Any]], *point: Any) -> list[Any]:
                lower, higher = jax.jvp(fun, point, tangents)
                return [*lower, higher[-1]]

            fun: Callable[..., list[Any]] = slopes
            for _ in range(depth):
                fun = functools.partial(deeper, fun)
            return fun(list(factors), chosen)

        return map(jnp.stack, zip(*jax.vmap(along)(_stacked(paths)), strict=True))

    def _strays(
        self,
        factors: Factors,
        others: Arrays,
        clusters: Clusters,
        moving: Sequence[bool],
        order: int,
        is_linear: bool,
    ) -> Iterator[jax.Array]:
        """The entries that need more than `_limits`. The ties are made exact for this.

        No entry may have a torque, however the other arrays move. Beyond first order it may have
        none as the values part either, and tied values must have equal slopes: while they stay
        tied at second order, and wherever they go at higher ones.
        """
        values, coupling = factors[0], clusters.generic_coupling()
        directions = [clusters.turn(coupling, clusters.rates), *map(clusters.stretch, (1, 2))]
        paths, depth = [(clusters.shift(jnp.zeros_like(values)), 1.0)], order * any(moving)
        if not is_linear:
            apart, *shifts = (random_like(values, seed) for seed in (6, 7, 8))
            directions += [clusters.shift(clusters.repulsion(coupling, clusters.rates))]
            directions += [clusters.shift(jnp.where(clusters.involved, x, 0)) for x in shifts]
            stretch, depth = clusters.stretch(5, everywhere=True), order
            paths = [
                (stretch._replace(values=clusters.joined(apart) * clusters.unit), 1.0),
                (stretch._replace(values=apart * clusters.unit), 1.0),
                (clusters.shift(apart), 0.0),
            ]
        point = clusters.generic_tie(factors)
        for slopes in self._slopes(point, others, moving, directions, paths, depth):
            eps, sizes = _eps(values, slopes), jnp.abs(slopes)
            entries = tuple(range(2, slopes.ndim - 1))
            felt = _finite(sizes[:, :, 1:3].max(axis=2))
            floor = 8 * eps * felt.max(entries, keepdims=True, initial=0)
            is_sound = (sizes[:, :, 0] <= eps ** (2 / 3) * felt + floor).all((0, 1))
            if not is_linear:
                felt = _finite(sizes[:, :, 4:].max(axis=2))
                # Slopes that cancel within the code keep the rounding of their curvature.
                floor = 32 * eps * jnp.maximum(felt[:-1], felt[1:]).max(axis=1, keepdims=True)
                is_level = sizes[:-1, :, 3] <= eps ** (2 / 3) * felt[:-1] + floor
                is_sound &= (is_level[:, :1] if order == 2 else is_level).all((0, 1))
            yield ~is_sound

    def _smoothness(
        self, factors: Factors, others: Arrays, narrow: jax.Array, wide: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """For each matrix, whether the limits are the quotients and lose no second derivative.

        And whether the code is so steep that even a gap within the noise is no tie to it.
        """
        clusters, values = Clusters(factors, wide), factors[0]
        coupling, unit = clusters.generic_coupling(), clusters.unit[..., None, :]
        # A true tie has no quotient to fall back on, so it is judged less strictly.
        pairs = zip(tied_pairs(factors, narrow), clusters.rates, strict=True)
        rates = [jnp.where(tied, rate / 8, rate) for tied, rate in pairs]
        triples = zip(rates, clusters.rates, gaps(values, factors), strict=True)
        both = rates, [rate * inverse * gap / unit for rate, inverse, gap in triples]
        directions = [clusters.shift(clusters.repulsion(coupling, x)) for x in both]
        directions += [clusters.shift(jnp.where(clusters.involved, random_like(values, 6), 0))]
        paths = [(clusters.shift(clusters.spread), 0.0)]
        if self.reads_vectors:
            directions += [clusters.turn(coupling, x) for x in both]
            directions += map(clusters.stretch, (1, 2))
            paths += [(directions[3], 1.0)]
        moving = [x and self.reads_vectors for x in self.varying]

        # Rows 0 and 3 are quotients, 1 and 4 the limits that match them, and the rest are scales.
        (((slope, *_), (spread, *moved)),) = self._slopes(
            factors, others, moving, directions, paths, 1, True
        )
        dtypes = [values.dtype, *(x.dtype for x in compress(self.avals, self.judged))]
        rounding = max(resolution(dtype, values.shape[-1]) for dtype in dtypes)
        is_level = _peak(slope[:1] - spread[1:2]) <= rounding * _peak(slope[2:3], spread[:1])
        if not moved:
            return is_level, jnp.zeros_like(is_level)
        width = max(map(band, dtypes))
        error, scale = _peak(slope[3:4] - spread[4:5]), _peak(slope[5:], spread[3:4])
        is_steady = _peak(moved[0][3:4]) <= 32 * width * _peak(moved[0][5:], spread[3:])
        has_limit = _peak(spread[3:4]) > width * _peak(spread[5:])
        # Unequal slopes cost the Hessian, which is no loss if a limit has cost it already.
        is_smooth = (error <= rounding * scale) & is_steady & (is_level | has_limit)
        tie = [clusters.joined(values), *factors[1:]]
        ((_, (at_tie,)),) = self._slopes(tie, others, moving, directions[4:5], paths[:1], 1, True)
        # The quotient must lie among the limits, or else it is only rounding.
        change = _peak(at_tie - spread[4:5])
        is_steep = (change > _peak(spread[4:5]) / 100) & (_peak(slope[3:4] - at_tie) <= 4 * change)
        return is_smooth & ~is_steep, is_steep


def _change(a: jax.Array, held: jax.Array) -> jax.Array:
    """Zeros with the derivatives of the matrices that are `held`."""
    return jnp.where(held[..., None, None], reroute(jnp.zeros_like(a), a), 0)


def _like(x: jax.Array, y: jax.Array) -> jax.Array:
    """A real `x` in each part of the dtype of `y`."""
    x = x.astype(y.real.dtype)
    return lax.complex(x, x) if jnp.iscomplexobj(y) else x


@dataclasses.dataclass(frozen=True)
class _Insistence:
    """Refuses whatever the cotangent. Even one of zero may have a slope, and so a limit."""

    sinks: ClassVar[int] = 0

    def tangents(self, order: Any, facts: jax.Array, tangents: jax.Array) -> jax.Array:
        return tangents

    def cotangents(self, order: Any, facts: jax.Array, used: Any, cotangents: jax.Array) -> Any:
        return jnp.where(facts, 1, jnp.zeros_like(cotangents))


def _total(x: jax.Array) -> jax.Array:
    return jnp.sum(x.real + x.imag if jnp.iscomplexobj(x) else x)


def _stacked(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *xs: jnp.stack(xs), *trees)


def _eps(*arrays: jax.Array) -> float:
    return max(float(jnp.finfo(x.dtype).eps) for x in arrays)


def _finite(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def _peak(*arrays: jax.Array) -> jax.Array:
    """The largest finite magnitude along the first axis."""
    return _finite(jnp.abs(jnp.concatenate(arrays))).max(0)
