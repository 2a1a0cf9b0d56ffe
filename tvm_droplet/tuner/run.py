"""Join the strategy, the scheduler, the builder and the runner in MetaSchedule's loop."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from tvm.s_tir import meta_schedule as ms

from ..errors import TuningError, first_line
from ..measure.builder import WarmBuilder
from ..measure.contest import KernelError
from ..measure.runner import AdaptiveRunner
from ..measure.stopwatch import TOO_SLOW
from ..report.progress import Progress
from ..scheduler.arm import Arm
from ..scheduler.batch_size import Quota
from ..scheduler.dynatune import DynaTune, Steering
from ..scheduler.failures import ALIKE_LIMIT
from ..search.batch import DESCENT, Batch
from ..search.strategy import DropletSearch
from ..targets.host import usable_cores
from ..targets.machine import Destination
from ..targets.target import lowering
from ..workdir.database import mean_secs
from ..workdir.directory import WorkDirectory
from ..workdir.manifest import TaskEntry
from ..workdir.trial_log import RETIMING, Trial
from .budget import Budget
from .contexts import make_context, tvm_log_in
from .playoff import Playoff
from .recorder import Recorder
from .result import Interrupted, Result, Standing
from .workload import Job, Task

logger = logging.getLogger(__name__)

_UNLIMITED = 1 << 30
_GRACE_SECS = 2.0  # for the batch that is in flight at the time limit
_FINAL_SECS = 1.5  # kept back from a lone task's time for its play-off
_VERIFY_SECS = 0.05  # and for timing each kernel's winner again
# A schedule that takes longer has a near twin that does not.
_BUILD_TIMEOUT_SECS = {"llvm": 5.0, "cuda": 40.0}


class Run:
    """
    Parameters
    ----------
    refining
        Whether to skip exploration, and first review the records that another tuner wrote.
    make_strategy
        Called with K. The benchmarks pass variants.
    """

    def __init__(
        self,
        job: Job,
        destination: Destination,
        directory: WorkDirectory,
        budget: Budget,
        *,
        seed: int,
        progress: Progress,
        refining: bool = False,
        make_strategy: Callable[..., Any] = DropletSearch,
    ) -> None:
        self._job, self._directory, self._budget = job, directory, budget
        self._destination, self._target = destination, destination.target
        self._seed, self._progress = seed, progress
        self._refining, self._make_strategy = refining, make_strategy
        timeout = _BUILD_TIMEOUT_SECS[self._target.kind.name]
        self._builder = WarmBuilder(timeout_sec=timeout, cc=destination.cc)
        self._runner = AdaptiveRunner(
            threads=self._target.attrs.get("num-cores"), inputs=job.inputs, rpc=destination.tracker
        )
        self._recorder = Recorder(directory, self._builder, self._runner, budget.start, self._show)
        self._quota = Quota(usable_cores(), self._runner._servers)
        self._first_trial = len(directory.trials)
        self._rejected = 0
        self._search_start = 0.0
        # By the workload's line: functions that are equal are tuned as one.
        self._tasks: dict[int, Task] = {}
        for task in job.tasks:
            if not task.skipped:
                twin = self._tasks.setdefault(directory.line_of(task.mod), replace(task, calls=0))
                self._tasks[directory.line_of(task.mod)] = replace(
                    twin, calls=twin.calls + task.calls
                )
        self._standings = {line: Standing() for line in self._tasks}
        for trial in directory.trials:
            if trial.workload in self._standings:
                self._standings[trial.workload].note(trial)
        self._read_best_times()
        for standing in self._standings.values():
            standing.earlier_secs = standing.stored_secs

    def finish(self) -> Result:
        entries = [TaskEntry(t.name, line, t.calls, t.flop) for line, t in self._tasks.items()]
        self._directory.describe(self._job.name, self._target, entries)
        self._announce()
        try:
            with (
                self._builder,
                self._runner,
                tvm_log_in(self._directory.path),
                self._target,
                lowering(self._target),
            ):
                contexts = self._contexts()
                self._runner._begin_run(self._directory.database, self._builder)
                if self._budget.trials != 0 and contexts:
                    with self._progress.bar(self._budget.deadline, self._budget.trials):
                        self._search(contexts)
                self._verify(contexts)
        except KeyboardInterrupt:
            raise Interrupted(self._result(interrupted=True)) from None
        result = self._result(interrupted=False)
        self._require_a_result()
        return result

    def _announce(self) -> None:
        for task in self._job.tasks:
            if task.skipped:
                logger.warning("%s is left untuned: %s", task.name, task.skipped)
        if records := len(self._directory.database):
            logger.info(
                "resuming in %s: %d records, with schedules for %d of %d task(s)",
                *(self._directory.path, records, len(self._tuned()), len(self._tasks)),
            )

    def _contexts(self) -> dict[int, ms.TuneContext]:
        # A resumed run must not draw the starts again that the first one has measured.
        rng = np.random.default_rng([self._seed, self._first_trial])
        descending = {trial.workload for trial in self._directory.trials if trial.phase == DESCENT}
        contexts = {}
        for line, task in self._tasks.items():
            k = self._budget.explore_trials(
                len(self._tasks), usable_cores(), self._quota.full_batch
            )
            strategy = self._make_strategy(
                explore_trials=0 if self._refining or line in descending else k
            )
            strategy._link.batch_size = self._batch_size
            strategy._link.on_batch = partial(self._note_batch, line)
            contexts[line] = make_context(
                task, self._target, strategy, int(rng.integers(1, 2**31 - 1))
            )
        return contexts

    def _search(self, contexts: dict[int, ms.TuneContext]) -> None:
        budget = self._budget
        self._builder._deadline = self._runner._deadline = budget.deadline + _GRACE_SECS
        playoff = Playoff(self._directory, self._builder, self._runner, self._recorder)
        for context in contexts.values() if self._refining else ():
            # With many tasks, most of the time must be left for the descent.
            is_early = time.monotonic() < budget.start + budget.secs / 3
            if is_early and not self._directory.trials_of(context.mod):
                playoff.review(context)
        has_final = len(contexts) == 1
        verifying = 0 if self._job.network else _VERIFY_SECS * len(contexts)
        deadline = budget.deadline - min(has_final * _FINAL_SECS + verifying, budget.secs / 10)
        calls, trials = [task.calls for task in self._tasks.values()], budget.trials or _UNLIMITED
        self._scheduler(deadline).tune(
            *(list(contexts.values()), calls, trials, trials, self._quota.full_batch),
            *(self._builder, self._runner, [self._recorder], self._directory.database, None),
        )
        for line in self._tuned() if has_final else ():
            self._standings[line].descent_gain = playoff.final(contexts[line])

    def _scheduler(self, deadline: float) -> ms.TaskScheduler:
        scheduler = DynaTune(seed=self._seed)
        scheduler._steering = Steering(self._quota, deadline, self._warm, self._quickest_secs)
        return scheduler

    def _verify(self, contexts: dict[int, ms.TuneContext]) -> None:
        """Check and re-time the winners. A model is checked whole, when it is exported."""
        self._runner._deadline = math.inf
        # A task that had no turn would need its reference computed, beyond the time limit.
        active = {trial.workload for trial in self._new_trials()}
        for line in () if self._job.network else self._tuned():
            if line in active or self._budget.trials == 0:
                self._runner.begin_task(contexts[line])
                standing = self._standings[line]
                try:
                    standing.retimed_secs, standing.unscheduled_secs = self._runner._retime_best()
                except KernelError as error:
                    raise TuningError(f"cannot verify {self._tasks[line].name}: {error}") from None
        if wrong := self._runner._wrong_records():
            self._directory.withdraw(wrong)

    def _require_a_result(self) -> None:
        trials, tuned = self._new_trials(), self._tuned()
        errors = [trial.error for trial in trials if trial.error and trial.error != TOO_SLOW]
        if errors and len(errors) == len(trials) and (not tuned or len(errors) >= ALIKE_LIMIT):
            raise TuningError(
                f"all {len(trials)} trials failed; the first: {first_line(errors[0])}"
            )
        if self._tasks and not trials and self._budget.trials != 0:
            if time.monotonic() > self._budget.deadline - _FINAL_SECS:
                cause = f"the {self._budget.secs:g} s ran out before the first trial ended"
            elif tuned:
                cause = "the search found no schedule left to try"
            elif self._rejected:
                cause = (
                    f"the postprocessors rejected all {self._rejected} schedules that were drawn"
                )
            else:
                cause = "no task has a design space"
            if not tuned:
                raise TuningError(f"nothing was measured: {cause}")
            logger.warning("nothing new was measured: %s", cause)
        if untuned := [task.name for line, task in self._tasks.items() if line not in tuned]:
            logger.warning("left untuned: %s", ", ".join(untuned))

    def _result(self, *, interrupted: bool) -> Result:
        self._read_best_times()
        return Result(
            *(self._job, self._destination, self._directory, self._standings, self._new_trials()),
            wall_secs=time.monotonic() - self._budget.start,
            interrupted=interrupted,
        )

    def _new_trials(self) -> list[Trial]:
        return [t for t in self._directory.trials[self._first_trial :] if t.phase != RETIMING]

    def _tuned(self) -> dict[int, float]:
        return {line: s.secs for line, s in self._standings.items() if s.secs}

    def _read_best_times(self) -> None:
        for line, task in self._tasks.items():
            best = self._directory.ranked(task.mod, 1)
            self._standings[line].stored_secs = mean_secs(best[0]) if best else None

    def _warm(self, context: ms.TuneContext, arm: Arm) -> None:
        earlier = [t for t in self._directory.trials_of(context.mod) if t.phase != RETIMING]
        for _, batch in groupby(earlier, lambda trial: trial.time):
            trials = list(batch)
            secs = sum(sum(trial.spent.values()) for trial in trials)
            arm.record(secs, len(trials), min(trial.secs or math.inf for trial in trials))

    def _quickest_secs(self, context: ms.TuneContext) -> float | None:
        return self._standings[self._directory.line_of(context.mod)].quickest_secs

    def _batch_size(self) -> int:
        self._search_start = time.monotonic()
        return self._quota.trials

    def _note_batch(self, line: int, batch: Batch) -> None:
        self._rejected += batch.invalid
        self._recorder.note_batch(line, batch, time.monotonic() - self._search_start)

    def _show(self, trials: list[Trial]) -> None:
        for trial in trials:
            self._standings[trial.workload].note(trial)
        if trials and trials[-1].phase != RETIMING:
            tuned = self._tuned()
            latency = sum(self._tasks[line].calls * secs for line, secs in tuned.items())
            self._progress.advance(
                len(trials), trials[-1].phase, latency, len(tuned), len(self._tasks)
            )
