"""What the runner uses in place of a `LocalMeasurer` when it has a tracker."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ...targets.rpc import Tracker
from ..contest import Contest, Outcome, T
from ..kernel_host import Kernel, KernelHost
from ..local import RunSettings
from ..process.workers import WorkerPool
from .dispatcher import Dispatcher, on_any_server
from .fleet import Fleet

_REMOTE_PATIENCE = 3  # a remote call may have to upload the task's tensors, and runs a warm-up
_MOST_BATCHES = 8


class FleetMeasurer:
    stopwatch: Any = None  # each job gets that of its server

    def __init__(self, pool: WorkerPool, settings: RunSettings, tracker: Tracker) -> None:
        self.worker = pool.worker(KernelHost)  # computes references
        self.fleet, self._settings = Fleet(tracker, pool, settings), settings
        self._batches = ThreadPoolExecutor(_MOST_BATCHES)

    def prepare(self, timeout: float) -> None:
        self.fleet.require_servers()
        # Other tasks' batches may be in flight, so the timeout never shrinks.
        self._settings.timeout = max(self._settings.timeout, _REMOTE_PATIENCE * timeout)

    def run(self, contest: Contest[Kernel], kernels: Sequence[Kernel]) -> Future[list[Outcome]]:
        return self._batches.submit(Dispatcher(self.fleet, contest, kernels).run)

    def perform(self, contest: Contest[Kernel], action: Callable[[Contest[Kernel]], T]) -> T:
        try:
            return on_any_server(self.fleet, contest, action)
        finally:
            self.fleet.require_servers()

    def close(self) -> None:
        self.fleet.close()
        self._batches.shutdown(wait=False)
