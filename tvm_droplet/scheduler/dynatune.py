"""The bandit as a MetaSchedule task scheduler."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule import TuneContext
from tvm.s_tir.meta_schedule.task_scheduler import PyTaskScheduler
from tvm.s_tir.meta_schedule.task_scheduler.task_scheduler import TaskRecord

from ..errors import InputError, cause, require_count, require_seconds, suggest
from ..workdir.database import best_secs, mean_secs
from ..workdir.trial_log import TaskLog
from .arm import Arm
from .bandit import Bandit
from .batch_size import BatchSizer
from .selection import RULES

logger = logging.getLogger(__name__)

FAILURE_LIMIT = 24  # trials without a success, after which a task or the whole run is given up
_MOST_IN_FLIGHT = 2  # one batch is built while another is timed elsewhere


@dataclass
class SchedulerHooks:
    """What `tune()` shares with its scheduler, beyond MetaSchedule's interface."""

    sizer: BatchSizer
    deadline: float
    log_of: Callable[[tvm.IRModule], TaskLog]
    persist: bool = True  # go on with the heaviest tasks when none is expected to gain
    flop_of: Callable[[tvm.IRModule], float] | None = None


class _DynaTune(PyTaskScheduler):
    def __init__(
        self,
        *,
        time_limit: float | None = None,
        selection: str = "ucb",
        slot_secs: float = 2.0,
        patience: int = 128,
        seed: int = 0,
    ) -> None:
        if selection not in RULES:
            raise InputError(
                f"unknown selection rule {selection!r}{suggest(str(selection), RULES)}"
            )
        self._time_limit = (
            time_limit if time_limit is None else require_seconds("time_limit", time_limit)
        )
        self._rule = RULES[selection]
        self._slot_secs = require_seconds("slot_secs", slot_secs)
        self._patience = require_count("patience", patience) or 1
        self._seed = seed
        self._clock: Callable[[], float] = time.monotonic
        self.hooks: SchedulerHooks | None = None
        self._bandit: Bandit | None = None
        self._in_flight: dict[int, float] = {}  # tasks, and when their batches began
        self._latest: int | None = None
        self._runner: ms.Runner = None

    def next_task_id(self) -> int:
        bandit = self._bandit or self._begin()
        self._count_latest(bandit)
        for task in [task for task in self._in_flight if self._is_done(task)]:
            self._join(bandit, task)
        while True:
            all_were_tried = all(arm.trials or arm.closed for arm in bandit.arms)
            is_hopeless = self._trials_done >= FAILURE_LIMIT and not self._has_succeeded
            if self._clock() >= self._deadline or (all_were_tried and is_hopeless):
                return -1
            has_room = len(self._in_flight) < _MOST_IN_FLIGHT
            if has_room and (chosen := bandit.choose(self._in_flight)) is not None:
                return self._launch(bandit, chosen)
            if not self._in_flight:
                return -1
            self._join(bandit, next(iter(self._in_flight)))

    def _launch(self, bandit: Bandit, task: int) -> int:
        if hasattr(self._runner, "begin_task"):
            self._runner.begin_task(self._outer().tasks_[task].ctx)
        if self.hooks:
            self.hooks.sizer.plan(
                bandit.arms[task],
                uncovered=len(bandit.uncovered()),
                trials_left=self._trials_left,
                secs_left=self._deadline - self._clock(),
                slot_secs=self._slot_secs,
            )
        self._in_flight[task], self._latest = self._clock(), task
        return task

    def _prepare(self, runner: ms.Runner, trials: int) -> None:
        limit = math.inf if self._time_limit is None else self._time_limit
        self._deadline = self.hooks.deadline if self.hooks else self._clock() + limit
        self._runner, self._trials_left = runner, trials
        self._bandit, self._in_flight, self._latest = None, {}, None
        self._trials_done, self._has_succeeded = 0, False

    def _begin(self) -> Bandit:
        self._bandit = Bandit(
            [self._arm_of(record) for record in self._outer().tasks_],
            self._rule,
            slot_secs=self._slot_secs,
            patience=self._patience,
            persist=self.hooks is not None and self.hooks.persist,
            seed=self._seed,
        )
        return self._bandit

    def _arm_of(self, record: TaskRecord) -> Arm:
        """With what earlier runs have spent and found."""
        flop_of = self.hooks and self.hooks.flop_of
        flop = max(flop_of(record.ctx.mod), 1) if flop_of else float(record.flop)
        arm = Arm(float(record.task_weight), flop)
        log = self.hooks.log_of(record.ctx.mod) if self.hooks else TaskLog()
        for batch in (list(trials) for _, trials in groupby(log.trials, lambda trial: trial.time)):
            secs = TaskLog(batch).tuning_secs
            arm.record(secs, len(batch), min(trial.secs or math.inf for trial in batch))
        arm.clock_secs, arm.slots = log.clock_secs, math.ceil(arm.secs / self._slot_secs)
        stored = best_secs(self._outer().database_, record.ctx.mod)
        if stored and stored < arm.latency:
            arm.record(0.0 if arm.secs else self._slot_secs, 0, stored)
        return arm

    def _count_latest(self, bandit: Bandit) -> None:
        """Only now is it known how many candidates the task had, if any."""
        task, self._latest = self._latest, None
        if task is None:
            return
        record = self._outer().tasks_[task]
        if record.is_terminated:
            bandit.arms[task].closed = True
            del self._in_flight[task]
        else:
            self._trials_left -= len(record.measure_candidates)

    def _is_done(self, task: int) -> bool:
        return all(future.done() for future in self._outer().tasks_[task].runner_futures)

    def _join(self, bandit: Bandit, task: int) -> None:
        """Wait for a batch, and tell the bandit what it cost and brought."""
        arm, start = bandit.arms[task], self._in_flight.pop(task)
        results = self._outer().join_running_task(task)
        latency = min((mean_secs(r) for r in results if r.error_msg is None), default=math.inf)
        # An empty batch counts as a trial without gain, or such a task would never leave.
        arm.record(self._clock() - start, len(results) or 1, latency)
        self._trials_done += len(results)
        self._has_succeeded |= latency < math.inf
        if self.hooks:
            arm.clock_secs = self.hooks.log_of(self._outer().tasks_[task].ctx.mod).clock_secs
        arm.closed = not arm.is_covered and arm.trials >= min(FAILURE_LIMIT, self._patience)

    def _name_the_untuned(self) -> None:
        # MetaSchedule has joined the batches that were still in flight, and stored their records.
        tasks, database = self._outer().tasks_, self._outer().database_
        untuned = [
            str(tasks[i].ctx.task_name)
            for i, arm in enumerate(self._bandit.arms if self._bandit else ())
            if not (arm.is_covered or best_secs(database, tasks[i].ctx.mod))
        ]
        if untuned:
            logger.warning("left untuned: %s", ", ".join(untuned))


def _has_design_space(context: TuneContext) -> bool:
    """In MetaSchedule's loop, a task without one would abort the run."""
    try:
        if context.generate_design_space():
            return True
        reason = "its rules give no design space"
    except Exception as error:  # TVM's rules raise many types
        reason = cause(error)
    logger.warning("%s is left untuned: %s", context.task_name, reason)
    return False


class DynaTune(derived_object(_DynaTune)):  # type: ignore[misc]
    """Give tuning time to the tasks where the model's latency is expected to fall most.

    Every task first gets a valid schedule, the heaviest first. After that, time goes in slots to
    the task that a bandit picks from each task's predicted tuning curve.

    Parameters
    ----------
    time_limit : float, optional
        Seconds after which no batch is started.
    selection : {"ucb", "epsilon-greedy", "softmax"}
        The bandit's rule.
    slot_secs : float
        How long a chosen task keeps its turn. A turn is at least one batch.
    patience : int
        The trials without a gain of 1% after which a task is finished.
    seed : int
        For the posterior's sampler and the random rules.
    """

    def tune(
        self,
        tasks: Sequence[TuneContext],
        task_weights: Sequence[float],
        max_trials_global: int,
        max_trials_per_task: int,
        num_trials_per_iter: int,
        builder: ms.Builder,
        runner: ms.Runner,
        measure_callbacks: Sequence[ms.MeasureCallback],
        database: ms.Database | None,
        cost_model: ms.CostModel | None,
    ) -> None:
        """Run MetaSchedule's loop. Only an override here sees the budget and the runner."""
        self._prepare(runner, max_trials_global)
        if hasattr(runner, "begin_run"):
            runner.begin_run(database, builder)
        kept = [i for i, task in enumerate(tasks) if _has_design_space(task)]
        if not kept:
            return
        # Batches small enough that the budget reaches every task.
        batch_size = max(1, min(num_trials_per_iter, max_trials_global // len(kept)))
        try:
            super().tune(
                *([tasks[i] for i in kept], [task_weights[i] for i in kept]),
                *(max_trials_global, max_trials_per_task, batch_size),
                *(builder, runner, measure_callbacks, database, cost_model),
            )
        finally:
            self._runner = None
            if hasattr(runner, "end_run"):
                runner.end_run()
        if not self.hooks:  # `tune()` has a summary of its own
            self._name_the_untuned()
