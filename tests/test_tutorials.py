"""The notebooks run, on a small budget."""

from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "tutorials").glob("*.ipynb"))
# Or each run in a notebook would start a fork server of its own, and wait for it to import TVM.
WARM_WORKERS = """
from tvm_droplet.measure.process.fork_client import ForkServer
_lease = ForkServer.lease()
_lease.__enter__();
"""


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_runs(path, tmp_path, monkeypatch, cpu_only_children):
    monkeypatch.setenv("TUTORIAL_TRIALS", "4")
    notebook = nbformat.read(path, as_version=4)
    assert any(cell.get("outputs") for cell in notebook.cells), "commit it with its outputs"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(WARM_WORKERS))
    resources = {"metadata": {"path": tmp_path}}
    nbclient.NotebookClient(notebook, timeout=400, resources=resources).execute()
    assert "GFLOP/s" in str([cell.get("outputs") for cell in notebook.cells])
