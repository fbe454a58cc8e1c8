"""Asks nvidia-smi which GPUs the machine has. It answers even where JAX's plugin cannot start."""

import re
from typing import NamedTuple

from jaxdiff._doctor.child import output_of


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]

    def __str__(self) -> str:
        return f"{self.name} ({self.capability[0]}.{self.capability[1]})"


def read_cards(timeout: float) -> list[Card]:
    """The cards whose compute capability is known. An old nvidia-smi has no such field."""
    query = ["nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader"]
    rows = re.findall(r"^(.+), *(\d+)\.(\d+)\s*$", output_of(query, timeout), re.MULTILINE)
    return [Card(name, (int(major), int(minor))) for name, major, minor in rows]
