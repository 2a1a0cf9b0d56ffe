"""Join the strategy, the scheduler, the builder and the runner in MetaSchedule's loop."""

from __future__ import annotations

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ..errors import TuningError, first_line
from ..measure.builder import WarmBuilder
from ..measure.contest import KernelError
from ..measure.runner import AdaptiveRunner
from ..report.progress import Progress
from ..scheduler.arm import Arm
from ..scheduler.dynatune import DynaTune, Steering
from ..scheduler.quota import Quota
from ..search.batch import DESCENT, Batch
from ..search.strategy import DropletSearch, Link
from ..workdir.directory import WorkDirectory
from ..workdir.manifest import TaskEntry
from ..workdir.trial_log import RETIMING, Trial
from .contexts import make_context, tvm_log_in
from .job import Job
from .playoff import mean_secs, play_off
from .recorder import Recorder
from .result import Result, Retimed

logger = logging.getLogger(__name__)

_UNLIMITED = 1 << 30
_GRACE_SECS = 2.0  # for the batch that is in flight at the time limit
_BUILD_TIMEOUT_SECS = 5.0  # a schedule that takes longer has a near twin that does not
_SMALLEST_BATCH = 8
_TRIALS_PER_CORE_SEC = 2.0  # only to size exploration
_EXPLORED_SHARE, _FEWEST_EXPLORED, _MOST_EXPLORED = 0.2, 8, 48
_FOREIGN_LEADERS, _FINALISTS = 6, 4
_FINAL_SECS = 1.0  # kept back from a lone kernel's time for its play-off


@dataclass(frozen=True)
class Budget:
    start: float  # on the monotonic clock
    secs: float = math.inf
    trials: int | None = None

    @property
    def deadline(self) -> float:
        return self.start + self.secs


@dataclass(frozen=True)
class Parts:
    """The benchmarks put other strategies and schedulers into the same loop."""

    strategy: Callable[[int], Any] = field(default=lambda k: DropletSearch(explore_trials=k))
    scheduler: Callable[[int], Any] = field(default=lambda seed: DynaTune(seed=seed))


class Interrupted(KeyboardInterrupt):
    def __init__(self, result: Result) -> None:
        super().__init__()
        self.result = result


class Run:
    def __init__(
        self,
        job: Job,
        target: Target,
        directory: WorkDirectory,
        budget: Budget,
        *,
        seed: int,
        progress: Progress,
        parts: Parts = Parts(),
    ) -> None:
        self._job, self._target, self._directory, self._budget = job, target, directory, budget
        self._seed, self._progress, self._parts = seed, progress, parts
        self._builder = WarmBuilder(timeout_sec=_BUILD_TIMEOUT_SECS)
        self._runner = AdaptiveRunner(threads=target.attrs.get("num-cores"), inputs=job.inputs)
        self._recorder = Recorder(directory, self._builder, self._runner, budget.start, self._show)
        cores = self._builder._size
        self._quota = Quota(max(_SMALLEST_BATCH, 2 * cores), cores)
        self._first_trial = len(directory.trials)
        self._rejected = 0
        self._retimed: dict[str, Retimed] = {}
        self._descent_gains: dict[str, float] = {}
        self._tasks = [task for task in job.tasks if not task.skipped]
        self._lines = {task.name: directory.line_of(task.mod) for task in self._tasks}
        self._before = self._stored_secs()
        self._best = dict(self._before)

    def finish(self, *, refining: bool = False) -> Result:
        entries = [TaskEntry(t.name, self._lines[t.name], t.calls, t.flop) for t in self._tasks]
        self._directory.describe(self._job.name, self._target, entries)
        self._announce()
        try:
            with (
                self._builder,
                self._runner,
                tvm_log_in(self._directory.path / "tvm.log"),
                self._target,
            ):
                contexts = self._contexts(0 if refining else self._explore_trials())
                self._runner._use_database(self._directory.database)
                if self._budget.trials != 0 and contexts:
                    with self._progress.bar(self._budget.deadline, self._budget.trials):
                        self._search(contexts, refining)
                self._verify(contexts)
        except KeyboardInterrupt:
            self._best = self._stored_secs()
            raise Interrupted(self._result(interrupted=True)) from None
        self._require_a_result()
        return self._result(interrupted=False)

    def _announce(self) -> None:
        for task in self._job.tasks:
            if task.skipped:
                logger.warning("%s is left untuned: %s", task.name, task.skipped)
        if records := len(self._directory.database):
            logger.info(
                "resuming in %s: %d records, with schedules for %d of %d task(s)",
                *(self._directory.path, records, len(self._before), len(self._tasks)),
            )

    def _explore_trials(self) -> int:
        affordable = self._budget.secs * self._quota.workers * _TRIALS_PER_CORE_SEC
        each = min(affordable, self._budget.trials or math.inf) / max(len(self._tasks), 1)
        wanted = max(_EXPLORED_SHARE * each, min(_FEWEST_EXPLORED, each / 2), 1)
        batch = self._quota.full_batch if wanted >= self._quota.full_batch else 1
        return round(min(wanted, _MOST_EXPLORED) / batch) * batch

    def _contexts(self, explore_trials: int) -> list[ms.TuneContext]:
        # A resumed run must not draw the starts again that the first one has measured.
        rng = np.random.default_rng([self._seed, self._first_trial])
        contexts = []
        for task in self._tasks:
            strategy = self._parts.strategy(explore_trials)
            mechanisms = strategy._link.mechanisms
            strategy._link = Link(self._batch_size, self._note_batch, mechanisms)
            contexts.append(
                make_context(task, self._target, strategy, int(rng.integers(1, 2**31 - 1)))
            )
        return contexts

    def _search(self, contexts: list[ms.TuneContext], refining: bool) -> None:
        self._builder._deadline = self._runner._deadline = self._budget.deadline + _GRACE_SECS
        if refining:
            for context in contexts:
                self._review_foreign_records(context)
        self._earlier: dict[int, list[Trial]] = defaultdict(list)
        for trial in self._directory.trials:
            self._earlier[trial.workload].append(trial)
        scheduler = self._parts.scheduler(self._seed)
        has_final = len(contexts) == 1
        kept_back = min(_FINAL_SECS, self._budget.secs / 10) * has_final
        scheduler._steering = Steering(self._quota, self._budget.deadline - kept_back, self._warm)
        trials = self._budget.trials or _UNLIMITED
        scheduler.tune(
            *(
                contexts,
                [task.calls for task in self._tasks],
                trials,
                trials,
                self._quota.full_batch,
            ),
            *(self._builder, self._runner, [self._recorder], self._directory.database, None),
        )
        if has_final and self._best:
            self._hold_final(contexts[0])

    def _review_foreign_records(self, context: ms.TuneContext) -> None:
        is_ours = any(t.workload == self._lines[context.task_name] for t in self._directory.trials)
        # With many tasks, most of the time must be left for the descent.
        if not is_ours and time.monotonic() < self._budget.start + self._budget.secs / 3:
            self._play_off(context, self._ranked(context)[1:_FOREIGN_LEADERS])

    def _hold_final(self, context: ms.TuneContext) -> None:
        """The runners-up get a second chance, and the descent's start is timed beside its end."""
        line, ranked = self._lines[context.task_name], self._ranked(context)
        descended = {
            t.secs for t in self._directory.trials if t.workload == line and t.phase == DESCENT
        }
        # A record and its trial have the same mean, as far as the record file keeps digits.
        marks = {f"{secs:.9e}" for secs in descended if secs}
        start = next((r for r in ranked if f"{mean_secs(r.run_secs):.9e}" not in marks), None)
        rivals = [record for record in ranked[1:_FINALISTS] if not record.same_as(start)]
        if start is None or start.same_as(ranked[0]):
            self._play_off(context, rivals)
        elif start_secs := self._play_off(context, [start, *rivals])[0]:
            self._descent_gains[context.task_name] = start_secs / self._best[context.task_name]

    def _play_off(self, context: ms.TuneContext, records: list[Any]) -> list[float | None]:
        best = self._best[context.task_name]
        return play_off(context, best, records, self._builder, self._runner, self._recorder)

    def _ranked(self, context: ms.TuneContext) -> list[Any]:
        database = self._directory.database
        return list(database.get_top_k(database.commit_workload(context.mod), len(database)))

    def _verify(self, contexts: list[ms.TuneContext]) -> None:
        """Check and re-time each kernel's winner. A model is checked whole, when it is exported."""
        self._runner._deadline = math.inf
        for context in () if self._job.network else contexts:
            if context.task_name in self._best:
                self._runner.begin_task(context)
                try:
                    secs, unscheduled_secs = self._runner._retime_best()
                except KernelError as error:
                    raise TuningError(f"cannot verify {context.task_name}: {error}") from None
                gain = self._descent_gains.get(context.task_name)
                self._retimed[context.task_name] = Retimed(secs, unscheduled_secs, gain)
        if wrong := self._runner._wrong_records():
            self._directory.withdraw(wrong)
            self._best = self._stored_secs()

    def _require_a_result(self) -> None:
        trials = self._directory.trials[self._first_trial :]
        if trials and all(trial.error for trial in trials) and not self._best:
            raise TuningError(
                f"all {len(trials)} trials failed; the first: {first_line(trials[0].error or '')}"
            )
        if self._tasks and not self._best and self._budget.trials != 0:
            if self._rejected:
                cause = (
                    f"the postprocessors rejected all {self._rejected} schedules that were drawn"
                )
            elif time.monotonic() > self._budget.deadline:
                cause = f"the {self._budget.secs:g} s ran out before the first trial ended"
            else:
                cause = "no task has a design space"
            raise TuningError(f"nothing was measured: {cause}")
        if untuned := [task.name for task in self._tasks if task.name not in self._best]:
            logger.warning("left untuned: %s", ", ".join(untuned))

    def _result(self, *, interrupted: bool) -> Result:
        return Result(
            *(self._job, self._target, self._directory),
            best_secs=self._best,
            before_secs=self._before,
            retimed=self._retimed,
            first_trial=self._first_trial,
            wall_secs=time.monotonic() - self._budget.start,
            interrupted=interrupted,
        )

    def _stored_secs(self) -> dict[str, float]:
        database, secs = self._directory.database, {}
        for task in self._tasks:
            for record in database.get_top_k(database.commit_workload(task.mod), 1):
                secs[task.name] = mean_secs(record.run_secs)
        return secs

    def _warm(self, context: ms.TuneContext, arm: Arm) -> None:
        for _, batch in groupby(self._earlier[self._lines[context.task_name]], lambda t: t.time):
            trials = list(batch)
            secs = sum(sum(trial.spent.values()) for trial in trials)
            arm.record(secs, len(trials), min(trial.secs or math.inf for trial in trials))

    def _batch_size(self) -> int:
        self._search_start = time.monotonic()
        return self._quota.trials

    def _note_batch(self, batch: Batch) -> None:
        self._rejected += batch.invalid
        self._recorder.note_batch(batch, time.monotonic() - self._search_start)

    def _show(self, trials: list[Trial]) -> None:
        for trial in trials:
            if trial.secs is not None:
                self._best[trial.task] = min(trial.secs, self._best.get(trial.task, math.inf))
        if trials:
            latency = sum(t.calls * self._best[t.name] for t in self._tasks if t.name in self._best)
            count = sum(trial.phase != RETIMING for trial in trials)
            self._progress.advance(
                count, trials[-1].phase, latency, len(self._best), len(self._tasks)
            )
