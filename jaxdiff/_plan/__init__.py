"""`plan`: how a derivative will be built, what blocks it and what it keeps."""

from jaxdiff._plan.api import plan
from jaxdiff._plan.result import Plan

__all__ = ["Plan", "plan"]
