"""The adapters of calls, branches, loops, `shard_map` and linear solves."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxdiff._core import compat
from jaxdiff._core.compat import P
from jaxdiff._core.inner import in_rule
from jaxdiff._core.ir import CONTROLS, Body, Control, Layout, Program, Run, Step, context_of
from jaxdiff._sharding import broadcast_like

Read = Callable[[Any], Program]


class Call(Control):
    """Runs one program on its operands, and has the derivative of that program."""

    def layout(self, eqn: JaxprEqn, read: Read) -> Layout:
        return Layout([Body(read(compat.code(eqn)), range(len(eqn.invars)))])

    def rebuild(self, step: Step, run: Run, operands: Sequence[Any]) -> list[Any]:
        return run(step.body, step.layout.bodies[0].select(operands))


class Inline(Call):
    """A call that does nothing else."""

    def layout(self, eqn: JaxprEqn, read: Any) -> Layout:
        if eqn.primitive is not P.call_hi_primitive or compat.classic(eqn) is not P.closed_call:
            return super().layout(eqn, read)
        with in_rule(read.repair, None):  # It is the Jacobian in the rule of `custom_root`.
            return super().layout(eqn, read)

    def expansion(self, step: Step) -> Program:
        return step.body


class Checkpoint(Call):
    def rebuild(self, step: Step, run: Run, operands: Sequence[Any]) -> list[Any]:
        settings = compat.settings(step.eqn)
        prevent_cse = any(jax.tree.leaves(settings.get("prevent_cse", True)))
        body = functools.partial(super().rebuild, step, run, operands)
        with context_of(step):
            return jax.checkpoint(body, prevent_cse=prevent_cse, policy=settings["policy"])()


class Annotated(Call):
    """A call that tells the compiler something, such as where to run it."""

    def rebuild(self, step: Step, run: Run, operands: Sequence[Any]) -> list[Any]:
        body = functools.partial(super().rebuild, step, run, operands)
        with context_of(step):
            return compat.call_as(step.eqn, body)


class Cond(Control):
    """The first operand picks a branch."""

    def layout(self, eqn: JaxprEqn, read: Read) -> Layout:
        return Layout([Body(read(b), range(1, len(eqn.invars))) for b in eqn.params["branches"]])

    def rebuild(self, step: Step, run: Run, operands: Sequence[Any]) -> list[Any]:
        return self.switch(step, operands[0], lambda b: run(b.program, b.select(operands)))

    def switch(self, step: Step, index: Any, run: Callable[[Body], Any]) -> Any:
        """Returns `run(body)` for the branch that `index` picks."""
        branches = [functools.partial(run, body) for body in step.layout.bodies]
        platforms = step.params.get("branches_platforms")
        with context_of(step):
            if platforms is None:
                return lax.switch(index, branches)
            # A branch may hold operations that only its own platform can compile.
            pairs = zip(platforms, branches, strict=True)
            return lax.platform_dependent(**{p: f for ps, f in pairs for p in ps or ["default"]})


# (the body's inputs, a state, a row) -> (the body's outputs, the next state, a row to stack)
Advance = Callable[[list[Any], Any, Any], tuple[Sequence[Any], Any, Any]]


class Loop(Control):
    def rebuild(self, step: Step, run: Run, operands: Sequence[Any]) -> list[Any]:
        def advance(inputs: list[Any], state: None, row: None) -> Any:
            return run(step.body, inputs), None, None

        return self.repeat(step, operands, advance, test=lambda p, inputs, _: run(p, inputs)[0])[0]

    def repeat(
        self,
        step: Step,
        operands: Sequence[Any],
        advance: Advance,
        state: Any = None,
        rows: Any = None,
        *,
        test: Callable[[Program, list[Any], Any], Any],
    ) -> tuple[list[Any], Any, Any]:
        """Runs the loop with a further `state`. Returns its results, that state, and the stack.

        A `scan` also takes `rows`. A `while_loop` calls `test(condition, inputs, state)`.
        """
        raise NotImplementedError


def turn(
    step: Step, operands: Sequence[Any], carry: Sequence[Any], row: Sequence[Any]
) -> list[Any]:
    """The operands of a loop as one of its turns sees them."""
    current = dict(zip((*step.layout.carry, *step.layout.rows), (*carry, *row), strict=True))
    return [current.get(i, x) for i, x in enumerate(operands)]


class Scan(Loop):
    def layout(self, eqn: JaxprEqn, read: Read) -> Layout:
        consts, carries = compat.scan_layout(eqn)
        every = range(len(eqn.invars))
        body = Body(read(eqn.params["jaxpr"]), every)
        return Layout([body], (), every[consts : consts + carries], every[consts + carries :])

    def repeat(
        self,
        step: Step,
        operands: Sequence[Any],
        advance: Advance,
        state: Any = None,
        rows: Any = None,
        *,
        test: Any = None,
    ) -> tuple[list[Any], Any, Any]:
        layout, n = step.layout, len(step.layout.carry)

        def body(carry: Any, row: Any) -> Any:
            inputs = layout.bodies[0].select(turn(step, operands, carry[0], row[0]))
            outputs, state, stacked = advance(inputs, carry[1], row[1])
            return (list(outputs[:n]), state), (list(outputs[n:]), stacked)

        start, xs = ([operands[i] for i in role] for role in (layout.carry, layout.rows))
        (carry, state), (ys, stacked) = self.scan(step, body, (start, state), (xs, rows))
        return [*carry, *ys], state, stacked

    def scan(self, step: Step, body: Any, carry: Any, rows: Any, backwards: bool = False) -> Any:
        """`lax.scan` over the turns of `step`."""
        params = step.params
        # `scan` cannot be told a symbolic length, but finds it in the rows.
        length = None if jax.export.is_symbolic_dim(params["length"]) else params["length"]
        with context_of(step):
            reverse = params["reverse"] != backwards
            return lax.scan(body, carry, rows, length, reverse, params["unroll"])


class While(Loop):
    """Under `vmap` the condition is an array, and the members that have finished stand still."""

    def layout(self, eqn: JaxprEqn, read: Read) -> Layout:
        n, m, every = eqn.params["cond_nconsts"], eqn.params["body_nconsts"], range(len(eqn.invars))
        test = Body(read(eqn.params["cond_jaxpr"]), [*every[:n], *every[n + m :]])
        return Layout([Body(read(eqn.params["body_jaxpr"]), every[n:])], [test], every[n + m :])

    def repeat(
        self,
        step: Step,
        operands: Sequence[Any],
        advance: Advance,
        state: Any = None,
        rows: Any = None,
        *,
        test: Callable[[Program, list[Any], Any], Any],
    ) -> tuple[list[Any], Any, Any]:
        (body,), (condition,) = step.layout.bodies, step.layout.helpers

        def running(both: Any) -> Any:
            inputs = condition.select(turn(step, operands, both[0], ()))
            return test(condition.program, inputs, both[1])

        def next_turn(both: Any) -> Any:
            carry, state, _ = advance(body.select(turn(step, operands, both[0], ())), both[1], None)
            if self.is_mapped(step):
                carry = where_running(running(both), carry, both[0])
            return list(carry), state

        start = [operands[i] for i in step.layout.carry], state
        with context_of(step):
            carry, state = lax.while_loop(lambda both: jnp.any(running(both)), next_turn, start)
        return carry, state, None

    def is_mapped(self, step: Step) -> bool:
        return bool(step.layout.helpers[0].program.outputs[0].shape)


def where_running(running: Any, new: Sequence[Any], old: Sequence[Any]) -> list[Any]:
    masks = [broadcast_like(running, jax.typeof(x), range(running.ndim)) for x in old]
    return list(map(lax.select, masks, new, old))


class ShardMap(Call):
    def rebuild(self, step: Step, run: Run, operands: Sequence[Any]) -> list[Any]:
        def local(inputs: list[Any], _: Any) -> list[Any]:
            return run(step.body, inputs)

        return self.map(step, local, operands, (), (), list(step.params["out_specs"]))

    def map(
        self,
        step: Step,
        local: Callable[[list[Any], Any], Any],
        operands: Sequence[Any],
        extra: Any,
        extra_specs: Any,
        out_specs: Any,
    ) -> Any:
        """Runs `local(inputs, extra)` on each shard."""
        params, (body,) = step.params, step.layout.bodies
        mapped = jax.shard_map(
            lambda operands, extra: local(body.select(operands), extra),
            mesh=params["mesh"],
            in_specs=(self.specs(step), extra_specs),
            out_specs=out_specs,
            axis_names=compat.manual_axes(step.eqn),
            check_vma=params["check_vma"],
        )
        with context_of(step):
            return mapped(list(operands), extra)

    def specs(self, step: Step) -> list[Any]:
        """How each operand is split. One that a rule in the body closes over is not."""
        specs = step.params["in_specs"]
        return [*specs, *[jax.P()] * (len(step.operands) - len(specs))]

    def inside(self, step: Step) -> AbstractContextManager[Any]:
        return compat.in_shard_map(step.eqn)


class LinearSolve(Control):
    """The body solves. The helpers are the operator, its transpose, and the transposed solve.

    Each takes its own constants and then a vector, which has the place of the right-hand side.
    """

    def layout(self, eqn: JaxprEqn, read: Read) -> Layout:
        lengths, start, bodies = eqn.params["const_lengths"], 0, []
        vector = range(sum(lengths), len(eqn.invars))
        for jaxpr, n in zip(eqn.params["jaxprs"], lengths, strict=True):
            if jaxpr is not None:
                bodies.append(Body(read(jaxpr), [*range(start, start + n), *vector]))
            start += n
        solve = bodies.pop(len(bodies) // 2)
        return Layout([solve], bodies, vector)

    def rebuild(self, step: Step, run: Run, operands: Sequence[Any]) -> list[Any]:
        (solve,), helpers = step.layout.bodies, step.layout.helpers
        b = [operands[i] for i in step.layout.carry]

        def on(body: Body, *x: Any) -> list[Any]:
            return run(body.program, body.select(turn(step, operands, x, ())))

        with context_of(step):
            bodies = *helpers[:2], solve, *helpers[2:]
            return compat.solve_as(step.eqn, [functools.partial(on, body) for body in bodies], b)


CONTROLS.update(dict.fromkeys((P.closed_call, P.call, P.eval_jaxpr, P.remat_opt), Inline()))
CONTROLS.update(dict.fromkeys((P.compute_on, P.xla_metadata_call), Annotated()))
CONTROLS[P.jit] = Inline("jit")
CONTROLS[P.remat2] = Checkpoint("checkpoint")
CONTROLS[P.cond] = Cond()
CONTROLS[P.scan] = Scan("scan")
CONTROLS[P.while_] = While("while_loop")
CONTROLS[P.shard_map] = ShardMap()
CONTROLS[P.custom_linear_solve] = LinearSolve("custom_linear_solve")
