"""Objects in other processes, and the limits on their time and memory."""

from __future__ import annotations

import contextlib
import math
import shutil
import signal
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil

from ...errors import writing_to
from ...targets.host import available_memory
from ..errors import MeasureError, OutOfTime, WorkerError
from .fork_client import ForkServer

_WATCH_SECS = 0.1
_GROWTH_BYTES = 128 << 20


class WorkerPool:
    """The workers and the scratch folder of one builder or runner. It opens on first use."""

    def __init__(self) -> None:
        self._resources = contextlib.ExitStack()
        self._server: ForkServer | None = None
        self._folder = Path()
        self._lock = threading.Lock()
        weakref.finalize(self, self._resources.close)

    def new_folder(self) -> Path:
        self._open()
        with writing_to(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            return Path(tempfile.mkdtemp(dir=self._folder))

    def worker(
        self,
        factory: Callable[[], object],
        memory_limit: int | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> Worker:
        worker = Worker(self._open(), factory, memory_limit, environment or {})
        self._resources.callback(worker.stop)
        return worker

    def close(self) -> None:
        self._resources.close()
        self._server = None

    def _open(self) -> ForkServer:
        with self._lock:
            if self._server is None:
                self._server = self._resources.enter_context(ForkServer.lease())
                self._folder = Path(tempfile.mkdtemp(dir=self._server.scratch))
                self._resources.callback(shutil.rmtree, self._folder, ignore_errors=True)
            return self._server


class Worker:
    """An object in another process, which is made anew after every fault."""

    def __init__(
        self,
        server: ForkServer,
        factory: Callable[[], object],
        memory_limit: int | None,
        environment: Mapping[str, str],
    ) -> None:
        self._server = server
        self._greeting = factory, dict(environment)
        self._memory_limit = memory_limit or available_memory() * 3 // 4
        self._process: psutil.Process | None = None
        self.connection: Connection  # while there is a process
        self._settled_memory: int | None = None
        self._timeout = self._due = self._deadline = self._former_cpu_secs = 0.0

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def call(
        self, method: str, *arguments: object, timeout: float, deadline: float = math.inf
    ) -> Any:
        self.submit(method, *arguments, timeout=timeout, deadline=deadline)
        try:
            first_done([self])
            return self.result()
        except KeyboardInterrupt:
            self.stop()
            raise

    def submit(self, method: str, *arguments: object, timeout: float, deadline: float) -> None:
        """Start a call that may take `timeout` seconds, and no longer than until `deadline`."""
        if self._process is None or self.connection.poll():  # an idle worker speaks only by dying
            self.stop()
            pid, self.connection = self._server.fork()
            self._process = psutil.Process(pid)
            self.connection.send(self._greeting)
        self._timeout, self._due, self._deadline = timeout, time.monotonic() + timeout, deadline
        with contextlib.suppress(OSError):  # result() reports the death
            self.connection.send((method, arguments))

    def result(self) -> Any:
        """The outcome of the call, once `first_done` has returned this worker."""
        if not self.connection.poll():
            fault = self.fault()
            self.stop()
            raise fault or WorkerError("the worker stopped answering")
        try:
            value, error = self.connection.recv()
        except (EOFError, OSError):
            if (code := self.stop()) is None or code >= 0:
                raise WorkerError("crashed: the worker exited") from None
            killed_by = signal.Signals(-code)
            raise WorkerError(f"crashed with {killed_by.name}", killed_by) from None
        if error is not None:
            raise WorkerError(error)
        return value

    def fault(self) -> MeasureError | None:
        """Why the call in flight should be given up, if it should."""
        now = time.monotonic()
        if now > self._due:
            return WorkerError(f"timed out after {self._timeout:g} s")
        if now > self._deadline:
            return OutOfTime()
        if self._memory() > self._memory_limit:
            return WorkerError(f"ran out of memory: it took over {self._memory_limit >> 20} MiB")
        return None

    def recycle_if_grown(self) -> None:
        """Call this between jobs. The first call notes what the worker needs when warm."""
        memory = self._memory()
        if self._settled_memory is None:
            self._settled_memory = memory or None
        elif memory > self._settled_memory + _GROWTH_BYTES:
            self.stop()

    def cpu_secs(self) -> float:
        """Of this process and those that it has replaced."""
        with contextlib.suppress(psutil.Error):
            if self._process:
                return self._former_cpu_secs + sum(self._process.cpu_times()[:2])
        return self._former_cpu_secs

    def stop(self) -> int | None:
        self._former_cpu_secs = self.cpu_secs()
        process, self._process, self._settled_memory = self._process, None, None
        if process is None:
            return None
        code = self._server.end(process.pid)
        if code is None:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.connection.close()
        return code

    def _memory(self) -> int:
        with contextlib.suppress(psutil.Error):
            return self._process.memory_info().rss if self._process else 0
        return 0


def first_done(workers: Sequence[Worker]) -> Worker:
    """Wait until one of the busy workers has an answer or a fault."""
    while True:
        ready = wait([worker.connection for worker in workers], _WATCH_SECS)
        for worker in workers:
            if worker.connection in ready or worker.fault():
                return worker
