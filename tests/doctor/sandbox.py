"""Builds broken installations in a directory that goes first on the path, and examines them."""

import importlib.metadata
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from jaxdiff._doctor.installation import read_installation

ROOT = Path(__file__).parents[2]
JAXLIB = importlib.metadata.version("jaxlib")

_REAL = read_installation()
needs_cpu_install = pytest.mark.skipif(
    _REAL.sees_gpu or any(name.startswith(("jax-", "libtpu")) for name in _REAL.packages),
    reason="a real accelerator or plugin would mix with the fake ones",
)

# Pieces of plugins.
SKIP_SELF_TEST = """
import jaxdiff
from jaxdiff._doctor import selftest
selftest.run_check = lambda name, device: None
jaxdiff.__all__ = ["norm"]
"""
# JAX starts a backend named "cuda" only if it sees the hardware.
FAKE_GPU = """
from jax.extend.backend import register_backend_factory
from jaxlib import xla_client
gpu = xla_client.make_cpu_client(num_devices=2)
register_backend_factory("rocm", lambda: gpu, priority=500)
"""
SEGFAULT = "import ctypes; ctypes.string_at(0)"


class Sandbox:
    def __init__(self, path):
        self.path = path

    def write(self, name, *pieces):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("\n".join(map(textwrap.dedent, pieces)), encoding="utf-8")
        return file

    def package(self, name, version, *requirements):
        """Installs a package's metadata, and nothing else."""
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        lines += [f"Requires-Dist: {requirement}" for requirement in requirements]
        self.write(f"{name.replace('-', '_')}-{version}.dist-info/METADATA", *lines)

    def plugin(self, *pieces, name="fake"):
        """Installs a plugin that JAX discovers, whose `initialize` runs `pieces`."""
        body = textwrap.indent("\n".join(map(textwrap.dedent, pieces)), "    ")
        self.write(f"jax_plugins/{name}.py", f"def initialize():\n{body}\n")

    def environment(self, **variables):
        kept = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "XLA_", "CUDA_"))}
        return {**kept, "PYTHONPATH": os.pathsep.join([str(self.path), str(ROOT)]), **variables}

    def run(self, *options, **variables):
        return subprocess.run(
            [sys.executable, "-m", "jaxdiff", "doctor", *options],
            env=self.environment(**variables),
            cwd=self.path,
            capture_output=True,
            encoding="utf-8",
            timeout=600,
        )

    def doctor(self, *options, **variables):
        """The JSON report, which must be all that is printed and agree with the exit status."""
        result = self.run("--json", *options, **variables)
        assert result.stderr == ""
        report = json.loads(result.stdout)
        assert result.returncode == (0 if report["ok"] else 1)
        assert all(finding["message"] and finding["hint"] for finding in report["findings"])
        return report


def the(kind, report):
    """The one finding of this kind."""
    matches = [finding for finding in report["findings"] if finding["kind"] == kind]
    assert len(matches) == 1, report["findings"]
    return matches[0]


def statuses(report):
    return {backend["name"]: list(backend["checks"].values()) for backend in report["backends"]}
