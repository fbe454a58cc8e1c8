"""What the tools share: one jaxpr walker, source lines and reports."""

from jaxdiff._core.report import Finding, Report

__all__ = ["Finding", "Report"]
