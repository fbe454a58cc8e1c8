"""The rules for which versions of JAX's packages work together."""

import re
from collections.abc import Iterator

from jaxdiff._doctor.diagnosis import Problem
from jaxdiff._doctor.installation import Installation, release

# The range in pyproject.toml. jaxdiff's own metadata is missing or stale in a source tree.
OLDEST_JAX, FIRST_UNSUPPORTED_JAX = "0.10.2", "0.13"
SUPPORTED = f">={OLDEST_JAX},<{FIRST_UNSUPPORTED_JAX}"

OLDEST_DRIVER = {12: 525, 13: 580}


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


def install_command(found: Installation, cuda: int | None = None) -> str:
    """The command that brings JAX's packages into line, at the installed jax if it is supported."""
    if cuda is None and found.cuda_plugins:
        cuda = best_cuda(found, found.cuda_plugins)
    version = found.packages.get("jax", "")
    wanted = f"=={version}" if _is_supported(version) and _is_published(version) else SUPPORTED
    extra = f"[cuda{cuda}]" if cuda else ""
    return f'pip install "jax{extra}{wanted}" "jaxlib{wanted}"'


def best_cuda(found: Installation, choices: list[int]) -> int:
    """The newest of the major CUDA versions `choices` that the driver can run."""
    return max((cuda for cuda in choices if driver_runs(found, cuda)), default=min(choices))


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
