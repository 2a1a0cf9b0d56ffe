"""A MetaSchedule runner that times adaptively, against the task's best, and checks winners."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import os
import shutil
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

from ..errors import require_count, require_names, require_seconds, writing_to
from ..targets.linker import find_linker
from ..targets.rpc import Tracker
from ..targets.target import device_kind, reference_target, thread_count
from ..verify.inputs import Supplied, checked
from ..verify.parameters import parameters_of
from ..workdir.database import mean_secs
from . import repacking
from .compiler import Compiler
from .contest import OUT_OF_TIME, Contest, KernelError, Outcome
from .kernel_host import Kernel
from .measurers import FleetVenue, LocalVenue
from .process.workers import WorkerError, Workplace
from .stopwatch import WRONG_OUTPUT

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
    unscheduled_secs: float | None = None  # on this machine's CPU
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
        rpc: Any = None,
    ) -> None:
        self._asked_threads = require_count("threads", threads)
        require_names("inputs", inputs, "arrays")
        self._supplied = dict(inputs or {})
        self._timeout = require_seconds("timeout_sec", timeout_sec)
        self._memory_limit = require_count("memory_limit", memory_limit)
        self._tracker = Tracker.from_option(rpc)
        self._workplace = Workplace()
        self._venue: LocalVenue | FleetVenue | None = None
        self._tasks: dict[tuple[int, str], TaskState] = {}
        self._task: TaskState | None = None
        self._database: Database | None = None
        self._cc: str | None = None  # for rebuilding a stored best
        self._warned_unchecked = False
        self._deadline = math.inf
        self._busy_secs = 0.0  # that the caller has waited
        self._raw_secs: dict[str, list[float]] = {}  # of the batch last joined, by artifact

    def begin_task(self, context: TuneContext) -> None:
        """Say which task the next batches belong to."""
        key = tvm_ffi.structural_hash(context.mod), str(context.target)
        venue = self._open(context.target.attrs.get("num-cores"))
        if key not in self._tasks or self._tasks[key].error == OUT_OF_TIME:
            name = str(context.task_name)
            self._tasks[key] = TaskState(name, venue.new_contest(), unprepared=context)
        self._task = self._tasks[key]

    def run(self, runner_inputs: list[RunnerInput]) -> list[RunnerFuture]:
        if not runner_inputs:
            return []
        task = self._task or self._unknown_task()
        with self._working():
            self._prepare(task)
            if task.error:
                return [_failed(task.error) for _ in runner_inputs]
            kernels = [
                _kernel(job.artifact_path, job.args_info, job.device_type, task)
                for job in runner_inputs
            ]
            former_best = task.contest.best
            timing = self._open().hold(task.contest, kernels)

        @functools.cache
        def join() -> list[RunnerResult]:
            with self._working():
                return self._conclude(task, former_best, kernels, timing.result())

        if timing.done():
            join()  # while the artifacts are sure to be there
        return [RunnerFuture(timing.done, lambda i=i: join()[i]) for i in range(len(kernels))]

    def close(self) -> None:
        """End the workers, delete their files and forget the tasks. A later batch starts anew."""
        if self._venue:
            self._venue.close()
        self._workplace.close()
        self._venue, self._tasks, self._task = None, {}, None

    def _begin_run(self, database: Database | None, builder: Any = None) -> None:
        """Start a run. Times are on the scale of a database's records, so forget other ones."""
        if self._database is None or database is None or not database.same_as(self._database):
            self._tasks, self._task = {}, None
        self._database, self._cc = database, getattr(builder, "_cc", None)

    def _end_run(self) -> None:
        """The next run's scheduler may not say what it times."""
        self._task = None

    def _retime_best(self) -> tuple[float | None, float | None]:
        """The seconds that the current task's best takes now, and its unscheduled kernel took."""
        task = self._task
        assert task is not None
        with self._working():
            self._prepare(task)
        if task.error:
            raise KernelError(task.error)
        best_secs = self._open().perform(task.contest, Contest.time_best)
        on_this_cpu = not self._tracker and task.contest.best and task.contest.best.device == "cpu"
        return best_secs, task.unscheduled_secs if on_this_cpu else None

    def _servers(self) -> int:
        return self._venue.fleet.live if isinstance(self._venue, FleetVenue) else 0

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

    def _open(self, target_cores: int | None = None) -> LocalVenue | FleetVenue:
        if self._venue is None:
            workplace, supplied, cores = self._workplace, self._supplied, int(target_cores or 0)
            if self._tracker:
                wanted = self._asked_threads or cores or None
                self._venue = FleetVenue(workplace, self._tracker, wanted, supplied)
            else:
                threads = thread_count(self._asked_threads, cores or None)
                self._venue = LocalVenue(workplace, threads, supplied, self._memory_limit)
        return self._venue

    def _conclude(
        self,
        task: TaskState,
        former_best: Kernel | None,
        kernels: list[Kernel],
        outcomes: list[Outcome],
    ) -> list[RunnerResult]:
        if task.reference and task.contest.best not in (None, former_best):
            self._keep_best(task.contest, former_best)
        self._raw_secs = {k.path: out.raw_secs for k, out in zip(kernels, outcomes, strict=True)}
        for outcome in outcomes:
            _report_if_wrong(task, outcome.error)
        return [RunnerResult(None if out.error else out.secs, out.error) for out in outcomes]

    def _prepare(self, task: TaskState) -> None:
        context, task.unprepared = task.unprepared, None
        if context:
            self._make_reference(task, context)
        # An unscheduled kernel may be slow, but a candidate much slower than that has hung.
        self._open().prepare(self._timeout + 2 * (task.unscheduled_secs or 0.0), self._deadline)
        if context and not task.error:
            self._restore_best(task, context)

    def _unknown_task(self) -> TaskState:
        if not self._warned_unchecked:
            self._warned_unchecked = True
            logger.warning(
                "outputs are not checked, and times compare only within a batch: this scheduler "
                'does not tell the runner its task, as task_scheduler="dynatune" does'
            )
        return TaskState("unknown", self._open().new_contest())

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

    def _make_reference(self, task: TaskState, context: TuneContext) -> None:
        (func,) = context.mod.functions.values()
        for position, parameter in enumerate(parameters_of(func)):
            given = self._supplied.get(parameter.name, self._supplied.get(position))
            if given is not None:
                checked(parameter, given)
        path = self._workplace.new_folder() / "reference.pickle"
        try:
            task.unscheduled_secs = self._open().local_worker.call(
                "make_reference",
                *(context.mod, str(reference_target(context.target)), self._supplied, path),
                timeout=_REFERENCE_TIMEOUT_SECS,
                deadline=self._deadline,
            )
            task.reference = path
        except WorkerError as error:
            late = str(error) == OUT_OF_TIME
            task.error = OUT_OF_TIME if late else f"the unscheduled kernel failed: {error}"

    def _restore_best(self, task: TaskState, context: TuneContext) -> None:
        """Rebuild the fastest stored record that is correct, to time candidates against it."""
        if self._database is None or not self._database.has_workload(context.mod):
            return
        workload = self._database.commit_workload(context.mod)
        for record in self._database.get_top_k(workload, len(self._database)):
            try:
                kernel = self._rebuild(record, context, task)
                restore = functools.partial(
                    Contest.restore, kernel=kernel, stored_secs=mean_secs(record)
                )
                self._open().perform(task.contest, restore)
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
        linker = find_linker(self._cc, context.target)
        job = candidate.sch.mod, str(context.target), self._workplace.new_folder(), linker
        try:
            path = worker.call("build", *job, timeout=_BUILD_TIMEOUT_SECS, deadline=self._deadline)
        finally:
            worker.stop()
        return _kernel(path, candidate.args_info, device_kind(context.target), task)


def _kernel(path: str, args_info: Any, device: str, task: TaskState) -> Kernel:
    tensors = tuple((str(info.dtype), tuple(map(int, info.shape))) for info in args_info)
    return Kernel(str(path), tensors, "cpu" if device == "llvm" else str(device), task.reference)


def _report_if_wrong(task: TaskState, error: str | None) -> None:
    if error and error.startswith(WRONG_OUTPUT) and not task.warned_wrong:
        task.warned_wrong = True
        logger.warning("a schedule of %s was stored as failed for its %s", task.name, error)


def _failed(error: str) -> RunnerFuture:
    return RunnerFuture(lambda: True, lambda: RunnerResult(None, error))


class AdaptiveRunner(derived_object(_AdaptiveRunner)):  # type: ignore[misc]
    """Time candidates for as long as the decision needs.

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
    rpc : (host, port, key) or RPCConfig, optional
        Time on all free servers of this RPC tracker, and not on this machine.
    """

    def __enter__(self) -> AdaptiveRunner:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()
