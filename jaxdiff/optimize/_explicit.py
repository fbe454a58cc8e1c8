"""Runs optax's own optimisers on parameters that are split over explicit mesh axes.

optax takes inner products and indexes its history without saying how the results are split, which
explicit axes refuse. So its update runs on automatic axes, and only the loss on explicit ones.
"""

from typing import Any

import jax
import optax
from jax.sharding import NamedSharding, PartitionSpec

from jaxdiff._sharding import spec_of


def on_explicit_axes(
    optimizer: optax.GradientTransformationExtraArgs, params: Any, state: Any
) -> tuple[optax.GradientTransformationExtraArgs, Any]:
    """Returns an optimiser and a first state that suit the way `params` is split."""
    split = [x for x in jax.tree.leaves(params) if any(spec_of(x))]
    if not split:
        return optimizer, state
    mesh = jax.typeof(split[0]).sharding.mesh
    axes = mesh.explicit_axes

    def shardings(tree: Any) -> Any:
        return jax.tree.map(lambda x: NamedSharding(mesh, PartitionSpec(*spec_of(x))), tree)

    def update(
        grad: Any, state: Any, params: Any, /, *, value: Any, value_fn: Any, **_: Any
    ) -> Any:
        loss = jax.sharding.explicit_axes(value_fn, axes=axes, in_sharding=(shardings(params),))

        def automatic(grad: Any, state: Any, params: Any, value: jax.Array) -> Any:
            return optimizer.update(grad, state, params, value=value, grad=grad, value_fn=loss)

        run = jax.sharding.auto_axes(automatic, axes=axes, out_sharding=shardings((params, state)))
        with jax.sharding.use_abstract_mesh(mesh):
            return run(grad, state, params, value)

    return optimizer._replace(update=update), _split_like(params, state, mesh)


def _split_like(params: Any, state: Any, mesh: Any) -> Any:
    """Splits each copy of the parameters in `state` as they are split, and each stack of copies."""
    structure: Any = jax.tree.structure(params)

    def split(x: Any, like: jax.Array) -> jax.Array:
        x = jax.numpy.asarray(x)
        extra = x.ndim - like.ndim
        if extra < 0 or x.shape[extra:] != like.shape:
            return x
        spec = PartitionSpec(*[None] * extra, *spec_of(like))
        return jax.sharding.reshard(x, NamedSharding(mesh, spec))

    def is_copy(node: Any) -> bool:
        return jax.tree.structure(node) == structure

    return jax.tree.map(
        lambda node: (
            jax.tree.map(split, node, params) if is_copy(node) else jax.numpy.asarray(node)
        ),
        state,
        is_leaf=is_copy,
    )
