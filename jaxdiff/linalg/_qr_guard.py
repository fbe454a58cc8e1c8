"""Refuses the derivatives of `qr` that would have to make a dependent column independent.

The vector of such a column is held still, so Q R cannot follow it out of the span of Q, and R
follows it within that span only by entries below the diagonal.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxdiff._branch import quick_if
from jaxdiff._entrywise import largest_part, reciprocal_or_zero
from jaxdiff._rule.refusal import Order, spoiled
from jaxdiff.linalg._algebra import adjoint, column_maxima
from jaxdiff.linalg._basis import Motion
from jaxdiff.linalg._coarse import TF32, product_rounding
from jaxdiff.linalg._ties import extra_eps
from jaxdiff.linalg._triangular import dependent_columns


class Columns(NamedTuple):
    """What is known of the columns."""

    sizes: jax.Array  # The largest entry of each column of R. The rest is for the leading ones.
    pivots: jax.Array
    dependent: jax.Array
    close: jax.Array  # So nearly dependent that a loss of few digits loses those of its term.

    @classmethod
    def of(cls, r: jax.Array, height: int, noise: float, given: DTypeLike) -> "Columns":
        square = r[:, : len(r)]
        free = jnp.arange(len(r)) < height - 1  # The last vector of a basis has nowhere to turn.
        dependent = free & dependent_columns(square, noise)
        pivots = jnp.diagonal(r).real
        coarse = product_rounding(pivots, given)
        width = 4 * extra_eps(given) if coarse is None else 16 * coarse
        close = free & dependent_columns(square, width) & ~dependent
        return cls(column_maxima(r), pivots, dependent, close)


@dataclasses.dataclass(frozen=True)
class TangentGuard:
    """For the matrix, Q and R."""

    share: float  # The part of a tangent that may be rounding.
    sinks: ClassVar[int] = 0

    def tangents(self, order: Order, facts: Columns, tangents: Any) -> Any:
        da, dq, dr = tangents
        k = len(dr)
        lower, reach, sizes = (
            jnp.tri(k, dr.shape[1], dtype=bool),
            column_maxima(da)[:k],
            facts.sizes[:k],
        )
        # A column follows those that it depends on, and takes on their rounding.
        pace = jax.lax.cummax(
            jnp.where(facts.dependent | facts.close, 0, reach * reciprocal_or_zero(sizes))
        )
        bound = self.share * (reach + pace * sizes)
        refused = facts.dependent & (column_maxima(jnp.where(lower, dr, 0))[:k] > bound)
        dr = spoiled(dr, lower & jnp.pad(refused, (0, dr.shape[1] - k))[None])
        if order is Order.OUTER:  # The inner derivative has asked whether the loss sees the vector.
            return da, dq, dr
        refused |= facts.close & (column_maxima(dq) * facts.pivots > bound)
        return da, spoiled(dq, refused[None]), dr

    def cotangents(self, order: Order, facts: Columns, used: Any, cotangents: Any) -> Any:
        return cotangents


@dataclasses.dataclass(frozen=True)
class CotangentGuard:
    """For Qᴴ A and the motion of Q, whose cotangent is by then net of what R takes back."""

    share: float  # The part of a cotangent that may be rounding.
    is_single: bool  # Whether a column can be `close` for coarse products, and not for its dtype.
    sinks: ClassVar[int] = 1

    def tangents(self, order: Order, facts: Columns, tangents: Any) -> Any:
        return tangents

    def cotangents(
        self, order: Order, facts: Columns, used: Any, cotangents: tuple[jax.Array, Motion]
    ) -> Any:
        by_r, plain = cotangents[0], ~(facts.dependent | facts.close)
        refused = quick_if(
            plain, lambda: ~plain, lambda: self._refused(order, facts, used, cotangents)
        )
        return spoiled(by_r, jnp.pad(refused, (0, by_r.shape[1] - len(by_r)))[None]), cotangents[1]

    def _refused(
        self, order: Order, facts: Columns, used: Any, cotangents: tuple[jax.Array, Motion]
    ) -> jax.Array:
        by_r, (inside, outside) = cotangents
        k, pull = len(by_r), column_maxima(by_r)
        sloped = largest_part(jnp.diagonal(by_r)) > self.share * pull[:k]
        if outside is None:  # Entries below the diagonal serve, unless the loss drops them.
            sloped &= bool(used[1].inside) & (column_maxima(jnp.tril(by_r, -1))[:k] == 0)
        else:  # The vector is generic, so its slope shows one outside the span too.
            sloped &= bool(used[1].outside)
        refused, padding = facts.dependent & sloped, facts.sizes[:k] == 0
        if order is not Order.OUTER:
            rest = [] if outside is None else [outside]
            torque = column_maxima(jnp.tril(inside - adjoint(inside), -1), *rest)
            size = jnp.max(column_maxima(inside, *rest)) + jnp.sum(pull * facts.sizes)
            refused |= facts.dependent & ~padding & (torque > self.share * size)
            share: Any = self.share
            close = facts.close
            if self.is_single:  # A coarse product may by chance leave a torque as small as this.
                share = jnp.minimum(share, facts.pivots * reciprocal_or_zero(facts.sizes[:k]) / 128)
                # One far above its rounding is the loss's own, and keeps its digits.
                close &= (torque < 16 * TF32 * size) | order.is_inner
            refused |= close & (torque > share * size)
        # The term belongs to the column and to those that it depends on.
        spreads = refused if order.is_inner else refused & ~padding
        return refused | (jax.lax.cummax(spreads.astype("int8"), reverse=True) > 0)
