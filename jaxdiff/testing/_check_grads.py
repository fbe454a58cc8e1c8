"""Compares a function's derivatives, in every mode and order, with finite differences."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdiff.testing import _differences
from jaxdiff.testing._directions import (
    Direction,
    directions,
    on_host,
    placed_like,
    random_like,
    typical_size,
)

Arrays = list[jax.Array]

_MOST_PER_LEAF, _MOST_IN_ALL = 256, 1024  # Directions.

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


def check_grads(
    fun: Callable[..., Any], args: Sequence[Any], *, order: int = 2, rtol: float | None = None
) -> None:
    """Checks the derivatives of `fun` at `args` against finite differences.

    Forward and reverse mode are checked, then each mode of each of those, up to `order`. A mode
    that JAX refuses for `fun`, as it does forward mode for a `jax.custom_vjp`, is left out. Each
    entry of the arguments is moved on its own; in large arguments, groups of entries are. There is
    no absolute tolerance, and the random weights are the same on every run.

    Args:
        fun: A pure function that is smooth at `args`. It may return any pytree.
        args: Its positional arguments, as a tuple of pytrees. Real and complex leaves are
            differentiated, and the others are held fixed.
        order: The highest order to check.
        rtol: The relative error allowed on top of the differences' own. The default is the square
            root of the coarsest precision in arguments and results: 3e-4 in float32, 1e-8 in
            float64.

    Raises:
        AssertionError: If a value or derivative is not finite, if a derivative is wrong, or if no
            mode applies. The message names the mode, the order and the leaf.

    Example:
        >>> jd.testing.check_grads(jd.normalize, ({"w": jnp.array([3e6, 4e6j])},))
        >>> jd.testing.check_grads(lambda x: x * jax.lax.stop_gradient(x), (3.0,))
        Traceback (most recent call last):
        AssertionError: forward mode, order 1: ... args[0] is 3, but finite differences give 6 ...
    """
    __tracebackhide__ = True
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"check_grads: `args` must be a tuple of arguments, got {type(args).__name__}. "
            "For one argument, write (x,)."
        )
    if isinstance(order, bool) or not isinstance(order, int | np.integer) or order < 1:
        raise ValueError(f"check_grads: `order` must be an integer of at least 1, got {order!r}.")
    if rtol is not None and not 0 <= rtol < 1:
        raise ValueError(f"check_grads: `rtol` must be at least 0 and below 1, got {rtol!r}.")

    function, point = _flattened(fun, tuple(args))
    values = function(point.leaves)
    _require_finite("The value", values, function.outputs)
    eps = max(float(jnp.finfo(x.dtype).eps) for x in (*point.leaves, *values))
    level = [function]
    for _ in range(order):
        checks = [_Check(f, point, eps, math.sqrt(eps) if rtol is None else rtol) for f in level]
        level = [derivative for check in checks for derivative in check.run()]
        if not level and not checks[0].function.modes:
            raise AssertionError(
                "order 1: the function has a derivative in neither mode. " + checks[0].refusal
            )
        if not level:
            break


@dataclasses.dataclass
class _Point:
    """The differentiable leaves of the arguments."""

    leaves: Arrays
    names: list[str]


@dataclasses.dataclass
class _Function:
    """The user's function or one of its derivatives, from float leaves to float leaves."""

    fun: Callable[[Arrays], Arrays]
    outputs: list[str]
    modes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self._compiled = _compiled(self.fun)

    def __call__(self, leaves: Arrays) -> Arrays:
        return self._compiled(leaves)


class _Check:
    """The comparison of one function's first derivatives with its finite differences.

    Each output leaf is reduced to a number by random weights, which in reverse mode are its
    cotangent. So a slope is a number for each direction and output leaf.
    """

    def __init__(self, function: _Function, point: _Point, eps: float, rtol: float) -> None:
        self.function, self.point, self.eps, self.rtol = function, point, eps, rtol
        self.refusal = ""
        self.rng = np.random.default_rng(len(function.modes))
        self.cotangents = [random_like(y, self.rng) for y in function(point.leaves)]
        self.weights = list(map(on_host, self.cotangents))
        self.values = list(map(on_host, point.leaves))
        self.push = _compiled(lambda xs, ts: jax.jvp(function.fun, (xs,), (ts,))[1])
        self.pull = _compiled(lambda xs, ws: jax.vjp(function.fun, xs)[1](ws)[0])

    def run(self) -> list[_Function]:
        """Returns the derivatives that exist, for the next order to check."""
        __tracebackhide__ = True
        derivatives = self._derivatives()
        modes = [derivative.modes[0] for derivative in derivatives]
        if not modes:
            return []
        gradients = self._gradients() if "reverse" in modes else []
        most = max(2, min(_MOST_PER_LEAF, _MOST_IN_ALL // len(self.values)))
        for leaf, values in enumerate(self.values):
            moves = directions(values, most, self.rng)
            if not moves:
                continue
            claims = {}
            if "forward" in modes:
                claims["forward"] = np.array([self._pushed(leaf, move) for move in moves])
            if "reverse" in modes:
                slopes = [[move.component(g[leaf]) for g in gradients] for move in moves]
                claims["reverse"] = np.array(slopes)
            with np.errstate(all="ignore"):  # Far steps may leave the function's domain.
                self._compare(leaf, moves, claims)
        return derivatives

    def _derivatives(self) -> list[_Function]:
        __tracebackhide__ = True
        f, xs = self.function, self.point.leaves
        sizes = map(typical_size, self.values)
        tangents = [random_like(x, self.rng, size) for x, size in zip(xs, sizes, strict=True)]
        candidates = {
            "reverse": (
                lambda xs: self.pull(xs, self.cotangents),
                [f"the gradient for {name}" for name in self.point.names],
            ),
            "forward": (
                lambda xs: self.push(xs, tangents),
                [f"the tangent of {name}" for name in f.outputs],
            ),
        }
        found = []
        for mode, (fun, outputs) in candidates.items():
            try:
                results = fun(xs)
            except (NotImplementedError, TypeError, ValueError) as error:
                if not any(text in str(error) for text in _REFUSALS):
                    raise
                self.refusal = str(error)
                continue
            _require_finite(self._title(mode), results, outputs)
            found.append(_Function(fun, outputs, (mode, *f.modes)))
        return found

    def _gradients(self) -> list[list[np.ndarray]]:
        """For each output leaf, the cotangent of every input leaf."""
        zeros = [placed_like(w, np.zeros(w.shape)) for w in self.cotangents]
        return [
            list(map(on_host, self.pull(self.point.leaves, _with(zeros, i, w))))
            for i, w in enumerate(self.cotangents)
        ]

    def _pushed(self, leaf: int, move: Direction) -> list[float]:
        x = self.point.leaves[leaf]
        tangent = placed_like(x, move.moved(np.zeros_like(self.values[leaf]), 1))
        results = self.push(self.point.leaves, _with(self._zero_tangents, leaf, tangent))
        return [np.sum(w * on_host(t)).real for w, t in zip(self.weights, results, strict=True)]

    @functools.cached_property
    def _zero_tangents(self) -> Arrays:
        return [placed_like(x, np.zeros(x.shape)) for x in self.point.leaves]

    def _difference(self, leaf: int, move: Direction, step: float) -> tuple[Any, Any]:
        xs = self.point.leaves
        ahead, behind = (
            self.function(_with(xs, leaf, placed_like(xs[leaf], move.moved(self.values[leaf], h))))
            for h in (step, -step)
        )
        sides = list(zip(self.weights, map(on_host, ahead), map(on_host, behind), strict=True))
        changes = [np.sum(w * (a - b)).real for w, a, b in sides]
        return changes, [np.hypot.reduce(np.abs(w * a).ravel()) for w, a, _ in sides]

    def _compare(self, leaf: int, moves: list[Direction], claims: dict[str, np.ndarray]) -> None:
        __tracebackhide__ = True
        reach = max(1.0, *(move.scale for move in moves))
        # A slope that is small by chance carries the rounding errors of a typical one.
        allowed = {
            mode: self.rtol * np.maximum(np.abs(slopes), np.median(np.abs(slopes), axis=0))
            for mode, slopes in claims.items()
        }
        for i, move in enumerate(moves):
            difference = functools.cache(functools.partial(self._difference, leaf, move))
            careful = None
            for out, quick in enumerate(_differences.quick(difference, move.scale, self.eps)):
                for mode, slopes in claims.items():
                    claim, slack = slopes[i, out], allowed[mode][i, out]
                    # A function that did not move may only have been rounded to the same value.
                    if abs(claim - quick.slope) <= slack and (quick.slope or quick.error <= slack):
                        continue
                    careful = careful or _differences.careful(
                        difference, move.scale, reach, self.eps
                    )
                    if not any(abs(claim - e.slope) <= slack + 3 * e.error for e in careful[out]):
                        raise AssertionError(
                            self._mismatch(mode, leaf, move, out, claim, careful[out])
                        )

    def _mismatch(
        self,
        mode: str,
        leaf: int,
        move: Direction,
        out: int,
        claim: float,
        estimates: list[_differences.Estimate],
    ) -> str:
        what = self.function.outputs[out]
        if self.weights[out].size > 1 or np.iscomplexobj(self.weights[out]):
            what = f"a randomly weighted sum of {what}"
        entry = move.describe(self.point.names[leaf], self.values[leaf].shape)
        digits = round(-math.log10(self.eps) * 0.7)
        found = (
            f"finite differences give {estimates[0].slope:.{digits}g} ± {estimates[0].error:.1g}. "
            "The rule is wrong, unless the function is not smooth here."
            if estimates
            else "the function is not finite right beside this point. Move inside its domain."
        )
        return (
            f"{self._title(mode)}: the derivative of {what} with respect to {entry} is "
            f"{claim:.{digits}g}, but {found}"
        )

    def _title(self, mode: str) -> str:
        modes = (mode, *self.function.modes)
        return f"{'-over-'.join(modes)} mode, order {len(modes)}"


def _flattened(fun: Callable[..., Any], args: tuple[Any, ...]) -> tuple[_Function, _Point]:
    paths, tree = jax.tree.flatten_with_path(args)
    leaves = [
        jnp.asarray(x) if isinstance(x, float | complex | np.inexact) or _is_numeric(x) else x
        for _, x in paths
    ]
    moving = [i for i, x in enumerate(leaves) if _is_differentiable(x)]
    point = _Point(
        [leaves[i] for i in moving], [f"args{jax.tree_util.keystr(paths[i][0])}" for i in moving]
    )

    def results(xs: Arrays) -> dict[str, jax.Array]:
        moved = dict(zip(moving, xs, strict=True))
        result = fun(*jax.tree.unflatten(tree, [moved.get(i, x) for i, x in enumerate(leaves)]))
        named = [
            (jax.tree_util.keystr(path), jnp.asarray(y) if isinstance(y, float) else y)
            for path, y in jax.tree.leaves_with_path(result)
        ]
        return {f"result{n}" if n else "the result": y for n, y in named if _is_differentiable(y)}

    if not moving:
        raise TypeError("check_grads: `args` holds no real or complex value. Write 1.0 for 1.")
    # The function may donate what it is given.
    outputs = list(results([placed_like(x, on_host(x)) for x in point.leaves]))
    if not outputs:
        raise TypeError("check_grads: the function returns no real or complex JAX array to check.")
    return _Function(lambda xs: list(results(xs).values()), outputs), point


def _is_numeric(x: Any) -> bool:
    return isinstance(x, np.ndarray) and jnp.issubdtype(x.dtype, jnp.number)


def _is_differentiable(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.inexact) and x.size > 0


def _compiled(fun: Callable[..., Arrays]) -> Callable[..., Arrays]:
    """`jax.jit(fun)`, or `fun` itself once it turns out to branch on values in Python."""
    chosen: Callable[..., Arrays] = jax.jit(fun)

    def call(*args: Arrays) -> Arrays:
        nonlocal chosen
        try:
            return chosen(*args)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            chosen = fun
            return fun(*args)

    return call


def _with(arrays: Arrays, index: int, array: jax.Array) -> Arrays:
    return [*arrays[:index], array, *arrays[index + 1 :]]


def _require_finite(title: str, arrays: Arrays, names: list[str]) -> None:
    __tracebackhide__ = True
    for name, values in zip(names, map(on_host, arrays), strict=True):
        if not np.isfinite(values).all():
            index = tuple(map(int, np.argwhere(~np.isfinite(values))[0]))
            where = f" at {list(index)}" if index else ""
            raise AssertionError(f"{title}: {name} is not finite: it is {values[index]}{where}.")
