"""Warnings: what the checks flagged, kept only where an experiment shows that it matters."""

import bisect
from collections.abc import Iterator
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


def warnings(loss: Loss) -> list[Finding]:
    """The operations that make a finite value or its gradient suspect, in program order."""
    monitor = Monitor.of(loss)
    return [] if monitor is None else list(_Experiments(loss, monitor).findings())


class _Experiments:
    def __init__(self, loss: Loss, monitor: Monitor) -> None:
        self._loss, self._monitor = loss, monitor
        self._values, self._ticks, self._records = monitor(loss.operands, Probing())
        self._unused = set(loss.rewriter.raised)  # Checks that fail where nothing reads them.
        self._fuel = min(2 * self._ticks + 1000, FOREVER)

    def findings(self) -> Iterator[Finding]:
        flagged = sorted(self._records, key=lambda i: self._records[i].tick)
        groups = {self._monitor.sites[i].group: self._monitor.sites[i].kind for i in flagged}
        for group, kind in groups.items():
            applies = self._loss.has_derivative or kind != "near_tie"
            if applies and self._matters(kind, Probing(group=group)):
                yield self._first(kind, group)

    def _matters(self, kind: str, probing: Probing) -> bool:
        """Whether disturbing the flagged entries changes a value. Masked ones do not."""
        # Vectors of zero weight still move the last digits, since that zero is only rounding.
        slack = 64 * (kind in ("near_tie", "split_cluster"))
        return not all(
            np.all(abs(new - old) <= slack * jnp.finfo(old.dtype).eps * abs(old).max(initial=0))
            for new, old in zip(self._run(probing)[0], self._values, strict=True)
        )

    def _run(self, probing: Probing) -> tuple[Any, int, Visits]:
        rewriter = self._loss.rewriter
        rewriter.raised.clear()
        try:
            with rewriter.pretence():
                result = self._monitor(self._loss.operands, probing._replace(fuel=self._fuel))
        except (jax.errors.JaxRuntimeError, ValueError):  # Something that has no guard.
            result = None
        if result is None or not self._unused.issuperset(rewriter.raised):
            return [np.nan] * len(self._values), 0, {}  # A check refused the change.
        return result

    def _visit(self, group: int, probing: Probing) -> tuple[Site, Visit] | None:
        visits = [(self._monitor.sites[i], r) for i, r in self._run(probing)[2].items()]
        visits = [visit for visit in visits if visit[0].group == group]
        return min(visits, key=lambda visit: visit[1].tick, default=None)

    def _first(self, kind: str, group: int) -> Finding:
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


def _cause(site: Site, evidence: tuple[Any, ...]) -> Cause:
    shown = [number(x) for x in evidence]
    if site.kind == "clamped_index":
        index = f"the index {shown[0]}" if evidence[0] >= 0 else "a negative index"
        message = (
            f"{index} is out of range: JAX clamps it to {max(min(evidence), 0)}, so the value "
            "uses another entry, and the gradient may not even match that."
        )
        return Cause(site.kind, message, causes.INDEX_HINT)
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
