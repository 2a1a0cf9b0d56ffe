import io
import math
import sys
import time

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
