"""A builder whose program is edited, once it is whole, by passes that can look both ways."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, ClassVar

import jax

from jaxdiff._core.flat import Builder
from jaxdiff._core.ir import Node, Program, Step, on_demand
from jaxdiff._safe.values import Values


class Rewriter(Builder):
    """Runs its passes on each program, and on those of loops and branches first.

    A pass adds steps in any order, and may leave some unused.

    Attributes:
        repairs_values: Whether a repair may change values as well as derivatives.
        inputs: The program's inputs, once the passes run.
        outputs: Its outputs, likewise.
        calls: Each library function that was inlined, with its operands and results.
    """

    passes: ClassVar[Sequence[Callable[["Rewriter"], None]]] = ()
    repairs_values: ClassVar[bool] = False

    def __init__(self, parent: Builder | None = None) -> None:
        super().__init__(parent)
        self.inputs: list[Node] = []
        self.outputs: list[Node] = []
        self.calls: list[tuple[Step, list[Node], list[Node]]] = []
        self._users: defaultdict[Node, list[Step]] = defaultdict(list)
        self._successors: dict[Node, Node] = {}

    @property
    def steps(self) -> list[Step]:
        """The steps so far. Each comes after those that it needs, until something is replaced."""
        return list(self._steps)

    def users(self, node: Node) -> list[Step]:
        return list(dict.fromkeys(self._users.get(node, ())))

    def current(self, node: Node) -> Node:
        """The node that has taken the place of `node`, or that itself."""
        while node in self._successors:
            node = self._successors[node]
        return node

    def replace(self, old: Node, new: Node, users: Iterable[Step]) -> None:
        """Gives `new` to some users of `old`, and to the outputs. It must not depend on those."""
        for step in users:
            step.operands[:] = [new if x is old else x for x in step.operands]
            self._users[old] = [other for other in self._users[old] if other is not step]
            self._users[new].append(step)
        self.outputs = [new if x is old else x for x in self.outputs]
        self._successors[old] = new
        self._shared.clear()

    def between(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> Callable[..., list[Any]]:
        """The function from some nodes to others, which no further node may lead to."""

        def run(*values: Any) -> list[Any]:
            found = Values(Program([], [], list(outputs)), [], None)
            found.given.update(zip(inputs, values, strict=True))
            return found.outputs()

        return run

    def call_many(self, fun: Callable[..., Sequence[Any]], *operands: Node) -> list[Node]:
        """Adds the operations of `fun`, which returns a list of arrays, as they are."""
        program = Program.of(jax.make_jaxpr(fun)(*(node.aval for node in operands)))
        return self.inline(program, operands, rewrite=False)

    def called(self, step: Step, operands: list[Node], results: list[Node]) -> list[Node]:
        self.calls.append((step, operands, results))
        return results

    def finish(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> Program:
        self.inputs, self.outputs = list(inputs), list(outputs)
        for rewrite in self.passes:
            rewrite(self)
            self.sort()
        return super().finish(inputs, self.outputs)

    def sort(self) -> None:
        """Puts each step after those that it needs. Effects keep their order."""
        if not self._successors:
            return
        effectful = [step for step in self._steps if step.eqn.effects]
        earlier = dict(zip(effectful[1:], effectful, strict=False))
        order: dict[Step, None] = {}

        def needs(step: Step) -> Collection[Step]:
            return [s for s in (earlier.get(step), *(x.step for x in step.operands)) if s]

        for step in self._steps:
            on_demand(step, order, needs, order.setdefault)
        self._steps = list(order)

    def _append(self, step: Step) -> list[Node]:
        for node in step.operands:
            self._users[node].append(step)
        return super()._append(step)
