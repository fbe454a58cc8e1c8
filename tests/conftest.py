"""The suite runs in JAX's strictest settings, with x64 on and four CPU devices."""

import contextlib
import gc
import itertools
import os

import jax
import pytest
from hypothesis import HealthCheck, settings

from tests import gpu

# Tests start other processes, which need their share of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# Most of the time goes to tracing, which makes many small objects and source locations.
gc.set_threshold(50_000, 20, 100)
jax.config.update("jax_traceback_in_locations_limit", 0)

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 4)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--emulate-gpu", action="store_true", help="compute as tests/gpu.py says")


def pytest_configure(config):
    if config.getoption("--emulate-gpu"):
        gpu.emulate()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Every sixth case of a heavy test stays quick, unless it is slow."""
    heavy = [x for x in items if x.get_closest_marker("heavy") and not x.get_closest_marker("slow")]
    for _, cases in itertools.groupby(heavy, lambda x: x.function):
        for case in list(cases)[5::6]:
            case.own_markers = [mark for mark in case.own_markers if mark.name != "heavy"]


@pytest.fixture
def cpus():
    """The four CPU devices, with the first as the default device even where there is a GPU."""
    devices = jax.devices("cpu")
    with jax.default_device(devices[0]):
        yield devices


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    """Thousands of live executables exhaust the memory maps that Linux gives one process."""
    yield
    jax.clear_caches()


@pytest.fixture
def compilations():
    """A context that lists the compilations within it."""

    @contextlib.contextmanager
    def watch():
        seen = []

        def listen(event, duration, **_):
            if event.endswith("backend_compile_duration"):
                seen.append(event)

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield seen
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)

    return watch
