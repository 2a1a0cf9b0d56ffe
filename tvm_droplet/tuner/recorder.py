"""Store each batch in the work directory: the records, and how they came about."""

import math
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ..measure.builder import WarmBuilder
from ..measure.contest import MIN_ROUNDS, Outcome
from ..measure.errors import NotMeasured
from ..measure.runner import AdaptiveRunner
from ..search.batch import Batch
from ..search.core.batch import as_candidate
from ..targets.target import device_kind
from ..workdir.database import mean_secs
from ..workdir.directory import WorkDirectory
from ..workdir.trial_log import RETIMING, Trial
from .workload import Task

_FAILED_SECS = 1e10  # MetaSchedule's mark
_MOST_READINGS = 32  # in the log, of a kernel that a model calls many times
_STAGES = ("search", "build", "measure")
#: A candidate, its build, its run, and the phase and the move that it came from.
_Row = tuple[ms.MeasureCandidate, ms.builder.BuilderResult, ms.runner.RunnerResult, tuple[str, str]]


class Challenger(NamedTuple):
    """A schedule that is timed outside the search."""

    candidate: ms.MeasureCandidate
    why: str = ""
    is_logged: bool = False  # even if it loses


class Timed(NamedTuple):
    """A schedule that has been timed inside its model."""

    task: Task
    schedule: Schedule
    phase: str
    move: str
    secs: float | None = None  # on the scale of the task's records
    raw_secs: Sequence[float] = ()
    error: str | None = None


@derived_object
class Recorder(ms.measure_callback.PyMeasureCallback):
    """Takes the place of MetaSchedule's three callbacks. Tasks go by their workload's line."""

    def __init__(
        self,
        directory: WorkDirectory,
        builder: WarmBuilder,
        runner: AdaptiveRunner,
        start: float,
        on_trials: Callable[[list[Trial]], None],
    ) -> None:
        self.directory, self._builder, self._runner = directory, builder, runner
        self._on_trials = on_trials
        self._origin = start - max((trial.time for trial in directory.trials), default=0.0)
        self.in_flight: dict[int, Batch] = {}
        # Each task's seconds by stage, since its last batch was stored.
        self._spent: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._building: int | None = None

    def note_batch(self, line: int, batch: Batch, search_secs: float) -> None:
        if self._building is not None:
            self._charge(self._building, "build", self._builder)
        self.in_flight[line], self._building = batch, line
        self._spent[line]["search"] += search_secs

    def apply(
        self,
        task_scheduler: ms.TaskScheduler,
        task_id: int,
        candidates: Sequence[ms.MeasureCandidate],
        built: Sequence[ms.builder.BuilderResult],
        results: Sequence[ms.runner.RunnerResult],
    ) -> None:
        context = task_scheduler.tasks_[task_id].ctx
        batch = self.in_flight.pop(self.directory.line_of(context.mod))
        origins = [(proposal.phase, proposal.move) for proposal in batch.proposals]
        rows = zip(candidates, built, results, origins, strict=True)
        if trials := self._store(context, list(rows)):
            self._on_trials(trials)

    def retime(
        self,
        context: ms.TuneContext,
        challengers: Sequence[Challenger],
        below: float = math.inf,
        *,
        thoroughly: bool = False,
    ) -> list[float | None]:
        """Time schedules outside the search, and store them: all, or the best one `below` a time.

        If it is to be done `thoroughly`, a time that rests on too few rounds is not returned.
        """
        candidates = [challenger.candidate for challenger in challengers]
        self._runner.begin_task(context)
        built = self._builder.build(
            [ms.builder.BuilderInput(c.sch.mod, context.target) for c in candidates]
        )
        device = device_kind(context.target)
        jobs = {
            i: ms.runner.RunnerInput(artifact.artifact_path, device, candidates[i].args_info)
            for i, artifact in enumerate(built)
            if artifact.error_msg is None
        }
        futures = zip(
            jobs, self._runner.run_contest(list(jobs.values()), thoroughly=thoroughly), strict=True
        )
        results = {i: r for i, future in futures if (r := future.result()).error_msg is None}
        if below < math.inf:  # one new best is enough
            below = min(
                [below, *(math.nextafter(mean_secs(r), math.inf) for r in results.values())]
            )
        if kept := [
            i for i, r in results.items() if challengers[i].is_logged or mean_secs(r) < below
        ]:
            rows = [
                (candidates[i], built[i], results[i], (RETIMING, challengers[i].why)) for i in kept
            ]
            self._store(context, rows, below)
        least = MIN_ROUNDS if thoroughly else 1
        timed = {i: mean_secs(r) for i, r in results.items() if len(r.run_secs) >= least}
        return [timed.get(i) for i in range(len(candidates))]

    def store_timed(
        self, rows: Sequence[Timed], target: Target, spent: Mapping[str, float]
    ) -> None:
        """`spent` has their seconds together, by stage."""
        shares = {stage: round(spent.get(stage, 0) / max(len(rows), 1), 5) for stage in _STAGES}
        records, trials, now = [], [], self._now()
        for task, schedule, phase, move, secs, raw, error in rows:
            line = self.directory.line_of(task.mod)
            workload = self.directory.database.commit_workload(task.mod)
            stored, arguments = [secs or _FAILED_SECS], as_candidate(schedule).args_info
            records.append(
                ms.database.TuningRecord(schedule.trace, workload, stored, target, arguments)
            )
            readings = list(raw[:: len(raw) // _MOST_READINGS + 1])
            trials.append(Trial(now, task.name, line, phase, move, secs, readings, error, shares))
        self.directory.store(records, trials)
        if counted := [trial for trial in trials if trial.phase != RETIMING]:
            self._on_trials(counted)

    def _now(self) -> float:
        return round(time.monotonic() - self._origin, 3)

    def _store(
        self, context: ms.TuneContext, rows: list[_Row], below: float = math.inf
    ) -> list[Trial]:
        line, outcomes = self.directory.line_of(context.mod), self._runner.outcomes_of(context)
        spent, now = self._spent_each(line, len(rows)), self._now()
        workload = self.directory.database.commit_workload(context.mod)
        records, trials = [], []
        for candidate, artifact, result, (phase, move) in rows:
            if artifact.artifact_path:
                shutil.rmtree(Path(artifact.artifact_path).parent, ignore_errors=True)
            outcome = outcomes.get(artifact.artifact_path, Outcome())
            if artifact.same_as(self._builder.cut_off) or isinstance(outcome.error, NotMeasured):
                continue  # it stays untried, and so can be measured when the run is resumed
            error = None if result.error_msg is None else str(result.error_msg)
            secs, mean = ([_FAILED_SECS], None) if error else (result.run_secs, mean_secs(result))
            trace, arguments, name = (
                candidate.sch.trace,
                candidate.args_info,
                str(context.task_name),
            )
            if mean is None or mean < below:
                records.append(
                    ms.database.TuningRecord(trace, workload, secs, context.target, arguments)
                )
            at = outcome.at and round(outcome.at - self._origin, 3)
            trials.append(
                Trial(now, name, line, phase, move, mean, outcome.raw_secs, error, spent, at)
            )
        self.directory.store(records, trials)
        return trials

    def _spent_each(self, line: int, trials: int) -> dict[str, float]:
        """Each trial's part of the batch's seconds, by stage."""
        # While a fleet times this batch, the builder may already have worked for another.
        builds_for = self._building if self._building in self.in_flight else None
        self._charge(line if builds_for is None else builds_for, "build", self._builder)
        self._charge(line, "measure", self._runner)
        spent = self._spent.pop(line)
        return {stage: round(spent[stage] / max(trials, 1), 5) for stage in _STAGES}

    def _charge(self, line: int, stage: str, part: WarmBuilder | AdaptiveRunner) -> None:
        self._spent[line][stage] += part.busy_secs
        part.busy_secs = 0.0
