"""A plan in a notebook. Text inherits the page's colour, to suit light and dark themes."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING

from jaxdiff._plan import graph, text

if TYPE_CHECKING:
    from jaxdiff._plan.result import Plan, Request, Residual

_CELL = "padding:.25em .7em;border-bottom:1px solid #80808040;vertical-align:top;text-align:"
_SHOWN_NEEDS = 12


def render(plan: "Plan") -> str:
    parts = [f"<div><b>{escape(text.summary(plan))}</b></div>"]
    parts += [found._repr_html_() for found in plan.blockers[: text.SHOWN_ROWS]]
    parts += map(_note, text.rest(len(plan.blockers), text.SHOWN_ROWS, "blockers"))
    parts += _requests(plan.requests)
    if plan.residuals:
        rows = map(_residual, plan.residuals[: text.SHOWN_ROWS])
        parts.append(_table(["Kept", "In", "Line", "Source"], rows, numbers=2))
        parts += map(_note, text.rest(len(plan.residuals), text.SHOWN_ROWS, "residuals"))
    return f'<div style="text-align:left">{"".join(parts)}</div>'


def _requests(requests: Sequence["Request"]) -> list[str]:
    if not graph.is_drawable(requests):
        note = "This plan is too large to draw here. plan.to_dot() has the whole graph."
    elif (drawing := graph.svg(requests)) is not None:
        return [f'<div style="margin:.6em 0;overflow-x:auto">{drawing}</div>']
    else:
        note = "With Graphviz's dot program on the PATH, these requests are drawn as a graph."
    numbers = {request: str(i) for i, request in enumerate(requests)}
    # The callers come last, and are the ones to show.
    rows = (_request(request, numbers) for request in requests[-text.SHOWN_REQUESTS :])
    table = _table(["#", "Function", "Derivative", "Line", "Needs"], rows, numbers=1)
    more = text.rest(len(requests), text.SHOWN_REQUESTS, "requests")
    return [table, *map(_note, [*more, note])]


def _request(request: "Request", numbers: dict["Request", str]) -> list[str]:
    colour = graph.BLOCKED if request.blocked else graph.COLOURS[request.mode]
    needs = [f"{numbers[r]}\xa0{text.label(r.name)}" for r in request.needs[:_SHOWN_NEEDS]]
    return [
        numbers[request],
        _code(text.call(request)),
        f'<span style="color:{colour}">●</span> {escape(text.work(request))}',
        escape(text.place(request)),
        escape(", ".join(needs + ["…"] * (len(request.needs) > _SHOWN_NEEDS))),
    ]


def _residual(row: "Residual") -> list[str]:
    *cells, source = text.cells(row)
    return [*map(escape, cells), escape(source) if row.file is None else _code(source)]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], numbers: int) -> str:
    """A table of HTML cells, whose first `numbers` columns are set flush right."""

    def line(cells: Sequence[str], tag: str) -> str:
        sides = ["right;white-space:nowrap" if i < numbers else "left" for i in range(len(cells))]
        pairs = zip(cells, sides, strict=True)
        return (
            "<tr>" + "".join(f'<{tag} style="{_CELL}{s}">{c}</{tag}>' for c, s in pairs) + "</tr>"
        )

    body = "".join(line(row, "td") for row in rows)
    return (
        '<table style="margin:.6em 0;border-collapse:collapse;color:inherit;table-layout:auto">'
        f"<thead>{line(header, 'th')}</thead><tbody>{body}</tbody></table>"
    )


def _code(source: str) -> str:
    return f'<span style="font-family:monospace;overflow-wrap:anywhere">{escape(source)}</span>'


def _note(note: str) -> str:
    return f'<div style="opacity:.7">{escape(note)}</div>'
