"""The rule for `custom_linear_solve`."""

from collections.abc import Sequence
from typing import Any

from jaxdiff._core import control
from jaxdiff._core.custom import runs_users_code
from jaxdiff._core.ir import Body, Control, Program, Step
from jaxdiff._safe.crossing import Packed
from jaxdiff._safe.facts import FIXED, TANGENT, Extent, Fact
from jaxdiff._safe.frame import RULES, Flow, Frame, Rule
from jaxdiff._safe.masks import ALL, NONE, Mask, union
from jaxdiff._safe.nested import by_operand, closed, leaving
from jaxdiff._safe.values import apply


class LinearSolveRule(Rule):
    """The inverse of an operator links only entries that the operator links, in some steps."""

    def backward(self, frame: Frame, step: Step, results: Sequence[Mask]) -> Flow:
        layout, n = step.layout, len(step.layout.carry)
        operators = layout.helpers[:2]

        def live(body: Body, x: Sequence[Mask]) -> list[Mask]:
            inner = self._enter(frame, step, body, None, Fact(Extent.FULL, is_nonlinear=True))
            return by_operand(
                step,
                body,
                inner.live_inputs([*x, *[NONE] * len(results)][: len(body.program.outputs)]),
                NONE,
            )

        def linked(x: list[Mask]) -> list[Mask]:
            each = [live(body, x) for body in (*layout.bodies, *layout.helpers)]
            return [union(masks[i] for masks in each) for i in layout.carry]

        solved = [
            mask & frame.support(x) for mask, x in zip(results, step.results[:n], strict=False)
        ]
        solved = solved if all(mask == ALL for mask in solved) else closed(solved, linked)
        masks = list(map(union, zip(*(live(body, solved) for body in operators), strict=True)))

        def run(operands: Sequence[Any]) -> list[Any]:
            b = [
                frame.cut(step.operands[i], operands[i], m)
                for i, m in zip(layout.carry, solved, strict=True)
            ]
            operands = control.turn(step, operands, b, ())
            if all(mask.is_constant for mask in solved) and not runs_users_code(step):
                return apply(step, operands)
            return self._rebuilt(frame, step, operands, Packed(solved, step.results))

        return Flow(control.turn(step, masks, solved, ()), False, run, range(len(masks)))

    def forward(self, frame: Frame, step: Step, operands: Sequence[Mask]) -> Sequence[Mask]:
        layout = step.layout

        def linked(x: list[Mask]) -> list[Mask]:
            masks = control.turn(step, [ALL] * len(operands), x, ())
            inner = self._enter(frame, step, layout.helpers[0], None, TANGENT, masks)
            return leaving(inner, [TANGENT] * len(x))

        solved = closed([operands[i] for i in layout.carry], linked)
        return [*solved, *[ALL] * (len(step.results) - len(solved))]

    def is_steep(self, step: Step) -> bool:
        return True

    def _rebuilt(
        self, frame: Frame, step: Step, operands: Sequence[Any], live: Packed
    ) -> list[Any]:
        layout = step.layout
        bodies = iter([*layout.helpers[:2], *layout.bodies, *layout.helpers[2:]])
        is_tangent = any(frame.facts[step.operands[i]].is_tangent for i in layout.carry)

        def run(program: Program, inputs: Sequence[Any]) -> list[Any]:
            body = next(bodies)
            # Only a cotangent is ever given to the transposed solve.
            vector = Fact(Extent.FULL, is_tangent=is_tangent or body in layout.helpers[2:])
            if body in layout.helpers[:2]:
                return self._enter(frame, step, body, inputs, vector).run(live.open())
            facts = [
                vector if i in layout.carry and vector.is_tangent else FIXED for i in body.positions
            ]
            return Frame(program, facts, inputs, frame.settings).run([ALL] * len(program.outputs))

        return step.adapter(Control).rebuild(step, run, operands)

    def _enter(
        self, frame: Frame, step: Step, body: Body, inputs: Any, vector: Fact, active: Any = None
    ) -> Frame:
        facts = [frame.facts[x] for x in step.operands]
        facts = control.turn(step, facts, [vector] * len(step.layout.carry), ())
        return Frame(
            body.program, body.select(facts), inputs, frame.settings, active and body.select(active)
        )


RULES[control.LinearSolve] = LinearSolveRule()
