"""Every value of one execution of one jaxpr, computed when it is first asked for."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jaxdiff._core.evaluate import bind, evaluate
from jaxdiff._core.source import Author, author_of_file
from jaxdiff._core.walk import Scope
from jaxdiff._explain.loops import Loop, State, grade

LOOPS = ("scan", "while")
RULES = ("custom_jvp_call", "custom_vjp_call", "jaxdiff_call")

# The primitives that only run a jaxpr on their operands, and the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "jaxdiff_call": "jaxpr",
}

_ITERATIONS_KEPT = 4
_LARGE = 2**16


class Frame:
    """A scope with its operands.

    Attributes:
        parent: The frame of the equation `scope.caller`.
        loop: The loop whose body this is, if any; then `state` is the state before it.
        fused: Whether the scope is compiled as a whole, and not run one equation at a time.
        name: Equal for equal executions, and cheap to hash at any depth.
    """

    def __init__(
        self,
        scope: Scope,
        operands: Sequence[Any],
        parent: "Frame | None" = None,
        *,
        fused: bool = False,
        loop: Loop | None = None,
        state: State | None = None,
    ) -> None:
        self.scope, self.parent, self.fused = scope, parent, fused
        self.loop, self.state = loop, state
        self.step = 0 if state is None else int(state.step)
        self.cache: dict[Hashable, Any] = {} if parent is None else parent.cache
        path = "name", parent and parent.name, id(scope.caller), self.step, fused
        self.name: int = self.cache.setdefault(path, len(self.cache))
        self._operands = list(operands)
        self._values = dict(scope.consts) | dict(zip(scope.jaxpr.invars, operands, strict=True))
        self._pending = iter(scope.jaxpr.eqns)
        self._children: dict[Hashable, Frame] = {}
        self._loops: dict[int, tuple[Loop, dict[Hashable, Frame]]] = {}
        self._returned: dict[core.Var, Any] = {}
        self._inherited: set[core.Var] | None = None

    def __getitem__(self, atom: Any) -> Any:
        if isinstance(atom, core.Literal):
            return atom.val
        if self.fused and atom not in self._values:
            self._run_fused()
        while atom not in self._values:
            eqn = next(self._pending)
            if self.parent is not None and _is_users_jit(eqn):
                # Compiling each level of nested calls, with all below it, would be quadratic.
                inner = self._call(eqn, fused=False)
                results = list(map(inner.__getitem__, inner.scope.jaxpr.outvars))
            else:
                results = bind(eqn, [self[x] for x in eqn.invars])
            self._store(eqn.outvars, results)
        return self._values[atom]

    @property
    def positions(self) -> dict[core.Var, tuple[int, int]]:
        """For each variable, its equation's position and its own. Operands come first, at -1."""
        jaxpr = self.scope.jaxpr
        if ("positions", id(jaxpr)) not in self.cache:
            rows = [jaxpr.invars, *(eqn.outvars for eqn in jaxpr.eqns)]
            self.cache["positions", id(jaxpr)] = {
                var: (i, slot) for i, row in enumerate(rows, -1) for slot, var in enumerate(row)
            }
        return self.cache["positions", id(jaxpr)]

    def inherited(self) -> set[core.Var]:
        """The variables that depend on a NaN or an infinity from an earlier iteration."""
        for frame in self.ancestry():
            if frame._inherited is None:
                frame._inherited = frame._find_inherited()
        assert self._inherited is not None
        return self._inherited

    def _find_inherited(self) -> set[core.Var]:
        jaxpr, caller = self.scope.jaxpr, self.scope.caller
        if self.parent is None or caller is None:
            return set()
        outer = self.parent._inherited or set()
        pairs = zip(reversed(jaxpr.invars), reversed(caller.invars), strict=False)
        found = {var for var, x in pairs if isinstance(x, core.Var) and x in outer}
        if self.loop is not None:
            carry = jaxpr.invars[self.loop.layout.consts :][: self.loop.layout.carry]
            found |= {v for v in carry if is_numeric(v) and not is_finite(self[v])}
        for eqn in jaxpr.eqns if found else ():
            if any(isinstance(x, core.Var) and x in found for x in eqn.invars):
                found.update(eqn.outvars)
        return found

    def ancestry(self) -> list["Frame"]:
        """The frames from the outermost down to this one."""
        frames = [self]
        while frames[-1].parent is not None:
            frames.append(frames[-1].parent)
        return frames[::-1]

    def callers(self) -> list[core.JaxprEqn]:
        """The equations that this frame lies in, outermost first."""
        return [f.scope.caller for f in self.ancestry() if f.scope.caller is not None]

    def rows(self) -> tuple[int, ...]:
        """The iteration of each enclosing loop, outermost first."""
        return tuple(f.loop.row(f.step) for f in self.ancestry() if f.loop is not None)

    def loop_of(self, eqn: core.JaxprEqn) -> Loop:
        if id(eqn) not in self._loops:
            self._loops[id(eqn)] = Loop(eqn, [self[x] for x in eqn.invars], self.cache), {}
        return self._loops[id(eqn)][0]

    def inside(self, eqn: core.JaxprEqn, step: int = 0) -> Iterator["Frame"]:
        """The frame of a call, of the branch taken, or of a loop's step, in two ways of running it.

        The compiler rounds and simplifies, so a NaN may show in only one of them. The first is the
        cheaper: a loop's body is compiled once for all steps, and single equations are compiled
        once for all calls.
        """
        first = eqn.primitive.name in LOOPS or self.fused
        for fused in (first, not first):
            if eqn.primitive.name in LOOPS:
                yield self._iteration(eqn, step, fused)
            else:
                yield self._call(eqn, fused)

    def _iteration(self, eqn: core.JaxprEqn, step: int, fused: bool) -> "Frame":
        loop = self.loop_of(eqn)
        recent = self._loops[id(eqn)][1]
        frame = recent.pop((step, fused), None)
        if frame is None:
            state, operands = loop.before(step)
            scope = Scope.of(loop.layout.body, eqn, self.scope)
            frame = Frame(scope, operands, self, fused=fused, loop=loop, state=state)
        recent[step, fused] = frame
        if len(recent) > _ITERATIONS_KEPT:
            del recent[next(iter(recent))]
        return frame

    def _call(self, eqn: core.JaxprEqn, fused: bool) -> "Frame":
        if (id(eqn), fused) not in self._children:
            operands = [self[x] for x in eqn.invars]
            if eqn.primitive.name == "cond":
                branches = eqn.params["branches"]
                jaxpr = branches[min(max(int(operands.pop(0)), 0), len(branches) - 1)]
            else:
                jaxpr = eqn.params[CALLS[eqn.primitive.name]]
            frame = Frame(Scope.of(jaxpr, eqn, self.scope), operands, self, fused=fused)
            frame._returned = {
                inner: self._values[outer]
                for inner, outer in zip(frame.scope.jaxpr.outvars, eqn.outvars, strict=True)
                if isinstance(inner, core.Var) and outer in self._values
                if getattr(inner.aval, "size", 0) > _LARGE
            }
            self._children[id(eqn), fused] = frame
        return self._children[id(eqn), fused]

    def _store(self, variables: Sequence[core.Var], values: Sequence[Any]) -> None:
        for var, value in zip(variables, values, strict=True):
            # Each level of calls would otherwise hold its own copy of a long loop's residuals.
            known = self._returned.get(var)
            self._values[var] = known if known is not None and _same(known, value) else value

    def _run_fused(self) -> None:
        scope = self.scope
        if ("fused", id(scope.jaxpr)) not in self.cache:

            def everything(consts: list[Any], operands: list[Any]) -> list[Any]:
                results: list[Any] = []

                def keep(eqn: core.JaxprEqn, operands: Sequence[Any]) -> list[Any]:
                    results.append(bind(eqn, operands))
                    return results[-1]

                pairs = list(zip(jaxpr.constvars, consts, strict=True))
                evaluate(Scope(jaxpr, pairs), operands, keep)
                return results

            jaxpr = scope.jaxpr
            self.cache["fused", id(jaxpr)] = jax.jit(everything)
        run = self.cache["fused", id(scope.jaxpr)]
        results = run([value for _, value in scope.consts], self._operands)
        for eqn, values in zip(scope.jaxpr.eqns, results, strict=True):
            self._store(eqn.outvars, values)


class Entry(NamedTuple):
    """One number of one execution."""

    frame: Frame
    atom: Any
    at: tuple[int, ...]

    @property
    def value(self) -> Any:
        return np.asarray(self.frame[self.atom])[self.at]

    @property
    def grade(self) -> int:
        return int(grade(self.value))

    @property
    def position(self) -> tuple[int, int] | None:
        """As in `Frame.positions`, and `None` for a constant."""
        return None if isinstance(self.atom, core.Literal) else self.frame.positions.get(self.atom)

    @property
    def eqn(self) -> core.JaxprEqn | None:
        """The equation that computed it, if it is neither a constant nor an operand."""
        position = self.position
        return self.frame.scope.jaxpr.eqns[position[0]] if position and position[0] >= 0 else None

    @property
    def equation(self) -> core.JaxprEqn:
        """`eqn`, where there must be one."""
        eqn = self.eqn
        assert eqn is not None
        return eqn

    @property
    def op(self) -> str:
        """The name of its primitive, or an empty string."""
        eqn = self.eqn
        return "" if eqn is None else eqn.primitive.name


def aval(atom: Any) -> Any:
    """The type of a variable that holds an array."""
    return atom.aval


def is_finite(x: Any) -> bool:
    return bool(np.isfinite(np.asarray(x)).all())


def is_numeric(atom: Any) -> bool:
    dtype = getattr(atom.aval, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype != jax.dtypes.float0


def _is_users_jit(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive.name != "jit":
        return False
    file = Scope.of(eqn.params["jaxpr"]).jaxpr.debug_info.func_filename
    return file is not None and author_of_file(file) is Author.USER


def _same(a: jax.Array, b: jax.Array) -> bool:
    if not isinstance(a.dtype, np.dtype):
        return False
    x, y = (np.asarray(v).reshape(-1).view(np.uint8) for v in (a, b))
    return all(
        np.array_equal(x[i : i + _LARGE], y[i : i + _LARGE]) for i in range(0, x.size, _LARGE)
    )
