"""Faults in a traced function: its constants, transfers and callbacks."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
from jax.extend import core

from jaxdiff._core import compat
from jaxdiff._core.report import Finding, at
from jaxdiff._core.rules import scopes_with_rules
from jaxdiff._core.source import calling_line, locate
from jaxdiff._core.walk import Constant, Scope, constants
from jaxdiff._placement.arguments import DELETED_HINT
from jaxdiff._placement.devices import Target, is_host_memory, names
from jaxdiff._placement.findings import PlacementError, describe, finding
from jaxdiff._placement.hosts import describe_host_array
from jaxdiff._placement.provenance import Verdict, host_constants, investigate

_STALE_HINT = (
    "It comes from an earlier trace, which JAX has cached. Call jax.clear_caches(), or define "
    "the function that uses it again."
)

# Primitive: the kind of finding, and the function that users know it by.
_CALLBACKS = {
    "pure_callback": ("callback", "jax.pure_callback"),
    "io_callback": ("callback", "io_callback"),
    "buffer_callback": ("callback", "buffer_callback"),
    "debug_callback": ("debug_callback", "jax.debug.callback"),
    "debug_print": ("debug_callback", "jax.debug.print"),
}
_CALLBACK_HINTS = {
    "callback": "Write it with jax.numpy, or pass allow=['callback'] to accept the round trip.",
    "debug_callback": "Remove it when you have finished debugging.",
}

# Primitive: the parameter that says where its results go.
_DESTINATIONS = {
    "device_put": "devices",
    "jit": "out_shardings",
    "sharding_constraint": "sharding",
    "shard_map": "mesh",
}


def program_findings(
    fun: Callable[..., Any],
    trace: Callable[[], jax.stages.Traced],
    traced: jax.stages.Traced,
    target: Target,
    allow: frozenset[str],
) -> list[Finding]:
    """The faults of `traced`. Calls `trace` only if it has one, or has a host constant."""

    def faults(program: list[Scope]) -> list[Finding]:
        return [
            f for scope in program for f in _scope_findings(scope, target) if f.kind not in allow
        ]

    program, refused = _program(traced)
    found = faults(program)
    suspects = [] if "host_constant" in allow else host_constants(program)
    if found or suspects:
        verdict = investigate(fun, lambda: _program(trace())[0], suspects)
        # Only the watched trace has the lines of backward rules, but it is the first that runs.
        located = faults(verdict.program) if found else []
        confirmed = {f.message for f in located}
        cached = [_as_stale(f) for f in found if f.message not in confirmed]
        found = [*_host_constant_findings(verdict), *located, *cached]
    found += [f for f in _option_findings(traced, target) if f.kind not in allow]
    # A line in a loop, or in both a function and its derivative, is one fault.
    return list(dict.fromkeys([*found, *refused]))


def _program(traced: jax.stages.Traced) -> tuple[list[Scope], tuple[Finding, ...]]:
    """The scopes of a function and its rules, and what a `jaxdiff.jit` in a rule has refused."""
    program = []
    try:
        for scope in scopes_with_rules(Scope.of_traced(traced)):
            program.append(scope)
    except PlacementError as error:
        return program, error.report.findings
    return program, ()


def _as_stale(found: Finding) -> Finding:
    return dataclasses.replace(found, hint=_STALE_HINT)


def _place(eqn: core.JaxprEqn | None, scope: Scope | None) -> dict[str, Any]:
    return at(locate(eqn, scope) or calling_line())


def _scope_findings(scope: Scope, target: Target) -> Iterator[Finding]:
    for constant in constants(scope):
        yield from _closure_findings(constant, target)
    for eqn in scope.jaxpr.eqns:
        yield from _equation_findings(eqn, scope, target)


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
    eqn: core.JaxprEqn | None,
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
            **_place(eqn, scope),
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


def _equation_findings(eqn: core.JaxprEqn, scope: Scope, target: Target) -> Iterator[Finding]:
    name = eqn.primitive.name
    if name in _CALLBACKS:
        kind, callback = _CALLBACKS[name]
        operands = " and ".join(describe(x.aval) for x in eqn.invars[:3])
        operands += " and more" * (len(eqn.invars) > 3)
        message = f"{callback} calls Python on the host{f', with {operands}' * bool(operands)}."
        yield finding(kind, message, _CALLBACK_HINTS[kind], **_place(eqn, scope))
    elif name in _DESTINATIONS:
        places = eqn.params[_DESTINATIONS[name]]
        places = places if isinstance(places, tuple | list) else [places]
        yield from _transfers(places, eqn.outvars, target, eqn, scope)
    if name == "jit":
        places = _off_target(eqn.params["in_shardings"], target)
        yield from _transfers(places, eqn.invars, target, eqn, scope)
    if _runs_on_host(eqn) and not _runs_on_host(scope.caller):
        yield finding(
            "transfer",
            "compute_on moves a computation, and its operands, to the host.",
            "Compute it on the device, or pass allow=['transfer'] if the move is meant.",
            **_place(eqn, scope),
        )


def _runs_on_host(eqn: core.JaxprEqn | None) -> bool:
    return eqn is not None and compat.compute_type(eqn) == "device_host"


def _host_constant_findings(verdict: Verdict) -> Iterator[Finding]:
    for array, location, name, route, _ in verdict.handovers:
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
