"""The public `watch`: a cheap test after each step, and `explain` after the first that fails it."""

import atexit
import collections
import dataclasses
import functools
import logging
import types
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdiff._core import compat
from jaxdiff._explain import codes, state
from jaxdiff._explain.api import examined
from jaxdiff._explain.findings import Cause, GradientError, GradientReport

_log = logging.getLogger("jaxdiff")
# An output that has held a NaN on purpose so often, between clean steps, is trusted with one.
_TRUSTED_AFTER = 3


def watch(step: Callable[..., Any], *, lag: int | None = None) -> "Watched":
    """Returns `step`, which now raises at the first call whose outputs hold a new NaN or infinity.

    The `GradientError` has the `report` of `explain` on that whole step, the step's number, and
    its `inputs` as they were, even if they were donated. The outputs are what `step` returns, and
    what it writes to the pytrees, refs and NNX models among its arguments. If the fault came in
    with the data, a finding's `path` names the argument. Around a `scan` of several steps, its
    `iteration` says which one failed.

    A NaN or an infinity that is only passed on or filled in, such as a best loss so far or a masked
    logit, is no fault, and a `-inf` may also be shifted or scaled. An output that holds a NaN on
    purpose hides a real one while it does so, and for good once it has been cleared three times.
    In `shard_map` and `pmap`, only the call is named, and any `-inf` is taken for a mask.

    To examine a step that is not a plain `jax.jit`, `watch` runs it again on copies of its
    arguments, up to twice, so its side effects repeat. If it reads a global or an iterator, the
    fault may not come again, and the error then names only the outputs.

    A `jax.jit` runs without donating, and any other step has the arrays that it donates copied
    first. Each step of `lag` keeps one more state in memory.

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


class _Mark(NamedTuple):
    """One kind of value that is not finite, in one output."""

    structure: Any
    position: int
    code: int


@dataclasses.dataclass
class _Call:
    number: int
    call: Any  # The arguments themselves, which may have changed since.
    tree: Any
    leaves: list[Any]  # As they were.
    result: Any
    outputs: list[Any]
    codes: list[Any]
    paths: Callable[[], list[str]]

    def marks(self) -> set[_Mark]:
        found = (x for group in self.codes for x in np.asarray(group).tolist())
        bad = [(i, bit) for i, code in enumerate(found) if code for bit in codes.BITS if code & bit]
        structure = jax.tree.structure(self.result) if bad else None
        return {_Mark(structure, *pair) for pair in bad}

    def inputs(self, leaves: list[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if jax.tree.structure(self.call) == self.tree:
            return state.rebuilt(self.call, leaves)
        return jax.tree.unflatten(self.tree, leaves)

    def has_only_handed_on(self, positions: set[int]) -> bool:
        """Whether each of these outputs occurs as often among the inputs as among them."""
        bad, given = (
            [self.outputs[i] for i in positions],
            list(filter(state.is_readable, self.leaves)),
        )
        return all(map(state.is_readable, bad)) and all(
            sum(state.equal(x, y) for x in given) == sum(state.equal(x, y) for x in bad)
            for y in bad
        )


class Watched:
    """A step that is being watched."""

    def __init__(self, step: Callable[..., Any], lag: int | None) -> None:
        functools.update_wrapper(self, step, updated=())
        self._step, self._given_lag, self._count = compat.not_donating(step), lag, 0
        self._keeper = state.Keeper()
        self._pending: collections.deque[_Call] = collections.deque()
        self._meant: set[_Mark] = set()
        self._times: collections.Counter[_Mark] = collections.Counter()
        self._listener = ThreadPoolExecutor(1)
        _watched.add(self)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    @functools.cached_property
    def _lag(self) -> int:
        """A decorator must not start JAX's backends, so this waits for the first call."""
        return int(jax.default_backend() != "cpu") if self._given_lag is None else self._given_lag

    @functools.cached_property
    def _test(self) -> Callable[..., list[Any]]:
        is_local = jax.default_backend() == "cpu" and jax.process_count() == 1
        return codes.on_host if is_local and not self._lag else codes.on_device

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if compat.is_transforming():
            raise TypeError(
                "watch needs values, but was called in code that is being traced. Put it outside "
                "jit and scan: jaxdiff.watch(jax.jit(steps)). The report then gives the iteration."
            )
        call = args, kwargs
        leaves, tree = jax.tree.flatten(call)
        kept, number = self._keeper.keep(leaves), self._count
        self._count += 1
        result = self._step(*args, **kwargs)
        self._keeper.learn(leaves)
        outputs = state.outputs(result, call, leaves)
        paths = functools.partial(state.output_paths, self._step, result, call, leaves)
        with jax.transfer_guard("allow"):
            done = _Call(number, call, tree, kept, result, outputs, self._test(outputs), paths)
            self._pending.append(done)
            self._settle(self._lag)
        if self._lag:
            self._listener.submit(self._announce, done)
        return result

    def check(self) -> None:
        """Waits for the steps that have not been checked, and raises if one has failed."""
        with jax.transfer_guard("allow"):
            self._settle(0)

    def _settle(self, lag: int) -> None:
        while len(self._pending) > lag:
            call = self._pending.popleft()
            marks = call.marks()
            if (new := self._new(marks)) and (report := self._report(call, new)) is not None:
                self._pending.clear()  # These started from its outputs.
                raise GradientError(report, call.number, call.inputs(call.leaves))
            self._meant = marks
            self._times.update(new)

    def _new(self, marks: set[_Mark]) -> set[_Mark]:
        return {mark for mark in marks - self._meant if self._times[mark] < _TRUSTED_AFTER}

    def _announce(self, call: _Call) -> None:
        """Runs in a thread, since no further call may come."""
        if self._new(call.marks()) and any(x is call for x in self._pending.copy()):
            message = "watch: an output of step %d is not finite. If that is a fault, %s raises."
            _log.warning(message, call.number, "the next call or `check()`")

    def _report(self, call: _Call, marks: set[_Mark]) -> GradientReport | None:
        """`None` if the marks are no fault."""
        positions = {mark.position for mark in marks}
        if call.has_only_handed_on({mark.position for mark in call.marks()}):
            return None
        paths = tuple(path for i, path in enumerate(call.paths()) if i in positions)
        try:
            if isinstance(self._step, jax.stages.Compiled):
                raise TypeError("it is compiled already; watch the jitted function")
            inputs = call.inputs(state.Keeper().keep(call.leaves))
            report, bad = examined(self._step, (), False, "step", *inputs)
            if not report.ok or bad.issuperset(paths):
                return None if report.ok else report
            reason = "it is finite when the step runs again on the same inputs"
        except Exception as error:
            reason = f"the step cannot be run again ({error})"
        hint = (
            "Pass all that the step reads as arrays: its state, its data and its random keys. Or "
            "call jaxdiff.explain on the loss, with the error's `inputs`."
        )
        cause = Cause("nonfinite_result", f"an output is not finite, but {reason}.", hint)
        return GradientReport([cause.finding(outputs=paths)])


_watched: weakref.WeakSet[Watched] = weakref.WeakSet()


@atexit.register
def _report_the_rest() -> None:
    for step in list(_watched):
        try:
            step.check()
        except GradientError as error:
            _log.error("%s", error)
