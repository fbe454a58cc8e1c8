"""The programs that a function runs, its derivative rules among them, and their constants."""

from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

import jax

from jaxdiff._core import compat
from jaxdiff._core.compat import P
from jaxdiff._core.custom import Custom, Derivative, derivative, perturbable, runs_users_code
from jaxdiff._core.ir import Program, Scope, Step, all_steps, scopes
from jaxdiff._core.report import Finding
from jaxdiff._core.source import Author, user_frames
from jaxdiff._placement.owners import Holdings, owner_of, owner_of_file

# A retry costs as much as the rule has operands, so without a limit the total is quadratic.
_RETRIES = 32


class Constant(NamedTuple):
    """A value built into a scope, and the first step to read it (`None` if only returned)."""

    value: Any
    reader: Step | None
    scope: Scope


def constants(scope: Scope) -> Iterator[Constant]:
    """Yields each constant that a scope reads or returns, once, in program order."""
    seen = set()
    uses = [(step, step.operands) for step in scope.program.steps]
    for step, nodes in (*uses, (None, scope.program.outputs)):
        for value in (node.constant for node in nodes):
            if value is not None and id(value) not in seen:
                seen.add(id(value))
                yield Constant(value, step, scope)


def scopes_of(traced: jax.stages.Traced) -> tuple[list[Scope], list[Finding]]:
    """The scopes of a function and of one more derivative of the user's custom rules.

    Also returns what a `jaxdiff.jit` in a rule has refused.
    """
    program = list(scopes(Scope(Program.of(*compat.traced_program(traced)))))
    refused: list[Finding] = []
    rules = list(_rule_scopes(program, refused))
    # The same backward pass transposes what a forward rule does to its tangents.
    return [*program, *rules, *_rule_scopes(rules, refused, only=P.linear_call)], refused


def _rule_scopes(
    program: Iterable[Scope], refused: list[Finding], only: Any = None
) -> Iterator[Scope]:
    seen = set()
    for scope in program:
        for step in scope.program.steps:
            if not isinstance(step.control, Custom) or only not in (None, step.primitive):
                continue
            if (rule := tuple(map(id, step.params.values()))) in seen:
                continue
            seen.add(rule)
            with scope.inside():
                found = _derivatives(step) if only or _is_users(step) else []
            if "report" in step.memo:
                refused += step.memo["report"].findings
            for inner in (inner for each in found for inner in each.programs):
                yield from scopes(Scope(inner, step, scope))


def _is_users(step: Step) -> bool:
    """Whether a rule may bring in something of the user's that the function itself does not show.

    A package's rule, such as the adjoint of a solver, can take a hundred times as long to trace as
    its function. It is traced only if it holds a host array, or the user's code that has not run.
    """
    files = step.adapter(Custom).rule_files(step)
    if any(file and owner_of_file(file) is Author.USER for file in files):
        return True
    held = [x.value for x in Holdings()(step.params.values())]
    codes = {x.__code__ for x in held if type(x) is FunctionType}
    if not any(isinstance(owner_of(code), str) for code in codes):
        return runs_users_code(step)
    unseen = {code for code in codes if owner_of(code) is Author.USER}
    for inner in all_steps(*step.programs) if unseen else ():
        unseen -= {code for code, _ in user_frames(inner)}
    return bool(unseen) or any(type(x) is not FunctionType for x in held)


def _derivatives(step: Step) -> list[Derivative]:
    """The derivative of a step or, if its rule refuses that, the partial ones."""
    flags = perturbable(step)
    choices = [flags]
    # Only a rule with symbolic zeros can tell which operands are perturbed.
    whole = derivative(step, flags)
    is_whole = whole is not None and (step.adapter(Custom).forward or whole.backward)
    if not is_whole and compat.has_symbolic_zeros(step.eqn):
        chosen = [i for i, flag in enumerate(flags) if flag][:_RETRIES]
        choices = [tuple(j == i for j in range(len(flags))) for i in chosen]
    return [found for choice in choices if (found := derivative(step, choice))]
