"""Compares one function's first derivatives with its finite differences.

Each output leaf is reduced to a number by random weights, which in reverse mode are its cotangent.
So a slope is a number for each direction and output leaf.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdiff.testing import _differences
from jaxdiff.testing._differences import Difference, Estimate
from jaxdiff.testing._directions import WEIGHT, Direction, directions, on_host, placed_like
from jaxdiff.testing._modes import Arrays, Modes
from jaxdiff.testing._patches import Patch, Sides, find_patch, may_be_patched

_MOST_PER_LEAF, _MOST_IN_ALL = 256, 1024  # Directions.
_DOUBLE = float(np.finfo(float).eps)


class Comparison:
    def __init__(self, modes: Modes, rtol: float | None) -> None:
        self.modes, self.function, self.xs = modes, modes.function, modes.point.leaves
        self.rtol = rtol
        self.weights = list(map(on_host, modes.cotangents))
        self.values = list(map(on_host, self.xs))

    def run(self) -> None:
        __tracebackhide__ = True
        if not self.modes.derivatives:
            return
        gradients = self._gradients() if "reverse" in self.modes.derivatives else None
        most = max(2, min(_MOST_PER_LEAF, _MOST_IN_ALL // len(self.xs)))
        for leaf, values in enumerate(self.values):
            if not (moves := directions(values, most, self.modes.rng)):
                continue
            claims = {}
            if "forward" in self.modes.derivatives:
                claims["forward"] = np.array([self._pushed(leaf, move) for move in moves])
            if gradients:
                slopes = [[move.component(g[leaf]) for g in gradients] for move in moves]
                claims["reverse"] = np.array(slopes)
            typical = np.median(np.abs(next(iter(claims.values()))), axis=0)
            reach = max(1.0, *(move.scale for move in moves))
            for i, move in enumerate(moves):
                self._compare(leaf, move, {m: c[i] for m, c in claims.items()}, typical, reach)

    def _compare(
        self,
        leaf: int,
        move: Direction,
        claims: dict[str, np.ndarray],
        typical: np.ndarray,
        reach: float,
    ) -> None:
        """Tries ever more costly estimates until one bears the claim out."""
        __tracebackhide__ = True
        eps = self._precision(leaf)
        difference = functools.cache(
            functools.partial(self._difference, self.xs, self.modes.results, leaf, move, eps)
        )
        double = functools.cache(lambda: self._in_double_precision(leaf, move))
        step_eps = _eps(self.xs[leaf])
        careful = functools.cache(
            lambda: _differences.careful(difference, move.scale, reach, step_eps)
        )
        in_double = functools.cache(
            lambda: _differences.careful(d, move.scale, reach, _DOUBLE) if (d := double()) else []
        )

        for out, quick in enumerate(_differences.quick(difference, move.scale, step_eps)):
            rtol = math.sqrt(eps[out]) if self.rtol is None else self.rtol
            for mode, slopes in claims.items():
                claim = slopes[out]
                if may_be_patched(_of_output(difference, out), move.scale, claim, rtol):
                    finest = (eps[out] > _DOUBLE and double()) or difference
                    if patch := find_patch(_of_output(finest, out), move.scale, claim):
                        raise AssertionError(self._mismatch(mode, leaf, move, out, claim, patch))
                # A slope that is small by cancellation has the rounding errors of a typical one.
                slack = rtol * abs(claim) + 32 * eps[out] * typical[out]
                # A function that did not move may only have been rounded to the same value.
                moved = quick.slope or quick.error <= rtol * typical[out]
                if (moved and abs(claim - quick.slope) <= slack) or _any_fits(
                    careful()[out], claim, slack
                ):
                    continue
                if eps[out] > _DOUBLE and in_double():
                    # What the function's own precision cannot resolve, nor need its derivative.
                    blurred = not any(abs(e.slope) > 10 * e.error for e in careful()[out])
                    if _any_fits(in_double()[out], claim, slack + blurred * abs(claim) / 4):
                        continue
                raise AssertionError(self._mismatch(mode, leaf, move, out, claim, careful()[out]))

    def _precision(self, leaf: int) -> np.ndarray:
        """For each output. A derivative's can depend on any leaf of the function's own results."""
        outputs = np.array([max(_eps(self.xs[leaf]), _eps(y)) for y in self.modes.results])
        return np.full_like(outputs, outputs.max()) if self.function.modes else outputs

    def _gradients(self) -> list[list[np.ndarray]]:
        """For each output leaf, the cotangent of every input leaf."""
        zeros = _zeros(self.modes.cotangents)
        return [
            list(map(on_host, self.modes.pull(self.xs, _with(zeros, i, w))[1]))
            for i, w in enumerate(self.modes.cotangents)
        ]

    def _pushed(self, leaf: int, move: Direction) -> list[float]:
        tangent = placed_like(self.xs[leaf], move.moved(np.zeros_like(self.values[leaf]), WEIGHT))
        results = self.modes.push(self.xs, _with(self._zero_tangents, leaf, tangent))[1]
        pairs = zip(self.weights, results, strict=True)
        return [np.sum(w * on_host(t)).real / WEIGHT for w, t in pairs]

    @functools.cached_property
    def _zero_tangents(self) -> Arrays:
        return _zeros(self.xs)

    def _difference(
        self, xs: Arrays, ys: Arrays, leaf: int, move: Direction, eps: Any, step: float
    ) -> tuple[Any, ...]:
        ahead, behind = (
            self.function.call(
                _with(xs, leaf, placed_like(xs[leaf], move.moved(self.values[leaf], h)))
            )
            for h in (step, -step)
        )
        sides = zip(
            self.weights,
            *(map(on_host, y) for y in (ahead, behind, ys)),
            strict=True,
        )
        changes, sizes, bends, moved = np.transpose(
            [
                (
                    np.sum(w * (a - b)).real,
                    np.hypot.reduce(np.abs(w * a).ravel()),
                    np.sum(w * (a + b - 2 * y)).real,
                    np.hypot.reduce(np.abs(np.where((a != y) | (b != y), w * a, 0)).ravel()),
                )
                for w, a, b, y in sides
            ]
        )
        return changes, eps * sizes, bends, eps * moved

    def _in_double_precision(self, leaf: int, move: Direction) -> Difference | None:
        """A second opinion, for a function that cancels or has kinks close by."""

        def widened(fun: Callable[..., Any], *args: Any) -> Any:
            with jax.enable_x64(), jax.numpy_dtype_promotion("standard"):
                return fun(
                    [x.astype(v.dtype) for x, v in zip(self.xs, self.values, strict=True)], *args
                )

        try:
            ys = widened(self.function.call)
        except Exception:  # The function insists on its own dtypes.
            return None
        eps = np.array(list(map(_eps, ys)))
        return functools.cache(functools.partial(widened, self._difference, ys, leaf, move, eps))

    def _mismatch(
        self,
        mode: str,
        leaf: int,
        move: Direction,
        out: int,
        claim: float,
        found: list[Estimate] | Patch,
    ) -> str:
        what, weight = self.function.outputs[out], WEIGHT
        if self.weights[out].size > 1 or np.iscomplexobj(self.weights[out]):
            what, weight = f"a randomly weighted sum of {what}", 1
        entry = move.describe(self.modes.point.names[leaf], self.values[leaf].shape)
        digits = round(-math.log10(self._precision(leaf)[out]) * 0.7)
        verdict = "the function is not finite right beside this point. Move inside its domain."
        if isinstance(found, Patch):
            verdict = (
                f"that is the slope of a branch which ends about {found.width:.0e} from this "
                f"point. Beyond it, finite differences give {found.slope / weight + 0:.4g}. Let "
                "the branch hold the function's Taylor series, not just its value."
            )
        elif found:
            verdict = (
                f"finite differences give {found[0].slope / weight + 0:.{digits}g} ± "
                f"{found[0].error / abs(weight):.1g}. The rule is wrong, unless the function is "
                "not smooth here or loses its digits by cancellation."
            )
        return (
            f"{self.function.title(mode)}: the derivative of {what} with respect to {entry} is "
            f"{claim / weight + 0:.{digits}g}, but {verdict}"
        )


def _of_output(difference: Difference, out: int) -> Sides:
    def sides(step: float) -> tuple[float, float, float]:
        change, _, bend, rounding = (column[out] for column in difference(step))
        return change, rounding, bend

    return sides


def _any_fits(estimates: list[Estimate], claim: float, slack: float) -> bool:
    return any(abs(claim - e.slope) <= slack + 3 * e.error for e in estimates)


def _eps(x: jax.Array) -> float:
    return float(jnp.finfo(x.dtype).eps)


def _zeros(like: Arrays) -> Arrays:
    return [placed_like(x, np.zeros(x.shape)) for x in like]


def _with(arrays: Arrays, index: int, array: jax.Array) -> Arrays:
    return [*arrays[:index], array, *arrays[index + 1 :]]
