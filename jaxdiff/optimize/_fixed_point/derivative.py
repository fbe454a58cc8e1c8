"""The implicit derivative of a fixed point.

With x = f(x, p), J = ∂f/∂x and P = ∂f/∂p, the cotangent g of x gives p the cotangent Pᵀu, where
(I − Jᵀ) u = g. An entry that f only hands on, such as a boundary value, would make that singular.
It is no unknown but a parameter, whose value is in `init`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdiff._entrywise import exponent_of, power_of_two, times
from jaxdiff.optimize._fixed_point.iterate import Criterion, Map, iterate
from jaxdiff.optimize._implicit import Pullback, linear_solve, nan_unless, only_if
from jaxdiff.optimize._trace import is_traceable
from jaxdiff.optimize._vector import Arrays, Space, Vector, where


def pull_back(
    fun: Callable[[Any, Arrays], Arrays],
    criterion: Criterion,
    x: Arrays,
    success: jax.Array,
    operands: tuple[Arrays, Any],
    pullback: Pullback,
    g: Arrays,
) -> tuple[jax.Array, Any, Arrays]:
    """The rule of `x`, for the operands `(init, params)` of the map `fun(params, x)`."""
    init, params = operands
    space = Space(x)
    _, by_x = jax.vjp(functools.partial(fun, params), x)

    # Entries are held if they stay where they are put, and respond to nothing else, here or nearby.
    point, noise = space.pack(x), space.pack(x).noise(0)
    shaken = space.unpack(point + where(point == 0, 1, point) * noise * space.eps**0.5)
    stays = space.pack(fun(params, shaken)) == space.pack(shaken)
    held = stays & (point == space.pack(init))
    probe = space.unpack(where(held, noise, 0))
    others = pullback(lambda operands: fun(operands[1], shaken), probe, nearby=True)
    responds = (space.pack(by_x(probe)[0]) != space.pack(probe)).any()
    held &= ~criterion.any(responds | (Vector(others) != 0).any())

    def select(held: Vector, a: Arrays, b: Arrays) -> Arrays:
        return space.unpack(where(held, space.pack(a), space.pack(b)))

    def transposed_jacobian(data: Any, u: Arrays) -> Arrays:
        by_x, held = data
        return by_x(select(held, list(map(jnp.zeros_like, u)), u))[0]

    def jacobian(data: Any, v: Arrays) -> Arrays:
        return jax.linear_transpose(functools.partial(transposed_jacobian, data), v)(v)[0]

    def reverse(data: Any, b: Arrays) -> Arrays:
        return _sum_series(functools.partial(transposed_jacobian, data), criterion, b)

    def forward(data: Any, b: Arrays) -> Arrays:
        # Along a family of fixed points the series converges, but misses how the path has moved.
        # A cotangent that sees the family makes its own series diverge. Here, noise must do that.
        generic = space.unpack(space.pack(b).full(0) + space.pack(b).noise(1))
        series = functools.partial(_sum_series, functools.partial(jacobian, data), criterion)
        both = lax.map(series, [jnp.stack(pair) for pair in zip(generic, b, strict=True)])
        return [nan_unless(u[0] == u[0], u[1]) for u in both]

    data = by_x, held
    u = linear_solve(
        lambda data, u: list(map(jnp.subtract, u, transposed_jacobian(data, u))),
        data,
        only_if(success, g),
        reverse,
        # A `jax.custom_vjp` rule need not be transposable, and must still serve reverse mode.
        forward if is_traceable(functools.partial(jacobian, data), g) else None,
    )
    return success, lambda operands: select(held, operands[0], fun(operands[1], x)), u


def _sum_series(jacobian: Map, criterion: Criterion, b: Arrays) -> Arrays:
    """b + J b + J² b + ..., or NaN. By u ← J u + b, each step is the true residual of the last u.

    It converges wherever the fixed point attracts, however far J is from normal, and unlike a
    Krylov method it stores no basis and weighs no entry against another.
    """
    size = criterion.across(Space(b).pack(b).largest())
    # A tiny b is scaled up, or its steps would underflow to zero and look converged.
    lowest = max(int(jnp.finfo(leaf.dtype).minexp) for leaf in b)
    exponent = jnp.clip(exponent_of(size) - lowest // 3, lowest, 0)

    def scaled(x: Arrays, exponent: jax.Array) -> Arrays:
        return [times(leaf, power_of_two(exponent).astype(leaf.real.dtype)) for leaf in x]

    b = scaled(b, -exponent)
    u, success, _, _ = iterate(lambda u: list(map(jnp.add, jacobian(u), b)), b, criterion, True)
    return only_if(size != 0, [nan_unless(success, leaf) for leaf in scaled(u, exponent)])
