import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def _quick_compiler():
    """These tests compile hundreds of tiny programs, and run each for microseconds."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
