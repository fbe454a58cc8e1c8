"""The placement check of one call: its arguments first, then the traced function."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from jaxdiff._core import compat
from jaxdiff._core.arguments import Arguments
from jaxdiff._core.report import Finding, Report
from jaxdiff._placement.arguments import argument_findings, donation_findings
from jaxdiff._placement.devices import DeviceOption, Target, mesh_findings, validated
from jaxdiff._placement.findings import PlacementError, PlacementReport, allowed_kinds
from jaxdiff._placement.hosts import is_host_array
from jaxdiff._placement.owners import claim_caller
from jaxdiff._placement.program import program_findings
from jaxdiff._placement.watch import Watch, is_watching


class Checker:
    """A `jax.jit` of a function, and the checks that its calls must pass."""

    def __init__(
        self,
        fun: Callable[..., Any],
        device: DeviceOption,
        allow: str | Iterable[str],
        options: dict[str, Any],
    ) -> None:
        claim_caller()
        self.fun = fun
        self.device = validated(device)
        self.allow = allowed_kinds(allow)
        self.options = options
        self.jitted: Any = jax.jit(fun, **options)
        self._passed: weakref.WeakKeyDictionary[Any, Target] = weakref.WeakKeyDictionary()

    def report(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Report:
        """Everything that is wrong with a call, as far as it can be traced."""
        try:
            target = self._target()
        except PlacementError as error:
            return error.report
        arguments = self._arguments(args, kwargs)
        found = self._kept([*argument_findings(arguments, target), *mesh_findings(target)])
        with target.as_default():
            try:
                traced = self.jitted.trace(*args, **kwargs)
            except PlacementError as error:
                # An inner `jaxdiff.jit` refuses the call, whatever this one allows.
                return PlacementReport([*found, *error.report.findings])
            except TypeError:
                # JAX cannot take other libraries' arrays, so the report ends with the arguments.
                if found and any(map(is_host_array, arguments.leaves)):
                    return PlacementReport(found)
                raise
            found += self._kept(donation_findings(arguments, traced, by_address=True))
            found += self._program_findings(traced, target, args, kwargs, warn=True)
        return PlacementReport(found)

    def guard(
        self, proceed: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Raises `PlacementError`, or returns `proceed(*args, **kwargs)` run on the target."""
        target = self._target()
        with target.as_default():
            # A watched trace repeats one that has already passed this check.
            if not is_watching():
                self._enforce(target, args, kwargs)
            return proceed(*args, **kwargs)

    def explain_failure(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Raises `PlacementError` if a buffer is why the runtime refused a call."""
        found = self.report(args, kwargs).findings
        PlacementReport(f for f in found if f.kind in ("deleted_buffer", "donated_twice")).throw()

    def _enforce(self, target: Target, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        arguments = self._arguments(args, kwargs)
        self._throw([*argument_findings(arguments, target), *mesh_findings(target)])
        trace = functools.partial(self.jitted.trace, *args, **kwargs)
        watch = self._watch(args, kwargs) if self._is_worth_watching() else None
        traced = trace() if watch is None else watch.run(trace, None)
        # Addresses are left to `explain_failure`: the runtime knows best which buffers clash.
        self._throw(donation_findings(arguments, traced, by_address=False))
        if self._passed.get(traced.jaxpr) != target:
            found = self._program_findings(traced, target, args, kwargs, warn=False, watch=watch)
            PlacementReport(found).throw()
            self._passed[traced.jaxpr] = target

    def _is_worth_watching(self) -> bool:
        """Whether to watch the trace that will run, which saves a second if it has constants."""
        # Under a transformation every call comes here, and nearly all find their trace cached.
        is_repeat = bool(self._passed) and compat.is_transforming()
        return not is_repeat and "host_constant" not in self.allow and sys.getprofile() is None

    def _watch(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Watch:
        positions, names = compat.static_arguments(self.jitted)
        static = [args[i] for i in positions if -len(args) <= i < len(args)]
        return Watch(self.fun, [*static, *(kwargs.get(name) for name in names)])

    def _program_findings(
        self,
        traced: jax.stages.Traced,
        target: Target,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        **options: Any,
    ) -> list[Finding]:
        trace = functools.partial(self.jitted.trace, *args, **kwargs)
        new_watch = functools.partial(self._watch, args, kwargs)
        found = program_findings(new_watch, trace, traced, target, self.allow, **options)
        if not Report(found).ok:
            # The cached trace holds the faulty array, and would outlive the user's fix.
            self.jitted.clear_cache()
        return found

    def _target(self) -> Target:
        try:
            return Target.of(self.device)
        except PlacementError:
            if "missing_device" in self.allow:
                return Target.of(None)
            raise

    def _arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
        return Arguments(self.fun, compat.static_arguments(self.jitted), args, kwargs)

    def _kept(self, found: Iterable[Finding]) -> list[Finding]:
        return [f for f in found if f.kind not in self.allow]

    def _throw(self, found: Iterable[Finding]) -> None:
        PlacementReport(self._kept(found)).throw()
