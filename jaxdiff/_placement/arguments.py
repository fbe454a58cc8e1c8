"""Faults in the arguments of one call."""

from collections.abc import Hashable, Iterator

import jax

from jaxdiff._core import compat
from jaxdiff._core.arguments import Arguments
from jaxdiff._core.report import Finding
from jaxdiff._placement.devices import Target
from jaxdiff._placement.findings import describe, finding
from jaxdiff._placement.hosts import describe_host_array, is_host_array

DELETED_HINT = (
    "A donated array is gone after the call that took it. Use that call's result, "
    "donate a copy (jnp.copy), or stop donating it."
)


def argument_findings(arguments: Arguments, target: Target) -> Iterator[Finding]:
    """Host arrays, deleted arrays and arrays in the wrong place."""
    sound = set()
    for index, leaf in enumerate(arguments.leaves):
        # JAX's own constants come bare, as among a pullback's residuals.
        value = None if compat.is_staged_array(leaf) else compat.untraced(leaf)
        if isinstance(value, jax.core.Tracer):
            continue
        if isinstance(value, jax.Array) and value.is_deleted():
            message = f"an array, {describe(value)}, is passed after it was donated or deleted."
            yield finding("deleted_buffer", message, DELETED_HINT, path=arguments.path(index))
        elif isinstance(value, jax.Array | jax.Ref | jax.ShapeDtypeStruct):
            if value.sharding in sound:
                continue
            if target.accepts(value.sharding):
                sound.add(value.sharding)
            else:
                yield target.misplaced(value, path=arguments.path(index))
        elif is_host_array(value):
            path = arguments.path(index)
            yield finding(
                "host_argument",
                f"{describe_host_array(value)}, is passed as an argument.",
                f"It would be copied on every call. Move it once: jaxdiff.to_device({path})",
                path=path,
            )


def donation_findings(
    arguments: Arguments, traced: jax.stages.Traced, *, by_address: bool
) -> Iterator[Finding]:
    """Arrays that one call donates and also passes a second time.

    `by_address` also finds different `Array` objects that share a buffer. It may wait for them.
    """
    donated = [info.donated for info in jax.tree.leaves(traced.args_info)]
    if not any(donated):
        return
    first: dict[Hashable, int] = {}
    for index, leaf in enumerate(arguments.leaves):
        if isinstance(leaf, jax.core.Tracer) or not isinstance(leaf, jax.Array):
            continue
        keys = [id(leaf), *(_addresses(leaf) if by_address else ())]
        earlier = min(first.setdefault(key, index) for key in keys)
        if earlier != index and (donated[earlier] or donated[index]):
            yield finding(
                "donated_twice",
                f"an array, {describe(leaf)}, is donated, but its buffer is passed both as "
                f"{arguments.path(earlier)} and as {arguments.path(index)}.",
                "Give each place its own buffer: pass jnp.copy of it in one of them.",
                path=arguments.path(index),
            )


def _addresses(array: jax.Array) -> list[Hashable]:
    if array.is_deleted() or array.size == 0:
        return []
    try:
        return [(s.device, s.data.unsafe_buffer_pointer()) for s in array.addressable_shards]
    except RuntimeError:  # Not every backend gives its addresses away.
        return []
