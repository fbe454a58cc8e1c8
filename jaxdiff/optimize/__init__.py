"""Optimisers and solvers that stay on the device."""

from jaxdiff.optimize._bfgs import BFGSState, bfgs
from jaxdiff.optimize._fixed_point import FixedPointResult, fixed_point
from jaxdiff.optimize._minimize import minimize
from jaxdiff.optimize._result import MinimizeResult, Status

__all__ = [
    "BFGSState",
    "FixedPointResult",
    "MinimizeResult",
    "Status",
    "bfgs",
    "fixed_point",
    "minimize",
]
