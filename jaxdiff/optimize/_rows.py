"""Where the inverse Hessian lies: whole, or split by rows over a mesh.

A split matrix is touched only inside `shard_map`, so the compiler has no choice that could gather
it. The vectors are whole on every device. JAX splits evenly, so rows of zeros fill the last block.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdiff._sharding import manual_axes, placed
from jaxdiff.optimize._inverse_hessian import Update, dot, identity


@dataclasses.dataclass(frozen=True)
class Whole:
    """The n × n matrix, wherever the parameters are."""

    def rows_per_device(self, n: int) -> int:
        return n

    def check(self, params: Any) -> None:
        """Any place will do."""

    def adopt(self, matrix: jax.Array) -> jax.Array:
        n = matrix.shape[1]
        return matrix if len(matrix) == n else placed(matrix, PartitionSpec())[:n]

    def identity(self, scale: jax.Array, n: int) -> jax.Array:
        return identity(scale, (n, n))

    def product(self, matrix: jax.Array, vector: jax.Array) -> jax.Array:
        return dot(matrix, vector)

    def renewed(
        self, old: jax.Array, update: Update, restart: jax.Array, fresh: Callable[[], jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        """The next matrix: updated, or on a restart `fresh()` · I, and then also that factor."""
        # A branch, not a select: XLA would redo the update's vector arithmetic for every entry.
        matrix = lax.cond(restart, lambda old: identity(fresh(), old.shape), update.matrix, old)
        return matrix, matrix[0, 0]


@dataclasses.dataclass(frozen=True)
class Split:
    """Equal blocks of rows along `axes` of `mesh`."""

    mesh: Mesh
    axes: tuple[str, ...]

    def rows_per_device(self, n: int) -> int:
        return -(-n // self._blocks)

    def check(self, params: Any) -> None:
        """Refuses a place from which the mesh cannot be reached."""
        if manual_axes():
            raise ValueError(
                "bfgs: `sharding` splits the inverse Hessian over the whole mesh, which cannot be "
                "done from inside shard_map. Keep shard_map inside the loss and optimise outside "
                "it, or leave out `sharding`."
            )
        for path, x in jax.tree.leaves_with_path(params):
            mesh = jax.typeof(x).sharding.mesh
            pinned = not isinstance(x, jax.core.Tracer) and x.committed
            strays = pinned and x.sharding.device_set != set(self.mesh.devices.flat)
            if strays or not (mesh.empty or mesh == self.mesh.abstract_mesh):
                raise ValueError(
                    f"bfgs: params{jax.tree_util.keystr(path)} lies on "
                    f"{x.sharding if pinned else mesh}, but `sharding` has {self.mesh}. Move the "
                    "parameters to that mesh: jax.device_put(params, jax.NamedSharding(mesh, "
                    "jax.P()))."
                )

    def adopt(self, matrix: jax.Array) -> jax.Array:
        """Also takes a matrix that was saved whole, or from another number of devices."""
        n = matrix.shape[1]
        rows = self.rows_per_device(n) * self._blocks
        if len(matrix) != rows:
            matrix = jnp.pad(
                Whole().adopt(placed(matrix, PartitionSpec())), ((0, rows - n), (0, 0))
            )
        return placed(matrix, self._spec, self.mesh)

    def identity(self, scale: jax.Array, n: int) -> jax.Array:
        rows = self.rows_per_device(n)

        def block(scale: jax.Array) -> jax.Array:
            return identity(scale, (rows, n), lax.axis_index(self.axes) * rows)

        return self._by_block(block, PartitionSpec())(scale)

    def product(self, matrix: jax.Array, vector: jax.Array) -> jax.Array:
        parts = self._by_block(dot, self._spec, PartitionSpec())(matrix, vector)
        return placed(parts, PartitionSpec(), self.mesh)[: vector.size]

    def renewed(
        self, old: jax.Array, update: Update, restart: jax.Array, fresh: Callable[[], jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        padding, scale = len(old) - old.shape[1], fresh()

        # The branch is inside, since `vmap` cannot turn one into a select on explicit axes.
        def block(old: jax.Array, shared: Any) -> jax.Array:
            update, restart, scale = shared
            first = lax.axis_index(self.axes) * len(old)

            # Sliced outside the branch, u would be computed anew, and could round unlike v.
            def updated(old: jax.Array) -> jax.Array:
                terms = [
                    (lax.dynamic_slice_in_dim(jnp.pad(u, (0, padding)), first, len(old)), v)
                    for u, v in update.terms
                ]
                return update._replace(terms=terms).matrix(old)

            return lax.cond(restart, lambda old: identity(scale, old.shape, first), updated, old)

        by_block = self._by_block(block, self._spec, PartitionSpec())
        return by_block(old, (update, restart, scale)), scale

    @property
    def _blocks(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    @property
    def _spec(self) -> PartitionSpec:
        return PartitionSpec(self.axes)

    def _by_block(self, fun: Callable[..., jax.Array], *specs: PartitionSpec) -> Any:
        return jax.shard_map(fun, mesh=self.mesh, in_specs=specs, out_specs=self._spec)


Rows = Whole | Split


def rows_of(sharding: Any) -> Rows:
    """Checks the `sharding` option of `bfgs`."""
    if sharding is None:
        return Whole()
    fix = "Pass jax.NamedSharding(mesh, jax.P('rows')), where 'rows' is an axis of the mesh."
    if not isinstance(sharding, NamedSharding) or not isinstance(sharding.mesh, Mesh):
        raise TypeError(
            f"bfgs: `sharding` must be a NamedSharding on a jax.sharding.Mesh, got {sharding!r}. "
            + fix
        )
    first, *rest = tuple(sharding.spec) or (None,)
    if not isinstance(first, str | tuple) or not first or any(rest) or len(rest) > 1:
        raise ValueError(
            f"bfgs: `sharding` must split the rows of a matrix and nothing else, got "
            f"{sharding.spec}. {fix}"
        )
    axes, automatic = first if isinstance(first, tuple) else (first,), sharding.mesh.auto_axes
    # JAX lets automatic axes divide only what explicit ones have left. The blocks stay the same.
    return Split(sharding.mesh, tuple(sorted(axes, key=automatic.__contains__)))
