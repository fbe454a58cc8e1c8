"""Every line that depends on the JAX version, or on a part of JAX that has no public route."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
from jax._src import config as _config
from jax._src import core as _core
from jax._src import mesh as _mesh
from jax._src import source_info_util as _source_info
from jax._src import tree_util as _tree_util
from jax._src import util as _util
from jax._src import xla_bridge as _xla_bridge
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


def without_consts(jaxpr: Any) -> core.Jaxpr:
    """From JAX 0.11 a jaxpr holds its constants, and a cached one must keep no tracer alive."""
    return jaxpr.replace(consts=None) if getattr(jaxpr, "consts", ()) else jaxpr


def traced_program(traced: jax.stages.Traced) -> tuple[core.Jaxpr, list[tuple[core.Var, Any]]]:
    """The jaxpr of a traced function, and the variable and value of each of its constants."""
    jaxpr, consts = open_jaxpr(traced.jaxpr)
    # If one constant is a tracer, `jit` turns them all into leading inputs.
    hoisted = zip(jaxpr.invars, traced._consts, strict=False)
    return jaxpr, [*zip(jaxpr.constvars, consts, strict=True), *hoisted]


def traced_shardings(traced: jax.stages.Traced) -> tuple[Sequence[Any], Sequence[Any]]:
    """What `in_shardings` and `out_shardings` ask for each input and output of the jaxpr."""
    return traced._params["in_shardings"], traced._params["out_shardings"]


def scan_layout(eqn: core.JaxprEqn) -> tuple[int, int]:
    """How many of a `scan`'s operands are constants, and how many after those are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def concrete_mesh() -> jax.sharding.Mesh:
    """The mesh of `jax.set_mesh`, which `jax.sharding.get_mesh` withholds while tracing."""
    return _mesh.get_concrete_mesh()


def compute_type(eqn: core.JaxprEqn) -> str | None:
    """Where `compute_on` has sent an equation. JAX 0.10 also records it in the context."""
    return eqn.params.get("compute_type") or getattr(eqn.ctx, "compute_type", None)


def unpin_traceback() -> Callable[[], None] | None:
    """Gives new equations their own tracebacks, until the result is called.

    During a backward pass JAX stamps every equation with the traceback of the forward call.
    """
    state = _source_info._source_info_context
    pinned = state.context
    if pinned.traceback is None:
        return None
    state.context = _source_info.SourceInfo(None, pinned.name_stack)
    return lambda: setattr(state, "context", pinned)


@contextlib.contextmanager
def own_tracebacks() -> Iterator[None]:
    """`unpin_traceback`, for a block."""
    restore = unpin_traceback()
    try:
        yield
    finally:
        if restore is not None:
            restore()


def is_backward(eqn: core.JaxprEqn) -> bool:
    """Whether an equation belongs to a backward pass that was taken in its own scope."""
    return any(
        type(part).__name__ == "Transform" and part.name == "transpose"
        for part in eqn.source_info.name_stack.stack
    )


def without_prints(effects: Any) -> Any:
    """A set of effects, less those of `jax.debug`."""
    prints = ("DebugEffect", "OrderedDebugEffect")
    return type(effects)(e for e in effects if type(e).__name__ not in prints)


def forget_forward_rule(eqn: core.JaxprEqn) -> None:
    """Empties the memo of a `custom_vjp` equation's forward rule.

    JAX keeps a trace for each set of perturbed operands, but the structure of the residuals only
    for the latest. An earlier trace must not be served with that.
    """
    memoized = getattr(eqn.params.get("fwd_jaxpr_thunk"), "f", None)
    for cell in getattr(memoized, "__closure__", None) or ():
        if isinstance(cell.cell_contents, dict):
            cell.cell_contents.clear()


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


def is_differentiated(x: Any) -> bool:
    """Whether `x` is a tracer of `grad` or `jvp`, also beneath those of `vmap`."""
    while isinstance(x, _batching.BatchTracer):
        x = x.val
    return isinstance(x, _ad.JVPTracer | _ad.LinearizeTracer)


def is_perturbed(x: Any) -> bool:
    """Whether `x` is a tracer of `grad` or `jvp` whose tangent is not known to be zero."""
    tracer = isinstance(x, _ad.JVPTracer | _ad.LinearizeTracer)
    return tracer and not isinstance(x.tangent, _ad.Zero)


def has_escaped(x: Any) -> bool:
    """Whether `x` is a tracer whose transformation has ended."""
    return isinstance(x, jax.core.Tracer) and not x._trace.is_valid()


def argument_options(fun: Any) -> dict[str, Any]:
    """The options that make arguments of `fun` static or donated, if it is a `jax.jit`."""
    if not isinstance(fun, _jax.PjitFunction):
        return {}
    names = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")
    return {name: getattr(fun._jit_info, name) for name in names}  # type: ignore[attr-defined]


def static_arguments(jitted: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The static positions and names of a `jax.jit`, each completed from the other."""
    return jitted._jit_info.static_argnums, jitted._jit_info.static_argnames


def dispatcher(jitted: Any, on_miss: Callable[..., Any], finish: Callable[[Any], Any]) -> Any:
    """Returns `jitted` with a new C++ dispatch cache, whose misses go through `on_miss`.

    The cache is keyed on the pytree structure and on each leaf's type, shape, sharding and
    memory kind. NumPy arrays have keys of their own and deleted arrays always miss. So whatever
    `on_miss` checks of these holds for every hit as well, at no cost; reading the same facts in
    Python takes nearly as long as the call itself.

    `on_miss(proceed, args, kwargs)` must raise or return `proceed(*args, **kwargs)`. The result of
    a miss, which every call with a tracer is, then goes through `finish`.
    """

    def miss(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        result, *for_cache = on_miss(jitted._cache_miss, args, kwargs)
        return finish(result), *for_cache

    positions, names = static_arguments(jitted)
    return _jax.pjit(
        getattr(jitted, "__name__", "<unnamed function>"),
        lambda *args, **kwargs: jitted(*args, **kwargs),
        miss,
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


def is_transforming() -> bool:
    """Whether any transformation, such as `grad`, `jit` or `vmap`, is running."""
    return not _core.trace_state_clean()


def has_side_effects(eqn: core.JaxprEqn) -> bool:
    """Whether an equation does more than compute. JAX counts a named axis as an effect too."""
    return any(not isinstance(effect, _core.NamedAxisEffect) for effect in eqn.effects)


def before_backends_start(prepare: Callable[[], None]) -> None:
    """Calls `prepare` at the last moment at which JAX's devices can still be configured."""
    start = _xla_bridge.backends

    def prepare_and_start() -> Any:
        if _xla_bridge.backends is prepare_and_start:
            _xla_bridge.backends = start
            prepare()
        return start()

    if not _xla_bridge.backends_are_initialized():
        _xla_bridge.backends = prepare_and_start


def with_equations(jaxpr: Any, eqns: list[core.JaxprEqn], effects: Any) -> Any:
    """An open or closed jaxpr with other equations, and the same variables and constants."""
    if isinstance(jaxpr, core.Jaxpr):
        return jaxpr.replace(eqns=eqns, effects=effects)
    return jaxpr.replace(jaxpr=jaxpr.jaxpr.replace(eqns=eqns, effects=effects))


def without_refs(closed: Any) -> Any:
    """A closed jaxpr that takes values for refs, and returns their last values after its own."""
    from jax._src.state.discharge import discharge_state

    return discharge_state(closed)
