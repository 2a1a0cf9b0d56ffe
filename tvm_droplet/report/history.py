"""A work directory's story, read without locking or changing it: a run may still be writing."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tvm.s_tir.analysis import estimate_tir_flops
from tvm.s_tir.meta_schedule.database import TuningRecord

from ..errors import InputError, first_line
from ..search.batch import DESCENT
from ..search.history import samples_of
from ..target import describe_target
from ..workdir.manifest import TaskEntry, read_manifest
from ..workdir.records import RECORDS, RecordFiles
from ..workdir.trial_log import RETIMING, Trial, read_trials

UNLOGGED = "unlogged"  # the phase of a record that another tuner wrote


@dataclass
class TaskHistory:
    entry: TaskEntry
    trials: list[Trial] = field(default_factory=list)
    best_secs: float = math.inf
    schedule: str = ""  # the best, as Python

    @property
    def cost(self) -> float:
        return self.entry.calls * self.best_secs if self.best_secs < math.inf else 0.0

    @property
    def tuning_secs(self) -> float:
        return sum(sum(trial.spent.values()) for trial in self.trials)

    @property
    def trial_count(self) -> int:
        return sum(trial.phase != RETIMING for trial in self.trials)

    def moves(self) -> list[str]:
        """The steps of the descent that gave a new best, in words."""
        words, best, before_batch, batch = [], math.inf, math.inf, None
        for trial in sorted(self.trials, key=lambda t: (t.time, t.secs or math.inf)):
            if trial.time != batch:
                batch, before_batch = trial.time, best
            if trial.secs and trial.secs < best:
                best = trial.secs
                if trial.phase == DESCENT and before_batch < math.inf:
                    words.append(f"{trial.move}, {before_batch / best - 1:.0%} faster")
        return words


@dataclass(frozen=True)
class RunHistory:
    name: str
    target: str
    tasks: list[TaskHistory]
    trials: list[Trial]  # in order; without a log, `time` is the record's number
    is_timed: bool

    def latency_curve(self) -> dict[float, float]:
        """The latency after each batch, from when every task that gets a schedule has one."""
        calls = {task.entry.workload: task.entry.calls for task in self.tasks}
        logged = {trial.workload for trial in self.trials if trial.secs}
        unlogged = sum(task.cost for task in self.tasks if task.entry.workload not in logged)
        best: dict[int, float] = {}
        curve = {}
        for trial in self.trials:
            cost = calls[trial.workload] * (trial.secs or math.inf)
            if cost < best.get(trial.workload, math.inf):
                best[trial.workload] = cost
            if best and len(best) == len(logged):
                curve[trial.time] = unlogged + sum(best.values())
        return curve


def read_history(folder: Path) -> RunHistory:
    if not (folder / RECORDS).is_file():
        raise InputError(f"{folder} is not a MetaSchedule work directory: it has no {RECORDS}")
    manifest, files = read_manifest(folder), RecordFiles(folder)
    entries = manifest.tasks if manifest else _entries_of(files)
    tasks = {entry.workload: TaskHistory(entry) for entry in entries}
    trials = [trial for _, trial in read_trials(folder) if trial and trial.workload in tasks]
    is_timed = bool(trials)
    best_records: dict[int, Any] = {}
    for number, (line, record) in enumerate(files.records(), start=1):
        if line not in tasks:
            continue
        samples = samples_of(record[1])
        secs = statistics.fmean(samples) if samples else None
        if secs and secs < tasks[line].best_secs:
            tasks[line].best_secs, best_records[line] = secs, record
        if not is_timed:
            error = None if secs else "failed (MetaSchedule keeps the cause in its logs folder)"
            trials.append(
                Trial(number, tasks[line].entry.name, line, UNLOGGED, "", secs, [], error, {})
            )
    for trial in trials:
        tasks[trial.workload].trials.append(trial)
    for line, record in best_records.items():
        tasks[line].schedule = _as_python(record, files.workloads[line])
    targets = [manifest.target] if manifest else files.targets
    return RunHistory(
        manifest.workload if manifest else folder.resolve().name,
        ", ".join(dict.fromkeys(map(describe_target, targets))),
        sorted(tasks.values(), key=lambda task: -task.cost),
        trials,
        is_timed,
    )


def _entries_of(files: RecordFiles) -> list[TaskEntry]:
    return [
        TaskEntry(f"workload_{line}", line, 1.0, float(estimate_tir_flops(workload.mod)))
        for line, workload in enumerate(files.workloads)
        if workload is not None
    ]


def _as_python(record: Any, workload: Any) -> str:
    try:
        return str(TuningRecord.from_json(record, workload).trace)
    except Exception as error:  # TVM raises many types
        return f"# This TVM cannot replay the record: {first_line(error)}"
