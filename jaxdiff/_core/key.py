"""Spares eager calls their work, without ever running an outdated function.

`jax.jit` looks its programs up by the function's identity, and so misses a change to a variable
that the function closes over. Here the function is traced on every call, and looked up by what
that trace computes.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax.extend import core

from jaxdiff._core import compat
from jaxdiff._core.compat import P
from jaxdiff._core.custom import Custom, derivative, perturbable
from jaxdiff._core.ir import Node, Program, Step, subjaxprs
from jaxdiff._core.source import Author, author_of_file, is_installed

T = TypeVar("T")


class TraceCache(Generic[T]):
    """The `size` most recent traces of one function.

    JAX's own caches hold their values strongly. A traced rule refers back to its function, so
    there it would keep every closure that ever had a rule alive. This one dies with its owner.
    """

    def __init__(self, size: int = 256) -> None:
        self._entries: dict[Hashable, T] = {}
        self._size, self._lock = size, threading.Lock()

    def get(
        self, key: Any, args: Sequence[Any], trace: Callable[[], T], otherwise: T | None = None
    ) -> T:
        """Returns `trace()`, cached on `key`, the types of `args` and JAX's settings.

        If the key cannot be hashed, nothing is cached, and `otherwise` is preferred.
        """
        key = key, tuple(map(jax.typeof, args)), compat.trace_context()
        try:
            value = self._entries.get(key)
        except TypeError:
            return otherwise or trace()
        if value is None:
            value = trace()
        with self._lock:
            self._entries.pop(key, None)
            self._entries[key] = value
            if len(self._entries) > self._size:
                del self._entries[next(iter(self._entries))]
        return value

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return TraceCache, (self._size,)  # A pickled owner starts afresh.


def key_of(program: Program, order: int) -> Hashable:
    """Equal for two programs only if they compute the same, with derivatives up to `order`.

    It cannot be hashed if that cannot be told.
    """
    # A pullback that is stored may be differentiated later, so users' rules are read further.
    return _Keys(spare=min(order, 1)).program(program, order)


class _Keys:
    def __init__(self, spare: int) -> None:
        self._open: list[tuple[Program, dict[Node, int]]] = []
        self._seen: dict[tuple[Program, int], int] = {}
        self._spare = spare

    def program(self, program: Program, order: int) -> Hashable:
        if (program, order) in self._seen:
            return self._seen[program, order]
        self._seen[program, order] = len(self._seen)
        numbers = {x: i for i, x in enumerate(program.inputs)}
        self._open.append((program, numbers))
        steps = []
        for step in program.steps:
            steps.append((self._step(step, order), *self._nodes(step.operands)))
            for node in step.results:
                numbers[node] = len(numbers)
        key = tuple(x.aval for x in program.inputs), *steps, *self._nodes(program.outputs)
        self._open.pop()
        return key

    def _nodes(self, nodes: Sequence[Node]) -> list[Any]:
        numbers = self._open[-1][1]
        return [numbers[x] if x in numbers else (x.aval, self._value(x.constant)) for x in nodes]

    def _step(self, step: Step, order: int) -> Any:
        eqn, control = step.eqn, step.control
        if step.primitive is P.jit and _is_installed(step):
            return eqn.ctx, *eqn.params.values()  # JAX hands out the same jaxpr on every call.
        # A reduction or a scatter holds a jaxpr too.
        held = step.programs if control else map(step.read, subjaxprs(eqn.params.values()))
        programs = tuple(self.program(program, order) for program in held)
        if not isinstance(control, Custom) or not control.can_replace(step):
            return step.primitive, eqn.ctx, self._value(compat.settings(eqn)), programs
        # The rule is a new Python object in every trace, so its own trace stands for it.
        is_users = control.may_be_users(step)
        if order <= (-self._spare if is_users else 0) or not any(perturbable(step)):
            return control, eqn.ctx, programs
        is_single = sum(perturbable(step)) == len(step.results) == 1
        if is_users and control.sees_zeros(step) and not is_single:
            return _UNKNOWN  # One trace does not show its code for the other patterns of zeros.
        found = derivative(step, perturbable(step))
        if found is None or not (control.forward or found.backward):
            return _UNKNOWN if order > 0 else (control, eqn.ctx, programs)
        rule = (self.program(program, order - 1) for program in found.programs)
        return control, eqn.ctx, programs, *rule

    def _value(self, value: Any) -> Any:
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            return None
        if isinstance(value, tuple | list | dict):
            return tuple(map(self._value, value.items() if isinstance(value, dict) else value))
        if isinstance(value, jax.core.Tracer):  # A rule closes over it.
            atom = compat.staged_atom(value)
            found = ((i, ns.get(p.variables.get(atom))) for i, (p, ns) in enumerate(self._open))  # type: ignore[arg-type]
            return next((place for place in found if place[1] is not None), _UNKNOWN)
        if isinstance(value, jax.Array):
            return _Same(value)
        if isinstance(value, np.ndarray | np.generic | float | complex):
            array = np.asarray(value)
            return array.dtype, array.shape, array.tobytes()  # Tells -0.0 from 0.0, matches NaN.
        return value


_UNKNOWN: Any = []


class _Same:
    """Equal only for the same object, which it keeps alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def _is_installed(step: Step) -> bool:
    file = compat.function_info(step.eqn, step.params["jaxpr"])[1]
    return file is not None and (author_of_file(file) is Author.LIBRARY or is_installed(file))
