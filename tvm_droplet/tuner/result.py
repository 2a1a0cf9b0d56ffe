"""What `tune()` and `refine()` return."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm.s_tir import meta_schedule as ms

from ..compiler.export_model import export_network
from ..errors import require_names
from ..measure.stopwatch import TOO_SLOW
from ..report.summary import Summary, TaskSummary, render
from ..search.batch import EXPLORATION
from ..targets.machine import Destination
from ..targets.target import target_config
from ..workdir.directory import WorkDirectory
from ..workdir.trial_log import RETIMING, Trial
from .export import export_tuned_kernels
from .workload import Job, Task


@dataclass
class Standing:
    """A task's times. Stored ones compare with each other, and can be far from the clock."""

    stored_secs: float | None = None
    earlier_secs: float | None = None  # stored before this run
    quickest_secs: float | None = None  # of all readings: noise only slows a kernel
    retimed_secs: float | None = None
    unscheduled_secs: float | None = None
    descent_gain: float | None = None  # if it was timed

    @property
    def secs(self) -> float | None:
        """The best guess of what one call of the winner takes."""
        return self.stored_secs and (self.retimed_secs or self.quickest_secs or self.stored_secs)

    def note(self, trial: Trial) -> None:
        if trial.secs:
            self.stored_secs = min(trial.secs, self.stored_secs or math.inf)
            self.quickest_secs = min(
                filter(None, [*trial.raw_secs, self.quickest_secs]), default=None
            )


class Interrupted(KeyboardInterrupt):
    def __init__(self, result: Result) -> None:
        super().__init__()
        self.result = result


class Result:
    """A finished or interrupted run. ``print`` it for the summary."""

    def __init__(
        self,
        job: Job,
        destination: Destination,
        directory: WorkDirectory,
        standings: Mapping[int, Standing],
        new_trials: list[Trial],
        *,
        wall_secs: float,
        interrupted: bool,
    ) -> None:
        self._job, self._destination = job, destination
        self._path, self._database = directory.path.absolute(), directory.database
        self._manifest = directory.manifest  # a later run in the directory replaces the file
        tasks = [
            _summarise(task, [], Standing())
            if task.skipped
            else _summarise(
                task, directory.trials_of(task.mod), standings[directory.line_of(task.mod)]
            )
            for task in job.tasks
        ]
        self._summary = Summary(
            workload=job.name,
            work_dir=str(directory.path),
            target=target_config(destination.target),
            interrupted=interrupted,
            wall_secs=wall_secs,
            trials=len(new_trials),
            failed_trials=sum(trial.error not in (None, TOO_SLOW) for trial in new_trials),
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

        After a remote run, it is checked on one of the servers.

        Parameters
        ----------
        path : path
            Where to write it. A file that is there stays if the check fails.
        inputs : mapping, optional
            Arrays to check on, by name. By default those of the run.
        cc : str, optional
            The compiler that links it. By default that of the run.
        """
        require_names("inputs", inputs, "arrays")
        destination = replace(self._destination, cc=cc or self._destination.cc)
        if network := self._job.network:
            export_network(network, self._database, destination, path, inputs=inputs)
        else:
            export_tuned_kernels(self._job, self._database, destination, path, inputs or {})

    def plot(self) -> Any:
        """Latency against tuning time, with the phases marked, as a matplotlib figure."""
        from ..report.charts import latency_figure
        from ..report.reading import read_history

        return latency_figure(read_history(self._path, self._manifest))

    def __repr__(self) -> str:
        return render(self._summary)


def _summarise(task: Task, trials: list[Trial], standing: Standing) -> TaskSummary:
    explored = [trial.secs for trial in trials if trial.secs and trial.phase == EXPLORATION]
    start, best = min(explored, default=standing.earlier_secs), standing.stored_secs
    secs, unscheduled = standing.secs, standing.unscheduled_secs
    return TaskSummary(
        name=task.name,
        calls=task.calls,
        trials=sum(trial.phase != RETIMING for trial in trials),
        tuning_secs=sum(sum(trial.spent.values()) for trial in trials),
        secs=secs,
        gflops=task.flop / secs / 1e9 if secs else None,
        speedup=unscheduled / secs if secs and unscheduled else None,
        descent_gain=standing.descent_gain or (start / best if start and best else None),
        verified=standing.retimed_secs is not None,
    )
