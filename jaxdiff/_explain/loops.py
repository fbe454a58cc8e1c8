"""Runs a `scan` or a `while_loop` up to any iteration, compiled, and without storing the others."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdiff._core import control
from jaxdiff._core.ir import Step, evaluate

ORDINARY, ZERO, INF, NAN = range(4)
FOREVER = 2**31 - 1

# A few visits are cheapest from the start. Only a long walk is worth the memory of checkpoints.
_VISITS_BEFORE_CHECKPOINTS = 6


def grade(x: Any, xp: Any = np) -> Any:
    """Whether each entry is ordinary, zero, infinite or NaN. `xp` is NumPy or `jax.numpy`."""
    return xp.where(x != x, NAN, xp.where(xp.isinf(x), INF, xp.where(x == 0, ZERO, ORDINARY)))


class State(NamedTuple):
    """The carry after `turn` turns, and how long its floats have been as they are."""

    turn: Any
    carry: list[Any]
    since: list[Any]  # For each entry, the turn from which its grade has not changed.
    clean: list[Any]  # For each array, the last turn at which its worst grade was less bad.
    ran: Any  # The turns of each member of a `while_loop` under `vmap`, where some end early.


class Replay:
    """One execution of a loop. Turns count iterations as they run, also in a reversed scan."""

    def __init__(self, step: Step, operands: Sequence[Any], cache: dict[Any, Any]) -> None:
        self.step, self._operands = step, list(operands)
        if ("advance", step) not in cache:
            cache["advance", step] = jax.jit(functools.partial(_advance, step))
        self._advance: Callable[..., tuple[State, list[Any]]] = cache["advance", step]
        nodes = step.results[: len(step.layout.carry)]
        since = [np.zeros(x.shape if x.is_inexact else (), np.int32) for x in nodes]
        members = [test.program.outputs[0].shape for test in step.layout.helpers]
        carry, clean = [operands[i] for i in step.layout.carry], [np.int32(0)] * len(nodes)
        ran = np.zeros(members[0] if members else (), np.int32)
        self._saved = [State(np.int32(0), carry, since, clean, ran)]
        self._visits = 0

    @functools.cached_property
    def _ran(self) -> np.ndarray:
        if isinstance(self.step.control, control.Scan):
            return np.asarray(self.step.params["length"])
        return np.asarray(self._run(self._saved[0], FOREVER)[0].ran)

    def turns(self, at: tuple[int, ...]) -> int:
        """How many turns the loop takes, for the member that an entry of the carry belongs to."""
        return int(self._ran[at[: self._ran.ndim]])

    def row(self, turn: int) -> int:
        """The row of the scanned arrays that a turn reads and writes; and the converse."""
        return self.turns(()) - 1 - turn if self.step.params.get("reverse") else turn

    def before(self, turn: int) -> tuple[State, list[Any]]:
        """The state before a turn, and the inputs of the body there."""
        self._visits += 1
        while self._saved[-1].turn > turn:
            self._saved.pop()
        # Halving the distance makes a walk back over n turns cost n log n, with log n states kept.
        while self._visits > _VISITS_BEFORE_CHECKPOINTS and turn - self._saved[-1].turn > 16:
            self._saved.append(self._run(self._saved[-1], (turn + self._saved[-1].turn) // 2)[0])
        state, rows = self._run(self._saved[-1], turn)
        operands = control.turn(self.step, self._operands, state.carry, rows)
        return state, self.step.layout.bodies[0].select(operands)

    def _run(self, state: State, stop: int) -> tuple[State, list[Any]]:
        state, rows = self._advance(self._operands, state, np.int32(stop))
        return state._replace(turn=np.int32(state.turn)), rows


def _advance(step: Step, operands: list[Any], state: State, stop: Any) -> tuple[State, list[Any]]:
    layout = step.layout

    def rows(turn: jax.Array) -> list[Any]:
        row = step.params["length"] - 1 - turn if step.params.get("reverse") else turn
        return [lax.dynamic_index_in_dim(operands[i], row, keepdims=False) for i in layout.rows]

    def run(body: Any, state: State) -> list[Any]:
        current = control.turn(step, operands, state.carry, rows(state.turn))
        return evaluate(body.program, body.select(current))

    def running(state: State) -> jax.Array:
        return jnp.asarray(run(layout.helpers[0], state)[0] if layout.helpers else True)

    def advance(state: State) -> State:
        carry, active = run(layout.bodies[0], state)[: len(layout.carry)], running(state)
        carry = control.where_running(active, carry, state.carry) if active.ndim else carry
        turn, since, clean = state.turn + 1, list(state.since), list(state.clean)
        for i, (old, new) in enumerate(zip(state.carry, carry, strict=True)):
            if step.results[i].is_inexact:
                before, after = grade(old, jnp), grade(new, jnp)
                since[i] = jnp.where(before == after, since[i], turn)
                worse = jnp.max(after, initial=ZERO) > jnp.max(before, initial=ZERO)
                clean[i] = jnp.where(worse, state.turn, clean[i])
        return State(turn, carry, since, clean, state.ran + active.astype(np.int32))

    state = lax.while_loop(
        lambda state: jnp.any(running(state)) & (state.turn < stop), advance, state
    )
    return state, rows(state.turn)
