"""The rules for which versions of JAX's packages work together."""

import re
from collections.abc import Iterator

from jaxdiff._doctor.cards import Card
from jaxdiff._doctor.diagnosis import Problem
from jaxdiff._doctor.installation import Installation, release

# The range in pyproject.toml. jaxdiff's own metadata is missing or stale in a source tree.
OLDEST_JAX, FIRST_UNSUPPORTED_JAX = "0.10.2", "0.13"
SUPPORTED = f">={OLDEST_JAX},<{FIRST_UNSUPPORTED_JAX}"

# For each major CUDA version, as https://docs.jax.dev/en/latest/installation.html gives them.
OLDEST_DRIVER = {12: 525, 13: 580}
OLDEST_CAPABILITY = {12: (5, 2), 13: (7, 5)}


def package_problems(found: Installation) -> Iterator[Problem]:
    """Everything that can be told from the installed packages alone."""
    for name, path in found.shadows.items():
        yield Problem(
            "shadowed_package",
            "warning",
            f"`import {name}` finds {path}, not the installed package.",
            "Unless you mean to use that copy, rename it, or take its directory off PYTHONPATH.",
        )
    yield from _core_problems(found)
    for cuda in found.cuda_plugins:
        yield from _plugin_problems(found, cuda)
    yield from _cuda_conflicts(found)
    yield from _card_problems(found)


def install_command(found: Installation, cuda: int | None = None) -> str:
    """The command that brings JAX's packages into line, at the installed jax if it is supported."""
    if cuda is None and found.cuda_plugins:
        cuda = best_cuda(found, found.cuda_plugins)
    version = found.packages.get("jax", "")
    wanted = f"=={version}" if _is_supported(version) and _is_published(version) else SUPPORTED
    extra = f"[cuda{cuda}]" if cuda else ""
    return f'pip install "jax{extra}{wanted}" "jaxlib{wanted}"'


def best_cuda(found: Installation, choices: list[int]) -> int:
    """The newest of the major CUDA versions `choices` that the driver runs and that loses no card.

    If the cards are unknown, that is the oldest.
    """
    needless = old_cards(found, min(choices))
    fit = (c for c in choices if driver_runs(found, c) and old_cards(found, c) == needless)
    return max(fit, default=min(choices)) if found.cards else min(choices)


def old_cards(found: Installation, cuda: int) -> list[Card]:
    """The cards that this major CUDA version does not support."""
    return [card for card in found.cards if card.capability < OLDEST_CAPABILITY.get(cuda, (0, 0))]


def switch_command(found: Installation, old: int, new: int) -> str:
    """The command that replaces the plugin for one major CUDA version with that for another."""
    return f"pip uninstall {' '.join(_halves(old))} && {install_command(found, new)}"


def card_fix(found: Installation) -> str | None:
    """The fix, if a card is too old for every installed CUDA plugin."""
    if not found.cuda_plugins or not (old := old_cards(found, cuda := min(found.cuda_plugins))):
        return None
    older, fixes = min(OLDEST_CAPABILITY), []
    if old_cards(found, older) != old:
        fixes.append(f"Use CUDA {older}: {switch_command(found, cuda, older)}")
    if old != found.cards:
        fixes.append("To use only the newer cards, name them in CUDA_VISIBLE_DEVICES.")
    return "\n".join(fixes) or "JAX does not support so old a card. Set JAX_PLATFORMS=cpu."


def driver_runs(found: Installation, cuda: int) -> bool:
    """False if the driver is known to be too old for this major CUDA version."""
    return found.driver is None or release(found.driver) >= (OLDEST_DRIVER.get(cuda, 0),)


def _is_supported(version: str) -> bool:
    return release(OLDEST_JAX) <= release(version) < release(FIRST_UNSUPPORTED_JAX)


def _is_published(version: str) -> bool:
    return re.fullmatch(r"[\d.]+", version) is not None


def _core_problems(found: Installation) -> Iterator[Problem]:
    versions = {name: found.packages[name] for name in ("jax", "jaxlib") if name in found.packages}
    hint = f"Run: {install_command(found)}"
    outside = [f"{name} {v}" for name, v in versions.items() if not _is_supported(v)]
    if outside:
        message = f"Found {' and '.join(outside)}, but jaxdiff supports {SUPPORTED}."
        yield Problem("unsupported_version", "error", message, hint)
    if len(versions) < 2:
        return
    jax, jaxlib = versions.values()
    if release(jaxlib) > release(jax):
        message = f"jaxlib {jaxlib} is newer than jax {jax}, which JAX does not allow."
        yield Problem("version_mismatch", "error", message, hint)
    elif release(jaxlib) < release(found.minimum_jaxlib or ""):
        message = f"Found jaxlib {jaxlib}, but jax {jax} needs {found.minimum_jaxlib} or later."
        yield Problem("version_mismatch", "error", message, hint)


def _plugin_problems(found: Installation, cuda: int) -> Iterator[Problem]:
    """The plugin comes in two halves, kernels and runtime, and both must match jaxlib."""
    if (jaxlib := found.packages.get("jaxlib")) is None:
        return
    faults = []
    for name in _halves(cuda):
        if name not in found.packages:
            faults.append(f"{name} is missing")
        elif release(found.packages[name]) != release(jaxlib):
            faults.append(f"{name} is {found.packages[name]}")
    if not faults:
        return
    # Naming the halves leaves a system-wide CUDA in use. But if jaxlib has to change as well,
    # matching the present one is no fix.
    command = "pip install " + " ".join(f"{name}=={jaxlib}" for name in _halves(cuda))
    if any(_core_problems(found)):
        command = install_command(found, cuda)
    yield Problem(
        "version_mismatch",
        "error",
        f"The CUDA {cuda} plugin must match jaxlib {jaxlib}, but {' and '.join(faults)}.",
        f"Run: {command}",
    )


def _cuda_conflicts(found: Installation) -> Iterator[Problem]:
    plugins = found.cuda_plugins
    if not plugins:
        return
    keep = best_cuda(found, plugins)
    foreign = sorted(
        name for name, version in found.packages.items() if _cuda_of(name, version) not in (0, keep)
    )
    if not foreign:
        return
    # Some files belong to both builds, so removing one damages the other.
    repair = install_command(found, keep).replace("install", "install --force-reinstall", 1)
    commands = f"pip uninstall {' '.join(foreign)} && {repair}"
    if len(plugins) > 1:
        yield Problem(
            "cuda_conflict",
            "error",
            f"JAX's plugins for CUDA {' and '.join(map(str, plugins))} are installed together. "
            "Only one can be the `cuda` backend, and it may get the other's kernels.",
            f"To keep CUDA {keep}, run: {commands}",
        )
    else:
        yield Problem(
            "cuda_conflict",
            "warning",
            f"JAX's plugin is for CUDA {keep}, but it may load libraries built for another CUDA: "
            f"{', '.join(foreign)}.",
            "If another package, such as PyTorch, needs them, use builds of both for one CUDA "
            f"version. Otherwise run: {commands}",
        )


def _card_problems(found: Installation) -> Iterator[Problem]:
    if (fix := card_fix(found)) is None:
        return
    old = old_cards(found, cuda := min(found.cuda_plugins))
    # CUDA numbers cards in another order than nvidia-smi, so a selection is left to the self-test.
    if old != found.cards and "CUDA_VISIBLE_DEVICES" in found.environment:
        return
    yield Problem(
        "unsupported_gpu",
        "error" if old == found.cards and not found.cpu_setting else "warning",
        f"JAX's plugin for CUDA {cuda} needs compute capability "
        f"{'.'.join(map(str, OLDEST_CAPABILITY[cuda]))} or later, so it cannot use the "
        f"{' or the '.join(dict.fromkeys(map(str, old)))}.",
        fix,
    )


def _halves(cuda: int) -> tuple[str, str]:
    return f"jax-cuda{cuda}-plugin", f"jax-cuda{cuda}-pjrt"


def _cuda_of(name: str, version: str) -> int:
    """The major CUDA version that a package is built for, or 0 if it does not say."""
    if match := re.fullmatch(r"jax-cuda(\d+)-.+|nvidia-.+-cu(\d+)", name):
        return int(match[1] or match[2])
    # From CUDA 13 most libraries drop the suffix, and these are numbered after CUDA itself.
    if re.fullmatch(r"nvidia-(cublas|cuda-.+|nvjitlink)", name):
        return next(iter(release(version)), 0)
    return 0
