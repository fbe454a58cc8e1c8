"""Functions with derivative rules of their own, which a jaxpr holds only as Python code.

No rule is read. JAX is asked for the derivative of the one step, and that is traced. The program
around it may have none, as with a `while_loop`.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any

import jax
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from jaxdiff._core import compat
from jaxdiff._core.compat import P
from jaxdiff._core.inner import in_rule
from jaxdiff._core.ir import CONTROLS, Body, Control, Layout, Program, Step, all_steps, replaced
from jaxdiff._core.report import ReportError
from jaxdiff._core.source import Author, author_of_file, user_frames

Flags = tuple[bool, ...]


class Custom(Control):
    """The body is the function's own code, which JAX does not differentiate.

    Args:
        name: What users call such a function.
        forward: Whether its rule is for forward mode, and not for reverse mode.
    """

    def __init__(self, name: str | None, *, forward: bool) -> None:
        super().__init__(name)
        self.forward = forward

    def layout(self, eqn: JaxprEqn, read: Callable[[Any], Program]) -> Layout:
        return Layout([Body(read(compat.code(eqn)), range(len(eqn.invars)))])

    def function(self, step: Step) -> tuple[str, str | None, int]:
        """The function's name, file and line."""
        return compat.function_info(step.eqn, step.body.jaxpr)

    def rule_files(self, step: Step) -> list[str | None]:
        """The files that hold the rule, with `None` for one that cannot be told."""
        return compat.rule_files(step.eqn)

    def may_be_users(self, step: Step) -> bool:
        """Whether the rule may lie outside JAX, optax and jaxdiff, whatever code it calls."""
        return any(not f or author_of_file(f) is Author.USER for f in self.rule_files(step))

    def sees_zeros(self, step: Step) -> bool:
        """Whether the rule is told which operands are perturbed."""
        return compat.has_symbolic_zeros(step.eqn)

    def can_replace(self, step: Step) -> bool:
        """Whether a new function, with the same code and the same rule, would act as this one."""
        own = step.operands[: len(step.eqn.invars)]
        arrays = all(node.is_array for node in (*own, *step.results))
        is_open = self.name is not None and "is sealed" not in step.memo
        return is_open and arrays and compat.is_plain_rule(step.eqn)

    def replacement(
        self,
        step: Step,
        fun: Callable[..., Any],
        with_rule: Callable[..., Any],
        args: Sequence[Any],
    ) -> Sequence[Any]:
        """Calls such a function. `with_rule` is `fun` with a rule of JAX's for this one's mode."""
        return with_rule(*args)


CONTROLS[P.custom_jvp_call] = Custom("custom_jvp", forward=True)
CONTROLS[P.custom_vjp_call] = Custom("custom_vjp", forward=False)
CONTROLS[P.custom_vmap_call] = Custom(None, forward=True)
CONTROLS[P.linear_call] = Custom(None, forward=False)


@dataclasses.dataclass(eq=False)
class Derivative:
    """A step's derivative, for one choice of perturbed operands.

    Attributes:
        forward: For a forward rule, from the operands and then their tangents to the results and
            then theirs. For a reverse rule, from the operands to the results and the residuals.
        moved: The results that have tangents, or take cotangents.
        backward: From the residuals and then those cotangents to the operands' cotangents. It is
            `None` for a forward rule, and for a reverse one that refuses.
        pullback: The structure of the residuals, which makes them a function again.
    """

    forward: Program
    moved: Flags
    backward: Program | None = None
    pullback: Any = None

    @property
    def programs(self) -> list[Program]:
        return [self.forward] if self.backward is None else [self.forward, self.backward]


def perturbable(step: Step) -> Flags:
    """The operands in which a step's rule can be differentiated."""
    if "perturbable" not in step.memo:
        start, own = compat.closed_over(step.eqn), step.operands[: len(step.eqn.invars)]
        flags = tuple(i >= start and x.is_inexact for i, x in enumerate(own))
        # What a function closes over comes first. An equation applied anew forgets how much.
        while step.eqn.primitive is P.custom_vjp_call and sum(flags) > 1:
            if derivative(step, flags) or not step.memo.pop("closes over", False):
                break
            flags = tuple(flag and i > flags.index(True) for i, flag in enumerate(flags))
        step.memo["perturbable"] = flags
    return step.memo["perturbable"]


def call(step: Step, operands: Sequence[Any]) -> list[Any]:
    """Applies a step's equation so that the code of its rule keeps its own lines."""
    eqn = step.eqn
    with eqn.ctx.manager, compat.own_tracebacks():
        return eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))


def derivative(step: Step, perturbed: Flags, moved: Flags | None = None) -> Derivative | None:
    """The derivative of a step with a rule, or `None` if the rule cannot be traced.

    A rule may refuse on purpose, or need concrete values. Whoever runs it will meet that.

    Args:
        step: The step.
        perturbed: The operands that have tangents.
        moved: The results whose cotangents are not symbolic zeros. By default all the inexact ones.
    """
    if "is sealed" in step.memo:
        return None
    moved = tuple(y.is_inexact for y in step.results) if moved is None else moved
    key, found = ("derivative", perturbed, moved), None
    if key not in step.memo:
        trace = _trace_jvp if step.adapter(Custom).forward else _trace_vjp
        name = step.adapter(Custom).function(step)[0]
        with _suppressed(step), compat.tracing_rule(step.eqn), in_rule(step.read.repair, name):
            try:
                found = trace(step, perturbed, moved)
            except jax.errors.UnexpectedTracerError:
                with compat.ended_vmaps_resumed():
                    found = trace(step, perturbed, moved)
        step.memo[key] = found
    return step.memo[key]


@contextlib.contextmanager
def _suppressed(step: Step) -> Iterator[None]:
    try:
        yield
    except ReportError as error:  # The rule calls one of our tools, and that has found a fault.
        step.memo["report"] = error.report
    except compat.ClosedOverError:
        step.memo["closes over"] = True
    except Exception:
        pass


def _trace_jvp(step: Step, perturbed: Flags, moved: Flags) -> Derivative:
    avals = [x.aval for x in step.eqn.invars]
    found: list[bool] = []

    def jvp(*inputs: Any) -> list[Any]:
        operands, tangents = inputs[: len(avals)], inputs[len(avals) :]

        def fun(*moving: Any) -> list[Any]:
            results = call(step, replaced(operands, perturbed, moving))
            found.extend(m and compat.is_perturbed(y) for m, y in zip(moved, results, strict=True))
            return results

        results, tangents = jax.jvp(fun, list(compress(operands, perturbed)), list(tangents))
        return [*results, *compress(tangents, found)]

    tangents = (aval.to_tangent_aval() for aval in compress(avals, perturbed))
    return Derivative(Program.trace(jvp, *avals, *tangents), tuple(found))


def _trace_vjp(step: Step, perturbed: Flags, moved: Flags) -> Derivative:
    trees = []

    def forward(*operands: Any) -> list[Any]:
        results, pullback = vjp(step, perturbed, operands)
        residuals, tree = jax.tree.flatten(pullback)
        trees.append(tree)
        return [*results, *residuals]

    found = Derivative(Program.trace(forward, *(x.aval for x in step.eqn.invars)), moved)
    found.pullback = trees[0]
    residuals = [x.aval for x in found.forward.outputs[len(step.results) :]]

    def backward(*inputs: Any) -> list[Any]:
        pullback = jax.tree.unflatten(trees[0], inputs[: len(residuals)])
        return pull_back(step, pullback, moved, inputs[len(residuals) :])

    cotangents = (y.aval.to_ct_aval() for y in compress(step.results, moved))
    with _suppressed(step), in_rule(step.read.repair, None):
        found.backward = Program.trace(backward, *residuals, *cotangents)
    return found


def vjp(step: Step, perturbed: Flags, operands: Sequence[Any]) -> tuple[list[Any], Any]:
    """A step's results, and the function that `pull_back` takes."""

    def fun(*moving: Any) -> Any:
        results = call(step, replaced(operands, perturbed, moving))
        return [
            y for y, node in zip(results, step.results, strict=True) if node.is_inexact
        ], results

    _, pullback, results = jax.vjp(fun, *compress(operands, perturbed), has_aux=True)
    return results, pullback


def pull_back(step: Step, pullback: Any, moved: Flags, cotangents: Sequence[Any]) -> list[Any]:
    """The cotangents of the perturbed operands, from those of the `moved` results."""
    zeros = [ad.Zero(y.aval.to_ct_aval()) if y.is_inexact else None for y in step.results]
    return list(pullback([g for g in replaced(zeros, moved, cotangents) if g is not None]))


def runs_users_code(step: Step) -> bool:
    """Whether the code or the rule of a step is not wholly that of JAX, optax or jaxdiff."""
    if "users" not in step.memo:
        control, programs, files = step.control, step.programs, []
        if isinstance(control, Custom):
            files = [control.function(step)[1], *control.rule_files(step)]
        is_users = any(file and author_of_file(file) is Author.USER for file in files)
        if not is_users and None in files:
            found = derivative(step, perturbable(step))
            # A rule that refuses is taken for the user's.
            is_users, programs = found is None, programs + (found.programs if found else [])
        outer = set(user_frames(step))
        inner = (frame for other in all_steps(*programs) for frame in user_frames(other))
        step.memo["users"] = is_users or not outer.issuperset(inner)
    return step.memo["users"]
