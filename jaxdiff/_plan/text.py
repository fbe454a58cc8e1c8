"""A plan in a terminal, and the phrases that its other views share."""

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

from jaxdiff._core.report import short_name

if TYPE_CHECKING:
    from jaxdiff._plan.result import Plan, Request, Residual

SHOWN_REQUESTS = 200
SHOWN_ROWS = 10

_TITLES = {"grad": "Gradient", "jvp": "Forward derivative", "hessian": "Hessian"}


def render(plan: "Plan") -> str:
    lines = list(islice(_tree(plan.requests[-1]), SHOWN_REQUESTS + 1))
    if len(lines) > SHOWN_REQUESTS:
        lines[-1] = "... and more, in plan.requests."
    blocks = [summary(plan), "\n".join(lines)]
    blocks += [f"blocker [{found.kind}]: {found}" for found in plan.blockers[:SHOWN_ROWS]]
    blocks += rest(len(plan.blockers), SHOWN_ROWS, "blockers")
    if rows := [cells(row) for row in plan.residuals[:SHOWN_ROWS]]:
        widths = [max(len(row[i]) for row in rows) for i in range(3)]
        table = [
            f"  {size:>{widths[0]}}  {count:>{widths[1]}}  {where:<{widths[2]}}  {source}"
            for size, count, where, source in rows
        ]
        more = rest(len(plan.residuals), SHOWN_ROWS, "residuals")
        blocks.append("\n".join(["Kept for the backward pass:", *table, *more]))
    return "\n\n".join(blocks)


def summary(plan: "Plan") -> str:
    parts = [_count(len(plan.requests), "request"), _count(len(plan.blockers), "blocker")]
    if plan.mode != "jvp" and plan.residual_bytes is not None:
        parts.append(f"{_size(plan.residual_bytes)} kept for the backward pass")
    elif not plan.blockers and plan.residual_bytes is None:
        parts.append("too many nested calls to measure the residuals")
    return f"{_TITLES[plan.mode]} of {label(plan.requests[-1].name)}: {', '.join(parts)}."


def describe(request: "Request") -> str:
    return f"{call(request)}  {work(request)}  {place(request)}".rstrip()


def call(request: "Request") -> str:
    return f"{label(request.name)}({request.arguments})"


def work(request: "Request") -> str:
    mode = "no derivative" if request.mode == "none" else request.mode
    return f"{mode}, {request.rule}" + ", blocked" * request.blocked


def place(item: "Request | Residual") -> str:
    return "" if item.file is None else f"{label(short_name(item.file))}:{item.line}"


def cells(row: "Residual") -> tuple[str, str, str, str]:
    return _size(row.nbytes), _count(row.arrays, "array"), place(row), label(row.source)


def label(name: str) -> str:
    """A user's text on one line of bounded length, with control characters spelt out."""
    name = name if len(name) <= 120 else name[:119] + "…"
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in name)


def rest(total: int, shown: int, attribute: str) -> list[str]:
    return [f"... and {total - shown} more, in plan.{attribute}."] if total > shown else []


def _tree(root: "Request") -> Iterator[str]:
    """The lines of the tree. The needs of a request are listed the first time only."""
    pending = [(root, "", "")]
    seen = set()
    while pending:
        request, lead, indent = pending.pop()
        again = request in seen
        yield lead + describe(request) + "  (see above)" * again
        seen.add(request)
        for i, need in enumerate(() if again else reversed(request.needs)):
            branch, below = ("├─ ", "│  ") if i else ("└─ ", "   ")
            pending.append((need, indent + branch, indent + below))


def _count(n: int, noun: str) -> str:
    return f"{n or 'no'} {noun}{'s' * (n != 1)}"


def _size(nbytes: int) -> str:
    power = max(nbytes.bit_length() - 1, 0) // 10
    if power > 6:
        return f"over 2^{nbytes.bit_length() - 1} B"
    return f"{nbytes / 1024**power:.1f} {' kMGTPE'[power]}B" if power else f"{nbytes} B"
