"""Runs scripts in this folder as notebooks, and writes each `.ipynb` with its outputs.

python notebooks/build.py [name ...]
"""

import sys
from pathlib import Path

import jupytext
import nbclient
import nbformat

HERE = Path(__file__).parent


def build(script):
    notebook = jupytext.read(script)
    notebook.metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbclient.execute(notebook, cwd=HERE, record_timing=False, store_widget_state=False)
    for number, cell in enumerate(notebook.cells):
        cell.id = f"cell-{number}"  # Random ones would change with every build.
    nbformat.write(notebook, script.with_suffix(".ipynb"))


if __name__ == "__main__":
    for script in sorted(HERE.glob("*.py")):
        if script.stem != "build" and script.stem in (sys.argv[1:] or [script.stem]):
            print("Building", script.name, flush=True)
            build(script)
