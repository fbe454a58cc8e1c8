"""Which entries of each value depend on the inputs.

A clip or a select turns some entries into constants. Their tangent is zero, and an infinite slope
after them, as in `arccos(clip(x, -1, 1))`, would make that NaN in forward mode and at second order.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any

from jaxdiff._safe.program import Node, Program, Step


class Reach(enum.IntEnum):
    """What is known at trace time. A sum has the greatest reach of its terms."""

    NEVER = 0
    UNIFORM = 1  # Every entry or none, as JAX's symbolic zeros will settle.
    PARTIAL = 2
    FULL = 3


def reaches(
    program: Program, inputs: Sequence[Reach], spread: Callable[[Step, list[Reach]], Any]
) -> dict[Node, Reach]:
    """The reach of every node. `spread(step, operands)` gives that of a step's results."""
    key = "reach", tuple(inputs)
    if key not in program.memo:
        found = program.memo[key] = _Reaches(zip(program.inputs, inputs, strict=True))
        for step in program.steps:
            if any(node.varies for node in step.results):
                operands = [found[node] for node in step.operands]
                results = Reach.FULL if step.runs_once else spread(step, operands)
                for i, node in enumerate(step.results):
                    if node.varies:
                        found[node] = results if isinstance(results, Reach) else results[i]
    return program.memo[key]


class _Reaches(dict[Node, Reach]):
    def __missing__(self, node: Node) -> Reach:
        return Reach.FULL if node.varies else Reach.NEVER
