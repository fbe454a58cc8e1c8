"""Sums within segments that stay accurate however long a segment is.

A scatter adds one term after another, so its error grows with the length, and float32 stops
counting at 2²⁴. Here each segment gets slots in proportion to its length. Its rows are dealt among
them, and they are then merged as a tree, so that no sum has many more than `_FAN` terms.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_FAN = 32


class Grouping(NamedTuple):
    """A route from rows to segments: at each step, where every item goes, among how many places."""

    steps: list[tuple[jax.Array, int]]

    def total(self, x: jax.Array) -> jax.Array:
        """The sum of each segment's rows."""
        for targets, places in self.steps:
            x = jax.ops.segment_sum(x, targets, places, mode="promise_in_bounds")
        return x

    def spread(self, x: jax.Array) -> jax.Array:
        """Gives each row its segment's value. Its gradient is `total`, and as accurate."""
        for targets, _ in reversed(self.steps):
            x = x.at[targets].get(mode="promise_in_bounds")
        return x


def grouping(ids: jax.Array, size: int) -> Grouping:
    """Returns the route for rows whose `ids` all lie in `[0, size)`."""
    rows = ids.shape[0]
    longest = 2**31 if jax.export.is_symbolic_dim(rows) else rows
    if longest <= _FAN:
        return Grouping([(ids, size)])
    widths = jax.ops.segment_sum(jnp.ones_like(ids, np.int32), ids, size) // _FAN + 1
    starts = jnp.cumsum(widths, dtype=np.int32) - widths
    slots = size + rows // _FAN
    steps = [(starts[ids] + _scrambled(rows) % widths[ids], slots)]

    slot = jnp.arange(slots, dtype=np.int32)
    owners = jnp.cumsum(jnp.zeros_like(slot).at[starts].set(1), dtype=np.int32) - 1
    first, span = starts[owners], _FAN
    while span * _FAN < longest:  # The slots that a step has emptied add exact zeros in the next.
        steps.append((slot - (slot - first) % span, slots))
        span *= _FAN
    return Grouping([*steps, (owners, size)])


def _scrambled(length: int) -> jax.Array:
    """A hash of each position. Dealt in turn, rows with periodic ids would all meet in one slot."""
    bits = jnp.arange(length, dtype=np.uint32) * np.uint32(0x9E3779B1)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x85EBCA6B)
    return ((bits ^ (bits >> 13)) >> 1).astype(np.int32)
