"""The rows that `vmap` has given one of jaxdiff's rules, which no code inside it can mix."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jaxdiff._safe.cuts import dense
from jaxdiff._safe.masks import Mask, union
from jaxdiff._safe.program import Step
from jaxdiff._sharding import broadcast_like


@dataclasses.dataclass(frozen=True)
class MappedRows:
    live: Mask  # Along axis 0.
    axes: Sequence[int | None]  # The mapped axis of each operand.
    is_whole: bool  # Whether every row is live or dead as a whole.

    @classmethod
    def of(cls, step: Step, results: Sequence[Mask]) -> "MappedRows | None":
        """The rows along the outermost mapped axis on which the results' masks change."""
        if step.name != "jaxdiff_call" or step.eqn.effects:
            return None
        if any(node.aval.sharding.mesh.explicit_axes for node in step.operands):
            return None
        for axis, axes in enumerate(step.params["rule"].mapped_axes):
            lines = [mask.any([d for d in mask.dims if d != axis]) for mask in results]
            if (live := union(lines)).dims:
                return cls(live.moved({axis: 0}), axes, lines == list(results))
        return None

    def masks(self) -> list[Mask]:
        """For each operand, the entries that the live rows can use."""
        return [self.live.any([0]) if a is None else self.live.moved([a]) for a in self.axes]

    def share(self, step: Step) -> bool:
        """Whether the rows add up their derivatives in some operand."""
        return any(x.varies and a is None for x, a in zip(step.operands, self.axes, strict=True))

    def copied(self, operands: Sequence[Any]) -> list[Any]:
        """The operands, with a copy of a live row in place of each dead one."""
        first = lax.argmax(self.live.along((0,)), 0, "int32")

        def replaced(x: Any, axis: int) -> Any:
            row = lax.dynamic_index_in_dim(lax.stop_gradient(x), first, axis)
            copies = broadcast_like(row, jax.typeof(x), range(x.ndim))
            return lax.select(dense(self.live.moved([axis]), jax.typeof(x)), x, copies)

        return [
            x if a is None else replaced(x, a) for x, a in zip(operands, self.axes, strict=True)
        ]
