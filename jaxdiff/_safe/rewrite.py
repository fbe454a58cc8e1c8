"""A builder whose program is edited, once it is whole, by passes that can look both ways."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, ClassVar, Self

import jax
from jax import lax
from jax.extend.core import unmapped_aval

from jaxdiff._core import control
from jaxdiff._core.flat import Builder
from jaxdiff._core.ir import Body, Node, Program, Step, on_demand
from jaxdiff._safe.precision import decomposes
from jaxdiff._safe.values import Values


class Rewriter(Builder):
    """Runs its passes on each program, and on those of loops and branches first.

    A pass adds steps in any order, and may leave some unused.

    Attributes:
        repairs_values: Whether a repair may change values as well as derivatives.
        inputs: The program's inputs, once the passes run.
        outputs: Its outputs, likewise.
        calls: Each library function that was inlined, with its operands and results.
        inner: The builders of each step's programs.
        is_inner: Whether the program is that of a step.
        exits: The positions of those outputs of such a program that can be given companions.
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
        self._ranks: dict[Node, int] = {}
        self._program: Program | None = None
        self.is_inner, self.exits = parent is not None, range(0)
        self.inner: dict[Step, list[Any]] = {}

    @property
    def steps(self) -> list[Step]:
        """The steps so far. Each comes after those that it needs, until something is replaced."""
        return list(self._steps)

    def users(self, node: Node) -> list[Step]:
        return list(dict.fromkeys(self._users.get(node, ())))

    def rank(self, node: Node) -> int:
        """A number that is no less than that of any node that leads to this one."""
        return self._ranks.get(node, 0)

    def current(self, node: Node) -> Node:
        """The node that has taken the place of `node`, or that itself."""
        while node in self._successors:
            node = self._successors[node]
        return node

    def replace(self, old: Node, new: Node, users: Iterable[Step]) -> None:
        """Gives `new` to some users of `old`, and to the outputs."""
        users = dict.fromkeys(users)
        new = self._without(users, old, new)
        for step in users:
            step.operands[:] = [new if x is old else x for x in step.operands]
            self._users[old] = [other for other in self._users[old] if other is not step]
            self._users[new].append(step)
        self.outputs = [new if x is old else x for x in self.outputs]
        self._successors[old] = new
        self._shared.clear()

    def _without(self, users: Collection[Step], old: Node, new: Node) -> Node:
        """`new`, made from copies of any of the users that it needs, as for a tolerance."""
        copies: dict[Node, Node] = {}

        def needs(x: Node) -> list[Node]:
            is_later = x.step and x is not old and self.rank(x) >= self.rank(old)
            return x.step.operands if x.step and is_later else []

        def find(x: Node) -> None:
            operands = [copies[z] for z in needs(x)]
            if x.step and (x.step in users or operands != needs(x)):
                copies.update(zip(x.step.results, self._append(x.step.copy(operands)), strict=True))
            copies.setdefault(x, x)

        return on_demand(new, copies, needs, find)

    def between(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> Callable[..., list[Any]]:
        """The function from some nodes to others, which no further node may lead to."""

        def run(*values: Any) -> list[Any]:
            found = Values(Program([], [], list(outputs)), [], None, edited=True)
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
            self._shared.clear()
            rewrite(self)
            self.sort()
        self._program = super().finish(inputs, self.outputs)
        return self._program

    def enter(self, step: Step, body: Body, operands: list[Node]) -> tuple[Self, list[Node]]:
        inner, inputs = super().enter(step, body, operands)
        if isinstance(step.control, control.Scan | control.Cond | control.Checkpoint):
            inner.exits = range(len(step.layout.carry), len(step.results))
        if isinstance(step.control, control.LinearSolve) and decomposes(step):
            # Its rule differentiates the operator alone, which is linear in its vector.
            inner.is_rule |= body not in step.layout.helpers[:2]
            inner.linear.update(inputs[-len(step.layout.carry) :])
        return inner, inputs

    def assemble(self, step: Step, operands: list[Node], parts: Any, rows: Any) -> list[Node]:
        results = super().assemble(step, operands, parts, rows)
        self.inner[self._steps[-1]] = [inner for inner, *_ in parts]
        return results

    def refresh(self) -> None:
        """Brings the program up to date, after changes that came later than its passes."""
        assert self._program is not None
        self.sort()
        self._program.steps, self._program.outputs = self._steps, self.outputs
        self._program.memo.clear()
        self._program.__post_init__()

    def pass_in(
        self, step: Step, i: int, nodes: Sequence[Node]
    ) -> list[tuple[Any, Node, list[Node]]]:
        """Gives a step further operands, in the role of its operand `i`.

        Returns for each body its builder, its input for that operand, and its new inputs.
        """
        added = range(len(step.operands), len(step.operands) + len(nodes))
        layout, found = step.layout, []
        step.operands += nodes
        for node in nodes:
            self._users[node].append(step)
        for inner, (program, positions) in zip(self.inner[step], layout.bodies, strict=True):
            node = program.inputs[list(positions).index(i)]
            found.append((inner, node, [Node(node.aval) for _ in nodes]))
            program.inputs += found[-1][-1]
        bodies = [Body(program, [*positions, *added]) for program, positions in layout.bodies]
        rows = [*layout.rows, *added] if i in layout.rows else layout.rows
        step.alter(layout._replace(bodies=bodies, rows=rows))
        return found

    def pass_out(
        self, step: Step, inner: "Rewriter", i: int, nodes: Sequence[Node], fills: Sequence[float]
    ) -> list[Node]:
        """Gives a step further results, like its result `i`. Other branches fill them.

        Those that are like a carry are stacked.
        """
        for other in self.inner[step]:
            like = other.outputs[i]
            filled = (
                other.call(functools.partial(lax.full_like, fill_value=c), like)
                for c in fills[: len(nodes)]
            )
            other.outputs = [*other.outputs, *(nodes if other is inner else filled)]
            other.refresh()
        aval = step.results[i].aval
        if i < len(step.layout.carry):
            aval = unmapped_aval(step.params["length"], 0, aval)
        results = [Node(aval, step, None, len(step.results) + j) for j in range(len(nodes))]
        self._ranks.update(dict.fromkeys(results, self.rank(step.results[i])))
        step.results = [*step.results, *results]
        step.alter(step.layout)
        return results

    def sort(self) -> None:
        """Puts each step after those that it needs. Effects keep their order."""
        if not self._successors and not any(step.is_altered for step in self.inner):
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
        rank = (
            max(map(self.rank, step.operands), default=0) if self.outputs else len(self._steps) + 1
        )
        self._ranks.update(dict.fromkeys(step.results, rank))
        return super()._append(step)
