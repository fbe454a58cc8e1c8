"""Functions of Hermitian matrices."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxdiff._core.compat import derivative_order, is_staging
from jaxdiff._core.ir import Program
from jaxdiff._core.key import TraceCache, key_of
from jaxdiff._entrywise import flushed
from jaxdiff._inputs import working_dtype
from jaxdiff._sharding import vary_alike
from jaxdiff.linalg._algebra import hermitian_part
from jaxdiff.linalg._arguments import as_square, each_matrix
from jaxdiff.linalg._eigh_rule import constant_eigh
from jaxdiff.linalg._function_rule import on_spectrum
from jaxdiff.linalg._null_space import guarded_at_zeros, with_exact_zeros
from jaxdiff.linalg._scalar_function import ScalarFunction, trace_scalar


def matrix_function(a: ArrayLike, fun: Callable[[jax.Array], ArrayLike]) -> jax.Array:
    """Returns `v @ diag(fun(w)) @ vᴴ` for the eigenvalues and eigenvectors of a Hermitian matrix.

    First and second derivatives are exact wherever `fun` has them on the spectrum, at ties and
    near-ties too. They reach `a` and whatever `fun` closes over. `fun` may have kinks and jumps
    between eigenvalues. Gradients are good to rounding at every gap. Second derivatives are good to
    about `eps ** (2 / 3)` at the worst gap, and need only O(n²) memory.

    If `fun` is finite at 0 but not smooth, an eigenvalue that is only rounding counts as 0, so a
    singular matrix has a square root. A slope that has a limit there gets it, or NaN if rounding
    hides it. An infinite one has no part in the gradient, which is exact for every change of `a`
    that keeps its rank; along any other, forward mode gives NaN. There `sqrt(p * w)` has a NaN
    gradient in `p`: write `sqrt(p) * sqrt(w)`.

    A second derivative is NaN where that of `fun` is out of range, as for `log` outside 1e-18 to
    1e17 in float32. An eager call compiles anew if `fun` holds a new Python number.

    Args:
        a: An array `(..., n, n)`. Only its Hermitian part counts.
        fun: Maps one real number to a real or complex one. JAX must be able to differentiate it
            twice in forward mode. One that combines eigenvalues, as `w / w.sum()` does, is an
            error.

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
    # The rule takes two derivatives of `fun` more than are asked for.
    key = key_of(Program.of(fun_of_params.jaxpr), derivative_order() + 2)
    return _cores.get(key, (), lambda: _core(fun_of_params))(varied, params)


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
        return each_matrix(lambda x: _apply(fun, params, flushed(hermitian_part(x)), a.dtype), a)

    return _linalg_matrix_function


def _apply(fun: ScalarFunction, params: list[Any], a: jax.Array, given: DTypeLike) -> jax.Array:
    w, v = constant_eigh(a)
    f = functools.partial(fun, lax.stop_gradient(params))
    dtype = jax.eval_shape(f, w).dtype
    if jnp.issubdtype(dtype, jnp.complexfloating):
        a, v = a.astype(dtype), v.astype(dtype)
    if not a.size:
        return a
    w = with_exact_zeros(f, lax.stop_gradient(a), w, v, given)
    return guarded_at_zeros(f, a, on_spectrum(fun, a, params, w, v), w, v, given)
