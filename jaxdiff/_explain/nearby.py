"""Compares a finite gradient with the function's values nearby, and names the step that it misses.

A gradient is wrong if the function is smooth, on both sides and over three lengths of step, and has
another slope. A kink or a jump has no slope to miss, so a ReLU and a guarded norm pass.
"""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdiff._core.report import Finding
from jaxdiff._explain import defects, mismatch
from jaxdiff._explain.interpreter import runner
from jaxdiff._explain.loss import Loss

_MULTIPLES = np.array([1, 1 / 2, 1 / 4, -1, -1 / 2, -1 / 4])
# The first is relative to 1 as well as to each entry, so that it leaves any guard around zero.
_STEPS = (2.0**-4, 2.0**-7, 2.0**-10, 2.0**-13, 2.0**-16)
_DIRECTIONS = 3  # The kinks of a network can cancel by chance in one.
_FEW_ENTRIES = 16
_LEAST_SHARE = 0.01

Entries = Sequence[Any]  # A mask for each leaf.


class _Line(NamedTuple):
    """The function at some multiples of one step along one direction."""

    step: float
    points: list[list[Any]]
    defects: np.ndarray  # What the gradient fails to predict of the change at each point.
    claim: float  # The slope that the gradient gives,
    size: float  # and the sum of its terms' magnitudes.
    noise: float
    reach: float  # The length of the direction.

    @property
    def gap(self) -> float:
        """The function's slope, less the claim."""
        return float(_slopes(self.defects, self.step).mean())

    @property
    def spread(self) -> float:
        return float(np.ptp(_slopes(self.defects, self.step)))

    @property
    def is_wrong(self) -> bool:
        is_straight = self.spread <= abs(self.claim + self.gap) / 10 + self.noise
        return is_straight and abs(self.gap) > 20 * self.spread + self.noise + 1e-4 * self.size

    def agrees(self, tolerance: float) -> bool:
        return abs(self.gap) + self.spread <= tolerance


def _slopes(changes: np.ndarray, step: float) -> np.ndarray:
    """Two estimates from each side that lies within the function's domain."""
    sides = (changes.T / (step * _MULTIPLES)).T.reshape(2, 3, *changes.shape[1:])
    inside = np.isfinite(sides).reshape(2, -1).all(1)
    return np.concatenate([2 * s[1:] - s[:-1] for s in (sides[inside] if inside.any() else sides)])


def wrong_gradients(loss: Loss, value: Any, gradients: Sequence[Any]) -> list[Finding]:
    """At most one finding for each line."""
    with loss.rewriter.pretence(), np.errstate(all="ignore"):
        found = _Comparison(loss, value, gradients).findings()
        return list({(f.file, f.line): f for f in filter(None, found)}.values())


class _Comparison:
    def __init__(self, loss: Loss, value: Any, gradients: Sequence[Any]) -> None:
        self._loss, self._run = loss, runner(loss.forward.program)
        self._value, self._gradients = float(value), list(map(_wide, gradients))
        moving = list(compress(loss.operands, loss.moving))
        self._points = list(map(_wide, moving))
        self._eps = max(float(jnp.finfo(jax.typeof(x).dtype).eps) for x in (value, *moving))
        self._steps = [h for h in _STEPS if h == _STEPS[0] or h * h > 4 * self._eps]
        self._known = set(loss.rewriter.raised)
        self._sites = defects.Sites(loss)
        self._is_sound = False

    def findings(self) -> Iterator[Finding | None]:
        """A fault in a few entries drowns in a direction that moves them all, or in their kinks."""
        everything = [np.ones(x.shape, bool) for x in self._points]
        yield (first := self._finding(everything))
        parts: list[Entries] = [[g == 0 for g in self._gradients]]
        if first is None and not self._is_sound:
            parts += self._parts()
        count = sum(x.size for x in self._points)
        yield from (self._finding(part) for part in parts if 0 < sum(map(np.sum, part)) < count)

    def _parts(self) -> list[Entries]:
        sizes = [x.size for x in self._points]
        if sum(sizes) > _FEW_ENTRIES:
            return [[x == 0 for x in self._points]]
        rows = (np.split(row, np.cumsum(sizes)[:-1]) for row in np.eye(sum(sizes), dtype=bool))
        return [[a.reshape(x.shape) for a, x in zip(r, self._points, strict=True)] for r in rows]

    def _finding(self, entries: Entries) -> Finding | None:
        wrong, is_narrow = None, False
        for step in self._steps:
            line = self._line(entries, step, 0)
            if wrong is not None:
                expected = abs(wrong.gap) * line.reach / wrong.reach
                is_narrow |= not line.is_wrong and line.agrees(expected / 4 - line.noise)
            elif line.is_wrong:
                wrong = line
            elif line.agrees(1e-3 * line.size + line.noise):
                self._is_sound = True
                return None
        others = range(1, _DIRECTIONS)
        if wrong is None or not all(self._line(entries, wrong.step, i).is_wrong for i in others):
            return None
        return self._blamed(wrong, is_narrow)

    def _blamed(self, line: _Line, is_narrow: bool) -> Finding | None:
        """What a `stop_gradient` or a straight-through rule leaves out is meant."""
        if (shares := self._sites.defects(line.points)) is None:
            return None
        shares[~np.isfinite(line.defects)] = np.nan
        line = line._replace(defects=shares.sum(1))
        if not line.is_wrong:
            return None
        blame = _slopes(shares, line.step).mean(0) / line.gap
        blame *= [not site.is_plumbing for site in self._sites.all]
        if blame.max() < _LEAST_SHARE:
            return None
        site = self._sites.all[blame.argmax()]
        slope, total = line.claim + line.gap, sum(abs(g).sum() for g in self._gradients)
        if site.is_solver and abs(line.gap) < total / 10 + 1e-4 * abs(self._value):
            return None  # Its derivative is that of the exact solution.
        # A smooth function may bend sharply close by, and rounding can make it look level.
        if not site.is_switch and (is_narrow or (abs(slope) <= line.noise and not site.has_rule)):
            return None
        pair = [i for i in (2, 5) if np.isfinite(line.defects[i])]
        entry = self._sites.entry(site, [line.points[i] for i in pair], _MULTIPLES[pair] * line.gap)
        return mismatch.finding(entry, line.claim, slope)

    def _line(self, entries: Entries, step: float, seed: int) -> _Line:
        rng, direction = np.random.default_rng(seed), []
        for x, chosen in zip(self._points, entries, strict=True):
            scale = np.maximum(abs(x), 1) if step == _STEPS[0] else np.where(x == 0, 1, abs(x))
            signs = np.where(x == 0, 1, rng.choice([-1, 1], x.shape))  # Zero may end a domain.
            turns = np.exp(2j * np.pi * rng.random(x.shape)) if np.iscomplexobj(x) else signs
            direction.append(np.where(chosen, scale * turns * rng.uniform(0.5, 1, x.shape), 0))
        direction = [np.where(np.isfinite(u), u, 0) for u in direction]
        points = [self._loss.moved([m * step * u for u in direction]) for m in _MULTIPLES]
        terms = [(g * u).real for g, u in zip(self._gradients, direction, strict=True)]
        claim, size = (float(sum(f(t).sum() for t in terms)) for f in (np.real, np.abs))
        noise = 32 * self._eps * abs(self._value) / step
        found, reach = (
            np.array(list(map(self._defect, points))),
            sum(abs(u).sum() for u in direction),
        )
        return _Line(step, points, found, claim, size, noise, reach)

    def _defect(self, operands: list[Any]) -> float:
        raised = self._loss.rewriter.raised
        try:
            value = float(self._run(*operands)[0])
        except (jax.errors.JaxRuntimeError, ValueError):  # A check that has no guard.
            value = np.nan
        for guard in set(raised) - self._known:
            del raised[guard]
            value = np.nan
        moved = map(_wide, compress(operands, self._loss.moving))
        triples = zip(self._gradients, moved, self._points, strict=True)
        return value - self._value - sum(np.nansum(g * (y - x)).real for g, y, x in triples)


def _wide(x: Any) -> np.ndarray:
    return np.asarray(x).astype(complex if np.iscomplexobj(x) else float)
