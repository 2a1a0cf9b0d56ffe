"""The notebooks run, on a small budget."""

import os
from pathlib import Path

import nbclient
import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from nbclient.util import run_sync
from nbformat.v4 import new_code_cell, new_notebook

TESTS = Path(__file__).parent
NOTEBOOKS = sorted((TESTS.parent / "tutorials").glob("*.ipynb"))
PREPARATION = """
import builtins, concurrent.futures, importlib, os
from tvm.s_tir.meta_schedule.search_strategy import EvolutionarySearch
from tvm_droplet.measure.process.fork_client import ForkServer

# Or each run in a notebook would start a fork server of its own, and wait for it to import TVM.
builtins.lease, builtins.environment = ForkServer.lease(), dict(os.environ)
lease.__enter__()
# By default a round of evolution replays thousands of schedules, however few are then timed.
EvolutionarySearch.__init__.__kwdefaults__.update(population_size=16, init_min_unmeasured=8)
# TVM inspects the whole stack for each tensor intrinsic. A new thread's is short.
with concurrent.futures.ThreadPoolExecutor(1) as thread:
    thread.submit(importlib.import_module, "tvm.s_tir.tensor_intrin").result()
"""
FRESH_START = """
import os
os.environ.clear(), os.environ.update(environment), os.chdir({folder!r})
%reset -f
"""


def execute(kernel, cells):
    client = nbclient.NotebookClient(new_notebook(cells=cells), km=kernel, timeout=400)
    try:
        return client.execute().cells
    finally:
        client.kc.stop_channels()


@pytest.fixture(scope="module")
def kernel():
    """One for all notebooks, each of which would wait for TVM's import."""
    path = str(TESTS / "quick_children")
    manager = AsyncKernelManager()
    run_sync(manager.start_kernel)(env={**os.environ, "TUTORIAL_TRIALS": "4", "PYTHONPATH": path})
    try:
        execute(manager, [new_code_cell(PREPARATION)])
        yield manager
    finally:
        run_sync(manager.shutdown_kernel)()


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_runs(path, kernel, tmp_path):
    cells = nbformat.read(path, as_version=4).cells
    assert any(cell.get("outputs") for cell in cells), "commit it with its outputs"
    cells = execute(kernel, [new_code_cell(FRESH_START.format(folder=str(tmp_path))), *cells])
    assert "GFLOP/s" in str([cell.get("outputs") for cell in cells])
