"""The tuning curves of a model's tasks, with every winner rebuilt and timed again.

A run's own times would not do: a neighbour on the machine moves a task's scale, and fakes gains.
"""

from __future__ import annotations

import json
import math
import os
from dataclasses import asdict
from pathlib import Path

from tvm.s_tir import meta_schedule as ms

from benchmarks.common.kept import TARGET, THREADS
from benchmarks.tuning.model_runs import ModelRun
from benchmarks.tuning.policies import Curve
from tvm_droplet import WarmBuilder
from tvm_droplet.measure.kernel_host import KernelHost, built_kernel
from tvm_droplet.workdir.manifest import read_manifest
from tvm_droplet.workdir.records import RecordFiles
from tvm_droplet.workdir.trial_log import RETIMING, read_trials

TRIALS = 40  # about what a task of these models gets in five minutes
_PASSES, _ROUNDS = 3, 3


def recorded(model: str) -> list[Curve]:
    folder = ModelRun(model, "round-robin", trials_per_task=TRIALS).ensure().folder
    path = folder / "curves.json"
    if not path.exists():
        path.write_text(json.dumps([asdict(curve) for curve in _retimed(folder)]))
    return [Curve(**fields) for fields in json.loads(path.read_text())]


def _retimed(folder: Path) -> list[Curve]:
    # The default schedules are timed after the search, and so end both files.
    trials = [trial for _, trial in read_trials(folder) if trial.phase != RETIMING]
    files = RecordFiles(folder)
    records = list(files.records())[: len(trials)]
    winners: dict[int, object] = {}  # by the trial's number
    best: dict[int, float] = {}
    for number, (trial, (line, record)) in enumerate(zip(trials, records, strict=True)):
        if trial.secs and trial.secs < best.get(line, math.inf):
            best[line] = trial.secs
            winners[number] = ms.database.TuningRecord.from_json(record, files.workloads[line])
    secs = _quickest(winners, {number: trials[number].workload for number in winners})
    curves = []
    for task in read_manifest(folder).tasks:
        own = [number for number, trial in enumerate(trials) if trial.workload == task.workload]
        costs = [sum(trials[number].spent.values()) for number in own]
        curves.append(Curve(task.calls, task.flop, costs, [secs.get(n, math.inf) for n in own]))
    return curves


def _quickest(records: dict[int, object], tasks: dict[int, int]) -> dict[int, float]:
    """A task's winners take turns, in passes that are far apart. Noise only slows a kernel."""
    os.environ["TVM_NUM_THREADS"] = str(THREADS)
    candidates = {number: record.as_measure_candidate() for number, record in records.items()}
    secs, host = dict.fromkeys(records, math.inf), KernelHost()
    with WarmBuilder(timeout_sec=120) as builder:
        builder.finishing = True
        built = builder.build(
            [ms.builder.BuilderInput(c.sch.mod, TARGET) for c in candidates.values()]
        )
        kernels = {
            number: built_kernel(artifact.artifact_path, candidates[number].args_info, "cpu", None)
            for number, artifact in zip(candidates, built, strict=True)
        }
        for task in sorted(set(tasks.values())) * _PASSES:
            for number in [n for n in records if tasks[n] == task] * _ROUNDS:
                readings = [host.sample(kernels[number], {}) for _ in range(2)]
                secs[number] = min(secs[number], *readings)
    return secs
