"""Runs the manual's pages and the notebooks, which hold their own assertions."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import jax

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)

# These two need the extra `libraries`.
LIBRARY_PAGE, LIBRARY_SCRIPT = ROOT / "docs/libraries.md", ROOT / "notebooks/rigid_body.py"


@contextlib.contextmanager
def default_settings():
    with (
        jax.enable_x64(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


@default_settings()
def run_page(page):
    namespace = {"__name__": "example"}
    for block in BLOCK.findall(page.read_text(encoding="utf-8")):
        exec(compile(block, page.name, "exec"), namespace)


def run_script(script, folder, *options):
    """Returns what it prints."""
    command, environment = [sys.executable, *options, script], {**os.environ, "MPLBACKEND": "agg"}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout
