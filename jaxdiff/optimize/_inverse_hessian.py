"""The inverse Hessian of the Broyden family: its start, and its update by one secant pair.

With the step s, the change y in the gradient, and b = sᵀH⁻¹s / sᵀy, h = yᵀHy / sᵀy:

    H⁺ = (H - q qᵀ + φ w wᵀ) / τ + p pᵀ,   p = s / √(sᵀy),  q = Hy / √(yᵀHy),  w = √h p - q

BFGS has τ = φ = 1. The self-scaled choices of τ and φ are Al-Baali's.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdiff._norms import norm

Scaling = Callable[[jax.Array, jax.Array, int], tuple[jax.Array, jax.Array]]  # (b, h, n) -> (τ, φ)

_SHORTEST_FIRST_STEP = 1e-3


def dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """A GPU's default precision would cost the curvature most of its digits."""
    return jnp.matmul(a, b, precision="highest")


def fresh_scale(point: jax.Array, value: jax.Array, gradient: jax.Array) -> jax.Array:
    """The multiple of the identity to start or restart from, in the gradient's dtype.

    Its step is the gradient, kept to a length that a line search can correct, and long enough to
    move both the point and the loss by well over their rounding errors.
    """
    length = norm(gradient)
    length = jnp.where(length == 0, 1, length)
    span = (jnp.abs(value) + dot(jnp.abs(gradient), jnp.abs(point))) / length
    visible = float(jnp.finfo(length.dtype).eps) ** 0.5 * span
    scale = jnp.maximum(jnp.clip(length, _SHORTEST_FIRST_STEP, 1), visible) / length
    return jnp.where(jnp.isfinite(scale), scale, 1)


def identity(scale: jax.Array, shape: tuple[int, ...], first: Any = 0) -> jax.Array:
    """The rows of scale · I from row `first` on."""
    rows, columns = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (0, 1))
    return jnp.where(rows + first == columns, scale, 0)


class Update(NamedTuple):
    """H⁺ = scale · H + Σ u vᵀ, where each u is ±v."""

    scale: jax.Array
    terms: list[tuple[jax.Array, jax.Array]]

    def matrix(self, old: jax.Array) -> jax.Array:
        # Entrywise, so that it is one pass over memory and stays exactly symmetric.
        return sum((u[:, None] * v[None] for u, v in self.terms), self.scale * old)

    def product(self, old_product: jax.Array, g: jax.Array) -> jax.Array:
        """H⁺g from Hg, without a pass over the matrix."""
        return sum((u * dot(v, g) for u, v in self.terms), self.scale * old_product)


def update(scaling: Scaling, s: jax.Array, y: jax.Array, hy: jax.Array, sbs: jax.Array) -> Update:
    """The update for a step with sᵀH⁻¹s = `sbs`. It is void unless the curvature is positive."""
    sy, yhy = dot(s, y), dot(y, hy)
    usable = (sy > 0) & (yhy > 0) & (sbs > 0)
    sy, yhy, sbs = (jnp.where(usable, x, 1) for x in (sy, yhy, sbs))
    tau, phi = scaling(sbs / sy, yhy / sy, s.size)
    usable &= (tau > 0) & jnp.isfinite(1 / tau + phi + yhy / sy)
    p, q = s / jnp.sqrt(sy), hy / jnp.sqrt(yhy)
    w = (jnp.sqrt(yhy / sy) * p - q) * jnp.sqrt(jnp.abs(phi) / tau)
    p, q, w = (jnp.where(usable, v, 0) for v in (p, q / jnp.sqrt(tau), w))
    return Update(jnp.where(usable, 1 / tau, 1), [(-q, q), (jnp.where(phi < 0, -w, w), w), (p, p)])


def _plain(b: jax.Array, h: jax.Array, n: int) -> tuple[jax.Array, jax.Array]:
    return jnp.ones_like(b), jnp.ones_like(b)


def _self_scaled(b: jax.Array, h: jax.Array, n: int) -> tuple[jax.Array, jax.Array]:
    return jnp.minimum(1, 1 / b), jnp.ones_like(b)


def _self_scaled_broyden(b: jax.Array, h: jax.Array, n: int) -> tuple[jax.Array, jax.Array]:
    a = jnp.maximum(b * h - 1, 0)
    distinct = a > 16 * jnp.finfo(a.dtype).eps  # Otherwise w is 0, and the whole family agrees.
    low = jnp.minimum(1, h / ((1 + a) * (1 + jnp.sqrt(a / (1 + a)))))
    high = jnp.minimum(1, 1 / b)
    least = (low - 1) / jnp.where(distinct, a, 1)
    theta = jnp.where(distinct, jnp.maximum(least, jnp.minimum(1 / low, (1 - b) / b)), 0)
    sigma = jnp.maximum(1 + a * theta, low)  # The bound holds already, but for cancellation.
    root = sigma ** (1 / (1 - max(n, 2)))
    tau = jnp.where(
        theta <= 0, jnp.minimum(high * root, sigma), high * jnp.minimum(root, 1 / theta)
    )
    return tau, (1 - theta) / sigma


SCALINGS: dict[str, Scaling] = {
    "bfgs": _plain,
    "ssbfgs": _self_scaled,
    "ssbroyden": _self_scaled_broyden,
}
