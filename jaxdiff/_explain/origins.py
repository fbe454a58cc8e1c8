"""Finds the step of the loss that a piece of its gradient's program was derived from."""

from collections.abc import Iterator

from jaxdiff._core import compat
from jaxdiff._core.custom import Custom
from jaxdiff._core.ir import Program, Step, scopes
from jaxdiff._explain.execution import Entry, Execution
from jaxdiff._explain.interpreter import can_enter, is_loop
from jaxdiff._explain.loss import Loss
from jaxdiff._explain.rewrite import marks


class Origins:
    """The loss's own execution, run only as far as it is asked for."""

    def __init__(self, loss: Loss) -> None:
        self._foreign = loss.rewriter.foreign
        self.forward = Execution(loss.forward, loss.operands)
        self._scopes = {
            step: scope for scope in scopes(loss.forward) for step in scope.program.steps
        }
        self._marked = {own[-1]: step for step in self._scopes if (own := marks(step))}

    def has_rule(self, step: Step) -> bool:
        """Whether a step of the loss has a derivative other than that of its code."""
        return isinstance(step.control, Custom) or not self._foreign.isdisjoint(marks(step)[-1:])

    def site(self, entry: Entry) -> tuple[Execution, Step] | None:
        """The step of the loss behind an entry of the gradient, in the same iteration."""
        originals: list[Step] = []
        rows: dict[Step, int] = {}
        for outer, caller in zip(
            entry.execution.ancestry()[1:], entry.execution.callers(), strict=True
        ):
            originals += self._originals(caller)
            if outer.loop is not None and originals:
                rows.setdefault(originals[-1], outer.loop.row(outer.turn))
        site, inner = None, self.forward
        for step in self._completed([*originals, *self._originals(entry.step)]):
            if site is not None and inner is site[0]:
                execution, call = site
                if not can_enter(call):
                    break
                # What JAX has moved out of a loop is the same in every iteration.
                turn = (
                    execution.loop_of(call).row(rows[call]) if is_loop(call) and call in rows else 0
                )
                inner = next(execution.inside(call, turn))
            if step.results and self._scopes[step].program is inner.scope.program:
                site = inner, step
        return site

    def entry(self, path: list[Entry], execution: Execution, step: Step) -> Entry:
        """The entry of a step's result that a trail began at."""
        origin = path[-1]
        node = next((y for y in step.results if y.aval == origin.node.aval), step.results[0])
        for entry in reversed(path):
            if step not in self._originals(entry.step):
                break
            if entry.node.shape == node.shape:
                return Entry(execution, node, entry.at)
        at = origin.at if len(origin.at) == len(node.shape) else (0,) * len(node.shape)
        return Entry(
            execution, node, tuple(i if i < n else 0 for i, n in zip(at, node.shape, strict=True))
        )

    def given(self, entry: Entry) -> Entry | None:
        """The loss's own entry for one of an argument, or of an array that it closes over."""
        program = self.forward.scope.program
        if not entry.is_constant:
            return Entry(self.forward, program.inputs[entry.node.position], entry.at)
        same = (x for x in program.variables.values() if x.constant is entry.node.constant)
        return next((Entry(self.forward, x, entry.at) for x in same), None)

    def _originals(self, step: Step) -> list[Step]:
        return [self._marked[mark] for mark in marks(step) if mark in self._marked]

    def _completed(self, originals: list[Step]) -> Iterator[Step]:
        """Puts back the loops around a step that JAX has moved out of them."""
        entered: set[Program] = {self.forward.scope.program}
        for step in originals:
            chain, scope = [step], self._scopes[step]
            while scope.program not in entered and scope.caller and scope.parent:
                chain.append(scope.caller)
                scope = scope.parent
            for outer in reversed(chain):
                entered.update(outer.programs)
                yield outer


def in_backward(entry: Entry) -> bool:
    """Whether an entry lies in a backward pass: the gradient's, or one that the loss takes."""
    return any(
        compat.is_backward(step.source_info) for step in (entry.step, *entry.execution.callers())
    )


def singular_twin(entry: Entry) -> Entry | None:
    """The singular step whose derivative this is, where the loss itself contains a derivative."""
    step, execution = entry.step, entry.execution
    if not any(compat.is_derived(other.source_info) for other in (step, *execution.callers())):
        return None
    for other in execution.scope.program.steps[: execution.index(step)]:
        if other.source_info.traceback is step.source_info.traceback and other.record.singular:
            node = other.results[0]
            return Entry(
                execution,
                node,
                entry.at if node.shape == entry.node.shape else (0,) * len(node.shape),
            )
    return None
