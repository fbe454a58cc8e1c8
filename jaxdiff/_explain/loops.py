"""Runs a `scan` or a `while_loop` up to any iteration. A long one is compiled, and not stored."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdiff._core import control
from jaxdiff._core.ir import Step, bind, evaluate
from jaxdiff._explain.interpreter import (
    Interpreter,
    TooCostly,
    Turn,
    compiling,
    is_interpreted,
    loop_results,
)
from jaxdiff._explain.kernels import is_small, on_host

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
        self._is_small = is_interpreted(step) and is_small(step)
        self._turns: list[Turn] = []
        self._pending: Iterator[Turn] | None = None
        if self._is_small:
            self._operands = list(map(on_host, step.operands, operands))
            self._pending = Interpreter(compiling(*step.programs)).turns(step, self._operands)

    def _interpret(self, turns: int) -> bool:
        """Runs so many turns step by step, unless compiling has become the cheaper way."""
        if self._pending is not None:
            try:
                self._turns += itertools.islice(self._pending, max(turns - len(self._turns), 0))
            except TooCostly:
                self._pending, self._turns, self._saved = None, [], self._saved[:1]
        return self._pending is not None

    def results(self) -> Sequence[Any]:
        if self._interpret(FOREVER):
            return loop_results(self.step, self._operands, self._turns)
        # The code that replays a `while_loop` serves for its results too.
        is_plain = self.step.layout.helpers and self._is_small
        return self._last.carry if is_plain else bind(self.step, self._operands)

    @functools.cached_property
    def _last(self) -> State:
        return self._run(self._saved[0], FOREVER)[0]

    @functools.cached_property
    def _ran(self) -> np.ndarray:
        if isinstance(self.step.control, control.Scan):
            return np.asarray(self.step.params["length"])
        if self._interpret(FOREVER):
            return np.asarray(sum((turn.running for turn in self._turns), self._saved[0].ran))
        return np.asarray(self._last.ran)

    @property
    def length(self) -> int:
        """How many turns the loop takes, for the member that takes most."""
        return int(self._ran.max(initial=0))

    def has_turn(self, turn: int) -> bool:
        """Whether `turn < length`, for which the loop may not have to run to its end."""
        return turn < (len(self._turns) if self._interpret(turn + 1) else self.length)

    def turns(self, at: tuple[int, ...]) -> int:
        """How many turns the loop takes, for the member that an entry of the carry belongs to."""
        return int(self._ran[at[: self._ran.ndim]])

    def row(self, turn: int) -> int:
        """The row of the scanned arrays that a turn reads and writes; and the converse."""
        return self.turns(()) - 1 - turn if self.step.params.get("reverse") else turn

    def before(self, turn: int) -> tuple[State, list[Any]]:
        """The state before a turn, and the inputs of the body there."""
        state, rows = self._recalled(turn) if self._interpret(turn) else self._replayed(turn)
        operands = control.turn(self.step, self._operands, state.carry, rows)
        return state, self.step.layout.bodies[0].select(operands)

    def _recalled(self, turn: int) -> tuple[State, list[Any]]:
        for running, carry, _ in self._turns[len(self._saved) - 1 : turn]:
            self._saved.append(_after(self.step, self._saved[-1], carry, running, np))
        return self._saved[turn], [self._operands[i][self.row(turn)] for i in self.step.layout.rows]

    def _replayed(self, turn: int) -> tuple[State, list[Any]]:
        self._visits += 1
        while self._saved[-1].turn > turn:
            self._saved.pop()
        # Halving the distance makes a walk back over n turns cost n log n, with log n states kept.
        while self._visits > _VISITS_BEFORE_CHECKPOINTS and turn - self._saved[-1].turn > 16:
            self._saved.append(self._run(self._saved[-1], (turn + self._saved[-1].turn) // 2)[0])
        return self._run(self._saved[-1], turn)

    def _run(self, state: State, stop: int) -> tuple[State, list[Any]]:
        state, rows = self._advance(self._operands, state, np.int32(stop))
        # A state of the first one's types, weak or strong, needs no second compilation.
        carry = list(map(on_host, self.step.results, state.carry))
        return state._replace(turn=np.int32(state.turn), carry=carry), rows


def _after(step: Step, state: State, carry: list[Any], active: Any, xp: Any) -> State:
    turn, since, clean = state.turn + 1, list(state.since), list(state.clean)
    for i, (old, new) in enumerate(zip(state.carry, carry, strict=True)):
        if step.results[i].is_inexact and old is not new:
            before, after = grade(old, xp), grade(new, xp)
            since[i] = xp.where(before == after, since[i], turn)
            worse = xp.max(after, initial=ZERO) > xp.max(before, initial=ZERO)
            clean[i] = xp.where(worse, state.turn, clean[i])
    return State(turn, carry, since, clean, state.ran + active.astype(np.int32))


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
        return _after(step, state, carry, active, jnp)

    state = lax.while_loop(
        lambda state: jnp.any(running(state)) & (state.turn < stop), advance, state
    )
    return state, rows(state.turn)
