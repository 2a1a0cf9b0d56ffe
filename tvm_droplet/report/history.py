"""What happened to a run's tasks: their trials, moves and latency over time."""

import math
from dataclasses import dataclass, field

from ..search.batch import DESCENT
from ..workdir.kernels import KernelFigures
from ..workdir.manifest import TaskEntry
from ..workdir.models import ModelRecord
from ..workdir.trial_log import RETIMING, TaskLog, Trial
from .schedules import Argument, Explained


@dataclass
class TaskHistory:
    entry: TaskEntry
    log: TaskLog = field(default_factory=TaskLog)
    best_secs: float = math.inf
    schedule: str = ""  # the best, as Python
    explained: Explained | None = None
    arguments: list[Argument] = field(default_factory=list)
    figures: KernelFigures | None = None  # if a run has ended with this best

    @property
    def measured_secs(self) -> float:
        """Stored times rank the records, on a scale that can be far from the clock's."""
        return (self.figures and self.figures.secs) or self.log.clock_secs or self.best_secs

    @property
    def cost(self) -> float:
        return self.entry.calls * self.measured_secs if self.best_secs < math.inf else 0.0

    def moves(self) -> list[str]:
        """The steps of the descent that gave a new best, in words."""
        words, best = [], math.inf
        for trial in sorted(self.log.entries, key=lambda t: (t.time, t.secs or math.inf)):
            if trial.secs and trial.secs < best:
                # A step inside a model may prove itself only when it is timed again.
                is_step = trial.phase == DESCENT or (trial.phase == RETIMING and ":" in trial.move)
                words += [trial.move] * (is_step and best < math.inf)
                best = trial.secs
        return words


@dataclass(frozen=True)
class RunHistory:
    name: str
    target: str
    tasks: list[TaskHistory]
    trials: list[Trial]  # in order; without a log, `time` is the record's number
    is_timed: bool
    others: list[TaskHistory]  # the directory's kernels that are not among the tasks
    model: ModelRecord | None = None
    #: If the run was for this machine's CPU, its threads.
    threads_here: int | None = None

    @property
    def title(self) -> str:
        """TE calls every kernel "main", so such a one goes by its tensors."""
        if self.name != "main" or len(self.tasks) != 1:
            return self.name
        arguments = self.tasks[0].arguments
        outputs, inputs = (
            [x.name for x in arguments if x.is_written == side] for side in (True, False)
        )
        return ", ".join(outputs) + f" from {', '.join(inputs)}" * bool(inputs) or self.name

    def latency_curve(self) -> dict[float, float]:
        """The latency after each trial, from when every task that gets a schedule has one."""
        calls = {task.entry.workload: task.entry.calls for task in self.tasks}
        scheduled = {trial.workload for trial in self.trials if trial.secs}
        best: dict[int, float] = {}
        curve = {}
        for trial in sorted(self.trials, key=lambda trial: trial.instant):
            cost = calls[trial.workload] * (trial.secs or math.inf)
            if cost < best.get(trial.workload, math.inf):
                best[trial.workload] = cost
            if best and len(best) == len(scheduled):
                curve[trial.instant] = sum(best.values())
        return curve
