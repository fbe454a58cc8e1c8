"""Right gradients for JAX: safe norms, masked operations and placement checks."""

from jaxdiff._rule import custom_vjp

__all__ = ["custom_vjp"]
__version__ = "0.1.0.dev0"
