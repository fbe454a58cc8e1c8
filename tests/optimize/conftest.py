import contextlib

import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def _quick_compilation():
    """Nearly all the time here goes to compiling programs that run once."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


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
