"""Why a gradient is NaN: a trace from the bad entry back to the line responsible."""

from jaxdiff._explain.api import explain
from jaxdiff._explain.findings import GradientError
from jaxdiff._explain.watching import watch

__all__ = ["GradientError", "explain", "watch"]
