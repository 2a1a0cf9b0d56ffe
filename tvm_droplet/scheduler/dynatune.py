"""The bandit as a MetaSchedule task scheduler."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm.ir.utils import derived_object
from tvm.s_tir.meta_schedule import TuneContext
from tvm.s_tir.meta_schedule.task_scheduler import PyTaskScheduler

from ..errors import InputError, first_line, require_count, require_seconds, suggest
from ..workdir.database import mean_secs
from .arm import Arm
from .bandit import Bandit
from .batch_size import Quota
from .failures import FailureTally
from .selection import RULES

logger = logging.getLogger(__name__)

_MOST_IN_FLIGHT = 2  # one batch is built while another is timed elsewhere


@dataclass
class Steering:
    """What `tune()` adds to a run among stock parts."""

    quota: Quota
    deadline: float
    warm: Callable[[TuneContext, Arm], None]  # replays a task's earlier batches into its arm
    quickest_secs: Callable[[TuneContext], float | None]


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
        self._steering: Steering | None = None
        self._bandit: Bandit | None = None
        self._in_flight: dict[int, float] = {}  # tasks, and when their batches began
        self._latest: int | None = None
        self._runner: Any = None

    def next_task_id(self) -> int:
        bandit = self._bandit or self._begin()
        self._count_latest(bandit)
        for task in [task for task in self._in_flight if self._is_done(task)]:
            self._join(bandit, task)
        while True:
            all_were_tried = all(arm.trials or arm.closed for arm in bandit.arms)
            if self._clock() >= self._deadline or (all_were_tried and self._failures.is_hopeless):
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
        if self._steering:
            self._steering.quota.plan(
                bandit.arms[task],
                uncovered=len(bandit.uncovered()),
                trials_left=self._trials_left,
                secs_left=self._deadline - self._clock(),
                slot_secs=self._slot_secs,
            )
        self._in_flight[task], self._latest = self._clock(), task
        return task

    def _prepare(self, builder: Any, runner: Any, database: Any, trials: int) -> None:
        limit = math.inf if self._time_limit is None else self._time_limit
        self._deadline = self._steering.deadline if self._steering else self._clock() + limit
        self._runner, self._trials_left = runner, trials
        self._bandit, self._in_flight, self._latest = None, {}, None
        if hasattr(runner, "_begin_run"):
            runner._begin_run(database, builder)

    def _begin(self) -> Bandit:
        records, database = self._outer().tasks_, self._outer().database_
        arms = [Arm(float(record.task_weight), float(record.flop)) for record in records]
        for record, arm in zip(records, arms, strict=True):
            if self._steering:
                self._steering.warm(record.ctx, arm)
                arm.quickest_secs = self._steering.quickest_secs(record.ctx)
                arm.slots = math.ceil(arm.secs / self._slot_secs)
            stored = _stored_latency(database, record.ctx)
            if stored < arm.latency:
                arm.record(0.0 if arm.secs else self._slot_secs, 0, stored)
        self._task_failures = [FailureTally() for _ in arms]
        self._failures = FailureTally()
        for arm, tally in zip(arms, self._task_failures, strict=True):
            if arm.is_covered:
                tally.add(None)
        self._bandit = Bandit(
            arms,
            self._rule,
            slot_secs=self._slot_secs,
            patience=self._patience,
            persist=self._steering is not None,
            seed=self._seed,
        )
        return self._bandit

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
        for result in results:
            error = None if result.error_msg is None else str(result.error_msg)
            self._task_failures[task].add(error)
            self._failures.add(error)
        latency = min((mean_secs(r) for r in results if r.error_msg is None), default=math.inf)
        # An empty batch counts as a trial without gain, or such a task would never leave.
        arm.record(self._clock() - start, len(results) or 1, latency)
        if self._steering:
            arm.quickest_secs = self._steering.quickest_secs(self._outer().tasks_[task].ctx)
        arm.closed = self._task_failures[task].is_hopeless or (
            not arm.is_covered and arm.trials >= self._patience
        )

    def _finish(self) -> None:
        tasks, database = self._outer().tasks_, self._outer().database_
        if self._bandit and not self._steering:  # `tune()` has a summary of its own
            # MetaSchedule has joined the batches that were still in flight.
            untuned = [
                str(task.ctx.task_name)
                for i, (task, arm) in enumerate(zip(tasks, self._bandit.arms, strict=True))
                if not arm.is_covered
                and (i not in self._in_flight or _stored_latency(database, task.ctx) == math.inf)
            ]
            if untuned:
                logger.warning("left untuned: %s", ", ".join(untuned))
        self._runner = None


def _stored_latency(database: Any, context: TuneContext) -> float:
    if database is None or not database.has_workload(context.mod):
        return math.inf
    records = database.get_top_k(database.commit_workload(context.mod), 1)
    return mean_secs(records[0]) if records else math.inf


def _has_design_space(context: TuneContext) -> bool:
    """In MetaSchedule's loop, a task without one would abort the run."""
    try:
        if context.generate_design_space():
            return True
        reason = "its rules give no design space"
    except Exception as error:  # TVM's rules raise many types
        reason = first_line(error)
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
        builder: Any,
        runner: Any,
        measure_callbacks: Any,
        database: Any,
        cost_model: Any,
    ) -> None:
        """Run MetaSchedule's loop. Only an override here sees the budget and the runner."""
        self._prepare(builder, runner, database, max_trials_global)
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
            if hasattr(runner, "_end_run"):
                runner._end_run()
        self._finish()
