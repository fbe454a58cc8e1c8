"""Faults in a traced function: its constants, transfers and callbacks."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxdiff._jaxpr.report import Finding, at
from jaxdiff._jaxpr.rules import scopes_with_rules
from jaxdiff._jaxpr.source import locate
from jaxdiff._jaxpr.walk import Constant, Scope, constants
from jaxdiff._placement.arguments import DELETED_HINT
from jaxdiff._placement.devices import Target, is_host_memory, names
from jaxdiff._placement.findings import describe, finding
from jaxdiff._placement.hosts import describe_host_array, is_host_array
from jaxdiff._placement.provenance import users_arrays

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
    """The faults of `traced`. Calls `trace` for a second trace only if it has a host constant."""
    found: list[Finding] = []
    suspect = False
    for scope in scopes_with_rules(Scope.of_traced(traced)):
        for constant in constants(scope):
            suspect = suspect or _is_on_host(constant)
            found += _closure_findings(constant, target)
        for eqn in scope.jaxpr.eqns:
            found += _equation_findings(eqn, scope, target)
    if suspect and "host_constant" not in allow:
        found[:0] = _host_constant_findings(fun, trace)
    # A line in a loop, or in both a function and its derivative, is one fault.
    return list(dict.fromkeys(found))


def transfer_findings(
    destinations: Iterable[Any], avals: Iterable[Any], target: Target, place: Callable[[], Any]
) -> Iterator[Finding]:
    """The values that are sent to host memory or off the target."""
    for destination, aval in zip(destinations, avals, strict=False):
        destination = getattr(destination, "sharding", destination)  # It may come with a layout.
        if strays := target.strays(destination):
            where = f"{names(strays)}, but belongs on {names(target.devices)}"
        elif is_host_memory(destination):
            where = "host memory"
        else:
            continue
        yield finding(
            "transfer",
            f"an array, {describe(aval)}, is moved to {where}.",
            "Leave it on the device, or pass allow=['transfer'] if the move is meant.",
            **at(place()),
        )


def _is_on_host(constant: Constant) -> bool:
    value = constant.value
    return isinstance(value, np.ndarray) and value.size > 0 and is_host_array(value)


def _closure_findings(constant: Constant, target: Target) -> Iterator[Finding]:
    array = constant.value
    if isinstance(array, jax.core.Tracer) or not isinstance(array, jax.Array):
        return
    if array.is_deleted():
        message = f"an array, {describe(array)}, is used after it was donated or deleted."
        place = at(locate(constant.reader, constant.scope))
        yield finding("deleted_buffer", message, DELETED_HINT, **place)
    elif not target.accepts(array.sharding):
        yield target.misplaced(array, **at(locate(constant.reader, constant.scope)))


def _equation_findings(eqn: core.JaxprEqn, scope: Scope, target: Target) -> Iterator[Finding]:
    name = eqn.primitive.name
    if name in _CALLBACKS:
        kind, callback = _CALLBACKS[name]
        operands = " and ".join(describe(x.aval) for x in eqn.invars[:3])
        operands += " and more" * (len(eqn.invars) > 3)
        message = f"{callback} calls Python on the host{f', with {operands}' * bool(operands)}."
        yield finding(kind, message, _CALLBACK_HINTS[kind], **at(locate(eqn, scope)))
    elif name in _DESTINATIONS:
        places = eqn.params[_DESTINATIONS[name]]
        places = places if isinstance(places, tuple | list) else [places]
        avals = (x.aval for x in eqn.outvars)
        yield from transfer_findings(places, avals, target, lambda: locate(eqn, scope))


def _host_constant_findings(
    fun: Callable[..., Any], trace: Callable[[], jax.stages.Traced]
) -> Iterator[Finding]:
    def host_constants() -> list[Constant]:
        program = scopes_with_rules(Scope.of_traced(trace()))
        return [c for scope in program for c in constants(scope) if _is_on_host(c)]

    for array, location, name, _ in users_arrays(fun, host_constants):
        hint = (
            f"Move it once, outside the function: {name} = jaxdiff.to_device({name})"
            if name
            else "Build it with jax.numpy, or move it outside the function with jaxdiff.to_device."
        )
        message = f"{describe_host_array(array)}, is used in traced code."
        yield finding("host_constant", message, hint, **at(location))
