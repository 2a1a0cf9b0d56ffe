"""Tune a model's plain layers in MetaSchedule's loop, with a scheduler and all else equal."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

import tvm
from tvm.s_tir import meta_schedule as ms

from benchmarks.common.kept import RUNS, TARGET, KeptRun
from benchmarks.common.plain_layers import without_templates
from tvm_droplet import DynaTune
from tvm_droplet.experience.experience import Experience
from tvm_droplet.report.progress import Progress
from tvm_droplet.targets.machine import TargetMachine
from tvm_droplet.tuner.budget import Budget
from tvm_droplet.tuner.run import Run
from tvm_droplet.workdir.directory import open_directory
from tvm_droplet.workdir.trial_log import read_trials


@dataclass(frozen=True)
class ModelRun(KeptRun):
    model: str
    scheduler: str = "dynatune"
    secs: float | None = None
    trials_per_task: int | None = None
    seed: int = 1

    @property
    def folder(self) -> Path:
        budget = f"secs={self.secs:g}" if self.secs else f"trials={self.trials_per_task}"
        settings = f"scheduler={self.scheduler},{budget},seed={self.seed}"
        return RUNS / self.model / settings

    def ensure(self, workload: tvm.IRModule | None = None) -> ModelRun:
        """Run it unless it is done. `workload` stands in for a built-in model of that name."""
        if self.is_done:
            return self
        self._begin(resume=not self.secs)  # a budget of trials goes on from where it was cut off
        read = without_templates(workload or self.model)
        start, stored = time.monotonic(), len(list(read_trials(self.folder)))
        trials = self.trials_per_task and self.trials_per_task * len(read.tasks) - stored
        budget = Budget(start, self.secs or math.inf, trials)
        kind = Run if self.scheduler == "dynatune" else partial(_UnderStock, self.scheduler)
        options = {"seed": self.seed, "progress": Progress(True), "experience": Experience()}
        with open_directory(self.folder, TARGET) as directory, _scheduling_time() as spent:
            kind(read, TargetMachine(TARGET), directory, budget, **options).finish()
        facts = {"wall_secs": time.monotonic() - start, "tasks": len(read.tasks)}
        facts |= {"scheduler_secs": spent["next_task_id"] - spent["_join"]}
        self._end(facts)
        return self


class _UnderStock(Run):
    """A stock scheduler gets what ours gives: the runner is told the task, and the time is kept."""

    def __init__(self, scheduler: str, *arguments: object, **options: object) -> None:
        super().__init__(*arguments, **options)
        self._scheduler_name = scheduler

    def _scheduler(self, deadline: float) -> ms.TaskScheduler:
        self._deadline = deadline
        return ms.TaskScheduler.create(self._scheduler_name)

    def _begin_batch(self, line: int) -> int:
        self._runner.begin_task(self._context(line))
        super()._begin_batch(line)
        return self._sizer.full_batch * (time.monotonic() < self._deadline)


@contextmanager
def _scheduling_time() -> Iterator[dict[str, float]]:
    """Joining a batch happens inside the scheduler, and is the strategy's and the database's."""
    inner, spent = DynaTune._cls, {"next_task_id": 0.0, "_join": 0.0}

    def timed(name: str) -> Callable[..., object]:
        method = getattr(inner, name)

        def call(*arguments: object) -> object:
            start = time.perf_counter()
            try:
                return method(*arguments)
            finally:
                spent[name] += time.perf_counter() - start

        return call

    with patch.multiple(inner, **{name: timed(name) for name in spent}):
        yield spent
