"""`custom_vjp` with forward mode: the one way an op gets a derivative rule."""

from jaxdiff._rule.api import custom_vjp

__all__ = ["custom_vjp"]
