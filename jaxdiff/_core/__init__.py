"""What every tool stands on: one IR, one table of primitives, source lines and reports."""

from jaxdiff._core import control, custom  # noqa: F401  Each fills in its part of `CONTROLS`.
from jaxdiff._core.report import Finding, Report

__all__ = ["Finding", "Report"]
