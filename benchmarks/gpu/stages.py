"""Test and tune on this machine's GPU within a time limit, and keep every log. ``ci/gpu`` runs it.

Each step is a process with a share of the time that is left, so none can hold up the others.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
STAGES = ("machine", "tests", "matmul", "conv2d", "resnet18")
PASSED, STOPPED = "passed", "stopped at its limit"

# Shares of the time, which are about seconds when all stages run in ten minutes.
_MACHINE, _TESTS = 25, 120
_KERNEL = {"ours": 30, "stock": 95, "compare": 15}
_MODEL = {"ours": 80, "stock": 45, "compare": 20}
_STOPPING_SECS = 3.0


@dataclass(frozen=True)
class Step:
    stage: str
    name: str
    share: float
    arguments: Sequence[object]  # of Python
    environment: dict[str, str] = field(default_factory=dict)
    may_be_stopped: bool = False  # for what it has done by then is of use


def steps_of(stage: str, work: Path, trials: int) -> Iterator[Step]:
    name = stage.partition(":")[0]
    if name == "machine":
        yield Step(name, "check", _MACHINE, ["-m", "benchmarks.gpu.machine"])
    elif name == "tests":
        workers = min(len(os.sched_getaffinity(0)) // 2, 8)
        options = ["-v", "-ra", "--tb=short", "--durations=0", f"--basetemp={work / name}"]
        options += ["-p", "xdist.plugin", f"-n{workers}", "-m", "gpu", "tests/targets"]
        alone = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # the machine may have any number of them
        yield Step(name, "pytest", _TESTS, ["-m", "pytest", *options], alone)
    else:
        environment = _without_pytorch(work)
        for step, share in (_MODEL if name == "resnet18" else _KERNEL).items():
            arguments = ["-m", "benchmarks.gpu.tuners", step, stage, work / name, trials]
            yield Step(name, step, share, arguments, environment, step == "stock")


def _without_pytorch(work: Path) -> dict[str, str]:
    """TVM imports it if it can, which would slow the workers that stock starts for each batch."""
    (work / "torch.py").write_text("raise ImportError('hidden from the benchmark')\n")
    return {"PYTHONPATH": os.pathsep.join([str(work), os.environ.get("PYTHONPATH", "")])}


def run_all(steps: Sequence[Step], logs: Path, secs: float) -> bool:
    """Whether all went well. The summary grows with each step, in case this process is killed."""
    deadline, is_well = time.monotonic() + secs, True
    for position, step in enumerate(steps):
        start, log = time.monotonic(), logs / f"{step.stage}.log"
        limit = max(deadline - start, 0) * step.share / sum(s.share for s in steps[position:])
        outcome = _run(step, log, limit)
        last = log.read_text(errors="replace").strip().splitlines()[-1]
        if outcome == PASSED and step.stage == "tests" and "skipped" in last:
            outcome = "failed to run some"
        is_well &= outcome == PASSED or (outcome == STOPPED and step.may_be_stopped)
        spent = f"{time.monotonic() - start:.0f} of {limit:.0f} s"
        entry = f"{step.stage}, {step.name}: {outcome} ({spent})\n    {last[:500]}"
        print(entry, flush=True)
        with (logs / "summary.txt").open("a") as summary:
            print(entry, file=summary)
    return is_well


def _run(step: Step, log: Path, secs: float) -> str:
    command = [sys.executable, *map(str, step.arguments)]
    secs -= min(_STOPPING_SECS, secs / 2)
    with log.open("a") as output:
        print("\n$", *command, file=output, flush=True)
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env={**os.environ, **step.environment, "STEP_DEADLINE": str(time.time() + secs)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        return f"failed with status {code}" if (code := process.wait(secs)) else PASSED
    except subprocess.TimeoutExpired:
        return STOPPED
    finally:
        _stop(process, 0 if step.may_be_stopped else min(_STOPPING_SECS, secs))


def _stop(process: subprocess.Popen, grace_secs: float) -> None:
    """Ctrl-C first, for pytest then reports its failures, and Python where it was stuck."""
    descendants = []  # fork servers and RPC servers have groups of their own
    if process.poll() is None:
        with contextlib.suppress(psutil.Error):
            descendants = psutil.Process(process.pid).children(recursive=True)
        if grace_secs:
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(grace_secs)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    for descendant in descendants:
        with contextlib.suppress(psutil.Error):
            descendant.kill()
    process.wait()


def _keep_records(work: Path, path: Path) -> None:
    with tarfile.open(path, "w:gz", compresslevel=3) as archive:
        for file in work.rglob("*"):
            if file.suffix in (".json", ".jsonl", ".log"):
                archive.add(file, file.relative_to(work))


def main() -> int:
    parser = argparse.ArgumentParser("ci/gpu", description=__doc__)
    parser.add_argument("logs", type=Path, help="the folder for the logs")
    explained = f"by default {', '.join(STAGES)}; a kernel may have sizes, as in matmul:m=64"
    parser.add_argument("stages", nargs="*", default=STAGES, help=explained)
    parser.add_argument("--secs", type=float, default=570, help="for all stages together")
    parser.add_argument("--trials", type=int, default=256, help="the most for stock, in one task")
    options = parser.parse_intermixed_args()
    if unknown := [stage for stage in options.stages if stage.partition(":")[0] not in STAGES]:
        parser.error(f"no such stage: {', '.join(unknown)}")
    options.logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        work = Path(folder)
        steps = [step for stage in options.stages for step in steps_of(stage, work, options.trials)]
        try:
            return 0 if run_all(steps, options.logs, options.secs) else 1
        finally:
            _keep_records(work, options.logs / "records.tar.gz")


if __name__ == "__main__":
    sys.exit(main())
