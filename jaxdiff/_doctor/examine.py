"""Decides which probes to run, and gathers what they find into a diagnosis."""

import dataclasses
import platform
import sys

from jaxdiff import __version__
from jaxdiff._doctor.cards import read_cards
from jaxdiff._doctor.child import Run, run_probe
from jaxdiff._doctor.compatibility import package_problems
from jaxdiff._doctor.diagnosis import CHECKS, Backend, Diagnosis
from jaxdiff._doctor.failures import early_end, failed_checks
from jaxdiff._doctor.fallback import missing_gpu, start_problems
from jaxdiff._doctor.installation import CORE, Installation, read_installation


def diagnose(*, require_gpu: bool, timeout: float) -> Diagnosis:
    """Examines this interpreter's JAX, allowing `timeout` seconds for each step."""
    found = read_installation()
    if found.sees_gpu:
        found.cards = read_cards(timeout)
    runs = _run_probes(found, timeout)
    first = runs[0]
    for event in first.of("version"):
        if event["name"] in found.shadows or event["name"] not in found.packages:
            found.packages[event["name"]] = event["version"]

    problems = list(package_problems(found))
    started = _backends([first])
    if started:
        problems += start_problems(first, started, found)
    for run in runs:
        problems += failed_checks(run, found)
        if not run.completed:
            problem = early_end(run, found, timeout)
            if not run.of("backend") and runs[-1].of("backend"):
                hint = f"{problem.hint}\nWith JAX_PLATFORMS=cpu, JAX does start."
                problem = dataclasses.replace(problem, hint=hint)
            problems.append(problem)
    if require_gpu:
        problems += missing_gpu(first, started, found)
    problems.sort(key=lambda problem: problem.severity != "error")
    return Diagnosis(sys.executable, _versions(found), found.environment, _backends(runs), problems)


def _run_probes(found: Installation, timeout: float) -> list[Run]:
    """Probes again after a failure, for as long as that can reach a backend not yet tested."""
    runs = [run_probe(timeout)]
    if runs[0].last_step.stage == "start" and found.environment.get("JAX_PLATFORMS") != "cpu":
        retry = run_probe(timeout, JAX_PLATFORMS="cpu")
        return [*runs, retry] if retry.of("backend") else runs
    tried: set[str] = set()
    while runs[-1].last_step.stage == "check":
        tried |= {step["backend"] for step in runs[-1].of("step") if step["backend"]}
        if tried >= {event["name"] for event in runs[-1].of("backend")}:
            break
        runs.append(run_probe(timeout, skip=tried))
    return runs


def _backends(runs: list[Run]) -> list[Backend]:
    backends: dict[str, Backend] = {}
    for run in runs:
        for event in run.of("backend"):
            untested = Backend(event["name"], event["devices"], dict.fromkeys(CHECKS, "not run"))
            backends.setdefault(untested.name, untested)
        if (step := run.last_step).stage == "check":
            backends[step.backend].checks[step.subject] = "failed"
        for event in run.of("result"):
            checks = backends[event["backend"]].checks
            checks[event["check"]] = "failed" if event["fault"] else "passed"
    return list(backends.values())


def _versions(found: Installation) -> dict[str, str | None]:
    versions: dict[str, str | None] = {"python": platform.python_version(), "jaxdiff": __version__}
    versions |= dict.fromkeys(CORE) | dict(sorted(found.packages.items()))
    if found.driver:
        versions["nvidia-driver"] = found.driver
    return versions
