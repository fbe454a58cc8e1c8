"""The placement check of one call: its arguments first, then the traced function."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from jaxdiff import _compat
from jaxdiff._jaxpr.report import Finding, Report
from jaxdiff._placement.arguments import Arguments, argument_findings, donation_findings
from jaxdiff._placement.devices import DeviceOption, Target, validated
from jaxdiff._placement.findings import PlacementError, PlacementReport, allowed_kinds
from jaxdiff._placement.hosts import is_host_array
from jaxdiff._placement.program import program_findings, transfer_findings
from jaxdiff._placement.watch import is_watching


class Checker:
    """A `jax.jit` of a function, and the checks that its calls must pass."""

    def __init__(
        self,
        fun: Callable[..., Any],
        device: DeviceOption,
        allow: str | Iterable[str],
        options: dict[str, Any],
    ) -> None:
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
        found = list(argument_findings(arguments, target))
        with target.as_default():
            try:
                traced = self.jitted.trace(*args, **kwargs)
            except PlacementError as error:
                return self._filtered([*found, *error.report.findings])
            except TypeError:
                # JAX cannot take other libraries' arrays, so the report ends with the arguments.
                if any(map(is_host_array, arguments.leaves)) and not self._filtered(found).ok:
                    return self._filtered(found)
                raise
            found += donation_findings(arguments, traced)
            found += self._program_findings(traced, target, args, kwargs)
        return self._filtered(found)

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
        self._filtered(f for f in found if f.kind in ("deleted_buffer", "donated_twice")).throw()

    def _enforce(self, target: Target, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        arguments = self._arguments(args, kwargs)
        self._filtered(argument_findings(arguments, target)).throw()
        traced = self.jitted.trace(*args, **kwargs)
        self._filtered(donation_findings(arguments, traced)).throw()
        if self._passed.get(traced.jaxpr) != target:
            self._filtered(self._program_findings(traced, target, args, kwargs)).throw()
            self._passed[traced.jaxpr] = target

    def _program_findings(
        self, traced: jax.stages.Traced, target: Target, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> list[Finding]:
        trace = functools.partial(self.jitted.trace, *args, **kwargs)
        found = program_findings(self.fun, trace, traced, target, self.allow)
        if (shardings := self.options.get("out_shardings")) is not None:
            places = jax.tree.broadcast(shardings, traced.out_info, is_leaf=lambda x: x is None)
            tree: Any = jax.tree.structure(traced.out_info)
            results = jax.tree.leaves(traced.out_info)
            found += transfer_findings(tree.flatten_up_to(places), results, target, lambda: None)
        if not self._filtered(found).ok:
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
        return Arguments(self.fun, _compat.static_arguments(self.jitted), args, kwargs)

    def _filtered(self, found: Iterable[Finding]) -> Report:
        return PlacementReport(f for f in found if f.kind not in self.allow)


def check_placement(
    fun: Callable[..., Any],
    *,
    device: DeviceOption = None,
    allow: str | Iterable[str] = (),
    **jit_options: Any,
) -> Callable[..., Report]:
    """Returns a function that reports what `jaxdiff.jit` would reject, and its warnings.

    It only traces `fun`: nothing is compiled, run or donated.

    Args:
        fun: The function to check.
        device: Where arrays belong, as for `jaxdiff.jit`.
        allow: The finding kinds to leave out.
        **jit_options: Options of `jax.jit`, such as `static_argnums` and `donate_argnums`.

    Returns:
        A function that takes the arguments of `fun`, or `jax.ShapeDtypeStruct` in their place,
        and returns a `Report`.

    Example:
        >>> weights = np.ones(3)
        >>> report = jd.check_placement(lambda x: x * weights)(jnp.ones(3))
        >>> report.findings[0].message
        'a NumPy array, float64[3] (24 B), is used in traced code.'
    """
    checker = Checker(fun, device, allow, jit_options)

    @functools.wraps(fun, updated=())
    def check(*args: Any, **kwargs: Any) -> Report:
        return checker.report(args, kwargs)

    return check
