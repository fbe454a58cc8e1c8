"""A diagnosis as text for people, and as JSON for programs."""

import dataclasses
import json
import textwrap
from collections import Counter
from collections.abc import Mapping

from jaxdiff._doctor.compatibility import SUPPORTED
from jaxdiff._doctor.diagnosis import Backend, Diagnosis, Problem


def as_json(diagnosis: Diagnosis) -> str:
    """One JSON object, in the schema that `--help` documents."""
    return json.dumps({"ok": diagnosis.ok, **dataclasses.asdict(diagnosis)}, indent=2)


def as_text(diagnosis: Diagnosis) -> str:
    """The facts, then the problems, then the verdict: a terminal shows the end."""
    notes = {"python": f" ({diagnosis.executable})", "jaxdiff": f" (supports JAX {SUPPORTED})"}
    versions = {
        name: (version or "not installed") + notes.get(name, "")
        for name, version in diagnosis.versions.items()
    }
    sections = [_table("Versions", versions)]
    if diagnosis.environment:
        values = {name: value or "(empty)" for name, value in diagnosis.environment.items()}
        sections.append(_table("Environment", values))
    sections += map(_backend, diagnosis.backends)
    sections += map(_problem, diagnosis.findings)
    return "\n\n".join([*sections, _verdict(diagnosis)])


def _table(title: str, rows: Mapping[str, str]) -> str:
    width = max(map(len, rows))
    return "\n".join([title, *(f"  {name:{width}}  {value}" for name, value in rows.items())])


def _backend(backend: Backend) -> str:
    devices = ", ".join(f"{count} x {kind}" for kind, count in Counter(backend.devices).items())
    return _table(f"Backend {backend.name}", {"devices": devices, **backend.checks})


def _problem(problem: Problem) -> str:
    lines = [f"{problem.severity} [{problem.kind}] {problem.message}"]
    if problem.detail:
        lines.append(textwrap.indent(problem.detail, "      "))
    return "\n".join([*lines, textwrap.indent(problem.hint, "  ")])


def _verdict(diagnosis: Diagnosis) -> str:
    counts = Counter(problem.severity for problem in diagnosis.findings)
    summary = ", ".join(f"{n} {severity}{'s' * (n > 1)}" for severity, n in counts.items())
    if not diagnosis.ok:
        return f"Found {summary}."
    return f"Found {summary or 'no problems'}. JAX computes on {diagnosis.backends[0].name}."
