"""The notebooks run, and each `.ipynb` is its script with the plots in and no local path."""

import json
import re

import pytest

from tests.examples import LIBRARY_SCRIPT, ROOT, run_script

FOLDER = ROOT / "notebooks"
SCRIPTS = sorted(script for script in FOLDER.glob("*.py") if script.stem != "build")
each_script = pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)


@each_script
def test_the_notebook_is_built_from_its_script(script):
    """If not, run `python notebooks/build.py`."""
    source = script.read_text(encoding="utf-8")
    cells = json.loads(script.with_suffix(".ipynb").read_text(encoding="utf-8"))["cells"]
    parts = re.split(r"^# %%( \[markdown\])?\n", source, flags=re.MULTILINE)[1:]
    expected = [
        re.sub(r"^# ?", "", text, flags=re.MULTILINE) if is_text else text
        for is_text, text in zip(parts[::2], parts[1::2], strict=True)
    ]
    assert ["".join(cell["source"]).strip() for cell in cells] == [x.strip() for x in expected]

    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    plots = [output.get("data", {}).pop("image/png", None) for output in outputs]
    assert sum(map(bool, plots)) == source.count("plt.show()")
    assert not [output for output in outputs if output.get("name") == "stderr"]
    assert not re.findall(r"(?<![\w<.])/\w+/[\w/.]+|ipykernel", json.dumps(outputs))


@pytest.mark.slow
@pytest.mark.parametrize(
    "script",
    [s for s in SCRIPTS if s.stem not in ("quickstart", LIBRARY_SCRIPT.stem)],
    ids=lambda script: script.stem,
)
def test_the_script_passes_its_own_checks(script, tmp_path):
    run_script(script, tmp_path)
