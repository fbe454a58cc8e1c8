"""Every line that depends on the JAX version, or on a part of JAX that has no public route."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
from jax._src import config as _config
from jax._src import tree_util as _tree_util
from jax._src import util as _util
from jax._src.interpreters import ad as _ad
from jax._src.interpreters import batching as _batching
from jax._src.interpreters import pxla as _pxla
from jax._src.lib import _jax
from jax._src.literals import TypedNdArray as _TypedNdArray
from jax.extend import core

T = TypeVar("T")


def trace_context() -> Hashable:
    """The settings that JAX keys its own trace caches on: x64, promotion, mesh, named axes."""
    return _config.trace_context()


def open_jaxpr(jaxpr: Any) -> tuple[core.Jaxpr, Sequence[Any]]:
    """Splits an open or closed jaxpr, which are one class from JAX 0.11, from its constants."""
    if isinstance(jaxpr, core.Jaxpr):
        return jaxpr, getattr(jaxpr, "consts", ())
    return jaxpr.jaxpr, jaxpr.consts


def traced_program(traced: jax.stages.Traced) -> tuple[core.Jaxpr, list[tuple[core.Var, Any]]]:
    """The jaxpr of a traced function, and the variable and value of each of its constants."""
    jaxpr, consts = open_jaxpr(traced.jaxpr)
    # If one constant is a tracer, `jit` turns them all into leading inputs.
    hoisted = zip(jaxpr.invars, traced._consts, strict=False)
    return jaxpr, [*zip(jaxpr.constvars, consts, strict=True), *hoisted]


def check_vma(enabled: bool) -> AbstractContextManager[Any]:
    """The context that `shard_map`'s option of this name sets for its body."""
    return _config._check_vma(enabled)


def checks_vma() -> bool:
    """Whether `check_vma` is in force."""
    return _config._check_vma.value


def is_staged_array(x: Any) -> bool:
    """Whether `x` is of the `numpy.ndarray` subclass in which JAX holds a host value."""
    return isinstance(x, _TypedNdArray)


def untraced(x: Any) -> Any:
    """The value beneath any `grad`, `jvp` and `vmap` tracers."""
    while True:
        if isinstance(x, _ad.JVPTracer | _ad.LinearizeTracer):
            x = x.primal
        elif isinstance(x, _batching.BatchTracer):
            x = x.val
        else:
            return x


def static_arguments(jitted: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The static positions and names of a `jax.jit`, each completed from the other."""
    return jitted._jit_info.static_argnums, jitted._jit_info.static_argnames


def dispatcher(jitted: Any, on_miss: Callable[..., Any]) -> Any:
    """Returns `jitted` with a new C++ dispatch cache, whose misses go through `on_miss`.

    The cache is keyed on the pytree structure and on each leaf's type, shape, sharding and
    memory kind. NumPy arrays have keys of their own and deleted arrays always miss. So whatever
    `on_miss` checks of these holds for every hit as well, at no cost; reading the same facts in
    Python takes nearly as long as the call itself.

    `on_miss(proceed, args, kwargs)` must raise or return `proceed(*args, **kwargs)`.
    """
    positions, names = static_arguments(jitted)
    return _jax.pjit(
        getattr(jitted, "__name__", "<unnamed function>"),
        lambda *args, **kwargs: jitted(*args, **kwargs),
        lambda *args, **kwargs: on_miss(jitted._cache_miss, args, kwargs),
        positions,
        names,
        (),
        _tree_util.dispatch_registry,
        _pxla.cc_shard_arg,
        _jax.PjitFunctionCache(capacity=8192),  # Call signatures, as many as JAX keeps.
    )


def clear_dispatcher(dispatch: Any) -> None:
    """Empties the cache of a `dispatcher`."""
    dispatch._clear_cache()


def held_weakly(cls: type[T]) -> type[T]:
    """Lets JAX's caches forget a primitive's parameter of this class, as they forget a jaxpr."""
    _util.weakref_cache_key_types.add(cls)
    return cls


def is_staging() -> bool:
    """Whether operations are being recorded in a jaxpr, as under `jit`, rather than run."""
    return core.unsafe_am_i_under_a_jit_DO_NOT_USE()
