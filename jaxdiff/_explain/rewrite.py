"""Makes a jaxpr fit to run many times, and marks its equations so that derivatives name them."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxdiff._core import compat
from jaxdiff._core.compat import P
from jaxdiff._core.custom import Custom
from jaxdiff._core.ir import Program, Step, evaluate
from jaxdiff._core.primitives import PRINTS
from jaxdiff._explain.names import has_users_rule
from jaxdiff._rule.primitives import call_p
from jaxdiff._rule.traced import Rule

_MARK = re.compile(r"explain#(\d+)")


class Rewriter:
    """Drops debug prints and donations, and lets an `io_callback` see the same operands once.

    Attributes:
        marked: The equations that have a mark, by its number.
        pretending: Whether the values are made up, so that no `io_callback` may act on them.
    """

    def __init__(self) -> None:
        self.marked: list[core.JaxprEqn] = []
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

    def originals(self, eqn: core.JaxprEqn) -> list[core.JaxprEqn]:
        """The marked equations that `eqn` was derived from, outermost first."""
        return [self.marked[int(n)] for n in _MARK.findall(str(eqn.source_info.name_stack))]

    def _equation(self, step: Step, mark: bool) -> core.JaxprEqn:
        eqn = compat.with_jaxprs(
            compat.without_donation(step.eqn), functools.partial(self, mark=mark)
        )
        is_users = mark and isinstance(step.control, Custom) and has_users_rule(step, None)
        if step.primitive is P.io_callback and not isinstance(eqn.params["callback"], _Once):
            eqn = eqn.replace(params={**eqn.params, "callback": _Once(eqn, self)})
        elif step.primitive is call_p and (step.eqn.effects or is_users):
            rule = self._rule(eqn.params["rule"], eqn.params["jaxpr"])
            eqn = eqn.replace(params={**eqn.params, "rule": rule})
        elif is_users:
            eqn = compat.with_own_lines(eqn)
        if mark:
            names = eqn.source_info.name_stack.extend(f"explain#{len(self.marked)}")
            eqn = eqn.replace(source_info=eqn.source_info.replace(name_stack=names))
            self.marked.append(eqn)
        return eqn

    def _rule(self, rule: Rule, primal: Any) -> Rule:
        """A rule of `jaxdiff.custom_vjp` traces its own code, so that must be rewritten too."""

        def with_vjp(*args: Any) -> Sequence[jax.Array]:
            traced = jax.make_jaxpr(lambda *args: rule.with_vjp(*args))(*args)
            return evaluate(Program.of(self(traced, mark=True)), args)

        return rule.like(core.jaxpr_as_fun(primal), with_vjp, primal.in_avals)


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
            self._answers[key] = self._callback(*args)
        return self._answers[key]
