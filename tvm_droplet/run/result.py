"""What `tune()` and `refine()` return."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ..model.export import export_network
from ..report.summary import Summary, TaskSummary, render
from ..search.batch import DESCENT
from ..target import target_config
from ..workdir.directory import WorkDirectory
from ..workdir.trial_log import RETIMING, Trial
from .job import Job, Task
from .kernel_export import export_tuned_kernels


@dataclass(frozen=True)
class Retimed:
    secs: float | None = None
    unscheduled_secs: float | None = None
    descent_gain: float | None = None


class Result:
    """A finished or interrupted run. ``print`` it for the summary."""

    def __init__(
        self,
        job: Job,
        target: Target,
        directory: WorkDirectory,
        *,
        best_secs: Mapping[str, float],
        before_secs: Mapping[str, float],
        retimed: Mapping[str, Retimed],
        first_trial: int,
        wall_secs: float,
        interrupted: bool,
    ) -> None:
        self._job, self._target = job, target
        self._path, self._database = directory.path.absolute(), directory.database
        by_line = defaultdict(list)
        for trial in directory.trials:
            by_line[trial.workload].append(trial)
        new_trials = [trial for trial in directory.trials[first_trial:] if trial.phase != RETIMING]
        tasks = [
            _summarise(
                task,
                [] if task.skipped else by_line[directory.line_of(task.mod)],
                best_secs.get(task.name),
                before_secs.get(task.name),
                retimed.get(task.name, Retimed()),
            )
            for task in job.tasks
        ]
        self._summary = Summary(
            workload=job.name,
            work_dir=str(directory.path),
            target=target_config(target),
            interrupted=interrupted,
            wall_secs=wall_secs,
            trials=len(new_trials),
            failed_trials=sum(trial.error is not None for trial in new_trials),
            latency_secs=sum(task.calls * task.secs for task in tasks if task.secs) or None,
            tasks=tasks,
        )

    @property
    def database(self) -> ms.Database:
        """The records, as ``compile_tir`` and ``MetaScheduleApplyDatabase`` take them."""
        return self._database

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        inputs: Mapping[str, np.ndarray] | None = None,
        cc: str | None = None,
    ) -> None:
        """Compile the best schedules into one library, and write it if its outputs are right.

        Parameters
        ----------
        path : path
            Where to write it. A file that is there stays if the check fails.
        inputs : mapping, optional
            Arrays to check on, by name. By default those of the run.
        cc : str, optional
            The compiler that links it.
        """
        network = self._job.network
        if network:
            export_network(network, self._database, self._target, path, inputs=inputs, cc=cc)
        else:
            export_tuned_kernels(self._job, self._database, self._target, path, inputs or {}, cc)

    def plot(self) -> Any:
        """Latency against tuning time, with the phases marked, as a matplotlib figure."""
        from ..report.charts import latency_figure
        from ..report.history import read_history

        return latency_figure(read_history(self._path))

    def __repr__(self) -> str:
        return render(self._summary)


def _summarise(
    task: Task, trials: list[Trial], best: float | None, before: float | None, retimed: Retimed
) -> TaskSummary:
    # Times on the stored scale compare with each other; only the re-timed one is today's.
    undescended = [trial.secs for trial in trials if trial.secs and trial.phase != DESCENT]
    start = min(undescended, default=before)
    secs = retimed.secs or best
    return TaskSummary(
        name=task.name,
        calls=task.calls,
        trials=sum(trial.phase != RETIMING for trial in trials),
        tuning_secs=sum(sum(trial.spent.values()) for trial in trials),
        secs=secs,
        gflops=task.flop / secs / 1e9 if secs else None,
        speedup=retimed.unscheduled_secs / secs if secs and retimed.unscheduled_secs else None,
        descent_gain=retimed.descent_gain or (start / best if start and best else None),
        verified=retimed.secs is not None,
    )
