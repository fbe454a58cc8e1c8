"""Functions of Hermitian matrices."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxdiff._core.compat import is_staging
from jaxdiff._core.key import TraceCache
from jaxdiff._inputs import working_dtype
from jaxdiff._sharding import vary_alike
from jaxdiff.linalg._algebra import hermitian_part, product
from jaxdiff.linalg._arguments import as_square, each_matrix
from jaxdiff.linalg._eigh_rule import constant_eigh
from jaxdiff.linalg._function_rule import on_spectrum
from jaxdiff.linalg._scalar_function import ScalarFunction, trace_scalar
from jaxdiff.linalg._ties import input_rounding, resolution, tie_tolerance


def matrix_function(a: ArrayLike, fun: Callable[[jax.Array], ArrayLike]) -> jax.Array:
    """Returns `v @ diag(fun(w)) @ vᴴ` for the eigenvalues and eigenvectors of a Hermitian matrix.

    First and second derivatives are exact wherever `fun` has them on the spectrum, at ties and
    near-ties too. They reach `a` and whatever `fun` closes over.

    If `fun(0)` is finite, an eigenvalue that is only rounding noise counts as 0, so a singular
    matrix has a square root. If the slope of `fun` there is infinite or NaN, the derivative within
    the null space counts as 0: exact for every change of `a` that keeps its rank. This does not
    reach what `fun` closes over: there `sqrt(p * w)` has a NaN gradient in `p`.

    Second derivatives underflow where that of `fun` does, as for `log` above 1e18 in float32.

    Args:
        a: An array `(..., n, n)`. Only its Hermitian part counts.
        fun: Maps one real number to a real or complex one. JAX must be able to differentiate it
            twice in forward mode.

    Raises:
        NotImplementedError: For a third derivative with respect to `a`.

    Examples:
        >>> def corner(a):
        ...     return jd.linalg.matrix_function(a, jnp.sqrt)[0, 1]
        >>> print(jax.grad(corner)(4 * jnp.eye(2)).round(5))
        [[0.    0.125]
         [0.125 0.   ]]
    """
    a = as_square("matrix_function", a, "polar")
    fun_of_params, params = trace_scalar(fun, _eigenvalue_like(a))
    varied = vary_alike(a, *(p for p in params if isinstance(p, jax.Array)))[0]
    if varied is not a:
        fun_of_params, params = trace_scalar(fun, _eigenvalue_like(varied))
    params = [_on_mesh_of(a, p) for p in params]
    if is_staging():
        return _core(fun_of_params)(varied, params)
    return _cores.get(fun_of_params.key(), (), lambda: _core(fun_of_params))(varied, params)


# Spares eager calls a compilation. `jax.jit` would miss a new lambda, and keep a stale one.
_cores: TraceCache[Callable[..., jax.Array]] = TraceCache(32)


def _eigenvalue_like(a: jax.Array) -> jax.Array:
    return lax.full_like(a, 0, jnp.finfo(working_dtype(a.dtype)).dtype, shape=())


def _on_mesh_of(a: jax.Array, param: Any) -> Any:
    """JAX cannot map a gradient over a sharded batch if its variable is on no mesh."""
    mesh = jax.typeof(a).sharding.mesh
    if mesh.explicit_axes and jax.typeof(param).sharding.mesh.empty:
        return jax.sharding.reshard(param, NamedSharding(mesh, PartitionSpec()))
    return param


def _core(fun: ScalarFunction) -> Callable[..., jax.Array]:
    @jax.jit
    def _linalg_matrix_function(a: jax.Array, params: list[Any]) -> jax.Array:
        return each_matrix(lambda x: _apply(fun, params, hermitian_part(x), a.dtype), a)

    return _linalg_matrix_function


def _apply(fun: ScalarFunction, params: list[Any], a: jax.Array, given: DTypeLike) -> jax.Array:
    w, v = constant_eigh(a)
    at_zero = fun(params, lax.full_like(w, 0, shape=()))
    noise = _is_noise(lax.stop_gradient(a), w, v, input_rounding(a, v, w, v, given))
    w = jnp.where(jnp.isfinite(at_zero) & noise, 0, w)
    if jnp.iscomplexobj(at_zero):
        a, v = a.astype(at_zero.dtype), v.astype(at_zero.dtype)
    return on_spectrum(fun, a, params, w, v) if a.size else a


def _is_noise(a: jax.Array, w: jax.Array, v: jax.Array, rounding: jax.Array) -> jax.Array:
    """Which eigenvalues cannot be told from zero.

    A tiny one is real, as in diag(1, 1e-20), if vᴴ A v confirms it and stands clear of the terms
    that cancel in that sum. `reach` bounds those terms.
    """
    rows = jnp.max(jnp.abs(a), axis=1, initial=0)
    reach, size = product(jnp.sqrt(rows), jnp.abs(v)) ** 2, jnp.abs(w)
    confirmed = jnp.abs(jnp.sum(v.conj() * product(a, v), axis=0).real - w) < size / 8
    resolved = confirmed & (size > resolution(w.dtype, len(w)) * reach)
    return (size <= rounding) | ((size <= tie_tolerance(w, len(w)) + rounding) & ~resolved)
