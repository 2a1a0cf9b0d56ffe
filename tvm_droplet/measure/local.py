"""Time kernels on this machine, in a worker process."""

import contextlib
import functools
import logging
import math
import signal
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from ..targets.host import thread_environment
from ..verify.inputs import Given
from ..workdir.trial_log import GIVEN_UP
from .contest import Contest, Outcome, T
from .crowding import CrowdingWatch
from .errors import BadKernel, MeasureError, OutOfTime, WorkerError, WrongOutput
from .kernel_host import Kernel, KernelHost
from .process.workers import Worker, WorkerPool

logger = logging.getLogger(__name__)


@dataclass
class RunSettings:
    """What a runner's stopwatches share. The runner keeps the two limits up to date."""

    threads: int | None
    given: Given
    timeout: float = 0.0  # for one call
    deadline: float = math.inf


class WorkerStopwatch:
    """The tuner's end of a `KernelHost`."""

    def __init__(self, worker: Worker, settings: RunSettings) -> None:
        self.worker, self.settings = worker, settings
        self._warn_once = functools.cache(logger.warning)

    def probe(self, kernel: Kernel, limit_secs: float = math.inf) -> float:
        # In CPU time, so that a pause of the whole process condemns no kernel.
        return self._call("probe", kernel, limit_secs * (self.settings.threads or 1))

    def sample(self, kernel: Kernel) -> float:
        return self._call("sample", kernel)

    def check(self, kernel: Kernel) -> None:
        if kernel.reference is None:
            return
        compared, fault = self._call("check", kernel)
        if fault:
            raise WrongOutput(f"wrong output: {fault}")
        if not compared:
            self._warn_once('outputs with repacked weights are not checked without builder="warm"')

    def _call(self, method: str, kernel: Kernel, *extra: object) -> Any:
        if time.monotonic() > self.settings.deadline:
            raise OutOfTime
        given = {} if kernel.reference else self.settings.given  # a reference holds them already
        try:
            return self._send(method, kernel, given, *extra)
        except WorkerError as error:
            self._recover(kernel)
            if error.killed_by == signal.SIGPROF:
                raise MeasureError(GIVEN_UP) from None
            # A full disk, a timeout or the out-of-memory killer may not be the kernel's fault.
            is_own = error.killed_by in (signal.SIGSEGV, signal.SIGILL)
            raise (BadKernel if is_own else MeasureError)(f"run failed: {error}") from None

    def _send(self, method: str, *arguments: object, grace_secs: float = 0.0) -> Any:
        timeout, deadline = self.settings.timeout, self.settings.deadline + grace_secs
        return self.worker.call(method, *arguments, timeout=timeout, deadline=deadline)

    def _recover(self, kernel: Kernel) -> None:
        if kernel.device != "cpu":  # after a fault, a GPU refuses the process everything
            self.worker.stop()


class LocalMeasurer(WorkerStopwatch):
    def __init__(self, pool: WorkerPool, settings: RunSettings, memory_limit: int | None) -> None:
        self._threads, self._crowding = settings.threads or 1, CrowdingWatch()
        environment = thread_environment(self._threads)
        super().__init__(pool.worker(KernelHost, memory_limit, environment), settings)

    def prepare(self, timeout: float) -> None:
        self.settings.timeout = timeout

    def run(self, contest: Contest[Kernel], kernels: Sequence[Kernel]) -> Future[list[Outcome]]:
        """It has ended on return, since nothing may be built while these cores are timed."""
        future: Future[list[Outcome]] = Future()
        watch = self._crowding.watching(self._threads, self.worker.cpu_secs)
        with watch if kernels[0].device == "cpu" else contextlib.nullcontext():
            future.set_result(contest.run(kernels))
        try:
            self.worker.call("keep_only", contest.best, timeout=self.settings.timeout)
        except WorkerError:
            self.worker.stop()
        self.worker.recycle_if_grown()
        return future

    def perform(self, contest: Contest[Kernel], action: Callable[[Contest[Kernel]], T]) -> T:
        return action(contest)
