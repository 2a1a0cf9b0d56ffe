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
# By default a round of evolution replays thousands of schedules, however few are then timed.
SMALL_EVOLUTION = """
from tvm.s_tir.meta_schedule.search_strategy import EvolutionarySearch
EvolutionarySearch.__init__.__kwdefaults__.update(population_size=16, init_min_unmeasured=8)
"""
# TVM inspects the whole stack for each tensor intrinsic. A new thread's is short.
QUICK_INTRINSICS = """
import importlib, concurrent.futures
with concurrent.futures.ThreadPoolExecutor(1) as _thread:
    _thread.submit(importlib.import_module, "tvm.s_tir.tensor_intrin").result()
"""


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_runs(path, tmp_path, monkeypatch, quick_children):
    monkeypatch.setenv("TUTORIAL_TRIALS", "4")
    notebook = nbformat.read(path, as_version=4)
    assert any(cell.get("outputs") for cell in notebook.cells), "commit it with its outputs"
    preparation = WARM_WORKERS + SMALL_EVOLUTION
    if any("meta_schedule as ms" in cell.source for cell in notebook.cells):
        preparation += QUICK_INTRINSICS
    notebook.cells.insert(0, nbformat.v4.new_code_cell(preparation))
    resources = {"metadata": {"path": tmp_path}}
    nbclient.NotebookClient(notebook, timeout=400, resources=resources).execute()
    assert "GFLOP/s" in str([cell.get("outputs") for cell in notebook.cells])
