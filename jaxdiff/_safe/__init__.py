"""`safe`: the same values, with discarded entries cut out of every derivative."""

from jaxdiff._safe.api import safe

__all__ = ["safe"]
