"""Warnings: what the checks flagged, kept only where an experiment shows that it matters."""

import bisect
from collections.abc import Iterator
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdiff._core.compat import P
from jaxdiff._core.report import Finding, number
from jaxdiff._explain import causes, names
from jaxdiff._explain.findings import Cause
from jaxdiff._explain.loops import FOREVER
from jaxdiff._explain.loss import Loss
from jaxdiff._explain.monitor import Monitor, Probing, Site, Visit, Visits
from jaxdiff._explain.sources import unravel

# A patch that is right at so many visits, and at so many entries of each, is left in peace.
_PATCH_VISITS = 8
_PATCH_ENTRIES = 8
_STEPS = (3e-2, 1e-3, 3e-5, 1e-6)


def warnings(loss: Loss) -> list[Finding]:
    """The operations that make a finite value or its gradient suspect, in program order."""
    monitor = Monitor.of(loss)
    return [] if monitor is None else list(_Experiments(loss, monitor).findings())


class _Experiments:
    def __init__(self, loss: Loss, monitor: Monitor) -> None:
        self._loss, self._monitor = loss, monitor
        self._value, self._ticks, self._records = monitor(loss.operands, Probing())
        self._unused = set(loss.rewriter.raised)  # Checks that fail where nothing reads them.
        self._fuel = min(2 * self._ticks + 1000, FOREVER)

    def findings(self) -> Iterator[Finding]:
        flagged = sorted(self._records, key=lambda i: self._records[i].tick)
        groups = {self._monitor.sites[i].group: self._monitor.sites[i].kind for i in flagged}
        for group, kind in groups.items():
            if self._matters(kind, Probing(group=group)):
                found = self._patch(group) if kind == "point_patch" else self._first(kind, group)
                if found is not None:
                    yield found

    def _matters(self, kind: str, probing: Probing) -> bool:
        """Whether disturbing the flagged entries changes the value. Masked ones do not."""
        value = self._run(self._loss.operands, probing)[0]
        # Vectors of zero weight still move the last digits, since that zero is only rounding.
        spectral = kind in ("near_tie", "split_cluster")
        slack = 64 * float(jnp.finfo(value.dtype).eps) * abs(float(self._value)) * spectral
        return not abs(float(value) - float(self._value)) <= slack

    def _run(self, operands: list[Any], probing: Probing) -> tuple[Any, int, Visits]:
        rewriter = self._loss.rewriter
        rewriter.raised.clear()
        try:
            with rewriter.pretence():
                result = self._monitor(operands, probing._replace(fuel=self._fuel))
        except (jax.errors.JaxRuntimeError, ValueError):  # Something that has no guard.
            result = None
        if result is None or not self._unused.issuperset(rewriter.raised):
            return np.full_like(self._value, np.nan), 0, {}  # A check refused the change.
        return result

    def _visit(
        self, group: int, probing: Probing, operands: Any = None
    ) -> tuple[Site, Visit] | None:
        records = self._run(operands or self._loss.operands, probing)[2]
        visits = [(self._monitor.sites[i], r) for i, r in records.items()]
        visits = [visit for visit in visits if visit[0].group == group]
        return min(visits, key=lambda visit: visit[1].tick, default=None)

    def _first(self, kind: str, group: int) -> Finding | None:
        """Finds the first flagged entry that matters, by bisection on the visit and the entry."""
        visit = self._visit(group, Probing())
        assert visit is not None
        tick = int(visit[1].tick)
        if not self._matters(kind, Probing(group=group, tick=tick)):
            tick = bisect.bisect_left(
                range(self._ticks),
                True,
                tick,
                key=lambda tick: self._matters(kind, Probing(group=group, tick=tick)),
            )
            visit = self._visit(group, Probing(start=tick)) or visit
        site, record = visit
        flats = np.flatnonzero(record.flags)
        position = bisect.bisect_left(
            flats[:-1],
            True,
            key=lambda flat: self._matters(kind, Probing(group=group, tick=tick, stop=flat)),
        )
        at = unravel(flats[position], record.flags)
        evidence = tuple(x[at].item() for x in record.evidence)
        shown = evidence[: 1 if kind == "clamped_index" else 2]
        return _finding(site, record, at, _cause(site, evidence), shown)

    def _patch(self, group: int) -> Finding | None:
        start = 0
        for _ in range(_PATCH_VISITS):
            if (visit := self._visit(group, Probing(start=start))) is None:
                break
            site, record = visit
            tick = int(record.tick)
            slopes = self._missing_slopes(group, record)
            for flat in np.flatnonzero(slopes)[:_PATCH_ENTRIES]:
                if self._matters(site.kind, Probing(group=group, tick=tick, stop=flat, only=1)):
                    return _finding(site, record, unravel(flat, slopes), _PATCH, ())
            start = tick + 1
        return None

    def _missing_slopes(self, group: int, record: Visit) -> np.ndarray:
        """Where the branch taken nearby leaves the patch linearly, so that their slopes differ.

        A kink or a jump has no slope to miss: a safe norm and a safe division both pass.
        """
        missing = np.zeros(record.flags.shape, bool)
        noise = 64 * float(jnp.finfo(record.evidence[0].dtype).eps)
        for step in _STEPS:
            errors, floor = [], 0.0
            for multiple in (-2, -1, 1, 2):
                probing = Probing(start=record.tick, force=1)
                visit = self._visit(group, probing, self._moved(multiple * step))
                if visit is None or visit[1].flags.shape != missing.shape:
                    return missing
                errors.append(visit[1].evidence[0].astype(complex) / multiple)
                floor = np.fmax(floor, noise * visit[1].evidence[1].astype(float))
            slopes = np.stack(errors)
            # One side may lie outside the function's domain.
            for side, other in ((slice(0, 2), slice(2, 4)), (slice(2, 4), slice(0, 2))):
                slopes[side] = np.where(np.isnan(slopes[side]).all(0), slopes[other], slopes[side])
            with np.errstate(invalid="ignore"):
                mean = slopes.mean(0)
                missing |= (np.abs(slopes - mean) <= 0.15 * np.abs(mean)).all(0) & (
                    abs(mean) > floor
                )
        return missing & record.flags

    def _moved(self, step: float) -> list[Any]:
        """The operands, a step along a direction that is the same on every call."""
        rng = np.random.default_rng(0)
        points = map(np.asarray, compress(self._loss.operands, self._loss.moving))
        return self._loss.moved(
            [step * rng.uniform(0.5, 1.5, x.shape) * np.where(x == 0, 1, np.abs(x)) for x in points]
        )


_PATCH = Cause(
    "point_patch",
    "a branch is taken only at this single point, and its slope is not the slope of the function "
    "around it.",
    "Give the branch the right slope with a Taylor series, as in jnp.where(x == 0, 1 + x / 2, ...) "
    "for expm1(x) / x, or write a rule with jaxdiff.custom_vjp.",
)


def _cause(site: Site, evidence: tuple[Any, ...]) -> Cause:
    shown = [number(x) for x in evidence]
    if site.kind == "clamped_index":
        index = f"the index {shown[0]}" if evidence[0] >= 0 else "a negative index"
        message = (
            f"{index} is out of range: JAX clamps it to {max(min(evidence), 0)}, so the value "
            "uses another entry, and the gradient may not even match that."
        )
        return Cause(site.kind, message, causes.INDEX_HINT)
    if site.step.primitive is P.div:
        message = (
            f"the derivative of a division squares the divisor {shown[0]}, which overflows, so the "
            "divisor gets a zero gradient."
        )
        hint = "Use jaxdiff.divide or jaxdiff.normalize, which never form the square."
        return Cause(site.kind, message, hint)
    if site.kind == "norm_overflow":
        message = (
            f"a sum of squares overflows (the largest entry is {shown[0]}), so what is divided by "
            "it is 0, with a zero gradient."
        )
        hint = "Use jaxdiff.norm, normalize or clip_norm, which scale first, or a wider dtype."
        return Cause(site.kind, message, hint)
    if site.kind == "near_tie":
        values = "singular values" if site.step.primitive is P.svd else "eigenvalues"
        message = (
            f"the {values} {shown[0]} and {shown[1]} are {abs(evidence[0] - evidence[1]):.1e} "
            "apart. The derivative of their vectors divides by that gap, and is not to be trusted."
        )
        return Cause(site.kind, message, causes.SPECTRAL_HINT)
    message = (
        f"the truncation to k = {shown[2]} cuts through a tied cluster: it keeps a value of size "
        f"{shown[0]} and drops one of {shown[1]}, so the result is arbitrary and has no derivative."
    )
    return Cause(site.kind, message, "Choose a k that keeps the whole cluster, or drops it.")


def _finding(
    site: Site, record: Visit, at: tuple[int, ...], cause: Cause, operands: tuple[Any, ...]
) -> Finding:
    name = site.step.params["name"] if site.kind == "split_cluster" else site.step.primitive.name
    return cause.finding(
        **names.place(site.step, site.scope),
        operation=name.removeprefix("_linalg_"),
        phase="forward" if site.kind in ("clamped_index", "norm_overflow") else "backward",
        index=at,
        operands=operands,
        iteration=tuple(map(int, record.rows)),
    )
