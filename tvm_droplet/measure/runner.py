"""A MetaSchedule runner that times adaptively, against the task's best, and checks winners."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import shutil
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import tvm_ffi
from tvm.ir.utils import derived_object
from tvm.s_tir.meta_schedule import TuneContext
from tvm.s_tir.meta_schedule.database import Database, TuningRecord
from tvm.s_tir.meta_schedule.runner import PyRunner, RunnerFuture, RunnerInput, RunnerResult

from ..errors import require_count, require_seconds, writing_to
from ..machine import thread_environment
from ..target import thread_count
from . import repacking
from .bench import Bench, Kernel
from .compiler import Compiler, find_linker
from .contest import Contest, KernelError, Outcome
from .crowding import CrowdingWatch
from .data import Supplied, checked
from .stopwatch import WRONG_OUTPUT, WorkerStopwatch
from .tir_analysis import parameters_of
from .workers import OUT_OF_TIME, WorkerError, Workplace

logger = logging.getLogger(__name__)

_REFERENCE_TIMEOUT_SECS = 1800.0
_BUILD_TIMEOUT_SECS = 120.0
_KERNEL_FAULTS = (
    WRONG_OUTPUT,
    "run failed: crashed with SIGSEGV",
    "run failed: crashed with SIGILL",
)


@dataclass
class TaskState:
    name: str
    contest: Contest[Kernel]
    unprepared: TuneContext | None = None  # until its reference is first needed
    reference: Path | None = None
    unscheduled_secs: float | None = None
    error: str | None = None  # why no candidate of this task can be checked
    wrong_records: list[TuningRecord] = field(default_factory=list)
    warned_wrong: bool = False


class _AdaptiveRunner(PyRunner):
    def __init__(
        self,
        *,
        threads: int | None = None,
        inputs: Supplied | None = None,
        timeout_sec: float = 10.0,
        memory_limit: int | None = None,
    ) -> None:
        self._asked_threads = require_count("threads", threads)
        self._supplied = dict(inputs or {})
        self._timeout = require_seconds("timeout_sec", timeout_sec)
        self._memory_limit = require_count("memory_limit", memory_limit)
        self._workplace = Workplace()
        self._crowding = CrowdingWatch()
        self._stopwatch: WorkerStopwatch | None = None
        self._tasks: dict[tuple[int, str], TaskState] = {}
        self._task: TaskState | None = None
        self._database: Database | None = None
        self._warned_unchecked = False
        self._deadline = math.inf
        self._busy_secs = 0.0
        self._raw_secs: dict[str, list[float]] = {}  # of the last batch, by artifact

    def begin_task(self, context: TuneContext) -> None:
        """Say which task the next batches belong to."""
        key = tvm_ffi.structural_hash(context.mod), str(context.target)
        stopwatch = self._open(context.target.attrs.get("num-cores"))
        if key not in self._tasks or self._tasks[key].error == OUT_OF_TIME:
            self._tasks[key] = TaskState(
                str(context.task_name), Contest(stopwatch), unprepared=context
            )
        self._task = self._tasks[key]

    def run(self, runner_inputs: list[RunnerInput]) -> list[RunnerFuture]:
        with self._working():
            outcomes = self._time(runner_inputs) if runner_inputs else []
        paths = [str(job.artifact_path) for job in runner_inputs]
        self._raw_secs = {path: out.raw_secs for path, out in zip(paths, outcomes, strict=True)}
        return [_finished(outcome) for outcome in outcomes]

    def close(self) -> None:
        """End the worker, delete its files and forget the tasks. A later batch starts anew."""
        self._workplace.close()
        self._stopwatch, self._tasks, self._task = None, {}, None

    def _use_database(self, database: Database | None) -> None:
        """Start a run. Times are on the scale of a database's records, so forget other ones."""
        if self._database is None or database is None or not database.same_as(self._database):
            self._tasks, self._task = {}, None
        self._database = database

    def _end_run(self) -> None:
        """The next run's scheduler may not say what it times."""
        self._task = None

    def _retime_best(self) -> tuple[float | None, float | None]:
        """The seconds that the current task's best takes now, and its unscheduled kernel took."""
        assert self._task is not None
        with self._working():
            self._prepare(self._task, self._open())
        if self._task.error:
            raise KernelError(self._task.error)
        return self._task.contest.time_best(), self._task.unscheduled_secs

    def _wrong_records(self) -> list[TuningRecord]:
        return [record for task in self._tasks.values() for record in task.wrong_records]

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        except BaseException:
            self.close()
            raise
        self._busy_secs += time.monotonic() - start

    def _open(self, target_cores: int | None = None) -> WorkerStopwatch:
        if self._stopwatch is None:
            self._threads = thread_count(self._asked_threads, target_cores and int(target_cores))
            worker = self._workplace.worker(
                Bench,
                memory_limit=self._memory_limit,
                environment=thread_environment(self._threads),
            )
            self._stopwatch = WorkerStopwatch(worker, self._threads, self._timeout, self._supplied)
        self._stopwatch.deadline = self._deadline
        return self._stopwatch

    def _time(self, runner_inputs: list[RunnerInput]) -> list[Outcome]:
        stopwatch = self._open()
        task = self._task or self._unknown_task(stopwatch)
        self._prepare(task, stopwatch)
        if task.error:
            return [Outcome(error=task.error) for _ in runner_inputs]
        kernels = [
            _kernel(job.artifact_path, job.args_info, job.device_type, task)
            for job in runner_inputs
        ]
        former_best = task.contest.best
        with self._crowding.watching(self._threads, stopwatch.worker.cpu_secs):
            outcomes = task.contest.run(kernels)
        if task is self._task and task.contest.best not in (None, former_best):
            self._keep_best(task.contest, former_best)
        stopwatch.keep_only([task.contest.best] if task is self._task and task.contest.best else [])
        for outcome in outcomes:
            _report_if_wrong(task, outcome.error)
        return outcomes

    def _prepare(self, task: TaskState, stopwatch: WorkerStopwatch) -> None:
        context, task.unprepared = task.unprepared, None
        if context is not None:
            self._make_reference(task, context, stopwatch)
        # An unscheduled kernel may be slow, but a candidate much slower than that has hung.
        stopwatch.timeout = self._timeout + 2 * (task.unscheduled_secs or 0.0)
        if context is not None:
            self._restore_best(task, context)

    def _unknown_task(self, stopwatch: WorkerStopwatch) -> TaskState:
        if not self._warned_unchecked:
            self._warned_unchecked = True
            logger.warning(
                "outputs are not checked, and times compare only within a batch: this scheduler "
                'does not tell the runner its task, as task_scheduler="dynatune" does'
            )
        return TaskState("unknown", Contest(stopwatch))

    def _keep_best(self, contest: Contest[Kernel], former_best: Kernel | None) -> None:
        """Copy the new best, since MetaSchedule deletes artifacts after the batch."""
        assert contest.best is not None
        artifact, folder = Path(contest.best.path), self._workplace.new_folder()
        for file in artifact.parent.iterdir():
            if file == artifact or file.name == repacking.FILE_NAME:
                with writing_to(folder):
                    shutil.copy(file, folder)
        contest.best = replace(contest.best, path=str(folder / artifact.name))
        if former_best:
            shutil.rmtree(os.path.dirname(former_best.path), ignore_errors=True)

    def _make_reference(
        self, task: TaskState, context: TuneContext, stopwatch: WorkerStopwatch
    ) -> None:
        (func,) = context.mod.functions.values()
        for position, parameter in enumerate(parameters_of(func)):
            given = self._supplied.get(parameter.name, self._supplied.get(position))
            if given is not None:
                checked(parameter, given)
        path = self._workplace.new_folder() / "reference.pickle"
        try:
            task.unscheduled_secs = stopwatch.worker.call(
                "make_reference",
                *(context.mod, str(context.target), self._supplied, path),
                timeout=_REFERENCE_TIMEOUT_SECS,
                deadline=self._deadline,
            )
            task.reference = path
        except WorkerError as error:
            late = str(error) == OUT_OF_TIME
            task.error = OUT_OF_TIME if late else f"the unscheduled kernel failed: {error}"

    def _restore_best(self, task: TaskState, context: TuneContext) -> None:
        """Rebuild the fastest stored record that is correct, to time candidates against it."""
        if task.error or self._database is None or not self._database.has_workload(context.mod):
            return
        workload = self._database.commit_workload(context.mod)
        for record in self._database.get_top_k(workload, len(self._database)):
            try:
                kernel = self._rebuild(record, context, task)
                task.contest.restore(kernel, statistics.fmean(map(float, record.run_secs)))
                return
            except (WorkerError, KernelError) as error:
                message = str(error)
                # A full disk, a timeout or the out-of-memory killer says nothing of the record.
                if not message.startswith(_KERNEL_FAULTS):
                    is_late = message == OUT_OF_TIME
                    task.error = (
                        message if is_late else f"cannot rebuild the stored best: {message}"
                    )
                    return
                task.wrong_records.append(record)
                logger.warning("the best stored schedule of %s is unusable: %s", task.name, error)

    def _rebuild(self, record: TuningRecord, context: TuneContext, task: TaskState) -> Kernel:
        candidate = record.as_measure_candidate()
        worker = self._workplace.worker(Compiler, memory_limit=None)
        job = candidate.sch.mod, str(context.target), self._workplace.new_folder(), find_linker()
        try:
            path = worker.call("build", *job, timeout=_BUILD_TIMEOUT_SECS, deadline=self._deadline)
        finally:
            worker.stop()
        return _kernel(path, candidate.args_info, context.target.kind.name, task)


def _kernel(path: str, args_info: Any, device: str, task: TaskState) -> Kernel:
    tensors = tuple((str(info.dtype), tuple(map(int, info.shape))) for info in args_info)
    return Kernel(str(path), tensors, "cpu" if device == "llvm" else str(device), task.reference)


def _report_if_wrong(task: TaskState, error: str | None) -> None:
    if error and error.startswith(WRONG_OUTPUT) and not task.warned_wrong:
        task.warned_wrong = True
        logger.warning("a schedule of %s was stored as failed for its %s", task.name, error)


def _finished(outcome: Outcome) -> RunnerFuture:
    result = RunnerResult(None if outcome.error else outcome.secs, outcome.error)
    return RunnerFuture(lambda: True, lambda: result)


class AdaptiveRunner(derived_object(_AdaptiveRunner)):  # type: ignore[misc]
    """Time candidates on this machine for as long as the decision needs.

    A clear loser gets one look. A contender is timed in turns with the task's best; it becomes
    the new best if fresh samples confirm it and its output matches the unscheduled kernel's.
    Both need a scheduler that calls ``begin_task``, such as ``"dynatune"``. Use it as a context
    manager, or call ``close()``.

    Parameters
    ----------
    threads : int, optional
        By default ``TVM_NUM_THREADS``, or else the target's ``num-cores``, or else all cores.
    inputs : mapping, optional
        Arrays to run on, by the parameter's name or position. The rest are drawn at random.
    timeout_sec : float
        How long one call may take, beyond twice the unscheduled kernel's time.
    memory_limit : int, optional
        The bytes that the timing process may take. By default most of the free memory.
    """

    def __enter__(self) -> AdaptiveRunner:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()
