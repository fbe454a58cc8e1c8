"""The plugin, in pytest runs of its own that see no GPU."""

import os
import subprocess
import sys

import pytest

SUITE = """
import jax, jax.numpy as jnp, pytest

def test_follows_its_input(device):
    assert jnp.zeros_like(jax.device_put(jnp.ones(2), device)).devices() == {device}

def test_builds_on_the_default_device(device):
    assert jnp.zeros(2).devices() == {device}

@pytest.mark.cuda
def test_marked():
    assert jax.default_backend() == "gpu"

def test_settings_from_conftest():
    assert jnp.zeros(()).dtype == "float64"
"""
X64 = "import os; os.environ['JAX_ENABLE_X64'] = '1'\n"


@pytest.fixture
def run(tmp_path):
    def run(conftest, *options, suite=SUITE):
        (tmp_path / "test_suite.py").write_text(suite)
        (tmp_path / "conftest.py").write_text(conftest)
        env = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "XLA_", "PYTEST"))}
        env |= {"JAX_PLATFORMS": "cpu", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "200"}
        command = [sys.executable, "-m", "pytest", "-v", "-Werror", "--strict-markers", *options]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout

    return run


@pytest.mark.heavy
def test_a_second_cpu_device_exposes_misplaced_state_and_cuda_skips(run):
    output = run(X64, "-p", "jaxdiff.testing.plugin", suite=f"{SUITE}\nAT_IMPORT = jnp.ones(2)")
    assert "test_builds_on_the_default_device[second_cpu] FAILED" in output
    assert "test_marked SKIPPED (JAX has no CUDA device" in output
    assert "1 failed, 4 passed, 3 skipped" in output


@pytest.mark.heavy
def test_require_cuda_turns_the_skips_into_failures(run):
    output = run(
        X64 + "pytest_plugins = ['jaxdiff.testing.plugin']", "--require-cuda", "-m", "cuda"
    )
    assert "5 deselected, 3 errors" in output
    assert "jaxdiff doctor" in output


@pytest.mark.heavy
def test_a_backend_that_started_too_early_is_explained(run):
    output = run(X64 + "import jax; jax.devices()", "-p", "jaxdiff.testing.plugin")
    assert "[second_cpu] SKIPPED (JAX started with one CPU device" in output
    assert "3 passed, 5 skipped" in output


@pytest.mark.heavy
def test_a_test_module_may_choose_the_device_count(run):
    suite = (
        "import os\n"
        "os.environ['XLA_FLAGS'] = '--xla_force_host_platform_device_count=8'\n"
        "import jax\n"
        "def test_count(): assert jax.device_count() == 8\n"
    )
    assert "1 passed" in run("", "-p", "jaxdiff.testing.plugin", suite=suite)
