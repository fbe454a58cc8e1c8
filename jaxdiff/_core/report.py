"""What a tool found, and how that reads in a terminal and in a notebook."""

import contextlib
import html
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from jaxdiff._core.source import Location

Severity = Literal["error", "warning"]

_SHOWN = 10
_LISTED = 6

# Text inherits the page's colour and the tints are translucent, to suit light and dark themes.
_ACCENTS = {"error": "#e5484d", "warning": "#d98e04", "ok": "#30a46c"}
_CARD = (
    '<div style="margin:.4em 0;padding:.5em .8em;text-align:left;overflow-wrap:anywhere;'
    'border-left:4px solid {accent};background:{accent}1a">{body}</div>'
)
_CODE = (
    '<pre style="margin:.3em 0;padding:.3em .6em;white-space:pre-wrap;color:inherit;'
    'background:#80808026">{}</pre>'
)
# Not a table, which notebooks would stripe and align to the right.
_GRID = '<div style="display:grid;grid-template-columns:max-content 1fr;gap:0 1em">{}</div>'
_ROW = '<span style="opacity:.7">{}</span><span style="font-family:monospace">{}</span>'


@dataclass(frozen=True)
class Finding:
    """One thing that a tool found, where it is, and how to fix it.

    Attributes:
        kind: A stable name for the kind of fault, such as `"host_argument"`.
        severity: `"error"` or `"warning"`.
        message: What was found.
        hint: How to fix it.
        file: The user's file, if the fault lies in code.
        line: The line in `file`.
        function: The name of the function around that line.
        source: The text of that line, if Python has it.
        path: The leaf's place in the arguments, such as `"params['w']"`, if the fault lies there.
        calls: The user's lines that led to `line`, innermost first. Each has `file`, `line` and
            `function`.
        operation: The primitive at fault, such as `"sqrt"`, or the function whose rule is.
        phase: The pass that failed, `"forward"` or `"backward"`.
        index: The entry of the operation's result. Axes of `vmap` are included.
        operands: The values that the operation met at that entry.
        iteration: The iteration of each loop around the operation, outermost first.
        leaves: The paths of the gradient's leaves that the fault spoils.
        outputs: The paths of the outputs that it spoils, where those are not one scalar loss.

    Examples:
        >>> report = jd.check_placement(lambda x: x)({"w": np.ones(3)})
        >>> finding = report.findings[0]
        >>> finding.kind, finding.severity, finding.path
        ('host_argument', 'error', "x['w']")
    """

    kind: str
    severity: Severity
    message: str
    hint: str
    _: KW_ONLY
    file: str | None = None
    line: int | None = None
    function: str | None = None
    source: str | None = None
    path: str | None = None
    calls: tuple[Location, ...] = ()
    operation: str | None = None
    phase: Literal["forward", "backward"] | None = None
    index: tuple[int, ...] | None = None
    operands: tuple[complex, ...] = ()
    iteration: tuple[int, ...] = ()
    leaves: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.severity not in ("error", "warning"):
            raise ValueError(f"`severity` must be 'error' or 'warning', got {self.severity!r}.")

    def __str__(self) -> str:
        lines = [self.message, ""]
        if place := _place(self):
            lines.append(f"  {place}")
        if self.source:
            lines.append(f"      {self.source}")
        lines += [f"  {label + ':':13}{text}" for label, text in _details(self)]
        return "\n".join([*lines, f"  {self.hint}"])

    def _repr_html_(self) -> str:
        title = html.escape(f"{self.severity} [{self.kind}]")
        body = f"<div><b>{title}</b> {html.escape(self.message)}</div>"
        if place := _place(self):
            body += f'<div style="margin-top:.3em;font-family:monospace">{html.escape(place)}</div>'
        if self.source:
            body += _CODE.format(html.escape(self.source))
        if details := _details(self):
            body += _GRID.format("".join(_ROW.format(*map(html.escape, row)) for row in details))
        body += f'<div style="margin-top:.3em">{html.escape(self.hint)}</div>'
        return _CARD.format(accent=_ACCENTS[self.severity], body=body)


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Report:
    """The findings of a tool, the worst first.

    Args:
        findings: The findings. Within a severity, their order is kept.

    Examples:
        >>> report = jd.check_placement(jnp.sin)(jnp.ones(3))
        >>> report.ok, report.findings
        (True, ())
        >>> report
        No findings.
    """

    findings: tuple[Finding, ...]

    def __init__(self, findings: Iterable[Finding] = ()) -> None:
        ordered = sorted(findings, key=lambda finding: finding.severity != "error")
        object.__setattr__(self, "findings", tuple(ordered))

    @property
    def ok(self) -> bool:
        """Whether no finding is an error."""
        return all(finding.severity != "error" for finding in self.findings)

    def throw(self) -> None:
        """Raises an exception that carries this report as `report`, unless it is `ok`.

        Raises:
            PlacementError: The report comes from `check_placement` or `jit`.
            GradientError: The report comes from `explain`.
            ValueError: The report was built directly.
        """
        if not self.ok:
            raise self._error()

    def _error(self) -> Exception:
        error: Any = ValueError(str(self))
        error.report = self
        return error

    def __eq__(self, other: object) -> bool:
        # A tool's subclass changes only what `throw` raises.
        return self.findings == other.findings if isinstance(other, Report) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.findings)

    def __bool__(self) -> bool:
        # `if report:` could mean either "all is well" or "there are findings".
        raise TypeError("A Report has no truth value. Use `report.ok` or `report.findings`.")

    def __repr__(self) -> str:
        blocks = [f"{f.severity} [{f.kind}]: {f}" for f in self.findings[:_SHOWN]]
        return "\n\n".join([self._summary(), *blocks, *self._rest()])

    def _repr_html_(self) -> str:
        if not self.findings:
            return _CARD.format(accent=_ACCENTS["ok"], body=self._summary())
        cards = "".join(finding._repr_html_() for finding in self.findings[:_SHOWN])
        return f"<div><b>{self._summary()}</b>{cards}{''.join(self._rest())}</div>"

    def _summary(self) -> str:
        counts = {s: sum(f.severity == s for f in self.findings) for s in ("error", "warning")}
        parts = [f"{n} {severity}{'s' * (n > 1)}" for severity, n in counts.items() if n]
        return f"{', '.join(parts) or 'No findings'}."

    def _rest(self) -> list[str]:
        rest = len(self.findings) - _SHOWN
        return [f"... and {rest} more, in report.findings."] if rest > 0 else []


class ReportError(Exception):
    """The base of the exception that each tool's report throws."""

    def __init__(self, report: Report) -> None:
        # Being the only argument, the report is all that pickling needs.
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        findings = self.report.findings
        return str(findings[0]) if len(findings) == 1 else str(self.report)


def at(location: Location | None) -> dict[str, Any]:
    """The fields of a `Finding` that point at `location`."""
    return {} if location is None else {**location._asdict(), "source": location.text}


def number(value: complex) -> str:
    """A number as a report shows it."""
    return str(value) if isinstance(value, int) else f"{value + 0:.7g}"


def line_name(file: str, line: int | None, function: str | None = None) -> str:
    """A line as a report shows it, as in `model.py:41 in energy`."""
    with contextlib.suppress(OSError):
        file = _cell_name(file) or file.removeprefix(os.path.join(os.getcwd(), ""))
    return file + ("" if line is None else f":{line}") + (f" in {function}" if function else "")


def short_name(file: str) -> str:
    """A file's name without its folders."""
    return _cell_name(file) or os.path.basename(file)


def _cell_name(file: str) -> str | None:
    """A notebook cell's name, as in its tracebacks. Its file is temporary, and may not exist."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    name = getattr(getattr(shell, "compile", None), "format_code_name", lambda _: None)(file)
    return name and " ".join(name)


def _place(finding: Finding) -> str:
    if finding.file is None:
        return "" if finding.path is None else f"argument {finding.path}"
    return line_name(finding.file, finding.line, finding.function)


def _details(finding: Finding) -> list[tuple[str, str]]:
    phase = finding.phase and f"in the {finding.phase} pass"
    rows = {
        "called from": _listed([line_name(*call) for call in finding.calls]),
        "operation": ", ".join(filter(None, [finding.operation, phase])),
        "iteration": ", then ".join(map(str, finding.iteration)),
        "entry": str(list(finding.index)) if finding.index else "",
        "operands": ", ".join(map(number, finding.operands)),
        "gradient of": _listed(finding.leaves),
        "spoils": _listed(finding.outputs),
    }
    return [(label, text) for label, text in rows.items() if text]


def _listed(items: Sequence[str]) -> str:
    rest = len(items) - _LISTED
    return ", ".join(items[:_LISTED]) + (f" and {rest:,} more" if rest > 0 else "")
