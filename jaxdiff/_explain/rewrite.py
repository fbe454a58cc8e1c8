"""Makes a jaxpr fit to run many times, and marks its equations so that derivatives name them."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxdiff._core import compat
from jaxdiff._core.compat import P
from jaxdiff._core.custom import Custom
from jaxdiff._core.ir import Program, Step, all_steps, evaluate
from jaxdiff._core.primitives import PRINTS
from jaxdiff._explain.guards import Guard, guarded, with_way_out
from jaxdiff._explain.names import has_users_rule
from jaxdiff._rule.primitives import call_p
from jaxdiff._rule.traced import TracedRule

_MARK = re.compile(r"explain#(\d+)")


class Rewriter:
    """Drops debug prints and donations, and lets an `io_callback` see the same operands once.

    With `mark` the result is for differentiating. Without, it is for running: no callback raises,
    and the primitives of other packages give way to the code that they run.

    Attributes:
        raised: The callbacks that have raised an exception, and its message.
        foreign: The marks of the primitives of other packages.
        pretending: Whether the values are made up, so that no `io_callback` may act on them.
    """

    def __init__(self) -> None:
        self.raised: dict[Guard, str] = {}
        self.foreign: set[int] = set()
        self._numbers = itertools.count()
        self._expansions: dict[Any, Any] = {}
        self.pretending = False
        self._done: dict[tuple[int, bool], tuple[Any, Any]] = {}

    def __call__(self, jaxpr: Any, *, mark: bool = False) -> Any:
        """Marks go in the name stack, which JAX hands on to whatever it derives."""
        key = id(jaxpr), mark
        if key not in self._done:
            steps = (step for step in Program.of(jaxpr).steps if step.primitive not in PRINTS)
            # The original is kept so that its id stays taken.
            eqns = [self._equation(step, mark) for step in steps]
            self._done[key] = jaxpr, compat.with_silent_equations(jaxpr, eqns)
        return self._done[key][1]

    @contextlib.contextmanager
    def pretence(self) -> Iterator[None]:
        """For runs on values that are made up."""
        self.pretending = True
        try:
            yield
        finally:
            self.pretending = False

    def _equation(self, step: Step, mark: bool) -> core.JaxprEqn:
        eqn, is_foreign = compat.without_donation(step.eqn), compat.is_foreign(step.eqn.primitive)
        if is_foreign and not mark and (code := self._expansion(step)) is not None:
            return compat.as_call(eqn, code)
        if not (is_foreign and mark):  # It may run a jaxpr at several places, which a mark is not.
            eqn = compat.with_jaxprs(eqn, functools.partial(self, mark=mark))
        is_users = mark and isinstance(step.control, Custom) and has_users_rule(step, None)
        if step.primitive is P.io_callback and not isinstance(eqn.params["callback"], _Once):
            eqn = eqn.replace(params={**eqn.params, "callback": _Once(eqn, self)})
        elif step.primitive is call_p and (step.eqn.effects or is_users):
            rule = self._rule(eqn.params["rule"], eqn.params["jaxpr"])
            eqn = eqn.replace(params={**eqn.params, "rule": rule})
        elif is_users:
            eqn = compat.with_own_lines(eqn)
        if not mark:
            return self._runnable(step, eqn)
        number = next(self._numbers)
        if is_foreign:
            self.foreign.add(number)
        names = eqn.source_info.name_stack.extend(f"explain#{number}")
        return eqn.replace(source_info=eqn.source_info.replace(name_stack=names))

    def _runnable(self, step: Step, eqn: core.JaxprEqn) -> core.JaxprEqn:
        if step.primitive in (P.pure_callback, P.io_callback):
            return guarded(eqn, self.raised)
        return with_way_out(step, eqn, self.raised) if step.primitive is P.cond else eqn

    def _expansion(self, step: Step) -> Any:
        eqn = step.eqn
        key: Any = eqn.primitive, *eqn.params.items(), *(x.aval for x in eqn.invars)
        try:
            hash(key)
        except TypeError:
            key = step
        if key not in self._expansions:
            code = None if eqn.effects else _code_of(eqn)
            self._expansions[key] = None if code is None else self(code)
        return self._expansions[key]

    def _rule(self, rule: TracedRule, primal: Any) -> TracedRule:
        """A rule of `jaxdiff.custom_vjp` traces its own code, so that must be rewritten too."""

        def with_vjp(*args: Any) -> Sequence[jax.Array]:
            traced = jax.make_jaxpr(lambda *args: rule.with_vjp(*args))(*args)
            return evaluate(Program.of(self(traced, mark=True)), args)

        return rule.like(core.jaxpr_as_fun(primal), with_vjp, primal.in_avals)


def marks(step: Step) -> list[int]:
    """The marks of the equations that a step is or was derived from, outermost first."""
    return list(map(int, _MARK.findall(str(step.eqn.source_info.name_stack))))


def _code_of(eqn: core.JaxprEqn) -> Any:
    """The jaxpr of a primitive's implementation, if that is written in JAX."""
    primitive = eqn.primitive

    def run(*operands: Any) -> list[Any]:
        results = primitive.impl(*operands, **eqn.params)
        return list(results) if primitive.multiple_results else [results]

    try:
        with eqn.ctx.manager:
            code = jax.make_jaxpr(run)(*(x.aval for x in eqn.invars))
    except Exception:  # It needs values, and so stays closed.
        return None
    is_circular = any(
        step.primitive is primitive and step.params == eqn.params
        for step in all_steps(Program.of(code))
    )
    pairs: Any = zip(code.out_avals, (y.aval for y in eqn.outvars), strict=True)
    fits = all((x.shape, x.dtype) == (y.shape, y.dtype) for x, y in pairs)
    return code if fits and not is_circular and not code.effects else None


class _Once:
    """A host function that is not made to repeat its effects, nor to act on made-up values."""

    def __init__(self, eqn: core.JaxprEqn, rewriter: Rewriter) -> None:
        self._callback, self._rewriter = eqn.params["callback"], rewriter
        self._answers: dict[tuple[bytes, ...], Any] = {}
        self._avals = eqn.params["result_avals"]

    def __call__(self, *args: Any) -> Any:
        key = tuple(np.asarray(x).tobytes() for x in args)
        if key not in self._answers:
            if self._rewriter.pretending:
                return [np.zeros(aval.shape, aval.dtype) for aval in self._avals]
            try:
                self._answers[key] = self._callback(*args)
            except Exception as error:
                self._answers[key] = error
        if isinstance(self._answers[key], Exception):
            raise self._answers[key]
        return self._answers[key]
