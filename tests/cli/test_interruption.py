"""Runs that are interrupted or killed."""

import itertools
import os
import random
import resource
import signal
import subprocess
import sys
import time

import psutil
import pytest
from support import COMMAND, SMALL_MATMUL, is_alive, run_command, stored_digests, wait_until

import tvm_droplet
from tvm_droplet.cli import bench, main
from tvm_droplet.tuner.result import Result
from tvm_droplet.workdir.trial_log import DEFAULT_SCHEDULE, RETIMING, read_trials

pytestmark = pytest.mark.usefixtures("warm_workers")


@pytest.fixture
def running(tmp_path):
    """Start a run with a temporary folder of its own, and wait for one more batch."""
    started, log = [], tmp_path / "run" / "droplet_trials.jsonl"
    (tmp_path / "tmp").mkdir()

    def start(command=(*COMMAND, "tune", SMALL_MATMUL, "--time", "2m", "--work-dir", "run")):
        size = log.stat().st_size if log.exists() else 0
        process = psutil.Popen(
            command,
            cwd=tmp_path,
            env={**os.environ, "TMPDIR": str(tmp_path / "tmp")},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        started.append(process)
        wait_until(lambda: log.exists() and log.stat().st_size > size)
        return process, process.children(recursive=True)

    yield start
    for process in started:
        if process.poll() is None:
            process.kill()
        process.communicate()


def assert_nothing_is_left(workers, tmp_path):
    assert len(workers) >= 3
    wait_until(lambda: not any(map(is_alive, workers)), 10)
    assert list((tmp_path / "tmp").iterdir()) == []


def resume(tmp_path, trials):
    return tvm_droplet.tune(SMALL_MATMUL, work_dir=tmp_path / "run", trials=trials, progress=False)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_run_with_its_summary(number, running, tmp_path):
    process, workers = running()
    with pytest.raises(tvm_droplet.InputError, match="another run is writing"):
        resume(tmp_path, 1)
    process.send_signal(number)
    _, err = process.communicate(timeout=20)
    assert process.returncode == 130
    assert "GFLOP/s" in err and "run the same again" in err and "Traceback" not in err
    assert_nothing_is_left(workers, tmp_path)


def test_an_interrupt_inside_an_exec_of_text_keeps_the_exit_status(tmp_path):
    (tmp_path / "script.py").write_text("exec('raise KeyboardInterrupt')")
    assert run_command("tune", "script.py:kernel", cwd=tmp_path).returncode == 130


def test_outside_the_search_nothing_is_said_to_go_on(tmp_path, monkeypatch, capsys):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(Result, "export", interrupt)
    monkeypatch.setattr(bench, "compare", interrupt)
    monkeypatch.chdir(tmp_path)
    assert main(["tune", SMALL_MATMUL, "--trials", "0", "-o", "m.so"]) == 130
    assert capsys.readouterr().err.endswith("reading, checking and exporting start over\n")
    assert main(["bench", "m.so"]) == 130
    assert capsys.readouterr().err == "interrupted\n"


def test_an_interrupt_while_tvm_logs_does_not_abort(tmp_path):
    (tmp_path / "script.py").write_text(
        "import logging, signal\n"
        "from tvm_droplet.zoo.kernels import matmul\n"
        "def interrupt(record):\n"
        "    logger.removeFilter(interrupt)\n"
        "    signal.raise_signal(signal.SIGTERM)\n"
        "logger = logging.getLogger('tvm.s_tir.meta_schedule.tasks')\n"
        "logger.addFilter(interrupt)\n"
        "kernel = matmul(32, 32, 32)\n"
    )
    done = run_command("tune", "script.py:kernel", "--time", "30s", cwd=tmp_path)
    assert done.returncode == 130, done.stderr


def test_in_a_script_without_a_guard_ctrl_c_is_a_keyboard_interrupt(running, tmp_path):
    (tmp_path / "script.py").write_text(
        "import tvm_droplet\nprint('started', flush=True)\n"
        f"try: tvm_droplet.tune('{SMALL_MATMUL}', work_dir='run', time_limit=120)\n"
        "except KeyboardInterrupt: print('caught')\n"
    )
    process, workers = running([sys.executable, "script.py"])
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=20)[0].split() == ["started", "caught"]
    assert_nothing_is_left(workers, tmp_path)


def test_runs_killed_at_seeded_moments_lose_only_the_batch_in_flight(running, tmp_path):
    rng, records = random.Random(7), tmp_path / "run" / "database_tuning_record.json"
    before_kills = []
    for _ in range(3):
        process, workers = running()
        time.sleep(rng.uniform(0, 1.5))
        before_kills.append(records.read_bytes().rpartition(b"\n")[0])
        process.kill()
        process.wait()
        assert_nothing_is_left(workers, tmp_path)
    result = resume(tmp_path, 2)
    for earlier, later in itertools.pairwise([b"", *before_kills, records.read_bytes()]):
        assert later.startswith(earlier) and len(later) > len(earlier)
    log = [trial for _, trial in read_trials(tmp_path / "run")]
    twice = sum(trial.phase == RETIMING and trial.move != DEFAULT_SCHEDULE for trial in log)
    assert len(set(stored_digests(result.database))) == len(result.database) - twice >= 3 + 2


def test_a_full_disk_stops_the_run_with_a_message_and_it_resumes(running, tmp_path):
    process, _ = running()
    records = tmp_path / "run" / "database_tuning_record.json"
    stored = records.read_bytes().rpartition(b"\n")[0]
    # A limit on file size fails writes as a full disk does.
    process.rlimit(resource.RLIMIT_FSIZE, (records.stat().st_size + 500,) * 2)
    _, err = process.communicate(timeout=60)
    # The first file to pass the limit is the records, or the copy of a new best kernel.
    assert process.returncode == 1 and "error: cannot write to " in err and "Traceback" not in err
    assert resume(tmp_path, 2).trials == 2
    assert records.read_bytes().startswith(stored)


def test_a_signal_ends_the_command_inside_a_long_native_call():
    code = (
        "import ctypes, tvm_droplet.cli.interruption as i\n"
        "i._PATIENCE_SECS = 0.2\n"
        "with i.prompt_exit('stopped'):\n"
        "    libc = ctypes.CDLL(None); mutex = ctypes.create_string_buffer(64)\n"
        "    libc.pthread_mutex_lock(mutex); print(flush=True); libc.pthread_mutex_lock(mutex)\n"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with psutil.Popen([sys.executable, "-c", code], text=True, **pipes) as process:
        try:
            process.stdout.readline()
            wait_until(lambda: process.status() == psutil.STATUS_SLEEPING)
            process.terminate()
            assert process.wait(timeout=20) == 130
        finally:
            if process.poll() is None:
                process.kill()
        assert process.stderr.read() == "stopped\n"
