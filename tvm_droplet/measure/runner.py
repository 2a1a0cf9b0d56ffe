"""A MetaSchedule runner that times adaptively, against the task's best, and checks winners."""

import contextlib
import functools
import logging
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

import tvm_ffi
from tvm.ir.utils import derived_object
from tvm.s_tir.meta_schedule import MeasureCandidate, TaskScheduler, TuneContext
from tvm.s_tir.meta_schedule.database import Database, TuningRecord
from tvm.s_tir.meta_schedule.runner import PyRunner, RunnerFuture, RunnerInput, RunnerResult

from ..errors import cause, require_count, require_names, require_seconds, writing_to
from ..runtime.cores import thread_count
from ..targets.linker import find_linker
from ..targets.rpc import tracker_from
from ..targets.target import device_kind, reference_target
from ..verify.inputs import Given, fitted
from ..verify.parameters import parameters_of
from ..workdir.database import mean_secs, ranked_records
from . import repacking
from .compiler import Compiler
from .contest import Contest, Outcome
from .errors import BadKernel, MeasureError, OutOfTime, WrongOutput
from .in_model import Setting
from .kernel_host import Kernel, built_kernel
from .local import LocalMeasurer, RunSettings
from .process.workers import WorkerPool
from .remote.fleet import Fleet

logger = logging.getLogger(__name__)

_REFERENCE_TIMEOUT_SECS = 1800.0
_BUILD_TIMEOUT_SECS = 120.0
_QUICKLY_BUILT = '{"kind": "llvm", "opt-level": 1}'


@dataclass
class _TaskState:
    name: str
    contest: Contest[Kernel]
    unprepared: TuneContext | None = None  # until its reference is first needed
    reference: Path | None = None
    unscheduled_secs: float | None = None  # on this machine's CPU
    error: MeasureError | None = None  # why no candidate of this task can be checked
    outcomes: dict[str, Outcome] = field(default_factory=dict)  # of its last batch, by artifact
    warned_wrong: bool = False
    setting: Setting | None = None


class _AdaptiveRunner(PyRunner):
    def __init__(
        self,
        *,
        threads: int | None = None,
        inputs: Given | None = None,
        timeout_sec: float = 10.0,
        memory_limit: int | None = None,
        rpc: object = None,
    ) -> None:
        self._asked_threads = require_count("threads", threads)
        require_names("inputs", inputs, "arrays")
        self.settings = RunSettings(None, dict(inputs or {}))
        self._timeout = require_seconds("timeout_sec", timeout_sec)
        self._memory_limit = require_count("memory_limit", memory_limit)
        self._tracker = tracker_from(rpc)
        self._pool = WorkerPool()
        self._measurer: LocalMeasurer | Fleet | None = None
        self._tasks: dict[tuple[int, str], _TaskState] = {}
        self._task: _TaskState | None = None
        self._silent: TaskScheduler | None = None
        self._database: Database | None = None
        self._cc: str | None = None  # for rebuilding a stored best, as the builder would
        self._finishing = False
        self._warn_once = functools.cache(logger.warning)
        self.setting_of: Callable[[TuneContext], Setting | None] = lambda _: None
        self.busy_secs = 0.0  # that the caller has waited
        self.wrong_records: list[TuningRecord] = []

    def begin_run(
        self, database: Database | None, builder: object = None, silent: TaskScheduler | None = None
    ) -> None:
        """Times are on the scale of a database's records, so forget those of another.

        A `silent` scheduler does not call `begin_task`, so its own state has to tell the task.
        """
        self._silent = silent
        if self._database is None or database is None or not database.same_as(self._database):
            self._tasks, self._task = {}, None
        self._database, self._cc = database, getattr(builder, "cc", None)
        self._finishing = getattr(builder, "finishing", False)

    def begin_task(self, context: TuneContext) -> None:
        """Say which task the next batches belong to."""
        key, cores = _key(context), int(context.target.attrs.get("num-cores", 0)) or None
        if self._measurer and self._threads_for(cores) != self.settings.threads:
            self.close()  # a worker's threads are fixed when it starts
        self._open(cores)
        if key not in self._tasks or isinstance(self._tasks[key].error, OutOfTime):
            self._tasks[key] = _TaskState(str(context.task_name), self._new_contest(), context)
        self._task = self._tasks[key]
        self._task.setting = self._task.setting or self.setting_of(context)

    def end_run(self) -> None:
        """The next run's scheduler may not say what it times."""
        self._task, self._silent = None, None

    def run(self, runner_inputs: list[RunnerInput]) -> list[RunnerFuture]:
        for record in () if self._silent is None else self._silent.tasks_:
            if record.builder_results is not None and record.runner_futures is None:
                self.begin_task(record.ctx)
        return self.run_contest(runner_inputs, thoroughly=False)

    def run_contest(
        self, runner_inputs: list[RunnerInput], *, thoroughly: bool
    ) -> list[RunnerFuture]:
        if not runner_inputs:
            return []
        task = self._task or self._unknown_task()
        with self._working():
            self._prepare(task)
            kernels = [
                built_kernel(
                    job.artifact_path, job.args_info, job.device_type, task.reference, task.setting
                )
                for job in runner_inputs
            ]
            former_best, task.contest.is_thorough = task.contest.best, thoroughly
            timing = None if task.error else self._open().run(task.contest, kernels)

        @functools.cache
        def join() -> list[RunnerResult]:
            with self._working():
                outcomes = timing.result() if timing else [Outcome(error=task.error)] * len(kernels)
                return self._conclude(task, former_best, kernels, outcomes)

        is_done = timing.done if timing else lambda: True
        if is_done():
            join()  # while the artifacts are sure to be there
        return [RunnerFuture(is_done, lambda i=i: join()[i]) for i in range(len(kernels))]

    def retime_best(self, context: TuneContext) -> float | None:
        """The seconds that a task's best takes now."""
        contest = self._prepared(context).contest
        return self._open().perform(contest, Contest.time_best)

    def unscheduled_secs(self, context: TuneContext) -> float | None:
        """Roughly, from one call. `None` unless the task is timed on this machine's CPU."""
        secs = self._prepared(context).unscheduled_secs
        return secs if not self._tracker and device_kind(context.target) == "cpu" else None

    def _prepared(self, context: TuneContext) -> _TaskState:
        self.begin_task(context)
        task = self._task
        assert task is not None
        with self._working():
            self._prepare(task)
        if task.error:
            raise task.error
        return task

    def outcomes_of(self, context: TuneContext) -> dict[str, Outcome]:
        return self._tasks[_key(context)].outcomes

    def servers(self) -> int:
        return self._measurer.live if isinstance(self._measurer, Fleet) else 0

    def close(self) -> None:
        """End the workers, delete their files and forget the tasks. A later batch starts anew."""
        if isinstance(self._measurer, Fleet):
            self._measurer.close()
        self._pool.close()
        self._measurer, self._tasks, self._task = None, {}, None

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        except BaseException:
            self.close()
            raise
        self.busy_secs += time.monotonic() - start

    def _threads_for(self, target_cores: int | None) -> int | None:
        asked = self._asked_threads
        return asked or target_cores if self._tracker else thread_count(asked, target_cores)

    def _open(self, target_cores: int | None = None) -> LocalMeasurer | Fleet:
        if self._measurer is None:
            self.settings.threads = self._threads_for(target_cores)
            self._measurer = (
                Fleet(self._tracker, self._pool, self.settings)
                if self._tracker
                else LocalMeasurer(self._pool, self.settings, self._memory_limit)
            )
        return self._measurer

    def _conclude(
        self,
        task: _TaskState,
        former_best: Kernel | None,
        kernels: list[Kernel],
        outcomes: list[Outcome],
    ) -> list[RunnerResult]:
        if task.reference and task.contest.best not in (None, former_best):
            self._keep_best(task.contest, former_best)
        task.outcomes = {kernel.path: out for kernel, out in zip(kernels, outcomes, strict=True)}
        for error in (outcome.error for outcome in outcomes):
            if isinstance(error, WrongOutput) and not task.warned_wrong:
                task.warned_wrong = True
                logger.warning("a schedule of %s was stored as failed for its %s", task.name, error)
        return [
            RunnerResult(None, str(out.error)) if out.error else RunnerResult(out.secs, None)
            for out in outcomes
        ]

    def _prepare(self, task: _TaskState) -> None:
        context, task.unprepared = task.unprepared, None
        try:
            if context:
                self._make_reference(task, context)
            # An unscheduled kernel may be slow, but a candidate much slower than that has hung.
            self._open().prepare(self._timeout + 2 * (task.unscheduled_secs or 0.0))
            if context:
                self._restore_best(task, context)
        except OutOfTime as error:
            task.error = error
        except MeasureError as error:
            step = "cannot rebuild the stored best"
            step = step if task.reference else "the unscheduled kernel failed"
            task.error = MeasureError(f"{step}: {cause(error)}")

    def _unknown_task(self) -> _TaskState:
        self._warn_once(
            "outputs are not checked, and times compare only within a batch: "
            "outside a task scheduler's loop, call the runner's begin_task(context) first"
        )
        return _TaskState("unknown", self._new_contest())

    def _new_contest(self) -> Contest[Kernel]:
        return Contest(cast(LocalMeasurer, self._open()))  # a fleet gives each job its stopwatch

    def _keep_best(self, contest: Contest[Kernel], former_best: Kernel | None) -> None:
        """Copy the new best, since MetaSchedule deletes artifacts after the batch."""
        assert contest.best is not None
        artifact, folder = Path(contest.best.path), self._pool.new_folder()
        for file in filter(Path.exists, (artifact, artifact.with_name(repacking.FILE_NAME))):
            with writing_to(folder):
                shutil.copy(file, folder)
        contest.best = replace(contest.best, path=str(folder / artifact.name))
        if former_best:
            shutil.rmtree(Path(former_best.path).parent, ignore_errors=True)

    def _make_reference(self, task: _TaskState, context: TuneContext) -> None:
        (func,), given = context.mod.functions.values(), self.settings.given
        for position, parameter in enumerate(parameters_of(func)):
            if (array := given.get(parameter.name, given.get(position))) is not None:
                fitted(parameter, array)
        path = self._pool.new_folder() / "reference.pickle"
        # Nobody asks how fast a model's task is unscheduled, and LLVM would unroll it for a second.
        target = _QUICKLY_BUILT if task.setting else str(reference_target(context.target))
        task.unscheduled_secs = self._open().worker.call(
            *("make_reference", context.mod, target, given, path),
            timeout=_REFERENCE_TIMEOUT_SECS,
            deadline=self.settings.deadline,
        )
        task.reference = path

    def _restore_best(self, task: _TaskState, context: TuneContext) -> None:
        """Rebuild the fastest stored record that is correct, to time candidates against it."""
        for record in ranked_records(self._database, context.mod):
            try:
                candidate = record.as_measure_candidate()
            except (RuntimeError, ValueError):
                continue  # a stale trace, which no longer fits the workload
            kernel, secs = self._rebuild(candidate, context, task), mean_secs(record)
            try:
                restore = functools.partial(Contest.restore, kernel=kernel, stored_secs=secs)
                return self._open().perform(task.contest, restore)
            except BadKernel as error:
                self.wrong_records.append(record)
                logger.warning("the best stored schedule of %s is unusable: %s", task.name, error)

    def _rebuild(
        self, candidate: MeasureCandidate, context: TuneContext, task: _TaskState
    ) -> Kernel:
        worker = self._pool.worker(Compiler)
        linker, deadline = find_linker(self._cc, context.target), self.settings.deadline
        job = (
            candidate.sch.mod,
            str(context.target),
            self._pool.new_folder(),
            linker,
            self._finishing,
        )
        try:
            path = worker.call("build", *job, timeout=_BUILD_TIMEOUT_SECS, deadline=deadline)
        finally:
            worker.stop()
        return built_kernel(
            path, candidate.args_info, device_kind(context.target), task.reference, task.setting
        )


def _key(context: TuneContext) -> tuple[int, str]:
    return tvm_ffi.structural_hash(context.mod), str(context.target)


class AdaptiveRunner(derived_object(_AdaptiveRunner)):  # type: ignore[misc]
    """Time candidates for as long as the decision needs.

    A clear loser is timed once. A contender is timed in turns with the task's best; it becomes
    the new best if fresh samples confirm it and its output matches the unscheduled kernel's.
    Use it as a context manager, or call ``close()``.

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

    def __enter__(self) -> "AdaptiveRunner":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
