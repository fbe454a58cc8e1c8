"""Turns polynomials into arrays."""

import functools
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdiff._core.compat import P
from jaxdiff._core.ir import Node, made_by
from jaxdiff._safe.cuts import reroute_p
from jaxdiff._safe.kinks import KinkBuilder
from jaxdiff._safe.limits.series import Algebra, Argument, Factor, Names, Series, T, Terms, named
from jaxdiff._sharding import broadcast_like, vary_alike


class Arrays:
    """The arrays of an algebra's atoms, from those of their nodes.

    Attributes:
        t: The array of t and the names of its axes, once a caller has set them.
    """

    def __init__(self, algebra: Algebra, values: dict[Node, Any], dtype: Any) -> None:
        self._algebra, self.values, self.dtype = algebra, values, dtype
        self._atoms: dict[int, Any] = {}
        self.t: tuple[Any, tuple[int, ...]] = (None, ())

    def without(self, tangents: Collection[Node]) -> "Arrays":
        """The same arrays, with stand-ins for tangents. No test may depend on those."""
        values = dict(self.values)
        for i, x in enumerate(x for x in self.values if x in tangents):
            values[x] = direction(values[x], i)
        other = Arrays(self._algebra, values, self.dtype)
        other.t = self.t
        return other

    def holding(self, nodes: Collection[Node]) -> "Arrays":
        """The same arrays, without the derivatives of some nodes."""
        values = {x: lax.stop_gradient(v) if x in nodes else v for x, v in self.values.items()}
        return Arrays(self._algebra, values, self.dtype)

    def of(self, x: Series, names: Names) -> Any:
        """An array that broadcasts against one with these axes."""
        by_power = [(c, grade.power) for grade, c in x.graded().items()]
        terms = (
            self._sum(c.key, names) * self._raised(T, p, names) if p else self._sum(c.key, names)
            for c, p in by_power
        )
        return _total(terms, self.dtype)

    def size(self, x: Series, names: Names) -> Any:
        """The sum of the magnitudes of a coefficient's terms."""
        return _total((abs(self._sum((term,), names)) for term in x.key), self.dtype)

    def _sum(self, terms: Terms, names: Names) -> Any:
        def product(monomial: Any, c: Any) -> Any:
            factors = sorted((self._raised(f, p, names) for f, p in monomial), key=_rank)
            start = [] if c == 1 and factors else [jnp.asarray(c, jnp.result_type(self.dtype, c))]
            return functools.reduce(operator.mul, [*start, *factors])

        with np.errstate(over="ignore"):  # A coefficient beyond the dtype's range is infinite.
            return _total((product(*term) for term in terms), self.dtype)

    def _raised(self, factor: Factor, power: float, names: Names) -> Any:
        x, own = self.t if factor == T else (self._atom(factor[0]), factor[1])
        x = x if power == 1 else x ** (int(power) if power == int(power) else power)
        return placed(x, own, names)

    def _atom(self, number: int) -> Any:
        if number not in self._atoms:
            atom = self._algebra.atoms[number]
            if atom.make is None:
                x = self.values[atom.node]  # type: ignore[index]
            else:
                x = atom.make(*map(self._argument, atom.arguments))
            x = x if x.shape == atom.shape else x.reshape(atom.shape)
            is_narrow = not jnp.issubdtype(x.dtype, jnp.inexact) or x.dtype.itemsize < 4
            self._atoms[number] = x.astype(self.dtype) if is_narrow else x
        return self._atoms[number]

    def _argument(self, x: Argument) -> Any:
        if x.aval is None:
            return self._sum(x.terms, x.names)
        if not jnp.issubdtype(x.aval.dtype, jnp.inexact):  # Indices must not pass through floats.
            (((((number, own), _),), _),) = x.terms
            atom = self._algebra.atoms[number]
            value = placed(self.values[atom.node].reshape(atom.shape), own, x.names)  # type: ignore[index]
        else:
            value = self._sum(x.terms, x.names)
        return jnp.broadcast_to(cast(value, x.aval.dtype), x.aval.shape)


def placed(x: Any, own: Sequence[int], names: Names) -> Any:
    """Lays the axes of `x` along those of the same names."""
    if not own:
        return x
    places = [names.index(name) for name in own]
    shape = [x.shape[places.index(d)] if d in places else 1 for d in range(len(names))]
    x = lax.transpose(x, sorted(range(len(own)), key=places.__getitem__))
    return lax.broadcast_in_dim(x, shape, sorted(places))


def spread(x: Any, like: Any) -> Any:
    """Broadcasts a scalar, or an array of the same rank, to the shape and sharding of another."""
    return broadcast_like(x, jax.typeof(like), range(jnp.ndim(x)))


def direction(like: Any, seed: int) -> Any:
    """Entries of either sign, with no pattern."""
    count = lax.iota("float32", like.size).reshape(like.shape)
    wave = jnp.sin(2.399963 * (count + 1) * (1 + seed * 0.371) + seed)
    return vary_alike(like, spread((wave + jnp.sign(wave) / 2).astype(like.dtype), like))[1]


def cast(x: Any, dtype: Any) -> Any:
    return (x if jnp.issubdtype(dtype, jnp.complexfloating) else x.real).astype(dtype)


def laid(x: Any, own: Names, names: Names) -> Any:
    """The same, for an `x` that has axes of length 1."""
    return placed(x.reshape([n for n in x.shape if n != 1]), named(own), names)


def emit(
    builder: KinkBuilder,
    algebra: Algebra,
    dtype: Any,
    nodes: Sequence[Node],
    fun: Callable[[Arrays], Sequence[Any]],
) -> list[Node]:
    """Adds the operations of `fun`, which may read `nodes` and any atom."""
    leaves = list(dict.fromkeys([*nodes, *(a.node for a in algebra.atoms if a.node is not None)]))

    def traced(*values: Any) -> Sequence[Any]:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return fun(Arrays(algebra, dict(zip(leaves, values, strict=True)), dtype))

    found = builder.call_many(traced, *(x if x in nodes else builder.current(x) for x in leaves))
    carriers = (y.step.operands[1] for y in found if y.step and y.step.primitive is reroute_p)
    builder.internal.update(step.operands[0] for x in carriers if (step := made_by(x, P.select_n)))
    return found


def _rank(x: Any) -> int:
    return sum(n != 1 for n in x.shape)


def _total(terms: Iterable[Any], dtype: Any) -> Any:
    first, *rest = sorted(terms, key=_rank) or [jnp.zeros((), dtype)]
    return sum(rest, first)
