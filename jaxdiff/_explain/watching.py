"""The public `watch`: a cheap test after each step, and `explain` after the first that fails it."""

import collections
import dataclasses
import functools
import logging
import math
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdiff._core import compat
from jaxdiff._core.arguments import Arguments
from jaxdiff._explain import state
from jaxdiff._explain.api import examined
from jaxdiff._explain.findings import Cause, GradientError, GradientReport

_log = logging.getLogger("jaxdiff")
# An output that has held a NaN on purpose so often, between clean steps, is trusted with one.
_TRUSTED_AFTER = 3


def watch(step: Callable[..., Any], *, lag: int | None = None) -> "Watched":
    """Returns `step`, which now raises at the first call whose outputs hold a new NaN or infinity.

    The `GradientError` has the `report` of `explain` on that whole step, the step's number, and
    its `inputs` as they were, even if they were donated. The outputs are what `step` returns, and
    what it writes to its arguments. An infinity that is only passed on or filled in, such as a
    best loss so far, is no fault. To explain a step, `watch` runs it again.

    Args:
        step: A training step, jitted or not, that takes its state and its data as arguments.
        lag: How many steps may run before one is checked. By default that is 0 on a CPU, and 1 on
            an accelerator, which then never waits for the check. With a lag, call `check()` on
            the result after the loop; a fault that no call raises is logged.

    Examples:
        >>> step = jd.watch(jax.jit(lambda w: w - jax.grad(jnp.sqrt)(w)), lag=0)
        >>> try:
        ...     step(step(jnp.array(0.5)))
        ... except jd.GradientError as error:
        ...     print(error.step, error.report.findings[0].kind, f"{error.inputs[0][0]:.3f}")
        1 domain_error -0.207
    """
    if not callable(step):
        raise TypeError(
            f"watch: expected a function, got a {type(step).__name__}. Write "
            "`step = jaxdiff.watch(step)` once, before the loop."
        )
    if lag is not None and (type(lag) is not int or lag < 0):
        raise ValueError(f"watch: `lag` must be a whole number of steps, 0 or more; got {lag!r}.")
    return Watched(step, lag)


class Watched:
    """A step that is being watched."""

    def __init__(self, step: Callable[..., Any], lag: int | None) -> None:
        functools.update_wrapper(self, step, updated=())
        self._given_lag = lag
        self._step, self._count, self._checks = compat.not_donating(step), 0, _Checks(step)
        self._donated: dict[int, set[int]] = {}  # The leaves, for a call with so many.
        weakref.finalize(self, self._checks.log_rest)

    @functools.cached_property
    def _lag(self) -> int:
        """A decorator must not start JAX's backends, so this waits for the first call."""
        return int(jax.default_backend() != "cpu") if self._given_lag is None else self._given_lag

    @functools.cached_property
    def _on_host(self) -> bool:
        return jax.default_backend() == "cpu" and not self._lag and jax.process_count() == 1

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if compat.is_transforming():
            raise TypeError(
                "watch needs values, but was called in code that is being traced. Put it outside "
                "jit and scan: jaxdiff.watch(jax.jit(steps)). The report then gives the iteration."
            )
        call = args, kwargs
        leaves, tree = jax.tree.flatten(call)
        kept = _kept(leaves, self._donated.get(len(leaves), range(len(leaves))))
        number, self._count = self._count, self._count + 1
        result = self._step(*args, **kwargs)
        donated = self._donated.setdefault(len(leaves), set())
        donated.update(i for i, x in enumerate(leaves) if _is_deleted(x))
        outputs = state.outputs(result, call, leaves)
        paths = functools.partial(state.output_paths, self._step, result, call, leaves)
        with jax.transfer_guard("allow"):
            if self._on_host:
                sums = [list(map(_sum_on_host, outputs))]
            else:
                sums = _together(_scaled_sums, outputs)
            self._checks.add(_Call(number, call, tree, kept, sums, paths), self._lag)
        return result

    def check(self) -> None:
        """Waits for the steps that have not been checked, and raises if one has failed."""
        with jax.transfer_guard("allow"):
            self._checks.settle(0)


@dataclasses.dataclass
class _Call:
    number: int
    call: Any  # The arguments themselves, which may have changed since.
    tree: Any
    leaves: list[Any]
    sums: list[Any]
    paths: Callable[[], list[str]]

    def marks(self) -> set[tuple[int, str]]:
        """The position of each output that is not finite, and what it holds."""
        sums = (
            x for group in self.sums for x in (group if type(group) is list else group.tolist())
        )
        return {(i, str(x)) for i, x in enumerate(sums) if x}

    def inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if jax.tree.structure(self.call) == self.tree:
            return state.rebuilt(self.call, self.leaves)
        return jax.tree.unflatten(self.tree, self.leaves)


class _Checks:
    """The calls that are yet to be checked, and what their outputs hold on purpose."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self._step = step
        self._pending: collections.deque[_Call] = collections.deque()
        self._meant: set[tuple[int, str]] = set()
        self._times: collections.Counter[tuple[int, str]] = collections.Counter()
        self._listener = ThreadPoolExecutor(1)

    def add(self, call: _Call, lag: int) -> None:
        self._pending.append(call)
        self.settle(lag)
        if lag:
            self._listener.submit(self._announce, call)

    def settle(self, lag: int) -> None:
        while len(self._pending) > lag:
            call = self._pending.popleft()
            marks = call.marks()
            if (new := self._new(marks)) and (error := self._error(call)) is not None:
                self._pending.clear()  # These started from its outputs.
                raise error
            self._meant = marks
            self._times.update(new)

    def log_rest(self) -> None:
        try:
            self.settle(0)
        except GradientError as error:
            _log.error("%s", error)

    def _new(self, marks: set[tuple[int, str]]) -> set[tuple[int, str]]:
        return {mark for mark in marks - self._meant if self._times[mark] < _TRUSTED_AFTER}

    def _announce(self, call: _Call) -> None:
        """Runs in a thread, since no further call may come."""
        if self._new(call.marks()) and any(x is call for x in self._pending.copy()):
            message = "watch: an output of step %d is not finite. `check()` explains it."
            _log.warning(message, call.number)

    def _error(self, call: _Call) -> GradientError | None:
        args, kwargs = inputs = call.inputs()
        try:
            report = examined(self._step, (), False, "step", args, kwargs)
        except Exception as error:
            lost = [i for i, x in enumerate(call.leaves) if _is_deleted(x)]
            paths = map(Arguments(self._step, ((), ()), args, kwargs).path, lost)
            reason = f"it has donated {', '.join(paths)}, unlike earlier calls" if lost else error
            report = _unexplained(call, f"the step cannot be run again: {reason}")
        if report is None:
            report = _unexplained(call, "it is finite when the step runs again on the same inputs")
        return None if report.ok else GradientError(report, call.number, inputs)


def _unexplained(call: _Call, reason: str) -> GradientReport:
    paths = call.paths()
    bad = tuple(paths[i] for i, _ in sorted(call.marks()) if i < len(paths))
    hint = (
        "Pass all that the step reads as arguments: its state, its data and its random keys. Then "
        "call jaxdiff.explain on the loss, with the error's `inputs`."
    )
    cause = Cause("nonfinite_result", f"an output is not finite, but {reason}.", hint)
    return GradientReport([cause.finding(outputs=bad)])


def _is_deleted(x: Any) -> bool:
    return (type(x) is compat.ARRAY or isinstance(x, jax.Array)) and x.is_deleted()


def _kept(leaves: Sequence[Any], donated: Any) -> list[Any]:
    """The leaves, with copies of those that the step may donate or change."""
    kept = list(leaves)
    for i, x in enumerate(leaves):
        if isinstance(x, np.ndarray):
            kept[i] = x.copy()
        elif type(x) is jax.Ref:
            kept[i] = jax.new_ref(x[...])
    chosen = [i for i in donated if isinstance(kept[i], jax.Array) and not kept[i].is_deleted()]
    copies = _together(_copies, [kept[i] for i in chosen])
    for i, x in zip(chosen, (x for group in copies for x in group), strict=True):
        kept[i] = x
    return kept


def _sum_on_host(x: Any) -> float:
    """As `_scaled_sums`. NumPy reads a CPU's arrays in place, and three times as fast."""
    x = np.asarray(x)
    if x.dtype.itemsize >= 4 and math.isfinite(np.vdot(x, x).real):
        return 0.0
    bad = x[~np.isfinite(x)].astype(complex)
    with np.errstate(invalid="ignore"):
        return float(bad.real.sum() + bad.imag.sum())


def _together(fun: Callable[[Sequence[Any]], Any], arrays: Sequence[Any]) -> list[Any]:
    """One call for all the arrays, or one for each if they lie on different devices."""
    try:
        return [fun(arrays)] if arrays else []
    except ValueError:
        return [fun([x]) for x in arrays]


@jax.jit
def _copies(arrays: Sequence[Any]) -> list[Any]:
    return [x.copy() for x in arrays]


@jax.jit
def _scaled_sums(arrays: Sequence[Any]) -> jax.Array:
    """One pass over each array gives a number that is NaN, inf or -inf if an entry is."""

    def total(x: Any) -> jax.Array:
        parts = (x.real, x.imag) if jnp.iscomplexobj(x) else (x,)
        wide = (part if part.dtype.itemsize >= 4 else part.astype("float32") for part in parts)
        found = sum(jnp.sum(part * 2.0**-60) for part in wide)  # It cannot overflow.
        return jnp.where(jnp.isfinite(found), 0, found).astype("float32")

    return jnp.stack(list(map(total, arrays)))
