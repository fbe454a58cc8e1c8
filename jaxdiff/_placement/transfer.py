"""Moving the arrays of a pytree to a device."""

from typing import Any

import jax
import numpy as np

from jaxdiff._placement.devices import (
    DeviceOption,
    Target,
    default_device,
    first_local,
    is_host_memory,
    validated,
)
from jaxdiff._placement.hosts import describe_host_array, is_array_like


def to_device(tree: Any, device: DeviceOption = None) -> Any:
    """Puts every array of a pytree on a device, and leaves its other leaves as they are.

    Host arrays are copied, so writing to one later does not change the result. With x64 off,
    64-bit types narrow as everywhere in JAX. Floats are rounded, but a value beyond the range of
    the narrower type is an error.

    Args:
        tree: A pytree. Its JAX arrays, NumPy arrays and scalars, and other libraries' host
            arrays are moved. Python scalars, strings and the like are not.
        device: A device; a sequence of devices, each of which gets a whole copy; a sharding; or a
            platform name. With a platform name, or `None` for the default backend, arrays that
            are already there stay as they are, sharded ones included.

    Returns:
        A pytree of the same structure.

    Raises:
        OverflowError: A value does not fit the dtype that JAX would give it.
        TypeError: A leaf is a masked array, has a dtype that JAX does not have, or cannot be
            converted to NumPy.
        PlacementError: JAX has no device of that platform.

    Examples:
        >>> jd.to_device({"name": "bias", "value": np.zeros(2)})
        {'name': 'bias', 'value': Array([0., 0.], dtype=float32)}
    """
    device = validated(device)
    target = Target.of(device) if device is None or isinstance(device, str) else None

    def move(path: Any, leaf: Any) -> Any:
        if is_array_like(leaf):
            if isinstance(leaf, str | bytes) or getattr(leaf, "dtype", None) is jax.dtypes.float0:
                return leaf
            leaf = _narrowed(leaf, f"tree{jax.tree_util.keystr(path)}")
        elif not isinstance(leaf, jax.Array):
            return leaf
        try:
            return _put(leaf, destination, target)
        except (RuntimeError, ValueError) as error:
            error.add_note(f"to_device was moving tree{jax.tree_util.keystr(path)}.")
            raise

    destination = _destination(device)
    return jax.tree.map_with_path(move, tree)


def _destination(device: DeviceOption) -> Any:
    """What to give `jax.device_put`. `None` leaves an array free to follow committed ones."""
    if isinstance(device, str):
        home = first_local(Target.of(device).devices)
        return None if home == default_device() else home
    if not isinstance(device, tuple):
        return device
    if len(device) == 1:
        return device[0]
    return jax.NamedSharding(jax.sharding.Mesh(np.array(device), ("devices",)), jax.P())


def _put(array: Any, destination: Any, target: Target | None) -> jax.Array:
    if isinstance(array, jax.core.Tracer):
        return array if destination is None else jax.device_put(array, destination)
    if isinstance(array, jax.Array):
        sharding = array.sharding
        if target is not None and target.strays(sharding):
            destination = first_local(target.devices)
        elif target is not None:
            if not is_host_memory(sharding):
                return array
            destination = sharding.with_memory_kind("device")
        if isinstance(destination, jax.Device) and is_host_memory(sharding):
            # Given only a device, `device_put` would keep the kind of memory.
            array = jax.device_put(array, sharding.with_memory_kind("device"))
    return jax.device_put(array, destination)


def _narrowed(leaf: Any, name: str) -> np.ndarray:
    """A private copy of a host array in the dtype that JAX gives it, if its values survive."""
    if isinstance(leaf, np.ma.MaskedArray):
        raise TypeError(
            f"to_device: {name} is a masked array, whose mask JAX would drop. Move "
            "`a.filled(0)` and `~np.ma.getmaskarray(a)`, and use them with jaxdiff.masked."
        )
    try:
        array = np.asarray(leaf)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"to_device: {name} is {describe_host_array(leaf)}, that NumPy cannot read. Convert "
            f"it to a NumPy array first. Its library says: {error}"
        ) from error
    dtype = array.dtype.newbyteorder("=") if not array.dtype.isnative else array.dtype
    numeric = jax.dtypes.issubdtype(dtype, np.number) and dtype.kind != "m"
    if not (numeric or dtype.kind == "b") or dtype.char in "gG":
        raise TypeError(
            f"to_device: {name} has dtype {array.dtype}, but JAX holds only booleans and numbers "
            "of up to 64 bits. Convert it with `astype`, or keep it out of the tree."
        )
    # The copy matters: on the CPU JAX may share memory with an array that the caller can change.
    with np.errstate(over="ignore", under="ignore"):
        narrow = array.astype(jax.dtypes.canonicalize_dtype(dtype))
    if narrow.itemsize < array.itemsize:
        lost = narrow != array if dtype.kind in "iu" else np.isfinite(array) & ~np.isfinite(narrow)
        if lost.any():
            raise OverflowError(
                f"to_device: {name} holds {array[lost][0]}, which does not fit {narrow.dtype}, "
                f"the type that {dtype} becomes while x64 is off. Call "
                "jax.config.update('jax_enable_x64', True) first, or rescale the values."
            )
    return narrow
