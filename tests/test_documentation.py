"""Runs every example: the docstrings, the manual and the quickstart, in JAX's default settings."""

import doctest
import importlib
import pkgutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdiff as jd
from tests.examples import BLOCK, LIBRARY_PAGE, ROOT, default_settings, run_page, run_script

PAGES = [
    page
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    if page != LIBRARY_PAGE and BLOCK.search(page.read_text(encoding="utf-8"))
]
DOCTESTS = [
    test
    for module in pkgutil.walk_packages(jd.__path__, "jaxdiff.")
    for test in doctest.DocTestFinder().find(importlib.import_module(module.name))
    if test.examples
]


@pytest.mark.parametrize("test", DOCTESTS, ids=lambda test: test.name)
@pytest.mark.slow
def test_docstring(test):
    test.globs = {"__name__": "example", "jax": jax, "jnp": jnp, "np": np, "jd": jd}
    with default_settings():
        assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test).failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_page(page):
    run_page(page)


def test_quickstart(tmp_path):
    printed = run_script(ROOT / "notebooks" / "quickstart.py", tmp_path, "-W", "error")
    assert "2284 weeks, 59 missing" in printed
    assert "return jnp.sum(x @ coupling)" in printed
