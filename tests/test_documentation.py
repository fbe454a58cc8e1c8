"""Runs every example: the docstrings, the manual and the quickstart, in JAX's default settings."""

import doctest
import importlib
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdiff as jd

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    if BLOCK.search(page.read_text(encoding="utf-8"))
]
DOCTESTS = [
    test
    for module in pkgutil.walk_packages(jd.__path__, "jaxdiff.")
    for test in doctest.DocTestFinder().find(importlib.import_module(module.name))
    if test.examples
]


@pytest.fixture
def default_settings():
    with (
        jax.enable_x64(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


@pytest.mark.parametrize("test", DOCTESTS, ids=lambda test: test.name)
@pytest.mark.slow
def test_docstring(test, default_settings):
    test.globs = {"__name__": "example", "jax": jax, "jnp": jnp, "np": np, "jd": jd}
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test).failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_page(page, default_settings):
    """The examples hold their own assertions."""
    namespace = {"__name__": "example"}
    for block in BLOCK.findall(page.read_text(encoding="utf-8")):
        exec(compile(block, page.name, "exec"), namespace)


def test_quickstart(tmp_path):
    script = ROOT / "notebooks" / "quickstart.py"
    command = [sys.executable, "-W", "error", str(script)]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "2284 weeks, 59 missing" in result.stdout
    assert "return jnp.sum(x @ coupling)" in result.stdout
