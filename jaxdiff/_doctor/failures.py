"""Explains a probe that raised, crashed, hung or computed wrong results."""

import re
import signal
from collections.abc import Iterator

from jaxdiff._doctor.advice import advice_for, platforms_fix, reinstall
from jaxdiff._doctor.child import Run
from jaxdiff._doctor.diagnosis import Problem
from jaxdiff._doctor.installation import Installation

_KINDS = {
    "import": "import_failed",
    "start": "backend_failed",
    "check": "self_test_failed",
    "exit": "backend_failed",
}
_LINES = 20
_FRAMES = 4
_WIDTH = 500


def early_end(run: Run, found: Installation, timeout: float) -> Problem:
    """The problem that kept `run` from completing."""
    step = run.last_step
    action = {
        "import": f"Importing {step.subject}",
        "start": "Starting JAX's backends",
        "check": f"The {step.subject} check on {step.backend}",
        "exit": "Shutting JAX down",
    }[step.stage]
    raised = run.of("raised")
    if raised:
        outcome, detail = "raised an exception", raised[0]["text"]
    elif run.status is None:
        outcome, detail = f"did not finish in {timeout:g} s", _last_words(run.output)
    else:
        outcome, detail = _death(run.status), _last_words(run.output)
    advice = None
    if step.stage == "start":
        detail = "\n".join([*plugin_errors(run, found), detail]).strip()
        advice = platforms_fix(detail, found) if raised else None

    if step.stage == "import" and found.shadows:
        hint = f"Rename {' and '.join(found.shadows.values())}, which hides the installed package."
    elif step.subject == "jaxdiff":
        hint = "Reinstall jaxdiff with its dependencies. If that does not help, report this output."
    elif advice := advice or advice_for(f"{outcome}\n{detail}", found):
        hint = advice
    elif step.stage == "import" or step.backend == "cpu":
        hint = reinstall(found)
    elif run.status is None:
        hint = "Check that the driver answers (nvidia-smi), and that no other job holds the device."
    else:
        hint = f"Uninstall any plugin that you do not need.\n{reinstall(found)}"
    if run.status is None and not raised:
        hint = f"If the machine is only slow, raise --timeout.\n{hint}"
    return Problem(_KINDS[step.stage], "error", f"{action} {outcome}.", hint, detail or None)


def failed_checks(run: Run, found: Installation) -> Iterator[Problem]:
    """One problem for each backend's wrong results, and one for its exceptions."""
    groups: dict[tuple[str, bool], dict[str, str]] = {}
    for result in run.of("result"):
        if result["fault"]:
            group = groups.setdefault((result["backend"], result["raised"]), {})
            group[result["check"]] = result["fault"]
    for (backend, raised), faults in groups.items():
        checks, detail = ", ".join(faults), "\n".join(dict.fromkeys(faults.values()))
        if raised:
            message = f"The {backend} backend raised an exception in the self-test: {checks}."
            hint = advice_for(detail, found) or reinstall(found)
            yield Problem("self_test_failed", "error", message, hint, detail)
        else:
            message = f"The {backend} backend computes wrong results: {checks}."
            hint = (
                "Do not trust what it has computed. If the fault outlasts a reinstall, suspect "
                f"the driver or the hardware.\n{reinstall(found)}"
            )
            yield Problem("wrong_result", "error", message, hint, detail)


def plugin_errors(run: Run, found: Installation) -> list[str]:
    """The errors of plugins and backends that JAX logged and went on without."""
    # JAX tries these on every machine, and they fail on nearly all.
    optional = {"proxy"} if "libtpu" in found.packages else {"proxy", "tpu"}
    return [e["text"] for e in run.of("complaint") if e["fatal"] and e["backend"] not in optional]


def _death(status: int) -> str:
    if status >= 0:
        return f"ended the process with status {status}"
    names = {member.value: member.name for member in signal.Signals}
    return f"crashed with {names.get(-status, f'signal {-status}')}"


def _last_words(output: str) -> str:
    """The end of the output, with only the innermost frames of each stack that Python dumped."""
    lines, frames = [], 0
    for line in output.splitlines():
        is_frame = re.match(r'  (File ".*", line \S+ in |Binary file |\.\.\.$)', line) is not None
        frames = frames + 1 if is_frame else 0
        if line.strip() and frames <= _FRAMES and not line.startswith("Extension modules:"):
            lines.append(line[:_WIDTH])
    return "\n".join(lines[-_LINES:])
