"""Runs the probe or a tool in a child process, and outlives it however it ends."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any, Literal, NamedTuple

Event = dict[str, Any]

_SETTINGS = {
    # By default JAX takes most of each GPU's memory, which a running job may need.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    # The compiler is under test, and the user's cache is not ours to write to.
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    "PYTHONUNBUFFERED": "1",
}
# The options that decide where the interpreter imports from.
_FLAGS = {"ignore_environment": "-E", "no_user_site": "-s", "no_site": "-S", "safe_path": "-P"}
_GRACE_SECONDS = 3
_OUTPUT_BYTES = 1 << 16


class Step(NamedTuple):
    """A step of the probe. `subject` is the module being imported or the check being run."""

    stage: Literal["import", "start", "check", "exit"]
    subject: str = ""
    backend: str = ""


@dataclass(frozen=True)
class Run:
    """One run of the probe.

    Attributes:
        events: What it reported before it ended.
        output: The end of what it printed, on either stream.
        status: Its exit status, negative for a signal, or None if it had to be stopped.
    """

    events: list[Event]
    output: str
    status: int | None

    def of(self, kind: str) -> list[Event]:
        """The events of one kind."""
        return [event for event in self.events if event["event"] == kind]

    @property
    def last_step(self) -> Step:
        steps = [Step(e["stage"], e["subject"], e["backend"]) for e in self.of("step")]
        return steps[-1] if steps else Step("import", "jax")

    @property
    def completed(self) -> bool:
        return self.status == 0 and self.last_step.stage == "exit"


def run_probe(timeout: float, *, skip: Iterable[str] = (), **environment: str) -> Run:
    """Runs the probe until it ends or one step takes more than `timeout` seconds."""
    # Files, because a pipe blocks a noisy child and stays open while any grandchild lives.
    with tempfile.TemporaryDirectory(prefix="jaxdiff-", ignore_cleanup_errors=True) as directory:
        journal, output = Path(directory, "journal"), Path(directory, "output")
        journal.touch()
        flags = [flag for name, flag in _FLAGS.items() if getattr(sys.flags, name)]
        probe = [sys.executable, *flags, "-m", "jaxdiff._doctor.probe"]
        process = _spawn([*probe, str(journal), str(timeout), *skip], environment, output)
        try:
            status = _wait(process, journal, timeout)
        finally:
            _stop(process)
        return Run(_read_events(journal), _read_end(output), status)


def output_of(command: list[str], timeout: float) -> str:
    """What a tool prints within `timeout` seconds. It is empty if there is no such tool."""
    with tempfile.TemporaryDirectory(prefix="jaxdiff-", ignore_cleanup_errors=True) as directory:
        output = Path(directory, "output")
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            process = _spawn(command, {}, output)
            try:
                process.wait(timeout)
            finally:
                _stop(process)
        return _read_end(output)


def _spawn(
    command: list[str], environment: Mapping[str, str], output: Path
) -> subprocess.Popen[bytes]:
    with output.open("wb") as file:
        return subprocess.Popen(
            command,
            env={**os.environ, **_SETTINGS, **environment},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )


def _wait(process: subprocess.Popen[bytes], journal: Path, timeout: float) -> int | None:
    steps, deadline = 0, monotonic() + timeout
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(0.05)
        # Only steps count as progress: a plugin that retries for ever may log for ever too.
        begun = sum(event["event"] == "step" for event in _read_events(journal))
        if begun > steps:
            steps, deadline = begun, monotonic() + timeout
        elif monotonic() > deadline:
            return None


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Ends the child, if it still runs, and what it has started, such as a compiler."""
    for force in (False, True):
        if process.poll() is not None:
            return
        if sys.platform == "win32":
            process.kill()
        else:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL if force else signal.SIGTERM)
        # A process that is stuck inside a driver outlives even SIGKILL.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)


def _read_events(journal: Path) -> list[Event]:
    events = []
    for line in journal.read_bytes().splitlines():
        with contextlib.suppress(ValueError):  # The last line may be half written.
            events.append(json.loads(line))
    return events


def _read_end(output: Path) -> str:
    with output.open("rb") as file:
        file.seek(max(0, output.stat().st_size - _OUTPUT_BYTES))
        return file.read(_OUTPUT_BYTES).decode(errors="replace")
