"""Worker processes that may crash, hang or grow without harm to the tuner."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, ClassVar

import psutil

from ..cuda import FORK_SAFE
from ..errors import TuningError, writing_to
from ..machine import allowed_cpus, available_memory
from .contest import OUT_OF_TIME
from .fork_server import send_descriptor

_WATCH_SECS = 0.1
_GROWTH_BYTES = 128 << 20
_SERVER_SOURCE = """
import sys
from multiprocessing.connection import Connection
from pathlib import Path
sys.path[:] = sys.argv[4:]
from {package} import bench, compiler, fork_server
fork_server.serve(Connection(int(sys.argv[1])), Path(sys.argv[2]), int(sys.argv[3]))
"""


class WorkerError(Exception):
    """A call raised, or its worker crashed, hung or outgrew its memory."""


class ForkServer:
    """The client's end of the fork server. All builders and runners of a process share one."""

    _shared: ClassVar[ForkServer | None] = None
    _lock: ClassVar = threading.RLock()

    def __init__(self) -> None:
        with writing_to("the temporary folder"):
            self.scratch = Path(tempfile.mkdtemp(prefix="tvm_droplet-"))
        self._owner = os.getpid()
        self._users = 0
        self._answered = False
        self._start()

    @classmethod
    @contextlib.contextmanager
    def lease(cls) -> Iterator[ForkServer]:
        """Start the server if need be, without waiting for it; the last user stops it."""
        with cls._lock:
            if cls._shared is None or cls._shared._owner != os.getpid():
                cls._shared = cls()
            server = cls._shared
            server._users += 1
        try:
            yield server
        finally:
            with cls._lock:
                server._users -= 1
                if not server._users and server._owner == os.getpid():
                    cls._shared = None
                    server._stop()

    def fork(self) -> tuple[int, Connection]:
        ours, theirs = Pipe()
        with self._lock, theirs:
            if self._process.poll() is not None and self._answered:
                self._start()
            try:
                self._control.send(None)
                send_descriptor(self._control, theirs.fileno())
                pid = self._reply()
            except (EOFError, OSError):
                lines = self._log.read_text(errors="replace").strip().splitlines()
                cause = lines[-1] if lines else "no message"
                raise TuningError(f"the worker processes could not start: {cause}") from None
            self._forked.add(pid)
            return pid, ours

    def end(self, pid: int) -> int | None:
        """Kill a worker, and return its exit code: the negative of a signal if one ended it."""
        with self._lock:
            if pid not in self._forked:  # its server has died
                return None
            self._forked.remove(pid)
            try:
                self._control.send(pid)
                return self._reply()
            except (EOFError, OSError):
                return None

    def _reply(self) -> int:
        # A request that was interrupted has left its reply in the pipe.
        self._unanswered += 1
        while self._unanswered:
            reply = self._control.recv()
            self._unanswered -= 1
        self._answered = True
        return reply

    def _start(self) -> None:
        self.scratch.mkdir(exist_ok=True)
        self._log = self.scratch / "workers.log"
        self._control, theirs = Pipe()
        self._unanswered = 0
        self._forked: set[int] = set()
        arguments = [theirs.fileno(), self.scratch, self._owner, *map(os.path.abspath, sys.path)]
        with theirs, self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _SERVER_SOURCE.format(package=__package__)]
                + [str(argument) for argument in arguments],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={
                    **os.environ,
                    **FORK_SAFE,
                    "OPENBLAS_NUM_THREADS": "1",
                    "TMPDIR": str(self.scratch),
                },
                start_new_session=True,  # Ctrl-C is the client's to handle
            )
        if hasattr(os, "sched_setaffinity"):  # or it inherits a mask that TVM gave this thread
            os.sched_setaffinity(self._process.pid, allowed_cpus())

    def _stop(self) -> None:
        self._control.close()
        self._process.terminate()
        self._process.wait()
        shutil.rmtree(self.scratch, ignore_errors=True)


class Workplace:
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
        *,
        memory_limit: int | None,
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

    def call(self, method: str, *arguments: object, timeout: float, deadline: float) -> Any:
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
            raise WorkerError(fault or "the worker stopped answering")
        try:
            value, error = self.connection.recv()
        except (EOFError, OSError):
            raise WorkerError(_describe_exit(self.stop())) from None
        if error is not None:
            raise WorkerError(error)
        return value

    def fault(self) -> str | None:
        """Why the call in flight should be given up, if it should."""
        now = time.monotonic()
        if now > self._due:
            return f"timed out after {self._timeout:g} s"
        if now > self._deadline:
            return OUT_OF_TIME
        if self._memory() > self._memory_limit:
            return f"ran out of memory: it took more than {self._memory_limit >> 20} MiB"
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


def _describe_exit(code: int | None) -> str:
    if code is None or code >= 0:
        return "crashed: the worker exited"
    return f"crashed with {signal.Signals(-code).name}"
