"""The true derivatives at points where a formula is singular and its function is not."""

from jaxdiff._safe.limits.search import take_limits

__all__ = ["take_limits"]
