"""What a `device` option means, and whether a sharding keeps to it."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jaxdiff._core import compat
from jaxdiff._core.report import Finding, at
from jaxdiff._core.source import calling_line
from jaxdiff._placement.findings import PlacementError, PlacementReport, describe, finding

# `jax.Device` is a class at run time, but not one that type checkers accept in annotations.
Device = Any
DeviceOption = Device | Sequence[Device] | str | jax.sharding.Sharding | None

_HOST_MEMORIES = ("pinned_host", "unpinned_host")


def validated(device: DeviceOption) -> DeviceOption:
    """Checks the form of a `device` option, without starting a backend."""
    if device is None or isinstance(device, str | jax.sharding.Sharding):
        return device
    devices = tuple(device) if isinstance(device, Sequence) else (device,)
    if not devices or not all(isinstance(d, jax.Device) for d in devices):
        raise TypeError(
            "`device` must be a jax.Device, a non-empty sequence of them, a platform name or a "
            f"sharding, got {device!r}. Write, say, device=jax.devices()[0] or device='gpu'."
        )
    return tuple(dict.fromkeys(devices))


def platform_devices(platform: str) -> list[Device]:
    """The devices of a platform. Raises `PlacementError` if JAX has none."""
    try:
        return jax.devices(platform)
    except RuntimeError as error:
        missing = finding(
            "missing_device",
            f"the platform {platform!r} was asked for, but JAX runs on {jax.default_backend()!r}.",
            "Check the name ('cpu', 'gpu' or 'tpu'), then run `python -m jaxdiff doctor` to learn "
            f"why JAX does not have it. JAX says: {error}",
        )
        raise PlacementError(PlacementReport([missing])) from None


def default_device() -> Device:
    """Where JAX puts an array or a computation that nothing else places."""
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def first_local(devices: Sequence[Device]) -> Device:
    """The default device if it is among `devices`, or else the first that this process drives."""
    if (default := default_device()) in devices:
        return default
    return next((d for d in devices if d.process_index == d.client.process_index()), devices[0])


@dataclass(frozen=True)
class Target:
    """The devices on which arrays may lie."""

    devices: tuple[Device, ...]

    @classmethod
    def of(cls, device: DeviceOption) -> "Target":
        """Resolves a `validated` option."""
        if device is None:
            chosen = jax.devices(default_device().platform)
            return cls(tuple(dict.fromkeys([*chosen, *jax.devices()])))
        if isinstance(device, str):
            return cls(tuple(platform_devices(device)))
        if isinstance(device, jax.sharding.Sharding):
            return cls(tuple(sorted(device.device_set, key=lambda d: d.id)))
        return cls(tuple(device))

    def as_default(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which a call with no committed argument runs on the target."""
        home = first_local(self.devices)
        return contextlib.nullcontext() if home == default_device() else jax.default_device(home)

    def strays(self, place: Any) -> set[Device]:
        """The devices of a sharding, mesh or device that lie outside the target."""
        return _devices_of(place).difference(self.devices)

    def accepts(self, sharding: Any) -> bool:
        """Whether an array with this sharding is where it belongs."""
        return not (self.strays(sharding) or is_host_memory(sharding))

    def misplaced(self, array: Any, **place: Any) -> Finding:
        """The finding for an array whose sharding is not accepted."""
        subject = f"an array, {describe(array)},"
        if strays := self.strays(array.sharding):
            return finding(
                "wrong_device",
                f"{subject} is on {names(strays)}, but belongs on {names(self.devices)}.",
                "Move it once, outside the function, with jaxdiff.to_device(array, device).",
                **place,
            )
        return finding(
            "host_memory",
            f"{subject} is in host memory ({array.sharding.memory_kind}).",
            "Move it once, outside the function, with jaxdiff.to_device(array). "
            "If it is offloaded on purpose, pass allow=['host_memory'].",
            **place,
        )


def mesh_findings(target: Target) -> Iterator[Finding]:
    """The fault, if `jax.set_mesh` makes the call run off the target."""
    if strays := target.strays(compat.concrete_mesh()):
        yield finding(
            "wrong_device",
            f"the current mesh runs the call on {names(strays)}, but it belongs on "
            f"{names(target.devices)}.",
            "Call it outside `jax.set_mesh`, or add the mesh's devices to `device`.",
            **at(calling_line()),
        )


def is_host_memory(place: Any) -> bool:
    """Whether a sharding or memory space stands for host memory."""
    return place is jax.memory.Space.Host or getattr(place, "memory_kind", None) in _HOST_MEMORIES


def names(devices: Iterable[Device]) -> str:
    """A short list of devices, such as `cpu:0, cpu:1`."""
    ordered = sorted(devices, key=lambda d: (d.platform, d.id))
    shown = ", ".join(f"{d.platform}:{d.id}" for d in ordered[:4])
    return shown if len(ordered) <= 4 else f"{shown} and {len(ordered) - 4} more"


def _devices_of(place: Any) -> set[Device]:
    if isinstance(place, jax.Device):
        return {place}
    if isinstance(place, jax.sharding.Mesh):
        return set() if place.empty else set(place.devices.flat)
    if isinstance(getattr(place, "mesh", None), jax.sharding.AbstractMesh):
        return set()
    return set(place.device_set) if isinstance(place, jax.sharding.Sharding) else set()
