"""From a jaxpr to a `Program`."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jaxdiff._core import compat
from jaxdiff._core.walk import Scope, subjaxprs
from jaxdiff._safe.program import Node, Program, Step, needed
from jaxdiff._safe.traits import (
    MOVES,
    RULE_CALLS,
    indicates_mask,
    is_host_mask,
    is_library_function,
    is_tame,
)

MOST_STEPS = 1_000_000
MOST_LOOPS = 12  # Each `scan` is traced again for every one around it, and so are its masks.

_INLINED = {"jit", "closed_call", "core_call", "eval_jaxpr"}
_BODIES = {"scan", "cond", "while", "remat2"}
_SILENCEABLE = _BODIES | RULE_CALLS | {"shard_map"}
# Sharing these lets `(a - b) * (a - b)` count as a square, and two `x > 0` as one mask.
_SHARED = {
    *(MOVES - {"name", "copy", "scatter"}),
    *("add", "sub", "mul", "div", "neg", "abs", "conj", "real", "square", "integer_pow", "sqrt"),
    *("reduce_sum", "eq", "ne", "lt", "le", "gt", "ge", "not", "and", "or", "is_finite", "iota"),
}


class Builder:
    """Collects the steps of one program.

    Args:
        opens: Tells which calls with a custom rule are replaced by the function's own code.
    """

    def __init__(self, opens: Callable[[core.JaxprEqn], bool] = lambda eqn: False) -> None:
        self._opens = opens
        self._steps: list[Step] = []
        self._shared: dict[Any, list[Node]] = {}
        self._constants: dict[Any, Node] = {}

    def build(self, scope: Scope, inputs: Sequence[Node]) -> Program:
        return self.finish(inputs, self.inline(scope, inputs))

    def finish(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> Program:
        return Program(list(inputs), needed(self._steps, outputs), list(outputs))

    def fresh(self) -> "Builder":
        """A builder for the body of one of this builder's steps."""
        return Builder(self._opens)

    def inline(self, scope: Scope, operands: Sequence[Node], rewrite: bool = True) -> list[Node]:
        """Adds the equations of a scope, and those of the calls in it. Depth costs no stack."""
        outputs: list[list[Node]] = []
        calls = [self._walk(scope, operands, None, outputs, rewrite)]
        while calls:
            inner = next(calls[-1], None)
            if inner is None:
                calls.pop()
            else:
                calls.append(inner)
        return outputs.pop()

    def call(self, fun: Callable[..., Any], *operands: Node) -> Node:
        """Adds the operations of `fun`, which returns one array, as they are."""
        jaxpr = jax.make_jaxpr(fun)(*(node.aval for node in operands))
        return self.inline(Scope.of(jaxpr), operands, rewrite=False)[0]

    def apply(self, eqn: core.JaxprEqn, operands: list[Node]) -> list[Node]:
        """Adds one of the user's equations. A subclass may add others in its place."""
        return self.add(eqn, operands)

    def called(self, eqn: core.JaxprEqn, operands: list[Node], results: list[Node]) -> list[Node]:
        """The results of an inlined call. A subclass may replace them."""
        return results

    def add(self, eqn: core.JaxprEqn, operands: list[Node]) -> list[Node]:
        """Adds an equation as it is, unless the program has it already."""
        name = eqn.primitive.name
        if name == "jaxdiff_perturbed":  # This program would ask it of a value that is frozen.
            return [self.constant(np.bool_(operands[0].varies), eqn.outvars[0].aval)]
        if name in _BODIES:
            step = Step(eqn, name, operands)
            step.bodies = [self.fresh().build(*body) for body in bodies(eqn, operands)]
            return self.append(step, [var.aval for var in eqn.outvars])
        key = _key(eqn, operands) if name in _SHARED else None
        if key is not None and key in self._shared:
            return self._shared[key]
        results = self.append(Step(eqn, name, operands), [var.aval for var in eqn.outvars])
        self._shared[key] = results
        return results

    def append(self, step: Step, avals: Sequence[Any]) -> list[Node]:
        if len(self._steps) >= MOST_STEPS:
            raise ValueError(
                f"safe: with its inner `jit`s inlined, the function has more than {MOST_STEPS:,} "
                "operations. Write repeated calls as a `lax.scan`, or apply `safe` to its parts."
            )
        inner = (other.loops for body in step.bodies for other in body.steps)
        step.loops = (step.name == "scan") + max(inner, default=0)
        if step.loops > MOST_LOOPS:
            raise ValueError(
                f"safe: `scan`s are nested more than {MOST_LOOPS} deep. Merge some loops, or "
                "apply `safe` to an inner function."
            )
        _note_effects(step)
        varies = step.name != "stop_gradient" and any(node.varies for node in step.operands)
        indicates, tame = indicates_mask(step), not varies or is_tame(step)
        for aval in avals:
            node = Node(aval, varies, step=step, is_tame=tame)
            node.varies = (varies and node.is_inexact) or not node.is_array
            node.indicates = indicates or (node.is_array and aval.dtype == bool)
            step.results.append(node)
        self._steps.append(step)
        return step.results

    def input(self, value: Any, aval: Any) -> Node:
        """An input that stands for a traced value which the function closes over."""
        node = dataclasses.replace(input_like(None, aval), is_tame=True)
        return self._constants.setdefault(id(value), node)

    def constant(self, value: Any, aval: Any) -> Node:
        is_number = isinstance(value, np.ndarray | np.number | int | float) and not aval.shape
        key = (np.asarray(value).tobytes(), aval) if is_number else id(value)
        if key not in self._constants:
            node = self._constants[key] = Node(aval, False, constant=value)
            node.varies = not node.is_array or (
                isinstance(value, jax.core.Tracer) and node.is_inexact
            )
            node.indicates = node.is_array and (aval.dtype == bool or is_host_mask(value))
        return self._constants[key]

    def _walk(
        self,
        scope: Scope,
        operands: Sequence[Node],
        source: Any,
        outputs: list[list[Node]],
        rewrite: bool,
    ) -> Iterator[Any]:
        """Yields the walk of each inlined call, and then finds its results on top of `outputs`."""
        nodes = {var: self.constant(value, var.aval) for var, value in scope.consts}
        nodes.update(zip(scope.jaxpr.invars, operands, strict=True))

        def read(atom: Any) -> Node:
            is_literal = isinstance(atom, core.Literal)
            return self.constant(atom.val, atom.aval) if is_literal else nodes[atom]

        for eqn in scope.jaxpr.eqns:
            args = list(map(read, eqn.invars))
            if source is not None:
                eqn = eqn.replace(source_info=source)
            callee = self._callee(eqn, args)
            if callee is None:
                results = self.apply(eqn, args) if rewrite else self.add(eqn, args)
            else:
                # A library's `jit` has lost the user's line, which its call still has.
                line = eqn.source_info if is_library_function(callee[0].jaxpr) else None
                yield self._walk(*callee, line, outputs, rewrite)
                results = self.called(eqn, args, self._placed(eqn, outputs.pop()))
            nodes.update(zip(eqn.outvars, results, strict=True))
        outputs.append(list(map(read, scope.jaxpr.outvars)))

    def _callee(self, eqn: core.JaxprEqn, args: list[Node]) -> tuple[Scope, list[Node]] | None:
        name = eqn.primitive.name
        if name in _INLINED:
            args = self._constrained(args, eqn.params.get("in_shardings"))
            return Scope.of(next(subjaxprs(eqn))), args
        if name == "jaxdiff_tangent":  # It stands for its own evaluation.
            push_forward = functools.partial(eqn.primitive.impl, **eqn.params)
            return Scope.of(jax.make_jaxpr(push_forward)(*(node.aval for node in args))), args
        if name in RULE_CALLS and self._opens(eqn):
            scope, positions = primal_of(eqn)
            return scope, [args[i] for i in positions]
        return None

    def _placed(self, eqn: core.JaxprEqn, results: list[Node]) -> list[Node]:
        return self._constrained(results, eqn.params.get("out_shardings"))

    def _constrained(self, nodes: list[Node], shardings: Sequence[Any] | None) -> list[Node]:
        """Keeps what an inlined `jit` asked for."""

        def constrained(node: Node, sharding: Any) -> Node:
            if not isinstance(sharding, jax.sharding.Sharding):
                return node
            is_explicit = getattr(getattr(sharding, "mesh", None), "explicit_axes", ())
            place = jax.sharding.reshard if is_explicit else lax.with_sharding_constraint
            return self.call(lambda x: place(x, sharding), node)

        return nodes if shardings is None else list(map(constrained, nodes, shardings))


def primal_of(eqn: core.JaxprEqn) -> tuple[Scope, Sequence[int]]:
    """The code of a function with a custom rule, and which of the operands it takes."""
    positions = range(len(eqn.invars))
    if eqn.primitive.name != "custom_linear_solve":
        return Scope.of(next(subjaxprs(eqn))), positions
    lengths = eqn.params["const_lengths"]
    start = lengths.matvec + lengths.vecmat
    own = [*positions[start : start + lengths.solve], *positions[sum(lengths) :]]
    return Scope.of(eqn.params["jaxprs"].solve), own


def bodies(eqn: core.JaxprEqn, operands: Sequence[Node]) -> list[tuple[Scope, list[Node]]]:
    """The scopes that an equation runs, each with new input nodes."""
    name, params = eqn.primitive.name, eqn.params
    if name == "cond":
        return [_body(branch, operands[1:]) for branch in params["branches"]]
    if name == "while":
        n, m = params["cond_nconsts"], params["body_nconsts"]
        carry = [None] * (len(operands) - n - m)
        return [
            _body(params["cond_jaxpr"], [*operands[:n], *carry]),
            _body(params["body_jaxpr"], [*operands[n : n + m], *carry]),
        ]
    sources: list[Node | None] = list(operands)
    if name == "scan":
        consts, carries = compat.scan_layout(eqn)
        sources[consts : consts + carries] = [None] * carries
    return [_body(params["jaxpr"], sources)]


def input_like(source: Node | None, aval: Any) -> Node:
    """An input that takes the values of `source`, or any values."""
    if source is not None:
        return Node(aval, source.varies, source.indicates, source.is_tame)
    node = Node(aval, False, is_tame=False)
    node.varies = node.is_inexact or not node.is_array
    node.indicates = node.is_array and aval.dtype == bool
    return node


def _body(jaxpr: Any, sources: Sequence[Node | None]) -> tuple[Scope, list[Node]]:
    scope = Scope.of(jaxpr)
    pairs = zip(sources, scope.jaxpr.invars, strict=True)
    return scope, [input_like(source, var.aval) for source, var in pairs]


def _key(eqn: core.JaxprEqn, operands: Sequence[Node]) -> Any:
    key = eqn.primitive, eqn.ctx, tuple(eqn.params.items()), *operands
    try:
        hash(key)
    except TypeError:
        return None
    return key


def _note_effects(step: Step) -> None:
    step.has_effects = compat.has_side_effects(step.eqn)
    pending = [step.eqn] if step.has_effects else []
    while pending and not step.runs_once:
        eqn = pending.pop()
        if eqn.primitive.name in _SILENCEABLE | _INLINED:
            inner = (other for jaxpr in subjaxprs(eqn) for other in Scope.of(jaxpr).jaxpr.eqns)
            pending.extend(filter(compat.has_side_effects, inner))
        else:
            step.runs_once = any(not isinstance(var, core.DropVar) for var in eqn.outvars) or any(
                not isinstance(var.aval, jax.core.ShapedArray) for var in eqn.invars
            )
