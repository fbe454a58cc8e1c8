"""The child process: imports JAX, starts its backends and tests them.

It appends one JSON event a line to a file, and announces each step before taking it, so that the
parent knows what was learnt and what was under way whenever this process dies.
"""

import faulthandler
import importlib
import json
import logging
import re
import signal
import sys
import traceback
import warnings
from typing import Any

from jaxdiff._doctor.diagnosis import CHECKS


class _Journal(logging.Handler):
    """Writes the events. As a log handler it gets plugins' errors, which JAX only logs."""

    def __init__(self, path: str, timeout: float) -> None:
        super().__init__()
        self._path, self._timeout = path, timeout

    def write(self, event: str, **fields: Any) -> None:
        with open(self._path, "a", encoding="utf-8") as file:
            file.write(json.dumps({"event": event, **fields}) + "\n")

    def begin(self, stage: str, subject: str = "", backend: str = "") -> None:
        # Ends a hang even if the parent has been killed. The cap keeps the timer in range.
        faulthandler.dump_traceback_later(min(self._timeout, 1e6) + 30, exit=True)
        self.write("step", stage=stage, subject=subject, backend=backend)

    def emit(self, record: logging.LogRecord) -> None:
        if not record.name.startswith("jax"):
            return
        # `record.getMessage` raises on one of JAX's messages, which lacks its argument.
        text = record.getMessage() if record.args else str(record.msg)
        if record.exc_info and record.exc_info[1]:
            text += "\n" + _describe(record.exc_info[1])
        if quiet := re.match(r"Unable to initialize backend '(\w+)'", text):
            self.write("complaint", text=text, fatal=True, backend=quiet[1])
        elif record.levelno >= logging.WARNING:
            fatal = record.levelno >= logging.ERROR or "plugin configuration error" in text
            self.write("complaint", text=text, fatal=fatal, backend="")


def main(path: str, timeout: str, *skipped: str) -> None:
    """Writes events to `path`. The backends named in `skipped` start but are not tested."""
    _prepare_for_crashes()
    # The user's `-W error` would turn a harmless warning into a failure.
    warnings.simplefilter("ignore")
    warnings.simplefilter("default", RuntimeWarning)
    journal = _Journal(path, float(timeout))
    try:
        _import_jax(journal)
        for name, device in _start_backends(journal).items():
            if name not in skipped:
                _test(journal, name, device)
        journal.begin("import", "jaxdiff")
        jaxdiff = importlib.import_module("jaxdiff")
        for name in jaxdiff.__all__:
            getattr(jaxdiff, name)
    except Exception as error:
        journal.write("raised", text=_describe(error))
    else:
        journal.begin("exit")


def _prepare_for_crashes() -> None:
    faulthandler.enable()
    if sys.platform != "win32":
        import resource

        # The parent's SIGTERM then prints where a hang is.
        faulthandler.register(signal.SIGTERM, chain=True)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _import_jax(journal: _Journal) -> None:
    journal.begin("import", "jax")
    for name in ("jax", "jaxlib", "numpy"):
        journal.write("version", name=name, version=importlib.import_module(name).__version__)


def _start_backends(journal: _Journal) -> dict[str, Any]:
    """Returns the first local device of each backend, with the CPU first as the least at risk."""
    from jax.extend import backend

    journal.begin("start")
    logging.getLogger().addHandler(journal)
    # A backend that is allowed to fail quietly says why at this level only.
    logging.getLogger("jax").setLevel(logging.INFO)
    clients, default = backend.backends(), backend.get_backend()
    logging.getLogger().removeHandler(journal)
    for name in sorted(clients, key=lambda name: clients[name] is not default):
        kinds = [device.device_kind for device in clients[name].local_devices()]
        journal.write("backend", name=name, devices=kinds)
    order = sorted(clients, key=lambda name: name != "cpu")
    return {name: clients[name].local_devices()[0] for name in order}


def _test(journal: _Journal, backend: str, device: Any) -> None:
    from jaxdiff._doctor.selftest import run_check

    for check in CHECKS:
        journal.begin("check", check, backend)
        try:
            fault, raised = run_check(check, device), False
        except Exception as error:
            fault, raised = _describe(error), True
        journal.write("result", backend=backend, check=check, fault=fault, raised=raised)


def _describe(error: BaseException) -> str:
    """The exception and its causes, the root first, without the stack."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return "\n".join(map(_summarise, reversed(chain)))


def _summarise(error: BaseException) -> str:
    text = "".join(traceback.format_exception_only(error)).strip()
    # A bare `assert` says nothing but its line.
    if not str(error) and (frames := traceback.extract_tb(error.__traceback__)):
        text += f" at {frames[-1].filename}:{frames[-1].lineno}: {frames[-1].line}"
    return text


if __name__ == "__main__":
    main(*sys.argv[1:])
