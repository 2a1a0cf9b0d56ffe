"""The time and memory that resuming and reporting take, beside stock TVM's opening the records."""

from __future__ import annotations

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from tvm.s_tir import meta_schedule as ms

from benchmarks.common.kept import RUNS, TARGET
from tvm_droplet.workdir.records import RECORDS, WORKLOADS
from tvm_droplet.workdir.trial_log import Trial, append_trials
from tvm_droplet.zoo.kernels import make_kernel

KERNEL = "matmul:m=240,k=240,n=240"
SIZES = (2_000, 20_000)
SIDES = {
    "stock JSONDatabase": "ms.database.JSONDatabase(work_dir=folder)",
    "tune(trials=1)": f"tvm_droplet.tune('{KERNEL}', work_dir=folder, trials=1, progress=False)",
    "report": "tvm_droplet.cli.main(['report', folder])",
}
TIMED = """
import re, sys, time, tvm_droplet.cli
from tvm.s_tir import meta_schedule as ms
folder, start = sys.argv[1], time.perf_counter()
{call}
secs = time.perf_counter() - start
# Not getrusage, whose peak is inherited from the parent.
print(secs, int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]) >> 10)
"""


def sampled_records() -> Path:
    """Random schedules with made-up times: measuring them would take hours and change nothing."""
    folder = RUNS / "records"
    if (folder / "done").exists():
        return folder
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    options = {"space_generator": "post-order-apply", "search_strategy": "replay-trace"}
    context = ms.TuneContext(make_kernel(KERNEL), target=TARGET, rand_state=1, **options)
    database, rng = ms.database.JSONDatabase(work_dir=str(folder)), np.random.default_rng(0)
    workload = database.commit_workload(context.mod)
    context.pre_tuning(2 * max(SIZES), 500)
    while len(database) < max(SIZES):
        candidates = context.generate_measure_candidates()
        context.notify_runner_results(
            candidates, [ms.runner.RunnerResult([1.0], None)] * len(candidates)
        )
        for candidate in candidates:
            secs = [rng.uniform(1e-3, 1e-2)]
            record = ms.database.TuningRecord(
                candidate.sch.trace, workload, secs, TARGET, candidate.args_info
            )
            database.commit_tuning_record(record)
    (folder / "done").touch()
    return folder


def measure(source: Path, size: int, call: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder, (source / RECORDS).open() as records:
        shutil.copy(source / WORKLOADS, folder)
        lines = [next(records) for _ in range(size)]
        Path(folder, RECORDS).write_text("".join(lines))
        times = [json.loads(line)[1][1] for line in lines]
        trials = (
            Trial(i // 8, "matmul", 0, "exploration", "", t[0], t, None, {"build": 0.1})
            for i, t in enumerate(times)
        )
        append_trials(Path(folder), trials)
        output = subprocess.check_output(
            [sys.executable, "-c", TIMED.format(call=call), folder], text=True
        )
    secs, mebibytes = output.splitlines()[-1].split()
    return float(secs), float(mebibytes)


if __name__ == "__main__":
    source = sampled_records()
    print("| records |", " | ".join(SIDES), "|\n|---|" + "---|" * len(SIDES))
    for size in SIZES:
        rounds = [[measure(source, size, call) for call in SIDES.values()] for _ in range(2)]
        means = [
            [statistics.fmean(x) for x in zip(*side, strict=True)]
            for side in zip(*rounds, strict=True)
        ]
        print(
            f"| {size} |",
            " | ".join(f"{secs:.1f} s, {mib:.0f} MiB" for secs, mib in means),
            "|",
            flush=True,
        )
