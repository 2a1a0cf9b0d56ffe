"""The tuner's end of the timing worker."""

from __future__ import annotations

import logging
import math
import signal
import time
from collections.abc import Collection
from typing import Any

from .bench import Kernel
from .contest import KernelError
from .data import Supplied
from .workers import OUT_OF_TIME, Worker, WorkerError

logger = logging.getLogger(__name__)

WRONG_OUTPUT = "wrong output"
TOO_SLOW = "given up: many times slower than the best"


class WorkerStopwatch:
    def __init__(self, worker: Worker, threads: int, timeout: float, supplied: Supplied) -> None:
        self.worker = worker
        self.timeout = timeout
        self.deadline = math.inf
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
            self.worker.call("keep_only", kernels, timeout=self.timeout, deadline=math.inf)
        except WorkerError:
            self.worker.stop()
        self.worker.recycle_if_grown()

    def _call(self, method: str, kernel: Kernel, *extra: object) -> Any:
        if time.monotonic() > self.deadline:
            raise KernelError(OUT_OF_TIME)
        supplied = {} if kernel.reference else self._supplied  # a reference holds them already
        try:
            return self.worker.call(
                method, kernel, supplied, *extra, timeout=self.timeout, deadline=self.deadline
            )
        except WorkerError as error:
            message = str(error)
            raise KernelError(
                message if message == OUT_OF_TIME else f"run failed: {message}"
            ) from None
