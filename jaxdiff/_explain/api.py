"""The public `explain`: errors, then warnings, then whether `safe` would help."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxdiff._core import compat
from jaxdiff._core.arguments import positions_of
from jaxdiff._core.depth import within_recursion_limit
from jaxdiff._core.report import Finding, Report, at
from jaxdiff._core.source import calling_line
from jaxdiff._explain.errors import errors
from jaxdiff._explain.execution import is_finite
from jaxdiff._explain.findings import Cause, GradientReport
from jaxdiff._explain.loss import Loss
from jaxdiff._explain.remedy import with_remedy
from jaxdiff._explain.suspects import warnings


def explain(
    fun: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., Report]:
    """Finds the line that makes a value or its gradient NaN, infinite, or finite and suspect.

    Each bad entry of the result is traced back to the operation where it began, through `jit`,
    loops, branches, `checkpoint`, `vmap` and derivative rules. A NaN that reaches neither the
    value nor the gradient is no finding. The arguments are never donated or changed, and debug
    prints do not run.

    Args:
        fun: A function that returns a real scalar, as for `jax.grad`.
        argnums: The positional arguments to differentiate. Their leaves that are not floats, such
            as the activation function of a model, are left as they are, and so are Python floats
            beside such leaves.
        has_aux: Whether `fun` returns `(value, aux)`. `aux` may hold anything.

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
    positions = positions_of("explain", argnums)

    def explained(*args: Any, **kwargs: Any) -> Report:
        if compat.is_staging():
            raise TypeError(
                "explain needs values, but was called in code that is being traced. Call it "
                "outside jit and loops, on the arguments of the step that failed."
            )
        # The first two would stop at a harmless NaN, and the third would unroll every loop.
        with (
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.disable_jit(False),
            jax.transfer_guard("allow"),
            within_recursion_limit("explain"),
        ):
            found = _findings(Loss(fun, positions, has_aux, args, kwargs))
        # A library function, given as it is, has no line of the user's but this call.
        here = at(calling_line())
        return GradientReport(
            f if f.file or f.path else dataclasses.replace(f, **here) for f in found
        )

    return explained


def _findings(loss: Loss) -> list[Finding]:
    faults, results = errors(loss)
    if loss.refusal is not None:
        hint = "The `blockers` of jaxdiff.plan, for the same call, name the line and the fix."
        if not faults:
            loss.refusal.add_note(f"explain: JAX cannot differentiate this function. {hint}")
            raise loss.refusal
        message = f"JAX cannot take the gradient at all: {loss.refusal}"
        return [*faults, Cause("not_differentiable", message, hint).finding()]
    # Whether a flagged entry matters is judged by the value, so that must mean something.
    if loss.gives_up or not is_finite(results[0]):
        return faults
    tied = {(f.file, f.line) for f in faults if f.kind == "tied_eigenvalues"}
    suspects = [] if any(f.kind == "failed_check" for f in faults) else warnings(loss)
    suspects = [f for f in suspects if (f.file, f.line) not in tied]
    return with_remedy(loss, faults + suspects, results[1:])
