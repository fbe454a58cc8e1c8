"""Right gradients for JAX: safe norms, masked operations and placement checks."""

__version__ = "0.1.0.dev0"
