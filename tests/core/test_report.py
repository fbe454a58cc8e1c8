import dataclasses

import pytest

from jaxdiff import Finding, Report

ERROR = Finding(
    "bad", "error", "it broke.", "Mend it.", file="model.py", line=4, function="f", source="x + y"
)
WARNING = Finding("odd", "warning", "it creaks.", "Oil it.", path="params['w']")


def test_worst_comes_first_and_order_is_otherwise_kept():
    later = dataclasses.replace(ERROR, line=1)
    assert Report([WARNING, ERROR, later]).findings == (ERROR, later, WARNING)


def test_only_errors_throw():
    assert Report([WARNING]).ok
    Report([WARNING]).throw()
    report = Report([ERROR])
    assert not report.ok
    with pytest.raises(ValueError, match="it broke") as caught:
        report.throw()
    assert caught.value.report is report


def test_no_truth_value():
    with pytest.raises(TypeError, match=r"report\.ok"):
        bool(Report())


def test_unknown_severity():
    with pytest.raises(ValueError, match="'fatal'"):
        Finding("bad", "fatal", "", "")


def test_text():
    assert str(Report()) == "No findings."
    assert str(Report([WARNING, ERROR])).splitlines() == [
        "1 error, 1 warning.",
        "",
        "error [bad]: it broke.",
        "",
        "  model.py:4 in f",
        "      x + y",
        "  Mend it.",
        "",
        "warning [odd]: it creaks.",
        "",
        "  argument params['w']",
        "  Oil it.",
    ]


def test_long_reports_are_cut_short():
    report = Report([ERROR] * 1000)
    for form in (str(report), report._repr_html_()):
        assert form.count("it broke") == 10
        assert "990 more" in form


@pytest.mark.parametrize("name", ["kind", "message", "hint", "file", "function", "source", "path"])
def test_html_escapes_every_field(name):
    finding = dataclasses.replace(WARNING if name == "path" else ERROR, **{name: "<script>{0}"})
    page = Report([finding])._repr_html_()
    assert "<script>" not in page
    assert "&lt;script&gt;{0}" in page
