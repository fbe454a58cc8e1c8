"""What ops need on a mesh with explicit or manual axes."""

import math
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
    union = frozenset().union(*map(varying_axes, arrays))
    return [_varying(union, x) for x in arrays]


def vary_over(axes: frozenset[str], tree: Any) -> Any:
    """In `shard_map`, types every array of `tree` as varying over `axes`, as a loop needs."""
    if not axes:
        return tree
    return jax.tree.map(lambda x: _varying(axes, x) if isinstance(x, jax.Array) else x, tree)


def _varying(axes: frozenset[str], x: jax.Array) -> jax.Array:
    missing = axes - varying_axes(x)
    return jax.lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x


def manual_axes() -> tuple[str, ...]:
    """The axes of the `shard_map` that is running, if any."""
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)


def placed(x: jax.Array, spec: PartitionSpec, mesh: Any = None) -> jax.Array:
    """Splits `x` as `spec` says, on axes of either kind. With no mesh it does nothing."""
    mesh = jax.typeof(x).sharding.mesh if mesh is None else mesh

    def along(axes: Sequence[str]) -> NamedSharding:
        entries = (entry if isinstance(entry, tuple) else (entry,) for entry in spec)
        kept = (tuple(name for name in entry if name in axes) or None for entry in entries)
        return NamedSharding(mesh, PartitionSpec(*kept))

    if mesh.explicit_axes:
        x = jax.sharding.reshard(x, along(mesh.explicit_axes))
    if mesh.auto_axes and not mesh.manual_axes:
        x = jax.lax.with_sharding_constraint(x, along(mesh.auto_axes))
    return x


def placed_like(x: jax.Array, like: jax.Array) -> jax.Array:
    """Splits `x` as `like` is, which has its shape and dtype."""
    sharding = jax.typeof(like).sharding
    if spec_of(x) != spec_of(like):
        x = jax.sharding.reshard(x, sharding)
    return tied(x, like)


def tied(x: jax.Array, like: jax.Array) -> jax.Array:
    """Returns `x`. On automatic axes, it and its cotangent get split as `like` is.

    The compiler splits the operands of a select alike, and only later finds this one idle.
    """
    if not may_be_split(like):
        return x
    # `| True`, or two branches of zeros, would be folded too early.
    always = (like == like).astype("uint8") >= 0
    return jax.lax.select(always, x, jax.lax.full_like(x, 1))


def may_be_split(x: jax.Array) -> bool:
    """Whether automatic mesh axes might split `x`. Its type does not say."""
    return _automatic_size(x) > 1


def even_blocks(x: jax.Array, axis: int) -> int:
    """A number of equal blocks along `axis`, each of which automatic axes leave whole."""
    length = x.shape[axis]
    return 1 if jax.export.is_symbolic_dim(length) else math.gcd(length or 1, _automatic_size(x))


def whole_along_last(x: jax.Array) -> jax.Array:
    """Keeps automatic axes from splitting the last axis of `x`, and leaves them the others."""
    mesh = jax.typeof(x).sharding.mesh
    if not may_be_split(x) or mesh.manual_axes:
        return x
    spec = PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * (x.ndim - 1), None)
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))


def _automatic_size(x: jax.Array) -> int:
    mesh = jax.typeof(x).sharding.mesh
    return math.prod(mesh.shape[name] for name in mesh.auto_axes)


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
