"""When two eigenvalues or singular values count as equal."""

import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def resolution(dtype: DTypeLike, size: int) -> float:
    """The relative error that forming and decomposing a matrix of this size leaves, with room."""
    return 8 * (2 + math.log2(max(size, 1))) * float(jnp.finfo(dtype).eps)


def tie_tolerance(spectrum: jax.Array, size: int) -> jax.Array:
    """Values no further apart than this are tied, and one no larger is zero.

    Args:
        spectrum: The eigenvalues or singular values along the last axis, which the result lacks.
        size: The longer side of the matrix.
    """
    return resolution(spectrum.dtype, size) * jnp.max(jnp.abs(spectrum), axis=-1, initial=0)


def inverse_gaps(gaps: jax.Array, tolerance: jax.Array) -> jax.Array:
    """1 / gaps, and 0 at ties. Nothing is broadened: every resolved gap keeps its true term."""
    tied = jnp.abs(gaps) <= tolerance
    return jnp.where(tied, 0, 1 / jnp.where(tied, 1, gaps))
