"""Imports point one way."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
ROWS = [
    ["_trace_key", "_sharding", "_inputs", "_core"],
    ["_fill", "_entrywise", "_branch", "_one_pass"],
    ["_rule"],
    ["_norms", "masked", "linalg"],
    ["_placement", "_safe"],
    ["_explain", "_plan", "optimize"],
    ["testing", "_doctor", "__main__"],
]
LAYER = {part: depth for depth, row in enumerate(ROWS) for part in row}


def imported(file):
    statements = ast.parse(file.read_text(encoding="utf-8")).body
    running = [x for x in statements if not re.match(r"if \S*TYPE_CHECKING", ast.unparse(x))]
    for node in ast.walk(ast.Module(running, [])):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


IMPORTS = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts): set(imported(file))
    for file in (ROOT / "jaxdiff").rglob("*.py")
}


def part(module):
    return module.split(".")[1]


def importers(pattern):
    return {
        module for module, names in IMPORTS.items() if any(map(re.compile(pattern).match, names))
    }


def test_no_part_imports_from_a_later_row():
    own = {(part(a), part(b)) for a in IMPORTS for b in IMPORTS[a] if b.startswith("jaxdiff.")}
    pairs = {(a, b) for a, b in own if a != "__init__" and b != "__version__"}
    assert {(a, b) for a, b in pairs if LAYER[b] > LAYER[a]} == set()


def test_no_modules_import_each_other():
    graph = {
        module: {name if name in IMPORTS else name.rpartition(".")[0] for name in names}
        for module, names in IMPORTS.items()
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(IMPORTS)


def test_only_one_module_imports_internals_and_one_part_imports_optax():
    assert importers(r"(jax|optax)\._src") == {"jaxdiff._core.compat"}
    assert set(map(part, importers(r"optax(?!\._src)"))) == {"optimize"}
