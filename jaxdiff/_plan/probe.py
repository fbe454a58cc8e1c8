"""Asks JAX about the derivative of one equation, so that no table of primitives can go stale."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import compress
from typing import Any, TypeVar

import jax
from jax.extend import core, linear_util, source_info_util
from jax.interpreters import partial_eval

from jaxdiff._core import compat
from jaxdiff._core.evaluate import bind, evaluate
from jaxdiff._core.rules import checks_vma_in
from jaxdiff._core.walk import Scope, equation_count, scopes
from jaxdiff._plan import modes
from jaxdiff._plan.bodies import RULES, unrolled_size
from jaxdiff._plan.modes import Arrays, Function, Mask, Mode
from jaxdiff._plan.naming import definition
from jaxdiff._plan.steps import run
from jaxdiff._rule.traced import is_inexact, replaced

T = TypeVar("T")

# These have every derivative at every shape. Not asking about them only saves time.
_PLAIN = {
    *("add", "add_any", "sub", "mul", "div", "neg", "square", "sqrt", "rsqrt", "abs", "max", "min"),
    *("exp", "log", "log1p", "sin", "cos", "tanh", "logistic", "dot_general", "reduce_sum"),
    *("broadcast_in_dim", "concatenate", "convert_element_type", "reshape", "slice", "squeeze"),
    *("select_n", "transpose"),
}

_LARGEST_RULE = 2_000
_MOST_REUSE = 50

_DERIVATIVES: dict[Mode, Callable[[Function, Arrays], Any]] = {
    Mode.FORWARD: modes.forward,
    Mode.REVERSE: modes.reverse,
    Mode.HESSIAN: modes.hessian,
    Mode.TRANSPOSE: modes.transpose,
}


class Probe:
    """One equation, and which of its operands depend on the differentiated arguments.

    Args:
        eqn: The equation.
        scope: The scope that holds it.
        active: The operands that have a tangent.
        answers: What earlier probes of this program have learnt.
    """

    def __init__(
        self, eqn: core.JaxprEqn, scope: Scope, active: Mask, answers: dict[Hashable, Any]
    ) -> None:
        self.eqn, self.scope, self.active, self._answers = eqn, scope, active, answers
        self.inexact = tuple(is_inexact(y.aval) for y in eqn.outvars)
        # A ref's derivative depends on the code around it, so that cannot be asked here.
        self._plain = eqn.primitive.name in _PLAIN or any(map(is_ref, [*eqn.invars, *eqn.outvars]))

    @functools.cached_property
    def vast(self) -> int:
        """The size of a forward rule with too many paths to try reverse mode on, or else 0."""

        def size(jaxpr: Any) -> int:
            return run(unrolled_size(jaxpr, self._answers))

        def ask() -> int:
            if size(self.eqn.params["call_jaxpr"]) <= _LARGEST_RULE:
                return 0
            if (code := self.tangent_code(self.inexact)) is None:
                return 0
            distinct = equation_count(Scope.of(code))
            return size(code) if size(code) > _MOST_REUSE * distinct else 0

        return self._cached("vast", ask) if self.eqn.primitive.name == "custom_jvp_call" else 0

    def perturbed(self, mode: Mode) -> Mask:
        """The results that have a tangent. Where JAX fails, those that could have one."""
        if mode is Mode.TRANSPOSE:
            return (True,) * len(self.inexact)
        if self._plain or not any(self.inexact):
            return self.inexact
        first = jax.jvp if mode is Mode.FORWARD or self.vast else lambda f, xs, _: jax.vjp(f, *xs)

        def ask() -> Mask:
            found = [self.inexact]

            def watch(fun: Function, *primals: Any) -> None:
                found.append(tuple(map(compat.is_perturbed, fun(*primals))))

            with contextlib.suppress(Exception):
                self._trace(lambda fun, xs: first(functools.partial(watch, fun), xs, xs))
            return tuple(a and b for a, b in zip(found[-1], self.inexact, strict=True))

        return self._cached(("perturbed", mode is Mode.FORWARD), ask)

    def reads(self, live: Mask, mode: Mode) -> Mask:
        """The operands whose tangents enter those of the `live` results."""
        if not any(live):
            return (False,) * len(self.active)
        # Reverse mode does not look into a high-level primitive for tangents that it ignores.
        opaque = self.eqn.primitive.name == "call_hi_primitive"
        if self._plain or opaque or mode in (Mode.FORWARD, Mode.TRANSPOSE):
            return self.active

        def ask() -> Mask:
            if (tangents := self.tangent_code(live)) is None:
                return self.active
            used = partial_eval.dce_jaxpr(compat.open_jaxpr(tangents)[0], True)[1]
            return tuple(replaced(self.active, self.active, used[-sum(self.active) :]))

        return self._cached(("reads", live), ask)

    def error(self, live: Mask, mode: Mode) -> Exception | None:
        """What JAX raises as it traces the derivative of the `live` results."""
        if self._plain and mode is not Mode.TRANSPOSE:
            return None

        def ask() -> Exception | None:
            try:
                self._trace(_DERIVATIVES[mode], live)
            except jax.errors.UnexpectedTracerError:
                return None  # `closes_over_tracer` tells whether this is more than an artefact.
            except Exception as error:
                return error
            return None

        return self._cached((mode, live), ask)

    def closes_over_tracer(self) -> bool:
        """Whether the equation's rule needs a traced value that is not its argument."""
        if self.eqn.primitive.name not in ("custom_jvp_call", "custom_vjp_call"):
            return False
        if any(self.active[: self.eqn.params["num_consts"]]):
            return True
        # The outermost rules really run at once, while what they close over is still there.
        if self.scope.caller is None:
            return False
        try:
            code = self._trace(modes.forward, self.inexact)
        except Exception as error:
            return isinstance(error, jax.errors.UnexpectedTracerError)
        return any(isinstance(value, jax.core.Tracer) for value in code.consts)

    def tangent_code(self, results: Mask) -> Any:
        """The jaxpr from the operands and then their tangents to the tangents of `results`."""
        moving = [x.aval.to_tangent_aval() for x in compress(self.eqn.invars, self.active)]
        with contextlib.suppress(Exception):
            return self._trace(lambda fun, xs, *ts: jax.jvp(fun, xs, list(ts))[1], results, moving)
        return None

    def gradient_code(self, live: Mask) -> Any:
        """The jaxpr of both passes of reverse mode, with the lines of a user's rule on it."""
        with contextlib.suppress(Exception):
            return self._trace(modes.reverse, live, apply=_bind_with_lines)
        return None

    def _trace(
        self,
        transform: Callable[..., Any],
        results: Mask | None = None,
        extra: Sequence[Any] = (),
        apply: Callable[..., Sequence[Any]] = bind,
    ) -> Any:
        eqn, n = self.eqn, len(self.active)
        if eqn.primitive.name in RULES and definition(eqn) is not None:
            # Otherwise every equation of the user's rule would get the line of the call.
            eqn = eqn.replace(source_info=source_info_util.new_source_info())

        def transformed(*args: Any) -> Any:
            def fun(*moving: Any) -> list[Any]:
                outputs = apply(eqn, replaced(args[:n], self.active, moving))
                return list(outputs if results is None else compress(outputs, results))

            return transform(fun, list(compress(args, self.active)), *args[n:])

        try:
            return _trace_at(eqn, self.scope, transformed, extra)
        finally:
            if eqn.params.get("symbolic_zeros"):
                compat.forget_forward_rule(eqn)

    def _cached(self, question: Hashable, ask: Callable[[], T]) -> T:
        eqn = self.eqn
        types = tuple(x.aval for x in eqn.invars)
        key = question, eqn.primitive, tuple(eqn.params.items()), types, self.active
        try:
            known = key in self._answers
        except TypeError:
            return ask()
        if not known:
            self._answers[key] = ask()
        return self._answers[key]


def is_ref(atom: Any) -> bool:
    return isinstance(atom.aval, jax.ref.AbstractRef)


def unevaluable(root: Scope) -> Iterator[tuple[core.JaxprEqn, Scope, Exception | None]]:
    """The equations of a forward derivative that JAX traces, and refuses only to run."""
    for scope in scopes(root):
        for eqn in scope.jaxpr.eqns:
            if eqn.primitive.name == "custom_lin":
                yield eqn, scope, None
            elif eqn.primitive.name == "jaxdiff_tangent":
                try:
                    _trace_at(eqn, scope, functools.partial(eqn.primitive.impl, **eqn.params))
                except Exception as error:
                    yield eqn, scope, error


def _trace_at(
    eqn: core.JaxprEqn, scope: Scope, fun: Callable[..., Any], extra: Sequence[Any] = ()
) -> Any:
    """Traces a function of an equation's operands, in the equation's mesh."""
    with eqn.ctx.manager:
        mesh = jax.sharding.get_abstract_mesh()
        axes = [(name, mesh.shape[name]) for name in mesh.manual_axes]
        with compat.check_vma(checks_vma_in(scope if axes else None)):
            return jax.make_jaxpr(fun, axis_env=axes)(*(x.aval for x in eqn.invars), *extra)


def _bind_with_lines(eqn: core.JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    """Binds so that the code of a backward rule has its own lines, not that of the call."""
    if eqn.primitive.name == "jaxdiff_call":
        twin = jax.make_jaxpr(lambda *args: eqn.params["rule"].with_vjp(*args))(*operands)
        return evaluate(Scope.of(twin), operands, _bind_with_lines)
    if eqn.primitive.name != "custom_vjp_call":
        return bind(eqn, operands)
    rule = eqn.params["bwd"]

    def backward(*args: Any) -> Any:
        with compat.own_tracebacks():
            return rule.call_wrapped(*args)

    unpinned = linear_util.wrap_init(backward, debug_info=rule.debug_info)
    return bind(eqn.replace(params={**eqn.params, "bwd": unpinned}), operands)
