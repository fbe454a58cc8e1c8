"""A jaxpr as one flat list of steps, with inner `jit`s inlined and repeated work shared.

`jnp.where` and `jnp.linalg.norm` are `jit`s, so masks and sums of squares have to cross those. Only
loops, branches and checkpoints keep bodies of their own.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

T = TypeVar("T")


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """A value: an input, a constant, or a result of `step`."""

    aval: Any
    varies: bool  # Whether it can have a derivative.
    indicates: bool = False  # Whether it is a boolean mask, perhaps converted or scaled.
    is_tame: bool = True  # Whether its slopes are finite wherever the inputs are.
    step: "Step | None" = None
    constant: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def is_array(self) -> bool:
        return isinstance(self.aval, jax.core.ShapedArray)

    @property
    def is_inexact(self) -> bool:
        return self.is_array and jnp.issubdtype(self.aval.dtype, jnp.inexact)

    @property
    def scalar(self) -> Any:
        """The number that every entry holds, if that is known at trace time."""
        node = self
        while node.step is not None and node.step.name in _COPIES:
            node = node.step.operands[0]
        is_known = isinstance(node.constant, np.ndarray | np.generic | int | float | complex)
        return np.asarray(node.constant).item() if is_known and not node.shape else None


_COPIES = {"broadcast_in_dim", "convert_element_type", "pvary", "copy"}


@dataclasses.dataclass(eq=False, slots=True)
class Step:
    """An equation, applied to nodes."""

    eqn: core.JaxprEqn
    name: str
    operands: list[Node]
    results: list[Node] = dataclasses.field(default_factory=list)
    bodies: list["Program"] = dataclasses.field(default_factory=list)
    has_effects: bool = False
    # Whether it reads the world or a reference, and so cannot be run a second time for its value.
    runs_once: bool = False
    loops: int = 0  # How deeply `scan`s are nested in it, itself included.
    memo: dict[Any, Any] = dataclasses.field(default_factory=dict)

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params


@dataclasses.dataclass(eq=False, slots=True)
class Program:
    inputs: list[Node]
    steps: list[Step]
    outputs: list[Node]
    memo: dict[Any, Any] = dataclasses.field(default_factory=dict)


def all_steps(program: Program) -> Iterator[Step]:
    """The steps of a program and of the bodies in it."""
    pending = [program]
    while pending:
        for step in pending.pop().steps:
            pending += step.bodies
            yield step


def needed(steps: Sequence[Step], outputs: Iterable[Node]) -> list[Step]:
    """The steps that have effects, or that `outputs` or those depend on."""
    used = set(outputs)
    kept = []
    for step in reversed(steps):
        if step.has_effects or not used.isdisjoint(step.results):
            kept.append(step)
            used.update(step.operands)
    return kept[::-1]


def on_demand(
    node: Node,
    known: dict[Node, T],
    needs: Callable[[Node], Iterable[Node]],
    compute: Callable[[Node], None],
) -> T:
    """Returns `known[node]`, which `compute` sets once all it `needs` is known. No recursion."""
    pending: list[tuple[Node, Iterator[Node]]] = (
        [] if node in known else [(node, iter(needs(node)))]
    )
    while pending:
        top, rest = pending[-1]
        missing = next((other for other in rest if other not in known), None)
        if missing is None:
            compute(top)
            pending.pop()
        else:
            pending.append((missing, iter(needs(missing))))
    return known[node]
