"""Right gradients for JAX: safe norms, masked operations and placement checks."""

from jaxdiff import masked
from jaxdiff._jaxpr import Finding, Report
from jaxdiff._norms import (
    angle_between,
    cdist,
    clip_norm,
    cosine_similarity,
    divide,
    max_abs,
    norm,
    normalize,
    squared_norm,
)
from jaxdiff._placement import PlacementError, check_placement, jit, to_device
from jaxdiff._rule import custom_vjp

__all__ = [
    "Finding",
    "PlacementError",
    "Report",
    "angle_between",
    "cdist",
    "check_placement",
    "clip_norm",
    "cosine_similarity",
    "custom_vjp",
    "divide",
    "jit",
    "masked",
    "max_abs",
    "norm",
    "normalize",
    "squared_norm",
    "to_device",
]
__version__ = "0.1.0.dev0"
