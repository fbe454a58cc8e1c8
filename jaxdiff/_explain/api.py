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
    value nor the gradient is no finding. The value's faults come first, then the gradient's in the
    order of its leaves, then the warnings. For a fault inside a package, the line is your call to
    it. Iterations count from 0, and a solver's rejected steps count too.

    The arguments are never donated or changed. Python may read those that are not differentiated,
    as in `x[mask]`; that part of `fun` then runs eagerly, on the very arrays and refs that it
    closes over. Debug prints do not run unless Python reads a value. An `io_callback` runs once for
    the same operands, and a `pure_callback` may run many times, also on changed values.

    An error means that the value or the derivative is not finite. Its hint recommends `safe` only
    if that has worked on this input, and `safe` is not tried on more than 10,000 operations.

    | Error | Cause |
    |---|---|
    | `discarded_branch` | Any cause below, at an entry that a `where`, clip, index or mask drops. |
    | `norm_at_zero` | The root of a sum of squares at 0, or a division by it. |
    | `singular_point` | A finite value with no finite slope, such as `sqrt(0)` or `arccos(1)`. |
    | `division_by_zero` | Any other zero divisor. |
    | `empty_mask` | A mean, maximum, softmax or logsumexp of nothing. |
    | `overflow` | A result or a gradient leaves the dtype's range. |
    | `underflow` | The logarithm of a value that was rounded to 0, or a division by it. |
    | `domain_error` | `log(-1)`, `log(0)`, `sqrt(-1)`, `arccos(2)` and the like. |
    | `tied_eigenvalues` | The vectors of `eigh`, `eig` or `svd` at a tie. |
    | `singular_matrix` | `solve`, `inv`, `slogdet`, `cholesky` or `qr` of an unfit matrix. |
    | `out_of_range` | An index that JAX answers with NaN, as in `jnp.take`. |
    | `nonfinite_input` | An argument, a closed-over array or a constant. |
    | `custom_rule` | Your derivative rule, where the function is finite. |
    | `not_converged` | `jaxdiff.optimize.fixed_point` failed. |
    | `failed_check` | A library's run-time error. The NaN that set it off, if any, comes first. |
    | `not_differentiable` | JAX refuses the derivative. With a good value, its error is raised. |
    | `nonfinite_result` | Something that `explain` cannot see into. |

    A warning means that the result is finite and probably wrong. A wrong slope is found only if it
    shows in the values nearby: in float32, from about 0.1% of the slope, and in a solver with a
    rule, from 10%. A kink at the same point can hide it, as can a missing reverse mode. What you
    leave out with `stop_gradient` or a straight-through rule is taken as meant.

    | Warning | Cause |
    |---|---|
    | `point_patch` | A narrow guard, whose branch has another slope than the function around it. |
    | `wrong_gradient` | Any other wrong slope: kinks that cancel, an underflow, or a custom rule. |
    | `clamped_index` | An index that JAX clamps, unless you asked for `mode="clip"`. |
    | `norm_overflow` | A sum of squares or a divisor's square overflows, so a gradient is 0. |
    | `near_tie` | The vectors of `eigh` or `svd`, at a gap too small for the dtype. |
    | `split_cluster` | A truncation cuts through a tie. In half precision this can be missed. |
    | `coarse_product` | A product beside a decomposition, which this device rounds to 3 digits. |
    | `stalled_solver` | A library's loop ends early, because its test reads a NaN of yours. |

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
