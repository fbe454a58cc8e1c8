import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def _quick_compilation():
    """Nearly all the time here goes to compiling programs that run once."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
