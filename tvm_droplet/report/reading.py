"""Read a work directory's story without locking or changing it: a run may still be writing."""

import math
import statistics
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from tvm.s_tir.analysis import estimate_tir_flops
from tvm.s_tir.meta_schedule.database import TuningRecord, Workload
from tvm.tirx import PrimFunc

from ..errors import cause
from ..search.history import samples_of
from ..targets.config import TargetConfig
from ..targets.target import describe_target, host_target, same_machine, target_config
from ..workdir.database import SAME_SECS
from ..workdir.kernels import read_kernels
from ..workdir.manifest import Manifest, TaskEntry, read_manifest
from ..workdir.models import read_models
from ..workdir.records import RecordFiles, RecordJson, require_records
from ..workdir.trial_log import Trial, read_trials
from .history import RunHistory, TaskHistory
from .schedules import arguments_of, explained

_UNLOGGED = "unlogged"  # the phase of a record that another tuner wrote
_UNLOGGED_FAILURE = "failed (MetaSchedule keeps the cause in its logs folder)"


def read_history(folder: Path, manifest: Manifest | None = None) -> RunHistory:
    """The story of a manifest's tasks: by default those of the directory's latest run."""
    require_records(folder)
    manifest, files = manifest or read_manifest(folder), RecordFiles(folder)
    logged = [trial for _, trial in read_trials(folder) if trial]
    names = {trial.workload: trial.task for trial in logged if manifest}
    entries = {entry.workload: entry for entry in manifest.tasks} if manifest else {}
    kernels = {line: TaskHistory(entry) for line, entry in entries.items()}
    for line, workload in enumerate(files.workloads):
        if workload is not None and line not in kernels:
            name, flop = names.get(line, f"workload_{line}"), estimate_tir_flops(workload.mod)
            kernels[line] = TaskHistory(TaskEntry(name, line, 1.0, float(flop)))
    lines = entries.keys() if manifest else kernels.keys()
    own = list(_on_their_own_clock(logged, lines))
    for trial in (*own, *(t for t in logged if t.workload in kernels and t.workload not in lines)):
        kernels[trial.workload].log.add(trial)
    stored, best_records = [], {}
    for line, record in files.records():
        samples = samples_of(record[1])
        secs = statistics.fmean(samples) if samples else None
        stored.append((line, secs))
        if secs and secs < kernels[line].best_secs:
            kernels[line].best_secs, best_records[line] = secs, record
    for trial in list(_unlogged(stored, kernels, is_timed=bool(own))):
        kernels[trial.workload].log.add(trial)
    for line, record in best_records.items():
        _explain(kernels[line], record, files.workloads[line])
    for line, figures in read_kernels(folder).items():
        if line in kernels and math.isclose(
            figures.of_record, kernels[line].best_secs, rel_tol=SAME_SECS
        ):
            kernels[line].figures = figures
    tasks = sorted((kernels[line] for line in lines), key=lambda task: -task.cost)
    targets = [manifest.target] if manifest else files.targets
    return RunHistory(
        manifest.workload if manifest else folder.resolve().name,
        ", ".join(dict.fromkeys(map(describe_target, targets))),
        tasks,
        sorted((trial for task in tasks for trial in task.log.entries), key=lambda t: t.time),
        is_timed=bool(own),
        others=[task for line, task in kernels.items() if line not in lines and task.log.entries],
        model=(read_models(folder) or {}).get(manifest.workload) if manifest else None,
        threads_here=manifest.threads if manifest and _is_this_cpu(manifest.target) else None,
    )


def _is_this_cpu(config: TargetConfig) -> bool:
    return same_machine(config, target_config(host_target()))


def _on_their_own_clock(trials: Iterable[Trial], lines: Container[int]) -> Iterator[Trial]:
    """The trials of some workloads, without the time that went to the directory's others."""
    previous = elsewhere = 0.0
    for trial in trials:
        if trial.workload in lines:
            yield (
                replace(trial, time=trial.time - elsewhere, at=trial.instant - elsewhere)
                if elsewhere
                else trial
            )
        else:
            elsewhere += trial.time - previous
        previous = trial.time


def _unlogged(
    stored: list[tuple[int, float | None]], kernels: Mapping[int, TaskHistory], *, is_timed: bool
) -> Iterator[Trial]:
    """A trial for each record that the log lacks, at the time of the logged one before it."""
    logged = {
        line: task.log.entries_for([secs for owner, secs in stored if owner == line])
        for line, task in kernels.items()
    }
    now = 0.0
    for number, (line, secs) in enumerate(stored, start=1):
        if trial := next(logged[line]):
            now = trial.time if secs else now  # one failure looks like another
        else:
            name, error = kernels[line].entry.name, None if secs else _UNLOGGED_FAILURE
            yield Trial(now if is_timed else number, name, line, _UNLOGGED, "", secs, [], error, {})


def _explain(task: TaskHistory, stored: RecordJson, workload: Workload) -> None:
    funcs = [x for x in workload.mod.functions.values() if isinstance(x, PrimFunc)]
    task.arguments = arguments_of(funcs[0]) if funcs else []
    try:
        record = TuningRecord.from_json(stored, workload)
        task.explained = explained(record)
    except Exception as error:  # TVM raises many types
        task.schedule = f"# This TVM cannot replay the record: {cause(error)}"
        return
    task.schedule = str(record.trace).replace(
        "# from tvm", "from tvm", 1
    )  # so that it runs when pasted
