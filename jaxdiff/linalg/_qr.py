"""The QR decomposition."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxdiff._rule import custom_vjp
from jaxdiff._rule.refusal import guarded
from jaxdiff.linalg._algebra import adjoint, conjugated, on_finite, product
from jaxdiff.linalg._arguments import as_matrix, each_matrix
from jaxdiff.linalg._basis import Motion, at_rest, moving
from jaxdiff.linalg._qr_guard import Columns, CotangentGuard, TangentGuard
from jaxdiff.linalg._scale import in_range
from jaxdiff.linalg._ties import extra_eps, resolution
from jaxdiff.linalg._triangular import constant_qr, dependent_columns


def qr(a: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Returns the thin decomposition `q, r`, where the diagonal of `r` is real and not negative.

    Derivatives of every order are exact if the first `min(m, n)` columns are independent. A column
    that lies in the span of those before it, up to its own rounding, gets an arbitrary vector in
    `q`. The gradient is then exact for a loss that does not need this vector to move, and otherwise
    NaN in that column and those that it depends on, as for `q @ r` of a tall matrix. Forward mode
    gives NaN along a change that makes the column independent.

    Args:
        a: An array `(..., m, n)`.

    Returns:
        `q` of shape `(..., m, min(m, n))` and `r` of shape `(..., min(m, n), n)`.

    Examples:
        >>> padded = jnp.array([[3.0, 0.0], [4.0, 0.0]])
        >>> print(jax.grad(lambda a: jd.linalg.qr(a)[1][0, 0])(padded)[:, 0].round(3))
        [0.6 0.8]
    """
    return _linalg_qr(as_matrix("qr", a))


@jax.jit
def _linalg_qr(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    return each_matrix(in_range(partial(_guarded_qr, given=a.dtype), (0, 1)), a)


def _guarded_qr(a: jax.Array, given: DTypeLike) -> tuple[jax.Array, jax.Array]:
    if not a.size:
        return a[:, :0], a[:0]
    noise, eps = resolution(a.dtype, len(a)), float(jnp.finfo(a.dtype).eps)
    q, r = on_finite(partial(constant_qr, noise=noise), a)
    columns, terms = Columns.of(r, len(a), noise, given), _perturbed(noise, a, q, r)
    guard = CotangentGuard(eps ** (2 / 3), is_single=not extra_eps(given))
    q, r = _factors(q, *guarded(guard, terms, columns, terms[0]))
    return guarded(TangentGuard((extra_eps(given) or eps) ** (2 / 3)), (a, q, r), columns, r)[1:]


def orthonormalised(a: jax.Array) -> jax.Array:
    """The factor Q of a matrix whose columns are known to be independent."""
    q, r = on_finite(partial(constant_qr, noise=0.0), a)
    return moving(q, _perturbed(0.0, a, q, r)[1])


def _factors(q: jax.Array, projected: jax.Array, motion: Motion) -> tuple[jax.Array, jax.Array]:
    return moving(q, motion), _turned(projected, motion.inside)


@partial(custom_vjp, nondiff_argnums=(0,))
def _perturbed(noise: float, a: jax.Array, q: jax.Array, r: jax.Array) -> tuple[jax.Array, Motion]:
    """R with the tangent Qᴴ dA, and the motion of Q that keeps R triangular."""
    return r, at_rest(q)


def _perturbed_fwd(noise: float, a: jax.Array, q: jax.Array, r: jax.Array) -> Any:
    results = _perturbed(noise, a, q, r)
    return results, _factors(q, *results)


def _perturbed_bwd(noise: float, residuals: Any, cotangents: Any) -> Any:
    # With X = dA R⁻¹, the motion is X outside, and inside it is skew with the lower half of Qᴴ X.
    q, r = conjugated(residuals)
    by_projected, (inside, outside) = cotangents
    k, n = r.shape
    square, eye = r[:, :k], jnp.eye(k, dtype=bool)
    dependent = dependent_columns(square, noise)
    regular = jnp.where(dependent[:, None] | dependent[None], eye.astype(r.dtype), square)

    def divided(b: jax.Array) -> jax.Array:
        b = jnp.where(dependent[None], 0, b)
        # b R⁻ᴴ, transposed because LAPACK's column order then needs no copy.
        x = lax.linalg.triangular_solve(
            adjoint(regular), b.T, left_side=True, lower=True, transpose_a=True
        ).T
        return x if n == k else jnp.pad(x, ((0, 0), (0, n - k)))

    skew = inside - adjoint(inside)
    by_a = product(q, by_projected + divided(jnp.where(eye, skew / 2, jnp.tril(skew))))
    return by_a if outside is None else by_a + divided(outside), None, None


_perturbed.defvjp(_perturbed_fwd, _perturbed_bwd)


@custom_vjp
def _turned(r: jax.Array, rotation: jax.Array) -> jax.Array:
    """Returns `r`, seen from a basis that turns with the tangent of `rotation`.

    Below a dependent column the tangent is left as it comes, so that Q R still follows A.
    """
    return r


def _turned_fwd(r: jax.Array, rotation: jax.Array) -> Any:
    r = _turned(r, rotation)
    return r, r


def _turned_bwd(r: jax.Array, g: jax.Array) -> Any:
    return g, -product(g, r.T)


_turned.defvjp(_turned_fwd, _turned_bwd)
