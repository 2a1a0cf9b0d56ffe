"""The tuner's end of the timing worker."""

from __future__ import annotations

import logging
import math
import signal
import time
from collections.abc import Callable, Collection
from typing import Any

from ..targets.rpc import Tracker
from ..verify.inputs import Supplied
from .contest import OUT_OF_TIME, KernelError
from .kernel_host import Kernel
from .process.workers import Worker, WorkerError
from .remote.dispatcher import ServerLost

logger = logging.getLogger(__name__)

WRONG_OUTPUT = "wrong output"
TOO_SLOW = "given up: many times slower than the best"

_ANSWER_SECS = 10.0
_GRACE_SECS = 2.0


class WorkerStopwatch:
    def __init__(
        self, worker: Worker, threads: int, supplied: Supplied, timeout: Callable[[], float]
    ) -> None:
        self.worker = worker
        self.deadline = math.inf
        self._timeout = timeout
        self._threads = threads
        self._supplied = supplied
        self._warned_unchecked = False

    def look(self, kernel: Kernel, limit_secs: float = math.inf) -> float:
        try:
            # In CPU time, so that a pause of the whole process condemns no kernel.
            return self._call("look", kernel, limit_secs * self._threads)
        except KernelError as error:
            if str(error).endswith(signal.SIGPROF.name):
                raise KernelError(TOO_SLOW) from None
            raise

    def sample(self, kernel: Kernel) -> float:
        return self._call("sample", kernel)

    def check(self, kernel: Kernel) -> None:
        if kernel.reference is None:
            return
        compared, fault = self._call("check", kernel)
        if fault:
            raise KernelError(f"{WRONG_OUTPUT}: {fault}")
        if not compared and not self._warned_unchecked:
            self._warned_unchecked = True
            logger.warning(
                'outputs of kernels with repacked weights are not checked without builder="warm"'
            )

    def keep_only(self, kernels: Collection[Kernel]) -> None:
        try:
            self.worker.call("keep_only", kernels, timeout=self._timeout(), deadline=math.inf)
        except WorkerError:
            self.worker.stop()
        self.worker.recycle_if_grown()

    def _call(self, method: str, kernel: Kernel, *extra: object) -> Any:
        if time.monotonic() > self.deadline:
            raise KernelError(OUT_OF_TIME)
        supplied = {} if kernel.reference else self._supplied  # a reference holds them already
        try:
            return self._send(method, kernel, supplied, *extra)
        except WorkerError as error:
            message = str(error)
            if message != OUT_OF_TIME:
                self._recover(kernel)
                message = f"run failed: {message}"
            raise KernelError(message) from None

    def _send(self, method: str, *arguments: object) -> Any:
        return self.worker.call(method, *arguments, timeout=self._timeout(), deadline=self.deadline)

    def _recover(self, kernel: Kernel) -> None:
        if kernel.device != "cpu":  # after a fault, a GPU refuses the process everything
            self.worker.stop()


class ServerStopwatch(WorkerStopwatch):
    """Its worker holds one RPC session. When that ends, every method raises `ServerLost`."""

    def __init__(
        self, worker: Worker, threads: int | None, supplied: Supplied, timeout: Callable[[], float]
    ) -> None:
        super().__init__(worker, threads or 1, supplied, timeout)
        self.lease_secs = 0.0
        self.shortfall: str | None = None
        self._wanted_threads = threads
        self._start = time.monotonic()

    @property
    def age(self) -> float:
        return time.monotonic() - self._start

    def connect(self, tracker: Tracker, lease_secs: float) -> bool:
        self.lease_secs, wanted = lease_secs, self._wanted_threads
        try:
            threads = self.worker.call(
                "connect", tracker, lease_secs, wanted, timeout=_ANSWER_SECS, deadline=math.inf
            )
        except (WorkerError, OSError):  # another client was quicker, or the server is dead
            self.worker.stop()
            return False
        if wanted and threads < wanted:
            self.shortfall = (
                f"a server runs kernels on {threads} thread(s), and the target has {wanted}: "
                f"start it with TVM_NUM_THREADS={wanted}"
            )
        return True

    def require_answer(self, running: Kernel | None = None) -> None:
        try:
            if self.worker.is_running:
                self.worker.call("ping", timeout=_ANSWER_SECS, deadline=math.inf)
                return
        except WorkerError:
            pass
        raise ServerLost(running)

    def _send(self, method: str, *arguments: object) -> Any:
        if not self.worker.is_running:
            raise ServerLost(None)
        # A call may end after the deadline: cutting it off could kill the server.
        deadline = self.deadline + _GRACE_SECS
        return self.worker.call(method, *arguments, timeout=self._timeout(), deadline=deadline)

    def _recover(self, kernel: Kernel) -> None:
        self.require_answer(kernel)
