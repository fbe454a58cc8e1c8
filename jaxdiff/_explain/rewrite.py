"""Makes a jaxpr fit to run many times, and marks its equations so that derivatives name them."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core, linear_util

from jaxdiff._core import compat
from jaxdiff._core.evaluate import evaluate
from jaxdiff._core.walk import Scope
from jaxdiff._explain.names import has_users_rule
from jaxdiff._rule.traced import Rule

_PRINTS = ("debug_print", "debug_callback")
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
            inner = Scope.of(jaxpr).jaxpr
            eqns = [self._equation(e, mark) for e in inner.eqns if e.primitive.name not in _PRINTS]
            # The original is kept so that its id stays taken.
            self._done[key] = (
                jaxpr,
                compat.with_equations(jaxpr, eqns, compat.without_prints(inner.effects)),
            )
        return self._done[key][1]

    def originals(self, eqn: core.JaxprEqn) -> list[core.JaxprEqn]:
        """The marked equations that `eqn` was derived from, outermost first."""
        return [self.marked[int(n)] for n in _MARK.findall(str(eqn.source_info.name_stack))]

    def _equation(self, eqn: core.JaxprEqn, mark: bool) -> core.JaxprEqn:
        params = {name: self._parameter(value, mark) for name, value in eqn.params.items()}
        name = eqn.primitive.name
        if "donated_invars" in params:
            params["donated_invars"] = (False,) * len(params["donated_invars"])
        elif name == "device_put":
            params["copy_semantics"] = tuple(
                type(c).ALWAYS_COPY if c.name == "DONATE_INPUT" else c
                for c in params["copy_semantics"]
            )
        elif name == "io_callback" and not isinstance(params["callback"], _Once):
            params["callback"] = _Once(eqn, self)
        elif name == "jaxdiff_call" and (eqn.effects or (mark and has_users_rule(eqn, None))):
            params["rule"] = self._rule(params["rule"], params["jaxpr"])
        elif name in ("custom_jvp_call", "custom_vjp_call") and mark and has_users_rule(eqn, None):
            rules = {k: v for k, v in params.items() if isinstance(v, linear_util.WrappedFun)}
            params |= {k: _with_own_lines(rule) for k, rule in rules.items()}
        source = eqn.source_info
        if mark:
            source = source.replace(
                name_stack=source.name_stack.extend(f"explain#{len(self.marked)}")
            )
        eqn = eqn.replace(
            params=params, effects=compat.without_prints(eqn.effects), source_info=source
        )
        if mark:
            self.marked.append(eqn)
        return eqn

    def _parameter(self, value: Any, mark: bool) -> Any:
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            return self(value, mark=mark)
        if isinstance(value, tuple):
            items = [self._parameter(item, mark) for item in value]
            if any(new is not old for new, old in zip(items, value, strict=True)):
                return getattr(value, "_make", tuple)(items)
        return value

    def _rule(self, rule: Rule, primal: Any) -> Rule:
        """A rule of `jaxdiff.custom_vjp` traces its own code, so that must be rewritten too."""

        def with_vjp(*args: Any) -> Sequence[jax.Array]:
            traced = jax.make_jaxpr(lambda *args: rule.with_vjp(*args))(*args)
            return evaluate(Scope.of(self(traced, mark=True)), args)

        rewritten = Rule(rule.name, core.jaxpr_as_fun(primal), with_vjp, primal.in_avals)
        rewritten.source, rewritten.mapped_axes = rule.source, rule.mapped_axes
        return rewritten


@linear_util.transformation2
def _with_own_lines(fun: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """JAX would give every equation of a derivative rule the line of the call."""
    with compat.own_tracebacks():
        return fun(*args, **kwargs)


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
