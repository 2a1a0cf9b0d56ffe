import io
import math
import re
import sys
import threading
import time
from contextlib import nullcontext

from onnx.helper import make_node
from support import wait_until

import tvm_droplet
from tvm_droplet.report import progress as module
from tvm_droplet.report.progress import Progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown(stream, monkeypatch, enabled=True):
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    progress = Progress(enabled)
    with progress.bar(time.monotonic() + 600, None):
        progress.advance(8, "exploration", math.inf, 0, 1)
        progress.advance(8, "descent", 0.00123, 1, 1)
    return stream.getvalue()


def test_a_terminal_gets_a_bar_with_phase_best_and_time_left(monkeypatch):
    last = shown(Terminal(), monkeypatch).split("\r")[-1]
    assert "% |" in last and "descent: 16 trials, best 1.23 ms" in last and " left" in last


def test_elsewhere_there_are_plain_lines(monkeypatch):
    first, second = shown(io.StringIO(), monkeypatch).split("\n")[:-1]
    assert first.startswith("exploration: 8 trials, no result yet")
    assert second.startswith("descent: 16 trials, best 1.23 ms") and "\r" not in second


def test_it_can_be_turned_off(monkeypatch):
    assert shown(Terminal(), monkeypatch, enabled=False) == ""


def test_a_long_stage_is_shown_in_a_file_until_it_ends(monkeypatch):
    monkeypatch.setattr("sys.stderr", stream := io.StringIO())
    with Progress(enabled=True).stage("brief"):
        pass
    monkeypatch.setattr(module, "_QUIET_SECS", 0)
    monkeypatch.setattr(module, "_LINE_SECS", 0.01)
    threads = threading.active_count()
    with Progress(enabled=False).stage("silent"), Progress(enabled=True).stage("reading"):
        wait_until(lambda: stream.getvalue().count("\n") >= 2)
    assert all(re.fullmatch(r"reading: .+ so far", x) for x in stream.getvalue().splitlines())
    assert threading.active_count() <= threads


def test_a_model_is_read_checked_and_exported_in_stages(make_model, tmp_path, monkeypatch):
    stages = []
    monkeypatch.setattr(Progress, "stage", lambda _, doing: nullcontext(stages.append(doing)))
    model = make_model([make_node("Relu", ["x"], ["y"])], {"x": [4]})
    tvm_droplet.tune(model, trials=0, work_dir=tmp_path).export(tmp_path / "m.so")
    assert stages == ["reading", "compiling and checking", f"exporting {tmp_path / 'm.so'}"]
