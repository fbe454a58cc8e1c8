"""What each obstacle to a derivative is called, and how to get past it."""

import dataclasses
import sys
import traceback
from collections.abc import Iterator

import jax

from jaxdiff._core.compat import P
from jaxdiff._core.ir import Scope, Step, scopes
from jaxdiff._core.report import Finding, at
from jaxdiff._core.source import Author, Location, author_of, is_installed, locate
from jaxdiff._plan.modes import Mode
from jaxdiff._plan.naming import function_name, has_rule

_OWN_RULE = (
    "Give the function around it a derivative with jaxdiff.custom_vjp, or pass its inputs through "
    "jax.lax.stop_gradient if they should count as constants."
)


def while_loop(step: Step) -> Finding:
    return _blocker(
        "while_loop",
        "Reverse mode cannot differentiate a while_loop, or a fori_loop with traced bounds: the "
        "number of steps to remember is not known in advance.",
        "Use lax.scan or a fori_loop with fixed bounds, jaxdiff.optimize.fixed_point for an "
        "iteration to convergence, or forward mode.",
        locate(step, None),
    )


def custom_vjp(name: str | None, location: Location | None) -> Finding:
    subject = "a function here" if name is None else f"`{name}`"
    return _blocker(
        "custom_vjp",
        f"Forward mode cannot differentiate {subject}, whose jax.custom_vjp serves only reverse "
        "mode.",
        "Define it with jaxdiff.custom_vjp, which derives forward mode from the same rule, or use "
        "reverse mode throughout (jax.jacrev).",
        location,
    )


def closure(subject: str, location: Location | None) -> Finding:
    return _blocker(
        "closure",
        f"A custom rule in {subject} closes over a value that is being traced or differentiated.",
        "Pass that value to the function as an argument.",
        location,
    )


def nonlinear_rule(step: Step, error: Exception, location: Location | None) -> Finding:
    """For a `jaxdiff_tangent` step, whose error is our own: the cause, then the fix."""
    message, use, hint = str(error).partition(" Use ")
    if not use:
        return refusal(f"`{step.params['derivative'].name}`", error, location)
    return _blocker("nonlinear_rule", message, use.lstrip() + hint, location)


def checkpointed_effects(body: Scope, name: str) -> list[Finding]:
    """The callbacks that keep reverse mode from running a checkpointed function again."""
    return [
        _blocker(
            "callback",
            f"`io_callback` has side effects, so the checkpoint of `{name}` cannot run it again.",
            "Move it out of the checkpointed function, or use jax.debug.callback.",
            locate(step, scope),
        )
        for scope in scopes(body)
        for step in scope.program.steps
        if step.primitive is P.io_callback
    ]


def failed(step: Step, mode: Mode, error: Exception) -> Finding:
    """The blocker for a step whose derivative in `mode` raised `error`."""
    name, location = step.primitive.name, locate(step, None)
    if has_rule(step) or step.primitive is P.remat2 or isinstance(error, RecursionError):
        return refusal(f"`{function_name(step)}`", error, location)
    if step.record.calls_host or step.primitive is P.ffi_call:
        message = f"`{name}` runs code outside JAX, which JAX cannot differentiate."
        return _blocker("callback", message, _OWN_RULE, location)
    if mode is Mode.TRANSPOSE:
        return _blocker(
            "no_transpose",
            f"`{name}` is applied to a tangent, and reverse mode cannot transpose it.",
            "Make the rule linear in the tangents, with operations that JAX can transpose, or "
            "write the backward pass yourself with jaxdiff.custom_vjp.",
            location,
        )
    if mode is Mode.REVERSE:
        message = f"JAX cannot transpose the derivative of `{name}`. {_quoted(error)}"
        return _blocker("no_transpose", message, _OWN_RULE, location)
    order = "second derivative" if mode is Mode.HESSIAN else "derivative"
    message = f"JAX has no {order} for this use of `{name}`. {_quoted(error)}"
    return _blocker("no_derivative", message, _OWN_RULE, location)


def refusal(subject: str, error: Exception, location: Location | None) -> Finding:
    """The blocker for an error that we know only by its text and its traceback."""
    if isinstance(error, jax.errors.UnexpectedTracerError):
        return closure(subject, next(_raising_lines(error), location))
    if isinstance(error, RecursionError):
        return _blocker(
            "too_deep",
            f"The calls in {subject} are nested too deeply for JAX to differentiate within "
            f"Python's recursion limit, {sys.getrecursionlimit()}.",
            "Remove jax.jit from inner functions, turn the recursion into a lax.scan, or raise "
            "the limit with sys.setrecursionlimit.",
            location,
        )
    return _blocker(
        "derivative_error",
        f"Differentiating {subject} fails. {_quoted(error)}",
        "Mend what the error names, or give the code a derivative of its own with "
        "jaxdiff.custom_vjp.",
        next(_raising_lines(error), location),
    )


def in_rule(blocker: Finding, step: Step, mode: Mode) -> Finding:
    """Says why the code of a rule is differentiated or transposed at all."""
    why = "a Hessian differentiates" if mode is Mode.HESSIAN else "reverse mode transposes"
    note = f" This is in the derivative rule of `{function_name(step)}`, which {why}."
    return dataclasses.replace(blocker, message=blocker.message + note)


def lost_rule(blocker: Finding) -> Finding:
    note = (
        " If it has a jax.custom_jvp rule already, replace that with jaxdiff.custom_vjp: JAX "
        "before 0.12 drops the former at second order inside scan."
    )
    return dataclasses.replace(blocker, hint=blocker.hint + note)


def called_from(blocker: Finding, step: Step) -> Finding:
    """Moves a blocker that lies in a library to the user's line that calls it."""
    if blocker.file is not None and not is_installed(blocker.file):
        return blocker
    location = locate(step, None)
    if location is None or (blocker.file is not None and is_installed(location.file)):
        return blocker
    return dataclasses.replace(blocker, **at(location))


def _blocker(kind: str, message: str, hint: str, location: Location | None) -> Finding:
    return Finding(kind, "error", message, hint, **at(location))


def _quoted(error: Exception) -> str:
    text = " ".join(str(error).strip().partition("\n\n")[0].split())
    if len(text) > 300:
        text = text[:300] + "…"
    text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return text if text.endswith((".", "…")) else text + "."


def _raising_lines(error: BaseException) -> Iterator[Location]:
    """The user's lines behind an error, innermost first."""
    # JAX attaches, as a cause, the traceback of the step that it was transforming.
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and cause not in chain:
        chain.append(cause)
    for link in chain:
        for frame, line in reversed(list(traceback.walk_tb(link.__traceback__))):
            file = frame.f_code.co_filename
            if author_of(frame.f_code) is Author.USER and not is_installed(file):
                yield Location(file, line, frame.f_code.co_name)
