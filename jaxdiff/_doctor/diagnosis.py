"""What the doctor learns. Every field here is a public key of `--json`."""

from dataclasses import dataclass
from typing import Literal

CHECKS = ("nonzero", "gather", "reductions", "gradient", "decomposition")

Status = Literal["passed", "failed", "not run"]


@dataclass(frozen=True)
class Problem:
    """A fault and its fix: `jaxdiff.Finding`'s counterpart for a process without JAX.

    Attributes:
        detail: The words of whatever failed, such as a plugin's exception.
    """

    kind: str
    severity: Literal["error", "warning"]
    message: str
    hint: str
    detail: str | None = None


@dataclass
class Backend:
    """A backend that started: the kind of each local device, and the status of each check."""

    name: str
    devices: list[str]
    checks: dict[str, Status]

    @property
    def is_gpu(self) -> bool:
        return self.name in ("cuda", "rocm", "oneapi", "gpu")


@dataclass(frozen=True)
class Diagnosis:
    """The whole result, with the default backend first and errors before warnings."""

    executable: str
    versions: dict[str, str | None]
    environment: dict[str, str]
    backends: list[Backend]
    findings: list[Problem]

    @property
    def ok(self) -> bool:
        return all(problem.severity != "error" for problem in self.findings)
