"""Reads what is installed and how it is configured, without importing any of it."""

import importlib.metadata
import importlib.util
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from jaxdiff._doctor.cards import Card

CORE = ("jax", "jaxlib", "numpy")

_PACKAGE = re.compile(
    r"jax|jaxlib|numpy|scipy|ml-dtypes|optax|libtpu|jax-metal|jax-.+-(plugin|pjrt)"
    r"|nvidia-(cublas|cuda-(cupti|nvcc|nvrtc|runtime)|cudnn|cufft|cusolver|cusparse|nccl"
    r"|nvjitlink|nvshmem)(-cu\d+)?"
)
_VARIABLE = re.compile(
    r"(JAX|XLA|PJRT)_.+|(CUDA|NVIDIA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_(HOME|PATH|ROOT)"
    r"|NVIDIA_TF32_OVERRIDE|LD_(LIBRARY_PATH|PRELOAD)|PYTHONPATH|TF_CPP_MIN_LOG_LEVEL"
)
# People paste the output into bug reports.
_SECRET = re.compile(r"TOKEN|SECRET|PASSWORD|CREDENTIAL|_KEY$")

# JAX starts its CUDA backend only if one of these exists. The last is how WSL shows a GPU.
_GPU_FILES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")
_DRIVER_FILE = Path("/proc/driver/nvidia/version")


@dataclass
class Installation:
    """The facts that need no running JAX.

    Attributes:
        packages: The version of each relevant package, by its normalised name.
        minimum_jaxlib: The oldest jaxlib that the installed jax accepts.
        shadows: For each core package that something else hides, the file found in its place.
        environment: The environment variables that affect JAX.
        sees_gpu: Whether an NVIDIA device is visible to this process.
        driver: The version of the NVIDIA driver.
        cards: The GPUs whose compute capability is known.
    """

    packages: dict[str, str] = field(default_factory=dict)
    minimum_jaxlib: str | None = None
    shadows: dict[str, str] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    sees_gpu: bool = False
    driver: str | None = None
    cards: list[Card] = field(default_factory=list)

    @property
    def cuda_plugins(self) -> list[int]:
        """The major CUDA versions for which any part of JAX's plugin is installed."""
        matches = (re.fullmatch(r"jax-cuda(\d+)-(plugin|pjrt)", name) for name in self.packages)
        return sorted({int(match[1]) for match in matches if match})

    @property
    def asks_for_gpu(self) -> bool:
        """Whether JAX_PLATFORMS or JAX_PLATFORM_NAME names the CUDA backend."""
        names = self.environment.get("JAX_PLATFORMS", "").split(",")
        return bool({"cuda", "gpu"} & {*names, self.environment.get("JAX_PLATFORM_NAME")})

    @property
    def cpu_setting(self) -> str | None:
        """The variable with which the user has chosen the CPU, if there is one."""
        for name in ("JAX_PLATFORMS", "JAX_PLATFORM_NAME"):
            if self.environment.get(name, "").lower() == "cpu":
                return name
        if self.environment.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
            return "CUDA_VISIBLE_DEVICES"
        return None


def read_installation() -> Installation:
    """Reads the installation that this interpreter would import from."""
    found = Installation(
        environment={
            name: "(hidden)" if _SECRET.search(name) else value
            for name, value in sorted(os.environ.items())
            if _VARIABLE.fullmatch(name)
        },
        sees_gpu=any(map(os.path.exists, _GPU_FILES)),
        driver=_driver(),
    )
    for distribution in importlib.metadata.distributions():
        try:
            metadata = distribution.metadata.json
            name = re.sub(r"[-_.]+", "-", str(metadata["name"])).lower()
            version = str(metadata["version"])
        except Exception:
            # An interrupted install leaves metadata broken in any way at all.
            continue
        # The first on the path is the one that gets imported.
        if name in found.packages or not _PACKAGE.fullmatch(name):
            continue
        found.packages[name] = version
        if name == "jax":
            found.minimum_jaxlib = _minimum_jaxlib(distribution)
        if name in CORE and (shadow := _shadow(name, distribution)):
            found.shadows[name] = shadow
    return found


def release(version: str) -> tuple[int, ...]:
    """The leading numbers of a version, which are all that JAX compares."""
    match = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, match[0].split("."))) if match else ()


def _minimum_jaxlib(jax: importlib.metadata.Distribution) -> str | None:
    for requirement in jax.requires or ():
        if match := re.fullmatch(r"jaxlib\b[^;]*>=\s*([\d.]+)[^;]*", requirement):
            return match[1]
    return None


def _shadow(name: str, distribution: importlib.metadata.Distribution) -> str | None:
    installed = Path(str(distribution.locate_file(f"{name}/__init__.py")))
    spec = importlib.util.find_spec(name)
    # An editable install keeps its files elsewhere, and hides nothing.
    if spec is None or spec.origin is None or not installed.exists():
        return None
    return None if Path(spec.origin).resolve() == installed.resolve() else spec.origin


def _driver() -> str | None:
    try:
        text = _DRIVER_FILE.read_text(errors="replace")
    except OSError:
        return None
    match = re.search(r"NVRM version:.*?\s(\d+\.\d+(\.\d+)?)\s", text)
    return match[1] if match else None
