"""The solvers' arithmetic: a list of real arrays that acts as one vector.

Arrays on a mesh are never joined, so each keeps its sharding.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxdiff._inputs import common_dtype, working_dtype
from jaxdiff._sharding import split_alike, vary_over
from jaxdiff.optimize._shards import axes_of

T = TypeVar("T")
Arrays = list[jax.Array]


def each(fun: Callable[..., Any], *args: Any) -> "Vector":
    """Applies `fun` part by part. An argument that is no vector goes to every call."""
    n = next(len(x.parts) for x in args if isinstance(x, Vector))
    columns = (x.parts if isinstance(x, Vector) else [x] * n for x in args)
    return Vector(list(map(fun, *columns)))


def _entrywise(fun: Callable[..., Any]) -> Callable[..., "Vector"]:
    return lambda *args: each(fun, *args)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False)
class Vector:
    """Operators work entry by entry, and `@` is the inner product. A part may be a scalar."""

    parts: list[Any]

    __add__ = __radd__ = _entrywise(operator.add)
    __mul__ = __rmul__ = _entrywise(operator.mul)
    __and__ = __rand__ = _entrywise(operator.and_)
    __or__ = __ror__ = _entrywise(operator.or_)
    __sub__ = _entrywise(operator.sub)
    __truediv__ = _entrywise(operator.truediv)
    __pow__ = _entrywise(operator.pow)
    __neg__ = _entrywise(operator.neg)
    __abs__ = _entrywise(operator.abs)
    __invert__ = _entrywise(operator.invert)
    __lt__ = _entrywise(operator.lt)
    __le__ = _entrywise(operator.le)
    __gt__ = _entrywise(operator.gt)
    __ge__ = _entrywise(operator.ge)
    __eq__ = _entrywise(operator.eq)  # type: ignore[assignment]
    __ne__ = _entrywise(operator.ne)  # type: ignore[assignment]

    def __matmul__(self, other: "Vector") -> jax.Array:
        return functools.reduce(jnp.add, map(jnp.sum, (self * other).parts))

    def all(self) -> jax.Array:
        return functools.reduce(jnp.logical_and, map(jnp.all, self.parts))

    def any(self) -> jax.Array:
        return functools.reduce(jnp.logical_or, map(jnp.any, self.parts))

    def largest(self) -> jax.Array:
        """The largest magnitude."""
        return functools.reduce(jnp.maximum, (jnp.abs(x).max(initial=0) for x in self.parts))

    def full(self, value: Any) -> "Vector":
        return each(lambda x: jnp.full_like(x, value, bool if type(value) is bool else None), self)

    def noise(self, seed: Any) -> "Vector":
        """Pseudo-random entries between 0.5 and 1 in magnitude, which cancel in no difference."""

        def draw(index: int, x: jax.Array) -> jax.Array:
            # A hash of the position compiles far more quickly than `jax.random` does.
            bits = jnp.arange(x.size, dtype=jnp.uint32).reshape(x.shape)
            bits += (
                7919 * 104729 * (jnp.asarray(seed).astype(jnp.uint32) + 1) + 1299709 * index % 2**31
            )
            for shift in (16, 13, 16):
                bits = (bits ^ (bits >> shift)) * 0x45D9F3B
            uniform = (bits >> 8).astype(x.dtype) / 2**24 - 0.5
            return split_alike(x, uniform + jnp.where(uniform < 0, -0.5, 0.5))[1]

        return Vector([draw(*pair) for pair in enumerate(self.parts)])


where = _entrywise(jnp.where)
minimum = _entrywise(jnp.minimum)


def maximum(*args: Any) -> Vector:
    return each(lambda *parts: functools.reduce(jnp.maximum, parts), *args)


def ratio(a: Any, b: Vector) -> Vector:
    """a / b, and 0 where b is 0."""
    return where(b == 0, 0, each(operator.truediv, a, b))


def choose(condition: jax.Array, a: T, b: T) -> T:
    """One of two pytrees."""
    return jax.tree.map(functools.partial(jnp.where, condition), a, b)


def loop(running: Callable[[T], Any], advance: Callable[[T], T], first: T) -> T:
    """A `while_loop` that in `shard_map` lets all of its state vary as any of it does."""
    vary = functools.partial(vary_over, axes_of(first))
    return lax.while_loop(running, lambda state: vary(advance(state)), vary(first))


class Space:
    """Turns leaves into a vector of their widest real dtype, at least float32, and back.

    With `join`, leaves of one dtype that lie on no mesh make a single part, which compiles faster.

    Attributes:
        eps: The precision of each part.
        tiny: Its smallest normal number.
    """

    def __init__(self, leaves: Sequence[Any], join: bool = False) -> None:
        self._dtypes = dtypes = [x.dtype for x in leaves]
        self._shapes = [(2,) * jnp.iscomplexobj(x) + x.shape for x in leaves]
        whole = all(jax.typeof(x).sharding.mesh.empty for x in leaves)
        self._joined = join and whole and len(dtypes) > len(set(dtypes)) == 1
        self.dtype = working_dtype(jnp.finfo(common_dtype(*dtypes)).dtype)
        infos = list(map(jnp.finfo, dtypes[:1] if self._joined else dtypes))
        self.eps = Vector([float(info.eps) for info in infos])
        self.tiny = Vector([float(info.tiny) for info in infos])

    def pack(self, leaves: Sequence[jax.Array]) -> Vector:
        parts = [jnp.stack([x.real, x.imag]) if jnp.iscomplexobj(x) else x for x in leaves]
        parts = [x.astype(self.dtype) for x in parts]
        return Vector([jnp.concatenate([x.ravel() for x in parts])] if self._joined else parts)

    def unpack(self, x: Vector) -> Arrays:
        parts = x.parts
        if self._joined:
            pieces = lax.split(parts[0], list(map(math.prod, self._shapes)))
            parts = list(map(jnp.reshape, pieces, self._shapes))
        return [
            (lax.complex(*part) if dtype.kind == "c" else part).astype(dtype)
            for part, dtype in zip(parts, self._dtypes, strict=True)
        ]
