"""What gathers and scatters need on a mesh with explicit axes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


def spec_of(x: jax.Array) -> tuple[Any, ...]:
    """For each axis of `x`, the explicit mesh axes that split it, or None."""
    spec = tuple(jax.typeof(x).sharding.spec)
    return spec + (None,) * (x.ndim - len(spec))


def with_result_spec(
    fun: Callable[..., jax.Array], spec: Sequence[Any], *args: jax.Array
) -> jax.Array:
    """Returns `fun(*args)`, split as `spec` says: JAX infers no sharding for data-led movement."""
    meshes = [jax.typeof(x).sharding.mesh for x in args if any(spec_of(x))]
    if not meshes:
        return fun(*args)
    used: set[str] = set()
    entries = []
    for entry in spec:  # A mesh axis can split only one axis of the result.
        names = set(entry) if isinstance(entry, tuple) else {entry} - {None}
        entries.append(None if names & used else entry)
        used |= names
    sharding = NamedSharding(meshes[0], PartitionSpec(*entries))
    with jax.sharding.use_abstract_mesh(meshes[0]):
        return jax.sharding.auto_axes(fun, axes=meshes[0].explicit_axes, out_sharding=sharding)(
            *args
        )
