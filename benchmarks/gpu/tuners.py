"""Tune one workload for this GPU with `tune()` and with stock MetaSchedule, and compare the two.

``stages.py`` runs the three steps in turn. Each tuner's clock starts when it is handed the tasks.

Arguments: ours|stock|compare WORKLOAD FOLDER TRIALS. STEP_DEADLINE is when it has to end.
"""

from __future__ import annotations

import json
import math
import os
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

import tvm_droplet
from benchmarks.common.progress import first_time_within, total_at
from tvm_droplet.measure.kernel_host import KernelHost, built_kernel
from tvm_droplet.measure.libraries import compare as time_library
from tvm_droplet.measure.turns import in_turns
from tvm_droplet.report.units import latency
from tvm_droplet.targets.machine import resolve_machine
from tvm_droplet.tuner.reading import read_workload
from tvm_droplet.tuner.workload import Task
from tvm_droplet.workdir.database import mean_secs, ranked_records
from tvm_droplet.workdir.trial_log import TaskLog, read_trials

_STOCK_BATCH = 64
_TUNING_SHARE = 0.6  # of what is left for tuning and exporting a kernel, or half that for a model


def ours(source: str, folder: Path, target: Target, deadline: float) -> None:
    workload = read_workload(source, target)
    tasks = [[t.name, tvm.ir.save_json(t.mod), t.calls] for t in workload.tasks if not t.obstacle]
    (folder / "tasks.json").write_text(json.dumps(tasks))
    secs = (deadline - time.time()) * _TUNING_SHARE / (2 if workload.model else 1)
    result = tvm_droplet.tune(workload, target=target, work_dir=folder / "ours", time_limit=secs)
    print(result)
    result.export(library := folder / "library.so")
    call = latency(time_library(library, duration=0.5).secs)
    print(
        f"{result.trials} trials in {result.wall_secs:.0f} s, of which {result.failed_trials} "
        f"failed; the library is verified, and a call with its copies takes {call}"
    )


@derived_object
class _Clock(ms.measure_callback.PyMeasureCallback):
    """Notes the end of each batch, since the process may be stopped in the next."""

    def __init__(self, path: Path) -> None:
        self._path, self._start, self._trials = path, time.monotonic(), 0

    def apply(
        self, _: object, __: int, candidates: Sequence[ms.MeasureCandidate], *___: object
    ) -> None:
        self._trials += len(candidates)
        self._path.write_text(json.dumps([self._trials, time.monotonic() - self._start]))


def stock(folder: Path, target: Target, trials: int) -> None:
    """A model's tasks get one batch each, the heaviest first.

    Stock's scheduler would store nothing until all had had theirs, which takes far too long.
    """
    tasks, clock = _tasks(folder), _Clock(folder / "stock.json")
    for task in sorted(tasks, key=lambda task: -task.calls * task.flop):
        ms.tune_tir(
            *(task.mod, target, str(folder / "stock" / task.name)),
            trials if len(tasks) == 1 else min(trials, _STOCK_BATCH),
            # A worker's imports alone can outlast the stock 30 s.
            builder=ms.builder.LocalBuilder(timeout_sec=120),
            measure_callbacks=[*ms.MeasureCallback.create("default"), clock],
            seed=1,
        )
    print("it has had all its trials")


def compare(folder: Path, target: Target) -> None:
    """On the tasks that stock got to. The tuners' own times would not compare."""
    tasks, curves, stock_secs = _tasks(folder), [], 0.0
    with tvm_droplet.WarmBuilder(timeout_sec=120) as builder:
        for task in tasks:
            if theirs := _ranked(folder / "stock" / task.name, task)[:1]:
                winners = dict(_winners(folder / "ours", task))
                best, *own = _retimed([*theirs, *winners.values()], builder, target)
                stock_secs += task.calls * best
                curves.append([(at, task.calls * x) for at, x in zip(winners, own, strict=True)])
                print(f"{task.name}: stock {latency(best)}, ours", *map(latency, own), sep="  ")
    if not curves:
        sys.exit("stock stored no schedule that ran")
    trials, spent = json.loads((folder / "stock.json").read_text())
    final, reached = total_at(math.inf, curves), first_time_within(stock_secs, curves)
    print(
        f"on {len(curves)} of {len(tasks)} task(s), stock's {trials} trials in {spent:.0f} s gave "
        f"{latency(stock_secs)}; we {'never reached that' if reached is None else 'reached that'}"
        + ("" if reached is None else f" after {reached:.1f} s ({reached / spent:.2f} of its time)")
        + f", and ended {f'at {latency(final)}' if final < math.inf else 'with some untuned'}"
    )


def _tasks(folder: Path) -> list[Task]:
    stored = json.loads((folder / "tasks.json").read_text())
    return [Task(name, tvm.ir.load_json(mod), calls) for name, mod, calls in stored]


def _ranked(folder: Path, task: Task) -> list[ms.database.TuningRecord]:
    database = ms.database.JSONDatabase(work_dir=str(folder)) if folder.is_dir() else None
    return ranked_records(database, task.mod)


def _winners(folder: Path, task: Task) -> Iterator[tuple[float, ms.database.TuningRecord]]:
    """Each record that was the best at the end of a batch, with that time."""
    log = TaskLog([t for _, t in read_trials(folder) if t and t.task == task.name])
    records, best = _ranked(folder, task), math.inf
    entries = zip(log.entries_for(map(mean_secs, records)), records, strict=True)
    timed = [(trial.time, mean_secs(record), record) for trial, record in entries if trial]
    for at, secs, record in sorted(timed, key=lambda row: row[:2]):
        if secs < best:
            best = secs
            yield at, record


def _retimed(
    records: Sequence[ms.database.TuningRecord], builder: ms.Builder, target: Target
) -> list[float]:
    candidates, host = [record.as_measure_candidate() for record in records], KernelHost()
    built = builder.build([ms.builder.BuilderInput(c.sch.mod, target) for c in candidates])
    if errors := [str(artifact.error_msg) for artifact in built if artifact.error_msg]:
        sys.exit(errors[0])
    kernels = [
        built_kernel(artifact.artifact_path, candidate.args_info, "cuda", None)
        for artifact, candidate in zip(built, candidates, strict=True)
    ]
    return list(in_turns({k: partial(host.sample, k, {}) for k in kernels}, 4, 0.01).values())


if __name__ == "__main__":
    step, workload_name, folder_name, most_trials = sys.argv[1:]
    (place := Path(folder_name)).mkdir(exist_ok=True)
    gpu = resolve_machine("cuda", None, None, None).target  # it chooses stock's compiler too
    if step == "ours":
        ours(workload_name, place, gpu, float(os.environ["STEP_DEADLINE"]))
    elif step == "stock":
        stock(place, gpu, int(most_trials))
    else:
        compare(place, gpu)
