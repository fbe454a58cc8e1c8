"""The derivatives of a function in the modes that it supports, each as a function again."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdiff.testing._directions import on_host, placed_like, random_like, typical_size

Arrays = list[jax.Array]

# How JAX and jaxdiff say that a mode does not apply to a function. Other errors are faults.
_REFUSALS = (
    "can't apply forward-mode autodiff",
    "Reverse-mode differentiation does not work for",
    "is the transpose of its backward rule",
    "do not support JVP",
    "do not support transpose",
    "cannot be differentiated",
    "Differentiation rule for",
    "Transpose rule (for reverse-mode differentiation)",
)


class Point(NamedTuple):
    """The differentiable leaves of the arguments."""

    leaves: Arrays
    names: list[str]


class Function:
    """The user's function or one of its derivatives, from float leaves to float leaves."""

    def __init__(
        self, fun: Callable[[Arrays], Arrays], outputs: list[str], modes: tuple[str, ...] = ()
    ) -> None:
        self.fun, self.outputs, self.modes = fun, outputs, modes
        self.call = _compiled(fun)

    def title(self, mode: str) -> str:
        modes = (mode, *self.modes)
        return f"{'-over-'.join(modes)} mode, order {len(modes)}"


class Modes:
    """Differentiates a function at a point, and checks that all that comes of it is finite.

    Attributes:
        results: The function's value.
        cotangents: Random weights for it.
        push: Maps arguments and tangents to the value and its tangent.
        pull: Maps arguments and cotangents to the value and the gradient.
        derivatives: By mode, a derivative with fixed random weights, for the next order to check.
    """

    def __init__(self, function: Function, point: Point) -> None:
        __tracebackhide__ = True
        self.function, self.point = function, point
        self.rng = np.random.default_rng(len(function.modes))
        self.results = function.call(point.leaves)
        require_finite("The value", self.results, function.outputs)
        self.cotangents = [random_like(y, self.rng) for y in self.results]
        tangents = [random_like(x, self.rng, typical_size(on_host(x))) for x in point.leaves]

        def pull(xs: Arrays, cotangents: Arrays) -> tuple[Arrays, Arrays]:
            ys, pullback = jax.vjp(function.fun, xs)
            return ys, pullback(_cast(cotangents, ys))[0]

        self.pull = _compiled(pull)
        self.push = _compiled(lambda xs, ts: jax.jvp(function.fun, (xs,), (_cast(ts, xs),)))
        self.derivatives: dict[str, Function] = {}
        self._refusal = ""
        self._add("reverse", self.pull, self.cotangents, "the gradient for", point.names)
        self._add("forward", self.push, tangents, "the tangent of", function.outputs)
        if not self.derivatives and not function.modes:
            raise AssertionError(
                f"order 1: the function has a derivative in neither mode. {self._refusal}"
            )

    def _add(
        self, mode: str, run: Callable[..., Any], weights: Arrays, what: str, names: list[str]
    ) -> None:
        __tracebackhide__ = True
        try:
            values, derivatives = run(self.point.leaves, weights)
        except (NotImplementedError, TypeError, ValueError) as error:
            if not any(text in str(error) for text in _REFUSALS):
                raise
            self._refusal = str(error)
            return
        title, outputs = self.function.title(mode), [f"{what} {name}" for name in names]
        require_finite(title, derivatives, outputs)
        if not self.function.modes:
            self._require_same_value(title, values)
        modes = (mode, *self.function.modes)
        self.derivatives[mode] = Function(lambda xs: run(xs, weights)[1], outputs, modes)

    def _require_same_value(self, title: str, values: Arrays) -> None:
        """A rule returns the value too, and `value_and_grad` reports that one."""
        __tracebackhide__ = True
        for i, name in enumerate(self.function.outputs):
            got, expected = on_host(values[i]), on_host(self.results[i])
            gap = np.abs(got - expected)
            allowed = float(jnp.finfo(values[i].dtype).eps) ** 0.5 * np.abs(expected).max()
            if not (gap.max() <= allowed or gap.max() <= 16 * self._jitter(i)):
                k = np.argmax(gap)
                raise AssertionError(
                    f"{title}: the rule gives {got.flat[k]} for {name}, but the function gives "
                    f"{expected.flat[k]}. Let the rule call the function."
                )

    def _jitter(self, output: int) -> float:
        """How far a result moves when the arguments move by their own rounding errors."""

        def nudged(x: jax.Array) -> jax.Array:
            noise = 2 * float(jnp.finfo(x.dtype).eps) * self.rng.normal(size=x.shape)
            return placed_like(x, on_host(x) * (1 + noise))

        samples = [self.function.call(list(map(nudged, self.point.leaves))) for _ in range(8)]
        return max(
            np.abs(on_host(s[output]) - on_host(self.results[output])).max() for s in samples
        )


def _cast(arrays: Arrays, like: Arrays) -> Arrays:
    return [
        x if x.dtype == y.dtype else x.astype(y.dtype) for x, y in zip(arrays, like, strict=True)
    ]


def _compiled(fun: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit(fun)`, or `fun` itself once it turns out to branch on values in Python."""
    chosen: Callable[..., Any] = jax.jit(fun)

    def call(*args: Arrays) -> Any:
        nonlocal chosen
        try:
            return chosen(*args)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            chosen = fun
            return fun(*args)

    return call


def require_finite(title: str, arrays: Arrays, names: list[str]) -> None:
    __tracebackhide__ = True
    for name, values in zip(names, map(on_host, arrays), strict=True):
        if not np.isfinite(values).all():
            index = tuple(map(int, np.argwhere(~np.isfinite(values))[0]))
            where = f" at {list(index)}" if index else ""
            raise AssertionError(f"{title}: {name} is not finite: it is {values[index]}{where}.")
