"""Runs a `scan` or a `while_loop` up to any iteration, compiled, and without storing the others."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxdiff._core import compat
from jaxdiff._core.evaluate import evaluate
from jaxdiff._core.walk import Scope
from jaxdiff._rule.traced import is_inexact

ORDINARY, ZERO, INF, NAN = range(4)
FOREVER = 2**31 - 1

# A few visits are cheapest from the start. Only a long walk is worth the memory of checkpoints.
_VISITS_BEFORE_CHECKPOINTS = 6


def grade(x: Any, xp: Any = np) -> Any:
    """Whether each entry is ordinary, zero, infinite or NaN. `xp` is NumPy or `jax.numpy`."""
    return xp.where(x != x, NAN, xp.where(xp.isinf(x), INF, xp.where(x == 0, ZERO, ORDINARY)))


class Layout(NamedTuple):
    """A loop's operands are `tests` constants of the condition, `consts`, `carry`, then rows."""

    body: Any
    tests: int
    consts: int
    carry: int

    @classmethod
    def of(cls, eqn: core.JaxprEqn) -> "Layout":
        params = eqn.params
        if eqn.primitive.name == "scan":
            return cls(params["jaxpr"], 0, *compat.scan_layout(eqn))
        sizes = params["cond_nconsts"], params["body_nconsts"], len(eqn.outvars)
        return cls(params["body_jaxpr"], *sizes)

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], ...]:
        ends = np.cumsum([0, self.tests, self.consts, self.carry, len(operands)])
        return tuple(list(operands[a:b]) for a, b in itertools.pairwise(ends))


class State(NamedTuple):
    """The carry after `step` iterations, and how long its floats have been as they are."""

    step: Any
    carry: list[Any]
    since: list[Any]  # For each entry, the step from which its grade has not changed.
    clean: list[Any]  # For each array, the last step at which its worst grade was less bad.
    ran: Any  # The steps of each member of a `while_loop` under `vmap`, where some end early.


class Loop:
    """One execution of a loop. Steps count iterations as they run, also in a reversed scan."""

    def __init__(self, eqn: core.JaxprEqn, operands: Sequence[Any], cache: dict[Any, Any]) -> None:
        self.eqn, self.layout = eqn, Layout.of(eqn)
        self._operands = list(operands)
        if ("advance", id(eqn)) not in cache:
            cache["advance", id(eqn)] = jax.jit(functools.partial(_advance, eqn))
        self._advance: Callable[..., tuple[State, list[Any]]] = cache["advance", id(eqn)]
        _, self._consts, carry, _ = self.layout.split(operands)
        since = [np.zeros(np.shape(x) if _is_float(x) else (), np.int32) for x in carry]
        members = eqn.params["cond_jaxpr"].out_avals[0].shape if "cond_jaxpr" in eqn.params else ()
        clean = [np.int32(0)] * len(carry)
        self._saved = [State(np.int32(0), carry, since, clean, np.zeros(members, np.int32))]
        self._visits = 0

    @functools.cached_property
    def _ran(self) -> np.ndarray:
        if self.eqn.primitive.name == "scan":
            return np.asarray(self.eqn.params["length"])
        return np.asarray(self._run(self._saved[0], FOREVER)[0].ran)

    def steps(self, at: tuple[int, ...]) -> int:
        """How many steps the loop takes, for the member that an entry of the carry belongs to."""
        return int(self._ran[at[: self._ran.ndim]])

    def row(self, step: int) -> int:
        """The row of the scanned arrays that a step reads and writes; and the converse."""
        return self.steps(()) - 1 - step if self.eqn.params.get("reverse") else step

    def before(self, step: int) -> tuple[State, list[Any]]:
        """The state before a step, and the operands of the body there."""
        self._visits += 1
        while self._saved[-1].step > step:
            self._saved.pop()
        # Halving the distance makes a walk back over n steps cost n log n, with log n states kept.
        while self._visits > _VISITS_BEFORE_CHECKPOINTS and step - self._saved[-1].step > 16:
            self._saved.append(self._run(self._saved[-1], (step + self._saved[-1].step) // 2)[0])
        state, rows = self._run(self._saved[-1], step)
        return state, [*self._consts, *state.carry, *rows]

    def _run(self, state: State, stop: int) -> tuple[State, list[Any]]:
        state, rows = self._advance(self._operands, state, np.int32(stop))
        return state._replace(step=np.int32(state.step)), rows


def while_loop(test: Callable[[Any], Any], body: Callable[[Any], Any], init: Any) -> Any:
    """`lax.while_loop` for a test that may be batched, as in the equation that `vmap` leaves."""
    return lax.while_loop(lambda state: jnp.any(test(state)), body, init)


def where_running(running: jax.Array, new: Sequence[Any], old: Sequence[Any]) -> list[Any]:
    """Under `vmap`, the members of a `while_loop` that have finished keep their carry."""
    if not running.ndim:
        return list(new)
    axes = tuple(range(running.ndim))
    pairs = zip(new, old, strict=True)
    return [lax.select(lax.broadcast_in_dim(running, a.shape, axes), a, b) for a, b in pairs]


def _advance(
    eqn: core.JaxprEqn, operands: list[Any], state: State, stop: jax.Array
) -> tuple[State, list[Any]]:
    layout = Layout.of(eqn)
    tests, consts, _, scanned = layout.split(operands)

    def rows(step: jax.Array) -> list[Any]:
        row = eqn.params["length"] - 1 - step if eqn.params.get("reverse") else step
        return [lax.dynamic_index_in_dim(x, row, keepdims=False) for x in scanned]

    def running(state: State) -> jax.Array:
        if eqn.primitive.name == "scan":
            return jnp.array(True)
        return jnp.asarray(evaluate(Scope.of(eqn.params["cond_jaxpr"]), [*tests, *state.carry])[0])

    def advance(state: State) -> State:
        results = evaluate(Scope.of(layout.body), [*consts, *state.carry, *rows(state.step)])
        active = running(state)
        carry = where_running(active, results[: layout.carry], state.carry)
        step, since, clean = state.step + 1, list(state.since), list(state.clean)
        for i, (old, new) in enumerate(zip(state.carry, carry, strict=True)):
            if _is_float(new):
                before, after = grade(old, jnp), grade(new, jnp)
                since[i] = jnp.where(before == after, since[i], step)
                worse = jnp.max(after, initial=ZERO) > jnp.max(before, initial=ZERO)
                clean[i] = jnp.where(worse, state.step, clean[i])
        return State(step, carry, since, clean, state.ran + active.astype(np.int32))

    state = while_loop(lambda state: running(state) & (state.step < stop), advance, state)
    return state, rows(state.step)


def _is_float(x: Any) -> bool:
    return is_inexact(jax.typeof(x))
