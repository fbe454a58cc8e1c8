"""A formula with its singular point."""

import dataclasses
from collections.abc import Callable

import numpy as np

from .twins import EXACT, jnp


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """A scalar function that is finite as written at `args`, and has derivatives there.

    Attributes:
        args: The singular point. Every entry is differentiated.
        data: Keyword arguments, which are traced but not differentiated.
        order: 2 if the Hessian exists, and 1 if only the gradient does.
        vectors: Whether it reads tied eigenvectors. Its Hessian may then be non-finite.
        side: At the edge of the domain, the sign of the steps that stay inside, for all entries of
            the point or for each. 0 allows both.
        exact: The function for the oracle, where `fun` cannot run on mpmath.
    """

    kind: str
    name: str
    fun: Callable
    args: tuple
    data: dict = dataclasses.field(default_factory=dict)
    order: int = 2
    vectors: bool = False
    side: int | tuple[int, ...] = 0
    exact: Callable | None = None

    @property
    def point(self):
        return np.concatenate([np.ravel(x) for x in self.args])

    def inward(self, step):
        return np.where(self.side, np.multiply(self.side, abs(step)), step)

    @property
    def nearby(self):
        """A regular point, far enough from the singular one to leave float32 some digits."""
        n = self.point.size
        return self.point + self.inward((-1) ** np.arange(n) * np.linspace(0.4, 0.15, n))

    def split(self, flat):
        if len(self.args) == 1 and np.ndim(self.args[0]) == 1:
            return [flat]
        ends = np.cumsum([np.size(x) for x in self.args])
        return [
            flat[end - x.size : end].reshape(x.shape) if x.ndim else flat[end - 1]
            for x, end in zip(self.args, ends, strict=True)
        ]

    def __call__(self, *args):
        """The function in JAX or, within `exactly()`, in mpmath."""
        data = {name: jnp.array(x) for name, x in self.data.items()}
        return (self.exact if self.exact and EXACT.get() else self.fun)(*args, **data)

    def flat(self, x):
        return self(*self.split(x))


def cases(kind):
    """A decorator that takes the point, then the other attributes and the data by keyword."""

    def at(*args, order=2, vectors=False, side=0, exact=None, **data):
        args = tuple(np.array(x, float) for x in args)
        data = {name: np.array(x) for name, x in data.items()}
        return lambda fun: Case(kind, fun.__name__, fun, args, data, order, vectors, side, exact)

    return at
