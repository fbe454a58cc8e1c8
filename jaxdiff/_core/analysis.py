"""Facts that flow forward through a program, across its calls, branches and loops."""

import functools
from collections.abc import Generator, Hashable, Sequence
from typing import Any, Generic, TypeVar

from jaxdiff._core.ir import Node, Program, Step

T = TypeVar("T")
F = TypeVar("F", bound=Hashable)

# A recursive function that writes `result = yield call(...)` for `result = call(...)`. It costs no
# Python stack, and programs can be nested to any depth.
Recursive = Generator[Any, Any, T]


def finish(call: Recursive[T]) -> T:
    """Runs a function of that kind to its end."""
    stack: list[Recursive[Any]] = [call]
    result: Any = None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as stop:
            stack.pop()
            result = stop.value
    return result


class Analysis(Generic[F]):
    """Gives each node a fact, once for each distinct way in which its program is called."""

    def constant(self, node: Node) -> F:
        raise NotImplementedError

    def apply(self, step: Step, operands: list[F], facts: dict[Node, F]) -> Recursive[Sequence[F]]:
        """The facts of a step's results. It may follow the step's bodies with `through`."""
        raise NotImplementedError

    def join(self, a: F, b: F) -> F:
        """What holds of a value that is `a` in some turns of a loop, and `b` in others."""
        raise NotImplementedError

    def either(self, a: F, b: F) -> F:
        """The same, for two branches."""
        return self.join(a, b)

    def of(self, program: Program, inputs: Sequence[F]) -> dict[Node, F]:
        """The fact of every node."""
        return finish(self.within(program, inputs))

    def within(self, program: Program, inputs: Sequence[F]) -> Recursive[dict[Node, F]]:
        key = self, tuple(inputs)
        if key not in program.memo:
            facts = _Facts(self, zip(program.inputs, inputs, strict=True))
            for step in program.steps:
                results = yield self.apply(step, [facts[x] for x in step.operands], facts)
                facts.update(zip(step.results, results, strict=True))
            program.memo[key] = facts
        return program.memo[key]

    def through(self, step: Step, operands: Sequence[F]) -> Recursive[tuple[list[F], list[F]]]:
        """The facts of the operands as a step's bodies see them in any turn, and of the results."""
        operands, carry = list(operands), slice(step.layout.carry.start, step.layout.carry.stop)
        while True:
            branches = []
            for body in step.layout.bodies:
                facts = yield self.within(body.program, body.select(operands))
                branches.append([facts[y] for y in body.program.outputs])
            results = [functools.reduce(self.either, ys) for ys in zip(*branches, strict=True)]
            joined = list(map(self.join, operands[carry], results))
            if joined == operands[carry]:
                return operands, [*joined, *results[len(joined) :]]
            operands[carry] = joined


class _Facts(dict[Node, Any]):
    def __init__(self, analysis: Analysis[Any], inputs: Any) -> None:
        super().__init__(inputs)
        self._analysis = analysis

    def __missing__(self, node: Node) -> Any:
        return self.setdefault(node, self._analysis.constant(node))
