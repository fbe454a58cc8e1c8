"""The derivatives of f(A), by the formulas of Daleckii and Krein.

With the eigenvectors V held constant, and E = Vᴴ dA V,

    (Vᴴ f(A + dA) V)ᵢₖ = δᵢₖ f(wᵢ) + f[wᵢ, wₖ] Eᵢₖ + Σⱼ f[wᵢ, wⱼ, wₖ] Eᵢⱼ Eⱼₖ + O(E³).

The backward rule is the pullback of this polynomial, at an E whose value is zero but whose tangent
is not. So no eigenvector is ever differentiated, and ties are no special case.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxdiff._core.ir import is_inexact
from jaxdiff._core.primitives import RECORDS, Kind, Record, entrywise
from jaxdiff._rule import custom_vjp
from jaxdiff.linalg._algebra import adjoint, diagonal_matrix, linear_solve, product, weighted
from jaxdiff.linalg._differences import SecondOrder, first_differences, second_order
from jaxdiff.linalg._scalar_function import ScalarFunction

Moving = list[jax.Array | None]


@functools.partial(custom_vjp, nondiff_argnums=(0,))
def on_spectrum(
    fun: ScalarFunction, a: jax.Array, params: list[Any], w: jax.Array, v: jax.Array
) -> jax.Array:
    """f(A), from the constant eigenvalues and eigenvectors of A."""
    return product(weighted(v, fun(params, w)), adjoint(v))


def _on_spectrum_fwd(fun: ScalarFunction, a: Any, params: list[Any], w: Any, v: Any) -> Any:
    args = a.value, [p.value for p in params], w.value, v.value
    return on_spectrum(fun, *args), (*args, _moving(params))


def _on_spectrum_bwd(fun: ScalarFunction, residuals: Any, g: jax.Array) -> Any:
    a, params, w, v, moving = residuals
    e = _displacement(product(adjoint(v), a, v))
    g = product(v.T, g, v.conj())

    def linear(moving: Moving) -> jax.Array:
        merged = _merged(params, moving)
        return diagonal_matrix(fun(merged, w), e) + weighted(e, _slopes(fun, merged, w))

    quadratic = second_order(functools.partial(fun, params), w)
    by_e = _with_curvature(weighted(g, _slopes(fun, params, w)), g, e, quadratic)
    return product(v.conj(), by_e, v.T), jax.vjp(linear, moving)[1](g)[0], None, None


on_spectrum.defvjp(_on_spectrum_fwd, _on_spectrum_bwd, symbolic_zeros=True)


def _with_curvature(
    by_e: jax.Array, g: jax.Array, e: jax.Array, quadratic: SecondOrder
) -> jax.Array:
    """Adds the pullback of the quadratic term, which is zero until it is differentiated.

    As the corner of a triangular system it is never evaluated at first order. A `custom_vjp` would
    not do, because forward mode transposes this map and would lose the rule.
    """

    def operator(x: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return x[0], x[1] - jax.vjp(quadratic, e)[1](x[0])[0]

    return linear_solve(operator, (g, by_e), lambda b: b, lambda b: b)[1]


@functools.partial(custom_vjp, nondiff_argnums=(0,))
def _slopes(fun: ScalarFunction, params: list[Any], w: jax.Array) -> jax.Array:
    """f[wᵢ, wⱼ]. Its derivative in the parameters θ chooses anew where to use the quadrature.

    At θ = 0, θ sin(w) looks smooth across any gap, but its derivative in θ does not.
    """
    return first_differences(functools.partial(fun, params), w).table


def _slopes_fwd(fun: ScalarFunction, params: list[Any], w: Any) -> Any:
    args = [p.value for p in params], w.value
    return _slopes(fun, *args), (*args, _moving(params))


def _slopes_bwd(fun: ScalarFunction, residuals: Any, g: jax.Array) -> Any:
    params, w, moving = residuals

    def f(moving: Moving, x: jax.Array) -> jax.Array:
        return fun(_merged(params, moving), x)

    def sensitivity(x: jax.Array) -> jax.Array:
        return jax.jvp(lambda p: f(p, x), (moving,), (jax.tree.map(_generic_direction, moving),))[1]

    close = first_differences(sensitivity, w).close

    def table(moving: Moving) -> jax.Array:
        return first_differences(functools.partial(f, moving), w)._replace(close=close).table

    return jax.vjp(table, moving)[1](g)[0], None


_slopes.defvjp(_slopes_fwd, _slopes_bwd, symbolic_zeros=True)


def _moving(params: list[Any]) -> Moving:
    """Only these are differentiated: `fun` may use the others in ways that have no derivative."""
    return [p.value if p.perturbed and is_inexact(p.value) else None for p in params]


def _merged(params: list[Any], moving: Moving) -> list[Any]:
    return [p if new is None else new for p, new in zip(params, moving, strict=True)]


def _generic_direction(p: jax.Array) -> jax.Array:
    wave = jnp.cos(2.4 * jnp.arange(1, p.size + 1, dtype=jnp.float32)).reshape(p.shape)
    return lax.stop_gradient(jnp.where(p == 0, 1, p)) * wave.astype(p.dtype)


@custom_vjp
def _displacement(x: jax.Array) -> jax.Array:
    """Zero, with the tangent of `x`. It refuses a second derivative, which would need O(E³)."""
    return jnp.zeros_like(x)


def _refuse(*_: Any) -> Any:
    raise NotImplementedError(
        "linalg.matrix_function has first and second derivatives with respect to the matrix, and "
        "this is a third. Where no eigenvalues are tied, build the function from `linalg.eigh`."
    )


# An array of ones that has no derivative. As a factor, it keeps the refusal from being dead code.
last_order_p = Primitive("jaxdiff_last_order")
RECORDS[last_order_p] = Record(Kind.ENTRYWISE, entrywise)
last_order_p.def_impl(jnp.ones_like)
last_order_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(last_order_p, mlir.lower_fun(jnp.ones_like, multiple_results=False))
batching.defvectorized(last_order_p)
ad.primitive_jvps[last_order_p] = _refuse

_displacement.defvjp(lambda x: (_displacement(x), last_order_p.bind(x)), lambda one, g: (one * g,))
