"""The public `minimize`: checks its arguments, and compiles the loop once for each loss."""

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdiff._core.compat import is_staging
from jaxdiff._rule import custom_vjp
from jaxdiff._rule.traced import is_mutable
from jaxdiff.optimize import _loop
from jaxdiff.optimize._bfgs import bfgs
from jaxdiff.optimize._parameters import filled, is_parameter, parameters, traced_leaves
from jaxdiff.optimize._result import MinimizeResult


def minimize(
    fun: Callable[..., Any],
    params: Any,
    *,
    args: Sequence[Any] = (),
    optimizer: optax.GradientTransformation | None = None,
    gtol: float | None = None,
    max_steps: int = 1000,
    has_aux: bool = False,
    progress: bool = False,
) -> MinimizeResult:
    """Minimises `fun(params, *args)` in one compiled loop. It works under `jit` and `vmap`.

    It succeeds only if no entry of the gradient exceeds `gtol`, and otherwise says why it stopped.
    A step to where the loss or its gradient is not finite is shortened.

    Like a jitted function, `fun` is traced once for each set of shapes. So pass data that changes
    in `args`, not by closure. The result is not differentiable: forward mode gives NaN.

    Args:
        fun: The loss. It returns a real scalar, or with `has_aux` a pair `(loss, aux)`.
        params: The start, any pytree. Real and complex leaves are optimised; the rest stay fixed.
        args: A tuple of further arguments. Arrays and Python numbers in it are traced, integers
            too (unlike in `fixed_point`), so let `fun` close over shapes and axes.
        optimizer: Any optax optimiser, `bfgs()` by default. Reuse one object to compile once.
        gtol: The largest magnitude allowed in the gradient. The default is the square root of each
            leaf's precision, 3.5e-4 in float32 and 1.5e-8 in float64. It is made stricter for
            a loss in small units, and for parameters in large ones.
        max_steps: The most steps to take.
        has_aux: Whether `fun` also returns auxiliary data.
        progress: Whether to show a progress bar. Without it, the loop never calls the host.

    Returns:
        A `MinimizeResult` for the best finite point. Check its `success`, and read its `message`.

    Examples:
        >>> result = jd.optimize.minimize(lambda x, a: a * x - jnp.log(x), 30.0, args=(4.0,))
        >>> print(f"{result.params:.3f}", result.message)
        0.250 Converged: the gradient is within the tolerance.
    """
    if not callable(fun):
        raise TypeError(f"minimize: `fun` must be a function, got {type(fun).__name__}.")
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"minimize: `args` must be a tuple, got {type(args).__name__}. Write args=(data,)."
        )
    optimizer = bfgs() if optimizer is None else optimizer
    if isinstance(optimizer, optax.MultiSteps):
        optimizer = optimizer.gradient_transformation()
    if not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(
            f"minimize: `optimizer` must be an optax transformation, got {optimizer!r}. "
            "Pass, say, jaxdiff.optimize.bfgs('ssbroyden') or optax.adam(1e-3)."
        )
    max_steps = _limit("max_steps", max_steps, "iu", "a whole number")
    gtol = None if gtol is None else _limit("gtol", gtol, "iuf", "a number")

    parameters("minimize", params)
    leaves, tree = jax.tree.flatten((params, tuple(args)))
    pairs = zip(leaves, traced_leaves((params, tuple(args)), integers=True), strict=True)
    traced = [leaf if is_traced else None for leaf, is_traced in pairs]
    static = tuple(leaf if t is None else None for leaf, t in zip(leaves, traced, strict=True))
    problem = _Problem(tree, static, optimizer, bool(has_aux), bool(progress))
    result = _solver(fun, problem)(traced, gtol, max_steps)
    if progress and not is_staging():
        jax.block_until_ready(result)  # Or a notebook would draw the bar under a later cell.
    return result._replace(params=filled(result.params, params))


class _Problem(NamedTuple):
    """All that the compiled loop depends on, but for the loss."""

    tree: Any
    static: tuple[Any, ...]
    optimizer: optax.GradientTransformation
    has_aux: bool
    progress: bool


def _solve(
    fun: Callable[..., Any], problem: _Problem, traced: list[Any], gtol: Any, max_steps: Any
) -> MinimizeResult:
    leaves = [s if t is None else t for s, t in zip(problem.static, traced, strict=True)]
    params, args = jax.tree.unflatten(problem.tree, leaves)

    def loss(found: Any) -> tuple[jax.Array, Any]:
        return _checked(fun(filled(found, params), *args), problem.has_aux)

    start = parameters("minimize", params)
    # A Python scalar takes the precision of the arrays beside it, and then keeps it in the loop.
    with jax.numpy_dtype_promotion("standard"):
        real = jnp.finfo(jnp.result_type(*jax.tree.leaves(start))).dtype
        start = jax.tree.map(
            lambda x: x.astype(jnp.result_type(x, real) if x.weak_type else x.dtype), start
        )
    optimizer = optax.with_extra_args_support(problem.optimizer)
    gtol = None if gtol is None else jnp.asarray(gtol, float)
    max_steps = jnp.asarray(max_steps, jnp.int32)
    result = _loop.run(loss, optimizer, start, gtol, max_steps, problem.has_aux, problem.progress)
    return jax.tree.map(lambda x: _no_derivative(x) if is_parameter(x) else x, result)


# The derivative of the iterations is not that of the minimum, so it must not pass for it.
_no_derivative = custom_vjp(lambda x: x)
_no_derivative.defvjp(lambda x: (x, None), lambda _, g: (g * jnp.nan,))

_SOLVERS: dict[weakref.ref[Any], Callable[[_Problem], Callable[..., MinimizeResult]]] = {}


def _solver(fun: Callable[..., Any], problem: _Problem) -> Callable[..., MinimizeResult]:
    """The jitted loop. The last few for `fun` are kept for as long as it lives, and no longer."""
    solve = functools.partial(_solve, fun, problem)
    if is_staging():
        return solve
    if any(map(is_mutable, problem.static)):
        return jax.jit(solve)
    try:
        weak = weakref.WeakMethod if inspect.ismethod(fun) else weakref.ref
        forget = _SOLVERS.pop  # Bound now, since `fun` may outlive this module's globals at exit.
        key: Any = weak(fun, lambda key: forget(key, None))
        if key not in _SOLVERS:
            _SOLVERS[key] = functools.lru_cache(8)(
                lambda problem: jax.jit(lambda *args: _solve(key(), problem, *args))
            )
        return _SOLVERS[key](problem)
    except TypeError:  # Nothing to key a cache on.
        return jax.jit(solve)


def _limit(name: str, value: Any, kinds: str, what: str) -> Any:
    concrete = not isinstance(value, jax.core.Tracer)
    array = np.asarray(value) if concrete else value
    if array.ndim or array.dtype.kind not in kinds or (concrete and not array >= 0):
        raise ValueError(f"minimize: `{name}` must be {what}, 0 or more; got {value!r}.")
    if not concrete:
        return value
    return float(value) if "f" in kinds else min(int(value), np.iinfo(np.int32).max)


def _checked(result: Any, has_aux: bool) -> tuple[jax.Array, Any]:
    if has_aux != (isinstance(result, tuple | list) and len(result) == 2):
        fix = "Return (loss, aux)." if has_aux else "If the second is auxiliary, pass has_aux=True."
        raise TypeError(
            f"minimize: with has_aux={has_aux}, `fun` returned {jax.tree.structure(result)}. {fix}"
        )
    value, aux = result if has_aux else (result, None)
    if not is_parameter(value) or jnp.shape(value) or jnp.iscomplexobj(value):
        got = jax.typeof(value) if isinstance(value, jax.Array) else type(value).__name__
        raise TypeError(
            f"minimize: the loss must be a real scalar, got {got}. Sum it, or take its real part."
        )
    return jnp.asarray(value, jnp.result_type(value)), aux
