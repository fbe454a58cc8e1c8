"""A plan as a graph: DOT, and SVG where Graphviz is installed."""

import shutil
import subprocess
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxdiff._plan import text

if TYPE_CHECKING:
    from jaxdiff._plan.result import Request

# Past these a drawing is unreadable, and its layout slow.
_MOST_NODES = 100
_MOST_EDGES = 300
_SECONDS = 10

# The fills are translucent, to suit light and dark themes.
COLOURS = {
    "forward": "#30a46c",
    "reverse": "#3e83e0",
    "forward-over-reverse": "#9a63d6",
    "none": "#8b8d98",
}
BLOCKED = "#e5484d"


def dot(requests: Sequence["Request"]) -> str:
    ids = {request: f"n{i}" for i, request in enumerate(requests)}
    lines = [
        'graph [bgcolor="transparent", ranksep=0.35]',
        'node [shape=box, fontname="Helvetica", fontsize=11, margin="0.18,0.08"]',
        f'edge [color="{COLOURS["none"]}", arrowsize=0.7]',
    ]
    for request, node in ids.items():
        rows = text.call(request), text.work(request), text.place(request)
        label = "\\n".join(_escaped(row) for row in rows if row)
        colour = BLOCKED if request.blocked else COLOURS[request.mode]
        style = "rounded,filled" + ",dashed" * (request.mode == "none")
        lines.append(
            f'{node} [label="{label}", style="{style}", color="{colour}", fillcolor="{colour}26"]'
        )
        lines += [f"{node} -> {ids[need]}" for need in request.needs]
    return "digraph plan {\n" + "".join(f"  {line};\n" for line in lines) + "}"


def is_drawable(requests: Sequence["Request"]) -> bool:
    return len(requests) <= _MOST_NODES and sum(len(r.needs) for r in requests) <= _MOST_EDGES


def svg(requests: Sequence["Request"]) -> str | None:
    """The drawing, for use within a page, or `None` if Graphviz is missing or fails."""
    if (program := shutil.which("dot")) is None:
        return None
    try:
        drawing = subprocess.run(
            [program, "-Tsvg"],
            input=dot(requests),
            capture_output=True,
            encoding="utf-8",
            timeout=_SECONDS,
            check=True,
        ).stdout
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
    _, found, body = drawing.partition("<svg ")
    # The labels have no fill of their own, and so take the page's text colour from here.
    return f'<svg role="img" fill="currentColor" {body}' if found else None


def _escaped(row: str) -> str:
    """Graphviz reads both backslash escapes and HTML entities in a quoted label."""
    for special, escape in ("\\", "\\\\"), ('"', '\\"'), ("&", "&amp;"):
        row = row.replace(special, escape)
    return row
