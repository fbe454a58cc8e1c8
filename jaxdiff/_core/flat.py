"""A program with its calls inlined and its repeated work shared.

`jnp.where` and `jnp.linalg.norm` are `jit`s, so whatever is known of their operands has to cross
those. Only loops, branches and the like keep programs of their own.
"""

import hashlib
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, Self

import jax
import numpy as np
from jax import lax
from jax.extend.core import Literal

from jaxdiff._core import compat
from jaxdiff._core.analysis import Analysis, Recursive, finish
from jaxdiff._core.custom import Custom, derivative, perturbable, runs_users_code
from jaxdiff._core.ir import Body, Control, Layout, Node, Program, Step
from jaxdiff._core.primitives import Kind
from jaxdiff._core.source import Author, author_of_file

MOST_STEPS = 1_000_000


class TooLarge(ValueError):
    """With its calls inlined, a program has more than `MOST_STEPS` steps."""


class _Dependence(Analysis[bool]):
    def constant(self, node: Node) -> bool:
        return False

    def join(self, a: bool, b: bool) -> bool:
        return a or b

    def apply(self, step: Step, operands: list[bool], facts: Any = None) -> Recursive[list[bool]]:
        if step.layout.bodies and any(operands):
            return (yield self.through(step, operands))[1]
        return [any(operands)] * len(step.results)


_FROM = _Dependence()


class Builder:
    """Collects the steps of one flat program. A subclass may rewrite them on the way.

    A custom rule can close over a value that the program around it computes. JAX traces the rule
    later, and finds that value's tracer. So each such value becomes a further operand of the step.

    Args:
        parent: The builder of the program around this one.

    Attributes:
        in_rule: Whether values may be tangents, in which the program must stay linear.
        is_rule: Whether the program is a part of a rule, which a first derivative only runs.
        linear: The nodes that depend on the tangents of a forward rule, which JAX may transpose.
        main: How many outputs come before the auxiliary ones, if there are such.
    """

    def __init__(self, parent: "Builder | None" = None) -> None:
        self._parent = parent
        self.in_rule: bool = parent is not None and parent.in_rule
        self.is_rule: bool = parent is not None and parent.is_rule
        self.linear: set[Node] = set()
        self.main: int | None = None
        self._steps: list[Step] = []
        self._shared: dict[Any, list[Node]] = {}
        self._constants: dict[Any, Node] = {}
        self._open: list[tuple[Program, dict[Node, Node]]] = []
        self._imports: dict[Node, Node] = {}
        self._fixed: set[Node] = set()
        self._caller: Any = None  # The names of the inlined calls, and a line if they impose one.

    def varies(self, node: Node) -> bool:
        """Whether a node can have a derivative, as far as is known while building."""
        return node.is_inexact and node not in self._fixed

    def flatten(
        self,
        program: Program,
        captured: Sequence[Any] = (),
        fixed: Sequence[bool] = (),
        linear: Sequence[bool] = (),
    ) -> Program:
        """The flat form of a program. It also takes the values of the `captured` tracers.

        `fixed` flags the inputs that have no derivative, and `linear` those that are tangents.
        """
        inputs = [Node(x.aval) for x in program.inputs]
        self._fixed.update(compress(inputs, fixed))
        self.linear.update(compress(inputs, linear))
        extra = [self._constants.setdefault(id(x), Node(jax.typeof(x))) for x in captured]
        return self.finish([*inputs, *extra], self.inline(program, inputs))

    def finish(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> Program:
        return Program([*inputs, *self._imports.values()], self._steps, list(outputs))

    def inline(
        self, program: Program, operands: Sequence[Node], rewrite: bool = True
    ) -> list[Node]:
        """Adds the steps of a program, and those of the calls in it."""
        return finish(self._walk(program, operands, rewrite))

    def call(self, fun: Callable[..., Any], *operands: Node) -> Node:
        """Adds the operations of `fun`, which returns one array, as they are."""
        program = Program.of(jax.make_jaxpr(fun)(*(node.aval for node in operands)))
        return self.inline(program, operands, rewrite=False)[0]

    def apply(self, step: Step, operands: list[Node]) -> list[Node]:
        """Adds one of the program's own steps."""
        return self.add(step, operands)

    def called(self, step: Step, operands: list[Node], results: list[Node]) -> list[Node]:
        """The results of a call that has been inlined."""
        return results

    def add(self, step: Step, operands: list[Node]) -> list[Node]:
        """Adds a step on other operands, unless the program has it already."""
        if isinstance(step.control, Custom):
            return self._with_captured(step, operands)
        if step.layout.bodies:
            return self.nest(step, operands)
        if step.record.kind in (Kind.OPAQUE, Kind.IDENTITY):
            return self._append(step.copy(operands))
        key = step.primitive, step.eqn.ctx, *step.params.items(), *operands
        try:
            known = self._shared.get(key)
        except TypeError:
            return self._append(step.copy(operands))
        return known or self._shared.setdefault(key, self._append(step.copy(operands)))

    def nest(self, step: Step, operands: list[Node]) -> list[Node]:
        """Adds a step that has programs, and flattens those."""
        parts = []
        for body in (*step.layout.bodies, *step.layout.helpers):
            inner, inputs = self.enter(step, body, operands)
            with step.adapter(Control).inside(step):
                parts.append((inner, inputs, body.positions, inner.inline(body.program, inputs)))
        return self.assemble(step, operands, parts, step.layout.rows)

    def enter(self, step: Step, body: Body, operands: list[Node]) -> tuple[Self, list[Node]]:
        """A builder for one of a step's programs, and its inputs."""
        inner, inputs = type(self)(self), [Node(x.aval) for x in body.program.inputs]
        moving = step.layout.carry if step.eqn.effects or any(map(self.varies, operands)) else ()
        fixed = (i not in moving and not self.varies(operands[i]) for i in body.positions)
        inner._fixed.update(compress(inputs, fixed))
        if any(flags := [x in self.linear for x in operands]):
            inner.linear.update(
                compress(inputs, body.select(finish(_FROM.through(step, flags))[0]))
            )
        inner.in_rule |= step.primitive is compat.P.custom_linear_solve
        return inner, inputs

    def assemble(
        self,
        step: Step,
        operands: list[Node],
        parts: Sequence[tuple["Builder", list[Node], Sequence[int], list[Node]]],
        rows: Any,
    ) -> list[Node]:
        """Adds a step from the builder, inputs, their positions and outputs of each program."""
        operands, bodies = list(operands), []
        for inner, inputs, positions, outputs in parts:
            imported = range(len(operands), len(operands) + len(inner._imports))
            operands += inner._imports
            with step.adapter(Control).inside(step):
                bodies.append(Body(inner.finish(inputs, outputs), [*positions, *imported]))
        n = len(step.layout.bodies)
        new = step.copy(operands, Layout(bodies[:n], bodies[n:], step.layout.carry, rows))
        new.is_altered = len(operands) > len(step.operands) or any(
            other.is_altered for body in bodies for other in body.program.steps
        )
        return self._append(new)

    def constant(self, value: Any, aval: Any) -> Node:
        """The node of a value that the program closes over."""
        if isinstance(value, jax.core.Tracer) and (node := self._computed(value)) is not None:
            return node
        # JAX copies a NumPy array each time that it is used.
        is_on_host = isinstance(value, np.ndarray | np.number | int | float)
        key = (
            (hashlib.sha256(np.asarray(value).tobytes()).digest(), aval)
            if is_on_host
            else id(value)
        )
        if key not in self._constants:
            self._constants[key] = Node(aval, None, value)
            if not isinstance(value, jax.core.Tracer):
                self._fixed.add(self._constants[key])
        return self._constants[key]

    def _computed(self, tracer: Any) -> Node | None:
        """The node that a tracer stands for, in this program or in one around it."""
        if id(tracer) in self._constants:
            return self._constants[id(tracer)]
        atom = compat.staged_atom(tracer)
        if isinstance(atom, Literal):
            return self.constant(atom.val, atom.aval)
        for program, nodes in reversed(self._open):
            if (node := program.variables.get(atom)) is not None:
                return self._read(node, nodes) if node.step is None else nodes.get(node)
        outer = None if self._parent is None else self._parent._computed(tracer)
        return outer and self._imports.setdefault(outer, Node(outer.aval))

    def _with_captured(self, step: Step, operands: list[Node]) -> list[Node]:
        extra = [self.constant(x, jax.typeof(x)) for x in captured_by(step)]
        if any(compat.is_stranded(x.constant) for x in extra):
            # The value is one of a rule around this one. JAX will say so if it needs a derivative.
            step.memo["is sealed"], extra = True, []
        new = step.copy([*operands, *extra])
        # The forward rule runs in the function's place, and may print or write where that does not.
        effects = {effect for p in rule_programs(step)[:1] for effect in p.jaxpr.effects}
        if effects and not step.eqn.effects:
            new.eqn = step.eqn.replace(effects=effects)
        new.is_altered = bool(extra or effects)
        return self._append(new)

    def _append(self, step: Step) -> list[Node]:
        if len(self._steps) >= MOST_STEPS:
            raise TooLarge(
                f"with its inner `jit`s inlined, the function has more than {MOST_STEPS:,} "
                "operations. Write repeated calls as a `lax.scan`."
            )
        step.source_info = self._seen_from_outside(step)
        self._steps.append(step)
        if step.record.flat or not (step.eqn.effects or any(map(self.varies, step.operands))):
            self._fixed.update(step.results)
        if any(flags := [x in self.linear for x in step.operands]):
            self.linear.update(compress(step.results, finish(_FROM.apply(step, flags))))
        return step.results

    def _seen_from_outside(self, step: Step) -> Any:
        own, caller = step.source_info, self._caller
        if caller is None:
            return own
        return type(own)(caller.traceback or own.traceback, caller.name_stack + own.name_stack)

    def _read(self, node: Node, nodes: dict[Node, Node]) -> Node:
        return nodes.get(node) or self.constant(node.constant, node.aval)

    def _walk(
        self, program: Program, operands: Sequence[Node], rewrite: bool
    ) -> Recursive[list[Node]]:
        nodes = dict(zip(program.inputs, operands, strict=True))
        self._open.append((program, nodes))
        for step in program.steps:
            args = [self._read(x, nodes) for x in step.operands]
            callee = step.control.expansion(step) if step.control else None
            if callee is None:
                results = self.apply(step, args) if rewrite else self.add(step, args)
            else:
                # A library's `jit` has lost the user's line, which its call still has.
                outer, source = self._caller, self._seen_from_outside(step)
                line = source.traceback if is_library_call(step) else None
                self._caller = type(source)(line, source.name_stack)
                args = self._constrained(args, step.params.get("in_shardings"))
                results = yield self._walk(callee, args, rewrite)
                results = self._constrained(results, step.params.get("out_shardings"))
                results, self._caller = self.called(step, args, results), outer
            nodes.update(zip(step.results, results, strict=True))
        outputs = [self._read(x, nodes) for x in program.outputs]
        self._open.pop()
        return outputs

    def _constrained(self, nodes: list[Node], shardings: Sequence[Any] | None) -> list[Node]:
        """Keeps what an inlined `jit` asked for."""

        def constrained(node: Node, sharding: Any) -> Node:
            if not isinstance(sharding, jax.sharding.Sharding):
                return node
            is_explicit = getattr(getattr(sharding, "mesh", None), "explicit_axes", ())
            place = jax.sharding.reshard if is_explicit else lax.with_sharding_constraint
            return self.call(lambda x: place(x, sharding), node)

        return nodes if shardings is None else list(map(constrained, nodes, shardings))


def captured_by(step: Step) -> list[Any]:
    """The tracers that a step's rule closes over."""
    constants = (x.constant for p in rule_programs(step) for x in p.variables.values())
    return list({id(x): x for x in constants if isinstance(x, jax.core.Tracer)}.values())


def rule_programs(step: Step) -> list[Program]:
    """The programs of a step's rule, unless that is wholly a library's."""
    found = derivative(step, perturbable(step)) if runs_users_code(step) else None
    return found.programs if found else []


def is_library_call(step: Step) -> bool:
    """Whether a call is to a function of JAX, optax or jaxdiff."""
    if not step.layout.bodies:
        return True
    file = compat.function_info(step.eqn, step.body.jaxpr)[1]
    return file is not None and author_of_file(file) is Author.LIBRARY
