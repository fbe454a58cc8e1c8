"""What ops need on a mesh with explicit or manual axes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


def spec_of(x: jax.Array) -> tuple[Any, ...]:
    """For each axis of `x`, the explicit mesh axes that split it, or None."""
    spec = tuple(jax.typeof(x).sharding.spec)
    return spec + (None,) * (x.ndim - len(spec))


def split_alike(*arrays: jax.Array) -> Sequence[jax.Array]:
    """Splits scalars and arrays of one rank alike, as a select requires. The first one leads."""
    mesh = _explicit_mesh(arrays)
    if mesh is None:
        return arrays
    choices = zip(*(spec_of(x) for x in arrays if x.ndim), strict=True)
    spec = _without_repeats([next(filter(None, entries), None) for entries in choices])

    def split(x: jax.Array) -> jax.Array:
        own = tuple(None if n == 1 else entry for n, entry in zip(x.shape, spec, strict=False))
        if own == spec_of(x):
            return x
        return jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec(*own)))

    return [split(x) for x in arrays]


def broadcast_like(x: Any, aval: Any, dims: Sequence[int]) -> jax.Array:
    """Broadcasts `x`, whose axes lie along `dims`, to the shape and the sharding of `aval`."""
    x = jax.lax.broadcast_in_dim(x, aval.shape, dims)
    is_alike = spec_of(x) == tuple(aval.sharding.spec) or not aval.sharding.mesh.explicit_axes
    return x if is_alike else jax.sharding.reshard(x, aval.sharding)


def varying_axes(x: jax.Array) -> frozenset[str]:
    """The axes of a `shard_map` over which `x` may differ."""
    return jax.typeof(x).manual_axis_type.varying


def vary_alike(*arrays: jax.Array) -> list[jax.Array]:
    """In `shard_map`, types each array as varying wherever one does. It compiles to nothing.

    A rule's cotangents vary with all its operands, and must have the types of those operands.
    """
    owned = list(map(varying_axes, arrays))
    union = frozenset().union(*owned)
    return [
        x if own == union else jax.lax.pcast(x, tuple(sorted(union - own)), to="varying")
        for x, own in zip(arrays, owned, strict=True)
    ]


def with_result_spec(
    fun: Callable[..., jax.Array], spec: Sequence[Any], *args: jax.Array
) -> jax.Array:
    """Returns `fun(*args)`, split as `spec` says: JAX infers no sharding for data-led movement."""
    mesh = _explicit_mesh(args)
    if mesh is None:
        return fun(*args)
    sharding = NamedSharding(mesh, PartitionSpec(*_without_repeats(spec)))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(fun, axes=mesh.explicit_axes, out_sharding=sharding)(*args)


def _explicit_mesh(arrays: Sequence[jax.Array]) -> Any:
    return next((jax.typeof(x).sharding.mesh for x in arrays if any(spec_of(x))), None)


def _without_repeats(spec: Sequence[Any]) -> list[Any]:
    """A mesh axis can split only one axis of an array."""
    used: set[str] = set()
    entries = []
    for entry in spec:
        names = set(entry) if isinstance(entry, tuple) else {entry} - {None}
        entries.append(None if names & used else entry)
        used |= names
    return entries
