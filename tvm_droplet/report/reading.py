"""Read a work directory's story without locking or changing it: a run may still be writing."""

from __future__ import annotations

import statistics
from collections import defaultdict, deque
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tvm.s_tir.analysis import estimate_tir_flops
from tvm.s_tir.meta_schedule.database import TuningRecord

from ..errors import InputError, first_line
from ..search.history import samples_of
from ..targets.target import describe_target
from ..workdir.manifest import Manifest, TaskEntry, read_manifest
from ..workdir.records import RECORDS, RecordFiles
from ..workdir.trial_log import Trial, read_trials
from .history import RunHistory, TaskHistory

_UNLOGGED = "unlogged"  # the phase of a record that another tuner wrote
_UNLOGGED_FAILURE = "failed (MetaSchedule keeps the cause in its logs folder)"


def read_history(folder: Path, manifest: Manifest | None = None) -> RunHistory:
    """The story of a manifest's tasks: by default those of the directory's latest run."""
    if not (folder / RECORDS).is_file():
        raise InputError(f"{folder} is not a MetaSchedule work directory: it has no {RECORDS}")
    manifest, files = manifest or read_manifest(folder), RecordFiles(folder)
    entries = manifest.tasks if manifest else _entries_of(files)
    tasks = {entry.workload: TaskHistory(entry) for entry in entries}
    logged = list(_on_their_own_clock((trial for _, trial in read_trials(folder) if trial), tasks))
    stored, best_records, others = [], {}, set()
    for line, record in files.records():
        if line not in tasks:
            others.add(line)
            continue
        samples = samples_of(record[1])
        secs = statistics.fmean(samples) if samples else None
        stored.append((line, secs))
        if secs and secs < tasks[line].best_secs:
            tasks[line].best_secs, best_records[line] = secs, record
    trials = sorted([*logged, *_unlogged(stored, logged, tasks)], key=lambda trial: trial.time)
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
        is_timed=bool(logged),
        other_workloads=len(others),
    )


def _on_their_own_clock(trials: Iterable[Trial], lines: Container[int]) -> Iterator[Trial]:
    """The trials of some workloads, without the time that went to the directory's others."""
    previous = elsewhere = 0.0
    for trial in trials:
        if trial.workload in lines:
            yield replace(trial, time=trial.time - elsewhere) if elsewhere else trial
        else:
            elsewhere += trial.time - previous
        previous = trial.time


def _unlogged(
    stored: Iterable[tuple[int, float | None]],
    logged: list[Trial],
    tasks: Mapping[int, TaskHistory],
) -> Iterator[Trial]:
    """A trial for each record that the log lacks, at the time of the logged one before it."""
    times: defaultdict[tuple[int, str], deque[float]] = defaultdict(deque)
    for trial in logged:
        times[trial.workload, _digits(trial.secs)].append(trial.time)
    now = 0.0
    for number, (line, secs) in enumerate(stored, start=1):
        if matches := times.get((line, _digits(secs))):
            time = matches.popleft()
            now = time if secs else now  # one failure looks like another
        else:
            name, error = tasks[line].entry.name, None if secs else _UNLOGGED_FAILURE
            yield Trial(now if logged else number, name, line, _UNLOGGED, "", secs, [], error, {})


def _digits(secs: float | None) -> str:
    return f"{secs or 0:.6e}"


def _entries_of(files: RecordFiles) -> list[TaskEntry]:
    return [
        TaskEntry(f"workload_{line}", line, 1.0, float(estimate_tir_flops(workload.mod)))
        for line, workload in enumerate(files.workloads)
        if workload is not None
    ]


def _as_python(record: Any, workload: Any) -> str:
    try:
        code = str(TuningRecord.from_json(record, workload).trace)
    except Exception as error:  # TVM raises many types
        return f"# This TVM cannot replay the record: {first_line(error)}"
    return code.replace("# from tvm import", "from tvm import", 1)  # so that it runs when pasted
