"""The public `explain`: errors, then warnings, then whether `safe` would help."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax

from jaxdiff._core import compat
from jaxdiff._core.arguments import positions_of
from jaxdiff._core.depth import within_recursion_limit
from jaxdiff._core.report import Finding, Report, at
from jaxdiff._core.source import calling_line
from jaxdiff._explain.coarse import coarse_products
from jaxdiff._explain.errors import errors
from jaxdiff._explain.execution import is_finite
from jaxdiff._explain.findings import Cause, GradientReport
from jaxdiff._explain.interpreter import runner
from jaxdiff._explain.loss import MODES, Loss
from jaxdiff._explain.nearby import wrong_gradients
from jaxdiff._explain.remedy import with_remedy
from jaxdiff._explain.suspects import warnings


def explain(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    has_aux: bool = False,
    mode: Literal["grad", "value", "jvp", "hessian"] = "grad",
) -> Callable[..., Report]:
    """Finds the line that makes a value or its gradient NaN, infinite, or finite and wrong.

    Each bad entry of the result is traced back to the operation where it began, through `jit`,
    loops, branches, `checkpoint`, `vmap` and derivative rules. A NaN that reaches neither the
    value nor the gradient is no finding. The arguments are never donated or changed, and debug
    prints do not run unless Python reads a value.

    Args:
        fun: A function that returns a real scalar, as for `jax.grad`, unless `mode` allows more.
        argnums: The positional arguments to differentiate. Their leaves that are not floats, such
            as the activation function of a model, are left as they are, and so are Python floats
            beside such leaves.
        has_aux: Whether `fun` returns `(value, aux)`. `aux` may hold anything.
        mode: What to examine besides the value: the gradient (`"grad"`), nothing (`"value"`), the
            derivative in forward mode (`"jvp"`), or the gradient and the Hessian (`"hessian"`).
            With `"value"` and `"jvp"`, `fun` may have any outputs.

    Returns:
        A function that takes `fun`'s arguments and returns a `Report`, whose `throw` raises
        `GradientError`. Call it on concrete arrays, outside `jit`.

    Examples:
        >>> def loss(x):
        ...     return jnp.where(x > 0, jnp.sqrt(x), 0).sum()
        >>> finding = jd.explain(loss)(jnp.array([4.0, -1.0])).findings[0]
        >>> finding.kind, finding.operation, finding.index, finding.operands, finding.leaves
        ('discarded_branch', 'sqrt', (1,), (-1.0,), ('x',))
    """
    if not callable(fun):
        raise TypeError(
            f"explain: expected a function, got a {type(fun).__name__}. Write "
            "jaxdiff.explain(loss)(*args)."
        )
    if not isinstance(mode, str) or mode not in MODES:
        raise ValueError(f"explain: `mode` must be one of {MODES}, got {mode!r}.")
    positions = positions_of("explain", argnums)

    def explained(*args: Any, **kwargs: Any) -> Report:
        if compat.is_staging():
            raise TypeError(
                "explain needs values, but was called in code that is being traced. Call it "
                "outside jit and loops, on the arguments of the step that failed."
            )
        return examined(fun, positions, has_aux, mode, args, kwargs)[0]

    return explained


def examined(*call: Any) -> tuple[GradientReport, set[Any]]:
    """The report on a `Loss` with these arguments, and the names of its bad outputs."""
    # The first two would stop at a harmless NaN, and the third would unroll every loop.
    with (
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.disable_jit(False),
        jax.transfer_guard("allow"),
        within_recursion_limit("explain"),
    ):
        loss = Loss(*call)
        faults, results = errors(loss)
        found = _findings(loss, faults, results)
    # A library function, given as it is, has no line of the user's but this call.
    here = at(calling_line())
    placed = (f if f.file or f.path else dataclasses.replace(f, **here) for f in found)
    pairs = zip(loss.labels, results, strict=False)
    return GradientReport(placed), {label for label, x in pairs if not is_finite(x)}


def _findings(loss: Loss, faults: list[Finding], results: Sequence[Any]) -> list[Finding]:
    if loss.refusal is not None:
        hint = "The `blockers` of jaxdiff.plan, for the same call, name the line and the fix."
        hint += " If you use forward mode, pass mode='jvp'." * (loss.mode == "grad")
        if not faults:
            loss.refusal.add_note(f"explain: JAX cannot differentiate this function. {hint}")
            raise loss.refusal
        message = f"JAX cannot take the derivative at all: {loss.refusal}"
        return [*faults, Cause("not_differentiable", message, hint).finding()]
    if loss.mode == "step" or (not loss.has_derivative and not GradientReport(faults).ok):
        return with_remedy(loss, faults, results) if not GradientReport(faults).ok else faults
    # Whether a flagged entry matters is judged by the value, so that must mean something.
    if loss.gives_up or not all(map(is_finite, results[: loss.count])):
        return faults
    suspects = [] if any(f.kind == "failed_check" for f in faults) else _warnings(loss, results)
    tied = {(f.file, f.line) for f in faults if f.kind == "tied_eigenvalues"}
    suspects = [f for f in suspects if (f.file, f.line) not in tied]
    return with_remedy(loss, faults + suspects, results)


def _warnings(loss: Loss, results: Sequence[Any]) -> list[Finding]:
    found = warnings(loss)
    if loss.has_derivative:
        found += coarse_products(loss, results)
    if loss.is_scalar:
        found += wrong_gradients(loss, results[0], results[1 : 1 + sum(loss.moving)])
    if loss.mode in ("jvp", "hessian") and not found and all(map(is_finite, results)):
        scalar = loss.contracted()
        if scalar.refusal is None:
            value, *gradients = runner(scalar.gradient.program)(*scalar.operands)
            found += wrong_gradients(scalar, value, gradients)
    return found
