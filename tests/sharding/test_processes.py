"""One mesh across two processes, which `jax.distributed` joins on the loopback interface."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

TIMEOUT = 240


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.mark.slow
def test_two_processes(tmp_path):
    command = [sys.executable, str(Path(__file__).with_name("worker.py")), str(free_port())]
    # gRPC would send even a loopback connection through a proxy.
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    logs, workers = [tmp_path / f"{rank}.log" for rank in range(2)], []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as out:
                options = {"stdout": out, "stderr": out, "env": environment}
                workers.append(subprocess.Popen([*command, str(rank)], **options))
        deadline = time.monotonic() + TIMEOUT
        while time.monotonic() < deadline:
            codes = [worker.poll() for worker in workers]
            if any(codes) or None not in codes:  # After a failure, the other would wait in vain.
                break
            time.sleep(0.1)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    output = "\n".join(log.read_text() for log in logs)
    assert [worker.returncode for worker in workers] == [0, 0], output
    assert "process 0 agrees" in output and "process 1 agrees" in output
