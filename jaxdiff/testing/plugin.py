"""A pytest plugin that runs tests on every device: `pytest -p jaxdiff.testing.plugin`.

It adds the `device` fixture, the `cuda` marker and the `--require-cuda` flag. JAX is imported only
once the first conftest.py files have had their say.
"""

import contextlib
import os
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("jaxdiff").addoption(
        "--require-cuda",
        action="store_true",
        help="fail the tests that need a CUDA device if JAX has none, instead of skipping them",
    )


def pytest_configure(config: pytest.Config) -> None:
    from jaxdiff._core import compat

    config.addinivalue_line("markers", "cuda: needs a CUDA device; see --require-cuda")
    # A test module may choose a count as it is imported, or may start the backend right then.
    compat.before_backends_start(_ask_for_two_cpu_devices)


def _ask_for_two_cpu_devices() -> None:
    import jax

    in_flags = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] < 0 and not in_flags:
        with contextlib.suppress(RuntimeError):  # The backend is running: the fixture will say so.
            jax.config.update("jax_num_cpu_devices", 2)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("cuda") is None:
        return
    import jax

    try:
        jax.devices("cuda")
    except RuntimeError as error:
        reason = "JAX has no CUDA device; `python -m jaxdiff doctor --require gpu` says why"
        if not item.config.getoption("require_cuda"):
            pytest.skip(reason)
        raise pytest.fail.Exception(f"{reason}. JAX says: {error}", pytrace=False) from None


@pytest.fixture(params=["cpu", "second_cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request: pytest.FixtureRequest) -> Any:
    """Each device in turn: the CPU, a second CPU device, and a CUDA device if there is one.

    JAX's default device is left as it is. So a test that puts its inputs on `device` and checks
    where the results are catches state built in the wrong place, also with no GPU.
    """
    import jax

    if request.param == "cuda":
        return jax.local_devices(backend="cuda")[0]
    try:
        cpus = jax.local_devices(backend="cpu")
    except RuntimeError:
        pytest.skip("JAX has no CPU backend: add `cpu` to JAX_PLATFORMS")
    if request.param == "cpu":
        return cpus[0]
    if len(cpus) < 2:
        pytest.skip("JAX started with one CPU device: set JAX_NUM_CPU_DEVICES=2")
    return cpus[1]
