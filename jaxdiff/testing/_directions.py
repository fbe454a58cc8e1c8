"""The directions in which an argument is moved."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# The tangent or cotangent of a single number. With 1, a rule that ignores it would pass.
WEIGHT = -0.75


class Direction(NamedTuple):
    """A move by 1 or i of one entry, or of several entries of similar size."""

    indices: np.ndarray
    signs: np.ndarray
    scale: float

    def moved(self, values: np.ndarray, step: float) -> np.ndarray:
        values = values.copy()
        values.flat[self.indices] += step * self.signs
        return values

    def component(self, cotangent: np.ndarray) -> float:
        """The slope in this direction, in JAX's convention for complex cotangents."""
        return float(np.sum(cotangent.flat[self.indices] * self.signs).real)

    def describe(self, name: str, shape: tuple[int, ...]) -> str:
        index = ", ".join(map(str, np.unravel_index(self.indices[0], shape)))
        text = f"{name}[{index}]" if shape else name
        if len(self.indices) > 1:
            text += f" and {len(self.indices) - 1} more entries, moved together"
        return f"the imaginary part of {text}" if np.iscomplexobj(self.signs) else text


def directions(values: np.ndarray, most: int, rng: np.random.Generator) -> list[Direction]:
    """Directions that between them move every entry: one each, if there are few enough."""
    sizes = np.abs(values).ravel()
    finite = np.flatnonzero(np.isfinite(sizes))  # Padding may be NaN or infinite, and cannot move.
    if not finite.size:
        return []
    sizes = np.where(sizes == 0, typical_size(values), sizes)
    groups = np.array_split(
        finite[np.argsort(sizes[finite], kind="stable")], min(most, finite.size)
    )
    found = []
    for group in sorted(map(np.sort, groups), key=min):
        scale = float(sizes[group].max())
        # Each entry moves in proportion to its size, and so stays on its side of zero.
        signs = np.exp2(np.round(np.log2(sizes[group] / scale)))
        signs[1:] *= rng.choice([-1.0, 1.0], len(group) - 1)
        units: list[Any] = [1, 1j] if np.iscomplexobj(values) else [1]
        found += [Direction(group, unit * signs, scale) for unit in units]
    return found


def typical_size(values: np.ndarray) -> float:
    """The median magnitude of the entries that have one, so that huge padding does not set it."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return float(np.quantile(sizes, 0.5, method="lower")) if sizes.size else 1.0


def on_host(x: Any) -> np.ndarray:
    """The values of `x` in double precision."""
    values = np.asarray(x)
    return values.astype(complex if values.dtype.kind == "c" else float)


def placed_like(x: jax.Array, values: np.ndarray) -> jax.Array:
    """`values`, with the dtype and the placement of `x`."""
    values = np.asarray(values, x.dtype)
    source = values.item() if x.ndim == 0 and jax.typeof(x).weak_type else values
    return jax.device_put(source, x.sharding if x.committed else None)


def random_like(x: jax.Array, rng: np.random.Generator, scale: float = 1.0) -> jax.Array:
    """Random weights that are all well away from zero, so that no entry goes unchecked."""
    if x.size == 1 and not jnp.iscomplexobj(x):
        return placed_like(x, np.full(x.shape, WEIGHT * scale))
    parts = rng.uniform(0.5, 1, (2, *x.shape)) * rng.choice([-scale, scale], (2, *x.shape))
    return placed_like(x, parts[0] + 1j * parts[1] if jnp.iscomplexobj(x) else parts[0])
