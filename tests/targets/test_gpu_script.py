"""The parts of ``ci/gpu`` that need no GPU: its limits, and the figure that it reports."""

import time

import psutil
from support import is_alive, wait_until

from benchmarks.common.progress import first_time_within
from benchmarks.gpu.stages import Step, run_all

HANGING = """
import signal, subprocess, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid, flush=True)
time.sleep(600)
"""


def test_a_step_that_fails_or_hangs_holds_up_no_other(tmp_path):
    steps = [
        Step("first", "fails", 100, ["-c", "raise SystemExit('no luck')"]),
        Step("second", "hangs", 3, ["-c", HANGING]),
        Step("third", "works", 97, ["-c", "print('done')"]),
    ]
    start = time.monotonic()
    assert not run_all(steps, tmp_path, 100) and time.monotonic() - start < 50
    lines = [line.strip() for line in (tmp_path / "summary.txt").read_text().splitlines()]
    outcomes = [line.partition(": ")[2].partition(" (")[0] for line in lines[::2]]
    assert outcomes == ["failed with status 1", "stopped at its limit", "passed"]
    reason, orphan, result = lines[1::2]
    assert (reason, result) == ("no luck", "done")
    wait_until(lambda: not any(p.pid == int(orphan) and is_alive(p) for p in psutil.process_iter()))


def test_skipped_tests_are_no_success(tmp_path):
    assert run_all([Step("tests", "pytest", 1, ["-c", "print('5 passed')"])], tmp_path, 60)
    assert not run_all([Step("tests", "pytest", 1, ["-c", "print('5 skipped')"])], tmp_path, 60)


def test_a_speed_is_reached_when_the_tasks_latest_winners_add_up_to_it():
    curves = [[(1, 5.0), (4, 2.0), (5, 3.0)], [(3, 4.0), (6, 1.0)]]
    assert [first_time_within(goal, curves) for goal in (99, 6, 4, 3)] == [3, 4, 6, None]
    assert first_time_within(99, [*curves, []]) is None
