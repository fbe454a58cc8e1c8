"""Asks JAX about the derivative of one step, so that no table of primitives can go stale."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import compress
from typing import Any, TypeVar

import jax
from jax.interpreters import partial_eval

from jaxdiff._core import compat, custom
from jaxdiff._core.analysis import Recursive, finish
from jaxdiff._core.compat import P
from jaxdiff._core.ir import (
    Program,
    Scope,
    Step,
    bind,
    evaluate,
    is_inexact,
    replaced,
    scopes,
    size,
)
from jaxdiff._core.primitives import Kind, Linear
from jaxdiff._plan import modes
from jaxdiff._plan.modes import Arrays, Flags, Function, Mode
from jaxdiff._plan.naming import definition, has_rule
from jaxdiff._rule.primitives import call_p, tangent_p

T = TypeVar("T")

_LARGEST_RULE = 2_000
_MOST_REUSE = 50

_DERIVATIVES: dict[Mode, Callable[[Function, Arrays], Any]] = {
    Mode.FORWARD: modes.forward,
    Mode.REVERSE: modes.reverse,
    Mode.HESSIAN: modes.hessian,
    Mode.TRANSPOSE: modes.transpose,
}


class Probe:
    """One step, and which of its operands depend on the differentiated arguments.

    Args:
        step: The step.
        active: The operands that have a tangent.
        answers: What earlier probes of this program have learnt.
    """

    def __init__(self, step: Step, active: Flags, answers: dict[Hashable, Any]) -> None:
        self.step, self.active, self._answers = step, active, answers
        self.inexact = tuple(is_inexact(y.aval) for y in step.results)
        # A ref's derivative depends on the code around it, so that cannot be asked here.
        self._plain = _is_ordinary(step) or any(x.is_ref for x in (*step.operands, *step.results))

    @functools.cached_property
    def vast(self) -> int:
        """The size of a forward rule with too many paths to try reverse mode on, or else 0."""

        def ask() -> int:
            if finish(_unrolled_size(self.step.body)) <= _LARGEST_RULE:
                return 0
            if (code := self.tangent_code(self.inexact)) is None:
                return 0
            unrolled = finish(_unrolled_size(code))
            return unrolled if unrolled > _MOST_REUSE * size(code) else 0

        return self._cached("vast", ask) if self.step.primitive is P.custom_jvp_call else 0

    def perturbed(self, mode: Mode) -> Flags:
        """The results that have a tangent. Where JAX fails, those that could have one."""
        if mode is Mode.TRANSPOSE:
            return (True,) * len(self.inexact)
        if self._plain or not any(self.inexact):
            return self.inexact
        first = jax.jvp if mode is Mode.FORWARD or self.vast else lambda f, xs, _: jax.vjp(f, *xs)

        def ask() -> Flags:
            found = [self.inexact]

            def watch(fun: Function, *primals: Any) -> None:
                found.append(tuple(map(compat.is_perturbed, fun(*primals))))

            with contextlib.suppress(Exception):
                self._trace(lambda fun, xs: first(functools.partial(watch, fun), xs, xs))
            return tuple(a and b for a, b in zip(found[-1], self.inexact, strict=True))

        return self._cached(("perturbed", mode is Mode.FORWARD), ask)

    def reads(self, live: Flags, mode: Mode) -> Flags:
        """The operands whose tangents enter those of the `live` results."""
        if not any(live):
            return (False,) * len(self.active)
        # Reverse mode does not look into a high-level primitive for tangents that it ignores.
        opaque = self.step.eqn.primitive is P.call_hi_primitive
        if self._plain or opaque or mode in (Mode.FORWARD, Mode.TRANSPOSE):
            return self.active

        def ask() -> Flags:
            if (tangents := self.tangent_code(live)) is None:
                return self.active
            used = partial_eval.dce_jaxpr(compat.open_jaxpr(tangents.jaxpr)[0], True)[1]
            return tuple(replaced(self.active, self.active, used[-sum(self.active) :]))

        return self._cached(("reads", live), ask)

    def error(self, live: Flags, mode: Mode) -> Exception | None:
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

    def closes_over_tracer(self, scope: Scope) -> bool:
        """Whether the step's rule needs a traced value that is not its argument."""
        if self.step.primitive not in (P.custom_jvp_call, P.custom_vjp_call):
            return False
        if any(self.active[: compat.closed_over(self.step.eqn)]):
            return True
        # The outermost rules really run at once, while what they close over is still there.
        if scope.caller is None:
            return False
        try:
            code = self._trace(modes.forward, self.inexact)
        except Exception as error:
            return isinstance(error, jax.errors.UnexpectedTracerError)
        return any(isinstance(x.constant, jax.core.Tracer) for x in code.variables.values())

    def tangent_code(self, results: Flags) -> Program | None:
        """The program from the operands and then their tangents to the tangents of `results`."""
        moving = [x.aval.to_tangent_aval() for x in compress(self.step.operands, self.active)]
        with contextlib.suppress(Exception):
            return self._trace(lambda fun, xs, *ts: jax.jvp(fun, xs, list(ts))[1], results, moving)
        return None

    def gradient_code(self, live: Flags) -> Program | None:
        """The program of both passes of reverse mode, with the lines of a user's rule on it."""
        with contextlib.suppress(Exception):
            return self._trace(modes.reverse, live, apply=_bind_with_lines)
        return None

    def _trace(
        self,
        transform: Callable[..., Any],
        results: Flags | None = None,
        extra: Sequence[Any] = (),
        apply: Callable[..., Sequence[Any]] | None = None,
    ) -> Program:
        step, n = self.step, len(self.active)
        # With `bind`, every step of the user's rule would get the line of the call.
        apply = apply or (custom.call if has_rule(step) and definition(step) else bind)

        def transformed(*args: Any) -> Any:
            def fun(*moving: Any) -> list[Any]:
                outputs = apply(step, replaced(args[:n], self.active, moving))
                return list(outputs if results is None else compress(outputs, results))

            return transform(fun, list(compress(args, self.active)), *args[n:])

        with compat.tracing_rule(step.eqn):
            return Program.trace(transformed, *(x.aval for x in step.operands), *extra)

    def _cached(self, question: Hashable, ask: Callable[[], T]) -> T:
        step = self.step
        types = tuple(x.aval for x in step.operands)
        key = question, step.eqn.primitive, tuple(step.params.items()), types, self.active
        try:
            known = key in self._answers
        except TypeError:
            return ask()
        if not known:
            self._answers[key] = ask()
        return self._answers[key]


def _is_ordinary(step: Step) -> bool:
    """Whether a step has every derivative at every shape. Not asking about it only saves time."""
    record = step.record
    is_entrywise = record.kind is Kind.ENTRYWISE and (
        record.gentle or record.grows or record.domain
    )
    is_linear = record.linear is Linear.ALL and record.kind in (Kind.ENTRYWISE, Kind.BLOCK)
    return bool(is_entrywise or is_linear or step.primitive in (P.dot_general, P.reshape, P.slice))


def _unrolled_size(program: Program) -> Recursive[int]:
    """The number of steps, with those of a shared program counted at each call."""
    if "unrolled" not in program.memo:
        total = len(program.steps)
        for step in program.steps:
            for inner in step.programs:
                total += yield _unrolled_size(inner)
        program.memo["unrolled"] = total
    return program.memo["unrolled"]


def unevaluable(root: Scope) -> Iterator[tuple[Step, Scope, Exception | None]]:
    """The steps of a forward derivative that JAX traces, and refuses only to run."""
    for scope in scopes(root):
        for step in scope.program.steps:
            if step.primitive is P.custom_lin:
                yield step, scope, None
            elif step.primitive is tangent_p:
                try:
                    with scope.inside():
                        push_forward = functools.partial(tangent_p.impl, **step.params)
                        jax.make_jaxpr(push_forward)(*(x.aval for x in step.operands))
                except Exception as error:
                    yield step, scope, error


def _bind_with_lines(step: Step, operands: Sequence[Any]) -> Sequence[Any]:
    """Binds so that the code of a backward rule has its own lines, not that of the call."""
    if step.primitive is call_p:
        twin = Program.trace(step.params["rule"].with_vjp, *operands)
        return evaluate(twin, operands, _bind_with_lines)
    if not has_rule(step) or definition(step) is None:
        return bind(step, operands)
    return custom.call(step.with_equation(compat.with_own_lines(step.eqn)), operands)
