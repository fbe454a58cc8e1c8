"""Fixes for the errors that JAX and its CUDA plugin are known to give."""

import re

from jaxdiff._doctor.compatibility import (
    OLDEST_DRIVER,
    best_cuda,
    card_fix,
    driver_runs,
    install_command,
    old_cards,
    switch_command,
)
from jaxdiff._doctor.installation import Installation

_SUSPECTS = ("XLA_FLAGS", "LD_LIBRARY_PATH", "LD_PRELOAD")
_NO_DEVICE = (
    "No NVIDIA device is visible. Try nvidia-smi; in Docker, pass `--gpus all`; on a cluster, ask "
    "for a GPU node."
)


def advice_for(error: str, found: Installation) -> str | None:
    """The fix for a recognised error message."""

    def says(pattern: str) -> bool:
        return re.search(pattern, error, re.IGNORECASE) is not None

    if says(r"flags? in XLA_FLAGS"):
        return "Remove the flag that this jaxlib does not know from XLA_FLAGS."
    for name, value in found.environment.items():
        if name.startswith(("JAX_", "XLA_")) and says(rf"ValueError:.*\b{re.escape(name)}\b"):
            return f"Correct or unset {name}, which is {value!r}."
    if says(r"SIGILL|AVX instructions"):
        return (
            "This jaxlib needs instructions that the CPU lacks. Under emulation, use a native "
            "Python; otherwise build jaxlib from source."
        )
    if says(r"OUT_OF_MEMORY|RESOURCE_EXHAUSTED|out of memory|SIGKILL"):
        return "Memory may have run out. Free some, on the device or the host, and try again."
    if says(r"No module named 'jax(lib)?'|jaxlib (is )?version"):
        return f"Run: {install_command(found)}"
    if says(r"DRIVER_MISMATCH|does not match DSO version"):
        return "The NVIDIA driver was updated but the old one is still loaded. Reboot."
    if says(r"INSUFFICIENT_DRIVER|driver version is insufficient"):
        return _too_old(found) or "Update the NVIDIA driver."
    if says(r"no kernel image|NO_BINARY_FOR_GPU|\bsm_\d+|compute capability") and card_fix(found):
        return card_fix(found)
    if says(r"Unable to load (CUDA|cu)|Outdated \w+ installation|libcu\w+\.so|ptxas|libdevice"):
        command = install_command(found, best_cuda(found, found.cuda_plugins or [12, 13]))
        return _too_old(found) or f"{_unset(found)}Install NVIDIA's libraries: {command}"
    return None


def platforms_fix(error: str, found: Installation) -> str | None:
    """The fix, if JAX raised `error` on starting the backends that the user has named."""
    fixes = [
        f"{name} is {value!r}. Unset it, or name only backends that can start."
        for name in ("JAX_PLATFORMS", "JAX_PLATFORM_NAME")
        if (value := found.environment.get(name)) and value != "cpu"
    ]
    if not fixes:
        return None
    advice = gpu_fix(error, found) if found.asks_for_gpu else advice_for(error, found)
    return "\n".join([advice, *fixes] if advice else fixes)


def gpu_fix(error: str, found: Installation) -> str:
    """How to get JAX onto a GPU, given what the plugins said, which may be nothing."""
    advice = _too_old(found) or advice_for(error, found)
    if not found.cuda_plugins:
        if error and not found.asks_for_gpu:
            return advice or "Repair or uninstall the plugin that failed."
        command = install_command(found, best_cuda(found, list(OLDEST_DRIVER)))
        return advice or f"For an NVIDIA GPU, run: {command}"
    if not found.sees_gpu:
        return f"{_NO_DEVICE}\n{advice}" if advice else _NO_DEVICE
    if not advice and (visible := found.environment.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"Check that CUDA_VISIBLE_DEVICES, which is {visible!r}, names a GPU in nvidia-smi."
    return advice or f"Check the driver with nvidia-smi.\n{reinstall(found)}"


def _too_old(found: Installation) -> str | None:
    """The fix, if all the cards or the driver are too old for every installed CUDA plugin."""
    if not found.cuda_plugins:
        return None
    cuda = min(found.cuda_plugins)
    if found.cards and old_cards(found, cuda) == found.cards:
        return card_fix(found)
    if driver_runs(found, cuda):
        return None
    fix = (
        f"CUDA {cuda} needs NVIDIA driver {OLDEST_DRIVER[cuda]} or later, but this is "
        f"{found.driver}. Update the driver"
    )
    older = best_cuda(found, list(OLDEST_DRIVER))
    if not driver_runs(found, older):
        return f"{fix}."
    return f"{fix}, or run: {switch_command(found, cuda, older)}"


def reinstall(found: Installation) -> str:
    """The fix of last resort."""
    command = install_command(found, min(OLDEST_DRIVER) if card_fix(found) else None)
    return f"{_unset(found)}Install into a fresh virtual environment: {command}"


def _unset(found: Installation) -> str:
    names = [name for name in _SUSPECTS if found.environment.get(name)]
    return f"First try without {' and '.join(names)}.\n" if names else ""
