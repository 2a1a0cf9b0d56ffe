"""Join the strategy, the scheduler, the builder and the runner in MetaSchedule's loop."""

import logging
import math
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from tvm.s_tir import meta_schedule as ms

from ..errors import TuningError, cause
from ..experience.experience import Experience
from ..layers.catalogue import is_layer
from ..measure.builder import WarmBuilder
from ..measure.errors import MeasureError
from ..measure.runner import AdaptiveRunner
from ..report.progress import Progress
from ..report.summary import TaskTimes, gain_over_untuned, summarise
from ..runtime.cores import usable_cores
from ..scheduler.batch_size import BatchSizer
from ..scheduler.dynatune import FAILURE_LIMIT, DynaTune, SchedulerHooks
from ..search.batch import DESCENT, Batch
from ..search.strategy import DropletSearch, SearchHooks
from ..targets.machine import TargetMachine
from ..targets.target import pass_context, target_config
from ..workdir.database import best_secs
from ..workdir.directory import WorkDirectory
from ..workdir.kernels import KernelFigures
from ..workdir.manifest import TaskEntry
from ..workdir.trial_log import TaskLog, Trial
from . import closing, playoff
from .budget import Budget
from .carry_over import carry_over
from .contexts import make_context, tvm_log_in
from .recorder import Recorder
from .result import Interrupted, Result
from .resuming import as_stored
from .workload import Task, Workload

logger = logging.getLogger(__name__)

_UNLIMITED = 1 << 30
_GRACE_SECS = 2.0  # for the batch that is in flight at the time limit
_FINAL_SECS = 1.5  # kept back from a lone task's time for its play-off
_CLOSING_SECS = 0.4  # for timing each task's best against its default schedule and others
_VERIFY_SECS = 0.05  # and for timing each kernel's winner again
_LONGEST_UNSCHEDULED_SECS = 0.25  # of one call, for a speed-up over it to be timed
# A schedule that takes longer has a near twin that does not.
_BUILD_TIMEOUT_SECS = {"llvm": 5.0, "cuda": 40.0}


@dataclass(eq=False)
class Run:
    workload: Workload
    machine: TargetMachine
    directory: WorkDirectory
    budget: Budget
    seed: int
    progress: Progress
    experience: Experience  # of this machine, to which the run adds
    refining: bool = False  # skip exploration, and first review what another tuner has stored

    def __post_init__(self) -> None:
        directory, target = self.directory, self.machine.target
        timeout, threads = _BUILD_TIMEOUT_SECS[target.kind.name], target.attrs.get("num-cores")
        self._builder = WarmBuilder(timeout_sec=timeout, cc=self.machine.cc)
        # Whoever has another tuner's records refined will go on compiling them with TVM.
        is_foreign = self.refining and len(directory.database) > len(directory.trials)
        self._builder.finishing = not is_foreign
        self._runner = AdaptiveRunner(
            threads=threads, inputs=self.workload.inputs, rpc=self.machine.tracker
        )
        parts = self._builder, self._runner
        self._recorder = Recorder(directory, *parts, self.budget.start, self._note_trials)
        self._sizer = BatchSizer(usable_cores(), self._runner.servers)
        self._trials: list[Trial] = []  # of this run
        self._trials_by_task = Counter[int]()
        self._rejected, self._search_start = 0, 0.0
        self._preparing_secs = time.monotonic() - self.budget.start
        self._kept_back_secs = _FINAL_SECS
        self._times: dict[int, TaskTimes] = {}
        self._contexts: dict[int, ms.TuneContext] = {}
        # A resumed run must not draw the starts again that the first one has measured.
        self._rng = np.random.default_rng([self.seed, len(directory.trials)])
        self._adopt(as_stored(self.workload, directory, target))
        for task in self.workload.tasks:
            if obstacle := task.obstacle:
                logger.warning("%s is left untuned: %s", task.name, obstacle)

    def _adopt(self, workload: Workload) -> None:
        # By the workload's line: functions that are equal are tuned as one.
        self.workload, self._tasks, directory = workload, dict[int, Task](), self.directory
        for task in (task for task in workload.tasks if not task.obstacle):
            twin = self._tasks.get(line := directory.line_of(task.mod))
            self._tasks[line] = replace(twin, calls=twin.calls + task.calls) if twin else task
            if line not in self._times:
                stored = best_secs(directory.database, task.mod)
                self._times[line] = TaskTimes(directory.log_of(task.mod), stored)

    def _describe(self) -> None:
        entries = [TaskEntry(t.name, line, t.calls, t.flop) for line, t in self._tasks.items()]
        self.directory.describe(self.workload.name, self.machine.target, entries)

    def finish(self) -> Result:
        directory, target, budget = self.directory, self.machine.target, self.budget
        tuned, former = len(self._tuned()), directory.manifest
        was_here = tuned > 0 or (former is not None and former.workload == self.workload.name)
        self._describe()
        if records := len(directory.database):
            # With a tolerance, the tasks are not yet known.
            tasks = f", with schedules for {tuned} of {len(self._tasks)} task(s)"
            tasks = "" if self.workload.tolerance else tasks
            logger.info("resuming in %s: %d records%s", directory.path, records, tasks)
        try:
            with self._builder, self._runner, tvm_log_in(directory.path), target:  # noqa: SIM117
                with pass_context(target):
                    has_budget = budget.trials != 0 and time.monotonic() < budget.deadline
                    self._prepare(has_budget=has_budget)
                    self._runner.begin_run(directory.database, self._builder)
                    self._set_deadline(budget.deadline + _GRACE_SECS)
                    # A narrowed model's float kernels are not gone, but only set aside.
                    if (model := self.workload.model) and was_here and not model.exact:
                        carry_over(self._recorder, self._tasks, self._context)
                    if has_budget and self._tasks:
                        with self.progress.bar(budget.deadline, budget.trials):
                            self._search()
                    self._verify()
        except KeyboardInterrupt:
            raise Interrupted(self._result(interrupted=True)) from None
        self._require_a_result()
        return self._result(interrupted=False)

    def _context(self, line: int) -> ms.TuneContext:
        if line not in self._contexts:
            task, sizer = self._tasks[line], self._sizer
            k = self.budget.explore_trials(len(self._tasks), usable_cores(), sizer.full_batch)
            has_descended = any(trial.phase == DESCENT for trial in self._times[line].log.entries)
            k = min(k, sizer.workers) if is_layer(task.func) else k  # it starts well
            strategy = DropletSearch(explore_trials=0 if self.refining or has_descended else k)
            strategy.hooks = SearchHooks(
                *(partial(self._begin_batch, line), partial(self._note_batch, line)),
                *(self._builder.finishing, self.experience),
            )
            seed = int(self._rng.integers(1, 2**31 - 1))
            nest = task.nest if self._builder.finishing else None
            self._contexts[line] = make_context(task, self.machine.target, strategy, seed, nest)
        return self._contexts[line]

    def _prepare(self, *, has_budget: bool) -> None:
        """For what a model's run does before its tasks have contexts."""

    def _search(self) -> None:
        budget, contexts = self.budget, {line: self._context(line) for line in self._tasks}
        for line, context in contexts.items() if self.refining else ():
            # With many tasks, most of the time must be left for the descent.
            is_early = time.monotonic() < budget.start + budget.secs / 3
            if is_early and not self._times[line].log.entries:
                playoff.review(self._recorder, context)
        has_final = len(contexts) == 1
        verifying = 0 if self.workload.model else _VERIFY_SECS * len(contexts)
        deadline = budget.deadline - min(has_final * _FINAL_SECS + verifying, budget.secs / 10)
        deadline -= min(_CLOSING_SECS * len(contexts), budget.secs / 5)
        self._kept_back_secs = max(budget.deadline - deadline, _FINAL_SECS)
        self._builder.is_impatient = not self.refining  # another tuner's winners may be large
        self._spend(deadline, self._tasks)
        self._builder.is_impatient = False
        for line in self._tuned() if has_final and len(self._tasks) == 1 else ():
            playoff.final(self._recorder, contexts[line])

    @property
    def _trials_left(self) -> float:
        return (self.budget.trials or math.inf) - len(self._trials)

    def _trials_left_of(self, line: int) -> float:
        return self.budget.trials_per_task - self._trials_by_task[line]

    def _spend(self, deadline: float, tasks: Mapping[int, Task]) -> None:
        """Run MetaSchedule's loop on some of the tasks, with what is left of the trials."""
        calls, trials = [x.calls for x in tasks.values()], int(min(self._trials_left, _UNLIMITED))
        self._scheduler(deadline).tune(
            *(list(map(self._context, tasks)), calls, trials, trials, self._sizer.full_batch),
            *(self._builder, self._runner, [self._recorder], self.directory.database, None),
        )

    def _scheduler(self, deadline: float) -> ms.TaskScheduler:
        scheduler = DynaTune(seed=self.seed)
        scheduler.hooks = SchedulerHooks(self._sizer, deadline, self.directory.log_of)
        return scheduler

    def _verify(self) -> None:
        """Check and re-time the winners. A model is checked whole, when it is exported."""
        self._set_deadline(math.inf)
        if not self.workload.model and self._trials:  # where all have failed, the default may not
            for line in filter(self._is_due, self._tasks.keys() - set(self._tuned())):
                closing.challenge(self._recorder, self._context(line), self.workload)
        for line in filter(self._is_due, self._tuned()):
            if not self._times_figures:
                closing.challenge(self._recorder, self._context(line), self.workload)
                continue
            try:
                self._close(self._context(line), self._times[line])
            except MeasureError as error:
                raise TuningError(f"cannot verify {self._tasks[line].name}: {error}") from None
        if wrong := self._runner.wrong_records:
            self.directory.withdraw(wrong)
        self._store_figures()

    def _store_figures(self) -> None:
        threads, figures = self.machine.target.attrs.get("num-cores"), {}
        for line, times in self._times.items():
            best = (
                best_secs(self.directory.database, self._tasks[line].mod)
                if times.is_verified
                else None
            )
            if best and times.secs:
                gains = times.gain_over_untuned, times.speedup
                figures[line] = KernelFigures(times.secs, threads and int(threads), *gains, best)
        if figures:
            self.directory.store_kernels(figures)

    def _is_due(self, line: int) -> bool:
        """A task that had no turn would need its reference computed, beyond the time limit."""
        return self.budget.trials == 0 or any(trial.workload == line for trial in self._trials)

    @property
    def _times_figures(self) -> bool:
        """Whether each task's gains are timed alone. Exporting a model is not to wait for that."""
        return not (self.workload.model and self.budget.trials == 0)

    def _close(self, context: ms.TuneContext, times: TaskTimes) -> None:
        is_kernel = self.workload.model is None
        unscheduled = self._runner.unscheduled_secs(context) if is_kernel else None
        is_quick = unscheduled is not None and unscheduled < _LONGEST_UNSCHEDULED_SECS
        if best_secs(self.directory.database, context.mod):
            closing.take_figures(
                self._recorder, context, self.workload, times, with_unscheduled=is_quick
            )
        if is_kernel:
            times.secs = self._runner.retime_best(context)
            times.is_verified = times.secs is not None

    def _require_a_result(self) -> None:
        trials, tuned = self._trials, self._tuned()
        all_failed = trials and all(trial.has_failed for trial in trials)
        if all_failed:
            failure = f"all {len(trials)} trials failed; the first: {cause(str(trials[0].error))}"
            if not tuned or (len(trials) >= FAILURE_LIMIT and not self._has_figures):
                raise TuningError(failure)
            logger.warning("%s", failure)
        if self._tasks and not trials and self.budget.trials != 0:
            logger.warning("nothing%s was measured: %s", " new" * bool(tuned), self._why_no_trial())
        if untuned := len(self._tasks) - len(tuned):  # the summary names them
            logger.warning("%d of %d task(s) are left untuned", untuned, len(self._tasks))

    @property
    def _has_figures(self) -> bool:
        return any(times.is_verified for times in self._times.values())

    def _why_no_trial(self) -> str:
        if time.monotonic() > self.budget.deadline - self._kept_back_secs:
            return (
                f"the {self.budget.secs:g} s ran out before the first trial ended, "
                f"and preparing took {self._preparing_secs:.0f} s"
            )
        if self._tuned():
            return "the search found no schedule left to try"
        for task in self._tasks.values():
            if reason := task.why_no_plan:
                return f"{task.name} has no plan, since {reason}"
        if self._rejected:
            return f"the postprocessors rejected all {self._rejected} schedules drawn"
        return "no task has a design space"

    def _result(self, *, interrupted: bool) -> Result:
        directory, rows = self.directory, []
        for task in self.workload.tasks:
            times = (
                TaskTimes(TaskLog()) if task.obstacle else self._times[directory.line_of(task.mod)]
            )
            stored = best_secs(directory.database, task.mod)
            rows.append(summarise(task.name, task.calls, task.flop, times, stored))
        return Result(
            workload=self.workload.name,
            work_dir=str(directory.path),
            target=target_config(self.machine.target),
            interrupted=interrupted,
            wall_secs=time.monotonic() - self.budget.start,
            trials=len(self._trials),
            failed_trials=sum(trial.has_failed for trial in self._trials),
            latency_secs=sum(row.calls * row.secs for row in rows if row.secs) or None,
            tasks=rows,
            gain_over_untuned=gain_over_untuned(rows),
            **self._of_the_model(),
            accuracy=self.workload.model.accuracy if self.workload.model else None,
            database=directory.database,
            _workload=self.workload,
            _machine=self.machine,
            _folder=directory.path.absolute(),
            _manifest=directory.manifest,
            _progress=self.progress,
        )

    def _of_the_model(self) -> dict[str, Any]:
        return {"model": None, "settled": False}

    def _tuned(self) -> list[int]:
        database = self.directory.database
        return [line for line, task in self._tasks.items() if best_secs(database, task.mod)]

    def _set_deadline(self, deadline: float) -> None:
        self._builder.deadline = self._runner.settings.deadline = deadline

    def _begin_batch(self, line: int) -> int:
        self._search_start = time.monotonic()
        return int(min(self._sizer.trials, self._trials_left_of(line)))

    def _note_batch(self, line: int, batch: Batch) -> None:
        self._rejected += batch.invalid
        self._recorder.note_batch(line, batch, time.monotonic() - self._search_start)

    def _note_trials(self, trials: list[Trial]) -> None:
        self._trials += trials
        self._trials_by_task.update(trial.workload for trial in trials)
        costs = [
            self._tasks[line].calls * secs
            for line, times in self._times.items()
            if line in self._tasks and (secs := times.log.clock_secs or times.earlier_secs)
        ]
        self.progress.advance(
            len(trials), trials[-1].phase, sum(costs), len(costs), len(self._tasks)
        )
