"""Checks that a function's arrays are on the device, and a way to put them there."""

from jaxdiff._placement.audit import check_placement
from jaxdiff._placement.findings import PlacementError
from jaxdiff._placement.jitted import jit
from jaxdiff._placement.transfer import to_device

__all__ = ["PlacementError", "check_placement", "jit", "to_device"]
