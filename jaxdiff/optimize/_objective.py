"""The loss of `minimize` as a function of one real vector."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr

from jaxdiff._sharding import vary_over
from jaxdiff.optimize._bounds import Box
from jaxdiff.optimize._parameters import conjugate
from jaxdiff.optimize._shards import axes_of
from jaxdiff.optimize._trace import apply, is_traceable
from jaxdiff.optimize._vector import Space, Vector


class Point(NamedTuple):
    x: Vector
    value: jax.Array
    grad: Vector

    @property
    def finite(self) -> jax.Array:
        return (
            jnp.isfinite(self.value) & ((abs(self.x) < jnp.inf) & (abs(self.grad) < jnp.inf)).all()
        )


class Objective(NamedTuple):
    jaxpr: Jaxpr  # It gives the loss, and then its gradient.
    operands: list[Any]
    space: Space
    box: Box

    @property
    def eps(self) -> float:
        """The precision of the loss, which is no better than that of its best parameters."""
        dtype = self.jaxpr.outvars[0].aval.dtype  # type: ignore[attr-defined]
        return max(float(jnp.finfo(dtype).eps), min(self.space.eps.parts))

    def at(self, x: Vector) -> Point:
        """The loss at `x`, as the parameters' dtypes round it."""
        leaves = self.space.unpack(x)
        value, *grad = apply(self.jaxpr, self.operands, leaves)
        point = Point(self.space.pack(leaves), value, self.space.pack(conjugate(grad)))
        return vary_over(axes_of(x), point)

    def value(self, x: Vector) -> jax.Array:
        """The loss for a line search to differentiate. Its gradient is the one that was traced."""

        def at(x: Vector, operands: list[Any]) -> Point:
            return self._replace(operands=operands).at(x)

        def rule(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
            point = at(*primals)
            return point.value, (point.grad @ tangents[0]).astype(point.value.dtype)

        loss = jax.custom_jvp(lambda *args: at(*args).value)
        loss.defjvp(rule)
        return loss(x, self.operands)

    def near(self, x: Vector) -> Point:
        """The loss at the nearest point within the bounds."""
        return self.at(self.box.clip(x))

    def slope(self, point: Point) -> Vector:
        return self.box.projected(point.x, point.grad)

    def linearised(self, x: Vector) -> tuple[Vector, Callable[[Vector], tuple[Vector]]]:
        """The gradient, and the product with the Hessian, as a pytree.

        It is reverse mode twice, which a loss that holds a `jax.custom_vjp` supports too.
        """
        return jax.vjp(lambda x: self.at(x).grad, x)

    def has_hessian(self, x: Vector) -> bool:
        def product(operands: list[Any], x: Vector) -> tuple[Vector]:
            return self._replace(operands=operands).linearised(x)[1](x)

        return is_traceable(product, self.operands, x, closed=True)
