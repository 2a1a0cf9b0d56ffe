"""One model of the paper's experiment under both strategies. ``experiment.py`` starts this.

Usage: python -m benchmarks.paper.model_pair MODEL (TRIALS_PER_TASK | paper)
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from heapq import nlargest
from pathlib import Path

import tvm_ffi
from tvm.s_tir import meta_schedule as ms

from benchmarks.common.kept import ROOT, RUNS, TARGET, THREADS, KeptRun
from benchmarks.common.plain_layers import without_templates
from benchmarks.common.retiming import libraries_in_turns
from benchmarks.paper.strategies import strategy_named, with_strategy
from tvm_droplet import AdaptiveRunner, DropletSearch, WarmBuilder
from tvm_droplet.targets.machine import TargetMachine
from tvm_droplet.tuner.export import export
from tvm_droplet.tuner.workload import Task
from tvm_droplet.workdir.database import ranked_records

FOLDER = RUNS / "paper"
THEIRS, OURS = STRATEGIES = "evolutionary", "droplet"
PAPER_BUDGET = "paper"
_PAPER_TRIALS, _PAPER_K, _PAPER_N = 10_000, 300, 100  # for a model; then for each of its tasks
MOST_TASKS = 32  # a round of evolution costs the same whatever its batch, so tasks set the hours


@dataclass(frozen=True)
class _TaskRun(KeptRun):
    """Kept by the task's structure, so that every model with that task finds it."""

    task: Task
    strategy: str
    trials: int
    descent_trials: int = 0  # further ones, where the budget sets them apart

    @property
    def folder(self) -> Path:
        budget = f"{self.trials}+{self.descent_trials}" if self.descent_trials else self.trials
        return FOLDER / "tasks" / f"{self._digest:016x}" / f"{self.strategy},trials={budget}"

    @property
    def _digest(self) -> int:
        return tvm_ffi.structural_hash(self.task.mod) % 2**64

    @property
    def database(self) -> ms.Database:
        return ms.database.JSONDatabase(work_dir=str(self.folder), allow_missing=False)

    def ensure(self, **parts: object) -> None:
        if self.is_done:
            return
        self._begin()
        strategy = (
            DropletSearch(explore_trials=self.trials, descent_trials=self.descent_trials)
            if self.descent_trials
            else strategy_named(self.strategy)
        )
        # With one seed for all, every task would repeat the same lucky or unlucky draws.
        seed = 1 + self._digest % 2**30
        start, trials = time.monotonic(), self.trials + self.descent_trials
        with_strategy([self.task], str(self.folder), strategy, trials, seed=seed, **parts)
        self._end({"wall_secs": time.monotonic() - start, "trials": len(self.database)})


@dataclass(frozen=True)
class ModelPair(KeptRun):
    """Both strategies' libraries of one model, timed in turns."""

    model: str
    budget: str  # the trials for each task, or `PAPER_BUDGET`

    @property
    def folder(self) -> Path:
        return FOLDER / "models" / self.model / f"trials={self.budget}"

    def library(self, strategy: str) -> Path:
        return self.folder / f"{strategy}.so"

    def latency(self, strategy: str) -> float:
        return self.facts[f"{strategy}_latency"]

    def search_secs(self, strategy: str) -> float:
        """Of all its tasks, those that an earlier model has paid for included."""
        return self.facts[f"{strategy}_search_secs"]

    def total(self, strategy: str, counted: str) -> int:
        return int(self.facts[f"{strategy}_{counted}"])

    @property
    def tasks(self) -> int:
        return int(self.facts["tasks"])

    @property
    def searched_share(self) -> float:
        """Of the model's arithmetic. The rest has the default schedule on both sides."""
        return self.facts["searched_share"]

    def ensure(self) -> ModelPair:
        """Run it unless it is done, in a process of its own: a library is never unloaded."""
        if self.is_done:
            return self
        self._begin()
        with (path := self.folder / "output.log").open("w") as log:
            command = [sys.executable, "-m", __name__, self.model, self.budget]
            environment = {**os.environ, "PYTHONPATH": str(ROOT)}
            if subprocess.run(command, env=environment, stdout=log, stderr=log).returncode:
                raise subprocess.SubprocessError(f"{self.model} failed: see {path}")
        return self

    def _run(self) -> None:
        workload = without_templates(self.model)
        tasks = workload.tasks
        if self.budget != PAPER_BUDGET:
            heaviest = {task.name for task in nlargest(MOST_TASKS, tasks, key=_arithmetic)}
            tasks = [task for task in tasks if task.name in heaviest]
        runs = [self._task_run(task, name, len(tasks)) for task in tasks for name in STRATEGIES]
        if due := [run for run in runs if not run.is_done]:
            _tune(due)
        share = sum(map(_arithmetic, tasks)) / sum(map(_arithmetic, workload.tasks))
        facts: dict[str, float] = {"tasks": len(workload.tasks), "searched_share": share}
        for name in STRATEGIES:
            own = [run for run in runs if run.strategy == name]
            winners = _winners(own)
            # Not by `tune()`, which would put our default schedule in place of a slower winner.
            export(workload, winners, TargetMachine(TARGET), self.library(name), {})
            facts[f"{name}_search_secs"] = sum(run.wall_secs for run in own)
            facts[f"{name}_trials"] = sum(run.facts["trials"] for run in own)
            facts[f"{name}_untuned"] = len(tasks) - len(winners)
        latencies = libraries_in_turns({name: self.library(name) for name in STRATEGIES})
        self._end(facts | {f"{name}_latency": secs for name, secs in latencies.items()})

    def _task_run(self, task: Task, strategy: str, tasks: int) -> _TaskRun:
        if self.budget != PAPER_BUDGET:
            return _TaskRun(task, strategy, int(self.budget))
        share = _PAPER_TRIALS // tasks
        if strategy == THEIRS:
            return _TaskRun(task, strategy, share)
        return _TaskRun(task, strategy, min(share, _PAPER_K), _PAPER_N)


def _arithmetic(task: Task) -> float:
    return task.calls * task.flop


def _tune(runs: Sequence[_TaskRun]) -> None:
    """Each strategy has one cost model for all these tasks, as in a whole model's run."""
    models = {
        name: ms.CostModel.create("xgb", num_tuning_cores=THREADS, tree_method="auto")
        for name in STRATEGIES
    }
    with WarmBuilder() as builder, AdaptiveRunner() as runner:
        parts = {"builder": builder, "runner": runner}
        # Or the first task would be charged for the imports, and for starting the workers.
        with tempfile.TemporaryDirectory() as folder:
            small = without_templates("matmul:m=8,k=8,n=8").tasks
            with_strategy(small, folder, OURS, THREADS, **parts)
        for run in runs:
            run.ensure(cost_model=models[run.strategy], **parts)


def _winners(runs: Sequence[_TaskRun]) -> ms.Database:
    winners = ms.database.MemoryDatabase()
    for run in runs:
        for record in ranked_records(run.database, run.task.mod, 1):
            workload = winners.commit_workload(run.task.mod)
            winners.commit_tuning_record(
                ms.database.TuningRecord(
                    record.trace, workload, record.run_secs, record.target, record.args_info
                )
            )
    return winners


if __name__ == "__main__":
    ModelPair(*sys.argv[1:])._run()
