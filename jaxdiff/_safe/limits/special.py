"""Series through functions that have a rule in place of a formula."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdiff._core.custom import Custom, runs_users_code
from jaxdiff._core.ir import Step
from jaxdiff._safe.limits import functions, switches
from jaxdiff._safe.limits.functions import apply
from jaxdiff._safe.limits.point import Point
from jaxdiff._safe.limits.series import Hidden, Series, Wild
from jaxdiff._safe.values import apply as apply_step

_ORDERS = 5  # Each further derivative of a rule takes about twice as long to trace.


def _logaddexp(x: Series, y: Series) -> Series:
    tops = [z.split()[0] for z in (x, y) if not any(grade.logs for grade in z.graded())]
    if len(tops) > 1 and None in (z.number for z in tops):
        top = x.algebra.entrywise("top", lambda *xs: lax.stop_gradient(jnp.maximum(*xs)), *tops)
    else:
        top = max(tops, key=lambda z: z.number or 0, default=x.algebra.constant(0))
    return top + apply("log", apply("exp", x - top) + apply("exp", y - top))


def igamma(a: float, x: Series) -> Series:
    """The regularised incomplete gamma function, of an x that vanishes."""

    def coefficients(n: int) -> list[Series]:
        return [x.algebra.constant(math.exp(-math.lgamma(a + k + 1))) for k in range(n)]

    return functions.power(x, a) * apply("exp", -x) * functions.composed(coefficients, x)


# By the names that JAX gives them.
FORMULAS: dict[str, Callable[..., Series]] = {
    "logaddexp": _logaddexp,
    "logit": lambda p: apply("log", p) - apply("log", 1 - p),
    "xlogy": lambda x, y: x if x.number == 0 else x * apply("log", y),
    "xlog1py": lambda x, y: x if x.number == 0 else x * apply("log1p", y),
}
# The order of each, and whether it is scaled by exp(-|x|). At zero JAX's rules get that wrong.
BESSELS = {"bessel_i0e": (0, True), "bessel_i1e": (1, True), "i0": (0, False), "_i0": (0, False)}


def bessel(point: Point, step: Step, name: str, x: Series) -> Series:
    """One of the `BESSELS`, of an x that vanishes."""
    order, is_scaled = BESSELS[name]

    def coefficient(k: int) -> Series:
        j, is_odd = divmod(k - order, 2)
        size = 0 if is_odd or j < 0 else 0.5**k / math.factorial(j) / math.factorial(j + order)
        return x.algebra.constant(size)

    y = functions.composed(lambda n: list(map(coefficient, range(n))), x)
    y = y * apply("exp", -switches.switched(point, step, "abs", x)) if is_scaled else y
    return switches.flipped(y, step) if x.terms else y


def by_derivatives(step: Step, xs: Sequence[Series]) -> Series:
    """The series of any other smooth function of one value, from what JAX makes of it."""
    starts, rests = zip(*(x.split() for x in xs), strict=True)
    i, *others = [i for i, x in enumerate(rests) if x.number != 0] or [0]
    # A user's backward rule need not even be linear.
    is_free = (
        isinstance(step.control, Custom) and not step.control.forward and runs_users_code(step)
    )
    if is_free or others or (rests[i].terms and not _has_derivatives(step, i)):
        raise Hidden

    def coefficients(n: int) -> list[Series]:
        makers = [functools.partial(_coefficient, step, i, k) for k in range(min(n, _ORDERS))]
        if not step.control and all(x.number is not None for x in starts):
            return _numbers(step, makers, starts)
        return [xs[0].algebra.entrywise((step, i, k), f, *starts) for k, f in enumerate(makers)]

    return functions.composed(coefficients, rests[i]).like(*xs)


def _numbers(
    step: Step, makers: Sequence[Callable[..., Any]], xs: Sequence[Series]
) -> list[Series]:
    """The coefficients about a point that is known, and may be a pole or a zero."""
    algebra, point = xs[0].algebra, [np.asarray(x.number) for x in xs]
    key = "coefficients", len(makers), *map(float, point)
    if key not in step.memo:
        with jax.ensure_compile_time_eval():
            step.memo[key] = np.array(jax.jit(lambda *xs: [f(*xs) for f in makers])(*point), float)
    found = step.memo[key]
    if not np.isfinite(found).all():
        raise Wild
    is_zero = abs(found) < 32 * algebra.eps * abs(found[:3]).max()
    return list(map(algebra.constant, np.where(is_zero, 0, found).tolist()))


def _has_derivatives(step: Step, i: int) -> bool:
    """A rule may refuse, as that of `igamma` does at second order."""
    if ("has derivatives", i) not in step.memo:
        scalars = [jax.ShapeDtypeStruct((), x.aval.dtype) for x in step.operands]
        try:
            jax.eval_shape(functools.partial(_coefficient, step, i, _ORDERS - 1), *scalars)
            step.memo["has derivatives", i] = True
        except (NotImplementedError, TypeError, ValueError):
            step.memo["has derivatives", i] = False
    return step.memo["has derivatives", i]


def _coefficient(step: Step, i: int, k: int, *xs: Any) -> Any:
    """The k-th derivative in operand `i`, over k!."""
    typed = (x.astype(z.aval.dtype) for x, z in zip(xs, step.operands, strict=True))
    xs = tuple(jnp.broadcast_arrays(*typed))
    if k:
        return jax.grad(lambda *xs: _coefficient(step, i, k - 1, *xs).sum(), i)(*xs) / k
    if not step.control:
        return apply_step(step, xs)[0]

    def one(*entries: Any) -> Any:  # A rule takes only the shapes that it was traced for.
        operands = map(jnp.broadcast_to, entries, (x.shape for x in step.operands))
        return apply_step(step, list(operands))[0].ravel()[0]

    return jax.vmap(one)(*map(jnp.ravel, xs)).reshape(xs[0].shape)
