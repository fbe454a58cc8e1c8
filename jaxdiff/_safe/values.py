"""A program's values without derivatives or effects, each computed when a mask first needs it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdiff._core import compat
from jaxdiff._core.evaluate import bind
from jaxdiff._safe import nested
from jaxdiff._safe.build import Builder, input_like, primal_of
from jaxdiff._safe.cuts import nonzero
from jaxdiff._safe.masks import ALL, Mask, reshaped
from jaxdiff._safe.program import Node, Program, Step, on_demand
from jaxdiff._safe.traits import RULE_CALLS

_SCALINGS = {"mul", "div", "neg"}
_SAME_ENTRIES = {"convert_element_type", "copy", "stop_gradient"}
_LAYOUTS = {"broadcast_in_dim", "transpose", "reshape", "squeeze"}


class Later(NamedTuple):
    """An input that is computed when it is first needed."""

    make: Callable[[], Any]


class Values:
    """The values of a program at `inputs`.

    Args:
        frozen: Whether derivatives are stopped. If not, they are plain JAX's.
    """

    def __init__(self, program: Program, inputs: Sequence[Any], frozen: bool = True) -> None:
        self._program = program
        self._frozen = frozen
        self._given = dict(zip(program.inputs, inputs, strict=True))
        self._known: dict[Node, Any] = {}
        self._tests: dict[Any, Mask] = {}
        self._supports: dict[Node, Mask] = {}

    def __getitem__(self, node: Node) -> Any:
        return on_demand(node, self._known, self._needs, self._compute)

    def __contains__(self, node: Node) -> bool:
        return node in self._known

    def give(self, node: Node, value: Any) -> None:
        """Supplies a result of a step that may run only once."""
        self._given[node] = value

    def unfrozen(self) -> "Values":
        """The same values with plain JAX's derivatives."""
        values = Values(self._program, [self._given[x] for x in self._program.inputs], False)
        values._given = self._given
        return values

    def outputs(self) -> list[Any]:
        return [self[node] for node in self._program.outputs]

    def later(self, node: Node) -> Later:
        """The value of `node` as an input of another program, which may never need it."""
        return Later(lambda: self[node])

    def test(self, key: Any, shape: Sequence[int], make: Callable[[], Any]) -> Mask:
        """The mask where `make()` holds, which is the same object for the same `key`."""
        if key not in self._tests:
            self._tests[key] = Mask.later(shape, make)
        return self._tests[key]

    def support(self, node: Node) -> Mask:
        """Where a boolean is True, or where the masks in a product are. `ALL` for other nodes."""
        return on_demand(node, self._supports, self._factors, self._find_support)

    def _needs(self, node: Node) -> Sequence[Node]:
        return () if node.step is None or node in self._given else node.step.operands

    def _compute(self, node: Node) -> None:
        if node.step is None or node in self._given:
            value = self._given.get(node, node.constant)
            if isinstance(value, Later):
                value = value.make()
            elif self._frozen and node.varies and node.is_array:
                value = lax.stop_gradient(value)
            self._known[node] = value
            return
        step = node.step
        operands = [self._known[other] for other in step.operands]
        self._known.update(zip(step.results, self._silently(step, operands), strict=True))

    def _silently(self, step: Step, operands: list[Any]) -> list[Any]:
        def run(body: Program, inputs: Sequence[Any]) -> list[Any]:
            return Values(body, inputs, self._frozen).outputs()

        if step.name == "remat2" and self._frozen:
            return run(step.bodies[0], operands)
        eqn = step.eqn
        is_extended = len(operands) + len(step.results) > len(eqn.invars) + len(eqn.outvars)
        if is_extended or (step.has_effects and (step.bodies or step.name == "shard_map")):
            return nested.rebuilt(step, run, operands, Builder())
        if not step.has_effects:
            return apply(step, operands)
        if step.name in RULE_CALLS:  # Its rule would repeat the effects.
            scope, positions = primal_of(step.eqn)
            inputs = [input_like(step.operands[i], step.operands[i].aval) for i in positions]
            return run(Builder().build(scope, inputs), [operands[i] for i in positions])
        return bind(step.eqn, operands)

    def _factors(self, node: Node) -> Sequence[Node]:
        """The operands whose supports give that of `node`."""
        step = node.step
        if step is None or not node.indicates:
            return ()
        if step.name == "mul" or (step.name in ("and", "not") and node.aval.dtype == bool):
            return step.operands
        if step.name in _SCALINGS | _SAME_ENTRIES | _LAYOUTS and not step.params.get("dimensions"):
            # A number that is converted to a boolean is a new mask.
            is_test = node.aval.dtype == bool and step.operands[0].aval.dtype != bool
            return () if is_test else step.operands[:1]
        return step.operands[:1] if step.name == "squeeze" else ()

    def _find_support(self, node: Node) -> None:
        masks = [self._supports[other] for other in self._factors(node)]
        step = node.step
        if not node.indicates or (node.varies and not masks):
            support = ALL
        elif step is None and isinstance(node.constant, np.ndarray | np.generic | bool):
            support = Mask.of(np.asarray(node.constant) != 0)
        elif step is None or not masks:
            support = Mask.later(node.shape, lambda: nonzero(self[node]))
        elif step.name == "not":
            support = ~masks[0]
        elif step.name == "broadcast_in_dim":
            support = masks[0].moved(step.params["broadcast_dimensions"])
        elif step.name == "transpose":
            support = masks[0].moved(np.argsort(step.params["permutation"]).tolist())
        elif step.name in _LAYOUTS:
            support = reshaped(masks[0], step.operands[0].shape, node.shape)
        else:
            support = functools.reduce(Mask.__and__, masks)
        self._supports[node] = support


def apply(step: Step, operands: Sequence[Any]) -> list[Any]:
    """Applies a step that has no bodies."""
    if step.name in RULE_CALLS:  # A rule's Python code expects arrays, not a jaxpr's constants.
        operands = [x if isinstance(x, jax.Array) else jnp.copy(x) for x in operands]
    if step.name == "mul" and not compat.is_staging():
        for i, node in enumerate(step.operands):
            source = node.step
            is_converted = source is not None and source.name == "convert_element_type"
            if source is not None and is_converted and source.operands[0].aval.dtype == bool:
                return [_masked_product(nonzero(operands[i]), operands[1 - i])]
    return bind(step.eqn, operands)


@jax.jit
def _masked_product(mask: jax.Array, x: jax.Array) -> jax.Array:
    """In one kernel, as `mask * x` runs, XLA makes this a select, which drops a NaN."""
    return lax.mul(lax.convert_element_type(mask, x.dtype), x)
