"""Tells whether a bad entry is one that the loss throws away, by the liveness that `safe` uses."""

import bisect
import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np

from jaxdiff._core.flat import Builder
from jaxdiff._core.ir import Node, Step
from jaxdiff._core.report import Finding
from jaxdiff._explain import causes
from jaxdiff._explain.execution import Entry, Execution, is_numeric
from jaxdiff._safe.facts import Extent, Fact, Facts
from jaxdiff._safe.frame import Frame, Settings, Sweep
from jaxdiff._safe.loops import BackwardLoop
from jaxdiff._safe.masks import ALL, Mask
from jaxdiff._safe.values import Later

_HINT = (
    "Replace the operand before the operation, as in f(jnp.where(mask, x, 1)), or use "
    "jaxdiff.masked.apply."
)
_HINT_OUTSIDE = (
    "Give the library finite values within its domain, also at the entries that are masked, as in "
    "jnp.where(mask, x, 1)."
)


class _DataToo(Facts):
    """Follows the entries of data as well, and takes any data of zeros and ones for a mask."""

    def constant(self, node: Node) -> Fact:
        return _of_data(node, node.constant) if node.shape else super().constant(node)


def _of_data(node: Node, value: object, moving: bool = False) -> Fact:
    if not moving and isinstance(node.aval.dtype, np.dtype):
        values = np.asarray(value)
        if values.dtype == bool or (np.any(values == 1) and np.all((values == 0) | (values == 1))):
            return Fact(is_mask=True)
    return Fact(Extent.FULL, is_nonlinear=True) if node.is_inexact else Fact()


class Discards:
    """The liveness of one execution of the loss."""

    def __init__(self, root: Execution, moving: Sequence[bool]) -> None:
        self._root, self._moving = root, moving
        self._frames: dict[int, Frame] = {}

    def discarding(self, entry: Entry) -> Entry | None:
        """A result of the step after which an entry can no longer reach the loss, if any."""
        chain = entry.execution.ancestry()
        if not self._frame(entry.execution).facts[entry.node].varies:
            return None
        for depth in reversed(range(len(chain))):
            steps = chain[depth].scope.program.steps
            is_dead = functools.partial(self._is_dead, entry, chain[depth:])
            if is_dead(len(steps)):
                made = chain[depth + 1].scope.caller if chain[depth + 1 :] else entry.node.step
                start = 0 if made is None else chain[depth].index(made)
                step = steps[bisect.bisect_left(range(1, len(steps)), True, start, key=is_dead)]
                return Entry(chain[depth], step.results[0], ()) if step.results else None
        return None

    def _is_dead(self, entry: Entry, chain: Sequence[Execution], count: int) -> bool:
        """Whether the entry is dead, if all is live that `count` steps of `chain[0]` hand on."""
        program = chain[0].scope.program
        later = [*(x for step in program.steps[count:] for x in step.operands), *program.outputs]
        sweep = Sweep(self._frame(chain[0]), program.steps[:count], ((x, ALL) for x in later))
        for inner in chain[1:]:
            caller, program = inner.scope.caller, inner.scope.program
            assert caller is not None
            masks = self._of_turn(inner, caller, list(map(sweep.live, caller.results)))
            sweep = Sweep(
                self._frame(inner), program.steps, zip(program.outputs, masks, strict=True)
            )
        live = sweep.live(entry.node)
        return not np.asarray(live.along(live.dims))[tuple(entry.at[d] for d in live.dims)]

    def _of_turn(self, inner: Execution, caller: Step, results: list[Mask]) -> list[Mask]:
        """The live entries of a body's outputs."""
        if inner.loop is None or inner.parent is None:
            return results
        if caller.layout.helpers:
            return [ALL] * len(results)
        rows, outputs = BackwardLoop(self._frame(inner.parent), caller, results).turns()
        return outputs(jax.tree.map(lambda x: x[inner.rows()[-1]], rows))

    def _frame(self, execution: Execution) -> Frame:
        if execution.name not in self._frames:
            program, caller = execution.scope.program, execution.scope.caller
            inputs = [_later(execution, x) for x in program.inputs]
            if execution.parent is None or caller is None:
                facts = list(
                    map(_of_data, program.inputs, (x.make() for x in inputs), self._moving)
                )
                # A backward pass that the loss itself takes gives dead entries a cotangent of 0.
                frame = Frame(
                    program, facts, inputs, Settings(Builder, _DataToo(in_forward_rule=True))
                )
            else:
                body = next(body for body in caller.layout.bodies if body.program is program)
                frame = self._frame(execution.parent).enter(caller, body, inputs)
            for node in (y for step in program.steps for y in step.results):
                frame.values.given[node] = _later(execution, node)
            self._frames[execution.name] = frame
        return self._frames[execution.name]


def _later(execution: Execution, node: Node) -> Later:
    def make() -> object:
        value = execution[node]
        is_host = isinstance(value, np.ndarray | np.generic) and is_numeric(node)
        return jax.device_put(value) if is_host else value

    return Later(make)


def as_rejected(found: Finding) -> Finding:
    """The same fault, in a trial step that a solver throws away."""
    message = (
        f"{found.message} The solver rejects this trial step and goes on, but the backward pass "
        "multiplies the entry by 0, which gives NaN."
    )
    hint = (
        "Make the solver's steps smaller, so that none leaves the domain, or make the function "
        "finite outside it, as in f(jnp.where(inside, x, 1))."
    )
    return dataclasses.replace(found, kind="discarded_branch", message=message, hint=hint)


def as_discarded(found: Finding, where: str) -> Finding:
    """The same fault, at an entry that the program throws away."""
    message = (
        f"{found.message} The entry is discarded{where}, but the backward pass multiplies it by 0, "
        "which gives NaN."
    )
    specific = found.kind not in ("domain_error", "singular_point", "nonfinite_input")
    hint = f"{_HINT} {found.hint}" if specific else _HINT
    if found.operation == "div" and not any(found.operands) and "Taylor" not in hint:
        hint += " If the entry stands for the limit of 0 / 0, use a Taylor series there instead."
    if found.hint.startswith(causes.NOT_YOURS):
        hint = _HINT_OUTSIDE
    kind = found.kind if found.kind == "custom_rule" else "discarded_branch"
    return dataclasses.replace(found, kind=kind, message=message, hint=hint)
