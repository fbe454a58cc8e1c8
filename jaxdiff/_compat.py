"""Every line that depends on the JAX version, or on a part of JAX that has no public route."""

from collections.abc import Hashable

from jax._src import config as _config


def trace_context() -> Hashable:
    """The settings that JAX keys its own trace caches on: x64, promotion, mesh, named axes."""
    return _config.trace_context()
