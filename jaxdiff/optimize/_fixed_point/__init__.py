"""Fixed points, with implicit derivatives."""

from jaxdiff.optimize._fixed_point.api import FixedPointResult, fixed_point

__all__ = ["FixedPointResult", "fixed_point"]
