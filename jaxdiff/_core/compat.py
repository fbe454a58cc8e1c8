"""Every line that depends on the JAX version, or on a part of JAX that has no public route."""

import contextlib
import copy
import functools
import gc
import inspect
import sys
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax._src import api as _api
from jax._src import array as _array
from jax._src import buffer_callback as _buffer_callback  # noqa: F401  `P` finds what is loaded.
from jax._src import compute_on as _compute_on
from jax._src import config as _config
from jax._src import core as _core
from jax._src import dispatch as _dispatch
from jax._src import hijax as _hijax
from jax._src import mesh as _mesh
from jax._src import pjit as _pjit
from jax._src import source_info_util as _source_info
from jax._src import traceback_util as _traceback_util
from jax._src import tree_util as _tree_util
from jax._src import util as _util
from jax._src import xla_bridge as _xla_bridge
from jax._src import xla_metadata as _xla_metadata  # noqa: F401
from jax._src.interpreters import ad as _ad
from jax._src.interpreters import batching as _batching
from jax._src.interpreters import partial_eval as _partial_eval
from jax._src.interpreters import pxla as _pxla
from jax._src.lib import _jax
from jax._src.literals import TypedNdArray as _TypedNdArray
from jax._src.state.discharge import discharge_state as _discharge_state
from jax.extend import core, linear_util
from jax.extend.core import primitives as _primitives

T = TypeVar("T")


# --- Primitives ---


class _Primitives:
    """JAX's primitives, most of which it does not export: `P.add`, `P.scatter_add`, `P.while_`.

    One that the installed JAX lacks is a new primitive, which no program holds.
    """

    def __init__(self) -> None:
        self.absent: set[str] = set()
        for name, module in list(sys.modules.items()):
            if name.startswith("jax._src.") and not name.startswith("jax._src.pallas"):
                found = (x for x in vars(module).values() if issubclass(type(x), core.Primitive))
                vars(self).update((x.name.replace("-", "_").removesuffix("_p"), x) for x in found)

    def __getattr__(self, name: str) -> core.Primitive:
        if name.startswith("__"):
            raise AttributeError(name)
        if name.endswith("_"):  # A keyword of Python.
            return vars(self).setdefault(name, getattr(self, name[:-1]))
        self.absent.add(name)
        return vars(self).setdefault(name, core.Primitive(name))


P = _Primitives()
# What the flags `jax_remat3`, `jax_custom_jvp3` and `jax_custom_vjp3` make of JAX's own constructs,
# and the classic primitive that does the same.
_HIGH_LEVEL = {
    "RematTraced": P.remat2,
    "CheckpointName": P.name,
    "CheckpointNameFwd": P.name,
    "CustomJVPTraced": P.custom_jvp_call,
    "CustomVJPTraced": P.custom_vjp_call,
    "OptRemat": P.remat_opt,
    "_RootLinearMap": P.closed_call,
}


def classic(eqn: core.JaxprEqn) -> core.Primitive:
    """The primitive that an equation acts as. A high-level one may be a call or have a rule."""
    if eqn.primitive is P.call_hi_primitive_linearized:
        return P.custom_lin
    if eqn.primitive is not P.call_hi_primitive:
        return eqn.primitive
    kind = type(_high_level(eqn))
    if kind.__name__ in _HIGH_LEVEL:
        return _HIGH_LEVEL[kind.__name__]
    has_jvp, has_vjp = (_defines(kind, rule) for rule in ("jvp", "vjp_fwd"))
    return P.custom_vjp_call if has_vjp and not has_jvp else P.custom_jvp_call


def settings(eqn: core.JaxprEqn) -> dict[str, Any]:
    """An equation's parameters. A high-level primitive holds its own."""
    return _high_level(eqn).params if eqn.primitive is P.call_hi_primitive else eqn.params


def _high_level(eqn: core.JaxprEqn) -> Any:
    prim = eqn.params["_prim"]
    while type(prim).__name__ == "VmapOf":
        prim = prim.prim
    return prim


def _defines(kind: type, method: str) -> bool:
    return any(method in vars(base) for base in kind.__mro__[:-2])


def is_foreign(primitive: core.Primitive) -> bool:
    """Whether a primitive runs a Python function from outside JAX and jaxdiff."""
    impl = vars(primitive).get("impl")
    module = getattr(getattr(impl, "func", impl), "__module__", None) or "jax"
    return module.partition(".")[0] not in ("jax", "jaxlib", "jaxdiff")


# --- Reading jaxprs ---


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


def traced_shardings(traced: jax.stages.Traced) -> tuple[Sequence[Any], Sequence[Any]]:
    """What `in_shardings` and `out_shardings` ask for each input and output of the jaxpr."""
    return traced._params["in_shardings"], traced._params["out_shardings"]


def code(eqn: core.JaxprEqn) -> Any:
    """The jaxpr that a call, or a function with a rule, runs on its operands."""
    if eqn.primitive is not P.call_hi_primitive:
        names = ("jaxpr", "call_jaxpr", "call", "fwd_jaxpr", "callee")
        return next(eqn.params[name] for name in names if name in eqn.params)
    prim = eqn.params["_prim"]
    if type(prim).__name__ == "RematTraced":
        return prim.jaxpr
    with eqn.ctx.manager:
        expand = jax.make_jaxpr(lambda *xs: eqn.primitive.to_lojax(*xs, **eqn.params))
        return expand(*(x.aval for x in eqn.invars))


def function_info(eqn: core.JaxprEqn, jaxpr: Any) -> tuple[str, str | None, int]:
    """The name, file and line of the function that an equation runs as `jaxpr`."""
    if eqn.primitive is P.call_hi_primitive and "jaxpr" not in settings(eqn):
        prim = _high_level(eqn)
        if "traced" not in prim.params:
            expand = type(prim).expand.__code__
            return type(prim).__name__, expand.co_filename, expand.co_firstlineno
        jaxpr = prim.traced.jaxpr
    # JAX's own reading of this text ends the name at its first space.
    name, _, place = open_jaxpr(jaxpr)[0].debug_info.func_src_info.partition(" at ")
    file, _, line = place.rpartition(":")
    return (name, file, int(line)) if line.isdigit() else (name, None, 0)


def scan_layout(eqn: core.JaxprEqn) -> tuple[int, int]:
    """How many of a `scan`'s operands are constants, and how many after those are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def manual_axes(eqn: core.JaxprEqn) -> frozenset[Any]:
    """The mesh axes over which a `shard_map` equation maps."""
    return eqn.params["newly_manual_axes"]


def compute_type(eqn: core.JaxprEqn) -> str | None:
    """Where `compute_on` has sent an equation. JAX 0.10 also records it in the context."""
    return eqn.params.get("compute_type") or getattr(eqn.ctx, "compute_type", None)


def callback_function(eqn: core.JaxprEqn) -> Any:
    """The function that was given to `pure_callback` or `io_callback`, or else `None`."""
    return getattr(eqn.params.get("callback"), "callback_func", None)


def has_side_effects(eqn: core.JaxprEqn) -> bool:
    """Whether an equation does more than compute. JAX counts a named axis as an effect too."""
    return any(not isinstance(effect, _core.NamedAxisEffect) for effect in eqn.effects)


# --- Editing and running jaxprs ---


def without_consts(jaxpr: Any) -> core.Jaxpr:
    """From JAX 0.11 a jaxpr holds its constants, and a cached one must keep no tracer alive."""
    return jaxpr.replace(consts=None) if getattr(jaxpr, "consts", ()) else jaxpr


def without_dead_code(jaxpr: Any) -> tuple[core.Jaxpr, list[bool]]:
    """The part of a jaxpr that its outputs and effects need, and which inputs those are."""
    inner = open_jaxpr(jaxpr)[0]
    return _partial_eval.dce_jaxpr(inner, [True] * len(inner.outvars))


def without_refs(closed: Any) -> Any:
    """A closed jaxpr that takes values for refs, and returns their last values after its own."""
    return _discharge_state(closed, lower=False)


def without_donation(eqn: core.JaxprEqn) -> core.JaxprEqn:
    """The same equation, which leaves its operands intact."""
    params = dict(eqn.params)
    if "donated_invars" in params:
        params["donated_invars"] = (False,) * len(params["donated_invars"])
    elif eqn.primitive is P.device_put:
        kinds = params["copy_semantics"]
        params["copy_semantics"] = tuple(
            type(kind).ALWAYS_COPY if kind.name == "DONATE_INPUT" else kind for kind in kinds
        )
    return eqn.replace(params=params)


def as_call(eqn: core.JaxprEqn, closed: Any) -> core.JaxprEqn:
    """An equation that runs a closed jaxpr in the place of its own primitive."""
    return eqn.replace(primitive=_primitives.closed_call_p, params={"call_jaxpr": closed})


def with_silent_equations(jaxpr: Any, eqns: list[core.JaxprEqn]) -> Any:
    """An open or closed jaxpr with other equations, none of which prints."""
    inner = open_jaxpr(jaxpr)[0]
    inner = inner.replace(eqns=eqns, effects=_without_prints(inner.effects))
    return inner if isinstance(jaxpr, core.Jaxpr) else jaxpr.replace(jaxpr=inner)


def with_jaxprs(eqn: core.JaxprEqn, silence: Callable[[Any], Any]) -> core.JaxprEqn:
    """An equation with `silence(jaxpr)` for each jaxpr that it holds, which leaves no prints."""

    def changed(value: Any) -> Any:
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            return silence(value)
        if isinstance(value, tuple):
            items = list(map(changed, value))
            is_same = all(new is old for new, old in zip(items, value, strict=True))
            return value if is_same else getattr(value, "_make", tuple)(items)
        if isinstance(value, jax.stages.Traced):
            value = copy.copy(value)
            value._params, value._lojax = {**value._params, "jaxpr": silence(value.jaxpr)}, None
        elif type(value).__name__ in _HIGH_LEVEL:
            value = copy.copy(value)
            value.params = {name: changed(x) for name, x in value.params.items()}
            vars(value).update(
                value.params, effects=_without_prints(getattr(value, "effects", set()))
            )
        return value

    params = {name: changed(value) for name, value in eqn.params.items()}
    return eqn.replace(params=params, effects=_without_prints(eqn.effects))


def _without_prints(effects: Any) -> Any:
    prints = ("DebugEffect", "OrderedDebugEffect")
    return type(effects)(e for e in effects if type(e).__name__ not in prints)


def call_as(eqn: core.JaxprEqn, fun: Callable[[], list[Any]]) -> list[Any]:
    """Calls `fun` with the settings of a `compute_on` or `xla_metadata_call` equation."""
    with _compute_on.extend_compute_type(eqn.params.get("compute_type")):
        jaxpr, consts = _partial_eval.separate_consts(jax.make_jaxpr(fun)())
    return eqn.primitive.bind(*consts, **{**eqn.params, "jaxpr": jaxpr})


def solve_as(eqn: core.JaxprEqn, funs: Sequence[Callable[..., Any]], b: list[Any]) -> list[Any]:
    """A `custom_linear_solve` equation with a function in the place of each jaxpr that it has."""
    traces = (_partial_eval.separate_consts(jax.make_jaxpr(fun)(*b)) for fun in funs)
    old = eqn.params["jaxprs"]
    jaxprs, consts = zip(*((None, []) if x is None else next(traces) for x in old), strict=True)
    operands = [x for group in consts for x in group]
    lengths = old._make(map(len, consts))
    return eqn.primitive.bind(*operands, *b, const_lengths=lengths, jaxprs=old._make(jaxprs))


@contextlib.contextmanager
def in_shard_map(eqn: core.JaxprEqn) -> Iterator[None]:
    """The context in which a `shard_map` equation traces its body."""
    mesh, axes = eqn.params["mesh"].abstract_mesh, manual_axes(eqn)
    manual = mesh.update_axis_types(dict.fromkeys(axes, jax.sharding.AxisType.Manual))
    with (
        jax.sharding.use_abstract_mesh(manual),
        _core.extend_axis_env_nd([(name, mesh.shape[name]) for name in axes]),
        _config._check_vma(eqn.params["check_vma"]),
    ):
        yield


def compiled_alone(eqn: core.JaxprEqn) -> Callable[..., Any] | None:
    """The `jit` by which JAX runs one primitive eagerly, if it does. Calling it skips `bind`."""
    impl = vars(eqn.primitive).get("impl")
    if getattr(impl, "func", None) is not _dispatch.apply_primitive:
        return None
    return _dispatch.xla_primitive_callable(eqn.primitive, **eqn.params)


def evaluating_with(apply: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """In this context, `apply(primitive, args, params)` runs each operation on real arrays."""

    class Trace(_core.EvalTrace):
        def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
            with _core.set_current_trace(_core.eval_trace):
                return apply(primitive, args, params)

        def process_custom_jvp_call(self, *args: Any, **_: Any) -> Any:
            with _core.set_current_trace(self):
                return args[1].call_wrapped(*args[-1])

        process_custom_vjp_call = process_custom_jvp_call

    return _core.set_current_trace(Trace())


# --- Custom rules ---

ClosedOverError = _ad.CustomVJPException
# At second order, a `scan` then differentiates the code of a `custom_jvp` function.
SCAN_DROPS_JVP_RULES = jax.__version_info__ < (0, 12)


def knows_perturbed() -> bool:
    """Under `jax_remat3`, a checkpoint tells a `custom_vjp` that every operand is perturbed."""
    return not _config.remat3.value


def has_symbolic_zeros(eqn: core.JaxprEqn, default: bool = False) -> bool:
    """Whether an equation's rule can tell a symbolic zero from an array of zeros."""
    return bool(settings(eqn).get("symbolic_zeros", default))


def is_plain_rule(eqn: core.JaxprEqn) -> bool:
    """Whether a function's rule does nothing that a new `custom_jvp` or `custom_vjp` cannot."""
    if eqn.primitive is not P.call_hi_primitive:
        return not eqn.params.get("with_logs")
    prim = _high_level(eqn)
    if type(prim).__name__ in _HIGH_LEVEL:
        return not any(map(prim.params.get, ("with_logs", "bwd_accums", "remat_rules")))
    # Reverse mode may have a rule of its own, beside that of forward mode.
    return not _defines(type(prim), "jvp") or type(prim).vjp_fwd.__module__ == _hijax.__name__


def rule_files(eqn: core.JaxprEqn) -> list[str | None]:
    """The files that hold the functions of a custom rule, with `None` for one that is hidden."""
    files: list[str | None]
    if eqn.primitive is not P.call_hi_primitive:
        files = [
            p.debug_info.func_filename for p in eqn.params.values() if hasattr(p, "debug_info")
        ]
    elif inspect.isfunction(settings(eqn).get("jvp_rule")):
        rule = inspect.getclosurevars(inspect.unwrap(settings(eqn)["jvp_rule"])).nonlocals
        files = [getattr(getattr(rule.get("jvp_fun"), "__code__", None), "co_filename", None)]
    else:
        files = [None] * any(name in settings(eqn) for name in ("traced", "tangent_solve"))
    # `defjvps` and `custom_gradient` wrap a rule in functions of these files.
    wrappers = jax.custom_gradient.__code__.co_filename, _hijax.__file__
    return [None if file in wrappers else file for file in files]


def closed_over(eqn: core.JaxprEqn) -> int:
    """How many leading operands are values that a function closes over, which its rule ignores."""
    if eqn.primitive is P.call_hi_primitive and "traced" in settings(eqn):
        avals = _high_level(eqn).in_avals
        return len(jax.tree.leaves(avals[0])) if hasattr(_hijax, "HiPrim") else 0
    return sum(eqn.params.get(name, 0) for name in ("num_consts", "num_callee_consts", "num_res"))


def rule_tangents() -> list[Any]:
    """The tangents of the `custom_jvp` rule that is running, if one is."""
    frame: types.FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_qualname in ("_flatten_jvp", "CustomJVPTraced.jvp"):
            return jax.tree.leaves(
                frame.f_locals.get("tangents_in", frame.f_locals.get("tangents"))
            )
        frame = frame.f_back
    return []


@contextlib.contextmanager
def tracing_rule(eqn: core.JaxprEqn) -> Iterator[None]:
    """Prepares a `custom_vjp` equation for a trace of its rule, outside any real derivative."""
    memo = cells(inspect.unwrap(getattr(eqn.params.get("fwd_jaxpr_thunk"), "f", len)))
    # From JAX 0.12 the rule may not close over a value of the trace that recorded the equation.
    # We know those values, and supply them.
    recorder = cells(memo["fn"].cell_contents).get("self") if "fn" in memo else None
    trace: Any = recorder and recorder.cell_contents
    if recorder:
        recorder.cell_contents = types.SimpleNamespace(requires_low=trace.requires_low)
    # Before JAX 0.12 it keeps a trace for each set of perturbed operands, but the structure of the
    # residuals only for the latest. An earlier trace must not be served with that.
    traces = memo["cells"].cell_contents if "cells" in memo and has_symbolic_zeros(eqn) else {}
    traces.clear()
    try:
        yield
    finally:
        traces.clear()
        if recorder:
            recorder.cell_contents = trace


@contextlib.contextmanager
def ended_vmaps_resumed() -> Iterator[None]:
    """Lets a rule use the tracer of a `vmap` that has returned. JAX runs such rules sooner."""
    kind = _batching.BatchTrace
    ended = [x for x in gc.get_referrers(kind) if isinstance(x, kind) and not x.is_valid()]
    for trace in ended:
        trace._invalidated = False
    try:
        yield
    finally:
        for trace in ended:
            trace._invalidated = True


def cells(fun: Any) -> dict[str, Any]:
    if not isinstance(fun, types.FunctionType):
        return {}
    return dict(zip(fun.__code__.co_freevars, fun.__closure__ or (), strict=True))


# --- Source lines ---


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


def with_own_lines(eqn: core.JaxprEqn) -> core.JaxprEqn:
    """The same equation, where the code of its rule does not get the line of the call."""
    if "jvp_rule" in getattr(eqn.params.get("_prim"), "params", ()):
        prim = copy.copy(eqn.params["_prim"])
        prim.jvp_rule = own_tracebacks()(prim.jvp_rule)
        prim.params = prim.params | {"jvp_rule": prim.jvp_rule}
        return eqn.replace(params={"_prim": prim})
    rules = {k: v for k, v in eqn.params.items() if isinstance(v, linear_util.WrappedFun)}
    return eqn.replace(params=eqn.params | {k: _unpinned(rule) for k, rule in rules.items()})


@linear_util.transformation2
def _unpinned(fun: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with own_tracebacks():
        return fun(*args, **kwargs)


def is_backward(source_info: Any) -> bool:
    """Whether an equation belongs to a backward pass that was taken in its own scope."""
    return any(
        type(part).__name__ == "Transform" and part.name == "transpose"
        for part in source_info.name_stack.stack
    )


def is_derived(source_info: Any) -> bool:
    """Whether an equation was made while a derivative was taken in its own scope."""
    return "jvp(" in str(source_info.name_stack)


# --- The current trace ---


def trace_context() -> Hashable:
    """The settings that JAX keys its own trace caches on: x64, promotion, mesh, named axes."""
    return _config.trace_context()


def equation_context() -> Any:
    """The settings that an equation would get now."""
    return _core.current_jaxpr_eqn_context()


def concrete_mesh() -> jax.sharding.Mesh:
    """The mesh of `jax.set_mesh`, which `jax.sharding.get_mesh` withholds while tracing."""
    return _mesh.get_concrete_mesh()


def checks_vma() -> bool:
    """Whether `check_vma` is in force."""
    return _config._check_vma.value


def is_staging() -> bool:
    """Whether operations are being recorded in a jaxpr, as under `jit`, rather than run."""
    return core.unsafe_am_i_under_a_jit_DO_NOT_USE()


def is_transforming() -> bool:
    """Whether any transformation, such as `grad`, `jit` or `vmap`, is running."""
    return not _core.trace_state_clean()


def derivative_order() -> int:
    """How many derivatives are being taken, within the innermost `jit` or loop."""
    trace, order = _core.trace_ctx.trace, 0
    while trace is not None:
        order += isinstance(trace, _ad.JVPTrace | _ad.LinearizeTrace)
        trace = getattr(trace, "parent_trace", None)
    return order


def staged_constants() -> dict[core.Var, Any]:
    """The constants of the jaxpr that is being traced, with those that no equation reads."""
    return dict(_core.trace_ctx.trace.frame.constvar_to_val)


# --- Tracers and arrays ---

ARRAY = _array.ArrayImpl
# The code that makes each of the arrays in which JAX holds a host value.
STAGING = _TypedNdArray.__new__.__code__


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


def staged_atom(x: Any) -> Any:
    """The variable or literal for which a tracer stands in its jaxpr, or else `None`."""
    return x.val if isinstance(x, _partial_eval.DynamicJaxprTracer) else None


def is_staged_from(x: Any, sources: Sequence[Any]) -> bool:
    """Whether a tracer has been computed from one of some tracers of the same jaxpr."""
    pending, seen = [x] if sources else [], set()
    while pending:
        x = pending.pop()
        if id(x) in seen:
            continue
        seen.add(id(x))
        if isinstance(x, _ad.JVPTracer | _ad.LinearizeTracer):
            pending.append(x.primal)
        elif isinstance(x, _batching.BatchTracer):
            pending.append(x.val)
        elif isinstance(x, _partial_eval.DynamicJaxprTracer) and x.parent:
            pending += x.parent.in_tracers
    return not seen.isdisjoint(map(id, sources))


def is_stranded(x: Any) -> bool:
    """Whether `x` is a tracer of a jaxpr that is no longer being traced."""
    traces = _core.unsafe_get_trace_stack(_core.trace_ctx.trace)
    return staged_atom(x) is not None and not any(x._trace is trace for trace in traces)


# --- `jit` and its caches ---


def is_jitted(fun: Any) -> bool:
    """Whether `fun` is a `jax.jit`."""
    return type(fun) is _jax.PjitFunction


def argument_options(fun: Any) -> dict[str, Any]:
    """The options that make arguments of `fun` static or donated, if it is a `jax.jit`."""
    if not isinstance(fun, _jax.PjitFunction) or not hasattr(fun, "_jit_info"):
        return {}
    names = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")
    return {name: getattr(fun._jit_info, name) for name in names}  # type: ignore[attr-defined]


def static_arguments(jitted: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The static positions and names of a `jax.jit`, each completed from the other."""
    return jitted._jit_info.static_argnums, jitted._jit_info.static_argnames


def not_donating(fun: Any) -> Any:
    """The same `jax.jit`, which leaves its arguments intact. Any other function stays as it is."""
    if not any(value for name, value in argument_options(fun).items() if "donate" in name):
        return fun
    return _pjit._cpp_pjit(fun._fun, fun._jit_info._replace(donate_argnums=(), donate_argnames=()))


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


# --- Patches, which replace functions of JAX for the whole process ---


def intercept_derivatives(wrap: Callable[[Any, bool], Any]) -> None:
    """Makes `jvp`, `vjp` and all that rest on them differentiate `wrap(fun, has_aux)`."""

    def intercepted(original: Any) -> Any:
        @functools.wraps(original)
        def differentiate(fun: Any, *args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe(1).f_code
            if is_front_end(caller) or caller.co_name == "_root_jvp":  # Not a primitive's own rule.
                fun = wrap(fun, kwargs.get("has_aux", False))
            return original(fun, *args, **kwargs)

        return differentiate

    _source_info.register_exclusion(__file__)
    _traceback_util.register_exclusion(__file__)
    _ad.jvp, _ad.linearize = intercepted(_ad.jvp), intercepted(_ad.linearize)


def key_rule_traces(key: Callable[[], Hashable]) -> None:
    """Makes an equation forget the trace of its custom rule whenever `key()` has changed."""

    def keyed(original: Any) -> Any:
        def memoize(fn: Any, **options: Any) -> Any:
            memoized, last = original(fn, **options), None

            def call(*args: Any) -> Any:
                nonlocal last
                if last != key():
                    last = key()
                    cells(memoized)["cells"].cell_contents.clear()
                return memoized(*args)

            call.__wrapped__ = memoized  # type: ignore[attr-defined]
            return call

        return memoize

    for name in {"_memoize", "_memoize_with_stores"}.intersection(vars(_partial_eval)):
        setattr(_partial_eval, name, keyed(getattr(_partial_eval, name)))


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


# --- JAX's own files and functions, as frames and jaxprs name them ---


def is_front_end(code: types.CodeType) -> bool:
    """Whether code only passes on a call of one of JAX's transformations."""
    return code.co_filename in _FRONT_END


_FRONT_END = _api.__file__, _traceback_util.__file__
# What traces a function for its types alone, and what calls a function that has a rule.
SHAPES = {inspect.unwrap(jax.eval_shape).__code__}
CALLS = {inspect.unwrap(kind.__call__).__code__ for kind in (jax.custom_jvp, jax.custom_vjp)}
# Before JAX 0.11, this part of `custom_root`'s rule is traced along with the function.
ROOT_RULE = "custom_root.<locals>.linearize_and_solve"
# The public module that users know JAX's and optax's files by.
PUBLIC_MODULES = {
    r"jax/_src/numpy/linalg": "jnp.linalg",
    r"jax/_src/numpy/(?!ufunc_api|vectorize|util)": "jnp",
    r"jax/_src/nn/": "jax.nn",
    r"jax/_src/ops/special": "jax.nn",
    r"jax/_src/scipy/stats/(\w+)": r"jax.scipy.stats.\1",
    r"jax/_src/scipy/(\w+)": r"jax.scipy.\1",
    r"jax/_src/random": "jax.random",
    r"/optax/": "optax",
}
# Functions in those files that only pass a call on.
WRAPPERS = ("op", "deferring_binary_op", "wrapped", "wrapper", "meth", "rewriting_take")
# The functions that make a gather or a scatter of a dynamic slice.
SLICING = {
    *("dynamic_slice", "_dynamic_slice_batching_rule"),
    *("dynamic_update_slice", "_dynamic_update_slice_batching_rule"),
}
# The functions behind Python's operators.
OPERATORS = ("add", "divide", "matmul", "multiply", "power", "subtract", "true_divide")
# The names of the `jit`s that these functions of `jnp` are.
HYPOT, SIGNBIT = "hypot", "signbit"
# The names of functions that have rules. Those with an underscore have none in JAX 0.10.
XLOGY = ("xlogy", "xlog1py")
LOG_SUM_EXP, LOG_SUM = ("logaddexp", "logaddexp2"), "_logsumexp_impl"
NORMAL_CDF = ("log_ndtr", "_log_ndtr", "_ndtr", "_std_cdf", "_std_pdf_or_logpdf")
SOFTMAX = "_softmax"
# The name that a function made by `jax.custom_gradient` has.
CUSTOM_GRADIENT = "wrapped_fun"


# --- Optax ---


def zoom_linesearch(*args: Any, **kwargs: Any) -> Any:
    """The parts of optax's line search, which it does not export."""
    from optax._src.linesearch import zoom_linesearch

    return zoom_linesearch(*args, **kwargs)
