"""The public `minimize`: checks its arguments, and joins the trace, the loop and the rules."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import Jaxpr

from jaxdiff._core.compat import is_staging
from jaxdiff._core.inner import for_solver
from jaxdiff._sharding import vary_over
from jaxdiff.optimize import _loop
from jaxdiff.optimize._bfgs import bfgs
from jaxdiff.optimize._bounds import checked_bounds
from jaxdiff.optimize._cache import run_compiled
from jaxdiff.optimize._minimum_rule import Operands, with_derivatives
from jaxdiff.optimize._parameters import conjugate, filled, is_none, is_parameter, parameters
from jaxdiff.optimize._precision import full_precision
from jaxdiff.optimize._progress import Leg, Progress, can_call_back
from jaxdiff.optimize._result import MinimizeResult
from jaxdiff.optimize._shards import separate_axes
from jaxdiff.optimize._trace import apply, trace
from jaxdiff.optimize._vector import Arrays


@full_precision()
def minimize(
    fun: Callable[..., Any],
    params: Any,
    *,
    args: Sequence[Any] = (),
    bounds: tuple[Any, Any] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    gtol: float | None = None,
    max_steps: int = 1000,
    has_aux: bool = False,
    progress: bool = False,
) -> MinimizeResult:
    """Minimises `fun(params, *args)` in one compiled loop. It works under `jit` and `vmap`.

    It succeeds only at a local minimum, as far as rounding lets the loss tell, and otherwise says
    why it stopped. When the optimiser is nearly done, Newton steps go on until rounding stops them,
    so the test does not depend on the units of the loss or of any parameter. They use products with
    the Hessian, or differences of the gradient where JAX has no second derivative. A step to where
    the loss or its gradient is not finite is shortened.

    `params`, `value` and `aux` of the result have implicit derivatives, of any mode and order, in
    `args`, `bounds` and the values that `fun` closes over. They are NaN after a failure or at a
    kink, but a member of a `vmap` that you mask out adds nothing. A parameter that presses on a
    bound follows that bound.

    The first derivative of `value` needs no Hessian. Those of `params` do, so they are also NaN if
    it is singular or too ill-conditioned for the dtype, if solving with it takes over ten times
    `max_steps`, if JAX cannot differentiate the loss twice, or if a bound only touches the minimum.

    `optax.chain`, `named_chain`, `apply_if_finite`, `inject_hyperparams` and `MultiSteps` work
    around `bfgs` and `optax.lbfgs` (inject the latter with `static_args="memory_size"`).
    `optax.masked` and `partition` do not, since they hide leaves that the line search needs.
    To freeze a leaf, pass it in `args` or give it equal bounds.

    Args:
        fun: The loss. It returns a real scalar, or with `has_aux` a pair `(loss, aux)`.
        params: The start, any pytree. Real and complex leaves are optimised; the rest stay fixed.
        args: A tuple of further arguments. Arrays and Python numbers in it are traced, integers
            too (unlike in `fixed_point`), so let `fun` close over shapes and axes.
        bounds: A tuple `(lower, upper)`. Each is a pytree prefix of `params`, whose leaves are
            numbers, arrays that broadcast, or None for no bound. The start is moved inside them,
            and the loss is never evaluated outside.
        optimizer: Any optax optimiser, `bfgs()` by default. Reuse one object to compile once.
        gtol: A test of your own in place of the default: stop as soon as no entry of the gradient
            exceeds this, apart from those that press on a bound. It takes no Newton steps, and
            derivatives are only as accurate as the point.
        max_steps: The most steps of the optimiser. Work with the Hessian is limited to suit.
        has_aux: Whether `fun` also returns auxiliary data.
        progress: Whether to show a progress bar, one for a whole batch. Without it, the loop never
            calls the host. Under a transformation it needs JAX's CPU backend, so if you set
            `JAX_PLATFORMS`, include `cpu`.

    Returns:
        A `MinimizeResult` for the best finite point. Check its `success`, and read its `message`.

    Examples:
        >>> result = jd.optimize.minimize(lambda x, a: a * x - jnp.log(x), 30.0, args=(4.0,))
        >>> print(f"{result.params:.3f}", result.message)
        0.250 Converged: the point passes the test for a minimum.
        >>> def nearest(a):
        ...     return jd.optimize.minimize(lambda x: (x - a) ** 2, 1.0, bounds=(0, None)).params
        >>> print(jax.vmap(jax.grad(nearest))(jnp.array([-2.0, 2.0])).round(3) + 0)
        [0. 1.]
    """
    if not callable(fun):
        raise TypeError(f"minimize: `fun` must be a function, got {type(fun).__name__}.")
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"minimize: `args` must be a tuple, got {type(args).__name__}. Write args=(data,)."
        )
    optimizer = bfgs() if optimizer is None else optimizer
    # A line search needs the keywords that `MultiSteps.gradient_transformation` would drop.
    if isinstance(getattr(getattr(optimizer, "update", None), "__self__", None), optax.MultiSteps):
        optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    if not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(
            f"minimize: `optimizer` must be an optax transformation, got {optimizer!r}. "
            "Pass, say, jaxdiff.optimize.bfgs('ssbroyden') or optax.adam(1e-3)."
        )
    max_steps = _limit("max_steps", max_steps, "iu", "a whole number")
    gtol = None if gtol is None else _limit("gtol", gtol, "iuf", "a number")

    found = parameters("minimize", params)
    limits = checked_bounds(bounds, params, found)
    tree: Any
    start, tree = jax.tree.flatten(_strongly_typed(found))
    # Of the leaves that are held fixed, arrays are traced as those of `args` are.
    fixed = jax.tree.map(lambda x, y: y if x is None else None, found, params, is_leaf=is_none)

    def loss(x: Arrays, others: tuple[Any, ...] = (fixed, *args)) -> tuple[jax.Array, Any]:
        return _checked(fun(filled(tree.unflatten(x), others[0]), *others[1:]), bool(has_aux))

    def value(x: Arrays, others: tuple[Any, ...]) -> jax.Array:
        return loss(x, others)[0]

    def traced(*funs: Callable[..., Any]) -> tuple[Any, _Loss]:
        plain, both = (trace(f, start, (fixed, *args), integers=True) for f in funs)
        operands = Operands(start, limits, plain.operands, both.operands)
        return plain.tree, (plain.jaxpr, both.jaxpr, operands)

    # Were a shared start left so, JAX would sum its gradient over the separate problems.
    axes = separate_axes("minimize", lambda x: loss(x)[0], start, gtol, max_steps, limits)
    start = vary_over(axes, start)
    structure, (plain, both, operands) = traced(loss, jax.value_and_grad(value))
    # `safe` changes no value, so the search keeps the gradient that it has without it.
    repaired = for_solver(value)
    for_rules = None if repaired is value else traced(repaired, jax.value_and_grad(repaired))[1]
    options = _Options(optimizer, tree, bool(has_aux), bool(progress) and can_call_back())
    inputs = operands, for_rules, gtol, max_steps
    solve = functools.partial(run_compiled, _solve, (plain, both), 1, options, *inputs)
    if options.progress or not progress:
        result, _ = solve(None)
    elif is_staging() or any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(inputs)):
        raise RuntimeError(
            "minimize: under jit, vmap or a derivative, the progress bar needs a callback, and JAX "
            "runs those on its CPU backend, which JAX_PLATFORMS leaves out. Add it, as in "
            "JAX_PLATFORMS=cuda,cpu, which still computes on the GPU, or pass progress=False."
        )
    else:
        result = Progress().drive(solve, max_steps)
    if options.progress and not is_staging():
        jax.block_until_ready(result)  # Or a notebook would draw the bar under a later cell.
    return result._replace(
        params=filled(tree.unflatten(result.params), params),
        grad=tree.unflatten(result.grad),
        aux=structure.unflatten([result.value, *result.aux])[1] if has_aux else None,
    )


_Loss = tuple[Jaxpr, Jaxpr, Operands]  # Alone, and with its gradient.


class _Options(NamedTuple):
    """All that the compiled loop depends on, but for the loss."""

    optimizer: optax.GradientTransformation
    tree: Any
    has_aux: bool
    progress: bool


def _solve(
    plain: Jaxpr,
    both: Jaxpr,
    options: _Options,
    operands: Operands,
    for_rules: _Loss | None,
    gtol: Any,
    max_steps: Any,
    leg: Leg | None,
) -> tuple[MinimizeResult, Any]:
    """The result, with lists of leaves for `params`, `grad` and `aux`, and a `leg`'s last state."""
    gtol = None if gtol is None else jnp.asarray(jax.lax.stop_gradient(gtol), float)
    max_steps = jnp.asarray(max_steps, jnp.int32)
    fixed = jax.lax.stop_gradient(operands)
    objective, optimizer = fixed.objective(both), optax.with_extra_args_support(options.optimizer)
    space = objective.space
    start = space.pack(fixed.start)
    result, end = _loop.run(
        objective, optimizer, options.tree, start, gtol, max_steps, options.progress, leg
    )
    loss = for_rules or (plain, both, operands)
    result = with_derivatives(result, result.success & end.smooth, *loss, max_steps)
    params = space.unpack(result.params)
    result = result._replace(
        params=params,
        grad=conjugate(space.unpack(result.grad)),
        aux=apply(plain, operands.plain, params)[1:] if options.has_aux else None,
        evaluations=result.evaluations + int(options.has_aux),
    )
    return result, None if leg is None else end


def _strongly_typed(start: Any) -> Any:
    """A Python scalar takes the precision of the arrays beside it, and keeps it in the loop."""
    with jax.numpy_dtype_promotion("standard"):
        real = jnp.finfo(jnp.result_type(*jax.tree.leaves(start))).dtype
        return jax.tree.map(
            lambda x: x.astype(jnp.result_type(x, real)) if x.weak_type else x, start
        )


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
