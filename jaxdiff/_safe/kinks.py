"""Gives the root of a sum of squares zero derivatives where every term is zero.

The zero is written as `0 * s`, which discards nothing: a singularity before or after the root still
shows. A sum that merely underflowed is no kink, and stays non-finite.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxdiff._safe.build import Builder
from jaxdiff._safe.program import Node
from jaxdiff._safe.roots import Roots
from jaxdiff._safe.squares import Squares
from jaxdiff._safe.traits import is_library_function


class KinkBuilder(Builder):
    """A builder that rewrites kinks, and the squares of kinks, as it meets them."""

    def __init__(self) -> None:
        super().__init__()
        self.squares, self.roots = Squares(self), Roots(self)

    def fresh(self) -> "KinkBuilder":
        return KinkBuilder()

    def apply(self, eqn: core.JaxprEqn, operands: list[Node]) -> list[Node]:
        name = eqn.primitive.name
        if name in ("remat2", "cond", "scan"):
            return self.roots.through_bodies(eqn, operands)
        results = self.add(eqn, operands)
        if len(results) != 1 or not results[0].varies:
            return results
        (result,), x = results, operands[0] if operands else results[0]
        is_root = name == "sqrt" or (name == "pow" and operands[1].scalar == 0.5)
        if is_root and x in self.squares and x.shape == result.shape and not _is_complex(x):
            root = self.call(_flattened, result, self.squares.witness(x), x)
            self.roots.add(root, lambda: x)
            return [root]
        if name == "abs" and _is_complex(x):
            return [self._length(result, [x])]
        square = self.roots.visit(result)
        self.squares.visit(result, square)
        return [square]

    def called(self, eqn: core.JaxprEqn, operands: list[Node], results: list[Node]) -> list[Node]:
        # `hypot` rescales its arguments, which hides its squares and leaves it a slope of ½ at 0.
        is_hypot = eqn.params.get("name") == "hypot" and is_library_function(eqn.params["jaxpr"])
        if not is_hypot or not results[0].varies:
            return results
        if any(x.shape not in ((), results[0].shape) for x in operands):
            operands = [self.call(_aligned, x, results[0]) for x in operands]
        return [self._length(results[0], operands)]

    def _length(self, length: Node, parts: Sequence[Node]) -> Node:
        """The Euclidean length of `parts`, which is exactly zero only if they all are."""
        dtype = length.aval.dtype

        def total(term: Any, *xs: Any) -> Any:
            terms = [lax.convert_element_type(term(x).real, dtype) for x in xs]
            return sum(terms[1:], terms[0])

        def flattened(r: Any, *xs: Any) -> Any:
            return _flattened(r, False, total(lambda x: x, *xs))

        root = self.call(flattened, length, *parts)
        self.roots.add(root, lambda: self.call(lambda *xs: total(_squared, *xs), *parts))
        return root


def _flattened(root: Any, witness: Any, argument: Any) -> Any:
    flat = lax.mul(argument, lax.full_like(argument, 0, shape=()))
    is_smooth = lax.bitwise_or(witness, lax.ne(root, lax.full_like(root, 0, shape=())))
    return lax.select(is_smooth, root, lax.abs(flat))


def _squared(x: Any) -> Any:
    return jnp.asarray(x) * jnp.conj(x)


def _aligned(x: Any, like: Any) -> Any:
    return jnp.broadcast_to(x, jax.typeof(like).shape)


def _is_complex(node: Node) -> bool:
    return node.aval.dtype.kind == "c"
