"""Explains why JAX started, but not on the accelerator that one would expect."""

from collections.abc import Iterator

from jaxdiff._doctor.advice import advice_for, gpu_fix
from jaxdiff._doctor.child import Run
from jaxdiff._doctor.diagnosis import Backend, Problem
from jaxdiff._doctor.failures import plugin_errors
from jaxdiff._doctor.installation import Installation


def start_problems(run: Run, backends: list[Backend], found: Installation) -> Iterator[Problem]:
    """The problems of a run in which `backends` started."""
    errors = "\n".join(plugin_errors(run, found))
    remarks = "\n".join(event["text"] for event in run.of("complaint") if not event["fatal"])
    only_cpu = all(backend.name == "cpu" for backend in backends)
    if only_cpu and not found.cpu_setting:
        if errors or found.cuda_plugins or found.asks_for_gpu:
            culprit = "a plugin failed" if errors else "its CUDA backend did not start"
            message = f"JAX fell back to the CPU, because {culprit}."
            hint = f"{gpu_fix(errors, found)}\nTo use the CPU on purpose, set JAX_PLATFORMS=cpu."
            yield Problem("cpu_fallback", "error", message, hint, errors or remarks or None)
            return
        if found.sees_gpu:
            message = "This machine seems to have an NVIDIA GPU, but JAX has no CUDA plugin."
            yield Problem("cpu_fallback", "warning", message, gpu_fix("", found))
            return
    if errors or remarks:
        detail = f"{errors}\n{remarks}".strip()
        hint = advice_for(detail, found) or "Update what it names, or uninstall it if unused."
        message = "JAX started, but logged a warning."
        yield Problem("backend_warning", "warning", message, hint, detail)


def missing_gpu(run: Run, backends: list[Backend], found: Installation) -> Iterator[Problem]:
    """The problem, unless the first of the `backends` that started in `run` is a GPU."""
    if backends and backends[0].is_gpu:
        return
    if not backends:
        state, hint = "JAX does not start", "Fix the other errors first."
    else:
        state = f"JAX computes on {backends[0].name}"
        if setting := found.cpu_setting:
            hint = f"Unset {setting}, which is {found.environment[setting]!r}."
        elif any(backend.is_gpu for backend in backends):
            hint = "Name the GPU's backend first in JAX_PLATFORMS."
        else:
            hint = gpu_fix("\n".join(plugin_errors(run, found)), found)
    yield Problem("gpu_required", "error", f"A GPU is required, but {state}.", hint)
