"""Diagnoses a JAX installation.

Only `probe` and `selftest`, which run in a child process, may import JAX or NumPy.
"""

from jaxdiff._doctor.examine import diagnose
from jaxdiff._doctor.render import as_json, as_text

__all__ = ["as_json", "as_text", "diagnose"]
