"""Where a task's contests are held: on this machine, or on a fleet of RPC servers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from ..targets.host import thread_environment
from ..targets.rpc import Tracker
from ..verify.inputs import Supplied
from .contest import Contest, Outcome
from .crowding import CrowdingWatch
from .kernel_host import Bench, Kernel, RemoteBench
from .process.workers import Workplace
from .remote.dispatcher import Relay, on_any_server
from .remote.fleet import Fleet
from .stopwatch import ServerStopwatch, WorkerStopwatch

T = TypeVar("T")

_REMOTE_PATIENCE = 3  # a remote call may have to upload the task's tensors, and runs a warm-up
_MOST_BATCHES = 8


class LocalVenue:
    def __init__(
        self, workplace: Workplace, threads: int, supplied: Supplied, memory_limit: int | None
    ) -> None:
        environment = thread_environment(threads)
        self.local_worker = workplace.worker(
            Bench, memory_limit=memory_limit, environment=environment
        )
        self._timeout = 0.0
        self.stopwatch = WorkerStopwatch(
            self.local_worker, threads, supplied, lambda: self._timeout
        )
        self._threads = threads
        self._crowding = CrowdingWatch()

    def new_contest(self) -> Contest[Kernel]:
        return Contest(self.stopwatch)

    def prepare(self, timeout: float, deadline: float) -> None:
        self._timeout, self.stopwatch.deadline = timeout, deadline

    def hold(self, contest: Contest[Kernel], kernels: Sequence[Kernel]) -> Future[list[Outcome]]:
        """It has ended on return, since nothing may be built while these cores are timed."""
        watch = self._crowding.watching(self._threads, self.local_worker.cpu_secs)
        with watch if kernels[0].device == "cpu" else contextlib.nullcontext():
            outcomes = contest.run(kernels)
        self.stopwatch.keep_only([contest.best] if contest.best else [])
        future: Future[list[Outcome]] = Future()
        future.set_result(outcomes)
        return future

    def perform(self, contest: Contest[Kernel], action: Callable[[Contest[Kernel]], T]) -> T:
        return action(contest)

    def close(self) -> None:
        """The workplace ends the worker."""


class FleetVenue:
    def __init__(
        self, workplace: Workplace, tracker: Tracker, threads: int | None, supplied: Supplied
    ) -> None:
        self.local_worker = workplace.worker(Bench, memory_limit=None)  # computes references
        self._timeout = 0.0
        self._relays = ThreadPoolExecutor(_MOST_BATCHES)

        def make_stopwatch() -> ServerStopwatch:
            worker = workplace.worker(RemoteBench, memory_limit=None)
            return ServerStopwatch(worker, threads, supplied, lambda: self._timeout)

        self.fleet = Fleet(tracker, make_stopwatch)

    def new_contest(self) -> Contest[Kernel]:
        return Contest(None)

    def prepare(self, timeout: float, deadline: float) -> None:
        self.fleet.require_servers()
        # Other tasks' batches may be in flight, so the timeout never shrinks.
        self._timeout = max(self._timeout, _REMOTE_PATIENCE * timeout)
        self.fleet.deadline = deadline

    def hold(self, contest: Contest[Kernel], kernels: Sequence[Kernel]) -> Future[list[Outcome]]:
        return self._relays.submit(Relay(self.fleet, contest, kernels).run)

    def perform(self, contest: Contest[Kernel], action: Callable[[Contest[Kernel]], T]) -> T:
        try:
            return on_any_server(self.fleet, contest, action)
        finally:
            self.fleet.require_servers()

    def close(self) -> None:
        self.fleet.close()
        self._relays.shutdown(wait=False)
