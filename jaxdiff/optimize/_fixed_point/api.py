"""The public `fixed_point`: checks its options, and joins the trace, the loop and the rule."""

import functools
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr

from jaxdiff._inputs import is_concrete, static_integer
from jaxdiff.optimize._cache import run_compiled
from jaxdiff.optimize._fixed_point.derivative import pull_back
from jaxdiff.optimize._fixed_point.iterate import Criterion, iterate
from jaxdiff.optimize._fixed_point.trace import trace_step
from jaxdiff.optimize._implicit import with_rule
from jaxdiff.optimize._precision import full_precision
from jaxdiff.optimize._trace import apply
from jaxdiff.optimize._vector import Arrays


class FixedPointResult(NamedTuple):
    """What `fixed_point` returns.

    Attributes:
        value: The last iterate, with the structure of `init`.
        success: Whether the iteration converged. If not, the derivatives of `value` are NaN.
        residual: The last step's largest change, relative to the size of its entry. It is infinite
            if `value` is not finite, and has zero derivative.
        steps: The number of iterations taken.
    """

    value: Any
    success: jax.Array
    residual: jax.Array
    steps: jax.Array


@full_precision()
def fixed_point(
    fun: Callable[..., Any], init: Any, *args: Any, tol: float | None = None, max_steps: int = 1000
) -> FixedPointResult:
    """Solves `x = fun(x, *args)` by iteration, and differentiates the solution implicitly.

    Derivatives of any mode and order reach `args`, the values that `fun` closes over, and the
    entries of `init` that `fun` hands on unchanged. Each costs a linear solve, by an iteration that
    converges at the rate of the first, and forward mode costs two. Memory does not grow with the
    number of steps. A complex `fun` need not be holomorphic.

    If the iteration does not converge, `success` is False and derivatives are NaN. They are also
    NaN if their own solve does not converge. A cotangent that is exactly zero gives zero in either
    case, at first order, so a failed result can be masked out. If the fixed point is one of a
    family, derivatives are NaN, except in reverse mode for a loss that is the same on all of it.

    The iteration is not accelerated, so it finds the fixed point that `fun` itself leads to. At
    rate `r`, rounding limits the accuracy to about `eps / (1 - r)`. An entry that decays to zero is
    set to exactly zero. The calls of `fun` that check this, or measure its noise, are not `steps`.

    Args:
        fun: A pure function whose iterates converge. It returns the structure, shapes and dtypes
            of its first argument, and JAX can differentiate it in reverse mode: it may hold another
            `fixed_point`, but no `while_loop` on the iterate. Forward mode needs any backward
            rules in it to be ones that JAX can transpose.
        init: The first iterate, a pytree of real or complex arrays. Python scalars and integers
            take the dtype that `fun` gives them.
        *args: Further arguments of `fun`. Arrays and Python floats among their leaves are traced.
            Any other leaf, such as an integer, a string or a function, is passed as it is, and so
            are the Python numbers in an Equinox module.
        tol: The iteration stops when `max_steps` more steps would move no entry by more than this,
            relative to its own size, or when only rounding is left. The default is `eps ** 0.75`
            for the leaf's dtype: 6e-6 in float32, 2e-12 in float64.
        max_steps: The most iterations, for the solution and for each linear solve. A contraction
            of rate `r` needs about `log(eps) / log(r)` at the default `tol`. No solve runs past
            `0.5 / eps` steps, which is 64 in bfloat16 and 512 in float16.

    Returns:
        A `FixedPointResult`: `value`, `success`, `residual` and `steps`.

    Raises:
        TypeError: If `fun` changes the structure or a dtype, or an option has the wrong type.
        ValueError: If `fun` changes a shape, or an option is out of range.

    Examples:
        >>> def root(a):
        ...     return jd.optimize.fixed_point(lambda x: (x + a / x) / 2, 1.0).value
        >>> print(root(4.0), jax.grad(root)(4.0), jax.hessian(root)(4.0))
        2.0 0.25 -0.03125
    """
    if not callable(fun):
        raise TypeError(
            f"fixed_point: `fun` must be a function, got {type(fun).__name__}. "
            "Call fixed_point(fun, init, *args)."
        )
    options = _checked_tol(tol), _checked_max_steps(max_steps)
    step, start = trace_step(fun, init, args)
    value, *diagnostics = run_compiled(_solve, (step.jaxpr,), 0, options, start, step.operands)
    return FixedPointResult(jax.tree.unflatten(step.tree, value), *diagnostics)


def _solve(
    jaxpr: Jaxpr, options: tuple[float | None, int], init: Arrays, operands: list[Any]
) -> tuple[Any, ...]:
    fun = functools.partial(apply, jaxpr)
    # Members of an axis that `fun` communicates over solve one problem between them.
    axes = {effect.name for effect in jaxpr.effects if hasattr(effect, "name")}
    criterion = Criterion(*options, tuple(sorted(axes, key=str)))
    start, fixed = jax.lax.stop_gradient((init, operands))
    x, success, residual, steps = iterate(functools.partial(fun, fixed), start, criterion)
    rule = functools.partial(pull_back, fun, criterion)
    return with_rule(rule, x, success, (init, operands)), success, residual, steps


def _checked_tol(tol: Any) -> float | None:
    if tol is None:
        return None
    if isinstance(tol, jax.Array | np.ndarray) and is_concrete(tol) and tol.ndim == 0:
        tol = tol.item()
    if isinstance(tol, bool) or not isinstance(tol, numbers.Real):
        raise TypeError(
            f"fixed_point: `tol` must be a real number or None, got {tol!r}. Pass a Python float, "
            "and make it static under jit."
        )
    if not 0 < float(tol) < 1:
        raise ValueError(
            f"fixed_point: `tol` is a relative error and must lie strictly between 0 and 1, got "
            f"{tol}. Leave it out for a default that suits the dtype."
        )
    return float(tol)


def _checked_max_steps(max_steps: Any) -> int:
    count = static_integer(max_steps)
    if count is None:
        raise TypeError(
            f"fixed_point: `max_steps` must be an integer, got {max_steps!r}. Pass a Python int, "
            "and make it static under jit."
        )
    if count < 1:
        raise ValueError(
            f"fixed_point: `max_steps` must be at least 1, got {count}. Leave it out for 1000."
        )
    return count
