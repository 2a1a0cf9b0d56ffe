"""The tuning curves of a model's tasks, with every winner rebuilt and timed again.

A run's own times would not do: a neighbour on the machine moves a task's scale, and fakes gains.
"""

from __future__ import annotations

import json
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from tvm.s_tir import meta_schedule as ms

from benchmarks.common.kept import TARGET, THREADS
from benchmarks.common.progress import TaskProgress
from benchmarks.tuning.model_runs import ModelRun
from benchmarks.tuning.policies import Curve
from tvm_droplet import WarmBuilder
from tvm_droplet.measure.kernel_host import Kernel, KernelHost, built_kernel
from tvm_droplet.workdir.manifest import read_manifest
from tvm_droplet.workdir.records import RecordFiles
from tvm_droplet.workdir.trial_log import RETIMING, Trial, read_trials

TRIALS = 40  # about what a task of these models gets in five minutes
_PASSES, _ROUNDS = 6, 2


@dataclass
class _Winner:
    """A trial that was its task's best when it ran."""

    number: int
    trial: Trial
    candidate: ms.MeasureCandidate
    secs: float = math.inf  # timed again


def recorded(model: str) -> list[Curve]:
    """Of a run in which all tasks have the same number of trials, to replay policies on."""
    folder = ModelRun(model, "round-robin", trials_per_task=TRIALS).ensure().folder
    path = folder / "curves.json"
    if not path.exists():
        path.write_text(json.dumps([asdict(curve) for curve in _curves_in(folder)]))
    return [Curve(**fields) for fields in json.loads(path.read_text())]


def progress_of(runs: Sequence[ModelRun]) -> list[list[TaskProgress]]:
    """For each of one model's runs, that of each task. They are timed together, and so compare."""
    winners = [_winners_among(_trials_in(run.folder), run.folder) for run in runs]
    _time_again([winner for own in winners for winner in own])
    return [
        [
            [(x.trial.instant, task.calls * x.secs) for x in own if x.trial.task == task.name]
            for task in read_manifest(run.folder).tasks
        ]
        for run, own in zip(runs, winners, strict=True)
    ]


def _curves_in(folder: Path) -> list[Curve]:
    trials, curves = _trials_in(folder), []
    winners = _winners_among(trials, folder)
    _time_again(winners)
    secs = {winner.number: winner.secs for winner in winners}
    for task in read_manifest(folder).tasks:
        own = [number for number, trial in enumerate(trials) if trial.workload == task.workload]
        costs = [sum(trials[number].spent.values()) for number in own]
        curves.append(Curve(task.calls, task.flop, costs, [secs.get(n, math.inf) for n in own]))
    return curves


def _trials_in(folder: Path) -> list[Trial]:
    return [trial for _, trial in read_trials(folder) if trial.phase != RETIMING]


def _winners_among(trials: Sequence[Trial], folder: Path) -> list[_Winner]:
    files = RecordFiles(folder)
    # The default schedules are timed after the search, and so end both files.
    records = list(files.records())[: len(trials)]
    winners, best = [], dict[int, float]()
    for number, (trial, (line, stored)) in enumerate(zip(trials, records, strict=True)):
        if trial.secs and trial.secs < best.get(line, math.inf):
            best[line] = trial.secs
            record = ms.database.TuningRecord.from_json(stored, files.workloads[line])
            winners.append(_Winner(number, trial, record.as_measure_candidate()))
    return winners


def _time_again(winners: Sequence[_Winner]) -> None:
    """A task's winners take turns, in passes that are far apart. Noise only slows a kernel."""
    os.environ["TVM_NUM_THREADS"] = str(THREADS)
    host = KernelHost()
    with WarmBuilder(timeout_sec=120) as builder:
        builder.finishing = True
        jobs = [ms.builder.BuilderInput(winner.candidate.sch.mod, TARGET) for winner in winners]
        by_task: dict[str, list[tuple[_Winner, Kernel]]] = defaultdict(list)
        for winner, built in zip(winners, builder.build(jobs), strict=True):
            kernel = built_kernel(built.artifact_path, winner.candidate.args_info, "cpu", None)
            by_task[winner.trial.task].append((winner, kernel))
        for task in sorted(by_task) * _PASSES:
            for winner, kernel in by_task[task] * _ROUNDS:
                winner.secs = min(winner.secs, host.sample(kernel, {}), host.sample(kernel, {}))
