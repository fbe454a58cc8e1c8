"""A program's values without effects, each computed when a mask first needs it.

A mask often depends on values that come later than the cut which it steers. Those are computed
ahead, from the latest values that the real evaluation has reached. XLA merges the two.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxdiff._core import compat
from jaxdiff._core.compat import P
from jaxdiff._core.control import Checkpoint
from jaxdiff._core.custom import Custom, Derivative
from jaxdiff._core.flat import Builder, captured_by
from jaxdiff._core.ir import Control, Node, Program, Step, bind, context_of, made_by, on_demand
from jaxdiff._core.primitives import Kind
from jaxdiff._safe import rewrap
from jaxdiff._safe.cuts import nonzero, perturbed_p
from jaxdiff._safe.marks import MARKS
from jaxdiff._safe.precision import is_refined, refine


class Later(NamedTuple):
    """An input that is computed when it is first needed."""

    make: Callable[[], Any]


class Values:
    """The values of a program at `inputs`.

    Args:
        stops: Tells the nodes whose derivatives are stopped. With `None`, all are plain JAX's.
        edited: Whether loops and branches keep the derivatives that passes have given their code.
    """

    def __init__(
        self,
        program: Program,
        inputs: Sequence[Any],
        stops: Callable[[Node], bool] | None,
        edited: bool = False,
    ) -> None:
        self._program, self._stops, self._edited = program, stops, edited
        self.given = dict(zip(program.inputs, inputs, strict=True))
        self._known: dict[Node, Any] = {}

    def __getitem__(self, node: Node) -> Any:
        return on_demand(node, self._known, self._needs, self._compute)

    def give(self, node: Node, value: Any, *, overrule: bool) -> None:
        """Supplies a value of the real evaluation. Unless it overrules, a known one stays."""
        self.given[node] = value
        if overrule:
            self._known.pop(node, None)

    def outputs(self) -> list[Any]:
        return [self[node] for node in self._program.outputs]

    def later(self, node: Node) -> Later:
        """The value of `node` as an input of another program, which may never need it."""
        return Later(lambda: self[node])

    def _needs(self, node: Node) -> Sequence[Node]:
        return () if node.step is None or node in self.given else node.step.operands

    def _compute(self, node: Node) -> None:
        if node.step is None or node in self.given:
            value = self.given.get(node, node.constant)
            if isinstance(value, Later):
                value = value.make()
            elif self._stops is not None and self._stops(node):
                value = lax.stop_gradient(value)
            self._known[node] = value
            return
        operands = [self._known[x] for x in node.step.operands]
        self._known.update(zip(node.step.results, self._silently(node.step, operands), strict=True))

    def _silently(self, step: Step, operands: list[Any]) -> list[Any]:
        is_stopped = self._stops is not None
        if step.primitive is perturbed_p:  # What it asks about may have been stopped here.
            return [np.True_]
        is_edited = self._edited and not isinstance(step.control, Custom)
        is_plain = not step.layout.bodies or not (step.is_altered or step.has_effects or is_edited)
        if is_plain and not (is_stopped and isinstance(step.control, Checkpoint)):
            return apply(step, operands)

        def run(program: Program, inputs: Sequence[Any]) -> list[Any]:
            stops = (lambda _: False) if is_stopped else None
            return Values(program, inputs, stops, self._edited).outputs()

        if isinstance(step.control, Custom) and not is_stopped and step.control.can_replace(step):
            return rewrap.rewrapped(step, operands, _Silent(step))
        if isinstance(step.control, Custom | Checkpoint) and (
            is_stopped or step.primitive is not P.remat2
        ):
            return run(*_code(step, operands))
        return step.adapter(Control).rebuild(step, run, operands)


class _Silent:
    """Runs a rule without its effects."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def value(self, operands: Sequence[Any], _: Any) -> list[Any]:
        return Values(*_code(self._step, operands), None).outputs()

    def forward(self, found: Derivative, inputs: list[Any], *_: Any) -> list[Any]:
        return Values(_flat(self._step, found.forward), inputs, None).outputs()

    def backward(self, found: Derivative, inputs: list[Any], *_: Any) -> list[Any]:
        assert found.backward is not None
        return Values(_flat(self._step, found.backward), inputs, None).outputs()


def value(step: Step, operands: Sequence[Any]) -> list[Any]:
    """The results of a function with a rule, at operands that have no derivatives."""
    return _Silent(step).value(operands, ()) if is_refined(step) else rewrap.apply(step, operands)


def _code(step: Step, operands: Sequence[Any]) -> tuple[Program, Sequence[Any]]:
    """The program that gives the values of a call, and its inputs."""
    if is_refined(step):
        return _flat(step, step.body), operands
    return step.body, step.layout.bodies[0].select(operands)


def _flat(step: Step, program: Program) -> Program:
    """A step's code, or a part of its rule. It also takes what the rule closes over."""
    flat = Builder().flatten(program, captured_by(step))
    refine(flat.steps if is_refined(step) else ())
    return flat


def apply(step: Step, operands: Sequence[Any]) -> list[Any]:
    """Applies a step as it is."""
    if step.primitive in MARKS:
        return [operands[0]]
    if isinstance(step.control, Custom):
        return rewrap.apply(step, operands)
    if step.primitive is P.mul and not compat.is_staging():
        for i, node in enumerate(step.operands):
            source = made_by(node, P.convert_element_type)
            if source is not None and source.operands[0].aval.dtype == bool:
                return [_masked_product(nonzero(operands[i]), operands[1 - i])]
    is_plain = not step.control and step.record.kind not in (Kind.OPAQUE, Kind.IDENTITY)
    if is_plain and any(map(compat.is_differentiated, operands)):
        with context_of(step):
            return _bound(step.primitive, tuple(step.params.items()), *operands)
    return bind(step, operands)


# JAX differentiates this once for each signature, as it does the functions of `jax.numpy`.
@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _bound(primitive: Any, params: Any, *operands: Any) -> list[Any]:
    return jax.tree.leaves(primitive.bind(*operands, **dict(params)))


@jax.jit
def _masked_product(mask: jax.Array, x: jax.Array) -> jax.Array:
    """In one kernel, as `mask * x` runs, XLA makes this a select, which drops a NaN."""
    return lax.mul(lax.convert_element_type(mask, x.dtype), x)
