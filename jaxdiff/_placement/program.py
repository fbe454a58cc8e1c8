"""Faults in a traced function: its constants, transfers and callbacks."""

import dataclasses
import dis
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any

import jax

from jaxdiff._core import compat
from jaxdiff._core.compat import P
from jaxdiff._core.ir import Scope, Step
from jaxdiff._core.primitives import PRINTS
from jaxdiff._core.report import Finding, at
from jaxdiff._core.source import Location, calling_line, code_of, locate
from jaxdiff._placement.arguments import DELETED_HINT
from jaxdiff._placement.devices import Target, is_host_memory, names
from jaxdiff._placement.findings import describe, describe_size, finding
from jaxdiff._placement.hosts import describe_host_array
from jaxdiff._placement.owners import owner_of
from jaxdiff._placement.provenance import Verdict, acquittal, host_constants, investigate
from jaxdiff._placement.scopes import Constant, constants, scopes_of
from jaxdiff._placement.watch import Handover, Watch

# The most bytes that a package's own constant may have.
_SMALL = 128 * 1024

_STALE_HINT = (
    "It comes from an earlier trace, which JAX has cached. Call jax.clear_caches(), or define "
    "the function that uses it again."
)

_CALLBACK_HINTS = {
    "callback": "Write it with jax.numpy, or pass allow=['callback'] to accept the round trip.",
    "debug_callback": "Remove it when you have finished debugging.",
}

# Primitive: the parameter that says where its results go.
_DESTINATIONS = {
    P.device_put: "devices",
    P.jit: "out_shardings",
    P.sharding_constraint: "sharding",
    P.shard_map: "mesh",
}


def program_findings(
    new_watch: Callable[[], Watch],
    trace: Callable[[], jax.stages.Traced],
    traced: jax.stages.Traced,
    target: Target,
    allow: frozenset[str],
    *,
    warn: bool,
    watch: Watch | None = None,
) -> list[Finding]:
    """The faults of `traced`.

    Calls `trace` only if it has one, or has a host constant for which `watch`, the record of
    `traced` itself, does not vouch. Warnings are included if `warn` is true.
    """

    def kept(found: Iterable[Finding]) -> list[Finding]:
        return [f for f in found if f.kind not in allow and (warn or f.severity == "error")]

    def faults(program: list[Scope]) -> list[Finding]:
        return kept(f for scope in program for f in _scope_findings(scope, target))

    program, refused = scopes_of(traced)
    found = faults(program)
    suspects = [] if "host_constant" in allow else host_constants(program)
    if suspects and not found and watch and (verdict := acquittal(watch, program, suspects)):
        found = kept(_host_constant_findings(verdict))
    elif found or suspects:
        verdict = investigate(new_watch, lambda: scopes_of(trace())[0], suspects)
        # Only the watched trace has the lines of backward rules, but it is the first that runs.
        located = faults(verdict.program) if found else []
        confirmed = {f.message for f in located}
        cached = [_as_stale(f) for f in found if f.message not in confirmed]
        found = [*kept(_host_constant_findings(verdict)), *located, *cached]
    found += kept(_option_findings(traced, target))
    # A line in a loop, or in both a function and its derivative, is one fault.
    return list(dict.fromkeys([*found, *refused]))


def _as_stale(found: Finding) -> Finding:
    return dataclasses.replace(found, hint=_STALE_HINT)


def _place(step: Step | None, scope: Scope | None) -> dict[str, Any]:
    return at(locate(step, scope) or calling_line())


def _scope_findings(scope: Scope, target: Target) -> Iterator[Finding]:
    for constant in constants(scope):
        yield from _closure_findings(constant, target)
    # Once one callback has raised, the others of its branch never run.
    raising = {_package_of(step) for step in scope.program.steps if _only_raises(step)} - {None}
    for step in scope.program.steps:
        if raising and (package := _package_of(step)) in raising:
            message = f"{package} calls Python on the host if it has an error to raise."
            hint = "It costs a test of the condition, and needs no change."
            yield Finding("callback", "warning", message, hint, **_place(step, scope))
        else:
            yield from _step_findings(step, scope, target)


def _callback_code(step: Step) -> CodeType | None:
    is_callback = step.record.calls_host and step.primitive not in PRINTS
    fun = compat.callback_function(step.eqn) if is_callback else None
    return None if fun is None else code_of(fun)


def _package_of(step: Step) -> str | None:
    """The package that wrote the function of a callback."""
    code = _callback_code(step)
    return owner if code and isinstance(owner := owner_of(code), str) else None


def _only_raises(step: Step) -> bool:
    """Whether a step is a callback whose function has no way to return."""
    code = _callback_code(step)
    return code is not None and not any("RETURN" in x.opname for x in dis.get_instructions(code))


def _option_findings(traced: jax.stages.Traced, target: Target) -> Iterator[Finding]:
    jaxpr, _ = compat.open_jaxpr(traced.jaxpr)
    inputs, outputs = compat.traced_shardings(traced)
    yield from _transfers(_off_target(inputs, target), jaxpr.invars, target, None, None)
    yield from _transfers(outputs, jaxpr.outvars, target, None, None)


def _off_target(in_shardings: Iterable[Any], target: Target) -> list[Any]:
    """`in_shardings` can move an array to another device, but never into host memory."""
    return [sharding if target.strays(sharding) else None for sharding in in_shardings]


def _transfers(
    destinations: Iterable[Any],
    values: Iterable[Any],
    target: Target,
    step: Step | None,
    scope: Scope | None,
) -> Iterator[Finding]:
    """The values that are sent to host memory or off the target."""
    for destination, value in zip(destinations, values, strict=False):
        destination = getattr(destination, "sharding", destination)  # It may come with a layout.
        if strays := target.strays(destination):
            where = f"{names(strays)}, but belongs on {names(target.devices)}"
        elif is_host_memory(destination):
            where = "host memory"
        else:
            continue
        yield finding(
            "transfer",
            f"an array, {describe(value.aval)}, is moved to {where}.",
            "Leave it on the device, or pass allow=['transfer'] if the move is meant.",
            **_place(step, scope),
        )


def _closure_findings(constant: Constant, target: Target) -> Iterator[Finding]:
    array = constant.value
    if isinstance(array, jax.core.Tracer) or not isinstance(array, jax.Array | jax.Ref):
        return
    if isinstance(array, jax.Array) and array.is_deleted():
        message = f"an array, {describe(array)}, is used after it was donated or deleted."
        place = _place(constant.reader, constant.scope)
        yield finding("deleted_buffer", message, DELETED_HINT, **place)
    elif not target.accepts(array.sharding):
        yield target.misplaced(array, **_place(constant.reader, constant.scope))


def _step_findings(step: Step, scope: Scope, target: Target) -> Iterator[Finding]:
    if callback := step.record.calls_host:
        kind = "debug_callback" if step.primitive in PRINTS else "callback"
        operands = " and ".join(describe(x.aval) for x in step.operands[:3])
        operands += " and more" * (len(step.operands) > 3)
        message = f"{callback} calls Python on the host{f', with {operands}' * bool(operands)}."
        yield finding(kind, message, _CALLBACK_HINTS[kind], **_place(step, scope))
    elif step.primitive in _DESTINATIONS:
        places = step.params[_DESTINATIONS[step.primitive]]
        places = places if isinstance(places, tuple | list) else [places]
        yield from _transfers(places, step.results, target, step, scope)
    if step.primitive is P.jit:
        places = _off_target(step.params["in_shardings"], target)
        yield from _transfers(places, step.operands, target, step, scope)
    if _runs_on_host(step) and not _runs_on_host(scope.caller):
        yield finding(
            "transfer",
            "compute_on moves a computation, and its operands, to the host.",
            "Compute it on the device, or pass allow=['transfer'] if the move is meant.",
            **_place(step, scope),
        )


def _runs_on_host(step: Step | None) -> bool:
    return step is not None and compat.compute_type(step.eqn) == "device_host"


def _host_constant_findings(verdict: Verdict) -> Iterator[Finding]:
    for array, location, name, route, *_ in verdict.handovers:
        hint = (
            f"Move it once, outside the function: {name} = jaxdiff.to_device({name})"
            if name
            else "Build it with jax.numpy, or move it outside the function with jaxdiff.to_device."
        )
        message = f"{describe_host_array(array)}, is used in traced code."
        yield finding("host_constant", message, f"{route} {hint}".lstrip(), **at(location))
    for array, reader, scope in verdict.stale:
        message = f"{describe_host_array(array)}, is still used in traced code."
        yield finding("host_constant", message, _STALE_HINT, **_place(reader, scope))
    yield from _package_findings(verdict.packaged)


def _package_findings(handovers: list[Handover]) -> Iterator[Finding]:
    """An error for each large array of a package's, and one warning a line for the small ones."""
    small: dict[tuple[str | None, Location | None], dict[int, int]] = defaultdict(dict)
    for h in handovers:
        size = math.prod(h.array.shape) * getattr(h.array.dtype, "itemsize", 8)
        if size <= _SMALL:
            small[h.package, h.location][id(h.array)] = size
            continue
        message = f"{describe_host_array(h.array)}, is built into the program by {h.package}."
        hint = f"{h.route} Pass allow=['host_constant'] if the package offers no way around it."
        yield finding("host_constant", message, hint.lstrip(), **at(h.location))
    for (package, location), sizes in small.items():
        arrays = f"{len(sizes)} small host array{'s' * (len(sizes) > 1)}"
        total = describe_size(sum(sizes.values()))
        message = f"{package} builds {arrays} of its own ({total}) into the program."
        hint = "Constants are copied to the device once, and these need no change."
        yield Finding("host_constant", "warning", message, hint, **at(location))
