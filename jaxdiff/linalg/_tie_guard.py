"""Refuses the derivatives of `eigh` and `svd` that need a term which their rules leave out.

The rules hold tied vectors still. With G the true gradient in the basis of the vectors, they then
give the diagonal of a cluster's block, and zero for the rest of it. That is right in two cases:

- The loss does not care how the vectors turn, and the block of G is a multiple of the identity. The
  basis is generic, so the cotangents of the tied values are then equal, and otherwise not.
- The tangent keeps the tie, which is to say that its own block is a multiple of the identity.

Reverse mode tests the first, and forward mode the second. A zero singular value is tied with its
own negative, so its block must be zero.

Near a tie the rules keep their terms, of size 1 / gap at first order and 1 / gap² at second. In a
loss that is smooth in the matrix these cancel, and it is refused if that leaves no digits.
`_coarse` adds the same test for the rounding of a GPU's products.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxdiff._branch import quick_if
from jaxdiff._entrywise import largest_part, reciprocal_or_zero, settled
from jaxdiff._rule.refusal import Order, guarded, spoiled
from jaxdiff.linalg._algebra import adjoint, column_maxima, real_diagonal
from jaxdiff.linalg._basis import Motion
from jaxdiff.linalg._coarse import Coarse, CoarseTests
from jaxdiff.linalg._ties import Sides, Spectrum, extra_eps, resolution

Motions = tuple[Motion, ...]
Terms = tuple[jax.Array, jax.Array, Motions]  # The matrix, M, and the motion of each side.


def guarded_at_ties(
    terms: Terms,
    spectrum: Spectrum,
    sides: Sides,
    given: DTypeLike,
    span_only: bool,
    coarse: Coarse | None = None,
) -> tuple[jax.Array, Motions]:
    """Returns M and the motions. Without `coarse`, the products around them have all digits."""
    a, m, motions = terms
    k, noise = len(m), resolution(a.dtype, max(a.shape))
    if not k:
        return m, motions
    sizes, tied = jnp.abs(spectrum.values), spectrum.tied(k)
    kept, top, cut = Spectrum(*(x[:k] for x in spectrum)), jnp.max(sizes), tied[k:].any(axis=0)
    # A lone zero of a real square matrix has no other vector to turn to.
    alone = a.shape[0] == a.shape[1] and not jnp.iscomplexobj(a)
    null = kept.null & (tied.sum(axis=0) > int(alone) if len(sides) == 2 else cut)
    # Small values that trail off into rounding are real. Only after a clear drop are they zeros.
    level = jnp.max(jnp.where(spectrum.null, sizes, 0))
    least = jnp.min(jnp.where(spectrum.null, top, sizes))
    clear = (level <= noise / 16 * top) & (least >= jnp.sqrt(level) * jnp.sqrt(top))
    supports = tuple(largest_part(q[:, :k]) > noise for q in sides)
    facts = _Facts(kept, top, cut, null, cut & (kept.exact | (null & clear)), supports, coarse)
    eps = float(jnp.finfo(a.dtype).eps)
    guard = _TieGuard(eps, extra_eps(given) or eps, noise, k < len(sizes), span_only)
    return guarded(guard, terms, facts, m)[1:]


class _Facts(NamedTuple):
    """What is known of each kept value."""

    spectrum: Spectrum
    top: jax.Array  # The largest magnitude.
    cut: jax.Array  # It is tied with one that is dropped.
    null: jax.Array  # It is a zero whose block must vanish.
    arbitrary: jax.Array  # The cut is through a true tie, where no derivative exists.
    supports: tuple[jax.Array, ...]  # For each side, the rows on which its vector is not zero.
    coarse: Coarse | None

    @property
    def minor(self) -> jax.Array:
        return jnp.abs(self.spectrum.values) <= self.top / 16

    @property
    def inverse_gaps(self) -> jax.Array:
        return jnp.abs(self.spectrum.inverse_gaps(len(self.cut)))

    def too_coarse(self, order: Order, test: Callable[[CoarseTests], jax.Array]) -> jax.Array:
        """Runs a test for coarse products. A CPU has none, and need not compile it."""
        nothing = jnp.zeros_like(self.cut)
        if self.coarse is None:
            return nothing
        tests = CoarseTests(*self.coarse, self.spectrum, self.supports[0], order.is_inner)
        return lax.platform_dependent(cpu=lambda: nothing, default=lambda: test(tests))


class _Load(NamedTuple):
    """The sizes of a cotangent's parts, for each kept value or each pair of them."""

    slopes: jax.Array  # The cotangents of the values, with their signs.
    torque: jax.Array  # What turns a pair of vectors into each other, on all sides together.
    opposed: jax.Array  # What turns the two sides against each other.
    pull: jax.Array  # The whole cotangent of a vector.
    outward: jax.Array  # Its part outside the kept vectors.
    tail: jax.Array  # Whether this is a small value of a truncation, in a matrix with rounding.


@dataclasses.dataclass(frozen=True)
class _TieGuard:
    eps: float
    loss_eps: float  # Coarser if the results are in half precision.
    noise: float  # The `resolution` of the decomposition.
    truncated: bool
    span_only: bool
    sinks: ClassVar[int] = 2

    def tangents(self, order: Order, facts: _Facts, tangents: Terms) -> Terms:
        da, dm, motions = tangents
        slopes, reach = real_diagonal(dm), self._met(facts, column_maxima(da.T))
        bound = self.loss_eps ** (2 / 3) * (reach + jnp.abs(slopes))
        # The tail of a decaying spectrum moves far faster than its size.
        bound += jnp.where(facts.minor & ~facts.spectrum.exact, 3 * math.sqrt(self.eps) * reach, 0)
        splits = jnp.maximum(_off_diagonal(largest_part(dm)), _differences(slopes)) > _sums(bound)
        free = facts.null if order is Order.OUTER else facts.null | facts.cut
        pairs = free[None] & free[:, None] if self.span_only else self._tied(facts)
        refused = jnp.any(splits & pairs, axis=0) | (free & (jnp.abs(slopes) > bound))
        vectors = refused
        if not self.span_only and order in (Order.ONLY, Order.INNER):
            fast_values, fast_vectors = self._too_fast(
                order, facts, motions[0].inside, reach, bound
            )
            refused, vectors = refused | fast_values, refused | fast_vectors
        if order in (Order.ONLY, Order.INNER):
            couplings = largest_part(motions[0].inside) * _differences(facts.spectrum.values)
            turning = (couplings > _sums(bound)) & (not self.span_only)
            vectors |= facts.too_coarse(order, lambda x: x.tangents(motions[0], slopes, turning))
        if not self.span_only and self.loss_eps > self.eps:
            # Zeros that half precision has lifted must not turn by its rounding over their gaps.
            lifted = jnp.abs(facts.spectrum.values) < self.loss_eps * facts.spectrum.reach
            still = _off_diagonal(lifted[None] & lifted[:, None])
            motions = tuple(x._replace(inside=jnp.where(still, 0, x.inside)) for x in motions)
        # A first derivative of the values is right for any symmetric function of them. Under an
        # outer one, `cotangents` answers for the vectors.
        if order is not Order.ONLY:
            dm = _spoiled_diagonal(dm, refused)
        if order is not Order.OUTER:
            motions = tuple(x._replace(inside=spoiled(x.inside, vectors[None])) for x in motions)
        return da, dm, motions

    def _too_fast(
        self, order: Order, facts: _Facts, turns: jax.Array, reach: jax.Array, bound: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Which values, and which vectors, a smooth loss would cancel to noise."""
        spectrum, rates = facts.spectrum, largest_part(turns)
        gaps, limit = _differences(spectrum.values), self._limit(order, len(turns))
        moving = (rates * gaps > _sums(bound)) & ~spectrum.tied(len(turns))
        # The tangent's own rate, unless a large value that it leaves alone makes that tiny.
        pace = jnp.maximum(jnp.max(reach) * reciprocal_or_zero(facts.top), 1)
        if order is Order.INNER:
            fast = (rates > limit * pace) | (2 * limit * gaps < _sums(jnp.abs(spectrum.values)))
        else:
            fast = (2 * limit * gaps < _sums(spectrum.reach)) & (self.loss_eps > self.eps)
        # The values' second derivatives grow only as the vectors' first.
        racing = rates > self._limit(Order.ONLY, len(turns)) / 16 * pace
        return jnp.any(moving & racing, axis=0), jnp.any(moving & fast, axis=0)

    def cotangents(self, order: Order, facts: _Facts, used: Terms, cotangents: Terms) -> Terms:
        # A loss that reads no vector is symmetric in the values, or else it has a kink at a tie.
        read = [bool(x.inside) for x in used[2]]
        if order is Order.ONLY and not any(read):
            return cotangents
        by_a, by_m, motions = cotangents
        limit = self._limit(order, len(by_m)) ** 0.6  # Below it no test can fail.
        plain = ~(self._tied(facts) | (facts.top * facts.inverse_gaps > limit)).any(axis=0)
        plain &= ~(facts.cut | facts.null)
        nothing = ~plain, jnp.zeros_like(by_m, bool)
        tests = functools.partial(self._refused, order, facts, read, by_m, motions)
        refused, idle = quick_if(plain, lambda: nothing, tests)
        if order.is_inner:  # From here a NaN reaches every second derivative.
            by_m = _spoiled_diagonal(by_m, refused)
        # A refused term lies in the rows of its cluster's vectors, and spares what they pad.
        rows = [jnp.any(support & refused[None], axis=1) for support in facts.supports]
        return spoiled(by_a, rows[0][:, None] & rows[-1][None]), by_m, _without(motions, idle)

    def _refused(
        self, order: Order, facts: _Facts, read: list[bool], by_m: jax.Array, motions: Motions
    ) -> tuple[jax.Array, jax.Array]:
        """Which vectors have a term that is missing, and which pairs one that is only rounding."""
        # XLA would take seconds to fold the tests of a large cotangent that is constant.
        by_m, motions = jax.tree.map(settled, (by_m, motions))
        load, tied = self._load(order, facts, by_m, motions), self._tied(facts)
        dust, idle = self._dust(order, facts, load), jnp.zeros_like(by_m, bool)
        unequal, sloped = self._slopes(facts, load, dust)
        refused = jnp.any(unequal & tied, axis=0) | (sloped & (facts.null | facts.cut) & all(read))
        refused &= ~facts.arbitrary
        # Part of an outer derivative's torque passes by this guard.
        turning = any(read) and order is not Order.OUTER
        if turning:
            refused |= self._turned(facts, load, dust) & ~facts.spectrum.exact
        if turning and not self.span_only:
            lost = self._cancelled(order, facts, load)
            if order is Order.ONLY:
                parts = functools.reduce(jnp.add, [largest_part(x.inside) for x in motions])
                rounding = jnp.where(lost, self._rounding(load), 4 * self.loss_eps * parts)
                idle = _off_diagonal(~unequal & (load.torque <= jnp.maximum(rounding, rounding.T)))
            refused |= jnp.any(lost & ~idle, axis=0)
        if turning:
            torque = jnp.where(idle | self.span_only, 0, load.torque)
            # A loss that treats two values alike most likely has no torque but its rounding.
            cap = jnp.where((unequal | order.is_inner) & (not self.span_only), jnp.inf, torque)
            refused |= facts.too_coarse(
                order, lambda x: x.cotangents(motions, load.slopes, torque, cap)
            )
        return refused | jnp.any(tied & refused[:, None], axis=0), idle

    def _load(self, order: Order, facts: _Facts, by_m: jax.Array, motions: Motions) -> _Load:
        slopes, skews = real_diagonal(by_m), [x.inside - adjoint(x.inside) for x in motions]
        torque, opposed = map(largest_part, (sum(skews[1:], skews[0]), skews[0] - skews[-1]))
        outward = column_maxima(0 * slopes[None], *jax.tree.leaves([x.outside for x in motions]))
        pull = column_maxima(outward[None], *(x.inside for x in motions))
        unread = (slopes == 0) & ((pull == 0) | (order is Order.OUTER))
        # A loss that ignores the smallest value has made a truncation of its own.
        sizes = jnp.abs(facts.spectrum.values)
        tail = facts.minor & (self.truncated | jnp.any(unread & (sizes == jnp.min(sizes))))
        return _Load(slopes, torque, opposed, pull, outward, tail & ~facts.spectrum.exact.all())

    def _dust(self, order: Order, facts: _Facts, load: _Load) -> jax.Array:
        """For each value of a tail, the change of the loss that counts as none.

        In a loop that truncates, the cotangent dies away from step to step until it is only what
        rounding has left of a larger one. It then fits no tie, and nothing but its size tells so.
        An outer derivative has divided it by the gaps once more.
        """
        size = self._nearby(facts, load.pull + jnp.abs(load.slopes) * facts.spectrum.reach)
        least = self.eps ** (0.5 if order is Order.OUTER else 0.8) * jnp.minimum(facts.top, 1)
        return jnp.where(load.tail & ~facts.spectrum.exact, least + math.sqrt(self.eps) * size, 0)

    def _slopes(self, facts: _Facts, load: _Load, dust: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Which pairs of values have cotangents that differ, and which values have one at all."""
        sizes = jnp.abs(load.slopes)
        terms = [sizes[None], load.outward[None] * reciprocal_or_zero(facts.top)]
        if not self.span_only:
            terms.append(load.torque * facts.inverse_gaps)
        floor = self.noise * self._nearby(facts, column_maxima(*terms))
        floor += dust * reciprocal_or_zero(facts.spectrum.reach)
        unequal = _differences(load.slopes) > _sums(self.eps ** (2 / 3) * sizes + floor)
        if self.loss_eps > self.eps:  # With three digits, cotangents are often equal by chance.
            unequal |= _sums(jnp.where(load.pull > 0, sizes, 0)) > _sums(floor)
        return unequal, sizes > floor

    def _turned(self, facts: _Facts, load: _Load, dust: jax.Array) -> jax.Array:
        """Which vectors the loss would turn towards one that they are tied with."""
        floor = self.noise * self._nearby(facts, load.pull) + dust
        bound = self._rounding(load) + _sums(floor)
        turns = self._tied(facts) & (load.torque > bound)
        turns |= facts.spectrum.tied(len(floor), sign=1) & (load.opposed > bound)
        leaves = load.outward > floor + 4 * self.loss_eps * load.pull
        return turns.any(axis=0) | (leaves & (facts.cut | facts.null))

    def _cancelled(self, order: Order, facts: _Facts, load: _Load) -> jax.Array:
        """The pairs whose terms are so much larger than the result that their rounding is too."""
        nearness, largest = facts.top * facts.inverse_gaps, jnp.max(load.pull)
        limit, term = self._limit(order, len(nearness)), load.torque * nearness
        if order is Order.ONLY:
            result = jnp.maximum(term, jnp.max(load.pull + jnp.abs(load.slopes) * facts.top))
            lost = _sums(load.pull) / 2 * nearness > limit * result
        else:
            # A gradient that is steep on the scale of the matrix curves on that of its own values.
            own = facts.top * reciprocal_or_zero(_sums(jnp.abs(facts.spectrum.values)))
            result = jnp.where(term > 32 * largest, term * own, largest)
            lost = _sums(load.pull) * own * (nearness / limit) ** 2 > result
        faint = load.tail & (load.pull <= self.eps**0.5 * jnp.minimum(facts.top, 1))
        return lost & ~(faint[None] & faint[:, None])

    def _limit(self, order: Order, k: int) -> float:
        """The largest ratio of scale to gap that leaves a result of this order its digits."""
        return 1 / 6 / self.loss_eps if order is Order.ONLY else k / 24 / math.sqrt(self.loss_eps)

    def _rounding(self, load: _Load) -> jax.Array:
        """The torque that the loss's own rounding may leave on each pair."""
        root = jnp.sqrt(load.pull)
        return max(4 * self.loss_eps, self.eps ** (2 / 3)) * root[None] * root[:, None]

    def _tied(self, facts: _Facts) -> jax.Array:
        """The pairs of kept vectors that the caller gets one by one, and the rule holds still."""
        return _off_diagonal(facts.spectrum.tied(len(facts.cut))) & (not self.span_only)

    def _nearby(self, facts: _Facts, sizes: jax.Array) -> jax.Array:
        """The largest of `sizes` among the vectors that share a row with each."""
        return self._met(facts, jnp.max(jnp.where(facts.supports[0], sizes[None], 0), axis=1))

    def _met(self, facts: _Facts, rows: jax.Array) -> jax.Array:
        """The largest of `rows` that each vector meets. Its rounding errors meet them all."""
        rows = rows[:, None]
        return jnp.max(jnp.where(facts.supports[0], rows, self.noise * rows), axis=0)


def _without(motions: Motions, pairs: jax.Array) -> Motions:
    """Removes the torque on these pairs."""
    opposed = (motions[0].inside - motions[-1].inside) / 2
    rests = zip(motions, (opposed, -opposed), strict=False)
    return tuple(x._replace(inside=jnp.where(pairs, rest, x.inside)) for x, rest in rests)


def _spoiled_diagonal(m: jax.Array, where: jax.Array) -> jax.Array:
    return spoiled(m, jnp.eye(len(m), dtype=bool) & where[None])


def _sums(x: jax.Array) -> jax.Array:
    return x[None] + x[:, None]


def _differences(x: jax.Array) -> jax.Array:
    return jnp.abs(x[None] - x[:, None])


def _off_diagonal(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.eye(len(x), dtype=bool), jnp.zeros_like(x), x)
