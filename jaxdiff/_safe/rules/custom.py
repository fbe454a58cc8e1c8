"""The rule for functions that have derivative rules of their own, which it keeps.

Such a rule may pass a gradient where the function's code does not, as a straight-through estimator
does. So an entry is dead only if both the code and the rule leave it out.
"""

import dataclasses
import functools
from collections.abc import Sequence
from itertools import compress, repeat
from typing import TYPE_CHECKING, Any

import jax
from jax.extend import core
from jax.interpreters import ad

from jaxdiff import _compat
from jaxdiff._jaxpr.evaluate import bind
from jaxdiff._jaxpr.source import Author, author_of
from jaxdiff._jaxpr.walk import Scope, scopes
from jaxdiff._rule import primitives, traced
from jaxdiff._safe.activity import Reach
from jaxdiff._safe.build import Builder, input_like, primal_of
from jaxdiff._safe.cuts import filled
from jaxdiff._safe.masks import ALL, NONE, Mask, union
from jaxdiff._safe.program import Node, Program, Step, all_steps
from jaxdiff._safe.rules.base import Flow, Rule, cut_all, cutting, with_stand_ins
from jaxdiff._safe.rules.mapped import MappedRows
from jaxdiff._safe.traits import RULE_CALLS, is_layer_relu, is_library_function
from jaxdiff._safe.values import Later

if TYPE_CHECKING:
    from jaxdiff._safe.frame import Frame

# It lies inside the domain of log, sqrt, arccos, logit and a divisor alike.
_STAND_IN = 0.5


@dataclasses.dataclass(frozen=True)
class _Derivative:
    """What is known of a function's derivative."""

    # (*operands, *tangents) -> (*results, *tangents), unless the rule refuses forward mode.
    program: Program | None
    # Whether every entry keeps to itself, in the code and in the rule.
    is_entrywise: bool
    # A callback could reject a made-up stand-in, or cost as much again.
    calls_back: bool = False


class Custom(Rule):
    """`entrywise` names the primitives that keep every entry to itself."""

    sees_through = steep = True

    def __init__(self, entrywise: Sequence[str]) -> None:
        self._entrywise = {*entrywise, *RULE_CALLS, "jit", "jaxdiff_tangent"}

    def live(self, frame: "Frame", step: Step, results: Sequence[Mask]) -> Flow:
        if is_layer_relu(step):
            return Flow(results, confines=True)
        is_whole = all(m == ALL for m, x in zip(results, step.results, strict=True) if x.varies)
        if is_whole and not any(map(frame.wants, step.operands)):
            return self.blind(frame, step)
        derivative = self._derivative(step)
        if derivative.program is not None:
            live = self._reaching(frame, step, derivative.program, results, frame.structural)
        else:
            live = [union(results) if derivative.is_entrywise else ALL] * len(step.operands)
        rows = MappedRows.of(step, results)
        if rows is not None:
            live = [mask & bound for mask, bound in zip(live, rows.masks(), strict=True)]

        # A lone array has nothing to share a derivative with.
        arrays = [x for x in step.operands if x.is_inexact and x.scalar is None]
        shares = not is_whole and len(arrays) > 1 and not derivative.is_entrywise
        if not shares or step.has_effects or frame.structural:
            return cutting(step, live)
        if rows is not None and not rows.share(step) and rows.is_whole:
            return cutting(step, live)
        kept = [ALL] * len(live)
        if derivative.program and not derivative.calls_back and not (rows and rows.is_whole):
            needed = self._reaching(frame, step, derivative.program, results, structural=True)
            kept = [m if x.is_inexact else ALL for x, m in zip(step.operands, needed, strict=True)]
        if rows is None and all(mask == ALL for mask in kept):
            return cutting(step, live)

        def run(operands: Sequence[Any]) -> list[Any]:
            operands = cut_all(step, operands, live)
            stand_ins = list(map(filled, operands, kept, repeat(_STAND_IN)))
            return with_stand_ins(step, operands, rows.copied(stand_ins) if rows else stand_ins)

        return Flow(live, False, run, range(len(live)))

    def spread(self, frame: "Frame", step: Step, operands: list[Reach]) -> Reach:
        return Reach.PARTIAL

    def active(self, frame: "Frame", step: Step, operands: Sequence[Mask]) -> Sequence[Mask]:
        program = self._derivative(step).program
        if program is None:
            return super().active(frame, step, operands)
        activity = [(frame.reach[x], mask) for x, mask in zip(step.operands, operands, strict=True)]
        inner = frame.enter(
            program, _inputs(frame, step), [*activity, *compress(activity, _perturbed(step))]
        )
        masks = list(map(inner.active, program.outputs))
        tangents = iter(masks[len(step.results) :])
        pairs = zip(step.results, masks, strict=False)
        return [mask | next(tangents) if node.is_inexact else NONE for node, mask in pairs]

    def _reaching(
        self,
        frame: "Frame",
        step: Step,
        program: Program,
        results: Sequence[Mask],
        structural: bool,
    ) -> list[Mask]:
        inner = frame.enter(program, _inputs(frame, step))
        outputs = [*results, *compress(results, (node.is_inexact for node in step.results))]
        masks = inner.live_inputs(outputs, [True] * len(program.inputs), structural)
        tangents = iter(masks[len(step.operands) :])
        pairs = zip(masks, _perturbed(step), strict=False)
        live = [mask | next(tangents) if perturbed else mask for mask, perturbed in pairs]
        return _with_transposes(step, live) if step.name == "custom_linear_solve" else live

    def _derivative(self, step: Step) -> _Derivative:
        if "derivative" not in step.memo:
            try:
                step.memo["derivative"] = self._trace(step)
            except Exception:
                # A rule may refuse on purpose. Whoever differentiates it will meet the error.
                step.memo["derivative"] = _Derivative(None, False)
            finally:
                if step.params.get("symbolic_zeros"):
                    _compat.forget_forward_rule(step.eqn)
        return step.memo["derivative"]

    def _trace(self, step: Step) -> _Derivative:
        perturbed = _perturbed(step)
        nodes = [*step.operands, *compress(step.operands, perturbed)]
        avals = [node.aval for node in nodes]
        scope = Scope.of(jax.make_jaxpr(lambda *inputs: _jvp(step, inputs))(*avals))
        is_entrywise = self._is_entrywise(step, scope)
        inputs = [input_like(node, node.aval) for node in nodes]
        for tangent in inputs[len(step.operands) :]:
            tangent.indicates = False
        # A rule calls its own function, so there the search must end. A library's rules agree with
        # their code, which makes that a quicker way to the same answer.
        enclosing = {*step.memo.get("enclosing", ()), _origin(step.eqn)[0]}

        def opens(eqn: core.JaxprEqn) -> bool:
            origin, is_library = _origin(eqn)
            return is_library or origin in enclosing

        try:
            program = Builder(opens).build(scope, inputs)
        except TypeError:  # The backward rule is not linear, as when it clips the gradient.
            return _Derivative(None, is_entrywise)
        if _tests_tangents(program, inputs[len(step.operands) :]):
            return _Derivative(None, is_entrywise)
        for inner_step in all_steps(program):
            inner_step.memo["enclosing"] = enclosing
        names = {eqn.primitive.name for inner in scopes(scope) for eqn in inner.jaxpr.eqns}
        return _Derivative(program, is_entrywise, "pure_callback" in names)

    def _is_entrywise(self, step: Step, scope: Scope) -> bool:
        shape = step.results[0].shape
        if any(node.shape != shape for node in (*step.results, *step.operands) if node.varies):
            return False
        return all(
            eqn.primitive.name in self._entrywise
            or (eqn.primitive.name == "broadcast_in_dim" and not eqn.params["broadcast_dimensions"])
            for inner in scopes(scope)
            for eqn in inner.jaxpr.eqns
        )


def _origin(eqn: core.JaxprEqn) -> tuple[Any, bool]:
    """What tells the function of a call from others, and whether a library wrote it."""
    if eqn.primitive.name == "custom_linear_solve":
        return eqn.primitive, False
    if eqn.primitive.name == "jaxdiff_call":
        code = getattr(eqn.params["rule"].source, "__code__", None)
        return code, code is not None and author_of(code) is Author.LIBRARY
    jaxpr = primal_of(eqn)[0].jaxpr
    return jaxpr.debug_info.func_src_info, is_library_function(jaxpr)


def _tests_tangents(program: Program, tangents: Sequence[Node]) -> bool:
    """Whether a tangent's value decides a branch, so that no mask holds for every tangent."""
    moving = set(tangents)
    for step in program.steps:
        if not moving.isdisjoint(step.operands):
            if step.name in ("eq", "ne", "lt", "le", "gt", "ge", "max", "min", "clamp"):
                return True
            moving.update(node for node in step.results if node.is_inexact)
    return False


def _with_transposes(step: Step, live: list[Mask]) -> list[Mask]:
    """A linear solve takes its matrix again for the transposed problem, which a JVP never shows."""
    counts = step.params["const_lengths"]
    is_transposed = [i % 2 == 1 for i, n in enumerate(counts) for _ in range(n)]
    is_transposed += [False] * (len(live) - len(is_transposed))
    own: dict[Node, Mask] = {}
    for node, mask, transposed in zip(step.operands, live, is_transposed, strict=True):
        if not transposed:
            own[node] = own.get(node, NONE) | mask
    return [own.get(node, ALL) for node in step.operands]


def _perturbed(step: Step) -> list[bool]:
    closed_over = step.params.get("num_consts", 0)
    return [i >= closed_over and x.varies and x.is_inexact for i, x in enumerate(step.operands)]


def _inputs(frame: "Frame", step: Step) -> list[Any]:
    """The inputs of the derivative's program, each computed only if a mask needs it."""
    tangents = compress(step.operands, _perturbed(step))
    return [
        *map(frame.values.later, step.operands),
        *(Later(functools.partial(ad.zeros_like_aval, node.aval)) for node in tangents),
    ]


def _jvp(step: Step, inputs: Sequence[Any]) -> list[Any]:
    operands, tangents = inputs[: len(step.operands)], inputs[len(step.operands) :]
    perturbed = _perturbed(step)

    def call(*operands: Any) -> list[Any]:
        return bind(step.eqn, operands)

    def of_perturbed(*moving: Any) -> Sequence[Any]:
        args = traced.replaced(operands, perturbed, moving)
        if step.name != "custom_vjp_call":
            return call(*args)
        # jaxdiff's own mechanism gives JAX's reverse-only rule a forward mode.
        return primitives.call(traced.Rule(step.name, call, call, args), *args)

    results, moved = jax.jvp(of_perturbed, list(compress(operands, perturbed)), list(tangents))
    return [*results, *compress(moved, (node.is_inexact for node in step.results))]
