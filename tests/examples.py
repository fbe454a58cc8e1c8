"""Runs the manual's pages against the output that they show, and the notebooks."""

import contextlib
import io
import linecache
import os
import re
import subprocess
import sys
from pathlib import Path

import jax

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```(?:\s*^```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)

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
    """Each block prints the text that follows it, up to spacing. `...` stands for anything."""
    namespace, name, source = {"__name__": "example"}, f"{page.stem}.py", ""
    for block, shown in BLOCK.findall(page.read_text(encoding="utf-8")):
        code = compile("\n" * source.count("\n") + block, name, "exec")
        source += block
        linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(code, namespace)
        pattern = ".*".join(map(re.escape, "".join(shown.split()).split("...")))
        found = printed.getvalue()
        assert re.fullmatch(pattern, "".join(found.split())), f"{block}\nprinted\n\n{found}"


def run_script(script, folder, *options):
    """Returns what it prints."""
    command, environment = [sys.executable, *options, script], {**os.environ, "MPLBACKEND": "agg"}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout
