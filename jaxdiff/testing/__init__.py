"""Test tools: `check_grads`, and a pytest plugin in `jaxdiff.testing.plugin`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxdiff.testing._check_grads import check_grads

__all__ = ["check_grads"]


def __getattr__(name: str) -> Any:
    # pytest loads the plugin before any conftest.py, which may still set JAX's environment.
    if name != "check_grads":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from jaxdiff.testing._check_grads import check_grads

    return check_grads


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
