"""Imports point one way, as docs/architecture.md lists them."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
TABLE = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8").split("\n\n")[2]
LAYER = {
    part: depth
    for depth, row in enumerate(TABLE.splitlines()[2:])
    for part in re.findall(r"`(\w+)`", row.split("|")[1])
}


def imports():
    """Yields the part that holds each import statement, and what that imports."""
    for file in (ROOT / "jaxdiff").rglob("*.py"):
        part = file.relative_to(ROOT / "jaxdiff").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((part, prefix + alias.name) for alias in node.names)


def test_no_part_imports_from_a_later_row():
    own = {(part, name.split(".")[1]) for part, name in imports() if name.startswith("jaxdiff.")}
    pairs = {(a, b) for a, b in own if a != "__init__" and b != "__version__"}
    assert {(a, b) for a, b in pairs if LAYER[b] > LAYER[a]} == set()


def test_private_jax_and_optax_each_have_one_importer():
    assert {part for part, name in imports() if name.startswith("jax._src")} == {"_compat"}
    assert {part for part, name in imports() if name.split(".")[0] == "optax"} == {"optimize"}
