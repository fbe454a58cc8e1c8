"""Lets a program run on where a callback raises, as the run-time checks of libraries do."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxdiff._core import compat
from jaxdiff._core.compat import P
from jaxdiff._core.ir import Program, Step, all_steps, bind, context_of, evaluate, is_inexact

# A check may be the only way out of a loop. After so many failures it raises again.
_MOST_FAILURES = 2000


class Guard:
    """A host function that notes its exception in `log`, and then answers with NaN.

    If it `only_asks`, its one answer is whether there was an exception.
    """

    def __init__(self, eqn: core.JaxprEqn, log: dict["Guard", str], only_asks: bool) -> None:
        self._callback, self._avals = eqn.params["callback"], eqn.params["result_avals"]
        self._log, self._only_asks, self._failures = log, only_asks, 0

    @property
    def is_spent(self) -> bool:
        return self._failures > _MOST_FAILURES

    def __call__(self, *args: Any) -> Sequence[Any]:
        try:
            answer = self._callback(*args)
        except Exception as error:
            self._log.setdefault(self, _summary(error))
            self._failures += 1
            if self.is_spent:
                raise
            if self._only_asks:
                return [np.True_]
            return [np.full(x.shape, np.nan if is_inexact(x) else 0, x.dtype) for x in self._avals]
        return [np.False_] if self._only_asks else answer

    def error(self, args: Sequence[Any]) -> str | None:
        """What the function raises for these operands."""
        try:
            self._callback(*map(jnp.asarray, args))
        except Exception as error:
            return _summary(error)
        return None


def _summary(error: Exception) -> str:
    paragraph = re.split(r"\n\s*\n", str(error).strip())[0]
    return " ".join(paragraph.split()) or type(error).__name__


def guard_of(step: Step) -> Guard | None:
    callback = step.params.get("callback")
    return callback if isinstance(callback, Guard) else None


def failing(program: Program, log: dict[Guard, str]) -> dict[Guard, str]:
    """The part of a log that is a program's, but for checks that the compiler would drop."""
    if not log:
        return {}
    used = set(map(guard_of, all_steps(Program.of(compat.without_dead_code(program.jaxpr)[0]))))
    return {guard: message for guard, message in log.items() if guard in used}


def guarded(eqn: core.JaxprEqn, log: dict[Guard, str]) -> core.JaxprEqn:
    """The equation of a callback, made not to raise."""
    return eqn.replace(params={**eqn.params, "callback": Guard(eqn, log, only_asks=False)})


def with_way_out(step: Step, eqn: core.JaxprEqn, log: dict[Guard, str]) -> core.JaxprEqn:
    """A `cond` that takes its other branch, where the one chosen begins by raising.

    That is how a check is written: `cond(failed, raise_error, lambda: x)`. `eqn` is the step's
    equation, with its callbacks guarded.
    """
    branches = list(eqn.params["branches"])
    for i, body in enumerate(step.layout.bodies if len(branches) == 2 else ()):
        first = next((s for s in body.program.steps if s.record.calls_host or s.control), None)
        if first is not None and first.primitive is P.pure_callback:
            own, other = (core.jaxpr_as_fun(eqn.params["branches"][j]) for j in (i, 1 - i))
            branch = _unless_raising(body.program, first, own, other, log)
            with context_of(step):
                branches[i] = jax.make_jaxpr(branch)(*(x.aval for x in body.program.inputs))
    return eqn.replace(params={**eqn.params, "branches": tuple(branches)})


def _unless_raising(
    program: Program,
    call: Step,
    own: Callable[..., Any],
    other: Callable[..., Any],
    log: dict[Guard, str],
) -> Callable[..., Any]:
    before = Program(program.inputs, program.steps[: program.steps.index(call)], call.operands)
    params = {
        **call.params,
        "callback": Guard(call.eqn, log, only_asks=True),
        "result_avals": (jax.core.ShapedArray((), bool),),
    }

    def branch(*inputs: Any) -> Any:
        (raises,) = bind(
            call.with_equation(call.eqn.replace(params=params)), evaluate(before, inputs)
        )
        return lax.cond(raises, other, own, *inputs)

    return branch
