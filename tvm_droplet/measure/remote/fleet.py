"""Hold a session on every free server of a tracker, and hand them jobs."""

import functools
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from ...errors import TuningError
from ...targets import rpc
from ..contest import Contest, Outcome, T
from ..errors import NotMeasured, OutOfTime
from ..kernel_host import Kernel, KernelHost
from ..local import RunSettings
from ..process.workers import WorkerPool
from .dispatcher import Dispatcher, ServerLost, on_any_server
from .stopwatch import RemoteKernelHost, ServerStopwatch

logger = logging.getLogger(__name__)

# A server ends a hung kernel only when the lease runs out. Sessions are renewed at half of it,
# which also frees the libraries that they have loaded.
_LEASE_SECS = 120.0
_REMOTE_PATIENCE = 3  # a remote call may have to upload the task's tensors, and runs a warm-up
_MOST_BATCHES = 8
_SPARE_WAIT_SECS = 3.0  # for a second server, which a renewal takes away for a moment
_PARTING_SECS = 3.0  # a stock server dies if its client leaves in the middle of a call


@dataclass(eq=False)
class _Job:
    call: Callable[[ServerStopwatch], object]
    risky: bool
    future: Future[Any]
    since: float


class Fleet:
    """It takes the place of a `LocalMeasurer`."""

    def __init__(self, tracker: rpc.Tracker, pool: WorkerPool, settings: RunSettings) -> None:
        self._tracker, self._pool, self._settings = tracker, pool, settings
        self.worker = pool.worker(KernelHost)  # computes references
        self._batches = ThreadPoolExecutor(_MOST_BATCHES)
        self._changed = threading.Condition()
        self._jobs: list[_Job] = []
        self._sessions: dict[ServerStopwatch, threading.Thread] = {}
        self._at_risk = 0  # servers that are running a risky job
        self._lease_secs = _LEASE_SECS
        self._last_served = self._last_spare = time.monotonic()
        self._is_deserted = self._is_closed = False
        self._warn_once = functools.cache(logger.warning)
        self._recruiter = threading.Thread(target=self._recruit, daemon=True)
        self._recruiter.start()

    @property
    def live(self) -> int:
        return len(self._sessions)

    def prepare(self, timeout: float) -> None:
        self._require_servers()
        # Other tasks' batches may be in flight, so the timeout never shrinks.
        self._settings.timeout = max(self._settings.timeout, _REMOTE_PATIENCE * timeout)

    def run(self, contest: Contest[Kernel], kernels: Sequence[Kernel]) -> Future[list[Outcome]]:
        return self._batches.submit(Dispatcher(self, contest, kernels).run)

    def perform(self, contest: Contest[Kernel], action: Callable[[Contest[Kernel]], T]) -> T:
        try:
            return on_any_server(self, contest, action)
        finally:
            self._require_servers()

    def submit(self, job: Callable[[ServerStopwatch], T], *, risky: bool = False) -> Future[T]:
        entry = _Job(job, risky, Future(), time.monotonic())
        with self._changed:
            self._jobs.append(entry)
            self._drop_hopeless_jobs()
            self._changed.notify_all()
        return entry.future

    def _require_servers(self) -> None:
        if self._is_deserted:
            raise TuningError(
                f"{self._tracker.describe_wait()}: what was measured is stored, "
                "and the same call goes on from there"
            )

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            for stopwatch in self._sessions:
                stopwatch.is_dismissed = True
            self._drop_hopeless_jobs()
            self._changed.notify_all()
            threads = [self._recruiter, *self._sessions.values()]
        end = time.monotonic() + _PARTING_SECS
        for thread in threads:
            thread.join(max(end - time.monotonic(), 0))
        self._batches.shutdown(wait=False)

    def _recruit(self) -> None:
        while not self._is_closed:
            has_joined = self._tracker.free_servers() > 0 and not self._is_closed and self._enlist()
            with self._changed:
                self._drop_hopeless_jobs()
                if not has_joined and not self._is_closed:
                    self._changed.wait(rpc.POLL_SECS)

    def _enlist(self) -> bool:
        worker, wanted = self._pool.worker(RemoteKernelHost), self._settings.threads or 0
        stopwatch = ServerStopwatch(worker, self._settings, self._lease_secs)
        if (threads := stopwatch.connect(self._tracker)) is None:
            return False
        if threads < wanted:
            self._warn_once(
                "a server runs kernels on %d thread(s), and the target has %d: "
                "start it with TVM_NUM_THREADS=%d",
                *(threads, wanted, wanted),
            )
        with self._changed:
            thread = threading.Thread(target=self._serve, args=[stopwatch], daemon=True)
            self._sessions[stopwatch] = thread
            thread.start()
            self._changed.notify_all()
        return True

    def _serve(self, stopwatch: ServerStopwatch) -> None:
        try:
            while job := self._next_job(stopwatch):
                if not self._perform(job, stopwatch):
                    return
        finally:
            with self._changed:
                self._sessions.pop(stopwatch, None)
            stopwatch.worker.stop()

    def _next_job(self, stopwatch: ServerStopwatch) -> _Job | None:
        with self._changed:
            while not self._is_closed and stopwatch.age < stopwatch.lease_secs / 2:
                has_spare = self.live - self._at_risk > 1
                if job := next((job for job in self._jobs if has_spare or not job.risky), None):
                    self._jobs.remove(job)
                    self._at_risk += job.risky
                    return job
                self._changed.wait(rpc.POLL_SECS)
            del self._sessions[stopwatch]
            return None

    def _perform(self, job: _Job, stopwatch: ServerStopwatch) -> bool:
        """Returns whether the server is still there."""
        value, failure = None, None
        try:
            stopwatch.require_answer()  # or its death while idle would be blamed on this job
            value = job.call(stopwatch)
        except Exception as error:
            failure = error
        with self._changed:
            self._at_risk -= job.risky
            if isinstance(failure, ServerLost):
                del self._sessions[stopwatch]
                if stopwatch.age >= stopwatch.lease_secs:
                    failure, self._lease_secs = ServerLost(None), 2 * stopwatch.lease_secs
                elif not self._is_closed:
                    wait = "" if self.live else f"; waiting up to {rpc.WAIT_SECS:g} s for one"
                    logger.warning("a server was lost, and %d are left%s", self.live, wait)
            self._changed.notify_all()
        if failure:
            job.future.set_exception(failure)
        else:
            job.future.set_result(value)
        return not isinstance(failure, ServerLost)

    def _drop_hopeless_jobs(self) -> None:
        now = time.monotonic()
        if self.live or not self._jobs:
            self._last_served = now
        if self.live > 1:
            self._last_spare = now
        self._is_deserted |= now - self._last_served > rpc.WAIT_SECS
        for job in list(self._jobs):
            is_alone = job.risky and now - max(job.since, self._last_spare) > _SPARE_WAIT_SECS
            is_late = now > self._settings.deadline
            if self._is_closed or self._is_deserted or is_alone or is_late:
                self._jobs.remove(job)
                reason = OutOfTime() if is_late else NotMeasured("not measured: no server")
                job.future.set_exception(reason)
