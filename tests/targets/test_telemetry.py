"""ONNX Runtime never loads with its telemetry on, unless the user says so."""

import os
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import onnx
import psutil
import pytest
from onnx.helper import make_node as node

from tvm_droplet.measure.process.fork_client import ForkServer
from tvm_droplet.targets.telemetry import switch_off_telemetry

ROOT = Path(__file__).parents[2]
SWITCH = "ORT_DISABLE_TELEMETRY"
# So that not even a failing test loads it with telemetry on.
GUARD = f"""
import os, sys

def guard(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print("loading with", os.environ.get("{SWITCH}"), flush=True)
        if os.environ.get("{SWITCH}") != "1":
            os._exit(1)

sys.addaudithook(guard)
"""


def first_line(program, folder):
    """Of a child that has `folder`/home as its home, and no word on telemetry."""
    (folder / "home").mkdir()
    environment = {k: v for k, v in os.environ.items() if k != SWITCH and not k.startswith("XDG_")}
    environment["HOME"] = str(folder / "home")
    command = [sys.executable, "-c", GUARD + program]
    return subprocess.check_output(command, cwd=folder, env=environment, text=True).splitlines()[0]


def test_tune_leaves_only_its_cache_in_the_users_home(make_model, tmp_path):
    onnx.save(make_model([node("Neg", ["x"], ["y"])], {"x": [3]}), tmp_path / "secret.onnx")
    program = f"import tvm_droplet; assert '{SWITCH}' not in os.environ\n"
    program += "tvm_droplet.tune('secret.onnx', trials=0)"
    assert first_line(program, tmp_path) == "loading with 1"
    left = (tmp_path / "home").glob("**/*")
    cache = tmp_path / "home" / ".cache" / "tvm_droplet"
    assert not [x for x in left if x != cache.parent and not x.is_relative_to(cache)]


def test_a_command_sets_it_before_any_work(tmp_path):
    program = "from tvm_droplet.cli import main; main(['report', 'nowhere']); import onnxruntime"
    assert first_line(program, tmp_path) == "loading with 1"


def test_the_users_word_stands(monkeypatch):
    monkeypatch.delitem(sys.modules, "onnxruntime")
    monkeypatch.setenv(SWITCH, "0")
    switch_off_telemetry()
    assert os.environ[SWITCH] == "0"


def test_a_program_that_loaded_it_first_is_left_alone_but_our_workers_are_not(monkeypatch):
    monkeypatch.delenv(SWITCH)
    switch_off_telemetry()
    assert SWITCH not in os.environ
    server = ForkServer()
    try:
        assert psutil.Process(server._process.pid).environ()[SWITCH] == "1"
    finally:
        server.stop()


@pytest.mark.parametrize("pattern", ["benchmarks/**/*.py", "tutorials/*.ipynb"])
def test_scripts_that_import_it_themselves_switch_it_off_first(pattern):
    importing = 0
    for path in ROOT.glob(pattern):
        if path.is_relative_to(ROOT / "benchmarks" / "runs"):  # it holds earlier commits
            continue
        source = path.read_text()
        if path.suffix == ".ipynb":
            source = "\n".join(cell.source for cell in nbformat.reads(source, 4).cells)
        if found := re.search(r"^ *(import|from) onnxruntime", source, re.MULTILINE):
            importing += 1
            assert re.search(rf"switch_off_telemetry\(\)|{SWITCH}", source[: found.start()]), path
    assert importing
