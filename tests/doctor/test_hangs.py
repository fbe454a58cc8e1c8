"""Hangs end in a diagnosis, and leave no process behind."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from jaxdiff._doctor import as_json, child, diagnose
from tests.doctor.sandbox import statuses, the

fcntl = pytest.importorskip("fcntl")

# The lock is released only when the hung process and its own child have both ended.
HANG = """
import fcntl, os, pathlib, signal, subprocess, sys, time
def hang():
    lock = open("lock", "w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    sleep = [sys.executable, "-c", "import time; time.sleep(300)"]
    subprocess.Popen(sleep, pass_fds=[lock.fileno()])
    pathlib.Path("hanging").touch()
    time.sleep(300)
"""


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def all_ended(sandbox):
    with open(sandbox.path / "lock") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


@pytest.fixture
def examine(sandbox, monkeypatch):
    """Runs the doctor on a clock that stands still until the hang, so that load cannot matter."""
    now = 0

    def clock():
        nonlocal now
        now += 100 * (sandbox.path / "hanging").exists()
        return now

    def examine():
        report = json.loads(as_json(diagnose(require_gpu=False, timeout=200)))
        wait_until(lambda: all_ended(sandbox))
        assert not report["ok"]
        return report

    monkeypatch.setattr(child, "monotonic", clock)
    monkeypatch.setattr(os, "environ", sandbox.environment(JAX_PLATFORMS="cpu"))
    monkeypatch.chdir(sandbox.path)
    return examine


def test_hang_on_import(sandbox):
    sandbox.write("jax.py", "import time; time.sleep(300)")
    failure = the("import_failed", sandbox.doctor("--timeout", "0.5"))
    assert failure["message"] == "Importing jax did not finish in 0.5 s."
    assert "--timeout" in failure["hint"]


def test_hang_on_starting(sandbox, examine):
    sandbox.plugin(HANG, "hang()")
    failure = the("backend_failed", examine())
    assert failure["message"] == "Starting JAX's backends did not finish in 200 s."
    assert "in hang" in failure["detail"]


def test_hang_in_the_self_test_that_ignores_sigterm(sandbox, examine):
    sandbox.plugin(
        HANG,
        """
        from jaxdiff._doctor import selftest
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        selftest.run_check = lambda name, device: hang() if name == "gather" else None
        """,
    )
    report = examine()
    assert "gather check on cpu did not finish" in the("self_test_failed", report)["message"]
    assert statuses(report) == {"cpu": ["passed", "failed", "not run", "not run", "not run"]}


def test_stopping_the_doctor_stops_its_children(sandbox):
    sandbox.write("jax.py", HANG, "hang()")
    command = [sys.executable, "-m", "jaxdiff", "doctor"]
    with subprocess.Popen(command, cwd=sandbox.path, env=sandbox.environment()) as doctor:
        try:
            wait_until((sandbox.path / "hanging").exists)
        finally:
            doctor.terminate()
    assert doctor.returncode == 128 + signal.SIGTERM
    wait_until(lambda: all_ended(sandbox))
